//! Guards that only an unusual machine or moment brings into play.

use std::fs;

use super::attach::attribute;
use crate::rig::{Code, GIB, MIB, Rig, Sandbox, Volume, can_grow_ext4_online, refused};
use crate::{cmd, sh};

#[test]
fn only_a_few_mkfs_programs_run_at_once() {
    let mut rig = Rig::new();
    let log = rig.sandbox.path("runs");
    let script = format!(r#"echo + >>{0}; sleep 0.3; $REAL "$@" && echo - >>{0}"#, log.display());
    rig.server.wrap_program("mkfs.ext4", &script);
    let volumes: Vec<_> =
        (0..12).map(|index| rig.claim(&index.to_string()).size(16 * MIB).create()).collect();
    std::thread::scope(|scope| volumes.iter().for_each(|volume| drop(scope.spawn(|| volume.up()))));
    let marks = fs::read_to_string(log).unwrap();
    let mut running = 0;
    for mark in marks.lines() {
        running += if mark == "+" { 1 } else { -1 };
        assert!(running <= 8);
    }
    assert_eq!(marks.lines().count(), 24);
}

#[test]
fn a_lost_and_found_with_something_in_it_stays() {
    let rig = Rig::new();
    let volume = rig.claim("one").size(16 * MIB).up();
    let found = volume.target.join("lost+found/#12");
    fs::create_dir_all(&found).unwrap();
    volume.down();
    sh!("debugfs", "-w", "-R", "ssv state 3", rig.image(&volume));
    volume.up();
    assert!(found.exists());
}

#[test]
fn two_drivers_that_compete_for_device_numbers_each_get_their_own() {
    let mut rig = Rig::new();
    let pool = format!("--pool=default={}", rig.sandbox.path("second").display());
    let second =
        crate::rig::Server::start(&rig.sandbox, "second", &["serve", "--node-id=node-a", &pool]);
    rig.server.restart();
    let claims = (0..24).map(|index| {
        crate::rig::Claim::new([&*rig, &second.csi][index % 2], &rig.sandbox, &index.to_string())
    });
    let volumes: Vec<_> = claims.map(|claim| claim.kind("raw").thin().size(MIB).create()).collect();
    std::thread::scope(|scope| {
        for volume in &volumes {
            scope.spawn(|| {
                assert!(
                    attribute(&volume.attach().unwrap(), "loop/backing_file").contains(&volume.id)
                )
            });
        }
    });
    volumes.iter().for_each(Volume::remove);
}

#[test]
fn losing_direct_io_to_a_disk_of_larger_sectors_is_noticed() {
    let sandbox = Sandbox::new();
    let pool = sandbox.disk_of_large_sectors("pool", "ext4");
    let rig = Rig::serving(pool, sandbox, &[]);
    assert_eq!(
        attribute(&rig.claim("large").size(16 * MIB).create().attach().unwrap(), "loop/dio"),
        "1"
    );
    assert!(!rig.server.log().contains("cached twice"));
    let device = rig.claim("small").kind("raw").size(MIB).create().attach().unwrap();
    assert_eq!(attribute(&device, "queue/logical_block_size"), "512");
    assert!(rig.server.log().contains("cached twice"));
}

#[test]
fn a_reflink_changes_no_sector_size_and_costs_no_filesystem_its_direct_io() {
    let rig = Rig::on_disk("xfs", 2 * GIB, &[]);
    for (kind, sectors) in [("ext4", "4096"), ("raw", "512")] {
        let volume = rig.claim(kind).kind(kind).up();
        volume.write(1).unwrap();
        let clone = rig.claim("clone").kind(kind).from(&volume.id).create();
        volume.down();
        for volume in [volume, clone] {
            let device = volume.up();
            assert_eq!(attribute(&device, "queue/logical_block_size"), sectors);
            assert!(kind == "raw" || attribute(&device, "loop/dio") == "1");
            volume.remove();
        }
    }
}

#[test]
fn an_ext4_with_errors_says_why_it_will_not_grow_and_grows_once_it_is_checked() {
    let rig = Rig::new();
    let volume = rig.claim("one").size(16 * MIB).create().with_flags(&["errors=continue"]);
    let device = volume.up();
    fs::write(
        format!("/sys/fs/ext4/{}/trigger_fs_error", device.file_name().unwrap().display()),
        "test",
    )
    .unwrap();
    volume.expand(GIB).unwrap();
    // The superblock gets the error a moment later. Where growth is allowed at all, the kernel
    // knows it at once.
    assert!(!can_grow_ext4_online() || volume.expand_on_node(GIB).is_err());
    crate::rig::eventually("the cause", || {
        volume
            .expand_on_node(GIB)
            .err()
            .filter(|status| status.message().contains("recorded errors"))
    });
    refused(volume.expand_on_node(GIB), Code::FailedPrecondition, "next staged");
    volume.down();
    volume.up();
    assert!(volume.visible_size() > 900 * MIB);
}

#[test]
fn the_filesystem_under_a_vanished_mount_is_never_the_one_frozen() {
    let mut rig = Rig::new();
    let underneath = rig.sandbox.disk("kubelet", "ext4", 64 * MIB);
    let volume = rig.claim("one").size(16 * MIB).up();
    sh!("umount", volume.target, volume.staging);
    fs::write(&rig.server.failpoint, "cut.frozen").unwrap();
    volume.snapshot("snap").unwrap_err();
    // EINVAL is the kernel's answer for a filesystem that is not frozen.
    let thaw = cmd!("fsfreeze", "--unfreeze", underneath).env("LC_ALL", "C").output().unwrap();
    assert!(
        String::from_utf8_lossy(&thaw.stderr).contains("unfreeze failed: Invalid argument"),
        "{thaw:?}"
    );
    rig.server.restart();
}

#[test]
fn every_volume_can_be_found_from_its_pool_alone_and_one_claim_is_not_given_two() {
    let rig = Rig::new();
    let claim = |name| {
        rig.claim(name)
            .with("csi.storage.k8s.io/pvc/name", "data")
            .with("csi.storage.k8s.io/pvc/namespace", "default")
    };
    let print =
        || crate::rig::server::bowline().arg("pvs").arg(&rig.server.arguments[3]).output().unwrap();
    let orphan = claim("orphan").create();
    let printed: serde_json::Value = serde_json::from_slice(&print().stdout).unwrap();
    assert!(
        printed["items"][0]["spec"]["csi"]["volumeHandle"] == *orphan.id
            && printed["items"][0]["spec"]["claimRef"]["name"] == "data"
    );
    claim("successor").create();
    let output = print();
    assert!(
        !output.status.success() && !String::from_utf8_lossy(&output.stdout).contains("claimRef")
    );
}
