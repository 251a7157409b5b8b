//! Calls about one existing volume, passed to the node that has its pool.

use std::collections::HashMap;
use std::sync::Arc;

use tonic::Code;

use super::peer::ask;
use super::{Cluster, Error, Located, Peer, Result, proto};
use crate::block::Limits;
use crate::pool::{ImageId, PoolId};
use crate::volume::{Ailment, Manner, Modification, Needs, SizeRange};

impl Cluster {
    pub async fn get(&self, id: ImageId) -> Result<Located> {
        let get = |peer: Arc<Peer>| async move {
            peer.located(ask!(peer, get, proto::ImageRequest { id: id.to_string() }).await?)
        };
        self.not_found_if_lost(id, self.at_home(id, get).await).await
    }

    /// The node that knows a volume best. In a shared pool that is its holder, which alone can freeze it.
    pub(super) async fn locate_holder(&self, id: ImageId) -> Result<Arc<Peer>> {
        let any = self.not_found_if_lost(id, self.locate(self.members.pool_of(id)).await).await?;
        self.nearest(any, id).await
    }

    async fn nearest(&self, any: Arc<Peer>, id: ImageId) -> Result<Arc<Peer>> {
        if !any.shares(id.pool) {
            return Ok(any);
        }
        let holders = self.find(id).await?.map(|found| found.image.holders).unwrap_or_default();
        self.locate_near(id.pool, |peer| holders.contains(&peer.name())).await
    }

    pub async fn delete(&self, id: ImageId) -> Result<()> {
        let mut deleted = self.delete_image(id).await;
        if deleted.as_ref().is_err_and(|error| error.is(Code::FailedPrecondition))
            && self.drop_forgotten_holder(id).await?
        {
            deleted = self.delete_image(id).await;
        }
        self.unless_lost(id, deleted).await?;
        self.withdraw(id.key, id.pool).await;
        Ok(())
    }

    pub(super) async fn delete_image(&self, id: ImageId) -> Result<()> {
        let has_moved = self.members.pool_of(id) != id.pool;
        match self
            .at_home(id, |peer| async move { ask!(peer, delete, proto::ImageRequest { id: id.to_string() }).await })
            .await
        {
            Err(Error::Stranded { pool, .. }) => return self.delete_stranded(id, pool).await,
            deleted => deleted?,
        };
        if has_moved || self.members.pool_of(id) != id.pool {
            self.forget(id).await;
        }
        Ok(())
    }

    /// A volume that was detached while its Node was deleted still has its holder when the disk returns.
    /// This detaches it for real, which a volume in use refuses. Gives whether it did.
    pub(super) async fn drop_forgotten_holder(&self, id: ImageId) -> Result<bool> {
        let Some(kubernetes) = &self.kubernetes else { return Ok(false) };
        let Some(holder) = self.get(id).await?.image.holders.pop() else { return Ok(false) };
        if kubernetes.wants_attached(id, &holder).await? {
            return Ok(false);
        }
        self.detach(id, Some(&holder), Manner::Orderly).await.map(|()| true)
    }

    /// On a pool that is gone for good there is nothing to do, and `outcome` becomes the default.
    pub(super) async fn unless_gone<T: Default>(&self, pool: PoolId, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.is(Code::Unavailable) && self.is_gone(pool).await.unwrap_or(false) => Ok(T::default()),
            outcome => outcome,
        }
    }

    pub async fn expand(&self, id: ImageId, size: SizeRange) -> Result<u64> {
        let expand = |peer| async move {
            let peer = self.nearest(peer, id).await?;
            ask!(peer, expand, proto::ExpandRequest { id: id.to_string(), size: Some(size.into()) }).await
        };
        Ok(self.not_found_if_lost(id, self.at_home(id, expand).await).await?.bytes)
    }

    /// Each node that holds the volume is told, since each has a device of its own.
    pub async fn modify(&self, id: ImageId, changes: Modification) -> Result<()> {
        let request = &proto::ModifyRequest { id: id.to_string(), parameters: changes.merged_into(&HashMap::new()) };
        let modify = |any: Arc<Peer>| async move {
            let before = if any.shares(id.pool) { any.find_copy(id).await?.0 } else { None };
            ask!(any, modify, request.clone()).await?;
            let holders = ask!(any, get, proto::ImageRequest { id: id.to_string() }).await?.holders;
            let mut told = vec![Arc::clone(&any)];
            for node in holders.iter().filter(|node| any.shares(id.pool) && **node != any.name()) {
                let holder = self.node(node).await?;
                match (ask!(holder, modify, request.clone()).await, &before) {
                    // This refusal is final, so the caller takes it that nothing has changed.
                    (Err(error), Some(before)) if error.is(Code::FailedPrecondition) => {
                        return put_back(&told, id, before.record.limits).await.and(Err(error));
                    }
                    (outcome, _) => outcome?,
                };
                told.push(holder);
            }
            Ok(())
        };
        let modified = self.at_home(id, |peer| async move { modify(self.nearest(peer, id).await?).await }).await;
        self.not_found_if_lost(id, modified).await
    }

    /// A volume whose pool cannot be reached is unwell, which is an answer and not an error.
    pub async fn health(&self, id: ImageId) -> Result<Vec<Ailment>> {
        let examine = |peer| async move {
            let peer = self.nearest(peer, id).await?;
            ask!(peer, health, proto::ImageRequest { id: id.to_string() }).await
        };
        match self.at_home(id, examine).await {
            Err(error) if error.is(Code::Unavailable) => Ok(vec![Ailment::out_of_reach(error.to_string())]),
            answer => Ok(answer?.ailments.into_iter().map(Into::into).collect()),
        }
    }

    /// Why the volume cannot be used like this, if it cannot.
    pub async fn objection(
        &self,
        id: ImageId,
        Needs { accesses, shared_pool, sector_size }: Needs,
        parameters: HashMap<String, String>,
    ) -> Result<Option<String>> {
        let accesses = accesses.into_iter().map(Into::into).collect();
        let request = &proto::ValidateRequest { id: id.to_string(), accesses, parameters, shared_pool, sector_size };
        Ok(self.at_home(id, |peer| async move { ask!(peer, validate, request.clone()).await }).await?.objection)
    }
}

/// Gives a volume its old limits again on these nodes.
async fn put_back(peers: &[Arc<Peer>], id: ImageId, limits: Limits) -> Result<()> {
    let Limits { read_iops, write_iops, read_bytes_per_second, write_bytes_per_second } = limits;
    let parameters = [
        ("readIops", read_iops),
        ("writeIops", write_iops),
        ("readBytesPerSecond", read_bytes_per_second),
        ("writeBytesPerSecond", write_bytes_per_second),
    ];
    let parameters = parameters.map(|(key, limit)| (key.into(), limit.to_string())).into();
    let request = proto::ModifyRequest { id: id.to_string(), parameters };
    for peer in peers {
        ask!(peer, modify, request.clone()).await?;
    }
    Ok(())
}
