//! A shared volume is taken from a node that has not let go, on filesystems whose locks do not
//! fence.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::rig::share::Share;
use crate::rig::writer::{Writer, blocks_in};
use crate::rig::{Code, KINDS, MIB, assert_clean, eventually, noise, refused};

#[test]
fn a_silent_nodes_volume_waits_for_its_lock_and_then_for_a_word() {
    let mut split = Share::Gluster.split().insistent();
    let old = split.claim("pvc-1").kind("ext4").size(64 * MIB).up();
    let new = split.on(1, &old);
    old.write(1).unwrap();
    split.nodes[0].kill();
    old.detach().unwrap();
    assert_eq!(split.controller.csi.list().unwrap()[&old.id], [""; 0]);
    refused(new.attach(), Code::FailedPrecondition, "power that node off");
    refused(new.snapshot("snap"), Code::FailedPrecondition, "power that node off");
    refused(new.delete(), Code::FailedPrecondition, "locked");

    split.sandbox.drop_volumes();
    refused(new.attach(), Code::FailedPrecondition, "out-of-service or run `bowline force-detach");
    assert!(split.command(&["force-detach", "pvc-1"]).unwrap_err().contains("Add --yes"));
    assert!(
        split.command(&["force-detach", "pvc-2", "--yes"]).unwrap_err().contains("no volume has")
    );
    assert!(
        split
            .command(&["force-detach", "pvc-1", "--node=node-b", "--yes"])
            .unwrap()
            .contains("does not hold")
    );
    refused(new.attach(), Code::FailedPrecondition, "out-of-service");
    assert!(split.command(&["force-detach", " PVC-1", "--yes"]).unwrap().contains("from node-a"));
    new.up();
    new.assert_holds(1);

    split.nodes[0].restart();
    refused(old.stage(), Code::FailedPrecondition, "not attached");
    old.unpublish().and_then(|()| old.unstage()).unwrap();
    new.remove();
    split.assert_nothing_left();
}

#[test]
fn an_operators_word_does_not_beat_a_live_lock() {
    let mut split = Share::Folder.split().insistent();
    let old = split.claim("one").kind("raw").size(MIB).up();
    split.nodes[0].kill();
    split.command(&["force-detach", &old.id, "--yes"]).unwrap();
    refused(
        split.on(1, &old).attach(),
        Code::FailedPrecondition,
        "stop the pod that uses it there",
    );
    old.write(1).unwrap();
}

#[test]
fn a_node_that_still_answers_shuts_the_volume_down_under_its_pod() {
    let split = Share::Gluster.split().insistent();
    for kind in KINDS {
        let old = split.claim("one").kind(kind).up();
        let new = split.on(1, &old);
        let pod =
            File::options().write(true).create(true).truncate(false).open(old.data_path()).unwrap();
        pod.write_all_at(&noise(1, MIB), 0).unwrap();
        refused(old.detach(), Code::FailedPrecondition, "stop that pod, or power that node off");
        pod.write_all_at(&noise(2, MIB), 0).and_then(|()| pod.sync_data()).unwrap_err();
        assert!(
            split.sandbox.mounts_of("node-a").is_empty() && !old.target.is_dir(),
            "a restarted container could write to the host"
        );
        refused(new.attach(), Code::FailedPrecondition, "stop the pod that uses it there");

        drop(pod);
        eventually("the node to let go by itself", || new.attach().ok());
        new.up();
        new.assert_holds(1);
        new.down();
        if kind != "raw" {
            assert_clean(kind, &split.image(&new));
        }
        old.up();
        old.assert_holds(1);
        old.remove();
    }
    split.assert_nothing_left();
}

#[test]
fn a_returning_node_clears_what_it_had_and_so_confirms_its_detach() {
    for has_rebooted in [false, true] {
        let mut split = Share::Folder.split().insistent();
        let old = split.claim("one").kind("xfs").up();
        let writer = Writer::start(&[&old]);
        split.nodes[0].kill();
        old.detach().unwrap();
        let acknowledged = writer.stop().0;
        if has_rebooted {
            split.sandbox.drop_volumes();
        }
        split.nodes[0].restart();

        let new = split.on(1, &old);
        eventually("the node to confirm", || new.attach().ok());
        assert!(
            split.sandbox.mounts_of("node-a").is_empty()
                && split.sandbox.volume_devices().len() == 1
        );
        old.unpublish().and_then(|()| old.unstage()).unwrap();
        assert!(!old.target.exists());
        new.up();
        assert!(blocks_in(&new) >= acknowledged);
        new.remove();
        split.assert_nothing_left();
    }
}

#[test]
fn a_node_that_is_cut_off_from_the_file_server_alone_is_detached_by_another() {
    let split = Share::Gluster.split().insistent();
    let old = split.claim("one").kind("raw").size(MIB).up();
    let gluster = split.gluster.as_ref().unwrap();
    old.write(1).unwrap();
    gluster.signal_client(0, "STOP");
    old.detach().unwrap();
    let new = split.on(1, &old);
    refused(new.attach(), Code::FailedPrecondition, "still has the image locked");
    gluster.signal_client(0, "CONT");
    eventually("the node to confirm", || new.attach().ok());
    new.up();
    new.assert_holds(1);
}

#[test]
fn a_local_volume_cannot_be_forced() {
    let split = crate::rig::split::Split::new();
    let volume = split.claim("one").size(16 * MIB).up();
    assert!(split.command(&["force-detach", "one", "--yes"]).unwrap_err().contains("local pool"));
    volume.write(1).unwrap();
}
