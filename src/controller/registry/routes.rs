//! The table of nodes, pools and moved images. Nothing here does I/O.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Member, Registry};
use crate::node::PoolReport;
use crate::peer::NodeReport;
use crate::pool::{ImageId, Key, Kind, MovedImages, PoolId};

#[derive(Default)]
pub(super) struct Routes {
    by_key: HashMap<String, Arc<Member>>,
    by_node: HashMap<String, Arc<Member>>,
    /// Every pool ever seen, and the nodes where it last was. Only a shared pool has several.
    homes: BTreeMap<PoolId, Vec<String>>,
    rotation: AtomicUsize,
    retired: HashSet<PoolId>,
    /// The images that are not in the pools that their ids name, and where they were last known to
    /// be.
    moved_in: HashMap<ImageId, PoolId>,
    /// The volumes that an operator has sent ahead, and the nodes that they are to go to.
    destinations: HashMap<ImageId, String>,
}

impl Routes {
    fn learn_moved_in(&mut self, report: &NodeReport) {
        for (id, MovedImages { moved_in, in_transit, .. }) in
            report.pools.iter().filter_map(|pool| Some((pool.id?, &pool.moved_images)))
        {
            self.moved_in.retain(|moved, pool| *pool != id || in_transit.contains(moved));
            self.moved_in.extend(moved_in.iter().map(|moved| (*moved, id)));
        }
    }

    fn learn_destinations(&mut self, report: &NodeReport) {
        let ahead = report.pools.iter().flat_map(|pool| &pool.moved_images.ahead);
        self.destinations.retain(|_, node| *node != report.node);
        self.destinations.extend(ahead.map(|id| (*id, report.node.clone())));
    }

    /// Each time another comes first, so that a call which is repeated does not meet the same
    /// trouble.
    fn of_pool(&self, pool: PoolId) -> impl Iterator<Item = &Arc<Member>> + Clone {
        let homes = self.homes.get(&pool).map_or(&[][..], Vec::as_slice);
        let first = if homes.len() > 1 {
            self.rotation.fetch_add(1, Ordering::Relaxed) % homes.len()
        } else {
            0
        };
        homes[first..]
            .iter()
            .chain(&homes[..first])
            .filter_map(|node| self.by_node.get(node))
            .filter(move |member| member.has(pool))
    }
}

impl Registry {
    pub fn add(&self, member: Member) -> Arc<Member> {
        let member = Arc::new(member);
        let mut routes = self.routes.write();
        routes.by_key.insert(member.key.clone(), Arc::clone(&member));
        if let Some(node) = member.client.node_id() {
            routes.by_node.insert(node, Arc::clone(&member));
        }
        member
    }

    /// Drops the members with other keys, and gives the keys of those that stay.
    pub fn keep_only(&self, keys: &HashSet<String>) -> HashSet<String> {
        let mut routes = self.routes.write();
        routes.by_key.retain(|key, _| keys.contains(key));
        routes.by_node.retain(|_, member| keys.contains(&member.key));
        routes.by_key.keys().cloned().collect()
    }

    pub fn members(&self) -> Vec<Arc<Member>> {
        self.routes.read().by_key.values().cloned().collect()
    }

    pub fn member_of(&self, node: &str) -> Option<Arc<Member>> {
        self.routes.read().by_node.get(node).cloned()
    }

    pub fn members_with(&self, pool: PoolId) -> Vec<Arc<Member>> {
        self.routes.read().of_pool(pool).cloned().collect()
    }

    pub fn is_shared(&self, pool: PoolId) -> bool {
        self.routes.read().by_node.values().any(|member| member.has_shared(pool))
    }

    /// Stops using these pools, and lets any others back in.
    pub fn set_retired(&self, pools: HashSet<PoolId>) {
        let mut routes = self.routes.write();
        for pool in &pools {
            routes.of_pool(*pool).for_each(|member| member.hide(*pool));
        }
        routes.retired = pools;
    }

