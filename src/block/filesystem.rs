use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::choice::{UnknownChoice, choose};
use crate::quantity::MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Filesystem {
    Xfs,
    Ext4,
    Btrfs,
}

impl Filesystem {
    pub const ALL: [Self; 3] = [Self::Xfs, Self::Ext4, Self::Btrfs];

    pub fn default_for(size: u64) -> Self {
        if size >= Self::Xfs.minimum_size() { Self::Xfs } else { Self::Ext4 }
    }

    /// The filesystem that `file` lies on, if it is one of these.
    pub fn holding(file: &std::fs::File) -> nix::Result<Option<Self>> {
        use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, fstatfs};
        Ok(match fstatfs(file)?.filesystem_type() {
            XFS_SUPER_MAGIC => Some(Self::Xfs),
            EXT4_SUPER_MAGIC => Some(Self::Ext4),
            BTRFS_SUPER_MAGIC => Some(Self::Btrfs),
            _ => None,
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Xfs => "xfs",
            Self::Ext4 => "ext4",
            Self::Btrfs => "btrfs",
        }
    }

    pub fn minimum_size(self) -> u64 {
        match self {
            Self::Xfs => 300 * MIB,
            // The journal alone takes 4 MiB.
            Self::Ext4 => 16 * MIB,
            // The kernel will not resize a btrfs to less.
            Self::Btrfs => 256 * MIB,
        }
    }
}

impl FromStr for Filesystem {
    type Err = UnknownChoice;

    fn from_str(raw: &str) -> Result<Self, UnknownChoice> {
        choose("filesystem", raw, &Self::ALL.map(|filesystem| (filesystem.name(), filesystem)))
    }
}

impl fmt::Display for Filesystem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}
