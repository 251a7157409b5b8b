//! What a pool's filesystem can do, found by trying.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, FallocateFlags, Mode, OFlags, SeekFrom, XattrFlags};
use rustix::io::Errno;

use super::directory::open_in;
use super::{Directory, quota};
use crate::block::{Filesystem, btrfs, extents};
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
        let own = if directory.folders.is_some() {
            uuid::Uuid::new_v4().to_string()
        } else {
            String::new()
        };
        let names = [format!("probe{own}"), format!("probe-copy{own}")];
        let files = names
            .each_ref()
            .map(|name| directory.open_named(name, OFlags::RDWR | OFlags::CREATE | OFlags::TRUNC));
        let mut found = Self {
            reserves: true,
            reflinks: false,
            maps_extents: false,
            shares_unwritten: false,
            largest_file: (1 << 63) - MIB,
            is_tried: false,
        };
        let is_allocated =
            |file: &File| file.metadata().is_ok_and(|metadata| metadata.blocks() * 512 >= MIB);
        if let [Ok(file), Ok(copy)] = &files {
            let on_ceph = directory
                .is_on_ceph
                .then(|| largest_file_on_ceph(directory, &format!("probe-limit{own}")));
            found.largest_file = on_ceph.and_then(Result::ok).unwrap_or_else(|| largest_file(file));
            let hides_holes = copy.set_len(MIB).is_ok() && is_allocated(copy);

            let allocated = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, MIB);
            found.is_tried = matches!(allocated, Ok(()) | Err(Errno::OPNOTSUPP));
            found.reserves = match allocated {
                Ok(()) => !hides_holes && is_allocated(file) && !copies_on_write(directory, file),
                Err(errno) => errno != Errno::OPNOTSUPP,
            };
            directory.learn(hides_holes, found.reserves);
            found.maps_extents = extents::total(file, |_| true).is_ok();
            found.reflinks = (found.maps_extents || directory.folders.is_some())
                && copy.set_len(0).is_ok()
                && file.set_len(MIB).is_ok()
                && rustix::fs::ioctl_ficlone(copy, file).is_ok();
            found.shares_unwritten = is_allocated(copy);
        }
        files.into_iter().flatten().for_each(|file| _ = file.set_len(0));
        names
            .iter()
            .for_each(|name| _ = rustix::fs::unlinkat(&directory.handle, name, AtFlags::empty()));
        found
    }
}

/// Whether allocated blocks are good for one write only.
fn copies_on_write(directory: &Directory, file: &File) -> bool {
    match directory.filesystem {
        Some(Filesystem::Btrfs) => !btrfs::is_written_in_place(file),
        Some(Filesystem::Xfs | Filesystem::Ext4) => false,
        // A file server's btrfs shows in having no count of inodes, and its flags cannot be set
        // from here.
        None => rustix::fs::fstatvfs(file).is_ok_and(|statistics| statistics.f_files == 0),
    }
}

/// The largest whole number of MiB that `fits`, found a bit at a time.
fn largest_that(fits: impl Fn(u64) -> bool) -> u64 {
    (MIB.ilog2()..63)
        .rev()
        .fold(0, |size, bit| if fits(size | 1 << bit) { size | 1 << bit } else { size })
}

/// Seeking past the filesystem's limit fails.
fn largest_file(file: &File) -> u64 {
    largest_that(|size| rustix::fs::seek(file, SeekFrom::Start(size)).is_ok())
}

/// ceph-fuse lets a seek go anywhere, so writes are tried instead. They are made under a quota of
/// one byte, which refuses those that are within the limit, since a file that had become that long
/// would be slow to remove.
fn largest_file_on_ceph(directory: &Directory, name: &str) -> io::Result<u64> {
    rustix::fs::mkdirat(&directory.handle, name, Mode::RWXU)?;
    let search = || {
        let folder = directory.open_named(name, OFlags::DIRECTORY)?;
        rustix::fs::fsetxattr(&folder, quota::LIMIT, b"1", XattrFlags::empty())?;
        let file = open_in(&folder, "probe", OFlags::WRONLY | OFlags::CREATE)?;
        let fits = |size| rustix::io::pwrite(&file, &[0], size) == Err(Errno::DQUOT);
        if fits(MIB) {
            Ok(largest_that(fits))
        } else {
            Err(io::Error::from(io::ErrorKind::Unsupported))
        }
    };
    let largest = search();
    _ = rustix::fs::unlinkat(&directory.handle, format!("{name}/probe"), AtFlags::empty());
    _ = rustix::fs::unlinkat(&directory.handle, name, AtFlags::REMOVEDIR);
    largest
}
