//! Keeps the registry's picture of each node fresh.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::task::JoinHandle;

use crate::controller::moves::Mover;
use crate::controller::registry::Member;
use crate::kubernetes::{Plugin, Watch};
use crate::node::PoolReport;
use crate::peer::{NodeClient, Tls};

const INTERVAL: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);

/// Makes the plugins that Kubernetes lists the registry's members, now and whenever they change.
pub fn follow_plugins(mover: Arc<Mover>, mut plugins: Watch<Plugin>, tls: Arc<Tls>) {
    admit_only(&mover, plugins.all(), &tls);
    tokio::spawn(async move {
        loop {
            plugins.changed().await;
            admit_only(&mover, plugins.all(), &tls);
        }
    });
}

fn admit_only(mover: &Arc<Mover>, plugins: Vec<Plugin>, tls: &Arc<Tls>) {
    let key_of = |plugin: &Plugin| format!("{} {}", plugin.address, plugin.pod_uid);
    let known = mover.registry.keep_only(&plugins.iter().map(key_of).collect());
    for plugin in plugins.iter().filter(|plugin| !known.contains(&key_of(plugin))) {
        let client =
            NodeClient::connect(&plugin.address.to_string(), Some(plugin.node.clone()), tls);
        admit(mover, Member::new(client, Some(key_of(plugin))));
    }
}

/// Adds a node to the registry, and starts its heartbeat.
pub fn admit(mover: &Arc<Mover>, member: Member) {
    let member = mover.registry.add(member);
    tokio::spawn(beat(Arc::clone(mover), Arc::downgrade(&member)));
}

/// Asks a node about its pools now and then, and more often while it is silent, until it is
/// dropped.
async fn beat(mover: Arc<Mover>, member: Weak<Member>) {
    let registry = &mover.registry;
    let mut retry = FIRST_RETRY;
    let mut was_answering = None;
    let mut tidying: Option<JoinHandle<()>> = None;
    while let Some(member) = member.upgrade() {
        let outcome =
            registry.describe(&member, None).await.and(registry.note_pools(&member).await);
        let address = member.client.address();
        match &outcome {
            _ if was_answering.replace(outcome.is_ok()) == Some(outcome.is_ok()) => {}
            Ok(()) => tracing::info!(node = member.name(), address, "node answers"),
            Err(error) => tracing::warn!(%error, address, "node out of reach"),
        }
        // Tidying may wait for a hung pool, and the heartbeat must go on meanwhile.
        if outcome.is_ok() && tidying.as_ref().is_none_or(JoinHandle::is_finished) {
            let mover = Arc::clone(&mover);
            let member = Arc::clone(&member);
            tidying = Some(tokio::spawn(async move { mover.tidy_all(&member).await }));
        }
        let fell_silent = member.client.fell_silent();
        let is_busy = member.report().is_some_and(|report| report.pools.iter().any(is_unsettled));
        drop(member);
        if outcome.is_ok() {
            retry = FIRST_RETRY;
            _ = tokio::time::timeout(
                if is_busy { SLOWEST_RETRY } else { INTERVAL },
                fell_silent.notified(),
            )
            .await;
        }
        tokio::time::sleep(retry).await;
        retry = SLOWEST_RETRY.min(retry * 2);
    }
}

/// Whether the next report of the pool is likely to differ.
fn is_unsettled(pool: &PoolReport) -> bool {
    pool.is_shared && pool.problem.is_some()
        || pool.moved_images.in_transit.len() > pool.moved_images.ahead.len()
}
