//! Gives a pinned volume that has moved a PV for its new node. A PV's node cannot change, so the
//! PV is deleted and made again under its name, and its claim binds to it again. A ConfigMap
//! bridges the gap.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolume};
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, ObjectMeta};
use serde_json::json;

use super::{field, note};
use crate::failpoint;
use crate::kubernetes::manifests::affinity;
use crate::kubernetes::objects::Objects;
use crate::kubernetes::{Error, Kubernetes, Reach, Result};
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
    fn read(note: &ConfigMap) -> Option<Self> {
        let renewed = field(note, "renewed").and_then(|time| humantime::parse_rfc3339(time).ok());
        let age = renewed
            .or(note.creation_timestamp().map(|made| made.0.into()))
            .and_then(|time| time.elapsed().ok());
        Some(Self {
            volume: field(note, "volume")?.into(),
            id: field(note, "id")?.parse().ok()?,
            is_stale: age.is_some_and(|age| age > STALE_AFTER),
            version: note.resource_version()?,
        })
    }
}

fn name_of(volume: &str) -> String {
    format!("bowline-replacement-{}", Key::of(volume))
}

impl Kubernetes {
    /// Comes before the move, so that another controller can finish what this one begins.
    pub async fn note_replacement(&self, volume: &str, id: ImageId) -> Result<()> {
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        let data = [("volume", volume.into()), ("id", id.to_string()), ("renewed", now)];
        self.notes().put(&note(name_of(volume), Some(LABEL), data)).await
    }

    /// Keeps the note from going stale for as long as `work` lasts.
    pub async fn renewing_replacement<T>(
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

    pub async fn drop_replacement(&self, volume: &str) -> Result<()> {
        self.notes().delete(&name_of(volume), None).await
    }

    /// Leaves the note if a new move has taken it up since it was read.
    pub async fn drop_stale_replacement(&self, note: &Replacement) -> Result<()> {
        self.notes().delete_unchanged(&name_of(&note.volume), &note.version).await
    }

    pub async fn replacements(&self) -> Result<Vec<Replacement>> {
        self.notes().list(LABEL, Replacement::read).await
    }

    /// Makes the PV name `node`. Returns false if it did, and no replacement had been begun.
    pub async fn repoint(&self, name: &str, node: &str) -> Result<bool> {
        // Untyped, so that the new PV keeps the fields of Kubernetes versions that are newer than
        // this build.
        let kind = ApiResource::erase::<PersistentVolume>(&());
        let volumes = Objects::<DynamicObject>(Api::all_with(self.client.clone(), &kind));
        let wanted = affinity(&Reach::Node(node.into()));
        let note = self.notes().get(&name_of(name)).await?.unwrap_or_default();
        let mut original = field(&note, "original")
            .and_then(|text| serde_json::from_str::<DynamicObject>(text).ok());
        if let Some(old) = volumes.get(name).await? {
            let is_original = original.as_ref().is_some_and(|original| original.uid() == old.uid());
            if !is_original && old.data["spec"]["nodeAffinity"] == wanted {
                return Ok(original.is_some());
            }
            if !is_original {
                // Whoever is deleting it wants no other.
                if old.metadata.deletion_timestamp.is_some() {
                    return Ok(true);
                }
                // With no note, the replacement is over, and what was known of the volume's node is
                // out of date.
                if !self
                    .notes()
                    .merge(&name_of(name), &json!({"data": {"original": json!(old).to_string()}}))
                    .await?
                {
                    return Ok(true);
                }
                original = Some(old.clone());
            }
            // With this policy nothing deletes the data, whatever becomes of the PV. The uid keeps
            // each step to this one.
            let uid = old.uid();
            volumes
                .merge(name, &json!({"metadata": {"uid": uid}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}}))
                .await?;
            volumes.delete(name, uid.clone()).await?;
            volumes.merge(name, &json!({"metadata": {"uid": uid, "finalizers": null}})).await?;
            failpoint::reached("pv.deleted");
        }
        let Some(original) = original else { return Ok(true) };
        let ObjectMeta { labels, annotations, .. } = original.metadata;
        let mut new = DynamicObject::new(name, &kind).data(json!({"spec": original.data["spec"]}));
        new.metadata.labels = labels;
        new.metadata.annotations = annotations;
        new.data["spec"]["nodeAffinity"] = wanted;
        match volumes.create(&new).await? {
            true => Ok(true),
            false => Err(Error(format!(
                "the old PV {name} has not gone yet; it is replaced when it has"
            ))),
        }
    }
}
