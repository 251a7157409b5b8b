//! From creating a claim and its pod until the container runs, on the tests' two-node cluster.
//! Kubelet keeps its default 10 s status interval; the control plane's rate limits are raised.

use std::collections::HashMap;
use std::time::Instant;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Pod};
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::Api;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};

use crate::rig::kubernetes::Kubernetes;
use crate::rig::kubernetes::workload::{CLAIMS, PODS, claim, is_ready, pod};
use crate::{median, verdict};

const SINGLES: usize = 5;
const BURST: usize = 50;

pub fn run() {
    let cluster = Kubernetes::start("10s");
    for attach in [true, false] {
        cluster.install(&[&format!("attach.enabled={attach}")]);
        let singles: Vec<_> = (0..SINGLES)
            .map(|round| start_pods(&cluster, &format!("single-{attach}-{round}"), 1))
            .collect();
        let burst = start_pods(&cluster, &format!("burst-{attach}"), BURST);
        let typical = |of: &dyn Fn(&Times) -> f64| median(singles.iter().map(of).collect());

        println!("attach {}:", if attach { "on" } else { "off" });
        println!(
            "  one pod: bound in {:.2} s, running in {:.1} s",
            typical(&|one| one["bound"]),
            typical(&|one| one["running"])
        );
        println!(
            "  {BURST} at once: all bound in {:.2} s, all running in {:.1} s",
            burst["bound"], burst["running"]
        );
        if attach {
            let delay = typical(&|one| one["attached"] - one["scheduled"]);
            let all = burst["attached"];
            println!(
                "  one pod, scheduled to attached: {delay:.3} s; under 0.2 s: {}",
                verdict(delay < 0.2)
            );
            println!(
                "  {BURST} at once, all bound and attached: {all:.2} s; within 5 s: {}",
                verdict(all <= 5.0)
            );
        }
        cluster.uninstall();
    }
}

/// For each milestone, the seconds until the last pod reached it.
type Times = HashMap<&'static str, f64>;

fn start_pods(cluster: &Kubernetes, prefix: &str, count: usize) -> Times {
    let times = cluster.runtime.block_on(async {
        let watches = [
            watch::<Pod>(cluster),
            watch::<PersistentVolumeClaim>(cluster),
            watch::<VolumeAttachment>(cluster),
        ];
        let started = Instant::now();
        let names = (0..count).map(|index| format!("{prefix}-{index}"));
        let objects = names.flat_map(|name| {
            [(CLAIMS, claim(&name, "bowline", "64Mi")), (PODS, pod(&name, &name, ""))]
        });
        let create = stream::iter(objects).for_each_concurrent(10, |(path, object)| async move {
            let request = http::Request::post(path)
                .header("content-type", "application/json")
                .body(object.to_string().into())
                .unwrap();
            cluster.client.request::<Value>(request).await.unwrap();
        });
        let observe = async {
            let (mut changes, mut reached) =
                (stream::select_all(watches), HashMap::<_, HashMap<String, f64>>::new());
            while reached.get("running").is_none_or(|pods| pods.len() < count) {
                let object = changes.next().await.unwrap();
                for milestone in milestones(&object) {
                    let name = object["metadata"]["name"].to_string();
                    reached
                        .entry(milestone)
                        .or_default()
                        .entry(name)
                        .or_insert(started.elapsed().as_secs_f64());
                }
            }
            reached
                .into_iter()
                .map(|(milestone, times)| (milestone, times.into_values().fold(0.0, f64::max)))
                .collect()
        };
        tokio::join!(create, observe).1
    });
    cluster.clear();
    times
}

fn milestones(object: &Value) -> impl Iterator<Item = &'static str> + use<> {
    let all = [
        ("bound", object["status"]["phase"] == "Bound"),
        ("scheduled", object["kind"] == "Pod" && object["spec"]["nodeName"].is_string()),
        ("attached", object["status"]["attached"] == true),
        ("running", is_ready(object)),
    ];
    all.into_iter().filter_map(|(milestone, is_reached)| is_reached.then_some(milestone))
}

/// Changes to objects of one kind, outside the driver's own namespace.
fn watch<K>(cluster: &Kubernetes) -> stream::LocalBoxStream<'static, Value>
where
    K: kube::Resource<DynamicType = ()>
        + Clone
        + std::fmt::Debug
        + serde::Serialize
        + serde::de::DeserializeOwned
        + Send
        + 'static,
{
    let events =
        watcher(Api::<K>::all(cluster.client.clone()), watcher::Config::default().any_semantic());
    let objects =
        events.applied_objects().filter_map(async |object| object.ok().map(|object| json!(object)));
    objects
        .filter(|object| std::future::ready(object["metadata"]["namespace"] != "bowline"))
        .boxed_local()
}
