//! One node's operations on its volumes. This layer may use `pool` and `block`, and knows no peer
//! and no Kubernetes.
//!
//! The folders hold the operations, and the files here what they share: `executor` runs them,
//! `slot` is a configured pool, and `devices` are the node's loop devices. Every operation
//! observes, compares and then acts, so it can be repeated after any interruption.

mod admin;
mod copy;
mod devices;
mod error;
mod executor;
mod health;
mod image_locks;
mod inspect;
mod lifecycle;
mod moves;
mod shortage;
mod slot;
mod spec;
mod stall;
mod start;
mod sweep;
mod unsharing;

pub use admin::import::Import;
pub use admin::mend::{Description, OtherCopy};
pub use admin::repair::{KEPT_BEFORE_REPAIR, Repair};
pub use admin::self_test::{Finding, Level};
pub use admin::strays::Stray;
pub use admin::survey::{Entry, PoolEntry, Scope, Survey};
pub use copy::capture::DEFAULT_MAX_FREEZE;
pub use copy::changes::RangeQuery;
pub use copy::restore::Origin;
pub use copy::snapshot::{Barrier, SnapshotSpec, max_freeze};
pub use copy::transfer::{Chunk, Chunks, Offer, Reading, Remote};
pub use error::{Error, Result};
pub use health::{Condition, Severity};
pub use inspect::{Needs, PoolReport, Summary, Usage};
pub use lifecycle::attach::Attachment;
pub use lifecycle::detach::DetachMode;
pub use lifecycle::encryption::Secrets;
pub use lifecycle::modify::Modification;
pub use moves::source::PrecopyBase;
pub use moves::target::{Activation, Copy, Discarding};
pub use spec::parameters::Parameters;
pub use spec::request::{Access, Capability, Mode, SizeRange, VolumeSpec};
pub use start::{Node, Settings};

use crate::pool::{Pool, Record};

/// A volume that an operation is working on, under its lock.
struct Volume<'a> {
    node: &'a Node,
    pool: &'a Pool,
    record: Record,
}

impl Volume<'_> {
    /// Changes the record durably, unless it already is as wanted.
    fn update(&mut self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut changed = self.record.clone();
        change(&mut changed);
        if changed != self.record {
            self.pool.commit(&changed)?;
            self.record = changed;
        }
        Ok(())
    }
}
