//! What a pool's filesystem can do, found by trying.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use rustix::fs::{AtFlags, FallocateFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::Directory;
use crate::block::extents;
use crate::quantity::MIB;

#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    /// Whether allocating a file really sets its space aside.
    pub reserves: bool,
    /// Whether files can share blocks.
    pub reflinks: bool,
    /// Whether they can tell which they share. Over NFS they cannot.
    pub maps_extents: bool,
    /// Whether a reflink shares even blocks that were never written, as on btrfs.
    pub(super) shares_unwritten: bool,
    pub largest_file: u64,
    pub(super) is_tried: bool,
}

impl Abilities {
    /// A pool that is full or read-only cannot be tried, and is taken to be ordinary.
    pub(super) fn probe(directory: &Directory) -> Self {
        // Other nodes may be trying a shared pool at the same moment.
        let own = if directory.folders.is_some() { uuid::Uuid::new_v4().to_string() } else { String::new() };
        let names = [format!("probe{own}"), format!("probe-copy{own}")];
        let files =
            names.each_ref().map(|name| directory.open_named(name, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC));
        let mut found = Self {
            reserves: true,
            reflinks: false,
            maps_extents: false,
            shares_unwritten: false,
            largest_file: (1 << 63) - MIB,
            is_tried: false,
        };
        let is_allocated = |file: &File| file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 >= MIB);
        if let [Ok(file), Ok(copy)] = &files {
            found.largest_file = largest_file(file);
            let hides_holes = copy.set_len(MIB).is_ok() && is_allocated(copy);
            directory.hides_holes.store(hides_holes, Ordering::Relaxed);
            let allocated = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, MIB);
            found.is_tried = matches!(allocated, Ok(()) | Err(Errno::OPNOTSUPP));
            found.reserves = match allocated {
                Ok(()) => !hides_holes && is_allocated(file),
                Err(errno) => errno != Errno::OPNOTSUPP,
            };
            found.maps_extents = extents::total(file, |_| true).is_ok();
            found.reflinks = (found.maps_extents || directory.folders.is_some())
                && copy.set_len(0).is_ok()
                && file.set_len(MIB).is_ok()
                && rustix::fs::ioctl_ficlone(copy, file).is_ok();
            found.shares_unwritten = is_allocated(copy);
        }
        files.into_iter().flatten().for_each(|file| _ = file.set_len(0));
        names.iter().for_each(|name| _ = rustix::fs::unlinkat(&directory.handle, name, AtFlags::empty()));
        found
    }
}

/// Seeking past the filesystem's limit fails, so the limit can be found a bit at a time.
fn largest_file(file: &File) -> u64 {
    let fits = |size| rustix::fs::seek(file, SeekFrom::Start(size)).is_ok();
    (MIB.ilog2()..63).rev().fold(0, |size, bit| if fits(size | 1 << bit) { size | 1 << bit } else { size })
}
