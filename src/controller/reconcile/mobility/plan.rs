//! Works out which nodes should have each volume's label, and which a guard.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::controller::moves::{Mover, Rooms};
use crate::kubernetes::view::{Pod, View};
use crate::pool::ImageId;

/// The pods of each volume, each with all of its volumes.
pub struct Users(HashMap<ImageId, Vec<(Pod, Vec<ImageId>)>>);

impl Users {
    pub fn new(view: &View, pods: Vec<Pod>) -> Self {
        let by_claim: HashMap<_, _> = view
            .volumes
            .values()
            .filter_map(|volume| Some((&volume.claim.as_ref()?.0, volume.id)))
            .collect();
        let mut users = HashMap::<_, Vec<_>>::new();
        for pod in pods {
            let ids: Vec<_> =
                pod.claims.iter().filter_map(|claim| by_claim.get(claim).copied()).collect();
            ids.iter()
                .for_each(|id| users.entry(*id).or_default().push((pod.clone(), ids.clone())));
        }
        Self(users)
    }

    fn pods(&self, id: ImageId) -> impl Iterator<Item = &Pod> {
        self.0.get(&id).into_iter().flatten().map(|(pod, _)| pod)
    }

    /// The nodes that its pods are bound to.
    fn bound(&self, id: ImageId) -> impl Iterator<Item = String> {
        self.pods(id).filter_map(|pod| pod.node.clone())
    }

    /// The volume, and those that a pod needs on the same node.
    fn together_with(&self, id: ImageId) -> BTreeSet<ImageId> {
        self.0
            .get(&id)
            .into_iter()
            .flatten()
            .flat_map(|(_, ids)| ids)
            .copied()
            .chain([id])
            .collect()
    }
}

#[derive(Default)]
pub struct Plan {
    pub labels: HashMap<String, HashSet<ImageId>>,
    pub guarded: HashSet<String>,
    /// Volumes whose node is not known at present. Their labels stay as they are.
    pub unplaced: HashSet<ImageId>,
    /// Volumes that have to move and have no pod on any node: where to, and with which others.
    pub podless: HashMap<ImageId, (String, Vec<ImageId>)>,
    /// Volumes that have to move and cannot, and why.
    pub stuck: Vec<(ImageId, String)>,
}

/// The nodes that a pod's volumes may go to, best first, or why there are none.
type Takers = Result<Vec<String>, String>;

impl Plan {
    pub async fn make(mover: &Mover, view: &View, users: &Users) -> Self {
        // Read before the holders, so that a move which ends in between is seen one way or the
        // other.
        let mut plan = Self { guarded: mover.targets().into_iter().collect(), ..Self::default() };
        let (mut rooms, mut judged) = (Rooms::new(&mover.registry), HashMap::<_, Takers>::new());
        let mut ids: Vec<_> =
            view.volumes.values().filter(|volume| volume.follows).map(|volume| volume.id).collect();
        // Room goes first to pods that are on their new nodes, then to those that wait, and last to
        // those yet to leave.
        ids.sort_by_cached_key(|id| {
            (
                users.bound(*id).next().map_or(1, |node| {
                    if Some(node) == mover.registry.node_of(*id) { 2 } else { 0 }
                }),
                *id,
            )
        });

        for id in ids {
            let Some(holder) = mover.registry.node_of(id) else {
                plan.unplaced.insert(id);
                continue;
            };
            // A pod that an operator restarts must not be scheduled back to the holder.
            let destination = mover
                .registry
                .destination_of(id)
                .filter(|node| view.nodes.get(node).is_some_and(|node| !node.is_cordoned));
            let bound = users
                .pods(id)
                .filter(|pod| !(pod.is_ending && destination.is_some()))
                .filter_map(|pod| pod.node.clone());
            let mut nodes: Vec<_> =
                bound.chain([destination.clone().unwrap_or(holder.clone())]).collect();

            let movers: Vec<_> =
                users.together_with(id).into_iter().filter(|id| view.volumes[id].follows).collect();
            if !judged.contains_key(&movers) {
                judged
                    .insert(movers.clone(), takers(mover, view, users, &movers, &mut rooms).await);
            }
            let takers = &judged[&movers];
            let must_leave = view.is_draining(&holder);
            let is_down =
                mover.registry.member_of(&holder).is_some_and(|member| member.is_silent());
            match (
                destination
                    .or_else(|| takers.as_ref().ok()?.first().filter(|_| must_leave).cloned()),
                takers,
            ) {
                _ if is_down && users.pods(id).any(|pod| pod.node.is_none()) => {
                    plan.stuck.push((
                        id,
                        format!("waits for {holder}, which has its only copy and is not answering"),
                    ));
                }
                (Some(target), _) if users.bound(id).next().is_none() => {
                    drop(plan.podless.insert(id, (target, movers)))
                }
                (None, Err(why)) if must_leave => {
                    plan.stuck.push((id, format!("cannot leave {holder}: {why}")))
                }
                _ => {}
            }
            nodes.extend(takers.iter().flatten().cloned());
            // Wherever it may go, so that the guard is running before it gets there.
            plan.guarded.extend(nodes.iter().cloned().chain([holder]));
            nodes.into_iter().for_each(|node| _ = plan.labels.entry(node).or_default().insert(id));
        }
        plan.guarded.retain(|node| view.nodes.get(node).is_some_and(|node| !node.keeps_volumes));
        plan
    }
}

/// There are none while the volumes have no cause to move. Their room is counted as taken on each,
/// so that two pods are not both let onto a node that has room for one.
async fn takers(
    mover: &Mover,
    view: &View,
    users: &Users,
    movers: &[ImageId],
    rooms: &mut Rooms<'_>,
) -> Takers {
    let node_of = |id: &ImageId| mover.registry.node_of(*id);
    let homes: BTreeSet<_> = movers
        .iter()
        .flat_map(|id| users.together_with(*id))
        .filter_map(|id| node_of(&id))
        .collect();
    let destination = movers.iter().find_map(|id| mover.registry.destination_of(*id));
    let is_leaving = movers.iter().filter_map(node_of).any(|home| view.is_draining(&home));
    let is_split = homes.len() > 1
        && movers.iter().flat_map(|id| users.pods(*id)).any(|pod| pod.node.is_none());
    if !is_leaving && !is_split && destination.is_none() {
        return Ok(Vec::new());
    }

    let mut cargo = Vec::new();
    for id in movers {
        cargo.push(mover.cargo(*id).await.map_err(|error| error.to_string())?);
    }
    let mut takers = rooms.takers(view.takers_of(movers), &cargo).await;
    let chosen = movers
        .iter()
        .flat_map(|id| users.bound(*id))
        .find(|node| takers.contains(node) && is_leaving)
        .or(destination);
    let is_favoured = |node: &String| {
        chosen.as_ref().map_or(!is_leaving && homes.contains(node), |chosen| chosen == node)
    };
    if takers.iter().any(is_favoured) {
        takers.retain(is_favoured);
    }
    for node in &takers {
        rooms.take(node, &cargo).await;
    }
    let why = "no other node that takes pods, and that its class allows, has the pool and room for \
        all of its pod's volumes";
    Some(takers).filter(|takers| !takers.is_empty()).ok_or(why.into())
}
