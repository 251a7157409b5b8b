//! How much room a pool has, and the admission of what asks for it.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::accounts::Accounts;
use super::books::{Disk, Disks, Promise, Terms, Totals};
use super::{Directory, Error, ImageId, Kind, PoolId, Provisioning, Record, Result, Settings};
use crate::block::btrfs;
use crate::os::{Context, patiently};
use crate::quantity::{Bytes, MIB};

/// Old measurements only ever understate the room, so reports may use them for this long.
const MEASUREMENTS_LAST: Duration = Duration::from_secs(5);

/// Space that volumes leave free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reserve {
    Bytes(u64),
    Percent(f64),
}

impl FromStr for Reserve {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%') {
            Some(percent) => match percent.trim().parse() {
                Ok(percent) if (0.0..100.0).contains(&percent) => Ok(Self::Percent(percent)),
                _ => Err(format!("{text:?} is not a percentage from 0 to below 100")),
            },
            None => text.parse().map(|Bytes(bytes)| Self::Bytes(bytes)).map_err(|error| error.to_string()),
        }
    }
}

/// What new volumes could still have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub thick: u64,
    pub thin: u64,
    /// The limit for any one volume.
    pub largest: u64,
}

impl Room {
    pub fn of(self, provisioning: Provisioning) -> u64 {
        match provisioning {
            Provisioning::Thick => self.thick,
            Provisioning::Thin => self.thin,
        }
    }

    pub(super) fn at_most(self, largest: u64) -> Self {
        Self { largest, ..self }
    }
}

/// A pool's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Space {
    /// These two are the filesystem's.
    pub size: u64,
    pub used: u64,
    /// Set aside for thick volumes.
    pub reserved: u64,
    pub thin_promised: u64,
    /// What a new thick volume could have.
    pub room: u64,
}

/// One pool's view of its filesystem's books.
pub(super) struct Ledger {
    pub disk: Arc<Disk>,
    /// Set if the pool is shared.
    pub accounts: Option<Accounts>,
    pool: PoolId,
    directory: Arc<Directory>,
    settings: Settings,
}

impl Ledger {
    pub fn new(disks: &Disks, pool: PoolId, directory: Arc<Directory>, settings: &Settings) -> Result<Self> {
        let device = directory.handle.metadata().doing("inspect the pool")?.dev();
        // Each btrfs subvolume has a device number of its own.
        let device = btrfs::id_of(&directory.handle).unwrap_or(device.into());
        let accounts = settings.sharing.as_ref().map(|_| Accounts::open(&settings.path)).transpose()?;
        Ok(Self {
            disk: Arc::clone(disks.0.lock().entry(device).or_default()),
            accounts,
            pool,
            directory,
            settings: settings.clone(),
        })
    }

    fn is_own(&self, promise: &Promise) -> bool {
        Arc::ptr_eq(&promise.directory, &self.directory)
    }

    pub fn has(&self, id: ImageId) -> bool {
        self.disk.books.lock().promises.get(&id).is_some_and(|promise| self.is_own(promise))
    }

    pub fn ids(&self, kind: Kind, after: Option<ImageId>, most: usize) -> Vec<ImageId> {
        let books = self.disk.books.lock();
        let following =
            books.promises.range((Bound::Excluded(after.unwrap_or(ImageId::lowest(kind))), Bound::Unbounded));
        let own = following.take_while(|(id, _)| id.kind == kind).filter(|(_, promise)| self.is_own(promise));
        own.map(|(id, _)| *id).take(most).collect()
    }

    /// Those of every image in this pool.
    pub fn terms(&self) -> BTreeMap<ImageId, Terms> {
        self.terms_where(|_, _| true)
    }

    pub fn terms_where(&self, is_wanted: impl Fn(ImageId, &Terms) -> bool) -> BTreeMap<ImageId, Terms> {
        let books = self.disk.books.lock();
        let wanted =
            books.promises.iter().filter(|(id, promise)| self.is_own(promise) && is_wanted(**id, &promise.terms));
        wanted.map(|(id, promise)| (*id, promise.terms)).collect()
    }

    pub fn travellers(&self) -> Vec<(ImageId, Terms)> {
        let books = self.disk.books.lock();
        let promises = books.travellers.iter().map(|id| (id, &books.promises[id]));
        promises.filter(|(_, promise)| self.is_own(promise)).map(|(id, promise)| (*id, promise.terms)).collect()
    }

    fn booked(&self, id: ImageId) -> Option<Promise> {
        self.disk.books.lock().promises.get(&id).cloned()
    }

    pub fn owned_by(&self, id: ImageId) -> u64 {
        self.booked(id).map_or(0, |promise| promise.owned)
    }

    pub fn agrees_with(&self, record: &Record) -> bool {
        self.booked(record.id).is_some_and(|booked| booked.terms == self.promise(record).terms)
    }

