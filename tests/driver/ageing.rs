//! Room stays as it was promised on volumes with scattered writes, and a snapshot's cost ends with
//! it.

use std::fs;

use super::attach::attribute;
use crate::rig::ageing::{BLOCK, random_blocks};
use crate::rig::{Code, GIB, MIB, Rig, Sandbox, eventually, free_space, refused};
use crate::sh;

const THIN: &[(&str, &str)] = &[("provisioning", "thin")];

fn every_other_block(size: u64) -> Vec<u64> {
    (0..size / BLOCK).step_by(2).collect()
}

#[test]
fn scattered_blocks_that_a_snapshot_shares_can_be_rewritten_on_a_full_xfs_pool() {
    let rig = Rig::on_fast_disk("xfs", 3 * GIB, &[]);
    let volume = rig.claim("database").kind("raw").with("sectorSize", "4096").size(GIB).up();
    let blocks = random_blocks(1, 24 * MIB / BLOCK, GIB);
    volume.scatter(1, &blocks).unwrap();
    volume.snapshot("snap").unwrap();
    rig.claim("neighbour").kind("raw").size(rig.room(&[])).create();
    volume.scatter(2, &blocks).unwrap();
    volume.assert_scattered(2, &blocks);
}

#[test]
fn thin_neighbours_cannot_take_the_blocks_that_a_thick_volumes_extent_map_needs() {
    // What xfs keeps for itself lasts for some 4 GiB of such writes. Here it is made to last for
    // next to none.
    for filesystem in ["xfs", "ext4"] {
        let rig = Rig::on_fast_disk(filesystem, 600 * MIB, &["--reserve=16Mi"]);
        if filesystem == "xfs" {
            sh!("xfs_io", "-x", "-c", "resblks 16", rig.pool);
        }
        let thick = rig.claim("thick").kind("raw").size(256 * MIB).up();
        let thin = rig.claim("thin").kind("raw").thin().size(GIB).up();
        thin.scatter(1, &Vec::from_iter(0..400 * MIB / BLOCK)).unwrap_err();
        rig.sandbox.fill(&rig.pool);
        let blocks = every_other_block(thick.size);
        thick.scatter(1, &blocks).unwrap();
        thick.assert_scattered(1, &blocks);
    }
}

#[test]
fn an_xfs_pool_holds_the_room_for_large_extent_maps_and_gives_it_back() {
    let rig = Rig::on_disk("xfs", 100 * GIB, &[]);
    let held = || {
        let answer = sh!("xfs_io", "-x", "-c", "resblks", rig.pool);
        answer.split_whitespace().find_map(|word| word.parse::<u64>().ok()).unwrap() * BLOCK
    };
    let at_first = held();
    let room = rig.room(&[]);
    let volume = rig.claim("large").kind("raw").size(64 * GIB).create();
    // Sixteen bytes for each block, in map blocks that are half full.
    assert!(held() >= 64 * GIB / BLOCK * 32);
    assert!(
        rig.room(&[]).abs_diff(room - 64 * GIB) <= 2 * MIB,
        "what is held must not count twice"
    );
    volume.delete().unwrap();
    assert_eq!(held(), at_first);
}

#[test]
fn a_pool_of_fragmented_clones_reports_its_room_while_it_is_being_measured() {
    let mut rig = Rig::on_fast_disk("xfs", 4 * GIB, &[]);
    let volume =
        rig.claim("old").kind("raw").thin().with("sectorSize", "4096").size(256 * MIB).up();
    volume.scatter(1, &every_other_block(volume.size)).unwrap();
    volume.down();
    for index in 0..3 {
        rig.claim(&index.to_string())
            .kind("raw")
            .thin()
            .size(volume.size)
            .from(&volume.id)
            .create();
    }
    // Each request for the next few extents takes so long that a walk of them all would outlast any
    // report.
    rig.server.launcher = slowed("ioctl", "20ms");
    rig.server.restart();
    for _ in 0..3 {
        assert!(rig.room(&[]) > GIB && rig.room(THIN) > GIB);
        assert_eq!(
            rig.server.json(&["pools", "--output=json"])[0]["ailment"],
            serde_json::Value::Null
        );
    }
}

/// Options for a server's launcher that delay each of these system calls.
fn slowed(calls: &str, delay: &str) -> Vec<String> {
    let words = format!(
        "strace -DD -f -qq -o /dev/null --seccomp-bpf -e trace={calls} -e inject={calls}:delay_enter={delay}"
    );
    words.split(' ').map(String::from).collect()
}

#[test]
fn kept_volumes_expire_though_reading_all_their_records_takes_long() {
    let mut rig = Rig::with(&["--keep-deleted=1h"]);
    for index in 0..40 {
        rig.claim(&index.to_string()).kind("raw").size(MIB).create().delete().unwrap();
    }
    rig.server.stop();
    let images = rig.pool.join("images");
    sh!(
        "sh",
        "-ec",
        r#"sed -i '/"kept_until"/,/}/s/"secs_since_epoch": [0-9]*/"secs_since_epoch": 1/' "$0"/*.json"#,
        images
    );
    *rig.server.arguments.last_mut().unwrap() = "--keep-deleted=1s".into();
    rig.server.launcher = slowed("read", "15ms");
    rig.server.restart();
    eventually("the first of them to expire", || {
        (crate::rig::names_in(&images).len() < 120).then_some(())
    });
    rig.server.kill();
}

