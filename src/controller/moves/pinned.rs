//! Moves a volume whose PV names its node, which takes a new PV.

use super::{Mover, Observer};
use crate::controller::Result;
use crate::kubernetes::Kubernetes;
use crate::pool::ImageId;

impl Mover {
    /// Moves a volume whose PV names its node, and replaces that PV.
    pub async fn relocate_with_pv(
        &self,
        kubernetes: &Kubernetes,
        pv: &str,
        id: ImageId,
        node: &str,
        observer: Observer<'_>,
    ) -> Result<()> {
        let _not_swept = self.replacing.read().await;
        kubernetes.note_replacement(pv, id).await?;
        let moved =
            kubernetes.renewing_replacement(pv, id, self.relocate(id, node, observer)).await;
        let home = match &moved {
            Ok(()) => node.into(),
            // The handover may yet take effect, so the note stays for the sweep.
            Err(error) if error.is_inconclusive() => return moved,
            // Even a final error may have come after the handover.
            Err(_) => match self.locator.present_copy(id).await {
                Ok((home, _)) => home.name(),
                Err(_) => return moved,
            },
        };
        let replace = async {
            // Another move of this volume may have failed meanwhile, and dropped the note.
            kubernetes.note_replacement(pv, id).await?;
            kubernetes.repoint(pv, &home).await?;
            kubernetes.drop_replacement(pv).await
        };
        moved.and(replace.await.map_err(Into::into))
    }

    /// Replaces the PVs that a controller which died had not got to, and drops the notes of moves
    /// that came to nothing.
    pub async fn finish_replacements(&self, kubernetes: &Kubernetes) -> Result<()> {
        let Ok(_alone) = self.replacing.try_write() else { return Ok(()) };
        for note in kubernetes.replacements().await? {
            let Ok(home) = self
                .locator
                .unless_lost(note.id, self.locator.present_copy(note.id).await.map(Some))
                .await
            else {
                continue;
            };
            // If the PV is right as it is, its volume may be about to move.
            let is_over = match home {
                Some((home, _)) => kubernetes.repoint(&note.volume, &home.name()).await?,
                None => true,
            };
            if is_over {
                kubernetes.drop_replacement(&note.volume).await?;
            } else if note.is_stale {
                kubernetes.drop_stale_replacement(&note).await?;
            }
        }
        Ok(())
    }
}
