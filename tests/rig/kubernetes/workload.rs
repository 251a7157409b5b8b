//! Claims and pods in the default namespace.

use serde_json::{Value, json};

use super::Kubernetes;
use crate::rig::eventually;

pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const CLAIMS: &str = "/api/v1/namespaces/default/persistentvolumeclaims";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";

pub fn claim(name: &str, class: &str, size: &str) -> Value {
    let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// An idle pod with the claim at /data, on the node named or, if that is empty, on any.
pub fn pod(name: &str, claim: &str, node: &str) -> Value {
    let container = json!({"name": "main", "image": "localhost/busybox:test", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {
        "containers": [container],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}],
        "nodeSelector": if node.is_empty() { json!({}) } else { json!({"kubernetes.io/hostname": node}) },
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": false,
    }})
}

/// Sets the field at a path such as `spec/containers/0/args`.
pub fn with(mut object: Value, path: &str, value: Value) -> Value {
    *path.split('/').fold(&mut object, |parent, step| match step.parse::<usize>() {
        Ok(index) => &mut parent[index],
        Err(_) => &mut parent[step],
    }) = value;
    object
}

/// The same pod, with its claim as the device /dev/data.
pub fn raw(pod: Value) -> Value {
    let pod = with(pod, "spec/containers/0/volumeMounts", json!([]));
    with(
        pod,
        "spec/containers/0/volumeDevices",
        json!([{"name": "data", "devicePath": "/dev/data"}]),
    )
}

pub fn is_ready(pod: &Value) -> bool {
    let conditions = pod["status"]["conditions"].as_array();
    pod["metadata"]["deletionTimestamp"].is_null()
        && conditions.is_some_and(|all| {
            all.iter().any(|one| one["type"] == "Ready" && one["status"] == "True")
        })
}

impl Kubernetes {
    /// Creates claims and pods.
    #[track_caller]
    pub fn create(&self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            self.request("POST", if object["kind"] == "Pod" { PODS } else { CLAIMS }, &object)
                .unwrap();
        }
    }

    #[track_caller]
    pub fn running(&self, pod: &str) -> Value {
        self.wait_for(&format!("{PODS}/{pod}"), is_ready)
    }

    /// Runs a shell script in a pod, once that is running.
    #[track_caller]
    pub fn exec(&self, pod: &str, script: &str) -> String {
        self.running(pod);
        self.kubectl(&["exec", pod, "--", "sh", "-ec", script])
    }

    /// The PV that a claim is bound to.
    #[track_caller]
    pub fn volume_of(&self, claim: &str) -> Value {
        let claim = self
            .wait_for(&format!("{CLAIMS}/{claim}"), |claim| claim["status"]["phase"] == "Bound");
        self.get(&format!(
            "/api/v1/persistentvolumes/{}",
            claim["spec"]["volumeName"].as_str().unwrap()
        ))
        .unwrap()
    }

    #[track_caller]
    pub fn wait_for_event(&self, object: &str, words: &str) {
        let path = format!(
            "/api/v1/namespaces/default/events?fieldSelector=involvedObject.name%3D{object}"
        );
        eventually(words, || {
            self.items(&path)
                .into_iter()
                .find(|event| event["message"].as_str().is_some_and(|text| text.contains(words)))
        });
    }
}
