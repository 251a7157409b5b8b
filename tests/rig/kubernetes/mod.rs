//! A real Kubernetes cluster of two nodes, with Bowline installed by helm.

pub mod hub;
pub mod light;
mod machine;
mod node;
pub mod workload;

use std::io::Write;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use self::hub::Hub;
pub use self::node::Node;
use super::{GIB, Sandbox, eventually, manual, run};

/// The third name is for a node that comes back under another.
const NAMES: [&str; 3] = ["node-a", "node-b", "node-c"];

pub struct Kubernetes {
    pub nodes: [Node; 2],
    pub hub: Hub,
    pub client: kube::Client,
    pub runtime: tokio::runtime::Runtime,
    pub sandbox: Sandbox,
}

impl Kubernetes {
    /// node-a's pool is 6 GiB of xfs, and node-b's 12 GiB of ext4.
    pub fn start(status_interval: &'static str) -> Self {
        let sandbox = Sandbox::new();
        let hub = Hub::start(&sandbox.path("hub"), &NAMES);
        let node =
            |number: usize, disk| Node::new(&sandbox, NAMES[number], number, disk, &hub.folder);
        let mut nodes = [node(0, ("xfs", 6 * GIB)), node(1, ("ext4", 12 * GIB))];
        for node in &mut nodes {
            node.status_interval = status_interval;
            node.boot();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let config = kube::config::Kubeconfig::read_from(hub.folder.join("admin.conf")).unwrap();
        let client = runtime.block_on(async { kube::Client::try_from(config).unwrap() });
        let cluster = Self { nodes, hub, client, runtime, sandbox };
        cluster.make_namespace();
        cluster
    }

    fn make_namespace(&self) {
        self.kubectl(&["create", "namespace", "bowline"]);
        self.kubectl(&[
            "label",
            "namespace",
            "bowline",
            "pod-security.kubernetes.io/enforce=privileged",
        ]);
        self.wait_for("/api/v1/namespaces/default/serviceaccounts/default", |_| true);
    }

    /// The nodes keep their disks, and join a new, empty cluster.
    pub fn lose_control_plane(&mut self) {
        self.nodes.iter_mut().for_each(Node::power_off);
        self.hub.lose_everything();
        self.nodes.iter_mut().for_each(Node::boot);
        self.make_namespace();
    }

    /// Runs shell commands, with the functions that the manual defines.
    #[track_caller]
    pub fn shell(&self, script: &str, variables: &[(&str, &str)]) -> String {
        manual::follow(
            self.hub.bash(),
            &(manual::blocks("operating", "sh").remove(0) + script),
            variables,
        )
    }

    /// Runs the Nth block of commands at a place in the manual.
    #[track_caller]
    pub fn follow(&self, place: &str, nth: usize, variables: &[(&str, &str)]) -> String {
        self.shell(&manual::blocks(place, "sh")[nth], variables)
    }

    /// Installs or upgrades the chart with the test's images, and waits until volumes can be made.
    pub fn install(&self, settings: &[&str]) {
        let image = |name: &str| format!("localhost/csi-{name}:test");
        let images = json!({
            "provisioner": image("provisioner"), "attacher": image("attacher"), "resizer": image("resizer"),
            "snapshotter": image("snapshotter"), "registrar": image("node-driver-registrar"),
        });
        let mut helm = self.hub.tool("helm");
        helm.args([
            "upgrade",
            "--install",
            "--wait",
            "--timeout=2m",
            "--namespace=bowline",
            "bowline",
        ])
        .arg(chart());
        helm.args(["--set=image.tag=test", &format!("--set-json=sidecars.images={images}")]);
        run(helm.args(settings.iter().map(|setting| format!("--set={setting}"))));
        eventually("each node's capacity", || {
            let published = self.items("/apis/storage.k8s.io/v1/csistoragecapacities");
            let is_published = |node: &Node| {
                published.iter().any(|entry| {
                    entry["nodeTopology"]["matchLabels"]["bowline.csi/node"] == *node.name
                })
            };
            self.nodes.iter().all(is_published).then_some(())
        });
    }

    pub fn uninstall(&self) {
        run(self.hub.tool("helm").args(["uninstall", "--wait", "--namespace=bowline", "bowline"]));
        eventually("the driver's pods to end", || {
            self.items("/api/v1/namespaces/bowline/pods").is_empty().then_some(())
        });
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        run(self.hub.tool("kubectl").args(arguments))
    }

    /// Creates the objects in a YAML or JSON manifest.
    #[track_caller]
    pub fn apply(&self, manifest: &str) {
        let mut kubectl = self
            .hub
            .tool("kubectl")
            .args(["create", "-f", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .unwrap();
        kubectl.stdin.take().unwrap().write_all(manifest.as_bytes()).unwrap();
        assert!(kubectl.wait().unwrap().success(), "{manifest}");
    }

    pub fn request(&self, method: &str, path: &str, body: &Value) -> kube::Result<Value> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", "application/json");
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        self.runtime.block_on(self.client.request(request.body(body).unwrap()))
    }

    pub fn get(&self, path: &str) -> Option<Value> {
        self.request("GET", path, &Value::Null).ok()
    }

    pub fn items(&self, path: &str) -> Vec<Value> {
        eventually(path, || self.get(path)?["items"].as_array().cloned())
    }

    #[track_caller]
    pub fn wait_for(&self, path: &str, is_ready: impl Fn(&Value) -> bool) -> Value {
        eventually(path, || self.get(path).filter(&is_ready))
    }

    /// The name of the node plugin's pod on a node, once it is ready.
    pub fn plugin_on(&self, node: &str) -> String {
        let path = format!(
            "/api/v1/namespaces/bowline/pods?labelSelector=app.kubernetes.io/component%3Dnode&fieldSelector=spec.nodeName%3D{node}"
        );
        let list = self.wait_for(&path, |list| workload::is_ready(&list["items"][0]));
        list["items"][0]["metadata"]["name"].as_str().unwrap().into()
    }

    /// Deletes every pod and claim, and asserts that nothing is left of their volumes.
    pub fn clear(&self) {
        self.kubectl(&["delete", "pods,pvc", "--all", "--wait=false"]);
        eventually("the PVs to go", || {
            self.items("/api/v1/persistentvolumes").is_empty().then_some(())
        });
        assert_eq!(self.nodes.iter().flat_map(Node::remains).collect::<Vec<_>>(), [""; 0]);
    }
}

impl Drop for Kubernetes {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let logs = "logs --namespace=bowline --selector=app.kubernetes.io/name=bowline --all-containers --prefix --tail=4";
        for question in
            ["get nodes,pods,pvc,pv,volumeattachments -A -owide", "events -A --types=Warning", logs]
        {
            let output = self
                .hub
                .tool("kubectl")
                .arg("--request-timeout=5s")
                .args(question.split(' '))
                .output()
                .unwrap();
            let text =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let latest = text.lines().skip(text.lines().count().saturating_sub(40));
            latest.for_each(|line| {
                eprintln!("{}", line.split_whitespace().collect::<Vec<_>>().join(" "))
            });
        }
    }
}

pub fn chart() -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("helm/bowline")
}
