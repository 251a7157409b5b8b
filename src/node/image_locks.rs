//! One call at a time changes an image. Another is refused at once, and its caller tries again.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Error, Result};
use crate::pool::{ImageId, Key, Kind};

/// Locks are keyed by name, so that one also covers an image that is yet to be made.
#[derive(Clone, Default)]
pub struct ImageLocks(Arc<Mutex<HashMap<(Kind, Key), CancellationToken>>>);

pub(super) struct ImageLock {
    locks: ImageLocks,
    name: (Kind, Key),
    /// Is cancelled once another call has been refused because of this lock.
    pub wanted: CancellationToken,
}

impl ImageLocks {
    pub(super) fn take(&self, id: ImageId) -> Result<ImageLock> {
        self.take_or(id, CancellationToken::cancel)
    }

    /// For work that can wait as long as it has to, and so asks no holder to give way.
    pub(super) fn take_in_background(&self, id: ImageId) -> Result<ImageLock> {
        self.take_or(id, |_| {})
    }

    fn take_or(&self, id: ImageId, if_held: fn(&CancellationToken)) -> Result<ImageLock> {
        let name = (id.kind, id.key);
        match self.0.lock().entry(name) {
            Entry::Occupied(held) => {
                if_held(held.get());
                Err(Error::Busy(id.to_string()))
            }
            Entry::Vacant(free) => {
                let wanted = free.insert(CancellationToken::new()).clone();
                Ok(ImageLock { locks: self.clone(), name, wanted })
            }
        }
    }

    /// Fails if a call is working on an image of this name.
    pub fn check_free(&self, kind: Kind, key: Key) -> Result<()> {
        if self.0.lock().contains_key(&(kind, key)) {
            Err(Error::Busy(format!("the {kind} {key}")))
        } else {
            Ok(())
        }
    }
}

impl Drop for ImageLock {
    fn drop(&mut self) {
        self.locks.0.lock().remove(&self.name);
    }
}
