//! Lists across pools. A page's token is its last id and that one's pool, so it survives restarts and deletions.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, stream};

use super::peer::ask;
use super::{Cluster, Error, Located, Result, proto};
use crate::pool::{ImageId, Kind, PoolId};

/// Keeps a page well under the 4 MiB that gRPC clients accept.
const LARGEST_PAGE: usize = 10_000;
const POOLS_AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Page {
    pub entries: Vec<Located>,
    /// Where to go on, if more follow.
    pub next: Option<Cursor>,
}

/// A place in the list: after this image of this pool.
#[derive(Clone, Copy)]
pub struct Cursor {
    pool: PoolId,
    id: ImageId,
}

impl Cursor {
    pub fn parse(kind: Kind, text: &str) -> Option<Self> {
        let (id, pool) = text.split_once('@')?;
        Some(Self { pool: pool.parse().ok()?, id: ImageId::parse(kind, id)? })
    }
}

impl std::fmt::Display for Cursor {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}@{}", self.id, self.pool)
    }
}

impl Cluster {
    /// Fails while a pool on the page is out of reach: to leave its volumes out would be to call them detached.
    /// With `source`, only its copies are listed.
    pub async fn list(
        &self,
        kind: Kind,
        source: Option<ImageId>,
        after: Option<Cursor>,
        most: Option<usize>,
    ) -> Result<Page> {
        let (most, mut pools) = (most.map_or(LARGEST_PAGE, |most| most.min(LARGEST_PAGE)), self.all_pools().await?);
        pools.retain(|pool| after.is_none_or(|after| *pool >= after.pool));
        let list = |pool| async move {
            let after = after.filter(|after| after.pool == pool).map(|after| after.id);
            let mut part = self.list_pool(pool, kind, source, after, most + 1).await;
            if matches!(part, Err(Error::Silent { .. })) && self.members.all_of_pool(pool).len() > 1 {
                part = self.list_pool(pool, kind, source, after, most + 1).await;
            }
            (pool, self.unless_gone(pool, part).await)
        };
        let mut parts = stream::iter(pools).map(list).buffered(POOLS_AT_ONCE);
        let (mut entries, mut last) = (Vec::new(), None);
        while let Some((pool, part)) = parts.next().await {
            for found in part? {
                if entries.len() == most {
                    return Ok(Page { entries, next: last });
                }
                last = Some(Cursor { pool, id: found.image.id });
                entries.push(found);
            }
        }
        Ok(Page { entries, next: None })
    }

    pub(super) async fn list_pool(
        &self,
        pool: PoolId,
        kind: Kind,
        source: Option<ImageId>,
        after: Option<ImageId>,
        most: usize,
    ) -> Result<Vec<Located>> {
        let peer = self.locate(pool).await?;
        let most = most.try_into().unwrap_or(u32::MAX);
        let [after, source] = [after, source].map(|id| id.map(|id| id.to_string()));
        let request =
            proto::ListRequest { pool: pool.to_string(), after, most, snapshots: kind == Kind::Snapshot, source };
        let images = peer.within(PATIENCE, ask!(peer, list, request)).await?.images;
        images.into_iter().map(|image| peer.located(image)).collect()
    }

    /// Every pool that may hold a volume. Without notes to go by, every node has to have named its own.
    pub(super) async fn all_pools(&self) -> Result<BTreeSet<PoolId>> {
        if let Some(kubernetes) = &self.kubernetes {
            let mut pools: BTreeSet<_> = kubernetes.pool_notes().await?.into_keys().collect();
            // If the notes were deleted, the next heartbeats write them again.
            for unnoted in self.members.pools().into_iter().filter(|pool| pools.insert(*pool)).collect::<Vec<_>>() {
                for peer in self.members.all_of_pool(unnoted) {
                    peer.noted.lock().await.clear();
                }
            }
            return Ok(pools);
        }
        for peer in self.members.all() {
            if !peer.is_fully_known()
                && let Some(message) = self
                    .describe(&peer, None)
                    .await?
                    .pools
                    .iter()
                    .filter(|pool| !self.is_served_elsewhere(pool))
                    .find_map(|pool| pool.problem.clone())
            {
                return Err(Error::Refused { code: tonic::Code::Unavailable, message });
            }
        }
        Ok(self.members.pools().into_iter().collect())
    }
}
