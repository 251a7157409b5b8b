//! Which nodes could take a set of images.

use std::collections::HashMap;
use std::sync::Arc;

use super::Mover;
use crate::controller::Result;
use crate::controller::registry::{Member, Registry};
use crate::peer::NodeReport;
use crate::pool::{ImageId, Provisioning, Room};

/// An image, with what it would need of another node.
#[derive(Clone)]
pub struct Cargo {
    id: ImageId,
    node: String,
    pool: String,
    thick: u64,
    thin: u64,
}

impl Cargo {
    /// Whether the node has the image, or has set room aside for it.
    fn is_on(&self, member: &Member) -> bool {
        let is_arriving = |report: Arc<NodeReport>| {
            report
                .pool(&self.pool)
                .is_some_and(|pool| pool.moved_images.in_transit.contains(&self.id))
        };
        member.name() == self.node || member.report().is_some_and(is_arriving)
    }
}

/// What the nodes have said of their room. Each is asked once.
pub struct Rooms<'a> {
    registry: &'a Registry,
    known: HashMap<(String, String), Option<Room>>,
}

impl Mover {
    pub async fn cargo(&self, id: ImageId) -> Result<Cargo> {
        let (member, copy) = self.locator.present_copy(id).await?;
        let record = &copy.record;
        let thin = if record.layout.provisioning == Provisioning::Thin && !record.is_sealed() {
            record.size
        } else {
            0
        };
        let node = member.name();
        let pool = member.pool_name(copy.pool).unwrap_or_default();
        Ok(Cargo {
            id,
            node,
            pool,
            thick: record.promised_outright().max(copy.allocated.min(record.size)),
            thin,
        })
    }
}

impl<'a> Rooms<'a> {
    pub fn new(registry: &'a Registry) -> Self {
        Self { registry, known: HashMap::new() }
    }

    async fn room(&mut self, member: &Arc<Member>, pool: &str) -> Option<Room> {
        let key = (member.name(), pool.to_owned());
        if !self.known.contains_key(&key) {
            let has_it = member
                .pool_named(pool)
                .is_some_and(|id| member.serves(id) && !member.has_shared(id));
            let report =
                if has_it { self.registry.describe(member, Some(pool)).await.ok() } else { None };
            self.known.insert(key.clone(), report.and_then(|report| report.pool(pool)?.room));
        }
        self.known[&key]
    }

    /// The room that each of a node's pools would have left if it had all of `cargo`, or `None` if
    /// it cannot take it.
    async fn left_on(&mut self, node: &str, cargo: &[Cargo]) -> Option<HashMap<String, Room>> {
        let (member, mut left) = (self.registry.member_of(node)?, HashMap::<String, Room>::new());
        for item in cargo {
            let room = self.room(&member, &item.pool).await?;
            let room = left.entry(item.pool.clone()).or_insert(room);
            if !item.is_on(&member) {
                room.thick = room.thick.checked_sub(item.thick)?;
                room.thin = room.thin.checked_sub(item.thin)?;
            }
        }
        Some(left)
    }

    /// Counts `cargo` against a node from now on.
    pub async fn take(&mut self, node: &str, cargo: &[Cargo]) {
        let left = self.left_on(node, cargo).await.unwrap_or_default();
        self.known.extend(left.into_iter().map(|(pool, room)| ((node.into(), pool), Some(room))));
    }

    /// Those of `nodes` that could take it, best first: the one that has most of it, and then the
    /// one with most room.
    pub async fn takers(&mut self, nodes: Vec<String>, cargo: &[Cargo]) -> Vec<String> {
        let mut takers = Vec::new();
        for node in nodes {
            let (Some(left), Some(member)) =
                (self.left_on(&node, cargo).await, self.registry.member_of(&node))
            else {
                continue;
            };
            let has: u64 =
                cargo.iter().filter(|item| item.is_on(&member)).map(|item| item.thick.max(1)).sum();
            takers.push((has, left.values().map(|room| room.thick).min(), node));
        }
        takers.sort();
        takers.into_iter().rev().map(|(.., node)| node).collect()
    }
}
