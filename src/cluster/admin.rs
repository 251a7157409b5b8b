//! The controller's side of the commands that operators run.

use std::sync::Arc;

use futures::future::join_all;
use tonic::{Request, Response, Status};

use super::{Cluster, Error, Located, Reach, Result};
use crate::pool::{ImageId, Key, Kind};
use crate::volume::Manner;

pub mod proto {
    tonic::include_proto!("bowline.admin.v1");
}

pub struct AdminService {
    pub cluster: Arc<Cluster>,
}

impl Cluster {
    /// The volume with this id or, failing that, this name, which is also its PV's.
    async fn resolve(&self, given: &str) -> Result<Located> {
        let given = given.trim().to_ascii_lowercase();
        if let Some(id) = ImageId::parse(Kind::Volume, &given) {
            return self.get(id).await;
        }
        let in_pool = |pool| self.find(ImageId { kind: Kind::Volume, pool, key: Key::of(&given) });
        let mut answers = join_all(self.members.pools().into_iter().map(in_pool)).await;
        answers.sort_by_key(|answer| !matches!(answer, Ok(Some(_))));
        let answer = answers.into_iter().find_map(Result::transpose);
        answer.unwrap_or_else(|| Err(Error::NoSuchVolume(given)))
    }
}

#[tonic::async_trait]
impl proto::admin_server::Admin for AdminService {
    async fn force_detach(
        &self,
        request: Request<proto::ForceDetachRequest>,
    ) -> Result<Response<proto::ForceDetachReply>, Status> {
        let proto::ForceDetachRequest { volume, node, is_confirmed } = request.into_inner();
        let Located { image, reach } = self.cluster.resolve(&volume).await?;
        if let Reach::Node(home) = reach {
            return Err(Error::NothingToForce(home).into());
        }
        let mut nodes = [image.holders, image.departed].concat();
        nodes.retain(|holder| node.as_ref().is_none_or(|node| node.trim().eq_ignore_ascii_case(holder)));
        for node in nodes.iter().filter(|_| is_confirmed) {
            self.cluster.detach(image.id, Some(node), Manner::Forced).await?;
        }
        Ok(Response::new(proto::ForceDetachReply { id: image.id.to_string(), nodes }))
    }
}
