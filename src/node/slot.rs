//! A configured pool, which may be out of reach at any moment and come back at any other.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Error, Node, Result};
use crate::block::ToolPermits;
use crate::pool::{self, ImageId, MovedImages, Pool, PoolId};

/// Bounds the threads that a hung disk can swallow, so that other pools keep working.
const CALLS_AT_ONCE: usize = 64;
const READS_AT_ONCE: usize = 16;

/// In each direction. It bounds memory, and leaves most of the pool's threads to other calls.
const STREAMS_AT_ONCE: usize = 8;

/// A file server that has owed an answer for this long is not given more calls to sit on.
const HUNG_AFTER: Duration = Duration::from_secs(5);

/// The same for a record that is being read, on any pool. A busy disk can take seconds over that.
pub(super) const READ_DEADLINE: Duration = Duration::from_secs(10);

pub(super) struct Slot {
    pub settings: pool::Settings,
    pub calls: Arc<Semaphore>,
    pub pulls: Arc<Semaphore>,
    pub long_reads: Arc<Semaphore>,
    pub stalled_streams: Arc<Semaphore>,
    /// One look at the pool as a whole at a time.
    pub probes: Arc<Semaphore>,
    pub tools: ToolPermits,
    reads: Arc<Semaphore>,
    /// When each read that is under way began, oldest first.
    reads_since: Mutex<Vec<Instant>>,
    /// Whether any volume may have been stopped for lack of space.
    pub has_stopped_volumes: AtomicBool,
    /// Once seen, no other pool is accepted in this place.
    id: OnceLock<PoolId>,
    /// Never held across I/O.
    open: Mutex<Option<Arc<Pool>>>,
    opening: Mutex<()>,
    /// Those that the pool had when it was lost.
    stranded: Mutex<MovedImages>,
    watched: Mutex<Watched>,
    guard: mpsc::SyncSender<()>,
}

/// What the watcher of a shared pool has found.
#[derive(Default)]
struct Watched {
    waiting_since: Option<Instant>,
    problem: Option<String>,
}

/// A read that is under way.
pub(super) struct Read {
    slot: Arc<Slot>,
    since: Instant,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Read {
    fn drop(&mut self) {
        let mut all = self.slot.reads_since.lock();
        if let Some(index) = all.iter().position(|since| *since == self.since) {
            all.remove(index);
        }
    }
}

/// Waits for a permit. A slot's semaphores, and the node's, are never closed.
pub(super) async fn permit_of(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    Arc::clone(semaphore).acquire_owned().await.expect("the semaphore is never closed")
}

impl Slot {
    /// `guard` wakes the thread that watches the pool's free space.
    pub fn new(settings: pool::Settings, guard: mpsc::SyncSender<()>) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self {
            settings,
            calls: permits(CALLS_AT_ONCE),
            pulls: permits(STREAMS_AT_ONCE),
            long_reads: permits(STREAMS_AT_ONCE),
            stalled_streams: permits(STREAMS_AT_ONCE),
            probes: permits(1),
            tools: ToolPermits::default(),
            reads: permits(READS_AT_ONCE),
            reads_since: Mutex::default(),
            // An earlier process may have stopped some.
            has_stopped_volumes: true.into(),
            id: OnceLock::new(),
            open: Mutex::default(),
            opening: Mutex::default(),
            stranded: Mutex::default(),
            watched: Mutex::default(),
            guard,
        }
    }

    pub fn wake_guard(&self) {
        _ = self.guard.try_send(());
    }

    pub fn id(&self) -> Option<PoolId> {
        self.id.get().copied()
    }

    pub fn is_shared(&self) -> bool {
        self.settings.sharing.is_some()
    }

    /// Runs the watcher's `look`, and keeps how it goes for the two checks below.
    pub fn observe<T>(&self, look: impl FnOnce() -> Result<T>) -> Result<T> {
        self.watched.lock().waiting_since = Some(Instant::now());
        let outcome = look();
        let problem = outcome.as_ref().err().map(|error| match error {
            Error::PoolUnavailable { cause, .. } => cause.clone(),
            other => other.to_string(),
        });
        *self.watched.lock() = Watched { waiting_since: None, problem };
        outcome
    }

