//! `bowline controller` and `bowline node`: placement, silence, and who may ask what.

use std::fs;
use std::path::Path;

use bowline_csi::csi::proto::TopologyRequirement;
use bowline_csi::peer::proto::peer_client::PeerClient;
use bowline_csi::peer::proto::{DescribeRequest, ImageRequest};
use nix::sys::signal::Signal;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use crate::rig::client::topology;
use crate::rig::server::bowline;
use crate::rig::split::{NODES, Split};
use crate::rig::{Code, GIB, MIB, Volume, eventually, refused, run};
use crate::sh;

#[test]
fn volumes_go_where_the_topology_says_or_else_where_there_is_most_room() {
    let split = Split::new();
    let first = split.claim("first").size(1536 * MIB).up();
    let second = split.claim("second").up();
    assert_eq!([&first.node_id, &second.node_id], ["node-b", "node-a"]);

    let mut preferring = split.claim("third").size(1300 * MIB);
    let requisite = NODES.map(topology).into();
    let preferred = vec![topology("node-b")];
    preferring.request.accessibility_requirements =
        Some(TopologyRequirement { requisite, preferred });
    refused(preferring.try_create(), Code::ResourceExhausted, "has room for");
    let third = preferring.on("node-a").up();
    refused(
        split.claim("fourth").size(2 * GIB).try_create(),
        Code::ResourceExhausted,
        "the most is",
    );
    refused(
        split.claim("first").size(GIB).on("node-a").try_create(),
        Code::AlreadyExists,
        "node-b",
    );

    let elsewhere = Volume { node_id: "node-a".into(), ..first.clone() };
    refused(elsewhere.attach(), Code::FailedPrecondition, r#"attached to node "node-b""#);
    first.down();
    refused(elsewhere.attach(), Code::FailedPrecondition, r#"pool on node "node-b""#);
    [first, second, third].iter().for_each(Volume::remove);
    split.assert_nothing_left();
}

#[test]
fn controllers_that_race_never_make_a_second_copy() {
    let split = Split::new();
    let replica = split.replica("replica");
    for round in 0..25 {
        // Each wants another node, which is the worst that a free choice could come to.
        let mut claims =
            NODES.map(|node| split.claim(&round.to_string()).kind("raw").size(MIB).on(node));
        claims[1].csi = replica.csi.clone();
        let outcomes = std::thread::scope(|scope| {
            claims
                .each_ref()
                .map(|claim| scope.spawn(|| claim.try_create()))
                .map(|attempt| attempt.join().unwrap())
        });
        assert_eq!(outcomes.iter().flatten().count(), 1, "round {round}");
        assert_eq!(split.images().iter().sum::<usize>(), round + 1);
    }
}

#[test]
fn a_repeated_request_finds_its_volume_even_while_that_node_is_silent() {
    let mut split = Split::new();
    let claim = split.claim("one").size(2 * GIB);
    let volume = claim.create();
    split.controller.restart();
    assert_eq!(claim.create().id, volume.id, "the other node has more room by now");

    split.nodes[1].kill();
    split.controller.restart();
    refused(claim.clone().size(MIB).on("node-a").try_create(), Code::Unavailable, "not answering");
    split.nodes[0].restart();
    split.controller.restart();
    refused(claim.clone().size(MIB).try_create(), Code::Unavailable, "not answering");
    assert_eq!(split.images(), [0, 1]);
}

#[test]
fn a_dead_or_hung_node_is_unavailable_and_holds_up_no_other() {
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        let mut split = Split::new();
        let volume = split.claim("there").on("node-b").up();
        split.nodes[1].signal(signal);
        for restarts in [false, true] {
            if restarts {
                split.controller.restart();
            }
            std::thread::scope(|scope| {
                let calls = [
                    scope.spawn(|| volume.detach()),
                    scope.spawn(|| volume.delete()),
                    scope.spawn(|| split.controller.csi.list().map(drop)),
                ];
                split.claim("here").on("node-a").up().remove();
                calls.into_iter().for_each(|call| {
                    refused(call.join().unwrap(), Code::Unavailable, "not answering")
                });
            });
        }
        assert!(split.controller.csi.room(&[]) > 0);
        volume.write(1).unwrap();
        split.nodes[1].restart();
        assert_eq!(
            eventually("the list", || split.controller.csi.list().ok())[&volume.id],
            ["node-b"]
        );
        volume.remove();
    }
}

#[test]
fn a_disk_that_moves_to_another_node_is_found_there_and_a_cloned_one_is_not_used() {
    let mut split = Split::new();
    let volume = split.claim("one").on("node-a").up();
    volume.write(1).unwrap();
    volume.down();
    sh!("cp", "-a", split.sandbox.path("node-a"), split.sandbox.path("copy"));
    split.nodes[1].arguments.push(format!("--pool=copy={}", split.sandbox.path("copy").display()));
    split.nodes[1].restart();
    let copy = split.claim("two").with("pool", "copy").on("node-b");
    eventually("the copy to be refused", || {
        copy.try_create().err().filter(|status| status.message().contains("is a copy of"))
    });

    split.nodes[0].kill();
    let moved = Volume { node_id: "node-b".into(), node: split.nodes[1].csi.clone(), ..volume };
    eventually("the pool to be found", || moved.attach().ok());
    moved.up();
    moved.assert_holds(1);
}

/// A client of node-a's peer API, with the certificate in `own`, if any.
pub fn peer_client(split: &Split, own: Option<&Path>) -> PeerClient<Channel> {
    let authority = Certificate::from_pem(fs::read(split.sandbox.path("tls/node/ca.crt")).unwrap());
    let mut tls = ClientTlsConfig::new().ca_certificate(authority).domain_name("node.bowline.csi");
    if let Some(own) = own {
        tls = tls.identity(Identity::from_pem(
            fs::read(own.join("tls.crt")).unwrap(),
            fs::read(own.join("tls.key")).unwrap(),
        ));
    }
    let _runtime = split.controller.csi.runtime.enter();
    PeerClient::new(
        Channel::from_shared(format!("https://{}", split.addresses[0]))
            .unwrap()
            .tls_config(tls)
            .unwrap()
            .connect_lazy(),
    )
}

#[test]
fn only_the_controllers_certificate_is_obeyed() {
    let split = Split::new();
    let volume = split.claim("one").on("node-a").create();
    run(bowline().arg("certs").arg(split.sandbox.path("foreign")));
    let delete = |mut client: PeerClient<Channel>| {
        split.controller.csi.finish(client.delete(ImageRequest { id: volume.id.clone() }))
    };
    let as_holder_of = |folder: &str| peer_client(&split, Some(&split.sandbox.path(folder)));

    delete(peer_client(&split, None)).unwrap_err();
    delete(as_holder_of("foreign/controller")).unwrap_err();
    refused(delete(as_holder_of("tls/node")), Code::PermissionDenied, "only the controller");
    let plain = split
        .controller
        .csi
        .runtime
        .block_on(async { Channel::from_static("http://127.0.0.1:7001").connect_lazy() });
    delete(PeerClient::new(plain)).unwrap_err();
    volume.get().unwrap();
    delete(as_holder_of("tls/controller")).unwrap();

    let posing = bowline()
        .args(["controller", "--peer=127.0.0.1", "--tls-dir"])
        .arg(split.sandbox.path("tls/node"))
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&posing.stderr).contains("is not for controller.bowline.csi"));
    let again = bowline().arg("certs").arg(split.sandbox.path("tls")).output().unwrap();
    assert!(String::from_utf8_lossy(&again.stderr).contains("is not empty"));
}

