//! What pods and claims can ask for.

use serde_json::json;

use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{ATTACHMENTS, CLAIMS, PODS, claim, pod, raw, with};
use crate::rig::{MIB, eventually};

pub const CLASSES: &[&str] = &[
    r"storageClasses.ext4.parameters.csi\.storage\.k8s\.io/fstype=ext4",
    "storageClasses.tuned.mountOptions={noatime,logbsize=64k}",
    "storageClasses.typo.mountOptions={noatme}",
    "storageClasses.early.volumeBindingMode=Immediate",
];

pub fn the_readmes_claim_gets_a_volume(cluster: &mut Kubernetes) {
    let readme = include_str!("../../README.md");
    cluster.apply(readme.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap());
    cluster.create([pod("first", "data", "")]);
    assert!(cluster.exec("first", "grep /data /proc/mounts").contains(" xfs rw"));
}

pub fn every_kind_works_on_both_nodes(cluster: &mut Kubernetes) {
    let cases = ["node-a", "node-b"]
        .map(|node| ["xfs", "ext4", "raw"].map(|kind| (format!("{kind}-{node}"), kind, node)))
        .concat();
    let pod_of = |(name, kind, node): &(String, &str, &str)| {
        if *kind == "raw" { raw(pod(name, name, node)) } else { pod(name, name, node) }
    };
    let place = |kind| if kind == "raw" { "/dev/data" } else { "/data/file" };
    for case @ (name, kind, _) in &cases {
        let claim = claim(name, if *kind == "ext4" { "ext4" } else { "bowline" }, "400Mi");
        cluster.create([
            with(
                claim,
                "spec/volumeMode",
                json!(if *kind == "raw" { "Block" } else { "Filesystem" }),
            ),
            pod_of(case),
        ]);
    }
    for (name, kind, _) in &cases {
        let mounts = cluster.exec(
            name,
            &format!("echo {name} | dd of={} conv=fsync; cat /proc/mounts", place(*kind)),
        );
        assert!(*kind == "raw" || mounts.contains(&format!(" /data {kind} rw")), "{mounts}");
    }

    let attachments = cluster.items(ATTACHMENTS);
    assert_eq!(attachments.len(), cases.len());
    for attachment in attachments {
        let node =
            cluster.nodes.iter().find(|node| attachment["spec"]["nodeName"] == *node.name).unwrap();
        assert!(node.devices().contains(
            &attachment["status"]["attachmentMetadata"]["devicePath"].as_str().unwrap().into()
        ));
    }

    cluster.kubectl(&["delete", "pods", "--all"]);
    eventually("the detaches", || cluster.items(ATTACHMENTS).is_empty().then_some(()));
    assert!(cluster.nodes.iter().all(|node| node.devices().is_empty()));
    cluster.create(cases.iter().map(pod_of));
    for (name, kind, _) in &cases {
        assert_eq!(cluster.exec(name, &format!("head -n1 {}", place(*kind))), *name);
    }
}

