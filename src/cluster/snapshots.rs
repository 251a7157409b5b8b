//! Snapshots of one volume, and what is asked about them afterwards.

use std::ops::Range;
use std::time::Duration;

use futures::{Stream, StreamExt};
use tonic::Code;

use super::peer::ask;
use super::{Cluster, Error, Locality, Located, Result, proto, topology_value};
use crate::pool::{ImageId, Key};
use crate::volume::{self, RangeQuery, SnapshotSpec};

/// Snapshots' names are decided like volumes', under a name that no volume can have.
pub(super) const SNAPSHOT_NAMES: &str = "\u{1}snapshot ";

fn decided_as(id: ImageId) -> String {
    format!("{SNAPSHOT_NAMES}{}", id.key)
}

impl Cluster {
    pub async fn snapshot(&self, spec: &SnapshotSpec, max_freeze: Duration) -> Result<Located> {
        self.claim_name(spec).await?;
        self.take_snapshot(spec, max_freeze).await
    }

    pub(super) async fn take_snapshot(&self, spec: &SnapshotSpec, max_freeze: Duration) -> Result<Located> {
        let peer = self.locate_holder(spec.source).await?;
        let request = proto::SnapshotRequest::new(std::slice::from_ref(spec), max_freeze);
        peer.located(ask!(peer, snapshot, request).await?)
    }

    /// Fails if the name has gone to a snapshot in another pool, and so of another volume.
    pub(super) async fn claim_name(&self, spec: &SnapshotSpec) -> Result<()> {
        let (id, name) = (spec.id(), decided_as(spec.id()));
        let there = Locality { preferred: Some(topology_value(&self.locate(id.pool).await?.name())), allowed: None };
        let pool = self.decide(&name, id.pool, &there).await?;
        if pool == id.pool {
            return Ok(());
        }
        if self.find(ImageId { pool, ..id }).await?.is_some() {
            return Err(spec.name_taken().into());
        }
        self.withdraw(Key::of(&name), pool).await;
        if self.decide(&name, id.pool, &there).await? == id.pool {
            Ok(())
        } else {
            Err(volume::Error::Busy(id.to_string()).into())
        }
    }

    /// Gives `None` for an image that does not exist, or whose pool is gone for good.
    pub async fn find(&self, id: ImageId) -> Result<Option<Located>> {
        match self.get(id).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            found => self.unless_gone(id.pool, found.map(Some)).await,
        }
    }

    pub async fn delete_snapshot(&self, id: ImageId) -> Result<()> {
        if let Some(group) = self.find(id).await?.and_then(|found| found.image.group) {
            return Err(Error::InGroup(group.id));
        }
        self.remove_snapshot(id).await
    }

    pub(super) async fn remove_snapshot(&self, id: ImageId) -> Result<()> {
        self.unless_gone(id.pool, self.delete_image(id).await).await?;
        self.withdraw(Key::of(&decided_as(id)), id.pool).await;
        Ok(())
    }

    /// Batches of ranges, each with the snapshot's size.
    pub async fn ranges(
        &self,
        query: RangeQuery,
    ) -> Result<impl Stream<Item = Result<(u64, Vec<Range<u64>>)>> + use<>> {
        if let Some(base) = query.base.filter(|base| base.pool != query.target.pool) {
            self.get(base).await?;
            self.get(query.target).await?;
            return Err(volume::Error::UnrelatedSnapshots.into());
        }
        let peer = self.locate(query.target.pool).await?;
        let batches = ask!(peer, ranges, proto::RangeQuery::from(query)).await?;
        Ok(batches.map(move |batch| {
            let batch = batch.map_err(|status| peer.error_of(&status))?;
            Ok((batch.size, batch.ranges.into_iter().map(|range| range.start..range.end).collect()))
        }))
    }
}
