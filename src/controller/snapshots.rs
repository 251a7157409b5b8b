//! Snapshots of one volume, and what is asked about them afterwards.

use std::ops::Range;
use std::time::Duration;

use futures::{Stream, StreamExt, TryStreamExt};

use super::registry::gather;
use super::{Controller, Error, Locality, Located, Result};
use crate::kubernetes::notes::SNAPSHOT_NAMES;
use crate::kubernetes::topology_value;
use crate::node::{self, RangeQuery, SnapshotSpec};
use crate::peer;
use crate::pool::{ImageId, Key, PoolId};

fn claimed_as(id: ImageId) -> String {
    format!("{SNAPSHOT_NAMES}{}", id.key)
}

impl Controller {
    pub async fn snapshot(&self, spec: SnapshotSpec, max_freeze: Duration) -> Result<Located> {
        let spec = self.claim_name(spec).await?;
        match self.take_snapshot(&spec, max_freeze).await {
            // An earlier call took it, and it or its source has moved since.
            Err(error @ Error::Peer(peer::Error::Elsewhere(_))) => {
                self.locator.find(spec.id()).await?.ok_or(error)
            }
            taken => taken,
        }
    }

    pub(super) async fn take_snapshot(
        &self,
        spec: &SnapshotSpec,
        max_freeze: Duration,
    ) -> Result<Located> {
        let member = if spec.pool == self.registry.pool_of(spec.source) {
            self.locator.locate_holder(spec.source).await?
        } else {
            self.registry.locate(spec.pool).await?
        };
        Ok(member.located(member.client.snapshot(spec, max_freeze).await?))
    }

    /// Gives the spec with its pool: where the source is, or where an earlier call took the
    /// snapshot. Fails if the name has gone to a snapshot of another volume in another pool.
    pub(super) async fn claim_name(&self, spec: SnapshotSpec) -> Result<SnapshotSpec> {
        // A repeated call does not need the source.
        let may_have_moved =
            self.locator.get(spec.source).await.map_or(true, |source| source.image.follows);
        let mut spec = SnapshotSpec { pool: self.registry.pool_of(spec.source), ..spec };
        if may_have_moved && let Some(pool) = self.pool_of_earlier(&spec).await {
            spec.pool = pool;
            return Ok(spec);
        }
        let id = spec.id();
        let name = claimed_as(spec.id());
        // A pool that is gone can take no name. The caller goes on, so that a group's other parts
        // are cleared away.
        let Some(home) = self
            .registry
            .unless_gone(id.pool, self.registry.locate(id.pool).await.map(Some))
            .await?
        else {
            return Ok(spec);
        };
        let there = Locality { preferred: Some(topology_value(&home.name())), allowed: None };
        let pool = self.names.claim(&name, id.pool, &there).await?;
        if pool == id.pool {
            return Ok(spec);
        }
        if let Some(found) = self.locator.find(ImageId { pool, ..id }).await? {
            let is_same = found.image.source == Some(spec.source);
            return if is_same {
                Ok(SnapshotSpec { pool, ..spec })
            } else {
                Err(spec.name_taken().into())
            };
        }
        self.names.withdraw(Key::of(&name), pool).await;
        if self.names.claim(&name, id.pool, &there).await? == id.pool {
            Ok(spec)
        } else {
            Err(node::Error::Busy(id.to_string()).into())
        }
    }

    /// Where an earlier call took this very snapshot, as far as the nodes that answer know.
    async fn pool_of_earlier(&self, spec: &SnapshotSpec) -> Option<PoolId> {
        let pools = self.registry.pools().into_iter().filter(|pool| {
            self.registry.members_with(*pool).iter().any(|member| member.serves(*pool))
        });
        let answers = pools.map(|pool| self.locator.get(ImageId { pool, ..spec.id() })).collect();
        let found = gather(answers, |answer| answer.is_ok()).await;
        found
            .into_iter()
            .flatten()
            .find(|found| found.image.source == Some(spec.source))
            .map(|found| found.image.id.pool)
    }

    pub async fn delete_snapshot(&self, id: ImageId) -> Result<()> {
        if let Some(group) = self.locator.find(id).await?.and_then(|found| found.image.group) {
            return Err(Error::InGroup(group.id));
        }
        self.remove_snapshot(id).await
    }

    pub(super) async fn remove_snapshot(&self, id: ImageId) -> Result<()> {
        self.locator.unless_lost(id, self.delete_image(id).await).await?;
        self.names.withdraw(Key::of(&claimed_as(id)), id.pool).await;
        Ok(())
    }

    /// Batches of ranges, each with the snapshot's size.
    pub async fn ranges(
        &self,
        query: RangeQuery,
    ) -> Result<impl Stream<Item = Result<(u64, Vec<Range<u64>>)>> + use<>> {
        let target = self.locator.get(query.target).await?.image;
        if let Some(base) = query.base
            && let source = self.locator.get(base).await?.image.source
            && self.registry.pool_of(base) != self.registry.pool_of(target.id)
        {
            if source != target.source {
                return Err(node::Error::UnrelatedSnapshots.into());
            }
            if query.start > target.size {
                return Err(
                    node::Error::PastTheEnd { offset: query.start, size: target.size }.into()
                );
            }
            // The volume moved between the two, and they cannot be compared. So everything may have
            // changed.
            let everything = Some(query.start..target.size).filter(|range| !range.is_empty());
            return Ok(futures::stream::iter([Ok((target.size, Vec::from_iter(everything)))])
                .left_stream());
        }
        let member = self.registry.locate(self.registry.pool_of(target.id)).await?;
        Ok(member.client.ranges(query).await?.err_into().right_stream())
    }
}
