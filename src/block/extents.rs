//! Which parts of a file hold data.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The parts of `within` that may hold data, ascending. Everything else reads as zeros.
pub fn data_ranges(
    file: &File,
    within: Range<u64>,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut position = within.start;
    std::iter::from_fn(move || {
        if position >= within.end {
            return None;
        }
        let found = seek(file, SeekFrom::Data(position))
            .and_then(|start| Ok(start..seek(file, SeekFrom::Hole(start))?));
        position = found.as_ref().map_or(within.end, |range| range.end);
        match found {
            Ok(range) => {
                (range.start < within.end).then(|| Ok(range.start..range.end.min(within.end)))
            }
            Err(Errno::NXIO) => None,
            Err(errno) => Some(Err(errno.into())),
        }
    })
}

pub fn is_zero(bytes: &[u8]) -> bool {
    const ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// A run of a file's blocks that lie together on disk.
pub struct Extent {
    pub range: Range<u64>,
    /// Allocated, but reads as zeros.
    pub is_unwritten: bool,
    pub is_shared: bool,
    /// Where it starts on disk, if it is shared and stored as it is.
    pub shared_at: Option<u64>,
}

/// The file's extents, ascending. Writes that are still in the page cache may be missing.
pub fn extents(file: &File) -> impl Iterator<Item = io::Result<Extent>> {
    use fiemap::FiemapExtentFlags as Flags;
    let opaque = Flags::UNKNOWN | Flags::DELALLOC | Flags::ENCODED | Flags::NOT_ALIGNED;
    fiemap::Fiemap::new(file).map(move |extent| {
        let (extent, has) =
            extent.map(|extent| (extent, move |flags| extent.fe_flags.intersects(flags)))?;
        Ok(Extent {
            range: extent.fe_logical..extent.fe_logical + extent.fe_length,
            is_unwritten: has(Flags::UNWRITTEN),
            is_shared: has(Flags::SHARED),
            shared_at: (has(Flags::SHARED) && !has(opaque)).then_some(extent.fe_physical),
        })
    })
}

/// How many bytes lie in the extents that `counts` picks.
pub fn total(file: &File, counts: impl Fn(&Extent) -> bool) -> io::Result<u64> {
    extents(file)
        .map(|extent| {
            extent.map(
                |extent| if counts(&extent) { extent.range.end - extent.range.start } else { 0 },
            )
        })
        .sum()
}

/// Whether another file has any of its blocks.
pub fn shares_any(file: &File) -> io::Result<bool> {
    let first = extents(file).find(|extent| !extent.as_ref().is_ok_and(|extent| !extent.is_shared));
    Ok(first.transpose()?.is_some())
}

#[derive(Default)]
pub struct Tally {
    pub extents: u64,
    pub bytes: u64,
    /// The bytes that no other file has.
    pub unshared: u64,
}

pub fn tally(file: &File) -> io::Result<Tally> {
    extents(file).try_fold(Tally::default(), |so_far, extent| {
        let extent = extent?;
        let length = extent.range.end - extent.range.start;
        Ok(Tally {
            extents: so_far.extents + 1,
            bytes: so_far.bytes + length,
            unshared: so_far.unshared + if extent.is_shared { 0 } else { length },
        })
    })
}
