//! Placements in doubt: a ConfigMap for each name, from before its volume is made until it has a
//! PV.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;

use super::{field, note};
use crate::kubernetes::view::Volume;
use crate::kubernetes::{Kubernetes, Result};
use crate::pool::{Key, PoolId};

/// Snapshots' names are claimed like volumes', behind this prefix, which no volume's name can have.
pub const SNAPSHOT_NAMES: &str = "\u{1}snapshot ";

const LABEL: &str = "bowline.csi/placement";
/// Longer than a call can last, so that no call misses both the note and the PV.
const SETTLES_AFTER: Duration = Duration::from_secs(300);

/// A claim that has waited this long for its volume is taken to have been deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);

fn name_of(key: Key) -> String {
    format!("bowline-placement-{key}")
}

fn pool_in(note: &ConfigMap) -> Option<PoolId> {
    field(note, "pool")?.parse().ok()
}

impl Kubernetes {
    /// The pool that this name was sent to.
    pub async fn placement(&self, name: &str) -> Result<Option<PoolId>> {
        let notes = self.notes();
        let note_name = name_of(Key::of(name));
        let (note, settled) = futures::try_join!(notes.get(&note_name), self.pool_of_pv(name))?;
        Ok(settled.or(note.as_ref().and_then(pool_in)))
    }

    /// The provisioner gives a PV the name that it gave the volume.
    async fn pool_of_pv(&self, name: &str) -> Result<Option<PoolId>> {
        let volume = self.all().get(name).await?.as_ref().and_then(Volume::read);
        Ok(volume.filter(|volume| volume.id.key == Key::of(name)).map(|volume| volume.id.pool))
    }

    /// Sends the name to `proposal`, unless another controller was first. Returns the pool that
    /// stands.
    pub async fn note_placement(&self, name: &str, proposal: PoolId) -> Result<PoolId> {
        let note = note(
            name_of(Key::of(name)),
            Some(LABEL),
            [("name", name.into()), ("pool", proposal.to_string())],
        );
        while !self.notes().create(&note).await? {
            if let Some(first) = self.notes().get(&note.name_any()).await? {
                return Ok(pool_in(&first).unwrap_or(proposal));
            }
        }
        Ok(proposal)
    }

    pub async fn withdraw_placement(&self, key: Key, pool: PoolId) -> Result<()> {
        match self.notes().get(&name_of(key)).await? {
            Some(note) if pool_in(&note) == Some(pool) => self.remove_placement(&note).await,
            _ => Ok(()),
        }
    }

    async fn remove_placement(&self, note: &ConfigMap) -> Result<()> {
        self.notes().delete(&note.name_any(), note.uid()).await
    }

    /// Removes the notes that a PV has made needless.
    pub async fn sweep_placements(&self) -> Result<()> {
        for note in self.notes().list(LABEL, |note| Some(note.clone())).await? {
            let is_older_than =
                |age| note.creation_timestamp().is_some_and(|made| made.0 + age < Timestamp::now());
            let name = field(&note, "name").unwrap_or_default();
            // A snapshot can go only where its source is, so its note matters only to a caller that
            // errs.
            let is_settled = is_older_than(SETTLES_AFTER)
                && (name.starts_with(SNAPSHOT_NAMES) || self.pool_of_pv(name).await?.is_some());
            if is_settled || is_older_than(ABANDONED_AFTER) {
                self.remove_placement(&note).await?;
            }
        }
        Ok(())
    }
}
