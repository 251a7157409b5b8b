//! What the controller reads from Kubernetes, and the notes that it keeps there.
//!
//! `objects` and `watch` reach the API server, and the other files say what Bowline wants of it.
//! This layer may use `pool`, and knows nothing of peers or of the controller.

mod claims;
mod discovery;
mod error;
pub mod guard_pods;
pub mod manifests;
mod nodes;
pub mod notes;
mod objects;
mod secrets;
mod topology;
pub mod view;
mod watch;

use kube::Client;

pub use discovery::Plugin;
pub use error::{Error, Result};
pub use objects::is_object_name;
pub use topology::{
    LONGEST_SHARED_NAME, Reach, TOPOLOGY_KEY, is_shared_key, label_of, topology_value,
    volume_of_label,
};
pub use watch::Watch;

#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
}

impl Kubernetes {
    /// Uses the pod's service account, or else the kubeconfig.
    pub async fn connect() -> Result<Self> {
        Ok(Self { client: Client::try_default().await? })
    }
}
