//! An operator's day, by the manual, and the worst of days.

use std::fs;

use serde_json::{Value, json};

use super::failures::store;
use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{
    ATTACHMENTS, CLAIMS, PODS, claim, is_ready, pod, raw, with,
};
use crate::rig::{eventually, manual, run};

const SETTINGS: &[&str] = &[
    "health.interval=2s",
    "health.evictPods=true",
    "pools.default.keepDeleted=1h",
    "metrics.enabled=true",
];

pub fn volumes_are_mended_brought_in_and_outlive_the_control_plane(cluster: &mut Kubernetes) {
    cluster.install(SETTINGS);
    store(cluster, &["mistake", "orphan"], "node-a");
    a_dead_filesystem_is_reported_and_its_pod_comes_back(cluster);
    eventually("the detaches", || (cluster.items(ATTACHMENTS).len() == 1).then_some(()));
    let said = cluster.follow("operating#Looking", 0, &[]);
    assert!(
        said.contains("mistake") && said.matches("snapshotted and deleted").count() == 2,
        "{said}"
    );
    let scrape = format!(
        "/api/v1/namespaces/bowline/pods/{}:9809/proxy/metrics",
        cluster.plugin_on("node-a")
    );
    assert!(
        cluster
            .kubectl(&["get", "--raw", &scrape])
            .contains(r#"namespace="default",persistentvolumeclaim="mistake""#)
    );

    cluster.kubectl(&["delete", "deployment/app", "--cascade=foreground"]);
    eventually("the detaches", || cluster.items(ATTACHMENTS).is_empty().then_some(()));
    assert!(
        cluster
            .follow("operating#Repairing a filesystem", 0, &[("CLAIM", "default/app")])
            .contains("Nothing was wrong")
    );
    orphans_are_found_and_mistakes_undone(cluster);
    data_comes_in(cluster);

    let names = ["app", "mistake", "imported", "copied"];
    let volumes = names.map(|name| cluster.volume_of(name)["metadata"]["name"].clone());
    cluster.lose_control_plane();
    cluster.install(super::volumes::CLASSES);
    assert_eq!(cluster.items(CLAIMS).len(), 0);
    cluster.follow("recovery#When the control plane is lost", 0, &[("NODES", "node-a node-b")]);
    // The copy from before the repair, and the orphan that was kept.
    let leftovers = cluster.shell("bowline volumes --deleted; bowline check", &[]);
    for id in leftovers.split_whitespace().filter(|word| word.starts_with("snap-")) {
        cluster.shell(r#"bowline remove-orphan "$ID" --yes"#, &[("ID", id)]);
    }
    cluster.create(names.map(|name| pod(name, name, "")));
    for ((name, volume), text) in
        names.into_iter().zip(volumes).zip(["app", "mistake", "local", "mistake"])
    {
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
    let template =
        json!({"metadata": {"labels": labels}, "spec": pod("", "app", "node-a")["spec"]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    cluster.create([claim("app", "bowline", "300Mi")]);
    cluster.apply(
        &json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "app"}, "spec": spec}).to_string(),
    );
    let ready_besides = |old: &str| {
        let pods =
            || cluster.items(&format!("{PODS}?labelSelector=app")).into_iter().filter(is_ready);
        eventually("the pod", || {
            pods()
                .filter_map(|pod| pod["metadata"]["name"].as_str().map(String::from))
                .find(|name| name != old)
        })
    };
    let first = ready_besides("");
    cluster.exec(&first, "echo app | dd of=/data/name conv=fsync; sync /data");
    shut_down(cluster, "app");
    cluster.wait_for_event("app", "has shut down after an error");
    cluster.wait_for_event("app", &format!("evicted the pod {first}"));
    assert_eq!(cluster.exec(&ready_besides(&first), "touch /data/new; cat /data/name"), "app");
    cluster.wait_for_event("app", "well again");

    // Nothing would replace this pod, so it stays.
    shut_down(cluster, "orphan");
    cluster.wait_for_event("orphan", "has shut down after an error");
    let id = cluster.volume_of("mistake")["spec"]["csi"]["volumeHandle"].clone();
    let image = crate::rig::file_in(&cluster.nodes[0].pool, id.as_str().unwrap(), "img");
    let aside = cluster.nodes[0].pool.join("aside");
    fs::hard_link(&image, &aside).and_then(|()| fs::remove_file(&image)).unwrap();
    cluster.wait_for_event("mistake", "is missing");
    fs::rename(aside, image).unwrap();
    assert!(is_ready(&cluster.get(&format!("{PODS}/orphan")).unwrap()));
    cluster.kubectl(&["delete", "pods", "orphan", "mistake"]);
}

fn shut_down(cluster: &Kubernetes, claim: &str) {
    let volume = cluster.volume_of(claim)["metadata"]["name"].clone();
    let script = format!(
        "xfs_io -x -c shutdown /var/lib/kubelet/pods/*/volumes/*/{}/mount",
        volume.as_str().unwrap()
    );
    run(cluster.nodes[0].machine().command("sh").args(["-c", &script]));
}

fn orphans_are_found_and_mistakes_undone(cluster: &Kubernetes) {
    let [mistake, orphan] = ["mistake", "orphan"].map(|name| cluster.volume_of(name));
    let text =
        |volume: &Value, pointer| volume.pointer(pointer).unwrap().as_str().unwrap().to_owned();
    let name = text(&orphan, "/metadata/name");
    let id = text(&orphan, "/spec/csi/volumeHandle");
    let refusal = |words: &str| cluster.shell(&format!("! bowline {words} 2>&1"), &[]);
    assert!(refusal("remove-orphan default/orphan --yes").contains("it has the PV"));
    cluster.follow("recovery#When a node is lost", 0, &[("PV", &name), ("CLAIM", "orphan")]);
    assert!(
        refusal("check").contains("has no PV")
            && refusal(&format!("remove-orphan {id}")).contains("Add --yes")
    );
    cluster.shell(r#"bowline remove-orphan "$ID" --yes; bowline check"#, &[("ID", &id)]);
    let hollow = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "hollow"}, "spec": with(orphan["spec"].clone(), "claimRef", Value::Null)});
    cluster.apply(&hollow.to_string());
    assert!(refusal("check").contains("pv/hollow"));
    cluster.kubectl(&["delete", "pv", "hollow"]);

    cluster.kubectl(&["delete", "pvc", "mistake"]);
    cluster.kubectl(&[
        "wait",
        "--for=delete",
        "--timeout=3m",
        "pv",
        &text(&mistake, "/metadata/name"),
    ]);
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
    cluster.follow(
        "migrating#Exporting",
        0,
        &[("NODE", "node-b"), ("CLAIM", "default/mistake"), ("SIZE", "352Mi")],
    );
    // So that one is attached when the control plane goes.
    cluster.create([pod("imported", "imported", "")]);
    assert_eq!(cluster.exec("imported", "cat /data/name"), "local");
}

