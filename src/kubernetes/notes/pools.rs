//! The ConfigMap `bowline-pools`: where each pool was last seen. A controller that starts while a
//! node is down learns from it which pools are silent. Nodes that answer write it again.

use std::collections::{BTreeMap, HashSet};

use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::kubernetes::{Kubernetes, Result, Watch};
use crate::pool::PoolId;

const NAME: &str = "bowline-pools";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PoolNote {
    /// An operator's word that the pool is gone for good. They write it as `"retired"`, quotes or
    /// not.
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

fn notes_in(map: &ConfigMap) -> impl Iterator<Item = (PoolId, PoolNote)> {
    map.data
        .iter()
        .flatten()
        .filter_map(|(id, text)| Some((id.parse().ok()?, PoolNote::parse(text)?)))
}

impl Kubernetes {
    pub async fn pool_notes(&self) -> Result<BTreeMap<PoolId, PoolNote>> {
        Ok(notes_in(&self.notes().get(NAME).await?.unwrap_or_default()).collect())
    }

    pub async fn watch_retired_pools(&self) -> Watch<HashSet<PoolId>> {
        let retired = |map: &ConfigMap| {
            Some(
                notes_in(map)
                    .filter(|(_, note)| *note == PoolNote::Retired)
                    .map(|(id, _)| id)
                    .collect(),
            )
        };
        self.notes().watch_one(NAME, retired).await
    }

    /// Writes one key, so that controllers never overwrite each other.
    pub async fn note_pool(&self, id: PoolId, note: &PoolNote) -> Result<()> {
        self.notes()
            .put(&super::note(NAME.into(), None, [(&id.to_string(), json!(note).to_string())]))
            .await
    }
}
