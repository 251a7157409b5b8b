//! Space that was promised is there.

use std::fs;

use super::attach::attribute;
use crate::rig::{Code, GIB, KINDS, MIB, Rig, noise, refused, write_synced};
use crate::{cmd, sh};

const THIN: &[(&str, &str)] = &[("provisioning", "thin")];

#[test]
fn thick_volumes_stay_allocated_through_mkfs_trimming_and_zeroing() {
    let rig = Rig::new();
    // All at once, so that some take the slow way to a device with discard off.
    for volume in KINDS.map(|kind| rig.claim(kind).kind(kind).up()) {
        let device = volume.attach().unwrap();
        if volume.kind == "raw" {
            sh!("blkdiscard", "--zeroout", "--length=32M", device);
            _ = cmd!("blkdiscard", "--force", device).output();
            _ = cmd!("fallocate", "--punch-hole", "--length=32M", device).output();
        } else {
            _ = cmd!("fstrim", volume.target).output();
        }
        assert!(rig.allocated(&volume) >= volume.size, "the {} volume has holes", volume.kind);
    }
}

#[test]
fn thin_volumes_take_only_what_they_hold_and_give_it_back() {
    let rig = Rig::new();
    rig.claim("thick").up().remove();
    let volume = rig.claim("thin").thin().size(10 * GIB).kind("ext4").up();
    assert_ne!(attribute(&volume.attach().unwrap(), "queue/discard_max_bytes"), "0");
    let empty = rig.allocated(&volume);
    assert!(empty < 100 * MIB);
    write_synced(&volume.data_path(), &noise(1, 64 * MIB)).unwrap();
    assert!(rig.allocated(&volume) >= empty + 60 * MIB);
    fs::remove_file(volume.data_path()).unwrap();
    // ext4 frees the blocks some time after its journal has committed.
    crate::rig::eventually("the space to come back", || {
        sh!("sync", "-f", volume.target);
        sh!("fstrim", volume.target);
        (rig.allocated(&volume) < empty + 8 * MIB).then_some(())
    });
}

#[test]
fn capacity_is_exactly_what_can_be_created() {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        let rig = Rig::on_disk(filesystem, 2 * GIB, &["--reserve=25%"]);
        let capacity = rig.capacity(&[]).unwrap();
        let room = capacity.available_capacity.cast_unsigned();
        assert_eq!(capacity.maximum_volume_size, Some(capacity.available_capacity));
        assert!((GIB..3 * GIB / 2).contains(&room), "{filesystem}: {room}");
        refused(
            rig.claim("large").size(room + MIB).try_create(),
            Code::ResourceExhausted,
            "has room for",
        );
        rig.assert_nothing_left();
        let volume = rig.claim("fits").size(room).up();
        if filesystem == "btrfs" {
            // Its free space is an estimate, which moves as it sets chunks aside for metadata.
            assert!(sh!("lsattr", rig.image(&volume)).split(' ').next().unwrap().contains('C'));
        } else {
            assert_eq!((rig.room(&[]), rig.room(THIN) < 16 * MIB), (0, true), "{filesystem}");
        }
    }
}

#[test]
fn racing_requests_get_all_the_room_and_no_more_even_across_pools_on_one_disk() {
    let sandbox = crate::rig::Sandbox::new();
    let disk = sandbox.disk("disk", "xfs", 2 * GIB);
    let second = format!("--pool=second={}/second", disk.display());
    let rig = Rig::serving(disk.join("first"), sandbox, &[&second]);
    let size = rig.room(&[]) / 11 * 2;
    let claims: Vec<_> = (0..24)
        .map(|n| {
            rig.claim(&n.to_string())
                .kind("raw")
                .size(size)
                .with("pool", ["default", "second"][n % 2])
        })
        .collect();
    let made = std::thread::scope(|scope| {
        let attempts: Vec<_> =
            claims.iter().map(|claim| scope.spawn(|| claim.try_create())).collect();
        attempts.into_iter().filter_map(|attempt| attempt.join().unwrap().ok()).count()
    });
    assert_eq!(made, 5);
}

#[test]
fn thin_promises_stop_at_the_overcommit_ratio_also_after_a_restart() {
    let mut rig = Rig::on_disk("xfs", GIB, &["--overcommit=3"]);
    let thick = rig.room(&[]);
    assert!(rig.room(THIN).abs_diff(3 * thick) <= 3 * MIB);
    let volume = rig.claim("one").thin().size(2 * thick).create();
    rig.server.restart();
    refused(
        rig.claim("two").thin().size(2 * thick).try_create(),
        Code::ResourceExhausted,
        "has room for",
    );
    refused(volume.expand(4 * thick), Code::OutOfRange, "has room for");
    assert!(
        rig.room(&[]).abs_diff(thick / 3) <= 2 * MIB,
        "thick volumes must leave thin ones their share"
    );
    volume.delete().unwrap();
    rig.claim("two").thin().size(2 * thick).create();
}

#[test]
fn a_full_pool_still_lets_volumes_attach_be_written_detach_and_be_deleted() {
    for filesystem in ["ext4", "xfs", "btrfs"] {
        let mut rig = Rig::on_disk(filesystem, GIB, &[]);
        let volume = rig.claim("one").kind("raw").size(64 * MIB).create();
        rig.sandbox.fill(&rig.pool);
        rig.server.restart();
        refused(
            rig.claim("two").thin().size(MIB).try_create(),
            Code::ResourceExhausted,
            "has room for 0 B",
        );
        volume.up();
        volume.write(1).unwrap();
        volume.remove();
        rig.assert_nothing_left();
    }
}

#[test]
fn where_space_cannot_be_reserved_accounting_holds_the_line_and_the_pool_says_so() {
    let sandbox = crate::rig::Sandbox::new();
    // Without extents, ext4 has no fallocate.
    let disk = sandbox.path("pool.disk");
    sh!("mkfs.ext3", "-q", "-b4096", "-m0", disk, "1G");
    let mut rig = Rig::serving(sandbox.mount_disk("pool"), sandbox, &[]);
    assert!(rig.server.log().contains("cannot reserve space"));
    let room = rig.room(&[]);
    let volume = rig.claim("one").kind("raw").size(room - 10 * MIB).up();
    volume.write(1).unwrap();
    rig.server.restart();
    refused(
        rig.claim("two").kind("raw").size(20 * MIB).try_create(),
        Code::ResourceExhausted,
        "has room for",
    );
}

#[test]
fn a_thick_image_that_was_copied_sparsely_is_allocated_again() {
    let rig = Rig::new();
    let volume = rig.claim("one").create();
    sh!("fallocate", "--punch-hole", "--length=200M", rig.image(&volume));
    volume.attach().unwrap();
    assert!(rig.allocated(&volume) >= volume.size);
}
