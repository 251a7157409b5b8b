//! A bad disk gives a clear error and bad health, harms no other pool, and is well again once it is
//! mended.

use std::fs;
use std::time::Duration;

use bowline_csi::csi::proto::*;

use crate::rig::{Code, GIB, MIB, Rig, Sandbox, Volume, eventually, noise, refused, write_synced};
use crate::{call, sh};

/// The reason that the volume is unwell, on which the controller and the node must agree.
fn health(volume: &Volume) -> String {
    let request =
        ControllerGetVolumeHealthRequest { volume_id: volume.id.clone(), ..Default::default() };
    let controllers = call!(volume.controller, controller.controller_get_volume_health(request))
        .unwrap()
        .volume_health;
    let reason =
        controllers.unwrap().health_statuses.pop().map(|entry| entry.reason).unwrap_or_default();
    assert_eq!(reason, volume.condition());
    reason
}

fn pool_health(rig: &Rig) -> Vec<String> {
    let entries = call!(rig, node.node_get_storage_health(NodeGetStorageHealthRequest::default()))
        .unwrap()
        .backend_health;
    entries.into_iter().map(|entry| entry.reason).collect()
}

fn with_a_good_pool_beside(filesystem: &str) -> Rig {
    let sandbox = Sandbox::new();
    let good = format!("--pool=good={}", sandbox.path("good").display());
    Rig::serving(sandbox.disk("pool", filesystem, GIB), sandbox, &[&good])
}

#[track_caller]
fn assert_the_good_pool_works(rig: &Rig) {
    let volume = rig.claim("bystander").with("pool", "good").size(16 * MIB).up();
    assert!(health(&volume).is_empty() && rig.room(&[("pool", "good")]) > 0);
    volume.remove();
}

#[test]
fn something_else_fills_the_disk() {
    for filesystem in ["xfs", "ext4"] {
        let rig = with_a_good_pool_beside(filesystem);
        let [thick, thin] = [rig.claim("thick"), rig.claim("thin").thin()]
            .map(|claim| claim.kind("raw").size(64 * MIB).up());
        let filler = rig.sandbox.fill(&rig.pool);
        assert_eq!(
            [health(&thick), health(&thin), pool_health(&rig).concat()],
            ["", "PoolShortOfSpace", "PoolShortOfSpace"]
        );
        write_synced(&thick.target, &noise(1, 64 * MIB)).unwrap();
        write_synced(&thin.target, &noise(1, 64 * MIB)).unwrap_err();
        refused(thick.snapshot("snap"), Code::FailedPrecondition, "has room for");
        assert_the_good_pool_works(&rig);

        fs::remove_file(filler).unwrap();
        eventually("health", || {
            (pool_health(&rig).is_empty() && health(&thin).is_empty()).then_some(())
        });
        thin.write(1).unwrap();
    }
}

#[test]
fn thin_volumes_reach_the_reserve() {
    let rig = Rig::on_disk("xfs", 400 * MIB, &["--reserve=200Mi"]);
    let volume = rig.claim("one").kind("raw").thin().up();
    write_synced(&volume.target, &noise(1, rig.room(&[]) + 80 * MIB)).unwrap();
    assert_eq!([health(&volume), pool_health(&rig).concat()], ["PoolShortOfSpace"; 2]);
    refused(
        rig.claim("two").thin().size(MIB).try_create(),
        Code::ResourceExhausted,
        "has room for 0 B",
    );
    refused(volume.expand(GIB), Code::OutOfRange, "has room for 0 B");
    sh!("blkdiscard", "--force", volume.target);
    eventually("health", || health(&volume).is_empty().then_some(()));
    rig.claim("two").thin().size(MIB).create();
}

