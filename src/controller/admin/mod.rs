//! The server's side of the commands that operators run.

mod check;
mod doctor;
mod evacuation;
mod import;
mod names;
mod repair;
mod retire;
mod retrieval;

use std::sync::Arc;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Request, Response, Status};
use tracing::Instrument;

pub use self::import::NodeAdminService;
use self::repair::RepairOrder;
pub use self::repair::Repaired;
use super::{Controller, Error, Located, Result};
use crate::kubernetes::Reach;
use crate::node::DetachMode;
use crate::peer::{Tls, from_json, to_json};
use crate::pool::Record;

pub mod proto {
    tonic::include_proto!("bowline.admin.v1");
}

type Reply<T> = Result<Response<T>, Status>;
type Story = BoxStream<'static, Result<proto::Step, Status>>;

pub struct AdminService {
    pub controller: Arc<Controller>,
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
struct Steps(mpsc::UnboundedSender<Result<proto::Step, Status>>);

impl Steps {
    /// Returns whether the operator is still there.
    pub fn progress(&self, subject: &str, done: u64, total: u64) -> bool {
        self.0
            .send(Ok(proto::Step { subject: subject.into(), done, total, ..Default::default() }))
            .is_ok()
    }

    pub fn remark(&self, subject: &str, remark: &str) {
        tracing::info!("{subject} {remark}");
        _ = self.0.send(Ok(proto::Step {
            subject: subject.into(),
            remark: remark.into(),
            ..Default::default()
        }));
    }
}

/// Runs `work` to its end, so that an operator who leaves does not leave it between two steps.
fn story<F: Future<Output = Result<()>> + Send + 'static>(
    work: impl FnOnce(Steps) -> F,
) -> Reply<Story> {
    let (sender, receiver) = mpsc::unbounded_channel();
    let work = work(Steps(sender.clone()));
    tokio::spawn(
        async move { work.await.map_err(|error| _ = sender.send(Err(error.into()))) }
            .in_current_span(),
    );
    Ok(Response::new(UnboundedReceiverStream::new(receiver).boxed()))
}

#[tonic::async_trait]
impl proto::admin_server::Admin for AdminService {
    async fn force_detach(
        &self,
        request: Request<proto::ForceDetachRequest>,
    ) -> Reply<proto::ForceDetachReply> {
        let proto::ForceDetachRequest { volume, node, is_confirmed } = request.into_inner();
        let Located { image, reach } = self.controller.resolve(&volume).await?;
        if let Reach::Node(home) | Reach::Following { node: home, .. } = reach {
            return Err(Error::NothingToForce(home).into());
        }
        // Whoever holds it beside a node that has departed, or since, is presumably well.
        let spares_holders = node.is_none() && !image.departed.is_empty();
        let mut nodes =
            if spares_holders { image.departed } else { [image.departed, image.holders].concat() };
        nodes.retain(|holder| {
            node.as_ref().is_none_or(|node| node.trim().eq_ignore_ascii_case(holder))
        });
        for node in nodes.iter().filter(|_| is_confirmed) {
            self.controller.detach(image.id, Some(node), DetachMode::Forced).await?;
        }
        Ok(Response::new(proto::ForceDetachReply { id: image.id.to_string(), nodes }))
    }

    async fn r#move(&self, request: Request<proto::MoveRequest>) -> Reply<Story> {
        let controller = Arc::clone(&self.controller);
        let proto::MoveRequest { volume, to } = request.into_inner();
        let Located { image, reach } = controller.resolve(&volume).await?;
        if let Reach::SharedPool(pool) = reach {
            return Err(Error::NothingToMove(pool).into());
        }
        story(|steps| async move {
            controller.move_by_hand(image.id, &controller.spelling_of(&to), &steps).await
        })
    }

    async fn evacuate(&self, request: Request<proto::EvacuateRequest>) -> Reply<Story> {
        let controller = Arc::clone(&self.controller);
        let proto::EvacuateRequest { node, pool, to } = request.into_inner();
        let node = controller.spelling_of(&node);
        let to = to.map(|to| controller.spelling_of(&to));
        if let Some(to) = &to {
            controller.registry.node(to).await?;
        }
        story(|steps| async move {
            controller.evacuate(&node, pool.as_deref(), to.as_deref(), &steps).await
        })
    }

    async fn retire(&self, request: Request<proto::RetireRequest>) -> Reply<proto::RetireReply> {
        let proto::RetireRequest { pool, is_confirmed } = request.into_inner();
        let id = pool.trim().to_ascii_lowercase().parse().map_err(|_| Error::NoSuchPool(pool))?;
        Ok(Response::new(proto::RetireReply {
            is_reachable: self.controller.retire(id, is_confirmed).await?,
        }))
    }

    async fn survey(&self, request: Request<proto::SurveyRequest>) -> Reply<proto::Report> {
        report(&self.controller.registry.survey(from_json(&request.get_ref().scope)?).await)
    }

    async fn doctor(&self, _: Request<proto::Everything>) -> Reply<proto::Report> {
        report(&self.controller.doctor(self.tls.as_deref()).await)
    }

    async fn check(&self, _: Request<proto::Everything>) -> Reply<proto::Report> {
        report(&self.controller.check().await?)
    }

    async fn remove_orphan(&self, request: Request<proto::OrphanRequest>) -> Reply<proto::Step> {
        let proto::OrphanRequest { given, node, is_confirmed } = request.into_inner();
        let subject = match given.trim().starts_with("/dev/") {
            true => {
                self.controller.release_stray(given.trim(), node.as_deref(), is_confirmed).await?
            }
            false => {
                self.controller
                    .delete_orphan(self.controller.resolve_image(&given).await?, is_confirmed)
                    .await?
            }
        };
        Ok(Response::new(proto::Step { subject, ..Default::default() }))
    }

    async fn repair(&self, request: Request<proto::RepairRequest>) -> Reply<proto::Report> {
        let proto::RepairRequest { given, secrets, is_confirmed, description } =
            request.into_inner();
        let order = RepairOrder { secrets, description: from_json(&description)?, is_confirmed };
        report(&self.controller.repair(&given, order).await?)
    }

    async fn undelete(&self, request: Request<proto::Subject>) -> Reply<proto::Report> {
        report(&self.controller.undelete(&request.get_ref().given).await?)
    }

    async fn export(
        &self,
        request: Request<proto::Subject>,
    ) -> Reply<BoxStream<'static, Result<proto::Piece, Status>>> {
        Ok(Response::new(
            self.controller
                .export(self.controller.resolve_image(&request.get_ref().given).await?)
                .await?,
        ))
    }
}
