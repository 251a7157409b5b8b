//! Bowline, a Kubernetes CSI driver that makes real block volumes out of any directory.
//!
//! The product is the `bowline` program. This library serves it and its tests, and promises no
//! stable interface. Each layer uses only those after it: [`cli`], [`csi`], [`cluster`], [`volume`],
//! [`pool`], [`block`].

pub mod block;
pub mod cli;
pub mod cluster;
pub mod csi;
pub mod pool;
pub mod volume;

mod choice;
mod failpoint;
mod metrics;
mod os;
pub mod quantity;

pub const DRIVER_NAME: &str = "bowline.csi";
