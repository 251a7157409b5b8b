//! `bowline pvs`, and the manifests that `import` and `undelete` print too.

use clap::Args;
use serde_json::json;

use super::output::print;
use super::{EndpointFlag, NodeFlags, Outcome};
use crate::controller::admin::Unclaimed;
use crate::controller::admin::proto::Subject;
use crate::kubernetes::{Reach, is_object_name, manifests};
use crate::pool::{Claim, Kind, Reader};

#[derive(Args)]
pub struct ManifestFlags {
    /// The class that the claims name
    #[arg(long, default_value = "bowline")]
    storage_class: String,

    /// The access mode that the claims ask for; with another they would not bind, and get empty
    /// volumes
    #[arg(long, default_value = "ReadWriteOnce", value_parser = access_mode)]
    access_mode: &'static str,

    /// The Secret with the passphrase of encrypted volumes
    #[arg(long, value_name = "[NAMESPACE/]NAME", default_value = "bowline/bowline-passphrase", value_parser = object_name)]
    secret: Claim,
}

pub fn object_name(text: &str) -> Result<Claim, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let (namespace, name) = text.split_once('/').unwrap_or(("default", &text));
    let is_valid = is_object_name(namespace) && is_object_name(name);
    is_valid
        .then(|| Claim { namespace: namespace.into(), name: name.into() })
        .ok_or("use letters, digits, dashes and dots")
}

fn access_mode(text: &str) -> Result<&'static str, crate::choice::UnknownChoice> {
    let modes = ["ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany", "ReadOnlyMany"];
    crate::choice::choose("access mode", text, &modes.map(|mode| (mode, mode)))
}

impl ManifestFlags {
    pub fn print(&self, volumes: &[Unclaimed], with_claims: bool) -> Outcome {
        let mut items = Vec::new();
        for Unclaimed { record, reach } in volumes {
            let mut volume = manifests::persistent_volume(
                record,
                reach,
                self.storage_class.trim(),
                self.access_mode,
            );
            if record.header.is_some() {
                volume["spec"]["csi"]["nodeStageSecretRef"] = json!(self.secret);
            }
            let claim = manifests::claim_for(&volume).filter(|_| with_claims);
            items.extend([volume].into_iter().chain(claim));
        }
        print(&format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": items})))
    }
}

#[derive(Args)]
pub struct PvsFlags {
    /// The volumes to print, by id or name [default: all]
    volumes: Vec<String>,

    /// Print their claims too
    #[arg(long)]
    claims: bool,

    #[command(flatten)]
    manifest: ManifestFlags,

    #[command(flatten)]
    node: NodeFlags,
}

/// Prints what can be read, and then fails if anything could not.
pub fn run(flags: &PvsFlags) -> Outcome {
    let node = flags.node.node_id()?;
    let mut missing = flags.volumes.clone();
    let mut volumes = Vec::new();
    let mut problems = Vec::new();
    for settings in flags.node.pool_settings()? {
        let records = Reader::open(&settings.path).and_then(|pool| pool.records(Kind::Volume));
        for (_, record) in
            records.map_err(|error| problems.push(error.to_string())).unwrap_or_default()
        {
            let Ok(record) = record.map_err(|error| problems.push(error.to_string())) else {
                continue;
            };
            let is_meant = |given: &String| {
                [record.id.to_string(), record.name.clone()].contains(&given.trim().into())
            };
            if !record.is_unlisted()
                && (flags.volumes.is_empty() || flags.volumes.iter().any(is_meant))
            {
                missing.retain(|given| !is_meant(given));
                if !record.is_present() {
                    problems.push(format!(
                        "{} is moving to another node; a controller finishes that",
                        record.id
                    ));
                    continue;
                }
                let shared_pool = settings.sharing.as_ref().map(|_| settings.name.as_str());
                volumes.push(Unclaimed { reach: Reach::of(&record, &node, shared_pool), record });
            }
        }
    }
    let claims: Vec<_> = volumes.iter().filter_map(|volume| volume.record.claim.clone()).collect();
    for Unclaimed { record, .. } in &mut volumes {
        if let Some(claim) =
            record.claim.take_if(|claim| claims.iter().filter(|other| *other == claim).count() > 1)
        {
            problems.push(format!(
                "{} is one of several made for the claim {:?}, so it is kept for none; name the \
                 right one",
                record.id, claim.name
            ));
        }
    }
    flags.manifest.print(&volumes, flags.claims)?;
    problems.extend(missing.iter().map(|given| format!("no pool here has the volume {given:?}")));
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n").into()) }
}

#[derive(Args)]
pub struct UndeleteFlags {
    /// The volume's id, its PV's name, or its claim as NAMESPACE/NAME
    volume: String,

    #[command(flatten)]
    manifest: ManifestFlags,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn undelete(UndeleteFlags { volume, manifest, endpoint }: UndeleteFlags) -> Outcome {
    manifest.print(
        &[endpoint.report(endpoint.admin()?.undelete(Subject { given: volume }).await)?],
        true,
    )
}
