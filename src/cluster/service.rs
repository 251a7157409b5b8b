//! The node's side of the peer API.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::ballots::Ballots;
use super::proto::{self, peer_server};
use super::wire::{self, parse, parse_optional};
use super::{Error, Result, Role};
use crate::pool::Kind;
use crate::volume::{Node, Parameters, VolumeSpec};

/// Marks an error as the node's own word. Any other failure leaves the outcome unknown.
pub const ANSWERED: &str = "bowline-answered";

pub struct PeerService {
    node: Arc<Node>,
    ballots: Ballots,
    /// The caller is this very process, and has no certificate to show.
    is_in_process: bool,
}

type Reply<T> = Result<Response<T>, Status>;

impl PeerService {
    pub fn in_process(node: Arc<Node>) -> Self {
        Self { node, ballots: Ballots::default(), is_in_process: true }
    }

    pub fn for_network(node: Arc<Node>) -> Self {
        Self { is_in_process: false, ..Self::in_process(node) }
    }

    /// Does `work` for the controller, and for nobody else.
    async fn answer<Q, A>(&self, request: Request<Q>, work: impl AsyncFnOnce(Q) -> Result<A>) -> Reply<A> {
        let is_controller = |chain: Arc<Vec<_>>| chain.first().is_some_and(|own| Role::Controller.is_named_by(own));
        if !self.is_in_process && !request.peer_certs().is_some_and(is_controller) {
            return Err(Error::NotTheController.into());
        }
        work(request.into_inner()).await.map(Response::new).map_err(|error| {
            let mut status = Status::from(error);
            status.metadata_mut().insert(ANSWERED, 1.into());
            status
        })
    }
}

#[tonic::async_trait]
impl peer_server::Peer for PeerService {
    async fn describe(&self, request: Request<proto::DescribeRequest>) -> Reply<proto::NodeReport> {
        self.answer(request, async |request| {
            let pools = self.node.pools(request.measure.as_deref()).await;
            Ok(proto::NodeReport { node: self.node.id().into(), pools: pools.into_iter().map(Into::into).collect() })
        })
        .await
    }

    async fn place(&self, request: Request<proto::Ballot>) -> Reply<proto::Vote> {
        self.answer(request, async |ballot| {
            let (key, mut proposal) = (parse(&ballot.key)?, parse_optional(ballot.pool)?);
            if let Some(pool) = proposal.take_if(|_| ballot.withdraw) {
                self.ballots.withdraw(key, pool);
            }
            let held = self.node.pool_with(Kind::Volume, key).map(|(pool, _)| pool);
            let pool = held.or_else(|| self.ballots.vote(key, proposal));
            Ok(proto::Vote { pool: pool.map(|pool| pool.to_string()), is_held: held.is_some() })
        })
        .await
    }

    async fn create(&self, request: Request<proto::CreateRequest>) -> Reply<proto::Image> {
        self.answer(request, async |request| {
            let spec = VolumeSpec {
                name: request.name,
                size: wire::size_range(request.size),
                access: wire::access(request.access)?,
                parameters: Parameters::parse(&request.parameters)?,
            };
            Ok(self.node.create(parse(&request.pool)?, spec).await?.into())
        })
        .await
    }

    async fn delete(&self, request: Request<proto::ImageRequest>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            self.node.delete(parse(&request.id)?).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn get(&self, request: Request<proto::ImageRequest>) -> Reply<proto::Image> {
        self.answer(request, async |request| Ok(self.node.get(parse(&request.id)?).await?.into())).await
    }

    async fn list(&self, request: Request<proto::ListRequest>) -> Reply<proto::Images> {
        self.answer(request, async |request| {
            let (pool, after) = (parse(&request.pool)?, parse_optional(request.after)?);
            let images = self.node.list(pool, Kind::Volume, after, request.most as usize).await?;
            Ok(proto::Images { images: images.into_iter().map(Into::into).collect() })
        })
        .await
    }

    async fn validate(&self, request: Request<proto::ValidateRequest>) -> Reply<proto::Verdict> {
        self.answer(request, async |request| {
            let accesses = request.accesses.into_iter().map(Some).map(wire::access).collect::<Result<_>>()?;
            let parameters = (!request.parameters.is_empty()).then(|| Parameters::parse(&request.parameters));
            let objection = self.node.objection(parse(&request.id)?, accesses, parameters.transpose()?).await?;
            Ok(proto::Verdict { objection })
        })
        .await
    }

    async fn attach(&self, request: Request<proto::AttachRequest>) -> Reply<proto::Attachment> {
        self.answer(request, async |request| {
            if request.node != self.node.id() {
                return Err(Error::WrongNode { found: self.node.id().into(), wanted: request.node });
            }
            let device =
                self.node.attach(parse(&request.id)?, wire::access(request.access)?, request.read_only).await?;
            Ok(proto::Attachment { device: device.to_string_lossy().into() })
        })
        .await
    }

    async fn detach(&self, request: Request<proto::DetachRequest>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            self.node.detach(parse(&request.id)?, request.node).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn expand(&self, request: Request<proto::ExpandRequest>) -> Reply<proto::Size> {
        self.answer(request, async |request| {
            Ok(proto::Size { bytes: self.node.expand(parse(&request.id)?, wire::size_range(request.size)).await? })
        })
        .await
    }
}
