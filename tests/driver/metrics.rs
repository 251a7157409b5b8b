//! Metrics, through a real Prometheus, with the chart's rules and the dashboard's queries.

use std::fs;
use std::io::{Read, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::rig::kubernetes::chart;
use crate::rig::split::Split;
use crate::rig::{MIB, eventually, manual};
use crate::{cmd, sh};

const TARGETS: [&str; 3] = ["127.0.0.1:9001", "127.0.0.1:9002", "127.0.0.1:9003"];
const CLAIM: &str = "a \"claim\"\\\nwith text";

fn query(expression: &str) -> Vec<Value> {
    let output =
        cmd!("promtool", "query", "instant", "--format=json", "http://127.0.0.1:9090", expression)
            .output()
            .unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

#[track_caller]
fn await_series(expression: &str) -> Value {
    eventually(expression, || query(expression).pop())
}

#[test]
fn prometheus_answers_every_query_of_the_dashboard_and_the_rules() {
    let mut split = Split::new().insistent();
    for (nth, address) in TARGETS.iter().enumerate() {
        split.process(nth).arguments.push(format!("--metrics-address={address}"));
        split.process(nth).restart();
    }
    let rules = chart().join("files/alerts.yaml");
    let config = split.sandbox.path("prometheus.yaml");
    sh!("promtool", "check", "rules", "--lint-fatal", rules);
    let job = json!({"job_name": "bowline", "static_configs": [{"targets": TARGETS}]});
    let global = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
    fs::write(
        &config,
        json!({"global": global, "rule_files": [rules], "scrape_configs": [job]}).to_string(),
    )
    .unwrap();
    let mut prometheus = cmd!(
        "setpriv",
        "--pdeathsig=KILL",
        "prometheus",
        "--web.listen-address=127.0.0.1:9090",
        "--config.file",
        config
    )
    .arg(format!("--storage.tsdb.path={}", split.sandbox.path("tsdb").display()))
    .stderr(Stdio::null())
    .spawn()
    .unwrap();

    let made = split.claim("one").of_claim("shop", CLAIM).follows().on("node-a").up();
    made.write(1)
        .and_then(|()| made.snapshot("monday").map(drop).map_err(std::io::Error::other))
        .unwrap();
    made.down();
    let volume = split.on(1, &made);
    volume.up();
    volume.write(2).unwrap();
    let written = await_series(&format!("bowline_volume_written_bytes_total >= {MIB}"));
    let labels = ["namespace", "persistentvolumeclaim", "node", "volume"]
        .map(|key| written["metric"][key].as_str().unwrap());
    assert_eq!(labels, ["shop", CLAIM, "node-b", &volume.id]);
    for fact in [
        r#"bowline_moves_total{outcome="moved"} == 1"#,
        "bowline_freeze_seconds_count == 1",
        "bowline_received_bytes_total > 2^20",
        r#"bowline_pool_reserved_bytes{node="node-b"} == 352 * 2^20"#,
        r#"bowline_call_seconds_count{method="NodeStageVolume", code="Ok"} == 1"#,
        "count(abs(bowline_certificate_expiry_timestamp_seconds - time() - 3650 * 86400) < 3600) == 3",
    ] {
        await_series(fact);
    }

    let dashboard: Value =
        serde_json::from_slice(&fs::read(chart().join("files/dashboard.json")).unwrap()).unwrap();
    for target in dashboard["panels"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        await_series(&target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"));
    }
    // Each series that the rules or the manual name exists.
    let page = fs::read_to_string(manual::folder().join("monitoring.md")).unwrap();
    let listed = page
        .lines()
        .filter_map(|line| line.strip_prefix("| `")?.split("` |").next())
        .flat_map(|cell| cell.split("`, `"));
    let text = fs::read_to_string(rules).unwrap();
    let used = text
        .split(|one: char| !one.is_ascii_lowercase() && one != '_')
        .filter_map(|word| word.strip_prefix("bowline_"));
    listed.chain(used).for_each(|name| {
        drop(await_series(&format!(r#"{{__name__=~"bowline_{name}(_count)?"}}"#)))
    });

    assert_eq!(query("ALERTS"), [] as [Value; 0]);
    sh!("xfs_io", "-x", "-c", "shutdown", volume.target);
    await_series(r#"ALERTS{alertname="BowlineVolumeUnhealthy", reason="FilesystemShutDown"}"#);
    prometheus.kill().and_then(|()| prometheus.wait()).unwrap();
}

#[test]
fn a_volume_that_is_taken_from_under_its_pod_counts_as_a_fence() {
    let mut split = crate::rig::share::Share::Folder.split().insistent();
    for (node, address) in split.nodes.iter_mut().zip(TARGETS) {
        node.arguments.push(format!("--metrics-address={address}"));
        node.restart();
    }
    let old = split.claim("one").size(16 * MIB).up();
    split.nodes[0].kill();
    split.sandbox.drop_volumes();
    split.command(&["force-detach", "one", "--yes"]).unwrap();
    let new = split.on(1, &old);
    new.up();
    new.detach().unwrap();
    let page = get(TARGETS[1], "/metrics");
    assert!(
        ["took_over", "shut_down"]
            .iter()
            .all(|action| page.contains(&format!("fences_total{{action=\"{action}\"}} 1\n"))),
        "{page}"
    );
    assert!(get(TARGETS[1], "/").contains(" 404 "));
}

fn get(address: &str, path: &str) -> String {
    let mut stream = std::net::TcpStream::connect(address).unwrap();
    let mut answer = String::new();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut answer))
        .unwrap();
    answer
}
