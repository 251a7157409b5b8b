//! Makes volumes follow their pods in Kubernetes. It steers the scheduler by labels, holds drains
//! by guard pods, and moves the volumes that no pod would bring along.

mod events;
mod guards;
mod plan;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::events::Events;
use self::guards::Guards;
use self::plan::{Plan, Users};
use crate::controller::Result;
use crate::controller::moves::Mover;
use crate::kubernetes::view::{LiveView, Node, Pod, View, Volume};
use crate::kubernetes::{Kubernetes, label_of, volume_of_label};
use crate::pool::ImageId;

const PASS_INTERVAL: Duration = Duration::from_secs(5);
/// Lets a burst of changes be dealt with in one pass.
const SETTLING_TIME: Duration = Duration::from_millis(100);
/// How long a volume waits for its pod to be scheduled, before it is moved with no regard to where
/// that will be.
const POD_AWAITED_FOR: Duration = Duration::from_secs(10);
/// The attacher runs in the same pod, so its election serves this too, and puts all moves in one
/// process.
const LEASE: &str = "external-attacher-leader-bowline-csi";

pub struct Mobility {
    kubernetes: Kubernetes,
    mover: Arc<Mover>,
    view: LiveView,
    guards: Guards,
    events: Events,
    /// The volumes that it is moving by itself.
    moving: Mutex<HashSet<ImageId>>,
}

impl Mobility {
    /// Waits until Kubernetes has listed all that it watches, and starts the loop.
    pub async fn start(kubernetes: Kubernetes, mover: Arc<Mover>) -> Arc<Self> {
        let view = kubernetes.live_view().await;
        let mobility = Arc::new(Self {
            guards: Guards::new(kubernetes.clone(), mover.locator.clone()).await,
            events: Events::new(kubernetes.clone(), view.volumes.clone()),
            moving: Mutex::default(),
            kubernetes,
            mover,
            view,
        });
        tokio::spawn(Arc::clone(&mobility).run());
        mobility
    }

    /// Lets a new volume's pod be scheduled, before its PV exists.
    pub async fn label(&self, id: ImageId, node: &str) -> Result<()> {
        Ok(self.kubernetes.relabel(node, &[(label_of(id), Some("true"))].into()).await?)
    }

    /// Moves a volume to the node where it is being attached, for as long as its pod is there.
    pub async fn fetch(&self, id: ImageId, node: &str) -> Result<()> {
        let together = self.companions(id, node);
        let has_pod = || !self.pods_on(id, node).is_empty();
        let had_pod = has_pod();
        let moved = self.move_with(id, &together, node, &|| !had_pod || has_pod()).await;
        if had_pod && !has_pod() {
            let target = self.mover.registry.node(node).await?;
            for id in together {
                self.mover.abandon_unless_ahead(id, &target).await;
            }
        }
        moved
    }

