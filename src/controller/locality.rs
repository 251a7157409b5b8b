//! Where a request allows a new volume to go.

use std::sync::Arc;

use super::registry::{Member, Registry};
use crate::kubernetes::topology_value;

/// As values of the topology key.
#[derive(Clone, Debug, Default)]
pub struct Locality {
    /// Only here, if given: the pod is bound to this node, so another would be of no use.
    pub preferred: Option<String>,
    /// Anywhere, if `None`.
    pub allowed: Option<Vec<String>>,
}

impl Locality {
    pub(super) fn wants(&self, node: &str) -> bool {
        self.preferred
            .as_ref()
            .map_or_else(|| self.allows(node), |preferred| *preferred == topology_value(node))
    }

    pub(super) fn allows(&self, node: &str) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.contains(&topology_value(node)))
    }

    /// The nodes that it wants. One that has not yet told its name may be among them.
    pub(super) fn candidates(&self, registry: &Registry) -> Vec<Arc<Member>> {
        let (mut named, nameless): (Vec<_>, Vec<_>) =
            registry.members().into_iter().partition(|member| member.client.node_id().is_some());
        named.retain(|member| self.wants(&member.name()));
        if self.preferred.is_none() || named.is_empty() {
            named.extend(nameless);
        }
        named
    }
}
