use std::sync::Arc;

use tonic::{Request, Status};

use super::proto::controller_service_capability::{self as capability, rpc::Type as Rpc};
use super::proto::{self, controller_server::Controller};
use super::render::{self, signed};
use super::{Reply, parse, reply};
use crate::cluster::Cluster;
use crate::pool::Kind;
use crate::volume::{Mode, SizeRange, VolumeSpec};

/// The key of the device's path in the publish context. It is for people: the node never trusts it.
const DEVICE_PATH: &str = "devicePath";

pub struct ControllerService {
    pub cluster: Arc<Cluster>,
    /// False where nodes attach volumes as they stage them.
    pub attaches: bool,
}

#[tonic::async_trait]
impl Controller for ControllerService {
    async fn controller_get_capabilities(
        &self,
        _: Request<proto::ControllerGetCapabilitiesRequest>,
    ) -> Reply<proto::ControllerGetCapabilitiesResponse> {
        let mut rpcs = vec![
            Rpc::CreateDeleteVolume,
            Rpc::GetVolume,
            Rpc::ListVolumes,
            Rpc::GetCapacity,
            Rpc::ExpandVolume,
            Rpc::SingleNodeMultiWriter,
        ];
        if self.attaches {
            rpcs.extend([Rpc::PublishUnpublishVolume, Rpc::PublishReadonly, Rpc::ListVolumesPublishedNodes]);
        }
        let kinds = rpcs.into_iter().map(|rpc| capability::Type::Rpc(capability::Rpc { r#type: rpc.into() }));
        let capabilities = kinds.map(|kind| proto::ControllerServiceCapability { r#type: Some(kind) }).collect();
        reply(proto::ControllerGetCapabilitiesResponse { capabilities })
    }

    async fn create_volume(&self, request: Request<proto::CreateVolumeRequest>) -> Reply<proto::CreateVolumeResponse> {
        let request = request.get_ref();
        if request.volume_content_source.is_some() {
            return Err(parse::invalid("volume_content_source is not supported by this version"));
        }
        let spec = VolumeSpec {
            name: parse::name(&request.name)?,
            access: parse::common_access(&parse::capabilities(&request.volume_capabilities)?, false)?,
            size: parse::size_range(request.capacity_range)?,
            parameters: parse::parameters(&request.parameters)?,
        };
        parse::no_mutable_parameters(&request.mutable_parameters)?;
        let locality = parse::locality(request.accessibility_requirements.as_ref())?;
        let created = self.cluster.create(&spec, &locality).await?;
        reply(proto::CreateVolumeResponse { volume: Some(render::volume(&created)) })
    }

    async fn delete_volume(&self, request: Request<proto::DeleteVolumeRequest>) -> Reply<proto::DeleteVolumeResponse> {
        if let Some(id) = parse::volume_id(&request.get_ref().volume_id)?.issued() {
            self.cluster.delete(id).await?;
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
        let (access, read_only) = (capability.access(true)?, request.readonly || capability.mode()? == Mode::Readers);
        let device = self.cluster.attach(id.existing()?, node, access, read_only).await?;
        reply(proto::ControllerPublishVolumeResponse { publish_context: [(DEVICE_PATH.into(), device)].into() })
    }

    async fn controller_unpublish_volume(
        &self,
        request: Request<proto::ControllerUnpublishVolumeRequest>,
    ) -> Reply<proto::ControllerUnpublishVolumeResponse> {
        let request = request.get_ref();
        let id = parse::volume_id(&request.volume_id)?;
        let node = (!request.node_id.is_empty()).then(|| parse::node_id(&request.node_id)).transpose()?;
        if let Some(id) = id.issued() {
            self.cluster.detach(id, node).await?;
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
        let size = self.cluster.expand(id.existing()?, range).await?;
        reply(proto::ControllerExpandVolumeResponse { capacity_bytes: signed(size), node_expansion_required: true })
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<proto::ValidateVolumeCapabilitiesRequest>,
    ) -> Reply<proto::ValidateVolumeCapabilitiesResponse> {
        let request = request.into_inner();
        let id = parse::volume_id(&request.volume_id)?;
        let capabilities = parse::capabilities(&request.volume_capabilities)?;
        let parameters = parse::parameters(&request.parameters)?;
        parse::no_mutable_parameters(&request.mutable_parameters)?;

        let accesses: Result<Vec<_>, Status> = capabilities.iter().map(|capability| capability.access(false)).collect();
        let objection = self.cluster.objection(id.existing()?, accesses.as_deref().unwrap_or(&[]), parameters).await?;
        let objection = accesses.err().map(|status| status.message().to_owned()).or(objection);
        let confirmed = objection.is_none().then_some(proto::validate_volume_capabilities_response::Confirmed {
            volume_context: request.volume_context,
            volume_capabilities: request.volume_capabilities,
            parameters: request.parameters,
            mutable_parameters: request.mutable_parameters,
        });
        reply(proto::ValidateVolumeCapabilitiesResponse { confirmed, message: objection.unwrap_or_default() })
    }

    async fn controller_get_volume(
        &self,
        request: Request<proto::ControllerGetVolumeRequest>,
    ) -> Reply<proto::ControllerGetVolumeResponse> {
        let found = self.cluster.get(parse::volume_id(&request.get_ref().volume_id)?.existing()?).await?;
        let volume = Some(render::volume(&found));
        let status = proto::controller_get_volume_response::VolumeStatus { published_node_ids: found.image.holders };
        reply(proto::ControllerGetVolumeResponse { volume, status: Some(status) })
    }

    async fn list_volumes(&self, request: Request<proto::ListVolumesRequest>) -> Reply<proto::ListVolumesResponse> {
        use proto::list_volumes_response::{Entry, VolumeStatus};
        let request = request.get_ref();
        let (after, most) = parse::page(Kind::Volume, &request.starting_token, request.max_entries)?;
        let page = self.cluster.list(after, most).await?;
        let entries = page.entries.into_iter().map(|found| Entry {
            volume: Some(render::volume(&found)),
            status: Some(VolumeStatus { published_node_ids: found.image.holders }),
        });
        let next_token = page.next.map(|id| id.to_string()).unwrap_or_default();
        reply(proto::ListVolumesResponse { entries: entries.collect(), next_token })
    }

    async fn get_capacity(&self, request: Request<proto::GetCapacityRequest>) -> Reply<proto::GetCapacityResponse> {
        let request = request.get_ref();
        let parameters = parse::parameters(&request.parameters)?;
        let capabilities = request.volume_capabilities.iter().map(|given| parse::capability(Some(given)));
        // There is no room for a kind of volume that cannot be made.
        let capacity = match parse::common_access(&capabilities.collect::<Result<Vec<_>, _>>()?, false) {
            Ok(_) => self.cluster.capacity(&parameters, &parse::only_at(request.accessible_topology.as_ref())).await?,
            Err(_) => Default::default(),
        };
        reply(proto::GetCapacityResponse {
            available_capacity: signed(capacity.available),
            maximum_volume_size: Some(signed(capacity.largest_volume)),
            minimum_volume_size: None,
        })
    }
}
