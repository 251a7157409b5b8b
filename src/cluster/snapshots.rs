//! Snapshots of one volume, and what is asked about them afterwards.

use std::ops::Range;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tonic::Code;

use super::members::gather;
use super::peer::ask;
use super::{Cluster, Error, Locality, Located, Result, proto, topology_value};
use crate::pool::{ImageId, Key, PoolId};
use crate::volume::{self, RangeQuery, SnapshotSpec};

/// Snapshots' names are decided like volumes', under a name that no volume can have.
pub(super) const SNAPSHOT_NAMES: &str = "\u{1}snapshot ";

fn decided_as(id: ImageId) -> String {
    format!("{SNAPSHOT_NAMES}{}", id.key)
}

impl Cluster {
    pub async fn snapshot(&self, spec: SnapshotSpec, max_freeze: Duration) -> Result<Located> {
        let spec = self.claim_name(spec).await?;
        match self.take_snapshot(&spec, max_freeze).await {
            // An earlier call took it, and it or its source has moved since.
            Err(error @ Error::Elsewhere(_)) => self.find(spec.id()).await?.ok_or(error),
            taken => taken,
        }
    }

    pub(super) async fn take_snapshot(&self, spec: &SnapshotSpec, max_freeze: Duration) -> Result<Located> {
        let peer = if spec.pool == self.members.pool_of(spec.source) {
            self.locate_holder(spec.source).await?
        } else {
            self.locate(spec.pool).await?
        };
        let request = proto::SnapshotRequest::new(std::slice::from_ref(spec), max_freeze);
        peer.located(ask!(peer, snapshot, request).await?)
    }

    /// Gives the spec with its pool: where the source is, or where an earlier call took the snapshot.
    /// Fails if the name has gone to a snapshot of another volume in another pool.
    pub(super) async fn claim_name(&self, spec: SnapshotSpec) -> Result<SnapshotSpec> {
        // A repeated call does not need the source.
        let may_have_moved = self.get(spec.source).await.map_or(true, |source| source.image.follows);
        let mut spec = SnapshotSpec { pool: self.members.pool_of(spec.source), ..spec };
        if may_have_moved && let Some(pool) = self.pool_of_earlier(&spec).await {
            spec.pool = pool;
            return Ok(spec);
        }
        let (id, name) = (spec.id(), decided_as(spec.id()));
        // A pool that is gone can take no name. The caller goes on, so that a group's other parts are cleared away.
        let Some(home) = self.unless_gone(id.pool, self.locate(id.pool).await.map(Some)).await? else {
            return Ok(spec);
        };
        let there = Locality { preferred: Some(topology_value(&home.name())), allowed: None };
        let pool = self.decide(&name, id.pool, &there).await?;
        if pool == id.pool {
            return Ok(spec);
        }
        if let Some(found) = self.find(ImageId { pool, ..id }).await? {
            let is_same = found.image.source == Some(spec.source);
            return if is_same { Ok(SnapshotSpec { pool, ..spec }) } else { Err(spec.name_taken().into()) };
        }
        self.withdraw(Key::of(&name), pool).await;
        if self.decide(&name, id.pool, &there).await? == id.pool {
            Ok(spec)
        } else {
            Err(volume::Error::Busy(id.to_string()).into())
        }
    }

    /// Where an earlier call took this very snapshot, as far as the nodes that answer know.
    async fn pool_of_earlier(&self, spec: &SnapshotSpec) -> Option<PoolId> {
        let pools = self
            .members
            .pools()
            .into_iter()
            .filter(|pool| self.members.all_of_pool(*pool).iter().any(|peer| peer.serves(*pool)));
        let answers = pools.map(|pool| self.get(ImageId { pool, ..spec.id() })).collect();
        let found = gather(answers, |answer| answer.is_ok()).await;
        found
            .into_iter()
            .flatten()
            .find(|found| found.image.source == Some(spec.source))
            .map(|found| found.image.id.pool)
    }

    /// Gives `None` for an image that does not exist, or whose pool is gone for good.
    pub async fn find(&self, id: ImageId) -> Result<Option<Located>> {
        match self.get(id).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn delete_snapshot(&self, id: ImageId) -> Result<()> {
        if let Some(group) = self.find(id).await?.and_then(|found| found.image.group) {
            return Err(Error::InGroup(group.id));
        }
        self.remove_snapshot(id).await
    }

    pub(super) async fn remove_snapshot(&self, id: ImageId) -> Result<()> {
        self.unless_lost(id, self.delete_image(id).await).await?;
        self.withdraw(Key::of(&decided_as(id)), id.pool).await;
        Ok(())
    }

    /// Batches of ranges, each with the snapshot's size.
    pub async fn ranges(
        &self,
        query: RangeQuery,
    ) -> Result<impl Stream<Item = Result<(u64, Vec<Range<u64>>)>> + use<>> {
        let target = self.get(query.target).await?.image;
        if let Some(base) = query.base
            && let source = self.get(base).await?.image.source
            && self.members.pool_of(base) != self.members.pool_of(target.id)
        {
            if source != target.source {
                return Err(volume::Error::UnrelatedSnapshots.into());
            }
            if query.start > target.size {
                return Err(volume::Error::PastTheEnd { offset: query.start, size: target.size }.into());
            }
            // The volume moved between the two, and they cannot be compared. So everything may have changed.
            let everything = Some(query.start..target.size).filter(|range| !range.is_empty());
            return Ok(futures::stream::iter([Ok((target.size, Vec::from_iter(everything)))]).left_stream());
        }
        let peer = self.locate(self.members.pool_of(target.id)).await?;
        let batches = ask!(peer, ranges, proto::RangeQuery::from(query)).await?;
        let unpack = move |batch: Result<proto::RangeBatch, tonic::Status>| {
            let batch = batch.map_err(|status| peer.error_of(&status))?;
            Ok((batch.size, batch.ranges.into_iter().map(|range| range.start..range.end).collect()))
        };
        Ok(batches.map(unpack).right_stream())
    }
}
