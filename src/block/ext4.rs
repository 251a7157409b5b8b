//! What only ext4 needs: checks before mounting, offline growth and `lost+found`.

use std::fs::File;

use rustix::fs::AtFlags;
use rustix::io::Errno;

use super::copy::Buffer;
use super::tool::{E2FSCK, RESIZE2FS, TUNE2FS};
use super::{Disk, Error, Mount, Result};
use crate::os::Context;

const LOST_AND_FOUND: &str = "lost+found";

/// The primary superblock. It is only ever read.
pub struct Superblock([u8; 1024]);

impl Superblock {
    /// Returns `None` if the device does not start like an ext4.
    pub fn read(device: &File) -> Result<Option<Self>> {
        let mut start = Buffer::default();
        start.read(device, &(0..2048)).doing("read the ext4 superblock")?;
        let mut superblock = Self([0; 1024]);
        superblock.0.copy_from_slice(&start[1024..]);
        let is_plausible = superblock.field(0x38, 2) == 0xEF53 && superblock.field(0x18, 4) <= 6;
        Ok((is_plausible && superblock.field(0x20, 4) > 0).then_some(superblock))
    }

    fn field(&self, offset: usize, length: usize) -> u64 {
        self.0[offset..offset + length]
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    /// Whether the kernel has met corruption. A journal that awaits replay is no error: mounting
    /// replays it.
    pub fn has_errors(&self) -> bool {
        const ERROR_STATE: u64 = 2;
        self.field(0x3A, 2) & ERROR_STATE != 0
    }

    /// Only this layout survived being killed in the middle of `resize2fs`.
    pub fn is_safe_to_grow_offline(&self) -> bool {
        const RESIZE_INODE: u64 = 0x10;
        const META_BG: u64 = 0x10;
        self.field(0x5C, 4) & RESIZE_INODE == 0 && self.field(0x60, 4) & META_BG != 0
    }

    /// It is chosen by mkfs, and does not grow with the filesystem.
    pub fn journal_size(&self) -> u64 {
        self.field(0x148, 4) << 32 | self.field(0x14C, 4)
    }

    pub(super) fn block_size(&self) -> u64 {
        1024 << self.field(0x18, 4)
    }

    /// A last group too small for its own tables is left out, so a full-grown ext4 may end early.
    pub fn is_smaller_than(&self, device_size: u64) -> bool {
        let blocks = self.field(0x04, 4) | self.field(0x150, 4) << 32;
        let available = device_size / self.block_size();
        let tail = available % self.field(0x20, 4);
        let tables = self.field(0x28, 4) * self.field(0x58, 2) / self.block_size();
        blocks < if tail < tables + 64 { available - tail } else { available }
    }
}

/// Checks the filesystem, making only the repairs that e2fsck holds safe without a person.
pub fn check(device: &Disk) -> Result<()> {
    fsck(device, "-fp")
}

/// Mends what an interrupted [`grow_offline`] left. The filesystem was clean before that began.
pub fn recover_from_growth(device: &Disk) -> Result<()> {
    fsck(device, "-fy")
}

fn fsck(device: &Disk, mode: &str) -> Result<()> {
    let output = E2FSCK.output(&[mode, "-Enodiscard", &device.to_string()])?;
    match output.status.code() {
        // Clean, or corrected.
        Some(0..=3) => Ok(()),
        Some(4..=15) => {
            Err(Error::NeedsRepair { device: device.to_string(), findings: output.summary() })
        }
        _ => Err(E2FSCK.failure(output)),
    }
}

/// Grows an unmounted filesystem that has just passed [`check`].
pub fn grow_offline(device: &Disk) -> Result<()> {
    RESIZE2FS.run(&["-f", &device.to_string()])
}

/// Grows an unmounted ext4 of any layout. An interruption can ruin it, so it must be a copy that is
/// then thrown away.
pub(super) fn grow_copy(device: &Disk) -> Result<()> {
    check(device)?;
    // resize2fs 1.47.0 corrupts a filesystem that has this feature, if it grows it far enough.
    TUNE2FS.run(&["-O", "^resize_inode", &device.to_string()])?;
    recover_from_growth(device)?;
    grow_offline(device)?;
    E2FSCK.run(&["-fn", &device.to_string()])
}

/// Whether the ext4 that is mounted from `device` writes file data through its journal.
pub fn journals_data(device: &Disk) -> Result<bool> {
    let options = std::fs::read_to_string(format!("/proc/fs/ext4/{}/options", device.name));
    Ok(options
        .doing("read the options of the ext4")?
        .lines()
        .any(|option| option == "data=journal"))
}

/// e2fsck takes its absence for damage.
pub(super) fn make_lost_and_found(mount: &Mount) -> Result<()> {
    Ok(rustix::fs::mkdirat(mount.root()?, LOST_AND_FOUND, rustix::fs::Mode::RWXU)
        .doing("make lost+found")?)
}

/// Removes an empty `lost+found`, because databases refuse a data directory that is not empty.
/// Unless it `is_fresh`, only mkfs's own goes, known by its inode and its preallocated blocks.
/// Nothing is synced: if a crash brings it back, the next mount removes it again.
pub fn remove_lost_and_found(mount: &Mount, is_fresh: bool) -> Result<()> {
    const FIRST_INODE: u64 = 11;
    let root = mount.root()?;
    let Ok(found) = rustix::fs::statat(&root, LOST_AND_FOUND, AtFlags::SYMLINK_NOFOLLOW) else {
        return Ok(());
    };
    if !is_fresh && (found.st_ino != FIRST_INODE || found.st_size <= 4096) {
        return Ok(());
    }
    match rustix::fs::unlinkat(&root, LOST_AND_FOUND, AtFlags::REMOVEDIR) {
        Err(Errno::NOTEMPTY | Errno::NOTDIR) => Ok(()),
        removed => Ok(removed.doing("remove lost+found")?),
    }
}
