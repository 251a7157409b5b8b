//! Holds `kubectl drain` until a node's volumes are safe, by a pod that its PodDisruptionBudget keeps from being evicted.
//! A drain looks for pods only once, at its start, so the guard has to be there before.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Pod, PodTemplate};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::plan::Plan;
use super::{kept_in, listed};
use crate::cluster::kubernetes::objects::text;
use crate::cluster::kubernetes::{Kubernetes, Mirror, View, has_ended};
use crate::cluster::{Cluster, Error, Result, topology_value};

const LABEL: &str = "bowline.csi/guard";
const NODE: &str = "bowline.csi/guarded-node";
/// The chart makes it. Guards belong to it, and so go when the chart does.
const TEMPLATE: &str = "bowline-guard";
/// No budget protects a pod that is Pending. So one drain is held while the next node's guard starts, but not for ever.
const START_AWAITED_FOR: Duration = Duration::from_secs(60);

pub struct Guards {
    pub pods: Mirror<Guard>,
    budgets: Mirror<Guard>,
    starting_since: Mutex<Option<Instant>>,
}

#[derive(Clone, PartialEq)]
pub struct Guard {
    node: String,
    is_running: bool,
    has_ended: bool,
}

fn read(object: &Value) -> Option<Guard> {
    let node = object["metadata"]["annotations"][NODE].as_str()?.into();
    Some(Guard { node, is_running: object["status"]["phase"] == "Running", has_ended: has_ended(object) })
}

fn name_of(node: &str) -> String {
    format!("{TEMPLATE}-{}", topology_value(node))
}

impl Guards {
    pub async fn new(kubernetes: &Kubernetes) -> Self {
        let pods = listed(kubernetes.within::<Pod>(None).mirror(LABEL, read)).await;
        let budgets = listed(kubernetes.within::<PodDisruptionBudget>(None).mirror(LABEL, read)).await;
        Self { pods, budgets, starting_since: Mutex::default() }
    }

    /// Puts a guard on each node that the plan wants one on, and takes away those that are known to be needless.
    pub async fn keep(&self, cluster: &Cluster, kubernetes: &Kubernetes, view: &View, plan: &Plan) -> Result<()> {
        let (budgets, pods) = (kubernetes.within::<PodDisruptionBudget>(None), kubernetes.within::<Pod>(None));
        let (standing, budgeted) = (kept_in(&self.pods), kept_in(&self.budgets));
        for node in &plan.guarded {
            if !budgeted.iter().any(|budget| budget.node == *node) {
                let mut budget = manifest(kubernetes, node).await?;
                budget["spec"] = json!({"minAvailable": 1, "selector": {"matchLabels": {LABEL: topology_value(node)}}});
                budgets.create(budget).await?;
            }
            match standing.iter().find(|guard| guard.node == *node) {
                None => drop(pods.create(manifest(kubernetes, node).await?).await?),
                Some(guard) if guard.has_ended => pods.delete(&name_of(node), None).await?,
                Some(_) => {}
            }
        }

        let is_starting =
            !plan.guarded.iter().all(|node| standing.iter().any(|guard| guard.node == *node && guard.is_running));
        let since = *self.starting_since.lock();
        let since = is_starting.then(|| since.unwrap_or_else(Instant::now));
        *self.starting_since.lock() = since;
        if since.is_some_and(|since| since.elapsed() < START_AWAITED_FOR) {
            return Ok(());
        }
        let nodes: HashSet<_> = standing.iter().chain(&budgeted).map(|guard| &guard.node).collect();
        for node in nodes.into_iter().filter(|node| !plan.guarded.contains(*node)) {
            let is_exempt = view.nodes.get(node).is_none_or(|node| node.keeps_volumes);
            // What the controller remembers may be out of date, so the node has the last word if it answers.
            if is_exempt || holds_none(cluster, view, node).await.unwrap_or(plan.unplaced.is_empty()) {
                budgets.delete(&name_of(node), None).await?;
                pods.delete(&name_of(node), None).await?;
            }
        }
        Ok(())
    }
}

async fn holds_none(cluster: &Cluster, view: &View, node: &str) -> Result<bool> {
    let report = cluster.describe(&cluster.node(node).await?, None).await?;
    let follows = |id: &_| view.volumes.get(id).is_some_and(|volume| volume.follows);
    for (id, pool) in report.pools.iter().filter(|pool| !pool.is_shared).filter_map(|pool| Some((pool.id?, pool))) {
        // In this order, a volume that is just arriving is seen one way or the other.
        if pool.travellers.in_transit.iter().any(follows) {
            return Ok(false);
        }
        if let Some(held) = cluster.contents(id).await?.into_iter().find(follows) {
            cluster.settle_in(held, id).await;
            return Ok(false);
        }
    }
    Ok(true)
}

async fn manifest(kubernetes: &Kubernetes, node: &str) -> Result<Value> {
    let template = kubernetes.within::<PodTemplate>(None).get(TEMPLATE).await?;
    let template = template.ok_or_else(|| Error::Kubernetes(format!("the PodTemplate {TEMPLATE} is missing")))?;
    let mut guard = template["template"].clone();
    // A drain refuses outright to deal with a pod that has no controller.
    let owner = json!({"apiVersion": "v1", "kind": "PodTemplate", "name": TEMPLATE, "uid": text(&template, "/metadata/uid"), "controller": true});
    guard["metadata"]["ownerReferences"] = json!([owner]);
    guard["metadata"]["name"] = name_of(node).into();
    guard["metadata"]["labels"][LABEL] = topology_value(node).into();
    guard["metadata"]["annotations"][NODE] = node.into();
    guard["spec"]["nodeName"] = node.into();
    Ok(guard)
}
