//! What the controller does by its notes in Kubernetes. These need only the API server.

use serde_json::{Value, json};

use crate::rig::kubernetes::light::{LightCluster, NOTES};
use crate::rig::{Claim, Code, MIB, Volume, eventually, refused};

const VOLUMES: &str = "/api/v1/persistentvolumes";
const REPLACEMENT: &str = "bowline.csi/replacement";

fn raw(cluster: &LightCluster, name: &str, node: &str) -> Claim {
    cluster.claim(name).kind("raw").size(16 * MIB).on(node)
}

fn pool_of(volume: &Volume) -> &str {
    volume.id.split('-').nth(1).unwrap()
}

#[test]
fn calls_wait_for_a_silent_pool_and_not_for_one_that_is_gone() {
    let mut cluster = LightCluster::start(&[]);
    let here = raw(&cluster, "here", "node-a").create();
    let there = raw(&cluster, "there", "node-b").create();
    let snapshot = there.snapshot("early").unwrap();
    cluster.controller.csi.snapshot_group("half made", &[&here, &there], &[]).unwrap();
    let assert_all = |cluster: &LightCluster, code, words| {
        let copy = |name, source| raw(cluster, name, "node-a").from(source).try_create();
        refused(there.snapshot("late"), code, words);
        for name in ["late", "half made"] {
            refused(
                cluster.controller.csi.snapshot_group(name, &[&here, &there], &[]),
                code,
                words,
            );
        }
        refused(copy("clone", &there.id), code, words);
        refused(copy("restored", &snapshot), code, words);
        refused(there.expand(32 * MIB), code, words);
        refused(there.modify(&[("readIops", "50")]), code, words);
        refused(there.attach(), code, words);
        refused(there.get(), code, words);
    };

    cluster.nodes[1].kill();
    assert_all(&cluster, Code::Unavailable, "node-b");
    cluster.lose_node(1);
    assert_all(&cluster, Code::NotFound, "gone with its pool");
    assert_eq!(cluster.images()[0], 1, "a final error leaves no part of a group");

    cluster.nodes[1].restart();
    cluster.add_node(1);
    // A creation waits until the controller has noted the pool under its new Node.
    eventually("the pool to return", || raw(&cluster, "there", "node-b").try_create().ok());
    cluster.nodes[1].kill();
    cluster.command(&["retire", pool_of(&there), "--yes"]).unwrap();
    assert_all(&cluster, Code::NotFound, "gone with its pool");
}

#[test]
fn every_replica_stops_using_a_retired_pool() {
    let cluster = LightCluster::start(&[]);
    let replica = cluster.replica("replica");
    let volume = raw(&cluster, "one", "node-b").create();
    volume.delete().unwrap();
    let mut claim = raw(&cluster, "two", "node-b");
    claim.csi = replica.csi.clone();
    let room_of_both = replica.csi.room(&[]);

    cluster.command(&["retire", pool_of(&volume), "--yes"]).unwrap();
    eventually("the replica to hear of it", || {
        (replica.csi.room(&[]) < room_of_both * 3 / 4).then_some(())
    });
    refused(claim.try_create(), Code::ResourceExhausted, "is retired");

    let path = format!("{NOTES}/bowline-pools");
    let mut pools = cluster.get(&path);
    pools["data"].as_object_mut().unwrap().remove(pool_of(&volume));
    cluster.request("PUT", &path, &pools).unwrap();
    eventually("the pool to be used again", || claim.try_create().ok());
}

/// Makes the PV that pins a volume to its node.
fn pin(cluster: &LightCluster, name: &str, volume: &Volume) {
    let rule = json!({"key": "bowline.csi/node", "operator": "In", "values": [volume.node_id]});
    let spec = json!({
        "capacity": {"storage": volume.size.to_string()},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": bowline_csi::DRIVER_NAME, "volumeHandle": volume.id},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}},
    });
    cluster.create(VOLUMES, &json!({"metadata": {"name": name}, "spec": spec}));
}

