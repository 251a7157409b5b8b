//! Images, their records and their space, in one directory. This layer may use `block`.
//!
//! ```text
//! pool.json            the pool's identity and format version
//! images/ID.img        the data
//! images/ID.json       its record
//! images/ID.spare      a copy of the record, and the room for the next
//! images/ID.draft      an image that is still being made
//! images/ID.left       an image that was made here has moved to another pool
//! ```
//!
//! A shared pool has a folder for each image, and a little more:
//!
//! ```text
//! images/ID.d/ID.img   the data, or ID.draft
//! images/ID.d/N.json   the generations of its record
//! books/N.json         the space that is promised
//! turns                whose bytes are locked, one for each image that is being changed
//! ballast              room for records on a full disk
//! ```

mod abilities;
mod accounts;
mod books;
mod directory;
mod disk;
mod draft;
mod error;
mod folders;
mod generations;
mod id;
mod identity;
mod image;
mod ledger;
mod locks;
mod mending;
mod move_state;
mod network;
mod quota;
mod reader;
mod record;
mod recovery;
mod sharing;
mod space;

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;

pub use abilities::Abilities;
use directory::{Directory, Part};
pub use disk::Disks;
pub use draft::Draft;
pub use error::{Error, Result};
pub use folders::CrossNodeLock;
pub use id::{GroupId, ImageId, Key, Kind, PoolId};
use identity::Identity;
pub use image::{Image, Lock};
use ledger::Ledger;
pub use move_state::{Arrival, MoveState, MovedImages};
pub use reader::Reader;
pub use record::{
    Claim, Content, Group, Header, Holder, Layout, Overrun, PendingDetach, Provisioning, Record,
};
pub use space::{Headroom, Overcommit, Reserve, Room, Space};

use crate::block::{mount_table, nfs};
use crate::os::Context;

#[derive(Clone, Debug)]
pub struct Settings {
    pub name: String,
    pub path: PathBuf,
    pub reserve: Reserve,
    pub overcommit: Overcommit,
    /// Set if the driver runs in a container, and `path` shows a folder of its host.
    pub on_host: Option<HostFolder>,
    /// Whether `path` must be the top of a mounted filesystem.
    pub require_mount: bool,
    /// How long deleted volumes can be brought back.
    pub keeps_deleted: Option<Duration>,
    /// Set if other nodes use the same directory.
    pub sharing: Option<Sharing>,
}

#[derive(Clone, Debug)]
pub struct HostFolder {
    /// A process of the host.
    pub pid: u32,
    pub path: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Sharing {
    /// This node's id.
    pub node: String,
    /// What the driver itself is to mount at the pool's path.
    pub export: Option<nfs::Export>,
}

/// A pool that this process owns, or has joined.
pub struct Pool {
    sharing: Option<Sharing>,
    /// Known for a shared pool.
    mount: Option<mount_table::Entry>,
    identity: Identity,
    directory: Arc<Directory>,
    ledger: Ledger,
    abilities: Mutex<Abilities>,
    /// Images that recovery has failed on. It is tried again whenever one of them is read.
    unrecovered: Mutex<HashSet<ImageId>>,
    /// The images that have a `.left` file.
    departed: Mutex<BTreeSet<ImageId>>,
}

impl Pool {
    /// Takes the pool over, making it if it is new, and finishes what a crash interrupted.
    /// With `expected`, no other pool will do. Also gives the records of attached volumes.
    pub fn open(
        settings: &Settings,
        expected: Option<PoolId>,
        disks: &Disks,
    ) -> Result<(Self, Vec<Record>)> {
        let Some(sharing) = &settings.sharing else {
            return Self::open_mounted(settings, expected, disks);
        };
        sharing.export.iter().try_for_each(|export| export.ensure_mounted(&settings.path))?;
        Self::open_mounted(settings, expected, disks).map_err(|error| match error {
            Error::Os(error) if matches!(error.errno(), Some(Errno::ACCESS | Errno::PERM)) => {
                Error::Unshareable {
                    path: settings.path.clone(),
                    cause: format!("{error}; if the export squashes root, give it no_root_squash"),
                }
            }
            error => error,
        })
    }

