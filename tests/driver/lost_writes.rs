//! On a pool that can take a failed write for a success, no acknowledged write is lost when it
//! fills.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};

use crate::rig::ageing::{holds_noise, open_direct, write_noise};
use crate::rig::{Code, GIB, MIB, Rig, Sandbox, Volume, eventually, free_space, refused};

const THIN: &[(&str, &str)] = &[("provisioning", "thin")];
const WRITE: u64 = 256 * 1024;

/// Fills `disk` as another program would, while a raw volume goes on writing to new blocks. Then it
/// empties it again. Returns how many writes were acknowledged, and how many of those are lost.
pub fn fill_under_a_writer(volume: &Volume, disk: &Path) -> (usize, usize) {
    let filler = File::create(disk.join("filler")).unwrap();
    let take = |bytes| {
        fallocate(&filler, FallocateFlags::empty(), filler.metadata().unwrap().len(), bytes)
    };
    let device = open_direct(&volume.target).unwrap();
    let mut offsets = (0..).map(|index| index * WRITE);
    let mut acknowledged = Vec::new();
    let mut write = || {
        let offset = offsets.next().unwrap();
        let outcome = write_noise(&device, offset, offset, WRITE).and_then(|()| device.sync_data());
        acknowledged.extend(outcome.ok().map(|()| offset));
    };

    take(free_space(disk) - 160 * MIB).unwrap();
    while take(4 * MIB).is_ok() {
        write();
        std::thread::sleep(Duration::from_millis(50));
    }
    // Each of these finds room for only a part of itself.
    for _ in 0..10 {
        while take(32 * 1024).is_ok() {}
        filler.set_len(filler.metadata().unwrap().len() - WRITE / 2).unwrap();
        write();
    }

    filler.set_len(0).unwrap();
    eventually("the volume to work again", || (volume.visible_size() == volume.size).then_some(()));
    let lost = acknowledged
        .iter()
        .filter(|offset| !holds_noise(&device, **offset, **offset, WRITE))
        .count();
    (acknowledged.len(), lost)
}

fn on_tmpfs(flags: &[&str]) -> Rig {
    let sandbox = Sandbox::new();
    Rig::serving(sandbox.memory("pool", GIB), sandbox, flags)
}

#[test]
fn thin_volumes_are_promised_only_what_is_there_unless_that_very_pool_is_named() {
    for (flags, ratio) in
        [(&[][..], 1), (&["--overcommit=5"], 1), (&["--overcommit=5,Default=3"], 3)]
    {
        let rig = on_tmpfs(flags);
        assert!(rig.room(THIN).abs_diff(ratio * rig.room(&[])) <= 3 * MIB, "{flags:?}");
    }
    let rig = Rig::on_disk("btrfs", GIB, &[]);
    assert_eq!(rig.room(THIN), rig.room(&[]));
}

#[test]
fn a_thin_volume_on_tmpfs_is_stopped_in_time_and_a_thick_one_goes_on() {
    let rig = on_tmpfs(&[]);
    let thin = rig.claim("thin").kind("raw").thin().size(64 * MIB).up();
    let thick = rig.claim("thick").kind("raw").size(64 * MIB).up();
    let (acknowledged, lost) = fill_under_a_writer(&thin, &rig.pool);
    assert!(
        (1..40).contains(&acknowledged) && lost == 0,
        "{lost} of {acknowledged} writes are lost"
    );
    assert_eq!(fill_under_a_writer(&thick, &rig.pool).1, 0);

    assert!(
        !rig.server
            .log()
            .lines()
            .any(|line| line.contains("is stopped") && line.contains(&thick.id))
    );
}

#[test]
fn a_volume_that_writes_through_the_cache_of_an_ext4_pool_is_stopped_too() {
    let sandbox = Sandbox::new();
    let rig = Rig::serving(sandbox.disk_of_large_sectors("pool", "ext4"), sandbox, &[]);
    let volume = rig.claim("buffered").kind("raw").thin().size(64 * MIB).up();
    assert_eq!(volume.condition(), "DirectIoLost");
    assert_eq!(fill_under_a_writer(&volume, &rig.pool).1, 0);
    assert!(rig.server.log().contains("so the volume is stopped"));
}

#[test]
fn a_stopped_filesystem_says_why_is_not_mounted_again_without_room_and_keeps_what_it_synced() {
    let mut rig = on_tmpfs(&[]);
    for kind in ["ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).thin().up();
        volume.write(1).unwrap();
        let filler = rig.sandbox.fill(&rig.pool);
        eventually("the stop", || (volume.condition() == "StoppedForSpace").then_some(()));
        volume.write(2).unwrap_err();
        volume.down();
        volume.attach().unwrap();
        refused(volume.stage(), Code::ResourceExhausted, "could drop a write");

        rig.server.restart();
        rig.server.csi.insists = true;
        fs::remove_file(filler).unwrap();
        eventually("the device to be reconnected", || {
            (volume.condition() != "StoppedForSpace").then_some(())
        });
        let volume =
            Volume { controller: rig.server.csi.clone(), node: rig.server.csi.clone(), ..volume };
        volume.up();
        volume.assert_holds(1);
        volume.write(3).unwrap();
        volume.remove();
    }
}

#[test]
fn a_restart_on_a_full_pool_stops_no_volume_that_has_all_its_blocks() {
    let mut rig = Rig::on_disk("btrfs", GIB, &[]);
    let thick = rig.claim("thick").kind("raw").size(64 * MIB).up();
    let thin = rig.claim("thin").kind("raw").thin().size(64 * MIB).up();
    thick.write(1).unwrap();
    rig.server.stop();
    let filler = File::create(rig.pool.join("filler")).unwrap();
    fallocate(&filler, FallocateFlags::empty(), 0, free_space(&rig.pool) - 16 * MIB).unwrap();
    rig.server.restart();
    eventually("the thin one's stop", || (thin.condition() == "StoppedForSpace").then_some(()));
    // This goes through the same judgement as the watch, and has ended when it returns.
    thick.attach().unwrap();
    assert_ne!(thick.condition(), "StoppedForSpace");
    thick.write(2).unwrap();
}
