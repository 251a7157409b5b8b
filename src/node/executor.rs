//! Runs a node's blocking work, so that a pool which hangs holds up only the calls about that pool.
//!
//! Work runs on a thread of its own, and goes on if its caller leaves. Whatever it owns, such as an
//! image lock, is held until it has really finished. Each pool has its own permits for threads and
//! for external tools, and a call that only reads has a deadline.

use std::sync::Arc;
use std::time::Duration;

use super::slot::{READ_DEADLINE, Slot, permit_of};
use super::{Error, Node, Result, Volume};
use crate::pool::{ImageId, Pool, PoolId};

/// How long a question about all pools waits for any one of them.
const PROBE_DEADLINE: Duration = Duration::from_secs(2);

/// The ways to name the pool that work is for.
pub(super) enum Place {
    Slot(Arc<Slot>),
    Pool(PoolId),
    /// The pool that has this image, or else the one that its id names.
    HomeOf(ImageId),
}

impl Node {
    /// Runs work that needs no pool.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let node = Arc::clone(self);
        let span = tracing::Span::current();
        let outcome = self.work.spawn_blocking(move || span.in_scope(|| work(&node))).await;
        outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// Runs work on a pool, and locks no image.
    pub(super) async fn on_pool<T: Send + 'static>(
        self: &Arc<Self>,
        place: Place,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.on_slot(self.slot_at(place).await?, |node, slot| work(node, &*slot.reach(node)?)).await
    }

    /// The same for work that has something to do even if the pool cannot be opened.
    pub(super) async fn on_slot<T: Send + 'static>(
        self: &Arc<Self>,
        slot: Arc<Slot>,
        work: impl FnOnce(&Self, &Slot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        slot.check_answering()?;
        let permit = permit_of(&slot.calls).await;
        self.run(move |node| {
            let _permit = permit;
            slot.tools.apply(|| work(node, &slot))
        })
        .await
    }

    /// Runs work that changes an image, or fails at once if another call is changing it.
    pub(super) async fn with_image_lock<T: Send + 'static>(
        self: &Arc<Self>,
        place: Place,
        id: ImageId,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let lock = self.locks.take(id)?;
        self.on_pool(place, move |node, pool| {
            let _locks = (lock, pool.lock_across_nodes(id)?);
            work(node, pool)
        })
        .await
    }

    /// The same for a volume that must exist.
    pub(super) async fn with_locked_volume<T: Send + 'static>(
        self: &Arc<Self>,
        id: ImageId,
        work: impl FnOnce(&mut Volume) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_image_lock(Place::HomeOf(id), id, move |node, pool| {
            let record = pool.record(id)?.ok_or(Error::NotFound(id))?;
            let mut volume = Volume { node, pool, record };
            volume.thaw_if_recorded()?;
            work(&mut volume)
        })
        .await
    }

    /// Reads a record or two. These do not queue behind changes, and one that overruns marks the
    /// pool as hung.
    pub(super) async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        place: Place,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let slot = self.slot_at(place).await?;
        slot.check_answering()?;
        let attempt = async {
            let read = slot.begin_read().await;
            let slot = Arc::clone(&slot);
            self.run(move |node| {
                let _read = read;
                work(node, &*slot.reach(node)?)
            })
            .await
        };
        tokio::time::timeout(READ_DEADLINE, attempt).await.unwrap_or_else(|_| Err(slot.hung()))
    }

    /// Looks at a pool as a whole, for a report that has to come soon whatever state the pool is
    /// in.
    pub(super) async fn probe<T: Send + 'static>(
        self: &Arc<Self>,
        slot: &Arc<Slot>,
        look: impl FnOnce(&Self, &Slot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let attempt = async {
            let permit = permit_of(&slot.probes).await;
            let slot = Arc::clone(slot);
            self.run(move |node| {
                let _permit = permit;
                look(node, &slot)
            })
            .await
        };
        tokio::time::timeout(PROBE_DEADLINE, attempt).await.unwrap_or_else(|_| Err(slot.hung()))
    }

    pub(super) async fn slot_at(self: &Arc<Self>, place: Place) -> Result<Arc<Slot>> {
        let pool = match place {
            Place::Slot(slot) => return Ok(slot),
            Place::Pool(pool) => pool,
            Place::HomeOf(id) => match self.slot_holding(id) {
                Some(slot) => return Ok(slot),
                None => id.pool,
            },
        };
        if let Ok(slot) = self.known_slot(pool) {
            return Ok(slot);
        }
        let unseen = self.slots.iter().filter(|slot| slot.id().is_none());
        let attempts = futures::future::join_all(
            unseen.map(|slot| self.probe(slot, |node, slot| slot.reach(node))),
        )
        .await;
        self.known_slot(pool)
            .map_err(|absent| attempts.into_iter().find_map(Result::err).unwrap_or(absent))
    }
}
