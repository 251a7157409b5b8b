//! `bowline repair` and `bowline undelete`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use crate::rig::{
    Code, GIB, MIB, Rig, Sandbox, Volume, assert_clean, eventually, names_in, refused,
};
use crate::sh;

fn detached_with_data(rig: &Rig, kind: &str) -> Volume {
    let volume = rig.claim("pvc-1").kind(kind).of_claim("shop", "data").up();
    volume.write(1).unwrap();
    volume.down();
    volume
}

fn remove_copies(rig: &Rig) -> usize {
    let copies = rig.snapshots();
    copies.iter().for_each(|copy| {
        drop(rig.server.command(&["remove-orphan", &copy.snapshot_id, "--yes"]).unwrap())
    });
    copies.len()
}

#[test]
fn a_damaged_filesystem_is_repaired_after_a_copy_of_it_is_kept() {
    for (kind, pool) in [("xfs", "ext4"), ("ext4", "xfs"), ("btrfs", "xfs")] {
        let rig = Rig::on_disk(pool, 2 * GIB, &[]);
        let volume = detached_with_data(&rig, kind);
        assert!(
            rig.server.command(&["repair", "shop/data"]).unwrap().contains("Nothing was wrong"),
            "{kind}"
        );
        volume.up();
        assert!(rig.server.command(&["repair", "pvc-1"]).unwrap_err().contains("stop its pod"));
        volume.down();
        assert_eq!(remove_copies(&rig), 1);

        let image = rig.image(&volume);
        match kind {
            "btrfs" => damage_btrfs(&image),
            _ => File::options()
                .write(true)
                .open(&image)
                .unwrap()
                .write_all_at(&[0; 4096], 0)
                .unwrap(),
        }
        let damaged = sh!("sh", "-c", r#"cksum <"$0""#, image);
        // As with a pod that is stuck: attached, and not mountable.
        if kind != "btrfs" {
            volume.attach().unwrap();
            refused(volume.stage(), Code::Internal, "bowline repair");
        }
        let report = rig.server.command(&["repair", &volume.id]).unwrap();
        let copy = rig.snapshots().pop().unwrap().snapshot_id;
        assert!(report.contains("is repaired") && report.contains(&copy), "{report}");
        assert_eq!(
            sh!("sh", "-c", r#"cksum <"$0""#, crate::rig::file_in(&rig.pool, &copy, "img")),
            damaged
        );
        volume.up();
        volume.assert_holds(1);
        assert_eq!(names_in(&volume.target), ["data"]);
        volume.down();
        assert_clean(kind, &image);
        assert!(rig.allocated(&volume) >= volume.size);
    }
}

/// Makes the superblock miscount the bytes in use, with a checksum to match.
fn damage_btrfs(image: &std::path::Path) {
    let file = File::options().read(true).write(true).open(image).unwrap();
    let mut block = [0; 4096];
    file.read_exact_at(&mut block, 65536).unwrap();
    block[0x7a] ^= 1;
    let step = |sum: u32, byte: &u8| {
        (0..8).fold(sum ^ u32::from(*byte), |sum, _| (sum >> 1) ^ (0x82F6_3B78 * (sum & 1)))
    };
    let checksum = !block[32..].iter().fold(!0, step);
    block[..4].copy_from_slice(&checksum.to_le_bytes());
    file.write_all_at(&block, 65536).unwrap();
}

#[test]
fn nothing_uses_a_volume_until_its_repair_has_ended() {
    let mut rig = Rig::on_disk("xfs", 2 * GIB, &[]);
    let volume = detached_with_data(&rig, "ext4");
    fs::write(&rig.server.failpoint, "hold repair.finished").unwrap();
    std::thread::scope(|scope| {
        let repair = scope.spawn(|| rig.server.command(&["repair", "pvc-1"]).unwrap());
        eventually("the tool", || {
            fs::read_to_string(&rig.server.failpoint).ok().filter(|text| text.starts_with("held"))
        });
        refused(volume.attach(), Code::Aborted, "another call");
        fs::remove_file(&rig.server.failpoint).unwrap();
        repair.join().unwrap();
    });

    fs::write(&rig.server.failpoint, "repair.finished").unwrap();
    rig.server.command(&["repair", "pvc-1"]).unwrap_err();
    rig.server.restart();
    refused(volume.attach(), Code::FailedPrecondition, "was cut off");
    assert!(rig.server.command(&["volumes"]).unwrap().contains("RepairUnfinished"));
    rig.server.command(&["repair", "pvc-1"]).unwrap();
    volume.up();
    volume.assert_holds(1);
    volume.down();

    sh!(
        "dd",
        "if=/dev/zero",
        format!("of={}", rig.image(&volume).display()),
        "bs=1M",
        "count=300",
        "conv=notrunc,fsync"
    );
    assert!(rig.server.command(&["repair", "pvc-1"]).unwrap_err().contains("still damaged"));
    assert_eq!(remove_copies(&rig), 3);
    rig.claim("raw").kind("raw").up();
    assert!(rig.server.command(&["repair", "raw"]).unwrap_err().contains("no filesystem"));
}

fn keeping(flag: &str, time: &str) -> Rig {
    let sandbox = Sandbox::new();
    Rig::serving_as(
        flag,
        sandbox.disk("pool", "xfs", GIB),
        sandbox,
        &[&format!("--keep-deleted=Default={time}")],
    )
}

#[test]
fn a_deleted_volume_comes_back_even_from_a_full_pool_and_through_kills() {
    for flag in ["--pool", "--shared-pool"] {
        let mut rig = keeping(flag, "7 D");
        let volume = detached_with_data(&rig, "ext4");
        let filler = rig.claim("filler").kind("raw").size(rig.room(&[])).create();
        let kept = |rig: &Rig| {
            rig.server.json(&["volumes", "--deleted", "-ojson"]).as_array().unwrap().len()
        };
        for (step, is_deleting) in (0..).flat_map(|step| [(step, true), (step, false)]) {
            let attempt = |rig: &Rig| {
                if is_deleting {
                    volume.delete().is_ok()
                } else {
                    rig.server.command(&["undelete", "shop/data"]).is_ok()
                }
            };
            fs::write(&rig.server.failpoint, step.to_string()).unwrap();
            let was_spared = attempt(&rig);
            fs::remove_file(&rig.server.failpoint).unwrap();
            rig.server.restart();
            // An undelete that was killed at its very end has left nothing to repeat.
            assert!(was_spared || attempt(&rig) || !is_deleting, "{flag}, step {step}");
            assert_eq!(
                (volume.get().is_err(), kept(&rig), rig.snapshots().len()),
                (is_deleting, is_deleting.into(), 0),
                "{flag}, step {step}"
            );
            if was_spared && !is_deleting {
                break;
            }
        }
        volume.delete().unwrap();
        let back = rig.claim("").of_manifests(&rig.server.json(&["undelete", &volume.id]));
        back.up();
        back.assert_holds(1);
        assert!(rig.allocated(&back) >= back.size && rig.room(&[]) <= 2 * MIB);
        assert!(
            rig.server.command(&["undelete", "pvc-1"]).unwrap_err().contains("no deleted volume")
        );

        back.remove();
        filler.delete().unwrap();
        let later = rig.claim("pvc-1").kind("raw").size(MIB);
        rig.server.command(&["remove-orphan", &kept_id(&rig, "filler"), "--yes"]).unwrap();
        eventually("its space", || later.try_create().ok());
        assert!(rig.server.command(&["undelete", "pvc-1"]).unwrap_err().contains("already exists"));
        later.create().delete().unwrap();
        assert!(rig.server.command(&["undelete", "pvc-1"]).unwrap_err().contains("could mean"));
    }
}

fn kept_id(rig: &Rig, name: &str) -> String {
    let kept = rig.server.json(&["volumes", "--deleted", "-ojson"]);
    kept.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()["id"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn a_kept_volume_goes_when_its_time_is_up_and_a_full_disk_still_deletes() {
    let rig = keeping("--pool", "2s");
    let room = rig.room(&[]);
    rig.claim("one").create().delete().unwrap();
    eventually("its time", || names_in(&rig.pool.join("images")).is_empty().then_some(()));
    eventually("its space", || (rig.room(&[]).abs_diff(room) <= 2 * MIB).then_some(()));

    let volume = rig.claim("two").create();
    rig.sandbox.fill(&rig.pool);
    volume.delete().unwrap();
    refused(volume.get(), Code::NotFound, "");
}

#[test]
fn a_volume_that_had_moved_is_undeleted_where_it_was_and_a_shared_one_is_repaired_by_its_holder() {
    let split = crate::rig::split::Split::on_disks([("xfs", GIB); 2], &["--keep-deleted=1h"]);
    let moved = split.on(
        1,
        &split.claim("one").size(16 * MIB).follows().of_claim("shop", "data").on("node-a").create(),
    );
    moved.up();
    moved.write(1).unwrap();
    moved.remove();
    let back = split
        .claim("")
        .used_on("node-b")
        .of_manifests(&split.controller.json(&["undelete", "shop/data"]));
    let returned = split.on(0, &back);
    returned.up();
    returned.assert_holds(1);
    drop((moved, back, returned, split));

    let split = crate::rig::share::Share::Folder.split();
    let shared = split.on(1, &split.claim("one").size(16 * MIB).create());
    shared.up();
    shared.unpublish().and_then(|()| shared.unstage()).unwrap();
    assert!(split.command(&["repair", "one"]).unwrap().contains("Nothing was wrong"));
}

#[test]
fn the_spare_can_take_a_damaged_records_place_and_never_allows_a_format() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").size(16 * MIB).up();
    volume.write(1).unwrap();
    fs::copy(rig.file(&volume, "spare"), rig.file(&volume, "json")).unwrap();
    rig.reboot();
    volume.up();
    volume.assert_holds(1);
}
