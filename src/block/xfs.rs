//! What only xfs needs, both as a pool and inside a volume.

use std::fs::File;

use linux_raw_sys::general::{FS_XFLAG_COWEXTSIZE, FS_XFLAG_EXTSZINHERIT};
use rustix::fs::FallocateFlags;

use super::copy::Buffer;
use super::extents::data_ranges;
use super::{Result, sys};
use crate::os::Context;

/// Makes a write to a shared block take one new block. By default it takes 32, and holds on to the
/// rest for minutes. On a folder, this sets what new files inherit.
pub fn copy_on_write_by_block(file: &File) -> Result<()> {
    let set = || {
        let block_size = sys::xfs_geometry(file)?.block_size;
        let mut attributes = sys::file_attributes(file)?;
        // An inherited allocation hint would count for copy-on-write too.
        let inherits_hint = attributes.fsx_xflags & FS_XFLAG_EXTSZINHERIT != 0;
        if attributes.fsx_cowextsize == block_size && !inherits_hint {
            return Ok(());
        }
        if inherits_hint {
            attributes.fsx_xflags &= !FS_XFLAG_EXTSZINHERIT;
            attributes.fsx_extsize = 0;
        }
        attributes.fsx_xflags |= FS_XFLAG_COWEXTSIZE;
        attributes.fsx_cowextsize = block_size;
        sys::set_file_attributes(file, &attributes)
    };
    Ok(set().doing("set the copy-on-write extent size")?)
}

/// Has xfs notice that a file shares no blocks any more. Until it does, direct I/O must come in
/// whole blocks.
pub fn clear_reflink_flag(file: &File) -> Result<()> {
    // Unsharing any range checks the whole file. It also allocates the range, so one with data is
    // taken.
    let clear = || {
        let start =
            data_ranges(file, 0..u64::MAX).next().transpose()?.map_or(0, |range| range.start);
        let unshare = FallocateFlags::UNSHARE_RANGE | FallocateFlags::KEEP_SIZE;
        std::io::Result::Ok(rustix::fs::fallocate(file, unshare, start, 1)?)
    };
    Ok(clear().doing("unshare the image")?)
}

/// The blocks that a mounted xfs keeps back for updating extent maps once it is full. New data
/// cannot take them.
pub struct MapReserve {
    block_size: u64,
    /// What xfs keeps by itself.
    default_blocks: u64,
}

impl MapReserve {
    pub fn of(file: &File) -> Result<Self> {
        let geometry = sys::xfs_geometry(file).doing("measure the xfs")?;
        Ok(Self {
            block_size: geometry.block_size.into(),
            default_blocks: (geometry.data_blocks / 20).min(8192),
        })
    }

    /// Enough for `bytes` of extent maps, with half of the default left for other files.
    fn blocks_for(&self, bytes: u64) -> u64 {
        self.default_blocks.max(self.default_blocks / 2 + bytes.div_ceil(self.block_size))
    }

    pub fn is_sized_for(&self, file: &File, bytes: u64) -> bool {
        sys::xfs_reserve(file).is_ok_and(|reserve| reserve.blocks == self.blocks_for(bytes))
    }

    /// Sizes the reserve for `bytes` of extent maps, until the filesystem is next mounted. It grows
    /// by at most `affordable` bytes, because xfs would take every free block to fill it.
    pub fn hold(&self, file: &File, bytes: u64, affordable: u64) -> nix::Result<()> {
        let most = sys::xfs_reserve(file)?.blocks + affordable / self.block_size;
        sys::xfs_set_reserve(file, self.blocks_for(bytes).min(most))
    }

    /// The bytes that [`Self::hold`] has taken out of the filesystem's free space.
    pub fn held(&self, file: &File) -> u64 {
        let available = sys::xfs_reserve(file).map_or(0, |reserve| reserve.available_blocks);
        available.saturating_sub(self.default_blocks) * self.block_size
    }
}

/// The size of an allocation group, which mkfs fixes for good, or `None` if the device does not
/// start like an xfs.
pub fn group_size(device: &File) -> Result<Option<u64>> {
    let mut superblock = Buffer::default();
    superblock.read(device, &(0..4096)).doing("read the xfs superblock")?;
    let field = |offset: usize| {
        superblock[offset..offset + 4].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
    };
    let block_size = field(4);
    let blocks_in_group = field(84);
    Ok(Some(block_size * blocks_in_group)
        .filter(|size| superblock.starts_with(b"XFSB") && *size > 0))
}
