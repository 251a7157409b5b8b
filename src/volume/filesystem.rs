//! Brings a volume's filesystem to where it can be handed out: made, checked, mounted and grown.

use super::{Error, Result, Volume};
use crate::block::ext4::{self, Superblock};
use crate::block::{self, Filesystem, LoopDevice, MkfsOptions, Mount, MountOptions, mkfs};
use crate::failpoint;
use crate::pool::{Content, Lock};

impl Volume<'_> {
    /// Mounts the filesystem, attached nowhere yet.
    pub(super) fn mount(
        &mut self,
        filesystem: Filesystem,
        device: &LoopDevice,
        options: &MountOptions,
    ) -> Result<Mount> {
        if device.is_read_only() {
            return Ok(Mount::new(filesystem, device, options)?);
        }
        if self.is_unformatted() {
            return self.format(filesystem, device, options);
        }
        if filesystem == Filesystem::Ext4 {
            self.mend_ext4(device, options.is_read_only())?;
        }
        let mount = Mount::new(filesystem, device, options)?;
        if options.is_read_only() {
            return Ok(mount);
        }
        match block::grow_online(filesystem, &mount, device) {
            Err(block::Error::OnlineGrowthRefused(_)) => drop(mount),
            grown => return Ok(grown.map(|()| mount)?),
        }
        self.grow_ext4_offline(device)?;
        self.mount_tidy(filesystem, device, options)
    }

    /// A read-only device can be neither formatted nor have its log replayed, so if the volume needs
    /// either, that is done first through a writable one.
    pub(super) fn read_only_device(&mut self, filesystem: Filesystem) -> Result<LoopDevice> {
        let mut read_only = MountOptions::default();
        read_only.force_read_only();
        if !self.is_unformatted() && !self.record.resizing {
            let device = self.device(true)?;
            if Mount::new(filesystem, &device, &read_only).is_ok() {
                return Ok(device);
            }
        }
        drop(self.mount(filesystem, &self.device(false)?, &read_only)?);
        self.device(true)
    }

    fn is_unformatted(&self) -> bool {
        matches!(self.record.content, Content::Blank | Content::Formatting)
    }

    /// The filesystem is recorded only once it is complete, and can be reached only after that.
    fn format(&mut self, filesystem: Filesystem, device: &LoopDevice, options: &MountOptions) -> Result<Mount> {
        let (size, layout) = (self.record.size, self.record.layout.clone());
        let mkfs_options = MkfsOptions::parse(filesystem, &layout.mkfs_options)?;
        let image = self.pool.image(&self.record, Lock::None)?;
        match self.record.content {
            Content::Blank if image.looks_blank(size)? => self.update(|record| record.content = Content::Formatting)?,
            Content::Formatting if !device.is_mounted()? => {
                image.erase(size)?;
                self.pool.replenish(&self.record, &image);
            }
            _ => return Err(Error::NotBlank(self.record.id)),
        }
        mkfs::format(filesystem, &image, layout.sector_size, &mkfs_options)?;
        failpoint::reached("mkfs.finished");
        image.flush()?;
        device.drop_cache()?;

        let mount = self.mount_tidy(filesystem, device, options)?;
        self.update(|record| record.content = Content::Filesystem(filesystem))?;
        Ok(mount)
    }

    /// Mounts a filesystem that mkfs or e2fsck may just have given an empty `lost+found`.
    fn mount_tidy(&self, filesystem: Filesystem, device: &LoopDevice, options: &MountOptions) -> Result<Mount> {
        if filesystem == Filesystem::Ext4 && options.is_read_only() {
            self.mount_tidy(filesystem, device, &MountOptions::default())?;
        }
        let mount = Mount::new(filesystem, device, options)?;
        if filesystem == Filesystem::Ext4 && !options.is_read_only() {
            ext4::remove_lost_and_found(&mount)?;
        }
        Ok(mount)
    }

    fn mend_ext4(&mut self, device: &LoopDevice, read_only: bool) -> Result<()> {
        if self.record.resizing {
            ext4::recover_from_growth(device)?;
        } else if !read_only && Superblock::read(device)?.is_some_and(|superblock| superblock.has_errors()) {
            ext4::check(device)?;
        } else {
            return Ok(());
        }
        self.mount_tidy(Filesystem::Ext4, device, &MountOptions::default())?;
        self.update(|record| record.resizing = false)
    }

    fn grow_ext4_offline(&mut self, device: &LoopDevice) -> Result<()> {
        if device.is_mounted()? || !Superblock::read(device)?.is_some_and(|ext4| ext4.is_safe_to_grow_offline()) {
            tracing::warn!("the ext4 keeps its size: it is mounted elsewhere, or its layout is unsafe to grow offline");
            return Ok(());
        }
        ext4::check(device)?;
        self.update(|record| record.resizing = true)?;
        ext4::grow_offline(device)?;
        failpoint::reached("resize.finished");
        self.update(|record| record.resizing = false)
    }
}
