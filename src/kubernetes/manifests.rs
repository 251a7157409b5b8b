//! Kubernetes objects for volumes that exist already.

use serde_json::{Value, json};

use super::{Reach, is_object_name};
use crate::DRIVER_NAME;
use crate::pool::Record;

pub(super) fn affinity(reach: &Reach) -> Value {
    let (key, value) = reach.label();
    json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [value]}]}]}})
}

/// A PV that is kept for the claim that the volume was made for, and never deletes its data.
/// It has the old PV's name, so the two cannot exist side by side.
pub fn persistent_volume(
    record: &Record,
    reach: &Reach,
    storage_class: &str,
    access_mode: &str,
) -> Value {
    let name =
        if is_object_name(&record.name) { record.name.clone() } else { record.id.to_string() };
    let filesystem = record.filesystem();
    let mut spec = json!({
        "capacity": {"storage": record.capacity().to_string()},
        "accessModes": [if record.read_only { "ReadOnlyMany" } else { access_mode }],
        "volumeMode": if filesystem.is_some() { "Filesystem" } else { "Block" },
        "persistentVolumeReclaimPolicy": "Retain",
        "storageClassName": storage_class,
        "csi": {"driver": DRIVER_NAME, "volumeHandle": record.id},
        "nodeAffinity": affinity(reach),
    });
    if let Some(filesystem) = filesystem {
        spec["csi"]["fsType"] = json!(filesystem);
    }
    if let Some(claim) = &record.claim {
        spec["claimRef"] = json!(claim);
    }
    // The annotation lets the provisioner delete it, should its policy be set to Delete.
    let metadata =
        json!({"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER_NAME}});
    json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})
}

/// The claim that a PV from above is kept for, if there is one.
pub fn claim_for(volume: &Value) -> Option<Value> {
    let spec = &volume["spec"];
    Some(
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": spec.get("claimRef")?, "spec": {
            "volumeName": volume["metadata"]["name"], "resources": {"requests": spec["capacity"]},
            "accessModes": spec["accessModes"], "volumeMode": spec["volumeMode"], "storageClassName": spec["storageClassName"],
        }}),
    )
}
