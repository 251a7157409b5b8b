//! What the pools on one filesystem have in common: the books, and the slow work that keeps them
//! true.
//!
//! Measuring and freeing take as long as images are fragmented. Both run in the background, and a
//! report waits for them only briefly before it answers from the books.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, RwLock};
use tokio::sync::watch;

use super::books::{Books, Promise};
use super::{Directory, ImageId};

/// How long after its start a deletion or a measurement may keep reports waiting.
const REPORT_WAITS_FOR_DELETION: Duration = Duration::from_millis(500);
const REPORT_WAITS_FOR_MEASUREMENT: Duration = Duration::from_secs(1);
/// How long a request that does not fit waits for deleted images to give their blocks back.
const ADMISSION_WAITS_FOR_DELETION: Duration = Duration::from_secs(10);
/// A measurement is followed by a rest this many times as long, so that large pools do not measure
/// all day.
const REST_FACTOR: u32 = 10;

/// Every filesystem that holds a pool, by device number or btrfs id.
#[derive(Default)]
pub struct Disks {
    all: Mutex<HashMap<u128, Arc<Disk>>>,
    copy_deleted: watch::Sender<()>,
}

impl Disks {
    pub(super) fn get(&self, device: u128) -> Arc<Disk> {
        let new = || Arc::new(Disk { copy_deleted: self.copy_deleted.clone(), ..Disk::default() });
        Arc::clone(self.all.lock().entry(device).or_insert_with(new))
    }

    /// Changes whenever an image that shared blocks has been deleted, on any of them.
    pub fn watch_deleted_copies(&self) -> watch::Receiver<()> {
        self.copy_deleted.subscribe()
    }
}

#[derive(Default)]
pub(super) struct Disk {
    /// Never held across I/O.
    pub books: Mutex<Books>,
    /// Makes checking and promising one step.
    pub admission: Mutex<()>,
    /// Shared while allocating. Half-allocated images count twice, so a refusal waits for them.
    pub allocating: RwLock<()>,
    /// Held while the xfs reserve is resized, which moves free space from one figure to another.
    resizing_reserve: RwLock<()>,
    background_work_ended: Condvar,
    copy_deleted: watch::Sender<()>,
}

#[derive(Default)]
pub(super) struct Measurement {
    running_since: Option<Instant>,
    /// When the last one ended, and how long it took.
    last: Option<(Instant, Duration)>,
    is_outdated: bool,
    /// The disk's free space when the last one began.
    pub free_at_start: Option<i128>,
}

impl Measurement {
    pub fn outdate(&mut self) {
        self.is_outdated = true;
    }

    fn is_due(&self, longest_age: Duration) -> bool {
        let is_old = |(ended, took): (Instant, Duration)| {
            ended.elapsed() >= longest_age.max(took * REST_FACTOR)
        };
        self.running_since.is_none() && (self.is_outdated || self.last.is_none_or(is_old))
    }
}

#[derive(Default)]
pub(super) struct Deletions {
    /// How many are still giving their blocks back.
    running: usize,
    last_started: Option<Instant>,
    /// How many images that shared blocks have been deleted.
    pub copies: u64,
}

impl Disk {
    /// Looks again at those of the `chosen` images that may have gained blocks since they were
    /// booked.
    pub fn measure(&self, chosen: impl Fn(&Promise) -> bool) {
        let books = self.books.lock();
        let unsettled = books
            .promises
            .iter()
            .filter(|(_, promise)| promise.may_gain_blocks() && chosen(promise));
        let unsettled: Vec<_> = unsettled.map(|(id, promise)| (*id, promise.clone())).collect();
        drop(books);
        for (id, promise) in unsettled {
            self.measure_one(id, promise);
        }
    }

    /// If another thread books the image meanwhile, neither figure is known to be the newer, so it
    /// looks again.
    pub fn measure_one(&self, id: ImageId, mut before: Promise) {
        loop {
            let after = before.clone().measured(id);
            // A debt may fall only once the free space shows what was taken for it.
            if after.usage.data > before.usage.data {
                after.directory.update_free_space();
            }
            let mut books = self.books.lock();
            match books.promises.get(&id) {
                Some(now) if now.terms != before.terms => return,
                Some(now) if now.usage != before.usage && now.usage != after.usage => {
                    before = now.clone()
                }
                Some(now) => {
                    let measured = Promise { usage: after.usage, ..now.clone() };
                    return books.set(id, Some(measured));
                }
                None => return,
            }
        }
    }

