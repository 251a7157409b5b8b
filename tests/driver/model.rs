//! Random calls, valid and not, against a simple model. `BOWLINE_SOAK_SECONDS` makes it run long.

use std::time::{Duration, Instant};

use crate::rig::ageing::{BLOCK, random_blocks};
use crate::rig::client::Outcome;
use crate::rig::share::Share;
use crate::rig::split::{NODES, Split};
use crate::rig::volume::Level::{self, *};
use crate::rig::{Claim, Code, GIB, KINDS, MIB, Rig, Sandbox, Volume, eventually, names_in};

#[derive(Clone, Copy, Debug)]
enum Call {
    Create,
    Attach,
    Stage,
    Publish,
    Unpublish,
    Unstage,
    Detach,
    Delete,
    Expand,
    Snapshot,
    DeleteSnapshot,
}
use Call::*;

const CALLS: [Call; 11] = [
    Create,
    Attach,
    Stage,
    Publish,
    Unpublish,
    Unstage,
    Detach,
    Delete,
    Expand,
    Snapshot,
    DeleteSnapshot,
];

struct Model {
    fresh: Claim,
    /// The request that made the present volume, or will make the next.
    claim: Claim,
    volume: Volume,
    level: Level,
    /// The size, and the seed of the data.
    content: (u64, Option<u64>),
    snapshot_id: String,
    snapshot: Option<(u64, Option<u64>)>,
    random: fastrand::Rng,
    /// Its writes are scattered, and its pool may refuse whatever needs room.
    ages: bool,
}

impl Model {
    fn new(claim: Claim, seed: u64) -> Self {
        let volume = claim.create();
        let snapshot_id = volume.snapshot(&claim.request.name).unwrap();
        let content = (volume.size, None);
        let random = fastrand::Rng::with_seed(seed);
        Self {
            fresh: claim.clone(),
            claim,
            volume,
            level: Created,
            content,
            snapshot_id,
            snapshot: Some(content),
            random,
            ages: false,
        }
    }

    /// The blocks that go with the data of this seed. They spare the first MiB, and fit any of its
    /// filesystems.
    fn scattered_blocks(&self, seed: u64) -> Vec<u64> {
        let span = self.fresh.request.capacity_range.unwrap().required_bytes.cast_unsigned() / 2;
        random_blocks(seed, 1000, span).into_iter().map(|block| block + MIB / BLOCK).collect()
    }

    fn assert_holds(&self, volume: &Volume, seed: u64) {
        volume.assert_holds(seed);
        if self.ages {
            volume.assert_scattered(seed, &self.scattered_blocks(seed));
        }
    }

    fn go_to(&mut self, node: &str) {
        if let Some(csi) = self.fresh.nodes.get(node) {
            self.volume = self.volume.moved_to(node, csi);
        }
    }

    /// Often a neighbour of the present level, so that all levels are reached.
    fn pick(&mut self) -> Call {
        match self.random.u8(0..10) {
            // With two nodes, the interest is in going from one to the other.
            5..8 if self.fresh.nodes.len() > 1 && self.level > Absent => {
                if self.level == Created {
                    Attach
                } else {
                    CALLS[8 - self.level as usize]
                }
            }
            0..3 if self.level < Published => CALLS[self.level as usize],
            3..5 if self.level > Absent => CALLS[8 - self.level as usize],
            _ => self.random.choice(CALLS).unwrap(),
        }
    }

    fn expected(&self, call: Call) -> Result<Level, Code> {
        let level = self.level;
        let refusal = Err(Code::FailedPrecondition);
        let [at_least, at_most] = [true, false]
            .map(|up| move |bound| Ok(if (level < bound) == up { bound } else { level }));
        match call {
            Snapshot if self.snapshot.is_some() => Ok(level),
            Attach | Stage | Publish | Expand | Snapshot if level == Absent => Err(Code::NotFound),
            Stage if level < Attached => refusal,
            Publish if level < Staged => refusal,
            Unstage if level > Staged => refusal,
            Detach if level > Attached => refusal,
            Delete if level > Created => refusal,
            Create => at_least(Created),
            Attach => at_least(Attached),
            Stage => at_least(Staged),
            Publish => at_least(Published),
            Unpublish => at_most(Staged),
            Unstage => at_most(Attached),
            Detach => at_most(Created),
            Delete => Ok(Absent),
            Expand | Snapshot | DeleteSnapshot => Ok(level),
        }
    }

