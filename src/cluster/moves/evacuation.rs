//! Moves that an operator asks for.

use std::collections::BTreeMap;

use tonic::Code;

use super::{Observer, Rooms};
use crate::cluster::admin::Steps;
use crate::cluster::kubernetes::{Kubernetes, View};
use crate::cluster::{Cluster, Error, Result};
use crate::pool::{ImageId, Kind, PoolId, Record};
use crate::volume;

fn describe(record: &Record) -> String {
    match &record.claim {
        Some(claim) => format!("{} ({}/{})", record.id, claim.namespace.escape_debug(), claim.name.escape_debug()),
        None => format!("{} ({})", record.id, record.name.escape_debug()),
    }
}

impl Cluster {
    async fn view(&self) -> Result<Option<View>> {
        match &self.kubernetes {
            Some(kubernetes) => kubernetes.view().await.map(Some),
            None => Ok(None),
        }
    }

    pub(in crate::cluster) async fn move_by_hand(&self, id: ImageId, node: &str, steps: &Steps) -> Result<()> {
        let (home, copy) = self.present_copy(id).await?;
        if let Some(earlier) = self.members.destination_of(id).filter(|earlier| earlier != node) {
            self.abandon(id, &*self.node(&earlier).await?).await?;
            steps.remark(&describe(&copy.record), &format!("is no longer to move to {earlier}"));
        }
        if home.name() == node {
            steps.remark(&describe(&copy.record), &format!("is on {node}"));
            return Ok(());
        }
        self.node(node).await?;
        let view = self.view().await?;
        if view.as_ref().is_some_and(|view| !view.takers_of(&[id]).iter().any(|allowed| allowed == node)) {
            return Err(Error::NodeNotAllowed(node.into()));
        }
        self.ship(&copy.record, node, view.as_ref(), steps).await.map(drop)
    }

    /// Gives whether the image has left. A volume that is in use is only copied ahead.
    async fn ship(&self, record: &Record, node: &str, view: Option<&View>, steps: &Steps) -> Result<bool> {
        let (id, subject) = (record.id, describe(record));
        let observer: Observer = &|done, total| steps.progress(&subject, done, total);
        if let Some(holder) = record.holders.first() {
            if !record.follows {
                return Err(volume::Error::AttachedTo(holder.node.clone()).into());
            }
            self.copy_ahead(id, node, observer).await?;
            steps.remark(&subject, &format!("is copied ahead to {node}; restart its pod to finish the move"));
            return Ok(false);
        }
        let pinned = view.and_then(|view| view.volumes.get(&id)).filter(|volume| !volume.follows);
        match self.kubernetes.as_ref().zip(pinned) {
            Some((kubernetes, volume)) => self.relocate_with_pv(kubernetes, &volume.name, id, node, observer).await?,
            None => self.relocate(id, node, observer).await?,
        }
        steps.remark(&subject, &format!("has moved to {node}"));
        Ok(true)
    }

    /// Moves a volume whose PV names its node, and replaces that PV.
    async fn relocate_with_pv(
        &self,
        kubernetes: &Kubernetes,
        pv: &str,
        id: ImageId,
        node: &str,
        observer: Observer<'_>,
    ) -> Result<()> {
        let _not_swept = self.replacing.read().await;
        kubernetes.note_replacement(pv, id).await?;
        let moved = kubernetes.renewing_replacement(pv, id, self.relocate(id, node, observer)).await;
        let home = match &moved {
            Ok(()) => node.into(),
            // The handover may yet take effect, so the note stays for the sweep.
            Err(error) if error.is(Code::Unavailable) || error.is(Code::Aborted) => return moved,
            // Even a final error may have come after the handover.
            Err(_) => match self.present_copy(id).await {
                Ok((home, _)) => home.name(),
                Err(_) => return moved,
            },
        };
        let replace = async {
            // Another move of this volume may have failed meanwhile, and dropped the note.
            kubernetes.note_replacement(pv, id).await?;
            kubernetes.repoint(pv, &home).await?;
            kubernetes.drop_replacement(pv).await
        };
        moved.and(replace.await)
    }

    /// Replaces the PVs that a controller which died had not got to, and drops the notes of moves that came to nothing.
    pub(in crate::cluster) async fn finish_replacements(&self) -> Result<()> {
        let (Some(kubernetes), Ok(_alone)) = (&self.kubernetes, self.replacing.try_write()) else { return Ok(()) };
        for note in kubernetes.replacements().await? {
            let Ok(home) = self.unless_lost(note.id, self.present_copy(note.id).await.map(Some)).await else {
                continue;
            };
            // If the PV is right as it is, its volume may be about to move.
            let is_over = match home {
                Some((home, _)) => kubernetes.repoint(&note.volume, &home.name()).await?,
                None => true,
            };
            if is_over {
                kubernetes.drop_replacement(&note.volume).await?;
            } else if note.is_stale {
                kubernetes.drop_stale_replacement(&note).await?;
            }
        }
        Ok(())
    }

