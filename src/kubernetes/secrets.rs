//! Keeps the peer API's certificates in two Secrets.

use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, Patch, PatchParams};

use super::objects::bounded;
use super::{Kubernetes, Result};

/// Where a TLS Secret keeps its authority's certificate.
const AUTHORITY_KEY: &str = "ca.crt";

impl Kubernetes {
    /// Stores each set of files under its name, unless a matching pair is there. Returns whether it
    /// did.
    pub async fn ensure_secrets(
        &self,
        names: [&str; 2],
        files: [[(&str, String); 3]; 2],
    ) -> Result<bool> {
        let secrets = self.own::<Secret>();
        let authority = async |name| -> Result<_> {
            Ok(secrets.get(name).await?.and_then(|secret| secret.data?.remove(AUTHORITY_KEY)))
        };
        // One without the other is of no use, since the key that could sign a match is gone.
        let first = authority(names[0]).await?;
        if first.is_some() && first == authority(names[1]).await? {
            return Ok(false);
        }
        for (name, files) in names.into_iter().zip(files) {
            let secret = Secret {
                metadata: ObjectMeta { name: Some(name.into()), ..Default::default() },
                type_: Some("kubernetes.io/tls".into()),
                string_data: Some(files.map(|(file, content)| (file.into(), content)).into()),
                ..Default::default()
            };
            bounded(secrets.0.patch(
                name,
                &PatchParams::apply("bowline").force(),
                &Patch::Apply(&secret),
            ))
            .await?;
        }
        Ok(true)
    }
}
