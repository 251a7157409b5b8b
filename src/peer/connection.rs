//! The settings of a peer connection, and its calling end.

use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint};

use super::tls::Tls;

/// A call may rightly take long, so a dead peer is told from a busy one by pings.
pub(super) const PING_INTERVAL: Duration = Duration::from_secs(3);
pub(super) const PING_LIMIT: Duration = Duration::from_secs(5);
/// Enough to keep a transfer moving on a fast link, and all that it may buffer.
const WINDOW: u32 = 4 << 20;
const LARGEST_FRAME: u32 = 256 << 10;

/// For a connection over which images are read.
pub fn for_bulk(endpoint: Endpoint) -> Endpoint {
    endpoint
        .max_frame_size(LARGEST_FRAME)
        .initial_stream_window_size(WINDOW)
        .initial_connection_window_size(4 * WINDOW)
}

/// Connects when it is first used, and again whenever the connection has broken.
pub(super) fn channel(address: &str, tls: &Arc<Tls>) -> Channel {
    let address = Arc::<str>::from(address);
    let tls = Arc::clone(tls);
    let connector = tower::service_fn(move |_| {
        let address = Arc::clone(&address);
        let tls = Arc::clone(&tls);
        async move { tls.connect(&address).await.map(TokioIo::new) }
    });
    for_bulk(Endpoint::from_static("http://node.bowline.csi"))
        .http2_keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_LIMIT)
        .connect_with_connector_lazy(connector)
}
