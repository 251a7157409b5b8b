//! The node: its pools, its start and its end.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::copy::transfer::Throttle;
use super::devices::Devices;
use super::image_locks::ImageLocks;
use super::moves::target::Incoming;
use super::slot::Slot;
use super::{Error, Result, Volume};
use crate::block::{Filesystem, PodCgroup, mkfs};
use crate::pool::{self, Disks, ImageId, Pool, PoolId, Record};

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
    pub(super) one_self_test: tokio::sync::Mutex<()>,
    /// Cancelled when the process is to end. Long copies then stop, since they can be repeated or
    /// resumed.
    pub(super) stopping: CancellationToken,
    pub locks: ImageLocks,
    pub(super) work: TaskTracker,
}

impl Node {
    /// Checks the machine and opens the pools. What may mend itself is a warning, the rest an
    /// error.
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
            one_self_test: Default::default(),
            locks: ImageLocks::default(),
            work: TaskTracker::new(),
        });
        for filesystem in Filesystem::ALL {
            if let Err(error) = mkfs::check_installed(filesystem) {
                tracing::warn!(%error, "{filesystem} volumes cannot be made here");
            }
        }
        for slot in &node.slots {
            use pool::Error::{NewerFormat, NotADirectory, OtherKind, Owned};
            let opened = node.probe(slot, |node, slot| Ok(slot.open(node)?)).await;
            match opened {
                Ok(_) => {}
                Err(
                    error @ Error::Pool(
                        Owned(_) | NewerFormat { .. } | NotADirectory(_) | OtherKind { .. },
                    ),
                ) => {
                    node.devices.close();
                    return Err(error);
                }
                Err(error) => {
                    tracing::error!(pool = slot.settings.name, %error, "pool out of reach")
                }
            }
        }
        for slot in node.slots.iter().filter(|slot| slot.is_shared()) {
            let node = Arc::clone(&node);
            let slot = Arc::clone(slot);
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

    /// Is cancelled when the process is to end.
    pub fn stopping(&self) -> CancellationToken {
        self.stopping.clone()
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
                let _cross_node_lock = pool.lock_across_nodes(id)?;
                pool.record(id)?
                    .map_or(Ok(()), |record| Volume { node: self, pool, record }.thaw_if_recorded())
            };
            if let Err(error) = thaw() {
                tracing::error!(%error, "a volume may still be frozen");
            }
        }
    }

    pub(super) fn count_as_attached(&self, records: &[Record]) {
        let own = records
            .iter()
            .filter(|record| record.holders.iter().any(|holder| holder.node == self.id()));
        self.attached.lock().extend(own.map(|record| record.id));
    }

    pub(super) fn slot_named(&self, name: &str) -> Result<Arc<Slot>> {
        let slots: Vec<_> =
            self.slots.iter().map(|slot| (slot.settings.name.as_str(), slot)).collect();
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

    pub(super) fn known_slot(&self, pool: PoolId) -> Result<Arc<Slot>> {
        let slot = self.slots.iter().find(|slot| slot.id() == Some(pool));
        slot.cloned().ok_or_else(|| Error::PoolAbsent { pool, node: self.id().into() })
    }

    /// Fails if the node has a pool of this name and does not know what is in it. This does no I/O.
    pub fn check_opened(&self, name: &str) -> Result<()> {
        let closed =
            self.slots.iter().find(|slot| slot.settings.name == name && slot.last_seen().is_none());
        closed
            .map_or(Ok(()), |slot| Err(slot.unavailable("it is not mounted, or cannot be opened")))
    }
}
