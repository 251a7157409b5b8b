//! `bowline serve` over its socket, on real loop devices and filesystems.

#[path = "../rig/mod.rs"]
mod rig;

mod attach;
mod changes;
mod controller;
mod filesystems;
mod groups;
mod growth;
mod pools;
mod publish;
mod server;
mod snapshots;
mod space;
mod split;
mod stage;
mod transfer;
