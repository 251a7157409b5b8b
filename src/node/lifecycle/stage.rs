//! Stage and unstage: the volume's one mount on the node.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::block::mount::{Source, unmount};
use crate::block::{self, Filesystem, Limits, Mount, ext4};
use crate::failpoint;
use crate::node::devices::shows;
use crate::node::spec::limits::check_enforceable;
use crate::node::{
    Access, Attachment, Capability, DetachMode, Error, Mode, Node, Result, Secrets, Volume,
};
use crate::os::{Context, if_exists};
use crate::pool::ImageId;

/// A raw volume is staged too, as a device node inside the staging folder. That lets publish verify
/// it.
pub(in crate::node) fn staging_point(id: ImageId, staging: &Path, access: Access) -> PathBuf {
    if access == Access::Raw { staging.join(id.to_string()) } else { staging.into() }
}

impl Node {
    pub async fn stage(
        self: &Arc<Self>,
        id: ImageId,
        staging: PathBuf,
        capability: Capability,
        secrets: Secrets,
    ) -> Result<()> {
        self.with_locked_volume(id, move |volume| {
            let attaches = volume.node.settings.attach_on_stage;
            if attaches {
                let Capability { access, multi_node, mode, .. } = capability;
                volume.attach(Attachment {
                    access,
                    multi_node,
                    read_only: multi_node && mode == Mode::Readers,
                })?;
            }
            let staged = volume.stage(&staging, capability, Some(&secrets));
            if staged.is_err() && volume.node.devices.mounts(id)?.is_empty() {
                _ = volume.node.devices.lock_and_unlimit(id);
            }
            // No unstage follows a final error. A volume that is mounted refuses this, and stays.
            if staged.is_err() && attaches {
                volume.undo_attach();
            }
            staged
        })
        .await
    }

    /// Needs neither the record nor the pool, unless it also has to detach.
    pub async fn unstage(self: &Arc<Self>, id: ImageId, staging: PathBuf) -> Result<()> {
        let lock = self.locks.take(id)?;
        let path = staging.clone();
        let unmount = move |node: &Self| {
            node.unmount_staged(id, &path)?;
            // It may be staged at another path.
            node.devices
                .mounts(id)?
                .is_empty()
                .then(|| node.devices.lock_and_unlimit(id))
                .transpose()
                .map(|_| lock)
        };
        let lock = self.run(unmount).await?;
        if !self.settings.attach_on_stage {
            return Ok(());
        }
        match self.detach_under_lock(lock, id, Some(self.id().into()), DetachMode::Orderly).await {
            // Removing a mount point frees the copies of its mount in other namespaces. Kubelet
            // would do that, but only after this call has succeeded.
            Err(Error::Block(block::Error::DeviceInUse { .. }))
                if fs::remove_dir(&staging).is_ok() =>
            {
                self.detach(id, Some(self.id().into()), DetachMode::Orderly).await
            }
            detached => detached,
        }
    }

    pub(in crate::node) fn unmount_staged(&self, id: ImageId, staging: &Path) -> Result<()> {
        let is_mounted = Mount::at(staging)?.is_some_and(|(_, source)| shows(source, id));
        let point =
            staging_point(id, staging, if is_mounted { Access::Mount(None) } else { Access::Raw });
        if Mount::at(&point)?.is_some()
            && let Some(target) = self.devices.mount_besides(id, &[&point])?
        {
            return Err(Error::StillMounted(target));
        }
        // A filesystem that is unmounted while frozen, by anyone, would hold its device for ever.
        if let Some((mount, _)) = Mount::at(staging)?.filter(|_| is_mounted) {
            _ = block::freeze::thaw(&mount);
        }
        self.unmount_own(id, &point)?;
        if !is_mounted {
            remove_mount_point(&point)?;
            self.devices.release_unused_views(id)?;
        }
        Ok(())
    }

    /// Unmounts the volume from `path`, however often it is stacked there. Other mounts stay.
    pub(in crate::node) fn unmount_own(&self, id: ImageId, path: &Path) -> Result<()> {
        while Mount::at(path)?
            .is_some_and(|(_, source)| shows(source, id) || source == Source::DeadDevice)
        {
            unmount(path)?;
            failpoint::reached("unmounted");
        }
        self.devices.mounts(id).map(drop)
    }
}

