//! Locks that belong to an open file (OFD locks). A loop device that is given the file holds them
//! until it is unbound, and on NFSv4 a file whose lock has lapsed can never be written again.

use std::fs::File;
use std::io;
use std::ops::Range;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

use super::Key;
use crate::os::patiently;

/// The bytes by which the holders of an image keep each other out. No image is that long.
pub const HOLDERS: Range<i64> = 0..1 << 61;
/// Locked only to tie a file's writes to the node's lease. It keeps nobody out.
pub const LEASE: Range<i64> = HOLDERS.end..HOLDERS.end + 1;

/// One of [`HOLDERS`], and neither the first nor the last.
pub fn byte_for(key: Key) -> Range<i64> {
    let byte = 1 + key.hash().rem_euclid(HOLDERS.end - 2);
    byte..byte + 1
}

fn set(file: &File, kind: libc::c_int, bytes: &Range<i64>) -> nix::Result<()> {
    let l_type = kind.try_into().expect("lock types are small");
    let lock = libc::flock {
        l_type,
        l_whence: 0,
        l_start: bytes.start,
        l_len: bytes.end - bytes.start,
        l_pid: 0,
    };
    fcntl(file, FcntlArg::F_OFD_SETLK(&lock)).map(drop)
}

/// Returns false if another's lock stays in the way.
pub fn acquire(file: &File, bytes: &Range<i64>, is_exclusive: bool) -> io::Result<bool> {
    let attempt =
        || match set(file, if is_exclusive { libc::F_WRLCK } else { libc::F_RDLCK }, bytes) {
            Err(nix::Error::EAGAIN | nix::Error::EACCES) => Ok(None),
            locked => locked.map(Some),
        };
    Ok(patiently(attempt)?.is_some())
}

/// Closing the file does this too, but on FUSE only some time later.
pub fn release(file: &File, bytes: &Range<i64>) -> io::Result<()> {
    Ok(set(file, libc::F_UNLCK, bytes)?)
}
