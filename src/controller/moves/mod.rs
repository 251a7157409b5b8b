//! Moves an image to another node's pool of the same name. `pool::MoveState` has the rules that
//! keep it to one copy. The controller only carries messages, so any step can be repeated by any
//! controller.

mod leftovers;
mod pinned;
mod reservation;
mod rooms;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use rooms::Rooms;

use super::registry::{Member, Registry};
use super::{Error, Locator, Result};
use crate::failpoint;
use crate::metrics::METRICS;
use crate::node::Copy;
use crate::peer::{self, Delivery};
use crate::pool::{ImageId, MoveState, PoolId};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Is told the bytes that have arrived and those that are to. Returns whether the move is still
/// wanted.
pub type Observer<'a> = &'a (dyn Fn(u64, u64) -> bool + Sync);

/// The two ends of a move.
struct Route {
    id: ImageId,
    source: Arc<Member>,
    from: PoolId,
    target: Arc<Member>,
    to: PoolId,
}

pub struct Mover {
    pub registry: Arc<Registry>,
    pub locator: Locator,
    stopping: CancellationToken,
    /// The target of each move that this process is driving.
    targets: Mutex<Vec<String>>,
    /// Shared by moves that replace a PV, to keep the sweep off their notes.
    replacing: tokio::sync::RwLock<()>,
}

impl Mover {
    pub fn new(locator: Locator, stopping: CancellationToken) -> Self {
        let registry = Arc::clone(&locator.registry);
        Self {
            registry,
            locator,
            stopping,
            targets: Mutex::default(),
            replacing: Default::default(),
        }
    }

    pub fn targets(&self) -> Vec<String> {
        self.targets.lock().clone()
    }

    /// Waits for a copy that the nodes go on with by themselves, and that a repeated call takes up
    /// again.
    pub async fn unless_stopping<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.stopping.run_until_cancelled(work).await.unwrap_or(Err(Error::Stopping))
    }

    /// Returns `None` if the image is on that node already.
    async fn route(&self, id: ImageId, node: &str) -> Result<Option<(Route, Copy)>> {
        let (source, copy) = self.locator.present_copy(id).await?;
        if source.name() == node {
            return Ok(None);
        }
        let target = self.registry.node(node).await?;
        let from = copy.pool;
        let name = source.pool_name(from).unwrap_or_default();
        let report = match target
            .report()
            .filter(|report| report.pool(&name).is_some_and(|pool| pool.id.is_some()))
        {
            Some(report) => report,
            None => self.registry.describe(&target, None).await?,
        };
        let no_pool = || Error::NoCounterpart { pool: name.clone(), node: node.into() };
        let counterpart = report
            .pool(&name)
            .filter(|pool| !pool.is_shared && !source.has_shared(from))
            .ok_or_else(no_pool)?;
        let unreached = || Error::PoolProblem(counterpart.problem.clone().unwrap_or_default());
        let to = counterpart.id.ok_or_else(unreached)?;
        self.registry.note_pools(&target).await?;
        Ok(Some((Route { id, source, from, target, to }, copy)))
    }

    /// Moves an image that is attached nowhere, and comes back when it is present on `node`.
    pub async fn relocate(&self, id: ImageId, node: &str, observer: Observer<'_>) -> Result<()> {
        let Some((route, _)) = self.route(id, node).await? else { return Ok(()) };
        self.targets.lock().push(node.into());
        let _expected = Expected(self, node.into());
        self.registry.changed.notify_one();
        let outcome = self.carry(route, observer).await;
        METRICS.count_move(outcome.is_ok());
        outcome
    }

    async fn carry(&self, route: Route, observer: Observer<'_>) -> Result<()> {
        let ticket = self
            .transfer(&route, false, observer)
            .await?
            .ok_or(peer::Error::Garbled("no ticket"))?;
        let Route { id, source, from, to, .. } = route;
        failpoint::reached("move.filled");
        if let Some(kubernetes) = &self.registry.kubernetes {
            kubernetes.note_location(id, &[to, from]).await?;
        }
        source.client.hand_over(id, ticket, to).await?;
        failpoint::reached("move.handed_over");
        self.locator.complete(id, (&source, from), ticket, to).await.map(drop)
    }

    /// Sends a copy of a volume that is in use, so that its move has only the changes left to send.
    pub async fn copy_ahead(&self, id: ImageId, node: &str, observer: Observer<'_>) -> Result<()> {
        let Some((route, _)) = self.route(id, node).await? else { return Ok(()) };
        self.transfer(&route, true, observer).await?;
        self.registry.describe(&route.target, None).await.map(drop)
    }

    /// Fills the target's draft, and gives the ticket. A transfer that may yet go on is left as it
    /// is, and any other is undone.
    async fn transfer(
        &self,
        route: &Route,
        is_ahead: bool,
        observer: Observer<'_>,
    ) -> Result<Option<u64>> {
        let Route { id, target, .. } = route;
        let observe = async {
            loop {
                tokio::time::sleep(PROGRESS_INTERVAL).await;
                let progress =
                    target.client.find_copy(*id).await.ok().and_then(|(copy, _)| copy?.progress);
                let [done, total] = progress.unwrap_or_default();
                if !observer(done, total) {
                    return Error::Unwanted;
                }
            }
        };
        let send = self.unless_stopping(self.send(route, is_ahead));
        let outcome = tokio::select! { outcome = send => outcome, error = observe => Err(error) };
        if outcome.as_ref().is_err_and(|error| !error.is_inconclusive())
            && let Err(error) = self.abandon(*id, target).await
        {
            tracing::warn!(%error, "what the move left stays until its nodes answer");
        }
        outcome
    }

    async fn send(
        &self,
        Route { id, source, from, target, to }: &Route,
        is_ahead: bool,
    ) -> Result<Option<u64>> {
        // An earlier call's transfer goes on by itself, and this one takes up what that leaves.
        let mut there = target.client.find_copy(*id).await?.0;
        while there.as_ref().is_some_and(|copy| copy.progress.is_some()) {
            tokio::time::sleep(PROGRESS_INTERVAL / 5).await;
            there = target.client.find_copy(*id).await?.0;
        }
        let arrival = there.as_ref().and_then(|copy| {
            copy.record.arrival().map(|arrival| (arrival, copy.record.is_filled()))
        });
        let usable = arrival.filter(|(arrival, is_filled)| match (arrival.ticket, is_ahead) {
            _ if arrival.from != *from => false,
            (None, false) => *is_filled,
            (ticket, _) => ticket.is_some() != is_ahead,
        });
        let (base, ticket) =
            usable.map_or((None, None), |(arrival, _)| (arrival.base, arrival.ticket));
        let permit = source.client.depart(*id, is_ahead, base, ticket).await?;

        let ticket = permit.ticket();
        match there {
            Some(copy) if matches!(copy.record.move_state, Some(MoveState::HandedOver { .. })) => {
                self.tidy(target, *id).await?
            }
            Some(copy) if copy.record.may_be_handed_to() && copy.record.ticket() == ticket => {
                return Ok(ticket);
            }
            Some(copy) if copy.record.may_be_handed_to() => self.abandon(*id, target).await?,
            _ => {}
        }
        target.client.receive(Delivery { from: *from, to: *to }, permit).await?;
        Ok(ticket)
    }
}

/// Lists a node among those that a move is under way to.
struct Expected<'a>(&'a Mover, String);

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        let mut targets = self.0.targets.lock();
        if let Some(index) = targets.iter().position(|node| *node == self.1) {
            targets.swap_remove(index);
        }
    }
}
