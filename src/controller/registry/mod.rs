//! Which nodes there are, which of them has which pool, and what each last said.
//!
//! `routes` is the table itself, and does no I/O. `search` fills it by asking nodes, `pool_notes`
//! checks it against Kubernetes, and `survey` asks every node at once.

mod member;
mod pool_notes;
mod routes;
mod search;
mod survey;

use parking_lot::RwLock;
use tokio::sync::Notify;

pub use member::{Located, Member};
use routes::Routes;
pub use search::gather;

use crate::kubernetes::Kubernetes;

pub struct Registry {
    routes: RwLock<Routes>,
    pub kubernetes: Option<Kubernetes>,
    /// Is notified when an image has moved, or is about to.
    pub changed: Notify,
}

impl Registry {
    pub fn new(kubernetes: Option<Kubernetes>) -> Self {
        Self { routes: RwLock::default(), kubernetes, changed: Notify::new() }
    }
}
