//! Gives a pinned volume that has moved a PV for its new node. A PV's node cannot change, so the PV is
//! deleted and made again under its name, and its claim binds to it again. A ConfigMap bridges the gap.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::{Value, json};

use super::manifests::affinity;
use super::{Error, Kubernetes, Result, text};
use crate::cluster::Reach;
use crate::failpoint;
use crate::pool::{ImageId, Key};

const LABEL: &str = "bowline.csi/replacement";
const RENEWAL_INTERVAL: Duration = Duration::from_secs(60);
/// Many renewals, so that neither a few that fail nor a clock that is off makes a note stale.
const STALE_AFTER: Duration = Duration::from_secs(600);

/// The note of a PV that may have to be replaced.
pub struct Replacement {
    /// The PV's name.
    pub volume: String,
    pub id: ImageId,
    /// Whether the controller that was moving the volume has stopped renewing the note.
    pub is_stale: bool,
    version: String,
}

impl Replacement {
    fn read(note: &Value) -> Option<Self> {
        let renewed = text(note, "/data/renewed").or_else(|| text(note, "/metadata/creationTimestamp"));
        let age = renewed.and_then(|time| humantime::parse_rfc3339(&time).ok()?.elapsed().ok());
        Some(Self {
            volume: text(note, "/data/volume")?,
            id: text(note, "/data/id")?.parse().ok()?,
            is_stale: age.is_some_and(|age| age > STALE_AFTER),
            version: text(note, "/metadata/resourceVersion")?,
        })
    }
}

fn name_of(volume: &str) -> String {
    format!("bowline-replacement-{}", Key::of(volume))
}

impl Kubernetes {
    /// Comes before the move, so that another controller can finish what this one begins.
    pub(in crate::cluster) async fn note_replacement(&self, volume: &str, id: ImageId) -> Result<()> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let data = json!({"volume": volume, "id": id, "renewed": now});
        self.notes().put(&name_of(volume), &json!({"metadata": {"labels": {LABEL: ""}}, "data": data})).await
    }

    /// Keeps the note from going stale for as long as `work` lasts.
    pub(in crate::cluster) async fn renewing_replacement<T>(
        &self,
        volume: &str,
        id: ImageId,
        work: impl Future<Output = T>,
    ) -> T {
        let renew = async {
            loop {
                tokio::time::sleep(RENEWAL_INTERVAL).await;
                if let Err(error) = self.note_replacement(volume, id).await {
                    tracing::warn!(%error, "the note of a PV's replacement is not renewed");
                }
            }
        };
        tokio::select! { outcome = work => outcome, never = renew => never }
    }

    pub(in crate::cluster) async fn drop_replacement(&self, volume: &str) -> Result<()> {
        self.notes().delete(&name_of(volume), None).await
    }

    /// Leaves the note if a new move has taken it up since it was read.
    pub(in crate::cluster) async fn drop_stale_replacement(&self, note: &Replacement) -> Result<()> {
        self.notes().delete_unchanged(&name_of(&note.volume), &note.version).await
    }

    pub(in crate::cluster) async fn replacements(&self) -> Result<Vec<Replacement>> {
        self.notes().list(LABEL, Replacement::read).await
    }

    /// Makes the PV name `node`. Gives false if it did, and no replacement had been begun.
    pub(in crate::cluster) async fn repoint(&self, name: &str, node: &str) -> Result<bool> {
        let (volumes, wanted) = (self.all::<PersistentVolume>(), affinity(&Reach::Node(node.into())));
        let note = self.notes().get(&name_of(name)).await?.unwrap_or_default();
        let mut original = text(&note, "/data/original").and_then(|text| serde_json::from_str::<Value>(&text).ok());
        if let Some(old) = volumes.get(name).await? {
            let is_original =
                original.as_ref().is_some_and(|original| original["metadata"]["uid"] == old["metadata"]["uid"]);
            if !is_original && old["spec"]["nodeAffinity"] == wanted {
                return Ok(original.is_some());
            }
            if !is_original {
                // Whoever is deleting it wants no other.
                if !old["metadata"]["deletionTimestamp"].is_null() {
                    return Ok(true);
                }
                // With no note, the replacement is over, and what was known of the volume's node is out of date.
                if !self.notes().merge(&name_of(name), &json!({"data": {"original": old.to_string()}})).await? {
                    return Ok(true);
                }
                original = Some(old.clone());
            }
            // With this policy nothing deletes the data, whatever becomes of the PV. The uid keeps each step to this one.
            let uid = text(&old, "/metadata/uid");
            volumes
                .merge(name, &json!({"metadata": {"uid": uid}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}}))
                .await?;
            volumes.delete(name, uid.clone()).await?;
            volumes.merge(name, &json!({"metadata": {"uid": uid, "finalizers": null}})).await?;
            failpoint::reached("pv.deleted");
        }
        let Some(original) = original else { return Ok(true) };
        let metadata = json!({"name": name, "labels": original["metadata"]["labels"], "annotations": original["metadata"]["annotations"]});
        let mut new = json!({"metadata": metadata, "spec": original["spec"]});
        new["spec"]["nodeAffinity"] = wanted;
        match volumes.create(new).await? {
            true => Ok(true),
            false => Err(Error::Kubernetes(format!("the old PV {name} has not gone yet; it is replaced when it has"))),
        }
    }
}
