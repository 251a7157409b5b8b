//! The little that moves need to know of nodes, PVs, classes and pods.

use std::collections::{BTreeMap, HashMap};

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::StorageClass;
use serde_json::Value;

use super::{Kubernetes, Result, has_ended, list, text};
use crate::DRIVER_NAME;
use crate::cluster::topology::label_of;
use crate::pool::{ImageId, Kind};

/// Either, on a node, keeps its volumes in place and lets a drain through. kured sets the second.
const KEEP_VOLUMES: [&str; 2] = ["bowline.csi/keep-volumes", "weave.works/kured-reboot-in-progress"];

#[derive(Clone, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub is_cordoned: bool,
    pub keeps_volumes: bool,
}

impl Node {
    pub fn read(node: &Value) -> Option<Self> {
        let is_set = |key: &&str| {
            node["metadata"]["annotations"][key]
                .as_str()
                .is_some_and(|value| !value.trim().eq_ignore_ascii_case("false"))
        };
        Some(Self {
            name: text(node, "/metadata/name")?,
            labels: serde_json::from_value(node["metadata"]["labels"].clone()).unwrap_or_default(),
            is_cordoned: node["spec"]["unschedulable"] == true,
            keeps_volumes: KEEP_VOLUMES.iter().any(is_set),
        })
    }

    pub fn is_draining(&self) -> bool {
        self.is_cordoned && !self.keeps_volumes
    }
}

/// A claim's namespace and name.
pub type ClaimName = (String, String);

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
    pub fn read(volume: &Value) -> Option<Self> {
        let handle =
            text(volume, "/spec/csi/volumeHandle").filter(|_| volume["spec"]["csi"]["driver"] == DRIVER_NAME)?;
        let id = ImageId::parse(Kind::Volume, &handle)?;
        let terms = list(volume, "/spec/nodeAffinity/required/nodeSelectorTerms");
        let claim = |field| text(volume, &format!("/spec/claimRef/{field}"));
        Some(Self {
            name: text(volume, "/metadata/name")?,
            id,
            follows: terms
                .iter()
                .flat_map(|term| list(term, "/matchExpressions"))
                .any(|rule| rule["key"] == label_of(id)),
            class: text(volume, "/spec/storageClassName").unwrap_or_default(),
            claim: claim("namespace").zip(claim("name")).zip(claim("uid")),
        })
    }
}

#[derive(Clone, PartialEq)]
pub struct Class {
    name: String,
    allowed_topologies: Vec<Value>,
}

impl Class {
    pub fn read(class: &Value) -> Option<Self> {
        Some(Self {
            name: text(class, "/metadata/name")?,
            allowed_topologies: list(class, "/allowedTopologies").into(),
        })
    }

    fn allows(&self, node: &Node) -> bool {
        let holds = |rule: &Value| {
            let label = rule["key"].as_str().and_then(|key| node.labels.get(key));
            label.is_some_and(|label| list(rule, "/values").iter().any(|value| value == label))
        };
        let terms = &self.allowed_topologies;
        terms.is_empty() || terms.iter().any(|term| list(term, "/matchLabelExpressions").iter().all(holds))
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
    pub fn read(pod: &Value) -> Option<Self> {
        let (namespace, name) = (text(pod, "/metadata/namespace")?, text(pod, "/metadata/name")?);
        let claim = |volume: &Value| {
            let ephemeral =
                || volume.get("ephemeral").and(text(volume, "/name")).map(|volume| format!("{name}-{volume}"));
            Some((namespace.clone(), text(volume, "/persistentVolumeClaim/claimName").or_else(ephemeral)?))
        };
        let claims: Vec<_> = list(pod, "/spec/volumes").iter().filter_map(claim).collect();
        let (node, is_ending) = (text(pod, "/spec/nodeName"), !pod["metadata"]["deletionTimestamp"].is_null());
        (!claims.is_empty() && !has_ended(pod)).then_some(Self { node, is_ending, claims })
    }
}

pub struct View {
    pub nodes: HashMap<String, Node>,
    pub volumes: HashMap<ImageId, Volume>,
    classes: Vec<Class>,
}

impl View {
    pub fn new(nodes: Vec<Node>, volumes: Vec<Volume>, classes: Vec<Class>) -> Self {
        let nodes = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        Self { nodes, volumes: volumes.into_iter().map(|volume| (volume.id, volume)).collect(), classes }
    }

    /// The nodes that take pods, and that the classes of all these volumes allow.
    pub fn takers_of(&self, ids: &[ImageId]) -> Vec<String> {
        let is_theirs =
            |class: &&Class| ids.iter().filter_map(|id| self.volumes.get(id)).any(|volume| volume.class == class.name);
        let classes: Vec<_> = self.classes.iter().filter(is_theirs).collect();
        let takes = |node: &&Node| !node.is_cordoned && classes.iter().all(|class| class.allows(node));
        self.nodes.values().filter(takes).map(|node| node.name.clone()).collect()
    }

    pub fn is_draining(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(Node::is_draining)
    }
}

impl Kubernetes {
    /// Read afresh.
    pub(in crate::cluster) async fn view(&self) -> Result<View> {
        let nodes = self.all::<core::Node>().list("", Node::read).await?;
        Ok(View::new(nodes, self.volumes().await?, self.all::<StorageClass>().list("", Class::read).await?))
    }

    pub(in crate::cluster) async fn volumes(&self) -> Result<Vec<Volume>> {
        self.all::<core::PersistentVolume>().list("", Volume::read).await
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_volume_goes_only_to_open_nodes_that_its_class_allows() {
        let node = |name: &str, zone: &str, is_cordoned: bool| {
            let metadata = json!({"name": name, "labels": {"zone": zone}, "annotations": {KEEP_VOLUMES[1]: "{}"}});
            Node::read(&json!({"metadata": metadata, "spec": {"unschedulable": is_cordoned}})).unwrap()
        };
        let id = format!("vol-{:016x}-{:032x}", 1, 2).parse().unwrap();
        let volume = Volume { name: "pv".into(), id, follows: true, class: "zoned".into(), claim: None };
        let allowed = json!([{"matchLabelExpressions": [{"key": "zone", "values": ["east"]}]}]);
        let class = Class::read(&json!({"metadata": {"name": "zoned"}, "allowedTopologies": allowed})).unwrap();
        let view = View::new(
            vec![node("a", "east", true), node("b", "east", false), node("c", "west", false)],
            vec![volume],
            vec![class],
        );
        assert_eq!(view.takers_of(&[id]), ["b"]);
        assert!(!view.is_draining("a"), "kured is only rebooting it");
    }
}
