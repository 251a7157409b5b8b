//! Lists across pools. A page's token is its last id, so it survives restarts and deletions.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{StreamExt, stream};

use super::peer::ask;
use super::{Cluster, Located, Result, proto};
use crate::pool::{ImageId, Kind, PoolId};

/// Keeps a page well under the 4 MiB that gRPC clients accept.
const LARGEST_PAGE: usize = 10_000;
const POOLS_AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Page {
    pub entries: Vec<Located>,
    /// The id to go on after, if more follow.
    pub next: Option<ImageId>,
}

impl Cluster {
    /// Fails while a pool on the page is out of reach: to leave its volumes out would be to call them detached.
    /// With `source`, only its copies in its own pool are listed, which for snapshots is all of them.
    pub async fn list(
        &self,
        kind: Kind,
        source: Option<ImageId>,
        after: Option<ImageId>,
        most: Option<usize>,
    ) -> Result<Page> {
        let most = most.map_or(LARGEST_PAGE, |most| most.min(LARGEST_PAGE));
        let mut pools = match source {
            Some(source) => [source.pool].into(),
            None => self.all_pools().await?,
        };
        pools.retain(|pool| after.is_none_or(|after| *pool >= after.pool));
        let list = |pool| async move {
            self.unless_gone(pool, self.list_pool(pool, kind, source, after, most + 1).await).await
        };
        let mut parts = stream::iter(pools).map(list).buffered(POOLS_AT_ONCE);
        let mut entries = Vec::new();
        while let Some(part) = parts.next().await {
            entries.extend(part?);
            if entries.len() > most {
                entries.truncate(most);
                return Ok(Page { next: entries.last().map(|last: &Located| last.image.id), entries });
            }
        }
        Ok(Page { entries, next: None })
    }

    async fn list_pool(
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
    async fn all_pools(&self) -> Result<BTreeSet<PoolId>> {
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
                return Err(super::Error::Refused { code: tonic::Code::Unavailable, message });
            }
        }
        Ok(self.members.pools().into_iter().collect())
    }
}
