//! A volume from its creation to its deletion: attach, stage, publish, grow, modify, and their
//! reverses.

pub(super) mod attach;
pub(super) mod create;
pub(super) mod detach;
pub(super) mod encryption;
pub(super) mod eviction;
pub(super) mod expand;
pub(super) mod filesystem;
pub(super) mod modify;
pub(super) mod publish;
pub(super) mod stage;
pub(super) mod trash;
