//! Questions about images, each put to the node that has the answer.

use std::collections::HashMap;
use std::sync::Arc;

use tonic::Code;

use super::Locator;
use crate::controller::registry::{Located, Member};
use crate::controller::{Error, Result};
use crate::node::{self, Condition, Copy, Needs};
use crate::pool::{ImageId, Kind, PoolId};

impl Locator {
    pub async fn get(&self, id: ImageId) -> Result<Located> {
        let get = |member: Arc<Member>| async move {
            member.client.get(id).await.map(|image| member.located(image))
        };
        self.not_found_if_lost(id, self.at_home(id, get).await).await
    }

    /// Returns `None` for an image that does not exist, or whose pool is gone for good.
    pub async fn find(&self, id: ImageId) -> Result<Option<Located>> {
        match self.get(id).await {
            Err(error) if error.is(Code::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    /// A volume whose pool cannot be reached is unwell, which is an answer and not an error.
    pub async fn health(&self, id: ImageId) -> Result<Vec<Condition>> {
        let examine = |member| async move {
            Ok::<_, Error>(self.nearest(member, id).await?.client.health(id).await?)
        };
        match self.at_home(id, examine).await {
            Err(error) if error.is(Code::Unavailable) => {
                Ok(vec![Condition::out_of_reach(error.to_string())])
            }
            answer => answer,
        }
    }

    /// Why the volume cannot be used like this, if it cannot.
    pub async fn objection(
        &self,
        id: ImageId,
        needs: &Needs,
        parameters: &HashMap<String, String>,
    ) -> Result<Option<String>> {
        self.at_home(
            id,
            |member| async move { member.client.objection(id, needs, parameters).await },
        )
        .await
    }

    /// The copy that is present, and its node.
    pub(in crate::controller) async fn present_copy(
        &self,
        id: ImageId,
    ) -> Result<(Arc<Member>, Copy)> {
        let find = |member: Arc<Member>| async move {
            member.client.get(id).await?;
            let copy = member.client.find_copy(id).await?.0.filter(|copy| copy.record.is_present());
            Ok::<_, Error>((member, copy.ok_or_else(|| node::Error::Busy(id.to_string()))?))
        };
        self.at_home(id, find).await
    }

    /// The node that knows a volume best. In a shared pool that is its holder, which alone can
    /// freeze it.
    pub(in crate::controller) async fn locate_holder(&self, id: ImageId) -> Result<Arc<Member>> {
        let any = self.registry.locate(self.registry.pool_of(id)).await;
        self.nearest(self.not_found_if_lost(id, any).await?, id).await
    }

    /// The same, given any node that has the volume.
    pub(in crate::controller) async fn nearest(
        &self,
        any: Arc<Member>,
        id: ImageId,
    ) -> Result<Arc<Member>> {
        if !any.has_shared(id.pool) {
            return Ok(any);
        }
        let holders = self.find(id).await?.map(|found| found.image.holders).unwrap_or_default();
        self.registry.locate_near(id.pool, |member| holders.contains(&member.name())).await
    }

    /// With `source`, only its copies.
    pub(in crate::controller) async fn list_pool(
        &self,
        pool: PoolId,
        kind: Kind,
        source: Option<ImageId>,
        after: Option<ImageId>,
        most: usize,
    ) -> Result<Vec<Located>> {
        let member = self.registry.locate(pool).await?;
        let images = member.client.list(pool, kind, source, after, most).await?;
        Ok(images.into_iter().map(|image| member.located(image)).collect())
    }

    /// Every volume and snapshot in a pool.
    pub(in crate::controller) async fn contents(&self, pool: PoolId) -> Result<Vec<ImageId>> {
        let mut ids = Vec::new();
        for kind in [Kind::Volume, Kind::Snapshot] {
            let mut after = None;
            while let page @ [.., last] = &self.list_pool(pool, kind, None, after, 1000).await?[..]
            {
                ids.extend(page.iter().map(|found| found.image.id));
                after = Some(last.image.id);
            }
        }
        Ok(ids)
    }
}
