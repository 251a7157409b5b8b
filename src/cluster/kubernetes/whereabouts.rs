//! A ConfigMap for each image that is not in the pool that its id names. A controller that starts while
//! the image's node is down learns from it what to wait for. Nodes that answer write it again.

use serde_json::{Value, json};

use super::{Kubernetes, Result, text};
use crate::pool::{ImageId, PoolId};

const LABEL: &str = "bowline.csi/moved";

fn name_of(id: ImageId) -> String {
    format!("bowline-moved-{id}")
}

fn pools_in(note: &Value) -> Vec<PoolId> {
    text(note, "/data/pools").unwrap_or_default().split_whitespace().filter_map(|pool| pool.parse().ok()).collect()
}

impl Kubernetes {
    /// The pools that may have the image: two while it is being handed over, and none if it has never moved.
    pub(in crate::cluster) async fn whereabouts(&self, id: ImageId) -> Result<Vec<PoolId>> {
        Ok(self.notes().get(&name_of(id)).await?.as_ref().map(pools_in).unwrap_or_default())
    }

    /// Each image with the last of its pools, which is the one that it was last known to be in.
    pub(in crate::cluster) async fn all_whereabouts(&self) -> Result<Vec<(ImageId, PoolId)>> {
        self.notes().list(LABEL, |note| Some((text(note, "/data/id")?.parse().ok()?, pools_in(note).pop()?))).await
    }

    pub(in crate::cluster) async fn note_whereabouts(&self, id: ImageId, pools: &[PoolId]) -> Result<()> {
        if pools.is_empty() {
            return self.notes().delete(&name_of(id), None).await;
        }
        let pools = pools.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        self.notes()
            .put(&name_of(id), &json!({"metadata": {"labels": {LABEL: ""}}, "data": {"id": id, "pools": pools}}))
            .await
    }
}
