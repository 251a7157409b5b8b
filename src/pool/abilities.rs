//! What a pool's filesystem can do, found by trying.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::Directory;
use crate::quantity::MIB;

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Whether allocating a file really sets its space aside.
    pub reserves: bool,
    pub largest_file: u64,
}

impl Abilities {
    /// A pool that is full or read-only cannot be tried, and is taken to be ordinary.
    pub(super) fn probe(directory: &Directory) -> Self {
        const NAME: &str = "probe";
        let Ok(file) = directory.open_named(NAME, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC) else {
            return Self { reserves: true, largest_file: i64::MAX.unsigned_abs() / MIB * MIB };
        };
        let reserves = match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, MIB) {
            Ok(()) => file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 >= MIB),
            Err(errno) => errno != Errno::OPNOTSUPP,
        };
        let abilities = Self { reserves, largest_file: largest_file(&file) };
        _ = file.set_len(0);
        _ = rustix::fs::unlinkat(&directory.handle, NAME, AtFlags::empty());
        abilities
    }
}

/// Seeking past the filesystem's limit fails, so the limit can be found a bit at a time.
fn largest_file(file: &File) -> u64 {
    let fits = |size| rustix::fs::seek(file, SeekFrom::Start(size)).is_ok();
    (MIB.ilog2()..63).rev().fold(0, |size, bit| if fits(size | 1 << bit) { size | 1 << bit } else { size })
}
