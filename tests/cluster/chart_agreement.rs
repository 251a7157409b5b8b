//! The chart and the driver agree: what helm accepts starts, and what the driver would refuse fails
//! at install.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use bowline_csi::block::{Filesystem, MkfsOptions, MountOptions};
use bowline_csi::node::{Parameters, max_freeze};
use serde_json::{Value, json};

use crate::rig::kubernetes::chart;
use crate::rig::server::bowline;
use crate::rig::{Csi, Sandbox, eventually, run, tool};
use crate::{cmd, sh};

type Strings = HashMap<String, String>;

const FSTYPE: &str = "csi.storage.k8s.io/fstype";

fn render_chart(chart: &Path, values: &str) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, values).unwrap();
    let output =
        cmd!(tool("helm"), "template", "bowline", chart, "--values", file.path()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// The objects that these values give. A chart of one line has helm turn them into JSON.
fn objects(values: &str) -> Vec<Value> {
    let rendered =
        render_chart(&chart(), values).unwrap_or_else(|error| panic!("{values}: {error}"));
    let reader = tempfile::tempdir().unwrap();
    let template = "{{ range .Values.documents }}\n---\n{{ fromYaml . | toJson }}{{ end }}";
    fs::create_dir(reader.path().join("templates")).unwrap();
    fs::write(reader.path().join("templates/json.yaml"), template).unwrap();
    fs::write(reader.path().join("Chart.yaml"), "{apiVersion: v2, name: reader, version: 1.0.0}")
        .unwrap();
    let documents = json!({"documents": rendered.split("\n---\n").collect::<Vec<_>>()});
    let lines = render_chart(reader.path(), &documents.to_string()).unwrap();
    lines
        .lines()
        .filter(|line| line.starts_with('{'))
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn read<T: serde::de::DeserializeOwned + Default>(value: &Value) -> T {
    serde_json::from_value::<Option<T>>(value.clone()).unwrap().unwrap_or_default()
}

/// The variables of a workload's first container, as kubelet would expand them.
fn environment(workload: &Value) -> Strings {
    let expand = |text: &str| {
        text.split("$$")
            .map(|piece| piece.replace("$(POD_IP)", "127.0.0.1"))
            .collect::<Vec<_>>()
            .join("$")
    };
    let variable = |entry: &Value| {
        let value = if entry["valueFrom"].is_null() {
            expand(&read::<String>(&entry["value"]))
        } else {
            "a".into()
        };
        (read(&entry["name"]), value)
    };
    workload["spec"]["template"]["spec"]["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(variable)
        .collect()
}

/// Whether the program gets past its flags. It then stops, before it touches anything, for want of
/// certificates.
fn takes_flags(role: &str, variables: &Strings) -> bool {
    let empty = tempfile::tempdir().unwrap();
    let output =
        bowline().arg(role).envs(variables).env("BOWLINE_TLS_DIR", empty.path()).output().unwrap();
    String::from_utf8_lossy(&output.stderr).contains(empty.path().to_str().unwrap())
}

fn takes_class(class: &Value) -> bool {
    let given: Strings = read(&class["parameters"]);
    let filesystem = given.get(FSTYPE).map_or(Ok(Filesystem::Xfs), |name| name.parse());
    let (Ok(parameters), Ok(filesystem)) = (Parameters::parse(&given), filesystem) else {
        return false;
    };
    MkfsOptions::parse(filesystem, &parameters.mkfs_options).is_ok()
        && MountOptions::parse(&read::<Vec<String>>(&class["mountOptions"])).is_ok()
}

/// Runs a DaemonSet's plugin until it answers, with the host's folders in the sandbox.
fn assert_starts(daemon_set: &Value, sandbox: &Sandbox, values: &str) {
    let host = tempfile::tempdir_in(sandbox.root()).unwrap();
    let volumes: Vec<Value> = read(&daemon_set["spec"]["template"]["spec"]["volumes"]);
    let redirect = |entry: &str| {
        let (name, inside) = entry.split_once('=').unwrap();
        let volume = volumes.iter().find(|volume| volume["name"] == format!("pool-{name}"));
        let path = volume.map_or(inside, |volume| volume["hostPath"]["path"].as_str().unwrap());
        let folder = host.path().join(path.trim_start_matches('/').replace([',', '~'], "_"));
        fs::create_dir_all(&folder).unwrap();
        format!("{name}={}", folder.display())
    };
    let mut variables = environment(daemon_set);
    assert!(takes_flags("node", &variables), "{values}: {variables:?}");
    // These would lead out of the sandbox.
    for name in ["BOWLINE_HOST_PID", "BOWLINE_HOST_DIR", "BOWLINE_NFS", "BOWLINE_POD_CGROUP"] {
        variables.remove(name);
    }
    for name in ["BOWLINE_POOL", "BOWLINE_SHARED_POOL"] {
        variables.entry(name.into()).and_modify(|pools| {
            *pools = pools.split(',').map(redirect).collect::<Vec<_>>().join(",")
        });
    }

    let socket = host.path().join("csi.sock");
    let log = sandbox.path("node.log");
    let mut command = bowline();
    command.arg("node").envs(variables).stderr(fs::File::create(&log).unwrap());
    command.env("BOWLINE_ENDPOINT", &socket).env("BOWLINE_TLS_DIR", sandbox.path("tls/node"));
    let mut plugin = command.spawn().unwrap();
    let csi = Csi::new(&socket);
    eventually("the plugin to answer", || {
        assert!(
            plugin.try_wait().unwrap().is_none(),
            "{values}: {}",
            fs::read_to_string(&log).unwrap()
        );
        csi.probe().ok()
    });
    plugin.kill().unwrap();
    plugin.wait().unwrap();
}

#[test]
fn what_helm_accepts_starts() {
    let sandbox = Sandbox::with_network();
    run(bowline().arg("certs").arg(sandbox.path("tls")));
    for values in [
        "{}",
        "{enabled: true, storageClasses: null}",
        "pools: {default: {reserve: 20000000000, keepDeleted: 1w 2Days}, b: {path: '/a,b=c/~', reserve: 0}}",
        "pools: {a: {path: /a, shared: true, mountPoint: false, reserve: ' 2.5 %'}, b: {path: '/a $(POD_IP)'}}",
        "pools: {default: {nfs: {server: '::1', export: /, options: ['Vers = 4.1,hard', softreval]}}}",
        "{pools: null, nodeSets: {a: {pools: {default: {path: /a}}}, b: {pools: {b: {path: /a}}}, c: {pools: {}}}}",
        "node: {transferLimit: 104857600, overcommit: 1000000, maxVolumes: 7000, peerPort: 9809}",
        "{node: {transferLimit: null, overcommit: 1.5}, metrics: {enabled: true}, health: {interval: 366d}}",
        "{mobility: {enabled: true}, snapshots: {enabled: true, maxFreeze: 0.5s}, log: {format: json}}",
        "{pools: {default: null, '7': {path: /a}}, storageClasses: {bowline: {parameters: {pool: 7}}}}",
        "storageClasses: {a: {parameters: {readBytesPerSecond: 104857600, writeIops: 1e6, sectorSize: 512}}}",
        "storageClasses: {a: {parameters: {' POOL ': ' Default', encrypted: no, provisioning: null}}}",
        "storageClasses: {a: {parameters: {writeIops: 0, readIops: 50}, mountOptions: [data=journal]}}",
        "storageClasses: {a: {parameters: {encrypted: true,
            csi.storage.k8s.io/node-stage-secret-name: a, csi.storage.k8s.io/node-stage-secret-namespace: b}}}",
        "storageClasses: {a: {parameters: {encrypted: true,
            csi.storage.k8s.io/secret-name: a, csi.storage.k8s.io/secret-namespace: b}}}",
    ] {
        let objects = objects(values);
        assert!(of_kind(&objects, "DaemonSet").count() > 0, "{values}");
        of_kind(&objects, "DaemonSet").for_each(|daemon_set| assert_starts(daemon_set, &sandbox, values));
        assert!(takes_flags("controller", &environment(of_kind(&objects, "Deployment").next().unwrap())), "{values}");
        assert!(of_kind(&objects, "StorageClass").all(takes_class), "{values}");
        assert!(of_kind(&objects, "VolumeSnapshotClass").all(|class| max_freeze(&read(&class["parameters"])).is_ok()));
    }
}

