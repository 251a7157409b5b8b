//! Whose directory this is: `pool.json`, the lock that makes one process its owner, and the checks
//! that keep an unmounted disk's mount point from becoming a new, empty pool.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, OFlags, StatxFlags, XattrFlags};
use rustix::mount::OpenTreeFlags;
use serde::{Deserialize, Serialize};

use super::directory::IMAGES;
use super::record::{decode, encode};
use super::{Error, HostFolder, PoolId, Result, Settings};
use crate::block::mount_table;
use crate::os::{Context, if_exists, in_mount_namespace_of, patiently};

const POOL_FILE: &str = "pool.json";
/// The version of that file. Records have their own.
const FORMAT: u64 = 1;
/// Set on the directory that a pool's disk is mounted over, so it shows only while the disk is
/// away.
const DISK_MARK: &str = "trusted.bowline.disk";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolFile {
    format: u64,
    pub id: PoolId,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub shared: bool,
}

pub struct Identity {
    pub id: PoolId,
    /// The device and inode of `pool.json`.
    file: (u64, u64),
    _lock: Option<File>,
}

impl Identity {
    pub fn acquire(settings: &Settings, expected: Option<PoolId>) -> Result<Self> {
        let path = &settings.path;
        let is_shared = settings.sharing.is_some();
        if path.exists() && !path.is_dir() {
            return Err(Error::NotADirectory(path.clone()));
        }
        let is_remote = || {
            mount_holding(path)
                .map(|mount| is_shared && mount.is_some_and(|mount| mount.is_remote()))
        };
        if settings.require_mount && !is_top_of_filesystem(path)? && !is_remote()? {
            return Err(Error::NotAMountPoint(path.clone()));
        }
        let displaced = |expected| Error::Displaced { path: path.clone(), expected };
        let is_new = || read_pool_file(path).map(|found| found.is_none());
        if is_new()? {
            expected.map_or(Ok(()), |expected| Err(displaced(expected)))?;
            if let Some(mount_point) = as_the_host_sees_it(settings, marked_folder_over)? {
                return Err(Error::DiskNotMounted(mount_point));
            }
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(path)
                .doing(format_args!("create {path:?}"))?;
        }

        let lock = (!is_shared).then(|| lock(path)).transpose()?;
        if is_new()? {
            initialise(path, is_shared)?;
        }
        let missing =
            |name| Error::DamagedPool { path: path.join(name), cause: "it is missing".into() };
        let (PoolFile { id, shared, .. }, file) =
            read_pool_file(path)?.ok_or_else(|| missing(POOL_FILE))?;
        if shared != is_shared {
            return Err(Error::OtherKind { path: path.clone(), is_shared: shared });
        }
        if let Some(expected) = expected.filter(|expected| *expected != id) {
            return Err(displaced(expected));
        }
        if !path.join(IMAGES).is_dir() {
            return Err(missing(IMAGES));
        }
        if let Err(error) = as_the_host_sees_it(settings, mark_mount_point).flatten() {
            tracing::debug!(%error, "the pool's mount point is not marked");
        }
        Ok(Self { id, file, _lock: lock })
    }

    pub fn is_still_at(&self, path: &Path) -> bool {
        let metadata = File::open(path.join(POOL_FILE)).and_then(|file| file.metadata());
        metadata.is_ok_and(|metadata| (metadata.dev(), metadata.ino()) == self.file)
    }
}

fn lock(path: &Path) -> Result<File> {
    let directory = File::open(path).doing(format_args!("open {path:?}"))?;
    let attempt = || match directory.try_lock() {
        Ok(()) => Ok(Some(())),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    };
    patiently(attempt)
        .doing(format_args!("lock {path:?}"))?
        .ok_or_else(|| Error::Owned(path.into()))?;
    Ok(directory)
}

pub fn read_pool_file(pool: &Path) -> Result<Option<(PoolFile, (u64, u64))>> {
    let path = pool.join(POOL_FILE);
    let read = |file: File| {
        let metadata = file.metadata()?;
        let mut text = Vec::new();
        file.take(4096).read_to_end(&mut text).map(|_| (text, metadata))
    };
    let found = if_exists(File::open(&path).and_then(read)).doing(format_args!("read {path:?}"))?;
    let Some((text, metadata)) = found else { return Ok(None) };
    let damaged = |cause| Error::DamagedPool { path: path.clone(), cause };
    let file: PoolFile = decode(&text, FORMAT)
        .map_err(|fault| fault.into_error(format_args!("{path:?}"), damaged))?;
    Ok(Some((file, (metadata.dev(), metadata.ino()))))
}