    fn make(&self, call: Call, grown: u64, deadline: Duration) -> Outcome {
        let csi = self.claim.csi.impatient(deadline);
        let volume = Volume {
            controller: csi.clone(),
            node: self.volume.node.impatient(deadline),
            ..self.volume.clone()
        };
        let mut claim = self.claim.clone();
        claim.csi = csi;
        match call {
            Create => claim.try_create().map(drop),
            Attach => volume.attach().map(drop),
            Stage => volume.stage(),
            Publish => volume.publish(),
            Unpublish => volume.unpublish(),
            Unstage => volume.unstage(),
            Detach => volume.detach(),
            Delete => volume.delete(),
            Expand => volume.expand(grown).map(drop),
            Snapshot => volume.snapshot(&claim.request.name).map(drop),
            DeleteSnapshot => claim.csi.delete_snapshot(&self.snapshot_id),
        }
    }

    fn step(&mut self) {
        let call = match self.pick() {
            // A shared pool takes that for an eviction, which has tests of its own.
            Detach if self.ages && self.level > Attached => Unpublish,
            call => call,
        };
        let content_before = self.content;
        if let (Create, Absent) = (call, self.level) {
            let source = self.snapshot.filter(|_| self.random.bool());
            self.content = source.unwrap_or((self.volume.size, None));
            self.claim = source.map_or(self.fresh.clone(), |(size, _)| {
                self.fresh.clone().size(size).from(&self.snapshot_id)
            });
        }
        // With two nodes, a volume is made on the first and attached on either.
        if let (Attach, Created) = (call, self.level) {
            let node = self.random.choice(NODES).unwrap();
            self.go_to(node);
        }
        let grown =
            (self.content.0 + self.random.u64(0..20) * MIB).min(self.volume.size + 200 * MIB);
        let manner = self.random.u8(0..4);
        let hurry = Duration::from_micros(self.random.u64(50..8000));

        // Like the real callers, this repeats a call until it has an answer. A broken connection
        // has a source.
        let is_answer = |outcome: &Outcome| {
            let is_open = |status: &tonic::Status| {
                std::error::Error::source(status).is_some()
                    || matches!(status.code(), Code::Aborted | Code::Unavailable)
            };
            !outcome.as_ref().is_err_and(is_open)
        };
        let insist = || {
            eventually("an answer", || {
                Some(self.make(call, grown, Duration::from_secs(600))).filter(is_answer)
            })
        };
        let mut outcomes = match manner {
            0 => std::thread::scope(|scope| {
                [(); 2].map(|()| scope.spawn(insist)).map(|twin| twin.join().unwrap()).to_vec()
            }),
            1 => vec![self.make(call, grown, hurry).or_else(|_| insist())],
            2 => vec![insist(), insist()],
            _ => vec![insist()],
        };
        if self.ages && matches!(call, Create | Expand | Snapshot) {
            outcomes.retain(|outcome| {
                !outcome.as_ref().is_err_and(|status| status.message().contains("has room for"))
            });
            if outcomes.is_empty() {
                self.content = content_before;
                return;
            }
        }
        let expected = self.expected(call);
        for outcome in outcomes {
            assert_eq!(
                outcome.clone().map_err(|status| status.code()),
                expected.map(drop),
                "{call:?} at {:?}: {outcome:?}",
                self.level
            );
        }

        let Ok(level) = expected else { return };
        self.level = level;
        match call {
            Expand => self.content.0 = grown,
            Snapshot => {
                self.snapshot = self.snapshot.or(Some(self.content));
                self.snapshot_id =
                    eventually("its id", || self.volume.snapshot(&self.claim.request.name).ok());
            }
            Delete => self.go_to(NODES[0]),
            DeleteSnapshot => self.snapshot = None,
            _ => {}
        }
        if level == Published {
            self.content.1.into_iter().for_each(|seed| self.assert_holds(&self.volume, seed));
            let seed = *self.content.1.insert(self.random.u64(..));
            self.volume.write(seed).unwrap();
            if self.ages {
                self.volume.scatter(seed, &self.scattered_blocks(seed)).unwrap();
            }
        }
    }
}

/// `has_images` is asked whether the pools have so many, and nothing else.
fn compare(sandbox: &Sandbox, models: &[Model], has_images: impl Fn(usize) -> bool) {
    let count = |level| models.iter().filter(|model| model.level >= level).count();
    let snapshots = models.iter().filter(|model| model.snapshot.is_some()).count();
    assert_eq!(sandbox.volume_devices().len(), count(Attached));
    assert_eq!(sandbox.volume_mounts().len(), count(Staged) + count(Published));
    assert!(has_images(count(Created) + snapshots));
    for model in models.iter().filter(|model| model.level > Absent) {
        let (size, holders) = eventually("the record", || model.volume.get().ok());
        assert_eq!((size, !holders.is_empty()), (model.content.0, model.level >= Attached));
    }
}

