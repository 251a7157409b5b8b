//! What is wrong with a volume or a pool. It is found afresh each time, so it clears when its cause does.

use std::sync::Arc;

use futures::future::join_all;

use super::slot::Slot;
use super::{Error, Node, Result, Volume};
use crate::block::Mount;
use crate::pool::{self, ImageId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Severity {
    Degraded,
    Inaccessible,
    DataLoss,
}

#[derive(Clone, Debug)]
pub struct Ailment {
    pub severity: Severity,
    /// One word, for programs.
    pub reason: String,
    pub message: String,
}

impl Ailment {
    pub fn out_of_reach(message: String) -> Self {
        Self { severity: Severity::Inaccessible, reason: "PoolOutOfReach".into(), message }
    }
}

impl From<Error> for Ailment {
    fn from(error: Error) -> Self {
        let (severity, reason) = match &error {
            Error::Pool(pool::Error::DamagedRecord { .. }) => (Severity::Inaccessible, "RecordDamaged"),
            Error::Pool(pool::Error::NewerFormat { .. }) => (Severity::Inaccessible, "NewerFormat"),
            Error::Pool(pool::Error::ImageMissing(_)) => (Severity::DataLoss, "ImageMissing"),
            Error::Pool(pool::Error::ImageShort { .. }) => (Severity::DataLoss, "ImageShort"),
            Error::Pool(pool::Error::Overdrawn { .. }) => (Severity::Degraded, "PoolShortOfSpace"),
            Error::ShutDown => (Severity::Inaccessible, "FilesystemShutDown"),
            _ => return Self::out_of_reach(error.to_string()),
        };
        Self { severity, reason: reason.into(), message: error.to_string() }
    }
}

impl Node {
    pub async fn volume_health(self: &Arc<Self>, id: ImageId) -> Result<Option<Ailment>> {
        let check = move |node: &Self, slot: &Slot| {
            let pool = slot.reach(node)?;
            let record = pool.record(id)?.ok_or(Error::NotFound(id))?;
            pool.whole_image(&record)?;
            Volume { node, pool: &pool, record }.check_disk()?;
            for (path, _) in node.devices.mounts(id)? {
                if Mount::at(&path)?.is_some_and(|(mount, _)| mount.has_shut_down()) {
                    return Err(Error::ShutDown);
                }
            }
            Ok(())
        };
        match async { self.look_at(&self.home_slot(id).await?, check).await }.await {
            Err(error @ (Error::NotFound(_) | Error::Pool(pool::Error::Elsewhere(_)))) => Err(error),
            outcome => Ok(outcome.err().map(Ailment::from)),
        }
    }

    /// An entry for each pool that is unwell.
    pub async fn pool_health(self: &Arc<Self>) -> Vec<Ailment> {
        let check = |node: &Self, slot: &Slot| {
            let pool = slot.reach(node)?;
            Ok(pool.check_writable().and_then(|()| pool.check_space())?)
        };
        let outcomes = join_all(self.slots.iter().map(|slot| self.look_at(slot, check))).await;
        outcomes.into_iter().filter_map(Result::err).map(Ailment::from).collect()
    }
}

impl Volume<'_> {
    /// Fails if a write to the volume could fail. One that has all its blocks does not care how full its pool is.
    pub(super) fn check_disk(&self) -> Result<()> {
        self.pool.check_writable()?;
        Ok(if self.pool.needs_space(self.record.id) { self.pool.check_space() } else { Ok(()) }?)
    }
}
