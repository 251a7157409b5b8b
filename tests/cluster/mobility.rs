//! Volumes that follow their pods, under the real scheduler and `kubectl drain`.

use serde_json::{Value, json};

use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{ATTACHMENTS, PODS, claim, is_ready, pod, with};
use crate::rig::{eventually, names_in};
use crate::sh;

/// The limit makes a move last long enough to be reported on.
const SETTINGS: &[&str] =
    &["mobility.enabled=true", "node.transferLimit=30Mi", super::failures::CONTROLLER_ON_A];

/// PostgreSQL with its data and its log on two volumes. It borrows the machine's programs.
fn database() -> Value {
    let script = r#"export PATH=$PATH:$(echo /usr/lib/postgresql/*/bin) PGDATA=/data/pg
        [ -d $PGDATA ] || initdb --auth=trust --locale=C --username=postgres --data-checksums --waldir=/log/pg
        chmod 700 $PGDATA; rm -f $PGDATA/postmaster.pid
        exec postgres -h 127.0.0.1 -k ''"#;
    let borrowed = [
        ("usr", "/usr", "/usr"),
        ("lib", "/usr/lib", "/lib"),
        ("lib64", "/usr/lib64", "/lib64"),
        ("users", "/etc/passwd", "/etc/passwd"),
    ];
    let mut mounts = vec![
        json!({"name": "data", "mountPath": "/data"}),
        json!({"name": "log", "mountPath": "/log"}),
    ];
    mounts.extend(borrowed.map(|(name, _, inside)| json!({"name": name, "mountPath": inside})));
    let template = json!({"metadata": {"labels": {"app": "db"}}, "spec": {
        "containers": [{"name": "main", "image": "localhost/busybox:test", "args": ["sh", "-ec", script], "volumeMounts": mounts}],
        "volumes": borrowed.map(|(name, outside, _)| json!({"name": name, "hostPath": {"path": outside}})),
        "securityContext": {"runAsUser": 65534, "fsGroup": 65534},
        "terminationGracePeriodSeconds": 2, "automountServiceAccountToken": false,
    }});
    json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": {
        "selector": {"matchLabels": {"app": "db"}}, "template": template,
        "volumeClaimTemplates": (["data", "log"].map(|name| claim(name, "bowline-follow", "300Mi"))),
    }})
}

/// Commits a row. Returns the node that the database is on, and how many rows it has.
fn commit_row(cluster: &Kubernetes) -> (String, u32) {
    let query =
        "create table if not exists t (x int); insert into t values (1); select count(*) from t";
    let script = format!(
        "until rows=$(/usr/lib/postgresql/*/bin/psql -qAt -h 127.0.0.1 -U postgres -c '{query}'); do sleep 0.2; done; echo $rows"
    );
    let rows = cluster.exec("db-0", &script).parse().unwrap();
    (cluster.running("db-0")["spec"]["nodeName"].as_str().unwrap().into(), rows)
}

fn drain(cluster: &Kubernetes, node: &str, timeout: &str) -> bool {
    let mut kubectl = cluster.hub.tool("kubectl");
    kubectl
        .args([
            "drain",
            node,
            "--ignore-daemonsets",
            "--delete-emptydir-data",
            "--timeout",
            timeout,
        ])
        .output()
        .unwrap()
        .status
        .success()
}

fn volume_labels(cluster: &Kubernetes, node: &str) -> Vec<String> {
    let labels =
        cluster.get(&format!("/api/v1/nodes/{node}")).unwrap()["metadata"]["labels"].clone();
    labels
        .as_object()
        .unwrap()
        .keys()
        .filter(|key| key.starts_with("bowline.csi/vol-"))
        .cloned()
        .collect()
}

#[track_caller]
fn await_labels(cluster: &Kubernetes, counts: [usize; 2]) {
    eventually("the labels", || {
        (["node-a", "node-b"].map(|node| volume_labels(cluster, node).len()) == counts)
            .then_some(())
    });
}

