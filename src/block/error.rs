use std::path::PathBuf;

use super::{Filesystem, LoopNumber};
use crate::os::OsError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Os(#[from] OsError),
    #[error(
        "cannot open /dev/loop-control: {0}; run as root (in a privileged container, with the \
         host's /dev) on a kernel with the loop module (`modprobe loop`)"
    )]
    NoLoopSupport(std::io::Error),
    #[error("this node cannot decrypt ({0}); run `modprobe dm-crypt` there")]
    NoDeviceMapper(String),
    #[error(
        "this node cannot enforce I/O limits, since none of {0:?} has an io.max; it needs cgroup \
         v2 with the io controller, and --pod-cgroup if kubelet keeps its pods elsewhere"
    )]
    NoIoController(Vec<PathBuf>),
    #[error(
        "/sys is read-only, so discard cannot be turned off; mount the host's /sys into the \
         container"
    )]
    ReadOnlySys,
    #[error("{0} was added but did not appear; mount the host's /dev into the container")]
    StaticDev(LoopNumber),
    #[error("no loop device could be had: other programs took each one first")]
    NoFreeDevice,
    #[error("{device} is still in use by {users}")]
    DeviceInUse { device: LoopNumber, users: String },
    #[error("{0:?} is still in use; stop the processes that have files open there")]
    MountInUse(PathBuf),
    #[error("{program} is not installed on this node; install the {package} package")]
    ToolMissing { program: &'static str, package: &'static str },
    #[error("{program} failed ({status}): {output}")]
    ToolFailed { program: &'static str, status: std::process::ExitStatus, output: String },
    #[error("mkfsOptions: {option:?} {problem}")]
    BadMkfsOption { option: String, problem: String },
    #[error("bad mount option {option:?}: {problem}")]
    BadMountOption { option: String, problem: String },
    #[error(
        "cannot mount the {filesystem} on {device}: {cause}; nothing was reformatted, and it may \
         need `bowline repair`"
    )]
    Unmountable { filesystem: Filesystem, device: String, cause: String },
    #[error("cannot mount {export}: {cause}")]
    NfsRefused { export: String, cause: String },
    #[error("the ext4 on {device} needs `bowline repair`, and was left as it is: {findings}")]
    NeedsRepair { device: String, findings: String },
    #[error(
        "the source holds a btrfs that was copied with its log unreplayed; restore it as raw \
         block, or copy it again"
    )]
    UnreplayedLog,
    #[error("the kernel refuses to grow this {filesystem} while it is mounted: {cause}; {way_out}")]
    OnlineGrowthRefused { filesystem: Filesystem, cause: &'static str, way_out: &'static str },
    #[error(
        "the filesystem is mounted read-only, so it cannot grow; it grows when it is next staged \
         writable"
    )]
    ReadOnlyGrowth,
}
