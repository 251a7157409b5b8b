//! Moves that an operator asks for.

use std::collections::BTreeMap;

use super::Steps;
use crate::controller::moves::{Observer, Rooms};
use crate::controller::{Controller, Error, Result};
use crate::kubernetes::view::View;
use crate::node;
use crate::pool::{ImageId, PoolId, Record};

fn describe(record: &Record) -> String {
    match &record.claim {
        Some(claim) => format!(
            "{} ({}/{})",
            record.id,
            claim.namespace.escape_debug(),
            claim.name.escape_debug()
        ),
        None => format!("{} ({})", record.id, record.name.escape_debug()),
    }
}

impl Controller {
    async fn view(&self) -> Result<Option<View>> {
        match &self.registry.kubernetes {
            Some(kubernetes) => Ok(Some(kubernetes.view().await?)),
            None => Ok(None),
        }
    }

    pub(super) async fn move_by_hand(&self, id: ImageId, node: &str, steps: &Steps) -> Result<()> {
        let (home, copy) = self.locator.present_copy(id).await?;
        if let Some(earlier) = self.registry.destination_of(id).filter(|earlier| earlier != node) {
            self.mover.abandon(id, &*self.registry.node(&earlier).await?).await?;
            steps.remark(&describe(&copy.record), &format!("is no longer to move to {earlier}"));
        }
        if home.name() == node {
            steps.remark(&describe(&copy.record), &format!("is on {node}"));
            return Ok(());
        }
        self.registry.node(node).await?;
        let view = self.view().await?;
        if view
            .as_ref()
            .is_some_and(|view| !view.takers_of(&[id]).iter().any(|allowed| allowed == node))
        {
            return Err(Error::NodeNotAllowed(node.into()));
        }
        self.ship(&copy.record, node, view.as_ref(), steps).await.map(drop)
    }

    /// Returns whether the image has left. A volume that is in use is only copied ahead.
    async fn ship(
        &self,
        record: &Record,
        node: &str,
        view: Option<&View>,
        steps: &Steps,
    ) -> Result<bool> {
        let id = record.id;
        let subject = describe(record);
        let observer: Observer = &|done, total| steps.progress(&subject, done, total);
        if let Some(holder) = record.holders.first() {
            if !record.follows {
                return Err(node::Error::AttachedTo(holder.node.clone()).into());
            }
            self.mover.copy_ahead(id, node, observer).await?;
            steps.remark(
                &subject,
                &format!("is copied ahead to {node}; restart its pod to finish the move"),
            );
            return Ok(false);
        }
        let pinned = view.and_then(|view| view.volumes.get(&id)).filter(|volume| !volume.follows);
        match self.registry.kubernetes.as_ref().zip(pinned) {
            Some((kubernetes, volume)) => {
                self.mover.relocate_with_pv(kubernetes, &volume.name, id, node, observer).await?
            }
            None => self.mover.relocate(id, node, observer).await?,
        }
        steps.remark(&subject, &format!("has moved to {node}"));
        Ok(true)
    }

    /// Succeeds only if nothing is left.
    pub(super) async fn evacuate(
        &self,
        node: &str,
        only: Option<&str>,
        to: Option<&str>,
        steps: &Steps,
    ) -> Result<()> {
        let member = self.registry.node(node).await?;
        let view = self.view().await?;
        let report = self.registry.describe(&member, None).await?;
        let mut pools: Vec<_> = report
            .pools
            .iter()
            .filter(|pool| !pool.is_shared)
            .map(|pool| (pool.name.as_str(), pool))
            .collect();
        if let Some(only) = only {
            pools = vec![(only, crate::choice::choose("local pool", only, &pools)?)];
        }
        let unopened = |name: &str| Error::PoolProblem(format!("pool {name:?} cannot be opened"));
        let pools = pools
            .iter()
            .map(|(name, pool)| pool.id.ok_or_else(|| unopened(name)))
            .collect::<Result<Vec<_>>>()?;

        // A stopped pod may need several of its namespace's volumes, so they go to one node if any
        // can take them all.
        let mut convoys = BTreeMap::<_, Vec<_>>::new();
        for pool in &pools {
            for id in self.locator.contents(*pool).await? {
                match self.locator.present_copy(id).await {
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
                    let taker = match self.registry.destination_of(record.id).or(common.clone()) {
                        Some(taker) => taker,
                        None => {
                            self.choose_taker(std::slice::from_ref(record), node, to, view.as_ref())
                                .await?
                        }
                    };
                    self.ship(record, &taker, view.as_ref(), steps).await
                };
                match shipped.await {
                    Err(error @ Error::Stopping) => return Err(error),
                    Err(error) => steps.remark(&describe(record), &format!("stays: {error}")),
                    Ok(_) => {}
                }
            }
        }

        self.registry.describe(&member, None).await?;
        self.mover.tidy_all(&member).await;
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
            &format!(
                "is safe to remove; afterwards, delete the Node or run `bowline retire` on: {}",
                ids.join(" ")
            ),
        );
        Ok(())
    }

    /// How many images a pool has, counting those in transit.
    pub(super) async fn holdings(&self, pool: PoolId) -> Result<usize> {
        let report = self.registry.describe(&self.registry.locate(pool).await?, None).await?;
        Ok(self.locator.contents(pool).await?.len()
            + report.by_id(pool).map_or(0, |pool| pool.moved_images.in_transit.len()))
    }

    async fn choose_taker(
        &self,
        records: &[Record],
        from: &str,
        to: Option<&str>,
        view: Option<&View>,
    ) -> Result<String> {
        let ids: Vec<_> = records.iter().map(|record| record.id).collect();
        let mut nodes = view.map_or_else(
            || self.registry.members().iter().map(|member| member.name()).collect(),
            |view| view.takers_of(&ids),
        );
        nodes.retain(|node| node != from && to.is_none_or(|to| to == node));
        let mut cargo = Vec::new();
        for id in ids {
            cargo.push(self.mover.cargo(id).await?);
        }
        Rooms::new(&self.registry)
            .takers(nodes, &cargo)
            .await
            .into_iter()
            .next()
            .ok_or(Error::NoTaker)
    }
}
