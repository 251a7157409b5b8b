//! Who was promised what. Pools on one filesystem draw on the same space, so they share the books.
//!
//! Free space alone says too little: a thick image may own fewer blocks than its size, while it is
//! being made, while it shares blocks with a copy, or on a filesystem that cannot reserve. The
//! difference is debt, and is not offered again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::{Directory, ImageId, Part, PoolId, Provisioning};
use crate::block::extents;

/// The books of every filesystem that holds a pool, by device number or btrfs id.
#[derive(Default)]
pub struct Disks(pub(super) Mutex<HashMap<u128, Arc<Disk>>>);

#[derive(Default)]
pub(super) struct Disk {
    /// Never held across I/O.
    pub books: Mutex<Books>,
    /// Makes checking and promising one step.
    pub admission: Mutex<()>,
    /// Shared while allocating. Half-allocated images count twice, so a refusal waits for them.
    pub allocating: RwLock<()>,
    /// How many deleted images are still giving their blocks back.
    pub freeing: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Books {
    pub promises: BTreeMap<ImageId, Promise>,
    /// Those that are in transit, or in another pool than their ids name.
    pub travellers: BTreeSet<ImageId>,
    pub totals: Totals,
    pub measured: Option<Instant>,
}

#[derive(Clone)]
pub(super) struct Promise {
    pub pool: PoolId,
    pub directory: Arc<Directory>,
    pub terms: Terms,
    /// The blocks that the image has to itself.
    pub owned: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Terms {
    pub provisioning: Provisioning,
    pub size: u64,
    /// What a draft is about to take, even if it is thin.
    pub pending: u64,
    pub shares: bool,
    pub is_temporary: bool,
    /// Nothing moves into or out of a shared pool.
    #[serde(skip)]
    pub transit: Option<Transit>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transit {
    Passing,
    Ahead,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub thick_debt: i128,
    /// The part of that which is owed for shared blocks, and so cannot be allocated in advance.
    pub shared_debt: i128,
    pub thin_promised: i128,
    pub thin_owned: i128,
}

impl Disk {
    /// Looks again at the images that may have gained blocks since they were booked.
    pub fn measure(&self) {
        let mut books = self.books.lock();
        books.measured = Some(Instant::now());
        let may_change = |promise: &Promise| promise.debt() > 0 || promise.terms.provisioning == Provisioning::Thin;
        let unsettled = books.promises.iter().filter(|(_, promise)| may_change(promise));
        let unsettled: Vec<_> = unsettled.map(|(id, promise)| (*id, promise.clone())).collect();
        drop(books);
        for (id, before) in unsettled {
            let after = before.clone().measured(id);
            let mut books = self.books.lock();
            if books.promises.get(&id).is_some_and(|now| (now.terms, now.owned) == (before.terms, before.owned)) {
                books.set(id, Some(after));
            }
        }
    }
}

impl Books {
    pub fn set(&mut self, id: ImageId, promise: Option<Promise>) {
        self.travellers.remove(&id);
        self.travellers
            .extend(promise.iter().filter(|new| new.pool != id.pool || new.terms.transit.is_some()).map(|_| id));
        let old = match promise.clone() {
            Some(promise) => self.promises.insert(id, promise),
            None => self.promises.remove(&id),
        };
        for (sign, promise) in [(-1, old), (1, promise)] {
            let Some(promise @ Promise { terms, owned, .. }) = promise.as_ref() else { continue };
            self.totals.thick_debt += sign * i128::from(promise.debt());
            if terms.shares && terms.size > 0 && terms.provisioning == Provisioning::Thick {
                self.totals.shared_debt += sign * i128::from(promise.debt());
            }
            if terms.provisioning == Provisioning::Thin {
                self.totals.thin_promised += sign * i128::from(terms.size);
                self.totals.thin_owned += sign * i128::from(terms.size.min(*owned));
            }
        }
    }
}

impl Promise {
    pub fn debt(&self) -> u64 {
        let Terms { provisioning, size, pending, .. } = self.terms;
        let outright = if provisioning == Provisioning::Thick { size } else { 0 };
        outright.max(pending).saturating_sub(self.owned)
    }

    /// Blocks that cannot be told to be the image's own do not count.
    pub fn measured(self, id: ImageId) -> Self {
        let owned = |file: File| match self.terms.shares {
            true => extents::total(&file, |extent| !extent.is_shared).ok(),
            false if self.directory.hides_holes.load(Ordering::Relaxed) => None,
            false => file.metadata().ok().map(|metadata| metadata.blocks() * 512),
        };
        let file = || {
            [Part::Draft, Part::Image].iter().find_map(|part| self.directory.file(id, *part, OFlags::RDONLY).ok()?)
        };
        let is_owed_anything = self.terms.size.max(self.terms.pending) > 0;
        Self { owned: is_owed_anything.then(file).flatten().and_then(owned).unwrap_or(0), ..self }
    }
}
