//! The server's side of the commands that operators run.

mod check;
mod import;
mod mend;
mod repair;
mod survey;

use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Response, Status};
use tracing::Instrument;

pub use self::import::NodeAdminService;
use self::repair::RepairOrder;
pub use self::repair::Repaired;
use super::kubernetes::PoolNote;
use super::wire::{from_json, to_json};
use super::{Cluster, Error, Located, Reach, Result, Tls};
use crate::pool::{ImageId, Key, Kind, PoolId, Record};
use crate::volume::{Entry, Manner, Scope};

pub mod proto {
    tonic::include_proto!("bowline.admin.v1");
}

type Reply<T> = Result<Response<T>, Status>;
type Story = BoxStream<'static, Result<proto::Step, Status>>;

pub struct AdminService {
    pub cluster: Arc<Cluster>,
    pub tls: Option<Arc<Tls>>,
}

/// A volume that has no PV yet, with all that one needs.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct Unclaimed {
    pub record: Record,
    pub reach: Reach,
}

fn report(value: &impl serde::Serialize) -> Reply<proto::Report> {
    Ok(Response::new(proto::Report { json: to_json(value) }))
}

/// Tells the operator how a command is getting on.
#[derive(Clone)]
pub(super) struct Steps(mpsc::UnboundedSender<Result<proto::Step, Status>>);

impl Steps {
    /// Gives whether the operator is still there.
    pub fn progress(&self, subject: &str, done: u64, total: u64) -> bool {
        self.0.send(Ok(proto::Step { subject: subject.into(), done, total, ..Default::default() })).is_ok()
    }

    pub fn remark(&self, subject: &str, remark: &str) {
        tracing::info!("{subject} {remark}");
        _ = self.0.send(Ok(proto::Step { subject: subject.into(), remark: remark.into(), ..Default::default() }));
    }
}

/// Runs `work` to its end, so that an operator who leaves does not leave it between two steps.
fn story<F: Future<Output = Result<()>> + Send + 'static>(work: impl FnOnce(Steps) -> F) -> Reply<Story> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let work = work(Steps(sender.clone()));
    tokio::spawn(async move { work.await.map_err(|error| _ = sender.send(Err(error.into()))) }.in_current_span());
    Ok(Response::new(UnboundedReceiverStream::new(receiver).boxed()))
}

impl Cluster {
    /// The volume with this id, or this name, which is also its PV's, or this claim, as NAMESPACE/NAME.
    async fn resolve(&self, given: &str) -> Result<Located> {
        let given = given.trim().to_ascii_lowercase();
        if given.contains('/') {
            let found = self.only_one(Scope::Volumes, &given).await?;
            return self.get(found.ok_or(Error::NoSuchVolume(given))?.id).await;
        }
        let key = Key::of(&given);
        if let Some(id) = ImageId::parse(Kind::Volume, &given).or_else(|| self.members.guest_with(key)) {
            return self.get(id).await;
        }
        let in_pool = |pool| self.find(ImageId { kind: Kind::Volume, pool, key });
        let mut answers = join_all(self.members.pools().into_iter().map(in_pool)).await;
        answers.sort_by_key(|answer| !matches!(answer, Ok(Some(_))));
        let answer = answers.into_iter().find_map(Result::transpose);
        answer.unwrap_or(Err(Error::NoSuchVolume(given)))
    }

    /// The same or, failing that, a deleted volume or a snapshot.
    async fn resolve_image(&self, given: &str) -> Result<ImageId> {
        if let Ok(id) = given.trim().to_ascii_lowercase().parse() {
            return Ok(id);
        }
        let unknown = match self.resolve(given).await {
            Err(unknown @ Error::NoSuchVolume(_)) => unknown,
            found => return Ok(found?.image.id),
        };
        for scope in [Scope::Deleted, Scope::Snapshots] {
            if let Some(found) = self.only_one(scope, given).await? {
                return Ok(found.id);
            }
        }
        Err(unknown)
    }

    /// The image that is called so. While a pool is silent, only an id is sure to mean one.
    async fn only_one(&self, scope: Scope, given: &str) -> Result<Option<Entry>> {
        let (survey, id) = (self.survey(scope).await, given.trim().to_ascii_lowercase().parse().ok());
        let was_it = |image: &Entry| scope == Scope::Deleted && id.is_some() && image.source == id;
        let meant: Vec<_> = survey.images.iter().filter(|image| image.is_called(given) || was_it(image)).collect();
        match (&meant[..], survey.gaps().next().filter(|_| id.is_none() || meant.is_empty())) {
            (_, Some((pool, why))) => Err(Error::Refused {
                code: Code::Unavailable,
                message: format!(
                    "{given:?} may be in pool {:?} on {:?}: {}; name it by its id",
                    pool.name, pool.node, why.message
                ),
            }),
            ([] | [_], None) => Ok(meant.first().copied().cloned()),
            (all, None) => Err(Error::Ambiguous {
                given: given.into(),
                ids: all.iter().map(|image| image.id.to_string()).collect(),
            }),
        }
    }

    /// A node's name as it is spelt, if there is one that differs only in case.
    fn spelling_of(&self, given: &str) -> String {
        let (given, names) = (given.trim(), self.members.all().iter().map(|peer| peer.name()).collect::<Vec<_>>());
        let found = names.iter().filter(|name| name.eq_ignore_ascii_case(given)).max_by_key(|name| *name == given);
        found.map_or(given, String::as_str).into()
    }

