//! `bowline move` and `bowline evacuate`

use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use tonic::Streaming;

use super::{EndpointFlag, Outcome};
use crate::cluster::admin::proto::{EvacuateRequest, MoveRequest, Step};

#[derive(Args)]
pub struct MoveFlags {
    /// The volume's id, or its PV's name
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
    show(endpoint.answer(endpoint.admin()?.r#move(MoveRequest { volume, to }).await)?).await
}

pub async fn evacuate(EvacuateFlags { node, pool, to, endpoint }: EvacuateFlags) -> Outcome {
    show(endpoint.answer(endpoint.admin()?.evacuate(EvacuateRequest { node, pool, to }).await)?).await
}

/// A bar for the transfer under way, if standard error is a terminal, and a line for each outcome.
async fn show(mut steps: Streaming<Step>) -> Outcome {
    let style = ProgressStyle::with_template("{msg}\n{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let mut bar = None;
    while let Some(Step { subject, done, total, remark }) =
        steps.message().await.map_err(|status| status.message().to_owned())?
    {
        if remark.is_empty() {
            let bar: &mut ProgressBar =
                bar.get_or_insert_with(|| ProgressBar::new(total).with_style(style.clone()).with_message(subject));
            bar.set_length(total);
            bar.set_position(done);
        } else {
            bar = None;
            println!("{subject} {remark}");
        }
    }
    Ok(())
}
