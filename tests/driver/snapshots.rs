//! Snapshots and clones on one node.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::rig::volume::Mode;
use crate::rig::writer::{Writer, blocks_in};
use crate::rig::{
    Code, GIB, KINDS, MIB, Rig, Sandbox, Volume, assert_clean, names_in, noise, refused,
    write_synced,
};
use crate::sh;

fn copies_under_a_writer_are_whole_on(pool: &str) {
    let rig = Rig::on_disk(pool, 4 * GIB, &[]);
    for kind in KINDS.into_iter().filter(|kind| *kind != "raw" || pool != "ext4") {
        let volume = rig.claim(kind).kind(kind).up();
        let writer = Writer::start(&[&volume]);
        if kind != "raw" {
            std::fs::write(volume.target.join("unsynced"), "written before the call").unwrap();
        }
        let acknowledged = writer.acknowledged();
        let snapshot = volume.snapshot(kind).unwrap();
        writer.await_progress();
        let clone = rig.claim("clone").kind(kind).from(&volume.id);
        let restored = rig.claim("restored").kind(kind).from(&snapshot);

        // Both are mounted beside their source, and the larger one fills its claim.
        for copy in [clone.up(), restored.size(600 * MIB).up()] {
            assert!(blocks_in(&copy) >= acknowledged, "{kind} on {pool}");
            assert!(copy.visible_size() > copy.size / 4 * 3 && rig.allocated(&copy) >= copy.size);
            assert!(
                kind == "raw"
                    || std::fs::read(copy.target.join("unsynced")).unwrap()
                        == b"written before the call"
            );
            copy.write(1).unwrap();
            copy.down();
            if kind != "raw" {
                assert_clean(kind, &rig.image(&copy));
            }
            copy.delete().unwrap();
        }
        let (written, outcome) = writer.stop();
        assert_eq!((blocks_in(&volume), outcome.unwrap()), (written, ()));
        volume.remove();
        rig.delete_snapshot(&snapshot).unwrap();
    }
    rig.assert_nothing_left();
}

#[test]
fn copies_under_a_writer_are_whole_on_xfs() {
    copies_under_a_writer_are_whole_on("xfs");
}

#[test]
fn copies_under_a_writer_are_whole_on_btrfs() {
    copies_under_a_writer_are_whole_on("btrfs");
}

#[test]
fn copies_under_a_writer_are_whole_on_ext4() {
    copies_under_a_writer_are_whole_on("ext4");
}

#[test]
fn a_snapshot_outlives_its_source_and_a_restore_its_snapshot() {
    let sandbox = Sandbox::new();
    let other = format!("--pool=other={}", sandbox.disk("other", "ext4", 2 * GIB).display());
    let mut rig = Rig::serving(sandbox.disk("pool", "xfs", 2 * GIB), sandbox, &[&other]);
    let volume = rig.claim("one").up();
    volume.write(1).unwrap();
    let snapshot = volume.snapshot("snap").unwrap();
    volume.write(2).unwrap();
    let clone = rig.claim("clone").with("pool", "other").from(&volume.id);
    clone.up().assert_holds(2);
    assert_eq!(rig.snapshots().len(), 1);
    volume.remove();
    rig.server.restart();
    assert_eq!(volume.snapshot("snap").unwrap(), snapshot);

    let claims = [
        rig.claim("here").from(&snapshot),
        rig.claim("there").with("pool", "other").thin().from(&snapshot),
    ];
    let restored = claims.each_ref().map(|claim| claim.create());
    rig.delete_snapshot(&snapshot).unwrap();
    for (claim, first) in claims.iter().zip(restored) {
        let again = claim.up();
        assert_eq!(again.id, first.id);
        again.assert_holds(1);
        again.remove();
    }
    refused(claims[0].try_create(), Code::NotFound, &snapshot);
    clone.create().remove();
    rig.assert_nothing_left();
}

#[test]
fn a_copy_of_a_crashed_filesystem_recovers_beside_its_source() {
    let rig = Rig::on_disk("xfs", 2 * GIB, &[]);
    for kind in ["xfs", "ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).up();
        volume.write(1).unwrap();
        // The image as a power cut would leave it, with its log still to be replayed.
        let crashed = rig.pool.join("crashed");
        sh!("cp", "--reflink", rig.image(&volume), crashed);
        volume.down();
        std::fs::rename(crashed, rig.image(&volume)).unwrap();
        let clone = rig.claim("clone").kind(kind).from(&volume.id).create();
        for volume in [&volume, &clone] {
            volume.up();
            volume.assert_holds(1);
        }
        [volume, clone].iter().for_each(Volume::remove);
    }
}

