//! Asks the nodes how much room they have, and chooses the pool for a new volume.

use std::sync::Arc;

use super::registry::{Member, gather};
use super::{Controller, Error, Locality, Result};
use crate::choice::choose;
use crate::node::Parameters;
use crate::peer;
use crate::pool::{PoolId, Room};

#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub available: u64,
    pub largest_volume: u64,
}

/// A node's pool of the wanted name, and its room.
type Offer = Result<Option<(PoolId, Room)>>;

impl Controller {
    /// The pool with most room, unless `near`, where the source is, has enough.
    pub(super) async fn choose_pool(
        &self,
        parameters: &Parameters,
        size: u64,
        locality: &Locality,
        near: Option<PoolId>,
    ) -> Result<PoolId> {
        let candidates = locality.candidates(&self.registry);
        // With no choice to make, the node's own admission is the only check needed. But a
        // scheduler has a choice, and a copy must not be cut for a pool that has no room for it.
        let is_only_choice = |pool| {
            candidates.len() == 1
                && self.registry.kubernetes.is_none()
                && near.is_none_or(|near| near == pool)
        };
        if let [only] = &candidates[..]
            && !only.is_silent()
            && let Some(pool) = only.pool_named(&parameters.pool)
            && is_only_choice(pool)
        {
            return Ok(pool);
        }

        let room_of = |room: Room| room.of(parameters.provisioning);
        let fits = |offer: &Offer| matches!(offer, Ok(Some((_, room))) if room_of(*room) >= size);
        // Only a choice between nodes takes exact figures.
        let enough = (candidates.len() == 1).then_some(size);
        let offers = gather(
            candidates
                .iter()
                .map(|member| self.offer(member, parameters, locality, enough))
                .collect(),
            fits,
        )
        .await;
        let best = offers.iter().flatten().flatten().map(|(pool, room)| (room_of(*room), *pool));
        let best =
            best.max_by_key(|(room, pool)| (*room >= size && near == Some(*pool), *room, *pool));
        match (best, offers.into_iter().find_map(Result::err)) {
            // A lone node may have the volume already, and then needs no room.
            (Some((room, pool)), _) if room >= size || is_only_choice(pool) => Ok(pool),
            (_, Some(unanswered)) => Err(unanswered),
            (Some((most, _)), None) => {
                Err(Error::NoRoom { pool: parameters.pool.clone(), wanted: size, most })
            }
            (None, None) => Err(self.no_candidate(&parameters.pool)),
        }
    }

    async fn offer(
        &self,
        member: &Arc<Member>,
        parameters: &Parameters,
        locality: &Locality,
        enough: Option<u64>,
    ) -> Offer {
        let report = self.registry.hear(member, Some(&parameters.pool), enough).await?;
        let Some(pool) = report.pool(&parameters.pool).filter(|_| locality.wants(&report.node))
        else {
            return Ok(None);
        };
        match &pool.problem {
            // Kubernetes' notes show that the volume is not there, so its pod may as well go
            // elsewhere.
            Some(problem) if self.registry.kubernetes.is_some() => {
                Err(Error::PoolUnfit(problem.clone()))
            }
            Some(problem) => Err(Error::PoolProblem(problem.clone())),
            None => Ok(pool.id.zip(pool.room)),
        }
    }

    /// A name that no node has is a typing error. One that others have calls for another node.
    fn no_candidate(&self, pool: &str) -> Error {
        let members = self.registry.members();
        let reports: Vec<_> = members.iter().filter_map(|member| member.report()).collect();
        let names: std::collections::BTreeMap<_, _> = reports
            .iter()
            .flat_map(|report| &report.pools)
            .map(|pool| (pool.name.as_str(), ()))
            .collect();
        match choose("pool", pool, &Vec::from_iter(names)) {
            Err(unknown) if !reports.is_empty() && reports.len() == members.len() => unknown.into(),
            _ => Error::NoCandidate(pool.into()),
        }
    }

    /// A pool that is out of reach has no room. A silent node is an error only if no other answers.
    pub async fn capacity(
        &self,
        parameters: &Parameters,
        only_shared: bool,
        locality: &Locality,
    ) -> Result<Capacity> {
        let candidates = locality.candidates(&self.registry);
        let offers = gather(
            candidates
                .iter()
                .map(|member| self.offer(member, parameters, locality, None))
                .collect(),
            Result::is_ok,
        )
        .await;
        let mut capacity = Capacity::default();
        let mut rooms: std::collections::BTreeMap<_, _> =
            offers.iter().flatten().flatten().copied().collect();
        rooms.retain(|pool, _| {
            !only_shared || candidates.iter().any(|member| member.has_shared(*pool))
        });
        for room in rooms.values() {
            let free = room.of(parameters.provisioning).saturating_sub(parameters.header_size());
            capacity.available = capacity.available.saturating_add(free);
            capacity.largest_volume = capacity.largest_volume.max(free.min(room.largest));
        }
        if offers.iter().all(|offer| matches!(offer, Err(Error::Peer(peer::Error::Silent { .. }))))
        {
            offers.into_iter().try_for_each(|offer| offer.map(drop))?;
        }
        Ok(capacity)
    }
}
