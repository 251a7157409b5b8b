//! The nodes, and which of them has which pool.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::RwLock;
use tokio::sync::Notify;

use super::kubernetes::PoolNote;
use super::peer::{Report, ask};
use super::{Cluster, Error, Peer, Result, proto};
use crate::pool::{ImageId, Key, Kind, PoolId, Travellers};
use crate::volume::PoolReport;

/// Longer than a node waits for a hung pool, so that its report of that gets through.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// All that a node is given once it has been silent, or once others have answered.
pub const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Members(RwLock<Routes>);

#[derive(Default)]
struct Routes {
    by_key: HashMap<String, Arc<Peer>>,
    by_node: HashMap<String, Arc<Peer>>,
    /// Every pool ever seen, and the nodes where it last was. Only a shared pool has several.
    homes: BTreeMap<PoolId, Vec<String>>,
    rotation: AtomicUsize,
    retired: HashSet<PoolId>,
    /// The images that are not in the pools that their ids name, and where they were last known to be.
    guests: HashMap<ImageId, PoolId>,
    /// The volumes that an operator has sent ahead, and the nodes that they are to go to.
    destinations: HashMap<ImageId, String>,
}

impl Routes {
    fn learn_guests(&mut self, report: &Report) {
        for (id, Travellers { guests, in_transit, .. }) in
            report.pools.iter().filter_map(|pool| Some((pool.id?, &pool.travellers)))
        {
            self.guests.retain(|guest, pool| *pool != id || in_transit.contains(guest));
            self.guests.extend(guests.iter().map(|guest| (*guest, id)));
        }
    }

    fn learn_destinations(&mut self, report: &Report) {
        let ahead = report.pools.iter().flat_map(|pool| &pool.travellers.ahead);
        self.destinations.retain(|_, node| *node != report.node);
        self.destinations.extend(ahead.map(|id| (*id, report.node.clone())));
    }

    /// Each time another comes first, so that a call which is repeated does not meet the same trouble.
    fn of_pool(&self, pool: PoolId) -> impl Iterator<Item = &Arc<Peer>> + Clone {
        let homes = self.homes.get(&pool).map_or(&[][..], Vec::as_slice);
        let first = if homes.len() > 1 { self.rotation.fetch_add(1, Ordering::Relaxed) % homes.len() } else { 0 };
        homes[first..]
            .iter()
            .chain(&homes[..first])
            .filter_map(|node| self.by_node.get(node))
            .filter(move |peer| peer.has(pool))
    }
}

impl Members {
    pub fn add(&self, peer: &Arc<Peer>) {
        let mut routes = self.0.write();
        routes.by_key.insert(peer.key.clone(), Arc::clone(peer));
        if let Some(node) = peer.node() {
            routes.by_node.insert(node, Arc::clone(peer));
        }
    }

    /// Drops the peers with other keys, and gives the keys of those that stay.
    pub fn keep_only(&self, keys: &HashSet<String>) -> HashSet<String> {
        let mut routes = self.0.write();
        routes.by_key.retain(|key, _| keys.contains(key));
        routes.by_node.retain(|_, peer| keys.contains(&peer.key));
        routes.by_key.keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.0.read().by_key.values().cloned().collect()
    }

    pub fn of_node(&self, node: &str) -> Option<Arc<Peer>> {
        self.0.read().by_node.get(node).cloned()
    }

    pub fn all_of_pool(&self, pool: PoolId) -> Vec<Arc<Peer>> {
        self.0.read().of_pool(pool).cloned().collect()
    }

    pub fn is_shared(&self, pool: PoolId) -> bool {
        self.0.read().by_node.values().any(|peer| peer.shares(pool))
    }

    /// Stops using these pools, and lets any others back in.
    pub fn set_retired(&self, pools: HashSet<PoolId>) {
        let mut routes = self.0.write();
        for pool in &pools {
            routes.of_pool(*pool).for_each(|peer| peer.strike(*pool));
        }
        routes.retired = pools;
    }

    /// A peer that has reported the pool: one that serves it if there is any, and of those one that `is_near`.
    fn of_pool(&self, pool: PoolId, is_near: &impl Fn(&Peer) -> bool) -> Option<Arc<Peer>> {
        let routes = self.0.read();
        let mut all = routes.of_pool(pool);
        let best = all.clone().find(|peer| peer.serves(pool) && is_near(peer));
        best.or_else(|| all.clone().find(|peer| peer.serves(pool)))
            .or_else(|| all.clone().find(|peer| !peer.is_silent()))
            .or_else(|| all.next())
            .cloned()
    }

