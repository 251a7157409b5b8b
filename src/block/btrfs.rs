//! What only btrfs needs.

use std::fs::File;

use super::copy::Buffer;
use super::extents::is_zero;
use super::tool::{BTRFSTUNE, path_of};
use super::{Disk, Error, Filesystem, Mount, MountOptions, Result};
use crate::os::Context;

/// Whether the filesystem was not unmounted cleanly, and has synced writes in a log that mounting replays.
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

/// The same for a copy that may have crashed. If it did, this fails while its source is mounted here.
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
