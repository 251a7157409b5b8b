//! Each call of the peer API in the domain's own types, with its deadline.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};

use super::deadlines::{BRIEF, CHANGE, LISTING, READ, STATUS, SURVEY, UNLIMITED};
use super::proto::{self, Document, create_request};
use super::wire::{from_json, parse, parse_optional};
use super::{NameClaim, NodeClient, Result};
use crate::node::{
    Activation, Attachment, Chunk, Condition, Copy, Description, DetachMode, Discarding, Finding,
    Needs, OtherCopy, PoolReport, RangeQuery, Repair, Scope, SizeRange, SnapshotSpec, Stray,
    Summary, Survey, VolumeSpec,
};
use crate::pool::{ImageId, Key, Kind, PoolId, Record};

/// Sends `request` to the stub's `method`, and gives up after `deadline`.
macro_rules! call {
    ($client:expr, $method:ident, $deadline:expr, $request:expr) => {{
        let request = $request;
        let send = move |mut stub: proto::peer_client::PeerClient<_>| async move {
            stub.$method(request).await
        };
        $client.call(stringify!($method), $deadline, send)
    }};
}
pub(super) use call;

/// What a node says of itself.
pub struct NodeReport {
    pub node: String,
    pub pools: Vec<PoolReport>,
}

impl NodeReport {
    pub fn pool(&self, name: &str) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.name == name)
    }

    pub fn by_id(&self, id: PoolId) -> Option<&PoolReport> {
        self.pools.iter().find(|pool| pool.id == Some(id))
    }

    pub fn has(&self, id: PoolId) -> bool {
        self.by_id(id).is_some()
    }
}

/// What a controller without Kubernetes can ask a node about a volume's name.
#[derive(Clone)]
pub enum NameRequest {
    /// Where it was sent. A node that cannot open the pool of this name refuses to say.
    Recall {
        pool_name: String,
    },
    /// Sends it to this pool, unless it was sent to another before.
    Claim(PoolId),
    Withdraw(PoolId),
    /// Refuses any creation of it that is still on its way.
    Fence,
}

/// Lets its holder read one image once, from the node that issued it.
pub struct Permit(proto::Permit);

impl Permit {
    /// Set if the image itself is moving, and not a copy of it.
    pub fn ticket(&self) -> Option<u64> {
        self.0.ticket
    }

    /// The image's record, as its pool stores it.
    pub fn record(&self) -> bytes::Bytes {
        self.0.record.clone()
    }

    pub fn token(&self) -> String {
        self.0.token.clone()
    }
}

/// Where a node finds the data of a volume that starts as a copy.
pub enum CreationSource {
    Local(ImageId),
    Remote(Permit),
}

/// The pools at the two ends of a move.
#[derive(Clone, Copy)]
pub struct Delivery {
    pub from: PoolId,
    pub to: PoolId,
}

impl Delivery {
    fn with(self, permit: proto::Permit) -> proto::Delivery {
        proto::Delivery {
            from: self.from.to_string(),
            to: self.to.to_string(),
            permit: Some(permit),
        }
    }
}

/// How far a node may go to remove a copy in transit.
#[derive(Clone, Copy, PartialEq)]
pub enum DiscardMode {
    IfIdle,
    /// It stops the transfer too.
    Stopping,
    /// The other end has been heard, so this copy cannot be the only one.
    Settled,
}

fn about(id: ImageId) -> proto::ImageRequest {
    proto::ImageRequest { id: id.to_string() }
}

fn about_copy(pool: PoolId, id: ImageId, ticket: Option<u64>) -> proto::CopyRequest {
    proto::CopyRequest { id: id.to_string(), pool: pool.to_string(), ticket, ..Default::default() }
}

fn handover(id: ImageId, ticket: u64, to: PoolId) -> proto::Handover {
    proto::Handover { id: id.to_string(), ticket, to: to.to_string() }
}

