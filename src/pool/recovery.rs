//! Finishes what a crash cut short: when a pool is opened and, since any node of a shared pool may
//! have crashed, whenever an image there is locked. It removes only what was never handed out or
//! was already deleted.

use super::{CrossNodeLock, Error, ImageId, Part, Pool, Record, Result};

impl Pool {
    /// Returns the records of attached volumes.
    pub(super) fn recover(&self) -> Result<Vec<Record>> {
        self.ledger.catch_up()?;
        let mut ids = self.directory.ids()?;
        let mut attached = Vec::new();
        ids.extend(self.ledger.terms().into_keys());
        for id in ids {
            self.recall_departure(id)?;
            let recovered = match self.lock_across_nodes(id) {
                Ok(None) => self.recover_image(id),
                Ok(Some(_)) | Err(Error::Contended(_)) => self.record(id),
                Err(error) => Err(error),
            };
            match recovered {
                Ok(record) => attached.extend(record.filter(|record| !record.holders.is_empty())),
                Err(error) => {
                    tracing::warn!(%id, %error, "this image needs attention");
                    self.ledger.enter_unreadable(id);
                    self.recover_before_next_use(id);
                }
            }
        }
        Ok(attached)
    }

    /// Keeps other nodes from changing an image. A local pool has none to keep out.
    pub fn lock_across_nodes(&self, id: ImageId) -> Result<Option<CrossNodeLock<'_>>> {
        let Some(folders) = &self.directory.folders else { return Ok(None) };
        let lock = folders.lock_across_nodes(id)?;
        match self.recover_image(id) {
            // Whoever needs the record meets these again, and a device can be released without it.
            Ok(_) | Err(Error::DamagedRecord { .. } | Error::NewerFormat { .. }) => Ok(Some(lock)),
            Err(error) => Err(error),
        }
    }

    /// A shared pool recovers an image whenever it is locked.
    pub(super) fn recover_before_next_use(&self, id: ImageId) {
        self.unrecovered.lock().extend((!self.is_shared()).then_some(id));
    }

    pub(super) fn retry_recovery(&self, id: ImageId) -> Result<()> {
        let mut unrecovered = self.unrecovered.lock();
        if unrecovered.contains(&id) {
            self.recover_image(id)?;
            unrecovered.remove(&id);
        }
        Ok(())
    }

    pub(super) fn recover_image(&self, id: ImageId) -> Result<Option<Record>> {
        let stored = super::stored_record(&self.directory, id)?.filter(|record| !record.deleted);
        let Some(mut record) = stored else { return self.remove(id).map(|()| None) };
        if !self.is_shared() {
            _ = self.directory.refresh_spare(id);
        }
        if record.progress.is_some() {
            self.ledger.enter(&record);
            return Ok(None);
        }
        if self.directory.has(id, Part::Draft)? && !self.directory.has(id, Part::Image)? {
            self.directory.rename(id, Part::Draft, Part::Image)?;
        }
        // Growth lengthens the image before it is recorded.
        if self.image_metadata(id)?.is_some_and(|image| image.len() > record.size)
            && let Some(image) = self.directory.fresh_metadata(id, Part::Image)?
            && image.len() > record.size
            && image.len().is_multiple_of(record.layout.sector_size.into())
        {
            record.size = image.len();
            record.requested = None;
            self.replenish(&record, &self.image(&record, super::Lock::LeaseOnly)?);
            self.commit(&record)?;
        }
        if !self.is_shared() || !self.ledger.agrees_with(&record) {
            // An earlier version may have reflinked it, and its device may be in use.
            if record.has_shared_blocks && !record.is_sealed() {
                _ = self
                    .image(&record, super::Lock::LeaseOnly)
                    .and_then(|image| self.limit_copy_on_write(&image));
            }
            self.ledger.enter_unmeasured(&record);
        }
        Ok(Some(record))
    }
}
