//! Copies of an image: snapshots, restores, changed blocks, and transfers to other nodes.

pub(super) mod capture;
pub(super) mod changes;
pub(super) mod restore;
pub(super) mod snapshot;
pub(super) mod transfer;
