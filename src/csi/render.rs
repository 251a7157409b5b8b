//! Domain types as CSI messages.

use super::proto;
use super::proto::volume_content_source::{SnapshotSource, Type as Source, VolumeSource};
use crate::cluster::{Located, TOPOLOGY_KEY, topology_value};
use crate::pool::Kind;

pub fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

pub fn topology(node: &str) -> proto::Topology {
    proto::Topology { segments: [(TOPOLOGY_KEY.into(), topology_value(node))].into() }
}

pub fn volume(Located { image, node }: &Located) -> proto::Volume {
    proto::Volume {
        volume_id: image.id.to_string(),
        capacity_bytes: signed(image.size),
        accessible_topology: vec![topology(node)],
        content_source: image.source.map(|source| {
            let source = match source.kind {
                Kind::Snapshot => Source::Snapshot(SnapshotSource { snapshot_id: source.to_string() }),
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
        size_bytes: signed(image.size),
        source_volume_id: image.source.map(|id| id.to_string()).unwrap_or_default(),
        creation_time: image.taken_at.map(Into::into),
        // The time is missing only if the record is damaged.
        ready_to_use: image.taken_at.is_some(),
        group_snapshot_id: image.group.map(|group| group.id.to_string()).unwrap_or_default(),
        accessible_topology: Vec::new(),
    }
}