/// In each round every volume gets a call at the same time, and `meanwhile` runs.
fn play(
    pool: &str,
    mut goes_on: impl FnMut(u32, &Rig) -> bool,
    mut meanwhile: impl FnMut(&mut Rig),
) {
    let mut rig = Rig::on_disk(pool, 8 * GIB, &[]);
    let seed = crate::rig::seed();
    let claims = KINDS
        .map(|kind| rig.claim(kind).kind(kind))
        .into_iter()
        .chain([rig.claim("thin").thin().size(16 * MIB)]);
    let mut models: Vec<_> =
        claims.zip(seed * 100..).map(|(claim, seed)| Model::new(claim, seed)).collect();
    for round in 0.. {
        std::thread::scope(|scope| {
            models.iter_mut().for_each(|model| drop(scope.spawn(|| model.step())));
            meanwhile(&mut rig);
        });
        compare(&rig.sandbox, &models, |images| {
            names_in(&rig.pool.join("images")).len() == 3 * images
        });
        if !goes_on(round, &rig) {
            break;
        }
    }
    for model in &models {
        model.volume.remove();
        rig.delete_snapshot(&model.snapshot_id).unwrap();
    }
    rig.assert_nothing_left();
}

#[test]
fn random_calls_agree_with_the_model() {
    let soak = std::env::var("BOWLINE_SOAK_SECONDS")
        .ok()
        .map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let started = Instant::now();
    let mut samples = Vec::new();
    let goes_on = |round, rig: &Rig| {
        let Some(soak) = soak else { return round < 150 };
        if started.elapsed() >= soak / 10 * u32::try_from(samples.len() + 1).unwrap() {
            let descriptors =
                std::fs::read_dir(format!("/proc/{}/fd", rig.server.pid())).unwrap().count() as u64;
            let sample @ [_, threads, resident] =
                [descriptors, rig.server.status("Threads"), rig.server.status("VmRSS")];
            println!(
                "{:.0?}, round {round}: {descriptors} descriptors, {threads} threads, {resident} KiB resident",
                started.elapsed()
            );
            samples.push(sample);
        }
        samples.len() < 10
    };
    play("xfs", goes_on, |_| {});
    if let (Some(first), Some(last)) = (samples.first(), samples.last()) {
        assert!(
            last[0] <= first[0] + 8 && last[1] <= first[1] + 8 && last[2] <= first[2] * 5 / 4,
            "something grew"
        );
    }
}

#[test]
fn random_calls_agree_with_the_model_though_the_driver_is_killed_at_random() {
    let mut random = fastrand::Rng::with_seed(crate::rig::seed());
    for pool in ["xfs", "ext4"] {
        let kill = |rig: &mut Rig| {
            std::thread::sleep(Duration::from_micros(random.u64(0..20_000)));
            rig.server.restart();
        };
        play(pool, |round, _| round < 80, kill);
    }
}

#[test]
fn volumes_that_follow_agree_with_the_model_though_any_process_is_killed_at_random() {
    let mut split = Split::on_disks([("xfs", 6 * GIB), ("ext4", 6 * GIB)], &[]);
    let seed = crate::rig::seed();
    let claims = [("ext4", "thick"), ("ext4", "thin"), ("raw", "thick"), ("raw", "thin")].map(
        |(kind, provisioning)| {
            split
                .claim(&format!("{kind} {provisioning}"))
                .kind(kind)
                .with("provisioning", provisioning)
                .size(16 * MIB)
        },
    );
    let mut models: Vec<_> = claims
        .into_iter()
        .zip(seed * 100..)
        .map(|(claim, seed)| Model::new(claim.follows().on(NODES[0]), seed))
        .collect();
    let mut random = fastrand::Rng::with_seed(seed);
    for _ in 0..200 {
        std::thread::scope(|scope| {
            models.iter_mut().for_each(|model| drop(scope.spawn(|| model.step())));
            std::thread::sleep(Duration::from_micros(random.u64(0..30_000)));
            if let victim @ 0..3 = random.usize(0..6) {
                split.process(victim).restart();
            }
        });
        let settles_at = |images| {
            eventually("the leftovers to go", || {
                (split.images().iter().sum::<usize>() == images).then_some(true)
            })
        };
        compare(&split.sandbox, &models, settles_at);
    }
    assert!(
        split.nodes.iter().all(|node| node.log().matches("receiving").count() >= 3),
        "too little moved"
    );
    for model in &models {
        eventually("the end", || {
            model
                .volume
                .unpublish()
                .and_then(|()| model.volume.unstage())
                .and_then(|()| model.volume.detach())
                .ok()
        });
        eventually("the end", || {
            model
                .volume
                .delete()
                .and_then(|()| split.controller.csi.delete_snapshot(&model.snapshot_id))
                .ok()
        });
    }
    split.await_images([0, 0]);
    split.sandbox.assert_no_volumes();
}

