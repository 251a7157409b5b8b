//! Attach and detach, and what may come between the two: a failover in a shared pool, or a move.

use std::sync::Arc;
use std::time::Duration;

use tonic::Code;

use super::registry::Member;
use super::{Controller, Error, Located, Result};
use crate::kubernetes::Reach;
use crate::node::{self, Attachment, DetachMode};
use crate::peer::deadlines::BRIEF;
use crate::pool::ImageId;

/// How long a holder has to confirm its detach. It may answer, and yet be cut off from the file
/// server.
const CONFIRMS_WITHIN: Duration = Duration::from_secs(5);
/// Each holds one of the attacher's workers, and the rest must stay free for volumes that need no
/// move.
pub(super) const MOST_HELD_ATTACHES: usize = 32;

impl Controller {
    /// Returns the device's path on `node`.
    pub async fn attach(&self, id: ImageId, node: &str, wanted: Attachment) -> Result<String> {
        let attach = |home: Arc<Member>| async move {
            let member = match self.registry.among_nodes_of(id, home, node).await {
                Some(member) => member,
                None => self.bring(id, node).await?,
            };
            let mut attached = member.client.attach(id, node, wanted).await;
            if attached.as_ref().is_err_and(|error| error.is(Code::FailedPrecondition))
                && self.force_tainted_holders(&member, id).await?
            {
                attached = member.client.attach(id, node, wanted).await;
            }
            Ok::<_, Error>(attached?)
        };
        self.locator.not_found_if_lost(id, self.locator.at_home(id, attach).await).await
    }

    /// The out-of-service taint is an operator's word that a node has stopped. This forces the
    /// detach of each such node that never confirmed its own, and returns whether there was any.
    async fn force_tainted_holders(&self, member: &Member, id: ImageId) -> Result<bool> {
        let Some(kubernetes) = &self.registry.kubernetes else { return Ok(false) };
        let mut has_forced = false;
        for node in member.client.get(id).await?.departed {
            if kubernetes.is_out_of_service(&node).await? {
                member.client.detach(id, Some(&node), DetachMode::Forced).await?;
                has_forced = true;
            }
        }
        Ok(has_forced)
    }

    /// For a node that does not seem to have the volume: moves it there, or says why it cannot be.
    async fn bring(&self, id: ImageId, node: &str) -> Result<Arc<Member>> {
        let Located { image, reach } = self.locator.get(id).await?;
        if !self.registry.may_have_node(node).await {
            return Err(Error::NoSuchNode(node.into()));
        }
        Err(match reach {
            Reach::Node(home) | Reach::Following { node: home, .. } if home == node => {
                return self.registry.node(node).await;
            }
            Reach::Node(home) if image.holders.contains(&home) => {
                node::Error::AttachedTo(home).into()
            }
            Reach::Following { node: home, .. }
                if image.holders.contains(&home) && !self.drop_forgotten_holder(id).await? =>
            {
                node::Error::AttachedTo(home).into()
            }
            Reach::Following { .. } => {
                Box::pin(self.fetch(id, node)).await?;
                return self.registry.node(node).await;
            }
            Reach::Node(home) => Error::Pinned { home, wanted: node.into() },
            Reach::SharedPool(name) => {
                let report = self.registry.member_of(node).and_then(|member| member.report());
                let clue = match report.as_ref().map(|report| report.pool(&name)) {
                    None => "it is not answering".into(),
                    Some(None) => "it has no pool of that name".into(),
                    Some(Some(pool)) => pool
                        .problem
                        .clone()
                        .unwrap_or("its pool of that name is another directory".into()),
                };
                Error::PoolNotOnNode { pool: name, node: node.into(), clue }
            }
        })
    }

    /// Brings a volume that follows its pod to `node`, holding the call open meanwhile.
    async fn fetch(&self, id: ImageId, node: &str) -> Result<()> {
        let _held = self
            .held_attaches
            .try_acquire()
            .map_err(|_| Error::TooManyMoves(MOST_HELD_ATTACHES))?;
        match &self.mobility {
            Some(mobility) => mobility.fetch(id, node).await,
            None => self.mover.relocate(id, node, &|_, _| true).await,
        }
    }

    pub async fn detach(&self, id: ImageId, node: Option<&str>, mode: DetachMode) -> Result<()> {
        let detach = |member: Arc<Member>| async move {
            if !member.has_shared(id.pool) {
                // The volume may be on its way to that node, which wants it no more.
                if let Some(target) = node
                    .and_then(|node| self.registry.member_of(node))
                    .filter(|target| target.name() != member.name() && !target.is_silent())
                {
                    self.mover.abandon_unless_ahead(id, &target).await;
                }
                return Ok(member.client.detach(id, node, mode).await?);
            }
            let nodes = match node {
                Some(node) => vec![node.into()],
                None => self
                    .locator
                    .find(id)
                    .await?
                    .map(|found| found.image.holders)
                    .unwrap_or_default(),
            };
            for node in nodes {
                self.detach_shared(id, &node, mode).await?;
            }
            Ok::<_, Error>(())
        };
        match self.locator.at_home(id, detach).await {
            // Only a volume that is attached nowhere moves.
            Err(Error::Stranded { .. }) => Ok(()),
            detached => self.locator.unless_lost(id, detached).await,
        }
    }

    /// Only the holder can confirm. If it does not, another node records the detach as unconfirmed.
    async fn detach_shared(&self, id: ImageId, node: &str, mode: DetachMode) -> Result<()> {
        if let Some(holder) =
            self.registry.member_of(node).filter(|holder| holder.has_shared(id.pool))
        {
            let deadline = if holder.is_silent() { BRIEF } else { CONFIRMS_WITHIN };
            match tokio::time::timeout(deadline, holder.client.detach(id, Some(node), mode)).await {
                Ok(Err(error)) if error.is(Code::Unavailable) || error.is(Code::Aborted) => {}
                Ok(outcome) => return Ok(outcome?),
                Err(_elapsed) => {}
            }
        }
        let other = self.registry.locate_near(id.pool, |member| member.name() != node).await?;
        Ok(other.client.detach(id, Some(node), mode).await?)
    }

    /// A volume that was detached while its Node was deleted still has its holder when the disk
    /// returns. This detaches it for real, which a volume in use refuses. Returns whether it did.
    pub(super) async fn drop_forgotten_holder(&self, id: ImageId) -> Result<bool> {
        let Some(kubernetes) = &self.registry.kubernetes else { return Ok(false) };
        let Some(holder) = self.locator.get(id).await?.image.holders.pop() else {
            return Ok(false);
        };
        if kubernetes.wants_attached(id, &holder).await? {
            return Ok(false);
        }
        self.detach(id, Some(&holder), DetachMode::Orderly).await.map(|()| true)
    }
}