    /// A member that has reported the pool: one that serves it if there is any, and of those one
    /// that `is_near`.
    pub(super) fn best_member_with(
        &self,
        pool: PoolId,
        is_near: &impl Fn(&Member) -> bool,
    ) -> Option<Arc<Member>> {
        let routes = self.routes.read();
        let mut all = routes.of_pool(pool);
        let best = all.clone().find(|member| member.serves(pool) && is_near(member));
        best.or_else(|| all.clone().find(|member| member.serves(pool)))
            .or_else(|| all.clone().find(|member| !member.is_silent()))
            .or_else(|| all.next())
            .cloned()
    }

    /// Where an image is, for all that is known.
    pub fn pool_of(&self, id: ImageId) -> PoolId {
        self.routes.read().moved_in.get(&id).copied().unwrap_or(id.pool)
    }

    pub fn set_pool_of(&self, id: ImageId, pool: PoolId) {
        let mut routes = self.routes.write();
        routes.moved_in.remove(&id);
        routes.moved_in.extend((pool != id.pool).then_some((id, pool)));
    }

    pub fn moved_volume_with(&self, key: Key) -> Option<ImageId> {
        self.routes
            .read()
            .moved_in
            .keys()
            .find(|id| (id.kind, id.key) == (Kind::Volume, key))
            .copied()
    }

    /// The node whose local pool has the image, whether or not it answers.
    pub fn node_of(&self, id: ImageId) -> Option<String> {
        let pool = self.pool_of(id);
        self.routes
            .read()
            .of_pool(pool)
            .find(|member| !member.has_shared(pool))
            .map(|member| member.name())
    }

    pub fn destination_of(&self, id: ImageId) -> Option<String> {
        self.routes.read().destinations.get(&id).cloned()
    }

    pub fn drop_destination(&self, id: ImageId) {
        self.routes.write().destinations.remove(&id);
    }

    /// Every pool that this process has seen.
    pub fn pools(&self) -> Vec<PoolId> {
        self.routes.read().homes.keys().copied().collect()
    }

    pub(super) fn learn(&self, member: &Arc<Member>, mut report: NodeReport) -> Arc<NodeReport> {
        let mut routes = self.routes.write();
        // The answer may be the last word of a plugin that has since been replaced.
        if !routes.by_key.contains_key(&member.key) {
            return Arc::new(report);
        }
        for pool in &mut report.pools {
            let Some(id) = pool.id else { continue };
            // It may have been retired while the report was being vetted.
            if routes.retired.contains(&id) {
                reject(pool, retirement(id));
                continue;
            }
            if pool.is_shared {
                let homes = routes.homes.entry(id).or_default();
                homes.extend((!homes.contains(&report.node)).then(|| report.node.clone()));
                continue;
            }
            // A cloned disk brings a second pool of one id. The first stays in use while it
            // answers.
            let first = routes
                .of_pool(id)
                .find(|first| !first.is_silent() && !Arc::ptr_eq(first, member))
                .map(|first| first.name());
            match first {
                Some(first) if first != report.node => {
                    let problem = format!(
                        "pool {id} on node {:?} is a copy of the one on {first:?}; empty one of \
                         them",
                        report.node
                    );
                    reject(pool, problem);
                }
                _ => drop(routes.homes.insert(id, vec![report.node.clone()])),
            }
        }
        let report = Arc::new(report);
        let moved_images = |report: &NodeReport| {
            report.pools.iter().map(|pool| (pool.id, pool.moved_images.clone())).collect::<Vec<_>>()
        };
        if member.report().is_none_or(|before| moved_images(&before) != moved_images(&report)) {
            routes.learn_moved_in(&report);
            self.changed.notify_one();
        }
        routes.learn_destinations(&report);
        if let Some(before) = member.client.node_id().filter(|before| *before != report.node) {
            routes.by_node.remove(&before);
        }
        member.remember(Arc::clone(&report));
        routes.by_node.insert(report.node.clone(), Arc::clone(member));
        report
    }
}

/// Why a retired pool is not used.
pub(super) fn retirement(pool: PoolId) -> String {
    format!("pool {pool} is retired; to use it, remove its key from bowline-pools")
}

/// Keeps a reported pool from being used.
pub(super) fn reject(pool: &mut PoolReport, problem: String) {
    pool.id = None;
    pool.room = None;
    pool.problem = Some(problem);
}