/// Questions about the node, and about names.
impl NodeClient {
    /// Names the node's pools, and measures the one called `measure`. With at least `enough` room,
    /// an understatement will do.
    pub async fn describe(&self, measure: Option<&str>, enough: Option<u64>) -> Result<NodeReport> {
        let deadline = if self.is_silent() && measure.is_some() { BRIEF } else { STATUS };
        let request = proto::DescribeRequest { measure: measure.map(Into::into), enough };
        let answer = call!(self, describe, deadline, request).await?;
        self.check_identity(&answer.node)?;
        let pools = answer.pools.into_iter().map(TryInto::try_into).collect::<Result<_>>()?;
        Ok(NodeReport { node: answer.node, pools })
    }

    /// Fails at once unless the node answers.
    pub async fn probe(&self) -> Result<()> {
        call!(self, describe, BRIEF, proto::DescribeRequest::default()).await.map(drop)
    }

    /// A node whose answer is not needed gets only a moment.
    pub async fn ask_about_name(
        &self,
        key: Key,
        request: NameRequest,
        is_needed: bool,
    ) -> Result<NameClaim> {
        let mut message = proto::NameRequest { key: key.to_string(), ..Default::default() };
        match request {
            NameRequest::Recall { pool_name } => message.pool_name = pool_name,
            NameRequest::Claim(pool) => message.pool = Some(pool.to_string()),
            NameRequest::Withdraw(pool) => {
                message.pool = Some(pool.to_string());
                message.withdraw = true;
            }
            NameRequest::Fence => message.fence = true,
        }
        let claim = call!(self, place, if is_needed { STATUS } else { BRIEF }, message).await?;
        Ok(NameClaim { pool: parse_optional(claim.pool)?, is_held: claim.is_held })
    }
}

/// Volumes and snapshots.
impl NodeClient {
    pub async fn create(
        &self,
        pool: PoolId,
        spec: &VolumeSpec,
        source: Option<CreationSource>,
    ) -> Result<Summary> {
        let origin = source.map(|source| match source {
            CreationSource::Local(id) => create_request::Origin::Local(id.to_string()),
            CreationSource::Remote(permit) => create_request::Origin::Remote(permit.0),
        });
        let deadline = if origin.is_some() { UNLIMITED } else { CHANGE };
        let request = proto::CreateRequest {
            pool: pool.to_string(),
            name: spec.name.clone(),
            size: Some(spec.size.into()),
            access: Some(spec.access.into()),
            parameters: spec.parameters.given.clone(),
            source: spec.source.map(|id| id.to_string()),
            is_read_only: spec.is_read_only,
            needs_shared_pool: spec.needs_shared_pool,
            mount_flags: spec.mount_flags.clone(),
            origin,
        };
        call!(self, create, deadline, request).await?.try_into()
    }

    pub async fn delete(&self, id: ImageId) -> Result<()> {
        call!(self, delete, CHANGE, about(id)).await.map(drop)
    }

    pub async fn get(&self, id: ImageId) -> Result<Summary> {
        call!(self, get, READ, about(id)).await?.try_into()
    }

    /// Up to `most` images in order of id. With `source`, only its copies.
    pub async fn list(
        &self,
        pool: PoolId,
        kind: Kind,
        source: Option<ImageId>,
        after: Option<ImageId>,
        most: usize,
    ) -> Result<Vec<Summary>> {
        let request = proto::ListRequest {
            pool: pool.to_string(),
            after: after.map(|id| id.to_string()),
            most: most.try_into().unwrap_or(u32::MAX),
            snapshots: kind == Kind::Snapshot,
            source: source.map(|id| id.to_string()),
        };
        call!(self, list, LISTING, request)
            .await?
            .images
            .into_iter()
            .map(TryInto::try_into)
            .collect()
    }

    /// Why the volume cannot be used like this, if it cannot.
    pub async fn objection(
        &self,
        id: ImageId,
        needs: &Needs,
        parameters: &HashMap<String, String>,
    ) -> Result<Option<String>> {
        let request = proto::ValidateRequest {
            id: id.to_string(),
            accesses: needs.accesses.iter().copied().map(Into::into).collect(),
            parameters: parameters.clone(),
            shared_pool: needs.shared_pool,
            sector_size: needs.sector_size,
        };
        Ok(call!(self, validate, READ, request).await?.objection)
    }

