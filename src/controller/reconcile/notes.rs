//! Acts on the notes in Kubernetes, and clears away those that are no longer needed.

use std::sync::Arc;
use std::time::Duration;

use crate::controller::moves::Mover;
use crate::controller::registry::Registry;
use crate::kubernetes::Kubernetes;

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);

/// Another replica may retire a pool, and so may an operator who edits the notes.
pub async fn follow_retirements(registry: Arc<Registry>, kubernetes: Kubernetes) {
    let mut retired = kubernetes.watch_retired_pools().await;
    loop {
        registry.set_retired(retired.all().into_iter().flatten().collect());
        retired.changed().await;
    }
}

pub async fn sweep_notes(mover: Arc<Mover>, kubernetes: Kubernetes) {
    loop {
        let replaced = mover.finish_replacements(&kubernetes).await;
        if let Err(error) = replaced.and(kubernetes.sweep_placements().await.map_err(Into::into)) {
            tracing::warn!(%error, "cannot tidy the notes in Kubernetes");
        }
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}
