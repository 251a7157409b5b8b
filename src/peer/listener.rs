//! Makes a node's peer API reachable: over the network, or within its own process.

use std::sync::Arc;

use futures::StreamExt;
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::Server;

use super::connection::{PING_INTERVAL, PING_LIMIT};
use super::proto::peer_server::PeerServer;
use super::server::PeerService;
use super::{Calls, LogLayer, NodeClient, Tls};
use crate::node::Node;

pub const DEFAULT_PEER_PORT: u16 = 7443;
const HANDSHAKES_AT_ONCE: usize = 256;

/// A client whose calls take the same path as any other's, without a network.
pub fn in_process(node: Arc<Node>) -> NodeClient {
    NodeClient::new("in this process".into(), None, PeerServer::new(PeerService::new(node, None)))
}

/// Serves the peer API until `stop`, and then finishes the calls under way.
pub async fn serve_peers(
    node: Arc<Node>,
    listener: TcpListener,
    tls: Arc<Tls>,
    stop: &CancellationToken,
) -> Result<(), tonic::transport::Error> {
    let handshakes = TcpListenerStream::new(listener).map(|stream| async {
        let stream = stream?;
        let from = stream.peer_addr()?;
        tls.accept(stream).await.inspect_err(|error| tracing::warn!(%from, %error, "peer refused"))
    });
    let connections = handshakes
        .buffer_unordered(HANDSHAKES_AT_ONCE)
        .filter(|outcome| std::future::ready(outcome.is_ok()));
    let calls = Calls::default();
    let server = Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL * 5))
        .http2_keepalive_timeout(Some(PING_LIMIT))
        .layer(calls.clone())
        .layer(LogLayer)
        .add_service(PeerServer::new(PeerService::new(node, Some(Arc::clone(&tls)))))
        .serve_with_incoming_shutdown(connections, stop.cancelled());
    calls.drive(server, stop).await
}
