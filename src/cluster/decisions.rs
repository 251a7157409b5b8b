//! Keeps a name from getting two volumes. Before a pool is asked to make one, the choice is written
//! where every controller will find it: in Kubernetes, or else with the nodes.

use std::sync::Arc;

use futures::stream::FuturesUnordered;

use super::members::{GRACE, PATIENCE};
use super::peer::{Report, ask};
use super::wire::parse_optional;
use super::{Cluster, Locality, Peer, Result, proto};
use crate::pool::{ImageId, Key, Kind, PoolId};
use crate::volume::{self, VolumeSpec};

impl Cluster {
    /// The pool that an earlier call sent this name to.
    pub(super) async fn recall(&self, spec: &VolumeSpec, locality: &Locality) -> Result<Option<PoolId>> {
        let name = &spec.name;
        if let Some(kubernetes) = &self.kubernetes {
            return kubernetes.recall(name).await;
        }
        // A silent node matters only if the same request could have gone there.
        let mut candidates = self.candidates(locality);
        candidates.retain(|peer| {
            let is_covered = |report: Arc<Report>| {
                report.pool(&spec.parameters.pool).is_some_and(|pool| self.is_served_elsewhere(pool))
            };
            !peer.report().is_some_and(is_covered)
        });
        let matters = |peer: &Arc<Peer>| candidates.iter().any(|candidate| Arc::ptr_eq(candidate, peer));
        // Even a lone node is asked about a copy, whose source may be gone by now.
        let voters = if spec.source.is_some() { self.members.all() } else { self.voters() };
        let mut answers = self
            .poll(
                &voters,
                proto::Ballot { pool_name: spec.parameters.pool.clone(), ..ballot(Key::of(name), None, false) },
                matters,
            )
            .await;
        answers.sort_by_key(|answer| answer.as_ref().map_or(2, |vote| u8::from(!vote.is_held)));
        let standing = answers.iter().flatten().find_map(|vote| vote.pool.clone());
        match answers.pop() {
            Some(Err(silence)) if standing.is_none() => Err(silence),
            _ => parse_optional(standing),
        }
    }

    /// Writes the choice down, unless another was first. Gives the one that stands.
    pub(super) async fn decide(&self, name: &str, proposal: PoolId, locality: &Locality) -> Result<PoolId> {
        if let Some(kubernetes) = &self.kubernetes {
            return kubernetes.decide(name, proposal).await;
        }
        // Every controller goes to the same node first, and then tells the rest.
        let (key, mut voters) = (Key::of(name), self.voters());
        voters.sort_by_key(|peer| (peer.is_silent() && !locality.wants(&peer.name()), peer.name()));
        let mut standing = proposal;
        for (index, first) in voters.iter().enumerate() {
            // In a shared pool, the volume does not depend on any one node.
            let matters = |_: &Arc<Peer>| locality.wants(&first.name()) && !first.shares(proposal);
            let answer = self.poll(&voters[index..=index], ballot(key, Some(proposal), false), matters).await;
            if let Some(vote) = answer.into_iter().next() {
                standing = parse_optional(vote?.pool)?.unwrap_or(proposal);
                self.poll(&voters[index + 1..], ballot(key, Some(standing), false), |_| false).await;
                break;
            }
        }
        Ok(standing)
    }

    /// Frees the name, once `pool` is known not to have it. A note that stays behind does no harm.
    pub(super) async fn withdraw(&self, key: Key, pool: PoolId) {
        match &self.kubernetes {
            Some(kubernetes) => {
                if let Err(error) = kubernetes.withdraw(key, pool).await {
                    tracing::warn!(%error, "a note of a placement stays for now");
                }
            }
            None => drop(self.poll(&self.voters(), ballot(key, Some(pool), true), |_| false).await),
        }
    }

    /// Withdraws a choice that may still be acted on, once the pool's nodes have promised not to.
    pub(super) async fn overrule(&self, key: Key, pool: PoolId) -> Result<()> {
        for peer in self.members.all_of_pool(pool) {
            ask!(peer, place, proto::Ballot { fence: true, ..ballot(key, None, false) }).await?;
        }
        // It may have been made just before the fence.
        if self.find(ImageId { kind: Kind::Volume, pool, key }).await?.is_some() {
            return Err(volume::Error::Busy(format!("the volume {key}")).into());
        }
        self.withdraw(key, pool).await;
        Ok(())
    }

    /// A lone node has nobody to disagree with.
    fn voters(&self) -> Vec<Arc<Peer>> {
        Some(self.members.all()).filter(|all| all.len() > 1).unwrap_or_default()
    }

    /// Waits for the nodes that matter. The others get a moment, and their silence is left out.
    async fn poll(
        &self,
        peers: &[Arc<Peer>],
        ballot: proto::Ballot,
        matters: impl Fn(&Arc<Peer>) -> bool,
    ) -> Vec<Result<proto::Vote>> {
        let (ballot, mut votes) = (&ballot, FuturesUnordered::new());
        for (peer, matters) in peers.iter().map(|peer| (peer, matters(peer))) {
            if matters || !peer.is_silent() {
                votes.push(async move {
                    let vote =
                        peer.within(if matters { PATIENCE } else { GRACE }, ask!(peer, place, ballot.clone())).await;
                    (matters || vote.is_ok()).then_some(vote)
                });
            }
        }
        futures::StreamExt::collect::<Vec<_>>(&mut votes).await.into_iter().flatten().collect()
    }
}

fn ballot(key: Key, pool: Option<PoolId>, withdraw: bool) -> proto::Ballot {
    proto::Ballot { key: key.to_string(), pool: pool.map(|pool| pool.to_string()), withdraw, ..Default::default() }
}