    /// Every volume and snapshot in a pool.
    pub(in crate::cluster) async fn contents(&self, pool: PoolId) -> Result<Vec<ImageId>> {
        let mut ids = Vec::new();
        for kind in [Kind::Volume, Kind::Snapshot] {
            let mut after = None;
            while let page @ [.., last] = &self.list_pool(pool, kind, None, after, 1000).await?[..] {
                ids.extend(page.iter().map(|found| found.image.id));
                after = Some(last.image.id);
            }
        }
        Ok(ids)
    }

    /// Succeeds only if nothing is left.
    pub(in crate::cluster) async fn evacuate(
        &self,
        node: &str,
        only: Option<&str>,
        to: Option<&str>,
        steps: &Steps,
    ) -> Result<()> {
        let (peer, view) = (self.node(node).await?, self.view().await?);
        let report = self.describe(&peer, None).await?;
        let mut pools: Vec<_> =
            report.pools.iter().filter(|pool| !pool.is_shared).map(|pool| (pool.name.as_str(), pool)).collect();
        if let Some(only) = only {
            pools = vec![(only, crate::choice::choose("local pool", only, &pools)?)];
        }
        let unopened =
            |name: &str| Error::Refused { code: Code::Unavailable, message: format!("pool {name:?} cannot be opened") };
        let pools =
            pools.iter().map(|(name, pool)| pool.id.ok_or_else(|| unopened(name))).collect::<Result<Vec<_>>>()?;

        // A stopped pod may need several of its namespace's volumes, so they go to one node if any can take them all.
        let mut convoys = BTreeMap::<_, Vec<_>>::new();
        for pool in &pools {
            for id in self.contents(*pool).await? {
                match self.present_copy(id).await {
                    Ok((_, copy)) => convoys
                        .entry((id.kind, copy.record.claim.clone().map(|claim| claim.namespace)))
                        .or_default()
                        .push(copy.record),
                    Err(error) => steps.remark(&id.to_string(), &format!("stays: {error}")),
                }
            }
        }
        for records in convoys.into_values() {
            let common = self.choose_taker(&records, node, to, view.as_ref()).await.ok();
            for record in &records {
                let shipped = async {
                    let taker = match self.members.destination_of(record.id).or(common.clone()) {
                        Some(taker) => taker,
                        None => self.choose_taker(std::slice::from_ref(record), node, to, view.as_ref()).await?,
                    };
                    self.ship(record, &taker, view.as_ref(), steps).await
                };
                match shipped.await {
                    Err(error) if self.stopping.is_cancelled() => return Err(error),
                    Err(error) => steps.remark(&describe(record), &format!("stays: {error}")),
                    Ok(_) => {}
                }
            }
        }

        self.describe(&peer, None).await?;
        self.tidy_all(&peer).await;
        let mut left = 0;
        for pool in &pools {
            left += self.holdings(*pool).await?;
        }
        let subject = only.map_or_else(|| node.into(), |pool| format!("pool {pool} on {node}"));
        if left > 0 {
            return Err(Error::NotEmpty { subject, left });
        }
        let ids: Vec<_> = pools.iter().map(ToString::to_string).collect();
        steps.remark(
            &subject,
            &format!("is safe to remove; afterwards, delete the Node or run `bowline retire` on: {}", ids.join(" ")),
        );
        Ok(())
    }

    /// How many images a pool has, counting those in transit.
    pub(in crate::cluster) async fn holdings(&self, pool: PoolId) -> Result<usize> {
        let report = self.describe(&self.locate(pool).await?, None).await?;
        Ok(self.contents(pool).await?.len() + report.by_id(pool).map_or(0, |pool| pool.travellers.in_transit.len()))
    }

    async fn choose_taker(
        &self,
        records: &[Record],
        from: &str,
        to: Option<&str>,
        view: Option<&View>,
    ) -> Result<String> {
        let ids: Vec<_> = records.iter().map(|record| record.id).collect();
        let mut nodes = view
            .map_or_else(|| self.members.all().iter().map(|peer| peer.name()).collect(), |view| view.takers_of(&ids));
        nodes.retain(|node| node != from && to.is_none_or(|to| to == node));
        let mut cargo = Vec::new();
        for id in ids {
            cargo.push(self.cargo(id).await?);
        }
        Rooms::new(self).takers(nodes, &cargo).await.into_iter().next().ok_or(Error::NoTaker)
    }
}