#[test]
fn a_volume_of_small_sectors_gets_direct_io_back_after_its_last_snapshot() {
    let rig = Rig::on_disk("xfs", GIB, &[]);
    let volume = rig.claim("one").kind("raw").size(16 * MIB).up();
    volume.write(1).unwrap();
    let snapshots = ["first", "second"].map(|name| volume.snapshot(name).unwrap());
    for snapshot in &snapshots {
        assert_eq!(rig.record(&volume)["shares"], true);
        rig.delete_snapshot(snapshot).unwrap();
        volume.down();
        volume.up();
    }
    let has_direct_io = || {
        volume.down();
        attribute(&volume.up(), "loop/dio") == "1" && rig.record(&volume)["shares"].is_null()
    };
    eventually("the snapshots' blocks to be freed", || has_direct_io().then_some(()));
    assert_eq!(volume.condition(), "");
    volume.assert_holds(1);
}

fn is_written_in_place(image: &std::path::Path) -> bool {
    sh!("lsattr", image).split(' ').next().unwrap().contains('C')
}

#[test]
fn a_btrfs_folder_with_compression_still_gets_images_that_are_written_in_place() {
    let sandbox = Sandbox::new();
    let disk = sandbox.disk("pool", "btrfs", GIB);
    sh!("btrfs", "property", "set", disk, "compression", "zstd");
    let rig = Rig::serving(disk, sandbox, &[]);
    let volume = rig.claim("one").kind("raw").size(128 * MIB).up();
    assert!(is_written_in_place(&rig.image(&volume)));
    volume.write(1).unwrap();
    volume.assert_can_be_rewritten();
    rig.sandbox.fill(&rig.pool);
    volume.assert_can_be_rewritten();
    volume.remove();
}

#[test]
fn a_btrfs_image_that_was_made_to_be_copied_on_write_is_owed_its_size_and_can_be_snapshotted() {
    let mut rig = Rig::on_disk("btrfs", 2 * GIB, &[]);
    let volume = rig.claim("one").kind("raw").size(256 * MIB).up();
    volume.write(1).unwrap();
    volume.down();
    let room = rig.room(&[]);
    rig.server.stop();
    let outside = rig.pool.join("copy");
    sh!("cp", "--reflink=never", "--sparse=never", rig.image(&volume), outside);
    fs::rename(outside, rig.image(&volume)).unwrap();
    sh!("sync", "-f", rig.pool);
    assert!(!is_written_in_place(&rig.image(&volume)));
    rig.server.restart();
    assert!(rig.room(&[]) < room - 200 * MIB);
    let snapshot = volume.snapshot("snap").unwrap();
    rig.claim("restored").kind("raw").size(256 * MIB).from(&snapshot).up().assert_holds(1);
}

#[test]
fn the_room_of_a_deleted_volume_on_btrfs_can_be_had_at_once() {
    let rig = Rig::on_disk("btrfs", 2 * GIB, &[]);
    let size = rig.room(&[]) * 3 / 4;
    for index in 0..3 {
        let volume = rig.claim(&index.to_string()).kind("raw").size(size).create();
        refused(
            rig.claim("second").kind("raw").size(size).try_create(),
            Code::ResourceExhausted,
            "has room for",
        );
        volume.delete().unwrap();
    }
}

#[test]
fn blocks_that_were_replaced_under_a_btrfs_snapshot_come_back_while_the_volume_is_written() {
    let rig = Rig::on_fast_disk("btrfs", 2 * GIB, &[]);
    let volume = rig.claim("one").kind("raw").size(256 * MIB).up();
    // Its second half stays unwritten.
    let mut seeds = vec![None; usize::try_from(volume.size / BLOCK).unwrap()];
    let mut write = |seed, blocks: &[u64]| {
        volume.scatter(seed, blocks).unwrap();
        blocks.iter().for_each(|block| seeds[usize::try_from(*block).unwrap()] = Some(seed));
    };
    write(1, &Vec::from_iter(0..volume.size / BLOCK / 2));
    sh!("sync", "-f", rig.pool);
    let free = free_space(&rig.pool);

    let snapshot = volume.snapshot("snap").unwrap();
    write(2, &Vec::from_iter((0..volume.size / BLOCK).filter(|block| block % 64 >= 16)));
    rig.delete_snapshot(&snapshot).unwrap();
    let mut round = 2;
    eventually("the room to come back", || {
        round += 1;
        write(round, &random_blocks(round, 8, volume.size));
        sh!("sync", "-f", rig.pool);
        (free_space(&rig.pool) > free - 32 * MIB).then_some(())
    });
    for seed in 1..=round {
        let blocks =
            (0..).zip(&seeds).filter(|(_, last)| **last == Some(seed)).map(|(block, _)| block);
        volume.assert_scattered(seed, &Vec::from_iter(blocks));
    }
    assert!(rig.allocated(&volume) >= volume.size);
}

#[test]
fn an_xfs_pool_that_was_filled_without_room_for_maps_keeps_its_free_space() {
    let mut rig = Rig::on_disk("xfs", 100 * GIB, &["--reserve=100Mi"]);
    let thin = rig.claim("thin").kind("raw").thin().size(GIB).up();
    rig.claim("large").kind("raw").size(64 * GIB).create();
    rig.server.stop();
    sh!("xfs_io", "-x", "-c", "resblks 8192", rig.pool);
    sh!(
        "fallocate",
        format!("--length={}", free_space(&rig.pool) - 200 * MIB),
        rig.pool.join("filler")
    );
    rig.server.restart();
    assert!(free_space(&rig.pool) >= 99 * MIB);
    thin.write(1).unwrap();
}
