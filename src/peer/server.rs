//! The node's side of the peer API.

use std::sync::Arc;

use tonic::{Request, Response, Status, Streaming};
use tracing::Instrument;

use super::name_claims::NameClaims;
use super::permits::Permits;
use super::proto::{self, Document, create_request, peer_server};
use super::streams::{self, Outgoing, outgoing};
use super::wire::{self, parse, parse_optional};
use super::{Error, Result, Role, Tls};
use crate::node::{
    self, Activation, Attachment, Discarding, Modification, Needs, Node, Offer, Origin, Parameters,
    PrecopyBase, Remote, Secrets, VolumeSpec,
};
use crate::pool::{Arrival, Key, Kind, Record};

pub struct PeerService {
    node: Arc<Node>,
    name_claims: NameClaims,
    permits: Permits,
    /// `None` if the caller is this very process, which has no certificate to show.
    tls: Option<Arc<Tls>>,
}

type Reply<T> = Result<Response<T>, Status>;

impl PeerService {
    pub fn new(node: Arc<Node>, tls: Option<Arc<Tls>>) -> Self {
        Self { node, name_claims: NameClaims::default(), permits: Permits::default(), tls }
    }

    /// Does `work` for the controller, and for nobody else.
    async fn answer<Q, A>(
        &self,
        request: Request<Q>,
        work: impl AsyncFnOnce(Q) -> Result<A>,
    ) -> Reply<A> {
        let is_controller =
            |chain: Arc<Vec<_>>| chain.first().is_some_and(|own| Role::Controller.is_named_by(own));
        if self.tls.is_some() && !request.peer_certs().is_some_and(is_controller) {
            return Err(Error::NotTheController.into());
        }
        work(request.into_inner()).await.map(Response::new).map_err(Error::into_answer)
    }

    fn remote(&self, permit: proto::Permit) -> Result<Remote> {
        streams::remote(
            permit,
            self.tls.as_ref().ok_or(Error::Garbled("a source on another node"))?,
        )
    }

    fn origin(&self, origin: create_request::Origin) -> Result<Origin> {
        Ok(match origin {
            create_request::Origin::Local(id) => Origin::Local(parse(&id)?),
            create_request::Origin::Remote(permit) => {
                Origin::Remote(Box::new(self.remote(permit)?))
            }
        })
    }

    fn permit(&self, Offer { record, data, reading }: Offer) -> proto::Permit {
        let token = self.permits.issue(reading);
        let record = record.for_peer().into();
        proto::Permit {
            token,
            record,
            data,
            address: String::new(),
            ticket: reading.ticket,
            base: reading.base,
        }
    }
}

#[tonic::async_trait]
impl peer_server::Peer for PeerService {
    async fn describe(&self, request: Request<proto::DescribeRequest>) -> Reply<proto::NodeReport> {
        self.answer(request, async |request| {
            let pools = self.node.pools(request.measure.as_deref(), request.enough).await;
            Ok(proto::NodeReport {
                node: self.node.id().into(),
                pools: pools.into_iter().map(Into::into).collect(),
            })
        })
        .await
    }

