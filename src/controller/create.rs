//! Makes a volume, in the pool that its name was sent to or else in the best one.

use tonic::Code;

use super::registry::Member;
use super::{Controller, Error, Locality, Located, Result};
use crate::kubernetes::Reach;
use crate::node::{self, VolumeSpec};
use crate::peer::{self, CreationSource};
use crate::pool::{ImageId, Key, Kind, PoolId};

/// Where an earlier call sent a name.
pub(super) struct Earlier {
    pool: PoolId,
    /// Whether that call made the volume.
    pub exists: bool,
}

impl Controller {
    pub async fn create(&self, spec: &VolumeSpec, locality: &Locality) -> Result<Located> {
        if spec.parameters.follows && self.registry.kubernetes.is_some() && self.mobility.is_none()
        {
            return Err(Error::MobilityOff);
        }
        let created = match self.place(spec, locality).await {
            // The name's last volume moved away. Finding it, or that it has gone, clears the way.
            Err(Error::Peer(peer::Error::Elsewhere(_))) => self.place(spec, locality).await,
            created => created,
        }?;
        if let (Reach::Following { id, node }, Some(mobility)) = (&created.reach, &self.mobility) {
            mobility.label(*id, node).await?;
        }
        Ok(created)
    }

    async fn place(&self, spec: &VolumeSpec, locality: &Locality) -> Result<Located> {
        let planned = if spec.source.is_some() { spec.size.required } else { spec.plan()?.0 };
        let planned = planned + spec.parameters.header_size();
        let earlier = self.earlier_pool(spec, locality).await?;
        let proposal = match (&earlier, spec.source) {
            (Some(earlier), _) => earlier.pool,
            (None, None) => self.choose_pool(&spec.parameters, planned, locality, None).await?,
            (None, Some(source)) => {
                let size = planned.max(self.check_source(spec, source).await?);
                let size = if spec.is_read_only { 0 } else { size };
                self.choose_pool(
                    &spec.parameters,
                    size,
                    locality,
                    Some(self.registry.pool_of(source)),
                )
                .await?
            }
        };
        if self.names.claim(&spec.name, proposal, locality).await? != proposal {
            return Err(node::Error::Busy(format!("{:?}", spec.name)).into());
        }
        let created = match spec.source {
            Some(source) => self.create_from(proposal, spec, source, earlier.as_ref()).await,
            None if earlier.as_ref().is_some_and(|earlier| earlier.exists) => {
                self.create_again(proposal, spec).await
            }
            None => {
                let member = self
                    .registry
                    .locate_near(proposal, |member| locality.wants(&member.name()))
                    .await?;
                self.create_in(&member, proposal, spec, None).await
            }
        };
        let left_nothing =
            [Code::ResourceExhausted, Code::OutOfRange, Code::InvalidArgument, Code::NotFound];
        match &created {
            Err(Error::Peer(peer::Error::Elsewhere(_))) => drop(
                self.locator
                    .find(ImageId { kind: Kind::Volume, pool: proposal, key: Key::of(&spec.name) })
                    .await?,
            ),
            Err(error) if left_nothing.iter().any(|code| error.is(*code)) => {
                self.names.withdraw(Key::of(&spec.name), proposal).await
            }
            // The call that wrote the note may have failed in the meantime, and withdrawn it.
            Ok(_) if earlier.is_some() => {
                self.names.claim(&spec.name, proposal, locality).await?;
            }
            _ => {}
        }
        created
    }

    /// The pool that has this name's volume or may have. A choice that came to nothing is
    /// withdrawn.
    async fn earlier_pool(
        &self,
        spec: &VolumeSpec,
        locality: &Locality,
    ) -> Result<Option<Earlier>> {
        let Some(pool) = self.names.recall(spec, locality).await? else { return Ok(None) };
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        let exists = self.locator.find(id).await?.is_some();
        if !exists
            && self.registry.members_with(pool).iter().all(|member| !member.serves(pool))
            && self.registry.is_gone(pool).await?
        {
            self.names.withdraw(id.key, pool).await;
            return Ok(None);
        }
        if exists && self.registry.pool_of(id) != pool {
            return Ok(Some(Earlier { pool, exists }));
        }
        let member =
            self.registry.locate_near(pool, |member| locality.wants(&member.name())).await?;
        let is_named = member.pool_named(&spec.parameters.pool) == Some(pool);
        let suits = |node: &String| locality.wants(node) || exists && locality.allows(node);
        if is_named && self.registry.members_with(pool).iter().any(|member| suits(&member.name())) {
            return Ok(Some(Earlier { pool, exists }));
        }
        if exists {
            let difference = format!("another pool, on node {:?}", member.name());
            return Err(node::Error::NameTaken { name: spec.name.clone(), difference }.into());
        }
        self.names.overrule(id.key, pool).await.map(|()| None)
    }

    /// Has the node that now has the volume compare it with the request.
    pub(super) async fn create_again(&self, pool: PoolId, spec: &VolumeSpec) -> Result<Located> {
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        self.locator
            .at_home(id, |member| async move { self.create_in(&member, pool, spec, None).await })
            .await
    }

    pub(super) async fn create_in(
        &self,
        member: &Member,
        pool: PoolId,
        spec: &VolumeSpec,
        source: Option<CreationSource>,
    ) -> Result<Located> {
        self.registry.note_pools(member).await?;
        let is_copy = source.is_some();
        let create = async { Ok(member.client.create(pool, spec, source).await?) };
        Ok(member.located(if is_copy {
            self.mover.unless_stopping(create).await?
        } else {
            create.await?
        }))
    }
}
