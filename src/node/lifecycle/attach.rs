//! Attach. The holder is recorded before the device is mapped and until it is released, so a device
//! never exists without its record saying so.

use std::path::PathBuf;
use std::sync::Arc;

use crate::block::{LoopDevice, Mapping};
use crate::failpoint;
use crate::metrics::METRICS;
use crate::node::{Access, DetachMode, Error, Node, Result, Secrets, Volume};
use crate::pool::{self, Content, Holder, ImageId, Lock, PendingDetach, Provisioning};

/// How a volume is to be attached.
#[derive(Clone, Copy, Debug)]
pub struct Attachment {
    pub access: Access,
    pub read_only: bool,
    /// Beside other nodes that attach it in the same way.
    pub multi_node: bool,
}

impl Node {
    /// Attaches the volume to this node, and gives its device's path.
    pub async fn attach(self: &Arc<Self>, id: ImageId, wanted: Attachment) -> Result<PathBuf> {
        self.with_locked_volume(id, move |volume| Ok(volume.attach(wanted)?.number().path())).await
    }

    fn count_attachment(&self, id: ImageId) -> Result<()> {
        let mut attached = self.attached.lock();
        let limit = self.settings.max_volumes;
        if attached.len() >= limit && !attached.contains(&id) {
            return Err(Error::AttachLimit { node: self.id().into(), limit });
        }
        attached.insert(id);
        Ok(())
    }
}

/// Whether two nodes may hold a volume in these ways at once.
fn go_together(one: &Holder, other: &Holder) -> bool {
    one.multi_node && other.multi_node && one.raw == other.raw
}