/// Asserts that helm takes the values just if the driver does, and that a refusal names the value.
#[track_caller]
fn assert_agrees(values: Value, driver_takes: bool, name: &str) {
    match render_chart(&chart(), &values.to_string()) {
        Ok(_) => assert!(driver_takes, "only helm accepts {values}"),
        Err(error) => assert!(!driver_takes && error.contains(name), "{values}: {error}"),
    }
}

fn one(key: &str, value: &str) -> Strings {
    Strings::from([(key.into(), value.into())])
}

#[test]
fn helm_reads_times_as_the_driver_does() {
    let times = "0d|0|7|1s|999ms|1000ms|1h|1h 1ns|61m| 7 D |366d|367d|1y|13months|5M|1d1h|1 0s|1.5h|1.s|0.0001h|1.0ns\
                 |1fortnight|-1s|1 h x|99999999999999999999s|";
    for time in times.split('|') {
        let takes = takes_flags("node", &one("BOWLINE_KEEP_DELETED", &format!("default={time}")));
        assert_agrees(
            json!({"pools": {"default": {"keepDeleted": time}}}),
            takes,
            "pools.default.keepDeleted",
        );
        let takes = max_freeze(&one("maxFreeze", time)).is_ok();
        assert_agrees(
            json!({"snapshots": {"enabled": true, "maxFreeze": time}}),
            takes,
            "snapshots.maxFreeze",
        );
    }
}

