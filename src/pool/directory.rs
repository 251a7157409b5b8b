//! The files of a pool, reached through one descriptor so that a mount over its path cannot mislead.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::RwLock;
use rustix::fs::{AtFlags, FallocateFlags, IFlags, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::{ImageId, Result};
use crate::failpoint;
use crate::os::{Context, if_exists};

/// Records are far smaller. Reading stops here, so that a stray huge file costs nothing.
const LARGEST_RECORD: u64 = 64 * 1024;
/// A whole block. btrfs keeps smaller files in its metadata, and cannot rewrite those on a full disk.
const PADDED_SIZE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Image,
    Draft,
    Record,
    Spare,
}

fn name_of(id: ImageId, part: Part) -> String {
    let extension = match part {
        Part::Image => "img",
        Part::Draft => "draft",
        Part::Record => "json",
        Part::Spare => "spare",
    };
    format!("{id}.{extension}")
}

pub struct Directory {
    pub handle: File,
    path: PathBuf,
    /// Set after a failed sync: a rename is then visible, but must not be vouched for.
    unsynced: AtomicBool,
    /// A record becomes the spare and is overwritten later, so readers must be done with it by then.
    /// Striped by id, and never held across a sync.
    readers: [RwLock<()>; 16],
}

impl Directory {
    pub fn open_to_read(path: &Path) -> Result<Self> {
        let handle = File::open(path).doing(format_args!("open {path:?}"))?;
        Ok(Self { handle, path: path.into(), unsynced: false.into(), readers: Default::default() })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let directory = Self::open_to_read(path)?;
        // The last owner may have been killed between a rename and its sync.
        directory.sync()?;
        // New files inherit this. On btrfs it lets them be overwritten in place; others refuse it.
        if let Ok(flags) = rustix::fs::ioctl_getflags(&directory.handle)
            && !flags.contains(IFlags::NOCOW)
        {
            _ = rustix::fs::ioctl_setflags(&directory.handle, flags | IFlags::NOCOW);
        }
        Ok(directory)
    }

    pub fn exists(&self) -> bool {
        self.handle.metadata().is_ok_and(|metadata| metadata.nlink() > 0)
    }

    pub fn path_of(&self, id: ImageId, part: Part) -> PathBuf {
        self.path.join(name_of(id, part))
    }

    pub fn open_named(&self, name: &str, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        Ok(rustix::fs::openat(&self.handle, name, flags, Mode::RUSR | Mode::WUSR)?.into())
    }

    /// Gives `None` if the file is missing.
    pub fn file(&self, id: ImageId, part: Part, flags: OFlags) -> Result<Option<File>> {
        let opened = if_exists(self.open_named(&name_of(id, part), flags));
        Ok(opened.doing(format_args!("open {:?}", self.path_of(id, part)))?)
    }

    pub fn create(&self, id: ImageId, part: Part) -> Result<File> {
        let created = self.open_named(&name_of(id, part), OFlags::RDWR | OFlags::CREATE);
        Ok(created.doing(format_args!("write {:?}", self.path_of(id, part)))?)
    }

    pub fn metadata(&self, id: ImageId, part: Part) -> Result<Option<Metadata>> {
        let file = self.file(id, part, OFlags::PATH)?;
        Ok(file.map(|file| file.metadata()).transpose().doing(format_args!("inspect {id}"))?)
    }

    pub fn has(&self, id: ImageId, part: Part) -> Result<bool> {
        Ok(self.file(id, part, OFlags::PATH)?.is_some())
    }

    /// Every id that has a file here, ascending.
    pub fn ids(&self) -> Result<std::collections::BTreeSet<ImageId>> {
        let entries = rustix::fs::Dir::read_from(&self.handle).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let entries = entries.doing(format_args!("list {:?}", self.path))?;
        Ok(entries.iter().filter_map(|entry| ImageId::of_file(entry.file_name().to_str().ok()?)).collect())
    }

    pub fn rename(&self, id: ImageId, from: Part, to: Part) -> Result<()> {
        let renamed = rustix::fs::renameat(&self.handle, name_of(id, from), &self.handle, name_of(id, to));
        Ok(renamed.doing(format_args!("rename {:?}", self.path_of(id, from)))?)
    }

    pub fn remove(&self, id: ImageId, part: Part) -> Result<()> {
        if self.has(id, part)? {
            let removed = if_exists(rustix::fs::unlinkat(&self.handle, name_of(id, part), AtFlags::empty()));
            removed.doing(format_args!("remove {:?}", self.path_of(id, part)))?;
            failpoint::reached("file.removed");
        }
        Ok(())
    }

    pub fn read_record(&self, id: ImageId) -> Result<Option<Vec<u8>>> {
        if self.unsynced.load(Ordering::Acquire) {
            self.sync()?;
        }
        let _reading = self.readers_of(id).read();
        let Some(file) = self.file(id, Part::Record, OFlags::RDONLY)? else { return Ok(None) };
        let mut text = Vec::with_capacity(1024);
        file.take(LARGEST_RECORD).read_to_end(&mut text).doing(format_args!("read the record of {id}"))?;
        Ok(Some(text))
    }

    /// Overwrites the spare in place, which works on a full disk.
    pub fn prepare_record(&self, id: ImageId, text: &[u8]) -> Result<()> {
        let spare = self.create(id, Part::Spare)?;
        let write = || {
            // Padded, so that the file's length rarely changes and its inode need not be written.
            let mut padded = text.to_vec();
            padded.resize(text.len().max(PADDED_SIZE), b' ');
            spare.write_all_at(&padded, 0)?;
            if spare.metadata()?.len() > padded.len() as u64 {
                spare.set_len(padded.len() as u64)?;
            }
            failpoint::reached("record.written");
            spare.sync_data()
        };
        Ok(write().doing(format_args!("write {:?}", self.path_of(id, Part::Spare)))?)
    }

    /// Swaps the prepared spare with the record.
    pub fn commit_record(&self, id: ImageId) -> Result<()> {
        let (from, to) = (name_of(id, Part::Spare), name_of(id, Part::Record));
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
        Ok(())
    }

    /// Sets aside the block that the next record is written to.
    pub fn make_spare(&self, id: ImageId) -> Result<()> {
        match rustix::fs::fallocate(self.create(id, Part::Spare)?, FallocateFlags::empty(), 0, PADDED_SIZE as u64) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            allocated => Ok(allocated.doing("set room aside for a record")?),
        }
    }

    fn readers_of(&self, id: ImageId) -> &RwLock<()> {
        &self.readers[usize::from(id.key.first_byte()) % self.readers.len()]
    }

    pub fn sync(&self) -> Result<()> {
        let synced = if failpoint::skips("directory.sync") { Ok(()) } else { self.handle.sync_all() };
        self.unsynced.store(synced.is_err(), Ordering::Release);
        Ok(synced.doing(format_args!("sync {:?}", self.path))?)
    }
}
