//! Flags and commands. This layer wires the others together.

mod admin;
mod certs;
mod export;
mod flags;
mod import;
mod listings;
mod logging;
mod metrics;
mod moves;
mod node_flags;
mod output;
mod pvs;
mod run;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use flags::{ControllerFlags, EndpointFlag, ServerFlags, TlsFlags};
use node_flags::NodeFlags;

use crate::node::Scope;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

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
    /// Run a node's part, and take orders from the controller
    Node {
        /// Where to serve the peer API
        #[arg(long, env = "BOWLINE_LISTEN", value_name = "ADDR", default_value = "0.0.0.0:7443")]
        #[arg(value_parser = flags::listen_address)]
        listen: SocketAddr,
        #[command(flatten)]
        tls: TlsFlags,
        #[command(flatten)]
        server: ServerFlags,
        #[command(flatten)]
        node: NodeFlags,
    },
    /// Run the controller, for the nodes that Kubernetes lists or that --peer names
    Controller {
        #[command(flatten)]
        controller: ControllerFlags,
        #[command(flatten)]
        tls: TlsFlags,
        #[command(flatten)]
        server: ServerFlags,
    },
    /// List the volumes
    Volumes {
        /// List the deleted ones that are still kept
        #[arg(long)]
        deleted: bool,
        #[command(flatten)]
        list: listings::ListFlags,
    },
    /// List the snapshots
    Snapshots(listings::ListFlags),
    /// List the pools
    Pools(listings::QueryFlags),
    /// Take a trial volume through its life in each pool, and say how to mend what is wrong
    Doctor(listings::QueryFlags),
    /// Find volumes with no PV, PVs with no volume, and stray loop devices
    Check(listings::QueryFlags),
    /// Delete a volume that has no PV, or release a stray loop device
    RemoveOrphan(admin::OrphanFlags),
    /// Mend a volume's damaged record or else, after keeping a copy, its filesystem
    Repair(admin::RepairFlags),
    /// Bring back a deleted volume that its pool has kept, and print its PV and claim
    Undelete(pvs::UndeleteFlags),
    /// Make a volume of a directory or a raw image, and print its PV and claim
    Import(import::ImportFlags),
    /// Write a snapshot or a detached volume as a raw image
    Export(export::ExportFlags),
    /// Make the certificates by which controller and nodes know each other
    Certs(certs::CertsFlags),
    /// Print PersistentVolumes for the volumes in this node's pools, for `kubectl create -f -`
    Pvs(pvs::PvsFlags),
    /// Succeed if the driver answers on its socket
    Probe(EndpointFlag),
    /// Take a volume in a shared pool from a node that is off, so that another can attach it
    ForceDetach(admin::ForceDetachFlags),
    /// Move a volume to another node or, if it is in use, copy it ahead for its pod's next start
    Move(moves::MoveFlags),
    /// Move every volume and snapshot off a node
    Evacuate(moves::EvacuateFlags),
    /// Stop waiting for a pool that is empty or gone for good
    Retire(admin::RetireFlags),
    /// Print completions for a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve { server, node } => {
            run::server(&server, async |stop| run::serve(&server, &node, stop).await)
        }
        Command::Node { listen, tls, server, node } => {
            run::server(&server, async |stop| run::node(&server, &node, listen, &tls, stop).await)
        }
        Command::Controller { controller, tls, server } => run::server(&server, async |stop| {
            run::controller(&server, &controller, &tls, stop).await
        }),
        Command::Volumes { deleted, list } => run::to_end(listings::images(
            list,
            if deleted { Scope::Deleted } else { Scope::Volumes },
        )),
        Command::Snapshots(flags) => run::to_end(listings::images(flags, Scope::Snapshots)),
        Command::Pools(flags) => run::to_end(listings::pools(flags)),
        Command::Doctor(flags) => run::to_end(listings::doctor(flags)),
        Command::Check(flags) => run::to_end(listings::check(flags)),
        Command::RemoveOrphan(flags) => run::to_end(admin::remove_orphan(flags)),
        Command::Repair(flags) => run::to_end(admin::repair(flags)),
        Command::Undelete(flags) => run::to_end(pvs::undelete(flags)),
        Command::Import(flags) => run::to_end(import::run(flags)),
        Command::Export(flags) => run::to_end(export::run(flags)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bowline", &mut script);
            output::print(&String::from_utf8_lossy(&script))
        }
        Command::Certs(flags) => run::to_end(certs::run(flags)),
        Command::Move(flags) => run::to_end(moves::move_volume(flags)),
        Command::Evacuate(flags) => run::to_end(moves::evacuate(flags)),
        Command::Retire(flags) => run::to_end(admin::retire(flags)),
        Command::Pvs(flags) => pvs::run(&flags),
        Command::Probe(endpoint) => run::to_end(admin::probe(&endpoint)),
        Command::ForceDetach(flags) => run::to_end(admin::force_detach(flags)),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("bowline: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
