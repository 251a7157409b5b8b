use std::sync::Arc;

use tonic::{Request, Status};

use super::proto::controller_service_capability::{self as capability, rpc::Type as Rpc};
use super::proto::{self, controller_server};
use super::render::{self, signed};
use super::{Reply, codes, parse, reply};
use crate::controller::Controller;
use crate::node::{
    Attachment, DetachMode, Mode, Needs, Parameters, SizeRange, SnapshotSpec, VolumeSpec,
};
use crate::pool::{ImageId, Kind};

/// The key of the device's path in the publish context. It is for people: the node never trusts it.
const DEVICE_PATH: &str = "devicePath";

pub struct ControllerService {
    pub controller: Arc<Controller>,
    /// False where nodes attach volumes as they stage them.
    pub attaches: bool,
}

#[tonic::async_trait]
impl controller_server::Controller for ControllerService {
    async fn controller_get_capabilities(
        &self,
        _: Request<proto::ControllerGetCapabilitiesRequest>,
    ) -> Reply<proto::ControllerGetCapabilitiesResponse> {
        let mut rpcs = vec![
            Rpc::CreateDeleteVolume,
            Rpc::GetVolume,
            Rpc::GetVolumeHealth,
            Rpc::ListVolumes,
            Rpc::GetCapacity,
            Rpc::ExpandVolume,
            Rpc::SingleNodeMultiWriter,
            Rpc::CreateDeleteSnapshot,
            Rpc::GetSnapshot,
            Rpc::ListSnapshots,
            Rpc::CloneVolume,
            Rpc::ModifyVolume,
        ];
        if self.attaches {
            rpcs.extend([
                Rpc::PublishUnpublishVolume,
                Rpc::PublishReadonly,
                Rpc::ListVolumesPublishedNodes,
            ]);
        }
        let kinds = rpcs
            .into_iter()
            .map(|rpc| capability::Type::Rpc(capability::Rpc { r#type: rpc.into() }));
        let capabilities =
            kinds.map(|kind| proto::ControllerServiceCapability { r#type: Some(kind) }).collect();
        reply(proto::ControllerGetCapabilitiesResponse { capabilities })
    }

    async fn create_volume(
        &self,
        request: Request<proto::CreateVolumeRequest>,
    ) -> Reply<proto::CreateVolumeResponse> {
        let request = request.get_ref();
        let name = parse::name(&request.name)?;
        let source =
            request.volume_content_source.as_ref().map(parse::content_source).transpose()?;
        let capabilities = parse::capabilities(&request.volume_capabilities)?;
        let only_reads = capabilities
            .iter()
            .all(|capability| capability.mode().is_ok_and(|mode| mode == Mode::Readers));
        let parameters = parse::bounded("parameters", &request.parameters)?;
        let parameters =
            parse::mutable_parameters(&request.mutable_parameters)?.merged_into(parameters);
        let locality = parse::locality(request.accessibility_requirements.as_ref())?;
        let spec = VolumeSpec {
            name,
            access: parse::common_access(&capabilities)?,
            needs_shared_pool: parse::needs_shared_pool(&capabilities, source.is_some()),
            size: parse::size_range(request.capacity_range)?,
            parameters: Parameters::parse(&parameters)?,
            // A claim has one capability for each access mode, all with its class's options.
            mount_flags: capabilities[0].mount_flags().to_vec(),
            is_read_only: only_reads && source.is_some(),
            source: source.map(|source| source.existing()).transpose()?,
        };
        let mut created = self.controller.create(&spec, &locality).await?;
        created.image.size = spec.size.reported(created.image.size);
        reply(proto::CreateVolumeResponse { volume: Some(render::volume(&created)) })
    }

    async fn delete_volume(
        &self,
        request: Request<proto::DeleteVolumeRequest>,
    ) -> Reply<proto::DeleteVolumeResponse> {
        if let Some(id) = parse::volume_id(&request.get_ref().volume_id)?.issued() {
            self.controller.delete(id).await?;
        }
        reply(proto::DeleteVolumeResponse {})
    }

    async fn controller_publish_volume(
        &self,
        request: Request<proto::ControllerPublishVolumeRequest>,
    ) -> Reply<proto::ControllerPublishVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let node = parse::node_id(&request.node_id)?;
        let capability = parse::capability(request.volume_capability.as_ref())?;
        let access = capability.access()?;
        let read_only = request.readonly || capability.mode()? == Mode::Readers;
        let wanted = Attachment { access, read_only, multi_node: capability.is_multi_node() };
        let device = self.controller.attach(id.existing()?, node, wanted).await?;
        reply(proto::ControllerPublishVolumeResponse {
            publish_context: [(DEVICE_PATH.into(), device)].into(),
        })
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<proto::ControllerUnpublishVolumeRequest>,
    ) -> Reply<proto::ControllerUnpublishVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let node =
            (!request.node_id.is_empty()).then(|| parse::node_id(&request.node_id)).transpose()?;
        if let Some(id) = id.issued() {
            self.controller.detach(id, node, DetachMode::Insisting).await?;
        }
        reply(proto::ControllerUnpublishVolumeResponse {})
    }

    async fn controller_expand_volume(
        &self,
        request: Request<proto::ControllerExpandVolumeRequest>,
    ) -> Reply<proto::ControllerExpandVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let range = parse::size_range(request.capacity_range)?;
        parse::required("capacity_range", (range != SizeRange::default()).then_some(()))?;
        let size =
            self.controller.expand(id.existing()?, range).await.map_err(codes::of_expansion)?;
        reply(proto::ControllerExpandVolumeResponse {
            capacity_bytes: signed(range.reported(size)),
            node_expansion_required: true,
        })
    }

    async fn controller_modify_volume(
        &self,
        request: Request<proto::ControllerModifyVolumeRequest>,
    ) -> Reply<proto::ControllerModifyVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let changes = parse::mutable_parameters(&request.mutable_parameters)?;
        self.controller.modify(id.existing()?, changes).await.map_err(codes::of_modification)?;
        reply(proto::ControllerModifyVolumeResponse {})
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<proto::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<proto::ValidateVolumeCapabilitiesResponse> {
        let request = request.into_inner();
        let id = parse::volume_id(&request.volume_id)?;
        let capabilities = parse::capabilities(&request.volume_capabilities)?;
        let parameters = parse::parameters(&request.parameters)?;
        parse::mutable_parameters(&request.mutable_parameters)?;

        let accesses: Result<Vec<_>, Status> =
            capabilities.iter().map(parse::GivenCapability::access).collect();
        let shared_pool = parse::needs_shared_pool(&capabilities, true);
        let needs = Needs {
            accesses: accesses.clone().unwrap_or_default(),
            shared_pool,
            sector_size: None,
        };
        let objection =
            self.controller.locator.objection(id.existing()?, &needs, &parameters.given).await?;
        let objection = accesses.err().map(|status| status.message().to_owned()).or(objection);
        let confirmed = objection.is_none().then_some(
            proto::validate_volume_capabilities_response::Confirmed {
                volume_context: request.volume_context,
                volume_capabilities: request.volume_capabilities,
                parameters: request.parameters,
                mutable_parameters: request.mutable_parameters,
            },
        );
        reply(proto::ValidateVolumeCapabilitiesResponse {
            confirmed,
            message: objection.unwrap_or_default(),
        })
    }

    async fn controller_get_volume(
        &self,
        request: Request<proto::ControllerGetVolumeRequest>,
    ) -> Reply<proto::ControllerGetVolumeResponse> {
        let found = self
            .controller
            .locator
            .get(parse::volume_id(&request.get_ref().volume_id)?.existing()?)
            .await?;
        let volume = Some(render::volume(&found));
        let status = proto::controller_get_volume_response::VolumeStatus {
            published_node_ids: found.image.holders,
        };
        reply(proto::ControllerGetVolumeResponse { volume, status: Some(status) })
    }

    async fn controller_get_volume_health(
        &self,
        request: Request<proto::ControllerGetVolumeHealthRequest>,
    ) -> Reply<proto::ControllerGetVolumeHealthResponse> {
        let id = parse::volume_id(&request.get_ref().volume_id)?.existing()?;
        reply(proto::ControllerGetVolumeHealthResponse {
            volume_health: render::volume_health(id, self.controller.locator.health(id).await?),
        })
    }

    async fn list_volumes(
        &self,
        request: Request<proto::ListVolumesRequest>,
    ) -> Reply<proto::ListVolumesResponse> {
        use proto::list_volumes_response::{Entry, VolumeStatus};
        let request = request.get_ref();
        let (after, most) =
            parse::page(Kind::Volume, &request.starting_token, request.max_entries)?;
        let page = self.controller.list(Kind::Volume, None, after, most).await?;
        let entries = page.entries.into_iter().map(|found| Entry {
            volume: Some(render::volume(&found)),
            status: Some(VolumeStatus { published_node_ids: found.image.holders }),
        });
        let next_token = page.next.map(|id| id.to_string()).unwrap_or_default();
        reply(proto::ListVolumesResponse { entries: entries.collect(), next_token })
    }

    async fn get_capacity(
        &self,
        request: Request<proto::GetCapacityRequest>,
    ) -> Reply<proto::GetCapacityResponse> {
        let request = request.get_ref();
        let parameters = parse::parameters(&request.parameters)?;
        let capabilities =
            request.volume_capabilities.iter().map(|given| parse::capability(Some(given)));
        let capabilities = capabilities.collect::<Result<Vec<_>, _>>()?;
        let only_shared = parse::needs_shared_pool(&capabilities, false);
        let locality = parse::only_at(request.accessible_topology.as_ref());
        // There is no room for a kind of volume that cannot be made.
        let capacity = match parse::common_access(&capabilities) {
            Ok(_) => self.controller.capacity(&parameters, only_shared, &locality).await?,
            Err(_) => Default::default(),
        };
        reply(proto::GetCapacityResponse {
            available_capacity: signed(capacity.available),
            maximum_volume_size: Some(signed(capacity.largest_volume)),
            minimum_volume_size: None,
        })
    }

    async fn create_snapshot(
        &self,
        request: Request<proto::CreateSnapshotRequest>,
    ) -> Reply<proto::CreateSnapshotResponse> {
        let request = request.get_ref();
        let name = parse::name(&request.name)?;
        let source =
            parse::GivenId::new(Kind::Volume, "source_volume_id", &request.source_volume_id)?;
        let max_freeze = parse::max_freeze(&request.parameters)?;
        let taken = self
            .controller
            .snapshot(SnapshotSpec::of(source.existing()?, name), max_freeze)
            .await
            .map_err(codes::of_snapshot)?;
        reply(proto::CreateSnapshotResponse { snapshot: Some(render::snapshot(&taken)) })
    }

    async fn delete_snapshot(
        &self,
        request: Request<proto::DeleteSnapshotRequest>,
    ) -> Reply<proto::DeleteSnapshotResponse> {
        if let Some(id) = parse::snapshot_id(&request.get_ref().snapshot_id)?.issued() {
            self.controller.delete_snapshot(id).await?;
        }
        reply(proto::DeleteSnapshotResponse {})
    }

    async fn get_snapshot(
        &self,
        request: Request<proto::GetSnapshotRequest>,
    ) -> Reply<proto::GetSnapshotResponse> {
        let found = self
            .controller
            .locator
            .get(parse::snapshot_id(&request.get_ref().snapshot_id)?.existing()?)
            .await?;
        reply(proto::GetSnapshotResponse { snapshot: Some(render::snapshot(&found)) })
    }

    async fn list_snapshots(
        &self,
        request: Request<proto::ListSnapshotsRequest>,
    ) -> Reply<proto::ListSnapshotsResponse> {
        let request = request.get_ref();
        let (after, most) =
            parse::page(Kind::Snapshot, &request.starting_token, request.max_entries)?;
        // The outer option is whether the filter is given, and the inner whether anything could
        // match it.
        let filter = |kind, text: &str| (!text.is_empty()).then(|| ImageId::parse(kind, text));
        let (mut found, next) = match (
            filter(Kind::Snapshot, &request.snapshot_id),
            filter(Kind::Volume, &request.source_volume_id),
        ) {
            (Some(None), _) | (_, Some(None)) => (Vec::new(), None),
            (Some(Some(id)), _) => (Vec::from_iter(self.controller.locator.find(id).await?), None),
            (None, source) => self
                .controller
                .list(Kind::Snapshot, source.flatten(), after, most)
                .await
                .map(|page| (page.entries, page.next))?,
        };
        found.retain(|found| {
            filter(Kind::Volume, &request.source_volume_id)
                .is_none_or(|source| source == found.image.source)
        });
        let entries = found.iter().map(|found| proto::list_snapshots_response::Entry {
            snapshot: Some(render::snapshot(found)),
        });
        let next_token = next.map(|id| id.to_string()).unwrap_or_default();
        reply(proto::ListSnapshotsResponse { entries: entries.collect(), next_token })
    }
}
