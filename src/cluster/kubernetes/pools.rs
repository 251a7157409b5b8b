//! The ConfigMap `bowline-pools`: where each pool was last seen. A controller that starts while a
//! node is down learns from it which pools are silent. Nodes that answer write it again.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Kubernetes, Result, bounded};
use crate::pool::PoolId;

const NAME: &str = "bowline-pools";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PoolNote {
    /// An operator's word that the pool is gone for good. They write it as `"retired"`, quotes or not.
    Retired,
    #[serde(untagged, rename_all = "camelCase")]
    Seen { name: String, node: String, node_uid: String },
    /// By its name. No node's deletion ends the wait for it.
    #[serde(untagged)]
    Shared { shared: String },
}

impl PoolNote {
    fn parse(text: &str) -> Option<Self> {
        if text.trim().trim_matches('"').eq_ignore_ascii_case("retired") {
            return Some(Self::Retired);
        }
        serde_json::from_str(text).ok()
    }
}

impl Kubernetes {
    pub(in crate::cluster) async fn pool_notes(&self) -> Result<BTreeMap<PoolId, PoolNote>> {
        let data = bounded(self.notes.get_opt(NAME)).await?.and_then(|notes| notes.data).unwrap_or_default();
        Ok(data.iter().filter_map(|(id, text)| Some((id.parse().ok()?, PoolNote::parse(text)?))).collect())
    }

    /// Writes one key, so that controllers never overwrite each other.
    pub(in crate::cluster) async fn note_pool(&self, id: PoolId, note: &PoolNote) -> Result<()> {
        let patch = json!({"data": {id.to_string(): json!(note).to_string()}});
        let merge = async || self.notes.patch_metadata(NAME, &PatchParams::default(), &Patch::Merge(&patch)).await;
        let write = async {
            match merge().await {
                Err(kube::Error::Api(status)) if status.is_not_found() => {
                    let mut empty = ConfigMap::default();
                    empty.metadata.name = Some(NAME.into());
                    // If another controller was first, so much the better.
                    _ = self.notes.create(&Default::default(), &empty).await;
                    merge().await
                }
                merged => merged,
            }
        };
        bounded(write).await.map(drop)
    }
}
