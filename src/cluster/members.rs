//! The nodes, and which of them has which pool.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::RwLock;

use super::kubernetes::PoolNote;
use super::peer::{Report, ask};
use super::{Cluster, Error, Peer, Result, proto};
use crate::pool::PoolId;

/// Longer than a node waits for a hung pool, so that its report of that gets through.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// All that a node is given once it has been silent, or once others have answered.
pub const GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Members(RwLock<Routes>);

#[derive(Default)]
struct Routes {
    by_address: HashMap<String, Arc<Peer>>,
    by_node: HashMap<String, Arc<Peer>>,
    /// Every pool ever seen, and the node where it last was.
    homes: BTreeMap<PoolId, String>,
}

impl Routes {
    fn of_pool(&self, pool: PoolId) -> Option<&Arc<Peer>> {
        self.by_node.get(self.homes.get(&pool)?).filter(|peer| peer.report().is_some_and(|report| report.has(pool)))
    }
}

impl Members {
    pub fn add(&self, peer: &Arc<Peer>) {
        let mut routes = self.0.write();
        routes.by_address.insert(peer.address.clone(), Arc::clone(peer));
        if let Some(node) = peer.node() {
            routes.by_node.insert(node, Arc::clone(peer));
        }
    }

    /// Drops the peers at other addresses, and gives the addresses of those that stay.
    pub fn keep_only(&self, addresses: &HashSet<String>) -> HashSet<String> {
        let mut routes = self.0.write();
        routes.by_address.retain(|address, _| addresses.contains(address));
        routes.by_node.retain(|_, peer| addresses.contains(&peer.address));
        routes.by_address.keys().cloned().collect()
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.0.read().by_address.values().cloned().collect()
    }

    pub fn of_node(&self, node: &str) -> Option<Arc<Peer>> {
        self.0.read().by_node.get(node).cloned()
    }

    /// The peer that last reported the pool.
    pub fn of_pool(&self, pool: PoolId) -> Option<Arc<Peer>> {
        self.0.read().of_pool(pool).cloned()
    }

    /// Every pool that this process has seen.
    pub fn pools(&self) -> Vec<PoolId> {
        self.0.read().homes.keys().copied().collect()
    }

    fn learn(&self, peer: &Arc<Peer>, mut report: Report) -> Arc<Report> {
        let mut routes = self.0.write();
        // The answer may be the last word of a plugin that has since been replaced.
        if !routes.by_address.contains_key(&peer.address) {
            return Arc::new(report);
        }
        for pool in &mut report.pools {
            let Some(id) = pool.id else { continue };
            // A cloned disk brings a second pool of one id. The first stays in use while it answers.
            match routes
                .of_pool(id)
                .filter(|first| !first.is_silent() && !Arc::ptr_eq(first, peer))
                .map(|first| first.name())
            {
                Some(first) if first != report.node => {
                    let problem = format!(
                        "pool {id} on node {:?} is a copy of the one on {first:?}; empty one of them",
                        report.node
                    );
                    (pool.id, pool.room, pool.problem) = (None, None, Some(problem));
                }
                _ => drop(routes.homes.insert(id, report.node.clone())),
            }
        }
        let report = Arc::new(report);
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
        let patience = if peer.is_silent() && measure.is_some() { GRACE } else { PATIENCE };
        let request = proto::DescribeRequest { measure: measure.map(Into::into) };
        let answer = peer.within(patience, ask!(peer, describe, request)).await?;
        if let Some(wanted) = peer.expected.clone().filter(|expected| *expected != answer.node) {
            return Err(peer.silence(Error::WrongNode { found: answer.node, wanted }));
        }
        let pools = answer.pools.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
        let mut report = Report { node: answer.node, pools };
        self.vet(peer, &mut report).await?;
        Ok(self.members.learn(peer, report))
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

    /// The node that has the pool. Not finding it is never proof that its volumes are gone.
    pub(super) async fn locate(&self, pool: PoolId) -> Result<Arc<Peer>> {
        let silence = match self.search(|| self.members.of_pool(pool)).await {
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

    /// Whether there is a node of this name. If that cannot be told, there is taken to be.
    pub(super) async fn may_have_node(&self, node: &str) -> bool {
        match &self.kubernetes {
            Some(kubernetes) => !matches!(kubernetes.node_uid(node).await, Ok(None)),
            None => !matches!(self.search(|| self.members.of_node(node)).await, Err(None)),
        }
    }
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
