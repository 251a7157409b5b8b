//! One loop device: what it maps, and how it lets go.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LO_FLAGS_READ_ONLY, loop_info64,
};
use nix::errno::Errno;
use nix::libc;

use super::disk::open_exclusively;
use super::{Error, Result, copy, sys, users};
use crate::os::{Context, if_exists, patiently};

pub(super) const READ_ONLY: u32 = LO_FLAGS_READ_ONLY as u32;
pub(super) const AUTOCLEAR: u32 = LO_FLAGS_AUTOCLEAR as u32;
pub(super) const DIRECT_IO: u32 = LO_FLAGS_DIRECT_IO as u32;
const DISCARD_LIMIT: &str = "queue/discard_max_bytes";

/// The N of `/dev/loopN`. Numbers are reused, so one is only ever a hint of where to look.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoopNumber(pub(super) u32);

impl LoopNumber {
    /// Every loop device on the machine, bound or not.
    pub fn all() -> Result<Vec<Self>> {
        let entries = fs::read_dir("/sys/block").doing("list /sys/block")?;
        Ok(entries
            .flatten()
            .filter_map(|entry| Self::from_name(entry.file_name().to_str()?))
            .collect())
    }

    pub fn from_name(name: &str) -> Option<Self> {
        name.strip_prefix("loop")?.parse().ok().map(Self)
    }

    pub fn path(self) -> PathBuf {
        self.to_string().into()
    }

    pub(super) fn sysfs(self, attribute: &str) -> PathBuf {
        format!("/sys/block/loop{}/{attribute}", self.0).into()
    }

    pub(super) fn attribute(self, name: &str) -> Option<String> {
        fs::read(self.sysfs(name))
            .ok()
            .map(|text| String::from_utf8_lossy(&text).trim_end().to_owned())
    }

    /// The last part of the backing file's path, or `None` if the device is unbound. The folders
    /// before it change with the mount namespace. This does no I/O, so it is safe on a dead or hung
    /// disk.
    pub fn backing_name(self) -> Option<String> {
        Some(self.attribute("loop/backing_file")?.rsplit('/').next()?.to_owned())
    }

    pub(super) fn forbids_discard(self) -> bool {
        self.attribute(DISCARD_LIMIT).as_deref() == Some("0")
    }

    pub fn is_write_protected(self) -> bool {
        self.attribute("ro").as_deref() == Some("1")
    }

    pub fn owner(self) -> Option<Owner> {
        self.attribute("loop/sizelimit")?
            .parse()
            .ok()
            .filter(|limit| *limit >= Owner::LOWEST)
            .map(Owner)
    }

    /// Makes all I/O fail from now on, for those who have the device open too, by shrinking it to
    /// one read-only sector. With none at all, older kernels would check no bounds.
    pub fn sever(self) -> Result<()> {
        let sever = |file: File| {
            sys::set_read_only(&file, true).and_then(|()| sys::loop_limit_size(&file, 512))
        };
        Ok(File::open(self.path())
            .and_then(|file| Ok(sever(file)?))
            .doing(format_args!("cut {self} off"))?)
    }

    /// Undoes what a pod may have done to the device's node, which it reached through a bind mount.
    pub(super) fn reset_permissions(self) -> Result<()> {
        let reset = || {
            let path = self.path();
            std::os::unix::fs::chown(&path, Some(0), Some(0))?;
            match rustix::fs::removexattr(&path, "system.posix_acl_access") {
                Err(rustix::io::Errno::NODATA | rustix::io::Errno::OPNOTSUPP) => {}
                removed => removed?,
            }
            fs::set_permissions(&path, fs::Permissions::from_mode(0o600))
        };
        Ok(if_exists(reset()).map(drop).doing(format_args!("reset the permissions of {self}"))?)
    }

    /// Unbinds the device and confirms it. If anything still uses it, it stays as it was.
    pub(super) fn unbind(self, before_unbinding: impl FnOnce() -> Result<()>) -> Result<()> {
        let in_use = || Error::DeviceInUse { device: self, users: users::describe(self) };
        let Some(name) = self.backing_name() else { return Ok(()) };
        let is_released = || self.backing_name().is_none_or(|now| now != name);

        let file = match patiently(|| open_exclusively(&self.to_string())) {
            Err(_) if is_released() => return Ok(()),
            opened => opened.doing(format_args!("open {self}"))?.ok_or_else(in_use)?,
        };
        before_unbinding()?;
        match sys::loop_clear(&file) {
            Ok(()) | Err(Errno::ENXIO) => drop(file),
            Err(errno) => Err(errno).doing(format_args!("unbind {self}"))?,
        }

        // With other openers the kernel only promises to unbind at the last close.
        if patiently(|| Ok::<_, Error>(is_released().then_some(())))?.is_some() {
            return Ok(());
        }
        match LoopDevice::open(self)? {
            Some(device) if !is_released() => device.keep()?,
            _ => return Ok(()),
        }
        Err(in_use())
    }
}

impl fmt::Display for LoopNumber {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "/dev/loop{}", self.0)
    }
}

