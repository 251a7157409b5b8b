//! Removes what was kept for callers that never came back, and deleted volumes whose time is up.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::executor::Place;
use super::moves::source::BASE_KEPT_FOR;
use super::slot::Slot;
use super::{Node, Result};
use crate::pool::{ImageId, Pool, Record};

/// How long the leavings of a creation are kept for a caller that may yet repeat it.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

impl Node {
    /// For as long as the process lives. Each pool has its own sweep, which may take as long as the
    /// pool needs.
    pub(super) async fn sweep(self: Arc<Self>, slot: Arc<Slot>) {
        let interval =
            slot.settings.keeps_deleted.map_or(ABANDONED_AFTER, |time| time.min(ABANDONED_AFTER))
                / 6;
        loop {
            if slot.last_seen().is_some()
                && let Err(error) = self.sweep_once(&slot).await
            {
                tracing::warn!(pool = slot.settings.name, %error, "cannot sweep the pool");
            }
            tokio::time::sleep(interval).await;
        }
    }

    async fn sweep_once(self: &Arc<Self>, slot: &Arc<Slot>) -> Result<()> {
        self.clear_up_after_self_test(slot).await;
        let limit = SystemTime::now() - ABANDONED_AFTER;
        for id in self
            .on_pool(Place::Slot(Arc::clone(slot)), move |_, pool| Ok(pool.abandoned(limit)))
            .await?
        {
            let outcome = self
                .with_image_lock(Place::HomeOf(id), id, move |_, pool| {
                    remove_if_still_abandoned(pool, id)
                })
                .await;
            tracing::info!(%id, ?outcome, "sweeping up");
        }
        Ok(())
    }
}

fn remove_if_still_abandoned(pool: &Pool, id: ImageId) -> Result<()> {
    match pool.record(id)? {
        Some(record) if !record.is_unlisted() || record.kept_until > Some(SystemTime::now()) => {
            Ok(())
        }
        Some(Record { move_state: Some(_), source: Some(volume), .. })
            if pool.has(volume) && pool.idle_time(id)? < BASE_KEPT_FOR =>
        {
            Ok(())
        }
        _ => Ok(pool.delete(id)?),
    }
}
