//! Undelete and export, each passed to the node that has the image.

use std::sync::Arc;

use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::Status;

use super::Unclaimed;
use super::proto::Piece;
use crate::controller::registry::Member;
use crate::controller::{Controller, Error, Result};
use crate::kubernetes::Reach;
use crate::node::{self, Chunk, Scope};
use crate::peer;
use crate::pool::ImageId;

impl Controller {
    pub(super) async fn undelete(&self, given: &str) -> Result<Unclaimed> {
        let image = self
            .only_one(Scope::Deleted, given)
            .await?
            .ok_or_else(|| Error::NotKept(given.into()))?;
        // Its own pool can tell an undelete that was cut off from another volume.
        if self
            .resolve(&image.name)
            .await
            .is_ok_and(|found| self.registry.pool_of(found.image.id) != image.id.pool)
        {
            return Err(node::Error::NameTaken {
                name: image.name.clone(),
                difference: "other data".into(),
            }
            .into());
        }
        let member = self.registry.locate(image.id.pool).await?;
        let record = member.client.undelete(image.id).await?;
        let reach = Reach::of(
            &record,
            &member.name(),
            member.has_shared(image.id.pool).then_some(&image.pool).map(String::as_str),
        );
        Ok(Unclaimed { record, reach })
    }

    pub(super) async fn export(
        &self,
        id: ImageId,
    ) -> Result<BoxStream<'static, Result<Piece, Status>>> {
        let open = |member: Arc<Member>| async move {
            let permit = member.client.grant(id).await?;
            let chunks = member.client.pull(permit.token(), 0).await?;
            let pieces = chunks.map_ok(|Chunk { offset, data, .. }| Piece {
                offset,
                data,
                ..Default::default()
            });
            let first = Piece { record: permit.record(), ..Default::default() };
            Ok::<_, peer::Error>(
                stream::iter([Ok(first)]).chain(pieces.map_err(Status::from)).boxed(),
            )
        };
        self.locator.at_home(id, open).await
    }
}