    /// Starts a measurement unless there is one of at most `longest_age`, and gives it a moment to
    /// end.
    pub fn refresh(self: &Arc<Self>, longest_age: Duration, free: i128) {
        self.await_deletions_briefly();
        let mut books = self.books.lock();
        if books.measurement.is_due(longest_age) {
            books.measurement.running_since = Some(Instant::now());
            let disk = Arc::clone(self);
            std::thread::spawn(move || disk.measure_until_current(free));
        }
        if let Some(started) = books.measurement.running_since {
            let is_running = |books: &mut Books| books.measurement.running_since == Some(started);
            self.background_work_ended.wait_while_until(
                &mut books,
                is_running,
                started + REPORT_WAITS_FOR_MEASUREMENT,
            );
        }
    }

    fn measure_until_current(&self, free_at_start: i128) {
        loop {
            let started = Instant::now();
            self.books.lock().measurement.is_outdated = false;
            self.measure(|_| true);
            let measurement = &mut self.books.lock().measurement;
            measurement.last = Some((Instant::now(), started.elapsed()));
            measurement.free_at_start = Some(free_at_start);
            if !measurement.is_outdated {
                measurement.running_since = None;
                self.background_work_ended.notify_all();
                return;
            }
        }
    }

    /// Others may now have its blocks to themselves.
    pub fn note_copy_deleted(&self) {
        let mut books = self.books.lock();
        books.measurement.outdate();
        books.deletions.copies += 1;
        self.copy_deleted.send_replace(());
    }

    /// Frees the blocks of unlinked files off the caller's path.
    pub fn free_in_background(
        self: &Arc<Self>,
        files: Vec<File>,
        directory: Arc<Directory>,
        were_shared: bool,
    ) {
        if files.is_empty() {
            return;
        }
        let mut books = self.books.lock();
        books.deletions.running += 1;
        books.deletions.last_started = Some(Instant::now());
        drop(books);
        let disk = Arc::clone(self);
        std::thread::spawn(move || {
            // After a close XFS would free them at some later time. A file with a link left is
            // someone's backup.
            let unlinked =
                files.iter().filter(|file| file.metadata().is_ok_and(|file| file.nlink() == 0));
            unlinked.for_each(|file| _ = file.set_len(0));
            drop(files);
            directory.update_free_space();
            drop(directory);
            if were_shared {
                disk.note_copy_deleted();
            }
            disk.books.lock().deletions.running -= 1;
            disk.background_work_ended.notify_all();
        });
    }

    pub fn await_deletions(&self) {
        self.await_deletions_until(Instant::now() + ADMISSION_WAITS_FOR_DELETION);
    }

    pub fn await_deletions_briefly(&self) {
        let last_started = self.books.lock().deletions.last_started;
        if let Some(started) = last_started {
            self.await_deletions_until(started + REPORT_WAITS_FOR_DELETION);
        }
    }

    fn await_deletions_until(&self, deadline: Instant) {
        let is_freeing = |books: &mut Books| books.deletions.running > 0;
        self.background_work_ended.wait_while_until(&mut self.books.lock(), is_freeing, deadline);
    }

    /// Has an xfs keep the room for thick images' extent maps where thin volumes and other files
    /// cannot take it. An ext4 needs none: with no block left for its map, it writes zeros and
    /// keeps the extent whole. A pool that was filled without counting its maps may not afford all
    /// of it. `unowed` says what is left.
    pub fn hold_room_for_maps(&self, directory: &Directory, unowed: impl FnOnce() -> u64) {
        let Some(reserve) = &directory.map_reserve else { return };
        let owed = || u64::try_from(self.books.lock().totals.map_debt).unwrap_or_default();
        if reserve.is_sized_for(&directory.handle, owed()) {
            return;
        }
        let _resizing = self.resizing_reserve.write();
        if let Err(error) = reserve.hold(&directory.handle, owed(), unowed()) {
            tracing::warn!(%error, "cannot keep room for the extent maps of thick volumes");
        }
    }

    /// Runs `look` at the filesystem's free space. Also returns the bytes that are held for maps
    /// and missing from it.
    pub fn with_steady_reserve<T>(
        &self,
        directory: &Directory,
        look: impl FnOnce() -> T,
    ) -> (T, u64) {
        let _steady = self.resizing_reserve.read();
        (
            look(),
            directory.map_reserve.as_ref().map_or(0, |reserve| reserve.held(&directory.handle)),
        )
    }
}
