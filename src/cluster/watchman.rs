//! Tells claims when their volumes fall ill and recover, and may evict the pods of a dead filesystem.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::kubernetes::view::Volume;
use super::{Cluster, Kubernetes, Result};
use crate::pool::ImageId;
use crate::volume::{Ailment, Scope};

/// The resizer runs in every controller's pod, so its election serves this too.
const LEASE: &str = "external-resizer-bowline-csi";
/// Kubernetes forgets an Event after an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy)]
pub struct Watch {
    pub interval: Duration,
    pub evicts: bool,
}

/// What each claim was last told, and when.
type Told = HashMap<ImageId, (String, Instant)>;

impl Cluster {
    /// For as long as the process lives.
    pub async fn keep_watch(self: Arc<Self>, watch: Watch) {
        let (Some(kubernetes), mut told) = (&self.kubernetes, Told::new()) else { return };
        loop {
            tokio::time::sleep(watch.interval).await;
            if let Err(error) = self.make_rounds(kubernetes, watch.evicts, &mut told).await {
                tracing::warn!(%error, "cannot report on the volumes' health");
            }
        }
    }

    async fn make_rounds(&self, kubernetes: &Kubernetes, evicts: bool, told: &mut Told) -> Result<()> {
        if !kubernetes.leads(LEASE).await? {
            return Ok(());
        }
        let survey = self.survey(Scope::Ailing).await;
        let silent: HashMap<_, _> = survey.gaps().filter_map(|(pool, why)| Some((pool.id?, why))).collect();
        let images = &survey.images;
        if images.is_empty() && silent.is_empty() && told.is_empty() {
            return Ok(());
        }
        let ailing: HashMap<_, _> =
            images.iter().filter_map(|image| Some((image.id, image.ailment.as_ref()?))).collect();
        let (volumes, mut now_told) = (kubernetes.volumes().await?, Told::new());
        for volume in volumes {
            let ailment = ailing.get(&volume.id).or_else(|| silent.get(&self.members.pool_of(volume.id)));
            let Some(ailment) = ailment else {
                // It is not reported if its pool has been given up, either.
                match told.remove(&volume.id) {
                    Some(_) if self.health(volume.id).await.is_ok_and(|ailments| ailments.is_empty()) => {
                        kubernetes.tell_claim(&volume, false, "VolumeHealthy", "the volume is well again").await;
                    }
                    last => now_told.extend(last.map(|last| (volume.id, last))),
                }
                continue;
            };
            let last =
                told.remove(&volume.id).filter(|(reason, at)| *reason == ailment.reason && at.elapsed() < REPEAT_AFTER);
            if last.is_none() {
                kubernetes.tell_claim(&volume, true, &ailment.reason, &ailment.message).await;
            }
            now_told.insert(volume.id, last.unwrap_or((ailment.reason.clone(), Instant::now())));
            if evicts
                && ailment.is_shutdown()
                && let Err(error) = self.evict_pods_of(kubernetes, &volume).await
            {
                tracing::warn!(%error, id = %volume.id, "cannot evict the pod of a filesystem that has shut down");
            }
        }
        *told = now_told;
        Ok(())
    }

    async fn evict_pods_of(&self, kubernetes: &Kubernetes, volume: &Volume) -> Result<()> {
        let Some((claim, _)) = &volume.claim else { return Ok(()) };
        let pods = kubernetes.replaceable_pods(claim).await?;
        // Asked after the pods were listed, so that none of them can be the one with the fresh mount.
        if self.health(volume.id).await?.iter().any(Ailment::is_shutdown) {
            for pod in &pods {
                kubernetes.evict(&claim.0, pod).await?;
                let message = format!("evicted the pod {}, so that the filesystem is mounted afresh", pod[0]);
                kubernetes.tell_claim(volume, true, "PodEvicted", &message).await;
            }
        }
        Ok(())
    }
}
