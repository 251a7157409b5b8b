//! I/O limits. They are set on the cgroup that holds all pods, so a volume's pods share its limits.

use std::fs;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{Error, LoopNumber, Result};
use crate::os::Context;

/// Zero is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    pub read_iops: u64,
    pub write_iops: u64,
    pub read_bytes_per_second: u64,
    pub write_bytes_per_second: u64,
}

impl Limits {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }

    pub fn restrict_writes(&self) -> bool {
        self.write_iops > 0 || self.write_bytes_per_second > 0
    }
}

/// The places where that cgroup may be. Kubelet names it after its cgroup driver.
#[derive(Clone, Debug)]
pub struct PodCgroup(pub Vec<PathBuf>);

impl PodCgroup {
    fn file(&self) -> Option<PathBuf> {
        self.0.iter().map(|folder| folder.join("io.max")).find(|file| file.exists())
    }

    /// Fails if these limits could not be enforced.
    pub fn check(&self, limits: Limits) -> Result<()> {
        if limits.is_none() || self.file().is_some() {
            Ok(())
        } else {
            Err(Error::NoIoController(self.0.clone()))
        }
    }

    /// On an encrypted device they go on the mapping. Below that, most kernels no longer know whose
    /// a write is.
    pub fn set(&self, device: LoopNumber, limits: Limits) -> Result<()> {
        self.check(limits)?;
        let (Some(file), Some(numbers)) = (self.file(), device.top_attribute("dev")) else {
            return Ok(());
        };
        // A write stalls the device, and gives it a throttle that costs a little on every request.
        let is_listed =
            |text: String| text.lines().any(|line| line.split(' ').next() == Some(&numbers));
        if limits.is_none()
            && !is_listed(fs::read_to_string(&file).doing(format_args!("read {file:?}"))?)
        {
            return Ok(());
        }
        let [riops, wiops, rbps, wbps] = [
            limits.read_iops,
            limits.write_iops,
            limits.read_bytes_per_second,
            limits.write_bytes_per_second,
        ]
        .map(|limit| if limit == 0 { "max".into() } else { limit.to_string() });
        let line = format!("{numbers} riops={riops} wiops={wiops} rbps={rbps} wbps={wbps}");
        Ok(fs::write(&file, line).doing(format_args!("set the limits of {device} in {file:?}"))?)
    }
}
