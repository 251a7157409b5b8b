//! Placements in doubt: a ConfigMap for each name, from before its volume is made until it has a PV.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, ObjectMeta, Preconditions};

use super::{Kubernetes, Result, bounded, is_object_name};
use crate::DRIVER_NAME;
use crate::cluster::snapshots::SNAPSHOT_NAMES;
use crate::pool::{ImageId, Key, Kind, PoolId};

const LABEL: &str = "bowline.csi/placement";
/// Longer than a call can last, so that no call misses both the note and the PV.
const SETTLES_AFTER: Duration = Duration::from_secs(300);

/// A claim that has waited this long for its volume is taken to have been deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

fn name_of(key: Key) -> String {
    format!("bowline-placement-{key}")
}

fn field<'a>(note: &'a ConfigMap, key: &str) -> Option<&'a str> {
    note.data.as_ref()?.get(key).map(String::as_str)
}

fn pool_in(note: &ConfigMap) -> Option<PoolId> {
    field(note, "pool")?.parse().ok()
}

impl Kubernetes {
    pub(in crate::cluster) async fn recall(&self, name: &str) -> Result<Option<PoolId>> {
        let note = name_of(Key::of(name));
        let (note, settled) = futures::try_join!(bounded(self.notes.get_opt(&note)), self.pool_of_pv(name))?;
        Ok(settled.or(note.as_ref().and_then(pool_in)))
    }

    /// The provisioner gives a PV the name that it gave the volume.
    async fn pool_of_pv(&self, name: &str) -> Result<Option<PoolId>> {
        if !is_object_name(name) {
            return Ok(None);
        }
        let source = bounded(self.volumes.get_opt(name)).await?.and_then(|volume| volume.spec?.csi);
        let id = source
            .filter(|csi| csi.driver == DRIVER_NAME)
            .and_then(|csi| ImageId::parse(Kind::Volume, &csi.volume_handle));
        Ok(id.filter(|id| id.key == Key::of(name)).map(|id| id.pool))
    }

    pub(in crate::cluster) async fn decide(&self, name: &str, proposal: PoolId) -> Result<PoolId> {
        let note_name = name_of(Key::of(name));
        let labels = Some([(LABEL.into(), String::new())].into());
        let note = ConfigMap {
            metadata: ObjectMeta { name: Some(note_name.clone()), labels, ..Default::default() },
            data: Some([("name".into(), name.into()), ("pool".into(), proposal.to_string())].into()),
            ..Default::default()
        };
        let first = async {
            match self.notes.create(&Default::default(), &note).await {
                Err(kube::Error::Api(status)) if status.is_already_exists() => self.notes.get(&note_name).await,
                created => created,
            }
        };
        Ok(pool_in(&bounded(first).await?).unwrap_or(proposal))
    }

    pub(in crate::cluster) async fn withdraw(&self, key: Key, pool: PoolId) -> Result<()> {
        match bounded(self.notes.get_opt(&name_of(key))).await? {
            Some(note) if pool_in(&note) == Some(pool) => self.remove(note).await,
            _ => Ok(()),
        }
    }

    /// Removes this very note, and not a later one of its name.
    async fn remove(&self, note: ConfigMap) -> Result<()> {
        let this_one =
            DeleteParams::default().preconditions(Preconditions { uid: note.metadata.uid, resource_version: None });
        bounded(self.notes.delete_opt(&note.metadata.name.unwrap_or_default(), &this_one)).await.map(drop)
    }

    /// Removes, for ever, the notes that a PV has made needless.
    pub(in crate::cluster) async fn sweep_placements(&self) {
        loop {
            if let Err(error) = self.sweep_once().await {
                tracing::warn!(%error, "cannot tidy the notes of placements");
            }
            tokio::time::sleep(SETTLES_AFTER).await;
        }
    }

    async fn sweep_once(&self) -> Result<()> {
        for note in bounded(self.notes.list(&ListParams::default().labels(LABEL))).await? {
            let is_older_than =
                |age| note.metadata.creation_timestamp.as_ref().is_some_and(|made| made.0 + age < Timestamp::now());
            let (is_old, is_abandoned) = (is_older_than(SETTLES_AFTER), is_older_than(ABANDONED_AFTER));
            let name = field(&note, "name").unwrap_or_default();
            // A snapshot can go only where its source is, so its note matters only to a caller that errs.
            if is_abandoned || is_old && (name.starts_with(SNAPSHOT_NAMES) || self.pool_of_pv(name).await?.is_some()) {
                self.remove(note).await?;
            }
        }
        Ok(())
    }
}
