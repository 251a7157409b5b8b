//! Which node holds which pool, and the peer API by which the controller reaches it.

pub mod admin;
mod attachment;
mod ballots;
mod calls;
pub mod certificates;
mod codes;
mod decisions;
mod error;
mod groups;
mod homes;
mod kubernetes;
mod listing;
mod log_layer;
mod members;
mod moves;
mod network;
mod operations;
mod peer;
mod permits;
mod placement;
mod roster;
mod service;
mod snapshots;
mod sources;
mod steward;
mod streams;
mod tls;
mod topology;
mod watchman;
mod wire;

use std::sync::{Arc, OnceLock};

use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

pub use calls::Calls;
pub use error::{Error, Result};
pub use kubernetes::{Kubernetes, is_object_name, manifests};
pub use listing::{Cursor, Page};
pub use log_layer::LogLayer;
use members::Members;
pub use network::{DEFAULT_PEER_PORT, for_bulk, serve_peers};
use peer::Peer;
pub use placement::{Capacity, Locality};
pub use tls::{Role, Tls};
pub use topology::{LONGEST_SHARED_NAME, Reach, TOPOLOGY_KEY, is_shared_key, topology_value};
pub use watchman::Watch;

use crate::volume::Summary;

pub mod proto {
    tonic::include_proto!("bowline.peer.v1");
}

/// The controller's view of all nodes.
pub struct Cluster {
    members: Members,
    kubernetes: Option<Arc<Kubernetes>>,
    /// Set in Kubernetes, if volumes may follow their pods.
    steward: OnceLock<Arc<steward::Steward>>,
    /// Wakes the steward when an image has moved, or is to.
    changed: Notify,
    held_calls: Semaphore,
    stopping: CancellationToken,
    /// Shared by moves by hand, to keep the sweep off their PVs.
    replacing: tokio::sync::RwLock<()>,
    /// The target of each move that this process is driving.
    move_targets: parking_lot::Mutex<Vec<String>>,
    groups_under_way: parking_lot::Mutex<std::collections::HashSet<crate::pool::GroupId>>,
}

impl Cluster {
    fn new(kubernetes: Option<Arc<Kubernetes>>) -> Self {
        let (members, steward, changed, replacing, move_targets, groups_under_way) = Default::default();
        Self {
            members,
            kubernetes,
            steward,
            changed,
            held_calls: Semaphore::new(moves::MOST_HELD_CALLS),
            stopping: CancellationToken::new(),
            replacing,
            move_targets,
            groups_under_way,
        }
    }

    /// Ends the calls that only wait for nodes to copy data, now and from now on.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// Waits for work that the nodes go on with by themselves, and that a repeated call takes up again.
    async fn unless_stopping<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.stopping.run_until_cancelled(work).await.unwrap_or_else(|| {
            let message = "the controller is stopping; the nodes go on copying, so repeat the call".into();
            Err(Error::Refused { code: tonic::Code::Unavailable, message })
        })
    }
}

/// An image, and where it can be used.
#[derive(Clone, Debug)]
pub struct Located {
    pub image: Summary,
    pub reach: Reach,
}
