//! Lists across pools. A page's token is its last id and that one's pool, so it survives restarts
//! and deletions.

use futures::{StreamExt, stream};

use super::{Controller, Error, Located, Result};
use crate::peer;
use crate::pool::{ImageId, Kind, PoolId};

/// Keeps a page well under the 4 MiB that gRPC clients accept.
const LARGEST_PAGE: usize = 10_000;
const POOLS_AT_ONCE: usize = 8;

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

impl Controller {
    /// Fails while a pool on the page is out of reach: to leave its volumes out would be to call
    /// them detached. With `source`, only its copies are listed.
    pub async fn list(
        &self,
        kind: Kind,
        source: Option<ImageId>,
        after: Option<Cursor>,
        most: Option<usize>,
    ) -> Result<Page> {
        let most = most.map_or(LARGEST_PAGE, |most| most.min(LARGEST_PAGE));
        let mut pools = self.registry.all_pools().await?;
        pools.retain(|pool| after.is_none_or(|after| *pool >= after.pool));
        let list = |pool| async move {
            let after = after.filter(|after| after.pool == pool).map(|after| after.id);
            let mut part = self.locator.list_pool(pool, kind, source, after, most + 1).await;
            if matches!(part, Err(Error::Peer(peer::Error::Silent { .. })))
                && self.registry.members_with(pool).len() > 1
            {
                part = self.locator.list_pool(pool, kind, source, after, most + 1).await;
            }
            (pool, self.registry.unless_gone(pool, part).await)
        };
        let mut parts = stream::iter(pools).map(list).buffered(POOLS_AT_ONCE);
        let mut entries = Vec::new();
        let mut last = None;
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
}