/// Random calls on volumes that age, while a neighbour keeps taking all the room that the pool
/// offers.
pub fn age(mut rig: Rig, rounds: u32) {
    rig.server.csi.insists = true;
    let seed = crate::rig::seed();
    let small = |name: &str| rig.claim(name).size(32 * MIB);
    let claims = [
        small("raw").kind("raw"),
        small("large sectors").kind("raw").with("sectorSize", "4096"),
        small("ext4").kind("ext4"),
        small("thin").kind("raw").thin(),
    ];
    let new_model = |(claim, seed)| Model { ages: true, ..Model::new(claim, seed) };
    let mut models: Vec<_> = claims.into_iter().zip(seed * 100..).map(new_model).collect();
    let mut random = fastrand::Rng::with_seed(seed);
    let mut kept = Vec::new();
    let mut neighbour: Option<Volume> = None;

    for round in 0..rounds {
        std::thread::scope(|scope| {
            models.iter_mut().for_each(|model| drop(scope.spawn(|| model.step())))
        });
        if round % 10 != 9 {
            continue;
        }
        // Old snapshots are taken in the room that the neighbour leaves for a moment, and outlast
        // their volumes.
        neighbour.take().inspect(|neighbour| neighbour.delete().unwrap());
        while kept.len() > 4 {
            let (snapshot, _, _): (String, _, _) = kept.swap_remove(random.usize(..kept.len()));
            rig.delete_snapshot(&snapshot).unwrap();
        }
        for (index, model) in models.iter().enumerate().filter(|(_, model)| model.level > Absent) {
            let taken = model.volume.snapshot(&format!("round {round} of {index}"));
            kept.extend(taken.ok().map(|snapshot| (snapshot, index, model.content)));
        }
        // Every other time, the models have some room to grow in.
        let leeway = if (rounds - round) % 20 == 1 { 0 } else { 48 * MIB };
        // The free space of a btrfs is an estimate, and moves by itself.
        neighbour = eventually("the neighbour", || match rig.room(&[]).saturating_sub(leeway) {
            0 => Some(None),
            size => rig.claim("neighbour").kind("raw").size(size).try_create().ok().map(Some),
        });
        let is_rewritable = |model: &&Model| {
            model.level == Attached || model.level > Attached && model.volume.kind == "raw"
        };
        for model in models[..3].iter().filter(is_rewritable) {
            model.volume.assert_can_be_rewritten();
        }
    }
    assert!(!kept.is_empty(), "the run showed too little");
    let volumes = models
        .iter()
        .filter(|model| model.level > Absent)
        .map(|model| &model.volume)
        .chain(&neighbour);
    for volume in volumes.clone() {
        volume.down();
        volume.assert_can_be_rewritten();
    }
    volumes.for_each(Volume::remove);
    for (snapshot, index, (size, data)) in kept {
        let mut claim = models[index].fresh.clone().size(size).from(&snapshot);
        claim.request.name = snapshot.clone();
        let restored = claim.up();
        data.into_iter().for_each(|seed| models[index].assert_holds(&restored, seed));
        restored.remove();
        rig.delete_snapshot(&snapshot).unwrap();
    }
}

#[test]
fn thick_volumes_can_be_rewritten_whole_as_they_age_on_a_full_local_pool() {
    for filesystem in ["xfs", "ext4", "btrfs"] {
        // With next to no reserve, a small error in the books shows. Pools that may drop a write
        // keep 64 MiB.
        age(Rig::on_fast_disk(filesystem, GIB, &["--reserve=4Mi", "--overcommit=1"]), 200);
    }
    let sandbox = Sandbox::new();
    age(Rig::serving(sandbox.memory("pool", GIB), sandbox, &["--reserve=64Mi"]), 100);
}

#[test]
fn thick_volumes_can_be_rewritten_whole_as_they_age_on_a_full_shared_pool() {
    let (sandbox, _gluster) = Share::Gluster.make();
    age(Rig::serving_as("--shared-pool", sandbox.path(NODES[0]), sandbox, &["--reserve=64Mi"]), 60);
}
