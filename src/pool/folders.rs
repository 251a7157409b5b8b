//! The images of a shared pool. Each has a folder, which a node changes only under that image's
//! cross-node lock.
//!
//! A node that is cut off loses its locks without knowing. So when it takes a lock, it opens the
//! folder and notes the record's generation, and uses only those two until it lets go. Whatever it
//! does after losing the lock then fails, and cannot touch a later image of the same name.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::directory::open_in;
use super::generations::{Generations, if_still_there, refresh};
use super::{Error, ImageId, Key, Result, locks};
use crate::failpoint;
use crate::os::{Context, if_exists};

const LOCK_FILE: &str = "turns";
/// Given up when the disk is full, so that records can still be written.
const BALLAST: &str = "ballast";
const BALLAST_SIZE: u64 = 1 << 20;

pub struct Folders {
    top: File,
    images: Arc<File>,
    /// While every node has it open, NFS delegates it to none, whose silence would then hold up the
    /// rest.
    _locks: Option<File>,
    locked: Mutex<HashMap<ImageId, Found>>,
}

#[derive(Clone, Default)]
struct Found {
    folder: Option<Arc<File>>,
    generation: u64,
}

/// One node's right to change one image of a shared pool.
pub struct CrossNodeLock<'a> {
    folders: &'a Folders,
    id: ImageId,
    lock: (File, Range<i64>),
}

impl Drop for CrossNodeLock<'_> {
    fn drop(&mut self) {
        self.folders.locked.lock().remove(&self.id);
        _ = locks::release(&self.lock.0, &self.lock.1);
    }
}

pub fn folder_name(id: ImageId) -> String {
    format!("{id}.d")
}

impl Folders {
    pub fn open(pool: &Path, images: &Arc<File>) -> Result<Self> {
        let top = File::open(pool).doing(format_args!("open {pool:?}"))?;
        Ok(Self { top, images: Arc::clone(images), _locks: None, locked: Mutex::default() })
    }

    /// Gets ready to make changes.
    pub fn join(self) -> Result<Self> {
        self.take_on_ballast();
        Ok(Self { _locks: Some(self.lock_file()?), ..self })
    }

    pub fn lock_file(&self) -> Result<File> {
        Ok(open_in(&self.top, LOCK_FILE, OFlags::RDWR | OFlags::CREATE)
            .doing("open the pool's lock file")?)
    }

    pub fn take_on_ballast(&self) {
        let top_up = |mut file: File| {
            let missing = BALLAST_SIZE.saturating_sub(file.metadata()?.len());
            // Random, so that a server which compresses has to keep it.
            io::copy(&mut File::open("/dev/urandom")?.take(missing), &mut file)
        };
        _ = open_in(&self.top, BALLAST, OFlags::WRONLY | OFlags::CREATE | OFlags::APPEND)
            .and_then(top_up);
    }

    /// Fails if another node has changed the record since this one took the lock, which shows that
    /// the lock was lost.
    pub fn check_still_locked(&self, id: ImageId) -> Result<()> {
        let found = self.locked.lock().get(&id).cloned();
        let Some(Found { folder: Some(folder), generation }) = found else { return Ok(()) };
        let newest =
            Generations(&folder).newest().doing(format_args!("read the record of {id}"))?;
        if newest == generation { Ok(()) } else { Err(Error::Contended(id)) }
    }

    pub fn lock_across_nodes(&self, id: ImageId) -> Result<CrossNodeLock<'_>> {
        let file = self.lock_file()?;
        let byte = locks::byte_for(Key::of(&id.to_string()));
        if !locks::acquire(&file, &byte, true)
            .doing(format_args!("lock {id} against other nodes"))?
        {
            return Err(Error::Contended(id));
        }
        let lock = CrossNodeLock { folders: self, id, lock: (file, byte) };
        let look = || {
            let folder = self.look_up(id)?;
            let generation =
                folder.as_ref().map_or(Ok(0), |folder| Generations(folder).newest())?;
            Ok::<_, io::Error>(Found { folder, generation })
        };
        let found = look().doing(format_args!("look for {id}"))?;
        self.locked.lock().insert(id, found);
        Ok(lock)
    }

    fn look_up(&self, id: ImageId) -> io::Result<Option<Arc<File>>> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let open = || {
            if_still_there(rustix::fs::openat(&*self.images, folder_name(id), flags, Mode::empty()))
        };
        refresh(&self.images)?;
        Ok(open()?.map(|folder| Arc::new(folder.into())))
    }

    pub fn folder(&self, id: ImageId) -> io::Result<Option<Arc<File>>> {
        let found = self.locked.lock().get(&id).cloned();
        found.map_or_else(|| self.look_up(id), |found| Ok(found.folder))
    }

    fn found(&self, id: ImageId) -> Found {
        self.locked.lock().get(&id).cloned().expect("a shared image is changed only under its lock")
    }

    pub fn make_folder(&self, id: ImageId) -> Result<()> {
        if self.found(id).folder.is_none() {
            match rustix::fs::mkdirat(&*self.images, folder_name(id), Mode::RWXU) {
                Err(Errno::EXIST) => return Err(Error::Contended(id)),
                made => made.doing(format_args!("make a folder for {id}"))?,
            }
            let folder = self.images.sync_all().and_then(|()| self.look_up(id));
            let folder = folder.doing(format_args!("open the folder of {id}"))?;
            self.locked.lock().insert(id, Found { folder, generation: 0 });
            failpoint::reached("folder.made");
        }
        Ok(())
    }

    pub fn commit(&self, id: ImageId, text: &[u8]) -> Result<()> {
        let Found { folder, generation } = self.found(id);
        let commit =
            || Generations(folder.as_deref().ok_or(Errno::NOENT)?).commit(generation, text);
        let committed = commit().or_else(|error| match Errno::from_io_error(&error) {
            Some(Errno::NOSPC | Errno::DQUOT)
                if rustix::fs::unlinkat(&self.top, BALLAST, AtFlags::empty()).is_ok() =>
            {
                commit()
            }
            _ => Err(error),
        });
        if !committed.doing(format_args!("write the record of {id}"))? {
            return Err(Error::Contended(id));
        }
        self.locked.lock().insert(id, Found { folder, generation: generation + 1 });
        Ok(())
    }

    /// Removes the records and the folder, once the image has gone.
    pub fn remove_folder(&self, id: ImageId) -> Result<()> {
        let Some(folder) = self.found(id).folder else { return Ok(()) };
        Generations(&folder).remove_all().doing(format_args!("remove the records of {id}"))?;
        match rustix::fs::unlinkat(&*self.images, folder_name(id), AtFlags::REMOVEDIR) {
            Err(Errno::NOTEMPTY) => return Err(Error::Contended(id)),
            removed => if_exists(removed).doing(format_args!("remove the folder of {id}"))?,
        };
        self.locked.lock().insert(id, Found::default());
        Ok(())
    }
}
