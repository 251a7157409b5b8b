//! A ConfigMap for each image that is not in the pool that its id names. A controller that starts
//! while the image's node is down learns from it what to wait for. Nodes that answer write it
//! again.

use k8s_openapi::api::core::v1::ConfigMap;

use super::{field, note};
use crate::kubernetes::{Kubernetes, Result};
use crate::pool::{ImageId, PoolId};

const LABEL: &str = "bowline.csi/moved";

fn name_of(id: ImageId) -> String {
    format!("bowline-moved-{id}")
}

fn pools_in(note: &ConfigMap) -> Vec<PoolId> {
    field(note, "pools")
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|pool| pool.parse().ok())
        .collect()
}

impl Kubernetes {
    /// The pools that may have the image: two while it is being handed over, and none if it has
    /// never moved.
    pub async fn location(&self, id: ImageId) -> Result<Vec<PoolId>> {
        Ok(self.notes().get(&name_of(id)).await?.as_ref().map(pools_in).unwrap_or_default())
    }

    /// Each image with the last of its pools, which is the one that it was last known to be in.
    pub async fn all_locations(&self) -> Result<Vec<(ImageId, PoolId)>> {
        self.notes()
            .list(LABEL, |note| Some((field(note, "id")?.parse().ok()?, pools_in(note).pop()?)))
            .await
    }

    pub async fn note_location(&self, id: ImageId, pools: &[PoolId]) -> Result<()> {
        if pools.is_empty() {
            return self.notes().delete(&name_of(id), None).await;
        }
        let pools = pools.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        self.notes()
            .put(&note(name_of(id), Some(LABEL), [("id", id.to_string()), ("pools", pools)]))
            .await
    }
}
