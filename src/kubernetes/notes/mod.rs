//! What controllers write down for each other, in ConfigMaps of the driver's namespace.

mod locations;
mod placements;
mod pools;
mod replacements;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;

pub use placements::SNAPSHOT_NAMES;
pub use pools::PoolNote;

use super::Kubernetes;
use super::objects::Objects;

impl Kubernetes {
    fn notes(&self) -> Objects<ConfigMap> {
        self.own()
    }
}

/// With a label, all the notes of its kind can be listed.
fn note<const N: usize>(name: String, label: Option<&str>, data: [(&str, String); N]) -> ConfigMap {
    let labels = label.map(|label| [(label.into(), String::new())].into());
    ConfigMap {
        metadata: ObjectMeta { name: Some(name), labels, ..Default::default() },
        data: Some(data.map(|(key, value)| (key.into(), value)).into()),
        ..Default::default()
    }
}

fn field<'a>(note: &'a ConfigMap, key: &str) -> Option<&'a str> {
    note.data.as_ref()?.get(key).map(String::as_str)
}
