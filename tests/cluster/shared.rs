//! A shared pool on GlusterFS, which each node mounts for itself.

use serde_json::json;

use crate::rig::gluster::Gluster;
use crate::rig::kubernetes::hub::HUB;
use crate::rig::kubernetes::workload::{claim, pod};
use crate::rig::kubernetes::{Kubernetes, Node};
use crate::rig::{GIB, names_in, run};

const SETTINGS: &[&str] = &[
    "pools.nas.path=/var/lib/nas",
    "pools.nas.shared=true",
    "storageClasses.nas.parameters.pool=nas",
    // The controller must not be on the node that dies.
    super::failures::CONTROLLER_ON_A,
];

pub fn a_pod_moves_between_nodes_and_fails_over_from_a_killed_one(cluster: &mut Kubernetes) {
    let disk = cluster.sandbox.disk("nas", "xfs", 2 * GIB);
    let gluster = Gluster::start(&cluster.sandbox, &disk, HUB);
    let mount = |node: &Node| {
        std::fs::create_dir_all(node.home.join("var/lib/nas")).unwrap();
        run(node
            .machine()
            .command("glusterfs")
            .args(gluster.client_arguments())
            .args(["--log-file=/var/log/nas.log", "/var/lib/nas"]));
    };
    cluster.nodes.iter().for_each(mount);
    cluster.nodes.iter_mut().for_each(|node| node.shared_pool = Some(disk.join("brick")));
    cluster.install(SETTINGS);

    cluster.create([claim("data", "nas", "300Mi"), pod("first", "data", "node-a")]);
    cluster.exec("first", "echo first >/data/log");
    let terms = &cluster.volume_of("data")["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"];
    assert_eq!(
        terms[0]["matchExpressions"][0],
        json!({"key": "bowline.csi/shared-nas", "operator": "In", "values": ["true"]})
    );
    cluster.kubectl(&["delete", "pod", "first"]);
    cluster.create([pod("second", "data", "node-b")]);
    cluster.exec("second", "echo second | dd of=/data/log oflag=append conv=notrunc,fsync");

    // Kubernetes would delete the pod itself, once it had found the node not ready.
    cluster.nodes[1].power_off();
    cluster.follow("shared-pools#When a node fails", 0, &[("NODE", "node-b")]);
    cluster.kubectl(&["delete", "pod", "second", "--force", "--ignore-not-found"]);
    cluster.create([pod("third", "data", "node-a")]);
    assert_eq!(cluster.exec("third", "cat /data/log"), "first\nsecond");

    let volume = cluster.volume_of("data")["metadata"]["name"].clone();
    let said = cluster.follow(
        "shared-pools#When a node fails",
        1,
        &[("NODE", "node-b"), ("PV", volume.as_str().unwrap())],
    );
    assert!(said.contains("does not hold"), "{said}");

    cluster.nodes[1].boot_with(mount);
    cluster.kubectl(&["taint", "node", "node-b", "node.kubernetes.io/out-of-service-"]);
    cluster.clear();
    assert_eq!(names_in(&disk.join("brick/images")), [""; 0]);

    // The manual's way to take a pool away.
    let pool: serde_json::Value =
        serde_json::from_slice(&std::fs::read(disk.join("brick/pool.json")).unwrap()).unwrap();
    let id = pool["id"].as_str().unwrap();
    cluster.kubectl(&[
        "exec",
        "--namespace=bowline",
        "deployment/bowline-controller",
        "--",
        "bowline",
        "retire",
        id,
        "--yes",
    ]);
    for node in &cluster.nodes {
        run(node.machine().command("umount").args(["--lazy", "/var/lib/nas"]));
    }
}
