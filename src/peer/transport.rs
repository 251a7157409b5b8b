//! Carries a call to a node within its deadline, and tells the node's answers from its silence.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::body::Body;
use tonic::{Code, Response, Status, Streaming};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::proto::peer_client::PeerClient;
use super::{Error, Result, Tls, connection};

/// Room for a survey of some 100,000 images on one node.
const LARGEST_ANSWER: usize = 64 << 20;

/// Hides whether calls cross a network.
type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
type Stub = PeerClient<Transport>;

/// The caller's handle on one node. Its clones share what they learn.
#[derive(Clone)]
pub struct NodeClient {
    stub: Stub,
    state: Arc<State>,
}

struct State {
    address: String,
    /// The node that Kubernetes says is at the address.
    expected: Option<String>,
    /// The id that the node last gave itself.
    reported: Mutex<Option<String>>,
    is_silent: AtomicBool,
    fell_silent: Arc<Notify>,
}

impl NodeClient {
    /// Connects when it is first used. With `expected`, any other node at the address is ignored.
    pub fn connect(address: &str, expected: Option<String>, tls: &Arc<Tls>) -> Self {
        Self::new(address.into(), expected, connection::channel(address, tls))
    }

    pub(super) fn new<S>(address: String, expected: Option<String>, service: S) -> Self
    where
        S: tower::Service<http::Request<Body>, Response = http::Response<Body>>
            + Clone
            + Send
            + Sync
            + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
    {
        let transport = Transport::new(service.map_err(|error| Status::from_error(error.into())));
        let state = State {
            address,
            expected,
            reported: Mutex::default(),
            is_silent: false.into(),
            fell_silent: Arc::default(),
        };
        Self {
            stub: Stub::new(transport).max_decoding_message_size(LARGEST_ANSWER),
            state: Arc::new(state),
        }
    }

    pub fn address(&self) -> &str {
        &self.state.address
    }

    pub fn node_id(&self) -> Option<String> {
        self.state.expected.clone().or_else(|| self.state.reported.lock().clone())
    }

    pub fn set_node_id(&self, node: &str) {
        *self.state.reported.lock() = Some(node.into());
    }

    /// The node's id, or its address until that is known.
    pub fn name(&self) -> String {
        self.node_id().unwrap_or_else(|| self.state.address.clone())
    }

    /// Whether the last call went unanswered.
    pub fn is_silent(&self) -> bool {
        self.state.is_silent.load(Ordering::Relaxed)
    }

    /// Is notified when the node stops answering.
    pub fn fell_silent(&self) -> Arc<Notify> {
        Arc::clone(&self.state.fell_silent)
    }

    /// Fails if the address has passed to a node other than the expected one.
    pub(super) fn check_identity(&self, found: &str) -> Result<()> {
        match self.state.expected.clone().filter(|expected| expected != found) {
            Some(wanted) => Err(self.silence(Error::WrongNode { found: found.into(), wanted })),
            None => Ok(()),
        }
    }

    pub(super) async fn call<T, F>(
        &self,
        name: &'static str,
        deadline: Duration,
        send: impl FnOnce(Stub) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let Ok(outcome) = tokio::time::timeout(deadline, send(self.stub.clone())).await else {
            return Err(self.silence(format_args!("no answer in {deadline:?}")));
        };
        let outcome =
            outcome.map(Response::into_inner).map_err(|status| self.error_of(name, &status));
        if !matches!(outcome, Err(Error::Silent { .. })) {
            self.state.is_silent.store(false, Ordering::Relaxed);
        }
        outcome
    }

    /// The messages of a streamed answer to the call of this name.
    pub(super) fn messages<T: Send + 'static>(
        &self,
        name: &'static str,
        stream: Streaming<T>,
    ) -> BoxStream<'static, Result<T>> {
        let client = self.clone();
        stream.map_err(move |status| client.error_of(name, &status)).boxed()
    }

    fn error_of(&self, call: &'static str, status: &Status) -> Error {
        if let Some(answer) = Error::from_answer(status) {
            return answer;
        }
        if status.code() == Code::Unimplemented {
            return Error::Unsupported { node: self.name(), call };
        }
        let causes =
            std::iter::successors(std::error::Error::source(status), |error| error.source());
        self.silence(causes.last().map_or_else(|| status.message().into(), ToString::to_string))
    }

    fn silence(&self, cause: impl ToString) -> Error {
        if !self.state.is_silent.swap(true, Ordering::Relaxed) {
            self.state.fell_silent.notify_one();
        }
        Error::Silent { node: self.name(), cause: cause.to_string() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_call_that_an_older_node_lacks_is_refused_by_name_and_is_no_silence() {
        let older_node =
            tower::service_fn(|_| async { Ok::<_, Status>(Status::unimplemented("").into_http()) });
        let client = NodeClient::new("address".into(), Some("node-a".into()), older_node);
        let id: crate::pool::ImageId = format!("vol-{:016x}-{:032x}", 1, 2).parse().unwrap();
        let error = client.adopt_stranded(id.pool, id).await.unwrap_err();
        assert_eq!(error.code(), Code::FailedPrecondition);
        assert!(error.to_string().contains(
            "node-a runs an older version of Bowline, which lacks the call adopt_stranded"
        ));
        assert!(!client.is_silent());
    }
}
