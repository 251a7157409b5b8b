//! `bowline serve` over its socket, on real loop devices and filesystems.

#[path = "../rig/mod.rs"]
mod rig;

mod ageing;
mod attach;
mod bad_disks;
mod bad_input;
mod broken_moves;
mod ceph;
mod changes;
mod commands;
mod controller;
mod encryption;
mod failover;
mod filesystems;
mod groups;
mod growth;
mod guest;
mod hung_pools;
mod imports;
mod kills;
mod limits;
mod lost_writes;
mod mending;
mod metrics;
mod model;
mod moves;
mod nfs;
mod options;
mod pools;
mod power;
mod publish;
mod races;
mod records;
mod safeguards;
mod server;
mod shared;
mod sizes;
mod snapshots;
mod space;
mod split;
mod stage;
mod stored;
mod transfer;