    pub fn mark_temporary(&self, id: ImageId) {
        self.disk.books.lock().promises.entry(id).and_modify(|promise| promise.terms.is_temporary = true);
    }

    pub fn shares_disk_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.disk, &other.disk)
    }

    /// The real space that stands behind so many thin bytes.
    pub fn thin_share_of(&self, bytes: u64) -> u64 {
        scale(bytes.into(), 1.0 / self.settings.overcommit).try_into().unwrap_or(bytes)
    }

    pub fn nothing(&self) -> Promise {
        Promise { pool: self.pool, directory: Arc::clone(&self.directory), terms: Terms::default(), owned: 0 }
    }

    /// An image that is never written is owed nothing.
    fn promise(&self, record: &Record) -> Promise {
        let is_temporary = record.is_unlisted() || record.progress.is_some();
        let mut terms = Terms { shares: record.shares, is_temporary, transit: record.transit(), ..Terms::default() };
        if !record.is_sealed() {
            (terms.provisioning, terms.size) = (record.layout.provisioning, record.size);
        }
        Promise { terms, ..self.nothing() }
    }

    /// Books an image that exists, as it now is on disk.
    pub fn enter(&self, record: &Record) {
        self.settle(record.id, Some(self.promise(record).measured(record.id)));
    }

    /// Books an image whose record cannot be read, so that it is still listed.
    pub fn enter_unreadable(&self, id: ImageId) {
        self.settle(id, self.booked(id).or_else(|| Some(self.nothing())));
    }

    pub fn forget(&self, id: ImageId) {
        // Others may now have its blocks to themselves.
        if self.booked(id).is_some_and(|promise| promise.terms.shares) {
            self.disk.books.lock().measured = None;
        }
        self.settle(id, None);
    }

    /// Books a fact. If other nodes cannot be told, they go on counting what was promised before, which is no less.
    fn settle(&self, id: ImageId, promise: Option<Promise>) {
        let is_news = || self.booked(id).map(|booked| booked.terms) != promise.as_ref().map(|promise| promise.terms);
        if self.accounts.is_some()
            && is_news()
            && let Err(error) = self.book(id, || Ok(promise.clone()))
        {
            tracing::warn!(%error, "the pool's books are behind until the next sweep");
        }
        self.disk.books.lock().set(id, promise);
    }

    /// Frees the blocks of unlinked files, which takes as long as they are fragmented, off the caller's path.
    pub fn free_in_background(&self, files: Vec<File>) {
        if files.is_empty() {
            return;
        }
        let disk = Arc::clone(&self.disk);
        disk.freeing.fetch_add(1, Ordering::SeqCst);
        std::thread::spawn(move || {
            // After a close XFS would free them at some later time. A file with a link left is someone's backup.
            let unlinked = files.into_iter().filter(|file| file.metadata().is_ok_and(|file| file.nlink() == 0));
            unlinked.for_each(|file| _ = file.set_len(0));
            disk.freeing.fetch_sub(1, Ordering::SeqCst);
        });
    }

    fn await_freeing(&self) {
        _ = patiently(|| Ok::<_, Error>((self.disk.freeing.load(Ordering::SeqCst) == 0).then_some(())));
    }

    /// Promises `record` its size and `pending` bytes of data, counting what it was promised before.
    pub fn admit(&self, record: &Record, pending: u64) -> Result<()> {
        let mut promise = self.promise(record);
        promise.terms.pending = pending;
        // Should this node die before it has entered the image, another one's sweep has to find the promise.
        promise.terms.is_temporary |= self.accounts.is_some();
        self.with_fresh_figures(|| self.book(record.id, || self.judge(record.id, promise.clone()).map(Some)))
    }

    /// Fails if the disk could not pay all its debts, even from the reserve.
    pub fn check_solvent(&self) -> Result<()> {
        self.with_fresh_figures(|| {
            let (totals, free, _) = self.figures()?;
            let thin_debt = if totals.shared_debt > 0 { totals.thin_promised - totals.thin_owned } else { 0 };
            let [wanted, room] =
                [totals.thick_debt + thin_debt, free].map(|bytes| bytes.try_into().unwrap_or_default());
            if wanted > room { Err(self.full(wanted, room)) } else { Ok(()) }
        })
    }

    pub fn needs_space(&self, id: ImageId) -> bool {
        self.booked(id).is_some_and(|promise| promise.owned < promise.terms.size)
    }

    /// Fails if the reserve has been eaten into, by more than records and block maps could account for.
    pub fn check_reserve(&self) -> Result<()> {
        self.with_fresh_figures(|| {
            let (totals, free, reserve) = self.figures()?;
            match u64::try_from(totals.thick_debt + (reserve - reserve / 16).max(1 << 16) - free) {
                Ok(short @ 1..) => Err(Error::Overdrawn { pool: self.settings.name.clone(), short }),
                _ => Ok(()),
            }
        })
    }

    /// The books may understate the room. So before a refusal, they are brought up to date.
    fn with_fresh_figures(&self, check: impl Fn() -> Result<()>) -> Result<()> {
        check().or_else(|_| {
            self.await_freeing();
            let _alone = self.disk.allocating.write();
            self.disk.measure();
            check()
        })
    }

    pub fn while_allocating<T>(&self, allocate: impl FnOnce() -> T) -> T {
        let _allocating = self.disk.allocating.read();
        allocate()
    }

    fn full(&self, wanted: u64, room: u64) -> Error {
        Error::Full { pool: self.settings.name.clone(), wanted, room }
    }

    fn judge(&self, id: ImageId, promise: Promise) -> Result<Promise> {
        let before = self.booked(id).unwrap_or_else(|| self.nothing());
        let (promise, room) = (Promise { owned: before.owned, ..promise }, self.booked_room()?);
        let is_thin = promise.terms.provisioning == Provisioning::Thin;
        let more_thin = if is_thin { promise.terms.size.saturating_sub(before.terms.size) } else { 0 };
        for (wanted, room) in [(more_thin, room.thin), (promise.debt().saturating_sub(before.debt()), room.thick)] {
            if wanted > room {
                return Err(self.full(wanted, room));
            }
        }
        Ok(promise)
    }

    /// If the books show room for `enough`, that is the answer, and nothing is waited for or measured.
    pub fn room(&self, enough: Option<u64>) -> Result<Room> {
        self.catch_up()?;
        let booked = self.booked_room()?;
        if enough.is_some_and(|enough| booked.thick.min(booked.thin) >= enough) {
            return Ok(booked);
        }
        self.await_freeing();
        if self.disk.books.lock().measured.is_none_or(|then| then.elapsed() > MEASUREMENTS_LAST) {
            self.disk.measure();
        }
        self.booked_room()
    }

    pub fn space(&self) -> Result<Space> {
        // A pool that is read-only has no room, and figures all the same.
        let (room, terms) = (self.room(None).unwrap_or_default().thick, self.terms());
        let disk = rustix::fs::fstatvfs(&self.directory.handle).doing("read the pool's free space")?;
        let promised = |how| terms.values().filter(|terms| terms.provisioning == how).map(|terms| terms.size).sum();
        Ok(Space {
            size: disk.f_blocks * disk.f_frsize,
            used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            reserved: promised(Provisioning::Thick),
            thin_promised: promised(Provisioning::Thin),
            room,
        })
    }

    /// The books' totals, the free space and the reserve.
    fn figures(&self) -> Result<(Totals, i128, i128)> {
        // Debts are read before free space, so an allocation in between counts twice and not never.
        let totals = self.disk.books.lock().totals;
        let disk = rustix::fs::fstatvfs(&self.directory.handle).doing("read the pool's free space")?;
        if disk.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY) {
            return Err(rustix::io::Errno::ROFS).doing(format_args!("write to pool {:?}", self.settings.name))?;
        }
        let bytes = |blocks: u64| i128::from(blocks) * i128::from(disk.f_frsize);
        let reserve = match self.settings.reserve {
            Reserve::Bytes(bytes) => bytes.into(),
            Reserve::Percent(percent) => scale(bytes(disk.f_blocks), percent / 100.0),
        };
        Ok((totals, bytes(disk.f_bavail), reserve))
    }

    fn booked_room(&self) -> Result<Room> {
        let (totals, free, reserve) = self.figures()?;
        let unpromised = free - reserve - totals.thick_debt;

        // Thin volumes may be promised `overcommit` times what they have or could get.
        // But not while they could use up space that a thick volume needs to rewrite itself.
        let overcommit = if totals.shared_debt > 0 { 1.0 } else { self.settings.overcommit };
        let thin_debt = (scale(totals.thin_promised, 1.0 / overcommit) - totals.thin_owned).max(0);
        let thin = match unpromised {
            ..=0 => 0,
            _ => scale(unpromised + totals.thin_owned, overcommit) - totals.thin_promised,
        };
        let whole = |bytes: i128| u64::try_from(bytes.clamp(0, i64::MAX.into())).unwrap_or_default() / MIB * MIB;
        Ok(Room { thick: whole(unpromised - thin_debt), thin: whole(thin), largest: 0 })
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        let (own, mut books) = (self.terms(), self.disk.books.lock());
        own.into_keys().for_each(|id| books.set(id, None));
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a fraction of a byte does not matter")]
fn scale(bytes: i128, factor: f64) -> i128 {
    (bytes as f64 * factor) as i128
}
