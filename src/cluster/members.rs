//! The nodes, and which of them has which pool.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::RwLock;

use super::peer::{Report, ask};
use super::{Cluster, Error, Peer, Result, proto};
use crate::pool::PoolId;

/// Longer than a node waits for a hung pool, so that its report of that gets through.
const PATIENCE: Duration = Duration::from_secs(3);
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

impl Members {
    pub fn add(&self, peer: &Arc<Peer>) {
        self.0.write().by_address.insert(peer.address.clone(), Arc::clone(peer));
    }

    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.0.read().by_address.values().cloned().collect()
    }

    pub fn of_node(&self, node: &str) -> Option<Arc<Peer>> {
        self.0.read().by_node.get(node).cloned()
    }

    pub fn home_of(&self, pool: PoolId) -> Option<String> {
        self.0.read().homes.get(&pool).cloned()
    }

    /// The peer that last reported the pool.
    fn of_pool(&self, pool: PoolId) -> Option<Arc<Peer>> {
        self.of_node(&self.home_of(pool)?).filter(|peer| peer.report().is_some_and(|report| report.has(pool)))
    }

    /// Every known pool from `first` on, ascending.
    pub fn pools_from(&self, first: Option<PoolId>) -> Vec<PoolId> {
        self.0.read().homes.keys().copied().filter(|pool| first.is_none_or(|first| *pool >= first)).collect()
    }

    fn learn(&self, peer: &Arc<Peer>, report: &Arc<Report>) {
        peer.remember(Arc::clone(report));
        let mut routes = self.0.write();
        routes.by_node.insert(report.node.clone(), Arc::clone(peer));
        for pool in report.pools.iter().filter_map(|pool| pool.id) {
            routes.homes.insert(pool, report.node.clone());
        }
    }
}

impl Cluster {
    /// Asks a node about its pools, and notes the answer.
    pub(super) async fn describe(&self, peer: &Arc<Peer>, measure: Option<&str>) -> Result<Arc<Report>> {
        let patience = if peer.is_silent() && measure.is_some() { GRACE } else { PATIENCE };
        let asked = ask!(peer, describe, proto::DescribeRequest { measure: measure.map(Into::into) });
        let answer = tokio::time::timeout(patience, asked).await.map_err(|elapsed| peer.silence(elapsed))??;
        let pools = answer.pools.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
        let report = Arc::new(Report { node: answer.node, pools });
        self.members.learn(peer, &report);
        Ok(report)
    }

    /// Asks all nodes until `found` gives something, so a silent one delays only a search that fails.
    async fn search<T>(&self, found: impl Fn() -> Option<T>) -> Result<T, Option<Error>> {
        if let Some(found) = found() {
            return Ok(found);
        }
        let peers = self.members.all();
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
        let found = self.search(|| self.members.of_pool(pool)).await;
        found.map_err(|silence| {
            let reports = self.members.all().into_iter().filter_map(|peer| peer.report());
            let problem = reports.flat_map(|report| report.pools.clone()).find_map(|pool| pool.problem);
            Error::PoolOutOfReach { pool, clue: silence.map(|error| error.to_string()).or(problem) }
        })
    }

    pub(super) async fn find_node(&self, node: &str) -> Result<Arc<Peer>> {
        let found = self.search(|| self.members.of_node(node)).await;
        found.map_err(|silence| silence.unwrap_or_else(|| Error::NoSuchNode(node.into())))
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
