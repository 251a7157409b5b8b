//! One pool's entries in the books of its filesystem.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::accounts::Accounts;
use super::books::{Promise, Terms, Usage};
use super::disk::{Disk, Disks};
use super::{Directory, ImageId, Kind, PoolId, Provisioning, Record, Result, Settings};
use crate::block::btrfs;
use crate::os::Context;

/// One pool's view of its filesystem's books.
pub(super) struct Ledger {
    pub disk: Arc<Disk>,
    /// Set if the pool is shared.
    pub accounts: Option<Accounts>,
    pool: PoolId,
    pub directory: Arc<Directory>,
    pub settings: Settings,
}

impl Ledger {
    pub fn new(
        disks: &Disks,
        pool: PoolId,
        directory: Arc<Directory>,
        settings: &Settings,
    ) -> Result<Self> {
        let device = directory.handle.metadata().doing("inspect the pool")?.dev();
        // Each btrfs subvolume has a device number of its own.
        let device = btrfs::id_of(&directory.handle).unwrap_or(device.into());
        let accounts =
            settings.sharing.as_ref().map(|_| Accounts::open(&settings.path)).transpose()?;
        Ok(Self { disk: disks.get(device), accounts, pool, directory, settings: settings.clone() })
    }

    fn is_own(&self, promise: &Promise) -> bool {
        Arc::ptr_eq(&promise.directory, &self.directory)
    }

    pub fn has(&self, id: ImageId) -> bool {
        self.disk.books.lock().promises.get(&id).is_some_and(|promise| self.is_own(promise))
    }

    pub fn ids(&self, kind: Kind, after: Option<ImageId>, most: usize) -> Vec<ImageId> {
        let books = self.disk.books.lock();
        let following = books
            .promises
            .range((Bound::Excluded(after.unwrap_or(ImageId::lowest(kind))), Bound::Unbounded));
        let own = following
            .take_while(|(id, _)| id.kind == kind)
            .filter(|(_, promise)| self.is_own(promise));
        own.map(|(id, _)| *id).take(most).collect()
    }

    /// Those of every image in this pool.
    pub fn terms(&self) -> BTreeMap<ImageId, Terms> {
        self.terms_where(|_, _| true)
    }

    pub fn terms_where(
        &self,
        is_wanted: impl Fn(ImageId, &Terms) -> bool,
    ) -> BTreeMap<ImageId, Terms> {
        let books = self.disk.books.lock();
        let wanted = books
            .promises
            .iter()
            .filter(|(id, promise)| self.is_own(promise) && is_wanted(**id, &promise.terms));
        wanted.map(|(id, promise)| (*id, promise.terms)).collect()
    }

    pub fn moved_images(&self) -> Vec<(ImageId, Terms)> {
        let books = self.disk.books.lock();
        let promises = books.moved_images.iter().map(|id| (id, &books.promises[id]));
        promises
            .filter(|(_, promise)| self.is_own(promise))
            .map(|(id, promise)| (*id, promise.terms))
            .collect()
    }

    pub fn booked(&self, id: ImageId) -> Option<Promise> {
        self.disk.books.lock().promises.get(&id).cloned()
    }

    pub fn owned_by(&self, id: ImageId) -> u64 {
        self.booked(id).map_or(0, |promise| promise.usage.data)
    }

    pub fn agrees_with(&self, record: &Record) -> bool {
        self.booked(record.id).is_some_and(|booked| booked.terms == self.promise(record).terms)
    }

    pub fn mark_temporary(&self, id: ImageId) {
        self.disk
            .books
            .lock()
            .promises
            .entry(id)
            .and_modify(|promise| promise.terms.is_temporary = true);
    }

