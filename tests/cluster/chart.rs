//! What the chart renders, with no cluster.

#[path = "chart_agreement.rs"]
mod agreement;

use crate::cmd;
use crate::rig::kubernetes::chart;
use crate::rig::{manual, tool};

fn render(settings: &[&str]) -> Result<String, String> {
    let output = cmd!(tool("helm"), "template", "bowline", chart())
        .args(settings.iter().map(|one| format!("--set={one}")))
        .output()
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

#[test]
fn two_renders_are_identical_and_hold_no_key() {
    for (source, kind) in
        [("generated", Some("Job")), ("certManager", Some("Certificate")), ("existing", None)]
    {
        let [first, second] = [(); 2].map(|()| render(&[&format!("tls.source={source}")]).unwrap());
        assert_eq!(first, second);
        let makers = ["Job", "Certificate", "Secret"]
            .into_iter()
            .filter(|kind| first.contains(&format!("\nkind: {kind}\n")));
        assert_eq!(makers.collect::<Vec<_>>(), Vec::from_iter(kind));
    }
}

#[test]
fn only_the_pool_on_the_root_disk_may_lack_a_mount_and_it_reserves_a_fifth() {
    let settings = [
        "pools.fast.path=/mnt/fast",
        "pools.loose.path=/srv/a: b",
        "pools.loose.mountPoint=false",
        "pools.loose.reserve=2000000000",
    ];
    let rendered = render(&settings).unwrap();
    assert!(
        rendered.contains(r#"BOWLINE_RESERVE, value: "default=20%,fast=256Mi,loose=2000000000""#)
    );
    assert!(
        rendered.contains(r#"BOWLINE_REQUIRE_MOUNT, value: "fast""#)
            && rendered.contains(r#"path: "/srv/a: b""#)
    );
    assert!(
        render(&["pools.default.path=/mnt/disk"])
            .unwrap()
            .contains(r#"BOWLINE_REQUIRE_MOUNT, value: "default""#)
    );
}

#[test]
fn a_shared_pool_is_a_host_path_or_an_export_that_is_not_soft() {
    let nas = ["pools.nas.nfs.server=fd00::1", "pools.nas.nfs.export=/volumes"];
    let more = [
        "pools.nas.nfs.options={vers=4.1,nconnect=4}",
        "pools.ceph.path=/mnt/ceph",
        "pools.ceph.shared=true",
    ];
    let rendered = render(&[&nas[..], &more].concat()).unwrap();
    for expected in [
        r#"BOWLINE_SHARED_POOL, value: "ceph=/pools/ceph,nas=/nfs/nas""#,
        r#"BOWLINE_NFS, value: "nas=[fd00::1]:/volumes?vers=4.1&nconnect=4""#,
        r#"BOWLINE_REQUIRE_MOUNT, value: "ceph""#,
        "mountPath: /nfs, mountPropagation: Bidirectional",
    ] {
        assert!(rendered.contains(expected), "{expected}");
    }
    assert!(
        render(&[&nas[..], &["pools.nas.nfs.options={soft}"]].concat())
            .unwrap_err()
            .contains("options")
    );
}

#[test]
fn the_class_and_the_rights_for_mobility_come_only_when_it_is_on() {
    let signs = [
        "name: \"bowline-follow\"",
        "resources: [nodes], verbs: [patch]",
        "poddisruptionbudgets",
        "--timeout=1h",
    ];
    let [off, on] = [render(&[]).unwrap(), render(&["mobility.enabled=true"]).unwrap()];
    assert!(signs.iter().all(|sign| on.contains(sign) && !off.contains(sign)));
    assert!(
        render(&["mobility.enabled=true", "attach.enabled=false"])
            .unwrap_err()
            .contains("needs attach")
    );
}

#[test]
fn the_kubelet_folder_is_the_same_inside_and_out() {
    let rendered = render(&["node.kubeletDir=/var/lib/k0s/kubelet/"]).unwrap();
    assert!(!rendered.contains("/var/lib/kubelet"));
    assert!(
        rendered.contains(r#"mountPath: "/var/lib/k0s/kubelet", mountPropagation: Bidirectional"#)
    );
    assert!(rendered.contains(r#"hostPath: {path: "/var/lib/k0s/kubelet", type: Directory}"#));
}

#[test]
fn the_schema_refuses_mistakes() {
    for (setting, words) in [
        ("atach.enabled=false", "atach"),
        ("pools.fast.path=relative", "path"),
        ("tls.source=none", "source"),
    ] {
        let error = render(&[setting]).unwrap_err();
        assert!(error.contains("schema") && error.contains(words), "{error}");
    }
}

#[test]
fn snapshot_parts_come_only_when_asked_for_or_when_their_crds_are_there() {
    assert!(!render(&[]).unwrap().contains("snapshot"));
    assert!(render(&["snapshots.enabled=true"]).unwrap().contains("kind: VolumeSnapshotClass"));
    assert!(render(&["snapshots.metadata.enabled=true"]).unwrap_err().contains("caCert"));
    let rendered =
        render(&["snapshots.metadata.enabled=true", "snapshots.metadata.caCert=PEM"]).unwrap();
    assert!(
        rendered.contains("kind: SnapshotMetadataService")
            && rendered.contains("csi-snapshot-metadata:")
    );
}

#[test]
fn selinux_labels_come_as_mount_options_and_no_limit_kills_e2fsck() {
    let rendered = render(&[]).unwrap();
    assert!(rendered.contains("seLinuxMount: true") && !rendered.contains("limits"));
}

#[test]
fn monitoring_and_the_right_to_evict_come_only_when_asked_for() {
    let signs = [
        "kind: ServiceMonitor",
        "kind: PrometheusRule",
        "grafana_dashboard",
        "METRICS_ADDRESS",
        "pods/eviction",
    ];
    let parts = ["metrics.serviceMonitor=true", "metrics.rules=true", "metrics.dashboard=true"];
    let on =
        render(&[&parts[..], &["metrics.enabled=true", "health.evictPods=true"]].concat()).unwrap();
    let off = render(&[]).unwrap();
    assert!(signs.iter().all(|sign| on.contains(sign) && !off.contains(sign)));
    assert!(render(&parts).unwrap_err().contains("need metrics.enabled"));
}

#[test]
fn the_manuals_values_render() {
    let pages = crate::rig::names_in(&manual::folder());
    let blocks = pages.iter().flat_map(|page| manual::blocks(page, "yaml"));
    let values: Vec<_> = blocks.filter(|block| !block.contains("apiVersion")).collect();
    assert!(values.len() >= 5);
    for block in values {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, block).unwrap();
        crate::sh!(tool("helm"), "template", "bowline", chart(), "--values", file.path());
    }
}
