//! `bowline move` and `bowline evacuate`

use bytes::Bytes;
use clap::Args;
use tonic::Streaming;

use super::{EndpointFlag, Outcome, output};
use crate::controller::admin::proto::{EvacuateRequest, MoveRequest, Step};

#[derive(Args)]
pub struct MoveFlags {
    /// The volume's id, its PV's name, or its claim as NAMESPACE/NAME
    volume: String,

    /// The node to move it to. Naming its present node calls off a copy that was sent ahead
    #[arg(long, value_name = "NODE")]
    to: String,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

#[derive(Args)]
pub struct EvacuateFlags {
    /// The node to empty; cordon it first, or it gets new volumes
    node: String,

    /// Empty only the pool of this name
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,

    /// The node to move everything to [default: those with most room]
    #[arg(long, value_name = "NODE")]
    to: Option<String>,

    #[command(flatten)]
    endpoint: EndpointFlag,
}

pub async fn move_volume(MoveFlags { volume, to, endpoint }: MoveFlags) -> Outcome {
    show(endpoint.answer(endpoint.admin()?.r#move(MoveRequest { volume, to }).await)?)
        .await
        .map(drop)
}

pub async fn evacuate(EvacuateFlags { node, pool, to, endpoint }: EvacuateFlags) -> Outcome {
    show(endpoint.answer(endpoint.admin()?.evacuate(EvacuateRequest { node, pool, to }).await)?)
        .await
        .map(drop)
}

/// A bar for the transfer under way, and a line for each outcome. Returns the volume that was made,
/// if one was.
pub async fn show(mut steps: Streaming<Step>) -> Outcome<Bytes> {
    let mut bar = None;
    while let Some(Step { subject, done, total, remark, made }) =
        steps.message().await.map_err(|status| status.message().to_owned())?
    {
        if !made.is_empty() {
            return Ok(made);
        }
        if remark.is_empty() {
            let shown = bar.take().map_or_else(|| output::bar(&subject, total), Ok)?;
            shown.set_length(total);
            bar.insert(shown).set_position(done);
        } else {
            bar = None;
            output::print(&format!("{subject} {remark}"))?;
        }
    }
    Ok(Bytes::new())
}
