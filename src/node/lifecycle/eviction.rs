//! Takes a shared volume away from this node's pods, when it was detached without their having let
//! go.

use std::fs::{self, File};
use std::sync::Arc;
use std::time::Duration;

use crate::block::mount::{Source, unmount_lazily};
use crate::block::{self, Limits, Mount, freeze};
use crate::failpoint;
use crate::metrics::METRICS;
use crate::node::devices::shows;
use crate::node::slot::Slot;
use crate::node::{DetachMode, Error, Node, Result};
use crate::pool::{ImageId, PendingDetach, Pool};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

impl Node {
    /// Writes out what the volume's filesystem or device has cached, as far as that can be done.
    pub(in crate::node) fn flush(&self, id: ImageId) {
        for (path, source) in self.devices.mounts(id).unwrap_or_default() {
            _ = source.device().map(|number| self.devices.pods.set(number, Limits::default()));
            match source {
                Source::Device(number) => _ = number.flush(),
                _ => _ = File::open(path).map(rustix::fs::syncfs),
            }
        }
    }

    /// The volume's filesystem, if it is mounted here and can be reached.
    pub(in crate::node) fn mounted_filesystem(&self, id: ImageId) -> Option<Mount> {
        let (path, _) = self.devices.mounts(id).ok()?.into_iter().next()?;
        let (mount, source) = Mount::at(&path).ok()??;
        (matches!(source, Source::Filesystem(_)) && shows(source, id)).then_some(mount)
    }

    /// Stops all I/O to the volume here, unmounts it and releases its device. Only that last step
    /// waits for pods.
    pub(in crate::node) fn evict(&self, pool: &Pool, id: ImageId) -> Result<()> {
        let image = pool.image_metadata(id)?;
        let devices = self.devices.of_image(id, image.as_ref());
        let mounts = self.devices.mounts(id)?;
        if devices.is_empty() {
            return Ok(());
        }
        let filesystem = self.mounted_filesystem(id);
        filesystem.iter().for_each(Mount::shut_down);
        // Older kernels will not shrink a device that has pages cached. It is read-only then, and
        // its lock still holds.
        for error in devices.into_iter().filter_map(|number| number.sever().err()) {
            tracing::debug!(%error, "the device is not cut off");
        }
        failpoint::reached("device.severed");
        mounts.iter().take(1).for_each(|_| METRICS.count_fence("shut_down"));
        if let Some(mount) = filesystem {
            tracing::warn!(%id, "the volume was detached while it was mounted, so its filesystem \
                is shut down");
            _ = freeze::thaw(&mount);
        }
        // The first is where it was staged, and the rest are pods'.
        for (index, (path, _)) in mounts.iter().enumerate().rev() {
            unmount_lazily(path)?;
            // A container that restarted would be given the bare folder, and write to the node's
            // own disk.
            if index > 0 && fs::remove_dir(path).is_ok() {
                _ = File::create(path);
            }
        }
        match self.release(id, image) {
            Err(Error::Block(block::Error::DeviceInUse { users, .. })) => {
                Err(Error::StillRunning { node: self.id().into(), users })
            }
            released => released,
        }
    }

    /// For as long as the process lives: opens a shared pool, notices when it hangs, and clears
    /// away whatever this node still has of volumes that were detached behind its back.
    pub(in crate::node) fn watch(self: &Arc<Self>, slot: &Slot) {
        let mut dealt_with = None;
        let mut last_problem = None;
        loop {
            let news =
                slot.observe(|| slot.reach(self).and_then(|pool| Ok((pool.catch_up()?, pool))));
            let problem = news.as_ref().err().map(ToString::to_string);
            if let Some(error) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::error!(pool = slot.settings.name, error, "pool out of reach");
            }
            last_problem = problem;
            if let Some((generation, pool)) =
                news.ok().filter(|(generation, _)| dealt_with != Some(*generation))
            {
                let mut held = self.attached.lock().clone();
                held.extend(self.devices.volumes());
                let outcomes = held
                    .into_iter()
                    .filter(|id| id.pool == pool.id())
                    .map(|id| self.clear_if_detached(slot, &pool, id));
                let failures = outcomes
                    .filter_map(Result::err)
                    .inspect(|error| tracing::debug!(%error, "not cleared yet"));
                dealt_with = (failures.count() == 0).then_some(generation);
            }
            std::thread::sleep(WATCH_INTERVAL);
        }
    }

    fn clear_if_detached(&self, slot: &Slot, pool: &Pool, id: ImageId) -> Result<()> {
        let own_entry = || {
            let holders = slot
                .observe(|| Ok(pool.record(id)))??
                .map(|record| record.holders)
                .unwrap_or_default();
            Ok::<_, Error>(
                holders
                    .into_iter()
                    .find(|holder| holder.node == self.id())
                    .map(|own| own.pending_detach),
            )
        };
        // An orderly detach may have just finished, and its caller's next call must not find the
        // image locked.
        if own_entry()? == Some(None)
            || !self.attached.lock().contains(&id) && !self.devices.is_mapped(id)
        {
            return Ok(());
        }
        // Only a call that holds this lock can attach it here again.
        let _lock = self.locks.take(id)?;
        match own_entry()? {
            Some(None) => return Ok(()),
            // Nobody has taken over, and nobody has vouched that this node writes no more.
            Some(Some(PendingDetach::Unconfirmed)) => self.flush(id),
            Some(Some(PendingDetach::Forced)) | None => {}
        }
        self.evict(pool, id)?;
        let _cross_node_lock = pool.lock_across_nodes(id)?;
        self.detach_in(pool, id, Some(self.id()), DetachMode::Orderly)
    }
}
