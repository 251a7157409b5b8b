//! Repair, undelete and export, each passed to the node that has the image.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::{Code, Status};

use super::proto::Piece;
use super::{Unclaimed, from_json};
use crate::cluster::peer::ask;
use crate::cluster::proto::{Chunk, ImageRequest, PullRequest, RepairRequest};
use crate::cluster::{Cluster, Error, Peer, Reach, Result};
use crate::pool::{ImageId, Record};
use crate::volume::{self, Repair, Scope};

/// Kubelet keeps trying to mount a damaged volume, and each try has its turn for a moment.
const REPAIR_ATTEMPTS: usize = 20;

impl Cluster {
    pub(super) async fn repair(&self, id: ImageId, secrets: HashMap<String, String>) -> Result<Repair> {
        let mut attempts = 1..REPAIR_ATTEMPTS;
        loop {
            let peer = self.locate_holder(id).await?;
            match ask!(peer, repair, RepairRequest { id: id.to_string(), secrets: secrets.clone() }).await {
                Err(error) if error.is(Code::Aborted) && attempts.next().is_some() => {}
                outcome => return from_json(&outcome?.json),
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    pub(super) async fn undelete(&self, given: &str) -> Result<Unclaimed> {
        let image = self.only_one(Scope::Deleted, given).await?.ok_or_else(|| Error::NotKept(given.into()))?;
        // Its own pool can tell an undelete that was cut off from another volume.
        if self.resolve(&image.name).await.is_ok_and(|found| self.members.pool_of(found.image.id) != image.id.pool) {
            return Err(volume::Error::NameTaken { name: image.name.clone(), difference: "other data".into() }.into());
        }
        let peer = self.locate(image.id.pool).await?;
        let record: Record = from_json(&ask!(peer, undelete, ImageRequest { id: image.id.to_string() }).await?.json)?;
        let reach =
            Reach::of(&record, &peer.name(), peer.shares(image.id.pool).then_some(&image.pool).map(String::as_str));
        Ok(Unclaimed { record, reach })
    }

    pub(super) async fn export(&self, id: ImageId) -> Result<BoxStream<'static, Result<Piece, Status>>> {
        let open = |peer: Arc<Peer>| async move {
            let permit = ask!(peer, grant, ImageRequest { id: id.to_string() }).await?;
            let chunks = ask!(peer, pull, PullRequest { token: permit.token, offset: 0 }).await?;
            let pieces = chunks.map_ok(|Chunk { offset, data, .. }| Piece { offset, data, ..Default::default() });
            let pieces = pieces.map_err(move |status| peer.error_of(&status).into());
            Ok(stream::iter([Ok(Piece { record: permit.record, ..Default::default() })]).chain(pieces).boxed())
        };
        self.at_home(id, open).await
    }
}
