//! Brings a new volume's source within reach of the pool that it is made in.

use super::create::Earlier;
use super::registry::Member;
use super::{Controller, Error, Located, Result};
use crate::block::Filesystem;
use crate::node::{self, DEFAULT_MAX_FREEZE, Needs, SnapshotSpec, Summary, VolumeSpec};
use crate::peer::CreationSource;
use crate::pool::{ImageId, Key, Kind, PoolId};

impl Controller {
    /// If an earlier call made the volume, its source may be gone by now.
    pub(super) async fn create_from(
        &self,
        pool: PoolId,
        spec: &VolumeSpec,
        source: ImageId,
        earlier: Option<&Earlier>,
    ) -> Result<Located> {
        let exists = earlier.is_some_and(|earlier| earlier.exists);
        if !exists {
            // It may have moved.
            self.locator.get(source).await?;
        }
        // A volume can be cut only where it lies, so a clone that goes elsewhere goes by way of a
        // snapshot.
        let home = self.registry.pool_of(source);
        let carrier = (source.kind == Kind::Volume && home != pool).then(|| SnapshotSpec {
            pool: home,
            is_transient: true,
            ..SnapshotSpec::of(source, format!("\u{1}for {} from {source}", Key::of(&spec.name)))
        });
        let attempt = async {
            if exists {
                return self.create_again(pool, spec).await;
            }
            if let Some(carrier) = &carrier {
                self.take_snapshot(carrier, DEFAULT_MAX_FREEZE).await?;
            }
            let source = carrier.as_ref().map_or(source, SnapshotSpec::id);
            let target = match source.kind {
                Kind::Volume => self.locator.locate_holder(source).await?,
                Kind::Snapshot => {
                    self.registry.locate_near(pool, |member| member.serves(home)).await?
                }
            };
            self.create_in(&target, pool, spec, Some(self.reach_source(source, &target).await?))
                .await
        };
        let created = attempt.await;
        let may_go_on = created.as_ref().is_err_and(Error::is_inconclusive);
        if let Some(carrier) = carrier.filter(|_| !may_go_on)
            && let Err(error) = self.delete_image(carrier.id()).await
        {
            tracing::warn!(%error, "the snapshot that carried a clone stays until its node sweeps \
                it up");
        }
        created
    }

    /// Returns the source's size. What is sure to be refused is refused now, before anything is
    /// frozen for it.
    pub(super) async fn check_source(&self, spec: &VolumeSpec, source: ImageId) -> Result<u64> {
        let Summary { size, restore_size, .. } = self.locator.get(source).await?.image;
        spec.size.check_for_copy(size, restore_size, Filesystem::Xfs.minimum_size())?;
        let needs = Needs {
            accesses: vec![spec.access],
            shared_pool: false,
            sector_size: spec.parameters.sector_size,
        };
        let unfit = self.locator.objection(source, &needs, &Default::default()).await?;
        unfit.map_or(Ok(size), |objection| Err(node::Error::UnfitSource(objection).into()))
    }

    async fn reach_source(&self, source: ImageId, target: &Member) -> Result<CreationSource> {
        let home = self.registry.pool_of(source);
        let holder = self.registry.locate(home).await?;
        if target.has(home) {
            return Ok(CreationSource::Local(source));
        }
        Ok(CreationSource::Remote(holder.client.grant(source).await?))
    }
}
