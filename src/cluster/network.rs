//! Both ends of a peer connection.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tokio_util::sync::CancellationToken;
use tonic::transport::{Channel, Endpoint, Server};

use super::proto::peer_server::PeerServer;
use super::service::PeerService;
use super::tls::Tls;
use super::{Calls, LogLayer};
use crate::volume::Node;

pub const DEFAULT_PEER_PORT: u16 = 7443;

/// A call may rightly take long, so a dead peer is told from a busy one by pings.
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_LIMIT: Duration = Duration::from_secs(5);
/// Enough to keep a transfer moving on a fast link, and all that it may buffer.
const WINDOW: u32 = 4 << 20;
const LARGEST_FRAME: u32 = 256 << 10;
const HANDSHAKES_AT_ONCE: usize = 256;

/// For a connection over which images are read.
pub fn for_bulk(endpoint: Endpoint) -> Endpoint {
    endpoint.max_frame_size(LARGEST_FRAME).initial_stream_window_size(WINDOW).initial_connection_window_size(4 * WINDOW)
}

/// Connects when it is first used, and again whenever the connection has broken.
pub(super) fn channel(address: &str, tls: &Arc<Tls>) -> Channel {
    let (address, tls) = (Arc::<str>::from(address), Arc::clone(tls));
    let connector = tower::service_fn(move |_| {
        let (address, tls) = (Arc::clone(&address), Arc::clone(&tls));
        async move { tls.connect(&address).await.map(TokioIo::new) }
    });
    for_bulk(Endpoint::from_static("http://node.bowline.csi"))
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_LIMIT)
        .connect_with_connector_lazy(connector)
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
    let connections =
        handshakes.buffer_unordered(HANDSHAKES_AT_ONCE).filter(|outcome| std::future::ready(outcome.is_ok()));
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
