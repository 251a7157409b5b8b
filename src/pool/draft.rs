//! An image that is being made. It gets its name only once it is whole and durable.

use std::time::SystemTime;

use rustix::fs::OFlags;

use super::{Image, ImageId, Lock, Part, Pool, Provisioning, Record, Result};
use crate::block::{Filesystem, btrfs, xfs};
use crate::failpoint;
use crate::os::{Context, together};

/// Leaves nothing behind if it is dropped, unless it was finished or set aside.
pub struct Draft<'a> {
    pool: &'a Pool,
    pub record: Record,
    pub image: Image,
    /// After the image, so that it is closed first: NFS cannot remove a file that is open.
    remains: Remains<'a>,
}

struct Remains<'a> {
    pool: &'a Pool,
    id: ImageId,
    are_kept: bool,
    /// The record may say that the image is there, while its file still has a draft's name.
    is_half_finished: bool,
}

impl<'a> Remains<'a> {
    fn of(pool: &'a Pool, id: ImageId) -> Self {
        Self { pool, id, are_kept: false, is_half_finished: false }
    }
}

impl Pool {
    /// Starts an image, with room promised for its size and for `data` bytes that are about to be
    /// written.
    pub fn draft(&self, record: Record, data: u64) -> Result<Draft<'_>> {
        self.check_size(record.size)?;
        self.remove(record.id)?;
        self.ledger.admit(&record, data)?;
        let remains = Remains::of(self, record.id);
        let image =
            self.lock(record.id, self.directory.create(record.id, Part::Draft)?, Lock::LeaseOnly)?;
        let draft = Draft { pool: self, record, image, remains };
        failpoint::reached("draft.started");
        Ok(draft)
    }

    /// Starts an image that is the very file of `original`, which has to be deleted once this is
    /// finished.
    pub fn draft_as_link(&self, record: Record, original: ImageId) -> Result<Draft<'_>> {
        self.remove(record.id)?;
        let remains = Remains::of(self, record.id);
        let image = self.lock(
            record.id,
            self.directory.link_as_draft(original, record.id)?,
            Lock::LeaseOnly,
        )?;
        self.ledger.enter(&Record { transient: self.is_shared(), ..record.clone() });
        if record.promised_outright() > self.ledger.owned_by(record.id) {
            self.ledger.check_solvent()?;
        }
        failpoint::reached("draft.started");
        Ok(Draft { pool: self, record, image, remains })
    }

    /// Takes up a draft that was set aside, and how far it had got, if it was to become `wanted`.
    pub fn resume(&self, wanted: &Record, data: u64) -> Result<Option<(Draft<'_>, u64)>> {
        let Some(mut record) = super::stored_record(&self.directory, wanted.id)? else {
            return Ok(None);
        };
        let Some(progress) = record.progress.take().filter(|_| record == *wanted) else {
            return Ok(None);
        };
        Ok(self.reopen(record, data)?.map(|draft| (draft, progress)))
    }

    /// Takes up the draft that `record` is now to describe. One in transit stays until it is
    /// deleted.
    pub fn reopen(&self, record: Record, data: u64) -> Result<Option<Draft<'_>>> {
        let Some(file) = self.directory.file(record.id, Part::Draft, OFlags::RDWR)? else {
            return Ok(None);
        };
        let mut remains = Remains::of(self, record.id);
        remains.are_kept = record.is_in_transit();
        let draft = Draft {
            pool: self,
            record: Record { progress: None, ..record },
            image: file.into(),
            remains,
        };
        draft.promise(data)?;
        Ok(Some(draft))
    }

    /// Deleted volumes whose time is up and, if untouched since `limit`, drafts and snapshots made
    /// for a clone.
    pub fn abandoned(&self, limit: SystemTime) -> Vec<ImageId> {
        let is_old = |id: &ImageId| match (self.record(*id), self.is_shared()) {
            (Ok(Some(Record { kept_until: Some(until), .. })), _) => until <= SystemTime::now(),
            // A draft there is either locked by its maker or left over.
            (record, true) => {
                record.is_ok_and(|record| record.and_then(|record| record.taken_at) < Some(limit))
            }
            (_, false) => self.idle_time(*id).is_ok_and(|idle| SystemTime::now() - idle < limit),
        };
        let temporary =
            self.ledger.terms_where(|_, terms| terms.is_temporary && terms.transit.is_none());
        temporary.into_keys().filter(is_old).collect()
    }
}

