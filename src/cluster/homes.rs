//! Finds an image that may have moved from the pool that its id names.
//!
//! The pool that made it never says that it does not exist, only that it is elsewhere. Nodes report the
//! images that have come to them, and when a call goes astray all the same, the pools are searched.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;
use tonic::Code;

use super::members::{GRACE, PATIENCE, gather};
use super::peer::ask;
use super::wire::parse;
use super::{Cluster, Error, Peer, Result, proto};
use crate::pool::{ImageId, PoolId};
use crate::volume::{self, Copy};

impl Peer {
    /// This node's copy of an image, and the pools that it searched.
    pub async fn find_copy(&self, id: ImageId) -> Result<(Option<Copy>, Vec<PoolId>)> {
        let found = self.within(PATIENCE, ask!(self, find_copy, proto::ImageRequest { id: id.to_string() })).await?;
        Ok((
            found.copy.map(TryInto::try_into).transpose()?,
            found.searched.iter().map(|pool| parse(pool)).collect::<Result<_>>()?,
        ))
    }
}

impl Cluster {
    /// Makes a call on a node that has the image. If the first is the wrong one, or a shared pool's silent one, it tries another.
    pub(super) async fn at_home<T, F>(&self, id: ImageId, call: impl Fn(Arc<Peer>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let pool = self.members.pool_of(id);
        let error = match self.locate(pool).await {
            Ok(peer) => match call(peer).await {
                Err(error) => error,
                answer => return answer,
            },
            Err(error) => error,
        };
        call(self.second_guess(id, pool, error).await?).await
    }

    async fn second_guess(&self, id: ImageId, tried: PoolId, error: Error) -> Result<Arc<Peer>> {
        match error {
            Error::Elsewhere(_) if self.members.is_shared(tried) => self.locate_afresh(tried).await,
            Error::Elsewhere(_) => self.trace(id).await,
            Error::Silent { .. } if self.members.all_of_pool(tried).len() > 1 => self.locate(tried).await,
            Error::Silent { .. } | Error::PoolOutOfReach { .. } if !self.whereabouts(id).await?.is_empty() => {
                self.trace(id).await
            }
            error => Err(error),
        }
    }

    /// Nothing moves out of a shared pool, so a node that points elsewhere has lost the pool since its last report.
    async fn locate_afresh(&self, pool: PoolId) -> Result<Arc<Peer>> {
        let peers = self.members.all_of_pool(pool);
        let reports = peers.iter().map(|peer| self.describe(peer, None)).collect();
        gather(reports, |report| report.as_ref().is_ok_and(|report| report.has(pool))).await;
        self.locate(pool).await
    }

    /// The pools that an image is known to have moved to, or to be moving between. None, for most.
    async fn whereabouts(&self, id: ImageId) -> Result<BTreeSet<PoolId>> {
        let mut pools = BTreeSet::from_iter(Some(self.members.pool_of(id)).filter(|pool| *pool != id.pool));
        if let Some(kubernetes) = &self.kubernetes {
            pools.extend(kubernetes.whereabouts(id).await?);
        }
        Ok(pools)
    }

    /// On a pool that is gone for good there is nothing to do, and `outcome` becomes the default.
    /// So it does for an image that exists nowhere.
    pub(super) async fn unless_lost<T: Default>(&self, id: ImageId, outcome: Result<T>) -> Result<T> {
        match self.not_found_if_lost(id, outcome).await {
            Err(error) if error.is(Code::NotFound) => Ok(T::default()),
            outcome => outcome,
        }
    }

    /// Ends the wait for an image whose pool is gone for good. For one that has moved, the search does that.
    pub(super) async fn not_found_if_lost<T>(&self, id: ImageId, outcome: Result<T>) -> Result<T> {
        let is_lost = outcome.as_ref().is_err_and(|error| error.is(Code::Unavailable))
            && self.whereabouts(id).await.is_ok_and(|pools| pools.is_empty())
            && self.is_gone(id.pool).await.unwrap_or(false);
        if !is_lost {
            return outcome;
        }
        let message = format!("{} {id} is gone with its pool, which was retired or whose Node was deleted", id.kind);
        Err(Error::Refused { code: Code::NotFound, message })
    }

    /// Searches for the copy that is present, and finishes a move that had got as far as the handover.
    async fn trace(&self, id: ImageId) -> Result<Arc<Peer>> {
        // If a likely pool is silent, there is no use in asking the rest.
        if let Some(home) = self.search_pools(id, self.whereabouts(id).await?).await? {
            return Ok(home);
        }
        // Twice, since the nodes answer at different instants, and a move may fall between them.
        for _ in 0..2 {
            if let Some(home) = self.search_pools(id, self.all_pools().await?).await? {
                return Ok(home);
            }
        }
        self.forget(id).await;
        Err(volume::Error::NotFound(id).into())
    }

    /// Gives `None` only if each of these pools lacks the image or is gone for good.
    async fn search_pools(&self, id: ImageId, pools: BTreeSet<PoolId>) -> Result<Option<Arc<Peer>>> {
        let look = |pool| async move {
            let look = async {
                let peer = self.locate(pool).await?;
                if peer.shares(pool) {
                    // Nothing moves into a shared pool. Of its own images, only a node's answer can say that one is gone.
                    return if pool == id.pool { Err(Error::PoolOutOfReach { pool, clue: None }) } else { Ok(None) };
                }
                let (copy, searched) = peer.find_copy(id).await?;
                if !searched.contains(&pool) {
                    return Err(Error::PoolOutOfReach { pool, clue: None });
                }
                Ok(copy.filter(|copy| copy.pool == pool).map(|copy| (peer, copy)))
            };
            self.unless_gone(pool, look.await).await
        };
        let answers = join_all(pools.into_iter().map(look)).await;
        let copies = || answers.iter().flatten().flatten();
        if let Some((peer, copy)) = copies().find(|(_, copy)| copy.record.is_present()) {
            self.settle_in(id, copy.pool).await;
            return Ok(Some(Arc::clone(peer)));
        }
        if let Some((source, copy)) = copies().find(|(_, copy)| copy.record.arrival().is_none()) {
            return self.finish_move(source, copy).await.map(Some);
        }
        let filled = copies()
            .find(|(_, copy)| copy.record.may_be_handed_to())
            .and_then(|(_, copy)| Some((copy.pool, copy.record.arrival()?)));
        answers.into_iter().try_for_each(|answer| answer.map(drop))?;
        match filled {
            Some((pool, arrival)) if self.is_gone(arrival.from).await? => Err(Error::Stranded { id, pool }),
            _ => Ok(None),
        }
    }

    /// Deletes the copy that a move left in `pool` when its other end was lost.
    pub(super) async fn delete_stranded(&self, id: ImageId, pool: PoolId) -> Result<()> {
        let peer = self.locate(pool).await?;
        if let Some(copy) = peer.find_copy(id).await?.0 {
            super::moves::discard(&peer, pool, id, copy.record.ticket(), super::moves::Leave::Settled).await?;
        }
        self.forget(id).await;
        Ok(())
    }

    /// Notes that the image is present in this pool.
    pub(super) async fn settle_in(&self, id: ImageId, pool: PoolId) {
        self.members.set_pool_of(id, pool);
        self.changed.notify_one();
        if let Some(kubernetes) = &self.kubernetes
            && let Err(error) =
                kubernetes.note_whereabouts(id, if pool == id.pool { &[] } else { std::slice::from_ref(&pool) }).await
        {
            tracing::warn!(%error, "the note of where an image has moved is behind");
        }
    }

    /// For an image that exists nowhere. What cannot be forgotten now costs a search if it is ever asked for.
    pub(super) async fn forget(&self, id: ImageId) {
        self.settle_in(id, id.pool).await;
        for origin in self.members.all_of_pool(id.pool) {
            let patience = if origin.is_silent() { GRACE } else { PATIENCE };
            _ = origin.within(patience, ask!(origin, forget, proto::ImageRequest { id: id.to_string() })).await;
        }
    }
}