    async fn place(&self, request: Request<proto::NameRequest>) -> Reply<proto::NameClaim> {
        self.answer(request, async |request| {
            let key = parse(&request.key)?;
            let mut proposal = parse_optional(request.pool)?;
            if let Some(pool) = proposal.take_if(|_| request.withdraw) {
                self.name_claims.withdraw(key, pool);
            }
            let held = self.node.pool_with(Kind::Volume, key).map(|(pool, _)| pool);
            if held.is_none() {
                self.node.check_opened(&request.pool_name)?;
            }
            if request.fence {
                self.node.locks.check_free(Kind::Volume, key)?;
                self.name_claims.fence(key);
            }
            let pool = held.or_else(|| self.name_claims.claim(key, proposal));
            Ok(proto::NameClaim {
                pool: pool.map(|pool| pool.to_string()),
                is_held: held.is_some(),
            })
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
                mount_flags: request.mount_flags,
                source: parse_optional(request.source)?,
                is_read_only: request.is_read_only,
                needs_shared_pool: request.needs_shared_pool,
            };
            // Nothing is awaited between this and locking the image, so a fence comes before or
            // after both.
            if self.name_claims.is_fenced(Key::of(&spec.name))
                && self.node.pool_with(Kind::Volume, Key::of(&spec.name)).is_none()
            {
                return Err(node::Error::Busy(format!("{:?}", spec.name)).into());
            }
            let origin = request.origin.map(|origin| self.origin(origin)).transpose()?;
            Ok(self.node.create(parse(&request.pool)?, spec, origin).await?.into())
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
        self.answer(request, async |request| Ok(self.node.get(parse(&request.id)?).await?.into()))
            .await
    }

    async fn list(&self, request: Request<proto::ListRequest>) -> Reply<proto::Images> {
        self.answer(request, async |request| {
            let pool = parse(&request.pool)?;
            let after = parse_optional(request.after)?;
            let kind = if request.snapshots { Kind::Snapshot } else { Kind::Volume };
            let images = self
                .node
                .list(pool, kind, parse_optional(request.source)?, after, request.most as usize)
                .await?;
            Ok(proto::Images { images: images.into_iter().map(Into::into).collect() })
        })
        .await
    }

    async fn validate(&self, request: Request<proto::ValidateRequest>) -> Reply<proto::Verdict> {
        self.answer(request, async |request| {
            let accesses =
                request.accesses.into_iter().map(Some).map(wire::access).collect::<Result<_>>()?;
            let parameters =
                (!request.parameters.is_empty()).then(|| Parameters::parse(&request.parameters));
            let needs = Needs {
                accesses,
                shared_pool: request.shared_pool,
                sector_size: request.sector_size,
            };
            let objection =
                self.node.objection(parse(&request.id)?, needs, parameters.transpose()?).await?;
            Ok(proto::Verdict { objection })
        })
        .await
    }

    async fn health(&self, request: Request<proto::ImageRequest>) -> Reply<proto::Conditions> {
        self.answer(request, async |request| {
            let conditions = self.node.volume_health(parse(&request.id)?).await?;
            Ok(proto::Conditions { conditions: conditions.into_iter().map(Into::into).collect() })
        })
        .await
    }

    async fn attach(&self, request: Request<proto::AttachRequest>) -> Reply<proto::Attachment> {
        self.answer(request, async |request| {
            if request.node != self.node.id() {
                return Err(Error::WrongNode {
                    found: self.node.id().into(),
                    wanted: request.node,
                });
            }
            let proto::AttachRequest { read_only, multi_node, .. } = request;
            let wanted =
                Attachment { access: wire::access(request.access)?, read_only, multi_node };
            let device = self.node.attach(parse(&request.id)?, wanted).await?;
            Ok(proto::Attachment { device: device.to_string_lossy().into() })
        })
        .await
    }

    async fn detach(&self, request: Request<proto::DetachRequest>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            let mode = request.mode().into();
            self.node.detach(parse(&request.id)?, request.node, mode).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn expand(&self, request: Request<proto::ExpandRequest>) -> Reply<proto::Size> {
        self.answer(request, async |request| {
            Ok(proto::Size {
                bytes: self
                    .node
                    .expand(parse(&request.id)?, wire::size_range(request.size))
                    .await?,
            })
        })
        .await
    }

    async fn modify(&self, request: Request<proto::ModifyRequest>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            self.node
                .modify(parse(&request.id)?, Modification::parse(&request.parameters)?)
                .await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn snapshot(&self, request: Request<proto::SnapshotRequest>) -> Reply<proto::Image> {
        self.answer(request, async |request| {
            let (mut specs, max_freeze) = request.unpack()?;
            Ok(self
                .node
                .snapshot(specs.pop().ok_or(Error::Garbled("no source"))?, max_freeze)
                .await?
                .into())
        })
        .await
    }

    async fn snapshot_together(
        &self,
        request: Request<Streaming<proto::GroupStep>>,
    ) -> Reply<Outgoing<proto::GroupProgress>> {
        let node = Arc::clone(&self.node);
        self.answer(request, async |mut steps| {
            Ok(outgoing(node.stopping(), |progress| async move {
                let begin = steps.message().await.ok().flatten().and_then(|step| step.begin);
                let (specs, max_freeze) =
                    begin.ok_or(Error::Garbled("no start to a group snapshot"))?.unpack()?;
                let made = node
                    .snapshot_together(specs, max_freeze, Some(streams::barrier(steps, progress)))
                    .await?;
                Ok(Some(proto::GroupProgress { made: made.into_iter().map(Into::into).collect() }))
            }))
        })
        .await
    }

    async fn ranges(
        &self,
        request: Request<proto::RangeQuery>,
    ) -> Reply<Outgoing<proto::RangeBatch>> {
        let node = Arc::clone(&self.node);
        self.answer(request, async |query| {
            Ok(outgoing(node.stopping(), |batches| async move {
                let pack =
                    |std::ops::Range { start, end }| proto::range_batch::Range { start, end };
                let emit = move |size, ranges: Vec<_>| {
                    batches.emit(proto::RangeBatch {
                        size,
                        ranges: ranges.into_iter().map(pack).collect(),
                    })
                };
                Ok(node.ranges(query.try_into()?, emit).await.map(|()| None)?)
            }))
        })
        .await
    }

    async fn grant(&self, request: Request<proto::ImageRequest>) -> Reply<proto::Permit> {
        self.answer(request, async |request| {
            Ok(self.permit(self.node.offer(parse(&request.id)?).await?))
        })
        .await
    }

    async fn depart(&self, request: Request<proto::DepartRequest>) -> Reply<proto::Permit> {
        self.answer(request, async |proto::DepartRequest { id, is_ahead, base, ticket }| {
            Ok(self.permit(match is_ahead {
                true => self.node.depart_ahead(parse(&id)?, base).await?,
                false => {
                    self.node
                        .depart(parse(&id)?, base.map(|base| PrecopyBase { base, ticket }))
                        .await?
                }
            }))
        })
        .await
    }

    async fn hand_over(&self, request: Request<proto::Handover>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            self.node.hand_over(parse(&request.id)?, request.ticket, parse(&request.to)?).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn call_off(&self, request: Request<proto::CopyRequest>) -> Reply<proto::HandedTo> {
        self.answer(request, async |request| {
            let handed_to = self
                .node
                .call_off(parse(&request.pool)?, parse(&request.id)?, request.ticket, request.base)
                .await?;
            Ok(proto::HandedTo { handed_to: handed_to.map(|pool| pool.to_string()) })
        })
        .await
    }

    async fn reserve(&self, request: Request<proto::Delivery>) -> Reply<proto::Nothing> {
        self.answer(request, async |proto::Delivery { from, to, permit }| {
            let permit = permit.unwrap_or_default();
            let record = Record::from_peer(&permit.record).map_err(node::Error::from)?;
            self.node.reserve(parse(&to)?, record, permit.data, parse(&from)?).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn receive(&self, request: Request<proto::Delivery>) -> Reply<proto::Nothing> {
        self.answer(request, async |proto::Delivery { from, to, permit }| {
            let permit = permit.unwrap_or_default();
            let arrival = Arrival { from: parse(&from)?, ticket: permit.ticket, base: permit.base };
            self.node.receive(parse(&to)?, self.remote(permit)?, arrival).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn activate(&self, request: Request<proto::Handover>) -> Reply<proto::Outcome> {
        self.answer(request, async |request| {
            let activation = self
                .node
                .activate(parse(&request.to)?, parse(&request.id)?, request.ticket)
                .await?;
            Ok(proto::Outcome { is_done: activation == Activation::Done })
        })
        .await
    }

    async fn discard(&self, request: Request<proto::CopyRequest>) -> Reply<proto::Outcome> {
        self.answer(
            request,
            async |proto::CopyRequest { id, pool, ticket, is_settled, stops, .. }| {
                if stops {
                    self.node.stop_receiving(parse(&id)?);
                }
                let discarding =
                    self.node.discard(parse(&pool)?, parse(&id)?, ticket, is_settled).await?;
                Ok(proto::Outcome { is_done: discarding == Discarding::Gone })
            },
        )
        .await
    }

    async fn find_copy(&self, request: Request<proto::ImageRequest>) -> Reply<proto::Findings> {
        self.answer(request, async |request| {
            let (copy, searched) = self.node.find_copy(parse(&request.id)?).await?;
            Ok(proto::Findings {
                copy: copy.map(Into::into),
                searched: searched.iter().map(ToString::to_string).collect(),
            })
        })
        .await
    }

    async fn forget(&self, request: Request<proto::ImageRequest>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            Ok(self.node.forget(parse(&request.id)?).await.map(|()| proto::Nothing {})?)
        })
        .await
    }

    async fn survey(&self, request: Request<Document>) -> Reply<Document> {
        self.answer(request, async |request| {
            let (scope, whole): (_, Vec<_>) = wire::from_json(&request.json)?;
            Ok(Document::of(&self.node.survey(scope, &whole).await))
        })
        .await
    }

    async fn try_out(&self, request: Request<proto::Nothing>) -> Reply<Document> {
        // Its steps must not stop halfway because the operator has left.
        let node = Arc::clone(&self.node);
        self.answer(request, async |_| {
            let findings =
                tokio::spawn(async move { node.self_test().await }.in_current_span()).await;
            Ok(Document::of(
                &findings.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())),
            ))
        })
        .await
    }

    async fn strays(&self, request: Request<proto::StrayRequest>) -> Reply<Document> {
        self.answer(request, async |request| {
            Ok(Document::of(&self.node.strays(request.release).await?))
        })
        .await
    }

    async fn repair(&self, request: Request<proto::RepairRequest>) -> Reply<Document> {
        self.answer(request, async |proto::RepairRequest { id, secrets }| {
            Ok(Document::of(&self.node.repair(parse(&id)?, Secrets::read(&secrets)).await?))
        })
        .await
    }

    async fn mend_record(&self, request: Request<Document>) -> Reply<Document> {
        self.answer(request, async |request| {
            let (id, other, description) = wire::from_json(&request.json)?;
            Ok(Document::of(&self.node.mend_record(id, other, description).await?))
        })
        .await
    }

    async fn adopt_stranded(&self, request: Request<proto::CopyRequest>) -> Reply<proto::Nothing> {
        self.answer(request, async |request| {
            self.node.adopt_stranded(parse(&request.pool)?, parse(&request.id)?).await?;
            Ok(proto::Nothing {})
        })
        .await
    }

    async fn undelete(&self, request: Request<proto::ImageRequest>) -> Reply<Document> {
        self.answer(request, async |request| {
            Ok(Document::of(&self.node.undelete(parse(&request.id)?).await?))
        })
        .await
    }

    async fn pull(&self, request: Request<proto::PullRequest>) -> Reply<Outgoing<proto::Chunk>> {
        let node = Arc::clone(&self.node);
        let proto::PullRequest { token, offset } = request.into_inner();
        let reading = self.permits.redeem(&token).ok_or_else(|| Error::NoPermit.into_answer())?;
        Ok(Response::new(outgoing(node.stopping(), |chunks| async move {
            let emit = move |chunk: node::Chunk| chunks.emit(chunk.into());
            Ok(node.send(reading, offset, emit).await.map(|()| None)?)
        })))
    }
}