    fn open_mounted(
        settings: &Settings,
        expected: Option<PoolId>,
        disks: &Disks,
    ) -> Result<(Self, Vec<Record>)> {
        let identity = Identity::acquire(settings, expected)?;
        let path = &settings.path;
        let mut mount = None;
        let directory = Arc::new(Directory::open(path, settings.sharing.is_some())?);
        if let Some(folders) = &directory.folders {
            let found = identity::mount_holding(path)?
                .ok_or_else(|| Error::NotAMountPoint(path.clone()))?;
            network::check(path, mount.insert(found), &folders.lock_file()?)?;
        }
        let abilities = Mutex::new(Abilities::probe(&directory));
        let ledger = Ledger::new(disks, identity.id, Arc::clone(&directory), settings)?;
        let sharing = settings.sharing.clone();
        let pool = Self {
            sharing,
            mount,
            identity,
            directory,
            ledger,
            abilities,
            unrecovered: Mutex::default(),
            departed: Mutex::default(),
        };
        let attached = pool.recover()?;
        Ok((pool, attached))
    }

    pub fn is_shared(&self) -> bool {
        self.sharing.is_some()
    }

    /// Whether a device of this node fails for good once its lock has lapsed.
    pub fn fences(&self) -> bool {
        self.mount.as_ref().is_some_and(network::fences)
    }

    /// Learns what other nodes have done. Returns a number that changes whenever there is news.
    pub fn catch_up(&self) -> Result<u64> {
        self.ledger.catch_up()
    }

    /// Has every node look at the records of the volumes that it holds.
    pub fn announce(&self) -> Result<()> {
        self.ledger.announce()
    }

    pub fn id(&self) -> PoolId {
        self.identity.id
    }

    /// If the pool was full or read-only when they were last tried, they are tried again.
    pub fn abilities(&self) -> Abilities {
        let mut abilities = self.abilities.lock();
        if !abilities.is_tried {
            *abilities = Abilities::probe(&self.directory);
        }
        *abilities
    }

    /// Whether `path` still leads to this pool, on a filesystem that answers.
    pub fn is_still_at(&self, path: &Path) -> bool {
        self.identity.is_still_at(path) && self.directory.exists()
    }

    /// Whether the image exists or is being made. This does no I/O.
    pub fn has(&self, id: ImageId) -> bool {
        self.ledger.has(id)
    }

    /// The first `most` ids of one kind that follow `after`. This does no I/O.
    pub fn ids(&self, kind: Kind, after: Option<ImageId>, most: usize) -> Vec<ImageId> {
        self.ledger.ids(kind, after, most)
    }

    pub fn room(&self, enough: Option<u64>) -> Result<Room> {
        Ok(self.ledger.room(enough)?.at_most(self.abilities().largest_file))
    }

    pub fn space(&self) -> Result<Space> {
        self.ledger.space()
    }

    /// Whether writing to the image may take new blocks.
    pub fn needs_space(&self, id: ImageId) -> bool {
        self.ledger.needs_space(id)
    }

    /// Whether that is so whatever blocks the image has. This does no I/O.
    pub fn always_needs_space(&self, id: ImageId) -> bool {
        self.ledger.always_needs_space(id)
    }

    /// The same as [`Self::needs_space`], after a new measurement if one could change the answer.
    pub fn surely_needs_space(&self, id: ImageId) -> bool {
        self.ledger.surely_needs_space(id)
    }

    /// Whether a direct write that finds no room is sure to fail, and cannot pass for a success.
    pub fn reports_failed_writes(&self) -> bool {
        self.directory.reports_failed_writes()
    }

    pub fn headroom(&self) -> Result<Headroom> {
        self.ledger.headroom()
    }

    /// Fails if so little is free that a write could be lost.
    pub fn check_headroom(&self) -> Result<()> {
        let headroom = self.headroom()?;
        if headroom.free < headroom.floor { Err(self.nearly_full(headroom)) } else { Ok(()) }
    }

    pub fn nearly_full(&self, Headroom { free, .. }: Headroom) -> Error {
        Error::NearlyFull { pool: self.ledger.settings.name.clone(), free }
    }

