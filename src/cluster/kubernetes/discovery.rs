//! Finds the node plugins by watching their pods.

use std::net::SocketAddr;

use k8s_openapi::api::core::v1::Pod;
use serde_json::Value;

use super::objects::{list, text};
use super::{Kubernetes, Mirror, has_ended};

const NODE_PLUGINS: &str = "app.kubernetes.io/name=bowline,app.kubernetes.io/component=node";

/// A running node plugin.
#[derive(Clone, PartialEq)]
pub struct Plugin {
    pub node: String,
    pub address: SocketAddr,
}

impl Kubernetes {
    pub(in crate::cluster) fn plugins(&self) -> Mirror<Plugin> {
        self.within::<Pod>(None).mirror(NODE_PLUGINS, plugin_in)
    }
}

fn plugin_in(pod: &Value) -> Option<Plugin> {
    // A pod that has ended keeps its address in its status, though another may have it by now.
    if has_ended(pod) {
        return None;
    }
    let mut ports = list(pod, "/spec/containers").iter().flat_map(|container| list(container, "/ports"));
    let port = ports.find(|port| port["name"] == "peer")?["containerPort"].as_u64()?.try_into().ok()?;
    let address = SocketAddr::new(text(pod, "/status/podIP")?.parse().ok()?, port);
    Some(Plugin { node: text(pod, "/spec/nodeName")?, address })
}
