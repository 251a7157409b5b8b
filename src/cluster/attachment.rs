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
        let Attachment { access, read_only, multi_node } = wanted;
        let request = &proto::AttachRequest {
            id: id.to_string(),
            node: node.into(),
            access: Some(access.into()),
            read_only,
            multi_node,
        };
        let attach = |home: Arc<Peer>| async move {
            let peer = match self.among_nodes_of(id, home, node).await {
                Some(peer) => peer,
                None => self.bring(id, node).await?,
            };
            let mut attached = ask!(peer, attach, request.clone()).await;
            if attached.as_ref().is_err_and(|error| error.is(Code::FailedPrecondition))
                && self.heed_taints(&peer, id).await?
            {
                attached = ask!(peer, attach, request.clone()).await;
            }
            attached
        };
        Ok(self.not_found_if_lost(id, self.at_home(id, attach).await).await?.device)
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

    /// For a node that does not seem to have the volume: moves it there, or says why it cannot be.
    async fn bring(&self, id: ImageId, node: &str) -> Result<Arc<Peer>> {
        let Located { image, reach } = self.get(id).await?;
        if !self.may_have_node(node).await {
            return Err(Error::NoSuchNode(node.into()));
        }
        Err(match reach {
            Reach::Node(home) | Reach::Following { node: home, .. } if home == node => return self.node(node).await,
            Reach::Node(home) if image.holders.contains(&home) => volume::Error::AttachedTo(home).into(),
            Reach::Following { node: home, .. }
                if image.holders.contains(&home) && !self.drop_forgotten_holder(id).await? =>
            {
                volume::Error::AttachedTo(home).into()
            }
            Reach::Following { .. } => {
                Box::pin(self.fetch(id, node)).await?;
                return self.node(node).await;
            }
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
        let detach = |peer: Arc<Peer>| async move {
            if !peer.shares(id.pool) {
                // The volume may be on its way to that node, which wants it no more.
                if let Some(target) = node
                    .and_then(|node| self.members.of_node(node))
                    .filter(|target| target.name() != peer.name() && !target.is_silent())
                {
                    self.abandon_unless_ahead(id, &target).await;
                }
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
        match self.at_home(id, detach).await {
            // Only a volume that is attached nowhere moves.
            Err(Error::Stranded { .. }) => Ok(()),
            detached => self.unless_lost(id, detached).await,
        }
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
