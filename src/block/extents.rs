//! Which parts of a file hold data.

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

/// The parts of `within` that may hold data, ascending. Everything else reads as zeros.
pub fn data_ranges(file: &File, within: Range<u64>) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let mut position = within.start;
    std::iter::from_fn(move || {
        if position >= within.end {
            return None;
        }
        let found =
            seek(file, SeekFrom::Data(position)).and_then(|start| Ok(start..seek(file, SeekFrom::Hole(start))?));
        position = found.as_ref().map_or(within.end, |range| range.end);
        match found {
            Ok(range) => (range.start < within.end).then(|| Ok(range.start..range.end.min(within.end))),
            Err(Errno::NXIO) => None,
            Err(errno) => Some(Err(errno.into())),
        }
    })
}

pub fn is_zero(bytes: &[u8]) -> bool {
    const ZEROS: [u8; 4096] = [0; 4096];
    bytes.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}