#[test]
fn helm_reads_sizes_as_the_driver_does() {
    let sizes = "0|010|1.5|5.|.5Gi|.|1.2.3G| 1.5 gib |5m|5mb|5i|5B|1e3|7Ei|8Ei|9223372036854775807|9223372036854775808\
                 |-1|0%|99.9 %|100%|1.2.3%|%|";
    for size in sizes.split('|') {
        let takes = takes_flags("node", &one("BOWLINE_RESERVE", &format!("default={size}")));
        assert_agrees(
            json!({"pools": {"default": {"reserve": size}}}),
            takes,
            "pools.default.reserve",
        );
    }
}

#[test]
fn helm_reads_nfs_options_as_the_driver_does() {
    for option in [
        "hard",
        " Soft",
        "a&softerr",
        "a,soft=1",
        "vers=3",
        "NFSvers=4.0",
        "vers",
        "vers=4",
        "vers= 4.2",
    ] {
        let takes = takes_flags(
            "node",
            &one("BOWLINE_NFS", &format!("a=localhost:/?{}", option.replace(',', "&"))),
        );
        let nfs = json!({"server": "localhost", "export": "/", "options": [option]});
        assert_agrees(json!({"pools": {"a": {"nfs": nfs}}}), takes, "pools.a.nfs.options");
    }
}

