//! Which node holds which pool, and the peer API by which the controller reaches it.

mod codes;
mod error;
mod listing;
mod members;
mod operations;
mod peer;
mod placement;
mod service;
mod topology;
mod wire;

use std::sync::Arc;

pub use error::{Error, Result};
pub use listing::Page;
use members::Members;
use peer::Peer;
pub use placement::{Capacity, Locality};
pub use topology::{TOPOLOGY_KEY, topology_value};

use crate::volume::{Node, Summary};

pub mod proto {
    tonic::include_proto!("bowline.peer.v1");
}

/// The controller's view of all nodes.
pub struct Cluster {
    members: Members,
}

/// An image, and the node whose pool holds it.
#[derive(Clone, Debug)]
pub struct Located {
    pub image: Summary,
    pub node: String,
}

impl Cluster {
    /// A cluster of one node, in this process.
    pub async fn of_one(node: Arc<Node>) -> Result<Arc<Self>> {
        let (cluster, peer) = (Self { members: Members::default() }, Arc::new(Peer::in_process(node)));
        cluster.members.add(&peer);
        cluster.describe(&peer, None).await?;
        Ok(Arc::new(cluster))
    }
}
