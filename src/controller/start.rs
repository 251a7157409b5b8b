//! The three ways to start a controller: beside its one node, with a list of nodes, or in
//! Kubernetes.

use std::collections::HashSet;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use super::attach::MOST_HELD_ATTACHES;
use super::reconcile::{self, HealthSettings, Mobility};
use super::registry::{Member, gather};
use super::{Controller, Locator, Mover, NameClaims, Registry, Result};
use crate::kubernetes::Kubernetes;
use crate::node::Node;
use crate::peer::{self, NodeClient, Tls};

pub struct KubernetesSettings {
    /// Whether volumes may follow their pods.
    pub has_mobility: bool,
    pub health: HealthSettings,
}

/// `stopping` ends the calls that only wait for nodes to copy data.
impl Controller {
    fn new(kubernetes: Option<Kubernetes>, stopping: CancellationToken) -> Self {
        let registry = Arc::new(Registry::new(kubernetes));
        let locator = Locator::new(Arc::clone(&registry));
        Self {
            mover: Arc::new(Mover::new(locator.clone(), stopping)),
            names: NameClaims::new(locator.clone()),
            registry,
            locator,
            mobility: None,
            held_attaches: Semaphore::new(MOST_HELD_ATTACHES),
            groups_under_way: Default::default(),
        }
    }

    /// For one node, in this process.
    pub async fn of_one(node: Arc<Node>) -> Result<Arc<Self>> {
        // The node ends its own copies when the process stops.
        let controller = Self::new(None, CancellationToken::new());
        let member = controller.registry.add(Member::new(peer::in_process(node), None));
        controller.registry.describe(&member, None).await?;
        Ok(Arc::new(controller))
    }

    /// For the nodes at these addresses, whether or not they answer yet.
    pub async fn of_peers(
        addresses: &[String],
        tls: &Arc<Tls>,
        stopping: CancellationToken,
    ) -> Arc<Self> {
        let controller = Self::new(None, stopping);
        for address in HashSet::<&String>::from_iter(addresses) {
            reconcile::admit(
                &controller.mover,
                Member::new(NodeClient::connect(address, None, tls), None),
            );
        }
        let members = controller.registry.members();
        gather(
            members.iter().map(|member| controller.registry.describe(member, None)).collect(),
            |_| true,
        )
        .await;
        Arc::new(controller)
    }

    /// For the node plugins in this namespace. Waits until Kubernetes has listed them.
    pub async fn in_kubernetes(
        kubernetes: Kubernetes,
        tls: Arc<Tls>,
        settings: KubernetesSettings,
        stopping: CancellationToken,
    ) -> Result<Arc<Self>> {
        let mut controller = Self::new(Some(kubernetes.clone()), stopping);
        let plugins = kubernetes.watch_plugins().await;
        for (id, pool) in kubernetes.all_locations().await? {
            controller.registry.set_pool_of(id, pool);
        }
        let mover = &controller.mover;
        reconcile::follow_plugins(Arc::clone(mover), plugins, tls);
        tokio::spawn(reconcile::follow_retirements(
            Arc::clone(&controller.registry),
            kubernetes.clone(),
        ));
        if settings.has_mobility {
            controller.mobility =
                Some(Mobility::start(kubernetes.clone(), Arc::clone(mover)).await);
        }
        tokio::spawn(reconcile::sweep_notes(Arc::clone(mover), kubernetes.clone()));
        tokio::spawn(reconcile::report_health(
            controller.locator.clone(),
            kubernetes,
            settings.health,
        ));
        Ok(Arc::new(controller))
    }
}