#[test]
fn a_move_that_comes_to_nothing_leaves_no_replacement_note() {
    let mut cluster = LightCluster::start(&[]);
    let volume = raw(&cluster, "large", "node-a").size(600 * MIB).create();
    let filler = raw(&cluster, "filler", "node-b").size(600 * MIB).create();
    pin(&cluster, "large", &volume);
    let move_to_b =
        |cluster: &LightCluster, name| cluster.command(&["move", name, "--to", "node-b"]);
    assert!(move_to_b(&cluster, &volume.id).unwrap_err().contains("has room for"));
    assert_eq!(cluster.notes(REPLACEMENT), [Value::Null; 0]);

    // With a silent node the outcome is open, so these notes stay until nobody has renewed them for
    // a while.
    let small = raw(&cluster, "small", "node-a").create();
    pin(&cluster, "small", &small);
    cluster.nodes[1].kill();
    for id in [&volume.id, &small.id] {
        move_to_b(&cluster, id).unwrap_err();
    }
    cluster.nodes[1].restart();
    // The sweep goes in order of name, so it has passed the fresh note when it drops the stale one.
    let [fresh, mut stale] = <[Value; 2]>::try_from(cluster.notes(REPLACEMENT)).unwrap();
    stale["data"]["renewed"] = json!("2020-01-01T00:00:00Z");
    cluster
        .request("PUT", &format!("{NOTES}/{}", stale["metadata"]["name"].as_str().unwrap()), &stale)
        .unwrap();
    cluster.controller.restart();
    eventually("the sweep", || (cluster.notes(REPLACEMENT).len() < 2).then_some(()));
    assert_eq!(cluster.notes(REPLACEMENT), [fresh]);

    filler.delete().unwrap();
    for (name, id) in [("large", &volume.id), ("small", &small.id)] {
        move_to_b(&cluster, id).unwrap();
        assert!(
            cluster.get(&format!("{VOLUMES}/{name}"))["spec"]["nodeAffinity"]
                .to_string()
                .contains("node-b")
        );
    }
    assert_eq!(cluster.notes(REPLACEMENT), [Value::Null; 0]);
}

#[test]
fn a_copy_that_a_move_left_when_its_other_end_was_lost_is_used_on_an_operators_word() {
    let mut cluster = LightCluster::start(&[]);
    for lost in [0, 1] {
        let name = format!("lost {lost}");
        let volume = raw(&cluster, &name, "node-a").up();
        volume.write(1).unwrap();
        volume.down();
        std::fs::write(&cluster.controller.failpoint, "move.handed_over").unwrap();
        cluster.command(&["move", &volume.id, "--to", "node-b"]).unwrap_err();
        cluster.lose_node(lost);
        cluster.controller.restart();

        let survivor = cluster.on(1 - lost, &volume);
        let refusal = eventually("the loss to be seen", || {
            survivor.attach().err().filter(|why| why.code() != Code::Unavailable)
        });
        assert!(refusal.message().contains("bowline repair"), "{refusal}");
        assert!(cluster.command(&["repair", &volume.id]).unwrap_err().contains("--yes"));
        assert!(
            cluster
                .command(&["repair", &volume.id, "--yes"])
                .unwrap()
                .contains("is now the volume")
        );
        survivor.up();
        survivor.assert_holds(1);

        // The lost end returns after all, and its copy of that move is cleared away.
        cluster.nodes[lost].restart();
        cluster.add_node(lost);
        cluster.await_images([lost, 1 - lost]);
        survivor.assert_holds(1);
        eventually("the end", || {
            survivor
                .unpublish()
                .and(survivor.unstage())
                .and(survivor.detach())
                .and(survivor.delete())
                .ok()
        });
        eventually("both pools", || {
            raw(&cluster, "probe", crate::rig::split::NODES[lost])
                .try_create()
                .and_then(|probe| probe.delete())
                .ok()
        });
    }
}