fn initialise(pool: &Path, shared: bool) -> Result<()> {
    let images = pool.join(IMAGES);
    let path = pool.join(POOL_FILE);
    if fs::read_dir(&images).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::DamagedPool {
            path,
            cause: format!("it is missing, yet {images:?} is not empty"),
        });
    }
    let write = || {
        DirBuilder::new().recursive(true).mode(0o700).create(&images)?;
        File::open(&images)?.sync_all()?;
        let id = PoolId::random();
        let draft = path.with_extension(if shared { id.to_string() } else { "draft".into() });
        let mut file = File::create(&draft)?;
        file.write_all(&encode(&PoolFile { format: FORMAT, id, shared }))?;
        file.sync_all()?;
        drop(file);
        // Of nodes that start together, the first one's id stands.
        match shared.then(|| fs::hard_link(&draft, &path)) {
            None => fs::rename(draft, &path)?,
            Some(Err(error)) if error.kind() != std::io::ErrorKind::AlreadyExists => {
                return Err(error);
            }
            Some(_) => fs::remove_file(draft)?,
        }
        // Any of the folders above may be new too.
        let pool = pool.canonicalize()?;
        let device = images.metadata()?.dev();
        let on_this_disk =
            |folder: &&Path| folder.metadata().is_ok_and(|metadata| metadata.dev() == device);
        pool.ancestors()
            .take_while(on_this_disk)
            .try_for_each(|folder| File::open(folder)?.sync_all())
    };
    Ok(write().doing(format_args!("make a pool in {pool:?}"))?)
}

pub fn mount_holding(path: &Path) -> Result<Option<mount_table::Entry>> {
    let status =
        if_exists(rustix::fs::statx(rustix::fs::CWD, path, AtFlags::empty(), StatxFlags::MNT_ID));
    let Some(status) = status.doing(format_args!("inspect {path:?}"))? else { return Ok(None) };
    Ok(mount_table::own()?.into_iter().find(|mount| mount.id == status.stx_mnt_id))
}

/// In a container every host path is a mount point. What counts is that it shows a whole
/// filesystem.
fn is_top_of_filesystem(path: &Path) -> Result<bool> {
    let Some(mount) = mount_holding(path)? else { return Ok(false) };
    const BTRFS_SUBVOLUME_INODE: u64 = 256;
    let is_subvolume = mount.filesystem == "btrfs"
        && path.metadata().is_ok_and(|top| top.ino() == BTRFS_SUBVOLUME_INODE);
    Ok(path.canonicalize().is_ok_and(|path| path == mount.point)
        && (mount.root == Path::new("/") || is_subvolume))
}

/// In a container the pool's folder covers only the container's own, which is new at every start.
fn as_the_host_sees_it<T: Send>(settings: &Settings, look: fn(&Path) -> T) -> Result<T> {
    match &settings.on_host {
        Some(HostFolder { pid, path }) => Ok(in_mount_namespace_of(*pid, || look(path))?),
        None => Ok(look(&settings.path)),
    }
}

/// The place of a disk that held a pool and is not mounted, if `pool` lies at or below one.
fn marked_folder_over(pool: &Path) -> Option<PathBuf> {
    let is_marked =
        |folder: &&Path| rustix::fs::getxattr(*folder, DISK_MARK, &mut [0u8; 0]).is_ok();
    let nearest = pool.ancestors().find_map(|folder| folder.canonicalize().ok())?;
    nearest.ancestors().chain(pool.ancestors()).find(is_marked).map(Path::to_path_buf)
}

fn mark_mount_point(pool: &Path) -> Result<()> {
    let Some(mount) = mount_holding(pool)? else { return Ok(()) };
    let (Some(parent), Some(name)) = (mount.point.parent(), mount.point.file_name()) else {
        return Ok(());
    };
    let mark = || {
        // A clone of the parent's mount leaves out what is mounted on it.
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let bare = rustix::mount::open_tree(rustix::fs::CWD, parent, flags)?;
        let covered = File::from(rustix::fs::openat(
            &bare,
            name,
            OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )?);
        // A folder that is bound onto itself covers nothing.
        if covered.metadata()?.dev() == mount.point.metadata()?.dev() {
            return Ok(());
        }
        rustix::fs::fsetxattr(&covered, DISK_MARK, b"", XattrFlags::CREATE)?;
        covered.sync_all()
    };
    Ok(mark().doing(format_args!("mark {:?}", mount.point))?)
}