    pub fn shares_disk_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.disk, &other.disk)
    }

    pub fn nothing(&self) -> Promise {
        Promise {
            pool: self.pool,
            directory: Arc::clone(&self.directory),
            terms: Terms::default(),
            usage: Usage::default(),
            is_being_allocated: false,
        }
    }

    /// An image that is never written is owed nothing.
    pub fn promise(&self, record: &Record) -> Promise {
        let is_temporary = record.is_unlisted() || record.progress.is_some();
        let mut terms = Terms {
            has_shared_blocks: record.has_shared_blocks,
            is_temporary,
            transit: record.transit(),
            ..Terms::default()
        };
        if record.is_sealed() {
            terms.sealed_size = record.size;
        } else {
            terms.provisioning = record.layout.provisioning;
            terms.size = record.size;
        }
        Promise { terms, ..self.nothing() }
    }

    /// Books an image that exists, as it now is on disk.
    pub fn enter(&self, record: &Record) {
        let measured = self.promise(record).measured(record.id);
        self.directory.update_free_space();
        self.settle(record.id, Some(measured));
    }

    /// The same, but leaves an image that takes long to measure to the next measurement. Until then
    /// it counts as having no blocks of its own.
    pub fn enter_unmeasured(&self, record: &Record) {
        let promise = self.promise(record);
        if promise.is_quick_to_measure() {
            return self.enter(record);
        }
        self.settle(record.id, Some(promise));
        self.disk.books.lock().measurement.outdate();
    }

    /// Books an image whose record cannot be read, so that it is still listed.
    pub fn enter_unreadable(&self, id: ImageId) {
        self.settle(id, self.booked(id).or_else(|| Some(self.nothing())));
    }

    pub fn forget(&self, id: ImageId) {
        let shared_blocks = self.may_share_blocks(id);
        self.settle(id, None);
        if shared_blocks {
            self.disk.note_copy_deleted();
        }
    }

    /// Books a fact. If other nodes cannot be told, they go on counting what was promised before,
    /// which is no less.
    fn settle(&self, id: ImageId, promise: Option<Promise>) {
        let is_news = || {
            self.booked(id).map(|booked| booked.terms)
                != promise.as_ref().map(|promise| promise.terms)
        };
        if self.accounts.is_some()
            && is_news()
            && let Err(error) = self.book(id, || Ok(promise.clone()))
        {
            tracing::warn!(%error, "the pool's books are behind until the next sweep");
        }
        self.disk.books.lock().set(id, promise);
        self.hold_room_for_maps();
    }

    /// Whether writing to the image may take new blocks. The books may say so wrongly until it is
    /// next measured.
    pub fn needs_space(&self, id: ImageId) -> bool {
        self.always_needs_space(id)
            || self.booked(id).is_some_and(|promise| promise.usage.data < promise.terms.size)
    }

    /// Whether that is so whatever blocks the image has. An image whose record cannot be read may
    /// be thin.
    pub fn always_needs_space(&self, id: ImageId) -> bool {
        let needs = |Promise { terms, .. }: Promise| {
            let is_unreserved =
                terms.provisioning == Provisioning::Thin || !self.directory.reserves();
            terms.length() == 0 || terms.size > 0 && is_unreserved
        };
        self.booked(id).is_some_and(needs)
    }

    /// Like [`Self::needs_space`], but measures the image if the answer depends on that.
    pub fn surely_needs_space(&self, id: ImageId) -> bool {
        if self.needs_space(id)
            && !self.always_needs_space(id)
            && let Some(promise) = self.booked(id)
        {
            self.disk.measure_one(id, promise);
        }
        self.needs_space(id)
    }

    pub fn may_share_blocks(&self, id: ImageId) -> bool {
        self.booked(id).is_some_and(|promise| promise.terms.has_shared_blocks)
    }

    pub fn while_allocating<T>(&self, allocate: impl FnOnce() -> T) -> T {
        let _allocating = self.disk.allocating.read();
        allocate()
    }

    pub fn hold_room_for_maps(&self) {
        self.disk.hold_room_for_maps(&self.directory, || self.unowed_bytes().unwrap_or_default());
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let own = self.terms();
        let mut books = self.disk.books.lock();
        own.into_keys().for_each(|id| books.set(id, None));
    }
}
