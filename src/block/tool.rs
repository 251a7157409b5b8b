//! Runs the few external programs that own an on-disk format.

use std::io::ErrorKind;
use std::process::{Command, Output, Stdio};

use tokio::sync::Semaphore;

use super::{Error, Result, sys};
use crate::os::Context;

/// Bounds memory: many of these at once could get the whole driver killed for using too much.
static FORMATTERS: Semaphore = Semaphore::const_new(8);
static CHECKERS: Semaphore = Semaphore::const_new(2);

#[derive(Clone, Copy)]
pub struct Tool {
    program: &'static str,
    package: &'static str,
    turns: &'static Semaphore,
}

pub const MKFS_XFS: Tool = Tool { program: "mkfs.xfs", package: "xfsprogs", turns: &FORMATTERS };
pub const MKFS_EXT4: Tool = Tool { program: "mkfs.ext4", package: "e2fsprogs", turns: &FORMATTERS };
pub const MKFS_BTRFS: Tool = Tool { program: "mkfs.btrfs", package: "btrfs-progs", turns: &FORMATTERS };
pub const E2FSCK: Tool = Tool { program: "e2fsck", package: "e2fsprogs", turns: &CHECKERS };
pub const RESIZE2FS: Tool = Tool { program: "resize2fs", package: "e2fsprogs", turns: &CHECKERS };

impl Tool {
    /// Runs the program to its end, whatever its exit status. No shell is involved.
    pub fn output(self, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Result<Output> {
        let _turn = futures::executor::block_on(self.turns.acquire());
        let mut command = Command::new(self.program);
        command.args(arguments).env("LC_ALL", "C").stdin(Stdio::null());
        sys::die_with_parent(&mut command);
        match command.output() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err(Error::ToolMissing { program: self.program, package: self.package })
            }
            output => Ok(output.doing(format_args!("run {}", self.program))?),
        }
    }

    pub fn run(self, arguments: &[impl AsRef<std::ffi::OsStr>]) -> Result<()> {
        let output = self.output(arguments)?;
        if output.status.success() { Ok(()) } else { Err(self.failure(&output)) }
    }

    pub fn failure(self, output: &Output) -> Error {
        Error::ToolFailed { program: self.program, status: output.status, output: summary(output) }
    }

    /// The major and minor version, from the first word of `-V` that looks like one.
    pub fn version(self) -> Result<(u32, u32)> {
        let output = self.output(&["-V"])?;
        let parse = |word: &str| {
            let mut numbers = word.trim_start_matches('v').split(['.', '-', ';']).map(str::parse);
            Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
        };
        summary(&output).split_whitespace().find_map(parse).ok_or_else(|| self.failure(&output))
    }
}

/// The start of what a program said, on one line and without its usage text.
pub fn summary(output: &Output) -> String {
    let text = String::from_utf8_lossy(&[&output.stderr[..], b"\n", &output.stdout].concat()).into_owned();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines: Vec<_> = lines.take_while(|line| !line.to_lowercase().starts_with("usage:")).take(8).collect();
    lines.join("; ")
}
