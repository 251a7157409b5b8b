//! The files of a pool, reached through one descriptor so that a mount over its path cannot
//! mislead.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use rustix::fs::{AtFlags, FallocateFlags, Mode, OFlags, RenameFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::folders::{Folders, folder_name};
use super::generations::{self, Generations, if_still_there};
use super::{ImageId, Result, quota};
use crate::block::xfs::{self, MapReserve};
use crate::block::{Filesystem, btrfs};
use crate::failpoint;
use crate::os::{Context, if_exists};

pub const IMAGES: &str = "images";
/// Records are far smaller. Reading stops here, so that a stray huge file costs nothing.
const LARGEST_RECORD: u64 = 64 * 1024;
/// A whole block. btrfs keeps smaller files in its metadata, and cannot rewrite those on a full
/// disk.
const PADDED_SIZE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Image,
    Draft,
    Record,
    Spare,
    /// An empty file, which says that the image has moved to another pool.
    Left,
}

fn name_of(id: ImageId, part: Part) -> String {
    let extension = match part {
        Part::Image => "img",
        Part::Draft => "draft",
        Part::Record => "json",
        Part::Spare => "spare",
        Part::Left => "left",
    };
    format!("{id}.{extension}")
}

pub struct Directory {
    pub handle: Arc<File>,
    path: PathBuf,
    /// Set if the pool is shared.
    pub folders: Option<Folders>,
    /// Set if it is a local filesystem whose ways are known.
    pub filesystem: Option<Filesystem>,
    pub is_on_ceph: bool,
    /// Set on xfs.
    pub map_reserve: Option<MapReserve>,
    hides_holes: AtomicBool,
    reserves: AtomicBool,
    /// Set after a failed sync: a rename is then visible, but must not be vouched for.
    unsynced: AtomicBool,
    /// A record becomes the spare and is overwritten later, so readers must be done with it by
    /// then. Striped by id, and never held across a sync.
    readers: [RwLock<()>; 16],
}

impl Directory {
    pub fn open_to_read(pool: &Path, is_shared: bool) -> Result<Self> {
        let path = pool.join(IMAGES);
        let handle = Arc::new(File::open(&path).doing(format_args!("open {path:?}"))?);
        let folders = is_shared.then(|| Folders::open(pool, &handle)).transpose()?;
        let filesystem = Filesystem::holding(&handle).doing(format_args!("inspect {path:?}"))?;
        Ok(Self {
            filesystem,
            is_on_ceph: filesystem.is_none() && quota::is_on_ceph(&handle),
            map_reserve: None,
            reserves: true.into(),
            handle,
            path,
            folders,
            hides_holes: false.into(),
            unsynced: false.into(),
            readers: Default::default(),
        })
    }

    pub fn open(pool: &Path, is_shared: bool) -> Result<Self> {
        let mut directory = Self::open_to_read(pool, is_shared)?;
        directory.folders = directory.folders.map(Folders::join).transpose()?;
        // The last owner may have been killed between a rename and its sync.
        directory.sync()?;
        // New files inherit these. A pool that is read-only refuses them, and gets no new files
        // either.
        match directory.filesystem {
            Some(Filesystem::Btrfs) => _ = btrfs::set_written_in_place(&directory.handle, true),
            Some(Filesystem::Xfs) => {
                _ = xfs::copy_on_write_by_block(&directory.handle);
                directory.map_reserve = Some(MapReserve::of(&directory.handle)?);
            }
            Some(Filesystem::Ext4) | None => {}
        }
        Ok(directory)
    }

    /// Only btrfs reports its free space late. A pool that cannot commit has not changed either.
    pub fn update_free_space(&self) {
        if self.filesystem == Some(Filesystem::Btrfs) {
            _ = btrfs::update_free_space(&self.handle);
        }
    }

    /// Notes what trying the filesystem has shown.
    pub fn learn(&self, hides_holes: bool, reserves: bool) {
        self.hides_holes.store(hides_holes, Ordering::Relaxed);
        self.reserves.store(reserves, Ordering::Relaxed);
    }

