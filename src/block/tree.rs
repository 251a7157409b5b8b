//! A directory tree from elsewhere, to be copied into a new filesystem.

use std::fs::File;
use std::io;

use walkdir::os::unix::MetadataExt;

use super::tool::{CP, path_of};
use super::{Mount, Result};

/// Two of these differ if anything in the tree has changed between them.
#[derive(Debug, Default, PartialEq)]
pub struct Census {
    pub entries: u64,
    pub bytes: u64,
    last_change: (i64, i64),
}

pub fn census(top: &File) -> io::Result<Census> {
    walkdir::WalkDir::new(format!("{}/.", path_of(top))).into_iter().try_fold(Census::default(), |so_far, entry| {
        let found = entry?.metadata()?;
        let links = if found.is_dir() { 1 } else { found.nlink().max(1) };
        Ok(Census {
            entries: so_far.entries + 1,
            bytes: so_far.bytes + found.blocks() * 512 / links,
            last_change: so_far.last_change.max((found.ctime(), found.ctime_nsec())),
        })
    })
}

/// Keeps owners, modes, times, links, holes and xattrs, those of the top directory too.
pub fn copy(top: &File, into: &Mount) -> Result<()> {
    let root = into.root()?;
    // `--archive` alone passes over an xattr that it cannot copy.
    CP.run(&["--archive", "--preserve=xattr", &format!("{}/.", path_of(top)), &format!("{}/", path_of(&root))])
}