impl Volume<'_> {
    pub(in crate::node) fn attach(
        &mut self,
        Attachment { access, read_only, multi_node }: Attachment,
    ) -> Result<LoopDevice> {
        self.check_not_half_repaired()?;
        let filesystem = access.resolve(&self.record)?;
        let read_only = read_only || self.record.read_only;
        let raw = filesystem.is_none();
        if multi_node && !read_only && !(raw && self.pool.is_shared()) {
            return Err(Error::NotShared);
        }
        let node = self.node.id().into();
        let multi_node = multi_node && self.pool.is_shared();
        let wanted = Holder {
            node,
            read_only,
            raw,
            multi_node,
            fenced_by_lock: self.pool.fences(),
            pending_detach: None,
        };
        let is_new = match self.record.attachment_on(self.node.id()) {
            None => self.make_way_for(&wanted).map(|()| true)?,
            Some(own)
                if (own.read_only, own.raw, own.multi_node) == (read_only, raw, multi_node) =>
            {
                false
            }
            Some(own) => {
                let mode = if own.read_only { "read-only" } else { "writable" };
                let kind = if own.raw { "raw" } else { "to mount" };
                let reach = if own.multi_node { ", for several nodes" } else { "" };
                return Err(Error::AttachedDifferently(format!("{mode} and {kind}{reach}")));
            }
        };

        self.node.count_attachment(self.record.id)?;
        let recorded = if is_new { self.record_holder(wanted) } else { Ok(()) };
        let attached = recorded.and_then(|()| match filesystem {
            Some(_) if read_only && self.record.header.is_none() => {
                self.read_only_device(filesystem, &Secrets::default())
            }
            _ => self.device(read_only),
        });
        if attached.is_err() && is_new {
            self.undo_attach();
        }
        attached
    }

    fn make_way_for(&mut self, wanted: &Holder) -> Result<()> {
        // The first reader may have to write, and can do that only once it is staged and has the
        // passphrase.
        let is_unprepared =
            wanted.read_only && self.record.header.is_some() && !self.record.is_prepared;
        if let Some(holder) = self
            .live_holders()
            .find(|holder| !go_together(holder, wanted) || is_unprepared && holder.read_only)
        {
            return Err(Error::AttachedTo(holder.node.clone()));
        }
        if self.pool.is_shared() {
            // A device from before this node was detached has lost its lock, and would block a new
            // one.
            self.node.evict(self.pool, self.record.id)?;
            self.outlast_departed(|holder| holder.read_only && go_together(holder, wanted))?;
        }
        Ok(())
    }

    /// Drops from the record the nodes that never confirmed their detach, once they can no longer
    /// write.
    pub(in crate::node) fn outlast_departed(
        &mut self,
        may_stay: impl Fn(&Holder) -> bool,
    ) -> Result<()> {
        let this_node = self.node.id();
        let has_device = self.node.devices.is_mapped(self.record.id);
        let has_to_go = |holder: &Holder| holder.pending_detach.is_some() && !may_stay(holder);
        for holder in self.record.holders.iter().filter(|holder| has_to_go(holder)) {
            let is_vouched_for = holder.pending_detach == Some(PendingDetach::Forced)
                || holder.node == this_node && !has_device;
            if !self.pool.is_unlocked_by(&self.record, &holder.node)? {
                return Err(Error::LockLives(holder.node.clone()));
            }
            if !is_vouched_for && !holder.fenced_by_lock {
                return Err(Error::AwaitsWord { node: holder.node.clone(), id: self.record.id });
            }
        }
        let fenced = self
            .record
            .holders
            .iter()
            .filter(|holder| has_to_go(holder) && holder.node != this_node);
        fenced.for_each(|_| METRICS.count_fence("took_over"));
        self.update(|record| {
            record.holders.retain(|holder| !has_to_go(holder));
            record.frozen &= !record.holders.is_empty();
        })
    }

    pub(in crate::node) fn undo_attach(&mut self) {
        if let Err(error) = self.node.detach_in(
            self.pool,
            self.record.id,
            Some(self.node.id()),
            DetachMode::Orderly,
        ) {
            tracing::warn!(%error, "a failed attachment could not be undone");
        }
    }

    fn record_holder(&mut self, holder: Holder) -> Result<()> {
        let is_shared = self.pool.is_shared();
        self.update(|record| {
            if holder.raw && matches!(record.content, Content::Blank | Content::Formatting) {
                record.content = Content::Raw;
            }
            record.holders.retain(|other| is_shared && other.node != holder.node);
            record.is_prepared &= holder.read_only;
            record.holders.push(holder);
            record.move_state = None;
        })
    }

    /// The holders that count. In a local pool, another node's is void once the lock is free: the
    /// disk has moved here.
    pub(in crate::node) fn live_holders(&self) -> impl Iterator<Item = &Holder> {
        let is_locked = || {
            matches!(self.pool.image(&self.record, Lock::Exclusive), Err(pool::Error::Locked(_)))
        };
        self.record.attachments().filter(move |holder| {
            self.pool.is_shared() || holder.node == self.node.id() || is_locked()
        })
    }

    /// This node's attachment, if it allows `access`.
    pub(in crate::node) fn attachment(&self, access: Access) -> Result<Holder> {
        let own = self
            .record
            .attachment_on(self.node.id())
            .filter(|holder| holder.raw == (access == Access::Raw));
        own.cloned().ok_or_else(|| Error::NotAttached(self.node.id().into()))
    }

    /// The volume's device, if it is mapped.
    pub(in crate::node) fn mapped_device(&self) -> Result<Option<LoopDevice>> {
        let image = self.pool.whole_image(&self.record)?;
        self.node.devices.find(self.record.id, &image)
    }

    /// Adopts the volume's device, or maps it if there is none, as after a reboot.
    pub(in crate::node) fn device(&mut self, read_only: bool) -> Result<LoopDevice> {
        let device = self.adopt_or_map(read_only)?;
        self.node.guard_new_device(self.pool, self.record.id, &device);
        Ok(device)
    }

    /// How the volume is presented on this node.
    pub(in crate::node) fn mapping(&self, read_only: bool) -> Mapping {
        Mapping {
            sector_size: self.record.layout.sector_size,
            read_only,
            discard: self.record.layout.provisioning == Provisioning::Thin || read_only,
            owner: (self.pool.is_shared() || self.record.follows)
                .then_some(self.node.devices.owner),
            is_handed_out: self.record.holders.iter().any(|holder| holder.raw),
        }
    }

    /// Whether a device that an earlier call mapped can go on serving the volume.
    fn is_usable(&self, device: &LoopDevice, read_only: bool) -> Result<bool> {
        // A node that was cut off for longer than its lease is left with a device that never works
        // again.
        let is_fenced = || self.pool.is_shared() && !device.is_severed() && !device.is_readable();
        if device.is_read_only() != read_only || is_fenced() {
            return Ok(false);
        }
        // A lower sector size takes a new device, and so has to wait until nothing uses this one.
        let is_current = device.sector_size() == Some(self.record.layout.sector_size);
        Ok(is_current || !self.node.devices.mounts(self.record.id)?.is_empty())
    }

    fn adopt_or_map(&mut self, read_only: bool) -> Result<LoopDevice> {
        let id = self.record.id;
        let mapping = self.mapping(read_only);
        if let Some(device) = self.mapped_device()?
            && self.reconnect_if_room(&device).and_then(|()| self.is_usable(&device, read_only))?
        {
            // Finish whatever a kill may have cut short.
            device.keep()?;
            if !mapping.discard {
                device.forbid_discard()?;
            }
            if device.size()? < self.record.size {
                device.reread_size()?;
            }
            return Ok(device);
        }

        self.node.release(id, self.pool.image_metadata(id)?)?;
        // The node may have rebooted into other settings.
        let this_node = self.node.id();
        let fences = self.pool.fences();
        self.update(|record| {
            record
                .holders
                .iter_mut()
                .filter(|holder| holder.node == this_node)
                .for_each(|own| own.fenced_by_lock = fences);
        })?;
        let is_joint = self
            .record
            .attachment_on(this_node)
            .is_some_and(|own| own.multi_node && !own.read_only);
        let lock = match (read_only, is_joint) {
            (true, _) => Lock::Shared,
            (false, true) => Lock::Joint,
            (false, false) => Lock::Exclusive,
        };
        let image = self.pool.image(&self.record, lock)?;
        if !read_only {
            self.stop_sharing_if_alone(&image)?;
            self.pool.replenish(&self.record, &image);
        }
        let sector_size = mapping.sector_size;
        let device = self.node.devices.map(id, &image, mapping)?;
        failpoint::reached("device.mapped");
        if !device.has_direct_io() {
            if is_joint {
                drop(device);
                return self.node.release(id, None).and(Err(Error::NoDirectIo(sector_size)));
            }
            tracing::warn!(
                sector_size,
                "the pool cannot do direct I/O at this sector size, so pages are cached twice"
            );
        }
        Ok(device)
    }
}
