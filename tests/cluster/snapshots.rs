//! Snapshots through the real snapshot controller and sidecar.

use std::path::Path;

use serde_json::{Value, json};

use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{claim, pod, with};
use crate::sh;

const SNAPSHOTS: &str = "/apis/snapshot.storage.k8s.io/v1/namespaces/default/volumesnapshots";

/// Until now the chart has been running on a cluster without the CRDs.
fn add_snapshot_support(cluster: &mut Kubernetes) {
    let project = Path::new(env!("CARGO_MANIFEST_DIR"));
    let module = "github.com/kubernetes-csi/external-snapshotter/client/v8";
    let folder = sh!(
        "go",
        "-C",
        project.join("tests/tools/sidecars"),
        "list",
        "-m",
        "-f",
        "{{.Dir}}",
        module
    );
    cluster.kubectl(&["create", "--kustomize", &format!("{folder}/config/crd")]);
    cluster.kubectl(&["wait", "--for=condition=Established", "crd", "--all"]);
    cluster.hub.spawn(
        &project.join("target/tools/sidecars/snapshot-controller"),
        &["--kubeconfig=admin.conf", "--kube-api-qps=100"],
    );
    cluster.install(super::volumes::CLASSES);
}

fn restored(name: &str, snapshot: &str) -> Value {
    let source =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot});
    with(claim(name, "bowline", "500Mi"), "spec/dataSource", source)
}

pub fn snapshots_and_clones_are_restored_on_the_other_node(cluster: &mut Kubernetes) {
    add_snapshot_support(cluster);
    let labelled =
        |name| with(claim(name, "bowline", "300Mi"), "metadata/labels", json!({"app": "database"}));
    cluster.create([
        labelled("data"),
        pod("data", "data", "node-a"),
        labelled("log"),
        pod("log", "log", "node-b"),
    ]);
    cluster.exec("data", "echo before >/data/file");
    cluster.exec("log", "echo logged >/data/file");

    // The manual's own snapshot, group snapshot and restore.
    crate::rig::manual::blocks("snapshots", "yaml").iter().for_each(|block| cluster.apply(block));
    cluster.wait_for(&format!("{SNAPSHOTS}/data-monday"), |snapshot| {
        snapshot["status"]["readyToUse"] == true
    });
    let group = "/apis/groupsnapshot.storage.k8s.io/v1/namespaces/default/volumegroupsnapshots/database-monday";
    cluster.wait_for(group, |group| group["status"]["readyToUse"] == true);
    let of_log = crate::rig::eventually("the group's member", || {
        cluster
            .items(SNAPSHOTS)
            .into_iter()
            .find(|snapshot| snapshot["spec"]["source"]["persistentVolumeClaimName"] == "log")
    });
    cluster.exec("data", "echo after >/data/file");

    // Velero finds the class by its label, and reads the snapshot through a ReadOnlyMany claim.
    assert_eq!(
        cluster.kubectl(&[
            "get",
            "volumesnapshotclass",
            "-lvelero.io/csi-volumesnapshot-class=true",
            "-ojsonpath={..driver}"
        ]),
        "bowline.csi"
    );
    cluster.create([
        pod("data-restored", "data-restored", "node-b"),
        with(restored("backup", "data-monday"), "spec/accessModes", json!(["ReadOnlyMany"])),
        with(
            pod("backup", "backup", "node-a"),
            "spec/volumes/0/persistentVolumeClaim/readOnly",
            json!(true),
        ),
        with(
            claim("clone", "bowline", "300Mi"),
            "spec/dataSource",
            json!({"kind": "PersistentVolumeClaim", "name": "data"}),
        ),
        pod("clone", "clone", "node-b"),
        restored("member", of_log["metadata"]["name"].as_str().unwrap()),
        pod("member", "member", "node-a"),
    ]);
    for (name, content) in [
        ("data-restored", "before"),
        ("backup", "before"),
        ("clone", "after"),
        ("member", "logged"),
    ] {
        assert_eq!(cluster.exec(name, "cat /data/file"), content, "{name}");
    }
    cluster.kubectl(&["delete", "volumegroupsnapshots", "--all", "--timeout=3m"]);
    cluster.kubectl(&["delete", "volumesnapshots", "--all", "--timeout=3m"]);
    cluster.kubectl(&[
        "wait",
        "--for=delete",
        "--timeout=3m",
        "volumesnapshotcontents,volumegroupsnapshotcontents",
        "--all",
    ]);
}
