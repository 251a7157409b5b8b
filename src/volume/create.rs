//! Makes and deletes volumes.

use std::sync::Arc;

use super::{Error, Node, Result, Summary, Volume, VolumeSpec};
use crate::block::mkfs;
use crate::pool::{ImageId, Key, Kind, Pool, PoolId, Record};

impl Node {
    /// Makes the volume in `pool`, or finds that an earlier call did.
    pub async fn create(self: &Arc<Self>, pool: PoolId, spec: VolumeSpec) -> Result<Summary> {
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        self.in_turn(id, move |node, pool| {
            let record = match node.existing(pool, id, &spec)? {
                Some(record) => record,
                None => {
                    let (size, layout) = spec.plan()?;
                    layout.filesystem.map_or(Ok(()), mkfs::check_installed)?;
                    let record = Record { claim: spec.parameters.claim, ..Record::blank(id, spec.name, size, layout) };
                    pool.create(&record).map(|()| record)?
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

    /// Deleting what is not there succeeds.
    pub async fn delete(self: &Arc<Self>, id: ImageId) -> Result<()> {
        self.in_turn(id, move |node, pool| {
            if let Some(record) = pool.record(id)?
                && let Some(holder) = (Volume { node, pool, record }).live_holder()?
            {
                return Err(Error::AttachedTo(holder.node));
            }
            Ok(pool.delete(id)?)
        })
        .await
    }
}
