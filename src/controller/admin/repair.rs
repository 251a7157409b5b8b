//! `bowline repair`: a damaged record, a copy that a move left stranded, or else the filesystem.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tonic::Code;

use crate::controller::registry::Member;
use crate::controller::{Controller, Error, Result};
use crate::node::{Copy, Description, OtherCopy, Repair, Scope};
use crate::peer;
use crate::pool::{ImageId, Key, Kind, PoolId};

/// Kubelet keeps trying to mount a damaged volume, and each try locks it for a moment.
const REPAIR_ATTEMPTS: usize = 20;

#[derive(Serialize, Deserialize)]
pub enum Repaired {
    /// With an account of what was done.
    Record(String),
    Filesystem(Repair),
}

pub(super) struct RepairOrder {
    pub secrets: HashMap<String, String>,
    pub description: Description,
    pub is_confirmed: bool,
}

impl Controller {
    pub(super) async fn repair(&self, given: &str, order: RepairOrder) -> Result<Repaired> {
        let id = self.resolve_for_repair(given).await?;
        if let Some(account) = self.mend_record(id, &order.description).await? {
            return Ok(Repaired::Record(account));
        }
        match self.locator.get(id).await {
            Err(Error::Stranded { pool, .. }) if order.is_confirmed => {
                return self.adopt_stranded(id, pool).await.map(Repaired::Record);
            }
            found => found?,
        };
        let repair = || async {
            let holder = self.locator.locate_holder(id).await?;
            Ok(holder.client.repair(id, &order.secrets).await?)
        };
        between_mounts(repair).await.map(Repaired::Filesystem)
    }

    /// Unlike other commands, this one has to find an image whose record cannot be read.
    async fn resolve_for_repair(&self, given: &str) -> Result<ImageId> {
        let given = given.trim().to_ascii_lowercase();
        if let Ok(id) = given.parse() {
            return Ok(id);
        }
        let unresolved = match self.resolve(&given).await {
            Err(Error::Stranded { id, .. }) => return Ok(id),
            Err(error) if error.is(Code::DataLoss) || error.is(Code::NotFound) => error,
            found => return Ok(found?.image.id),
        };
        let ailing = self.registry.survey(Scope::Ailing).await.images;
        let is_meant = |id: ImageId| (id.kind, id.key) == (Kind::Volume, Key::of(&given));
        let meant = ailing.iter().find(|image| image.is_called(&given) || is_meant(image.id));
        meant.map(|image| image.id).ok_or(unresolved)
    }

    /// Returns `None` if no node has a damaged record of the image.
    async fn mend_record(&self, id: ImageId, description: &Description) -> Result<Option<String>> {
        let look = |member: Arc<Member>| async move { (member.client.find_copy(id).await, member) };
        let answers = join_all(self.registry.members().into_iter().map(look)).await;
        let is_damaged =
            |answer: &peer::Result<_>| answer.as_ref().is_err_and(|error| error.is(Code::DataLoss));
        let damaged: Vec<_> = answers
            .iter()
            .filter(|(answer, _)| is_damaged(answer))
            .map(|(_, member)| member)
            .collect();
        if damaged.is_empty() {
            return Ok(None);
        }
        let heard: Vec<_> = answers.iter().filter_map(|(answer, _)| answer.as_ref().ok()).collect();
        let other = self.other_copy(&heard, &damaged).await?;
        // Every node of a shared pool sees the damage, and one that has the volume mapped may have
        // to do the work.
        let mut outcome = Ok(None);
        for member in damaged {
            let mend = || async { Ok(member.client.mend_record(id, &other, description).await?) };
            outcome = between_mounts(mend).await.map(Some);
            if outcome.is_ok() {
                self.registry.describe(member, None).await?;
                break;
            }
        }
        outcome
    }

    async fn other_copy(
        &self,
        heard: &[&(Option<Copy>, Vec<PoolId>)],
        damaged: &[&Arc<Member>],
    ) -> Result<OtherCopy> {
        let copies = || heard.iter().filter_map(|(copy, _)| copy.as_ref());
        if let Some(present) = copies().find(|copy| copy.record.is_present()) {
            return Ok(OtherCopy::Present(present.pool));
        }
        let is_damaged = |pool| damaged.iter().any(|member| member.has(pool));
        if let Some(source) = copies().find(|copy| copy.record.handed_to().is_some_and(is_damaged))
        {
            return Ok(OtherCopy::HandedOver(source.pool, Box::new(source.record.clone())));
        }
        let Ok(pools) = self.registry.all_pools().await else { return Ok(OtherCopy::Unknown) };
        for pool in pools {
            let was_searched = heard.iter().any(|(_, searched)| searched.contains(&pool));
            if !was_searched && !is_damaged(pool) && !self.registry.is_gone(pool).await? {
                return Ok(OtherCopy::Unknown);
            }
        }
        Ok(if copies().any(|copy| copy.record.may_be_handed_to()) {
            OtherCopy::Draft
        } else {
            OtherCopy::None
        })
    }

    async fn adopt_stranded(&self, id: ImageId, pool: PoolId) -> Result<String> {
        let member = self.registry.locate(pool).await?;
        member.client.adopt_stranded(pool, id).await?;
        self.locator.settle_in(id, pool).await;
        Ok(format!("The copy on node {} is now the volume {id}.", member.name()))
    }
}

/// Repeats a call for as long as other calls keep the volume busy.
async fn between_mounts<T, F: Future<Output = Result<T>>>(call: impl Fn() -> F) -> Result<T> {
    for _ in 1..REPAIR_ATTEMPTS {
        match call().await {
            Err(error) if error.is(Code::Aborted) => {
                tokio::time::sleep(Duration::from_millis(250)).await
            }
            outcome => return outcome,
        }
    }
    call().await
}
