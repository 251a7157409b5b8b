//! The driver is killed after each durable step of each operation. Then the call is repeated, or
//! reversed.

use std::fs;

use crate::rig::client::Outcome;
use crate::rig::volume::Level::{self, *};
use crate::rig::{Claim, GIB, MIB, Rig, Sandbox, Volume, assert_clean, eventually};

/// One try: a volume, and the names for copies of it.
struct Case {
    claim: Claim,
    volume: Volume,
    copy: Claim,
}

type Call = fn(&Case) -> Outcome;

fn id_of(case: &Case, prefix: &str, name: &str) -> String {
    format!(
        "{prefix}-{}-{}",
        case.volume.id.split('-').nth(1).unwrap(),
        bowline_csi::pool::Key::of(name)
    )
}

fn delete_copy(case: &Case) -> Outcome {
    Volume { id: id_of(case, "vol", "copy"), ..case.volume.clone() }.delete()
}

fn delete_snapshot(case: &Case) -> Outcome {
    case.volume.controller.delete_snapshot(&id_of(case, "snap", "snap"))
}

fn snapshot(case: &Case) -> Outcome {
    case.volume.snapshot("snap").map(drop)
}

const NOTHING: Call = |_| Ok(());

struct Operation {
    name: &'static str,
    from: Level,
    has_data: bool,
    prepare: Call,
    call: Call,
    reverse: Call,
}

fn operation(name: &'static str, from: Level, call: Call, reverse: Call) -> Operation {
    Operation { name, from, has_data: true, prepare: NOTHING, call, reverse }
}

fn operations() -> Vec<Operation> {
    let (create, delete): (Call, Call) =
        (|case| case.claim.try_create().map(drop), |case| case.volume.delete());
    let (attach, detach): (Call, Call) =
        (|case| case.volume.attach().map(drop), |case| case.volume.detach());
    let (stage, unstage): (Call, Call) = (|case| case.volume.stage(), |case| case.volume.unstage());
    let (publish, unpublish): (Call, Call) =
        (|case| case.volume.publish_as(true), |case| case.volume.unpublish());
    let expand: Call = |case| case.volume.expand(case.volume.size + 160 * MIB).map(drop);
    let restore: Call =
        |case| case.copy.clone().from(&id_of(case, "snap", "snap")).try_create().map(drop);
    vec![
        Operation { has_data: false, ..operation("create", Absent, create, delete) },
        Operation { has_data: false, ..operation("delete", Created, delete, create) },
        Operation { has_data: false, ..operation("format", Attached, stage, unstage) },
        operation("attach", Created, attach, detach),
        operation(
            "attach read-only",
            Created,
            |case| case.volume.attach_as(true).map(drop),
            detach,
        ),
        operation("detach", Attached, detach, attach),
        Operation { prepare: expand, ..operation("stage and grow", Attached, stage, unstage) },
        operation("unstage", Staged, unstage, stage),
        operation("publish", Staged, publish, unpublish),
        Operation { prepare: publish, ..operation("unpublish", Staged, unpublish, publish) },
        operation("expand", Published, expand, NOTHING),
        operation("snapshot", Published, snapshot, delete_snapshot),
        Operation {
            prepare: snapshot,
            ..operation("delete snapshot", Created, delete_snapshot, snapshot)
        },
        Operation { prepare: snapshot, ..operation("restore", Created, restore, delete_copy) },
        operation(
            "clone",
            Published,
            |case| case.copy.clone().from(&case.volume.id).try_create().map(drop),
            delete_copy,
        ),
    ]
}

fn set_up(rig: &Rig, kind: &str, operation: &Operation) -> Case {
    let size = if matches!(kind, "ext4" | "raw") { 16 * MIB } else { 300 * MIB };
    let [claim, copy] = ["one", "copy"].map(|name| rig.claim(name).kind(kind).size(size));
    let volume = claim.create();
    if operation.has_data {
        volume.up();
        volume.write(1).unwrap();
        volume.down();
    }
    let steps: [(_, &dyn Fn() -> Outcome); 3] = [
        (Attached, &|| volume.attach().map(drop)),
        (Staged, &|| volume.stage()),
        (Published, &|| volume.publish()),
    ];
    steps
        .iter()
        .filter(|(level, _)| *level <= operation.from)
        .for_each(|(_, step)| step().unwrap());
    if operation.from == Absent {
        volume.delete().unwrap();
    }
    let case = Case { claim, volume, copy };
    (operation.prepare)(&case).unwrap();
    case
}

fn check_and_clean_up(rig: &Rig, case: &Case, operation: &Operation, reversed: bool) {
    let name = operation.name;
    let copy = Volume { id: id_of(case, "vol", "copy"), ..case.volume.clone() };
    if matches!((name, reversed), ("stage and grow" | "expand on node", false)) {
        let staged = Volume { target: case.volume.staging.clone(), ..case.volume.clone() };
        assert!(
            staged.kind == "raw" || staged.visible_size() > staged.size + 80 * MIB,
            "the repeated call did not grow it"
        );
    }
    let exists = [
        !matches!((name, reversed), ("create", true) | ("delete", false)),
        matches!((name, reversed), ("restore" | "clone", false)),
    ];
    assert_eq!([case.volume.get().is_ok(), copy.get().is_ok()], exists);
    let has_snapshot = matches!(
        (name, reversed),
        ("snapshot", false) | ("delete snapshot", true) | ("restore", _)
    );
    assert_eq!(rig.snapshots().len(), usize::from(has_snapshot));
    let restored = (has_snapshot && !exists[1])
        .then(|| case.copy.clone().from(&id_of(case, "snap", "snap")).create());

    for (volume, _) in [(&case.volume, exists[0]), (&copy, exists[1] || restored.is_some())]
        .into_iter()
        .filter(|(_, exists)| *exists)
    {
        volume.down();
        volume.up();
        if operation.has_data {
            volume.assert_holds(1);
        }
        volume.write(2).unwrap();
        let size = volume.get().unwrap().0;
        assert!(rig.allocated(volume) >= size && volume.visible_size() + 80 * MIB > size);
        volume.down();
        if volume.kind == "ext4" {
            assert_clean("ext4", &rig.image(volume));
        }
        volume.delete().unwrap();
    }
    delete_snapshot(case).unwrap();
    rig.assert_nothing_left();
}

