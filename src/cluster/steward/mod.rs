//! Makes volumes follow their pods in Kubernetes. It steers the scheduler by labels, holds drains by
//! guard pods, and moves the volumes that no pod would bring along.

mod events;
mod guards;
mod plan;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::StorageClass;
use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use self::guards::Guards;
use self::plan::{Plan, Users};
use super::kubernetes::view::{Class, Node, Pod, Volume};
use super::kubernetes::{Kubernetes, Mirror, View};
use super::topology::{label_of, volume_of_label};
use super::{Cluster, Result};
use crate::pool::ImageId;

const PASS_INTERVAL: Duration = Duration::from_secs(5);
/// Lets a burst of changes be dealt with in one pass.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// How long a volume waits for its pod to be scheduled, before it is moved with no regard to where that will be.
const POD_AWAITED_FOR: Duration = Duration::from_secs(10);
/// The attacher runs in the same pod, so its election serves this too, and puts all moves in one process.
const LEASE: &str = "external-attacher-leader-bowline-csi";

pub struct Steward {
    kubernetes: Arc<Kubernetes>,
    nodes: Mirror<Node>,
    volumes: Mirror<Volume>,
    classes: Mirror<Class>,
    pods: Mirror<Pod>,
    guards: Guards,
    /// The volumes that it is moving by itself.
    moving: Mutex<HashSet<ImageId>>,
    /// When a volume's claim was last told why it cannot move.
    explained: Mutex<HashMap<ImageId, Instant>>,
}

fn kept_in<T: Clone>(mirror: &Mirror<T>) -> Vec<T> {
    mirror.borrow().iter().flat_map(HashMap::values).cloned().collect()
}

async fn listed<T>(mut mirror: Mirror<T>) -> Mirror<T> {
    _ = mirror.wait_for(Option::is_some).await;
    mirror
}

impl Steward {
    /// Waits until Kubernetes has listed all that it watches.
    pub async fn new(kubernetes: Arc<Kubernetes>) -> Self {
        Self {
            nodes: listed(kubernetes.all::<core::Node>().mirror("", Node::read)).await,
            volumes: listed(kubernetes.all::<core::PersistentVolume>().mirror("", Volume::read)).await,
            classes: listed(kubernetes.all::<StorageClass>().mirror("", Class::read)).await,
            pods: listed(kubernetes.all::<core::Pod>().mirror("", Pod::read)).await,
            guards: Guards::new(&kubernetes).await,
            moving: Mutex::default(),
            explained: Mutex::default(),
            kubernetes,
        }
    }

    fn volume(&self, id: ImageId) -> Option<Volume> {
        self.volumes.borrow().as_ref()?.values().find(|volume| volume.id == id).cloned()
    }

    /// The pods that use the volume and are not ending.
    fn pods_of(&self, id: ImageId) -> Vec<Pod> {
        let Some((claim, _)) = self.volume(id).and_then(|volume| volume.claim) else { return Vec::new() };
        self.pods
            .borrow()
            .iter()
            .flat_map(HashMap::values)
            .filter(|pod| !pod.is_ending && pod.claims.contains(&claim))
            .cloned()
            .collect()
    }

    fn pods_on(&self, id: ImageId, node: &str) -> Vec<Pod> {
        self.pods_of(id).into_iter().filter(|pod| pod.node.as_deref() == Some(node)).collect()
    }

    pub fn is_used_on(&self, id: ImageId, node: &str) -> bool {
        !self.pods_on(id, node).is_empty()
    }

    /// The volumes of its pods on `node` that follow, itself among them. They are in the same order for each.
    pub fn companions(&self, id: ImageId, node: &str) -> Vec<ImageId> {
        let claims: Vec<_> = self.pods_on(id, node).into_iter().flat_map(|pod| pod.claims).collect();
        let is_theirs =
            |volume: &&Volume| volume.follows && volume.claim.as_ref().is_some_and(|(claim, _)| claims.contains(claim));
        let mut ids: Vec<_> =
            self.volumes.borrow().iter().flat_map(HashMap::values).filter(is_theirs).map(|volume| volume.id).collect();
        ids.sort();
        ids
    }

    /// Lets a new volume's pod be scheduled, before its PV exists.
    pub async fn label(&self, id: ImageId, node: &str) -> Result<()> {
        self.relabel(node, [(label_of(id), "true".into())].into_iter().collect()).await
    }

