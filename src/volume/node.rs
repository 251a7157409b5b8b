//! The node: its pools, and the rules by which operations run on them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::arrival::Incoming;
use super::devices::Devices;
use super::slot::Slot;
use super::transfer::Throttle;
use super::{Error, Result, Volume};
use crate::block::{Filesystem, PodCgroup, mkfs};
use crate::pool::{self, Disks, ImageId, Key, Kind, Pool, PoolId, Record};

/// How long a question about all pools waits for any one of them.
const POOL_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Settings {
    pub node_id: String,
    pub pools: Vec<pool::Settings>,
    pub max_volumes: usize,
    /// Stage and unstage attach and detach, for clusters that run no attacher.
    pub attach_on_stage: bool,
    /// In bytes a second, for all that the node sends to others.
    pub transfer_limit: Option<u64>,
    /// How many moves the node receives at once.
    pub max_moves: usize,
    pub pods: PodCgroup,
    /// A folder in which the node may mount things for itself.
    pub scratch: std::path::PathBuf,
}

pub struct Node {
    pub settings: Settings,
    pub(super) slots: Vec<Arc<Slot>>,
    pub(super) disks: Disks,
    pub(super) devices: Devices,
    /// The volumes that count against the attach limit.
    pub(super) attached: Mutex<HashSet<ImageId>>,
    pub(super) throttle: Throttle,
    pub(super) moves: Arc<Semaphore>,
    pub(super) incoming: Mutex<HashMap<ImageId, Arc<Incoming>>>,
    pub(super) one_trial: tokio::sync::Mutex<()>,
    /// Cancelled when the process is to end. Long copies then stop, since they can be repeated or resumed.
    pub(super) stopping: CancellationToken,
    busy: Arc<Mutex<HashSet<(Kind, Key)>>>,
    work: TaskTracker,
}

/// The right to change one image. It is keyed by name, so it also covers an image yet to be made.
pub(super) struct Turn {
    busy: Arc<Mutex<HashSet<(Kind, Key)>>>,
    name: (Kind, Key),
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.busy.lock().remove(&self.name);
    }
}

impl Node {
    /// Checks the machine and opens the pools. What may mend itself is a warning, the rest an error.
    pub async fn start(settings: Settings, stopping: CancellationToken) -> Result<Arc<Self>> {
        let slot_with_guard = |pool: &pool::Settings| {
            let (wake, woken) = std::sync::mpsc::sync_channel(1);
            (Arc::new(Slot::new(pool.clone(), wake)), woken)
        };
        let (slots, guards): (Vec<_>, Vec<_>) = settings.pools.iter().map(slot_with_guard).unzip();
        let node = Arc::new(Self {
            slots,
            stopping,
            throttle: Throttle::new(settings.transfer_limit),
            moves: Arc::new(Semaphore::new(settings.max_moves)),
            incoming: Mutex::default(),
            devices: Devices::discover(&settings.node_id, settings.pods.clone())?,
            settings,
            disks: Disks::default(),
            attached: Mutex::default(),
            one_trial: Default::default(),
            busy: Arc::default(),
            work: TaskTracker::new(),
        });
        for filesystem in Filesystem::ALL {
            if let Err(error) = mkfs::check_installed(filesystem) {
                tracing::warn!(%error, "{filesystem} volumes cannot be made here");
            }
        }
        for slot in &node.slots {
            use pool::Error::{NewerFormat, NotADirectory, OtherKind, Owned};
            let opened = node.look_at(slot, |node, slot| Ok(slot.open(node)?)).await;
            match opened {
                Ok(_) => {}
                Err(error @ Error::Pool(Owned(_) | NewerFormat { .. } | NotADirectory(_) | OtherKind { .. })) => {
                    node.devices.close();
                    return Err(error);
                }
                Err(error) => tracing::error!(pool = slot.settings.name, %error, "pool out of reach"),
            }
        }
        for slot in node.slots.iter().filter(|slot| slot.is_shared()) {
            let (node, slot) = (Arc::clone(&node), Arc::clone(slot));
            std::thread::spawn(move || node.watch(&slot));
        }
        for (slot, woken) in node.slots.iter().zip(guards) {
            tokio::spawn(Arc::clone(&node).sweep(Arc::clone(slot)));
            tokio::spawn(Arc::clone(&node).end_sharing_costs(Arc::clone(slot)));
            let node = Arc::clone(&node);
            let slot = Arc::clone(slot);
            std::thread::spawn(move || node.guard_room(&slot, &woken));
        }
        Ok(node)
    }

