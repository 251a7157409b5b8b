//! `bowline retire`: an operator's word that a pool is gone for good.

use tonic::Code;

use crate::controller::{Controller, Error, Result};
use crate::kubernetes::notes::PoolNote;
use crate::pool::PoolId;

impl Controller {
    /// Returns whether the pool could be reached, and so is known to be empty.
    pub(super) async fn retire(&self, pool: PoolId, is_confirmed: bool) -> Result<bool> {
        let is_reachable = match self.holdings(pool).await {
            Ok(0) => true,
            Ok(left) => return Err(Error::NotEmpty { subject: format!("pool {pool}"), left }),
            Err(error) if error.is(Code::Unavailable) => false,
            Err(error) => return Err(error),
        };
        let kubernetes = self.registry.kubernetes.as_ref().ok_or(Error::NowhereToNote)?;
        if !kubernetes.pool_notes().await?.contains_key(&pool) {
            return Err(Error::NoSuchPool(pool.to_string()));
        }
        if is_confirmed {
            kubernetes.note_pool(pool, &PoolNote::Retired).await?;
            self.registry.members_with(pool).iter().for_each(|member| member.hide(pool));
        }
        Ok(is_reachable)
    }
}
