//! The controller's handle on one node.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::body::Body;
use tonic::{Response, Status};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt};

use super::proto::peer_client::PeerClient;
use super::proto::peer_server::PeerServer;
use super::service::{ANSWERED, ELSEWHERE, PeerService};
use super::{Error, Located, Reach, Result, proto};
use crate::pool::{ImageId, PoolId};
use crate::volume::{Node, PoolReport, Summary};

/// Room for some 100,000 images on one node.
const LARGEST_SURVEY: usize = 64 << 20;

/// Hides whether calls cross a network.
type Transport = BoxCloneSyncService<http::Request<Body>, http::Response<Body>, Status>;
pub type Client = PeerClient<Transport>;

pub struct Peer {
    pub address: String,
    /// Tells a plugin from an earlier one at the same address.
    pub key: String,
    /// The node that Kubernetes says is there.
    pub expected: Option<String>,
    pub fell_silent: Arc<Notify>,
    /// What has been noted in Kubernetes as this plugin's: pools, and images that have moved into them.
    pub noted: tokio::sync::Mutex<HashSet<(PoolId, Option<ImageId>)>>,
    client: Client,
    report: Mutex<Option<Arc<Report>>>,
    silent: AtomicBool,
}

/// What a node last said of itself.
pub struct Report {
    pub node: String,
    pub pools: Vec<PoolReport>,
}

impl Report {
    pub fn pool(&self, name: &str) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    pub fn has(&self, id: PoolId) -> bool {
        self.by_id(id).is_some()
    }

    pub fn by_id(&self, id: PoolId) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.id == Some(id))
    }
}

impl Peer {
    pub fn in_process(node: Arc<Node>) -> Self {
        Self::new("in this process".into(), None, PeerServer::new(PeerService::new(node, None)))
    }

    pub fn new<S>(address: String, expected: Option<String>, service: S) -> Self
    where
        S: tower::Service<http::Request<Body>, Response = http::Response<Body>> + Clone + Send + Sync + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
    {
        let transport = Transport::new(service.map_err(|error| Status::from_error(error.into())));
        let (fell_silent, noted) = Default::default();
        Self {
            key: address.clone(),
            address,
            expected,
            fell_silent,
            noted,
            client: Client::new(transport).max_decoding_message_size(LARGEST_SURVEY),
            report: Mutex::default(),
            silent: false.into(),
        }
    }

    pub fn report(&self) -> Option<Arc<Report>> {
        self.report.lock().clone()
    }

    fn pool_is(&self, pool: PoolId, test: impl FnOnce(&PoolReport) -> bool) -> bool {
        self.report().is_some_and(|report| report.by_id(pool).is_some_and(test))
    }

    pub fn has(&self, pool: PoolId) -> bool {
        self.pool_is(pool, |_| true)
    }

    pub fn shares(&self, pool: PoolId) -> bool {
        self.pool_is(pool, |pool| pool.is_shared)
    }

    /// Whether, for all that is known, a call about the pool would be answered.
    pub fn serves(&self, pool: PoolId) -> bool {
        !self.is_silent() && self.pool_is(pool, |pool| pool.problem.is_none())
    }

    /// An image that this node has told of.
    pub fn located(&self, image: proto::Image) -> Result<Located> {
        let (image, report) = (Summary::try_from(image)?, self.report());
        let reach = match report.as_ref().and_then(|report| report.by_id(image.id.pool)).filter(|pool| pool.is_shared) {
            Some(pool) => Reach::SharedPool(pool.name.clone()),
            None if image.follows => Reach::Following { id: image.id, node: self.name() },
            None => Reach::Node(self.name()),
        };
        Ok(Located { image, reach })
    }

    pub fn pool_name(&self, pool: PoolId) -> Option<String> {
        Some(self.report()?.by_id(pool)?.name.clone())
    }

    /// Stops using a pool until the node's next report of it has been vetted.
    pub fn strike(&self, id: PoolId) {
        let Some(report) = self.report() else { return };
        let mut pools = report.pools.clone();
        pools.iter_mut().filter(|pool| pool.id == Some(id)).for_each(|pool| pool.id = None);
        self.remember(Arc::new(Report { node: report.node.clone(), pools }));
    }

    /// Whether the node has told the id of every pool it has.
    pub fn is_fully_known(&self) -> bool {
        self.report().is_some_and(|report| report.pools.iter().all(|pool| pool.id.is_some()))
    }

    pub fn remember(&self, report: Arc<Report>) {
        *self.report.lock() = Some(report);
    }

    pub fn node(&self) -> Option<String> {
        self.expected.clone().or_else(|| Some(self.report()?.node.clone()))
    }

    /// The node's id, or its address until that is known.
    pub fn name(&self) -> String {
        self.node().unwrap_or_else(|| self.address.clone())
    }

    /// Whether the last call went unanswered.
    pub fn is_silent(&self) -> bool {
        self.silent.load(Ordering::Relaxed)
    }

    pub fn silence(&self, cause: impl ToString) -> Error {
        if !self.silent.swap(true, Ordering::Relaxed) {
            self.fell_silent.notify_one();
        }
        Error::Silent { node: self.name(), cause: cause.to_string() }
    }

    pub async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let outcome = call(self.client.clone()).await;
        if outcome.as_ref().err().is_none_or(|status| status.metadata().contains_key(ANSWERED)) {
            self.silent.store(false, Ordering::Relaxed);
        }
        outcome.map(Response::into_inner).map_err(|status| self.error_of(&status))
    }

    /// Takes a call that lasts longer than `patience` for silence.
    pub async fn within<T>(&self, patience: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(patience, call)
            .await
            .map_err(|_| self.silence(format_args!("no answer in {patience:?}")))?
    }

    pub fn error_of(&self, status: &Status) -> Error {
        if status.metadata().contains_key(ELSEWHERE) {
            return Error::Elsewhere(status.message().into());
        }
        if status.metadata().contains_key(ANSWERED) {
            return Error::Refused { code: status.code(), message: status.message().into() };
        }
        let root = std::iter::successors(std::error::Error::source(status), |error| error.source()).last();
        self.silence(root.map_or_else(|| status.message().into(), ToString::to_string))
    }
}

/// Makes one call on a peer: `ask!(peer, method, request)`.
macro_rules! ask {
    ($peer:expr, $method:ident, $request:expr) => {{
        let request = $request;
        $peer.call(move |mut client| async move { client.$method(request).await })
    }};
}
pub(super) use ask;