impl Volume<'_> {
    /// With no secrets, an encrypted volume has to be unlocked already.
    pub(in crate::node) fn stage(
        &mut self,
        staging: &Path,
        capability: Capability,
        secrets: Option<&Secrets>,
    ) -> Result<()> {
        self.check_not_half_repaired()?;
        let Capability { access, mode, multi_node, mut options } = capability;
        let id = self.record.id;
        let holder = self.attachment(access)?;
        if multi_node && mode != Mode::Readers && !holder.multi_node {
            return Err(Error::NotAttached(holder.node));
        }
        let filesystem = access.resolve(&self.record)?;
        if holder.read_only || mode == Mode::Readers {
            options.force_read_only();
        }
        let pods = &self.node.devices.pods;
        let limits = self.record.limits;
        pods.check(limits)?;
        let device = match secrets.filter(|_| holder.read_only) {
            Some(secrets) => self.read_only_device(filesystem, secrets)?,
            None => self.device(holder.read_only)?,
        };
        self.check_not_stopped(&device)?;

        let point = staging_point(id, staging, access);
        let source =
            if filesystem.is_some() { Source::Filesystem } else { Source::Device }(device.number());
        if let Some(mount) = self.already_at(&point, &[source], options.is_read_only())? {
            pods.set(device.number(), limits)?;
            let grows = filesystem.filter(|_| !options.is_read_only());
            let disk = self.disk(&device)?;
            return match grows.map(|filesystem| block::grow_online(filesystem, &mount, &disk)) {
                None | Some(Err(block::Error::OnlineGrowthRefused { .. })) => Ok(()),
                Some(grown) => Ok(grown?),
            };
        }
        if let Some(elsewhere) = self.node.devices.mount_besides(id, &[])? {
            return Err(Error::StillMounted(elsewhere));
        }
        // A kill may have left them on.
        pods.set(device.number(), Limits::default())?;
        let disk = match secrets.filter(|_| !holder.read_only) {
            Some(secrets) => self.unlock(&device, secrets)?,
            None => self.disk(&device)?,
        };
        let mount = match filesystem {
            Some(filesystem) if holder.read_only => Mount::new(filesystem, &disk, &options)?,
            Some(filesystem) => self.mount(filesystem, &disk, &options)?,
            None => Mount::of_device(&disk, options.is_read_only())?,
        };
        let is_writable_ext4 = filesystem == Some(Filesystem::Ext4) && !options.is_read_only();
        let journals_data =
            if is_writable_ext4 { ext4::journals_data(&disk)? } else { self.record.journals_data };
        self.update(|record| {
            record.is_prepared |= record.header.is_some() && holder.read_only;
            record.journals_data = journals_data;
        })?;
        if is_writable_ext4 {
            check_enforceable(&self.record, limits)?;
        }
        if !limits.is_none() {
            pods.set(device.number(), limits)?;
        }
        self.place(mount, &point, access)
    }

    /// The mount at `path`, if an earlier call made it. Fails if a different one is there.
    pub(in crate::node) fn already_at(
        &self,
        path: &Path,
        own: &[Source],
        read_only: bool,
    ) -> Result<Option<Mount>> {
        match Mount::at(path)? {
            None => Ok(None),
            Some((mount, Source::DeadDevice)) => {
                drop(mount);
                self.node.unmount_own(self.record.id, path).map(|()| None)
            }
            Some((_, source)) if !own.contains(&source) => Err(Error::Occupied(path.into())),
            Some((mount, _)) if mount.is_read_only()? != read_only => {
                Err(Error::MountedDifferently { path: path.into(), read_only: !read_only })
            }
            Some((mount, _)) => {
                self.node.devices.note_mount(self.record.id, path, !read_only);
                Ok(Some(mount))
            }
        }
    }

    /// Attaches `mount` at `path`, which is made if need be.
    pub(in crate::node) fn place(&self, mount: Mount, path: &Path, access: Access) -> Result<()> {
        let existed = path.exists();
        let is_writable = !mount.is_read_only()?;
        let made = match access {
            Access::Raw if existed && !path.is_dir() => Ok(()),
            Access::Raw => path
                .parent()
                .map_or(Ok(()), fs::create_dir_all)
                .and_then(|()| File::create(path).map(drop)),
            // An eviction leaves an empty file.
            Access::Mount(_) if self.pool.is_shared() && path.is_file() => {
                remove_mount_point(path)?;
                fs::create_dir(path)
            }
            Access::Mount(_) => fs::create_dir_all(path),
        };
        made.map_err(|cause| Error::BadMountPoint { path: path.into(), cause })?;
        failpoint::reached("mount.prepared");
        if let Err(error) = mount.attach(path) {
            if !existed {
                remove_mount_point(path)?;
            }
            return Err(error.into());
        }
        self.node.devices.note_mount(self.record.id, path, is_writable);
        failpoint::reached("mount.attached");
        Ok(())
    }
}

/// Removes an empty folder or an empty file. Anything else is not the driver's, and stays.
pub(in crate::node) fn remove_mount_point(path: &Path) -> Result<()> {
    use std::io::ErrorKind::{DirectoryNotEmpty, NotADirectory, ResourceBusy};
    let removed = path.symlink_metadata().and_then(|metadata| match metadata {
        folder if folder.is_dir() => fs::remove_dir(path),
        file if file.is_file() && file.len() == 0 => fs::remove_file(path),
        _ => Ok(()),
    });
    match if_exists(removed) {
        Err(error) if matches!(error.kind(), DirectoryNotEmpty | NotADirectory | ResourceBusy) => {
            Ok(())
        }
        removed => Ok(removed.map(drop).doing(format_args!("remove {path:?}"))?),
    }
}
