//! Finishes, when a pool is opened, what a crash cut short. It removes only what was never handed
//! out or was already deleted.

use super::{ImageId, Part, Pool, Record, Result};

impl Pool {
    /// Gives the records of attached volumes.
    pub(super) fn recover(&self) -> Result<Vec<Record>> {
        let mut attached = Vec::new();
        for id in self.directory.ids()? {
            match self.recover_image(id) {
                Ok(record) => attached.extend(record.filter(|record| !record.holders.is_empty())),
                Err(error) => {
                    tracing::warn!(%id, %error, "this image needs attention");
                    self.ledger.enter_unreadable(id);
                    self.unrecovered.lock().insert(id);
                }
            }
        }
        Ok(attached)
    }

    pub(super) fn retry_recovery(&self, id: ImageId) -> Result<()> {
        let mut unrecovered = self.unrecovered.lock();
        if unrecovered.contains(&id) {
            self.recover_image(id)?;
            unrecovered.remove(&id);
        }
        Ok(())
    }

    fn recover_image(&self, id: ImageId) -> Result<Option<Record>> {
        let stored = super::stored_record(&self.directory, id)?.filter(|record| !record.deleted);
        let Some(mut record) = stored else { return self.remove(id).map(|()| None) };
        if record.progress.is_some() {
            self.ledger.enter(&record);
            return Ok(None);
        }
        if self.directory.has(id, Part::Draft)? && !self.directory.has(id, Part::Image)? {
            self.directory.rename(id, Part::Draft, Part::Image)?;
        }
        // Growth lengthens the image before it is recorded.
        if let Some(image) = self.image_metadata(id)?
            && image.len() > record.size
            && image.len().is_multiple_of(crate::quantity::MIB)
        {
            record.size = image.len();
            self.replenish(&record, &self.image(&record, super::Lock::None)?);
            self.commit(&record)?;
        }
        if !self.directory.has(id, Part::Spare)? {
            _ = self.directory.make_spare(id);
        }
        self.ledger.enter(&record);
        Ok(Some(record))
    }
}