/// How a file is presented as a device.
#[derive(Clone, Copy, Debug)]
pub struct Mapping {
    pub sector_size: u32,
    pub read_only: bool,
    /// Whether discards and zeroing may punch holes in the file.
    pub discard: bool,
    pub owner: Option<Owner>,
    /// Whether pods get the device's node, and so can change it. Such a device never serves another
    /// volume.
    pub is_handed_out: bool,
}

impl Mapping {
    /// For a writable device that only the driver uses.
    pub fn private(sector_size: u32) -> Self {
        Self { sector_size, read_only: false, discard: true, owner: None, is_handed_out: false }
    }
}

/// Tells the devices of nodes that share a kernel, as kind's do. It is kept as a size limit that no
/// image reaches, because that is the one setting which can be read back without asking the backing
/// file's server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner(pub(super) u64);

impl Owner {
    const LOWEST: u64 = 1 << 62;

    pub fn new(hash: i64) -> Self {
        Self(Self::LOWEST | (hash.cast_unsigned() % Self::LOWEST))
    }
}

/// An open, bound loop device. While it is open, its number cannot come to mean another file.
#[derive(Debug)]
pub struct LoopDevice {
    pub(super) number: LoopNumber,
    pub(super) file: File,
    status: loop_info64,
}

impl LoopDevice {
    /// Opens the device, or gives `None` if it is gone or unbound.
    pub fn open(number: LoopNumber) -> Result<Option<Self>> {
        match File::open(number.path()).and_then(|file| Self::from_file(number, file)) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO)) => {
                Ok(None)
            }
            opened => Ok(Some(opened.doing(format_args!("inspect {number}"))?)),
        }
    }

    pub(super) fn from_file(number: LoopNumber, file: File) -> io::Result<Self> {
        Ok(Self { number, status: sys::loop_status(&file)?, file })
    }

    pub fn number(&self) -> LoopNumber {
        self.number
    }

    /// Whether the backing file is this very one, by device and inode.
    pub fn maps(&self, file: &fs::Metadata) -> bool {
        (self.status.lo_device, self.status.lo_inode) == (file.dev(), file.ino())
    }

    pub fn is_read_only(&self) -> bool {
        self.status.lo_flags & READ_ONLY != 0
    }

    /// The kernel falls back to buffered I/O in silence, so the result has to be read back.
    pub fn has_direct_io(&self) -> bool {
        self.status.lo_flags & DIRECT_IO != 0
    }

    pub fn size(&self) -> Result<u64> {
        Ok((&self.file).seek(SeekFrom::End(0)).doing(format_args!("measure {}", self.number))?)
    }

    pub fn sector_size(&self) -> Option<u32> {
        self.number.attribute("queue/logical_block_size")?.parse().ok()
    }

    /// Turns direct I/O on if the backing file now allows it. From Linux 6.15, only a new mapping
    /// notices that.
    pub fn try_direct_io(&self) {
        _ = sys::loop_use_direct_io(&self.file);
    }

    /// Whether [`LoopNumber::sever`] has cut off a device that was writable.
    pub fn is_severed(&self) -> bool {
        !self.is_read_only() && self.number.is_write_protected()
    }

    /// Undoes [`LoopNumber::sever`], given how the device was mapped.
    pub fn reconnect(&self, mapping: Mapping) -> Result<()> {
        let limit = mapping.owner.map_or(0, |owner| owner.0);
        sys::loop_limit_size(&self.file, limit).doing(format_args!("reconnect {}", self.number))?;
        // Older kernels have just reset that.
        if !mapping.discard {
            self.forbid_discard()?;
        }
        Ok(sys::set_read_only(&self.file, false)
            .doing(format_args!("reconnect {}", self.number))?)
    }

    /// False for a device that was fenced or cut off.
    pub fn is_readable(&self) -> bool {
        let read = |file: File| {
            copy::go_direct(&file);
            copy::Buffer::default().read(&file, &(0..4096))
        };
        File::open(self.number.path()).and_then(read).is_ok()
    }

    /// Makes the device as large as its backing file now is.
    pub fn reread_size(&self) -> Result<()> {
        Ok(sys::loop_set_capacity(&self.file).doing(format_args!("resize {}", self.number))?)
    }

    /// Calls off an unbind that the kernel put off until the last close.
    pub fn keep(&self) -> Result<()> {
        if self.status.lo_flags & AUTOCLEAR != 0 {
            let status = loop_info64 { lo_flags: self.status.lo_flags & !AUTOCLEAR, ..self.status };
            let forbade_discard = self.number.forbids_discard();
            sys::loop_set_status(&self.file, &status)
                .doing(format_args!("keep {}", self.number))?;
            // Older kernels have just reset that.
            if forbade_discard {
                self.forbid_discard()?;
            }
        }
        Ok(())
    }

    /// Stops discards and zeroing from punching holes. The setting outlives the binding.
    pub fn forbid_discard(&self) -> Result<()> {
        if !self.number.forbids_discard() {
            fs::write(self.number.sysfs(DISCARD_LIMIT), "0")
                .doing(format_args!("turn discard off on {}", self.number))?;
        }
        Ok(())
    }
}
