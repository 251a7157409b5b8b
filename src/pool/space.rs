//! Who was promised what. Pools on one filesystem draw on the same space, so they share the books.
//!
//! Free space alone says too little: a thick image may own fewer blocks than its size, while it is
//! being made or on a filesystem that cannot reserve. The difference is debt, and is not offered again.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};

use super::{Directory, Error, ImageId, Kind, Part, Provisioning, Record, Result, Settings};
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

/// The books of every filesystem that holds a pool, by device number.
#[derive(Default)]
pub struct Disks(Mutex<HashMap<u64, Arc<Disk>>>);

#[derive(Default)]
struct Disk {
    /// Never held across I/O.
    books: Mutex<Books>,
    /// Makes checking and promising one step.
    admission: Mutex<()>,
    /// Shared while allocating. Half-allocated images count twice, so a refusal waits for them.
    allocating: RwLock<()>,
    /// How many deleted images are still giving their blocks back.
    freeing: AtomicUsize,
}

#[derive(Default)]
struct Books {
    promises: BTreeMap<ImageId, Promise>,
    totals: Totals,
    measured: Option<Instant>,
}

#[derive(Clone)]
struct Promise {
    directory: Arc<Directory>,
    provisioning: Provisioning,
    size: u64,
    /// The part of `size` that has blocks.
    owned: u64,
}

#[derive(Clone, Copy, Default)]
struct Totals {
    thick_debt: i128,
    thin_promised: i128,
    thin_owned: i128,
}

impl Books {
    fn set(&mut self, id: ImageId, promise: Option<Promise>) {
        let old = match promise.clone() {
            Some(promise) => self.promises.insert(id, promise),
            None => self.promises.remove(&id),
        };
        for (sign, promise) in [(-1, old), (1, promise)] {
            let Some(Promise { provisioning, size, owned, .. }) = promise else { continue };
            let (size, owned) = (sign * i128::from(size), sign * i128::from(owned));
            match provisioning {
                Provisioning::Thick => self.totals.thick_debt += size - owned,
                Provisioning::Thin => {
                    self.totals.thin_promised += size;
                    self.totals.thin_owned += owned;
                }
            }
        }
    }
}

impl Promise {
    fn measured(mut self, id: ImageId) -> Self {
        let metadata = [Part::Draft, Part::Image].iter().find_map(|part| self.directory.metadata(id, *part).ok()?);
        self.owned = metadata.map_or(0, |metadata| metadata.blocks() * 512).min(self.size);
        self
    }
}

/// One pool's view of its filesystem's books.
pub(super) struct Ledger {
    disk: Arc<Disk>,
    directory: Arc<Directory>,
    settings: Settings,
}

impl Ledger {
    pub fn new(disks: &Disks, directory: Arc<Directory>, settings: &Settings) -> Result<Self> {
        let device = directory.handle.metadata().doing("inspect the pool")?.dev();
        Ok(Self { disk: Arc::clone(disks.0.lock().entry(device).or_default()), directory, settings: settings.clone() })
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

    fn promise(&self, provisioning: Provisioning, size: u64) -> Promise {
        Promise { directory: Arc::clone(&self.directory), provisioning, size, owned: 0 }
    }

    /// Books an image that exists, as it now is on disk.
    pub fn enter(&self, record: &Record) {
        let promise = self.promise(record.layout.provisioning, record.size).measured(record.id);
        self.disk.books.lock().set(record.id, Some(promise));
    }

    /// Books an image whose record cannot be read, so that it is still listed.
    pub fn enter_unreadable(&self, id: ImageId) {
        self.disk.books.lock().set(id, Some(self.promise(Provisioning::Thick, 0)));
    }

    pub fn forget(&self, id: ImageId) {
        self.disk.books.lock().set(id, None);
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

    /// Promises `record` its size, or what it lacks of it, and then has `allocate` take the space.
    /// If that fails the promise stands until the caller has cleaned up.
    pub fn admit(&self, record: &Record, allocate: impl FnOnce() -> Result<()>) -> Result<()> {
        let _allocating = {
            let hopeful = self.disk.allocating.read();
            if self.try_promise(record).is_ok() {
                hopeful
            } else {
                drop(hopeful);
                self.await_freeing();
                let alone = self.disk.allocating.write();
                self.measure();
                self.try_promise(record)?;
                parking_lot::RwLockWriteGuard::downgrade(alone)
            }
        };
        allocate()?;
        self.enter(record);
        Ok(())
    }

    fn try_promise(&self, record: &Record) -> Result<()> {
        let _admission = self.disk.admission.lock();
        let before = self.disk.books.lock().promises.get(&record.id).cloned();
        let (had, owned) = before.map_or((0, 0), |promise| (promise.size, promise.owned));
        let provisioning = record.layout.provisioning;
        let (wanted, room) = (record.size.saturating_sub(had), self.booked_room()?.of(provisioning));
        if wanted > room {
            return Err(Error::Full { pool: self.settings.name.clone(), wanted, room });
        }
        let promise = Promise { owned: owned.min(record.size), ..self.promise(provisioning, record.size) };
        self.disk.books.lock().set(record.id, Some(promise));
        Ok(())
    }

    pub fn room(&self) -> Result<Room> {
        self.await_freeing();
        if self.disk.books.lock().measured.is_none_or(|then| then.elapsed() > MEASUREMENTS_LAST) {
            self.measure();
        }
        self.booked_room()
    }

    /// Looks again at the images that may have gained blocks since they were booked.
    fn measure(&self) {
        let mut books = self.disk.books.lock();
        books.measured = Some(Instant::now());
        let may_change = |promise: &Promise| promise.owned < promise.size || promise.provisioning == Provisioning::Thin;
        let unsettled = books.promises.iter().filter(|(_, promise)| may_change(promise));
        let unsettled: Vec<_> = unsettled.map(|(id, promise)| (*id, promise.clone())).collect();
        drop(books);
        for (id, before) in unsettled {
            let after = before.clone().measured(id);
            let mut books = self.disk.books.lock();
            if books.promises.get(&id).is_some_and(|now| (now.size, now.owned) == (before.size, before.owned)) {
                books.set(id, Some(after));
            }
        }
    }

    fn booked_room(&self) -> Result<Room> {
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
        let unpromised = bytes(disk.f_bavail) - reserve - totals.thick_debt;

        // Thin volumes may be promised `overcommit` times what they have or could get.
        let overcommit = self.settings.overcommit;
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
        let mut books = self.disk.books.lock();
        let own: Vec<_> =
            books.promises.iter().filter(|(_, promise)| self.is_own(promise)).map(|(id, _)| *id).collect();
        own.into_iter().for_each(|id| books.set(id, None));
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a fraction of a byte does not matter")]
fn scale(bytes: i128, factor: f64) -> i128 {
    (bytes as f64 * factor) as i128
}
