//! What the controller asks about claims and snapshots, tells a claim, and does to its pods.

use k8s_openapi::api::core::v1::{Event, PersistentVolumeClaim, Pod};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, ApiResource, GroupVersionKind};
use serde_json::{Value, json};

use super::view::{self, ClaimName, Volume};
use super::{Kubernetes, Objects, Result, bounded, is_object_name, list, text};
use crate::DRIVER_NAME;
use crate::pool::ImageId;

impl Kubernetes {
    /// The claim's uid, if it exists and has no PV yet.
    pub(in crate::cluster) async fn unbound_claim(&self, namespace: &str, name: &str) -> Result<Option<String>> {
        if !is_object_name(namespace) {
            return Ok(None);
        }
        let claim = self.within::<PersistentVolumeClaim>(Some(namespace)).get(name).await?;
        Ok(claim.filter(|claim| claim["spec"]["volumeName"].is_null()).and_then(|claim| text(&claim, "/metadata/uid")))
    }

    /// The snapshots that Kubernetes has, and the sources of those that it is still waiting for.
    pub(in crate::cluster) async fn snapshot_handles(&self) -> Result<Vec<ImageId>> {
        let kind = GroupVersionKind::gvk("snapshot.storage.k8s.io", "v1", "VolumeSnapshotContent");
        // Where there are no such objects, the chart grants no right to ask for them.
        if !bounded(self.client.list_api_groups()).await?.groups.iter().any(|group| group.name == kind.group) {
            return Ok(Vec::new());
        }
        let read = |content: &Value| {
            let places = ["/status/snapshotHandle", "/spec/source/snapshotHandle", "/spec/source/volumeHandle"];
            places.into_iter().find_map(|place| text(content, place))?.parse().ok()
        };
        Objects(Api::all_with(self.client.clone(), &ApiResource::from_gvk(&kind))).list("", read).await
    }

    /// Posts an Event on a PV's claim, if it has one.
    pub(in crate::cluster) async fn tell_claim(&self, volume: &Volume, is_warning: bool, reason: &str, message: &str) {
        let Some(((namespace, name), uid)) = &volume.claim else { return };
        let now = Timestamp::now().strftime("%FT%TZ").to_string();
        let event = json!({
            "metadata": {"generateName": "bowline-"},
            "involvedObject": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": uid},
            "type": if is_warning { "Warning" } else { "Normal" }, "reason": reason, "message": message,
            "source": {"component": DRIVER_NAME}, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        if let Err(error) = self.within::<Event>(Some(namespace)).create(event).await {
            tracing::warn!(%error, "cannot post an Event");
        }
    }

    /// The names and uids of the claim's pods that have started, and that something would replace.
    pub(in crate::cluster) async fn replaceable_pods(&self, claim: &ClaimName) -> Result<Vec<[String; 2]>> {
        let read = |pod: &Value| {
            let is_owned = list(pod, "/metadata/ownerReferences").iter().any(|owner| owner["controller"] == true);
            let found = view::Pod::read(pod).filter(|found| is_owned && !found.is_ending)?;
            let identity = [text(pod, "/metadata/name")?, text(pod, "/metadata/uid")?];
            (pod["status"]["phase"] == "Running").then_some((found.claims, identity))
        };
        let pods = self.within::<Pod>(Some(&claim.0)).list("", read).await?;
        Ok(pods.into_iter().filter(|(claims, _)| claims.contains(claim)).map(|(_, identity)| identity).collect())
    }

    /// As `kubectl drain` does it, so a disruption budget may refuse.
    pub(in crate::cluster) async fn evict(&self, namespace: &str, [name, uid]: &[String; 2]) -> Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let (pods, options) = (self.within::<Pod>(Some(namespace)).0, Default::default());
        bounded(pods.create_subresource::<_, Value>("eviction", name, &options, &eviction)).await.map(drop)
    }
}
