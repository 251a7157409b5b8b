//! Brings a new volume's source within reach of the pool that it is made in.

use tonic::Code;

use super::peer::ask;
use super::placement::Earlier;
use super::proto::create_request::Origin;
use super::{Cluster, Located, Peer, Result, proto};
use crate::block::Filesystem;
use crate::pool::{ImageId, Key, Kind, PoolId};
use crate::volume::{self, DEFAULT_MAX_FREEZE, Needs, SnapshotSpec, Summary, VolumeSpec};

impl Cluster {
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
            self.get(source).await?;
        }
        // A volume can be cut only where it lies, so a clone that goes elsewhere goes by way of a snapshot.
        let home = self.members.pool_of(source);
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
                Kind::Volume => self.locate_holder(source).await?,
                Kind::Snapshot => self.locate_near(pool, |peer| peer.serves(home)).await?,
            };
            self.create_in(&target, pool, spec, Some(self.origin(source, &target).await?)).await
        };
        let created = attempt.await;
        let may_go_on = created.as_ref().is_err_and(|error| error.is(Code::Unavailable) || error.is(Code::Aborted));
        if let Some(carrier) = carrier.filter(|_| !may_go_on)
            && let Err(error) = self.delete_image(carrier.id()).await
        {
            tracing::warn!(%error, "the snapshot that carried a clone stays until its node sweeps it up");
        }
        created
    }

    /// Gives the source's size. What is sure to be refused is refused now, before anything is frozen for it.
    pub(super) async fn check_source(&self, spec: &VolumeSpec, source: ImageId) -> Result<u64> {
        let Summary { size, restore_size, .. } = self.get(source).await?.image;
        spec.size.check_for_copy(size, restore_size, Filesystem::Xfs.minimum_size())?;
        let needs = Needs { accesses: vec![spec.access], shared_pool: false, sector_size: spec.parameters.sector_size };
        let unfit = self.objection(source, needs, Default::default()).await?;
        unfit.map_or(Ok(size), |objection| Err(volume::Error::UnfitSource(objection).into()))
    }

    async fn origin(&self, source: ImageId, target: &Peer) -> Result<Origin> {
        let home = self.members.pool_of(source);
        let holder = self.locate(home).await?;
        if target.has(home) {
            return Ok(Origin::Local(source.to_string()));
        }
        let permit = ask!(holder, grant, proto::ImageRequest { id: source.to_string() }).await?;
        Ok(Origin::Remote(proto::Permit { address: holder.address.clone(), ..permit }))
    }
}
