//! Domain types as CSI messages.

use super::proto;
use crate::cluster::{Located, TOPOLOGY_KEY, topology_value};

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
        ..Default::default()
    }
}
