//! Deletes, expands and modifies a volume, on the node that has its pool.

use std::collections::HashMap;
use std::sync::Arc;

use tonic::Code;

use super::registry::Member;
use super::{Controller, Error, Result};
use crate::node::{Modification, SizeRange};
use crate::pool::ImageId;

impl Controller {
    pub async fn delete(&self, id: ImageId) -> Result<()> {
        let mut deleted = self.delete_image(id).await;
        if deleted.as_ref().is_err_and(|error| error.is(Code::FailedPrecondition))
            && self.drop_forgotten_holder(id).await?
        {
            deleted = self.delete_image(id).await;
        }
        self.locator.unless_lost(id, deleted).await?;
        self.names.withdraw(id.key, id.pool).await;
        Ok(())
    }

    pub(super) async fn delete_image(&self, id: ImageId) -> Result<()> {
        let has_moved = self.registry.pool_of(id) != id.pool;
        match self.locator.at_home(id, |member| async move { member.client.delete(id).await }).await
        {
            Err(Error::Stranded { pool, .. }) => {
                return self.locator.delete_stranded(id, pool).await;
            }
            deleted => deleted?,
        };
        if has_moved || self.registry.pool_of(id) != id.pool {
            self.locator.forget(id).await;
        }
        Ok(())
    }

    pub async fn expand(&self, id: ImageId, size: SizeRange) -> Result<u64> {
        let expand = |any| async move {
            let holder = self.locator.nearest(any, id).await?;
            Ok::<_, Error>(holder.client.expand(id, size).await?)
        };
        self.locator.not_found_if_lost(id, self.locator.at_home(id, expand).await).await
    }

    pub async fn modify(&self, id: ImageId, changes: Modification) -> Result<()> {
        let modify = |any| async move {
            self.modify_from(self.locator.nearest(any, id).await?, id, changes).await
        };
        self.locator.not_found_if_lost(id, self.locator.at_home(id, modify).await).await
    }

    /// In a shared pool each other node that holds the volume is told too, since each has a device
    /// of its own.
    async fn modify_from(
        &self,
        first: Arc<Member>,
        id: ImageId,
        changes: Modification,
    ) -> Result<()> {
        let parameters = changes.merged_into(&HashMap::new());
        if !first.has_shared(id.pool) {
            return Ok(first.client.modify(id, &parameters).await?);
        }
        let before = first.client.find_copy(id).await?.0;
        first.client.modify(id, &parameters).await?;
        let mut holders = first.client.get(id).await?.holders;
        holders.retain(|node| *node != first.name());
        let mut told = vec![first];
        for node in &holders {
            let holder = self.registry.node(node).await?;
            match (holder.client.modify(id, &parameters).await, &before) {
                // This refusal is final, so the caller takes it that the limits have not changed.
                (Err(error), Some(before)) if error.is(Code::FailedPrecondition) => {
                    let old =
                        Modification::to_limits(before.record.limits).merged_into(&HashMap::new());
                    for member in told {
                        member.client.modify(id, &old).await?;
                    }
                    return Err(error.into());
                }
                (outcome, _) => outcome?,
            }
            told.push(holder);
        }
        Ok(())
    }
}
