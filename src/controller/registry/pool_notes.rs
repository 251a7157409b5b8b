//! Keeps the table and Kubernetes' notes of pools in step, and tells which pools are gone for good.

use std::collections::BTreeSet;

use tonic::Code;

use super::routes::{reject, retirement};
use super::{Member, Registry};
use crate::controller::{Error, Result};
use crate::kubernetes::notes::PoolNote;
use crate::peer::NodeReport;
use crate::pool::PoolId;

impl Registry {
    /// Rejects the pools that a node newly reports but that the notes give to another, or to
    /// nobody. A cloned machine brings a copy of its original's pool, and must not take over while
    /// that is silent.
    pub(super) async fn vet(&self, member: &Member, report: &mut NodeReport) -> Result<()> {
        let is_new = |id: &PoolId| member.report().is_none_or(|before| !before.has(*id));
        let Some(kubernetes) = self
            .kubernetes
            .as_ref()
            .filter(|_| report.pools.iter().filter_map(|pool| pool.id).any(|id| is_new(&id)))
        else {
            return Ok(());
        };
        let notes = kubernetes.pool_notes().await?;
        for pool in &mut report.pools {
            let Some(id) = pool.id.filter(is_new) else { continue };
            let problem = match notes.get(&id) {
                Some(PoolNote::Retired) => retirement(id),
                Some(PoolNote::Seen { node, node_uid, .. }) if *node != report.node => {
                    let has_let_go = self
                        .member_of(node)
                        .and_then(|home| home.report())
                        .is_some_and(|home| !home.has(id));
                    if has_let_go || kubernetes.node_uid(node).await?.as_ref() != Some(node_uid) {
                        continue;
                    }
                    format!(
                        "pool {id} belongs to node {node:?}; if its disk has moved, delete that \
                         Node, and if this is a copy, empty it"
                    )
                }
                // An export whose disk is not mounted looks like an empty folder.
                None if pool.is_shared
                    && notes
                        .values()
                        .any(|note| *note == PoolNote::Shared { shared: pool.name.clone() }) =>
                {
                    format!(
                        "pool {id} is not the shared pool that has been called {:?} so far; mount \
                         that one, or retire it",
                        pool.name
                    )
                }
                _ => continue,
            };
            reject(pool, problem);
        }
        Ok(())
    }

    /// Writes down where a node's pools are, and what has moved into them, once for each plugin.
    pub async fn note_pools(&self, member: &Member) -> Result<()> {
        let (Some(kubernetes), Some(report)) = (&self.kubernetes, member.report()) else {
            return Ok(());
        };
        let mut noted = member.noted.lock().await;
        for (id, pool) in report.pools.iter().filter_map(|pool| Some((pool.id?, pool))) {
            if !noted.contains(&(id, None)) {
                let name = pool.name.clone();
                let node = report.node.clone();
                let note = match pool.is_shared {
                    true => PoolNote::Shared { shared: name },
                    false => PoolNote::Seen {
                        name,
                        node_uid: kubernetes.node_uid(&node).await?.unwrap_or_default(),
                        node,
                    },
                };
                kubernetes.note_pool(id, &note).await?;
                noted.insert((id, None));
            }
            noted.retain(|(within, moved)| {
                *within != id
                    || moved.is_none_or(|moved| pool.moved_images.moved_in.contains(&moved))
            });
            for moved in &pool.moved_images.moved_in {
                // A note that is there may be newer than this report.
                if !noted.contains(&(id, Some(*moved)))
                    && kubernetes.location(*moved).await?.is_empty()
                {
                    kubernetes.note_location(*moved, &[id]).await?;
                }
                noted.insert((id, Some(*moved)));
            }
        }
        Ok(())
    }

    /// Whether the wait for a pool that is out of reach is over: its Node was deleted, or it is
    /// retired.
    pub async fn is_gone(&self, pool: PoolId) -> Result<bool> {
        let Some(kubernetes) = &self.kubernetes else { return Ok(false) };
        let (node, noted_uid) = match kubernetes.pool_notes().await?.remove(&pool) {
            Some(PoolNote::Seen { node, node_uid, .. }) => (node, node_uid),
            note => return Ok(note == Some(PoolNote::Retired)),
        };
        let Some(uid) = kubernetes.node_uid(&node).await? else { return Ok(true) };
        // A new Node of the same name may have the old disk, so it has to show that it does not.
        let Some(successor) = self.member_of(&node).filter(|_| uid != noted_uid) else {
            return Ok(false);
        };
        let report = self.describe(&successor, None).await?;
        Ok(report.pools.iter().all(|found| found.id.is_some_and(|id| id != pool)))
    }

    /// On a pool that is gone for good there is nothing to do, and `outcome` becomes the default.
    pub async fn unless_gone<T: Default>(&self, pool: PoolId, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error)
                if error.is(Code::Unavailable) && self.is_gone(pool).await.unwrap_or(false) =>
            {
                Ok(T::default())
            }
            outcome => outcome,
        }
    }

    /// Every pool that may hold a volume. Without notes to go by, every node has to have named its
    /// own.
    pub async fn all_pools(&self) -> Result<BTreeSet<PoolId>> {
        if let Some(kubernetes) = &self.kubernetes {
            let mut pools: BTreeSet<_> = kubernetes.pool_notes().await?.into_keys().collect();
            // If the notes were deleted, the next heartbeats write them again.
            for unnoted in
                self.pools().into_iter().filter(|pool| pools.insert(*pool)).collect::<Vec<_>>()
            {
                for member in self.members_with(unnoted) {
                    member.noted.lock().await.clear();
                }
            }
            return Ok(pools);
        }
        for member in self.members() {
            if !member.is_fully_known()
                && let Some(message) = self
                    .describe(&member, None)
                    .await?
                    .pools
                    .iter()
                    .filter(|pool| !self.is_served_elsewhere(pool))
                    .find_map(|pool| pool.problem.clone())
            {
                return Err(Error::PoolProblem(message));
            }
        }
        Ok(self.pools().into_iter().collect())
    }
}