    pub fn check_space(&self) -> Result<()> {
        self.ledger.check_reserve()
    }

    /// Makes the smallest possible write. It hangs if the disk does.
    pub fn check_writable(&self) -> Result<()> {
        let handle = &self.directory.handle;
        Ok(handle
            .set_modified(std::time::SystemTime::now())
            .and_then(|()| handle.sync_all())
            .doing("write to the pool")?)
    }

    /// Returns `None` only if neither a record nor an image is there, and the image cannot be in
    /// another pool.
    pub fn record(&self, id: ImageId) -> Result<Option<Record>> {
        match self.copy_record(id)? {
            Some(record) if record.is_present() => Ok(Some(record)),
            None if !self.may_be_elsewhere(id)? => Ok(None),
            _ => Err(Error::Elsewhere(id)),
        }
    }

    /// Replaces the record, durably and in one step. This needs no free space.
    pub fn commit(&self, record: &Record) -> Result<()> {
        self.directory.replace_record(record.id, &record.encode())
    }

    /// Grows the image and then its record, or leaves both as they were.
    pub fn grow(&self, record: &mut Record, size: u64, requested: u64) -> Result<()> {
        self.check_size(size)?;
        let image = self.image(record, Lock::LeaseOnly)?;
        let mut grown = Record { size, ..record.clone() };
        grown.set_requested(requested);
        self.ledger.admit(&grown, 0)?;
        let extended =
            self.ledger.while_allocating(|| image.extend(size, record.layout.provisioning));
        if let Err(error) = extended.and_then(|()| self.commit(&grown)) {
            // No device has been told of the new size, so nothing is stored past the old one.
            if self.record(record.id)?.is_some_and(|stored| stored.size == record.size) {
                image.shorten(record.size)?;
                self.ledger.enter(record);
            }
            return Err(error);
        }
        self.ledger.enter(&grown);
        *record = grown;
        Ok(())
    }

    /// Deletes an image that nothing has locked.
    pub fn delete(&self, id: ImageId) -> Result<()> {
        let Some(record) = stored_record(&self.directory, id)? else { return self.remove(id) };
        let lock = self.open_image(id, Lock::Exclusive)?;
        if record.is_present() {
            self.forget_departure(id)?;
        }
        if !record.deleted {
            let tombstone = Record { deleted: true, ..record };
            match (self.commit(&tombstone), &lock) {
                // A shared record needs a new block, which on a full disk the image itself has to
                // give.
                (Err(Error::Os(error)), Some(image))
                    if self.is_shared()
                        && error.is_lack_of_space()
                        && image.metadata().is_ok_and(|file| file.nlink() == 1) =>
                {
                    image.shorten(0).and_then(|()| self.commit(&tombstone))?;
                }
                (committed, _) => committed?,
            }
        }
        drop(lock);
        self.remove(id)
            .inspect(|()| self.directory.folders.iter().for_each(folders::Folders::take_on_ballast))
    }

    /// Removes whatever files `id` has. The record goes last, so that an image never lacks one.
    fn remove(&self, id: ImageId) -> Result<()> {
        if let Some(folders) = &self.directory.folders {
            [Part::Image, Part::Draft]
                .into_iter()
                .try_for_each(|part| self.directory.remove(id, part))?;
            folders.remove_folder(id)?;
        } else {
            let mut files = Vec::new();
            for part in [Part::Image, Part::Draft, Part::Spare, Part::Record] {
                files.extend(self.directory.file(id, part, OFlags::WRONLY).unwrap_or_default());
                self.directory.remove(id, part)?;
            }
            self.ledger.disk.free_in_background(
                files,
                Arc::clone(&self.directory),
                self.may_share_blocks(id),
            );
        }
        self.ledger.forget(id);
        Ok(())
    }

    /// In a shared pool, a number that changes whenever the record does.
    pub fn generation(&self, id: ImageId) -> Result<Option<u64>> {
        self.directory.generation(id)
    }

    /// Opens an image that is all there.
    pub fn image(&self, record: &Record, lock: Lock) -> Result<Image> {
        self.whole_image(record)?;
        let image = self.open_image(record.id, lock)?;
        image.ok_or_else(|| Error::ImageMissing(self.directory.path_of(record.id, Part::Image)))
    }

