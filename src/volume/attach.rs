//! Attach and detach. The holder is recorded before the device is mapped and until it is released,
//! so a device never exists without its record saying so.

use std::path::PathBuf;
use std::sync::Arc;

use super::node::Turn;
use super::{Access, Error, Node, Result, Volume};
use crate::block::{LoopDevice, Mapping};
use crate::failpoint;
use crate::pool::{self, Content, Holder, ImageId, Lock, Pool, Provisioning};

impl Node {
    /// Attaches the volume to this node, and gives its device's path.
    pub async fn attach(self: &Arc<Self>, id: ImageId, access: Access, read_only: bool) -> Result<PathBuf> {
        self.change(id, move |volume| Ok(volume.attach(access, read_only)?.number().path())).await
    }

    /// Detaches the volume from the node named, or from any. What is not attached there is left alone.
    pub async fn detach(self: &Arc<Self>, id: ImageId, from: Option<String>) -> Result<()> {
        let turn = self.take_turn(id)?;
        self.detach_in_turn(turn, id, from).await
    }

    pub(super) async fn detach_in_turn(self: &Arc<Self>, turn: Turn, id: ImageId, from: Option<String>) -> Result<()> {
        self.in_slot(id.pool, move |node, pool| {
            let _turn = turn;
            // A dead filesystem cannot be mounted afresh while a loop device holds it.
            if pool.is_err() && from.as_deref().is_none_or(|from| from == node.id()) {
                node.release(id, None)?;
            }
            node.detach_in(&*pool?, id, from.as_deref())
        })
        .await
    }

    fn detach_in(&self, pool: &Pool, id: ImageId, from: Option<&str>) -> Result<()> {
        let record = pool.record(id);
        let is_meant = |node: &str| from.is_none_or(|from| from == node);
        let holds = match &record {
            Ok(Some(record)) if !record.holders.is_empty() => {
                record.holders.iter().any(|holder| is_meant(&holder.node))
            }
            // A damaged record is an error, but need not keep the device busy.
            _ => is_meant(self.id()),
        };
        if holds {
            self.release(id, pool.image_metadata(id)?)?;
        }
        if let Some(record) = record?.filter(|_| holds) {
            Volume { node: self, pool, record }.update(|record| record.holders.clear())?;
        }
        if holds {
            self.attached.lock().remove(&id);
        }
        Ok(())
    }

    fn release(&self, id: ImageId, image: Option<std::fs::Metadata>) -> Result<()> {
        // A bound device node does not hold its device, and would come to mean the next volume's.
        if let Some(path) = self.devices.mount_besides(id, &[])? {
            return Err(Error::StillMounted(path));
        }
        self.devices.release_all(id, image.as_ref())?;
        failpoint::reached("device.released");
        Ok(())
    }

    fn count_attachment(&self, id: ImageId) -> Result<()> {
        let (mut attached, limit) = (self.attached.lock(), self.settings.max_volumes);
        if attached.len() >= limit && !attached.contains(&id) {
            return Err(Error::AttachLimit { node: self.id().into(), limit });
        }
        attached.insert(id);
        Ok(())
    }
}

impl Volume<'_> {
    pub(super) fn attach(&mut self, access: Access, read_only: bool) -> Result<LoopDevice> {
        let filesystem = access.resolve(&self.record)?;
        let read_only = read_only || self.record.read_only;
        let wanted = Holder { node: self.node.id().into(), read_only, raw: filesystem.is_none() };
        let is_new = match self.live_holder()? {
            None => true,
            Some(holder) if holder == wanted => false,
            Some(holder) if holder.node != wanted.node => return Err(Error::AttachedTo(holder.node)),
            Some(Holder { read_only, raw, .. }) => {
                let (mode, kind) =
                    (if read_only { "read-only" } else { "writable" }, if raw { "raw" } else { "to mount" });
                return Err(Error::AttachedDifferently(format!("{mode} and {kind}")));
            }
        };

        self.node.count_attachment(self.record.id)?;
        let attached = self.record_holder(wanted).and_then(|()| match filesystem {
            Some(filesystem) if read_only => self.read_only_device(filesystem),
            _ => self.device(read_only),
        });
        if attached.is_err() && is_new {
            self.undo_attach();
        }
        attached
    }

    pub(super) fn undo_attach(&mut self) {
        if let Err(error) = self.node.detach_in(self.pool, self.record.id, None) {
            tracing::warn!(%error, "a failed attachment could not be undone");
        }
    }

    fn record_holder(&mut self, holder: Holder) -> Result<()> {
        self.update(|record| {
            if holder.raw && matches!(record.content, Content::Blank | Content::Formatting) {
                record.content = Content::Raw;
            }
            record.holders = vec![holder];
        })
    }

    /// The holder that counts. Another node's is void once the lock is free: the disk has moved here.
    pub(super) fn live_holder(&self) -> Result<Option<Holder>> {
        let Some(holder) = self.record.holders.first() else { return Ok(None) };
        let is_locked = || matches!(self.pool.image(&self.record, Lock::Exclusive), Err(pool::Error::Locked(_)));
        Ok((holder.node == self.node.id() || is_locked()).then(|| holder.clone()))
    }

    /// This node's attachment, if it allows `access`.
    pub(super) fn attachment(&self, access: Access) -> Result<Holder> {
        let fits = |holder: &&Holder| holder.node == self.node.id() && holder.raw == (access == Access::Raw);
        self.record.holders.iter().find(fits).cloned().ok_or_else(|| Error::NotAttached(self.node.id().into()))
    }

    /// The volume's device, if it is mapped.
    pub(super) fn mapped_device(&self) -> Result<Option<LoopDevice>> {
        let image = self.pool.whole_image(&self.record)?;
        self.node.devices.find(self.record.id, &image)
    }

    /// Adopts the volume's device, or maps it if there is none, as after a reboot.
    pub(super) fn device(&self, read_only: bool) -> Result<LoopDevice> {
        let layout = &self.record.layout;
        let discard = layout.provisioning == Provisioning::Thin || read_only;
        if let Some(device) = self.mapped_device()?.filter(|device| device.is_read_only() == read_only) {
            // Finish whatever a kill may have cut short.
            device.keep()?;
            if !discard {
                device.forbid_discard()?;
            }
            if device.size()? < self.record.size {
                device.reread_size()?;
            }
            return Ok(device);
        }

        self.release()?;
        let image = self.pool.image(&self.record, if read_only { Lock::Shared } else { Lock::Exclusive })?;
        if !read_only {
            self.pool.replenish(&self.record, &image);
        }
        let mapping = Mapping { sector_size: layout.sector_size, read_only, discard };
        let device = self.node.devices.map(self.record.id, &image, mapping)?;
        failpoint::reached("device.mapped");
        if !device.has_direct_io() {
            let sector_size = layout.sector_size;
            tracing::warn!(sector_size, "the pool cannot do direct I/O at this sector size, so pages are cached twice");
        }
        Ok(device)
    }

    fn release(&self) -> Result<()> {
        self.node.release(self.record.id, self.pool.image_metadata(self.record.id)?)
    }
}
