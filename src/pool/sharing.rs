//! What reflinks cost. They take no space at first, but a thick volume needs a new block for each
//! shared one that it rewrites, and that space has to be there. The cost ends with the last copy.

use rustix::fs::OFlags;

use super::{Draft, Image, ImageId, Pool, Provisioning, Record, Result};
use crate::block::extents::{self, Extent};
use crate::block::{Filesystem, btrfs, btrfs_extents, xfs};
use crate::os::Context;

impl Pool {
    pub fn can_reflink_from(&self, other: &Pool) -> bool {
        // Where extents cannot be mapped, only this pool's records tell which images share blocks.
        let is_traceable = self.abilities().maps_extents || self.id() == other.id();
        self.abilities().reflinks && is_traceable && self.ledger.shares_disk_with(&other.ledger)
    }

    /// The family that a reflink of this image belongs to. There is none where extents can be
    /// mapped.
    pub fn family_for_copy_of(&self, record: &Record) -> Option<u64> {
        let starts_one = !record.has_shared_blocks && !self.abilities().maps_extents;
        if starts_one { Some(super::random_stamp()) } else { record.family }
    }

    /// Makes sure that rewriting a shared block takes one new block and no more, which is all that
    /// is owed.
    pub fn limit_copy_on_write(&self, image: &Image) -> Result<()> {
        if self.directory.filesystem == Some(Filesystem::Xfs) {
            xfs::copy_on_write_by_block(image)?;
        }
        Ok(())
    }

    /// This does no I/O.
    pub fn may_share_blocks(&self, id: ImageId) -> bool {
        self.ledger.may_share_blocks(id)
    }

    /// The images that are recorded as sharing blocks. This does no I/O.
    pub fn sharing_images(&self) -> Vec<ImageId> {
        self.ledger.terms_where(|_, terms| terms.has_shared_blocks).into_keys().collect()
    }

    /// A number that rises whenever a copy that shared blocks is deleted from this pool's disk.
    pub fn deleted_copies(&self) -> u64 {
        self.ledger.disk.books.lock().deletions.copies
    }

    /// Whether the filesystem shows that no other image has any of this one's blocks.
    pub fn has_only_own_blocks(&self, image: &Image) -> Result<bool> {
        self.ledger.disk.await_deletions_briefly();
        Ok(self.abilities().maps_extents && !extents::shares_any(image).doing("map the image")?)
    }

    /// The records of the images that may share blocks, or `None` while one of them is still being
    /// made.
    pub fn sharing_records(&self) -> Result<Option<Vec<Record>>> {
        self.catch_up()?;
        self.sharing_images().into_iter().map(|id| self.record(id)).collect()
    }

    /// Has the images that are recorded as sharing blocks looked at again.
    pub fn review_sharing(&self) {
        self.ledger.disk.note_copy_deleted();
    }

    /// Whether an image that shares nothing any more still holds blocks that it once shared.
    pub fn has_pinned_blocks(&self, image: &Image) -> Result<bool> {
        let is_btrfs = self.directory.filesystem == Some(Filesystem::Btrfs);
        Ok(is_btrfs && !btrfs_extents::remnants(image).doing("map the image")?.is_empty())
    }

    /// Ends what sharing has cost an image that now has only its own blocks. It may be in use
    /// meanwhile. Returns false if some of that has to be tried again later, or `goes_on` said to
    /// stop.
    pub fn undo_sharing(&self, image: &Image, goes_on: impl Fn() -> bool) -> Result<bool> {
        match self.directory.filesystem {
            Some(Filesystem::Xfs) => Ok(xfs::clear_reflink_flag(image).map(|()| true)?),
            Some(Filesystem::Btrfs) => self.free_pinned_blocks(image, goes_on),
            Some(Filesystem::Ext4) | None => Ok(true),
        }
    }

    fn free_pinned_blocks(&self, image: &Image, goes_on: impl Fn() -> bool) -> Result<bool> {
        let remnants = btrfs_extents::remnants(image).doing("map the image")?;
        if remnants.is_empty() {
            return Ok(true);
        }
        let copies_before = self.ledger.disk.books.lock().reflinks;
        let scratch = self
            .directory
            .open_named(".", OFlags::RDWR | OFlags::TMPFILE)
            .doing("make a scratch file")?;
        btrfs::set_written_in_place(&scratch, btrfs::is_written_in_place(image))?;
        let mut is_complete = true;
        for remnant in remnants {
            // After a new snapshot, moving blocks would only make them take room twice.
            let is_still_alone = self.ledger.disk.books.lock().reflinks == copies_before;
            if !goes_on() || !is_still_alone || remnant.used > self.ledger.spare_bytes()? {
                return Ok(false);
            }
            is_complete &=
                remnant.relocate(image, &scratch).doing("move what is left of an extent")?;
            // The next may need the room that this one has freed.
            self.directory.update_free_space();
        }
        self.ledger.disk.books.lock().measurement.outdate();
        Ok(is_complete)
    }

    /// Books an image whose record has just stopped saying that it shares blocks.
    pub fn book_as_unshared(&self, record: &Record) {
        self.ledger.enter(record);
    }

    /// How much more the pool would owe the volume if its image were reflinked now.
    pub fn cost_of_sharing(&self, record: &Record, image: &Image) -> Result<u64> {
        let would_be_shared = |extent: &Extent| {
            !extent.is_shared && (!extent.is_unwritten || self.abilities().shares_unwritten)
        };
        let bytes = match self.abilities().maps_extents {
            true => extents::total(image, would_be_shared).doing("map the image")?,
            false => self.ledger.owned_by(record.id),
        };
        Ok(match record.layout.provisioning {
            _ if record.is_sealed() => 0,
            Provisioning::Thick => bytes,
            Provisioning::Thin => self.ledger.thin_share_of(bytes),
        })
    }

    /// Replaces that estimate with the facts, and fails if some volume could now run out of space.
    pub fn settle_sharing(&self, source: &Record, copy: &Draft) -> Result<()> {
        if !source.is_sealed() {
            self.ledger.enter(source);
        }
        copy.promise(0)?;
        self.ledger.check_solvent()
    }
}

impl Record {
    /// Whether these records of all sharing images show that no other can have any of this one's
    /// blocks.
    pub fn is_last_of_family(&self, all: &[Record]) -> bool {
        let is_related = |other: &Record| {
            // Records of format 1 name no family. Of those, two that are both originals cannot be
            // related.
            let involves_copy = self.family.is_some() || self.source.or(other.source).is_some();
            // A record that was rebuilt from its image has lost its family.
            let is_its_copy = self.family.is_none() && other.source == Some(self.id);
            other.family == self.family && involves_copy || is_its_copy
        };
        !all.iter().any(|other| other.id != self.id && is_related(other))
    }
}
