//! Calls about one existing volume, passed to the node that has its pool.

use std::collections::HashMap;

use tonic::Code;

use super::peer::ask;
use super::{Cluster, Error, Located, Result, proto};
use crate::pool::{ImageId, PoolId};
use crate::volume::{self, Access, Ailment, SizeRange};

impl Cluster {
    pub async fn get(&self, id: ImageId) -> Result<Located> {
        let peer = self.locate(id.pool).await?;
        let image = ask!(peer, get, proto::ImageRequest { id: id.to_string() }).await?;
        Ok(Located { image: image.try_into()?, node: peer.name() })
    }

    pub async fn delete(&self, id: ImageId) -> Result<()> {
        let mut deleted = self.delete_image(id).await;
        if deleted.as_ref().is_err_and(|error| error.is(Code::FailedPrecondition))
            && self.drop_forgotten_holder(id).await?
        {
            deleted = self.delete_image(id).await;
        }
        self.unless_gone(id.pool, deleted).await?;
        self.withdraw(id.key, id.pool).await;
        Ok(())
    }

    pub(super) async fn delete_image(&self, id: ImageId) -> Result<()> {
        let peer = self.locate(id.pool).await?;
        ask!(peer, delete, proto::ImageRequest { id: id.to_string() }).await.map(drop)
    }

    /// A volume that was detached while its Node was deleted still has its holder when the disk returns.
    /// This detaches it for real, which a volume in use refuses. Gives whether it did.
    async fn drop_forgotten_holder(&self, id: ImageId) -> Result<bool> {
        let Some(kubernetes) = &self.kubernetes else { return Ok(false) };
        let Some(holder) = self.get(id).await?.image.holders.pop() else { return Ok(false) };
        if kubernetes.wants_attached(id, &holder).await? {
            return Ok(false);
        }
        self.detach(id, Some(&holder)).await.map(|()| true)
    }

    /// On a pool that is gone for good there is nothing to do, and `outcome` becomes the default.
    pub(super) async fn unless_gone<T: Default>(&self, pool: PoolId, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(error) if error.is(Code::Unavailable) && self.is_gone(pool).await.unwrap_or(false) => Ok(T::default()),
            outcome => outcome,
        }
    }

    /// Gives the device's path on `node`.
    pub async fn attach(&self, id: ImageId, node: &str, access: Access, read_only: bool) -> Result<String> {
        let peer = self.locate(id.pool).await?;
        if peer.name() != node {
            return Err(self.why_not_on(id, node).await?);
        }
        let request =
            proto::AttachRequest { id: id.to_string(), node: node.into(), access: Some(access.into()), read_only };
        Ok(ask!(peer, attach, request).await?.device)
    }

    async fn why_not_on(&self, id: ImageId, node: &str) -> Result<Error> {
        let Located { image, node: home } = self.get(id).await?;
        if !self.may_have_node(node).await {
            return Ok(Error::NoSuchNode(node.into()));
        }
        Ok(match image.holders.into_iter().find(|holder| *holder == home) {
            Some(holder) => volume::Error::AttachedTo(holder).into(),
            None => Error::Pinned { home, wanted: node.into() },
        })
    }

    pub async fn detach(&self, id: ImageId, node: Option<&str>) -> Result<()> {
        let request = proto::DetachRequest { id: id.to_string(), node: node.map(Into::into) };
        let detached = async {
            let peer = self.locate(id.pool).await?;
            ask!(peer, detach, request).await.map(drop)
        };
        self.unless_gone(id.pool, detached.await).await
    }

    pub async fn expand(&self, id: ImageId, size: SizeRange) -> Result<u64> {
        let peer = self.locate(id.pool).await?;
        Ok(ask!(peer, expand, proto::ExpandRequest { id: id.to_string(), size: Some(size.into()) }).await?.bytes)
    }

    /// A volume whose pool cannot be reached is unwell, which is an answer and not an error.
    pub async fn health(&self, id: ImageId) -> Result<Vec<Ailment>> {
        let asked = async {
            let peer = self.locate(id.pool).await?;
            ask!(peer, health, proto::ImageRequest { id: id.to_string() }).await
        };
        match asked.await {
            Err(error) if error.is(Code::Unavailable) => Ok(vec![Ailment::out_of_reach(error.to_string())]),
            answer => Ok(answer?.ailments.into_iter().map(Into::into).collect()),
        }
    }

    /// Why the volume cannot be used like this, if it cannot.
    pub async fn objection(
        &self,
        id: ImageId,
        accesses: &[Access],
        parameters: HashMap<String, String>,
    ) -> Result<Option<String>> {
        let peer = self.locate(id.pool).await?;
        let accesses = accesses.iter().copied().map(Into::into).collect();
        let request = proto::ValidateRequest { id: id.to_string(), accesses, parameters };
        Ok(ask!(peer, validate, request).await?.objection)
    }
}
