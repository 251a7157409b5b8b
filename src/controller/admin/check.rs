//! Finds what Kubernetes, the pools and the kernels disagree about, and removes it on an operator's
//! word.

use std::collections::HashSet;
use std::sync::Arc;

use crate::controller::registry::Member;
use crate::controller::{Controller, Error, Result};
use crate::node::{self, Entry, Finding, KEPT_BEFORE_REPAIR, Level, Scope, Stray};
use crate::peer;
use crate::pool::{ImageId, Kind};
use crate::quantity::Bytes;

impl Controller {
    pub(super) async fn check(&self) -> Result<Vec<Finding>> {
        let survey = self.registry.survey(Scope::Volumes).await;
        let mut findings = Vec::new();
        let unchecked = |subject, why: &str| {
            Finding::new(Level::Fault, subject, format!("cannot be checked: {why}"))
        };
        findings.extend(
            survey
                .gaps()
                .map(|(pool, why)| unchecked(format!("{}/{}", pool.node, pool.name), &why.message)),
        );
        for (member, strays) in self.strays().await {
            let node = member.name();
            findings.extend(
                strays.as_ref().err().map(|error| unchecked(node.clone(), &error.to_string())),
            );
            for Stray { device, image } in strays.unwrap_or_default() {
                let fix = format!("`bowline remove-orphan {device} --node {node}` releases it");
                let message = format!(
                    "is a stray device: it maps {image}, and no attachment accounts for it; {fix}"
                );
                findings.push(Finding::new(Level::Fault, format!("{node}:{device}"), message));
            }
        }
        let Some(kubernetes) = &self.registry.kubernetes else { return Ok(findings) };

        let images = survey.images;
        let volumes = kubernetes.volumes().await?;
        let with_pv: HashSet<_> = volumes.iter().map(|volume| volume.id).collect();
        for image in images.iter().filter(|image| !with_pv.contains(&image.id)) {
            if !self.is_awaited(image).await? {
                let fix = "`bowline pvs` on its node prints one, and `bowline remove-orphan` \
                    deletes the volume";
                let is_rival = |other: &Entry| {
                    other.id != image.id
                        && image.claim.is_some()
                        && other.full_claim() == image.full_claim()
                };
                let rival = if images.iter().any(is_rival) {
                    ", and shares its claim with another volume"
                } else {
                    ""
                };
                findings.push(Finding::new(
                    Level::Fault,
                    image.id,
                    format!("{} has no PV{rival}; {fix}", describe(image)),
                ));
            }
        }
        let found: HashSet<_> = images.iter().map(|image| image.id).collect();
        for volume in volumes.iter().filter(|volume| !found.contains(&volume.id)) {
            if self
                .locator
                .unless_lost(volume.id, self.locator.find(volume.id).await)
                .await
                .is_ok_and(|found| found.is_none())
            {
                let message = format!(
                    "has no volume: {} is in no pool; bring its disk back, or delete the PV",
                    volume.id
                );
                findings.push(Finding::new(Level::Fault, format!("pv/{}", volume.name), message));
            }
        }
        let snapshots = self.registry.survey(Scope::Snapshots).await.images;
        if let Ok(handles) = kubernetes.snapshot_handles().await {
            findings.extend(snapshots.iter().filter(|image| !is_among(image, &handles)).map(
                |image| {
                    let message = format!(
                        "{} has no VolumeSnapshot; `bowline remove-orphan` deletes it",
                        describe(image)
                    );
                    Finding::new(Level::Advice, image.id, message)
                },
            ));
        }
        Ok(findings)
    }

    /// Whether the provisioner is about to make the volume's PV.
    async fn is_awaited(&self, image: &Entry) -> Result<bool> {
        let (Some(kubernetes), Some(namespace), Some(claim)) =
            (&self.registry.kubernetes, &image.namespace, &image.claim)
        else {
            return Ok(false);
        };
        Ok(kubernetes
            .unbound_claim(namespace, claim)
            .await?
            .is_some_and(|uid| image.name.ends_with(&uid)))
    }

