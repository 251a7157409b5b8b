//! Gives a pinned volume that has moved a PV for its new node. A PV's node cannot change, so the PV is
//! deleted and made again under its name, and its claim binds to it again. A ConfigMap bridges the gap.

use k8s_openapi::api::core::v1::PersistentVolume;
use serde_json::{Value, json};

use super::manifests::affinity;
use super::{Error, Kubernetes, Result, text};
use crate::cluster::Reach;
use crate::failpoint;
use crate::pool::{ImageId, Key};

const LABEL: &str = "bowline.csi/replacement";

fn name_of(volume: &str) -> String {
    format!("bowline-replacement-{}", Key::of(volume))
}

impl Kubernetes {
    /// Comes before the move, so that another controller can finish what this one begins.
    pub(in crate::cluster) async fn note_replacement(&self, volume: &str, id: ImageId) -> Result<()> {
        self.notes()
            .put(&name_of(volume), &json!({"metadata": {"labels": {LABEL: ""}}, "data": {"volume": volume, "id": id}}))
            .await
    }

    pub(in crate::cluster) async fn drop_replacement(&self, volume: &str) -> Result<()> {
        self.notes().delete(&name_of(volume), None).await
    }

    /// Each as a PV's name and its volume's id.
    pub(in crate::cluster) async fn replacements(&self) -> Result<Vec<(String, ImageId)>> {
        self.notes()
            .list(LABEL, |note| Some((text(note, "/data/volume")?, text(note, "/data/id")?.parse().ok()?)))
            .await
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
