//! The long-running commands.

use std::sync::Arc;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{NodeFlags, Outcome, ServerFlags};
use crate::cluster::Cluster;
use crate::csi::{ControllerService, NodeService, Services, Socket};
use crate::volume::Node;

/// Just under Kubernetes' default grace period. Work that is cut off after it can be repeated.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// Runs `role` until it ends. SIGTERM and SIGINT cancel its token, and give it a while to drain.
pub fn server(flags: &ServerFlags, role: impl AsyncFnOnce(CancellationToken) -> Outcome) -> Outcome {
    flags.log.install();
    // Work runs on threads of its own. One is enough for the sockets, and wakes the fewest others.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let stop = CancellationToken::new();
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let overdue = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("draining");
            stop.cancel();
            tokio::time::sleep(DRAIN_LIMIT).await;
            tracing::warn!("stopping with calls still under way");
        };
        tokio::select! { outcome = role(stop.clone()) => outcome, () = overdue => Ok(()) }
    });
    // A thread on a hung disk must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

pub async fn serve(server: &ServerFlags, node: &NodeFlags, stop: CancellationToken) -> Outcome {
    with_node(server, node, async |node, socket| {
        let controller =
            ControllerService { cluster: Cluster::of_one(Arc::clone(&node)).await?, attaches: server.attach };
        let services = Services { controller: Some(controller), node: Some(NodeService { node }) };
        Ok(services.serve(socket, stop.cancelled()).await?)
    })
    .await
}

async fn with_node(
    server: &ServerFlags,
    flags: &NodeFlags,
    role: impl AsyncFnOnce(Arc<Node>, Socket) -> Outcome,
) -> Outcome {
    let (settings, path) = (flags.settings(server)?, server.socket_path()?);
    if !nix::unistd::geteuid().is_root() {
        return Err("loop devices and mounts need root; run this with sudo, or in a privileged container".into());
    }
    let socket = Socket::bind(&path)?;
    let node = Node::start(settings).await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = node.id(), socket = ?path, "serving");
    let outcome = role(Arc::clone(&node), socket).await;
    node.drain().await;
    outcome
}