    async fn relabel(&self, node: &str, labels: Map<String, Value>) -> Result<()> {
        self.kubernetes.all::<core::Node>().merge(node, &json!({"metadata": {"labels": labels}})).await.map(drop)
    }

    /// For as long as the process lives.
    pub async fn tend(self: Arc<Self>, cluster: Arc<Cluster>) {
        let (mut nodes, mut volumes, mut pods) = (self.nodes.clone(), self.volumes.clone(), self.pods.clone());
        let (mut guards, mut stranded_since) = (self.guards.pods.clone(), HashMap::new());
        loop {
            if let Err(error) = self.pass(&cluster, &mut stranded_since).await {
                tracing::warn!(%error, "cannot tend the volumes that follow their pods");
            }
            let news = [
                nodes.changed().map(drop).boxed(),
                volumes.changed().map(drop).boxed(),
                pods.changed().map(drop).boxed(),
                guards.changed().map(drop).boxed(),
                cluster.changed.notified().boxed(),
            ];
            _ = tokio::time::timeout(PASS_INTERVAL, futures::future::select_all(news)).await;
            tokio::time::sleep(SETTLING_TIME).await;
        }
    }

    async fn pass(
        self: &Arc<Self>,
        cluster: &Arc<Cluster>,
        stranded_since: &mut HashMap<ImageId, Instant>,
    ) -> Result<()> {
        if !self.kubernetes.leads(LEASE).await? {
            return Ok(());
        }
        let view = View::new(kept_in(&self.nodes), kept_in(&self.volumes), kept_in(&self.classes));
        let plan = Plan::make(cluster, &view, &Users::new(&view, kept_in(&self.pods))).await;
        let guarded = self.guards.keep(cluster, &self.kubernetes, &view, &plan).await;
        for node in view.nodes.values() {
            let changes = label_changes(cluster, &view, &plan, node).await;
            if !changes.is_empty() {
                self.relabel(&node.name, changes).await?;
            }
        }
        for (id, why) in &plan.stuck {
            self.explain(*id, why).await;
        }

        stranded_since.retain(|id, _| plan.stranded.contains_key(id));
        for (id, (node, together)) in plan.stranded {
            if stranded_since.entry(id).or_insert_with(Instant::now).elapsed() >= POD_AWAITED_FOR
                && self.moving.lock().insert(id)
            {
                tokio::spawn(Arc::clone(self).rescue(Arc::clone(cluster), id, node, together));
            }
        }
        guarded
    }

    /// Moves a volume that has no pod, for as long as there is cause to and no pod wants it elsewhere.
    async fn rescue(self: Arc<Self>, cluster: Arc<Cluster>, id: ImageId, node: String, together: Vec<ImageId>) {
        let is_wanted = || {
            let holder = cluster.members.node_of(id).unwrap_or_default();
            let is_draining = |found: &Node| found.name == holder && found.is_draining();
            let has_cause = cluster.members.destination_of(id).is_some()
                || self.nodes.borrow().iter().flat_map(HashMap::values).any(is_draining);
            has_cause && self.pods_of(id).iter().filter_map(|pod| pod.node.as_ref()).all(|bound| *bound == node)
        };
        let moved = async {
            cluster.reserve_together(&together, &node).await?;
            self.narrate(&cluster, id, &node, &is_wanted).await
        };
        if let Err(error) = moved.await {
            self.explain(id, &format!("cannot move to {node} yet: {error}")).await;
            tokio::time::sleep(PASS_INTERVAL).await;
        }
        self.moving.lock().remove(&id);
    }
}

/// As a merge patch.
async fn label_changes(cluster: &Cluster, view: &View, plan: &Plan, node: &Node) -> Map<String, Value> {
    let wanted = plan.labels.get(&node.name).cloned().unwrap_or_default();
    let present: HashSet<_> = node.labels.keys().filter_map(|key| volume_of_label(key)).collect();
    let mut changes: Map<_, _> = wanted.difference(&present).map(|id| (label_of(*id), "true".into())).collect();
    for id in present.difference(&wanted).filter(|id| !plan.unplaced.contains(id)) {
        // A volume with no PV may be about to get one.
        if view.volumes.contains_key(id) || matches!(cluster.find(*id).await, Ok(None)) {
            changes.insert(label_of(*id), Value::Null);
        }
    }
    changes
}
