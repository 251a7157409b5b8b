//! Publish and unpublish: a pod's bind mount of the staged volume.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::stage::{remove_mount_point, staging_point};
use crate::block::mount::Source;
use crate::block::{Disk, LoopDevice, Mapping, Mount};
use crate::failpoint;
use crate::node::devices::shows;
use crate::node::{Access, Capability, Error, Mode, Node, Result, Volume};
use crate::pool::ImageId;

impl Node {
    pub async fn publish(
        self: &Arc<Self>,
        id: ImageId,
        staging: PathBuf,
        target: PathBuf,
        mut capability: Capability,
        read_only: bool,
    ) -> Result<()> {
        self.with_locked_volume(id, move |volume| {
            volume.stage_afresh_if_broken(&staging, &target, &capability)?;
            if read_only {
                capability.options.force_read_only();
            }
            let published = volume.publish(&staging, &target, capability);
            if published.is_err() {
                _ = volume.node.devices.release_unused_views(id);
            }
            published
        })
        .await
    }

    /// Needs neither the record nor the pool, so a pod can end whatever has become of them.
    pub async fn unpublish(self: &Arc<Self>, id: ImageId, target: PathBuf) -> Result<()> {
        let lock = self.locks.take(id)?;
        self.run(move |node| {
            let _lock = lock;
            node.unmount_own(id, &target)?;
            remove_mount_point(&target)?;
            // The pod is gone even if something still has the view open. Unstage insists.
            if let Err(error) = node.devices.release_unused_views(id) {
                tracing::warn!(%error, "the read-only device stays for now");
            }
            Ok(())
        })
        .await
    }
}

impl Volume<'_> {
    /// Kubelet keeps a volume staged for a pod that replaces another, which would then get the dead
    /// filesystem.
    fn stage_afresh_if_broken(
        &mut self,
        staging: &Path,
        target: &Path,
        capability: &Capability,
    ) -> Result<()> {
        let id = self.record.id;
        let is_broken = match Mount::at(staging)?.filter(|(_, source)| shows(*source, id)) {
            Some((staged, _)) => {
                staged.has_shut_down()
                    || self.node.devices.has_turned_read_only(id, staging, &staged)
            }
            // A kill may have come between the two steps below.
            None => self.record.restaging && capability.access != Access::Raw,
        };
        if is_broken && Mount::at(target)?.is_none() {
            if self.node.devices.mount_besides(id, &[staging])?.is_some() {
                return Err(Error::ShutDown);
            }
            self.update(|record| record.restaging = true)?;
            self.node.unmount_staged(id, staging)?;
            // That frees the copies of the mount in other namespaces.
            remove_mount_point(staging)?;
            let device = self.mapped_device()?.ok_or_else(|| Error::NotStaged(staging.into()))?;
            if self.disk_if_unlocked(&device)?.ok_or(Error::Relocked)?.is_mounted()? {
                return Err(Error::ShutDown);
            }
            drop(device);
            self.stage(staging, capability.clone(), None)?;
        }
        self.update(|record| record.restaging = false)
    }

    fn publish(&self, staging: &Path, target: &Path, capability: Capability) -> Result<()> {
        let Capability { access, mode, mut options, .. } = capability;
        let id = self.record.id;
        let devices = &self.node.devices;
        let not_staged = || Error::NotStaged(staging.into());
        access.resolve(&self.record)?;
        if self.pool.is_shared() {
            self.attachment(access)?;
        }

        let device = self.mapped_device()?.ok_or_else(not_staged)?;
        let source = if access == Access::Raw { Source::Device } else { Source::Filesystem }(
            device.number(),
        );
        let point = staging_point(id, staging, access);
        let (staged, _) =
            Mount::at(&point)?.filter(|(_, found)| *found == source).ok_or_else(not_staged)?;
        if mode == Mode::Readers || staged.is_read_only()? {
            options.force_read_only();
        }

        let disk = self.disk(&device)?;
        let view = devices.view(id, device.number(), &disk)?;
        let own = [source, view.as_ref().map_or(source, |view| Source::Device(view.number()))];
        if self.already_at(target, &own, options.is_read_only())?.is_some() {
            return Ok(());
        }
        if mode == Mode::SingleWriter
            && let Some(other) = devices.mount_besides(id, &[&point])?
        {
            return Err(Error::SingleWriter(other));
        }

        // A device stays writable through a read-only mount, so it takes a read-only device.
        let mount = if access == Access::Raw && options.is_read_only() && !device.is_read_only() {
            Mount::of_device(
                &view.map_or_else(|| self.stack_view(&device, &disk), Ok)?.plain()?,
                true,
            )?
        } else {
            staged.bind(&options)?
        };
        self.place(mount, target, access)
    }

    fn stack_view(&self, device: &LoopDevice, disk: &Disk) -> Result<LoopDevice> {
        let mapping = Mapping {
            sector_size: device.sector_size().unwrap_or(self.record.layout.sector_size),
            read_only: true,
            discard: true,
            owner: device.number().owner(),
            is_handed_out: true,
        };
        let view = self.node.devices.map(self.record.id, disk.file(), mapping)?;
        failpoint::reached("view.mapped");
        Ok(view)
    }
}
