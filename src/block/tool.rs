//! Runs the few external programs, most of which own an on-disk format.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::process::ExitStatus;
use std::sync::{Arc, LazyLock};

use rustix::fs::{MemfdFlags, memfd_create};
use tokio::sync::Semaphore;

use super::{Error, Result, spawn};
use crate::os::{Context, if_exists};

/// Tools of one class draw on the same permits.
#[derive(Clone, Copy)]
enum Class {
    Formatter,
    Checker,
    KeyDeriver,
    Mapper,
    Copier,
}

/// Bounds memory: many tools at once could get the whole driver killed for using too much.
/// Each pool has its own, because a tool that waits for a hung pool keeps its permit.
#[derive(Clone)]
pub struct ToolPermits(Arc<[Semaphore; 5]>);

impl Default for ToolPermits {
    fn default() -> Self {
        // In the order of `Class`. Mappers are small.
        Self(Arc::new([8, 2, 2, 128, 4].map(Semaphore::new)))
    }
}

tokio::task_local! {
    static OF_POOL: ToolPermits;
}
static OF_NO_POOL: LazyLock<ToolPermits> = LazyLock::new(ToolPermits::default);

impl ToolPermits {
    /// Has the tools that `work` runs on this thread draw on these permits.
    pub fn apply<T>(&self, work: impl FnOnce() -> T) -> T {
        OF_POOL.sync_scope(self.clone(), work)
    }
}

#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    package: &'static str,
    class: Class,
}

pub const MKFS_XFS: Tool =
    Tool { program: "mkfs.xfs", package: "xfsprogs", class: Class::Formatter };
pub const MKFS_EXT4: Tool =
    Tool { program: "mkfs.ext4", package: "e2fsprogs", class: Class::Formatter };
pub const MKFS_BTRFS: Tool =
    Tool { program: "mkfs.btrfs", package: "btrfs-progs", class: Class::Formatter };
pub const BTRFSTUNE: Tool =
    Tool { program: "btrfstune", package: "btrfs-progs", class: Class::Formatter };
pub const E2FSCK: Tool = Tool { program: "e2fsck", package: "e2fsprogs", class: Class::Checker };
pub const RESIZE2FS: Tool =
    Tool { program: "resize2fs", package: "e2fsprogs", class: Class::Checker };
pub const TUNE2FS: Tool = Tool { program: "tune2fs", package: "e2fsprogs", class: Class::Checker };
pub const XFS_REPAIR: Tool =
    Tool { program: "xfs_repair", package: "xfsprogs", class: Class::Checker };
pub const BTRFS: Tool = Tool { program: "btrfs", package: "btrfs-progs", class: Class::Checker };
pub const BLKID: Tool = Tool { program: "blkid", package: "util-linux", class: Class::Formatter };
pub const CRYPTSETUP: Tool =
    Tool { program: "cryptsetup", package: "cryptsetup", class: Class::Mapper };
/// The same, when it is given a passphrase.
pub const KEY_DERIVER: Tool = Tool { class: Class::KeyDeriver, ..CRYPTSETUP };
pub const CP: Tool = Tool { program: "cp", package: "coreutils", class: Class::Copier };

/// A checker can print a line for every file.
const MOST_KEPT: u64 = 256 * 1024;

pub struct Output {
    pub status: ExitStatus,
    pub text: String,
}

impl Output {
    /// The start of what the program said, on one line and without its usage text.
    pub fn summary(&self) -> String {
        let lines = self.text.lines().map(str::trim).filter(|line| !line.is_empty());
        let lines: Vec<_> =
            lines.take_while(|line| !line.to_lowercase().starts_with("usage:")).take(8).collect();
        format!("{:.2048}", lines.join("; "))
    }
}

impl Tool {
    /// Runs the program to its end, whatever its exit status. No shell is involved.
    pub fn output(self, arguments: &[&str]) -> Result<Output> {
        let permits = OF_POOL.try_get().unwrap_or_else(|_| OF_NO_POOL.clone());
        let _permit = futures::executor::block_on(permits.0[self.class as usize].acquire());
        let run = || {
            let printed = File::from(memfd_create(self.program, MemfdFlags::CLOEXEC)?);
            let status = spawn::run(self.program, arguments, path_of(&printed))?;
            let mut text = Vec::new();
            printed.take(MOST_KEPT).read_to_end(&mut text)?;
            std::io::Result::Ok(Output { status, text: String::from_utf8_lossy(&text).into() })
        };
        let output = if_exists(run()).doing(format_args!("run {}", self.program))?;
        output.ok_or(Error::ToolMissing { program: self.program, package: self.package })
    }

    pub fn run(self, arguments: &[&str]) -> Result<()> {
        let output = self.output(arguments)?;
        if output.status.success() { Ok(()) } else { Err(self.failure(output)) }
    }

    pub fn failure(self, output: Output) -> Error {
        Error::ToolFailed { program: self.program, status: output.status, output: output.summary() }
    }

    /// The major and minor version, from the first word of `-V` that looks like one.
    pub fn version(self) -> Result<(u32, u32)> {
        let output = self.output(&["-V"])?;
        let parse = |word: &str| {
            let mut numbers = word.trim_start_matches('v').split(['.', '-', ';']).map(str::parse);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        };
        output.text.split_whitespace().find_map(parse).ok_or_else(|| self.failure(output))
    }
}

/// A path by which a child reaches this very file, whatever its name now means.
pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}
