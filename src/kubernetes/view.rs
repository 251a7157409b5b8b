//! The little that moves need to know of nodes, PVs, classes and pods.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;

use super::{Kubernetes, Result, Watch, label_of};
use crate::DRIVER_NAME;
use crate::pool::{ImageId, Kind};

/// Either, on a node, keeps its volumes in place and lets a drain through. kured sets the second.
const KEEP_VOLUMES: [&str; 2] =
    ["bowline.csi/keep-volumes", "weave.works/kured-reboot-in-progress"];

#[derive(Clone, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub is_cordoned: bool,
    pub keeps_volumes: bool,
}

impl Node {
    fn read(node: &core::Node) -> Option<Self> {
        let is_set = |key: &&str| {
            node.annotations()
                .get(*key)
                .is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
        };
        Some(Self {
            name: node.metadata.name.clone()?,
            labels: node.labels().clone(),
            is_cordoned: node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)),
            keeps_volumes: KEEP_VOLUMES.iter().any(is_set),
        })
    }

    pub fn is_draining(&self) -> bool {
        self.is_cordoned && !self.keeps_volumes
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ClaimName {
    pub namespace: String,
    pub name: String,
}

/// A PV of this driver.
#[derive(Clone, PartialEq)]
pub struct Volume {
    pub name: String,
    pub id: ImageId,
    pub follows: bool,
    pub class: String,
    /// With its uid.
    pub claim: Option<(ClaimName, String)>,
}

impl Volume {
    pub(super) fn read(volume: &core::PersistentVolume) -> Option<Self> {
        let spec = volume.spec.as_ref()?;
        let csi = spec.csi.as_ref().filter(|csi| csi.driver == DRIVER_NAME)?;
        let id = ImageId::parse(Kind::Volume, &csi.volume_handle)?;
        let required = spec.node_affinity.iter().flat_map(|affinity| &affinity.required);
        let terms = required.flat_map(|selector| &selector.node_selector_terms);
        let mut rules = terms.flat_map(|term| term.match_expressions.iter().flatten());
        let read_claim = |claim: core::ObjectReference| {
            Some((ClaimName { namespace: claim.namespace?, name: claim.name? }, claim.uid?))
        };
        Some(Self {
            name: volume.metadata.name.clone()?,
            id,
            follows: rules.any(|rule| rule.key == label_of(id)),
            class: spec.storage_class_name.clone().unwrap_or_default(),
            claim: spec.claim_ref.clone().and_then(read_claim),
        })
    }
}

#[derive(Clone, PartialEq)]
struct Class {
    name: String,
    allowed_topologies: Vec<core::TopologySelectorTerm>,
}

impl Class {
    fn read(class: &StorageClass) -> Option<Self> {
        Some(Self {
            name: class.metadata.name.clone()?,
            allowed_topologies: class.allowed_topologies.clone().unwrap_or_default(),
        })
    }

    fn allows(&self, node: &Node) -> bool {
        let holds = |rule: &core::TopologySelectorLabelRequirement| {
            node.labels.get(&rule.key).is_some_and(|label| rule.values.contains(label))
        };
        let terms = &self.allowed_topologies;
        terms.is_empty()
            || terms.iter().any(|term| term.match_label_expressions.iter().flatten().all(holds))
    }
}

/// One that has claims, and has not ended.
#[derive(Clone, PartialEq)]
pub struct Pod {
    pub node: Option<String>,
    pub is_ending: bool,
    pub claims: Vec<ClaimName>,
}

impl Pod {
    pub(super) fn read(pod: &core::Pod) -> Option<Self> {
        let spec = pod.spec.as_ref().filter(|_| !has_ended(pod))?;
        let claim_of = |volume: &core::Volume| {
            let name = match (&volume.persistent_volume_claim, &volume.ephemeral) {
                (Some(claim), _) => claim.claim_name.clone(),
                (None, Some(_)) => format!("{}-{}", pod.name_any(), volume.name),
                (None, None) => return None,
            };
            Some(ClaimName { namespace: pod.namespace()?, name })
        };
        let claims: Vec<_> = spec.volumes.iter().flatten().filter_map(claim_of).collect();
        let is_ending = pod.metadata.deletion_timestamp.is_some();
        (!claims.is_empty()).then(|| Self { node: spec.node_name.clone(), is_ending, claims })
    }
}

fn phase_of(pod: &core::Pod) -> Option<&str> {
    pod.status.as_ref()?.phase.as_deref()
}

pub(super) fn is_running(pod: &core::Pod) -> bool {
    phase_of(pod) == Some("Running")
}

pub(super) fn has_ended(pod: &core::Pod) -> bool {
    matches!(phase_of(pod), Some("Succeeded" | "Failed"))
}

/// Nodes, PVs and classes at one moment.
pub struct View {
    pub nodes: HashMap<String, Node>,
    pub volumes: HashMap<ImageId, Volume>,
    classes: Vec<Class>,
}

impl View {
    fn new(nodes: Vec<Node>, volumes: Vec<Volume>, classes: Vec<Class>) -> Self {
        let nodes = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        Self {
            nodes,
            volumes: volumes.into_iter().map(|volume| (volume.id, volume)).collect(),
            classes,
        }
    }

    /// The nodes that take pods, and that the classes of all these volumes allow.
    pub fn takers_of(&self, ids: &[ImageId]) -> Vec<String> {
        let is_theirs = |class: &&Class| {
            ids.iter()
                .filter_map(|id| self.volumes.get(id))
                .any(|volume| volume.class == class.name)
        };
        let classes: Vec<_> = self.classes.iter().filter(is_theirs).collect();
        let takes =
            |node: &&Node| !node.is_cordoned && classes.iter().all(|class| class.allows(node));
        self.nodes.values().filter(takes).map(|node| node.name.clone()).collect()
    }

    pub fn is_draining(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(Node::is_draining)
    }
}

/// The same, and the pods, kept up to date.
#[derive(Clone)]
pub struct LiveView {
    pub nodes: Watch<Node>,
    pub volumes: Watch<Volume>,
    pub pods: Watch<Pod>,
    classes: Watch<Class>,
}

impl LiveView {
    pub fn now(&self) -> View {
        View::new(self.nodes.all(), self.volumes.all(), self.classes.all())
    }

    pub async fn changed(&mut self) {
        tokio::select! {
            () = self.nodes.changed() => {}
            () = self.volumes.changed() => {}
            () = self.pods.changed() => {}
        }
    }
}

impl Kubernetes {
    /// Read afresh.
    pub async fn view(&self) -> Result<View> {
        let nodes = self.all().list("", Node::read).await?;
        Ok(View::new(nodes, self.volumes().await?, self.all().list("", Class::read).await?))
    }

    pub async fn volumes(&self) -> Result<Vec<Volume>> {
        self.all().list("", Volume::read).await
    }

    /// Waits until Kubernetes has listed all that it watches.
    pub async fn live_view(&self) -> LiveView {
        LiveView {
            nodes: self.all().watch("", Node::read).await,
            volumes: self.all().watch("", Volume::read).await,
            classes: self.all().watch("", Class::read).await,
            pods: self.all().watch("", Pod::read).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_volume_goes_only_to_open_nodes_that_its_class_allows() {
        let node = |name: &str, zone: &str, is_cordoned: bool| {
            let metadata = json!({"name": name, "labels": {"zone": zone}, "annotations": {KEEP_VOLUMES[1]: "{}"}});
            let node = json!({"metadata": metadata, "spec": {"unschedulable": is_cordoned}});
            Node::read(&from_value(node).unwrap()).unwrap()
        };
        let id = format!("vol-{:016x}-{:032x}", 1, 2).parse().unwrap();
        let volume =
            Volume { name: "pv".into(), id, follows: true, class: "zoned".into(), claim: None };
        let allowed = json!([{"matchLabelExpressions": [{"key": "zone", "values": ["east"]}]}]);
        let class = json!({"metadata": {"name": "zoned"}, "allowedTopologies": allowed});
        let view = View::new(
            vec![node("a", "east", true), node("b", "east", false), node("c", "west", false)],
            vec![volume],
            vec![Class::read(&from_value(class).unwrap()).unwrap()],
        );
        assert_eq!(view.takers_of(&[id]), ["b"]);
        assert!(!view.is_draining("a"), "kured is only rebooting it");
    }
}