    async fn strays(&self) -> Vec<(Arc<Member>, peer::Result<Vec<Stray>>)> {
        self.registry.ask_all(|member| async move { member.client.strays(None).await }).await
    }

    /// Returns what is, or would be, done.
    pub(super) async fn release_stray(
        &self,
        device: &str,
        node: Option<&str>,
        is_confirmed: bool,
    ) -> Result<String> {
        let with_node = |(member, strays): (Arc<Member>, peer::Result<Vec<_>>)| {
            strays.into_iter().flatten().map(move |stray| (member.name(), stray))
        };
        let mut strays: Vec<(_, Stray)> =
            self.strays().await.into_iter().flat_map(with_node).collect();
        let node = node.map(|node| self.spelling_of(node));
        strays.retain(|(found, stray)| {
            stray.device == device && node.as_ref().is_none_or(|node| node == found)
        });
        let (node, image) = match &strays[..] {
            [] => return Err(node::Error::NotStray(device.into()).into()),
            [(node, stray)] => (node, stray.image),
            _ => {
                return Err(Error::NoOrphan(
                    "several nodes have such a device; name one with --node".into(),
                ));
            }
        };
        if is_confirmed {
            let member = self.registry.node(node).await?;
            member.client.strays(Some(device)).await?;
        }
        Ok(format!("{device} on {node}, which maps {image}; the image stays"))
    }

    /// Deletes a volume with no PV, or a snapshot that Kubernetes does not know. Returns what is,
    /// or would be, deleted.
    pub(super) async fn delete_orphan(&self, id: ImageId, is_confirmed: bool) -> Result<String> {
        let mut images = Vec::new();
        for scope in [Scope::Volumes, Scope::Snapshots, Scope::Deleted]
            .into_iter()
            .filter(|scope| scope.kind() == id.kind)
        {
            images.extend(
                self.registry.survey(scope).await.images.into_iter().filter(|image| image.id == id),
            );
        }
        let Some(image) = images.pop() else {
            return self.locator.get(id).await.and(Err(node::Error::NotFound(id).into()));
        };
        let objection = match (id.kind, &self.registry.kubernetes) {
            (Kind::Snapshot, _)
                if image.kept_until.is_some() || image.name.starts_with(KEPT_BEFORE_REPAIR) =>
            {
                None
            }
            (_, None) => Some("without Kubernetes, nothing tells whether it is wanted".into()),
            (Kind::Snapshot, Some(kubernetes)) => {
                is_among(&image, &kubernetes.snapshot_handles().await?)
                    .then(|| "delete its VolumeSnapshot instead".into())
            }
            (Kind::Volume, Some(_)) if self.is_awaited(&image).await? => {
                Some("its claim is waiting for it".into())
            }
            (Kind::Volume, Some(kubernetes)) => {
                let mut names =
                    kubernetes.volumes().await?.into_iter().map(|volume| (volume.name, volume.id));
                let mut replaced =
                    kubernetes.replacements().await?.into_iter().map(|note| (note.volume, note.id));
                let has_it = |(_, of): &(String, ImageId)| *of == id;
                let name = names.find(has_it).or(replaced.find(has_it));
                name.map(|(name, _)| format!("it has the PV {name}"))
            }
        };
        match objection {
            Some(objection) => return Err(Error::NoOrphan(objection)),
            None if is_confirmed && id.kind == Kind::Volume => self.delete(id).await?,
            None if is_confirmed => self.delete_image(id).await?,
            None => {}
        }
        let fate = if id.kind == Kind::Volume {
            ", and its data unless its pool keeps deleted volumes"
        } else {
            ""
        };
        Ok(format!("{id}, {}{fate}", describe(&image)))
    }
}

fn is_among(snapshot: &Entry, handles: &[ImageId]) -> bool {
    handles.contains(&snapshot.id)
        || snapshot.source.is_some_and(|source| handles.contains(&source))
}

fn describe(image: &Entry) -> String {
    let kind = image.id.kind;
    let name = image.full_claim().unwrap_or_else(|| image.name.clone());
    format!(
        "the {} {kind} of {name:?} on {}",
        Bytes(image.size),
        image.node.as_ref().unwrap_or(&image.pool)
    )
}
