//! Flags and commands. This layer wires the others together.

mod admin;
mod certs;
mod flags;
mod logging;
mod moves;
mod node_flags;
mod pvs;
mod run;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use flags::{EndpointFlag, ServerFlags, TlsFlags};
use node_flags::NodeFlags;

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
        /// A node's peer API; may be repeated
        #[arg(long = "peer", env = "BOWLINE_PEER", value_name = "ADDR", value_delimiter = ',')]
        #[arg(value_parser = flags::peer_address)]
        peers: Vec<String>,
        /// In Kubernetes, let volumes follow their pods; this takes rights to label nodes and to watch pods
        #[arg(long, env = "BOWLINE_MOBILITY", conflicts_with = "peers", value_parser = clap::builder::BoolishValueParser::new())]
        mobility: bool,
        #[command(flatten)]
        tls: TlsFlags,
        #[command(flatten)]
        server: ServerFlags,
    },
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
}

pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve { server, node } => run::server(&server, async |stop| run::serve(&server, &node, stop).await),
        Command::Node { listen, tls, server, node } => {
            run::server(&server, async |stop| run::node(&server, &node, listen, &tls, stop).await)
        }
        Command::Controller { peers, mobility, tls, server } => {
            run::server(&server, async |stop| run::controller(&server, &peers, mobility, &tls, stop).await)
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