    pub async fn health(&self, id: ImageId) -> Result<Vec<Condition>> {
        Ok(call!(self, health, READ, about(id))
            .await?
            .conditions
            .into_iter()
            .map(Into::into)
            .collect())
    }

    /// Returns the device's path. The node refuses unless it is `node`.
    pub async fn attach(&self, id: ImageId, node: &str, wanted: Attachment) -> Result<String> {
        let Attachment { access, read_only, multi_node } = wanted;
        let request = proto::AttachRequest {
            id: id.to_string(),
            node: node.into(),
            access: Some(access.into()),
            read_only,
            multi_node,
        };
        Ok(call!(self, attach, CHANGE, request).await?.device)
    }

    /// With no `node`, from whichever holds the volume.
    pub async fn detach(&self, id: ImageId, node: Option<&str>, mode: DetachMode) -> Result<()> {
        let mode = proto::detach_request::DetachMode::from(mode).into();
        let request = proto::DetachRequest { id: id.to_string(), node: node.map(Into::into), mode };
        call!(self, detach, CHANGE, request).await.map(drop)
    }

    pub async fn expand(&self, id: ImageId, size: SizeRange) -> Result<u64> {
        let request = proto::ExpandRequest { id: id.to_string(), size: Some(size.into()) };
        Ok(call!(self, expand, CHANGE, request).await?.bytes)
    }

    pub async fn modify(&self, id: ImageId, parameters: &HashMap<String, String>) -> Result<()> {
        let request = proto::ModifyRequest { id: id.to_string(), parameters: parameters.clone() };
        call!(self, modify, CHANGE, request).await.map(drop)
    }

    pub async fn snapshot(&self, spec: &SnapshotSpec, max_freeze: Duration) -> Result<Summary> {
        let request = proto::SnapshotRequest::new(std::slice::from_ref(spec), max_freeze);
        call!(self, snapshot, UNLIMITED, request).await?.try_into()
    }

    /// Batches of ranges, each with the snapshot's size.
    pub async fn ranges(
        &self,
        query: RangeQuery,
    ) -> Result<BoxStream<'static, Result<(u64, Vec<Range<u64>>)>>> {
        let batches = call!(self, ranges, READ, proto::RangeQuery::from(query)).await?;
        let unpack = |batch: proto::RangeBatch| {
            (batch.size, batch.ranges.into_iter().map(|range| range.start..range.end).collect())
        };
        Ok(self.messages("ranges", batches).map_ok(unpack).boxed())
    }

    /// A permit to read an image that nothing can be writing.
    pub async fn grant(&self, id: ImageId) -> Result<Permit> {
        Ok(self.issued(call!(self, grant, UNLIMITED, about(id)).await?))
    }

    /// Reads the image that a permit's token is for, from `offset` on.
    pub async fn pull(
        &self,
        token: String,
        offset: u64,
    ) -> Result<BoxStream<'static, Result<Chunk>>> {
        let chunks = call!(self, pull, READ, proto::PullRequest { token, offset }).await?;
        Ok(self.messages("pull", chunks).map_ok(Chunk::from).boxed())
    }

    /// A node does not know the address by which others reach it.
    fn issued(&self, permit: proto::Permit) -> Permit {
        Permit(proto::Permit { address: self.address().into(), ..permit })
    }
}

/// The steps of a move.
impl NodeClient {
    /// This node's copy of an image, and the pools that it searched.
    pub async fn find_copy(&self, id: ImageId) -> Result<(Option<Copy>, Vec<PoolId>)> {
        let found = call!(self, find_copy, STATUS, about(id)).await?;
        let searched = found.searched.iter().map(|pool| parse(pool)).collect::<Result<_>>()?;
        Ok((found.copy.map(TryInto::try_into).transpose()?, searched))
    }

    /// Asks the source for the image or, if `is_ahead`, for a copy of it. `base` and `ticket` say
    /// what the target has already.
    pub async fn depart(
        &self,
        id: ImageId,
        is_ahead: bool,
        base: Option<u64>,
        ticket: Option<u64>,
    ) -> Result<Permit> {
        let request = proto::DepartRequest { id: id.to_string(), is_ahead, base, ticket };
        Ok(self.issued(call!(self, depart, UNLIMITED, request).await?))
    }

