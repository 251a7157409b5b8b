//! An image on its way from one pool to another. It keeps its id, and at most one copy is ever
//! present.
//!
//! The source issues a ticket, and tears it up if the image may be written again. The target fills
//! a draft for that ticket. The source's record that it has handed the ticket over is the one step
//! that decides: only after it does the draft become the image, and only after that does the
//! source's copy go.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::books::Transit;
use super::{ImageId, Key, Kind, Part, Pool, PoolId, Record, Result};
use crate::failpoint;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum MoveState {
    /// The image has not changed since this ticket was issued.
    Leaving {
        ticket: u64,
    },
    HandedOver {
        ticket: u64,
        to: PoolId,
    },
    Arriving(Arrival),
    /// This snapshot is what was sent ahead of its volume. The stamp tells it from an earlier one.
    Base {
        stamp: u64,
    },
}

/// With neither ticket nor base, it only keeps room.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Arrival {
    pub from: PoolId,
    pub ticket: Option<u64>,
    /// The stamp of the copy that is sent ahead. With a ticket, only what differs from that copy
    /// follows.
    pub base: Option<u64>,
}

impl Record {
    pub fn arrival(&self) -> Option<Arrival> {
        if let Some(MoveState::Arriving(arrival)) = self.move_state { Some(arrival) } else { None }
    }

    pub fn ticket(&self) -> Option<u64> {
        match self.move_state? {
            MoveState::Leaving { ticket } | MoveState::HandedOver { ticket, .. } => Some(ticket),
            MoveState::Arriving(arrival) => arrival.ticket,
            MoveState::Base { .. } => None,
        }
    }

    pub fn handed_to(&self) -> Option<PoolId> {
        if let Some(MoveState::HandedOver { to, .. }) = self.move_state { Some(to) } else { None }
    }

    /// Whether a draft has all that was to be sent, durably.
    pub fn is_filled(&self) -> bool {
        self.progress == Some(self.size)
    }

    /// Whether its source may have handed over to this copy, so that only the source can say if it
    /// may go.
    pub fn may_be_handed_to(&self) -> bool {
        self.arrival().is_some_and(|arrival| arrival.ticket.is_some()) && self.is_filled()
    }

    pub(super) fn transit(&self) -> Option<Transit> {
        match self.move_state? {
            MoveState::Arriving(Arrival { base: Some(_), .. }) => Some(Transit::Ahead),
            MoveState::Arriving(_) | MoveState::HandedOver { .. } => Some(Transit::Passing),
            MoveState::Leaving { .. } | MoveState::Base { .. } => None,
        }
    }

    pub fn is_in_transit(&self) -> bool {
        self.transit().is_some()
    }
}

/// The images of a pool that the controller could not find, or finish with, by their ids alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MovedImages {
    /// Present here, and made elsewhere.
    pub moved_in: Vec<ImageId>,
    /// Arriving or handed over.
    pub in_transit: Vec<ImageId>,
    /// Those of them that an operator has sent ahead.
    pub ahead: Vec<ImageId>,
    /// Made here, and moved elsewhere.
    pub departed: Vec<ImageId>,
}

impl Pool {
    /// This does no I/O.
    pub fn moved_images(&self) -> MovedImages {
        let mut found = MovedImages::default();
        for (id, terms) in self.ledger.moved_images() {
            if terms.transit.is_some() { &mut found.in_transit } else { &mut found.moved_in }
                .push(id);
            found.ahead.extend((terms.transit == Some(Transit::Ahead)).then_some(id));
        }
        found.departed = self.departed.lock().iter().copied().filter(|id| !self.has(*id)).collect();
        found
    }

    pub(super) fn recall_departure(&self, id: ImageId) -> Result<()> {
        if !self.is_shared() && self.directory.has(id, Part::Left)? {
            self.departed.lock().insert(id);
        }
        Ok(())
    }

    /// The id of the snapshot that is sent ahead of a volume in this pool.
    pub fn base_of(&self, id: ImageId) -> ImageId {
        ImageId {
            kind: Kind::Snapshot,
            pool: self.id(),
            key: Key::of(&format!("\u{1}ahead of {id}")),
        }
    }

    /// The record of whatever copy this pool has, present or in transit.
    pub fn copy_record(&self, id: ImageId) -> Result<Option<Record>> {
        self.retry_recovery(id)?;
        Ok(super::stored_record(&self.directory, id)?
            .filter(|record| record.is_present() || !record.deleted && record.is_in_transit()))
    }

    /// For how long the record has not changed.
    pub fn idle_time(&self, id: ImageId) -> Result<Duration> {
        let record = self.directory.metadata(id, Part::Record)?;
        Ok(record.and_then(|file| file.modified().ok()?.elapsed().ok()).unwrap_or_default())
    }

    /// Whether an image that is not here may be in another pool.
    pub fn may_be_elsewhere(&self, id: ImageId) -> Result<bool> {
        Ok(id.pool != self.id() || !self.is_shared() && self.directory.has(id, Part::Left)?)
    }

    pub fn hand_over(&self, record: &Record, ticket: u64, to: PoolId) -> Result<()> {
        // The pool that an id names must never take the image for deleted.
        if record.id.pool == self.id() {
            self.directory.create(record.id, Part::Left)?;
            self.departed.lock().insert(record.id);
            self.directory.sync()?;
            failpoint::reached("departure.marked");
        }
        let record =
            Record { move_state: Some(MoveState::HandedOver { ticket, to }), ..record.clone() };
        // It may have landed all the same, and the books must then say so.
        self.commit(&record).inspect_err(|_| self.recover_before_next_use(record.id))?;
        self.ledger.enter(&record);
        Ok(())
    }

    /// For an image that has come back, or is known to exist nowhere.
    pub fn forget_departure(&self, id: ImageId) -> Result<()> {
        if !self.is_shared() {
            self.directory.remove(id, Part::Left)?;
            self.departed.lock().remove(&id);
        }
        Ok(())
    }
}
