//! The peer API, by which the controller calls a node and one node reads an image from another.
//!
//! [`NodeClient`] is the calling side and owns the deadlines. `server` is the node's side. This
//! layer may use `node` and what lies below it, and knows nothing of Kubernetes.

mod calls;
pub mod certificates;
mod client;
mod codes;
mod connection;
pub mod deadlines;
mod error;
mod group;
mod listener;
mod log_layer;
mod name_claims;
mod permits;
mod server;
mod streams;
mod tls;
mod transport;
mod wire;

pub use calls::Calls;
pub use client::{CreationSource, Delivery, DiscardMode, NameRequest, NodeReport, Permit};
pub use connection::for_bulk;
pub use error::{Error, Result};
pub use group::GroupPart;
pub use listener::{DEFAULT_PEER_PORT, in_process, serve_peers};
pub use log_layer::LogLayer;
pub use name_claims::NameClaim;
pub use tls::{Role, Tls};
pub use transport::NodeClient;
pub use wire::{from_json, to_json};

pub mod proto {
    tonic::include_proto!("bowline.peer.v1");
}
