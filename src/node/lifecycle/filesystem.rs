//! Brings a volume's filesystem to where it can be handed out: made, checked, mounted and grown.

use crate::block::ext4::{self, Superblock};
use crate::block::mkfs::Target;
use crate::block::{
    self, Disk, Filesystem, LoopDevice, MkfsOptions, Mount, MountOptions, btrfs, mkfs,
};
use crate::failpoint;
use crate::node::{Error, Result, Secrets, Volume};
use crate::os::together;
use crate::pool::{Content, Lock};

impl Volume<'_> {
    /// Mounts the filesystem on a writable device, attached nowhere yet.
    pub(in crate::node) fn mount(
        &mut self,
        filesystem: Filesystem,
        device: &Disk,
        options: &MountOptions,
    ) -> Result<Mount> {
        if self.is_unformatted() {
            if device.is_mounted()? {
                return Err(Error::NotBlank(self.record.id));
            }
            self.format(filesystem, device)?;
            device.drop_cache()?;
            // Nobody can reach the mount before this returns, so it need not wait for the record.
            let record = || self.update(|record| record.content = Content::Filesystem(filesystem));
            let (recorded, mount) =
                together(record, || mount_tidied(filesystem, device, options, true));
            return recorded.and(mount);
        }
        if self.record.needs_new_id {
            btrfs::replay_and_renew_id(device)?;
            self.update(|record| record.needs_new_id = false)?;
        }
        let was_checked =
            filesystem == Filesystem::Ext4 && self.mend_ext4(device, options.is_read_only())?;
        let mount = mount_tidied(filesystem, device, options, was_checked)?;
        if options.is_read_only() {
            return Ok(mount);
        }
        match block::grow_online(filesystem, &mount, device) {
            Err(block::Error::OnlineGrowthRefused { .. }) if filesystem == Filesystem::Ext4 => {
                drop(mount)
            }
            // Mounting resumes a balance, and the pod must not wait for that.
            Err(block::Error::OnlineGrowthRefused { .. }) => return Ok(mount),
            grown => return Ok(grown.map(|()| mount)?),
        }
        self.grow_ext4_offline(device)?;
        mount_tidied(filesystem, device, options, true)
    }

    /// A read-only device can be neither formatted nor have its log replayed, so if the volume
    /// needs either, that is done first through a writable one. The device is left unlocked.
    pub(in crate::node) fn read_only_device(
        &mut self,
        filesystem: Option<Filesystem>,
        secrets: &Secrets,
    ) -> Result<LoopDevice> {
        let mut read_only = MountOptions::default();
        read_only.force_read_only();
        let needs_work = self.is_unformatted() || self.record.resizing || self.record.needs_new_id;
        if !(self.lacks_header() || needs_work && filesystem.is_some()) {
            let device = self.device(true)?;
            if !self.node.devices.mounts(self.record.id)?.is_empty() {
                return Ok(device);
            }
            let disk = self.unlock(&device, secrets)?;
            if filesystem.is_none_or(|filesystem| Mount::new(filesystem, &disk, &read_only).is_ok())
            {
                return Ok(device);
            }
        }
        if let Some(other) = self.record.holders.iter().find(|holder| holder.node != self.node.id())
        {
            return Err(Error::AttachedTo(other.node.clone()));
        }
        {
            let writable = self.device(false)?;
            self.check_not_stopped(&writable)?;
            let disk = self.unlock(&writable, secrets)?;
            filesystem.map(|filesystem| self.mount(filesystem, &disk, &read_only)).transpose()?;
        }
        let device = self.device(true)?;
        self.unlock(&device, secrets).map(|_| device)
    }

    fn is_unformatted(&self) -> bool {
        matches!(self.record.content, Content::Blank | Content::Formatting)
    }

    /// Leaves a durable filesystem, and a record that still says that mkfs may be repeated.
    fn format(&mut self, filesystem: Filesystem, device: &Disk) -> Result<()> {
        let data = self.record.data_start()..self.record.size;
        let layout = self.record.layout.clone();
        // On a shared image mkfs would go on writing after this node had been fenced, through its
        // own descriptor. And on a file, mkfs.xfs refuses a sector that is smaller than the pool's.
        let has_small_sectors = filesystem == Filesystem::Xfs && layout.sector_size < 4096;
        let needs_device =
            self.pool.is_shared() || self.record.header.is_some() || has_small_sectors;
        let mkfs_options = MkfsOptions::parse(filesystem, &layout.mkfs_options)?;
        let image = self.pool.image(&self.record, Lock::LeaseOnly)?;
        let is_zeroed = self.record.content == Content::Blank && self.record.header.is_none();
        match self.record.content {
            Content::Blank if image.looks_blank(data.clone())? => {
                self.update(|record| record.content = Content::Formatting)?
            }
            Content::Formatting if needs_device => {}
            Content::Formatting => {
                image.erase(data, layout.provisioning)?;
                self.pool.replenish(&self.record, &image);
            }
            _ => return Err(Error::NotBlank(self.record.id)),
        }
        let target =
            if needs_device { Target::Device { device, is_zeroed } } else { Target::Image(&image) };
        mkfs::format(filesystem, target, layout.sector_size, &mkfs_options)?;
        failpoint::reached("mkfs.finished");
        Ok(image.flush()?)
    }

    /// Returns whether e2fsck ran.
    fn mend_ext4(&mut self, device: &Disk, read_only: bool) -> Result<bool> {
        if self.record.resizing {
            // On a full or failing disk, e2fsck would take what it cannot read or write for damage.
            self.check_disk()?;
            ext4::recover_from_growth(device)?;
            self.update(|record| record.resizing = false)?;
        } else if !read_only
            && Superblock::read(device.file())?.is_some_and(|superblock| superblock.has_errors())
        {
            ext4::check(device)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn grow_ext4_offline(&mut self, device: &Disk) -> Result<()> {
        if device.is_mounted()?
            || !Superblock::read(device.file())?.is_some_and(|ext4| ext4.is_safe_to_grow_offline())
        {
            tracing::warn!(
                "the ext4 keeps its size: it is mounted elsewhere, or its layout is unsafe to grow \
                 offline"
            );
            return Ok(());
        }
        self.check_disk()?;
        ext4::check(device)?;
        self.update(|record| record.resizing = true)?;
        ext4::grow_offline(device)?;
        failpoint::reached("resize.finished");
        self.update(|record| record.resizing = false)
    }
}

/// `is_fresh` says that mkfs or e2fsck has just run, and so may have made a `lost+found`.
fn mount_tidied(
    filesystem: Filesystem,
    device: &Disk,
    options: &MountOptions,
    is_fresh: bool,
) -> Result<Mount> {
    let is_ext4 = filesystem == Filesystem::Ext4;
    if is_ext4 && is_fresh && options.is_read_only() {
        mount_tidied(filesystem, device, &MountOptions::default(), true)?;
    }
    let mount = Mount::new(filesystem, device, options)?;
    if is_ext4 && !options.is_read_only() {
        ext4::remove_lost_and_found(&mount, is_fresh)?;
    }
    Ok(mount)
}
