//! Grows a filesystem to fill its device.

use rustix::io::Errno;

use super::ext4::Superblock;
use super::sys::{self, XfsGrowth};
use super::{Disk, Error, Filesystem, Mount, MountOptions, Result, ext4};
use crate::os::Context;

/// XFS leaves out a last allocation group of fewer blocks than this.
const XFS_SMALLEST_GROUP: u64 = 64;
const BTRFS_SECTOR: u64 = 4096;

fn needs_growth(filesystem: Filesystem, mount: &Mount, device: &Disk) -> Result<bool> {
    let size = device.size()?;
    Ok(match filesystem {
        Filesystem::Xfs => {
            let geometry = sys::xfs_geometry(&mount.root()?).doing("measure the xfs")?;
            size / u64::from(geometry.block_size) >= geometry.data_blocks + XFS_SMALLEST_GROUP
        }
        Filesystem::Ext4 => Superblock::read(device.file())?
            .is_some_and(|superblock| superblock.is_smaller_than(size)),
        Filesystem::Btrfs => {
            sys::btrfs_size(&mount.root()?).doing("measure the btrfs")? + BTRFS_SECTOR <= size
        }
    })
}

/// For a copy that is mounted nowhere, and is thrown away if this fails or is interrupted.
pub fn grow_copy(filesystem: Filesystem, device: &Disk) -> Result<()> {
    let mount = Mount::new(filesystem, device, &MountOptions::default())?;
    match grow_online(filesystem, &mount, device) {
        Err(Error::OnlineGrowthRefused { .. }) if filesystem == Filesystem::Ext4 => drop(mount),
        grown => return grown,
    }
    ext4::grow_copy(device)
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

    let root = writable.root()?;
    let size = device.size()?;
    let refused = |cause, way_out| Err(Error::OnlineGrowthRefused { filesystem, cause, way_out });
    match filesystem {
        Filesystem::Xfs => {
            let geometry = sys::xfs_geometry(&root).doing("measure the xfs")?;
            let blocks = size / u64::from(geometry.block_size);
            let growth = XfsGrowth { blocks, max_inode_percent: geometry.max_inode_percent };
            sys::xfs_grow(&root, &growth).doing("grow the xfs")?;
        }
        Filesystem::Ext4 => {
            let Some(superblock) = Superblock::read(device.file())? else { return Ok(()) };
            let way_out = match superblock.is_safe_to_grow_offline() {
                true => "it grows when it is next staged",
                false => {
                    "its layout is unsafe to grow offline; unless it is encrypted, restore a \
                     snapshot into a larger claim"
                }
            };
            match rustix::fs::ext4_ioc_resize_fs(&root, size / superblock.block_size()) {
                Err(Errno::PERM) if superblock.has_errors() => {
                    return refused("it has recorded errors, and must be checked first", way_out);
                }
                Err(Errno::PERM) => return refused("the driver lacks CAP_SYS_RESOURCE", way_out),
                grown => grown.doing("grow the ext4")?,
            }
        }
        Filesystem::Btrfs => {
            // Kubelet starts no pod while a growth fails in a way that it would retry, and a
            // balance can take hours.
            if !sys::btrfs_grow(&root).doing("grow the btrfs")? {
                return refused(
                    "a balance or the like has not ended",
                    "it grows when it is next staged after that",
                );
            }
        }
    }
    Ok(())
}
