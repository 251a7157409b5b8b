use tonic::Request;

use super::proto::plugin_capability::{Service, Type, VolumeExpansion, service, volume_expansion};
use super::proto::{self, identity_server::Identity};
use super::{Reply, reply};

pub struct IdentityService;

#[tonic::async_trait]
impl Identity for IdentityService {
    async fn get_plugin_info(
        &self,
        _: Request<proto::GetPluginInfoRequest>,
    ) -> Reply<proto::GetPluginInfoResponse> {
        let name = crate::DRIVER_NAME.into();
        let vendor_version = env!("CARGO_PKG_VERSION").into();
        reply(proto::GetPluginInfoResponse { name, vendor_version, ..Default::default() })
    }

    /// These describe the driver as a whole, so the specification wants them the same in every
    /// role.
    async fn get_plugin_capabilities(
        &self,
        _: Request<proto::GetPluginCapabilitiesRequest>,
    ) -> Reply<proto::GetPluginCapabilitiesResponse> {
        let services = [
            service::Type::ControllerService,
            service::Type::VolumeAccessibilityConstraints,
            service::Type::GroupControllerService,
            service::Type::SnapshotMetadataService,
        ];
        let services = services.map(|kind| Type::Service(Service { r#type: kind.into() }));
        let growth = Type::VolumeExpansion(VolumeExpansion {
            r#type: volume_expansion::Type::Online.into(),
        });
        let all = services
            .into_iter()
            .chain([growth])
            .map(|kind| proto::PluginCapability { r#type: Some(kind) });
        reply(proto::GetPluginCapabilitiesResponse { capabilities: all.collect() })
    }

    /// A sick pool is no reason to restart the driver, so to answer at all is to be ready.
    async fn probe(&self, _: Request<proto::ProbeRequest>) -> Reply<proto::ProbeResponse> {
        reply(proto::ProbeResponse { ready: Some(true) })
    }
}
