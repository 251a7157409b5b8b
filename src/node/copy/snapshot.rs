//! Takes snapshots, alone or as one node's part of a group.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_all};

use super::capture::{Capture, DEFAULT_MAX_FREEZE, Phase, take_together};
use crate::node::executor::Place;
use crate::node::image_locks::ImageLock;
use crate::node::spec::parameters::by_known_key;
use crate::node::{Error, Node, Result, Summary, Volume};
use crate::pool::{Group, ImageId, Key, Kind, Pool, PoolId, Record};

const LONGEST_FREEZE: Duration = Duration::from_secs(3600);
/// How long a group's part waits for the others to get ready. They may have volumes to copy first.
const LONGEST_WAIT_FOR_GROUP: Duration = Duration::from_secs(3600);
/// The same if another call needs one of its volumes.
const GIVES_WAY_AFTER: Duration = Duration::from_secs(10);

/// Reports the next phase of a group snapshot, and waits for the other parts to reach it.
/// Returns false if the group is called off, or if the future that it is given ends first.
pub type Barrier = Box<dyn FnMut(BoxFuture<'static, ()>) -> bool + Send>;

fn meet(barrier: &mut Barrier, phase: Phase, locks: &[ImageLock]) -> Result<()> {
    let give_up = match phase {
        Phase::Taken { thaws_at } => tokio::time::sleep_until(thaws_at.into()).boxed(),
        Phase::Ready => {
            let wanted =
                select_all(locks.iter().map(|lock| lock.wanted.clone().cancelled_owned().boxed()));
            let give_up = async {
                tokio::time::sleep(GIVES_WAY_AFTER).await;
                _ = tokio::time::timeout(LONGEST_WAIT_FOR_GROUP, wanted).await;
            };
            give_up.boxed()
        }
    };
    match barrier(give_up) {
        true => Ok(()),
        false if locks.iter().any(|lock| lock.wanted.is_cancelled()) => Err(Error::GaveWay),
        false => Err(Error::CalledOff),
    }
}

#[derive(Clone, Debug)]
pub struct SnapshotSpec {
    pub name: String,
    pub source: ImageId,
    /// Where the source now is, and so where the snapshot is made.
    pub pool: PoolId,
    pub group: Option<Group>,
    /// Made only to carry a clone elsewhere. It is not listed, and goes by itself if it is
    /// forgotten.
    pub is_transient: bool,
}

impl SnapshotSpec {
    pub fn of(source: ImageId, name: String) -> Self {
        Self { name, source, pool: source.pool, group: None, is_transient: false }
    }

    pub fn id(&self) -> ImageId {
        ImageId { kind: Kind::Snapshot, pool: self.pool, key: Key::of(&self.name) }
    }

    fn existing(&self, pool: &Pool) -> Result<Option<Record>> {
        match pool.record(self.id())? {
            Some(Record { source, .. }) if source != Some(self.source) => Err(self.name_taken()),
            found => Ok(found),
        }
    }

    pub fn name_taken(&self) -> Error {
        Error::NameTaken { name: self.name.clone(), difference: "another source volume".into() }
    }

    fn prepare<'a>(self, node: &'a Node, pool: &'a Pool) -> Result<Capture<'a>> {
        if node
            .pool_with(Kind::Snapshot, self.id().key)
            .is_some_and(|(other, _)| other != pool.id())
        {
            return Err(self.name_taken());
        }
        let record = pool.record(self.source)?.ok_or(Error::NotFound(self.source))?;
        let copy = record.copy(self.id(), self.name);
        let copy = Record {
            group: self.group,
            transient: self.is_transient,
            claim: record.claim.clone(),
            ..copy
        };
        Capture::prepare(Volume { node, pool, record }, copy)
    }
}

/// Reads a VolumeSnapshotClass's parameters, of which there is one: how long a volume may stay
/// frozen.
pub fn max_freeze(given: &HashMap<String, String>) -> Result<Duration> {
    const KEY: &str = "maxFreeze";
    let Some(text) = by_known_key(given, &[KEY])?.remove(KEY) else {
        return Ok(DEFAULT_MAX_FREEZE);
    };
    let limit = humantime::parse_duration(&text.to_lowercase())
        .ok()
        .filter(|limit| !limit.is_zero() && *limit <= LONGEST_FREEZE);
    limit.ok_or_else(|| Error::BadParameter {
        key: KEY,
        problem: format!("{text:?} is not a time up to 1h, such as 10s or 500ms"),
    })
}

impl Node {
    /// Takes the snapshot, or finds that an earlier call did.
    pub async fn snapshot(
        self: &Arc<Self>,
        spec: SnapshotSpec,
        limit: Duration,
    ) -> Result<Summary> {
        let wanted = spec.clone();
        // A repeated call must neither wait for the source nor need it to exist.
        if let Some(existing) = self
            .with_image_lock(Place::HomeOf(spec.id()), spec.id(), move |_, pool| {
                wanted.existing(pool)
            })
            .await?
        {
            return Ok(existing.into());
        }
        Ok(self.snapshot_together(vec![spec], limit, None).await?.remove(0))
    }

    /// Takes all of these new snapshots at one instant, or none.
    pub async fn snapshot_together(
        self: &Arc<Self>,
        specs: Vec<SnapshotSpec>,
        limit: Duration,
        barrier: Option<Barrier>,
    ) -> Result<Vec<Summary>> {
        let Some(first) = specs.first().map(SnapshotSpec::id) else { return Ok(Vec::new()) };
        let locks =
            specs.iter().flat_map(|spec| [spec.id(), spec.source]).map(|id| self.locks.take(id));
        let locks = locks.collect::<Result<Vec<_>>>()?;
        self.on_pool(Place::Pool(first.pool), move |node, _| {
            // Declared first, so that they are released last.
            let locks = locks;
            let pools =
                specs.iter().map(|spec| node.pool(spec.pool)).collect::<Result<Vec<_>>>()?;
            let cross_node_locks = specs.iter().zip(&pools).flat_map(|(spec, pool)| {
                [spec.id(), spec.source].map(|id| pool.lock_across_nodes(id))
            });
            let (_cross_node_locks, mut captures) =
                (cross_node_locks.collect::<Result<Vec<_>, _>>()?, Vec::new());
            for (spec, pool) in specs.into_iter().zip(&pools) {
                if spec.existing(pool)?.is_some() {
                    return Err(Error::Busy(spec.id().to_string()));
                }
                captures.push(spec.prepare(node, pool)?);
            }
            match barrier {
                Some(mut barrier) => take_together(
                    &mut captures,
                    limit,
                    Some(&mut |phase| {
                        meet(&mut barrier, phase, &locks)
                            .map_err(|error| node.check_not_stopping().err().unwrap_or(error))
                    }),
                ),
                None => take_together(&mut captures, limit, None),
            }?;

            let mut made: Vec<Summary> = Vec::new();
            for capture in captures {
                match capture.settle().and_then(|draft| Ok(draft.finish()?)) {
                    Ok(record) => made.push(record.into()),
                    Err(error) => {
                        made.iter()
                            .zip(&pools)
                            .try_for_each(|(snapshot, pool)| pool.delete(snapshot.id))?;
                        return Err(error);
                    }
                }
            }
            Ok(made)
        })
        .await
    }
}