#[test]
fn helm_reads_classes_as_the_driver_does() {
    let mut classes = Vec::new();
    for (key, values) in [
        ("provisoning", "thin"),
        ("fsType", "ext4"),
        ("storage.kubernetes.io/any", "thing"),
        (" PROVISIONING", " Thin |thinn|"),
        ("mobility", "Pinned|follows"),
        ("sectorSize", "4096|4k"),
        ("encrypted", "False|yes"),
        ("readIops", "0|9|10|1k|2147483647|2147483648|None|fast"),
        ("writeBytesPerSecond", "100|65535|64Ki|100m|1.048576e+08|MAX"),
        (FSTYPE, " Ext4|zfs"),
    ] {
        classes.extend(values.split('|').map(|value| json!({"parameters": {key: value}})));
    }
    classes.extend(
        ["THIN", "thick"]
            .map(|other| json!({"parameters": {"provisioning": "thin", "Provisioning": other}})),
    );
    for (filesystem, options) in [
        (
            "xfs",
            r#"-f -m reflink=0 -L 'a/ b'|-O a|-m|-d su=4k,SIZE=1g|-lname=a|-L "a|-L a # it's -x|-n a/b|-L ''"#,
        ),
        (
            "ext4",
            "-b4096|-b 1024|-E discard|-E nodiscard|-O ^bigalloc|-O a,+bigalloc|-O ^has_journal|-O meta_bg",
        ),
        ("ext4", "-O none|-J device=a|-E 'a resize=1'|-E offset=1|word"),
        ("btrfs", "--csum=xxhash --label a/b|--data a/b|--rootdir a|--nodesize"),
    ] {
        classes.extend(
            options
                .split('|')
                .map(|text| json!({"parameters": {FSTYPE: filesystem, "mkfsOptions": text}})),
        );
    }
    for option in [
        "noatime,ro",
        "ro, Bind",
        "subvol=a",
        "logdev = a",
        r#"context="a,bind""#,
        r#"a="b"#,
        &"a".repeat(256),
    ] {
        classes.push(json!({"mountOptions": [option]}));
    }
    for class in classes {
        assert_agrees(
            json!({"storageClasses": {"a": class}}),
            takes_class(&class),
            "storageClasses.a.",
        );
    }
}

