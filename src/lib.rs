//! Bowline, a Kubernetes CSI driver that makes real block volumes out of any directory.
//!
//! The product is the `bowline` program. This library serves it and its tests, and promises no
//! stable interface. Each layer uses only those after it: [`cli`], [`csi`], [`controller`],
//! [`kubernetes`], [`peer`], [`node`], [`pool`], [`block`].

pub mod block;
pub mod cli;
pub mod controller;
pub mod csi;
pub mod kubernetes;
pub mod node;
pub mod peer;
pub mod pool;

mod choice;
mod failpoint;
mod metrics;
mod os;
pub mod quantity;

pub const DRIVER_NAME: &str = "bowline.csi";
