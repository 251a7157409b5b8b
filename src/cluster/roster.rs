//! Forms the cluster, and keeps its picture of the nodes fresh.

use std::collections::HashSet;
use std::sync::{Arc, Weak};
use std::time::Duration;

use super::kubernetes::{Kubernetes, Mirror, Plugin, PoolNote};
use super::members::{gather, retirement};
use super::peer::Report;
use super::steward::Steward;
use super::{Cluster, Peer, Result, Tls, network};
use crate::pool::PoolId;
use crate::volume::{Node, PoolReport};

const HEARTBEAT: Duration = Duration::from_secs(15);
const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(2);

impl Cluster {
    /// A cluster of one node, in this process.
    pub async fn of_one(node: Arc<Node>) -> Result<Arc<Self>> {
        let (cluster, peer) = (Self::new(None), Arc::new(Peer::in_process(node)));
        cluster.members.add(&peer);
        cluster.describe(&peer, None).await?;
        Ok(Arc::new(cluster))
    }

    /// A cluster of the nodes at these addresses, whether or not they answer yet.
    pub async fn of_peers(addresses: &[String], tls: &Arc<Tls>) -> Arc<Self> {
        let cluster = Arc::new(Self::new(None));
        for address in HashSet::<&String>::from_iter(addresses) {
            cluster.admit(Peer::new(address.clone(), None, network::channel(address, tls)));
        }
        let peers = cluster.members.all();
        gather(peers.iter().map(|peer| cluster.describe(peer, None)).collect(), |_| true).await;
        cluster
    }

    /// A cluster of the node plugins in this namespace. Waits until Kubernetes has listed them.
    pub async fn in_kubernetes(kubernetes: Kubernetes, tls: Arc<Tls>, has_mobility: bool) -> Result<Arc<Self>> {
        let (mut plugins, kubernetes) = (kubernetes.plugins(), Arc::new(kubernetes));
        let cluster = Arc::new(Self::new(Some(Arc::clone(&kubernetes))));
        _ = plugins.wait_for(Option::is_some).await;
        kubernetes.all_whereabouts().await?.into_iter().for_each(|(id, pool)| cluster.members.set_pool_of(id, pool));
        cluster.follow(&plugins, &tls);
        let follower = Arc::clone(&cluster);
        tokio::spawn(async move {
            while plugins.changed().await.is_ok() {
                follower.follow(&plugins, &tls);
            }
        });
        tokio::spawn(Arc::clone(&cluster).heed_retirements(kubernetes.retired_pools()));
        if has_mobility {
            let steward = Arc::new(Steward::new(Arc::clone(&kubernetes)).await);
            tokio::spawn(Arc::clone(cluster.steward.get_or_init(|| steward)).tend(Arc::clone(&cluster)));
        }
        tokio::spawn(Arc::clone(&cluster).sweep(kubernetes));
        Ok(cluster)
    }

    /// Another replica may retire a pool, and so may an operator who edits the notes.
    async fn heed_retirements(self: Arc<Self>, mut retired: Mirror<HashSet<PoolId>>) {
        while retired.changed().await.is_ok() {
            let pools = retired.borrow().iter().flatten().flat_map(|(_, pools)| pools).copied().collect();
            self.members.set_retired(pools);
        }
    }