#[track_caller]
fn await_guards(cluster: &Kubernetes, nodes: &[&str]) {
    eventually("the guards", || {
        let guards =
            cluster.items("/api/v1/namespaces/bowline/pods?labelSelector=bowline.csi/guard");
        (guards.iter().all(is_ready)
            && guards
                .iter()
                .map(|guard| guard["spec"]["nodeName"].as_str().unwrap())
                .eq(nodes.iter().copied()))
        .then_some(())
    });
}

fn bowline(cluster: &Kubernetes, words: &[&str]) -> String {
    cluster.kubectl(
        &[
            &["exec", "--namespace=bowline", "deployment/bowline-controller", "--", "bowline"],
            words,
        ]
        .concat(),
    )
}

fn name_of_volume(cluster: &Kubernetes, claim: &str) -> String {
    cluster.volume_of(claim)["metadata"]["name"].as_str().unwrap().into()
}

/// Asserts that the node had room set aside for both volumes before it took a byte of either.
fn assert_room_came_first(cluster: &Kubernetes, node: &str, claims: [&str; 2]) {
    let log = cluster.kubectl(&["logs", "--namespace=bowline", &cluster.plugin_on(node)]);
    let ids = claims.map(|claim| {
        cluster.volume_of(claim)["spec"]["csi"]["volumeHandle"].as_str().unwrap().to_owned()
    });
    let first = |step| {
        ids.each_ref().map(|id| {
            log.lines().position(|line| line.contains(step) && line.contains(id)).unwrap()
        })
    };
    assert!(first("room reserved").iter().max() < first("receiving").iter().min(), "{log}");
}

pub fn a_database_stays_through_restarts_and_moves_on_a_drain(cluster: &mut Kubernetes) {
    cluster.install(SETTINGS);
    cluster.kubectl(&["cordon", "node-a"]);
    cluster.apply(&database().to_string());
    cluster.create([claim("idle", "bowline-follow", "500Mi"), pod("idle", "idle", "")]);
    cluster.exec("idle", "echo idle >/data/name");
    cluster.kubectl(&["delete", "pod", "idle", "--wait=false"]);
    assert_eq!(commit_row(cluster), ("node-b".into(), 1));
    cluster.kubectl(&["uncordon", "node-a"]);
    for rows in 2..=6 {
        cluster.kubectl(&["delete", "pod", "db-0"]);
        assert_eq!(commit_row(cluster), ("node-b".into(), rows));
    }
    cluster.kubectl(&[
        "label",
        "node",
        "node-b",
        &format!("{}-", volume_labels(cluster, "node-b")[0]),
    ]);
    await_labels(cluster, [0, 3]);
    await_guards(cluster, &["node-b"]);

    // This leaves room for one of the database's volumes, but not for both.
    cluster.create([claim("filler", "bowline", "4300Mi"), pod("filler", "filler", "node-a")]);
    cluster.volume_of("filler");
    assert!(!drain(cluster, "node-b", "6s"));
    cluster.wait_for_event("data-db-0", "cannot leave node-b: no other node");
    cluster.wait_for(&format!("{PODS}/db-0"), |pod| {
        pod["status"]["conditions"][0]["reason"] == "Unschedulable"
    });

    // For a quick reboot the volumes stay, room or not.
    cluster.follow("moving#Draining a node", 0, &[("NODE", "node-b")]);
    assert!(drain(cluster, "node-b", "2m"));
    cluster.kubectl(&["delete", "pod/filler", "pvc/filler"]);
    await_labels(cluster, [0, 3]);
    cluster.kubectl(&["uncordon", "node-b"]);
    cluster.kubectl(&["annotate", "node", "node-b", "bowline.csi/keep-volumes-"]);
    assert_eq!(commit_row(cluster), ("node-b".into(), 7));
    await_guards(cluster, &["node-b"]);

    let pool: Value =
        serde_json::from_slice(&std::fs::read(cluster.nodes[1].pool.join("pool.json")).unwrap())
            .unwrap();
    assert!(drain(cluster, "node-b", "3m"));
    sh!("find", cluster.nodes[1].pool, "-mindepth", "1", "-delete");
    assert_eq!(commit_row(cluster), ("node-a".into(), 8));
    assert_room_came_first(cluster, "node-a", ["data-db-0", "log-db-0"]);
    cluster.wait_for_event("data-db-0", " a second, ");
    cluster.wait_for_event("idle", "moved to node-a");
    await_labels(cluster, [3, 0]);
    await_guards(cluster, &["node-a"]);

    cluster.follow(
        "recovery#Replacing a disk",
        1,
        &[("NODE", "node-b"), ("POOL", pool["id"].as_str().unwrap())],
    );
    cluster.plugin_on("node-b");
    moves_by_hand(cluster);

    cluster.kubectl(&["delete", "statefulset", "db"]);
    cluster.clear();
    await_labels(cluster, [0, 0]);
    await_guards(cluster, &[]);
    assert!(!cluster.kubectl(&["get", "configmaps", "--namespace=bowline"]).contains("moved"));
}

