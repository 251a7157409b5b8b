//! Stops volumes before their pool is full, wherever a write that finds no room could pass for a
//! success.
//!
//! The loop driver takes a short write for a whole one. ext4 and xfs fail a direct write as a
//! whole, but other filesystems, and any write through the page cache, may store a part and return
//! its length. So each pool's free space is watched, and below a floor the devices that could meet
//! such a write are cut off until there is room.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::slot::Slot;
use super::{Node, Result, Volume};
use crate::block::LoopDevice;
use crate::failpoint;
use crate::pool::{Headroom, ImageId, Pool};

/// In bytes a second. The next look comes before a writer this fast could have reached the floor.
const FASTEST_FILL: f64 = 2e9;
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Node {
    /// For as long as the process lives. `new_devices` wakes it, and it sleeps while the pool has
    /// no device.
    pub(super) fn guard_room(self: &Arc<Self>, slot: &Slot, new_devices: &Receiver<()>) {
        loop {
            let pool = slot.last_seen().filter(|pool| self.devices.any_volume(|id| pool.has(id)));
            let woken = match pool.map(|pool| self.guard_once(&pool, &slot.has_stopped_volumes)) {
                Some(pause) => new_devices.recv_timeout(pause),
                None => new_devices.recv().map_err(|_| RecvTimeoutError::Disconnected),
            };
            if woken == Err(RecvTimeoutError::Disconnected) {
                return;
            }
        }
    }

    /// Returns how long the next look can wait.
    fn guard_once(&self, pool: &Pool, has_stopped_any: &AtomicBool) -> Duration {
        let Ok(headroom) = pool.headroom() else { return LONGEST_PAUSE };
        let volumes = || self.devices.volumes().into_iter().filter(|id| pool.has(*id));
        if headroom.free < headroom.floor {
            has_stopped_any.store(true, Ordering::Relaxed);
            let mut needy: Vec<_> = volumes().filter(|id| pool.needs_space(*id)).collect();
            // The others have to be measured first, which takes a moment.
            needy.sort_by_key(|id| !pool.always_needs_space(*id));
            for id in needy {
                if let Err(error) = self.stop_if_exposed(pool, id) {
                    tracing::error!(%id, %error, "cannot stop a volume whose pool is nearly full");
                }
            }
            return LONGEST_PAUSE;
        }
        if has_recovered(headroom) && has_stopped_any.swap(false, Ordering::Relaxed) {
            let failures = volumes().filter(|id| self.reconnect(pool, *id).is_err()).count();
            has_stopped_any.fetch_or(failures > 0, Ordering::Relaxed);
        }
        Duration::from_secs_f64((headroom.free - headroom.floor) as f64 / FASTEST_FILL)
            .clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
    }

    /// Comes before anything can write to a device that has just been mapped or adopted.
    pub(super) fn guard_new_device(&self, pool: &Pool, id: ImageId, device: &LoopDevice) {
        let is_stopped = is_exposed(pool, id, device)
            && pool.check_headroom().is_err()
            && pool.surely_needs_space(id);
        if is_stopped {
            self.stop(id, device);
        }
        if let Some(slot) = self.slot_holding(id) {
            slot.has_stopped_volumes.fetch_or(is_stopped, Ordering::Relaxed);
            slot.wake_guard();
        }
    }

    /// It takes no lock on the volume, since it cannot wait for one.
    fn stop_if_exposed(&self, pool: &Pool, id: ImageId) -> Result<()> {
        let Some(image) = pool.image_metadata(id)? else { return Ok(()) };
        if let Some(device) = self.devices.find(id, &image)?
            && is_exposed(pool, id, &device)
            && pool.surely_needs_space(id)
        {
            self.stop(id, &device);
        }
        Ok(())
    }

    fn stop(&self, id: ImageId, device: &LoopDevice) {
        if failpoint::skips("room.guard") {
            return;
        }
        // A filesystem must not go on after its device has dropped what it had cached.
        self.mounted_filesystem(id).inspect(|mount| mount.shut_down());
        if let Err(error) = device.number().sever() {
            tracing::debug!(%error, "the device is read-only, but not cut off");
        }
        tracing::error!(%id, "the pool is nearly full and could drop a write without an error, so \
            the volume is stopped");
    }

    fn reconnect(&self, pool: &Pool, id: ImageId) -> Result<()> {
        if !self.devices.of_image(id, None).into_iter().any(|number| number.is_write_protected()) {
            return Ok(());
        }
        // Under the volume's lock, and only while it is attached here: a device that was fenced off
        // stays so.
        let _lock = self.locks.take_in_background(id)?;
        let Some(record) =
            pool.record(id)?.filter(|record| record.attachment_on(self.id()).is_some())
        else {
            return Ok(());
        };
        let volume = Volume { node: self, pool, record };
        volume.mapped_device()?.map_or(Ok(()), |device| volume.reconnect_if_room(&device))
    }
}

impl Volume<'_> {
    /// For a volume that is attached to this node.
    pub(super) fn reconnect_if_room(&self, device: &LoopDevice) -> Result<()> {
        if device.is_severed() && has_recovered(self.pool.headroom()?) {
            device.reconnect(self.mapping(false))?;
            tracing::info!(id = %self.record.id, "the pool has room again, so the volume's device \
                is reconnected");
        }
        Ok(())
    }

    pub(super) fn check_not_stopped(&self, device: &LoopDevice) -> Result<()> {
        if device.is_severed() {
            Err(self.pool.nearly_full(self.pool.headroom()?).into())
        } else {
            Ok(())
        }
    }
}

/// Well above the floor, so that a volume is not stopped again by its first write.
fn has_recovered(Headroom { free, floor }: Headroom) -> bool {
    free >= floor + floor / 2
}

/// Whether, going by the books, a write to the device could be lost.
fn is_exposed(pool: &Pool, id: ImageId, device: &LoopDevice) -> bool {
    // xfs sends a write to part of a shared block through the page cache.
    let is_buffered = || {
        !device.has_direct_io() || pool.may_share_blocks(id) && device.sector_size() != Some(4096)
    };
    !device.is_read_only()
        && pool.needs_space(id)
        && (!pool.reports_failed_writes() || is_buffered())
        && !device.is_severed()
}