    /// Waits for operations under way, whether or not their callers still do.
    pub async fn drain(&self) {
        self.work.close();
        self.work.wait().await;
        self.devices.close();
    }

    pub(super) fn check_not_stopping(&self) -> Result<()> {
        if self.stopping.is_cancelled() { Err(Error::Stopping) } else { Ok(()) }
    }

    pub fn id(&self) -> &str {
        &self.settings.node_id
    }

    /// Takes over volumes that were attached before this process opened their pool.
    pub(super) fn adopt(&self, pool: &Pool, records: Vec<Record>) {
        self.count_as_attached(&records);
        for id in records.iter().filter(|record| record.frozen).map(|record| record.id) {
            let thaw = || {
                let _shared_turn = pool.take_turn(id)?;
                pool.record(id)?.map_or(Ok(()), |record| Volume { node: self, pool, record }.thaw_if_recorded())
            };
            if let Err(error) = thaw() {
                tracing::error!(%error, "a volume may still be frozen");
            }
        }
    }

    pub(super) fn count_as_attached(&self, records: &[Record]) {
        let own = records.iter().filter(|record| record.holders.iter().any(|holder| holder.node == self.id()));
        self.attached.lock().extend(own.map(|record| record.id));
    }

    pub(super) fn slot_named(&self, name: &str) -> Result<Arc<Slot>> {
        let slots: Vec<_> = self.slots.iter().map(|slot| (slot.settings.name.as_str(), slot)).collect();
        Ok(Arc::clone(crate::choice::choose("pool", name, &slots)?))
    }

    /// A second pool, for work that is already running on one.
    pub(super) fn pool(&self, pool: PoolId) -> Result<Arc<Pool>> {
        self.known_slot(pool)?.reach(self)
    }

    /// The same for the pool of an image.
    pub(super) fn home(&self, id: ImageId) -> Result<Arc<Pool>> {
        self.slot_holding(id).map_or_else(|| self.known_slot(id.pool), Ok)?.reach(self)
    }

    pub(super) fn slot_holding(&self, id: ImageId) -> Option<Arc<Slot>> {
        self.slots.iter().find(|slot| slot.holds(id)).cloned()
    }

    /// The pool that has the image, or else the one that its id names.
    pub(super) async fn home_slot(self: &Arc<Self>, id: ImageId) -> Result<Arc<Slot>> {
        match self.slot_holding(id) {
            Some(slot) => Ok(slot),
            None => self.slot_of(id.pool).await,
        }
    }

    fn known_slot(&self, pool: PoolId) -> Result<Arc<Slot>> {
        let slot = self.slots.iter().find(|slot| slot.id() == Some(pool));
        slot.cloned().ok_or_else(|| Error::PoolAbsent { pool, node: self.id().into() })
    }

    /// Fails if a call is working on an image of this name.
    pub fn check_idle(&self, kind: Kind, key: Key) -> Result<()> {
        if self.busy.lock().contains(&(kind, key)) { Err(Error::Busy(format!("the {kind} {key}"))) } else { Ok(()) }
    }

    /// Fails if the node has a pool of this name and does not know what is in it. This does no I/O.
    pub fn check_opened(&self, name: &str) -> Result<()> {
        let closed = self.slots.iter().find(|slot| slot.settings.name == name && slot.last_seen().is_none());
        closed.map_or(Ok(()), |slot| Err(slot.unavailable("it is not mounted, or cannot be opened")))
    }

    pub(super) fn take_turn(&self, id: ImageId) -> Result<Turn> {
        let name = (id.kind, id.key);
        if self.busy.lock().insert(name) {
            Ok(Turn { busy: Arc::clone(&self.busy), name })
        } else {
            Err(Error::Busy(id.to_string()))
        }
    }

