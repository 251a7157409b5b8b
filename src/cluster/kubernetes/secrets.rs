//! Keeps the peer API's certificates in two Secrets.

use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::{Kubernetes, Result, bounded, text};
use crate::cluster::certificates::Bundle;
use crate::cluster::tls::AUTHORITY_FILE;

impl Kubernetes {
    /// Stores the bundles under these names, unless a matching pair is there. Gives whether it did.
    pub async fn ensure_secrets(&self, names: [&str; 2], bundles: [Bundle; 2]) -> Result<bool> {
        let secrets = self.within::<Secret>(None);
        let authority = async |name| -> Result<_> {
            Ok(secrets.get(name).await?.and_then(|secret| text(&secret, &format!("/data/{AUTHORITY_FILE}"))))
        };
        // One without the other is of no use, since the key that could sign a match is gone.
        let (first, second) = (authority(names[0]).await?, authority(names[1]).await?);
        if first.is_some() && first == second {
            return Ok(false);
        }
        for (name, bundle) in names.into_iter().zip(bundles) {
            let files: std::collections::BTreeMap<_, _> = bundle.into();
            let secret = json!({
                "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
                "type": "kubernetes.io/tls", "stringData": files,
            });
            bounded(secrets.0.patch(name, &PatchParams::apply("bowline").force(), &Patch::Apply(&secret))).await?;
        }
        Ok(true)
    }
}