#[test]
fn a_restore_that_cannot_work_is_refused_and_never_formats() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("ext4").size(64 * MIB).up();
    let device = rig.claim("raw").kind("raw").size(MIB).up();
    let snapshot = volume.snapshot("one").unwrap();
    let raw = device.snapshot("raw").unwrap();
    refused(
        rig.claim("new").size(32 * MIB).from(&snapshot).try_create(),
        Code::OutOfRange,
        "64 MiB",
    );
    refused(
        rig.claim("new").kind("xfs").from(&snapshot).try_create(),
        Code::InvalidArgument,
        "holds ext4",
    );
    refused(rig.claim("new").from(&raw).try_create(), Code::InvalidArgument, "raw block data");
    refused(
        rig.claim("new").kind("raw").with("sectorSize", "4096").from(&raw).try_create(),
        Code::InvalidArgument,
        "sector size",
    );
    refused(
        rig.claim("one").kind("ext4").size(64 * MIB).from(&snapshot).try_create(),
        Code::AlreadyExists,
        "no source",
    );
    refused(device.snapshot("one"), Code::AlreadyExists, "another source");
    refused(volume.snapshot_with("two", &[("maxFreze", "1s")]), Code::InvalidArgument, "maxFreeze");
    refused(
        volume.snapshot_with("two", &[("maxFreeze", "10")]),
        Code::InvalidArgument,
        "such as 10s",
    );
    assert_eq!((rig.list().unwrap().len(), rig.snapshots().len()), (2, 2));

    // A claim as small as its source's is rounded up as that one was.
    let rounded = rig.claim("rounded").kind("xfs").size(MIB).up();
    assert_eq!(rig.claim("same").size(MIB).from(&rounded.id).up().size, rounded.size);
}

#[test]
fn without_reflink_only_data_is_copied_and_only_once() {
    let rig = Rig::on_disk("ext4", 2 * GIB, &[]);
    let volume = rig.claim("one").kind("raw").size(GIB).up();
    volume.write(1).unwrap();
    let snapshot = volume.snapshot("snap").unwrap();
    let image = || rig.pool.join(format!("images/{snapshot}.img")).metadata().unwrap();
    let first = image();
    assert!(std::os::unix::fs::MetadataExt::blocks(&first) * 512 < 2 * MIB);
    volume.write(2).unwrap();
    assert_eq!(
        (volume.snapshot("snap").unwrap(), image().modified().unwrap()),
        (snapshot.clone(), first.modified().unwrap())
    );
}

#[test]
fn a_raw_volume_that_is_being_written_is_refused_without_reflink() {
    let rig = Rig::on_disk("ext4", 2 * GIB, &[]);
    let volume = rig.claim("one").kind("raw").up();
    write_synced(&volume.target, &noise(0, 200 * MIB)).unwrap();
    let writer = Writer::start(&[&volume]);
    refused(volume.snapshot("snap"), Code::FailedPrecondition, "could be torn");
    refused(
        rig.claim("clone").kind("raw").from(&volume.id).try_create(),
        Code::FailedPrecondition,
        "could be torn",
    );
    assert_eq!(names_in(&rig.pool.join("images")).len(), 3);
    let (written, _) = writer.stop();

    // What sits in the device's cache counts as written.
    let device = File::options().write(true).open(&volume.target).unwrap();
    device.write_all_at(&noise(written, 4096), written * 4096).unwrap();
    let snapshot = volume.snapshot("snap").unwrap();
    assert_eq!(blocks_in(&rig.claim("restored").kind("raw").from(&snapshot).up()), written + 1);
}

#[test]
fn a_copy_that_would_take_too_long_is_refused_before_any_freeze() {
    let rig = Rig::on_disk("ext4", 2 * GIB, &[]);
    let volume = rig.claim("one").up();
    write_synced(&volume.data_path(), &noise(1, 150 * MIB)).unwrap();
    let record = || rig.file(&volume, "json").metadata().unwrap().modified().unwrap();
    let before = record();
    let error = volume.snapshot_with("snap", &[("MAXFREEZE", " 1 MS ")]).unwrap_err();
    assert!(
        ["would keep the volume frozen", "stop the pod", "maxFreeze", "reflink"]
            .iter()
            .all(|words| error.message().contains(words)),
        "{error}"
    );
    assert_eq!(record(), before, "a freeze is recorded before it is made");

    // With its pod stopped there is nobody to keep waiting.
    volume.down();
    volume.snapshot_with("snap", &[("maxFreeze", "1ms")]).unwrap();
}

