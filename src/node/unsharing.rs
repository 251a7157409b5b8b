//! Ends what a snapshot or clone has cost a volume, once no copy shares its blocks any more.
//!
//! On xfs that is the loss of direct I/O in 512-byte sectors, on btrfs the blocks that it replaced,
//! and on NFS counting twice against the pool's room.

use std::sync::Arc;
use std::time::Duration;

use super::executor::Place;
use super::slot::Slot;
use super::{Node, Result, Volume};
use crate::pool::{Image, ImageId, Kind, Lock, Pool};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(600);

impl Node {
    /// For as long as the process lives. It looks at the pool once it is open, and after each
    /// deletion of a copy.
    pub(super) async fn end_sharing_costs(self: Arc<Self>, slot: Arc<Slot>) {
        let mut deletions = self.disks.watch_deleted_copies();
        let mut dealt_with = None;
        let mut retry = FIRST_RETRY;
        loop {
            deletions.mark_unchanged();
            let deleted = slot.last_seen().map(|pool| pool.deleted_copies());
            if deleted.is_some() && deleted != dealt_with {
                let work = |node: &Self, pool: &Pool| Ok(node.unshare_all(pool));
                if self.on_pool(Place::Slot(Arc::clone(&slot)), work).await.unwrap_or(false) {
                    dealt_with = deleted;
                    retry = FIRST_RETRY;
                }
            }
            if deleted.is_some() && deleted == dealt_with {
                _ = deletions.changed().await;
            } else {
                _ = tokio::time::timeout(retry, deletions.changed()).await;
                retry = SLOWEST_RETRY.min(retry * 2);
            }
        }
    }

    /// Returns false if some of it has to be tried again.
    fn unshare_all(&self, pool: &Pool) -> bool {
        if !pool.abilities().maps_extents {
            return self.end_families(pool).unwrap_or(false);
        }
        let volumes = pool.sharing_images().into_iter().filter(|id| id.kind == Kind::Volume);
        let outcomes = volumes.map(|id| {
            let outcome = self.check_not_stopping().and_then(|()| self.unshare(pool, id));
            outcome
                .inspect_err(|error| tracing::debug!(%id, %error, "still counts as sharing"))
                .unwrap_or(false)
        });
        outcomes.filter(|is_done| !is_done).count() == 0
    }

    fn unshare(&self, pool: &Pool, id: ImageId) -> Result<bool> {
        let Ok(Some(record)) = pool.record(id) else { return Ok(true) };
        // This may take long and is safe beside any other work, so it takes no lock. The record
        // catches up when the volume is next mapped, and until then only makes measuring slower.
        let image = pool.image(&record, Lock::LeaseOnly)?;
        if !pool.has_only_own_blocks(&image)? {
            return Ok(true);
        }
        let is_done = pool.undo_sharing(&image, || !self.stopping.is_cancelled())?;
        let device = Volume { node: self, pool, record }.mapped_device()?;
        device.filter(|device| !device.has_direct_io()).inspect(|device| device.try_direct_io());
        Ok(is_done)
    }

    /// Where extents cannot be mapped, only the records tell. A copy that is still being made has
    /// none, and could be of anything.
    fn end_families(&self, pool: &Pool) -> Result<bool> {
        let Some(all) = pool.sharing_records()? else { return Ok(false) };
        let alone = all
            .iter()
            .filter(|record| record.id.kind == Kind::Volume && record.is_last_of_family(&all));
        let outcomes = alone.map(|record| self.leave_family(pool, record.id).unwrap_or(false));
        Ok(outcomes.filter(|is_done| !is_done).count() == 0)
    }

    fn leave_family(&self, pool: &Pool, id: ImageId) -> Result<bool> {
        let _lock = self.locks.take_in_background(id)?;
        let _cross_node_lock = pool.lock_across_nodes(id)?;
        let Some(all) = pool.sharing_records()? else { return Ok(false) };
        if let Some(record) = pool.record(id)?.filter(|record| record.is_last_of_family(&all)) {
            Volume { node: self, pool, record }.note_unshared()?;
        }
        Ok(true)
    }
}

impl Volume<'_> {
    /// Comes before the image is mapped, since a device settles then whether it can use direct I/O.
    pub(super) fn stop_sharing_if_alone(&mut self, image: &Image) -> Result<()> {
        // Freeing pinned blocks takes too long for a caller to wait.
        if !self.record.has_shared_blocks
            || !self.pool.has_only_own_blocks(image)?
            || self.pool.has_pinned_blocks(image)?
        {
            return Ok(());
        }
        // A full pool must still let the volume attach.
        if let Err(error) = self.pool.undo_sharing(image, || false) {
            tracing::warn!(%error, "the volume still counts as sharing blocks");
            return Ok(());
        }
        self.note_unshared()
    }

    fn note_unshared(&mut self) -> Result<()> {
        self.update(|record| (record.has_shared_blocks, record.family) = (false, None))?;
        self.pool.book_as_unshared(&self.record);
        Ok(())
    }
}
