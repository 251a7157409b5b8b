//! The controller's side of one pool's part in a group snapshot.

use std::time::Duration;

use futures::StreamExt;
use futures::future::try_join_all;
use futures::stream::BoxStream;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::client::call;
use super::deadlines::{CALL_OFF, READ};
use super::proto::{self, GroupProgress, GroupStep};
use super::{Error, NodeClient, Result};
use crate::node::{SnapshotSpec, Summary};

/// Dropping it tells the node to thaw and to keep nothing.
pub struct GroupPart {
    steps: mpsc::UnboundedSender<GroupStep>,
    progress: BoxStream<'static, Result<GroupProgress>>,
}

impl GroupPart {
    pub async fn begin(
        client: &NodeClient,
        specs: &[SnapshotSpec],
        max_freeze: Duration,
    ) -> Result<Self> {
        let (steps, queued) = mpsc::unbounded_channel();
        _ = steps.send(GroupStep { begin: Some(proto::SnapshotRequest::new(specs, max_freeze)) });
        let progress =
            call!(client, snapshot_together, READ, UnboundedReceiverStream::new(queued)).await?;
        Ok(Self { steps, progress: client.messages("snapshot_together", progress) })
    }

    /// Waits until the node has reached its next phase. The last one names the snapshots.
    pub async fn next_phase(&mut self) -> Result<Vec<Summary>> {
        let progress =
            self.progress.next().await.ok_or(Error::Garbled("no end to a group snapshot"))??;
        progress.made.into_iter().map(TryInto::try_into).collect()
    }

    /// Fails as soon as any part does, even one that had reached the phase and has given up
    /// waiting.
    pub async fn all_reach_next_phase(parts: &mut [Self]) -> Result<()> {
        let total = parts.len();
        let (arrivals, mut arrived) = watch::channel(0);
        let failures = parts.iter_mut().map(|part| async {
            part.next_phase().await?;
            arrivals.send_modify(|count| *count += 1);
            part.next_phase().await?;
            Err::<(), _>(Error::Garbled("a phase that was not asked for"))
        });
        tokio::select! {
            failed = try_join_all(failures) => failed.map(drop),
            _ = arrived.wait_for(|count| *count == total) => Ok(()),
        }
    }

    /// Tells the node that all the others have reached its phase.
    pub fn proceed(&self) {
        _ = self.steps.send(GroupStep::default());
    }

    /// Calls the attempt off, and waits a while for the node to clean up.
    pub async fn call_off(self) {
        let Self { steps, mut progress } = self;
        drop(steps);
        _ = tokio::time::timeout(CALL_OFF, async {
            while let Some(Ok(_)) = progress.next().await {}
        })
        .await;
    }
}
