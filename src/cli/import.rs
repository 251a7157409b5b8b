//! `bowline import`

use std::collections::HashMap;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::Args;
use tonic::Code;

use super::pvs::{ManifestFlags, object_name};
use super::{EndpointFlag, Outcome, moves};
use crate::controller::admin::proto::ImportRequest;
use crate::controller::admin::proto::node_admin_client::NodeAdminClient;
use crate::pool::Claim;
use crate::quantity::Bytes;

#[derive(Args)]
pub struct ImportFlags {
    /// A directory or raw image on this node, or - for an image on standard input
    source: PathBuf,

    /// The claim that the volume is for
    #[arg(long, value_name = "[NAMESPACE/]NAME", value_parser = object_name)]
    claim: Claim,

    /// The volume's size; for standard input or a device, its exact length [default: enough]
    #[arg(long)]
    size: Option<Bytes>,

    /// Make a raw block volume, whatever the image holds
    #[arg(long)]
    block: bool,

    /// Take the source for a raw disk even if it looks like a qcow2, another container or an
    /// archive
    #[arg(long, requires = "block")]
    verbatim: bool,

    /// xfs, ext4 or btrfs: what to make for a directory, or what an image has to hold
    #[arg(long, conflicts_with = "block")]
    filesystem: Option<String>,

    /// A StorageClass parameter, such as pool=fast or provisioning=thin; may be repeated
    #[arg(long = "parameter", short, value_name = "KEY=VALUE", value_parser = parameter)]
    parameters: Vec<(String, String)>,

    #[command(flatten)]
    manifest: ManifestFlags,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub fn parameter(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE")
}

pub async fn run(flags: ImportFlags) -> Outcome {
    let ImportFlags {
        source,
        claim,
        size,
        block,
        verbatim,
        filesystem,
        parameters,
        manifest,
        endpoint,
    } = flags;
    // The server reads the source itself, and so reaches this process's input by its path.
    let input = || format!("/proc/{}/fd/0", std::process::id()).into();
    let source = if source.as_os_str() == "-" { input() } else { std::path::absolute(source)? };
    let mut parameters = HashMap::from_iter(parameters);
    parameters.insert("csi.storage.k8s.io/pvc/namespace".into(), claim.namespace);
    parameters.insert("csi.storage.k8s.io/pvc/name".into(), claim.name);
    let request = ImportRequest {
        source: source.into_os_string().into_vec().into(),
        size: size.map(|Bytes(size)| size),
        raw: block,
        is_verbatim: verbatim,
        filesystem: filesystem.unwrap_or_default(),
        parameters,
    };
    let steps = match NodeAdminClient::new(endpoint.channel()?).import(request).await {
        Err(status) if status.code() == Code::Unimplemented => {
            return Err(
                "this is the controller; run it in the node plugin's pod, on the source's node"
                    .into(),
            );
        }
        outcome => endpoint.answer(outcome)?,
    };
    manifest.print(&[serde_json::from_slice(&moves::show(steps).await?)?], true)
}
