//! The pool is the truth, and silence is not absence.

use std::fs;

use super::server::fails_to_start;
use crate::rig::{Code, GIB, MIB, NODE, Rig, Sandbox, Volume, names_in, refused};
use crate::sh;

#[test]
fn volumes_go_to_the_pool_that_the_class_names() {
    let sandbox = Sandbox::new();
    let fast = sandbox.disk("fast", "xfs", GIB);
    let rig = Rig::serving(
        sandbox.path("pool"),
        sandbox,
        &[&format!("--pool=Fast={}", fast.display()), "--reserve=fast=0"],
    );
    let volume = rig.claim("one").with("pool", "FAST").up();
    assert!(fast.join(format!("images/{}.img", volume.id)).exists());
    assert!((500 * MIB..GIB).contains(&rig.room(&[("pool", "fast")])));
    refused(rig.claim("one").try_create(), Code::AlreadyExists, r#"the pool "fast""#);
    rig.claim("two").create();
    assert_eq!(rig.list().unwrap().len(), 2);
}

#[test]
fn two_processes_cannot_own_one_pool() {
    let rig = Rig::new();
    let alias = rig.sandbox.path("alias");
    std::os::unix::fs::symlink(&rig.pool, &alias).unwrap();
    let error = fails_to_start(&rig.sandbox, &[&format!("--pool=default={}", alias.display())]);
    assert!(error.contains("already in use as a pool"), "{error}");
    rig.claim("one").up();
}

#[test]
fn a_moved_disk_describes_itself_and_its_old_holder_counts_only_while_its_lock_lives() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").up();
    volume.write(1).unwrap();
    let moved = Volume { node_id: "node-b".into(), ..volume };
    rig.server.arguments[2] = "node-b".into();
    rig.server.restart();
    refused(moved.attach(), Code::FailedPrecondition, NODE);

    rig.server.kill();
    rig.sandbox.drop_volumes();
    let elsewhere = rig.sandbox.path("elsewhere");
    sh!("cp", "-a", rig.pool, elsewhere);
    rig.server.arguments[3] = format!("--pool=renamed={}", elsewhere.display());
    rig.server.restart();
    refused(moved.stage(), Code::FailedPrecondition, "not attached");
    moved.up();
    moved.assert_holds(1);
    assert_eq!(moved.get().unwrap().1, ["node-b"]);
}

#[test]
fn an_unmounted_disk_is_unavailable_and_does_not_become_a_new_pool() {
    for folder in ["disk", "disk/below/it"] {
        let sandbox = Sandbox::new();
        let disk = sandbox.disk("disk", "ext4", GIB);
        let mut rig = Rig::serving(sandbox.path(folder), sandbox, &[]);
        let claim = rig.claim("one");
        let volume = claim.create();
        rig.server.kill();
        sh!("umount", disk);
        rig.server.restart();

        for outcome in [
            volume.delete(),
            volume.detach(),
            volume.get().map(drop),
            claim.try_create().map(drop),
            rig.list().map(drop),
        ] {
            refused(outcome, Code::Unavailable, "not mounted");
        }
        assert_eq!((rig.room(&[]), names_in(&disk)), (0, vec![]));
        rig.sandbox.mount_disk("disk");
        assert_eq!(claim.up().id, volume.id);
    }
}

#[test]
fn a_pool_that_is_covered_or_replaced_is_unavailable() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").create();
    sh!("mount", "-t", "tmpfs", "none", rig.pool);
    refused(volume.delete(), Code::Unavailable, "no longer holds pool");
    assert_eq!(names_in(&rig.pool), [""; 0]);
    rig.server.restart();
    refused(volume.delete(), Code::Unavailable, "is on no node that answers");
    rig.server.kill();
    sh!("umount", rig.pool);
    rig.server.restart();
    volume.get().unwrap();
}

#[test]
fn a_pool_can_be_required_to_be_a_mount_point() {
    let rig = Rig::with(&["--require-mount=default"]);
    refused(rig.claim("one").try_create(), Code::Unavailable, "not a mount point");
    // This is how a folder of the host's root disk looks from inside a container.
    fs::create_dir(&rig.pool).unwrap();
    sh!("mount", "--bind", rig.pool, rig.pool);
    refused(rig.claim("one").try_create(), Code::Unavailable, "not a mount point");
    rig.sandbox.disk("pool", "xfs", GIB);
    rig.claim("one").create();
}

