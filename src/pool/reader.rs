//! A pool's folder, read with or without the server that owns it. This changes nothing.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::OFlags;

use super::{
    Directory, Error, Image, ImageId, Kind, Part, PoolId, Record, Result, identity, locks,
    stored_record,
};
use crate::os::Context;

pub struct Reader {
    pub id: PoolId,
    directory: Directory,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let (file, _) =
            identity::read_pool_file(path)?.ok_or_else(|| Error::NoPool(path.into()))?;
        Ok(Self { id: file.id, directory: Directory::open_to_read(path, file.shared)? })
    }

    /// Each record, or why it cannot be read.
    pub fn records(&self, kind: Kind) -> Result<Vec<(ImageId, Result<Record>)>> {
        let read = |id| Some((id, self.record(id).transpose()?));
        Ok(self
            .directory
            .ids()?
            .into_iter()
            .filter(|id| id.kind == kind)
            .filter_map(read)
            .collect())
    }

    /// A copy that was handed over is whole, and its move may never have been finished.
    fn record(&self, id: ImageId) -> Result<Option<Record>> {
        let is_whole = |record: &Record| {
            !record.deleted && record.progress.is_none() && record.arrival().is_none()
        };
        Ok(stored_record(&self.directory, id)?.filter(is_whole))
    }

    /// In a shared pool, a number that changes whenever the record does.
    pub fn generation(&self, id: ImageId) -> Result<Option<u64>> {
        self.directory.generation(id)
    }

    /// After a crash, an image that is whole may not have got its name yet.
    fn file(&self, id: ImageId) -> Result<std::fs::File> {
        let open = |part| self.directory.file(id, part, OFlags::RDONLY).transpose();
        let missing = || Err(Error::ImageMissing(self.directory.path_of(id, Part::Image)));
        open(Part::Image).or_else(|| open(Part::Draft)).unwrap_or_else(missing)
    }

    pub fn allocated(&self, id: ImageId) -> Result<u64> {
        Ok(self.file(id)?.metadata().doing("inspect the image")?.blocks() * 512)
    }

    /// Opens an image that nothing is writing, and keeps it so.
    pub fn image(&self, id: ImageId) -> Result<(Record, Image)> {
        let file = self.file(id)?;
        let is_locked =
            locks::acquire(&file, &locks::HOLDERS, false).doing(format_args!("lock {id}"))?;
        let record = self.record(id)?.filter(|record| is_locked && !record.has_joint_writers());
        let record = record.ok_or(Error::Locked(id))?;
        match file.metadata().doing("inspect the image")?.len() {
            length if length >= record.size => Ok((record, file.into())),
            length => Err(Error::ImageShort {
                path: self.directory.path_of(id, Part::Image),
                length,
                recorded: record.size,
            }),
        }
    }
}
