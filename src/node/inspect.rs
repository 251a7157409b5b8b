//! Questions that change nothing, and so lock no image.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;

use super::devices::shows;
use super::executor::Place;
use super::spec::request::check_sector_size;
use super::{Access, Error, Node, Parameters, Result};
use crate::block::Mount;
use crate::block::mount::Source;
use crate::pool::{self, Group, ImageId, Kind, MovedImages, Pool, PoolId, Record, Room};

/// What the controller needs to know of a volume or snapshot.
#[derive(Clone, Debug)]
pub struct Summary {
    pub id: ImageId,
    /// Zero if the record cannot be read.
    pub size: u64,
    /// What a claim for a copy of it has to ask for.
    pub restore_size: u64,
    pub holders: Vec<String>,
    /// The nodes that it was detached from, and that are not yet known to have stopped.
    pub departed: Vec<String>,
    pub source: Option<ImageId>,
    pub taken_at: Option<SystemTime>,
    pub group: Option<Group>,
    pub follows: bool,
}

impl From<Record> for Summary {
    fn from(record: Record) -> Self {
        let size = record.capacity();
        let restore_size = record.restore_size();
        let Record { id, holders, source, taken_at, group, follows, .. } = record;
        let nodes = |has_left| {
            holders
                .iter()
                .filter(|holder| holder.pending_detach.is_some() == has_left)
                .map(|holder| holder.node.clone())
                .collect()
        };
        Self {
            id,
            size,
            restore_size,
            holders: nodes(false),
            departed: nodes(true),
            source,
            taken_at,
            group,
            follows,
        }
    }
}

#[derive(Clone, Debug)]
pub struct PoolReport {
    pub name: String,
    pub is_shared: bool,
    /// `None` until the pool has been reached.
    pub id: Option<PoolId>,
    pub room: Option<Room>,
    /// Why the pool is out of reach, if it was looked at and is.
    pub problem: Option<String>,
    pub moved_images: MovedImages,
}

/// What someone wants of a volume, or of a copy of it.
#[derive(Clone, Debug, Default)]
pub struct Needs {
    pub accesses: Vec<Access>,
    pub shared_pool: bool,
    pub sector_size: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub enum Usage {
    /// A raw volume has only a size.
    Device { size: u64 },
    /// Each as total, used and available.
    Filesystem { bytes: [u64; 3], inodes: [u64; 3] },
}

impl Node {
    /// Names every pool, and measures the one called `measure`, touching no other's disk.
    /// With none to measure, it tries again those that have never been reached.
    pub async fn pools(
        self: &Arc<Self>,
        measure: Option<&str>,
        enough: Option<u64>,
    ) -> Vec<PoolReport> {
        let reports = self.slots.iter().map(|slot| async move {
            let name = slot.settings.name.clone();
            let room = if let Err(trouble) = slot.check_watched() {
                Err(trouble)
            } else if measure == Some(&name) {
                self.probe(slot, move |node, slot| Ok(Some(slot.reach(node)?.room(enough)?))).await
            } else if measure.is_none() && slot.id().is_none() {
                self.probe(slot, |node, slot| slot.reach(node).map(|_| None)).await
            } else {
                Ok(None)
            };
            let problem = room.as_ref().err().map(ToString::to_string);
            PoolReport {
                name,
                is_shared: slot.is_shared(),
                id: slot.id(),
                room: room.unwrap_or_default(),
                problem,
                moved_images: slot.moved_images(),
            }
        });
        join_all(reports).await
    }

    pub async fn get(self: &Arc<Self>, id: ImageId) -> Result<Summary> {
        self.read(Place::HomeOf(id), move |_, pool| {
            Ok(pool.record(id)?.ok_or(Error::NotFound(id))?.into())
        })
        .await
    }

    /// Up to `most` images of one pool, in order of id, and copied from `source` if that is given.
    /// Fewer means that there are no more.
    pub async fn list(
        self: &Arc<Self>,
        pool: PoolId,
        kind: Kind,
        source: Option<ImageId>,
        mut after: Option<ImageId>,
        most: usize,
    ) -> Result<Vec<Summary>> {
        self.on_pool(Place::Pool(pool), move |node, pool| {
            pool.catch_up()?;
            let mut found = Vec::new();
            while let ids @ [.., last] = &pool.ids(kind, after, most - found.len())[..] {
                found.extend(
                    ids.iter()
                        .filter_map(|id| node.summarise(pool, *id))
                        .filter(|image| source.is_none() || image.source == source),
                );
                after = Some(*last);
            }
            Ok(found)
        })
        .await
    }

    /// A volume whose record is damaged is still listed, and as attached if it has a device.
    fn summarise(&self, pool: &Pool, id: ImageId) -> Option<Summary> {
        match pool.record(id) {
            Ok(record) => record.filter(|record| !record.is_unlisted()).map(Summary::from),
            Err(pool::Error::Elsewhere(_)) => None,
            Err(_) => {
                let is_attached = self.devices.is_mapped(id) || self.attached.lock().contains(&id);
                let holders = is_attached.then(|| self.id().into()).into_iter().collect();
                Some(Summary {
                    id,
                    size: 0,
                    restore_size: 0,
                    holders,
                    departed: Vec::new(),
                    source: None,
                    taken_at: None,
                    group: None,
                    follows: false,
                })
            }
        }
    }

    /// Why the volume does not meet these needs, with these parameters, if it cannot.
    pub async fn objection(
        self: &Arc<Self>,
        id: ImageId,
        Needs { accesses, shared_pool, sector_size }: Needs,
        parameters: Option<Parameters>,
    ) -> Result<Option<String>> {
        let in_pool = self.slot_at(Place::HomeOf(id)).await?.settings.name.clone();
        self.read(Place::HomeOf(id), move |_, pool| {
            let record = pool.record(id)?.ok_or(Error::NotFound(id))?;
            let difference = parameters.and_then(|parameters| {
                let elsewhere =
                    (parameters.pool != in_pool).then(|| format!("the pool {in_pool:?}"));
                elsewhere.or_else(|| parameters.difference_from(&record, pool.is_shared()))
            });
            let refusal = accesses.iter().find_map(|access| access.resolve(&record).err());
            let refusal =
                refusal.or(sector_size.and_then(|size| check_sector_size(&record, size).err()));
            let refusal =
                refusal.or((shared_pool && !pool.is_shared()).then_some(Error::NotShared));
            Ok(refusal
                .map(|error| error.to_string())
                .or(difference.map(|found| format!("the volume has {found}"))))
        })
        .await
    }

    /// `path` may be any mount of the volume, including one that kubelet made.
    pub async fn usage(self: &Arc<Self>, id: ImageId, path: PathBuf) -> Result<Usage> {
        self.run(move |_| {
            let not_there = || Error::NotMountedAt(path.clone());
            let (mount, source) =
                Mount::at(&path)?.filter(|(_, source)| shows(*source, id)).ok_or_else(not_there)?;
            if let Source::Device(number) = source {
                return Ok(Usage::Device { size: number.usable_size().ok_or_else(not_there)? });
            }
            let found = mount.statistics()?;
            let blocks =
                [found.f_blocks, found.f_blocks.saturating_sub(found.f_bfree), found.f_bavail];
            let inodes =
                [found.f_files, found.f_files.saturating_sub(found.f_ffree), found.f_ffree];
            Ok(Usage::Filesystem { bytes: blocks.map(|count| count * found.f_frsize), inodes })
        })
        .await
    }
}