    /// Runs `work` on a thread of its own. Dropping the future does not stop it, so whatever `work`
    /// owns, such as a [`Turn`], is held until it has really finished.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (node, span) = (Arc::clone(self), tracing::Span::current());
        let outcome = self.work.spawn_blocking(move || span.in_scope(|| work(&node))).await;
        outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// Runs `work` on a pool, taking no image's turn.
    pub(super) async fn in_pool<T: Send + 'static>(
        self: &Arc<Self>,
        pool: PoolId,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.in_slot(self.slot_of(pool).await?, |node, pool| work(node, &*pool?)).await
    }

    /// Like [`Self::in_pool`], for the pool of an image.
    pub(super) async fn at_home<T: Send + 'static>(
        self: &Arc<Self>,
        id: ImageId,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.in_slot(self.home_slot(id).await?, |node, pool| work(node, &*pool?)).await
    }

    /// Like [`Self::in_pool`], for work that has something to do even if the pool has failed.
    pub(super) async fn in_slot<T: Send + 'static>(
        self: &Arc<Self>,
        slot: Arc<Slot>,
        work: impl FnOnce(&Self, Result<Arc<Pool>>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        slot.check_answering()?;
        let permit = Arc::clone(&slot.turns).acquire_owned().await;
        self.run(move |node| {
            let _permit = permit;
            work(node, slot.reach(node))
        })
        .await
    }

    /// Like [`Self::at_home`], for work that lasts as long as its reader likes.
    pub(super) async fn read_at_length(
        self: &Arc<Self>,
        id: ImageId,
        work: impl FnOnce(&Self, &Pool) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let slot = self.home_slot(id).await?;
        let _permit = slot.long_reads.acquire().await;
        self.at_home(id, work).await
    }

    /// Runs `work` on an image's pool, or fails at once if another call is changing that image.
    pub(super) async fn in_turn<T: Send + 'static>(
        self: &Arc<Self>,
        id: ImageId,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.take_turn(id)?;
        self.at_home(id, move |node, pool| {
            let (_turn, _shared_turn) = (turn, pool.take_turn(id)?);
            work(node, pool)
        })
        .await
    }

    /// Like [`Self::in_turn`], for the copy in one local pool, of an image that is moving.
    pub(super) async fn in_turn_at<T: Send + 'static>(
        self: &Arc<Self>,
        pool: PoolId,
        id: ImageId,
        work: impl FnOnce(&Self, &Pool) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.take_turn(id)?;
        self.in_pool(pool, move |node, pool| {
            let _turn = turn;
            work(node, pool)
        })
        .await
    }

    /// Like [`Self::in_turn`], for a volume that must exist.
    pub(super) async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        id: ImageId,
        work: impl FnOnce(&mut Volume) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.in_turn(id, move |node, pool| {
            let record = pool.record(id)?.ok_or(Error::NotFound(id))?;
            let mut volume = Volume { node, pool, record };
            volume.thaw_if_recorded()?;
            work(&mut volume)
        })
        .await
    }

    /// Runs `look` on a pool that may be hanging, and gives up on it after a while.
    pub(super) async fn look_at<T: Send + 'static>(
        self: &Arc<Self>,
        slot: &Arc<Slot>,
        look: impl FnOnce(&Self, &Slot) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let attempt = async {
            let (permit, slot) = (Arc::clone(&slot.survey_turn).acquire_owned().await, Arc::clone(slot));
            self.run(move |node| {
                let _permit = permit;
                look(node, &slot)
            })
            .await
        };
        let outcome = tokio::time::timeout(POOL_PATIENCE, attempt).await;
        outcome.unwrap_or_else(|_| Err(slot.unavailable("its disk is not answering")))
    }

    pub(super) async fn slot_of(self: &Arc<Self>, pool: PoolId) -> Result<Arc<Slot>> {
        if let Ok(slot) = self.known_slot(pool) {
            return Ok(slot);
        }
        let unseen = self.slots.iter().filter(|slot| slot.id().is_none());
        let attempts = join_all(unseen.map(|slot| self.look_at(slot, |node, slot| slot.reach(node)))).await;
        self.known_slot(pool).map_err(|absent| attempts.into_iter().find_map(Result::err).unwrap_or(absent))
    }
}
