//! The long-running commands.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::metrics::Scraped;
use super::{ControllerFlags, NodeFlags, Outcome, ServerFlags, TlsFlags};
use crate::controller::{Controller, HealthSettings, KubernetesSettings};
use crate::csi::{ControllerService, NodeService, Services, Socket};
use crate::kubernetes::Kubernetes;
use crate::node::Node;
use crate::os::Context;
use crate::peer::{Role, Tls, serve_peers};

/// Just under Kubernetes' default grace period. Work that is cut off after it can be repeated.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

/// Runs `role` until it ends. SIGTERM and SIGINT cancel its token, and give it a while to drain.
pub fn server(
    flags: &ServerFlags,
    role: impl AsyncFnOnce(CancellationToken) -> Outcome,
) -> Outcome {
    flags.log.install();
    to_end(async {
        let stop = CancellationToken::new();
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let overdue = async {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
            tracing::info!("draining");
            stop.cancel();
            tokio::time::sleep(DRAIN_LIMIT).await;
            tracing::warn!("stopping with calls still under way");
        };
        tokio::select! { outcome = role(stop.clone()) => outcome, () = overdue => Ok(()) }
    })
}

pub fn to_end(command: impl Future<Output = Outcome>) -> Outcome {
    // Work runs on threads of its own. One is enough for the sockets, and wakes the fewest others.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A thread on a hung disk must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

pub async fn serve(server: &ServerFlags, node: &NodeFlags, stop: CancellationToken) -> Outcome {
    with_node(server, node, &stop, async |node, socket| {
        let controller = ControllerService {
            controller: Controller::of_one(Arc::clone(&node)).await?,
            attaches: server.attach,
        };
        Scraped { node: Some(Arc::clone(&node)), tls: None }
            .serve_on(server.metrics_address)
            .await?;
        let services =
            Services { controller: Some(controller), node: Some(NodeService { node }), tls: None };
        Ok(services.serve(socket, &stop).await?)
    })
    .await
}

pub async fn node(
    server: &ServerFlags,
    node: &NodeFlags,
    listen: SocketAddr,
    tls: &TlsFlags,
    stop: CancellationToken,
) -> Outcome {
    let tls = Tls::load(&tls.tls_dir, Role::Node)?;
    with_node(server, node, &stop, async |node, socket| {
        let listener = TcpListener::bind(listen).await.doing(format_args!("listen on {listen}"))?;
        tracing::info!(address = %listener.local_addr()?, "listening for peers");
        Scraped { node: Some(Arc::clone(&node)), tls: Some(Arc::clone(&tls)) }
            .serve_on(server.metrics_address)
            .await?;
        let peers = serve_peers(Arc::clone(&node), listener, tls, &stop);
        let services = Services { controller: None, node: Some(NodeService { node }), tls: None };
        Ok(tokio::try_join!(peers, services.serve(socket, &stop)).map(drop)?)
    })
    .await
}

pub async fn controller(
    server: &ServerFlags,
    ControllerFlags { peers, mobility, health_interval, evict_pods }: &ControllerFlags,
    tls: &TlsFlags,
    stop: CancellationToken,
) -> Outcome {
    let tls = Tls::load(&tls.tls_dir, Role::Controller)?;
    let path = server.endpoint.socket_path()?;
    let controller = if peers.is_empty() {
        let kubernetes = Kubernetes::connect()
            .await
            .map_err(|error| format!("{error}; without Kubernetes, use --peer"))?;
        let health = HealthSettings { interval: *health_interval, evicts: *evict_pods };
        let settings = KubernetesSettings { has_mobility: *mobility, health };
        let start = Controller::in_kubernetes(kubernetes, Arc::clone(&tls), settings, stop.clone());
        let Some(controller) = stop.run_until_cancelled(start).await else { return Ok(()) };
        controller?
    } else {
        Controller::of_peers(peers, &tls, stop.clone()).await
    };
    Scraped { node: None, tls: Some(Arc::clone(&tls)) }.serve_on(server.metrics_address).await?;
    let socket = Socket::bind(&path)?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), socket = ?path, "serving");
    let controller = Some(ControllerService { controller, attaches: server.attach });
    let services = Services { controller, node: None, tls: Some(tls) };

    Ok(services.serve(socket, &stop).await?)
}

async fn with_node(
    server: &ServerFlags,
    flags: &NodeFlags,
    stop: &CancellationToken,
    role: impl AsyncFnOnce(Arc<Node>, Socket) -> Outcome,
) -> Outcome {
    let settings = flags.settings(server)?;
    let path = server.endpoint.socket_path()?;
    if !nix::unistd::geteuid().is_root() {
        return Err(
            "loop devices and mounts need root; run this with sudo, or in a privileged container"
                .into(),
        );
    }
    let socket = Socket::bind(&path)?;
    let node = Node::start(settings, stop.clone()).await?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), node = node.id(), socket = ?path, "serving");
    let outcome = role(Arc::clone(&node), socket).await;
    node.drain().await;
    outcome
}