    /// Whether a file's holes count among its blocks, as on CephFS.
    pub fn hides_holes(&self) -> bool {
        self.hides_holes.load(Ordering::Relaxed)
    }

    pub fn reserves(&self) -> bool {
        self.reserves.load(Ordering::Relaxed)
    }

    /// Whether a direct write that runs out of space fails as a whole. Other filesystems may write
    /// a part and return its length, which the loop driver takes for success. btrfs does when it
    /// falls back to its cache.
    pub fn reports_failed_writes(&self) -> bool {
        matches!(self.filesystem, Some(Filesystem::Xfs | Filesystem::Ext4)) && self.reserves()
    }

    /// How many bytes of an image one byte of its extent map describes, when every block is an
    /// extent.
    pub fn data_for_map_byte(&self) -> u64 {
        // Elsewhere an extent takes at most 16 bytes, in blocks that are at least half full.
        4096 / if self.filesystem == Some(Filesystem::Btrfs) {
            btrfs::METADATA_FOR_EXTENT
        } else {
            32
        }
    }

    pub fn exists(&self) -> bool {
        self.handle.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    pub fn path_of(&self, id: ImageId, part: Part) -> PathBuf {
        match (&self.folders, part) {
            (None, _) => self.path.join(name_of(id, part)),
            (Some(_), Part::Record | Part::Spare | Part::Left) => self.path.join(folder_name(id)),
            (Some(_), Part::Image | Part::Draft) => {
                self.path.join(folder_name(id)).join(name_of(id, part))
            }
        }
    }

    /// The folder that has the image's files.
    fn folder(&self, id: ImageId) -> io::Result<Arc<File>> {
        match &self.folders {
            None => Ok(Arc::clone(&self.handle)),
            Some(folders) => folders.folder(id)?.ok_or(Errno::NOENT.into()),
        }
    }

    pub fn open_named(&self, name: &str, flags: OFlags) -> io::Result<File> {
        open_in(&self.handle, name, flags)
    }

    /// Returns `None` if the file is missing.
    pub fn file(&self, id: ImageId, part: Part, flags: OFlags) -> Result<Option<File>> {
        let opened = if_exists(
            self.folder(id).and_then(|folder| open_in(&folder, &name_of(id, part), flags)),
        );
        Ok(opened.doing(format_args!("open {:?}", self.path_of(id, part)))?)
    }

    pub fn create(&self, id: ImageId, part: Part) -> Result<File> {
        self.folders.iter().try_for_each(|folders| folders.make_folder(id))?;
        let created = self
            .folder(id)
            .and_then(|folder| open_in(&folder, &name_of(id, part), OFlags::RDWR | OFlags::CREATE));
        Ok(created.doing(format_args!("write {:?}", self.path_of(id, part)))?)
    }

    pub fn link_as_draft(&self, original: ImageId, id: ImageId) -> Result<File> {
        self.folders.iter().try_for_each(|folders| folders.make_folder(id))?;
        let link = || {
            let from = self.folder(original)?;
            let to = self.folder(id)?;
            let image = name_of(original, Part::Image);
            let draft = name_of(id, Part::Draft);
            rustix::fs::linkat(&*from, image, &*to, &draft, AtFlags::empty())?;
            open_in(&to, &draft, OFlags::RDWR)
        };
        Ok(link().doing(format_args!("link {:?}", self.path_of(original, Part::Image)))?)
    }

    /// In a shared pool this may be what the node has cached.
    pub fn metadata(&self, id: ImageId, part: Part) -> Result<Option<Metadata>> {
        let file = self.file(id, part, OFlags::PATH)?;
        Ok(file.map(|file| file.metadata()).transpose().doing(format_args!("inspect {id}"))?)
    }

    /// Only a change is sure to reach the server, so in a shared pool this touches the file first.
    pub fn fresh_metadata(&self, id: ImageId, part: Part) -> Result<Option<Metadata>> {
        let [last_access, last_modification] = [rustix::fs::UTIME_NOW, rustix::fs::UTIME_OMIT]
            .map(|tv_nsec| Timespec { tv_sec: 0, tv_nsec });
        let touch = || {
            let times = Timestamps { last_access, last_modification };
            io::Result::Ok(rustix::fs::utimensat(
                &*self.folder(id)?,
                name_of(id, part),
                &times,
                AtFlags::SYMLINK_NOFOLLOW,
            )?)
        };
        if self.folders.is_some()
            && if_still_there(touch()).doing(format_args!("inspect {id}"))?.is_none()
        {
            return Ok(None);
        }
        self.metadata(id, part)
    }

    pub fn has(&self, id: ImageId, part: Part) -> Result<bool> {
        Ok(self.fresh_metadata(id, part)?.is_some())
    }

    /// Every id that has a file here, ascending.
    pub fn ids(&self) -> Result<BTreeSet<ImageId>> {
        let refreshed = self.folders.iter().try_for_each(|_| generations::refresh(&self.handle));
        let names = refreshed.and_then(|()| generations::names_in(&self.handle));
        Ok(names
            .doing(format_args!("list {:?}", self.path))?
            .iter()
            .filter_map(|name| ImageId::of_file(name))
            .collect())
    }

    pub fn rename(&self, id: ImageId, from: Part, to: Part) -> Result<()> {
        let rename = |folder: Arc<File>| {
            Ok(rustix::fs::renameat(&*folder, name_of(id, from), &*folder, name_of(id, to))?)
        };
        Ok(self
            .folder(id)
            .and_then(rename)
            .doing(format_args!("rename {:?}", self.path_of(id, from)))?)
    }

    pub fn remove(&self, id: ImageId, part: Part) -> Result<()> {
        if self.has(id, part)? {
            let remove = |folder: Arc<File>| {
                Ok(rustix::fs::unlinkat(&*folder, name_of(id, part), AtFlags::empty())?)
            };
            if_exists(self.folder(id).and_then(remove))
                .doing(format_args!("remove {:?}", self.path_of(id, part)))?;
            failpoint::reached("file.removed");
        }
        Ok(())
    }

    pub fn read_record(&self, id: ImageId) -> Result<Option<Vec<u8>>> {
        if self.folders.is_some() {
            let read = if_exists(
                self.folder(id).and_then(|folder| Generations(&folder).read(LARGEST_RECORD)),
            );
            return Ok(read
                .doing(format_args!("read the record of {id}"))?
                .flatten()
                .map(|(_, text)| text));
        }
        if self.unsynced.load(Ordering::Acquire) {
            self.sync()?;
        }
        let _reading = self.readers_of(id).read();
        let Some(file) = self.file(id, Part::Record, OFlags::RDONLY)? else { return Ok(None) };
        let mut text = Vec::with_capacity(1024);
        file.take(LARGEST_RECORD)
            .read_to_end(&mut text)
            .doing(format_args!("read the record of {id}"))?;
        Ok(Some(text))
    }

    pub fn replace_record(&self, id: ImageId, text: &[u8]) -> Result<()> {
        match &self.folders {
            Some(folders) => folders.commit(id, text),
            None => self.prepare_record(id, text).and_then(|()| self.commit_record(id, text)),
        }
    }

    /// What could stand in for a damaged record: the spare or, in a shared pool, the generation
    /// before.
    pub fn read_spare(&self, id: ImageId) -> Result<Option<Vec<u8>>> {
        let read = || match &self.folders {
            Some(_) => Generations(&*self.folder(id)?).read_previous(LARGEST_RECORD),
            None => {
                let mut text = Vec::new();
                let spare = self.open_named(&name_of(id, Part::Spare), OFlags::RDONLY)?;
                spare.take(LARGEST_RECORD).read_to_end(&mut text).map(|_| text)
            }
        };
        Ok(if_still_there(read()).doing(format_args!("read the spare record of {id}"))?)
    }

    /// Makes the spare a copy of the record again, if a crash or an earlier version left it
    /// otherwise.
    pub fn refresh_spare(&self, id: ImageId) -> Result<()> {
        let Some(record) = self.read_record(id)? else { return Ok(()) };
        if self
            .read_spare(id)?
            .is_none_or(|spare| spare.trim_ascii_end() != record.trim_ascii_end())
        {
            self.make_spare(id)?;
            self.write_spare(id, &record)?;
        }
        Ok(())
    }

    /// Overwrites the spare in place, which works on a full disk.
    fn write_spare(&self, id: ImageId, text: &[u8]) -> Result<File> {
        let spare = self.create(id, Part::Spare)?;
        let write = || {
            // Padded, so that the file's length rarely changes and its inode need not be written.
            let mut padded = text.to_vec();
            padded.resize(text.len().max(PADDED_SIZE), b' ');
            spare.write_all_at(&padded, 0)?;
            if spare.metadata()?.len() > padded.len() as u64 {
                spare.set_len(padded.len() as u64)
            } else {
                Ok(())
            }
        };
        Ok(write()
            .doing(format_args!("write {:?}", self.path_of(id, Part::Spare)))
            .map(|()| spare)?)
    }

    pub fn prepare_record(&self, id: ImageId, text: &[u8]) -> Result<()> {
        let spare = self.write_spare(id, text)?;
        failpoint::reached("record.written");
        Ok(spare.sync_data().doing(format_args!("write {:?}", self.path_of(id, Part::Spare)))?)
    }

    /// In a shared pool, a number that changes whenever the record does.
    pub fn generation(&self, id: ImageId) -> Result<Option<u64>> {
        let newest = |_| self.folder(id).and_then(|folder| Generations(&folder).newest());
        Ok(self
            .folders
            .as_ref()
            .map(newest)
            .transpose()
            .doing(format_args!("read the record of {id}"))?)
    }

    /// Swaps the prepared spare, which holds `text`, with the record. Then it makes the new spare a
    /// copy of that.
    pub fn commit_record(&self, id: ImageId, text: &[u8]) -> Result<()> {
        let from = name_of(id, Part::Spare);
        let to = name_of(id, Part::Record);
        let swapped = {
            let _no_readers = self.readers_of(id).write();
            rustix::fs::renameat_with(&self.handle, from, &self.handle, to, RenameFlags::EXCHANGE)
        };
        match swapped {
            // This is the first record, or the filesystem cannot swap.
            Err(Errno::NOENT | Errno::INVAL) => self.rename(id, Part::Spare, Part::Record)?,
            swapped => swapped.doing(format_args!("replace the record of {id}"))?,
        }
        failpoint::reached("record.renamed");
        self.sync()?;
        failpoint::reached("record.synced");
        if swapped.is_err() {
            self.make_spare(id)?;
        }
        // It is not synced: the record is safe, and recovery makes the copy again if it is lost.
        _ = self.write_spare(id, text);
        Ok(())
    }

    /// Sets aside the block that the next record is written to.
    fn make_spare(&self, id: ImageId) -> Result<()> {
        match rustix::fs::fallocate(
            self.create(id, Part::Spare)?,
            FallocateFlags::empty(),
            0,
            PADDED_SIZE as u64,
        ) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            allocated => Ok(allocated.doing("set room aside for a record")?),
        }
    }

    fn readers_of(&self, id: ImageId) -> &RwLock<()> {
        &self.readers[usize::from(id.key.first_byte()) % self.readers.len()]
    }

    pub fn sync(&self) -> Result<()> {
        let synced =
            if failpoint::skips("directory.sync") { Ok(()) } else { self.handle.sync_all() };
        self.unsynced.store(synced.is_err(), Ordering::Release);
        Ok(synced.doing(format_args!("sync {:?}", self.path))?)
    }
}

pub(super) fn open_in(folder: &File, name: &str, flags: OFlags) -> io::Result<File> {
    Ok(rustix::fs::openat(
        folder,
        name,
        flags | OFlags::CLOEXEC | OFlags::NOFOLLOW,
        Mode::RUSR | Mode::WUSR,
    )?
    .into())
}
