//! What the controller asks about nodes and about itself. Each answer is read afresh.

use std::collections::BTreeMap;

use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use serde_json::json;

use super::{Kubernetes, Result};
use crate::DRIVER_NAME;
use crate::pool::ImageId;

impl Kubernetes {
    /// It changes if the Node is deleted and made again.
    pub async fn node_uid(&self, node: &str) -> Result<Option<String>> {
        Ok(self.all::<Node>().get(node).await?.and_then(|node| node.metadata.uid))
    }

    pub async fn is_out_of_service(&self, node: &str) -> Result<bool> {
        let taints = self.all::<Node>().get(node).await?.and_then(|node| node.spec?.taints);
        Ok(taints.iter().flatten().any(|taint| taint.key == "node.kubernetes.io/out-of-service"))
    }

    /// Sets each label that has a value, and removes each that has none.
    pub async fn relabel(&self, node: &str, labels: &BTreeMap<String, Option<&str>>) -> Result<()> {
        self.all::<Node>().merge(node, &json!({"metadata": {"labels": labels}})).await.map(drop)
    }

    /// Whether Kubernetes has, or is making, an attachment of the volume to the node.
    pub async fn wants_attached(&self, id: ImageId, node: &str) -> Result<bool> {
        let digest = ring::digest::digest(
            &ring::digest::SHA256,
            format!("{id}{DRIVER_NAME}{node}").as_bytes(),
        );
        let name = digest
            .as_ref()
            .iter()
            .fold("csi-".to_owned(), |name, byte| format!("{name}{byte:02x}"));
        Ok(self.all::<VolumeAttachment>().get(&name).await?.is_some())
    }

    /// Whether this pod holds a sidecar's lease, which is how the controller's replicas pick one of
    /// them.
    pub async fn leads(&self, lease: &str) -> Result<bool> {
        let holder =
            self.own::<Lease>().get(lease).await?.and_then(|lease| lease.spec?.holder_identity);
        Ok(nix::unistd::gethostname().is_ok_and(|own| own.to_str() == holder.as_deref()))
    }
}