    /// Keeps room on the target for an image with so many bytes of data.
    pub async fn reserve(&self, delivery: Delivery, record: &Record, data: u64) -> Result<()> {
        let permit = proto::Permit { record: record.for_peer().into(), data, ..Default::default() };
        call!(self, reserve, CHANGE, delivery.with(permit)).await.map(drop)
    }

    /// Fills the target's draft. [`Self::find_copy`] tells how far it has got.
    pub async fn receive(&self, delivery: Delivery, permit: Permit) -> Result<()> {
        call!(self, receive, UNLIMITED, delivery.with(permit.0)).await.map(drop)
    }

    pub async fn hand_over(&self, id: ImageId, ticket: u64, to: PoolId) -> Result<()> {
        call!(self, hand_over, CHANGE, handover(id, ticket, to)).await.map(drop)
    }

    pub async fn activate(&self, id: ImageId, ticket: u64, to: PoolId) -> Result<Activation> {
        let outcome = call!(self, activate, CHANGE, handover(id, ticket, to)).await?;
        Ok(if outcome.is_done { Activation::Done } else { Activation::DoneEarlier })
    }

    /// Has the source tear up this ticket. Returns the pool that it went to, if it is too late.
    pub async fn call_off(
        &self,
        pool: PoolId,
        id: ImageId,
        ticket: Option<u64>,
        base: Option<u64>,
    ) -> Result<Option<PoolId>> {
        let request = proto::CopyRequest { base, ..about_copy(pool, id, ticket) };
        parse_optional(call!(self, call_off, READ, request).await?.handed_to)
    }

    pub async fn discard(
        &self,
        pool: PoolId,
        id: ImageId,
        ticket: Option<u64>,
        mode: DiscardMode,
    ) -> Result<Discarding> {
        let request = proto::CopyRequest {
            is_settled: mode == DiscardMode::Settled,
            stops: mode == DiscardMode::Stopping,
            ..about_copy(pool, id, ticket)
        };
        let outcome = call!(self, discard, CHANGE, request).await?;
        Ok(if outcome.is_done { Discarding::Gone } else { Discarding::Kept })
    }

    /// Tells the pool that made an image that it exists nowhere.
    pub async fn forget(&self, id: ImageId) -> Result<()> {
        call!(self, forget, if self.is_silent() { BRIEF } else { STATUS }, about(id))
            .await
            .map(drop)
    }
}

/// What operators ask for.
impl NodeClient {
    /// Of a shared pool, only the volumes that are attached here, unless `whole` names the pool.
    pub async fn survey(&self, scope: Scope, whole: &[PoolId]) -> Result<Survey> {
        from_json(&call!(self, survey, SURVEY, Document::of(&(scope, whole))).await?.json)
    }

    pub async fn self_test(&self) -> Result<Vec<Finding>> {
        from_json(&call!(self, try_out, SURVEY, proto::Nothing {}).await?.json)
    }

    /// Lists the stray devices, and releases the one named.
    pub async fn strays(&self, release: Option<&str>) -> Result<Vec<Stray>> {
        let request = proto::StrayRequest { release: release.map(Into::into) };
        from_json(&call!(self, strays, SURVEY, request).await?.json)
    }

    pub async fn repair(&self, id: ImageId, secrets: &HashMap<String, String>) -> Result<Repair> {
        let request = proto::RepairRequest { id: id.to_string(), secrets: secrets.clone() };
        from_json(&call!(self, repair, UNLIMITED, request).await?.json)
    }

    /// Returns an account of what was done.
    pub async fn mend_record(
        &self,
        id: ImageId,
        other: &OtherCopy,
        description: &Description,
    ) -> Result<String> {
        from_json(
            &call!(self, mend_record, CHANGE, Document::of(&(id, other, description))).await?.json,
        )
    }

    pub async fn adopt_stranded(&self, pool: PoolId, id: ImageId) -> Result<()> {
        call!(self, adopt_stranded, CHANGE, about_copy(pool, id, None)).await.map(drop)
    }

    pub async fn undelete(&self, id: ImageId) -> Result<Record> {
        from_json(&call!(self, undelete, CHANGE, about(id)).await?.json)
    }
}