#[test]
fn a_newer_or_headless_pool_is_refused_and_left_alone() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").create();
    rig.server.stop();
    let path = rig.pool.join("pool.json");
    let original = fs::read_to_string(&path).unwrap();
    fs::write(&path, r#"{"format": 2, "other": []}"#).unwrap();
    assert!(fails_to_start(&rig.sandbox, &[&rig.server.arguments[3]]).contains("upgrade Bowline"));

    fs::remove_file(&path).unwrap();
    rig.server.restart();
    refused(volume.get(), Code::Unavailable, "pool.json");
    fs::write(&path, original).unwrap();
    volume.get().unwrap();
}

#[test]
fn a_damaged_or_newer_record_affects_its_volume_alone() {
    let mut rig = Rig::new();
    let claim = rig.claim("one");
    let other = rig.claim("other").create();
    let volume = claim.up();
    volume.write(1).unwrap();
    let path = rig.file(&volume, "json");
    let original = fs::read_to_string(&path).unwrap();
    let faults = [
        (Some(original[..90].to_owned()), Code::DataLoss, "is damaged"),
        (Some(fs::read_to_string(rig.file(&other, "json")).unwrap()), Code::DataLoss, "is damaged"),
        (None, Code::DataLoss, "is missing"),
        (
            Some(original.replace(r#""format": 2"#, r#""format": 3"#)),
            Code::FailedPrecondition,
            "upgrade Bowline",
        ),
    ];
    for (text, code, words) in faults {
        text.clone().map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        rig.server.restart();
        for outcome in [
            volume.stage(),
            volume.delete(),
            volume.expand(GIB).map(drop),
            claim.try_create().map(drop),
        ] {
            refused(outcome, code, words);
        }
        assert_eq!(rig.list().unwrap()[&volume.id], [NODE]);
        other.up();
        other.down();
        assert_eq!(fs::read_to_string(&path).ok(), text);
    }
    volume.unpublish().and_then(|()| volume.unstage()).unwrap();
    fs::write(&path, original).unwrap();
    volume.up();
    volume.assert_holds(1);
}

#[test]
fn a_missing_or_short_image_is_an_error_and_never_an_empty_volume() {
    let mut rig = Rig::new();
    let volume = rig.claim("one").up();
    volume.write(1).unwrap();
    volume.down();
    let image = rig.image(&volume);
    let aside = rig.sandbox.path("aside");
    fs::rename(&image, &aside).unwrap();
    refused(volume.attach(), Code::DataLoss, "is missing");
    fs::write(&image, "short").unwrap();
    refused(volume.attach(), Code::DataLoss, "shorter than");
    refused(volume.expand(GIB), Code::DataLoss, "shorter than");
    fs::rename(&aside, &image).unwrap();
    volume.up();
    volume.assert_holds(1);

    fs::remove_file(&image).unwrap();
    rig.server.restart();
    volume.remove();
    rig.assert_nothing_left();
}

#[test]
fn a_pool_whose_filesystem_has_died_lets_go_of_it_and_comes_back() {
    for filesystem in ["xfs", "ext4"] {
        let rig = Rig::on_disk(filesystem, GIB, &[]);
        let volume = rig.claim("one").up();
        volume.write(1).unwrap();
        sh!("xfs_io", "-x", "-c", "shutdown", rig.pool);
        volume.unpublish().and_then(|()| volume.unstage()).unwrap();
        refused(volume.detach(), Code::Unavailable, "out of reach");
        crate::rig::eventually("the unmount", || nix::mount::umount(&rig.pool).ok());
        rig.sandbox.mount_disk("pool");
        volume.detach().unwrap();
        volume.up();
        volume.assert_holds(1);
    }
}

#[test]
fn a_folder_bound_onto_itself_is_not_taken_for_a_missing_disk() {
    let sandbox = Sandbox::new();
    let data = sandbox.path("data");
    fs::create_dir(&data).unwrap();
    sh!("mount", "--bind", data, data);
    let rig = Rig::serving(data.join("a"), sandbox, &[&format!("--pool=b={}/b", data.display())]);
    rig.claim("one").with("pool", "b").create();
}
