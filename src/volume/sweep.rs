//! Removes what was kept for callers that never came back, and deleted volumes whose time is up.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Node;
use super::departure::BASE_KEPT_FOR;
use super::slot::Slot;
use crate::pool::{Pool, Record};

/// How long the leavings of a creation are kept for a caller that may yet repeat it.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

impl Node {
    /// For as long as the process lives.
    pub(super) async fn sweep(self: Arc<Self>) {
        let times = self.settings.pools.iter().filter_map(|pool| pool.keeps_deleted);
        let interval = times.fold(ABANDONED_AFTER, Duration::min) / 6;
        loop {
            for slot in &self.slots {
                self.clear_up_after_trial(slot).await;
                let look =
                    |node: &Self, slot: &Slot| Ok(slot.reach(node)?.abandoned(SystemTime::now() - ABANDONED_AFTER));
                for id in self.look_at(slot, look).await.unwrap_or_default() {
                    let remove = move |_: &Self, pool: &Pool| match pool.record(id)? {
                        Some(record) if !record.is_unlisted() || record.kept_until > Some(SystemTime::now()) => Ok(()),
                        Some(Record { passage: Some(_), source: Some(volume), .. })
                            if pool.has(volume) && pool.idle_time(id)? < BASE_KEPT_FOR =>
                        {
                            Ok(())
                        }
                        _ => Ok(pool.delete(id)?),
                    };
                    let outcome = self.in_turn(id, remove).await;
                    tracing::info!(%id, ?outcome, "sweeping up");
                }
            }
            tokio::time::sleep(interval).await;
        }
    }
}
