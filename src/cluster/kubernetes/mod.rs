//! What the controller reads from Kubernetes, and the notes that it keeps there.

mod claims;
mod discovery;
pub mod manifests;
pub(super) mod objects;
mod placements;
mod pools;
mod replacements;
mod secrets;
pub(super) mod view;
mod whereabouts;

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::Client;
use serde_json::Value;

pub(super) use discovery::Plugin;
pub(super) use objects::Mirror;
use objects::{Objects, list, text};
pub(super) use pools::PoolNote;
pub(super) use view::View;

use super::{Error, Result};
use crate::DRIVER_NAME;
use crate::pool::ImageId;

const PATIENCE: Duration = Duration::from_secs(10);

pub struct Kubernetes {
    client: Client,
}

impl Kubernetes {
    /// Uses the pod's service account, or else the kubeconfig.
    pub async fn connect() -> Result<Self> {
        Ok(Self { client: Client::try_default().await? })
    }

    fn notes(&self) -> Objects {
        self.within::<ConfigMap>(None)
    }

    /// The uid of the Node of this name, read afresh. It changes if the Node is deleted and made again.
    pub(super) async fn node_uid(&self, node: &str) -> Result<Option<String>> {
        Ok(self.all::<Node>().get(node).await?.and_then(|node| text(&node, "/metadata/uid")))
    }

    /// Whether this pod holds a sidecar's lease, which is how the controller's replicas pick one of them.
    pub(super) async fn leads(&self, lease: &str) -> Result<bool> {
        let lease = self.within::<Lease>(None).get(lease).await?.unwrap_or_default();
        Ok(nix::unistd::gethostname().is_ok_and(|own| own.to_str() == lease["spec"]["holderIdentity"].as_str()))
    }

    pub(super) async fn is_out_of_service(&self, node: &str) -> Result<bool> {
        let node = self.all::<Node>().get(node).await?.unwrap_or_default();
        Ok(list(&node, "/spec/taints").iter().any(|taint| taint["key"] == "node.kubernetes.io/out-of-service"))
    }

    /// Whether Kubernetes has, or is making, an attachment of the volume to the node.
    pub(super) async fn wants_attached(&self, id: ImageId, node: &str) -> Result<bool> {
        let digest = ring::digest::digest(&ring::digest::SHA256, format!("{id}{DRIVER_NAME}{node}").as_bytes());
        let name = digest.as_ref().iter().fold("csi-".to_owned(), |name, byte| format!("{name}{byte:02x}"));
        Ok(self.all::<VolumeAttachment>().get(&name).await?.is_some())
    }
}

pub(super) fn has_ended(pod: &Value) -> bool {
    matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}

/// The client's own limit is made for watches, and is minutes long.
async fn bounded<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    Ok(tokio::time::timeout(PATIENCE, request).await.map_err(|elapsed| kube::Error::Service(elapsed.into()))??)
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kubernetes(if let kube::Error::Api(status) = error { status.message } else { error.to_string() })
    }
}

/// Whether an object could have this name. Other text must not become part of a URL.
pub fn is_object_name(name: &str) -> bool {
    let is_edge = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_label = |label: &str| {
        label.starts_with(is_edge) && label.ends_with(is_edge) && label.chars().all(|c| is_edge(c) || c == '-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
