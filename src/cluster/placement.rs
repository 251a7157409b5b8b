//! Chooses the pool for a new volume.

use std::sync::Arc;

use tonic::Code;

use super::members::gather;
use super::peer::ask;
use super::{Cluster, Error, Located, Peer, Reach, Result, proto, topology_value};
use crate::choice::choose;
use crate::pool::{ImageId, Key, Kind, PoolId, Room};
use crate::volume::{self, Parameters, VolumeSpec};

/// Where a volume may go, as values of the topology key.
#[derive(Clone, Debug, Default)]
pub struct Locality {
    /// Only here, if given: the pod is bound to this node, so another would be of no use.
    pub preferred: Option<String>,
    /// Anywhere, if `None`.
    pub allowed: Option<Vec<String>>,
}

impl Locality {
    pub(super) fn wants(&self, node: &str) -> bool {
        self.preferred.as_ref().map_or_else(|| self.allows(node), |preferred| *preferred == topology_value(node))
    }

    pub(super) fn allows(&self, node: &str) -> bool {
        self.allowed.as_ref().is_none_or(|allowed| allowed.contains(&topology_value(node)))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub available: u64,
    pub largest_volume: u64,
}

/// Where an earlier call sent a name.
pub(super) struct Earlier {
    pool: PoolId,
    /// Whether that call made the volume.
    pub exists: bool,
}

/// A node's pool of the wanted name, and its room.
type Offer = Result<Option<(PoolId, Room)>>;

impl Cluster {
    pub async fn create(&self, spec: &VolumeSpec, locality: &Locality) -> Result<Located> {
        if spec.parameters.follows && self.kubernetes.is_some() && self.steward.get().is_none() {
            return Err(Error::MobilityOff);
        }
        let created = match self.place(spec, locality).await {
            // The name's last volume moved away. Finding it, or that it has gone, clears the way.
            Err(Error::Elsewhere(_)) => self.place(spec, locality).await,
            created => created,
        }?;
        if let (Reach::Following { id, node }, Some(steward)) = (&created.reach, self.steward.get()) {
            steward.label(*id, node).await?;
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
                self.choose_pool(&spec.parameters, size, locality, Some(self.members.pool_of(source))).await?
            }
        };
        if self.decide(&spec.name, proposal, locality).await? != proposal {
            return Err(volume::Error::Busy(format!("{:?}", spec.name)).into());
        }
        let created = match spec.source {
            Some(source) => self.create_from(proposal, spec, source, earlier.as_ref()).await,
            None if earlier.as_ref().is_some_and(|earlier| earlier.exists) => self.create_again(proposal, spec).await,
            None => {
                let peer = self.locate_near(proposal, |peer| locality.wants(&peer.name())).await?;
                self.create_in(&peer, proposal, spec, None).await
            }
        };
        let left_nothing = [Code::ResourceExhausted, Code::OutOfRange, Code::InvalidArgument, Code::NotFound];
        match &created {
            Err(Error::Elsewhere(_)) => {
                drop(self.find(ImageId { kind: Kind::Volume, pool: proposal, key: Key::of(&spec.name) }).await?)
            }
            Err(error) if left_nothing.iter().any(|code| error.is(*code)) => {
                self.withdraw(Key::of(&spec.name), proposal).await
            }
            // The call that wrote the note may have failed in the meantime, and withdrawn it.
            Ok(_) if earlier.is_some() => drop(self.decide(&spec.name, proposal, locality).await?),
            _ => {}
        }
        created
    }

    /// The pool that has this name's volume or may have. A choice that came to nothing is withdrawn.
    async fn earlier_pool(&self, spec: &VolumeSpec, locality: &Locality) -> Result<Option<Earlier>> {
        let Some(pool) = self.recall(spec, locality).await? else { return Ok(None) };
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        let exists = self.find(id).await?.is_some();
        if !exists && self.members.all_of_pool(pool).iter().all(|peer| !peer.serves(pool)) && self.is_gone(pool).await?
        {
            self.withdraw(id.key, pool).await;
            return Ok(None);
        }
        if exists && self.members.pool_of(id) != pool {
            return Ok(Some(Earlier { pool, exists }));
        }
        let peer = self.locate_near(pool, |peer| locality.wants(&peer.name())).await?;
        let is_named = peer.report().and_then(|report| report.pool(&spec.parameters.pool)?.id) == Some(pool);
        let suits = |node: &String| locality.wants(node) || exists && locality.allows(node);
        if is_named && self.members.all_of_pool(pool).iter().any(|peer| suits(&peer.name())) {
            return Ok(Some(Earlier { pool, exists }));
        }
        if exists {
            let difference = format!("another pool, on node {:?}", peer.name());
            return Err(volume::Error::NameTaken { name: spec.name.clone(), difference }.into());
        }
        self.overrule(id.key, pool).await.map(|()| None)
    }

    /// Has the node that now has the volume compare it with the request.
    pub(super) async fn create_again(&self, pool: PoolId, spec: &VolumeSpec) -> Result<Located> {
        let id = ImageId { kind: Kind::Volume, pool, key: Key::of(&spec.name) };
        self.at_home(id, |peer| async move { self.create_in(&peer, pool, spec, None).await }).await
    }

