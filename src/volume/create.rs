//! Makes and deletes volumes.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::slot::Slot;
use super::{Error, Node, Origin, Result, Summary, Volume, VolumeSpec};
use crate::block::mkfs;
use crate::pool::{ImageId, Key, Kind, Pool, PoolId, Record};

/// How long the leavings of a creation are kept for a caller that may yet repeat it.
const ABANDONED_AFTER: Duration = Duration::from_secs(3600);

impl Node {
    /// Makes the volume in `pool`, or finds that an earlier call did.
    pub async fn create(self: &Arc<Self>, pool: PoolId, spec: VolumeSpec, origin: Option<Origin>) -> Result<Summary> {
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        let turn = self.take_turn(id)?;
        let is_pulled = matches!(origin, Some(Origin::Remote(_)));
        let pull =
            if is_pulled { Arc::clone(&self.slot_of(pool).await?.pulls).acquire_owned().await.ok() } else { None };
        self.in_pool(pool, move |node, pool| {
            let (_held, _shared_turn) = ((turn, pull), pool.take_turn(id)?);
            if spec.needs_shared_pool && !pool.is_shared() {
                return Err(Error::NotShared);
            }
            let record = match (node.existing(pool, id, &spec)?, origin, spec.source) {
                (Some(record), ..) => record,
                (None, Some(origin), _) => node.restore(pool, id, &spec, origin)?,
                // The controller saw the volume, and it has been deleted since.
                (None, None, Some(_)) => return Err(Error::Busy(id.to_string())),
                (None, None, None) => {
                    let (size, layout) = spec.plan()?;
                    layout.filesystem.map_or(Ok(()), mkfs::check_installed)?;
                    let record = Record { claim: spec.parameters.claim, ..Record::blank(id, spec.name, size, layout) };
                    pool.draft(record, 0)?.finish()?
                }
            };
            let mut volume = Volume { node, pool, record };
            volume.try_mkfs_options()?;
            Ok(volume.record.into())
        })
        .await
    }

    /// The volume that an earlier call made for `spec`. Fails if its name went to a different one.
    fn existing(&self, pool: &Pool, id: ImageId, spec: &VolumeSpec) -> Result<Option<Record>> {
        let taken = |difference| Error::NameTaken { name: spec.name.clone(), difference };
        let Some(record) = pool.record(id)? else {
            return match self.pool_with(id.kind, id.key).filter(|(other, _)| *other != id.pool) {
                Some((_, name)) => Err(taken(format!("the pool {name:?}"))),
                None => Ok(None),
            };
        };
        spec.difference_from(&record).map_or_else(|| Ok(Some(record)), |difference| Err(taken(difference)))
    }

    /// The id and name of the pool where an image of this name is, or is being made. This does no I/O.
    pub fn pool_with(&self, kind: Kind, key: Key) -> Option<(PoolId, &str)> {
        self.slots.iter().find_map(|slot| {
            let pool = slot.last_seen()?;
            pool.has(ImageId { kind, pool: pool.id(), key }).then(|| (pool.id(), slot.settings.name.as_str()))
        })
    }

    /// Removes, for ever, what was kept for callers that never came back.
    pub(super) async fn sweep(self: Arc<Self>) {
        loop {
            for slot in &self.slots {
                let look =
                    |node: &Self, slot: &Slot| Ok(slot.reach(node)?.abandoned(SystemTime::now() - ABANDONED_AFTER));
                for id in self.look_at(slot, look).await.unwrap_or_default() {
                    let remove = move |_: &Self, pool: &Pool| match pool.record(id)? {
                        Some(record) if !record.transient => Ok(()),
                        _ => Ok(pool.delete(id)?),
                    };
                    let outcome = self.in_turn(id, remove).await;
                    tracing::info!(%id, ?outcome, "sweeping up after a creation that was not repeated");
                }
            }
            tokio::time::sleep(ABANDONED_AFTER / 6).await;
        }
    }

    /// Deleting what is not there succeeds.
    pub async fn delete(self: &Arc<Self>, id: ImageId) -> Result<()> {
        self.in_turn(id, move |node, pool| {
            if let Some(record) = pool.record(id)?
                && let Some(holder) = (Volume { node, pool, record }).live_holders().next()
            {
                return Err(Error::AttachedTo(holder.node.clone()));
            }
            Ok(pool.delete(id)?)
        })
        .await
    }
}
