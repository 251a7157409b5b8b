//! Moves an image to another node's pool of the same name. `pool::Passage` has the rules that keep it to
//! one copy. The controller only carries messages, so any step can be repeated by any controller.

mod attaching;
mod evacuation;
mod leftovers;
mod rooms;

use std::sync::Arc;
use std::time::Duration;

use tonic::Code;

pub(super) use attaching::MOST_HELD_CALLS;
pub(super) use rooms::Rooms;

use super::peer::ask;
use super::{Cluster, Error, Peer, Result, proto};
use crate::failpoint;
use crate::metrics::METRICS;
use crate::pool::{ImageId, Passage, PoolId};
use crate::volume::{self, Copy};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Is told the bytes that have arrived and those that are to. Gives whether the move is still wanted.
pub(super) type Observer<'a> = &'a (dyn Fn(u64, u64) -> bool + Sync);

/// The two ends of a move.
struct Route {
    id: ImageId,
    source: Arc<Peer>,
    from: PoolId,
    target: Arc<Peer>,
    to: PoolId,
}

impl Cluster {
    /// The copy that is present, and its node.
    pub(super) async fn present_copy(&self, id: ImageId) -> Result<(Arc<Peer>, Copy)> {
        let find = |peer: Arc<Peer>| async move {
            ask!(peer, get, proto::ImageRequest { id: id.to_string() }).await?;
            let copy = peer.find_copy(id).await?.0.filter(|copy| copy.record.is_present());
            Ok((peer, copy.ok_or_else(|| volume::Error::Busy(id.to_string()))?))
        };
        self.at_home(id, find).await
    }

    /// Gives `None` if the image is on that node already.
    async fn route(&self, id: ImageId, node: &str) -> Result<Option<(Route, Copy)>> {
        let (source, copy) = self.present_copy(id).await?;
        if source.name() == node {
            return Ok(None);
        }
        let (target, from) = (self.node(node).await?, copy.pool);
        let name = source.pool_name(from).unwrap_or_default();
        let report = match target.report().filter(|report| report.pool(&name).is_some_and(|pool| pool.id.is_some())) {
            Some(report) => report,
            None => self.describe(&target, None).await?,
        };
        let no_pool = || Error::NoCounterpart { pool: name.clone(), node: node.into() };
        let counterpart =
            report.pool(&name).filter(|pool| !pool.is_shared && !source.shares(from)).ok_or_else(no_pool)?;
        let unreached =
            || Error::Refused { code: Code::Unavailable, message: counterpart.problem.clone().unwrap_or_default() };
        let to = counterpart.id.ok_or_else(unreached)?;
        self.note_pools(&target).await?;
        Ok(Some((Route { id, source, from, target, to }, copy)))
    }

    /// Moves an image that is attached nowhere, and comes back when it is present on `node`.
    pub(super) async fn relocate(&self, id: ImageId, node: &str, observer: Observer<'_>) -> Result<()> {
        let Some((route, _)) = self.route(id, node).await? else { return Ok(()) };
        self.move_targets.lock().push(node.into());
        let _expected = Expected(self, node.into());
        self.changed.notify_one();
        let outcome = self.carry(route, observer).await;
        METRICS.count_move(outcome.is_ok());
        outcome
    }

    async fn carry(&self, route: Route, observer: Observer<'_>) -> Result<()> {
        let ticket = self.transfer(&route, false, observer).await?.ok_or(Error::Garbled("no ticket"))?;
        let Route { id, source, from, to, .. } = route;
        failpoint::reached("move.filled");
        if let Some(kubernetes) = &self.kubernetes {
            kubernetes.note_whereabouts(id, &[to, from]).await?;
        }
        ask!(source, hand_over, proto::Handover { id: id.to_string(), ticket, to: to.to_string() }).await?;
        failpoint::reached("move.handed_over");
        self.complete(id, (&source, from), ticket, to).await.map(drop)
    }

    /// Sends a copy of a volume that is in use, so that its move has only the changes left to send.
    pub(super) async fn copy_ahead(&self, id: ImageId, node: &str, observer: Observer<'_>) -> Result<()> {
        let Some((route, _)) = self.route(id, node).await? else { return Ok(()) };
        self.transfer(&route, true, observer).await?;
        self.describe(&route.target, None).await.map(drop)
    }

    /// Fills the target's draft, and gives the ticket. A transfer that may yet go on is left as it is, and any other is undone.
    async fn transfer(&self, route: &Route, is_ahead: bool, observer: Observer<'_>) -> Result<Option<u64>> {
        let Route { id, target, .. } = route;
        let observe = async {
            loop {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                let progress = target.find_copy(*id).await.ok().and_then(|(copy, _)| copy?.progress);
                let [done, total] = progress.unwrap_or_default();
                if !observer(done, total) {
                    return Error::Unwanted;
                }
            }
        };
        let send = self.unless_stopping(self.send(route, is_ahead));
        let outcome = tokio::select! { outcome = send => outcome, error = observe => Err(error) };
        if outcome.as_ref().is_err_and(|error| !error.is(Code::Unavailable) && !error.is(Code::Aborted))
            && let Err(error) = self.abandon(*id, target).await
        {
            tracing::warn!(%error, "what the move left stays until its nodes answer");
        }
        outcome
    }