    /// Opens an image with a shared lock, which keeps it from being written or deleted.
    pub fn open_to_read(&self, id: ImageId) -> Result<Option<(Record, Image)>> {
        let Some(record) = self.record(id)? else { return Ok(None) };
        let image = self.image(&record, Lock::Shared);
        // It may have been deleted just before the lock was had.
        if self.record(id)?.is_some_and(|now| now == record) {
            Ok(Some((record, image?)))
        } else {
            Ok(None)
        }
    }

    /// The identity on disk of an image that is all there.
    pub fn whole_image(&self, record: &Record) -> Result<std::fs::Metadata> {
        let path = || self.directory.path_of(record.id, Part::Image);
        // Another node may have made or grown it just now.
        let metadata = match self.image_metadata(record.id)? {
            Some(cached) if cached.len() >= record.size => cached,
            _ => self
                .directory
                .fresh_metadata(record.id, Part::Image)?
                .ok_or_else(|| Error::ImageMissing(path()))?,
        };
        if metadata.len() < record.size {
            return Err(Error::ImageShort {
                path: path(),
                length: metadata.len(),
                recorded: record.size,
            });
        }
        Ok(metadata)
    }

    /// The image's identity on disk, or `None` if it is missing.
    pub fn image_metadata(&self, id: ImageId) -> Result<Option<std::fs::Metadata>> {
        self.directory.metadata(id, Part::Image)
    }

    /// Allocates whatever a thick image has lost, for instance in being copied. A full pool is no
    /// error.
    pub fn replenish(&self, record: &Record, image: &Image) {
        let is_allocatable = record.promised_outright() > 0 && self.abilities().reserves;
        if is_allocatable && !matches!(image.has_holes(record.size), Ok(false)) {
            if let Err(error) = image.allocate(record.size) {
                tracing::warn!(%error, "the volume is not fully allocated");
            }
            self.ledger.enter(record);
        }
    }

    fn check_size(&self, size: u64) -> Result<()> {
        let largest = self.abilities().largest_file;
        if size > largest { Err(Error::TooLarge { size, largest }) } else { Ok(()) }
    }
}

/// The id of the pool in a directory, if there is one.
pub fn id_at(path: &Path) -> Result<Option<PoolId>> {
    Ok(identity::read_pool_file(path)?.map(|(file, _)| file.id))
}

fn stored_record(directory: &Directory, id: ImageId) -> Result<Option<Record>> {
    let damaged = |cause| Error::DamagedRecord { path: directory.path_of(id, Part::Record), cause };
    let read = || {
        let text = directory.read_record(id)?;
        text.map(|text| Record::decode(id, &text).map_err(|fault| fault.into_error(id, damaged)))
            .transpose()
    };
    // A finished image is never taken for a leftover on the word of a record that is missing or a
    // draft's.
    let contradicts_image = |record: &Option<Record>| {
        let denies_image = record.as_ref().is_none_or(|record| record.progress.is_some());
        Result::<bool>::Ok(denies_image && directory.has(id, Part::Image)?)
    };
    let mut record = read()?;
    if contradicts_image(&record)? {
        // The image may have been made between the two looks, and may be deleted before a third.
        record = read()?;
        if contradicts_image(&record)? {
            let cause = if record.is_none() {
                "it is missing"
            } else {
                "it is a draft's, and the image is finished"
            };
            return Err(damaged(cause.into()));
        }
    }
    // Nor is a draft whose source may have handed over to it.
    if record.is_none() && directory.folders.is_none() && directory.has(id, Part::Draft)? {
        let spare = directory.read_spare(id)?.and_then(|text| Record::decode(id, &text).ok());
        if spare.is_some_and(|spare| spare.may_be_handed_to())
            && directory.read_record(id)?.is_none()
        {
            return Err(damaged("it is missing".into()));
        }
    }
    Ok(record)
}

/// A number that tells one thing from another in a record. JSON readers keep 53 bits.
pub fn random_stamp() -> u64 {
    uuid::Uuid::new_v4().as_u64_pair().1 >> 11
}