    /// Keeps room for the volumes that belong `together`, and moves this one of them.
    async fn move_with(
        &self,
        id: ImageId,
        together: &[ImageId],
        node: &str,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<()> {
        let moved = async {
            self.mover.reserve_together(together, node).await?;
            self.events.narrate(&self.mover, id, node, is_wanted).await
        };
        let moved = moved.await;
        if let Err(error) = &moved {
            self.events.explain(id, &format!("cannot move to {node} yet: {error}")).await;
        }
        moved
    }

    /// The pods that use the volume and are not ending.
    fn pods_of(&self, id: ImageId) -> Vec<Pod> {
        let volume = self.view.volumes.filter(|volume| volume.id == id).pop();
        let Some((claim, _)) = volume.and_then(|volume| volume.claim) else { return Vec::new() };
        self.view.pods.filter(|pod| !pod.is_ending && pod.claims.contains(&claim))
    }

    fn pods_on(&self, id: ImageId, node: &str) -> Vec<Pod> {
        self.pods_of(id).into_iter().filter(|pod| pod.node.as_deref() == Some(node)).collect()
    }

    /// The volumes of its pods on `node` that follow, itself among them. They are in the same order
    /// for each.
    fn companions(&self, id: ImageId, node: &str) -> Vec<ImageId> {
        let claims: Vec<_> =
            self.pods_on(id, node).into_iter().flat_map(|pod| pod.claims).collect();
        let is_theirs = |volume: &Volume| {
            volume.follows && volume.claim.as_ref().is_some_and(|(claim, _)| claims.contains(claim))
        };
        let mut ids: Vec<_> =
            self.view.volumes.filter(is_theirs).iter().map(|volume| volume.id).collect();
        ids.sort();
        ids
    }

    async fn run(self: Arc<Self>) {
        let mut view = self.view.clone();
        let mut guards = self.guards.pods.clone();
        let mut podless_since = HashMap::new();
        loop {
            if let Err(error) = self.pass(&mut podless_since).await {
                tracing::warn!(%error, "cannot tend the volumes that follow their pods");
            }
            tokio::select! {
                () = view.changed() => {}
                () = guards.changed() => {}
                () = self.mover.registry.changed.notified() => {}
                () = tokio::time::sleep(PASS_INTERVAL) => {}
            }
            tokio::time::sleep(SETTLING_TIME).await;
        }
    }

    async fn pass(self: &Arc<Self>, podless_since: &mut HashMap<ImageId, Instant>) -> Result<()> {
        if !self.kubernetes.leads(LEASE).await? {
            return Ok(());
        }
        let view = self.view.now();
        let plan = Plan::make(&self.mover, &view, &Users::new(&view, self.view.pods.all())).await;
        let guarded = self.guards.keep(&view, &plan).await;
        for node in view.nodes.values() {
            let changes = self.label_changes(&view, &plan, node).await;
            if !changes.is_empty() {
                self.kubernetes.relabel(&node.name, &changes).await?;
            }
        }
        for (id, why) in &plan.stuck {
            self.events.explain(*id, why).await;
        }

        podless_since.retain(|id, _| plan.podless.contains_key(id));
        for (id, (node, together)) in plan.podless {
            if podless_since.entry(id).or_insert_with(Instant::now).elapsed() >= POD_AWAITED_FOR
                && self.moving.lock().insert(id)
            {
                tokio::spawn(Arc::clone(self).move_podless(id, node, together));
            }
        }
        guarded
    }

    /// Moves a volume that has no pod, for as long as there is cause to and no pod wants it
    /// elsewhere.
    async fn move_podless(self: Arc<Self>, id: ImageId, node: String, together: Vec<ImageId>) {
        let registry = &self.mover.registry;
        let is_wanted = || {
            let holder = registry.node_of(id).unwrap_or_default();
            let is_draining = |found: &Node| found.name == holder && found.is_draining();
            let has_cause = registry.destination_of(id).is_some()
                || !self.view.nodes.filter(is_draining).is_empty();
            has_cause
                && self
                    .pods_of(id)
                    .iter()
                    .filter_map(|pod| pod.node.as_ref())
                    .all(|bound| *bound == node)
        };
        if self.move_with(id, &together, &node, &is_wanted).await.is_err() {
            tokio::time::sleep(PASS_INTERVAL).await;
        }
        self.moving.lock().remove(&id);
    }

    async fn label_changes(
        &self,
        view: &View,
        plan: &Plan,
        node: &Node,
    ) -> BTreeMap<String, Option<&'static str>> {
        let wanted = plan.labels.get(&node.name).cloned().unwrap_or_default();
        let present: HashSet<_> =
            node.labels.keys().filter_map(|key| volume_of_label(key)).collect();
        let mut changes: BTreeMap<_, _> =
            wanted.difference(&present).map(|id| (label_of(*id), Some("true"))).collect();
        for id in present.difference(&wanted).filter(|id| !plan.unplaced.contains(id)) {
            // A volume with no PV may be about to get one.
            if view.volumes.contains_key(id)
                || matches!(self.mover.locator.find(*id).await, Ok(None))
            {
                changes.insert(label_of(*id), None);
            }
        }
        changes
    }
}
