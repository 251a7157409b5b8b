//! Asks every node the same question. One that does not answer is part of the result, and no error.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures::{StreamExt, stream};

use super::{Member, Registry};
use crate::kubernetes::notes::PoolNote;
use crate::node::{Condition, Entry, PoolEntry, Scope, Survey};
use crate::peer;

const NODES_AT_ONCE: usize = 32;

impl Registry {
    /// The answers are in the order of the nodes' names.
    pub async fn ask_all<T, F: Future<Output = peer::Result<T>>>(
        &self,
        question: impl Fn(Arc<Member>) -> F,
    ) -> Vec<(Arc<Member>, peer::Result<T>)> {
        let mut members = self.members();
        members.sort_by_key(|member| member.name());
        let mut questions = Vec::new();
        for member in members {
            let answer = question(Arc::clone(&member));
            questions.push(async move { (member, answer.await) });
        }
        stream::iter(questions).buffered(NODES_AT_ONCE).collect().await
    }

    /// Each image comes once. A pool that is out of reach has an entry with no space.
    pub async fn survey(&self, scope: Scope) -> Survey {
        // One node speaks for all of a shared pool, and the others for what they hold.
        let mut speakers = HashMap::<_, Vec<_>>::new();
        for pool in self.pools() {
            if let Some(member) =
                self.members_with(pool).into_iter().find(|member| member.serves(pool))
            {
                speakers.entry(member.key.clone()).or_default().push(pool);
            }
        }
        let question = |member: Arc<Member>| {
            let whole = speakers.get(&member.key).cloned().unwrap_or_default();
            async move { member.client.survey(scope, &whole).await }
        };
        let (mut pools, mut listed, mut images) =
            (Vec::new(), Vec::new(), BTreeMap::<_, Entry>::new());
        for (member, answer) in self.ask_all(question).await {
            let mut found =
                answer.unwrap_or_else(|error| silent_pools(&member, &error.to_string()));
            self.leave_out_strangers(&member, &mut found).await;
            pools.extend(found.pools);
            listed.extend(found.listed);
            for image in found.images {
                if !images.contains_key(&image.id) || image.node == member.client.node_id() {
                    images.insert(image.id, image);
                }
            }
        }
        pools.extend(self.pools_of_no_node(&pools).await);
        Survey { pools, images: images.into_values().collect(), listed }
    }

    /// A node cannot know that its pool is a clone, or retired.
    async fn leave_out_strangers(&self, member: &Arc<Member>, found: &mut Survey) {
        for pool in found
            .pools
            .iter_mut()
            .filter(|pool| pool.space.is_some() && pool.id.is_some_and(|id| !member.has(id)))
        {
            let report = self.describe(member, None).await.ok();
            if let Some(problem) =
                report.and_then(|report| report.pool(&pool.name)?.problem.clone())
            {
                found.listed.retain(|id| Some(*id) != pool.id);
                pool.id = None;
                pool.space = None;
                pool.condition = Some(Condition::out_of_reach(problem));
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
            let problem =
                format!("no node plugin has it; if it is gone for good, run `bowline retire {id}`");
            let condition = Some(Condition::out_of_reach(problem));
            missing.push(PoolEntry {
                node,
                name,
                id: Some(id),
                shared,
                condition,
                ..PoolEntry::default()
            });
        }
        missing
    }
}

/// The pools that a node had when it last answered.
fn silent_pools(member: &Member, why: &str) -> Survey {
    let condition = Some(Condition::out_of_reach(why.into()));
    let unknown = PoolEntry { node: member.name(), condition, ..PoolEntry::default() };
    let entry = |pool: &crate::node::PoolReport| PoolEntry {
        name: pool.name.clone(),
        id: pool.id,
        shared: pool.is_shared,
        ..unknown.clone()
    };
    let pools = member.report().map(|report| report.pools.iter().map(entry).collect());
    Survey { pools: pools.unwrap_or_else(|| vec![unknown]), ..Survey::default() }
}
