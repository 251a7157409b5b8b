//! Tells a claim how its volume's move is getting on. A call that is held open shows nothing.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::controller::Result;
use crate::controller::moves::Mover;
use crate::kubernetes::view::Volume;
use crate::kubernetes::{Kubernetes, Watch};
use crate::pool::ImageId;
use crate::quantity::Bytes;

const CANNOT_MOVE: &str = "VolumeCannotMove";
const MOVING: &str = "VolumeMoving";
const MOVED: &str = "VolumeMoved";

/// Between Events of one kind. Those of progress start out more often, and slow down to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_secs(1);

pub struct Events {
    kubernetes: Kubernetes,
    volumes: Watch<Volume>,
    /// When a volume's claim was last told why it cannot move.
    explained: Mutex<HashMap<ImageId, Instant>>,
}

impl Events {
    pub fn new(kubernetes: Kubernetes, volumes: Watch<Volume>) -> Self {
        Self { kubernetes, volumes, explained: Mutex::default() }
    }

    /// Moves the volume for as long as that `is_wanted`, with Events on its claim.
    pub async fn narrate(
        &self,
        mover: &Mover,
        id: ImageId,
        node: &str,
        is_wanted: &(dyn Fn() -> bool + Sync),
    ) -> Result<()> {
        let started = Instant::now();
        let latest = Mutex::new((0, 0));
        let observer = |done, total| {
            *latest.lock() = (done, total);
            is_wanted()
        };
        let report = async {
            let mut pause = FIRST_PAUSE;
            let mut before = (Instant::now(), 0);
            loop {
                tokio::time::sleep(pause).await;
                let (done, total) = *latest.lock();
                self.post(id, MOVING, &progress(node, [before.1, done, total], before.0.elapsed()))
                    .await;
                pause = LONGEST_PAUSE.min(pause * 2);
                before = (Instant::now(), done);
            }
        };
        tokio::select! { moved = mover.relocate(id, node, &observer) => moved?, () = report => {} }
        self.post(id, MOVED, &format!("moved to {node} in {:.1?}", started.elapsed())).await;
        Ok(())
    }

    /// Says why the volume cannot move, unless that was said a moment ago.
    pub async fn explain(&self, id: ImageId, why: &str) {
        let is_due = {
            let mut explained = self.explained.lock();
            explained.retain(|_, when| when.elapsed() < LONGEST_PAUSE);
            !explained.contains_key(&id) && explained.insert(id, Instant::now()).is_none()
        };
        if is_due {
            self.post(id, CANNOT_MOVE, why).await;
        }
    }

    async fn post(&self, id: ImageId, reason: &str, message: &str) {
        tracing::info!(%id, reason, message);
        if let Some(volume) = self.volumes.filter(|volume| volume.id == id).pop() {
            self.kubernetes.tell_claim(&volume, reason == CANNOT_MOVE, reason, message).await;
        }
    }
}

/// No percentage, since Kubernetes garbles the sign.
fn progress(node: &str, [before, done, total]: [u64; 3], since: Duration) -> String {
    let rate = done.saturating_sub(before) * 1000
        / u64::try_from(since.as_millis()).unwrap_or(u64::MAX).max(1);
    let amount = format!("moving to {node}: {} of {}", Bytes(done), Bytes(total));
    match total.saturating_sub(done).checked_div(rate) {
        Some(seconds) => format!(
            "{amount}, {} a second, {} left",
            Bytes(rate),
            humantime::format_duration(Duration::from_secs(seconds))
        ),
        None => format!("{amount}, waiting for its turn"),
    }
}
