//! Which node holds which pool, and the peer API by which the controller reaches it.

pub mod admin;
mod attachment;
mod ballots;
pub mod certificates;
mod codes;
mod decisions;
mod error;
mod groups;
mod kubernetes;
mod listing;
mod log_layer;
mod members;
mod network;
mod operations;
mod peer;
mod permits;
mod placement;
mod roster;
mod service;
mod snapshots;
mod sources;
mod streams;
mod tls;
mod topology;
mod wire;

use std::sync::Arc;

pub use error::{Error, Result};
pub use kubernetes::{Kubernetes, manifests};
pub use listing::Page;
pub use log_layer::LogLayer;
use members::Members;
pub use network::{DEFAULT_PEER_PORT, serve_peers};
use peer::Peer;
pub use placement::{Capacity, Locality};
pub use tls::{Role, Tls};
pub use topology::{LONGEST_SHARED_NAME, Reach, TOPOLOGY_KEY, is_shared_key, topology_value};

use crate::volume::Summary;

pub mod proto {
    tonic::include_proto!("bowline.peer.v1");
}

/// The controller's view of all nodes.
#[derive(Default)]
pub struct Cluster {
    members: Members,
    kubernetes: Option<Arc<Kubernetes>>,
    groups_under_way: parking_lot::Mutex<std::collections::HashSet<crate::pool::GroupId>>,
}

/// An image, and where it can be used.
#[derive(Clone, Debug)]
pub struct Located {
    pub image: Summary,
    pub reach: Reach,
}