    /// Where an image is, for all that is known.
    pub fn pool_of(&self, id: ImageId) -> PoolId {
        self.0.read().guests.get(&id).copied().unwrap_or(id.pool)
    }

    pub fn set_pool_of(&self, id: ImageId, pool: PoolId) {
        let mut routes = self.0.write();
        routes.guests.remove(&id);
        routes.guests.extend((pool != id.pool).then_some((id, pool)));
    }

    pub fn guest_with(&self, key: Key) -> Option<ImageId> {
        self.0.read().guests.keys().find(|id| (id.kind, id.key) == (Kind::Volume, key)).copied()
    }

    /// The node whose local pool has the image, whether or not it answers.
    pub fn node_of(&self, id: ImageId) -> Option<String> {
        let pool = self.pool_of(id);
        self.0.read().of_pool(pool).find(|peer| !peer.shares(pool)).map(|peer| peer.name())
    }

    pub fn destination_of(&self, id: ImageId) -> Option<String> {
        self.0.read().destinations.get(&id).cloned()
    }

    pub fn drop_destination(&self, id: ImageId) {
        self.0.write().destinations.remove(&id);
    }

    /// Every pool that this process has seen.
    pub fn pools(&self) -> Vec<PoolId> {
        self.0.read().homes.keys().copied().collect()
    }

    fn learn(&self, peer: &Arc<Peer>, mut report: Report, changed: &Notify) -> Arc<Report> {
        let mut routes = self.0.write();
        // The answer may be the last word of a plugin that has since been replaced.
        if !routes.by_key.contains_key(&peer.key) {
            return Arc::new(report);
        }
        for pool in &mut report.pools {
            let Some(id) = pool.id else { continue };
            // It may have been retired while the report was being vetted.
            if routes.retired.contains(&id) {
                (pool.id, pool.room, pool.problem) = (None, None, Some(retirement(id)));
                continue;
            }
            if pool.is_shared {
                let homes = routes.homes.entry(id).or_default();
                homes.extend((!homes.contains(&report.node)).then(|| report.node.clone()));
                continue;
            }
            // A cloned disk brings a second pool of one id. The first stays in use while it answers.
            let first = routes
                .of_pool(id)
                .find(|first| !first.is_silent() && !Arc::ptr_eq(first, peer))
                .map(|first| first.name());
            match first {
                Some(first) if first != report.node => {
                    let problem = format!(
                        "pool {id} on node {:?} is a copy of the one on {first:?}; empty one of them",
                        report.node
                    );
                    (pool.id, pool.room, pool.problem) = (None, None, Some(problem));
                }
                _ => drop(routes.homes.insert(id, vec![report.node.clone()])),
            }
        }
        let report = Arc::new(report);
        let travellers =
            |report: &Report| report.pools.iter().map(|pool| (pool.id, pool.travellers.clone())).collect::<Vec<_>>();
        if peer.report().is_none_or(|before| travellers(&before) != travellers(&report)) {
            routes.learn_guests(&report);
            changed.notify_one();
        }
        routes.learn_destinations(&report);
        if let Some(before) = peer.node().filter(|before| *before != report.node) {
            routes.by_node.remove(&before);
        }
        peer.remember(Arc::clone(&report));
        routes.by_node.insert(report.node.clone(), Arc::clone(peer));
        report
    }
}

impl Cluster {
    /// Asks a node about its pools, and notes the answer.
    pub(super) async fn describe(&self, peer: &Arc<Peer>, measure: Option<&str>) -> Result<Arc<Report>> {
        self.hear(peer, proto::DescribeRequest { measure: measure.map(Into::into), enough: None }).await
    }

    pub(super) async fn hear(&self, peer: &Arc<Peer>, request: proto::DescribeRequest) -> Result<Arc<Report>> {
        let patience = if peer.is_silent() && request.measure.is_some() { GRACE } else { PATIENCE };
        let answer = peer.within(patience, ask!(peer, describe, request)).await?;
        if let Some(wanted) = peer.expected.clone().filter(|expected| *expected != answer.node) {
            return Err(peer.silence(Error::WrongNode { found: answer.node, wanted }));
        }
        let pools = answer.pools.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
        let mut report = Report { node: answer.node, pools };
        self.vet(peer, &mut report).await?;
        Ok(self.members.learn(peer, report, &self.changed))
    }

