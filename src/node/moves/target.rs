//! The target's part in a move, and what either end is left with.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio_util::sync::CancellationToken;

use crate::block::copy::data_size;
use crate::failpoint;
use crate::node::executor::Place;
use crate::node::slot::permit_of;
use crate::node::stall::RenewedPermit;
use crate::node::{Error, Node, Remote, Result};
use crate::os::Context;
use crate::pool::{Arrival, Draft, ImageId, MoveState, Pool, PoolId, Record};

/// What a pool has of an image: the image itself, a draft of it, or what is left after a move.
#[derive(Clone, Debug)]
pub struct Copy {
    pub pool: PoolId,
    pub record: Record,
    /// The space that its file takes.
    pub allocated: u64,
    pub idle: Duration,
    /// While it is being received or waits to be: the bytes that it has, and those that it is to
    /// get.
    pub progress: Option<[u64; 2]>,
}

/// Either lets the source delete its copy.
#[derive(Clone, Copy, PartialEq)]
pub enum Activation {
    Done,
    /// The image may have moved on since, or been deleted.
    DoneEarlier,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Discarding {
    Gone,
    /// The copy may be the only one.
    Kept,
}

/// A move that this node is receiving.
#[derive(Default)]
pub(in crate::node) struct Incoming {
    received: AtomicU64,
    data: u64,
    stop: CancellationToken,
}

/// Keeps a move among the node's incoming ones.
struct Listed(Arc<Node>, ImageId);

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.incoming.lock().remove(&self.1);
    }
}

impl Node {
    /// This node's copy of an image, and the pools that were searched for one.
    pub async fn find_copy(self: &Arc<Self>, id: ImageId) -> Result<(Option<Copy>, Vec<PoolId>)> {
        let searched = self.slots.iter().filter_map(|slot| Some(slot.last_seen()?.id())).collect();
        let Some(slot) = self.slot_holding(id) else { return Ok((None, searched)) };
        let progress = self
            .incoming
            .lock()
            .get(&id)
            .map(|incoming| [incoming.received.load(Ordering::Relaxed), incoming.data]);
        let look = move |_: &Self, pool: &Pool| {
            let Some(record) = pool.copy_record(id)? else { return Ok(None) };
            let allocated = pool.image_metadata(id)?.map_or(0, |image| image.blocks() * 512);
            Ok(Some(Copy {
                pool: pool.id(),
                record,
                allocated,
                idle: pool.idle_time(id)?,
                progress,
            }))
        };
        Ok((self.read(Place::Slot(slot), look).await?, searched))
    }

    /// Keeps room for an image that is to come from the pool `from`.
    pub async fn reserve(
        self: &Arc<Self>,
        pool: PoolId,
        record: Record,
        data: u64,
        from: PoolId,
    ) -> Result<()> {
        self.with_image_lock(Place::Pool(pool), record.id, move |_, pool| {
            let move_state = Some(MoveState::Arriving(Arrival { from, ticket: None, base: None }));
            match pool.copy_record(record.id)? {
                None => start(pool, Record { move_state, ..record }, data)
                    .map(|kept| tracing::info!(id = %kept.record.id, "room reserved")),
                Some(_) => Ok(()),
            }
        })
        .await
    }

    /// Fills a draft of the image, durably. It goes on from what an earlier call left, where it
    /// can.
    pub async fn receive(
        self: &Arc<Self>,
        pool: PoolId,
        remote: Remote,
        arrival: Arrival,
    ) -> Result<()> {
        let id = remote.record.id;
        let incoming = Arc::new(Incoming { data: remote.data, ..Incoming::default() });
        let lock = self.locks.take(id)?;
        self.incoming.lock().insert(id, Arc::clone(&incoming));
        let held = (Listed(Arc::clone(self), id), lock);
        let permit = tokio::select! {
            permit = permit_of(&self.moves) => permit,
            () = incoming.stop.cancelled() => return Err(Error::MoveCalledOff),
            () = self.stopping.cancelled() => return Err(Error::Stopping),
        };
        let slot = self.slot_at(Place::Pool(pool)).await?;
        let remote = remote.holding(RenewedPermit::new(permit, &slot));
        self.on_pool(Place::Slot(slot), move |node, pool| {
            let _held = held;
            let wanted =
                Record { move_state: Some(MoveState::Arriving(arrival)), ..remote.record.clone() };
            let (draft, start) = take_up(pool, wanted, arrival, remote.data)?;
            let is_changes = arrival.ticket.and(arrival.base).is_some();
            let before =
                data_size(&draft.image, if is_changes { draft.record.size } else { start })
                    .doing("measure the draft")?;
            let data = remote.data;
            tracing::info!(from = start, data, only_changes = is_changes, %id, "receiving");
            let report = |received: u64| {
                incoming.received.store(incoming.data.min(before + received), Ordering::Relaxed)
            };
            let is_left = start < draft.record.size;
            let received = if is_left {
                remote.fill(&draft, start, &node.stopping, &incoming.stop, report)?
            } else {
                0
            };
            tracing::info!(received, "received");
            Ok(draft.checkpoint(draft.record.size)?)
        })
        .await
    }

