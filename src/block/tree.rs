//! A directory tree from elsewhere, to be copied into a new filesystem.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use walkdir::os::unix::MetadataExt;

use super::tool::{CP, path_of};
use super::{Mount, Result};
use crate::os::together;

/// Two of these differ if anything in the tree has changed between them.
#[derive(Debug, Default, PartialEq)]
pub struct Census {
    pub entries: u64,
    pub bytes: u64,
    last_change: (i64, i64),
}

fn walk(top: &File) -> walkdir::IntoIter {
    walkdir::WalkDir::new(format!("{}/.", path_of(top))).into_iter()
}

pub fn census(top: &File) -> io::Result<Census> {
    walk(top).try_fold(Census::default(), |so_far, entry| {
        let found = entry?.metadata()?;
        let links = if found.is_dir() { 1 } else { found.nlink().max(1) };
        Ok(Census {
            entries: so_far.entries + 1,
            bytes: so_far.bytes + found.blocks() * 512 / links,
            last_change: so_far.last_change.max((found.ctime(), found.ctime_nsec())),
        })
    })
}

/// Starts reading small files, which `cp` would wait for one at a time. It stops before it could
/// crowd the cache.
fn read_ahead(top: &File) {
    const SMALL: u64 = 256 * 1024;
    const MOST: u64 = 1 << 30;
    let mut total = 0;
    for entry in walk(top).flatten().filter(|entry| entry.file_type().is_file()) {
        let flags = nix::libc::O_NOATIME | nix::libc::O_NOFOLLOW | nix::libc::O_NONBLOCK;
        let Ok(file) = File::options().read(true).custom_flags(flags).open(entry.path()) else {
            continue;
        };
        _ = rustix::fs::fadvise(&file, 0, SMALL.try_into().ok(), rustix::fs::Advice::WillNeed);
        total += file.metadata().map_or(0, |found| found.len());
        if total > MOST {
            return;
        }
    }
}

/// Keeps owners, modes, times, links, holes and xattrs, those of the top directory too.
pub fn copy(top: &File, into: &Mount) -> Result<()> {
    let root = into.root()?;
    // `--archive` alone passes over an xattr that it cannot copy.
    let words = [
        "--archive",
        "--preserve=xattr",
        &format!("{}/.", path_of(top)),
        &format!("{}/", path_of(&root)),
    ];
    together(|| read_ahead(top), || CP.run(&words)).1
}