    /// Asks nodes until `found` gives something, so a silent one delays only a search that fails.
    /// In Kubernetes, where a changed node is a new pod, it asks only those that have more to tell.
    async fn search<T>(&self, found: impl Fn() -> Option<T>) -> Result<T, Option<Error>> {
        if let Some(found) = found() {
            return Ok(found);
        }
        let mut peers = self.members.all();
        peers.retain(|peer| self.kubernetes.is_none() || !peer.is_fully_known());
        let mut answers: FuturesUnordered<_> = peers.iter().map(|peer| self.describe(peer, None)).collect();
        let mut silence = None;
        while let Some(answer) = answers.next().await {
            silence = silence.or(answer.err());
            if let Some(found) = found() {
                return Ok(found);
            }
        }
        Err(silence)
    }

    /// A node that has the pool. Not finding it is never proof that its volumes are gone.
    pub(super) async fn locate(&self, pool: PoolId) -> Result<Arc<Peer>> {
        self.locate_near(pool, |_| true).await
    }

    /// The node of this name, if it has the volume that `home` has.
    pub(super) async fn among_nodes_of(&self, id: ImageId, home: Arc<Peer>, node: &str) -> Option<Arc<Peer>> {
        if !home.shares(id.pool) {
            return Some(home).filter(|home| home.name() == node);
        }
        self.search(|| self.members.of_node(node).filter(|peer| peer.has(id.pool))).await.ok()
    }

    /// Like [`Self::locate`], with a preference among the nodes of a shared pool.
    pub(super) async fn locate_near(&self, pool: PoolId, is_near: impl Fn(&Peer) -> bool) -> Result<Arc<Peer>> {
        let silence = match self.search(|| self.members.of_pool(pool, &is_near)).await {
            // Calls would queue behind each other's attempts to connect, and use up their callers' workers.
            Ok(peer) if peer.is_silent() => {
                return peer
                    .within(GRACE, ask!(peer, describe, proto::DescribeRequest::default()))
                    .await
                    .map(|_| Arc::clone(&peer));
            }
            Ok(peer) => return Ok(peer),
            Err(silence) => silence.map(|error| error.to_string()),
        };
        let (mut suspects, mut clue) = (self.members.all(), silence);
        if let Some(kubernetes) = &self.kubernetes
            && let Some(PoolNote::Seen { node, name, .. }) = kubernetes.pool_notes().await?.remove(&pool)
        {
            suspects.retain(|peer| peer.name() == node);
            clue = Some(format!("it was last seen as {name:?} on node {node:?}"));
        }
        let problem = suspects
            .iter()
            .filter_map(|peer| peer.report())
            .flat_map(|report| report.pools.clone())
            .find_map(|pool| pool.problem);
        Err(Error::PoolOutOfReach {
            pool,
            clue: [clue, problem].into_iter().flatten().reduce(|one, other| format!("{one}; {other}")),
        })
    }

    /// Whether this is a shared pool that some node can speak for.
    pub(super) fn is_served_elsewhere(&self, pool: &PoolReport) -> bool {
        let serves = |peer: &Arc<Peer>| {
            let theirs = peer.report().and_then(|report| report.pool(&pool.name)?.id);
            theirs.is_some_and(|id| peer.shares(id) && peer.serves(id))
        };
        pool.is_shared && self.members.all().iter().any(serves)
    }

    pub(super) async fn node(&self, node: &str) -> Result<Arc<Peer>> {
        match self.search(|| self.members.of_node(node)).await {
            Ok(peer) => Ok(peer),
            Err(_) if !self.may_have_node(node).await => Err(Error::NoSuchNode(node.into())),
            Err(silence) => {
                Err(silence.unwrap_or(Error::Silent { node: node.into(), cause: "it runs no node plugin".into() }))
            }
        }
    }

    /// Whether there is a node of this name. If that cannot be told, there is taken to be.
    pub(super) async fn may_have_node(&self, node: &str) -> bool {
        match &self.kubernetes {
            Some(kubernetes) => !matches!(kubernetes.node_uid(node).await, Ok(None)),
            None => !matches!(self.search(|| self.members.of_node(node)).await, Err(None)),
        }
    }
}

/// Why a retired pool is not used.
pub fn retirement(pool: PoolId) -> String {
    format!("pool {pool} is retired; to use it, remove its key from bowline-pools")
}

/// Collects the answers, but waits no longer than [`GRACE`] after one that `suffices`.
pub async fn gather<T>(
    mut pending: FuturesUnordered<impl Future<Output = T>>,
    suffices: impl Fn(&T) -> bool,
) -> Vec<T> {
    let mut answers = Vec::new();
    while let Some(answer) = pending.next().await {
        let is_enough = suffices(&answer);
        answers.push(answer);
        if is_enough && !pending.is_empty() {
            answers.extend(pending.take_until(tokio::time::sleep(GRACE)).collect::<Vec<_>>().await);
            break;
        }
    }
    answers
}
