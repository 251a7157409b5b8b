//! The shared block layer: loop devices, filesystems and mounts. It uses no other layer, and knows
//! nothing of pools or volumes.

pub mod btrfs;
pub mod btrfs_extents;
pub mod container;
pub mod copy;
mod counters;
pub mod delta;
mod disk;
mod error;
pub mod ext4;
pub mod extents;
mod filesystem;
pub mod freeze;
mod grow;
mod kernel_log;
mod loop_device;
mod loop_supply;
pub mod luks;
pub mod mkfs;
mod mkfs_options;
pub mod mount;
mod mount_options;
pub mod mount_table;
pub mod nfs;
pub mod probe;
pub mod repair;
#[allow(unsafe_code)]
mod spawn;
#[allow(unsafe_code)]
mod sys;
mod throttle;
mod tool;
pub mod tree;
mod users;
pub mod xfs;

pub use counters::Counters;
pub use disk::Disk;
pub use error::{Error, Result};
pub use filesystem::Filesystem;
pub use grow::{grow_copy, grow_online};
pub use loop_device::{LoopDevice, LoopNumber, Mapping, Owner};
pub use loop_supply::LoopSupply;
pub use mkfs_options::MkfsOptions;
pub use mount::Mount;
pub use mount_options::MountOptions;
pub use throttle::{Limits, PodCgroup};
pub use tool::ToolPermits;