#[test]
fn an_overrun_thaws_and_is_not_repeated_even_after_a_restart() {
    let mut rig = Rig::on_disk("xfs", GIB, &[]);
    let volume = rig.claim("one").up();
    // A reflink is expected to take no time, so only the attempt shows that this limit is too
    // short.
    let attempt = || {
        refused(
            volume.snapshot_with("snap", &[("maxFreeze", "1us")]),
            Code::FailedPrecondition,
            "not tried again",
        )
    };
    attempt();
    assert!(!volume.is_frozen() && rig.snapshots().is_empty());
    let record = rig.file(&volume, "json");
    let before = record.metadata().unwrap().modified().unwrap();
    rig.server.restart();
    attempt();
    assert_eq!(record.metadata().unwrap().modified().unwrap(), before, "it was frozen again");
    volume.snapshot("snap").unwrap();
}

#[test]
fn a_freeze_is_lifted_after_a_kill_but_someone_elses_is_left() {
    let mut rig = Rig::on_disk("ext4", 2 * GIB, &[]);
    for kind in ["xfs", "ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).up();
        std::fs::write(&rig.server.failpoint, "cut.frozen").unwrap();
        volume.snapshot(kind).unwrap_err();
        assert!(volume.is_frozen());
        rig.server.restart();
        assert!(!volume.is_frozen());

        volume.write(1).unwrap();
        sh!("fsfreeze", "--freeze", volume.target);
        let snapshot = volume.snapshot(kind).unwrap();
        rig.server.restart();
        assert!(volume.is_frozen());
        volume.remove();
        let restored = rig.claim("restored").kind(kind).from(&snapshot).up();
        restored.assert_holds(1);
        restored.remove();
    }
}

#[test]
fn a_snapshot_that_could_starve_a_thick_volume_is_refused() {
    for pool in ["xfs", "ext4"] {
        let rig = Rig::on_disk(pool, GIB, &["--reserve=32Mi"]);
        let volume = rig.claim("one").kind("raw").size(200 * MIB).up();
        let rewrite = |seed| write_synced(&volume.target, &noise(seed, 200 * MIB)).unwrap();
        rewrite(1);
        let before = rig.room(&[]);
        let first = volume.snapshot("first").unwrap();
        assert!((before - rig.room(&[])).abs_diff(200 * MIB) <= 2 * MIB, "{pool}");

        let filler = rig.claim("filler").kind("raw").size(rig.room(&[])).create();
        rewrite(2);
        refused(volume.snapshot("second"), Code::FailedPrecondition, "has room for");
        rig.delete_snapshot(&first).unwrap();
        filler.delete().unwrap();
        assert!(rig.room(&[]).abs_diff(before) <= 2 * MIB, "{pool}");
    }
}

#[test]
fn a_backup_reads_a_snapshot_through_a_read_only_claim_that_reserves_no_room() {
    for (pool, kind) in [("xfs", "xfs"), ("xfs", "raw"), ("btrfs", "btrfs"), ("ext4", "ext4")] {
        let mut rig = Rig::on_disk(pool, 2 * GIB, &[]);
        let volume = rig.claim("one").kind(kind).size(500 * MIB).up();
        volume.write(1).unwrap();
        let snapshot = volume.snapshot("backup").unwrap();
        rig.claim("filler").size(rig.room(&[]) - 40 * MIB).create();

        let claim = rig.claim("mover").kind(kind).size(500 * MIB).from(&snapshot);
        refused(claim.try_create(), Code::ResourceExhausted, "has room for");
        let reader = claim.mode(Mode::MultiNodeReaderOnly).up();
        rig.server.restart();
        reader.assert_holds(1);
        reader.write(2).unwrap_err();
        reader.down();
        refused(reader.expand(GIB), Code::OutOfRange, "only to be read");
        let insistent = Volume { mode: Mode::SingleNodeWriter, ..reader };
        insistent.up();
        insistent.write(2).unwrap_err();
        insistent.remove();
        rig.delete_snapshot(&snapshot).unwrap();
    }
}

#[test]
fn thin_volumes_cannot_be_promised_what_a_snapshotted_thick_one_needs() {
    let rig = Rig::on_disk("xfs", GIB, &[]);
    let volume = rig.claim("thick").kind("raw").size(64 * MIB).up();
    write_synced(&volume.target, &noise(1, 64 * MIB)).unwrap();
    let claim = rig.claim("thin").thin().size(GIB);
    let thin = claim.create();
    refused(volume.snapshot("snap"), Code::FailedPrecondition, "has room for");
    thin.delete().unwrap();
    volume.snapshot("snap").unwrap();
    refused(claim.try_create(), Code::ResourceExhausted, "has room for");
}
