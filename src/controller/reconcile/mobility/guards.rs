//! Holds `kubectl drain` until a node's volumes are safe, by a pod that its PodDisruptionBudget
//! keeps from being evicted. A drain looks for pods only once, at its start, so the guard has to be
//! there before.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::plan::Plan;
use crate::controller::{Locator, Result};
use crate::kubernetes::guard_pods::GuardPod;
use crate::kubernetes::view::View;
use crate::kubernetes::{Kubernetes, Watch};

/// No budget protects a pod that is Pending. So one drain is held while the next node's guard
/// starts, but not for ever.
const START_AWAITED_FOR: Duration = Duration::from_secs(60);

pub struct Guards {
    kubernetes: Kubernetes,
    locator: Locator,
    pub pods: Watch<GuardPod>,
    /// The nodes that have one.
    budgets: Watch<String>,
    starting_since: Mutex<Option<Instant>>,
}

impl Guards {
    pub async fn new(kubernetes: Kubernetes, locator: Locator) -> Self {
        let pods = kubernetes.watch_guard_pods().await;
        let budgets = kubernetes.watch_guard_budgets().await;
        Self { kubernetes, locator, pods, budgets, starting_since: Mutex::default() }
    }

    /// Puts a guard on each node that the plan wants one on, and takes away those that are known to
    /// be needless.
    pub async fn keep(&self, view: &View, plan: &Plan) -> Result<()> {
        let standing = self.pods.all();
        let budgeted = self.budgets.all();
        for node in &plan.guarded {
            if !budgeted.contains(node) {
                self.kubernetes.create_guard_budget(node).await?;
            }
            match standing.iter().find(|guard| guard.node == *node) {
                None => self.kubernetes.create_guard_pod(node).await?,
                Some(guard) if guard.has_ended => self.kubernetes.delete_guard_pod(node).await?,
                Some(_) => {}
            }
        }

        let is_starting = !plan
            .guarded
            .iter()
            .all(|node| standing.iter().any(|guard| guard.node == *node && guard.is_running));
        let since = *self.starting_since.lock();
        let since = is_starting.then(|| since.unwrap_or_else(Instant::now));
        *self.starting_since.lock() = since;
        if since.is_some_and(|since| since.elapsed() < START_AWAITED_FOR) {
            return Ok(());
        }
        let nodes: HashSet<_> = standing.iter().map(|guard| &guard.node).chain(&budgeted).collect();
        for node in nodes.into_iter().filter(|node| !plan.guarded.contains(*node)) {
            let is_exempt = view.nodes.get(node).is_none_or(|node| node.keeps_volumes);
            // What the controller remembers may be out of date, so the node has the last word if it
            // answers.
            if is_exempt || self.holds_none(view, node).await.unwrap_or(plan.unplaced.is_empty()) {
                self.kubernetes.delete_guard_budget(node).await?;
                self.kubernetes.delete_guard_pod(node).await?;
            }
        }
        Ok(())
    }

    async fn holds_none(&self, view: &View, node: &str) -> Result<bool> {
        let registry = &self.locator.registry;
        let report = registry.describe(&registry.node(node).await?, None).await?;
        let follows = |id: &_| view.volumes.get(id).is_some_and(|volume| volume.follows);
        for (id, pool) in report
            .pools
            .iter()
            .filter(|pool| !pool.is_shared)
            .filter_map(|pool| Some((pool.id?, pool)))
        {
            // In this order, a volume that is just arriving is seen one way or the other.
            if pool.moved_images.in_transit.iter().any(follows) {
                return Ok(false);
            }
            if let Some(held) = self.locator.contents(id).await?.into_iter().find(follows) {
                self.locator.settle_in(held, id).await;
                return Ok(false);
            }
        }
        Ok(true)
    }
}
