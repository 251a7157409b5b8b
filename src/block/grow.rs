//! Grows a mounted filesystem to fill its device.

use rustix::io::Errno;

use super::ext4::Superblock;
use super::sys::{self, XfsGrowth};
use super::{Disk, Error, Filesystem, Mount, Result};
use crate::os::Context;

/// XFS leaves out a last allocation group of fewer blocks than this.
const XFS_SMALLEST_GROUP: u64 = 64;

fn needs_growth(filesystem: Filesystem, mount: &Mount, device: &Disk) -> Result<bool> {
    let size = device.size()?;
    Ok(match filesystem {
        Filesystem::Xfs => {
            let geometry = sys::xfs_geometry(&mount.root()?).doing("measure the xfs")?;
            size / u64::from(geometry.block_size) >= geometry.data_blocks + XFS_SMALLEST_GROUP
        }
        Filesystem::Ext4 => Superblock::read(device)?.is_some_and(|superblock| superblock.is_smaller_than(size)),
        Filesystem::Btrfs => sys::btrfs_size(&mount.root()?).doing("measure the btrfs")? < size,
    })
}

/// Does nothing if the filesystem already fills the device. `mount` may be a read-only bind mount.
pub fn grow_online(filesystem: Filesystem, mount: &Mount, device: &Disk) -> Result<()> {
    if !needs_growth(filesystem, mount, device)? {
        return Ok(());
    }
    let view;
    let mut writable = mount;
    if mount.is_read_only()? {
        view = mount.writable_view()?;
        writable = &view;
    }
    if writable.is_read_only()? {
        return Err(Error::ReadOnlyGrowth);
    }

    let (root, size) = (writable.root()?, device.size()?);
    match filesystem {
        Filesystem::Xfs => {
            let geometry = sys::xfs_geometry(&root).doing("measure the xfs")?;
            let blocks = size / u64::from(geometry.block_size);
            let growth = XfsGrowth { blocks, max_inode_percent: geometry.max_inode_percent };
            sys::xfs_grow(&root, &growth).doing("grow the xfs")?;
        }
        Filesystem::Ext4 => {
            let Some(superblock) = Superblock::read(device)? else { return Ok(()) };
            match rustix::fs::ext4_ioc_resize_fs(&root, size / superblock.block_size()) {
                Err(Errno::PERM) if superblock.has_errors() => {
                    return Err(Error::OnlineGrowthRefused("it has recorded errors, and must be checked first"));
                }
                Err(Errno::PERM) => return Err(Error::OnlineGrowthRefused("the driver lacks CAP_SYS_RESOURCE")),
                grown => grown.doing("grow the ext4")?,
            }
        }
        Filesystem::Btrfs => sys::btrfs_grow(&root).doing("grow the btrfs")?,
    }
    Ok(())
}
