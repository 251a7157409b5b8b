//! Detach. A node confirms its own only once the device is released. Another node's it can only
//! record.

use std::sync::Arc;

use crate::failpoint;
use crate::node::executor::Place;
use crate::node::image_locks::ImageLock;
use crate::node::{Error, Node, Result, Volume};
use crate::pool::{ImageId, PendingDetach, Pool};

/// What a detach in a shared pool does about a node that has not let go. In a local pool it always
/// refuses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DetachMode {
    /// Refuses.
    Orderly,
    /// Counts the volume as detached there. The next holder waits for a fence.
    Insisting,
    /// The same, with an operator's word for the fence.
    Forced,
}

impl Node {
    /// Detaches the volume from the node named, or from any. What is not attached there is left
    /// alone.
    pub async fn detach(
        self: &Arc<Self>,
        id: ImageId,
        from: Option<String>,
        mode: DetachMode,
    ) -> Result<()> {
        let lock = self.locks.take(id)?;
        self.detach_under_lock(lock, id, from, mode).await
    }

    pub(in crate::node) async fn detach_under_lock(
        self: &Arc<Self>,
        lock: ImageLock,
        id: ImageId,
        from: Option<String>,
        mode: DetachMode,
    ) -> Result<()> {
        self.on_slot(self.slot_at(Place::HomeOf(id)).await?, move |node, slot| {
            let _lock = lock;
            let pool = slot.reach(node);
            // A dead filesystem cannot be mounted afresh while a loop device holds it.
            if pool.is_err()
                && from.as_deref().is_none_or(|from| from == node.id())
                && node.devices.mounts(id)?.is_empty()
            {
                node.release(id, None)?;
            }
            let pool = pool?;
            let _cross_node_lock = pool.lock_across_nodes(id)?;
            node.detach_in(&pool, id, from.as_deref(), mode)
        })
        .await
    }

    pub(in crate::node) fn detach_in(
        &self,
        pool: &Pool,
        id: ImageId,
        from: Option<&str>,
        mode: DetachMode,
    ) -> Result<()> {
        let mut volume =
            pool.record(id).map(|found| found.map(|record| Volume { node: self, pool, record }));
        let is_meant = |node: &str| from.is_none_or(|from| from == node);
        let holds = match &mut volume {
            Ok(Some(volume)) if pool.is_shared() => {
                volume.dismiss(&is_meant, mode).map(|()| is_meant(self.id()))?
            }
            Ok(Some(Volume { record, .. })) if !record.holders.is_empty() => {
                record.holders.iter().any(|holder| is_meant(&holder.node))
            }
            // A damaged record is an error, but need not keep the device busy.
            _ => is_meant(self.id()),
        };
        if holds {
            self.release(id, pool.image_metadata(id)?)?;
        }
        if let Some(mut volume) = volume?.filter(|_| holds) {
            volume.update(|record| {
                record.holders.retain(|holder| pool.is_shared() && holder.node != self.id())
            })?;
        }
        if holds {
            self.attached.lock().remove(&id);
        }
        Ok(())
    }

    pub(in crate::node) fn release(
        &self,
        id: ImageId,
        image: Option<std::fs::Metadata>,
    ) -> Result<()> {
        // A bound device node does not hold its device, and would come to mean the next volume's.
        if let Some(path) = self.devices.mount_besides(id, &[])? {
            return Err(Error::StillMounted(path));
        }
        self.devices.release_all(id, image.as_ref())?;
        failpoint::reached("device.released");
        Ok(())
    }
}

impl Volume<'_> {
    /// Records the departure of the holders that are meant and have not let go, and evicts this
    /// node if it is one.
    fn dismiss(&mut self, is_meant: &impl Fn(&str) -> bool, mode: DetachMode) -> Result<()> {
        let id = self.record.id;
        let this_node = self.node.id();
        let is_mounted = !self.node.devices.mounts(id)?.is_empty();
        let lingers = |node: &str| {
            is_meant(node) && (node != this_node || is_mounted || mode == DetachMode::Forced)
        };
        let departure = match mode {
            DetachMode::Insisting => PendingDetach::Unconfirmed,
            DetachMode::Forced => PendingDetach::Forced,
            DetachMode::Orderly => {
                let other = self
                    .record
                    .attachments()
                    .find(|holder| holder.node != this_node && is_meant(&holder.node));
                return other.map_or(Ok(()), |holder| Err(Error::AttachedTo(holder.node.clone())));
            }
        };
        self.update(|record| {
            for holder in record.holders.iter_mut().filter(|holder| lingers(&holder.node)) {
                holder.pending_detach = holder.pending_detach.max(Some(departure));
            }
        })?;
        let departed = || {
            self.record
                .holders
                .iter()
                .filter(|holder| holder.pending_detach.is_some() && is_meant(&holder.node))
        };
        if departed().next().is_some() {
            self.pool.announce()?;
        }
        if departed().any(|holder| holder.node == this_node) {
            // Nobody else can have the volume yet, so what it has cached may still be written.
            self.node.flush(id);
            self.node.evict(self.pool, id)?;
        }
        Ok(())
    }
}