    async fn sweep(self: Arc<Self>, kubernetes: Arc<Kubernetes>) {
        loop {
            if let Err(error) = self.finish_replacements().await.and(kubernetes.sweep_placements().await) {
                tracing::warn!(%error, "cannot tidy the notes in Kubernetes");
            }
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    }

    /// A pod's uid tells its plugin from an earlier one at the same address.
    fn follow(self: &Arc<Self>, plugins: &Mirror<Plugin>, tls: &Arc<Tls>) {
        let key = |(uid, plugin): (&String, &Plugin)| (format!("{} {uid}", plugin.address), plugin.clone());
        let plugins: Vec<_> = plugins.borrow().iter().flatten().map(key).collect();
        let known = self.members.keep_only(&plugins.iter().map(|(key, _)| key.clone()).collect());
        for (key, plugin) in plugins.into_iter().filter(|(key, _)| !known.contains(key)) {
            let address = plugin.address.to_string();
            let mut peer = Peer::new(address.clone(), Some(plugin.node), network::channel(&address, tls));
            peer.key = key;
            self.admit(peer);
        }
    }

    fn admit(self: &Arc<Self>, peer: Peer) {
        let peer = Arc::new(peer);
        self.members.add(&peer);
        tokio::spawn(Arc::clone(self).listen_to(Arc::downgrade(&peer)));
    }

    /// Asks a node about its pools now and then, and more often while it is silent, until it is dropped.
    async fn listen_to(self: Arc<Self>, peer: Weak<Peer>) {
        let (mut retry, mut was_answering) = (FIRST_RETRY, None);
        while let Some(peer) = peer.upgrade() {
            let outcome = async { self.describe(&peer, None).await.and(self.note_pools(&peer).await) }.await;
            match &outcome {
                _ if was_answering.replace(outcome.is_ok()) == Some(outcome.is_ok()) => {}
                Ok(()) => tracing::info!(node = peer.name(), address = peer.address, "node answers"),
                Err(error) => tracing::warn!(%error, address = peer.address, "node out of reach"),
            }
            if outcome.is_ok() {
                self.tidy_all(&peer).await;
            }
            let fell_silent = Arc::clone(&peer.fell_silent);
            let is_unsettled = |pool: &PoolReport| {
                pool.is_shared && pool.problem.is_some()
                    || pool.travellers.in_transit.len() > pool.travellers.ahead.len()
            };
            let is_ailing = peer.report().is_some_and(|report| report.pools.iter().any(is_unsettled));
            drop(peer);
            if outcome.is_ok() {
                retry = FIRST_RETRY;
                _ = tokio::time::timeout(if is_ailing { SLOWEST_RETRY } else { HEARTBEAT }, fell_silent.notified())
                    .await;
            }
            tokio::time::sleep(retry).await;
            retry = SLOWEST_RETRY.min(retry * 2);
        }
    }

    /// Strikes out the pools that a node newly reports but that the notes give to another, or to nobody.
    /// A cloned machine brings a copy of its original's pool, and must not take over while that is silent.
    pub(super) async fn vet(&self, peer: &Peer, report: &mut Report) -> Result<()> {
        let is_new = |id: &PoolId| peer.report().is_none_or(|before| !before.has(*id));
        let Some(kubernetes) =
            self.kubernetes.as_ref().filter(|_| report.pools.iter().filter_map(|pool| pool.id).any(|id| is_new(&id)))
        else {
            return Ok(());
        };
        let notes = kubernetes.pool_notes().await?;
        for pool in &mut report.pools {
            let Some(id) = pool.id.filter(is_new) else { continue };
            let problem = match notes.get(&id) {
                Some(PoolNote::Retired) => retirement(id),
                Some(PoolNote::Seen { node, node_uid, .. }) if *node != report.node => {
                    let has_let_go =
                        self.members.of_node(node).and_then(|home| home.report()).is_some_and(|home| !home.has(id));
                    if has_let_go || kubernetes.node_uid(node).await?.as_ref() != Some(node_uid) {
                        continue;
                    }
                    format!(
                        "pool {id} belongs to node {node:?}; if its disk has moved, delete that Node, and if this is a copy, empty it"
                    )
                }
                // An export whose disk is not mounted looks like an empty folder.
                None if pool.is_shared
                    && notes.values().any(|note| *note == PoolNote::Shared { shared: pool.name.clone() }) =>
                {
                    format!(
                        "pool {id} is not the shared pool that has been called {:?} so far; mount that one, or retire it",
                        pool.name
                    )
                }
                _ => continue,
            };
            (pool.id, pool.room, pool.problem) = (None, None, Some(problem));
        }
        Ok(())
    }

    /// Writes down where a node's pools are, and what has moved into them, once for each plugin.
    pub(super) async fn note_pools(&self, peer: &Peer) -> Result<()> {
        let (Some(kubernetes), Some(report)) = (&self.kubernetes, peer.report()) else { return Ok(()) };
        let mut noted = peer.noted.lock().await;
        for (id, pool) in report.pools.iter().filter_map(|pool| Some((pool.id?, pool))) {
            if !noted.contains(&(id, None)) {
                let (name, node) = (pool.name.clone(), report.node.clone());
                let note = match pool.is_shared {
                    true => PoolNote::Shared { shared: name },
                    false => {
                        PoolNote::Seen { name, node_uid: kubernetes.node_uid(&node).await?.unwrap_or_default(), node }
                    }
                };
                kubernetes.note_pool(id, &note).await?;
                noted.insert((id, None));
            }
            noted.retain(|(within, guest)| {
                *within != id || guest.is_none_or(|guest| pool.travellers.guests.contains(&guest))
            });
            for guest in &pool.travellers.guests {
                // A note that is there may be newer than this report.
                if !noted.contains(&(id, Some(*guest))) && kubernetes.whereabouts(*guest).await?.is_empty() {
                    kubernetes.note_whereabouts(*guest, &[id]).await?;
                }
                noted.insert((id, Some(*guest)));
            }
        }
        Ok(())
    }

    /// Whether the wait for a pool that is out of reach is over: its Node was deleted, or it is retired.
    pub(super) async fn is_gone(&self, pool: PoolId) -> Result<bool> {
        let Some(kubernetes) = &self.kubernetes else { return Ok(false) };
        let (node, noted_uid) = match kubernetes.pool_notes().await?.remove(&pool) {
            Some(PoolNote::Seen { node, node_uid, .. }) => (node, node_uid),
            note => return Ok(note == Some(PoolNote::Retired)),
        };
        let Some(uid) = kubernetes.node_uid(&node).await? else { return Ok(true) };
        // A new Node of the same name may have the old disk, so it has to show that it does not.
        let Some(successor) = self.members.of_node(&node).filter(|_| uid != noted_uid) else { return Ok(false) };
        let report = self.describe(&successor, None).await?;
        Ok(report.pools.iter().all(|found| found.id.is_some_and(|id| id != pool)))
    }
}
