//! Attach and detach, and the failover between the two in a shared pool.

use std::sync::Arc;
use std::time::Duration;

use tonic::Code;

use super::members::GRACE;
use super::peer::ask;
use super::{Cluster, Error, Located, Peer, Reach, Result, proto};
use crate::pool::ImageId;
use crate::volume::{self, Attachment, Manner};

/// How long a holder has to confirm its detach. It may answer, and yet be cut off from the file server.
const CONFIRMS_WITHIN: Duration = Duration::from_secs(5);

impl Cluster {
    /// Gives the device's path on `node`.
    pub async fn attach(&self, id: ImageId, node: &str, wanted: Attachment) -> Result<String> {
        let peer = match self.locate_on(id.pool, node).await? {
            Some(peer) => peer,
            None => return Err(self.why_not_on(id, node).await?),
        };
        let Attachment { access, read_only, multi_node } = wanted;
        let request = proto::AttachRequest {
            id: id.to_string(),
            node: node.into(),
            access: Some(access.into()),
            read_only,
            multi_node,
        };
        let mut attached = ask!(peer, attach, request.clone()).await;
        if attached.as_ref().is_err_and(|error| error.is(Code::FailedPrecondition))
            && self.heed_taints(&peer, id).await?
        {
            attached = ask!(peer, attach, request).await;
        }
        Ok(attached?.device)
    }

    /// Takes the out-of-service taint for an operator's word on the nodes that never confirmed. Gives whether any has it.
    async fn heed_taints(&self, peer: &Peer, id: ImageId) -> Result<bool> {
        let Some(kubernetes) = &self.kubernetes else { return Ok(false) };
        let mut has_word = false;
        for node in ask!(peer, get, proto::ImageRequest { id: id.to_string() }).await?.departed {
            if kubernetes.is_out_of_service(&node).await? {
                detach_through(peer, id, Some(&node), Manner::Forced).await?;
                has_word = true;
            }
        }
        Ok(has_word)
    }

    async fn why_not_on(&self, id: ImageId, node: &str) -> Result<Error> {
        let Located { image, reach } = self.get(id).await?;
        if !self.may_have_node(node).await {
            return Ok(Error::NoSuchNode(node.into()));
        }
        Ok(match reach {
            Reach::Node(home) if image.holders.contains(&home) => volume::Error::AttachedTo(home).into(),
            Reach::Node(home) => Error::Pinned { home, wanted: node.into() },
            Reach::SharedPool(name) => {
                let report = self.members.of_node(node).and_then(|peer| peer.report());
                let clue = match report.as_ref().map(|report| report.pool(&name)) {
                    None => "it is not answering".into(),
                    Some(None) => "it has no pool of that name".into(),
                    Some(Some(pool)) => {
                        pool.problem.clone().unwrap_or("its pool of that name is another directory".into())
                    }
                };
                Error::PoolNotOnNode { pool: name, node: node.into(), clue }
            }
        })
    }

    pub async fn detach(&self, id: ImageId, node: Option<&str>, manner: Manner) -> Result<()> {
        let detached = async {
            let peer = self.locate(id.pool).await?;
            if !peer.shares(id.pool) {
                return detach_through(&peer, id, node, manner).await;
            }
            let nodes = match node {
                Some(node) => vec![node.into()],
                None => self.find(id).await?.map(|found| found.image.holders).unwrap_or_default(),
            };
            for node in nodes {
                self.detach_shared(id, &node, manner).await?;
            }
            Ok(())
        };
        self.unless_gone(id.pool, detached.await).await
    }

    /// Only the holder can confirm. If it does not, another node records the detach as unconfirmed.
    async fn detach_shared(&self, id: ImageId, node: &str, manner: Manner) -> Result<()> {
        if let Some(holder) = self.members.of_node(node).filter(|holder| holder.shares(id.pool)) {
            let patience = if holder.is_silent() { GRACE } else { CONFIRMS_WITHIN };
            match tokio::time::timeout(patience, detach_through(&holder, id, Some(node), manner)).await {
                Ok(Err(error)) if error.is(Code::Unavailable) || error.is(Code::Aborted) => {}
                Ok(outcome) => return outcome,
                Err(_elapsed) => {}
            }
        }
        let other: Arc<Peer> = self.locate_near(id.pool, |peer| peer.name() != node).await?;
        detach_through(&other, id, Some(node), manner).await
    }
}

async fn detach_through(peer: &Peer, id: ImageId, node: Option<&str>, manner: Manner) -> Result<()> {
    let manner = proto::detach_request::Manner::from(manner).into();
    ask!(peer, detach, proto::DetachRequest { id: id.to_string(), node: node.map(Into::into), manner }).await.map(drop)
}