    /// Makes the draft the image, once its source has handed over.
    pub async fn activate(
        self: &Arc<Self>,
        pool: PoolId,
        id: ImageId,
        ticket: u64,
    ) -> Result<Activation> {
        self.with_image_lock(Place::Pool(pool), id, move |_, pool| {
            // Reading the record finishes an activation that failed half-way, or fails as that did.
            let record = match pool.copy_record(id)? {
                Some(record) if record.is_present() => {
                    pool.whole_image(&record)?;
                    return Ok(pool.forget_departure(id).map(|()| Activation::DoneEarlier)?);
                }
                Some(record) if record.arrival().is_some() && record.ticket() == Some(ticket) => {
                    record
                }
                _ => return Ok(Activation::DoneEarlier),
            };
            if !record.is_filled() {
                return Err(Error::DraftMissing(id));
            }
            let mut draft = pool.reopen(record, 0)?.ok_or(Error::DraftMissing(id))?;
            draft.record.move_state = None;
            draft.finish()?;
            Ok(pool.forget_departure(id).map(|()| Activation::Done)?)
        })
        .await
    }

    /// Makes the copy that a move left here the volume, on an operator's word that the other end is
    /// lost.
    pub async fn adopt_stranded(self: &Arc<Self>, pool: PoolId, id: ImageId) -> Result<()> {
        let keep_source = move |_: &Self, pool: &Pool| {
            let record = pool.copy_record(id)?.ok_or(Error::NotFound(id))?;
            if record.arrival().is_some() {
                return record.ticket().ok_or(Error::DraftMissing(id)).map(Some);
            }
            pool.whole_image(&record)?;
            pool.reinstate(&Record { move_state: None, ..record })?;
            Ok(pool.forget_departure(id).map(|()| None)?)
        };
        match self.with_image_lock(Place::Pool(pool), id, keep_source).await? {
            Some(ticket) => self.activate(pool, id, ticket).await.map(drop),
            None => Ok(()),
        }
    }

    pub fn stop_receiving(&self, id: ImageId) {
        self.incoming.lock().get(&id).inspect(|incoming| incoming.stop.cancel());
    }

    /// Removes the copy in transit that has this ticket, or none. `is_settled` says that the other
    /// end has been heard, which it takes to remove a copy that may be the only one.
    pub async fn discard(
        self: &Arc<Self>,
        pool: PoolId,
        id: ImageId,
        ticket: Option<u64>,
        is_settled: bool,
    ) -> Result<Discarding> {
        self.with_image_lock(Place::Pool(pool), id, move |node, pool| {
            let found = pool.copy_record(id)?;
            let Some(record) =
                found.filter(|record| record.is_in_transit() && record.ticket() == ticket)
            else {
                return Ok(Discarding::Gone);
            };
            if !is_settled && (record.may_be_handed_to() || record.arrival().is_none()) {
                return Ok(Discarding::Kept);
            }
            node.drop_base(pool, id);
            Ok(pool.delete(id).map(|()| Discarding::Gone)?)
        })
        .await
    }

    /// Lets the pool that made an image say that it does not exist, once that is known of all
    /// others.
    pub async fn forget(self: &Arc<Self>, id: ImageId) -> Result<()> {
        self.with_image_lock(Place::HomeOf(id), id, move |_, pool| {
            Ok(if pool.copy_record(id)?.is_none() { pool.forget_departure(id) } else { Ok(()) }?)
        })
        .await
    }
}

fn start(pool: &Pool, record: Record, data: u64) -> Result<Draft<'_>> {
    let mut draft = pool.draft(record, data)?;
    draft.extend()?;
    draft.checkpoint(0)?;
    draft.set_aside();
    failpoint::reached("arrival.started");
    Ok(draft)
}

/// The draft for `wanted`, and the offset from which it has to be filled.
fn take_up(pool: &Pool, wanted: Record, arrival: Arrival, data: u64) -> Result<(Draft<'_>, u64)> {
    let id = wanted.id;
    let is_changes = arrival.ticket.and(arrival.base).is_some();
    let found = pool.copy_record(id)?;
    let resumes_at = match found.as_ref().map(|found| (found, found.arrival())) {
        Some((found, Some(earlier))) if earlier == arrival && found.size == wanted.size => {
            found.progress
        }
        Some((found, earlier)) if earlier.is_none() || found.may_be_handed_to() => {
            return Err(Error::Busy(id.to_string()));
        }
        Some((found, Some(Arrival { ticket: None, base, .. }))) if found.size <= wanted.size => {
            let is_usable =
                if is_changes { base == arrival.base && found.is_filled() } else { base.is_none() };
            is_usable.then_some(0)
        }
        _ => None,
    };
    match resumes_at
        .map(|at| pool.reopen(wanted.clone(), data).map(|draft| draft.zip(Some(at))))
        .transpose()?
        .flatten()
    {
        Some((draft, at)) => {
            draft.extend()?;
            // The record must say what the draft is becoming before any of that is written.
            draft.checkpoint(at)?;
            Ok((draft, at))
        }
        None if is_changes => Err(Error::MoveCalledOff),
        None => Ok((start(pool, wanted, data)?, 0)),
    }
}
