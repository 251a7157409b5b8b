//! What a shared pool's mount has to offer, and whether its locks are known to fence.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;

use super::{Error, Result, locks};
use crate::block::mount_table::Entry;
use crate::os::Context;

impl Entry {
    fn is_nfs(&self) -> bool {
        matches!(self.filesystem.as_str(), "nfs" | "nfs4")
    }

    fn is_fuse(&self) -> bool {
        self.filesystem.starts_with("fuse") || self.filesystem == "virtiofs"
    }

    pub(super) fn is_remote(&self) -> bool {
        self.is_nfs() || self.is_fuse() || self.filesystem == "ceph"
    }

    fn option_among<'a>(&self, options: &[&'a str]) -> Option<&'a str> {
        options
            .iter()
            .copied()
            .find(|wanted| self.options.split(',').any(|option| option == *wanted))
    }
}

/// Fails if two nodes could both believe that they have a lock on `file`, or if a write could be
/// dropped.
pub fn check(path: &Path, mount: &Entry, file: &File) -> Result<()> {
    let unfit = |cause| Err(Error::Unshareable { path: path.into(), cause });
    if let Some(option) = mount.option_among(&["soft", "softerr"]) {
        return unfit(format!(
            "it is mounted {option}, which drops writes when the server is slow; mount it hard"
        ));
    }
    if let Some(option) =
        mount.option_among(&["nolock", "local_lock=all", "local_lock=posix", "nobrl"])
    {
        return unfit(format!(
            "with {option}, its locks do not reach other nodes; mount it without"
        ));
    }
    if let Err(error) = locks::acquire(file, &locks::LEASE, false) {
        return unfit(format!("it cannot lock files: {error}"));
    }
    // The kernel lists a lock on FUSE only if it had to keep the lock itself.
    let listed = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd()))
        .doing("inspect a lock")?;
    if mount.filesystem == "9p" || mount.is_fuse() && listed.contains("lock:") {
        return unfit(format!("the locks of this {} do not reach other nodes", mount.filesystem));
    }
    Ok(())
}

/// Whether a device on this mount fails for good once its lock has lapsed.
pub fn fences(mount: &Entry) -> bool {
    let recovers = || fs::read_to_string("/sys/module/nfs/parameters/recover_lost_locks");
    mount.filesystem == "nfs4" && recovers().is_ok_and(|setting| setting.trim() == "N")
}
