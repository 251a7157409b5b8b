//! Restarts, upgrades, reboots and lost nodes.

use serde_json::{Value, json};

use super::volumes::CLASSES;
use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{ATTACHMENTS, claim, pod, raw, with};
use crate::rig::{eventually, names_in, run};
use crate::sh;

pub const CONTROLLER_ON_A: &str = r"controller.nodeSelector.kubernetes\.io/hostname=node-a";

/// A pod that syncs a line to its claim twenty times a second, and ends for good at the first
/// error.
pub fn writer(name: &str, node: &str) -> Value {
    let script = "while :; do echo line | dd of=/data/log oflag=append conv=notrunc,fsync 2>/dev/null; sleep 0.05; done";
    with(
        with(pod(name, name, node), "spec/containers/0/args", json!(["sh", "-ec", script])),
        "spec/restartPolicy",
        json!("Never"),
    )
}

#[track_caller]
pub fn assert_still_writing(cluster: &Kubernetes, name: &str) {
    cluster
        .exec(name, r#"before=$(wc -l </data/log); while [ "$(wc -l </data/log)" = "$before" ]; do sleep 0.05; done"#);
}

/// Gives a new claim a pod that stores the claim's name in it.
pub fn store(cluster: &Kubernetes, names: &[&str], node: &str) {
    cluster.create(
        names.iter().flat_map(|name| [claim(name, "bowline", "300Mi"), pod(name, name, node)]),
    );
    names.iter().for_each(|name| {
        drop(cluster.exec(name, &format!("echo {name} | dd of=/data/name conv=fsync")))
    });
}

pub fn a_writer_sees_no_error_while_everything_around_it_restarts(cluster: &mut Kubernetes) {
    cluster.create([claim("writer", "bowline", "300Mi"), writer("writer", "node-a")]);
    assert_still_writing(cluster, "writer");
    let devices = cluster.nodes[0].devices();

    let controllers = cluster.items(
        "/api/v1/namespaces/bowline/pods?labelSelector=app.kubernetes.io/component%3Dcontroller",
    );
    let host =
        cluster.nodes.iter().find(|node| controllers[0]["spec"]["nodeName"] == *node.name).unwrap();
    host.machine().kill("^bowline controller");
    cluster.nodes[0].machine().kill("^bowline node");
    cluster.nodes[0].machine().kill("^[^ ]*/kubelet ");
    store(cluster, &["after-kills"], "node-a");
    assert_still_writing(cluster, "writer");

    let secret = || {
        cluster.get("/api/v1/namespaces/bowline/secrets/bowline-node-tls").unwrap()["data"].clone()
    };
    let keys = secret();
    let plugin = cluster.plugin_on("node-a");
    cluster.kubectl(&["label", "node", "node-b", "bowline.csi/set=other"]);
    let changes = [
        "log.format=json",
        "controller.replicas=2",
        "nodeSets.other.pools.default.path=/var/lib/bowline",
    ];
    cluster.install(&[CLASSES, &changes].concat());
    eventually("the new plugins", || {
        (cluster.plugin_on("node-a") != plugin && cluster.plugin_on("node-b").contains("other"))
            .then_some(())
    });
    store(cluster, &["after-upgrade"], "node-b");
    assert_still_writing(cluster, "writer");
    assert!(
        secret() == keys
            && devices.iter().all(|device| cluster.nodes[0].devices().contains(device))
    );
}

pub fn a_rebooted_node_gets_its_pods_and_data_back(cluster: &mut Kubernetes) {
    cluster.create([
        with(claim("device", "bowline", "8Mi"), "spec/volumeMode", json!("Block")),
        raw(pod("device", "device", "node-b")),
    ]);
    store(cluster, &["one", "two"], "node-b");
    cluster.exec("device", "echo device | dd of=/dev/data conv=fsync");
    cluster.nodes[1].power_off();
    cluster.nodes[1].boot();
    for (name, path) in [("one", "/data/name"), ("two", "/data/name"), ("device", "/dev/data")] {
        eventually("the pod to return", || {
            (cluster.running(name)["status"]["containerStatuses"][0]["restartCount"] != 0)
                .then_some(())
        });
        assert_eq!(cluster.exec(name, &format!("head -n1 {path}")), name);
    }
}

pub fn a_disk_that_fails_to_mount_at_boot_does_not_become_a_new_pool(cluster: &mut Kubernetes) {
    store(cluster, &["kept"], "node-b");
    let aside = cluster.sandbox.path("aside");
    cluster.nodes[1].power_off();
    sh!("mount", "--mkdir", "--move", cluster.nodes[1].pool, aside);
    cluster.nodes[1].boot();
    eventually("the plugin to miss its disk", || {
        let words = ["logs", "--namespace=bowline", &cluster.plugin_on("node-b")];
        let log = cluster.hub.tool("kubectl").args(words).output().unwrap().stdout;
        String::from_utf8_lossy(&log)
            .contains(r#"belongs at \"/var/lib/bowline\" and is not mounted"#)
            .then_some(())
    });
    assert_eq!(names_in(&cluster.nodes[1].pool), [""; 0]);

    // The operator mounts it, and nothing is restarted.
    let device = sh!("findmnt", "--noheadings", "--output=SOURCE", aside);
    sh!("mount", "--move", aside, cluster.nodes[1].pool);
    run(cluster.nodes[1].machine().command("mount").args([&device, "/var/lib/bowline"]));
    eventually("the pod to return", || {
        (cluster.running("kept")["status"]["containerStatuses"][0]["restartCount"] != 0)
            .then_some(())
    });
    assert_eq!(cluster.exec("kept", "cat /data/name"), "kept");
}

pub fn a_deleted_node_frees_its_volumes_and_its_disk_can_return(cluster: &mut Kubernetes) {
    let lose_node = |cluster: &mut Kubernetes| {
        let name = cluster.nodes[1].name.clone();
        cluster.nodes[1].power_off();
        cluster.kubectl(&["delete", "node", &name]);
        // Kubernetes would do both by itself: the first after a minute, and the second after six.
        cluster.kubectl(&[
            "delete",
            "pods",
            "-A",
            "--force",
            &format!("--field-selector=spec.nodeName={name}"),
        ]);
        cluster.kubectl(&["delete", "volumeattachments", "--all", "--timeout=3m"]);
    };
    // The controller is about to be restarted, and must not be on the node that goes.
    cluster.install(&[CLASSES, &[CONTROLLER_ON_A]].concat());
    store(cluster, &["kept", "dropped", "late"], "node-b");
    let [kept, dropped] = ["kept", "dropped"]
        .map(|name| cluster.volume_of(name)["metadata"]["name"].as_str().unwrap().to_owned());

    // While the Node exists, even a controller that has never heard it waits for it.
    cluster.nodes[1].power_off();
    cluster.kubectl(&[
        "delete",
        "pods",
        "--namespace=bowline",
        "--selector=app.kubernetes.io/component=controller",
        "--field-selector=spec.nodeName=node-a",
    ]);
    cluster.kubectl(&["delete", "volumeattachments", "--all", "--wait=false"]);
    eventually("the detaches to be refused", || {
        let is_refused = |attachment: &Value| {
            attachment["status"]["detachError"].to_string().contains(r#"Unavailable"#)
        };
        let attachments = cluster.items(ATTACHMENTS);
        (attachments.len() == 3 && attachments.iter().all(is_refused)).then_some(())
    });
    lose_node(cluster);
    cluster.kubectl(&["delete", "pvc", "dropped"]);
    cluster.kubectl(&["wait", "--for=delete", "--timeout=3m", "pv", &dropped]);

    cluster.nodes[1].boot();
    cluster.create([pod("kept", "kept", "")]);
    assert_eq!(cluster.exec("kept", "cat /data/name"), "kept");
    // Its record still names a holder, though Kubernetes has long since detached it.
    let late = cluster.volume_of("late")["metadata"]["name"].as_str().unwrap().to_owned();
    cluster.kubectl(&["delete", "pvc", "late"]);
    cluster.kubectl(&["wait", "--for=delete", "--timeout=3m", "pv", &late]);

    // Under another name, the PVs have to be made again.
    lose_node(cluster);
    cluster.follow("recovery#When a node is lost", 0, &[("PV", &kept), ("CLAIM", "kept")]);
    cluster.nodes[1].name = "node-c".into();
    cluster.nodes[1].boot();
    cluster.plugin_on("node-c");
    cluster.follow("recovery#When the control plane is lost", 0, &[("NODES", "node-c")]);
    cluster.create(["kept", "dropped"].map(|name| pod(name, name, "")));
    for (name, volume) in [("kept", kept), ("dropped", dropped)] {
        assert_eq!(cluster.exec(name, "cat /data/name"), name);
        cluster.kubectl(&[
            "patch",
            "pv",
            &volume,
            "-p",
            r#"{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}"#,
        ]);
    }
}

pub fn uninstalling_keeps_the_data_and_attach_can_be_turned_off(cluster: &mut Kubernetes) {
    store(cluster, &["old"], "node-a");
    cluster.kubectl(&["delete", "pod", "old"]);
    eventually("the detach", || cluster.items(ATTACHMENTS).is_empty().then_some(()));
    cluster.uninstall();
    cluster.install(&["attach.enabled=false"]);
    let volume = cluster.volume_of("old")["metadata"]["name"].as_str().unwrap().to_owned();
    cluster.follow("kubernetes#Starting pods sooner", 0, &[("PV", &volume)]);
    cluster.create([pod("old", "old", "")]);
    store(cluster, &["new"], "");
    assert_eq!(cluster.exec("old", "cat /data/name"), "old");
    assert_eq!(cluster.items(ATTACHMENTS).len(), 0);
}
