//! Undelete and export, each passed to the node that has the image.

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::Status;

use super::proto::Piece;
use super::{Unclaimed, from_json};
use crate::cluster::peer::ask;
use crate::cluster::proto::{Chunk, ImageRequest, PullRequest};
use crate::cluster::{Cluster, Error, Peer, Reach, Result};
use crate::pool::{ImageId, Record};
use crate::volume::{self, Scope};

impl Cluster {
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
