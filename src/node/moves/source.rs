//! The source's part in a move.

use std::sync::Arc;
use std::time::Duration;

use crate::block::copy::data_size;
use crate::node::copy::capture::Capture;
use crate::node::executor::Place;
use crate::node::{Error, Node, Offer, Reading, Result, Volume};
use crate::os::Context;
use crate::pool::{ImageId, Lock, MoveState, Pool, PoolId, Record, random_stamp};

/// A copy that was sent ahead is given up long before, unless the controller never gets to say so.
pub(in crate::node) const BASE_KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// What the target has of an earlier attempt, for changes to be sent on top of.
#[derive(Clone, Copy, Debug)]
pub struct PrecopyBase {
    pub base: u64,
    /// Set if changes have been sent already. Then they have to be the same ones.
    pub ticket: Option<u64>,
}

pub(in crate::node) fn stamp_of_base(pool: &Pool, id: ImageId) -> Result<Option<u64>> {
    let move_state = pool.record(pool.base_of(id))?.and_then(|base| base.move_state);
    Ok(if let Some(MoveState::Base { stamp }) = move_state { Some(stamp) } else { None })
}

impl Record {
    /// As it is to be in the pool that it moves to.
    pub fn for_target(&self) -> Self {
        Self {
            holders: Vec::new(),
            move_state: None,
            has_shared_blocks: false,
            family: None,
            frozen: false,
            overrun: None,
            ..self.clone()
        }
    }
}

impl Node {
    /// Offers an image that is attached nowhere. A repeated offer has the same ticket, unless the
    /// image may have changed.
    pub async fn depart(
        self: &Arc<Self>,
        id: ImageId,
        precopy: Option<PrecopyBase>,
    ) -> Result<Offer> {
        self.with_locked_volume(id, move |volume| {
            if let Some(holder) = volume.live_holders().next() {
                return Err(Error::AttachedTo(holder.node.clone()));
            }
            // The lock proves that no device is left, and the sync that its extents tell the truth.
            let image = volume.pool.image(&volume.record, Lock::Shared)?;
            image.sync_data().doing("sync the image")?;
            let ticket = volume.record.ticket().unwrap_or_else(random_stamp);
            volume.update(|record| record.move_state = Some(MoveState::Leaving { ticket }))?;

            let stamp = stamp_of_base(volume.pool, id)?;
            let holds = |laid: &PrecopyBase| {
                Some(laid.base) == stamp && laid.ticket.is_none_or(|earlier| earlier == ticket)
            };
            let reading = Reading {
                id,
                ticket: Some(ticket),
                base: precopy.filter(holds).map(|laid| laid.base),
            };
            let data = data_size(&image, volume.record.size).doing("measure the image")?;
            Ok(Offer { record: volume.record.for_target(), data, reading })
        })
        .await
    }

    /// Offers a copy of a volume that may be in use, or the copy with this stamp if that is still
    /// there. Nothing is frozen: all that matters of the copy is that the volume can be compared
    /// with it later.
    pub async fn depart_ahead(self: &Arc<Self>, id: ImageId, stamp: Option<u64>) -> Result<Offer> {
        let lock = self.locks.take(id)?;
        self.on_pool(Place::HomeOf(id), move |node, pool| {
            let base = pool.base_of(id);
            let record = pool.record(id)?.ok_or(Error::NotFound(id))?;
            let _base_lock = node.locks.take(base)?;
            let mut lock = Some(lock);
            let stamp = match stamp_of_base(pool, id)? {
                Some(kept) if Some(kept) == stamp => kept,
                _ => {
                    let stamp = random_stamp();
                    pool.delete(base)?;
                    let copy = Record {
                        transient: true,
                        move_state: Some(MoveState::Base { stamp }),
                        ..record.copy(base, record.name.clone())
                    };
                    // A copy that takes long must not keep the volume's pod from ending.
                    let capture =
                        Capture::prepare(Volume { node, pool, record: record.clone() }, copy)?;
                    capture.take_as_it_comes(|| lock = None)?.finish()?;
                    stamp
                }
            };
            let (base, image) = pool.open_to_read(base)?.ok_or(Error::NotFound(base))?;
            let data = data_size(&image, base.size).doing("measure the copy")?;
            let reading = Reading { id, ticket: None, base: Some(stamp) };
            Ok(Offer { record: Record { size: base.size, ..record.for_target() }, data, reading })
        })
        .await
    }

    /// The step that decides a move. From here on this copy can never be attached.
    pub async fn hand_over(self: &Arc<Self>, id: ImageId, ticket: u64, to: PoolId) -> Result<()> {
        self.with_image_lock(Place::HomeOf(id), id, move |_, pool| match pool.copy_record(id)? {
            Some(record) if record.move_state == Some(MoveState::HandedOver { ticket, to }) => {
                Ok(())
            }
            Some(record) if record.move_state == Some(MoveState::Leaving { ticket }) => {
                Ok(pool.hand_over(&record, ticket, to)?)
            }
            _ => Err(Error::MoveCalledOff),
        })
        .await
    }

    /// Makes sure that this ticket is not handed over from now on. Returns where it went, if it
    /// already was.
    pub async fn call_off(
        self: &Arc<Self>,
        pool: PoolId,
        id: ImageId,
        ticket: Option<u64>,
        base: Option<u64>,
    ) -> Result<Option<PoolId>> {
        self.with_image_lock(Place::Pool(pool), id, move |node, pool| {
            match pool
                .copy_record(id)?
                .filter(|record| ticket.is_some() && record.ticket() == ticket)
            {
                Some(Record { move_state: Some(MoveState::HandedOver { to, .. }), .. }) => {
                    return Ok(Some(to));
                }
                Some(record) if record.is_present() => Volume { node, pool, record }.stay()?,
                _ => {}
            }
            if base.is_some() && base == stamp_of_base(pool, id)? {
                node.drop_base(pool, id);
            }
            Ok(None)
        })
        .await
    }

    /// What cannot be removed now is swept up later.
    pub(in crate::node) fn drop_base(&self, pool: &Pool, id: ImageId) {
        let base = pool.base_of(id);
        if pool.has(base)
            && let Err(error) = self.locks.take(base).and_then(|_lock| Ok(pool.delete(base)?))
        {
            tracing::warn!(%error, "the copy that was sent ahead stays for now");
        }
    }
}

impl Volume<'_> {
    /// Tears up the ticket of a move, before the image may change.
    pub(in crate::node) fn stay(&mut self) -> Result<()> {
        self.update(|record| record.move_state = None)
    }
}
