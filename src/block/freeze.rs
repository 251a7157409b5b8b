//! Two ways to be sure that an image held still: freeze its filesystem, or watch its device.

use std::fs::File;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Instant;

use nix::errno::Errno;

use super::{LoopDevice, LoopNumber, Mount, Result, sys};
use crate::os::Context;

/// A frozen filesystem. A thread of its own thaws it when this is dropped or at the deadline,
/// even if the thread that froze it is stuck on a disk.
pub struct Frozen {
    release: mpsc::Sender<()>,
    watchdog: Option<JoinHandle<Result<bool>>>,
}

impl Frozen {
    /// Returns `None` if someone else has it frozen. Their freeze is theirs to lift.
    pub fn new(mount: &Mount, deadline: Instant) -> Result<Option<Self>> {
        let root = mount.root()?;
        match sys::freeze(&root) {
            Err(Errno::EBUSY) => return Ok(None),
            frozen => frozen.doing("freeze the filesystem")?,
        }
        let (release, released) = mpsc::channel();
        let watchdog = std::thread::spawn(move || {
            let is_in_time =
                released.recv_timeout(deadline.saturating_duration_since(Instant::now())).is_ok();
            Ok(thaw_root(&root)? && is_in_time)
        });
        Ok(Some(Self { release, watchdog: Some(watchdog) }))
    }

    /// Returns whether it was still frozen until now.
    pub fn thaw(&mut self) -> Result<bool> {
        _ = self.release.send(());
        self.watchdog.take().and_then(|watchdog| watchdog.join().ok()).unwrap_or(Ok(false))
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Err(error) = self.thaw() {
            tracing::error!(%error, "the filesystem is still frozen");
        }
    }
}

/// Returns whether it was frozen.
pub fn thaw(mount: &Mount) -> Result<bool> {
    thaw_root(&mount.root()?)
}

fn thaw_root(root: &File) -> Result<bool> {
    match sys::thaw(root) {
        Err(Errno::EINVAL) => Ok(false),
        thawed => Ok(thawed.map(|()| true).doing("thaw the filesystem")?),
    }
}

/// Notices writes to a device, by the kernel's own counters.
pub struct WriteWatch {
    device: LoopNumber,
    changed_bytes: Option<u64>,
}

impl WriteWatch {
    /// First sends what the device's cache holds to the image.
    pub fn start(device: &LoopDevice) -> Result<Self> {
        device.number.flush()?;
        Ok(Self { device: device.number, changed_bytes: changed_bytes(device.number) })
    }

    /// False if anything has been written or discarded since the start, or if that cannot be told.
    pub fn is_untouched(&self) -> bool {
        // A write is counted when it ends, so those under way must be looked at first.
        let is_idle =
            self.device.attribute("inflight").is_some_and(|counts| counts.ends_with(" 0"));
        is_idle && self.changed_bytes.is_some() && self.changed_bytes == changed_bytes(self.device)
    }
}

fn changed_bytes(device: LoopNumber) -> Option<u64> {
    device.counters().map(|counted| counted.written_bytes + counted.discarded_bytes)
}
