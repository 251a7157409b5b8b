//! A failed system call, with what it was for.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {source}")]
pub struct OsError {
    pub action: String,
    pub source: io::Error,
}

impl OsError {
    pub fn errno(&self) -> Option<Errno> {
        Errno::from_io_error(&self.source)
    }

    pub fn is_lack_of_space(&self) -> bool {
        matches!(self.errno(), Some(Errno::NOSPC | Errno::DQUOT))
    }
}

pub trait Context<T> {
    /// Names the action, to follow "cannot".
    fn doing(self, action: impl Display) -> Result<T, OsError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn doing(self, action: impl Display) -> Result<T, OsError> {
        self.map_err(|source| OsError { action: action.to_string(), source: source.into() })
    }
}

/// Turns "no such file" into `None`, and keeps every other error.
pub fn if_exists<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Tries until `attempt` gives a value, for about half a second. udev and the like hold devices,
/// locks and mounts for a moment; that is not worth an error.
pub fn patiently<T, E>(mut attempt: impl FnMut() -> Result<Option<T>, E>) -> Result<Option<T>, E> {
    for doublings in 0..12 {
        if let Some(value) = attempt()? {
            return Ok(Some(value));
        }
        std::thread::sleep(std::time::Duration::from_micros(125 << doublings));
    }
    attempt()
}

/// Does two things at once, so that their waits for the disk overlap.
pub fn together<A: Send, B>(aside: impl FnOnce() -> A + Send, here: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let aside = scope.spawn(aside);
        let here = here();
        (aside.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), here)
    })
}

/// Runs `work` where paths mean what they do to another process, such as the host's first.
pub fn in_mount_namespace_of<T: Send>(
    pid: u32,
    work: impl FnOnce() -> T + Send,
) -> Result<T, OsError> {
    use nix::sched::{CloneFlags, setns, unshare};
    let path = format!("/proc/{pid}/ns/mnt");
    let enter = || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(std::fs::File::open(&path)?, CloneFlags::CLONE_NEWNS)?;
        io::Result::Ok(work())
    };
    // On a thread of its own, so that no other work is left in that namespace.
    together(enter, || ()).0.doing(format_args!("enter {path}"))
}
