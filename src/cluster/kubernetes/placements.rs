//! Placements in doubt: a ConfigMap for each name, from before its volume is made until it has a PV.

use std::time::Duration;

use k8s_openapi::api::core::v1::PersistentVolume;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::view::Volume;
use super::{Kubernetes, Result, text};
use crate::cluster::snapshots::SNAPSHOT_NAMES;
use crate::pool::{Key, PoolId};

const LABEL: &str = "bowline.csi/placement";
/// Longer than a call can last, so that no call misses both the note and the PV.
const SETTLES_AFTER: Duration = Duration::from_secs(300);

/// A claim that has waited this long for its volume is taken to have been deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

fn name_of(key: Key) -> String {
    format!("bowline-placement-{key}")
}

fn pool_in(note: &Value) -> Option<PoolId> {
    text(note, "/data/pool")?.parse().ok()
}

impl Kubernetes {
    pub(in crate::cluster) async fn recall(&self, name: &str) -> Result<Option<PoolId>> {
        let (notes, note) = (self.notes(), name_of(Key::of(name)));
        let (note, settled) = futures::try_join!(notes.get(&note), self.pool_of_pv(name))?;
        Ok(settled.or(note.as_ref().and_then(pool_in)))
    }

    /// The provisioner gives a PV the name that it gave the volume.
    async fn pool_of_pv(&self, name: &str) -> Result<Option<PoolId>> {
        let volume = self.all::<PersistentVolume>().get(name).await?.as_ref().and_then(Volume::read);
        Ok(volume.filter(|volume| volume.id.key == Key::of(name)).map(|volume| volume.id.pool))
    }

    pub(in crate::cluster) async fn decide(&self, name: &str, proposal: PoolId) -> Result<PoolId> {
        let note_name = name_of(Key::of(name));
        let note =
            json!({"metadata": {"name": note_name, "labels": {LABEL: ""}}, "data": {"name": name, "pool": proposal}});
        while !self.notes().create(note.clone()).await? {
            if let Some(first) = self.notes().get(&note_name).await? {
                return Ok(pool_in(&first).unwrap_or(proposal));
            }
        }
        Ok(proposal)
    }

    pub(in crate::cluster) async fn withdraw(&self, key: Key, pool: PoolId) -> Result<()> {
        match self.notes().get(&name_of(key)).await? {
            Some(note) if pool_in(&note) == Some(pool) => self.remove(&note).await,
            _ => Ok(()),
        }
    }

    async fn remove(&self, note: &Value) -> Result<()> {
        self.notes().delete(&text(note, "/metadata/name").unwrap_or_default(), text(note, "/metadata/uid")).await
    }

    /// Removes the notes that a PV has made needless.
    pub(in crate::cluster) async fn sweep_placements(&self) -> Result<()> {
        for note in self.notes().list(LABEL, |note| Some(note.clone())).await? {
            let made = text(&note, "/metadata/creationTimestamp").and_then(|made| made.parse::<Timestamp>().ok());
            let is_older_than = |age| made.is_some_and(|made| made + age < Timestamp::now());
            let (is_old, is_abandoned) = (is_older_than(SETTLES_AFTER), is_older_than(ABANDONED_AFTER));
            let name = &text(&note, "/data/name").unwrap_or_default();
            // A snapshot can go only where its source is, so its note matters only to a caller that errs.
            if is_abandoned || is_old && (name.starts_with(SNAPSHOT_NAMES) || self.pool_of_pv(name).await?.is_some()) {
                self.remove(&note).await?;
            }
        }
        Ok(())
    }
}
