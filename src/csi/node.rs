use std::sync::Arc;

use tonic::{Request, Status};

use super::proto::node_service_capability::{self as capability, rpc::Type as Rpc};
use super::proto::volume_usage::Unit;
use super::proto::{self, node_server};
use super::render::{self, signed};
use super::{Reply, parse, reply};
use crate::kubernetes::Reach;
use crate::node::{Node, Secrets, Usage};

pub struct NodeService {
    pub node: Arc<Node>,
}

#[tonic::async_trait]
impl node_server::Node for NodeService {
    async fn node_get_capabilities(
        &self,
        _: Request<proto::NodeGetCapabilitiesRequest>,
    ) -> Reply<proto::NodeGetCapabilitiesResponse> {
        let rpcs = [
            Rpc::StageUnstageVolume,
            Rpc::GetVolumeStats,
            Rpc::ExpandVolume,
            Rpc::SingleNodeMultiWriter,
            Rpc::GetVolumeHealth,
            Rpc::GetStorageHealth,
        ];
        let kinds = rpcs
            .into_iter()
            .map(|rpc| capability::Type::Rpc(capability::Rpc { r#type: rpc.into() }));
        let capabilities =
            kinds.map(|kind| proto::NodeServiceCapability { r#type: Some(kind) }).collect();
        reply(proto::NodeGetCapabilitiesResponse { capabilities })
    }

    async fn node_get_info(
        &self,
        _: Request<proto::NodeGetInfoRequest>,
    ) -> Reply<proto::NodeGetInfoResponse> {
        let shared = self.node.settings.pools.iter().filter(|pool| pool.sharing.is_some());
        let mut reaches: Vec<_> = shared.map(|pool| Reach::SharedPool(pool.name.clone())).collect();
        reaches.push(Reach::Node(self.node.id().into()));
        reply(proto::NodeGetInfoResponse {
            node_id: self.node.id().into(),
            max_volumes_per_node: signed(self.node.settings.max_volumes as u64),
            accessible_topology: Some(render::topology(&reaches)),
        })
    }

    async fn node_stage_volume(
        &self,
        request: Request<proto::NodeStageVolumeRequest>,
    ) -> Reply<proto::NodeStageVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let staging = parse::path("staging_target_path", &request.staging_target_path)?;
        let capability = parse::capability(request.volume_capability.as_ref())?.on_node()?;
        self.node
            .stage(id.existing()?, staging, capability, Secrets::read(&request.secrets))
            .await?;
        reply(proto::NodeStageVolumeResponse {})
    }

    async fn node_unstage_volume(
        &self,
        request: Request<proto::NodeUnstageVolumeRequest>,
    ) -> Reply<proto::NodeUnstageVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let staging = parse::path("staging_target_path", &request.staging_target_path)?;
        self.node.unstage(id.existing()?, staging).await?;
        reply(proto::NodeUnstageVolumeResponse {})
    }

    async fn node_publish_volume(
        &self,
        request: Request<proto::NodePublishVolumeRequest>,
    ) -> Reply<proto::NodePublishVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let target = parse::path("target_path", &request.target_path)?;
        let capability = parse::capability(request.volume_capability.as_ref())?.on_node()?;
        if request.staging_target_path.is_empty() {
            return Err(Status::failed_precondition(
                "staging_target_path is required; call NodeStageVolume first",
            ));
        }
        let staging = parse::path("staging_target_path", &request.staging_target_path)?;
        if target.starts_with(&staging) || staging.starts_with(&target) {
            return Err(parse::invalid(
                "target_path and staging_target_path must not lie within one another",
            ));
        }
        self.node.publish(id.existing()?, staging, target, capability, request.readonly).await?;
        reply(proto::NodePublishVolumeResponse {})
    }

    async fn node_unpublish_volume(
        &self,
        request: Request<proto::NodeUnpublishVolumeRequest>,
    ) -> Reply<proto::NodeUnpublishVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let target = parse::path("target_path", &request.target_path)?;
        self.node.unpublish(id.existing()?, target).await?;
        reply(proto::NodeUnpublishVolumeResponse {})
    }

    async fn node_expand_volume(
        &self,
        request: Request<proto::NodeExpandVolumeRequest>,
    ) -> Reply<proto::NodeExpandVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let path = parse::any_path("volume_path", &request.volume_path)?;
        let range = parse::size_range(request.capacity_range)?;
        let size = self.node.expand_mounted(id.existing()?, path, range).await?;
        reply(proto::NodeExpandVolumeResponse { capacity_bytes: signed(range.reported(size)) })
    }

    async fn node_get_volume_health(
        &self,
        request: Request<proto::NodeGetVolumeHealthRequest>,
    ) -> Reply<proto::NodeGetVolumeHealthResponse> {
        let id = parse::volume_id(&request.get_ref().volume_id)?.existing()?;
        reply(proto::NodeGetVolumeHealthResponse {
            volume_health: render::volume_health(id, self.node.volume_health(id).await?),
        })
    }

    async fn node_get_storage_health(
        &self,
        _: Request<proto::NodeGetStorageHealthRequest>,
    ) -> Reply<proto::NodeGetStorageHealthResponse> {
        let backend_health =
            self.node.pool_health().await.into_iter().map(render::pool_health).collect();
        reply(proto::NodeGetStorageHealthResponse { backend_health })
    }

    async fn node_get_volume_stats(
        &self,
        request: Request<proto::NodeGetVolumeStatsRequest>,
    ) -> Reply<proto::NodeGetVolumeStatsResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let path = parse::any_path("volume_path", &request.volume_path)?;
        let entry = |unit: Unit, counts: [u64; 3]| {
            let [total, used, available] = counts.map(signed);
            proto::VolumeUsage { total, used, available, unit: unit.into() }
        };
        let usage = match self.node.usage(id.existing()?, path).await? {
            Usage::Device { size } => vec![entry(Unit::Bytes, [size, 0, 0])],
            Usage::Filesystem { bytes, inodes } => {
                vec![entry(Unit::Bytes, bytes), entry(Unit::Inodes, inodes)]
            }
        };
        reply(proto::NodeGetVolumeStatsResponse { usage })
    }
}