    async fn send(&self, Route { id, source, from, target, to }: &Route, is_ahead: bool) -> Result<Option<u64>> {
        // An earlier call's transfer goes on by itself, and this one takes up what that leaves.
        let mut there = target.find_copy(*id).await?.0;
        while there.as_ref().is_some_and(|copy| copy.progress.is_some()) {
            tokio::time::sleep(PROGRESS_INTERVAL / 5).await;
            there = target.find_copy(*id).await?.0;
        }
        let arrival =
            there.as_ref().and_then(|copy| copy.record.arrival().map(|arrival| (arrival, copy.record.is_filled())));
        let usable = arrival.filter(|(arrival, is_filled)| match (arrival.ticket, is_ahead) {
            _ if arrival.from != *from => false,
            (None, false) => *is_filled,
            (ticket, _) => ticket.is_some() != is_ahead,
        });
        let (base, ticket) = usable.map_or((None, None), |(arrival, _)| (arrival.base, arrival.ticket));
        let permit = ask!(source, depart, proto::DepartRequest { id: id.to_string(), is_ahead, base, ticket }).await?;

        let ticket = permit.ticket;
        match there {
            Some(copy) if matches!(copy.record.passage, Some(Passage::HandedOver { .. })) => {
                self.tidy(target, *id).await?
            }
            Some(copy) if copy.record.may_be_handed_to() && copy.record.ticket() == ticket => return Ok(ticket),
            Some(copy) if copy.record.may_be_handed_to() => self.abandon(*id, target).await?,
            _ => {}
        }
        let permit = Some(proto::Permit { address: source.address.clone(), ..permit });
        ask!(target, receive, proto::Delivery { from: from.to_string(), to: to.to_string(), permit })
            .await
            .map(|_| ticket)
    }

    /// Finishes the move whose source has `copy` left. Gives the node where the image then is.
    pub(super) async fn finish_move(&self, source: &Peer, copy: &Copy) -> Result<Arc<Peer>> {
        let Some(Passage::HandedOver { ticket, to }) = copy.record.passage else {
            return Err(Error::Garbled("no handover"));
        };
        self.complete(copy.record.id, (source, copy.pool), ticket, to).await
    }

    async fn complete(
        &self,
        id: ImageId,
        (source, from): (&Peer, PoolId),
        ticket: u64,
        to: PoolId,
    ) -> Result<Arc<Peer>> {
        let activate = async {
            let target = self.locate(to).await?;
            let outcome =
                ask!(target, activate, proto::Handover { id: id.to_string(), ticket, to: to.to_string() }).await?;
            Ok(Some((target, outcome.is_done)))
        };
        let (target, is_new) = self.unless_gone(to, activate.await).await?.ok_or(Error::Stranded { id, pool: from })?;
        failpoint::reached("move.activated");
        if is_new {
            self.members.drop_destination(id);
            self.settle_in(id, to).await;
        }
        // A draft that was handed over goes only by becoming the image, so with none the move was finished earlier.
        if let Err(error) = discard(source, from, id, Some(ticket), Leave::Settled).await {
            tracing::warn!(%error, "the copy that was handed over stays until its node answers");
        }
        // It may have gone on since, or been deleted.
        if is_new { Ok(target) } else { Err(Error::Elsewhere(format!("{id} has just moved"))) }
    }
}

/// How far a node may go to remove a copy in transit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Leave {
    IfIdle,
    /// It stops the transfer too.
    Stopping,
    /// The other end has been heard, so this copy cannot be the only one.
    Settled,
}

/// Gives false if the copy stays, because it may be the only one.
pub(super) async fn discard(peer: &Peer, pool: PoolId, id: ImageId, ticket: Option<u64>, leave: Leave) -> Result<bool> {
    let (is_settled, stops) = (leave == Leave::Settled, leave == Leave::Stopping);
    let request =
        proto::CopyRequest { id: id.to_string(), pool: pool.to_string(), ticket, base: None, is_settled, stops };
    Ok(ask!(peer, discard, request).await?.is_done)
}

/// Lists a node among those that a move is under way to.
struct Expected<'a>(&'a Cluster, String);

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        let mut targets = self.0.move_targets.lock();
        if let Some(index) = targets.iter().position(|node| *node == self.1) {
            targets.swap_remove(index);
        }
    }
}