#[test]
fn the_pool_turns_read_only() {
    let mut rig = with_a_good_pool_beside("xfs");
    let volume = rig.claim("one").create();
    sh!("mount", "-oremount,ro", rig.pool);
    for restarts in [false, true] {
        if restarts {
            rig.server.restart();
        }
        for outcome in
            [volume.attach().map(drop), volume.delete(), rig.claim("two").try_create().map(drop)]
        {
            refused(outcome, Code::Unavailable, "Read-only file system");
        }
        assert_eq!([health(&volume), pool_health(&rig).concat()], ["PoolOutOfReach"; 2]);
        assert_eq!(rig.room(&[]), 0);
        assert_the_good_pool_works(&rig);
    }
    sh!("mount", "-oremount,rw", rig.pool);
    volume.up();
    assert!(health(&volume).is_empty() && pool_health(&rig).is_empty());
    // What the pool can do could not be tried at start-up, and must not stay unknown.
    let record = rig.pool.join(format!("images/{}.json", volume.snapshot("snap").unwrap()));
    assert!(fs::read_to_string(record).unwrap().contains(r#""shares": true"#));
}

#[test]
fn the_pool_hangs() {
    let rig = with_a_good_pool_beside("ext4");
    let volume = rig.claim("one").create();
    sh!("fsfreeze", "--freeze", rig.pool);
    // The driver could not be killed while it waits, so a failure has to thaw too.
    let checks = std::panic::AssertUnwindSafe(|| {
        let impatient = rig.impatient(Duration::from_millis(20));
        Volume { controller: impatient.clone(), ..volume.clone() }.attach().unwrap_err();
        for index in 0..100 {
            let mut claim = rig.claim(&index.to_string()).kind("raw").size(MIB);
            claim.csi = impatient.clone();
            claim.try_create().map(drop).unwrap_err();
        }
        assert_eq!([health(&volume), pool_health(&rig).concat()], ["PoolOutOfReach"; 2]);
        assert!(rig.room(&[]) == 0 && rig.server.status("Threads") < 80);
        assert_the_good_pool_works(&rig);
    });
    let outcome = std::panic::catch_unwind(checks);
    sh!("fsfreeze", "--unfreeze", rig.pool);
    outcome.unwrap();
    eventually("the attach", || volume.attach().ok());
    assert!(health(&volume).is_empty());
}

#[test]
fn the_disk_is_not_mounted_at_boot() {
    let mut rig = with_a_good_pool_beside("ext4");
    let volume = rig.claim("one").create();
    rig.server.kill();
    sh!("umount", rig.pool);
    rig.server.restart();
    assert_eq!([health(&volume), pool_health(&rig).concat()], ["PoolOutOfReach"; 2]);
    assert_the_good_pool_works(&rig);
    rig.sandbox.mount_disk("pool");
    assert!(health(&volume).is_empty() && pool_health(&rig).is_empty());
}

#[test]
fn a_record_is_cut_short_or_an_image_is_short_or_missing() {
    let rig = Rig::new();
    let [volume, other] = ["one", "other"].map(|name| rig.claim(name).size(16 * MIB).create());
    let aside = rig.sandbox.path("aside");
    for (extension, stand_in, reason) in [
        ("json", Some("{\"form"), "RecordDamaged"),
        ("img", Some(""), "ImageShort"),
        ("img", None, "ImageMissing"),
    ] {
        let path = rig.file(&volume, extension);
        fs::rename(&path, &aside).unwrap();
        stand_in.into_iter().for_each(|text| fs::write(&path, text).unwrap());
        assert_eq!([health(&volume), health(&other), pool_health(&rig).concat()], [reason, "", ""]);
        fs::rename(&aside, &path).unwrap();
        assert_eq!(health(&volume), "");
    }
}

#[test]
fn a_filesystem_that_has_shut_down_is_unwell_until_it_is_staged_again() {
    let rig = Rig::new();
    for kind in ["xfs", "ext4"] {
        let volume = rig.claim(kind).kind(kind).up();
        sh!("xfs_io", "-x", "-c", "shutdown", volume.target);
        assert_eq!(health(&volume), "FilesystemShutDown");
        volume.down();
        volume.up();
        assert_eq!(health(&volume), "");
    }
}

#[test]
fn the_pod_that_replaces_one_with_a_dead_filesystem_gets_a_fresh_mount() {
    let mut rig = Rig::new();
    for (kind, kill_at) in [("xfs", ""), ("ext4", "unmounted")] {
        let old = rig.claim(kind).kind(kind).up();
        let new = old.for_pod("new");
        old.write(1).unwrap();
        sh!("xfs_io", "-x", "-c", "shutdown", old.target);
        refused(new.publish(), Code::FailedPrecondition, "has shut down");
        old.unpublish().unwrap();
        fs::write(&rig.server.failpoint, kill_at).unwrap();
        assert_eq!(new.publish_as(true).is_ok(), kill_at.is_empty());
        rig.server.restart();
        new.publish_as(true).and_then(|()| old.publish()).unwrap();
        new.assert_holds(1);
        old.write(2).unwrap();
        assert_eq!(health(&new), "");
    }
}

#[test]
fn a_filesystem_that_met_errors_and_a_device_without_direct_io_are_unwell() {
    let rig = Rig::on_disk("ext4", 2 * GIB, &[]);
    let [ext4, btrfs] = ["ext4", "btrfs"].map(|kind| rig.claim(kind).kind(kind).up());
    let device = ext4.attach().unwrap();
    fs::write(
        format!("/sys/fs/ext4/{}/trigger_fs_error", device.file_name().unwrap().display()),
        "test",
    )
    .unwrap();
    eventually("the error to be recorded", || (health(&ext4) == "FilesystemErrors").then_some(()));
    let device = btrfs.attach().unwrap();
    sh!("losetup", "--direct-io=off", device);
    assert_eq!(health(&btrfs), "DirectIoLost");
    // btrfs turns read-only when it cannot write.
    sh!("chattr", "+i", rig.image(&btrfs));
    btrfs.write(1).unwrap_err();
    _ = rustix::fs::syncfs(fs::File::open(&btrfs.target).unwrap());
    eventually("btrfs to give up", || (health(&btrfs) != "DirectIoLost").then_some(()));
    assert_eq!(health(&btrfs), "FilesystemReadOnly");

    let reader = rig.claim("reader").create().with_flags(&["ro"]);
    reader.up();
    assert_eq!(health(&reader), "");
}

#[test]
fn a_recovery_that_the_disk_refused_is_finished_once_it_can_be() {
    let mut rig = Rig::on_disk("xfs", GIB, &[]);
    let volume = rig.claim("one").create();
    rig.server.kill();
    // A power cut can undo this rename, which is not synced.
    fs::rename(rig.image(&volume), rig.file(&volume, "draft")).unwrap();
    sh!("mount", "-oremount,ro", rig.pool);
    rig.server.restart();
    refused(volume.attach(), Code::Unavailable, "Read-only file system");
    sh!("mount", "-oremount,rw", rig.pool);
    volume.up();
}
