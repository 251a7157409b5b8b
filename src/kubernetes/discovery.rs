//! Finds the node plugins by watching their pods.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::Pod;

use super::view::has_ended;
use super::{Kubernetes, Watch};

const NODE_PLUGINS: &str = "app.kubernetes.io/name=bowline,app.kubernetes.io/component=node";

/// A running node plugin.
#[derive(Clone, PartialEq)]
pub struct Plugin {
    pub node: String,
    pub address: SocketAddr,
    /// Tells the plugin from an earlier one at the same address.
    pub pod_uid: String,
}

impl Kubernetes {
    pub async fn watch_plugins(&self) -> Watch<Plugin> {
        self.own().watch(NODE_PLUGINS, plugin_in).await
    }
}

fn plugin_in(pod: &Pod) -> Option<Plugin> {
    // A pod that has ended keeps its address in its status, though another may have it by now.
    if has_ended(pod) {
        return None;
    }
    let spec = pod.spec.as_ref()?;
    let mut ports = spec.containers.iter().flat_map(|container| container.ports.iter().flatten());
    let port =
        ports.find(|port| port.name.as_deref() == Some("peer"))?.container_port.try_into().ok()?;
    let address = SocketAddr::new(pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()?, port);
    Some(Plugin { node: spec.node_name.clone()?, address, pod_uid: pod.metadata.uid.clone()? })
}