/// These nodes have cgroup v1, so what shows that the class has reached the node is that the node
/// refuses the volume.
pub fn the_resizer_applies_an_attributes_class(cluster: &mut Kubernetes) {
    cluster.apply(&manual::blocks("limits", "yaml")[0]);
    store(cluster, &["limited"], "node-a");
    cluster.kubectl(&["delete", "pod", "limited"]);
    eventually("the detach", || cluster.items(ATTACHMENTS).is_empty().then_some(()));
    cluster.follow("limits", 0, &[("CLAIM", "limited")]);
    cluster.wait_for(&format!("{CLAIMS}/limited"), |claim| {
        claim["status"]["currentVolumeAttributesClassName"] == "modest"
    });
    let id = cluster.volume_of("limited")["spec"]["csi"]["volumeHandle"].clone();
    let record =
        fs::read(crate::rig::file_in(&cluster.nodes[0].pool, id.as_str().unwrap(), "json"))
            .unwrap();
    let limits = bowline_csi::pool::Record::from_peer(&record).unwrap().limits;
    assert_eq!(
        [limits.read_iops, limits.write_iops, limits.read_bytes_per_second],
        [2000, 500, 100 << 20]
    );

    cluster.apply(&manual::blocks("encryption", "yaml")[0]);
    cluster.create([
        pod("limited", "limited", ""),
        claim("secret", "encrypted", "16Mi"),
        pod("secret", "secret", ""),
    ]);
    cluster.wait_for_event("limited", "cannot enforce I/O limits");
    assert_eq!(
        cluster.volume_of("secret")["spec"]["csi"]["nodeStageSecretRef"]["name"],
        "bowline-passphrase"
    );
}

pub fn the_manuals_class_and_claim_work(cluster: &mut Kubernetes) {
    manual::blocks("storage-classes", "yaml").iter().for_each(|block| cluster.apply(block));
    cluster.create([
        claim("scratch", "scratch", "1Gi"),
        pod("scratch", "scratch", ""),
        raw(pod("vm", "vm-disk", "")),
    ]);
    assert!(cluster.exec("scratch", "grep /data /proc/mounts").contains("ext4 rw,noatime"));
    assert_eq!(cluster.exec("vm", "blockdev --getss /dev/data"), "512");
}
