//! The controller: it chooses pools, finds the node that has an image, and passes calls on to it.
//!
//! From the bottom up, `registry` knows the nodes and their pools, `locator` finds an image among
//! them, and `moves` takes one to another node. The files here are the calls that CSI makes,
//! `reconcile` has the loops that run by themselves, and `admin` has the operator's commands.
//! This layer may use `kubernetes`, `peer` and the types of those below.

pub mod admin;
mod attach;
mod create;
mod error;
mod groups;
mod listing;
mod locality;
mod locator;
mod moves;
mod name_claims;
mod operations;
mod placement;
mod reconcile;
mod registry;
mod snapshots;
mod sources;
mod start;

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

pub use error::{Error, Result};
pub use listing::{Cursor, Page};
pub use locality::Locality;
pub use locator::Locator;
use moves::Mover;
use name_claims::NameClaims;
pub use placement::Capacity;
pub use reconcile::HealthSettings;
use reconcile::Mobility;
pub use registry::Located;
use registry::Registry;
pub use start::KubernetesSettings;

use crate::pool::GroupId;

pub struct Controller {
    registry: Arc<Registry>,
    pub locator: Locator,
    mover: Arc<Mover>,
    names: NameClaims,
    /// Set in Kubernetes, if volumes may follow their pods.
    mobility: Option<Arc<Mobility>>,
    /// One for each attach that is held open while its volume moves.
    held_attaches: Semaphore,
    groups_under_way: Mutex<HashSet<GroupId>>,
}
