//! What is wrong with a volume or a pool. It is found afresh each time, so it clears when its cause
//! does.

use std::sync::Arc;

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::executor::Place;
use super::slot::Slot;
use super::{Error, Node, Result, Volume};
use crate::block::ext4::Superblock;
use crate::block::mount::Source;
use crate::block::{Filesystem, Mount};
use crate::pool::{self, Content, ImageId};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Degraded,
    Inaccessible,
    DataLoss,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Condition {
    pub severity: Severity,
    /// One word, for programs.
    pub reason: String,
    pub message: String,
}

const SHUT_DOWN: &str = "FilesystemShutDown";
const READ_ONLY: &str = "FilesystemReadOnly";

impl Condition {
    /// btrfs cannot shut down, and turns read-only instead.
    pub fn is_shutdown(&self) -> bool {
        [SHUT_DOWN, READ_ONLY].contains(&self.reason.as_str())
    }

    pub fn out_of_reach(message: String) -> Self {
        Self { severity: Severity::Inaccessible, reason: "PoolOutOfReach".into(), message }
    }
}

impl From<Error> for Condition {
    fn from(error: Error) -> Self {
        let (severity, reason) = match &error {
            Error::Pool(pool::Error::DamagedRecord { .. }) => {
                (Severity::Inaccessible, "RecordDamaged")
            }
            Error::Pool(pool::Error::NewerFormat { .. }) => (Severity::Inaccessible, "NewerFormat"),
            Error::Pool(pool::Error::ImageMissing(_)) => (Severity::DataLoss, "ImageMissing"),
            Error::Pool(pool::Error::ImageShort { .. }) => (Severity::DataLoss, "ImageShort"),
            Error::Pool(pool::Error::Overdrawn { .. }) => (Severity::Degraded, "PoolShortOfSpace"),
            Error::Pool(pool::Error::NearlyFull { .. }) => {
                (Severity::Inaccessible, "StoppedForSpace")
            }
            Error::ShutDown => (Severity::Inaccessible, SHUT_DOWN),
            Error::TurnedReadOnly => (Severity::Inaccessible, READ_ONLY),
            Error::FoundDamage => (Severity::Degraded, "FilesystemErrors"),
            Error::HalfRepaired(_) => (Severity::Inaccessible, "RepairUnfinished"),
            Error::Buffered(_) => (Severity::Degraded, "DirectIoLost"),
            _ => return Self::out_of_reach(error.to_string()),
        };
        Self { severity, reason: reason.into(), message: error.to_string() }
    }
}

impl Node {
    pub async fn volume_health(self: &Arc<Self>, id: ImageId) -> Result<Option<Condition>> {
        let check = move |node: &Self, slot: &Slot| {
            let pool = slot.reach(node)?;
            let record = pool.record(id)?.ok_or(Error::NotFound(id))?;
            pool.whole_image(&record)?;
            let volume = Volume { node, pool: &pool, record };
            volume.mapped_device()?.map_or(Ok(()), |device| volume.check_not_stopped(&device))?;
            volume.check_disk().and_then(|()| volume.examine())
        };
        match async { self.probe(&self.slot_at(Place::HomeOf(id)).await?, check).await }.await {
            Err(error @ (Error::NotFound(_) | Error::Pool(pool::Error::Elsewhere(_)))) => {
                Err(error)
            }
            outcome => Ok(outcome.err().map(Condition::from)),
        }
    }

    /// An entry for each pool that is unwell.
    pub async fn pool_health(self: &Arc<Self>) -> Vec<Condition> {
        let check = |node: &Self, slot: &Slot| {
            let pool = slot.reach(node)?;
            Ok(pool.check_writable().and_then(|()| pool.check_space())?)
        };
        let outcomes = join_all(self.slots.iter().map(|slot| self.probe(slot, check))).await;
        outcomes.into_iter().filter_map(Result::err).map(Condition::from).collect()
    }
}

impl Volume<'_> {
    /// Fails with what is wrong with the volume's filesystem or device.
    pub(super) fn examine(&self) -> Result<()> {
        self.check_not_half_repaired()?;
        let Some(device) = self.mapped_device()? else { return Ok(()) };
        self.check_not_stopped(&device)?;
        let is_ext4 = self.record.content == Content::Filesystem(Filesystem::Ext4);
        for (path, source) in self.node.devices.mounts(self.record.id)?.into_iter().take(1) {
            match Mount::at(&path)?.filter(|_| matches!(source, Source::Filesystem(_))) {
                Some((mount, _))
                    if self.node.devices.has_turned_read_only(self.record.id, &path, &mount) =>
                {
                    return Err(Error::TurnedReadOnly);
                }
                Some((mount, _)) if mount.has_shut_down() => return Err(Error::ShutDown),
                // Newer kernels refuse writes to such an ext4 without calling it read-only.
                Some(_)
                    if is_ext4
                        && Superblock::read(self.disk(&device)?.file())?
                            .is_some_and(|ext4| ext4.has_errors()) =>
                {
                    return Err(Error::FoundDamage);
                }
                _ => {}
            }
        }
        if device.has_direct_io() {
            Ok(())
        } else {
            Err(Error::Buffered(device.sector_size().unwrap_or_default()))
        }
    }

    /// Fails if a write to the volume could fail. One that has all its blocks does not care how
    /// full its pool is.
    pub(super) fn check_disk(&self) -> Result<()> {
        self.pool.check_writable()?;
        Ok(if self.pool.needs_space(self.record.id) { self.pool.check_space() } else { Ok(()) }?)
    }
}
