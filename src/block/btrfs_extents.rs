//! Frees the space that partly overwritten btrfs extents hold on to.
//!
//! btrfs frees an extent only when no part of it is in use. Blocks that an image replaced while a
//! snapshot shared them therefore stay allocated after the snapshot has gone. Moving the rest of
//! the extent elsewhere frees them.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{Advice, FallocateFlags};

use super::copy::{Buffer, chunks};
use super::sys;

/// An extent is left as it is if less than this fraction of it is wasted, since moving it costs far
/// more.
const WASTE_WORTH_FREEING: u64 = 32;

/// What a file still uses of one extent.
#[derive(Default)]
pub struct Remnant {
    extent_size: u64,
    pub used: u64,
    pieces: Vec<Piece>,
}

struct Piece {
    range: Range<u64>,
    is_unwritten: bool,
}

/// The extents of a file that are worth moving, those with least to move first.
pub fn remnants(file: &File) -> io::Result<Vec<Remnant>> {
    const HEADER_SIZE: usize = 32;
    const ITEM_SIZE: usize = 53;
    const PREALLOCATED: u8 = 2;
    let inode = file.metadata()?.ino();
    let mut by_address = HashMap::<u64, Remnant>::new();
    let mut next_offset = 0;
    while let (count @ 1.., items) = sys::btrfs_extent_items(file, inode, next_offset)? {
        let mut rest = &items[..];
        for _ in 0..count {
            // `struct btrfs_ioctl_search_header`, and then `struct btrfs_file_extent_item`.
            let offset = u64::from_ne_bytes(field(rest, 16));
            let length = u32::from_ne_bytes(field(rest, 28)) as usize;
            let (item, following) = rest[HEADER_SIZE..].split_at(length);
            rest = following;
            next_offset = offset + 1;
            let is_plain = length == ITEM_SIZE && item[16] == 0 && item[20] != 0;
            if is_plain && let address @ 1.. = u64::from_le_bytes(field(item, 21)) {
                let used = u64::from_le_bytes(field(item, 45));
                let remnant = by_address.entry(address).or_default();
                remnant.extent_size = u64::from_le_bytes(field(item, 29));
                remnant.used += used;
                remnant.pieces.push(Piece {
                    range: offset..offset + used,
                    is_unwritten: item[20] == PREALLOCATED,
                });
            }
        }
    }
    let is_wasteful = |remnant: &Remnant| {
        remnant.used < remnant.extent_size - remnant.extent_size / WASTE_WORTH_FREEING
    };
    let mut wasteful: Vec<_> = by_address.into_values().filter(is_wasteful).collect();
    wasteful.sort_by_key(|remnant| remnant.used);
    Ok(wasteful)
}

fn field<const LENGTH: usize>(bytes: &[u8], offset: usize) -> [u8; LENGTH] {
    std::array::from_fn(|index| bytes[offset + index])
}

impl Remnant {
    /// Gives the file new blocks for these pieces, by way of an empty `scratch` file beside it.
    ///
    /// The file may be in use, because the kernel swaps blocks only if they still hold the same
    /// bytes. Returns false if some were written meanwhile, and so have stayed.
    pub fn relocate(&self, file: &File, scratch: &File) -> io::Result<bool> {
        let size = file.metadata()?.len();
        let mut buffer = Buffer::default();
        let mut is_complete = true;
        for piece in &self.pieces {
            for chunk in chunks(std::iter::once(Ok(piece.range.clone())), size) {
                let chunk = chunk?;
                let length = chunk.end - chunk.start;

                buffer.read(file, &chunk)?;
                scratch.set_len(size)?;
                if piece.is_unwritten {
                    rustix::fs::fallocate(scratch, FallocateFlags::empty(), chunk.start, length)?;
                } else {
                    scratch.write_all_at(&buffer, chunk.start)?;
                }
                // A page that was read beside a direct write can be stale. The kernel has to
                // compare what it reads while it keeps writers out.
                rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
                is_complete &= sys::deduplicate(scratch, file, chunk.start, length)?;
                scratch.set_len(0)?;
                rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
            }
        }
        Ok(is_complete)
    }
}
