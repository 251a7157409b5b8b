//! One node plugin, as the controller knows it.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::kubernetes::Reach;
use crate::node::{PoolReport, Summary};
use crate::peer::{NodeClient, NodeReport};
use crate::pool::{ImageId, PoolId};

pub struct Member {
    pub client: NodeClient,
    /// Tells a plugin from an earlier one at the same address.
    pub key: String,
    /// What has been noted in Kubernetes as this plugin's: pools, and images that have moved into
    /// them.
    pub(super) noted: tokio::sync::Mutex<HashSet<(PoolId, Option<ImageId>)>>,
    report: Mutex<Option<Arc<NodeReport>>>,
}

/// An image, and where it can be used.
#[derive(Clone, Debug)]
pub struct Located {
    pub image: Summary,
    pub reach: Reach,
}

impl Member {
    /// With no key, the address is one.
    pub fn new(client: NodeClient, key: Option<String>) -> Self {
        let key = key.unwrap_or_else(|| client.address().into());
        Self { client, key, noted: Default::default(), report: Mutex::default() }
    }

    pub fn name(&self) -> String {
        self.client.name()
    }

    pub fn is_silent(&self) -> bool {
        self.client.is_silent()
    }

    /// What the node last said of itself.
    pub fn report(&self) -> Option<Arc<NodeReport>> {
        self.report.lock().clone()
    }

    pub(super) fn remember(&self, report: Arc<NodeReport>) {
        self.client.set_node_id(&report.node);
        *self.report.lock() = Some(report);
    }

    fn pool_is(&self, pool: PoolId, test: impl FnOnce(&PoolReport) -> bool) -> bool {
        self.report().is_some_and(|report| report.by_id(pool).is_some_and(test))
    }

    pub fn has(&self, pool: PoolId) -> bool {
        self.pool_is(pool, |_| true)
    }

    pub fn has_shared(&self, pool: PoolId) -> bool {
        self.pool_is(pool, |pool| pool.is_shared)
    }

    /// Whether, for all that is known, a call about the pool would be answered.
    pub fn serves(&self, pool: PoolId) -> bool {
        !self.is_silent() && self.pool_is(pool, |pool| pool.problem.is_none())
    }

    /// Whether the node has told the id of every pool it has.
    pub fn is_fully_known(&self) -> bool {
        self.report().is_some_and(|report| report.pools.iter().all(|pool| pool.id.is_some()))
    }

    pub fn pool_name(&self, pool: PoolId) -> Option<String> {
        Some(self.report()?.by_id(pool)?.name.clone())
    }

    pub fn pool_named(&self, name: &str) -> Option<PoolId> {
        self.report()?.pool(name)?.id
    }

    /// For an image that this node has told of.
    pub fn located(&self, image: Summary) -> Located {
        let shared_pool = self.pool_name(image.id.pool).filter(|_| self.has_shared(image.id.pool));
        let reach = match shared_pool {
            Some(name) => Reach::SharedPool(name),
            None if image.follows => Reach::Following { id: image.id, node: self.name() },
            None => Reach::Node(self.name()),
        };
        Located { image, reach }
    }

    /// Stops using a pool until the node's next report of it has been vetted.
    pub fn hide(&self, id: PoolId) {
        let Some(report) = self.report() else { return };
        let mut pools = report.pools.clone();
        pools.iter_mut().filter(|pool| pool.id == Some(id)).for_each(|pool| pool.id = None);
        self.remember(Arc::new(NodeReport { node: report.node.clone(), pools }));
    }
}
