//! Mounts, through the descriptor-based mount API.
//!
//! A mount is prepared while it is attached nowhere, and appears at its path in one step. If the
//! driver fails or dies before that, the kernel takes it down, so there is nothing to roll back.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, StatVfsMountFlags, StatxAttributes, StatxFlags,
};
use rustix::io::Errno;
use rustix::mount::{
    self as api, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags,
};

use super::kernel_log::{self, KernelLog};
use super::{Disk, Error, Filesystem, LoopNumber, MountOptions, Result, mount_table, sys};
use crate::os::{Context, patiently};

/// A handle on a mount, attached or not. It keeps meaning that mount whatever happens to its path.
pub struct Mount(pub(super) OwnedFd);

/// What a mount shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// The filesystem on a loop device, or on the mapping that decrypts it.
    Filesystem(LoopNumber),
    /// The node of either, bound onto a file.
    Device(LoopNumber),
    /// The node of a device that is gone, or bound no more.
    DeadDevice,
    Other,
}

impl Source {
    pub fn device(self) -> Option<LoopNumber> {
        if let Self::Filesystem(number) | Self::Device(number) = self { Some(number) } else { None }
    }
}

impl Mount {
    /// Mounts the filesystem on `device`, attached nowhere yet.
    pub fn new(filesystem: Filesystem, device: &Disk, options: &MountOptions) -> Result<Self> {
        let attempt = |count: usize| Self::create(filesystem, device, options, count);
        let count = options.filesystem.len();
        let cause = match attempt(count)? {
            Ok(mount) => return Ok(mount),
            Err(cause) => cause,
        };
        // The kernel may judge options only as a whole. The culprit follows the longest run that
        // mounts.
        for (index, (key, value)) in options.filesystem.iter().enumerate().rev() {
            if attempt(index)?.is_ok() {
                return Err(bad_option(key, value.as_deref(), cause));
            }
        }
        Err(Error::Unmountable { filesystem, device: device.to_string(), cause })
    }

    /// Fails if the filesystem does not know one of the options. Whether they suit each other takes
    /// a real mount.
    pub fn check_options(filesystem: Filesystem, options: &MountOptions) -> Result<()> {
        let context = open_context(filesystem)?;
        let explain =
            |errno: Errno| context_errors(&context).next().unwrap_or_else(|| errno.to_string());
        set_options(&context, &options.filesystem, explain)
    }

    /// Tries the first `count` filesystem options. The inner error is the kernel's reason for
    /// refusing.
    fn create(
        filesystem: Filesystem,
        device: &Disk,
        options: &MountOptions,
        count: usize,
    ) -> Result<Result<Self, String>> {
        let context = open_context(filesystem)?;
        let log = KernelLog::from_now();
        let explain = |errno: Errno| {
            let lines: Vec<_> =
                context_errors(&context).chain(log.complaints(&device.name)).collect();
            if lines.is_empty() { errno.to_string() } else { lines.join("; ") }
        };

        api::fsconfig_set_string(&context, "source", device.to_string())
            .doing("name the device to mount")?;
        if options.is_read_only() {
            api::fsconfig_set_flag(&context, "ro").doing("ask for a read-only mount")?;
        }
        if filesystem == Filesystem::Xfs {
            // A copy has its source's UUID, and XFS would refuse to mount the two side by side.
            api::fsconfig_set_flag(&context, "nouuid").doing("set nouuid")?;
        }
        set_options(&context, &options.filesystem[..count], explain)?;
        let mounted = api::fsconfig_create(&context)
            .and_then(|()| api::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, options.set));
        Ok(mounted.map(Self).map_err(explain))
    }

    /// The mount at `path` and what it shows, or `None` if `path` is missing or no mount point.
    pub fn at(path: &Path) -> Result<Option<(Self, Source)>> {
        let handle = match rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT | Errno::NOTDIR) => return Ok(None),
            opened => Self(opened.doing(format_args!("open {path:?}"))?),
        };
        let source = match handle.ask_kernel() {
            Ok(source) => source,
            // A filesystem that has shut down answers nothing, but it still has to be unmounted.
            Err(_) => source_in_table(path)?,
        };
        Ok(source.map(|source| (handle, source)))
    }

    fn ask_kernel(&self) -> std::io::Result<Option<Source>> {
        let status = rustix::fs::statx(
            &self.0,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE,
        )?;
        if !status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) {
            return Ok(None);
        }
        let kind = FileType::from_raw_mode(status.stx_mode.into());
        if kind == FileType::BlockDevice {
            let name = device_name(status.stx_rdev_major, status.stx_rdev_minor);
            let known =
                |name: String| LoopNumber::beneath(&name).map_or(Source::Other, device_node);
            return Ok(Some(name.map_or(Source::DeadDevice, known)));
        }
        let number = if status.stx_dev_major != 0 {
            device_name(status.stx_dev_major, status.stx_dev_minor)
                .and_then(|name| LoopNumber::beneath(&name))
        } else if kind == FileType::Directory && self.is_btrfs()? {
            // btrfs reports a made-up device number.
            let id = sys::btrfs_id(&self.open_root()?)?;
            let mut devices = fs::read_dir(format!("/sys/fs/btrfs/{id}/devices"))?.flatten();
            devices.find_map(|device| LoopNumber::beneath(device.file_name().to_str()?))
        } else {
            None
        };
        Ok(Some(number.map_or(Source::Other, Source::Filesystem)))
    }

    fn is_btrfs(&self) -> std::io::Result<bool> {
        Ok(nix::sys::statfs::fstatfs(&self.0)?.filesystem_type()
            == nix::sys::statfs::BTRFS_SUPER_MAGIC)
    }

    fn open_root(&self) -> std::io::Result<File> {
        Ok(rustix::fs::openat(&self.0, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?
            .into())
    }

    /// The filesystem's top directory, open for ioctls.
    pub fn root(&self) -> Result<File> {
        Ok(self.open_root().doing("open the volume's top directory")?)
    }

    /// A bind mount of a device's node, attached nowhere yet.
    pub fn of_device(device: &Disk, read_only: bool) -> Result<Self> {
        let mut options = MountOptions::default();
        if read_only {
            options.force_read_only();
        }
        Self::clone_of(&device.file, &options)
    }

    /// A bind mount of this one, attached nowhere yet, with its flags changed as `options` say.
    pub fn bind(&self, options: &MountOptions) -> Result<Self> {
        Self::clone_of(&self.0, options)
    }

    /// A private view that can write, if the filesystem itself can.
    pub(super) fn writable_view(&self) -> Result<Self> {
        self.bind(&MountOptions {
            clear: MountAttrFlags::MOUNT_ATTR_RDONLY,
            ..MountOptions::default()
        })
    }

    fn clone_of(original: impl AsFd, options: &MountOptions) -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE
            | OpenTreeFlags::OPEN_TREE_CLOEXEC
            | OpenTreeFlags::AT_EMPTY_PATH;
        let clone = api::open_tree(original, "", flags).doing("make a bind mount")?;
        sys::mount_setattr(&clone, options.set, options.clear).doing("set mount flags")?;
        Ok(Self(clone))
    }

    pub fn attach(self, path: &Path) -> Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        Ok(api::move_mount(&self.0, "", CWD, path, flags)
            .doing(format_args!("mount at {path:?}"))?)
    }

    pub fn statistics(&self) -> Result<rustix::fs::StatVfs> {
        Ok(rustix::fs::fstatvfs(&self.0).doing("read the filesystem's usage")?)
    }

    /// Makes xfs and ext4 fail all I/O from now on, and write nothing more. btrfs cannot be asked
    /// to.
    pub fn shut_down(&self) {
        _ = self.open_root().map(|root| sys::shut_down(&root));
    }

    /// A filesystem that has shut down fails even a question that it could answer from memory.
    pub fn has_shut_down(&self) -> bool {
        let ask = |root| Ok(rustix::fs::fgetxattr(root, "trusted.bowline", &mut [0u8; 0])?);
        self.open_root()
            .and_then(ask)
            .is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::IO))
    }

    pub fn is_read_only(&self) -> Result<bool> {
        Ok(self.statistics()?.f_flag.contains(StatVfsMountFlags::RDONLY))
    }
}

