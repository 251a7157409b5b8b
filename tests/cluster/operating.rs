//! An operator's day, by the manual, and the worst of days.

use std::fs;

use serde_json::{Value, json};

use super::failures::store;
use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{ATTACHMENTS, CLAIMS, PODS, claim, is_ready, pod, raw, with};
use crate::rig::{eventually, manual, run};

const SETTINGS: &[&str] =
    &["health.interval=2s", "health.evictPods=true", "pools.default.keepDeleted=1h", "metrics.enabled=true"];

pub fn volumes_are_mended_brought_in_and_outlive_the_control_plane(cluster: &mut Kubernetes) {
    cluster.install(SETTINGS);
    store(cluster, &["mistake", "orphan"], "node-a");
    a_dead_filesystem_is_reported_and_its_pod_comes_back(cluster);
    let said = cluster.follow("operating#Looking", 0, &[]);
    assert!(said.contains("mistake") && said.matches("snapshotted and deleted").count() == 2, "{said}");
    let scrape = format!("/api/v1/namespaces/bowline/pods/{}:9809/proxy/metrics", cluster.plugin_on("node-a"));
    assert!(
        cluster.kubectl(&["get", "--raw", &scrape]).contains(r#"namespace="default",persistentvolumeclaim="mistake""#)
    );

    cluster.kubectl(&["delete", "deployment/app", "pod/mistake", "pod/orphan", "--cascade=foreground"]);
    eventually("the detaches", || cluster.items(ATTACHMENTS).is_empty().then_some(()));
    assert!(
        cluster
            .follow("operating#Repairing a filesystem", 0, &[("CLAIM", "default/app")])
            .contains("Nothing was wrong")
    );
    orphans_are_found_and_mistakes_undone(cluster);
    data_comes_in(cluster);
    cluster
        .shell("bowline volumes --deleted; bowline snapshots", &[])
        .split_whitespace()
        .filter(|word| word.starts_with("snap-"))
        .for_each(|id| drop(cluster.shell(r#"bowline remove-orphan "$ID" --yes"#, &[("ID", id)])));

    let names = ["app", "mistake", "imported", "copied"];
    let volumes = names.map(|name| cluster.volume_of(name)["metadata"]["name"].clone());
    cluster.lose_control_plane();
    cluster.install(super::volumes::CLASSES);
    assert_eq!(cluster.items(CLAIMS).len(), 0);
    cluster.follow("recovery#When the control plane is lost", 0, &[("NODES", "node-a node-b")]);
    cluster.create(names.map(|name| pod(name, name, "")));
    for ((name, volume), text) in names.into_iter().zip(volumes).zip(["app", "mistake", "local", "mistake"]) {
        assert_eq!(cluster.exec(name, "cat /data/name"), text);
        cluster.kubectl(&[
            "patch",
            "pv",
            volume.as_str().unwrap(),
            "-p",
            r#"{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}"#,
        ]);
    }
}

fn a_dead_filesystem_is_reported_and_its_pod_comes_back(cluster: &Kubernetes) {
    let labels = json!({"app": "app"});
    let template = json!({"metadata": {"labels": labels}, "spec": pod("", "app", "node-a")["spec"]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    cluster.create([claim("app", "bowline", "300Mi")]);
    cluster.apply(
        &json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "app"}, "spec": spec}).to_string(),
    );
    let ready_besides = |old: &str| {
        let pods = || cluster.items(&format!("{PODS}?labelSelector=app")).into_iter().filter(is_ready);
        eventually("the pod", || {
            pods().filter_map(|pod| pod["metadata"]["name"].as_str().map(String::from)).find(|name| name != old)
        })
    };
    let first = ready_besides("");
    cluster.exec(&first, "echo app | dd of=/data/name conv=fsync; sync /data");
    let volume = cluster.volume_of("app")["metadata"]["name"].clone();
    let shut_down =
        format!("xfs_io -x -c shutdown /var/lib/kubelet/pods/*/volumes/*/{}/mount", volume.as_str().unwrap());
    run(cluster.nodes[0].machine().command("sh").args(["-c", &shut_down]));
    cluster.wait_for_event("app", "has shut down after an error");
    cluster.wait_for_event("app", &format!("evicted the pod {first}"));
    assert_eq!(cluster.exec(&ready_besides(&first), "touch /data/new; cat /data/name"), "app");
    cluster.wait_for_event("app", "well again");
}

fn orphans_are_found_and_mistakes_undone(cluster: &Kubernetes) {
    let [mistake, orphan] = ["mistake", "orphan"].map(|name| cluster.volume_of(name));
    let text = |volume: &Value, pointer| volume.pointer(pointer).unwrap().as_str().unwrap().to_owned();
    let (name, id) = (text(&orphan, "/metadata/name"), text(&orphan, "/spec/csi/volumeHandle"));
    let refusal = |words: &str| cluster.shell(&format!("! bowline {words} 2>&1"), &[]);
    assert!(refusal("remove-orphan default/orphan --yes").contains("it has the PV"));
    cluster.follow("recovery#When a node is lost", 0, &[("PV", &name), ("CLAIM", "orphan")]);
    assert!(refusal("check").contains("has no PV") && refusal(&format!("remove-orphan {id}")).contains("Add --yes"));
    cluster.shell(r#"bowline remove-orphan "$ID" --yes; bowline check"#, &[("ID", &id)]);
    let hollow = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "hollow"}, "spec": with(orphan["spec"].clone(), "claimRef", Value::Null)});
    cluster.apply(&hollow.to_string());
    assert!(refusal("check").contains("pv/hollow"));
    cluster.kubectl(&["delete", "pv", "hollow"]);

    cluster.kubectl(&["delete", "pvc", "mistake"]);
    cluster.kubectl(&["wait", "--for=delete", "--timeout=3m", "pv", &text(&mistake, "/metadata/name")]);
    cluster.follow("operating#Undeleting", 0, &[("CLAIM", "default/mistake")]);
}

fn data_comes_in(cluster: &Kubernetes) {
    let old = cluster.nodes[1].home.join("var/lib/local-path/pvc-1_default_old");
    fs::create_dir_all(&old).and_then(|()| fs::write(old.join("name"), "local")).unwrap();
    cluster.follow(
        "migrating#From a directory",
        0,
        &[("NODE", "node-b"), ("DIRECTORY", "/var/lib/local-path/pvc-1_default_old")],
    );
    cluster.follow("migrating#Exporting", 0, &[("NODE", "node-b"), ("CLAIM", "default/mistake"), ("SIZE", "300Mi")]);
    // So that one is attached when the control plane goes.
    cluster.create([pod("imported", "imported", "")]);
    assert_eq!(cluster.exec("imported", "cat /data/name"), "local");
}

pub fn the_manuals_class_and_claim_work(cluster: &mut Kubernetes) {
    manual::blocks("storage-classes", "yaml").iter().for_each(|block| cluster.apply(block));
    cluster.create([claim("scratch", "scratch", "1Gi"), pod("scratch", "scratch", ""), raw(pod("vm", "vm-disk", ""))]);
    assert!(cluster.exec("scratch", "grep /data /proc/mounts").contains("ext4 rw,noatime"));
    assert_eq!(cluster.exec("vm", "blockdev --getss /dev/data"), "512");
}
