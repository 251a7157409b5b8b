//! Deleted volumes that a pool keeps for a while. The image gets a second name, as a snapshot,
//! before it loses its first, and the reverse on the way back. So nothing is copied, and a kill
//! leaves one name too many.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use crate::node::executor::Place;
use crate::node::{Error, Node, Result, Volume};
use crate::pool::{self, ImageId, Key, Kind, Lock, Record};

impl Volume<'_> {
    /// Comes just before the volume's deletion.
    pub(in crate::node) fn keep_in_trash(&self) -> Result<()> {
        let Self { node, pool, record } = self;
        let keeps = node.slot_holding(record.id).and_then(|slot| slot.settings.keeps_deleted);
        let is_worth_keeping = record.id.kind == Kind::Volume && !record.transient;
        let Some(time) = keeps.filter(|_| is_worth_keeping) else { return Ok(()) };
        let Some(image) = pool.image_metadata(record.id)? else { return Ok(()) };
        drop(pool.image(&Record { size: 0, ..record.clone() }, Lock::Exclusive)?);

        // A repeated call finds the same place, and a later volume of the same name another.
        let key = Key::of(&format!("\u{1}deleted {} {}", record.id, image.ino()));
        let id = ImageId { kind: Kind::Snapshot, pool: pool.id(), key };
        let now = SystemTime::now();
        let _locks = (node.locks.take(id)?, pool.lock_across_nodes(id)?);
        let kept = Record {
            id,
            source: Some(record.id),
            taken_at: Some(now),
            kept_until: Some(now + time),
            has_shared_blocks: record.has_shared_blocks,
            family: record.family,
            ..record.for_target()
        };
        match pool.draft_as_link(kept, record.id).and_then(pool::Draft::finish) {
            Err(pool::Error::Os(error)) if error.is_lack_of_space() => {
                tracing::warn!(%error, "the disk has no room even for a record, so the volume is \
                    not kept");
                Ok(())
            }
            kept => Ok(kept.map(drop)?),
        }
    }
}

impl Node {
    /// Makes a deleted volume a volume again, under its name.
    pub async fn undelete(self: &Arc<Self>, kept: ImageId) -> Result<Record> {
        self.with_image_lock(Place::HomeOf(kept), kept, move |node, pool| {
            let record = pool.record(kept)?.filter(|record| record.kept_until.is_some());
            let record = record.ok_or(Error::NotFound(kept))?;
            let id = ImageId { kind: Kind::Volume, pool: pool.id(), key: Key::of(&record.name) };
            let _locks = (node.locks.take(id)?, pool.lock_across_nodes(id)?);
            let inode = |id| pool.image_metadata(id).map(|image| image.map(|image| image.ino()));
            let volume = match pool.record(id)? {
                Some(back) if inode(id)? == inode(kept)? => back,
                None if node.pool_with(id.kind, id.key).is_none() => {
                    // A kept record of format 1 does not say whether its image shares blocks.
                    let has_shared_blocks = pool.abilities().reflinks;
                    let back = Record {
                        id,
                        source: None,
                        taken_at: None,
                        kept_until: None,
                        has_shared_blocks,
                        ..record
                    };
                    pool.draft_as_link(back, kept)?.finish()?
                }
                _ => {
                    return Err(Error::NameTaken {
                        name: record.name,
                        difference: "other data".into(),
                    });
                }
            };
            pool.delete(kept)?;
            pool.review_sharing();
            Ok(volume)
        })
        .await
    }
}