fn open_context(filesystem: Filesystem) -> Result<File> {
    let context = api::fsopen(filesystem.name(), FsOpenFlags::FSOPEN_CLOEXEC);
    Ok(context.doing(format_args!("load the kernel's {filesystem} driver"))?.into())
}

fn context_errors(context: &File) -> impl Iterator<Item = String> {
    kernel_log::messages(context).filter_map(|line| Some(line.strip_prefix("e ")?.to_owned()))
}

fn set_options(
    context: &File,
    options: &[(String, Option<String>)],
    explain: impl Fn(Errno) -> String,
) -> Result<()> {
    options.iter().try_for_each(|(key, value)| {
        let set = match value {
            Some(value) => api::fsconfig_set_string(context, key, value),
            None => api::fsconfig_set_flag(context, key),
        };
        set.map_err(|errno| bad_option(key, value.as_deref(), explain(errno)))
    })
}

/// Unmounts for real: a lazy unmount would hide that the filesystem is still in use.
pub fn unmount(path: &Path) -> Result<()> {
    let attempt = || match api::unmount(path, api::UnmountFlags::empty()) {
        Err(Errno::BUSY) => Ok(None),
        unmounted => unmounted.map(Some),
    };
    patiently(attempt)
        .doing(format_args!("unmount {path:?}"))?
        .ok_or_else(|| Error::MountInUse(path.into()))
}

/// Takes a mount off its path, whoever is still using it.
pub fn unmount_lazily(path: &Path) -> Result<()> {
    Ok(api::unmount(path, api::UnmountFlags::DETACH).doing(format_args!("unmount {path:?}"))?)
}

fn source_in_table(path: &Path) -> Result<Option<Source>> {
    let path = fs::canonicalize(path).doing(format_args!("resolve {path:?}"))?;
    let entry = mount_table::own()?.into_iter().rfind(|entry| entry.point == path);
    Ok(entry.map(|entry| match entry.loop_device() {
        Some(number) if entry.is_device_node() => device_node(number),
        number => number.map_or(Source::Other, Source::Filesystem),
    }))
}

/// The kernel's name for a device. A loop device's minor number is not always its N.
fn device_name(major: u32, minor: u32) -> Option<String> {
    Some(
        fs::read_link(format!("/sys/dev/block/{major}:{minor}"))
            .ok()?
            .file_name()?
            .to_str()?
            .into(),
    )
}

fn device_node(number: LoopNumber) -> Source {
    if number.backing_name().is_some() { Source::Device(number) } else { Source::DeadDevice }
}

fn bad_option(key: &str, value: Option<&str>, problem: String) -> Error {
    Error::BadMountOption {
        option: value.map_or_else(|| key.into(), |value| format!("{key}={value}")),
        problem,
    }
}
