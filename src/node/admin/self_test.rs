//! `bowline doctor`'s part on a node: a volume goes through its life, by the calls that Kubernetes
//! would make.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::block::{Filesystem, mkfs};
use crate::node::executor::Place;
use crate::node::slot::Slot;
use crate::node::{
    Access, Attachment, Capability, DEFAULT_MAX_FREEZE, DetachMode, Error, Mode, Node, Parameters,
    Result, SizeRange, SnapshotSpec, VolumeSpec,
};
use crate::os::Context;
use crate::pool::{ImageId, Key, Kind, PoolId};
use crate::quantity::MIB;

/// CSI allows no such character in a name.
const TRIAL: &str = "\u{1}trial";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Level {
    Ok,
    Advice,
    Fault,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    pub message: String,
}

impl Finding {
    pub fn new(level: Level, subject: impl ToString, message: impl ToString) -> Self {
        Self { level, subject: subject.to_string(), message: message.to_string() }
    }
}

pub(in crate::node) fn is_self_test(name: &str) -> bool {
    name.starts_with(TRIAL)
}

/// Each node has one in each pool, always under the same names, so that the next can clear up after
/// the last.
struct SelfTest {
    id: ImageId,
    name: String,
    snapshot: SnapshotSpec,
    staging: PathBuf,
    target: PathBuf,
}

impl Node {
    pub async fn self_test(self: &Arc<Self>) -> Vec<Finding> {
        let _alone = self.one_self_test.lock().await;
        let missing = self
            .run(|_| Ok(Filesystem::ALL.map(mkfs::check_installed)))
            .await
            .into_iter()
            .flatten();
        let mut findings: Vec<_> = missing
            .filter_map(Result::err)
            .map(|error| Finding::new(Level::Advice, self.id(), error))
            .collect();
        for slot in &self.slots {
            let subject = format!("{}/{}", self.id(), slot.settings.name);
            let found = self
                .try_pool(slot)
                .await
                .unwrap_or_else(|error| vec![(Level::Fault, error.to_string())]);
            findings.extend(
                found.into_iter().map(|(level, message)| Finding::new(level, &subject, message)),
            );
        }
        findings
    }

    async fn try_pool(self: &Arc<Self>, slot: &Arc<Slot>) -> Result<Vec<(Level, String)>> {
        let look = |node: &Self, slot: &Slot| {
            let pool = slot.reach(node)?;
            pool.check_writable().and_then(|()| pool.check_space())?;
            let drawbacks = [
                (
                    pool.abilities().reflinks,
                    "it has no reflink, so snapshots are copies; an xfs pool makes them instant",
                ),
                (
                    pool.abilities().reserves,
                    "its filesystem cannot reserve space; let nothing else write to it",
                ),
                (
                    pool.fences() || !pool.is_shared(),
                    "its locks do not fence, so failover waits for your word; NFSv4's do",
                ),
            ];
            let drawbacks = drawbacks.into_iter().filter(|(is_fine, _)| !is_fine);
            Ok((
                pool.id(),
                drawbacks.map(|(_, advice)| (Level::Advice, advice.to_owned())).collect::<Vec<_>>(),
            ))
        };
        let (pool, mut found) = self.probe(slot, look).await?;
        let outgrown =
            self.on_pool(Place::Pool(pool), |node, pool| Ok(node.outgrown_volumes(pool))).await?;
        found.extend(outgrown.into_iter().map(|advice| (Level::Advice, advice)));
        let trial = self.trial_in(pool);
        self.end_trial(&trial).await?;
        let outcome = self.run_self_test(&trial, &mut found).await;
        found.insert(
            0,
            match outcome.and(self.end_trial(&trial).await.map_err(|error| ("deleted", error))) {
                Ok(()) => (
                    Level::Ok,
                    "a volume was made, mounted, written, grown, snapshotted and deleted".into(),
                ),
                Err((step, error)) => (Level::Fault, format!("a volume cannot be {step}: {error}")),
            },
        );
        Ok(found)
    }

    fn trial_in(&self, pool: PoolId) -> SelfTest {
        let name = format!("{TRIAL} of {pool} on {}", self.id());
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&name) };
        let [staging, target] =
            ["staging", "target"].map(|part| self.settings.scratch.join(format!("{id}.{part}")));
        SelfTest {
            id,
            snapshot: SnapshotSpec { is_transient: true, ..SnapshotSpec::of(id, name.clone()) },
            name,
            staging,
            target,
        }
    }

    /// An error comes with the step that failed.
    async fn run_self_test(
        self: &Arc<Self>,
        SelfTest { id, name, snapshot, staging, target }: &SelfTest,
        found: &mut Vec<(Level, String)>,
    ) -> Result<(), (&'static str, Error)> {
        let id = *id;
        let at = |step| move |error| (step, error);
        let size = |mebibytes| SizeRange { required: mebibytes * MIB, limit: mebibytes * MIB };
        let access = Access::Mount(Some(Filesystem::Xfs));
        let spec = VolumeSpec::blank(
            name.clone(),
            size(300),
            access,
            Parameters::parse(&HashMap::new()).map_err(at("made"))?,
        );
        self.create(id.pool, spec, None).await.map_err(at("made"))?;
        self.attach(id, Attachment { access, read_only: false, multi_node: false })
            .await
            .map_err(at("attached"))?;
        let capability = Capability {
            access,
            mode: Mode::Writers,
            multi_node: false,
            options: Default::default(),
        };
        self.stage(id, staging.clone(), capability.clone(), Default::default())
            .await
            .map_err(at("mounted"))?;
        self.publish(id, staging.clone(), target.clone(), capability, false)
            .await
            .map_err(at("published"))?;
        let path = target.join("data");
        let write = move |_: &Self| {
            let stored = File::create(path)
                .and_then(|mut file| file.write_all(&[1; 4096]).and(file.sync_all()));
            Ok(stored.doing("write a file")?)
        };
        self.run(write).await.map_err(at("written"))?;
        self.expand(id, size(332)).await.map_err(at("grown"))?;
        self.expand_mounted(id, target.clone(), size(332)).await.map_err(at("grown"))?;
        self.snapshot(snapshot.clone(), DEFAULT_MAX_FREEZE).await.map_err(at("snapshotted"))?;
        let condition = self.volume_health(id).await.map_err(at("examined"))?;
        found.extend(condition.map(|condition| (Level::Advice, condition.message)));
        Ok(())
    }

    async fn end_trial(
        self: &Arc<Self>,
        SelfTest { id, snapshot, staging, target, .. }: &SelfTest,
    ) -> Result<()> {
        self.unpublish(*id, target.clone()).await?;
        self.unstage(*id, staging.clone()).await?;
        _ = fs::remove_dir(staging);
        self.detach(*id, None, DetachMode::Orderly).await?;
        self.delete(snapshot.id()).await?;
        self.delete(*id).await
    }

    /// For a trial that a kill cut short.
    pub(in crate::node) async fn clear_up_after_self_test(self: &Arc<Self>, slot: &Slot) {
        let trial = slot.id().map(|pool| self.trial_in(pool)).filter(|trial| slot.holds(trial.id));
        if let (Some(trial), Ok(_alone)) = (trial, self.one_self_test.try_lock())
            && let Err(error) = self.end_trial(&trial).await
        {
            tracing::warn!(%error, "a trial volume stays for now");
        }
    }
}