#[test]
fn helm_refuses_what_could_not_work_and_says_why() {
    let class = |parameters| format!("storageClasses: {{a: {{parameters: {{{parameters}}}}}}}");
    let classes = [
        ("pool: fast", r#"no node has the pool "fast"; write one of default"#),
        ("mobility: Follow", "needs mobility.enabled"),
        ("encrypted: true", "node-stage-secret-name"),
        ("mkfsOptions: -O bigalloc", "not allowed for xfs"),
        ("csi.storage.k8s.io/fsType: ext4", "in lower case"),
        ("csi.storage.k8s.io/node-stage-secret-name: a", "node-stage-secret-namespace"),
        ("csi: {storage: a}", "escape a key's dots"),
    ];
    let others = [
        ("pools: {default: {keepDeleted: 0}}", "to keep nothing, leave it out"),
        ("pools: {default: null}", "pools: there is none"),
        ("pools: {default: null, a: {path: /a}}", "storageClasses.bowline.parameters.pool"),
        ("pools: {a: {path: /var/lib//bowline/}}", "pools.a and pools.default are both"),
        ("pools: {a: {path: /a/../b}}", "write /b"),
        (
            "pools: {a: {nfs: {server: a, export: /a}}, b: {nfs: {server: A, export: /a/}}}",
            "are both",
        ),
        ("pools: {a: {nfs: {server: 'a:2049', export: /a}}}", "port=2049"),
        ("pools: {a: {nfs: {server: a, export: //a}}}", "one slash"),
        ("pools: {default: {overcommit: 0.5}}", "overcommit"),
        ("nodeSets: {a: {pools: {b: {path: /b, reserve: -1}}}}", "nodeSets.a.pools.b.reserve"),
        ("node: {overcommit: 1000001}", "overcommit"),
        ("node: {transferLimit: 10%}", "node.transferLimit"),
        ("node: {maxMoves: null}", "maxMoves"),
        (&format!("node: {{kubeletDir: /{}}}", "a".repeat(69)), "shorter --root-dir"),
        ("health: {interval: 500ms}", "health.interval"),
        ("metrics: {enabled: true, port: 7443}", "both 7443"),
        (
            "{metrics: {enabled: true, port: 50051}, snapshots: {metadata: {enabled: true, caCert: a}}}",
            "50051",
        ),
        ("tls: {nodeSecret: bowline-controller-tls}", "a Secret of its own"),
        ("tls: {source: certManager, nodeSecret: bowline-ca}", "holds the CA"),
        (
            "storageClasses: {a: {parameters: {WriteIops: 50}, mountOptions: ['ro,data=journal']}}",
            "data=journal",
        ),
        ("enabled: false", "condition: bowline.enabled"),
    ];
    let classes = classes.map(|(parameters, words)| (class(parameters), words));
    for (values, words) in
        others.map(|(values, words)| (values.to_owned(), words)).into_iter().chain(classes)
    {
        let error = render_chart(&chart(), &values)
            .err()
            .unwrap_or_else(|| panic!("helm accepts {values}"));
        assert!(error.contains(words), "{values}: {error}");
    }
}

#[test]
fn numbers_print_in_full_from_a_file_and_from_set() {
    let values = "{sidecars: {apiQps: 1000000, apiBurst: 2000000, workers: 3000000}, node: {overcommit: 1000000},
        storageClasses: {a: {parameters: {readBytesPerSecond: 104857600}}}}";
    let from_file = render_chart(&chart(), values).unwrap();
    let from_set =
        super::render(&["storageClasses.a.parameters.readBytesPerSecond=104857600"]).unwrap();
    assert!(!from_file.contains("e+0"));
    assert!(
        [from_file, from_set]
            .iter()
            .all(|text| text.contains(r#""readBytesPerSecond": "104857600""#))
    );
}

#[test]
fn the_plugin_is_told_each_pools_host_folder_and_ratio() {
    let objects = objects(
        "pools: {a: {path: '/a,b $(POD_IP) $$', shared: true, overcommit: 1000000}, b: {path: '/b,c=d'},
            c: {nfs: {server: c, export: /}, overcommit: 1.5}}",
    );
    let variables = environment(of_kind(&objects, "DaemonSet").next().unwrap());
    assert_eq!(variables["BOWLINE_HOST_DIR"], "a=/a,b $(POD_IP) $$,default=/var/lib/bowline");
    assert_eq!(variables["BOWLINE_OVERCOMMIT"], "10,a=1000000,c=1.5");
}

#[test]
fn the_class_for_mobility_can_be_changed_or_left_out() {
    let follower = |class| {
        let objects = objects(&format!(
            "{{mobility: {{enabled: true}}, storageClasses: {{bowline-follow: {class}}}}}"
        ));
        let found = objects.iter().find(|object| object["metadata"]["name"] == "bowline-follow");
        found.map(|class| class["parameters"].clone())
    };
    assert_eq!(
        follower("{parameters: {readIops: 50}}"),
        Some(json!({"mobility": "follow", "readIops": "50"}))
    );
    assert_eq!(follower("null"), None);
}

#[test]
fn a_parent_chart_switches_it_on_and_off() {
    let parent = tempfile::tempdir().unwrap();
    let description = "{apiVersion: v2, name: parent, version: 1.0.0,
        dependencies: [{name: bowline, version: '*', condition: bowline.enabled}]}";
    fs::write(parent.path().join("Chart.yaml"), description).unwrap();
    fs::create_dir(parent.path().join("charts")).unwrap();
    sh!("cp", "-r", chart(), parent.path().join("charts"));
    let render = |values| render_chart(parent.path(), values);
    assert!(
        render("{global: {a: b}, bowline: {enabled: true}}").unwrap().contains("kind: DaemonSet")
    );
    assert!(!render("bowline: {enabled: false}").unwrap().contains("kind:"));
    let without_defaults =
        "bowline: {pools: {default: null, a: {path: /a}}, storageClasses: {bowline: null}}";
    assert!(!render(without_defaults).unwrap().contains("/var/lib/bowline"));
    assert!(
        render("bowline: {enabled: true, health: {interval: 0s}}")
            .unwrap_err()
            .contains("health.interval")
    );
}
