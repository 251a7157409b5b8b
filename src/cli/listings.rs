//! `bowline volumes`, `snapshots`, `pools`, `doctor` and `check`

use std::path::{Path, PathBuf};

use clap::Args;

use super::output::OutputFlag;
use super::{EndpointFlag, Outcome};
use crate::controller::admin::proto::{Everything, SurveyRequest};
use crate::node::{Entry, Finding, Level, Scope, Survey};
use crate::pool::Reader;
use crate::quantity::Bytes;

#[derive(Args)]
pub struct QueryFlags {
    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

#[derive(Args)]
pub struct ListFlags {
    /// Read this pool's folder, and ask no server
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,

    #[command(flatten)]
    query: QueryFlags,
}

async fn survey(endpoint: &EndpointFlag, scope: Scope) -> Outcome<Survey> {
    endpoint.report(
        endpoint.admin()?.survey(SurveyRequest { scope: serde_json::to_vec(&scope)?.into() }).await,
    )
}

pub fn read_folder(folder: &Path, scope: Scope) -> Outcome<Vec<Entry>> {
    let reader = Reader::open(folder)?;
    let mut entries = Vec::new();
    for (id, record) in reader.records(scope.kind())? {
        match record {
            Ok(record) if !scope.includes(&record) => {}
            Ok(record) => entries.push(Entry::new(
                id,
                &reader.id.to_string(),
                Ok(&record),
                reader.allocated(id),
            )),
            Err(error) => entries.push(Entry::new(id, &reader.id.to_string(), Err(error), Ok(0))),
        }
    }
    Ok(entries)
}

fn size(bytes: u64) -> String {
    Bytes(bytes).rounded()
}

/// Prints what can be had, and then fails if a pool is missing from it.
pub async fn images(ListFlags { folder, query }: ListFlags, scope: Scope) -> Outcome {
    let mut survey = match folder {
        Some(folder) => Survey { images: read_folder(&folder, scope)?, ..Survey::default() },
        None => survey(&query.endpoint, scope).await?,
    };
    survey.images.sort_by_cached_key(|image| {
        (image.full_claim(), image.taken_at.clone(), image.name.clone())
    });
    let last = match scope {
        Scope::Snapshots => "TAKEN",
        Scope::Deleted => "KEPT UNTIL",
        _ => "STATE",
    };
    query.output.print(
        &survey.images,
        ["NAMESPACE", "CLAIM", "NAME", "NODE", "POOL", "SIZE", "USED", last, "ID"],
        |image| {
            let [namespace, claim, node] = [&image.namespace, &image.claim, &image.node]
                .map(|text| text.clone().unwrap_or_default());
            let time = image
                .kept_until
                .clone()
                .or(image.taken_at.clone())
                .filter(|_| scope != Scope::Volumes);
            let state = image
                .condition
                .as_ref()
                .map(|condition| condition.reason.clone())
                .or(time)
                .unwrap_or(image.state.clone());
            let [total, used] =
                [image.size, image.used.unwrap_or(image.allocated.min(image.size))].map(size);
            [
                namespace,
                claim,
                image.name.clone(),
                node,
                image.pool.clone(),
                total,
                used,
                state,
                image.id.to_string(),
            ]
        },
    )?;
    let missing = survey.gaps().map(|(pool, why)| {
        format!("pool {:?} on node {:?} is left out: {}", pool.name, pool.node, why.message)
    });
    missing
        .reduce(|one, other| format!("{one}\n{other}"))
        .map_or(Ok(()), |missing| Err(missing.into()))
}

pub async fn pools(QueryFlags { output, endpoint }: QueryFlags) -> Outcome {
    let header =
        ["NODE", "POOL", "SIZE", "RESERVED", "USED", "ROOM", "REFLINK", "FENCING", "STATE", "ID"];
    output.print(&survey(&endpoint, Scope::Pools).await?.pools, header, |pool| {
        let figures =
            pool.space.map(|space| [space.size, space.reserved, space.used, space.room].map(size));
        let [total, reserved, used, room] = figures.unwrap_or_default();
        let [reflink, fencing] = [pool.reflink, pool.fencing]
            .map(|has| has.map_or("", |has| if has { "yes" } else { "no" }).into());
        let state = pool.condition.as_ref().map_or("ready", |condition| &condition.reason).into();
        let id = pool.id.map(|id| id.to_string()).unwrap_or_default();
        [
            pool.node.clone(),
            pool.name.clone(),
            total,
            reserved,
            used,
            room,
            reflink,
            fencing,
            state,
            id,
        ]
    })
}

pub async fn doctor(QueryFlags { output, endpoint }: QueryFlags) -> Outcome {
    judge(&output, &endpoint.report::<Vec<_>>(endpoint.admin()?.doctor(Everything {}).await)?)
}

pub async fn check(QueryFlags { output, endpoint }: QueryFlags) -> Outcome {
    judge(&output, &endpoint.report::<Vec<_>>(endpoint.admin()?.check(Everything {}).await)?)
}

fn judge(output: &OutputFlag, findings: &[Finding]) -> Outcome {
    output.print(
        findings,
        ["LEVEL", "SUBJECT", "FINDING"],
        |Finding { level, subject, message }| {
            [format!("{level:?}").to_lowercase(), subject.clone(), message.clone()]
        },
    )?;
    match findings.iter().filter(|finding| finding.level == Level::Fault).count() {
        0 => Ok(()),
        faults => Err(format!("faults found: {faults}").into()),
    }
}
