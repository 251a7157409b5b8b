//! Finds the node that has a pool or a name, and asks the nodes if the table does not say.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::{Member, Registry};
use crate::controller::{Error, Result};
use crate::kubernetes::notes::PoolNote;
use crate::node::PoolReport;
use crate::peer::deadlines::BRIEF;
use crate::peer::{self, NodeReport};
use crate::pool::{ImageId, PoolId};

impl Registry {
    /// Asks a node about its pools, and notes the answer.
    pub async fn describe(
        &self,
        member: &Arc<Member>,
        measure: Option<&str>,
    ) -> Result<Arc<NodeReport>> {
        self.hear(member, measure, None).await
    }

    /// With at least `enough` room in the pool that is measured, an understatement will do.
    pub async fn hear(
        &self,
        member: &Arc<Member>,
        measure: Option<&str>,
        enough: Option<u64>,
    ) -> Result<Arc<NodeReport>> {
        let mut report = member.client.describe(measure, enough).await?;
        self.vet(member, &mut report).await?;
        Ok(self.learn(member, report))
    }

    /// Asks nodes until `found` gives something, so a silent one delays only a search that fails.
    /// In Kubernetes, where a changed node is a new pod, it asks only those that have more to tell.
    async fn search<T>(&self, found: impl Fn() -> Option<T>) -> Result<T, Option<Error>> {
        if let Some(found) = found() {
            return Ok(found);
        }
        let mut members = self.members();
        members.retain(|member| self.kubernetes.is_none() || !member.is_fully_known());
        let mut answers: FuturesUnordered<_> =
            members.iter().map(|member| self.describe(member, None)).collect();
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
    pub async fn locate(&self, pool: PoolId) -> Result<Arc<Member>> {
        self.locate_near(pool, |_| true).await
    }

    /// The node of this name, if it has the volume that `home` has.
    pub async fn among_nodes_of(
        &self,
        id: ImageId,
        home: Arc<Member>,
        node: &str,
    ) -> Option<Arc<Member>> {
        if !home.has_shared(id.pool) {
            return Some(home).filter(|home| home.name() == node);
        }
        self.search(|| self.member_of(node).filter(|member| member.has(id.pool))).await.ok()
    }

    /// Like [`Self::locate`], with a preference among the nodes of a shared pool.
    pub async fn locate_near(
        &self,
        pool: PoolId,
        is_near: impl Fn(&Member) -> bool,
    ) -> Result<Arc<Member>> {
        let silence = match self.search(|| self.best_member_with(pool, &is_near)).await {
            // Calls would queue behind each other's attempts to connect, and use up their callers'
            // workers.
            Ok(member) if member.is_silent() => {
                return Ok(member.client.probe().await.map(|()| member)?);
            }
            Ok(member) => return Ok(member),
            Err(silence) => silence.map(|error| error.to_string()),
        };
        let mut suspects = self.members();
        let mut clue = silence;
        if let Some(kubernetes) = &self.kubernetes
            && let Some(PoolNote::Seen { node, name, .. }) =
                kubernetes.pool_notes().await?.remove(&pool)
        {
            suspects.retain(|member| member.name() == node);
            clue = Some(format!("it was last seen as {name:?} on node {node:?}"));
        }
        let problem = suspects
            .iter()
            .filter_map(|member| member.report())
            .flat_map(|report| report.pools.clone())
            .find_map(|pool| pool.problem);
        Err(Error::PoolOutOfReach {
            pool,
            clue: [clue, problem]
                .into_iter()
                .flatten()
                .reduce(|one, other| format!("{one}; {other}")),
        })
    }

    /// Whether this is a shared pool that some node can speak for.
    pub fn is_served_elsewhere(&self, pool: &PoolReport) -> bool {
        let serves = |member: &Arc<Member>| {
            let theirs = member.pool_named(&pool.name);
            theirs.is_some_and(|id| member.has_shared(id) && member.serves(id))
        };
        pool.is_shared && self.members().iter().any(serves)
    }

    pub async fn node(&self, node: &str) -> Result<Arc<Member>> {
        match self.search(|| self.member_of(node)).await {
            Ok(member) => Ok(member),
            Err(_) if !self.may_have_node(node).await => Err(Error::NoSuchNode(node.into())),
            Err(silence) => {
                let no_plugin = || peer::Error::Silent {
                    node: node.into(),
                    cause: "it runs no node plugin".into(),
                };
                Err(silence.unwrap_or_else(|| no_plugin().into()))
            }
        }
    }

    /// Whether there is a node of this name. If that cannot be told, there is taken to be.
    pub async fn may_have_node(&self, node: &str) -> bool {
        match &self.kubernetes {
            Some(kubernetes) => !matches!(kubernetes.node_uid(node).await, Ok(None)),
            None => !matches!(self.search(|| self.member_of(node)).await, Err(None)),
        }
    }
}

/// Collects the answers, but waits no longer than [`BRIEF`] after one that `suffices`.
pub async fn gather<T>(
    mut pending: FuturesUnordered<impl Future<Output = T>>,
    suffices: impl Fn(&T) -> bool,
) -> Vec<T> {
    let mut answers = Vec::new();
    while let Some(answer) = pending.next().await {
        let is_enough = suffices(&answer);
        answers.push(answer);
        if is_enough && !pending.is_empty() {
            answers.extend(pending.take_until(tokio::time::sleep(BRIEF)).collect::<Vec<_>>().await);
            break;
        }
    }
    answers
}
