//! The one command that a node answers itself, since its source lies on that node.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use tonic::Request;

use super::{Reply, Story, Unclaimed, proto, story, to_json};
use crate::controller::Error;
use crate::kubernetes::Reach;
use crate::node::{Access, Import, Node, Parameters};

pub struct NodeAdminService {
    pub node: Arc<Node>,
}

#[tonic::async_trait]
impl proto::node_admin_server::NodeAdmin for NodeAdminService {
    async fn import(&self, request: Request<proto::ImportRequest>) -> Reply<Story> {
        let node = Arc::clone(&self.node);
        let proto::ImportRequest { source, size, raw, filesystem, parameters, is_verbatim } =
            request.into_inner();
        let access = if raw { Access::Raw } else { Access::mount(&filesystem)? };
        let source = OsString::from_vec(source.into()).into();
        let parameters = Parameters::parse(&parameters)?;
        let is_shared = node
            .settings
            .pools
            .iter()
            .any(|pool| pool.name == parameters.pool && pool.sharing.is_some());
        let shared_pool = is_shared.then(|| parameters.pool.clone());
        story(|steps| async move {
            let import = Import { source, size, access, parameters, is_verbatim };
            let bar = steps.clone();
            let record = node
                .import(import, move |done, total| bar.progress("importing", done, total))
                .await?;
            let made = to_json(&Unclaimed {
                reach: Reach::of(&record, node.id(), shared_pool.as_deref()),
                record,
            });
            _ = steps.0.send(Ok(proto::Step { made, ..Default::default() }));
            Ok::<_, Error>(())
        })
    }
}
