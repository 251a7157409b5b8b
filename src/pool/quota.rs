//! The quota of a CephFS folder, which the filesystem's free space does not show.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::directory::open_in;
use super::{Directory, Result};
use crate::os::Context;

pub const LIMIT: &str = "ceph.quota.max_bytes";
/// The lengths of all files below a folder. It lags by a few seconds.
const USAGE: &str = "ceph.dir.rbytes";

/// In bytes.
pub struct Quota {
    pub limit: i128,
    pub used_by_images: i128,
    pub used_by_others: i128,
}

pub fn is_on_ceph(folder: &File) -> bool {
    attribute(folder, USAGE).is_ok_and(|usage| usage.is_some())
}

impl Quota {
    /// Of the quotas on the pool's folder and those above it, the one that leaves the least.
    pub fn over(directory: &Directory) -> Result<Option<Self>> {
        if !directory.is_on_ceph {
            return Ok(None);
        }
        let quotas = Self::all_over(&directory.handle).doing("read the pool's quota")?;
        Ok(quotas.into_iter().min_by_key(|quota| quota.limit - quota.used_by_others))
    }

    fn all_over(images: &File) -> io::Result<Vec<Self>> {
        let device = images.metadata()?.dev();
        let mut quotas = Vec::new();
        let mut folder = images.try_clone()?;
        loop {
            if let Some(limit @ 1..) = attribute(&folder, LIMIT)? {
                let used = attribute(&folder, USAGE)?.unwrap_or(0);
                let used_by_images = attribute(images, USAGE)?.unwrap_or(0);
                quotas.push(Self {
                    limit,
                    used_by_images,
                    used_by_others: (used - used_by_images).max(0),
                });
            }
            let parent = open_in(&folder, "..", OFlags::DIRECTORY)?;
            let above = parent.metadata()?;
            if above.dev() != device || above.ino() == folder.metadata()?.ino() {
                return Ok(quotas);
            }
            folder = parent;
        }
    }
}

fn attribute(folder: &File, name: &str) -> io::Result<Option<i128>> {
    let mut text = [0u8; 32];
    match rustix::fs::fgetxattr(folder, name, &mut text) {
        Ok(length) => {
            Ok(String::from_utf8_lossy(&text[..length]).trim_end_matches('\0').parse().ok())
        }
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}
