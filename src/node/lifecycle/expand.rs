//! Growth, in the only safe order: the image, its record, the device, the filesystem.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::block::mount::Source;
use crate::block::{self, LoopDevice, Mount, luks};
use crate::failpoint;
use crate::node::devices::shows;
use crate::node::spec::request::Unit;
use crate::node::{Error, Node, Result, SizeRange, Volume};
use crate::pool::{Content, ImageId};

impl Node {
    /// Grows the image, and its device if it has one. Returns the new size, which is never smaller.
    pub async fn expand(self: &Arc<Self>, id: ImageId, range: SizeRange) -> Result<u64> {
        self.with_locked_volume(id, move |volume| {
            let size = range.fit(
                Unit::of(&volume.record.layout),
                volume.record.capacity(),
                "volumes do not shrink",
            )?;
            if size > volume.record.capacity() {
                if volume.record.read_only {
                    return Err(Error::Sealed);
                }
                volume.stay()?;
                let image_size = size + volume.record.data_start();
                volume.pool.grow(&mut volume.record, image_size, range.required)?;
            }
            volume.resized_device()?;
            Ok(size)
        })
        .await
    }

    /// Grows what is mounted at `path` to fill the image, and gives the device's measured size.
    pub async fn expand_mounted(
        self: &Arc<Self>,
        id: ImageId,
        path: PathBuf,
        range: SizeRange,
    ) -> Result<u64> {
        self.with_locked_volume(id, move |volume| volume.expand_mounted(&path, range)).await
    }
}

impl Volume<'_> {
    fn expand_mounted(&self, path: &Path, range: SizeRange) -> Result<u64> {
        let id = self.record.id;
        let size = self.record.capacity();
        let not_there = || Error::NotMountedAt(path.into());
        let mounted = Mount::at(path)?.filter(|(_, source)| shows(*source, id));
        // For a raw volume kubelet may name the path of a pod that has left.
        let is_raw = self.record.holders.iter().any(|holder| holder.raw);
        if mounted.is_none()
            && !(is_raw && path.is_absolute() && !self.node.devices.mounts(id)?.is_empty())
        {
            return Err(not_there());
        }
        if range.fit(Unit::of(&self.record.layout), size, "volumes do not shrink")? > size {
            return Err(Error::NotExpanded { size, wanted: range.required });
        }

        let device = self.resized_device()?.ok_or_else(not_there)?;
        self.check_not_stopped(&device)?;
        let disk = self.disk(&device)?;
        // What a raw volume holds is its user's business.
        if let (Some((mount, source)), Content::Filesystem(filesystem)) =
            (mounted, self.record.content)
            && source == Source::Filesystem(device.number())
        {
            block::grow_online(filesystem, &mount, &disk)?;
        }
        Ok(disk.size()?)
    }

    /// The volume's device, if it is mapped, as large as the image.
    fn resized_device(&self) -> Result<Option<LoopDevice>> {
        let Some(device) = self.mapped_device()? else { return Ok(None) };
        if device.size()? < self.record.size {
            device.reread_size()?;
            failpoint::reached("device.resized");
        }
        let Some(disk) = self.disk_if_unlocked(&device)? else { return Ok(Some(device)) };
        if disk.size()? < self.record.capacity() {
            luks::resize(device.number())?;
            failpoint::reached("device.resized");
        }
        if let Some(view) = self.node.devices.view(self.record.id, device.number(), &disk)?
            && view.size()? < self.record.capacity()
        {
            view.reread_size()?;
            failpoint::reached("device.resized");
        }
        Ok(Some(device))
    }
}
