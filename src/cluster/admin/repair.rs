//! `bowline repair`: a damaged record, a copy that a move left stranded, or else the filesystem.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tonic::Code;

use super::from_json;
use crate::cluster::peer::ask;
use crate::cluster::proto::{CopyRequest, Document, RepairRequest};
use crate::cluster::{Cluster, Error, Peer, Result};
use crate::pool::{ImageId, Key, Kind, PoolId};
use crate::volume::{Copy, Description, OtherCopy, Repair, Scope};

/// Kubelet keeps trying to mount a damaged volume, and each try has its turn for a moment.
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

impl Cluster {
    pub(super) async fn repair(&self, given: &str, order: RepairOrder) -> Result<Repaired> {
        let id = self.resolve_for_repair(given).await?;
        if let Some(account) = self.mend_record(id, &order.description).await? {
            return Ok(Repaired::Record(account));
        }
        match self.get(id).await {
            Err(Error::Stranded { pool, .. }) if order.is_confirmed => {
                return self.adopt_stranded(id, pool).await.map(Repaired::Record);
            }
            found => found?,
        };
        let request = RepairRequest { id: id.to_string(), secrets: order.secrets };
        let repair = || async {
            let peer = self.locate_holder(id).await?;
            ask!(peer, repair, request.clone()).await
        };
        Ok(Repaired::Filesystem(from_json(&between_mounts(repair).await?.json)?))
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
        let ailing = self.survey(Scope::Ailing).await.images;
        let is_meant = |id: ImageId| (id.kind, id.key) == (Kind::Volume, Key::of(&given));
        let meant = ailing.iter().find(|image| image.is_called(&given) || is_meant(image.id));
        meant.map(|image| image.id).ok_or(unresolved)
    }

    /// Returns `None` if no node has a damaged record of the image.
    async fn mend_record(&self, id: ImageId, description: &Description) -> Result<Option<String>> {
        let look = |peer: Arc<Peer>| async move { (peer.find_copy(id).await, peer) };
        let answers = join_all(self.members.all().into_iter().map(look)).await;
        let is_damaged = |answer: &Result<_>| answer.as_ref().is_err_and(|error| error.is(Code::DataLoss));
        let damaged: Vec<_> = answers.iter().filter(|(answer, _)| is_damaged(answer)).map(|(_, peer)| peer).collect();
        if damaged.is_empty() {
            return Ok(None);
        }
        let heard: Vec<_> = answers.iter().filter_map(|(answer, _)| answer.as_ref().ok()).collect();
        let other = self.other_copy(&heard, &damaged).await?;
        // Every node of a shared pool sees the damage, and one that has the volume mapped may have to do the work.
        let mut outcome = Ok(None);
        for peer in damaged {
            let mend = || ask!(peer, mend_record, Document::of(&(id, &other, description)));
            outcome = between_mounts(mend).await.and_then(|account| from_json(&account.json));
            if outcome.is_ok() {
                self.describe(peer, None).await?;
                break;
            }
        }
        outcome
    }

    async fn other_copy(&self, heard: &[&(Option<Copy>, Vec<PoolId>)], damaged: &[&Arc<Peer>]) -> Result<OtherCopy> {
        let copies = || heard.iter().filter_map(|(copy, _)| copy.as_ref());
        if let Some(present) = copies().find(|copy| copy.record.is_present()) {
            return Ok(OtherCopy::Present(present.pool));
        }
        let is_damaged = |pool| damaged.iter().any(|peer| peer.has(pool));
        if let Some(source) = copies().find(|copy| copy.record.handed_to().is_some_and(is_damaged)) {
            return Ok(OtherCopy::HandedOver(source.pool, Box::new(source.record.clone())));
        }
        let Ok(pools) = self.all_pools().await else { return Ok(OtherCopy::Unknown) };
        for pool in pools {
            let was_searched = heard.iter().any(|(_, searched)| searched.contains(&pool));
            if !was_searched && !is_damaged(pool) && !self.is_gone(pool).await? {
                return Ok(OtherCopy::Unknown);
            }
        }
        Ok(if copies().any(|copy| copy.record.may_be_handed_to()) { OtherCopy::Draft } else { OtherCopy::None })
    }

    async fn adopt_stranded(&self, id: ImageId, pool: PoolId) -> Result<String> {
        let peer = self.locate(pool).await?;
        ask!(peer, adopt_stranded, CopyRequest { id: id.to_string(), pool: pool.to_string(), ..Default::default() })
            .await?;
        self.settle_in(id, pool).await;
        Ok(format!("The copy on node {} is now the volume {id}.", peer.name()))
    }
}

/// Repeats a call for as long as other calls keep the volume busy.
async fn between_mounts<T, F: Future<Output = Result<T>>>(call: impl Fn() -> F) -> Result<T> {
    for _ in 1..REPAIR_ATTEMPTS {
        match call().await {
            Err(error) if error.is(Code::Aborted) => tokio::time::sleep(Duration::from_millis(250)).await,
            outcome => return outcome,
        }
    }
    call().await
}
