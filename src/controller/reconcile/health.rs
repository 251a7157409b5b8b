//! Tells claims when their volumes become unhealthy and recover, and may evict the pods of a dead
//! filesystem.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::controller::{Locator, Result};
use crate::kubernetes::Kubernetes;
use crate::kubernetes::view::Volume;
use crate::node::{Condition, Scope};
use crate::pool::ImageId;

/// The resizer runs in every controller's pod, so its election serves this too.
const LEASE: &str = "external-resizer-bowline-csi";
/// Kubernetes forgets an Event after an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy)]
pub struct HealthSettings {
    pub interval: Duration,
    pub evicts: bool,
}

/// The reason that a claim was last told, and when.
type Told = (String, Instant);

struct HealthReconciler {
    locator: Locator,
    kubernetes: Kubernetes,
    evicts: bool,
    told: HashMap<ImageId, Told>,
}

pub async fn report_health(locator: Locator, kubernetes: Kubernetes, settings: HealthSettings) {
    let mut reconciler =
        HealthReconciler { locator, kubernetes, evicts: settings.evicts, told: HashMap::new() };
    loop {
        tokio::time::sleep(settings.interval).await;
        if let Err(error) = reconciler.pass().await {
            tracing::warn!(%error, "cannot report on the volumes' health");
        }
    }
}

impl HealthReconciler {
    async fn pass(&mut self) -> Result<()> {
        if !self.kubernetes.leads(LEASE).await? {
            return Ok(());
        }
        let registry = &self.locator.registry;
        let survey = registry.survey(Scope::Ailing).await;
        let of_pool: HashMap<_, _> =
            survey.gaps().filter_map(|(pool, why)| Some((pool.id?, why))).collect();
        if survey.images.is_empty() && of_pool.is_empty() && self.told.is_empty() {
            return Ok(());
        }
        let of_image: HashMap<_, _> = survey
            .images
            .iter()
            .filter_map(|image| Some((image.id, image.condition.as_ref()?)))
            .collect();
        let mut now_told = HashMap::new();
        for volume in self.kubernetes.volumes().await? {
            let last = self.told.remove(&volume.id);
            let told = match of_image
                .get(&volume.id)
                .or_else(|| of_pool.get(&registry.pool_of(volume.id)))
            {
                Some(condition) => Some(self.report(&volume, condition, last).await),
                None if last.is_some() && self.report_recovery(&volume).await => None,
                None => last,
            };
            now_told.extend(told.map(|told| (volume.id, told)));
        }
        self.told = now_told;
        Ok(())
    }

    async fn report(&self, volume: &Volume, condition: &Condition, last: Option<Told>) -> Told {
        let last =
            last.filter(|(reason, at)| *reason == condition.reason && at.elapsed() < REPEAT_AFTER);
        if last.is_none() {
            self.kubernetes.tell_claim(volume, true, &condition.reason, &condition.message).await;
        }
        if self.evicts
            && condition.is_shutdown()
            && let Err(error) = self.evict_pods_of(volume).await
        {
            tracing::warn!(%error, id = %volume.id, "cannot evict the pod of a filesystem that has \
                shut down");
        }
        last.unwrap_or((condition.reason.clone(), Instant::now()))
    }

    /// A volume is also missing from the survey if its pool has been given up, so this asks about
    /// it.
    async fn report_recovery(&self, volume: &Volume) -> bool {
        let is_healthy =
            self.locator.health(volume.id).await.is_ok_and(|conditions| conditions.is_empty());
        if is_healthy {
            self.kubernetes
                .tell_claim(volume, false, "VolumeHealthy", "the volume is well again")
                .await;
        }
        is_healthy
    }

    async fn evict_pods_of(&self, volume: &Volume) -> Result<()> {
        let Some((claim, _)) = &volume.claim else { return Ok(()) };
        let pods = self.kubernetes.replaceable_pods(claim).await?;
        // Asked after the pods were listed, so that none of them can be the one with the fresh
        // mount.
        if self.locator.health(volume.id).await?.iter().any(Condition::is_shutdown) {
            for pod in &pods {
                self.kubernetes.evict(&claim.namespace, pod).await?;
                let message = format!(
                    "evicted the pod {}, so that the filesystem is mounted afresh",
                    pod.name
                );
                self.kubernetes.tell_claim(volume, true, "PodEvicted", &message).await;
            }
        }
        Ok(())
    }
}
