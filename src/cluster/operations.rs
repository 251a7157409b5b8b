//! Calls about one existing volume, passed to the node that has its pool.

use tonic::Code;

use super::peer::ask;
use super::{Cluster, Error, Located, Result, proto};
use crate::pool::ImageId;
use crate::volume::{self, Access, Parameters, SizeRange};

impl Cluster {
    pub async fn get(&self, id: ImageId) -> Result<Located> {
        let peer = self.locate(id.pool).await?;
        let image = ask!(peer, get, proto::ImageRequest { id: id.to_string() }).await?;
        Ok(Located { image: image.try_into()?, node: peer.name() })
    }

    pub async fn delete(&self, id: ImageId) -> Result<()> {
        let peer = self.locate(id.pool).await?;
        ask!(peer, delete, proto::ImageRequest { id: id.to_string() }).await.map(drop)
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
        if let Err(error) = self.find_node(node).await
            && error.is(Code::NotFound)
        {
            return Ok(error);
        }
        Ok(match image.holders.into_iter().find(|holder| *holder == home) {
            Some(holder) => volume::Error::AttachedTo(holder).into(),
            None => Error::Pinned { home, wanted: node.into() },
        })
    }

    pub async fn detach(&self, id: ImageId, node: Option<&str>) -> Result<()> {
        let peer = self.locate(id.pool).await?;
        ask!(peer, detach, proto::DetachRequest { id: id.to_string(), node: node.map(Into::into) }).await.map(drop)
    }

    pub async fn expand(&self, id: ImageId, size: SizeRange) -> Result<u64> {
        let peer = self.locate(id.pool).await?;
        Ok(ask!(peer, expand, proto::ExpandRequest { id: id.to_string(), size: Some(size.into()) }).await?.bytes)
    }

    /// Why the volume cannot be used like this, if it cannot.
    pub async fn objection(&self, id: ImageId, accesses: &[Access], parameters: Parameters) -> Result<Option<String>> {
        let peer = self.locate(id.pool).await?;
        let accesses = accesses.iter().copied().map(Into::into).collect();
        let request = proto::ValidateRequest { id: id.to_string(), accesses, parameters: parameters.given };
        Ok(ask!(peer, validate, request).await?.objection)
    }
}
