//! All that an operator or a scraper wants to know of a node's pools. These types are also
//! `--output json`.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use crate::block::mount::Source;
use crate::block::{Counters, Mount};
use crate::node::executor::Place;
use crate::node::slot::Slot;
use crate::node::{Condition, Error, Node, Result, Volume};
use crate::pool::{self, ImageId, Kind, Pool, PoolId, Record, Space};

/// Which images a survey is about.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scope {
    Pools,
    Volumes,
    Ailing,
    Snapshots,
    Deleted,
}

impl Scope {
    pub fn kind(self) -> Kind {
        if matches!(self, Self::Snapshots | Self::Deleted) { Kind::Snapshot } else { Kind::Volume }
    }

    pub fn includes(self, record: &Record) -> bool {
        !record.transient && record.kept_until.is_some() == (self == Self::Deleted)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    pub pools: Vec<PoolEntry>,
    pub images: Vec<Entry>,
    /// The pools of which no image is left out.
    pub listed: Vec<PoolId>,
}

impl Survey {
    /// Each pool that is left out, and why.
    pub fn gaps(&self) -> impl Iterator<Item = (&PoolEntry, &Condition)> {
        let unlisted =
            self.pools.iter().filter(|pool| pool.id.is_none_or(|id| !self.listed.contains(&id)));
        unlisted
            .filter(|pool| pool.space.is_none())
            .filter_map(|pool| Some((pool, pool.condition.as_ref()?)))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolEntry {
    pub node: String,
    pub name: String,
    pub id: Option<PoolId>,
    pub shared: bool,
    /// Absent if the pool is out of reach, as is what follows.
    pub space: Option<Space>,
    pub reflink: Option<bool>,
    /// Only for a shared pool.
    pub fencing: Option<bool>,
    #[serde(rename = "ailment")]
    pub condition: Option<Condition>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub id: ImageId,
    pub name: String,
    pub namespace: Option<String>,
    pub claim: Option<String>,
    /// That of its pool or, in a shared one, its holder.
    pub node: Option<String>,
    pub pool: String,
    pub size: u64,
    /// What its image takes in the pool, including what it shares with others.
    pub allocated: u64,
    /// What its filesystem has in use, while that is mounted.
    pub used: Option<u64>,
    pub state: String,
    pub source: Option<ImageId>,
    pub taken_at: Option<String>,
    pub kept_until: Option<String>,
    pub encrypted: bool,
    pub passphrase_changed_at: Option<String>,
    pub io: Option<Counters>,
    #[serde(rename = "ailment")]
    pub condition: Option<Condition>,
}

impl Entry {
    /// Whether this is its id, its name or, unless it is a snapshot, its claim as NAMESPACE/NAME.
    pub fn is_called(&self, given: &str) -> bool {
        let is_volume = self.id.kind == Kind::Volume || self.kept_until.is_some();
        let names = [
            Some(self.id.to_string()),
            Some(self.name.clone()),
            self.full_claim().filter(|_| is_volume),
        ];
        names.into_iter().flatten().any(|name| name.eq_ignore_ascii_case(given.trim()))
    }

    pub fn full_claim(&self) -> Option<String> {
        Some(format!("{}/{}", self.namespace.as_ref()?, self.claim.as_ref()?))
    }

    /// As far as the record tells.
    pub fn new(
        id: ImageId,
        pool: &str,
        record: pool::Result<&Record>,
        allocated: pool::Result<u64>,
    ) -> Self {
        let found = record.as_ref().ok();
        let claim = record.as_ref().ok().and_then(|record| record.claim.clone());
        let time = |time: Option<SystemTime>| {
            time.map(|time| humantime::format_rfc3339_seconds(time).to_string())
        };
        let state = match found {
            None => "unknown",
            Some(record) if record.kept_until.is_some() => "deleted",
            Some(_) if id.kind == Kind::Snapshot => "ready",
            Some(record) if record.attachments().next().is_some() => "attached",
            Some(record) if !record.holders.is_empty() => "unconfirmed",
            Some(record) if record.move_state.is_some() => "moving",
            Some(_) => "detached",
        };
        Self {
            id,
            name: found.map(|record| record.name.clone()).unwrap_or_default(),
            namespace: claim.clone().map(|claim| claim.namespace),
            claim: claim.map(|claim| claim.name),
            node: found.and_then(|record| {
                Some(record.attachments().chain(&record.holders).next()?.node.clone())
            }),
            pool: pool.into(),
            size: found.map_or(0, |record| record.capacity()),
            allocated: *allocated.as_ref().unwrap_or(&0),
            used: None,
            state: state.into(),
            source: found.and_then(|record| record.source),
            taken_at: time(found.and_then(|record| record.taken_at)),
            kept_until: time(found.and_then(|record| record.kept_until)),
            encrypted: found.is_some_and(|record| record.header.is_some()),
            passphrase_changed_at: time(found.and_then(|record| record.passphrase_changed_at)),
            io: None,
            condition: record.and(allocated).err().map(|error| Error::from(error).into()),
        }
    }
}

/// What is wrong with a pool, for all its volumes and for those that may need new blocks.
type Troubles = [Option<Condition>; 2];

impl Node {
    /// Of a shared pool, it gives only the volumes that are attached here, unless `whole` names the
    /// pool.
    pub async fn survey(self: &Arc<Self>, scope: Scope, whole: &[PoolId]) -> Survey {
        let is_whole =
            |pool: &PoolEntry| !pool.shared || pool.id.is_some_and(|id| whole.contains(&id));
        let of_slot = async |slot: &Arc<Slot>| {
            let (mut entry, troubles) =
                self.probe(slot, Self::survey_pool).await.unwrap_or_else(|error| {
                    (
                        PoolEntry { condition: Some(error.into()), ..self.pool_entry(slot) },
                        Troubles::default(),
                    )
                });
            if entry.space.is_none() || scope == Scope::Pools {
                return (entry, Vec::new());
            }
            let name = entry.name.clone();
            let is_whole = is_whole(&entry);
            let list = move |node: &Self, pool: &Pool| {
                let ids = pool.ids(scope.kind(), None, usize::MAX).into_iter();
                let wanted = ids.filter(|id| is_whole || node.attached.lock().contains(id));
                Ok(wanted
                    .filter_map(|id| node.survey_image(pool, &name, id, scope, &troubles))
                    .collect())
            };
            let images = self.on_pool(Place::Slot(Arc::clone(slot)), list).await;
            let images =
                images.map_err(|error| (entry.space, entry.condition) = (None, Some(error.into())));
            (entry, images.unwrap_or_default())
        };
        let (pools, images): (Vec<_>, Vec<_>) =
            join_all(self.slots.iter().map(|slot| of_slot(slot))).await.into_iter().unzip();
        let listed = pools
            .iter()
            .filter(|pool| pool.space.is_some() && is_whole(pool))
            .filter_map(|pool| pool.id)
            .collect();
        Survey { pools, images: images.concat(), listed }
    }

    fn pool_entry(&self, slot: &Slot) -> PoolEntry {
        let node = self.id().into();
        let name = slot.settings.name.clone();
        PoolEntry { node, name, id: slot.id(), shared: slot.is_shared(), ..PoolEntry::default() }
    }

    fn survey_pool(&self, slot: &Slot) -> Result<(PoolEntry, Troubles)> {
        let pool = slot.reach(self)?;
        let troubles = [pool.check_writable(), pool.check_space()]
            .map(|found| Some(Error::from(found.err()?).into()));
        let entry = PoolEntry {
            space: Some(pool.space()?),
            reflink: Some(pool.abilities().reflinks),
            fencing: pool.is_shared().then(|| pool.fences()),
            condition: troubles.iter().flatten().next().cloned(),
            ..self.pool_entry(slot)
        };
        Ok((entry, troubles))
    }

    fn survey_image(
        &self,
        pool: &Pool,
        name: &str,
        id: ImageId,
        scope: Scope,
        troubles: &Troubles,
    ) -> Option<Entry> {
        let mut entry = match pool.record(id) {
            Ok(record) => {
                let volume = Volume {
                    node: self,
                    pool,
                    record: record.filter(|record| scope.includes(record))?,
                };
                let allocated = pool.whole_image(&volume.record).map(|image| image.blocks() * 512);
                let mut entry = Entry::new(id, name, Ok(&volume.record), allocated);
                let [for_all, for_needy] = troubles.clone();
                let of_pool = for_all.clone().or(for_needy.filter(|_| pool.needs_space(id)));
                entry.condition =
                    entry.condition.or_else(|| match for_all.is_none().then(|| volume.examine()) {
                        Some(Err(stopped @ Error::Pool(pool::Error::NearlyFull { .. }))) => {
                            Some(stopped.into())
                        }
                        own => of_pool.or(own?.err().map(Condition::from)),
                    });
                entry
            }
            Err(pool::Error::Elsewhere(_)) => return None,
            // The spare still tells whose it is, so that it can be named to `bowline repair`.
            Err(error) => match pool.spare_record(id) {
                Ok(Some(spare)) => Entry {
                    state: "unknown".into(),
                    ..Entry::new(id, name, Ok(&spare), Err(error))
                },
                _ => Entry::new(id, name, Err(error), Ok(0)),
            },
        };
        if scope == Scope::Ailing && entry.condition.is_none() {
            return None;
        }
        if !pool.is_shared() {
            entry.node = Some(self.id().into());
        }
        entry.io = self.devices.of_image(id, None).first().and_then(|device| device.counters());
        if let Some((path, source)) = self.devices.mounts(id).unwrap_or_default().first() {
            let mount =
                Mount::at(path).ok().flatten().filter(|_| matches!(source, Source::Filesystem(_)));
            let found = mount.and_then(|(mount, _)| mount.statistics().ok());
            entry.used =
                found.map(|found| found.f_blocks.saturating_sub(found.f_bfree) * found.f_frsize);
            entry.state = "in use".into();
        }
        Some(entry)
    }
}
