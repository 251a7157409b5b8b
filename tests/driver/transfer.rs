//! Restores and clones on another node.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use bowline_csi::peer::proto::{ImageRequest, PullRequest};

use super::split::peer_client;
use crate::rig::split::Split;
use crate::rig::volume::Mode;
use crate::rig::{Claim, Code, GIB, KINDS, MIB, eventually, noise, refused, write_synced};

#[test]
fn every_kind_is_restored_and_cloned_on_the_other_node() {
    let split = Split::new();
    for (kind, (from, to)) in
        KINDS.into_iter().zip([("node-a", "node-b"), ("node-b", "node-a")].into_iter().cycle())
    {
        let volume = split.claim("one").kind(kind).on(from).up();
        volume.write(1).unwrap();
        let snapshot = volume.snapshot("snap").unwrap();
        volume.write(2).unwrap();
        let claim = |name| split.claim(name).kind(kind).on(to);
        let copies = [
            (claim("restored").size(400 * MIB).from(&snapshot), 1),
            (claim("reader").mode(Mode::MultiNodeReaderOnly).from(&snapshot), 1),
            (claim("clone").thin().from(&volume.id), 2),
        ];
        for (claim, seed) in copies {
            let copy = claim.up();
            copy.assert_holds(seed);
            let allocated = split.image(&copy).metadata().unwrap().blocks() * 512;
            assert!(
                copy.node_id == to
                    && (allocated >= copy.size) == (claim.request.name == "restored")
            );
            copy.remove();
        }
        let beside = split.claim("anywhere").kind(kind).from(&snapshot).create();
        assert_eq!(beside.node_id, from, "with a free choice, nothing should be sent");
        refused(beside.snapshot("snap"), Code::AlreadyExists, "another source");
        refused(claim("other").create().snapshot("snap"), Code::AlreadyExists, "another source");
        claim("other").create().delete().unwrap();
        beside.delete().unwrap();
        volume.remove();
        split.controller.csi.delete_snapshot(&snapshot).unwrap();
        split.assert_nothing_left();
    }
}

const DATA: u64 = 160 * MIB;

/// A claim on node-b for a copy of what is on node-a, which sends slowly enough to be caught at it.
fn slow_copy(as_clone: bool) -> (Split, Claim) {
    let split = Split::on_disks([("xfs", GIB), ("ext4", GIB)], &["--transfer-limit=32Mi"]);
    let volume = split.claim("one").kind("raw").size(200 * MIB).on("node-a").up();
    write_synced(&volume.target, &noise(1, DATA)).unwrap();
    let source = if as_clone { volume.id.clone() } else { volume.snapshot("snap").unwrap() };
    let claim = split.claim("copy").kind("raw").size(200 * MIB).on("node-b").from(&source);
    (split, claim)
}

fn start_and_reach_a_checkpoint(split: &Split, claim: &Claim) {
    let mut impatient = claim.clone();
    impatient.csi = claim.csi.impatient(Duration::from_millis(300));
    eventually("a checkpoint", || {
        assert!(impatient.try_create().is_err(), "the limit should make this take five seconds");
        split.files("node-b").iter().any(|name| name.ends_with(".json")).then_some(())
    });
}

#[test]
fn a_broken_transfer_goes_on_where_it_stopped() {
    for victim in [0, 1] {
        let (mut split, claim) = slow_copy(victim == 0);
        start_and_reach_a_checkpoint(&split, &claim);
        assert_eq!(
            (split.images()[1], split.controller.csi.list().unwrap().len()),
            (0, 1),
            "half a volume is visible"
        );
        split.nodes[victim].restart();
        split.controller.restart();
        split
            .nodes
            .iter_mut()
            .for_each(|node| node.arguments.retain(|flag| !flag.contains("limit")));
        split.nodes[0].restart();

        let copy = eventually("the copy", || claim.try_create().ok());
        copy.up();
        assert!(std::fs::read(&copy.target).unwrap().starts_with(&noise(1, DATA)));
        let log = split.nodes[1].log();
        assert_eq!(log.matches("pulling from=0 ").count(), 1, "{log}");
        assert_eq!(split.images(), [1 + victim, 1]);
    }
}

#[test]
fn what_an_abandoned_clone_leaves_is_swept_up() {
    let (mut split, claim) = slow_copy(true);
    start_and_reach_a_checkpoint(&split, &claim);
    split.nodes.iter_mut().for_each(|node| node.kill());
    for node in ["node-a", "node-b"] {
        for name in split.files(node) {
            let file = File::open(split.sandbox.path(node).join("images").join(name)).unwrap();
            file.set_modified(SystemTime::now() - Duration::from_secs(7200)).unwrap();
        }
    }
    split.nodes.iter_mut().for_each(|node| node.restart());
    eventually("the sweep", || {
        (split.files("node-a").len() == 3 && split.files("node-b").is_empty()).then_some(())
    });
    assert_eq!(eventually("the list", || split.controller.csi.list().ok()).len(), 1);
}

#[test]
fn a_node_reads_only_what_the_controller_gave_it_leave_to() {
    let split = Split::new();
    let volume = split.claim("one").kind("raw").on("node-a").up();
    volume.write(1).unwrap();
    let csi = &split.controller.csi;
    let id = volume.snapshot("snap").unwrap();
    let [mut node, mut controller] = ["tls/node", "tls/controller"]
        .map(|own| peer_client(&split, Some(&split.sandbox.path(own))));
    refused(
        csi.finish(node.grant(ImageRequest { id: id.clone() })),
        Code::PermissionDenied,
        "only the controller",
    );
    refused(
        csi.finish(node.pull(PullRequest { token: id.clone(), offset: 0 })),
        Code::PermissionDenied,
        "no leave",
    );

    let request = PullRequest {
        token: csi.finish(controller.grant(ImageRequest { id })).unwrap().token,
        offset: 0,
    };
    let chunks = csi.finish(node.pull(request.clone())).unwrap();
    let chunks: Vec<_> = csi.runtime.block_on(futures::TryStreamExt::try_collect(chunks)).unwrap();
    assert_eq!(
        chunks.iter().map(|chunk| chunk.data.len()).sum::<usize>(),
        1 << 20,
        "unwritten space was sent"
    );
    refused(csi.finish(node.pull(request)), Code::PermissionDenied, "no leave");
}

#[test]
fn a_node_that_is_told_to_stop_breaks_its_transfer_off_and_that_goes_on_later() {
    for stopped in [0, 1] {
        // At this rate the transfer would outlast the time that a node is given to stop.
        let mut split = Split::on_disks([("ext4", GIB), ("ext4", GIB)], &["--transfer-limit=1Mi"]);
        let source = split.claim("source").kind("raw").size(64 * MIB).on("node-a").up();
        write_synced(&source.target, &noise(1, 64 * MIB)).unwrap();
        let claim = split
            .claim("copy")
            .kind("raw")
            .size(64 * MIB)
            .on("node-b")
            .from(&source.snapshot("snap").unwrap());
        std::thread::scope(|scope| {
            let restore = scope.spawn(|| claim.try_create());
            eventually("the transfer", || split.nodes[0].log().contains("Pull").then_some(()));
            assert!(split.nodes[stopped].stop().success());
            refused(restore.join().unwrap(), Code::Unavailable, "is stopping");
        });
        assert!(!split.nodes[stopped].log().contains("still under way"));
        for node in &mut split.nodes {
            node.arguments.pop();
            node.restart();
        }
        eventually("the copy", || claim.try_create().ok()).up();
        claim.create().assert_holds(1);
    }
}
