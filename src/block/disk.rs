//! What a filesystem lies on, or a pod gets: a loop device or, if that is encrypted, the mapping
//! that decrypts it.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use nix::libc;

use super::users::children;
use super::{LoopDevice, LoopNumber, Result, sys};
use crate::os::{Context, patiently};

/// How the names of the driver's mappings start. Others may be stacked on a raw volume too.
pub(super) const MAPPING_PREFIX: &str = "bowline-vol-";

/// It is open, so its name cannot come to mean another.
pub struct Disk {
    /// The kernel's, such as `loop7` or `dm-3`.
    pub(super) name: String,
    pub(super) file: File,
}

/// The name that a device-mapper device was given, if it is one of the driver's.
pub(super) fn mapping_name(device: &str) -> Option<String> {
    let read = |attribute| fs::read_to_string(format!("/sys/block/{device}/dm/{attribute}")).ok();
    let name = read("name").filter(|name| name.starts_with(MAPPING_PREFIX))?;
    read("uuid")?.starts_with("CRYPT-LUKS2-").then(|| name.trim_end().into())
}

fn names_in(folder: impl AsRef<std::path::Path>) -> impl Iterator<Item = String> {
    children(folder.as_ref()).filter_map(|entry| entry.file_name().into_string().ok())
}

impl LoopNumber {
    /// The loop device that has this kernel name, or that the mapping of this name decrypts.
    pub fn beneath(name: &str) -> Option<Self> {
        let below = || {
            mapping_name(name).and_then(|_| {
                Self::from_name(&names_in(format!("/sys/block/{name}/slaves")).next()?)
            })
        };
        Self::from_name(name).or_else(below)
    }

    /// The kernel's name for the mapping that decrypts this device.
    pub(super) fn mapping(self) -> Option<String> {
        names_in(self.sysfs("holders")).find(|holder| mapping_name(holder).is_some())
    }

    fn top(self) -> String {
        self.mapping().unwrap_or_else(|| self.kernel_name())
    }

    fn kernel_name(self) -> String {
        format!("loop{}", self.0)
    }

    /// An attribute of the device that its user sees.
    pub(super) fn top_attribute(self, name: &str) -> Option<String> {
        Some(
            fs::read_to_string(format!("/sys/block/{}/{name}", self.top())).ok()?.trim_end().into(),
        )
    }

    pub fn usable_size(self) -> Option<u64> {
        Some(self.top_attribute("size")?.parse::<u64>().ok()? * 512)
    }

    /// Sends to the image what its user has left in the cache.
    pub fn flush(self) -> Result<()> {
        let disk = Disk::open(self.top())?;
        Ok(disk.file.sync_data().doing(format_args!("flush {disk}"))?)
    }
}

impl LoopDevice {
    /// The device as it is, for a volume that is not encrypted.
    pub fn plain(&self) -> Result<Disk> {
        Ok(Disk {
            name: self.number.kernel_name(),
            file: self.file.try_clone().doing("hold the device")?,
        })
    }

    /// Returns `None` unless the device is encrypted and unlocked.
    pub fn decrypted(&self) -> Result<Option<Disk>> {
        self.number.mapping().map(Disk::open).transpose()
    }
}

/// Returns `None` while the device is mounted, in any namespace, or built upon.
pub(super) fn open_exclusively(path: &str) -> io::Result<Option<File>> {
    match File::options().read(true).custom_flags(libc::O_EXCL).open(path) {
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => Ok(None),
        opened => opened.map(Some),
    }
}

impl Disk {
    fn open(name: String) -> Result<Self> {
        Ok(Self {
            file: File::open(format!("/dev/{name}")).doing(format_args!("open /dev/{name}"))?,
            name,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn size(&self) -> Result<u64> {
        Ok((&self.file).seek(SeekFrom::End(0)).doing(format_args!("measure {self}"))?)
    }

    pub fn is_mounted(&self) -> Result<bool> {
        Ok(patiently(|| open_exclusively(&self.to_string()))
            .doing(format_args!("open {self}"))?
            .is_none())
    }

    /// Forgets cached blocks, after the backing file was written behind the device's back.
    pub fn drop_cache(&self) -> Result<()> {
        Ok(sys::drop_cache(&self.file).doing(format_args!("flush {self}"))?)
    }
}

/// Its path.
impl fmt::Display for Disk {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "/dev/{}", self.name)
    }
}