    pub(super) async fn create_in(
        &self,
        peer: &Peer,
        pool: PoolId,
        spec: &VolumeSpec,
        origin: Option<proto::create_request::Origin>,
    ) -> Result<Located> {
        self.note_pools(peer).await?;
        let is_copy = origin.is_some();
        let request = proto::CreateRequest {
            pool: pool.to_string(),
            name: spec.name.clone(),
            size: Some(spec.size.into()),
            access: Some(spec.access.into()),
            parameters: spec.parameters.given.clone(),
            source: spec.source.map(|id| id.to_string()),
            is_read_only: spec.is_read_only,
            needs_shared_pool: spec.needs_shared_pool,
            mount_flags: spec.mount_flags.clone(),
            origin,
        };
        let create = ask!(peer, create, request);
        peer.located(if is_copy { self.unless_stopping(create).await? } else { create.await? })
    }

    /// The nodes that `locality` wants. One that has not yet told its name may be among them.
    pub(super) fn candidates(&self, locality: &Locality) -> Vec<Arc<Peer>> {
        let (mut named, nameless): (Vec<_>, Vec<_>) =
            self.members.all().into_iter().partition(|peer| peer.node().is_some());
        named.retain(|peer| locality.wants(&peer.name()));
        if locality.preferred.is_none() || named.is_empty() {
            named.extend(nameless);
        }
        named
    }

    /// The pool with most room, unless `near`, where the source is, has enough.
    async fn choose_pool(
        &self,
        parameters: &Parameters,
        size: u64,
        locality: &Locality,
        near: Option<PoolId>,
    ) -> Result<PoolId> {
        let candidates = self.candidates(locality);
        // With no choice to make, the node's own admission is the only check needed. But a scheduler has
        // a choice, and a copy must not be cut for a pool that has no room for it.
        let is_only_choice =
            |pool| candidates.len() == 1 && self.kubernetes.is_none() && near.is_none_or(|near| near == pool);
        if let [only] = &candidates[..]
            && !only.is_silent()
            && let Some(pool) = only.report().and_then(|report| report.pool(&parameters.pool)?.id)
            && is_only_choice(pool)
        {
            return Ok(pool);
        }

        let room_of = |room: Room| room.of(parameters.provisioning);
        let fits = |offer: &Offer| matches!(offer, Ok(Some((_, room))) if room_of(*room) >= size);
        // Only a choice between nodes takes exact figures.
        let enough = (candidates.len() == 1).then_some(size);
        let offers =
            gather(candidates.iter().map(|peer| self.offer(peer, parameters, locality, enough)).collect(), fits).await;
        let best = offers.iter().flatten().flatten().map(|(pool, room)| (room_of(*room), *pool));
        let best = best.max_by_key(|(room, pool)| (*room >= size && near == Some(*pool), *room, *pool));
        match (best, offers.into_iter().find_map(Result::err)) {
            // A lone node may have the volume already, and then needs no room.
            (Some((room, pool)), _) if room >= size || is_only_choice(pool) => Ok(pool),
            (_, Some(unanswered)) => Err(unanswered),
            (Some((most, _)), None) => Err(Error::NoRoom { pool: parameters.pool.clone(), wanted: size, most }),
            (None, None) => Err(self.no_candidate(&parameters.pool)),
        }
    }

    async fn offer(
        &self,
        peer: &Arc<Peer>,
        parameters: &Parameters,
        locality: &Locality,
        enough: Option<u64>,
    ) -> Offer {
        let report = self.hear(peer, proto::DescribeRequest { measure: Some(parameters.pool.clone()), enough }).await?;
        let Some(pool) = report.pool(&parameters.pool).filter(|_| locality.wants(&report.node)) else {
            return Ok(None);
        };
        match &pool.problem {
            // Kubernetes' notes show that the volume is not there, so its pod may as well go elsewhere.
            Some(problem) => {
                let code = if self.kubernetes.is_some() { Code::ResourceExhausted } else { Code::Unavailable };
                Err(Error::Refused { code, message: problem.clone() })
            }
            None => Ok(pool.id.zip(pool.room)),
        }
    }

    /// A name that no node has is a typing error. One that others have calls for another node.
    fn no_candidate(&self, pool: &str) -> Error {
        let peers = self.members.all();
        let reports: Vec<_> = peers.iter().filter_map(|peer| peer.report()).collect();
        let names: std::collections::BTreeMap<_, _> =
            reports.iter().flat_map(|report| &report.pools).map(|pool| (pool.name.as_str(), ())).collect();
        match choose("pool", pool, &Vec::from_iter(names)) {
            Err(unknown) if !reports.is_empty() && reports.len() == peers.len() => unknown.into(),
            _ => Error::NoCandidate(pool.into()),
        }
    }

    /// A pool that is out of reach has no room. A silent node is an error only if no other answers.
    pub async fn capacity(&self, parameters: &Parameters, only_shared: bool, locality: &Locality) -> Result<Capacity> {
        let candidates = self.candidates(locality);
        let offers =
            gather(candidates.iter().map(|peer| self.offer(peer, parameters, locality, None)).collect(), Result::is_ok)
                .await;
        let mut capacity = Capacity::default();
        let mut rooms: std::collections::BTreeMap<_, _> = offers.iter().flatten().flatten().copied().collect();
        rooms.retain(|pool, _| !only_shared || candidates.iter().any(|peer| peer.shares(*pool)));
        for room in rooms.values() {
            let free = room.of(parameters.provisioning).saturating_sub(parameters.header_size());
            capacity.available = capacity.available.saturating_add(free);
            capacity.largest_volume = capacity.largest_volume.max(free.min(room.largest));
        }
        if offers.iter().all(|offer| matches!(offer, Err(Error::Silent { .. }))) {
            offers.into_iter().try_for_each(|offer| offer.map(drop))?;
        }
        Ok(capacity)
    }
}
