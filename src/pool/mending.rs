//! What is needed to replace a damaged record.

use std::fs::File;

use rustix::fs::OFlags;

use super::{Image, ImageId, Part, Pool, Record, Result};

impl Pool {
    /// The record's spare copy, if that can be read. It may be one change behind, or ahead.
    pub fn spare_record(&self, id: ImageId) -> Result<Option<Record>> {
        Ok(self.directory.read_spare(id)?.and_then(|text| Record::decode(id, &text).ok()))
    }

    /// The image's file, whatever its record says, unless it is missing or still a draft.
    pub fn finished_image(&self, id: ImageId) -> Result<Option<Image>> {
        Ok(self.directory.file(id, Part::Image, OFlags::RDONLY)?.map(File::into))
    }

    /// Commits a record in the place of one that is damaged or that an operator overrules, and
    /// books its image anew.
    pub fn reinstate(&self, record: &Record) -> Result<()> {
        self.commit(record)?;
        self.unrecovered.lock().remove(&record.id);
        self.recover_image(record.id).map(drop)
    }
}
