//! Finds the node plugins by watching their pods.

use std::collections::HashMap;
use std::net::SocketAddr;

use futures::{Stream, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};

use super::Kubernetes;

const NODE_PLUGINS: &str = "app.kubernetes.io/name=bowline,app.kubernetes.io/component=node";

/// A running node plugin. Its pod's uid tells it from an earlier one at the same address.
#[derive(Clone, PartialEq)]
pub struct Plugin {
    pub pod: String,
    pub node: String,
    pub address: SocketAddr,
}

impl Kubernetes {
    /// All node plugins: once they are first known, and again at each change.
    pub(in crate::cluster) fn plugins(&self) -> impl Stream<Item = Vec<Plugin>> + use<> {
        let config = watcher::Config::default().labels(NODE_PLUGINS).any_semantic();
        let events = watcher::watcher(Api::<Pod>::default_namespaced(self.client.clone()), config).default_backoff();
        let mut plugins = HashMap::new();
        events.filter_map(move |event| {
            let event = event.inspect_err(|error| tracing::warn!(%error, "cannot watch the node plugins"));
            let is_news = event.is_ok_and(|event| apply(&mut plugins, event));
            std::future::ready(is_news.then(|| plugins.values().cloned().collect()))
        })
    }
}

/// Gives whether the set has changed, and is whole.
fn apply(plugins: &mut HashMap<String, Plugin>, event: Event<Pod>) -> bool {
    let mut set = |pod: &Pod, plugin: Option<Plugin>| {
        let uid = pod.metadata.uid.clone().unwrap_or_default();
        let before = match plugin.clone() {
            Some(plugin) => plugins.insert(uid, plugin),
            None => plugins.remove(&uid),
        };
        before != plugin
    };
    match event {
        Event::Apply(pod) => set(&pod, plugin_in(&pod)),
        Event::Delete(pod) => set(&pod, None),
        Event::InitApply(pod) => {
            set(&pod, plugin_in(&pod));
            false
        }
        Event::Init => {
            plugins.clear();
            false
        }
        Event::InitDone => true,
    }
}

fn plugin_in(pod: &Pod) -> Option<Plugin> {
    let (spec, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
    // A pod that has ended keeps its address in its status, though another may have it by now.
    if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
        return None;
    }
    let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let port = ports.find(|port| port.name.as_deref() == Some("peer"))?.container_port.try_into().ok()?;
    let address = SocketAddr::new(status.pod_ip.as_ref()?.parse().ok()?, port);
    Some(Plugin { pod: pod.metadata.uid.clone()?, node: spec.node_name.clone()?, address })
}
