//! One node's operations on its volumes. This layer knows no peer and no Kubernetes.
//!
//! Every operation observes, compares and then acts, so it can be repeated after any interruption.

mod attach;
mod create;
mod devices;
mod error;
mod expand;
mod filesystem;
mod inspect;
mod node;
mod parameters;
mod publish;
mod request;
mod slot;
mod stage;

pub use error::{Error, Result};
pub use inspect::{PoolReport, Summary, Usage};
pub use node::{Node, Settings};
pub use parameters::Parameters;
pub use request::{Access, Capability, Mode, SizeRange, VolumeSpec};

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
