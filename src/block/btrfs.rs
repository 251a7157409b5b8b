//! What only btrfs needs.

use std::fs::File;

use linux_raw_sys::general::FS_NOCOMP_FL;
use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};

use super::copy::Buffer;
use super::extents::is_zero;
use super::tool::{BTRFSTUNE, path_of};
use super::{Disk, Error, Filesystem, Mount, MountOptions, Result};
use crate::os::Context;

/// About what one extent of a file takes: its item, twice over, in leaves that are partly full.
pub const METADATA_FOR_EXTENT: u64 = 256;

/// Whether the filesystem was not unmounted cleanly, and has synced writes in a log that mounting
/// replays.
pub fn has_log(image: &File) -> Result<bool> {
    const SUPERBLOCK: u64 = 64 * 1024;
    let mut superblock = Buffer::default();
    superblock.read(image, &(SUPERBLOCK..SUPERBLOCK + 4096)).doing("read the btrfs superblock")?;
    Ok(!is_zero(&superblock[0x60..0x68]))
}

/// Gives a copy an id of its own. The kernel would take it and its source for one filesystem.
/// This rewrites little more than the superblocks, however large the image is.
pub fn renew_id(image: &File) -> Result<()> {
    // btrfstune would write over the log, and leave a filesystem that cannot be mounted.
    if has_log(image)? {
        return Err(Error::UnreplayedLog);
    }
    BTRFSTUNE.run(&["-f", "-m", &path_of(image)])
}

/// The same for a copy that may have crashed. If it did, this fails while its source is mounted
/// here.
pub fn replay_and_renew_id(disk: &Disk) -> Result<()> {
    if has_log(disk.file())? {
        Mount::new(Filesystem::Btrfs, disk, &MountOptions::default())?;
        disk.drop_cache()?;
    }
    renew_id(disk.file())
}

/// The id of the btrfs that holds `file`, if it is on one.
pub fn id_of(file: &File) -> Option<u128> {
    super::sys::btrfs_id(file).ok().map(|id| id.as_u128())
}

/// Whether a file's blocks are overwritten in place. Otherwise every write takes new ones.
pub fn is_written_in_place(file: &File) -> bool {
    ioctl_getflags(file).is_ok_and(|flags| flags.contains(IFlags::NOCOW))
}

/// Sets that for an empty file, or for the files that a folder is yet to get.
pub fn set_written_in_place(file: &File, is_wanted: bool) -> Result<()> {
    let set = || {
        let compression = IFlags::COMPRESSED | IFlags::from_bits_retain(FS_NOCOMP_FL);
        let mut flags = ioctl_getflags(file)?;
        if flags.contains(IFlags::NOCOW) == is_wanted {
            return Ok(());
        }
        // The kernel refuses the flag while any compression setting is there, even one that the
        // same call clears.
        if flags.intersects(compression) {
            flags.remove(compression);
            ioctl_setflags(file, flags)?;
        }
        flags.set(IFlags::NOCOW, is_wanted);
        ioctl_setflags(file, flags)
    };
    Ok(set().doing("turn copy-on-write off")?)
}

/// Brings the free space of the btrfs that holds `file` up to date. That counts allocations and
/// deletions only when they are committed, which can be 30 s away.
pub fn update_free_space(file: &File) -> Result<()> {
    Ok(super::sys::btrfs_commit(file).doing("commit the btrfs")?)
}
