//! Group snapshots. No node thaws until every node has its copies, so all were frozen at one
//! instant.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};

use super::registry::Member;
use super::{Controller, Error, Located, Result};
use crate::node::{self, SnapshotSpec};
use crate::peer::{self, GroupPart};
use crate::pool::{Group, GroupId, ImageId, Kind};

impl Controller {
    /// `sources` are distinct. The snapshots come in the order of their sources' ids.
    pub async fn snapshot_group(
        &self,
        name: &str,
        sources: &[ImageId],
        max_freeze: Duration,
    ) -> Result<Vec<Located>> {
        let group = Group {
            id: GroupId::of(name),
            attempt: uuid::Uuid::new_v4().as_u64_pair().1 >> 11,
            members: sources.len() as u64,
        };
        let mut sources = sources.to_vec();
        sources.sort();
        // Named by position, so that the same name with other sources meets this group and is
        // refused.
        let member = |(index, source)| SnapshotSpec {
            group: Some(group),
            ..SnapshotSpec::of(source, format!("{} #{index}", group.id))
        };
        let _lock = self.lock_group(group.id)?;
        let specs = try_join_all(
            sources.into_iter().enumerate().map(member).map(|spec| self.claim_name(spec)),
        )
        .await?;

        let found = try_join_all(specs.iter().map(|spec| self.locator.find(spec.id()))).await?;
        let differs = |(spec, found): (&SnapshotSpec, &Option<Located>)| {
            found.as_ref().is_some_and(|Located { image, .. }| {
                image.source != Some(spec.source)
                    || image.group.map(|theirs| theirs.members) != Some(group.members)
            })
        };
        if specs.iter().zip(&found).any(differs) {
            return Err(node::Error::NameTaken {
                name: name.into(),
                difference: "other source volumes".into(),
            }
            .into());
        }
        let found: Vec<_> = found.into_iter().flatten().collect();
        if is_whole(&found, group.id) {
            return Ok(found);
        }
        // What an attempt left when its controller died belongs to an instant that has passed.
        try_join_all(found.iter().map(|part| self.delete_image(part.image.id))).await?;
        self.take_group(&specs, max_freeze).await
    }

    fn lock_group(&self, id: GroupId) -> Result<impl Drop> {
        struct GroupLock<'a>(&'a Controller, GroupId);
        impl Drop for GroupLock<'_> {
            fn drop(&mut self) {
                self.0.groups_under_way.lock().remove(&self.1);
            }
        }
        let is_free = self.groups_under_way.lock().insert(id);
        is_free.then(|| GroupLock(self, id)).ok_or_else(|| node::Error::Busy(id.to_string()).into())
    }

    async fn take_group(
        &self,
        specs: &[SnapshotSpec],
        max_freeze: Duration,
    ) -> Result<Vec<Located>> {
        // Each pool is a part of its own, so that one which hangs does not hold the locks of
        // another's volumes.
        let mut by_pool = BTreeMap::<_, (Arc<Member>, Vec<_>)>::new();
        for spec in specs {
            let holder = self.locator.locate_holder(spec.source).await?;
            by_pool
                .entry((holder.name(), spec.pool))
                .or_insert_with(|| (holder, Vec::new()))
                .1
                .push(spec.clone());
        }
        let mut parts = Vec::new();
        let both_phases = async {
            for (holder, specs) in by_pool.values() {
                parts.push(GroupPart::begin(&holder.client, specs, max_freeze).await?);
            }
            for _ready_and_then_taken in 0..2 {
                GroupPart::all_reach_next_phase(&mut parts).await?;
                parts.iter().for_each(GroupPart::proceed);
            }
            Ok::<_, peer::Error>(())
        };
        if let Err(error) = both_phases.await {
            join_all(parts.into_iter().map(GroupPart::call_off)).await;
            return Err(error.into());
        }

        let outcomes = join_all(parts.iter_mut().map(GroupPart::next_phase)).await;
        let mut made = Vec::new();
        for ((holder, _), images) in by_pool.values().zip(&outcomes) {
            made.extend(images.iter().flatten().map(|image| holder.located(image.clone())));
        }
        made.sort_by_key(|part| part.image.source);
        // A silent node's part may exist, and its error is the one that makes the caller try again.
        let Some(error) = outcomes
            .into_iter()
            .filter_map(Result::err)
            .max_by_key(|error| matches!(error, peer::Error::Silent { .. }))
        else {
            return Ok(made);
        };
        try_join_all(made.iter().map(|part| self.delete_image(part.image.id))).await?;
        Err(error.into())
    }

    pub async fn group(&self, id: GroupId, members: &[ImageId]) -> Result<Vec<Located>> {
        let found = self.members_of(id, members).await?;
        if is_whole(&found, id) { Ok(found) } else { Err(Error::NoSuchGroup(id)) }
    }

    pub async fn delete_group(&self, id: GroupId, members: &[ImageId]) -> Result<()> {
        let found = self.members_of(id, members).await?;
        try_join_all(found.iter().map(|part| self.remove_snapshot(part.image.id))).await.map(drop)
    }

    /// Those of the group's snapshots that exist. If the caller names none, every pool is searched.
    async fn members_of(&self, id: GroupId, named: &[ImageId]) -> Result<Vec<Located>> {
        let is_member = |part: &Located| part.image.group.is_some_and(|group| group.id == id);
        let mut found: Vec<_> = try_join_all(named.iter().map(|id| self.locator.find(*id)))
            .await?
            .into_iter()
            .flatten()
            .collect();
        if !found.iter().all(|part| {
            is_member(part)
                && part.image.group.is_some_and(|group| group.members == named.len() as u64)
        }) {
            return Err(Error::WrongMembers(id));
        }
        let mut next = named.is_empty().then_some(None);
        while let Some(after) = next {
            let page = self.list(Kind::Snapshot, None, after, None).await?;
            found.extend(page.entries.into_iter().filter(is_member));
            next = page.next.map(Some);
        }
        Ok(found)
    }
}

/// Whether these are all the members, and all of one attempt.
fn is_whole(parts: &[Located], id: GroupId) -> bool {
    let Some(group) = parts.first().and_then(|first| first.image.group) else { return false };
    group.id == id
        && group.members == parts.len() as u64
        && parts.iter().all(|part| part.image.group == Some(group))
}
