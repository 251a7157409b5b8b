//! Staging, and mount options.

use std::fs;

use crate::rig::{Code, KINDS, Rig, Volume, refused};
use crate::sh;

#[test]
fn mount_options_are_taken_as_mount_takes_them() {
    let rig = Rig::new();
    let label = r#"context="system_u:object_r:container_file_t:s0:c1,c2""#;
    for (kind, own) in
        [("xfs", "logbsize=64k"), ("ext4", "commit=17"), ("btrfs", "compress=zstd:3")]
    {
        let flags = [
            "defaults, NoAtime,nodev",
            own,
            "_netdev,nofail,x-systemd.automount",
            "lazytime",
            label,
        ];
        let volume = rig.claim(kind).kind(kind).create().with_flags(&flags);
        volume.up();
        for path in [&volume.staging, &volume.target] {
            let found = sh!("findmnt", "-n", "-o", "OPTIONS", path);
            for wanted in ["rw", "noatime", "nodev", "lazytime", own] {
                assert!(
                    found.split(',').any(|option| option == wanted),
                    "{wanted} is not in {found}"
                );
            }
        }
    }
}

#[test]
fn a_bad_mount_option_is_named_with_the_kernels_reason() {
    let rig = Rig::new();
    let cases = [
        ("xfs", "nonsense", "Unknown parameter"),
        ("xfs", "logbufs=1", "invalid logbufs value"),
        ("ext4", "commit=soon", "Bad value"),
        ("btrfs", "nonsense=1", "nonsense"),
    ];
    for (kind, option, reason) in cases {
        let volume = rig.claim(kind).kind(kind).create();
        volume.attach().unwrap();
        let status =
            volume.with_flags(&["noatime", "discard", option, "sync"]).stage().unwrap_err();
        let (named, explained) = status.message().split_once("\": ").unwrap();
        assert!(
            status.code() == Code::InvalidArgument
                && named.ends_with(option)
                && explained.contains(reason),
            "{status}"
        );
        assert!(rig.sandbox.volume_mounts().is_empty());
        volume.up();
        volume.down();
    }
}

#[test]
fn unstage_refuses_while_the_volume_is_published_also_after_a_restart() {
    let mut rig = Rig::new();
    for kind in KINDS {
        let volume = rig.claim(kind).kind(kind).up();
        refused(volume.unstage(), Code::FailedPrecondition, "/target");
        rig.server.restart();
        refused(volume.unstage(), Code::FailedPrecondition, "/target");
        volume.write(1).unwrap();
        volume.remove();
    }
}

#[test]
fn a_staging_path_holds_one_volume_in_one_way() {
    let rig = Rig::new();
    let volume = rig.claim("one").up();
    let other = Volume {
        staging: volume.staging.clone(),
        target: volume.target.clone(),
        ..rig.claim("other").create()
    };
    other.attach().unwrap();
    refused(other.stage(), Code::AlreadyExists, "something else");
    refused(volume.with_flags(&["ro"]).stage(), Code::AlreadyExists, "writable");
    refused(
        Volume { staging: volume.staging.with_file_name("second"), ..volume.clone() }.stage(),
        Code::FailedPrecondition,
        "staging",
    );

    other.down();
    assert_eq!(rig.sandbox.volume_mounts().len(), 2, "one volume's teardown took another's mounts");
}

#[test]
fn paths_may_have_spaces_symlinks_and_any_script() {
    let sandbox = crate::rig::Sandbox::new();
    let real = sandbox.path("kubelet/real 目录\\040");
    fs::create_dir_all(&real).unwrap();
    std::os::unix::fs::symlink(&real, sandbox.path("link")).unwrap();
    let mut rig = Rig::serving(sandbox.path("link/the pool, größer"), sandbox, &[]);
    for kind in KINDS {
        let folder = rig.sandbox.path("link").join(kind).join("long".repeat(50));
        let volume = Volume {
            staging: folder.join("st age/"),
            target: folder.join("tar\tget"),
            ..rig.claim(kind).kind(kind).create()
        };
        volume.up();
        volume.write(1).unwrap();
        rig.server.restart();
        refused(volume.unstage(), Code::FailedPrecondition, "tar\\tget");
        volume.remove();
    }
    rig.assert_nothing_left();
}

#[test]
fn bad_paths_are_refused() {
    let rig = Rig::new();
    let volume = rig.claim("one").up();
    for target in [
        "relative/path".into(),
        "/".into(),
        volume.target.join("../up"),
        volume.staging.join("inside"),
    ] {
        refused(
            Volume { target, ..volume.clone() }.publish(),
            Code::InvalidArgument,
            "target_path",
        );
    }
    let file = volume.for_pod("file");
    fs::write(&file.target, "mine").unwrap();
    refused(file.publish(), Code::FailedPrecondition, "cannot be a mount point");
    file.unpublish().unwrap();
    assert_eq!(fs::read(&file.target).unwrap(), b"mine");
}

#[test]
fn a_filesystem_that_has_shut_down_can_still_be_taken_down() {
    let mut rig = Rig::new();
    for kind in ["xfs", "ext4"] {
        let volume = rig.claim(kind).kind(kind).up();
        volume.write(1).unwrap();
        sh!("xfs_io", "-x", "-c", "shutdown", volume.target);
        rig.server.restart();
        volume.down();
        volume.up();
        volume.assert_holds(1);
        volume.remove();
    }
}