fn killed_anywhere(kind: &str, pool: &str) {
    killed_anywhere_in(Rig::on_disk(pool, 2 * GIB, &[]), kind);
}

fn killed_anywhere_in(mut rig: Rig, kind: &str) {
    let room = rig.room(&[]);
    let mut kills = 0;
    for operation in operations() {
        for (step, reverses) in (0..).flat_map(|step| [(step, false), (step, true)]) {
            let case = set_up(&rig, kind, &operation);
            fs::write(&rig.server.failpoint, step.to_string()).unwrap();
            let outcome = (operation.call)(&case);
            let point = fs::read_to_string(&rig.server.failpoint).unwrap();
            fs::remove_file(&rig.server.failpoint).unwrap();
            if !point.starts_with("killed") {
                outcome.unwrap();
                assert!(step > 0, "{} has no fail point; is the feature on?", operation.name);
                check_and_clean_up(&rig, &case, &operation, false);
                break;
            }
            println!(
                "{}: {point}, then {}",
                operation.name,
                if reverses { "reversed" } else { "repeated" }
            );
            kills += 1;
            rig.server.restart();
            assert!(operation.from < Published || kind == "raw" || !case.volume.is_frozen());
            if reverses { (operation.reverse)(&case) } else { (operation.call)(&case) }.unwrap();
            check_and_clean_up(&rig, &case, &operation, reverses);
        }
        eventually("the room to be as it was", || {
            (rig.room(&[]).abs_diff(room) <= 2 * MIB).then_some(())
        });
    }
    assert!(kills > 100);
}

#[test]
fn an_xfs_volume_on_an_ext4_pool_survives() {
    killed_anywhere("xfs", "ext4");
}

#[test]
fn an_ext4_volume_on_an_xfs_pool_survives() {
    killed_anywhere("ext4", "xfs");
}

#[test]
fn a_btrfs_volume_on_an_xfs_pool_survives() {
    killed_anywhere("btrfs", "xfs");
}

#[test]
fn a_raw_volume_on_an_xfs_pool_survives() {
    killed_anywhere("raw", "xfs");
}

#[test]
fn a_volume_in_a_shared_pool_survives() {
    let sandbox = Sandbox::new();
    killed_anywhere_in(
        Rig::serving_as("--shared-pool", sandbox.disk("pool", "xfs", 2 * GIB), sandbox, &[]),
        "ext4",
    );
}

/// strace kills the program as it makes its Nth write, which a fail point in the driver cannot
/// reach.
fn kill_at_write(nth: u32) -> String {
    format!(
        r#"exec strace -qq -f -o /dev/null -e trace=pwrite64,write -e inject=pwrite64,write:signal=KILL:when={nth} $REAL "$@""#
    )
}

#[test]
fn mkfs_can_be_killed_at_any_write() {
    let mut rig = Rig::new();
    for (kind, nth) in
        ["xfs", "ext4", "btrfs"].into_iter().flat_map(|kind| [1, 2, 5, 13].map(|nth| (kind, nth)))
    {
        let volume = rig.claim("one").kind(kind).create();
        volume.attach().unwrap();
        rig.server.wrap_program(&format!("mkfs.{kind}"), &kill_at_write(nth));
        volume.stage().unwrap_err();
        rig.server.environment.clear();
        rig.server.restart();
        volume.up();
        volume.write(1).unwrap();
        volume.down();
        assert_clean(kind, &rig.image(&volume));
        volume.delete().unwrap();
    }
}

#[test]
fn an_offline_growth_can_be_killed_at_any_write() {
    let mut rig = Rig::with(&["--overcommit=1000"]);
    // Without this capability the driver has to grow ext4 offline.
    rig.server.launcher = vec!["--bounding-set=-sys_resource".into()];
    let mut kills = 0;
    for nth in std::iter::successors(Some(1), |nth| Some(nth + 1 + nth / 2)) {
        let volume = rig.claim("one").kind("ext4").thin().size(16 * MIB).up();
        volume.write(1).unwrap();
        volume.down();
        volume.expand(20 * GIB).and_then(|_| volume.attach()).unwrap();
        rig.server.wrap_program("resize2fs", &kill_at_write(nth));
        if volume.stage().is_ok() {
            break;
        }
        kills += 1;
        rig.server.environment.clear();
        rig.server.restart();
        volume.up();
        volume.assert_holds(1);
        assert!(volume.visible_size() > 18 * GIB, "killed at write {nth}");
        volume.down();
        assert_clean("ext4", &rig.image(&volume));
        volume.delete().unwrap();
    }
    assert!(kills > 5);
}
