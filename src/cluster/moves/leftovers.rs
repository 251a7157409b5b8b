//! Finishes or undoes the moves that nobody is driving any more.

use std::sync::Arc;
use std::time::Duration;

use tonic::Code;

use super::{Leave, discard};
use crate::cluster::peer::ask;
use crate::cluster::wire::parse_optional;
use crate::cluster::{Cluster, Peer, Result, proto};
use crate::pool::{Arrival, ImageId, Passage};
use crate::volume::Copy;

/// How long a draft waits for the call that would go on with it.
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// The same for a copy that was sent ahead, and waits for an operator to restart a pod.
const AHEAD_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// How often a transfer that has been told to stop is asked whether it has.
const STOP_ATTEMPTS: usize = 100;

impl Cluster {
    pub(in crate::cluster) async fn tidy_all(&self, peer: &Arc<Peer>) {
        let Some(report) = peer.report() else { return };
        for id in report.pools.iter().flat_map(|pool| &pool.travellers.in_transit) {
            if let Err(error) = self.tidy(peer, *id).await {
                tracing::debug!(%id, %error, "a move is not settled yet");
            }
        }
        // An image that was deleted while the pool that made it was away has left its mark there. A search that
        // finds the image nowhere removes the mark.
        let departed = report.pools.iter().flat_map(|pool| &pool.travellers.departed);
        for id in departed.filter(|id| self.members.pool_of(**id) == id.pool) {
            if self.find(*id).await.is_err_and(|error| error.is(Code::Unavailable)) {
                break;
            }
        }
    }

    /// Deals with the copy in transit that a node has.
    pub(super) async fn tidy(&self, peer: &Peer, id: ImageId) -> Result<()> {
        let Some(copy) = peer.find_copy(id).await?.0.filter(|copy| copy.progress.is_none()) else { return Ok(()) };
        let arrival = match copy.record.passage {
            Some(Passage::HandedOver { .. }) => return self.finish_move(peer, &copy).await.map(drop),
            Some(Passage::Arriving(arrival)) => arrival,
            _ => return Ok(()),
        };
        let original = async { Ok(self.locate(arrival.from).await?.find_copy(id).await?.0) };
        let original =
            self.unless_gone(arrival.from, original.await).await?.filter(|original| original.record.is_present());
        let is_current =
            original.is_some_and(|original| arrival.ticket.is_none() || arrival.ticket == original.record.ticket());
        let is_awaited = copy.idle < if arrival.base.is_some() { AHEAD_KEPT_FOR } else { KEPT_FOR };
        // It may be out of date by now, and must not stop a later move that has the same id.
        if is_current && is_awaited { Ok(()) } else { self.give_up(peer, &copy, Leave::IfIdle).await }
    }

    /// Stops a move to `target` and removes its draft, unless the source has handed over. Then the move is finished.
    pub(in crate::cluster) async fn abandon(&self, id: ImageId, target: &Peer) -> Result<()> {
        for _ in 0..STOP_ATTEMPTS {
            match self.try_to_abandon(id, target).await {
                Err(error) if error.is(Code::Aborted) => tokio::time::sleep(Duration::from_millis(50)).await,
                outcome => return outcome,
            }
        }
        self.try_to_abandon(id, target).await
    }

    async fn try_to_abandon(&self, id: ImageId, target: &Peer) -> Result<()> {
        let Some(copy) = target.find_copy(id).await?.0 else { return Ok(()) };
        self.give_up(target, &copy, Leave::Stopping).await
    }

    async fn give_up(&self, target: &Peer, copy: &Copy, leave: Leave) -> Result<()> {
        let (id, Some(Arrival { from, ticket, base })) = (copy.record.id, copy.record.arrival()) else { return Ok(()) };
        let is_gone = discard(target, copy.pool, id, ticket, leave).await?;
        let call_off = async {
            let source = self.locate(from).await?;
            let request =
                proto::CopyRequest { id: id.to_string(), pool: from.to_string(), ticket, base, ..Default::default() };
            let handed_to = parse_optional(ask!(source, call_off, request).await?.handed_to)?;
            Result::<_>::Ok((source, handed_to))
        };
        match (call_off.await, ticket) {
            (Ok((source, handed_to)), Some(ticket)) if handed_to == Some(copy.pool) => {
                return self.complete(id, (&source, from), ticket, copy.pool).await.map(drop);
            }
            _ if is_gone => {}
            (heard, _) => drop(heard?),
        }
        if !is_gone {
            discard(target, copy.pool, id, ticket, Leave::Settled).await?;
        }
        self.members.drop_destination(id);
        self.changed.notify_one();
        Ok(())
    }
}
