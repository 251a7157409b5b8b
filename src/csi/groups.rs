use std::collections::BTreeSet;
use std::sync::Arc;

use tonic::{Request, Status};
use tracing::Instrument;

use super::parse::{self, GivenId};
use super::proto::group_controller_service_capability::{self as capability, rpc::Type as Rpc};
use super::proto::{self, group_controller_server::GroupController};
use super::{Reply, codes, render, reply};
use crate::controller::{Controller, Located};
use crate::pool::{GroupId, ImageId, Kind};

const MOST_MEMBERS: usize = 100;

pub struct GroupService {
    pub controller: Arc<Controller>,
}

fn distinct<'a>(kind: Kind, field: &str, given: &'a [String]) -> Result<Vec<GivenId<'a>>, Status> {
    if given.len() > MOST_MEMBERS || BTreeSet::from_iter(given).len() < given.len() {
        return Err(parse::invalid(format!(
            "{field} must be at most {MOST_MEMBERS} different ids"
        )));
    }
    given.iter().map(|id| GivenId::new(kind, field, id)).collect()
}

/// Returns `None` for a group that Bowline could not have made.
fn group_and_members(
    id: &str,
    members: &[String],
) -> Result<Option<(GroupId, Vec<ImageId>)>, Status> {
    let id = parse::group_id(id)?;
    let members = distinct(Kind::Snapshot, "snapshot_ids", members)?;
    let Some(id) = id else { return Ok(None) };
    let members = members.iter().map(GivenId::issued).collect::<Option<_>>();
    Ok(Some((id, members.ok_or(crate::controller::Error::WrongMembers(id))?)))
}

fn render_group(id: GroupId, members: &[Located]) -> Option<proto::VolumeGroupSnapshot> {
    Some(proto::VolumeGroupSnapshot {
        group_snapshot_id: id.to_string(),
        snapshots: members.iter().map(render::snapshot).collect(),
        creation_time: members
            .iter()
            .filter_map(|member| member.image.taken_at)
            .max()
            .map(Into::into),
        ready_to_use: true,
    })
}

#[tonic::async_trait]
impl GroupController for GroupService {
    async fn group_controller_get_capabilities(
        &self,
        _: Request<proto::GroupControllerGetCapabilitiesRequest>,
    ) -> Reply<proto::GroupControllerGetCapabilitiesResponse> {
        let kind = capability::Type::Rpc(capability::Rpc {
            r#type: Rpc::CreateDeleteGetVolumeGroupSnapshot.into(),
        });
        let capabilities = vec![proto::GroupControllerServiceCapability { r#type: Some(kind) }];
        reply(proto::GroupControllerGetCapabilitiesResponse { capabilities })
    }

    async fn create_volume_group_snapshot(
        &self,
        request: Request<proto::CreateVolumeGroupSnapshotRequest>,
    ) -> Reply<proto::CreateVolumeGroupSnapshotResponse> {
        let request = request.get_ref();
        let name = parse::name(&request.name)?;
        let sources = distinct(Kind::Volume, "source_volume_ids", &request.source_volume_ids)?;
        parse::required("source_volume_ids", sources.first())?;
        let max_freeze = parse::max_freeze(&request.parameters)?;
        let sources = sources.iter().map(GivenId::existing).collect::<Result<Vec<_>, _>>()?;
        // It goes on if the caller gives up. Otherwise a long copy would start again at each retry.
        let controller = Arc::clone(&self.controller);
        let own_name = name.clone();
        let work = tokio::spawn(
            async move { controller.snapshot_group(&own_name, &sources, max_freeze).await }
                .in_current_span(),
        );
        let members = work
            .await
            .map_err(|error| Status::internal(error.to_string()))?
            .map_err(codes::of_snapshot)?;
        reply(proto::CreateVolumeGroupSnapshotResponse {
            group_snapshot: render_group(GroupId::of(&name), &members),
        })
    }

    async fn delete_volume_group_snapshot(
        &self,
        request: Request<proto::DeleteVolumeGroupSnapshotRequest>,
    ) -> Reply<proto::DeleteVolumeGroupSnapshotResponse> {
        let request = request.get_ref();
        if let Some((id, members)) =
            group_and_members(&request.group_snapshot_id, &request.snapshot_ids)?
        {
            self.controller.delete_group(id, &members).await?;
        }
        reply(proto::DeleteVolumeGroupSnapshotResponse {})
    }

    async fn get_volume_group_snapshot(
        &self,
        request: Request<proto::GetVolumeGroupSnapshotRequest>,
    ) -> Reply<proto::GetVolumeGroupSnapshotResponse> {
        let request = request.get_ref();
        let (id, members) = group_and_members(&request.group_snapshot_id, &request.snapshot_ids)?
            .ok_or_else(|| {
            Status::not_found(format!(
                "group snapshot {:?} does not exist",
                request.group_snapshot_id
            ))
        })?;
        reply(proto::GetVolumeGroupSnapshotResponse {
            group_snapshot: render_group(id, &self.controller.group(id, &members).await?),
        })
    }
}
