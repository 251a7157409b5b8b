//! What the controller asks about claims and snapshots, tells a claim, and does to its pods.

use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference, PersistentVolumeClaim, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, ObjectMeta};
use serde_json::{Value, json};

use super::objects::{Objects, bounded};
use super::view::{self, ClaimName, Volume, is_running};
use super::{Kubernetes, Result, is_object_name};
use crate::DRIVER_NAME;
use crate::pool::ImageId;

/// One very pod, and not a later one of its name.
pub struct PodIdentity {
    pub name: String,
    uid: String,
}

impl Kubernetes {
    /// The claim's uid, if it exists and has no PV yet.
    pub async fn unbound_claim(&self, namespace: &str, name: &str) -> Result<Option<String>> {
        if !is_object_name(namespace) {
            return Ok(None);
        }
        let claim = self.within::<PersistentVolumeClaim>(namespace).get(name).await?;
        let is_unbound = |claim: &PersistentVolumeClaim| {
            claim.spec.as_ref().is_none_or(|spec| spec.volume_name.is_none())
        };
        Ok(claim.filter(is_unbound).and_then(|claim| claim.metadata.uid))
    }

    /// The snapshots that Kubernetes has, and the sources of those that it is still waiting for.
    pub async fn snapshot_handles(&self) -> Result<Vec<ImageId>> {
        let kind = GroupVersionKind::gvk("snapshot.storage.k8s.io", "v1", "VolumeSnapshotContent");
        // Where there are no such objects, the chart grants no right to ask for them.
        if !bounded(self.client.list_api_groups())
            .await?
            .groups
            .iter()
            .any(|group| group.name == kind.group)
        {
            return Ok(Vec::new());
        }
        // It is a custom resource, so there is no type for it.
        let read = |content: &DynamicObject| {
            let source = &content.data["spec"]["source"];
            let handles = [
                &content.data["status"]["snapshotHandle"],
                &source["snapshotHandle"],
                &source["volumeHandle"],
            ];
            handles.into_iter().find_map(Value::as_str)?.parse().ok()
        };
        Objects(Api::all_with(self.client.clone(), &ApiResource::from_gvk(&kind)))
            .list("", read)
            .await
    }

    /// Posts an Event on a PV's claim, if it has one.
    pub async fn tell_claim(&self, volume: &Volume, is_warning: bool, reason: &str, message: &str) {
        let Some((claim, uid)) = &volume.claim else { return };
        let now = Time(Timestamp::now());
        let event = Event {
            metadata: ObjectMeta { generate_name: Some("bowline-".into()), ..Default::default() },
            involved_object: ObjectReference {
                api_version: Some("v1".into()),
                kind: Some("PersistentVolumeClaim".into()),
                namespace: Some(claim.namespace.clone()),
                name: Some(claim.name.clone()),
                uid: Some(uid.clone()),
                ..Default::default()
            },
            type_: Some(if is_warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason.into()),
            message: Some(message.into()),
            source: Some(EventSource { component: Some(DRIVER_NAME.into()), host: None }),
            first_timestamp: Some(now.clone()),
            last_timestamp: Some(now),
            count: Some(1),
            ..Default::default()
        };
        if let Err(error) = self.within(&claim.namespace).create(&event).await {
            tracing::warn!(%error, "cannot post an Event");
        }
    }

    /// The claim's pods that have started, and that something would replace.
    pub async fn replaceable_pods(&self, claim: &ClaimName) -> Result<Vec<PodIdentity>> {
        let read = |pod: &Pod| {
            let is_owned =
                pod.owner_references().iter().any(|owner| owner.controller == Some(true));
            let found = view::Pod::read(pod)
                .filter(|found| is_owned && is_running(pod) && !found.is_ending)?;
            Some((found.claims, PodIdentity { name: pod.name_any(), uid: pod.uid()? }))
        };
        let pods = self.within(&claim.namespace).list("", read).await?;
        Ok(pods
            .into_iter()
            .filter(|(claims, _)| claims.contains(claim))
            .map(|(_, identity)| identity)
            .collect())
    }

    /// As `kubectl drain` does it, so a disruption budget may refuse.
    pub async fn evict(
        &self,
        namespace: &str,
        PodIdentity { name, uid }: &PodIdentity,
    ) -> Result<()> {
        let eviction = json!({
            "apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let pods = self.within::<Pod>(namespace).0;
        let options = Default::default();
        bounded(pods.create_subresource::<_, Value>("eviction", name, &options, &eviction))
            .await
            .map(drop)
    }
}
