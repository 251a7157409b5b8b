//! Domain types as CSI messages.

use super::proto;
use super::proto::node_get_storage_health_response::StorageBackendHealth;
use super::proto::volume_content_source::{SnapshotSource, Type as Source, VolumeSource};
use crate::controller::Located;
use crate::kubernetes::Reach;
use crate::node::{Condition, Severity};
use crate::pool::{ImageId, Kind};

pub fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

pub fn topology<'a>(reaches: impl IntoIterator<Item = &'a Reach>) -> proto::Topology {
    proto::Topology { segments: reaches.into_iter().map(Reach::label).collect() }
}

pub fn volume(Located { image, reach }: &Located) -> proto::Volume {
    proto::Volume {
        volume_id: image.id.to_string(),
        capacity_bytes: signed(image.size),
        accessible_topology: vec![topology([reach])],
        content_source: image.source.map(|source| {
            let source = match source.kind {
                Kind::Snapshot => {
                    Source::Snapshot(SnapshotSource { snapshot_id: source.to_string() })
                }
                Kind::Volume => Source::Volume(VolumeSource { volume_id: source.to_string() }),
            };
            proto::VolumeContentSource { r#type: Some(source) }
        }),
        ..Default::default()
    }
}

/// It names no topology, because it can be restored on any node.
pub fn snapshot(Located { image, .. }: &Located) -> proto::Snapshot {
    proto::Snapshot {
        snapshot_id: image.id.to_string(),
        size_bytes: signed(image.restore_size),
        source_volume_id: image.source.map(|id| id.to_string()).unwrap_or_default(),
        creation_time: image.taken_at.map(Into::into),
        // The time is missing only if the record is damaged.
        ready_to_use: image.taken_at.is_some(),
        group_snapshot_id: image.group.map(|group| group.id.to_string()).unwrap_or_default(),
        accessible_topology: Vec::new(),
    }
}

pub fn volume_health(
    id: ImageId,
    conditions: impl IntoIterator<Item = Condition>,
) -> Option<proto::VolumeHealth> {
    let entry = |Condition { severity, reason, message }| {
        let status = match severity {
            Severity::Degraded => proto::VolumeHealthErrorType::Degraded,
            Severity::Inaccessible => proto::VolumeHealthErrorType::Inaccessible,
            Severity::DataLoss => proto::VolumeHealthErrorType::DataLoss,
        };
        proto::volume_health::VolumeHealthEntry { status: status.into(), reason, message }
    };
    Some(proto::VolumeHealth {
        volume_id: id.to_string(),
        health_statuses: conditions.into_iter().map(entry).collect(),
    })
}

pub fn pool_health(Condition { severity, reason, message }: Condition) -> StorageBackendHealth {
    let status = match severity {
        Severity::Degraded => proto::StorageHealthErrorType::StorageDegraded,
        Severity::Inaccessible | Severity::DataLoss => {
            proto::StorageHealthErrorType::StorageUnreachable
        }
    };
    StorageBackendHealth { status: status.into(), reason, message, volume_capability: None }
}