pub fn pods_get_what_their_specs_ask_for(cluster: &mut Kubernetes) {
    let small = |name, class| claim(name, class, "300Mi");
    let read_only = |pod| with(pod, "spec/volumes/0/persistentVolumeClaim/readOnly", json!(true));
    let template = json!({"name": "data", "ephemeral": {"volumeClaimTemplate": {"spec": small("", "bowline")["spec"]}}});
    cluster.create([
        small("shared", "tuned"),
        with(
            pod("grouped", "shared", ""),
            "spec/securityContext",
            json!({"runAsUser": 1000, "fsGroup": 2000}),
        ),
        with(small("device", "bowline"), "spec/volumeMode", json!("Block")),
        read_only(raw(pod("device-reader", "device", ""))),
        with(small("single", "bowline"), "spec/accessModes", json!(["ReadWriteOncePod"])),
        pod("only", "single", ""),
        with(pod("ephemeral", "", ""), "spec/volumes/0", template),
        small("typo", "typo"),
        pod("typo", "typo", ""),
    ]);

    assert_eq!(
        cluster.exec(
            "grouped",
            "mkdir /data/sub; echo kept >/data/sub/file; stat -c %g /data/sub/file"
        ),
        "2000"
    );
    let mount = cluster.exec("grouped", "grep /data /proc/mounts");
    assert!(mount.contains("noatime") && mount.contains("logbsize=64k"), "{mount}");
    cluster.running("only");
    cluster.create([
        with(pod("sub", "shared", ""), "spec/containers/0/volumeMounts/0/subPath", json!("sub")),
        read_only(pod("reader", "shared", "")),
        pod("second", "single", ""),
    ]);
    assert_eq!(cluster.exec("sub", "cat /data/file"), "kept");
    assert!(
        cluster
            .exec("reader", "cat /data/sub/file; touch /data/new 2>&1 || true")
            .ends_with("Read-only file system")
    );
    assert_eq!(
        cluster.exec(
            "device-reader",
            "head -c1 /dev/data | wc -c; echo x | dd of=/dev/data conv=fsync || echo refused"
        ),
        "1\nrefused"
    );
    assert_eq!(cluster.exec("ephemeral", "echo brief >/data/file; cat /data/file"), "brief");
    cluster.wait_for_event("second", "ReadWriteOncePod");
    cluster.wait_for_event("typo", r#"bad mount option "noatme""#);
}

pub fn claims_grow_report_usage_and_go_where_there_is_room(cluster: &mut Kubernetes) {
    cluster.create([claim("large", "bowline", "6Gi"), pod("large", "large", "")]);
    assert_eq!(cluster.running("large")["spec"]["nodeName"], "node-b");
    // With no pod to follow, the driver chooses. node-b has the larger pool, but by now less room.
    cluster.create([claim("early", "early", "100Mi")]);
    assert!(cluster.volume_of("early")["spec"]["nodeAffinity"].to_string().contains("node-a"));

    cluster.create([
        claim("growing", "bowline", "300Mi"),
        super::failures::writer("growing", "node-a"),
    ]);
    cluster.exec("growing", "dd if=/dev/zero of=/data/large bs=1M count=100 conv=fsync");
    cluster.kubectl(&[
        "patch",
        "pvc",
        "growing",
        "-p",
        r#"{"spec": {"resources": {"requests": {"storage": "1G"}}}}"#,
    ]);
    cluster.wait_for(&format!("{CLAIMS}/growing"), |claim| {
        claim["status"]["capacity"]["storage"] == "1G"
    });
    eventually("kubelet to report the usage", || {
        let summary = cluster.get("/api/v1/nodes/node-a/proxy/stats/summary")?;
        let usage = &summary["pods"]
            .as_array()?
            .iter()
            .find(|pod| pod["podRef"]["name"] == "growing")?["volume"][0];
        let is_grown = (850 * MIB..954 * MIB).contains(&usage["capacityBytes"].as_u64()?);
        (is_grown
            && usage["usedBytes"].as_u64()? >= 100 * MIB
            && usage["inodesUsed"].as_u64()? >= 3)
            .then_some(())
    });
    super::failures::assert_still_writing(cluster, "growing");
    assert_eq!(cluster.items(PODS).len(), 2);
}

pub fn a_claim_that_asked_for_too_much_can_be_corrected(cluster: &mut Kubernetes) {
    let path = format!("{CLAIMS}/greedy");
    let ask_for = |size: &str| {
        let change = json!({"spec": {"resources": {"requests": {"storage": size}}}});
        cluster.kubectl(&["patch", "pvc", "greedy", "-p", &change.to_string()]);
    };
    cluster.create([claim("greedy", "bowline", "300Mi"), pod("greedy", "greedy", "node-a")]);
    cluster.running("greedy");
    ask_for("100Gi");
    cluster.wait_for(&path, |claim| {
        claim["status"]["allocatedResourceStatuses"]["storage"] == "ControllerResizeInfeasible"
    });
    cluster.wait_for_event("greedy", "has room for");
    ask_for("400Mi");
    cluster.wait_for(&path, |claim| claim["status"]["capacity"]["storage"] == "400Mi");
    assert_eq!(cluster.volume_of("greedy")["spec"]["capacity"]["storage"], "400Mi");
}
