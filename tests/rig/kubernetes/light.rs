//! A controller and two nodes that find each other through a real API server.
//!
//! There is no kubelet, scheduler or sidecar. The rig makes the Nodes and Pods, and a test makes
//! the CSI calls.

use std::ops::{Deref, DerefMut};

use serde_json::{Value, json};

use super::hub::Hub;
use crate::rig::split::{NODES, Split};
use crate::rig::{GIB, Sandbox, Server, eventually};

/// Where the controller keeps its notes.
pub const NOTES: &str = "/api/v1/namespaces/default/configmaps";
const PODS: &str = "/api/v1/namespaces/default/pods";

pub struct LightCluster {
    client: kube::Client,
    runtime: tokio::runtime::Runtime,
    /// Its folder is in the sandbox, so it has to go first.
    pub hub: Hub,
    split: Split,
}

impl LightCluster {
    /// Each node's pool is 1 GiB of ext4.
    pub fn start(node_flags: &[&str]) -> Self {
        let sandbox = Sandbox::new();
        let hub = Hub::start_api_server(&sandbox.path("hub"));
        for node in NODES {
            sandbox.disk(node, "ext4", GIB);
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let config = kube::config::Kubeconfig::read_from(hub.folder.join("admin.conf")).unwrap();
        let client = runtime.block_on(async { kube::Client::try_from(config).unwrap() });
        let mut cluster = Self { client, runtime, hub, split: Split::start(sandbox, node_flags) };

        // A pod needs this account, which the controller manager would make. The namespace comes by
        // itself.
        let account = json!({"metadata": {"name": "default"}});
        eventually("the default namespace", || {
            cluster.request("POST", "/api/v1/namespaces/default/serviceaccounts", &account).ok()
        });
        (0..NODES.len()).for_each(|index| cluster.add_node(index));
        join(&mut cluster.split.controller, &cluster.hub);
        cluster
    }

    /// Another controller, which has heard from both nodes.
    pub fn replica(&self, name: &str) -> Server {
        let mut replica = self.split.replica(name);
        join(&mut replica, &self.hub);
        replica
    }

    /// Makes the Nth node's Node, and the pod of its plugin.
    pub fn add_node(&self, index: usize) {
        let name = NODES[index];
        let address: std::net::SocketAddr = self.addresses[index].parse().unwrap();
        self.create("/api/v1/nodes", &json!({"metadata": {"name": name}}));
        let labels =
            json!({"app.kubernetes.io/name": "bowline", "app.kubernetes.io/component": "node"});
        let ports = json!([{"name": "peer", "containerPort": address.port()}]);
        let spec = json!({"nodeName": name, "containers": [{"name": "plugin", "image": "none", "ports": ports}]});
        let mut pod =
            self.create(PODS, &json!({"metadata": {"name": name, "labels": labels}, "spec": spec}));
        pod["status"]["podIP"] = json!(address.ip());
        self.request("PUT", &format!("{PODS}/{name}/status"), &pod).unwrap();
    }

    /// Kills the Nth node's plugin, and deletes its pod and its Node. Its disk stays.
    pub fn lose_node(&mut self, index: usize) {
        self.nodes[index].kill();
        self.delete(&format!("{PODS}/{}?gracePeriodSeconds=0", NODES[index]));
        self.delete(&format!("/api/v1/nodes/{}", NODES[index]));
    }

    pub fn request(&self, method: &str, path: &str, body: &Value) -> kube::Result<Value> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json");
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        self.runtime.block_on(self.client.request(request.body(body).unwrap()))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.request("GET", path, &Value::Null).unwrap()
    }

    #[track_caller]
    pub fn create(&self, path: &str, object: &Value) -> Value {
        self.request("POST", path, object).unwrap()
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        self.request("DELETE", path, &Value::Null).unwrap();
    }

    /// The notes that have a label, such as `bowline.csi/moved`.
    #[track_caller]
    pub fn notes(&self, label: &str) -> Vec<Value> {
        self.get(&format!("{NOTES}?labelSelector={label}"))["items"].as_array().unwrap().clone()
    }
}

/// Restarts a controller so that it finds its nodes in Kubernetes, and waits until each has
/// answered it.
fn join(controller: &mut Server, hub: &Hub) {
    let peers = controller.arguments.iter().position(|word| word == "--peer").unwrap();
    controller.arguments.drain(peers..peers + 2);
    controller
        .environment
        .push(("KUBECONFIG".into(), hub.folder.join("admin.conf").display().to_string()));
    controller.kill();
    let earlier = controller.log().len();
    controller.restart();
    eventually("the nodes to answer", || {
        (controller.log()[earlier..].matches("node answers").count() >= NODES.len()).then_some(())
    });
}

impl Deref for LightCluster {
    type Target = Split;

    fn deref(&self) -> &Split {
        &self.split
    }
}

impl DerefMut for LightCluster {
    fn deref_mut(&mut self) -> &mut Split {
        &mut self.split
    }
}
