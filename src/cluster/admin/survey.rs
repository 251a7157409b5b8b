//! Asks every node the same question. One that does not answer is part of the result, and no error.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, stream};
use serde::de::DeserializeOwned;

use super::from_json;
use crate::cluster::kubernetes::PoolNote;
use crate::cluster::peer::ask;
use crate::cluster::proto::{Document, Nothing};
use crate::cluster::{Cluster, Peer, Result, Tls};
use crate::volume::{Ailment, Entry, Finding, Level, PoolEntry, Scope, Survey};

const NODES_AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(60);
const RENEW_WITHIN: Duration = Duration::from_secs(14 * 24 * 3600);

impl Cluster {
    pub(super) async fn ask_all<T: DeserializeOwned, F: Future<Output = Result<Document>>>(
        &self,
        question: impl Fn(Arc<Peer>) -> F,
    ) -> Vec<(Arc<Peer>, Result<T>)> {
        let mut peers = self.members.all();
        peers.sort_by_key(|peer| peer.name());
        let mut questions = Vec::new();
        for (answer, peer) in peers.into_iter().map(|peer| (question(Arc::clone(&peer)), peer)) {
            questions.push(async move {
                let answer = peer.within(PATIENCE, answer).await.and_then(|answer| from_json(&answer.json));
                (peer, answer)
            });
        }
        stream::iter(questions).buffered(NODES_AT_ONCE).collect().await
    }

    /// Each image comes once. A pool that is out of reach has an entry with no space.
    pub async fn survey(&self, scope: Scope) -> Survey {
        // One node speaks for all of a shared pool, and the others for what they hold.
        let mut speakers = HashMap::<_, Vec<_>>::new();
        for pool in self.members.pools() {
            if let Some(peer) = self.members.all_of_pool(pool).into_iter().find(|peer| peer.serves(pool)) {
                speakers.entry(peer.key.clone()).or_default().push(pool);
            }
        }
        let question = |peer: Arc<Peer>| {
            let request = Document::of(&(scope, speakers.get(&peer.key).cloned().unwrap_or_default()));
            async move { ask!(peer, survey, request).await }
        };
        let (mut pools, mut listed, mut images) = (Vec::new(), Vec::new(), BTreeMap::<_, Entry>::new());
        for (peer, answer) in self.ask_all(question).await {
            let mut found = answer.unwrap_or_else(|error| silent_pools(&peer, &error.to_string()));
            self.leave_out_strangers(&peer, &mut found).await;
            pools.extend(found.pools);
            listed.extend(found.listed);
            for image in found.images {
                if !images.contains_key(&image.id) || image.node == peer.node() {
                    images.insert(image.id, image);
                }
            }
        }
        pools.extend(self.pools_of_no_node(&pools).await);
        Survey { pools, images: images.into_values().collect(), listed }
    }

    /// A node cannot know that its pool is a clone, or retired.
    async fn leave_out_strangers(&self, peer: &Arc<Peer>, found: &mut Survey) {
        for pool in
            found.pools.iter_mut().filter(|pool| pool.space.is_some() && pool.id.is_some_and(|id| !peer.has(id)))
        {
            let report = self.describe(peer, None).await.ok();
            if let Some(problem) = report.and_then(|report| report.pool(&pool.name)?.problem.clone()) {
                found.listed.retain(|id| Some(*id) != pool.id);
                (pool.id, pool.space, pool.ailment) = (None, None, Some(Ailment::out_of_reach(problem)));
                found.images.retain(|image| image.pool != pool.name);
            }
        }
    }

    /// Those that Kubernetes has a note of, and that no node has owned up to.
    async fn pools_of_no_node(&self, found: &[PoolEntry]) -> Vec<PoolEntry> {
        let Some(kubernetes) = &self.kubernetes else { return Vec::new() };
        let mut missing = Vec::new();
        for (id, note) in kubernetes.pool_notes().await.unwrap_or_default() {
            let (node, name, shared) = match note {
                _ if found.iter().any(|pool| pool.id == Some(id)) => continue,
                _ if self.is_gone(id).await.unwrap_or(false) => continue,
                PoolNote::Seen { node, name, .. } => (node, name, false),
                PoolNote::Shared { shared } => (String::new(), shared, true),
                PoolNote::Retired => continue,
            };
            let problem = format!("no node plugin has it; if it is gone for good, run `bowline retire {id}`");
            let ailment = Some(Ailment::out_of_reach(problem));
            missing.push(PoolEntry { node, name, id: Some(id), shared, ailment, ..PoolEntry::default() });
        }
        missing
    }

    pub(super) async fn doctor(&self, tls: Option<&Tls>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for (peer, answer) in self.ask_all(|peer| async move { ask!(peer, try_out, Nothing {}).await }).await {
            let fix = "see that its plugin runs, that its port is open to the controller, and that both have one CA";
            findings.extend(
                answer.unwrap_or_else(|error| vec![Finding::new(Level::Fault, peer.name(), format!("{error}; {fix}"))]),
            );
        }
        if self.members.all().is_empty() {
            findings.push(Finding::new(
                Level::Fault,
                "controller",
                "no node plugin runs; look at the DaemonSet's events",
            ));
        }
        let Survey { pools, images, .. } = self.survey(Scope::Ailing).await;
        for pool in pools.into_iter().filter(|pool| pool.space.is_none()) {
            let subject = format!("{}/{}", pool.node, pool.name);
            let is_news =
                |found: &Finding| found.level != Level::Fault || ![&subject, &pool.node].contains(&&found.subject);
            if let Some(ailment) = pool.ailment.clone().filter(|_| findings.iter().all(is_news)) {
                findings.push(Finding::new(Level::Fault, subject, ailment.message));
            }
        }
        findings.extend(images.into_iter().filter_map(|image| {
            Some(Finding::new(Level::Fault, image.full_claim().unwrap_or(image.id.to_string()), image.ailment?.message))
        }));
        if let Some(expiry) = tls.and_then(Tls::expiry).filter(|expiry| *expiry < SystemTime::now() + RENEW_WITHIN) {
            let when = humantime::format_rfc3339_seconds(expiry);
            let message = format!("its certificate ends at {when}; delete both TLS Secrets, and run `helm upgrade`");
            findings.push(Finding::new(Level::Fault, "controller", message));
        }
        findings
    }
}

/// The pools that a node had when it last answered.
fn silent_pools(peer: &Peer, why: &str) -> Survey {
    let ailment = Some(Ailment::out_of_reach(why.into()));
    let unknown = PoolEntry { node: peer.name(), ailment, ..PoolEntry::default() };
    let entry = |pool: &crate::volume::PoolReport| PoolEntry {
        name: pool.name.clone(),
        id: pool.id,
        shared: pool.is_shared,
        ..unknown.clone()
    };
    let pools = peer.report().map(|report| report.pools.iter().map(entry).collect());
    Survey { pools: pools.unwrap_or_else(|| vec![unknown]), ..Survey::default() }
}
