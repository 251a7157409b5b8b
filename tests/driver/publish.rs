//! Publishing, access modes and usage.

use std::fs::{self, File};

use crate::rig::volume::Mode;
use crate::rig::{Code, KINDS, MIB, Rig, Volume, refused};
use crate::sh;

#[test]
fn a_read_only_pod_cannot_write_beside_one_that_can() {
    let mut rig = Rig::new();
    for kind in KINDS {
        let writer = rig.claim(kind).kind(kind).up();
        writer.write(1).unwrap();
        let readers = [writer.for_pod("first"), writer.for_pod("second")];
        for reader in &readers {
            reader.publish_as(true).unwrap();
            rig.server.restart();
            reader.publish_as(true).unwrap();
            reader.write(2).unwrap_err();
            reader.assert_holds(1);
            refused(reader.publish(), Code::AlreadyExists, "read-only");
        }
        refused(writer.publish_as(true), Code::AlreadyExists, "writable");
        writer.write(3).unwrap();
        readers[0].unpublish().unwrap();
        readers[1].assert_holds(3);
        readers[1].unpublish().unwrap();
        assert_eq!(rig.sandbox.volume_devices().len(), 1);
        writer.remove();
    }
    rig.assert_nothing_left();
}

#[test]
fn each_single_node_mode_is_enforced() {
    let mut rig = Rig::new();
    for kind in ["xfs", "raw"] {
        let shared = rig.claim(kind).kind(kind).create();
        for mode in [Mode::SingleNodeWriter, Mode::SingleNodeMultiWriter] {
            let first = Volume { mode, ..shared.clone() };
            let second = Volume { mode, ..shared.for_pod("second") };
            first.up();
            second.publish().unwrap();
            second.write(1).unwrap();
            first.assert_holds(1);
            second.unpublish().unwrap();
            first.down();
        }

        let only = Volume { mode: Mode::SingleNodeSingleWriter, ..shared.clone() };
        only.up();
        rig.server.restart();
        only.publish().unwrap();
        refused(only.for_pod("second").publish(), Code::FailedPrecondition, "single writer");
        assert!(!only.for_pod("second").target.exists());
        only.unpublish().unwrap();
        only.for_pod("second").publish().unwrap();
        only.for_pod("second").down();

        let reader = Volume { mode: Mode::SingleNodeReaderOnly, ..shared };
        reader.up();
        reader.write(2).unwrap_err();
        reader.assert_holds(1);
        reader.remove();
    }
}

#[test]
fn publish_takes_only_a_staging_path_that_holds_this_very_volume() {
    let rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).create();
        let other = rig.claim("other").kind(kind).up();
        volume.attach().unwrap();
        fs::create_dir_all(&volume.staging).unwrap();
        refused(volume.publish(), Code::FailedPrecondition, "does not hold this volume");
        refused(
            Volume { staging: other.staging.clone(), ..volume.clone() }.publish(),
            Code::FailedPrecondition,
            "does not hold",
        );
        assert!(!volume.target.exists());
        volume.stage().unwrap();
        refused(
            Volume { target: other.target.clone(), ..volume.clone() }.publish(),
            Code::AlreadyExists,
            "something else",
        );
        volume.remove();
        other.remove();
    }
}

#[test]
fn unpublish_refuses_a_busy_mount_and_does_not_hide_it() {
    let rig = Rig::new();
    let volume = rig.claim("one").up();
    let open = File::create(volume.data_path()).unwrap();
    refused(volume.unpublish(), Code::FailedPrecondition, "still in use");
    drop(open);
    volume.remove();
}

#[test]
fn usage_counts_bytes_and_inodes() {
    let rig = Rig::new();
    for kind in ["xfs", "ext4", "btrfs"] {
        let volume = rig.claim(kind).kind(kind).up();
        let before = volume.stats().unwrap();
        volume.write(1).unwrap();
        sh!("sync", "-f", volume.target);
        let after = volume.stats().unwrap();
        assert_eq!(after[0].total.cast_unsigned(), volume.visible_size());
        assert!(
            after[0].used >= before[0].used + (1 << 20)
                && after[0].available <= after[0].total - after[0].used
        );
        // btrfs has no fixed number of inodes, and reports none.
        assert_eq!(after[1].used - before[1].used, i64::from(kind != "btrfs"));
        refused(
            Volume { target: rig.pool.clone(), ..volume }.stats(),
            Code::NotFound,
            "not mounted",
        );
    }
}

#[test]
fn raw_usage_is_found_through_kubelets_own_bind_mount() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("raw").size(8 * MIB).up();
    let other = rig.claim("other").kind("raw").up();
    let kubelets = volume.for_pod("dev");
    File::create(&kubelets.target).unwrap();
    sh!("mount", "--bind", volume.target, kubelets.target);
    assert_eq!(kubelets.stats().unwrap()[0].total, 8 << 20);
    refused(Volume { id: other.id, ..kubelets }.stats(), Code::NotFound, "not mounted");
}

#[test]
fn a_raw_target_whose_device_has_vanished_can_be_published_again_or_removed() {
    let rig = Rig::new();
    let volume = rig.claim("one").kind("raw").create();
    for republish in [true, false] {
        sh!("losetup", "-d", volume.up());
        if republish {
            volume.up();
            volume.write(1).unwrap();
        }
        volume.down();
        rig.sandbox.assert_no_volumes();
    }
}

#[test]
fn what_a_pod_does_to_its_raw_device_does_not_reach_the_next_volume() {
    use std::os::unix::fs::MetadataExt;
    let rig = Rig::new();
    // More rounds than there are spare devices, and with each kind of successor.
    for (round, kind) in ["raw", "raw", "raw", "ext4", "raw", "raw", "raw"].into_iter().enumerate()
    {
        let volume = rig.claim(&round.to_string()).kind(kind).size(16 * MIB).create();
        let device = volume.up();
        let found = device.metadata().unwrap();
        assert_eq!((found.uid(), found.mode() & 0o007), (0, 0), "round {round}");
        assert_eq!(sh!("getfattr", "--dump", "--match=^trusted", device), "");
        if kind == "raw" {
            sh!(
                "sh",
                "-ec",
                r#"chown 1234:1234 "$0"; chmod 666 "$0"; setfattr -n trusted.note -v mine "$0""#,
                volume.target
            );
        }
        volume.remove();
    }
}
