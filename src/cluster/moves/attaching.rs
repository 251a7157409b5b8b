//! The move that an attach on another node sets off.

use tonic::Code;

use super::Route;
use crate::cluster::peer::ask;
use crate::cluster::{Cluster, Error, Result, proto};
use crate::pool::ImageId;

/// Each holds one of the attacher's workers, and the rest must stay free for volumes that need no move.
pub const MOST_HELD_CALLS: usize = 32;

impl Cluster {
    /// Brings a volume that follows its pod to `node`, holding the call open meanwhile.
    pub(in crate::cluster) async fn fetch(&self, id: ImageId, node: &str) -> Result<()> {
        let _held = self.held_calls.try_acquire().map_err(|_| Error::TooManyMoves(MOST_HELD_CALLS))?;
        let Some(steward) = self.steward.get() else { return self.relocate(id, node, &|_, _| true).await };
        let (together, has_pod) = (steward.companions(id, node), steward.is_used_on(id, node));
        let moved = async {
            self.reserve_together(&together, node).await?;
            steward.narrate(self, id, node, &|| !has_pod || steward.is_used_on(id, node)).await
        };
        let moved = moved.await;
        if let Err(error) = &moved {
            steward.explain(id, &format!("cannot move to {node} yet: {error}")).await;
        }
        if has_pod && !steward.is_used_on(id, node) {
            let target = self.node(node).await?;
            for id in together {
                self.abandon_unless_ahead(id, &target).await;
            }
        }
        moved
    }

    /// Keeps room on `node` for all of these volumes or for none, so that a pod's are not split for lack of it.
    pub(in crate::cluster) async fn reserve_together(&self, ids: &[ImageId], node: &str) -> Result<()> {
        for (index, id) in ids.iter().enumerate().filter(|_| ids.len() > 1) {
            let Some((Route { from, target, to, .. }, copy)) = self.route(*id, node).await? else { continue };
            let (record, data) = (copy.record.for_target().for_peer().into(), copy.allocated.min(copy.record.size));
            let permit = Some(proto::Permit { record, data, ..Default::default() });
            match ask!(target, reserve, proto::Delivery { from: from.to_string(), to: to.to_string(), permit }).await {
                // It is being received, and so has its room.
                Err(error) if error.is(Code::Aborted) => {}
                Err(error) => {
                    for earlier in &ids[..index] {
                        self.abandon_unless_ahead(*earlier, &target).await;
                    }
                    return Err(error);
                }
                Ok(_) => {}
            }
        }
        Ok(())
    }

    /// What an operator has sent ahead is the operator's to call off. What cannot be abandoned now is tidied up later.
    pub(in crate::cluster) async fn abandon_unless_ahead(&self, id: ImageId, target: &crate::cluster::Peer) {
        if self.members.destination_of(id) != Some(target.name())
            && let Err(error) = self.abandon(id, target).await
        {
            tracing::debug!(%error, "no move was abandoned");
        }
    }
}