    /// This does no I/O.
    pub fn check_answering(&self) -> Result<()> {
        let is_hung =
            self.watched.lock().waiting_since.is_some_and(|since| since.elapsed() > HUNG_AFTER);
        if is_hung {
            return Err(self.unavailable("its file server is not answering"));
        }
        let is_overdue =
            self.reads_since.lock().first().is_some_and(|since| since.elapsed() >= READ_DEADLINE);
        if is_overdue { Err(self.hung()) } else { Ok(()) }
    }

    pub fn hung(&self) -> Error {
        self.unavailable("its disk is not answering")
    }

    pub async fn begin_read(self: &Arc<Self>) -> Read {
        let _permit = permit_of(&self.reads).await;
        let since = Instant::now();
        self.reads_since.lock().push(since);
        Read { slot: Arc::clone(self), since, _permit }
    }

    /// Also fails if the last look did.
    pub fn check_watched(&self) -> Result<()> {
        self.check_answering()?;
        self.watched
            .lock()
            .problem
            .as_ref()
            .map_or(Ok(()), |problem| Err(self.unavailable(problem)))
    }

    /// The pool as it was last seen, without touching its disk.
    pub fn last_seen(&self) -> Option<Arc<Pool>> {
        self.open.lock().clone()
    }

    /// This does no I/O.
    pub fn moved_images(&self) -> MovedImages {
        self.last_seen().map_or_else(|| self.stranded.lock().clone(), |pool| pool.moved_images())
    }

    /// This does no I/O.
    pub fn holds(&self, id: ImageId) -> bool {
        self.last_seen()
            .map_or_else(|| self.stranded.lock().moved_in.contains(&id), |pool| pool.has(id))
    }

    /// The pool, checked to be there, and opened if need be.
    pub fn reach(&self, node: &Node) -> Result<Arc<Pool>> {
        self.open(node).map_err(|cause| self.unavailable(cause))
    }

    pub fn open(&self, node: &Node) -> pool::Result<Arc<Pool>> {
        let current = || self.last_seen().filter(|pool| pool.is_still_at(&self.settings.path));
        if let Some(pool) = current() {
            return Ok(pool);
        }
        let _opening = self.opening.lock();
        if let Some(pool) = current() {
            return Ok(pool);
        }
        // Letting go of a dead filesystem is what allows it to be unmounted and mounted again.
        let moved_images = self.moved_images();
        *self.stranded.lock() = moved_images;
        let stale = self.open.lock().take();
        drop(stale);
        // No lock keeps one process from joining a shared pool twice.
        if self.is_shared()
            && let Ok(id @ Some(_)) = pool::id_at(&self.settings.path)
            && node
                .slots
                .iter()
                .any(|other| other.id() == id && other.settings.name != self.settings.name)
        {
            return Err(pool::Error::Owned(self.settings.path.clone()));
        }
        let (pool, attached) = Pool::open(&self.settings, self.id(), &node.disks)?;
        let name = &self.settings.name;
        let abilities = pool.abilities();
        tracing::info!(pool = name, id = %pool.id(), path = ?self.settings.path, reflink = abilities.reflinks, fences = self.is_shared().then(|| pool.fences()), "pool opened");
        if !abilities.reserves {
            tracing::warn!(
                pool = name,
                "this filesystem cannot reserve space; only accounting protects thick volumes"
            );
        }
        node.adopt(&pool, attached);
        let pool = Arc::new(pool);
        *self.open.lock() = Some(Arc::clone(&pool));
        self.id.get_or_init(|| pool.id());
        self.wake_guard();
        Ok(pool)
    }

    pub fn unavailable(&self, cause: impl ToString) -> Error {
        Error::PoolUnavailable { pool: self.settings.name.clone(), cause: cause.to_string() }
    }
}
