use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use tonic::{Request, Status};

use super::parse::{self, GivenId};
use super::proto::{
    self, BlockMetadata, BlockMetadataType, snapshot_metadata_server::SnapshotMetadata,
};
use super::render::signed;
use super::{Reply, reply};
use crate::controller::Controller;
use crate::node::RangeQuery;
use crate::pool::Kind;

const VARIABLE_LENGTH: i32 = BlockMetadataType::VariableLength as i32;

pub struct MetadataService {
    pub controller: Arc<Controller>,
}

type Batches<T> = BoxStream<'static, Result<T, Status>>;

impl MetadataService {
    /// `render` gets the snapshot's size and a batch of ranges.
    async fn stream<T: 'static>(
        &self,
        (base, target): (Option<GivenId<'_>>, GivenId<'_>),
        (starting_offset, max_results): (i64, i32),
        render: fn(i64, Vec<BlockMetadata>) -> T,
    ) -> Reply<Batches<T>> {
        let batch = max_results
            .try_into()
            .map_err(|_| parse::invalid("max_results must not be negative"))?;
        let start = starting_offset
            .try_into()
            .map_err(|_| Status::out_of_range("starting_offset must not be negative"))?;
        let query = RangeQuery {
            base: base.map(|base| base.existing()).transpose()?,
            target: target.existing()?,
            start,
            batch,
        };
        let batches = self.controller.ranges(query).await?.map(move |batch| {
            let (size, ranges) = batch?;
            let block = |range: std::ops::Range<u64>| BlockMetadata {
                byte_offset: signed(range.start),
                size_bytes: signed(range.end - range.start),
            };
            Ok(render(signed(size), ranges.into_iter().map(block).collect()))
        });
        reply(batches.boxed())
    }
}

#[tonic::async_trait]
impl SnapshotMetadata for MetadataService {
    async fn get_metadata_allocated(
        &self,
        request: Request<proto::GetMetadataAllocatedRequest>,
    ) -> Reply<Batches<proto::GetMetadataAllocatedResponse>> {
        let request = request.get_ref();
        let render = |volume_capacity_bytes, block_metadata| proto::GetMetadataAllocatedResponse {
            block_metadata_type: VARIABLE_LENGTH,
            volume_capacity_bytes,
            block_metadata,
        };
        self.stream(
            (None, parse::snapshot_id(&request.snapshot_id)?),
            (request.starting_offset, request.max_results),
            render,
        )
        .await
    }

    async fn get_metadata_delta(
        &self,
        request: Request<proto::GetMetadataDeltaRequest>,
    ) -> Reply<Batches<proto::GetMetadataDeltaResponse>> {
        let request = request.get_ref();
        let base = GivenId::new(Kind::Snapshot, "base_snapshot_id", &request.base_snapshot_id)?;
        let target =
            GivenId::new(Kind::Snapshot, "target_snapshot_id", &request.target_snapshot_id)?;
        let render = |volume_capacity_bytes, block_metadata| proto::GetMetadataDeltaResponse {
            block_metadata_type: VARIABLE_LENGTH,
            volume_capacity_bytes,
            block_metadata,
        };
        self.stream((Some(base), target), (request.starting_offset, request.max_results), render)
            .await
    }
}
