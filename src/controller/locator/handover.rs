//! The end of a move, once its source has handed over. Any controller can repeat these steps.

use std::sync::Arc;

use super::Locator;
use crate::controller::registry::Member;
use crate::controller::{Error, Result};
use crate::failpoint;
use crate::node::{Activation, Copy};
use crate::peer::{self, DiscardMode};
use crate::pool::{ImageId, MoveState, PoolId};

impl Locator {
    /// Finishes the move whose source has `copy` left. Returns the node where the image then is.
    pub(in crate::controller) async fn finish_move(
        &self,
        source: &Member,
        copy: &Copy,
    ) -> Result<Arc<Member>> {
        let Some(MoveState::HandedOver { ticket, to }) = copy.record.move_state else {
            return Err(peer::Error::Garbled("no handover").into());
        };
        self.complete(copy.record.id, (source, copy.pool), ticket, to).await
    }

    pub(in crate::controller) async fn complete(
        &self,
        id: ImageId,
        (source, from): (&Member, PoolId),
        ticket: u64,
        to: PoolId,
    ) -> Result<Arc<Member>> {
        let activate = async {
            let target = self.registry.locate(to).await?;
            let activation = target.client.activate(id, ticket, to).await?;
            Ok(Some((target, activation)))
        };
        let activated = self.registry.unless_gone(to, activate.await).await?;
        let (target, activation) = activated.ok_or(Error::Stranded { id, pool: from })?;
        failpoint::reached("move.activated");
        if activation == Activation::Done {
            self.registry.drop_destination(id);
            self.settle_in(id, to).await;
        }
        // A draft that was handed over goes only by becoming the image, so with none the move was
        // finished earlier.
        if let Err(error) =
            source.client.discard(from, id, Some(ticket), DiscardMode::Settled).await
        {
            tracing::warn!(%error, "the copy that was handed over stays until its node answers");
        }
        match activation {
            Activation::Done => Ok(target),
            // It may have moved on since, or been deleted.
            Activation::DoneEarlier => {
                Err(peer::Error::Elsewhere(format!("{id} has just moved")).into())
            }
        }
    }
}
