//! Flags and commands. This layer wires the others together.

mod flags;
mod logging;
mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use flags::{NodeFlags, ServerFlags};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// A Kubernetes CSI driver that makes real block volumes out of any directory.
#[derive(Parser)]
#[command(name = "bowline", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the whole driver in one process, with no Kubernetes and no TCP port
    Serve {
        #[command(flatten)]
        server: ServerFlags,
        #[command(flatten)]
        node: NodeFlags,
    },
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve { server, node } => run::server(&server, async |stop| run::serve(&server, &node, stop).await),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("bowline: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
