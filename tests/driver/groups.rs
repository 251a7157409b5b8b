//! Group snapshots, across nodes.

use std::process::Stdio;

use bowline_csi::peer::proto::snapshot_request::Member;
use bowline_csi::peer::proto::{GroupStep, SnapshotRequest};

use super::split::peer_client;
use crate::rig::postgres::Postgres;
use crate::rig::snapshot::member;
use crate::rig::split::Split;
use crate::rig::writer::{Writer, blocks_in};
use crate::rig::{Code, GIB, MIB, eventually, refused, run};
use crate::sh;

#[test]
fn members_on_two_nodes_show_one_instant() {
    let split = Split::new();
    let csi = &split.controller.csi;
    let volumes = [("a", "node-a"), ("b", "node-b"), ("c", "node-a")]
        .map(|(name, node)| split.claim(name).size(32 * MIB).on(node).up());
    let sources = volumes.each_ref();
    let writer = Writer::start(&sources);
    for _ in 0..5 {
        let acknowledged = writer.acknowledged();
        let group = csi.snapshot_group("group", &sources, &[]).unwrap();
        writer.await_progress();
        assert_eq!(
            csi.snapshot_group("group", &[sources[2], sources[0], sources[1]], &[]).unwrap(),
            group
        );
        assert_eq!(csi.get_group(&group).unwrap(), group);
        let counts = sources.map(|source| {
            let copy = split.claim("copy").size(32 * MIB).from(member(&group, source)).up();
            let count = blocks_in(&copy);
            copy.remove();
            count
        });
        // The writer goes round in this order, so no volume can be ahead of an earlier one, or a
        // round behind.
        assert!(
            counts.is_sorted_by(|earlier, later| earlier >= later)
                && counts[0] <= counts[2] + 1
                && counts[2] >= acknowledged,
            "{counts:?}"
        );

        refused(csi.snapshot_group("group", &sources[..2], &[]), Code::AlreadyExists, "source");
        refused(
            csi.delete_snapshot(member(&group, sources[0])),
            Code::InvalidArgument,
            "delete the group",
        );
        let mut part = group.clone();
        part.snapshots.pop();
        refused(csi.delete_group(&part), Code::InvalidArgument, "not the members");
        csi.delete_group(&group).and_then(|()| csi.delete_group(&group)).unwrap();
        refused(csi.get_group(&group), Code::NotFound, "does not exist");
    }
    writer.stop().1.unwrap();
    assert_eq!(split.images(), [2, 1]);
}

#[test]
fn a_group_that_fails_anywhere_leaves_nothing_and_nothing_frozen() {
    let mut split = Split::new();
    let csi = split.controller.csi.clone();
    let [here, there] = [("a", "node-a"), ("b", "node-b")]
        .map(|(name, node)| split.claim(name).size(32 * MIB).on(node).up());
    let device = split.claim("raw").kind("raw").on("node-b").up();
    let writer = Writer::start(&[&device]);
    let is_as_before =
        |split: &Split| split.files("node-a").len() == 3 && split.files("node-b").len() == 6;
    refused(
        csi.snapshot_group("group", &[&here, &device], &[]),
        Code::FailedPrecondition,
        "could be torn",
    );
    assert!(is_as_before(&split) && !here.is_frozen());
    drop(writer);

    for point in ["cut.frozen", "cut.taken", "cut.thawed"] {
        std::fs::write(&split.nodes[1].failpoint, point).unwrap();
        refused(csi.snapshot_group("group", &[&here, &there], &[]), Code::Unavailable, "node-b");
        split.nodes[1].restart();
        assert!(is_as_before(&split) && !here.is_frozen() && !there.is_frozen(), "{point}");
    }

    // Half a group is what a controller leaves if it dies at the very end. It must not be made
    // whole later.
    let group = csi.snapshot_group("group", &[&here, &there], &[]).unwrap();
    split.nodes[1].kill();
    sh!("find", split.sandbox.path("node-b/images"), "-name", "snap-*", "-delete");
    split.nodes[1].restart();
    here.write(1).unwrap();
    let again = eventually("the group", || csi.snapshot_group("group", &[&here, &there], &[]).ok());
    assert_ne!(again.creation_time, group.creation_time);
    split.claim("copy").size(32 * MIB).from(member(&again, &here)).up().assert_holds(1);
}

#[test]
fn a_node_thaws_by_itself_when_the_controller_falls_silent_or_goes() {
    let split = Split::new();
    let csi = &split.controller.csi;
    let volume = split.claim("one").on("node-a").up();
    for (max_freeze_micros, hangs_up) in [(3_000_000, false), (3_600_000_000, true)] {
        let (steps, queued) = tokio::sync::mpsc::unbounded_channel();
        let members = vec![Member {
            pool: volume.id.split('-').nth(1).unwrap().into(),
            name: "part".into(),
            source: volume.id.clone(),
            ..Default::default()
        }];
        steps
            .send(GroupStep { begin: Some(SnapshotRequest { members, max_freeze_micros }) })
            .unwrap();
        steps.send(GroupStep::default()).unwrap();
        let mut controller = peer_client(&split, Some(&split.sandbox.path("tls/controller")));
        let mut progress = csi
            .finish(
                controller.snapshot_together(tokio_stream::wrappers::UnboundedReceiverStream::new(
                    queued,
                )),
            )
            .unwrap();
        let mut next = || csi.runtime.block_on(progress.message());
        next().and_then(|_ready| next()).unwrap();
        assert!(volume.is_frozen());

        let _kept_open = (!hangs_up).then_some(steps);
        refused(
            next(),
            Code::FailedPrecondition,
            if hangs_up { "called off" } else { "may stay frozen" },
        );
        assert!(!volume.is_frozen() && split.files("node-a").len() == 3);
    }
}

#[test]
fn postgresql_recovers_from_a_group_snapshot_taken_under_pgbench() {
    let split = Split::on_disks([("xfs", 3 * GIB), ("ext4", 3 * GIB)], &[]);
    let [data, log] = [("data", "node-a"), ("log", "node-b")]
        .map(|(name, node)| split.claim(name).size(400 * MIB).on(node).up());
    sh!("chmod", "a+rx", split.sandbox.root());
    let database = Postgres::create(&data.target, &log.target, 1);
    let mut load = database
        .client("pgbench")
        .args(["--client=4", "--time=600"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let transactions = "select count(*) from pgbench_history";
    let committed =
        eventually("some load", || Some(database.ask(transactions)).filter(|count| *count > 300));
    run(database.client("psql").args(["-c", "checkpoint"]));
    let group = split.controller.csi.snapshot_group("group", &[&data, &log], &[]).unwrap();
    assert!(load.try_wait().unwrap().is_none());
    drop(database);
    load.wait().unwrap();

    let restore = |name, source| {
        split.claim(name).size(400 * MIB).on("node-a").from(member(&group, source)).up()
    };
    let database =
        Postgres::start(&restore("data again", &data).target, &restore("log again", &log).target);
    let sums = [
        "abalance) from pgbench_accounts",
        "tbalance) from pgbench_tellers",
        "bbalance) from pgbench_branches",
        "delta) from pgbench_history",
    ];
    let sums = sums.map(|column| database.ask(&format!("select sum({column}")));
    assert!(
        sums.iter().all(|sum| *sum == sums[0]) && database.ask(transactions) >= committed,
        "{sums:?}"
    );
}