/// Begins with the database and the idle volume on node-a.
fn moves_by_hand(cluster: &Kubernetes) {
    cluster.create([claim("pinned", "bowline", "300Mi"), pod("pinned", "pinned", "node-a")]);
    cluster.exec("pinned", "echo pinned >/data/name");
    cluster.kubectl(&["delete", "pod", "pinned"]);

    // The log's volume has to come along, though nobody asked for it.
    assert!(
        bowline(cluster, &["move", &name_of_volume(cluster, "data-db-0"), "--to=node-b"])
            .contains("restart its pod")
    );
    assert_eq!(commit_row(cluster), ("node-a".into(), 9));
    cluster.kubectl(&["delete", "pod", "db-0"]);
    assert_eq!(commit_row(cluster), ("node-b".into(), 10));

    eventually("the detaches", || (cluster.items(ATTACHMENTS).len() == 2).then_some(()));
    let before = cluster.volume_of("pinned");
    assert!(
        cluster
            .follow("recovery#Replacing a disk", 0, &[("NODE", "node-a")])
            .contains("node-a is safe to remove")
    );
    cluster.kubectl(&["uncordon", "node-a"]);
    assert!(
        names_in(&cluster.nodes[0].pool.join("images")).iter().all(|name| name.ends_with(".left"))
    );
    let after = cluster.volume_of("pinned");
    assert_ne!(before["metadata"]["uid"], after["metadata"]["uid"]);
    assert_eq!(
        with(before["spec"].clone(), "nodeAffinity", after["spec"]["nodeAffinity"].clone()),
        after["spec"]
    );
    cluster.create(["pinned", "idle"].map(|name| pod(name, name, "")));
    for name in ["pinned", "idle"] {
        assert_eq!(cluster.exec(name, "cat /data/name"), name);
        assert_eq!(cluster.running(name)["spec"]["nodeName"], "node-b");
    }

    // The two volumes of a new pod are on different nodes.
    cluster.kubectl(&["delete", "pods", "pinned", "idle"]);
    eventually("the detaches", || (cluster.items(ATTACHMENTS).len() == 2).then_some(()));
    assert!(
        bowline(cluster, &["move", &name_of_volume(cluster, "idle"), "--to=node-a"])
            .contains("has moved to node-a")
    );
    let second = json!({"name": "other", "persistentVolumeClaim": {"claimName": "pinned"}});
    let mut both = pod("both", "idle", "");
    both["spec"]["volumes"].as_array_mut().unwrap().push(second);
    cluster.create([both]);
    assert_eq!(cluster.exec("both", "cat /data/name"), "idle");
    assert_eq!(cluster.running("both")["spec"]["nodeName"], "node-b");
}
