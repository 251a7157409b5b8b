//! Makes and deletes volumes.

use std::sync::Arc;

use crate::block::mkfs;
use crate::node::admin::self_test::is_self_test;
use crate::node::executor::Place;
use crate::node::slot::permit_of;
use crate::node::stall::RenewedPermit;
use crate::node::{Error, Node, Origin, Result, Summary, Volume, VolumeSpec};
use crate::pool::{ImageId, Key, Kind, Pool, PoolId, Record};

impl Node {
    /// Makes the volume in `pool`, or finds that an earlier call did.
    pub async fn create(
        self: &Arc<Self>,
        pool: PoolId,
        mut spec: VolumeSpec,
        origin: Option<Origin>,
    ) -> Result<Summary> {
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        let lock = self.locks.take(id)?;
        let origin = match origin {
            Some(Origin::Remote(remote)) => {
                let slot = self.slot_at(Place::HomeOf(id)).await?;
                let permit = RenewedPermit::new(permit_of(&slot.pulls).await, &slot);
                Some(Origin::Remote(Box::new(remote.holding(permit))))
            }
            local => local,
        };
        self.on_pool(Place::HomeOf(id), move |node, pool| {
            let _locks = (lock, pool.lock_across_nodes(id)?);
            // In a shared pool a volume is on every node already.
            spec.parameters.follows &= !pool.is_shared();
            if spec.needs_shared_pool && !pool.is_shared() {
                return Err(Error::NotShared);
            }
            if let Some(record) = node.existing(pool, id, &spec)? {
                return Ok(record.into());
            }
            let mut draft = match (origin, spec.source) {
                (Some(origin), _) => node.restore(pool, id, &spec, origin)?,
                // The controller saw the volume, and it has been deleted since.
                (None, Some(_)) => return Err(Error::Busy(id.to_string())),
                (None, None) => {
                    let taken_at = is_self_test(&spec.name).then(std::time::SystemTime::now);
                    let record =
                        Record { transient: taken_at.is_some(), taken_at, ..spec.record(id)? };
                    record.layout.filesystem.map_or(Ok(()), mkfs::check_installed)?;
                    pool.draft(record, 0)?
                }
            };
            node.try_options(&mut draft, spec.mount_options()?)?;
            Ok(draft.finish()?.into())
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
        spec.difference_from(&record)
            .map_or_else(|| Ok(Some(record)), |difference| Err(taken(difference)))
    }

    /// If an image of this name is here or is being made: the pool that its id names, and the name
    /// of the one that has it. This does no I/O.
    pub fn pool_with(&self, kind: Kind, key: Key) -> Option<(PoolId, &str)> {
        self.slots.iter().find_map(|slot| {
            let pool = slot.last_seen()?;
            let moved = || {
                pool.moved_images().moved_in.into_iter().find(|id| (id.kind, id.key) == (kind, key))
            };
            let id = Some(ImageId { kind, pool: pool.id(), key })
                .filter(|id| pool.has(*id))
                .or_else(moved)?;
            Some((id.pool, slot.settings.name.as_str()))
        })
    }

    /// Deleting what is not there succeeds.
    pub async fn delete(self: &Arc<Self>, id: ImageId) -> Result<()> {
        self.with_image_lock(Place::HomeOf(id), id, move |node, pool| {
            if let Some(volume) = pool.record(id)?.map(|record| Volume { node, pool, record }) {
                if let Some(holder) = volume.live_holders().next() {
                    return Err(Error::AttachedTo(holder.node.clone()));
                }
                volume.keep_in_trash()?;
            }
            node.drop_base(pool, id);
            Ok(pool.delete(id)?)
        })
        .await
    }
}