#[test]
fn certificates_are_reloaded_when_their_files_change() {
    let mut split = Split::new();
    let volume = split.claim("one").on("node-a").create();
    let [old, new, current] = ["old", "new", "tls"].map(|name| split.sandbox.path(name));
    run(bowline().arg("certs").arg(&new));
    sh!("cp", "-a", current, old);
    let describes = |split: &Split, own: &Path| {
        let mut client = peer_client(split, Some(&own.join("controller")));
        split.controller.csi.finish(client.describe(DescribeRequest::default())).is_ok()
    };

    fs::copy(new.join("node/tls.key"), current.join("node/tls.key")).unwrap();
    assert!(describes(&split, &old), "a half-replaced set must not take the node down");
    sh!("cp", "-aT", new, current);
    assert!(describes(&split, &new) && !describes(&split, &old));
    // This makes the controller, which has not been restarted, connect afresh.
    split.nodes[0].restart();
    eventually("the controller to reconnect", || volume.get().ok());
}

#[test]
fn probe_tells_whether_the_driver_answers() {
    let mut split = Split::new();
    let socket = split.nodes[0].socket.clone();
    let probe = || {
        bowline().arg("probe").env("BOWLINE_ENDPOINT", &socket).output().unwrap().status.success()
    };
    assert!(probe());
    split.nodes[0].kill();
    assert!(!probe());
}
