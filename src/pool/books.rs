//! Who was promised what. Pools on one filesystem draw on the same space, so they share the books.
//!
//! Free space alone says too little: a thick image may own fewer blocks than its size, while it is
//! being made, while it shares blocks with a copy, or on a filesystem that cannot reserve. The
//! difference is debt, and is not offered again. So is the room that its extent map would need if
//! it were written in the most scattered way.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::disk::{Deletions, Measurement};
use super::{Directory, ImageId, Part, PoolId, Provisioning};
use crate::block::{Filesystem, btrfs, extents};

#[derive(Default)]
pub(super) struct Books {
    pub promises: BTreeMap<ImageId, Promise>,
    /// Those that are in transit, or in another pool than their ids name.
    pub moved_images: BTreeSet<ImageId>,
    pub totals: Totals,
    pub measurement: Measurement,
    pub deletions: Deletions,
    /// How many reflinks this process has made on the disk.
    pub reflinks: u64,
}

#[derive(Clone)]
pub(super) struct Promise {
    pub pool: PoolId,
    pub directory: Arc<Directory>,
    pub terms: Terms,
    pub usage: Usage,
    /// It has been admitted, and not yet entered as finished.
    pub is_being_allocated: bool,
}

/// What an image takes of the disk, in bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Usage {
    /// The blocks that it has to itself, and can overwrite.
    pub data: u64,
    /// Its extent map.
    pub map: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Terms {
    pub provisioning: Provisioning,
    pub size: u64,
    /// The length of an image that is never written, and so has no size here.
    pub sealed_size: u64,
    /// What a draft is about to take, even if it is thin.
    pub pending: u64,
    #[serde(rename = "shares")]
    pub has_shared_blocks: bool,
    pub is_temporary: bool,
    /// Nothing moves into or out of a shared pool.
    #[serde(skip)]
    pub transit: Option<Transit>,
}

impl Terms {
    pub fn length(&self) -> u64 {
        self.size.max(self.sealed_size)
    }

    fn promised_outright(&self) -> u64 {
        if self.provisioning == Provisioning::Thick { self.size } else { 0 }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transit {
    Passing,
    Ahead,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub thick_debt: i128,
    /// The part of that which is owed for shared blocks, and so cannot be allocated in advance.
    pub shared_debt: i128,
    /// What the extent maps of thick images may yet take.
    pub map_debt: i128,
    pub thin_promised: i128,
    pub thin_owned: i128,
}

impl Books {
    pub fn set(&mut self, id: ImageId, promise: Option<Promise>) {
        self.moved_images.remove(&id);
        self.moved_images.extend(
            promise
                .iter()
                .filter(|new| new.pool != id.pool || new.terms.transit.is_some())
                .map(|_| id),
        );
        let old = match promise.clone() {
            Some(promise) => self.promises.insert(id, promise),
            None => self.promises.remove(&id),
        };
        for (sign, promise) in [(-1, old), (1, promise)] {
            let Some(promise @ Promise { terms, usage, .. }) = promise.as_ref() else { continue };
            self.totals.map_debt += sign * i128::from(promise.map_debt());
            self.totals.thick_debt += sign * i128::from(promise.debt());
            if terms.has_shared_blocks
                && terms.size > 0
                && terms.provisioning == Provisioning::Thick
            {
                self.totals.shared_debt += sign * i128::from(promise.debt());
            }
            if terms.provisioning == Provisioning::Thin {
                self.totals.thin_promised += sign * i128::from(terms.size);
                self.totals.thin_owned += sign * i128::from(terms.size.min(usage.data));
            }
        }
    }
}

impl Promise {
    pub fn debt(&self) -> u64 {
        self.terms.promised_outright().max(self.terms.pending).saturating_sub(self.usage.data)
    }

    fn map_debt(&self) -> u64 {
        (self.terms.promised_outright() / self.directory.data_for_map_byte())
            .saturating_sub(self.usage.map)
    }

    pub fn may_gain_blocks(&self) -> bool {
        self.terms.size.max(self.terms.pending) > 0
    }

    /// Otherwise its extents have to be walked.
    pub fn is_quick_to_measure(&self) -> bool {
        !self.may_gain_blocks()
            || !self.terms.has_shared_blocks && self.directory.filesystem != Some(Filesystem::Btrfs)
    }

    /// Blocks that cannot be told to be the image's own do not count.
    pub fn measured(self, id: ImageId) -> Self {
        let file = || {
            [Part::Draft, Part::Image]
                .iter()
                .find_map(|part| self.directory.file(id, *part, OFlags::RDONLY).ok()?)
        };
        let file = self.may_gain_blocks().then(file).flatten();
        Self { usage: file.and_then(|file| self.usage_of(&file).ok()).unwrap_or_default(), ..self }
    }

    fn usage_of(&self, file: &File) -> io::Result<Usage> {
        let allocated = file.metadata()?.blocks() * 512;
        if self.directory.hides_holes() {
            return Ok(Usage::default());
        }
        if self.is_quick_to_measure() {
            return Ok(Usage { data: allocated, map: allocated.saturating_sub(self.terms.size) });
        }
        let tally = extents::tally(file)?;
        if self.directory.filesystem != Some(Filesystem::Btrfs) {
            return Ok(Usage { data: tally.unshared, map: allocated.saturating_sub(tally.bytes) });
        }
        // An image that is copied on write needs new blocks for every write, whatever it has.
        let data = if btrfs::is_written_in_place(file) { tally.unshared } else { 0 };
        Ok(Usage { data, map: tally.extents * btrfs::METADATA_FOR_EXTENT })
    }
}
