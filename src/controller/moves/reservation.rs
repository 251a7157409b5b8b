//! Keeps room on a target for volumes that have to move together, and gives it back.

use tonic::Code;

use super::{Mover, Route};
use crate::controller::Result;
use crate::controller::registry::Member;
use crate::peer::Delivery;
use crate::pool::ImageId;

impl Mover {
    /// Keeps room on `node` for all of these volumes or for none, so that a pod's are not split for
    /// lack of it.
    pub async fn reserve_together(&self, ids: &[ImageId], node: &str) -> Result<()> {
        for (index, id) in ids.iter().enumerate().filter(|_| ids.len() > 1) {
            let Some((Route { from, target, to, .. }, copy)) = self.route(*id, node).await? else {
                continue;
            };
            let data = copy.allocated.min(copy.record.size);
            match target
                .client
                .reserve(Delivery { from, to }, &copy.record.for_target(), data)
                .await
            {
                // It is being received, and so has its room.
                Err(error) if error.is(Code::Aborted) => {}
                Err(error) => {
                    for earlier in &ids[..index] {
                        self.abandon_unless_ahead(*earlier, &target).await;
                    }
                    return Err(error.into());
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// What an operator has sent ahead is the operator's to call off. What cannot be abandoned now
    /// is tidied up later.
    pub async fn abandon_unless_ahead(&self, id: ImageId, target: &Member) {
        if self.registry.destination_of(id) != Some(target.name())
            && let Err(error) = self.abandon(id, target).await
        {
            tracing::debug!(%error, "no move was abandoned");
        }
    }
}
