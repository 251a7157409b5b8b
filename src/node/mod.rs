//! One node's operations on its volumes. This layer knows no peer and no Kubernetes.
//!
//! Every operation observes, compares and then acts, so it can be repeated after any interruption.

mod arrival;
mod attach;
mod changes;
mod create;
mod cut;
mod departure;
mod detach;
mod devices;
mod encryption;
mod error;
mod eviction;
mod executor;
mod expand;
mod filesystem;
mod health;
mod image_locks;
mod import;
mod inspect;
mod limits;
mod mend;
mod modify;
mod options;
mod outgrown;
mod parameters;
mod publish;
mod repair;
mod request;
mod restore;
mod shortage;
mod slot;
mod snapshot;
mod stage;
mod stall;
mod start;
mod strays;
mod survey;
mod sweep;
mod transfer;
mod trash;
mod trial;
mod unsharing;

pub use arrival::{Activation, Copy, Discarding};
pub use attach::Attachment;
pub use changes::RangeQuery;
pub use cut::DEFAULT_MAX_FREEZE;
pub use departure::Groundwork;
pub use detach::Manner;
pub use encryption::Secrets;
pub use error::{Error, Result};
pub use health::{Ailment, Severity};
pub use import::Import;
pub use inspect::{Needs, PoolReport, Summary, Usage};
pub use mend::{Description, OtherCopy};
pub use modify::Modification;
pub use parameters::Parameters;
pub use repair::{KEPT_BEFORE_REPAIR, Repair};
pub use request::{Access, Capability, Mode, SizeRange, VolumeSpec};
pub use restore::Origin;
pub use snapshot::{Barrier, SnapshotSpec, max_freeze};
pub use start::{Node, Settings};
pub use strays::Stray;
pub use survey::{Entry, PoolEntry, Scope, Survey};
pub use transfer::{Chunk, Chunks, Offer, Reading, Remote};
pub use trial::{Finding, Level};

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
