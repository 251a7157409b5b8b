//! Finds an image that may have moved from the pool that its id names.
//!
//! The pool that made it never says that it does not exist, only that it is elsewhere. Nodes report
//! the images that have come to them, and when a call goes astray all the same, the pools are
//! searched. A search may meet a move that was decided and not finished, so `handover` is here too.

mod handover;
mod questions;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use tonic::Code;

use super::registry::{Member, Registry, gather};
use super::{Error, Result};
use crate::node;
use crate::peer::{self, DiscardMode};
use crate::pool::{ImageId, PoolId};

#[derive(Clone)]
pub struct Locator {
    pub(super) registry: Arc<Registry>,
}

impl Locator {
    pub(super) fn new(registry: Arc<Registry>) -> Self {
        Self { registry }
    }

    /// Makes a call on a node that has the image. If the first is the wrong one, or a shared pool's
    /// silent one, it tries another.
    pub(super) async fn at_home<T, E: Into<Error>, F>(
        &self,
        id: ImageId,
        call: impl Fn(Arc<Member>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, E>>,
    {
        let pool = self.registry.pool_of(id);
        let error = match self.registry.locate(pool).await {
            Ok(member) => match call(member).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error.into(),
            },
            Err(error) => error,
        };
        call(self.second_guess(id, pool, error).await?).await.map_err(Into::into)
    }

    async fn second_guess(&self, id: ImageId, tried: PoolId, error: Error) -> Result<Arc<Member>> {
        match error {
            Error::Peer(peer::Error::Elsewhere(_)) if self.registry.is_shared(tried) => {
                self.locate_afresh(tried).await
            }
            Error::Peer(peer::Error::Elsewhere(_)) => self.trace(id).await,
            Error::Peer(peer::Error::Silent { .. })
                if self.registry.members_with(tried).len() > 1 =>
            {
                self.registry.locate(tried).await
            }
            Error::Peer(peer::Error::Silent { .. }) | Error::PoolOutOfReach { .. }
                if !self.likely_pools(id).await?.is_empty() =>
            {
                self.trace(id).await
            }
            error => Err(error),
        }
    }

    /// Nothing moves out of a shared pool, so a node that points elsewhere has lost the pool since
    /// its last report.
    async fn locate_afresh(&self, pool: PoolId) -> Result<Arc<Member>> {
        let members = self.registry.members_with(pool);
        let reports = members.iter().map(|member| self.registry.describe(member, None)).collect();
        gather(reports, |report| report.as_ref().is_ok_and(|report| report.has(pool))).await;
        self.registry.locate(pool).await
    }

    /// The pools that an image is known to have moved to, or to be moving between. None, for most.
    async fn likely_pools(&self, id: ImageId) -> Result<BTreeSet<PoolId>> {
        let mut pools =
            BTreeSet::from_iter(Some(self.registry.pool_of(id)).filter(|pool| *pool != id.pool));
        if let Some(kubernetes) = &self.registry.kubernetes {
            pools.extend(kubernetes.location(id).await?);
        }
        Ok(pools)
    }

    /// On a pool that is gone for good there is nothing to do, and `outcome` becomes the default.
    /// So it does for an image that exists nowhere.
    pub(super) async fn unless_lost<T: Default>(
        &self,
        id: ImageId,
        outcome: Result<T>,
    ) -> Result<T> {
        match self.not_found_if_lost(id, outcome).await {
            Err(error) if error.is(Code::NotFound) => Ok(T::default()),
            outcome => outcome,
        }
    }

    /// Ends the wait for an image whose pool is gone for good. For one that has moved, the search
    /// does that.
    pub(super) async fn not_found_if_lost<T>(&self, id: ImageId, outcome: Result<T>) -> Result<T> {
        let is_lost = outcome.as_ref().is_err_and(|error| error.is(Code::Unavailable))
            && self.likely_pools(id).await.is_ok_and(|pools| pools.is_empty())
            && self.registry.is_gone(id.pool).await.unwrap_or(false);
        if !is_lost {
            return outcome;
        }
        Err(Error::Lost(id))
    }

    /// Searches for the copy that is present, and finishes a move that had got as far as the
    /// handover.
    async fn trace(&self, id: ImageId) -> Result<Arc<Member>> {
        // If a likely pool is silent, there is no use in asking the rest.
        if let Some(home) = self.search_pools(id, self.likely_pools(id).await?).await? {
            return Ok(home);
        }
        // Twice, since the nodes answer at different instants, and a move may fall between them.
        for _ in 0..2 {
            if let Some(home) = self.search_pools(id, self.registry.all_pools().await?).await? {
                return Ok(home);
            }
        }
        self.forget(id).await;
        Err(node::Error::NotFound(id).into())
    }

    /// Returns `None` only if each of these pools lacks the image or is gone for good.
    async fn search_pools(
        &self,
        id: ImageId,
        pools: BTreeSet<PoolId>,
    ) -> Result<Option<Arc<Member>>> {
        let look = |pool| async move {
            let look = async {
                let member = self.registry.locate(pool).await?;
                if member.has_shared(pool) {
                    // Nothing moves into a shared pool. Of its own images, only a node's answer can
                    // say that one is gone.
                    return if pool == id.pool {
                        Err(Error::PoolOutOfReach { pool, clue: None })
                    } else {
                        Ok(None)
                    };
                }
                let (copy, searched) = member.client.find_copy(id).await?;
                if !searched.contains(&pool) {
                    return Err(Error::PoolOutOfReach { pool, clue: None });
                }
                Ok(copy.filter(|copy| copy.pool == pool).map(|copy| (member, copy)))
            };
            self.registry.unless_gone(pool, look.await).await
        };
        let answers = join_all(pools.into_iter().map(look)).await;
        let copies = || answers.iter().flatten().flatten();
        if let Some((member, copy)) = copies().find(|(_, copy)| copy.record.is_present()) {
            self.settle_in(id, copy.pool).await;
            return Ok(Some(Arc::clone(member)));
        }
        if let Some((source, copy)) = copies().find(|(_, copy)| copy.record.arrival().is_none()) {
            return self.finish_move(source, copy).await.map(Some);
        }
        let filled = copies()
            .find(|(_, copy)| copy.record.may_be_handed_to())
            .and_then(|(_, copy)| Some((copy.pool, copy.record.arrival()?)));
        answers.into_iter().try_for_each(|answer| answer.map(drop))?;
        match filled {
            Some((pool, arrival)) if self.registry.is_gone(arrival.from).await? => {
                Err(Error::Stranded { id, pool })
            }
            _ => Ok(None),
        }
    }

    /// Deletes the copy that a move left in `pool` when its other end was lost.
    pub(super) async fn delete_stranded(&self, id: ImageId, pool: PoolId) -> Result<()> {
        let member = self.registry.locate(pool).await?;
        if let Some(copy) = member.client.find_copy(id).await?.0 {
            member.client.discard(pool, id, copy.record.ticket(), DiscardMode::Settled).await?;
        }
        self.forget(id).await;
        Ok(())
    }

    /// Notes that the image is present in this pool.
    pub(super) async fn settle_in(&self, id: ImageId, pool: PoolId) {
        self.registry.set_pool_of(id, pool);
        self.registry.changed.notify_one();
        if let Some(kubernetes) = &self.registry.kubernetes
            && let Err(error) = kubernetes
                .note_location(id, if pool == id.pool { &[] } else { std::slice::from_ref(&pool) })
                .await
        {
            tracing::warn!(%error, "the note of where an image has moved is behind");
        }
    }

    /// For an image that exists nowhere. What cannot be forgotten now costs a search if it is ever
    /// asked for.
    pub(super) async fn forget(&self, id: ImageId) {
        self.settle_in(id, id.pool).await;
        for origin in self.registry.members_with(id.pool) {
            _ = origin.client.forget(id).await;
        }
    }
}