    /// Gives whether the pool could be reached, and so is known to be empty.
    async fn retire(&self, pool: PoolId, is_confirmed: bool) -> Result<bool> {
        let is_reachable = match self.holdings(pool).await {
            Ok(0) => true,
            Ok(left) => return Err(Error::NotEmpty { subject: format!("pool {pool}"), left }),
            Err(error) if error.is(Code::Unavailable) => false,
            Err(error) => return Err(error),
        };
        let kubernetes = self.kubernetes.as_ref().ok_or(Error::NowhereToNote)?;
        if !kubernetes.pool_notes().await?.contains_key(&pool) {
            return Err(Error::NoSuchPool(pool.to_string()));
        }
        if is_confirmed {
            kubernetes.note_pool(pool, &PoolNote::Retired).await?;
            self.members.all_of_pool(pool).iter().for_each(|peer| peer.strike(pool));
        }
        Ok(is_reachable)
    }
}

#[tonic::async_trait]
impl proto::admin_server::Admin for AdminService {
    async fn force_detach(&self, request: Request<proto::ForceDetachRequest>) -> Reply<proto::ForceDetachReply> {
        let proto::ForceDetachRequest { volume, node, is_confirmed } = request.into_inner();
        let Located { image, reach } = self.cluster.resolve(&volume).await?;
        if let Reach::Node(home) | Reach::Following { node: home, .. } = reach {
            return Err(Error::NothingToForce(home).into());
        }
        // Whoever holds it beside a node that has departed, or since, is presumably well.
        let spares_holders = node.is_none() && !image.departed.is_empty();
        let mut nodes = if spares_holders { image.departed } else { [image.departed, image.holders].concat() };
        nodes.retain(|holder| node.as_ref().is_none_or(|node| node.trim().eq_ignore_ascii_case(holder)));
        for node in nodes.iter().filter(|_| is_confirmed) {
            self.cluster.detach(image.id, Some(node), Manner::Forced).await?;
        }
        Ok(Response::new(proto::ForceDetachReply { id: image.id.to_string(), nodes }))
    }

    async fn r#move(&self, request: Request<proto::MoveRequest>) -> Reply<Story> {
        let (cluster, proto::MoveRequest { volume, to }) = (Arc::clone(&self.cluster), request.into_inner());
        let Located { image, reach } = cluster.resolve(&volume).await?;
        if let Reach::SharedPool(pool) = reach {
            return Err(Error::NothingToMove(pool).into());
        }
        story(|steps| async move { cluster.move_by_hand(image.id, &cluster.spelling_of(&to), &steps).await })
    }

    async fn evacuate(&self, request: Request<proto::EvacuateRequest>) -> Reply<Story> {
        let (cluster, proto::EvacuateRequest { node, pool, to }) = (Arc::clone(&self.cluster), request.into_inner());
        let (node, to) = (cluster.spelling_of(&node), to.map(|to| cluster.spelling_of(&to)));
        if let Some(to) = &to {
            cluster.node(to).await?;
        }
        story(|steps| async move { cluster.evacuate(&node, pool.as_deref(), to.as_deref(), &steps).await })
    }

    async fn retire(&self, request: Request<proto::RetireRequest>) -> Reply<proto::RetireReply> {
        let proto::RetireRequest { pool, is_confirmed } = request.into_inner();
        let id = pool.trim().to_ascii_lowercase().parse().map_err(|_| Error::NoSuchPool(pool))?;
        Ok(Response::new(proto::RetireReply { is_reachable: self.cluster.retire(id, is_confirmed).await? }))
    }

    async fn survey(&self, request: Request<proto::SurveyRequest>) -> Reply<proto::Report> {
        report(&self.cluster.survey(from_json(&request.get_ref().scope)?).await)
    }

    async fn doctor(&self, _: Request<proto::Everything>) -> Reply<proto::Report> {
        report(&self.cluster.doctor(self.tls.as_deref()).await)
    }

    async fn check(&self, _: Request<proto::Everything>) -> Reply<proto::Report> {
        report(&self.cluster.check().await?)
    }

    async fn remove_orphan(&self, request: Request<proto::OrphanRequest>) -> Reply<proto::Step> {
        let proto::OrphanRequest { given, node, is_confirmed } = request.into_inner();
        let subject = match given.trim().starts_with("/dev/") {
            true => self.cluster.release_stray(given.trim(), node.as_deref(), is_confirmed).await?,
            false => self.cluster.delete_orphan(self.cluster.resolve_image(&given).await?, is_confirmed).await?,
        };
        Ok(Response::new(proto::Step { subject, ..Default::default() }))
    }

    async fn repair(&self, request: Request<proto::RepairRequest>) -> Reply<proto::Report> {
        let proto::RepairRequest { given, secrets, is_confirmed, description } = request.into_inner();
        let order = RepairOrder { secrets, description: from_json(&description)?, is_confirmed };
        report(&self.cluster.repair(&given, order).await?)
    }

    async fn undelete(&self, request: Request<proto::Subject>) -> Reply<proto::Report> {
        report(&self.cluster.undelete(&request.get_ref().given).await?)
    }

    async fn export(
        &self,
        request: Request<proto::Subject>,
    ) -> Reply<BoxStream<'static, Result<proto::Piece, Status>>> {
        Ok(Response::new(self.cluster.export(self.cluster.resolve_image(&request.get_ref().given).await?).await?))
    }
}
