//! `bowline serve` over its socket, on real loop devices and filesystems.

#[path = "../rig/mod.rs"]
mod rig;

mod attach;
mod controller;
mod filesystems;
mod growth;
mod pools;
mod publish;
mod server;
mod space;
mod split;
mod stage;
