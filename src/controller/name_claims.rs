//! Keeps a name from getting two volumes. Before a pool is asked to make one, the choice is written
//! where every controller will find it: in Kubernetes, or else with the nodes.

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::registry::{Member, Registry};
use super::{Locality, Locator, Result};
use crate::node::{self, VolumeSpec};
use crate::peer::{self, NameClaim, NameRequest, NodeReport};
use crate::pool::{ImageId, Key, Kind, PoolId};

pub struct NameClaims {
    registry: Arc<Registry>,
    locator: Locator,
}

impl NameClaims {
    pub fn new(locator: Locator) -> Self {
        Self { registry: Arc::clone(&locator.registry), locator }
    }

    /// The pool that an earlier call sent this name to.
    pub async fn recall(&self, spec: &VolumeSpec, locality: &Locality) -> Result<Option<PoolId>> {
        if let Some(kubernetes) = &self.registry.kubernetes {
            return Ok(kubernetes.placement(&spec.name).await?);
        }
        // A silent node matters only if the same request could have gone there.
        let is_covered = |report: Arc<NodeReport>| {
            report
                .pool(&spec.parameters.pool)
                .is_some_and(|pool| self.registry.is_served_elsewhere(pool))
        };
        let mut candidates = locality.candidates(&self.registry);
        candidates.retain(|member| !member.report().is_some_and(is_covered));
        let is_needed = |member: &Arc<Member>| {
            candidates.iter().any(|candidate| Arc::ptr_eq(candidate, member))
        };
        // Even a lone node is asked about a copy, whose source may be gone by now.
        let members = if spec.source.is_some() { self.registry.members() } else { self.keepers() };
        let request = NameRequest::Recall { pool_name: spec.parameters.pool.clone() };
        let mut answers = ask(&members, Key::of(&spec.name), request, is_needed).await;
        answers.sort_by_key(|answer| answer.as_ref().map_or(2, |claim| u8::from(!claim.is_held)));
        let standing = answers.iter().flatten().find_map(|claim| claim.pool);
        match answers.pop() {
            Some(Err(silence)) if standing.is_none() => Err(silence.into()),
            _ => Ok(standing),
        }
    }

    /// Writes the choice down, unless another was first. Returns the one that stands.
    pub async fn claim(&self, name: &str, proposal: PoolId, locality: &Locality) -> Result<PoolId> {
        if let Some(kubernetes) = &self.registry.kubernetes {
            return Ok(kubernetes.note_placement(name, proposal).await?);
        }
        // Every controller goes to the same node first, and then tells the rest.
        let key = Key::of(name);
        let mut keepers = self.keepers();
        keepers.sort_by_key(|member| {
            (member.is_silent() && !locality.wants(&member.name()), member.name())
        });
        for (index, first) in keepers.iter().enumerate() {
            // In a shared pool, the volume does not depend on any one node.
            let is_needed =
                |_: &Arc<Member>| locality.wants(&first.name()) && !first.has_shared(proposal);
            if let Some(claim) =
                ask(&keepers[index..=index], key, NameRequest::Claim(proposal), is_needed)
                    .await
                    .pop()
            {
                let standing = claim?.pool.unwrap_or(proposal);
                ask(&keepers[index + 1..], key, NameRequest::Claim(standing), |_| false).await;
                return Ok(standing);
            }
        }
        Ok(proposal)
    }

    /// Frees the name, once `pool` is known not to have it. A note that stays behind does no harm.
    pub async fn withdraw(&self, key: Key, pool: PoolId) {
        match &self.registry.kubernetes {
            Some(kubernetes) => {
                if let Err(error) = kubernetes.withdraw_placement(key, pool).await {
                    tracing::warn!(%error, "a note of a placement stays for now");
                }
            }
            None => drop(ask(&self.keepers(), key, NameRequest::Withdraw(pool), |_| false).await),
        }
    }

    /// Withdraws a choice that may still be acted on, once the pool's nodes have promised not to.
    pub async fn overrule(&self, key: Key, pool: PoolId) -> Result<()> {
        for member in self.registry.members_with(pool) {
            member.client.ask_about_name(key, NameRequest::Fence, true).await?;
        }
        // It may have been made just before the fence.
        if self.locator.find(ImageId { kind: Kind::Volume, pool, key }).await?.is_some() {
            return Err(node::Error::Busy(format!("the volume {key}")).into());
        }
        self.withdraw(key, pool).await;
        Ok(())
    }

    /// The nodes that keep the claims. A lone node has nobody to disagree with, and keeps none.
    fn keepers(&self) -> Vec<Arc<Member>> {
        Some(self.registry.members()).filter(|all| all.len() > 1).unwrap_or_default()
    }
}

/// Waits for the nodes that are needed. The others get a moment, and their silence is left out.
async fn ask(
    members: &[Arc<Member>],
    key: Key,
    request: NameRequest,
    is_needed: impl Fn(&Arc<Member>) -> bool,
) -> Vec<peer::Result<NameClaim>> {
    let answers = FuturesUnordered::new();
    for member in members {
        let is_needed = is_needed(member);
        let request = request.clone();
        if is_needed || !member.is_silent() {
            answers.push(async move {
                let answer = member.client.ask_about_name(key, request, is_needed).await;
                (is_needed || answer.is_ok()).then_some(answer)
            });
        }
    }
    answers.collect::<Vec<_>>().await.into_iter().flatten().collect()
}
