//! `bowline pvs`

use std::io::Write;

use clap::Args;
use serde_json::json;

use super::{NodeFlags, Outcome};
use crate::cluster::{Reach, manifests};
use crate::pool::{self, Kind, Record};

#[derive(Args)]
pub struct PvsFlags {
    /// The volumes to print, by id or name [default: all]
    volumes: Vec<String>,

    /// The class that the claims name
    #[arg(long, default_value = "bowline")]
    storage_class: String,

    /// The access mode that the claims ask for; with another they would not bind, and get empty volumes
    #[arg(long, default_value = "ReadWriteOnce", value_parser = ["ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany", "ReadOnlyMany"])]
    access_mode: String,

    #[command(flatten)]
    node: NodeFlags,
}

/// Prints what can be read, and then fails if anything could not.
pub fn run(flags: &PvsFlags) -> Outcome {
    let (node, mut missing) = (flags.node.node_id()?, flags.volumes.clone());
    let (mut records, mut problems) = (Vec::new(), Vec::new());
    for settings in flags.node.pool_settings()? {
        let reach = |record: &Record| match (&settings.sharing, record.follows) {
            (Some(_), _) => Reach::SharedPool(settings.name.clone()),
            (None, true) => Reach::Following { id: record.id, node: node.clone() },
            (None, false) => Reach::Node(node.clone()),
        };
        for record in pool::read_records(&settings.path, Kind::Volume).unwrap_or_else(|error| vec![Err(error)]) {
            let Ok(record) = record.map_err(|error| problems.push(error.to_string())) else { continue };
            let is_meant = |given: &String| [record.id.to_string(), record.name.clone()].contains(&given.trim().into());
            if flags.volumes.is_empty() || flags.volumes.iter().any(is_meant) {
                missing.retain(|given| !is_meant(given));
                records.push((record.clone(), reach(&record)));
            }
        }
    }
    let (claims, mut items): (Vec<_>, _) =
        (records.iter().filter_map(|(record, _)| record.claim.clone()).collect(), Vec::new());
    for (mut record, reach) in records {
        if let Some(claim) = record.claim.take_if(|claim| claims.iter().filter(|other| *other == claim).count() > 1) {
            problems.push(format!(
                "{} is one of several made for the claim {:?}, so it is kept for none; name the right one",
                record.id, claim.name
            ));
        }
        items.push(manifests::persistent_volume(&record, &reach, &flags.storage_class, &flags.access_mode));
    }
    writeln!(std::io::stdout(), "{:#}", json!({"apiVersion": "v1", "kind": "List", "items": items}))?;
    problems.extend(missing.iter().map(|given| format!("no pool here has the volume {given:?}")));
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\n").into()) }
}
