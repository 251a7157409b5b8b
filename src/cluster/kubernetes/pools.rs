//! The ConfigMap `bowline-pools`: where each pool was last seen. A controller that starts while a
//! node is down learns from it which pools are silent. Nodes that answer write it again.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Kubernetes, Mirror, Result};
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

fn notes_in(map: &Value) -> impl Iterator<Item = (PoolId, PoolNote)> {
    let data = map["data"].as_object().into_iter().flatten();
    data.filter_map(|(id, text)| Some((id.parse().ok()?, PoolNote::parse(text.as_str()?)?)))
}

impl Kubernetes {
    pub(in crate::cluster) async fn pool_notes(&self) -> Result<BTreeMap<PoolId, PoolNote>> {
        Ok(notes_in(&self.notes().get(NAME).await?.unwrap_or_default()).collect())
    }

    pub(in crate::cluster) fn retired_pools(&self) -> Mirror<HashSet<PoolId>> {
        self.notes().mirror_one(NAME, |map| {
            Some(notes_in(map).filter(|(_, note)| *note == PoolNote::Retired).map(|(id, _)| id).collect())
        })
    }

    /// Writes one key, so that controllers never overwrite each other.
    pub(in crate::cluster) async fn note_pool(&self, id: PoolId, note: &PoolNote) -> Result<()> {
        self.notes().put(NAME, &json!({"data": {id.to_string(): json!(note).to_string()}})).await
    }
}
