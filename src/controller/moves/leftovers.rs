//! Finishes or undoes the moves that nobody is driving any more.

use std::sync::Arc;
use std::time::Duration;

use tonic::Code;

use super::Mover;
use crate::controller::Result;
use crate::controller::registry::Member;
use crate::node::{Copy, Discarding};
use crate::peer::DiscardMode;
use crate::pool::{Arrival, ImageId, MoveState};

/// How long a draft waits for the call that would go on with it.
const KEPT_FOR: Duration = Duration::from_secs(3600);
/// The same for a copy that was sent ahead, and waits for an operator to restart a pod.
const AHEAD_KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
/// How often a transfer that has been told to stop is asked whether it has.
const STOP_ATTEMPTS: usize = 100;

impl Mover {
    pub async fn tidy_all(&self, member: &Arc<Member>) {
        let Some(report) = member.report() else { return };
        for id in report.pools.iter().flat_map(|pool| &pool.moved_images.in_transit) {
            if let Err(error) = self.tidy(member, *id).await {
                tracing::debug!(%id, %error, "a move is not settled yet");
            }
        }
        // An image that was deleted while the pool that made it was away has left its mark there. A
        // search that finds the image nowhere removes the mark.
        let departed = report.pools.iter().flat_map(|pool| &pool.moved_images.departed);
        for id in departed.filter(|id| self.registry.pool_of(**id) == id.pool) {
            if self.locator.find(*id).await.is_err_and(|error| error.is(Code::Unavailable)) {
                break;
            }
        }
    }

    /// Deals with the copy in transit that a node has.
    pub(super) async fn tidy(&self, member: &Member, id: ImageId) -> Result<()> {
        let Some(copy) =
            member.client.find_copy(id).await?.0.filter(|copy| copy.progress.is_none())
        else {
            return Ok(());
        };
        let arrival = match copy.record.move_state {
            Some(MoveState::HandedOver { .. }) => {
                return self.locator.finish_move(member, &copy).await.map(drop);
            }
            Some(MoveState::Arriving(arrival)) => arrival,
            _ => return Ok(()),
        };
        let original =
            async { Ok(self.registry.locate(arrival.from).await?.client.find_copy(id).await?.0) };
        let original = self
            .registry
            .unless_gone(arrival.from, original.await)
            .await?
            .filter(|original| original.record.is_present());
        let is_current = original.is_some_and(|original| {
            arrival.ticket.is_none() || arrival.ticket == original.record.ticket()
        });
        let is_awaited = copy.idle < if arrival.base.is_some() { AHEAD_KEPT_FOR } else { KEPT_FOR };
        // It may be out of date by now, and must not stop a later move that has the same id.
        if is_current && is_awaited {
            Ok(())
        } else {
            self.give_up(member, &copy, DiscardMode::IfIdle).await
        }
    }

    /// Stops a move to `target` and removes its draft, unless the source has handed over. Then the
    /// move is finished.
    pub async fn abandon(&self, id: ImageId, target: &Member) -> Result<()> {
        for _ in 0..STOP_ATTEMPTS {
            match self.try_to_abandon(id, target).await {
                Err(error) if error.is(Code::Aborted) => {
                    tokio::time::sleep(Duration::from_millis(50)).await
                }
                outcome => return outcome,
            }
        }
        self.try_to_abandon(id, target).await
    }

    async fn try_to_abandon(&self, id: ImageId, target: &Member) -> Result<()> {
        let Some(copy) = target.client.find_copy(id).await?.0 else { return Ok(()) };
        self.give_up(target, &copy, DiscardMode::Stopping).await
    }

    async fn give_up(&self, target: &Member, copy: &Copy, mode: DiscardMode) -> Result<()> {
        let (id, Some(Arrival { from, ticket, base })) = (copy.record.id, copy.record.arrival())
        else {
            return Ok(());
        };
        let is_gone = target.client.discard(copy.pool, id, ticket, mode).await? == Discarding::Gone;
        let call_off = async {
            let source = self.registry.locate(from).await?;
            let handed_to = source.client.call_off(from, id, ticket, base).await?;
            Result::<_>::Ok((source, handed_to))
        };
        match (call_off.await, ticket) {
            (Ok((source, handed_to)), Some(ticket)) if handed_to == Some(copy.pool) => {
                return self
                    .locator
                    .complete(id, (&source, from), ticket, copy.pool)
                    .await
                    .map(drop);
            }
            _ if is_gone => {}
            (heard, _) => drop(heard?),
        }
        if !is_gone {
            target.client.discard(copy.pool, id, ticket, DiscardMode::Settled).await?;
        }
        self.registry.drop_destination(id);
        self.registry.changed.notify_one();
        Ok(())
    }
}