impl Draft<'_> {
    /// Raises the promise of room for data.
    pub fn promise(&self, data: u64) -> Result<()> {
        self.pool.ledger.admit(&self.record, data)
    }

    /// Gives the image its length and, if it is thick, its blocks.
    pub fn extend(&self) -> Result<()> {
        let provisioning = if self.record.is_sealed() {
            Provisioning::Thin
        } else {
            self.record.layout.provisioning
        };
        self.pool.ledger.while_allocating(|| self.image.extend(self.record.size, provisioning))
    }

    /// Shares all of `source`'s blocks, as they are at one instant.
    pub fn reflink(&self, source: &Image) -> Result<()> {
        self.pool.ledger.disk.books.lock().reflinks += 1;
        match self.pool.directory.filesystem {
            Some(Filesystem::Xfs) => xfs::copy_on_write_by_block(&self.image)?,
            // btrfs shares blocks only between files that are written in the same way.
            Some(Filesystem::Btrfs) => {
                btrfs::set_written_in_place(&self.image, btrfs::is_written_in_place(source))?
            }
            Some(Filesystem::Ext4) | None => {}
        }
        // btrfs reports unwritten space as data in a file that was never itself preallocated.
        if self.pool.abilities().shares_unwritten {
            _ = rustix::fs::fallocate(&*self.image, rustix::fs::FallocateFlags::empty(), 0, 4096);
        }
        Ok(rustix::fs::ioctl_ficlone(&*self.image, &**source).doing("reflink the image")?)
    }

    /// Makes everything before `progress` durable, so that a later attempt can go on from there.
    /// In a shared pool none does, since the node that made this one might still be writing.
    pub fn checkpoint(&self, progress: u64) -> Result<()> {
        if self.pool.is_shared() {
            return Ok(());
        }
        self.image.sync_data().doing("sync the image")?;
        let record = Record { progress: Some(progress), ..self.record.clone() };
        self.pool.commit(&record)?;
        self.pool.ledger.mark_temporary(record.id);
        Ok(())
    }

    /// Comes after writing through a loop device, which on a full pool may take a failed write for
    /// a success.
    pub fn check_no_write_was_lost(&self) -> Result<()> {
        if self.pool.reports_failed_writes() { Ok(()) } else { self.pool.check_headroom() }
    }

    /// Keeps the draft, as far as its last checkpoint.
    pub fn set_aside(&mut self) {
        self.remains.are_kept = !self.pool.is_shared();
    }

    /// Makes sure that no later attempt builds on the draft, before it is changed in a way that
    /// cannot be repeated.
    pub fn forget_progress(&self) -> Result<()> {
        if self.pool.is_shared() || !self.pool.directory.has(self.record.id, Part::Record)? {
            return Ok(());
        }
        self.pool.directory.remove(self.record.id, Part::Record)?;
        self.pool.directory.sync()
    }

    pub fn finish(mut self) -> Result<Record> {
        let directory = &self.pool.directory;
        let id = self.record.id;
        self.remains.is_half_finished = true;
        if let Some(folders) = &directory.folders {
            self.extend()?;
            self.pool.commit(&self.record)?;
            folders.take_on_ballast();
        } else {
            let text = self.record.encode();
            let (prepared, extended) =
                together(|| directory.prepare_record(id, &text), || self.extend());
            extended.and(prepared)?;
            directory.commit_record(id, &text)?;
        }
        // If this rename is lost, recovery repeats it.
        directory.rename(id, Part::Draft, Part::Image)?;
        self.pool.ledger.enter(&self.record);
        self.remains.are_kept = true;
        self.remains.is_half_finished = false;
        Ok(self.record)
    }
}

impl Remains<'_> {
    fn remove(&self) -> Result<()> {
        let Self { pool, id, .. } = *self;
        // Another node may have found the record, and handed the volume out.
        if pool.is_shared() && pool.directory.read_record(id)?.is_some() {
            return Ok(());
        }
        // The record goes first, so that it never lacks its image.
        pool.directory.remove(id, Part::Record).and_then(|()| pool.remove(id))
    }
}

impl Drop for Remains<'_> {
    fn drop(&mut self) {
        if !self.are_kept
            && let Err(error) = self.remove()
        {
            tracing::warn!(%error, "a half-made image stays until the pool is next opened");
        }
        // Whoever reads the record next must not take the image for finished before it is.
        if self.is_half_finished && self.pool.has(self.id) {
            self.pool.recover_before_next_use(self.id);
        }
    }
}
