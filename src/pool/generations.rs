//! A file that several nodes replace: numbered generations in a folder, committed by `link` and
//! never overwritten. A rename from a node that had stalled could land late, over something newer.
//! A link cannot.

use std::fs::File;
use std::io::{self, Read, Write};

use rustix::fs::{Advice, AtFlags, OFlags, StatxFlags};
use rustix::io::Errno;
use uuid::Uuid;

use super::directory::open_in;
use crate::failpoint;
use crate::os::{if_exists, patiently};

const UNCOMMITTED: &str = ".new";

pub struct Generations<'a>(pub &'a File);

fn name_of(generation: u64) -> String {
    format!("{generation}.json")
}

fn number_of(name: &str) -> Option<u64> {
    name.strip_suffix(".json")?.parse().ok()
}

/// Makes a network filesystem forget the names that it has cached for a folder, absent ones
/// included.
pub fn refresh(folder: &File) -> io::Result<()> {
    rustix::fs::statx(
        folder,
        "",
        AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC,
        StatxFlags::BASIC_STATS,
    )?;
    Ok(rustix::fs::fadvise(folder, 0, None, Advice::DontNeed)?)
}

pub fn names_in(folder: &File) -> io::Result<Vec<String>> {
    rustix::fs::Dir::read_from(folder)?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
        .collect()
}

/// Like [`if_exists`], for a handle on something that another node may have removed.
pub fn if_still_there<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match if_exists(result) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::STALE) => Ok(None),
        other => other,
    }
}

impl Generations<'_> {
    fn names(&self) -> io::Result<Vec<String>> {
        Ok(if_still_there(refresh(self.0).and_then(|()| names_in(self.0)))?.unwrap_or_default())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        if_exists(rustix::fs::unlinkat(self.0, name, AtFlags::empty())).map(drop)
    }

    /// Zero if there is none.
    pub fn newest(&self) -> io::Result<u64> {
        let mut newest = self.names()?.iter().filter_map(|name| number_of(name)).max().unwrap_or(0);
        // A listing may just leave out what lies on a server that is down. Asking by name fails
        // instead.
        while if_still_there(rustix::fs::statat(self.0, name_of(newest + 1), AtFlags::empty()))?
            .is_some()
        {
            newest += 1;
        }
        Ok(newest)
    }

    /// The newest generation's number, and up to `most` bytes of it.
    pub fn read(&self, most: u64) -> io::Result<Option<(u64, Vec<u8>)>> {
        let attempt = || {
            let (newest @ 1.., mut text) = (self.newest()?, Vec::new()) else {
                return Ok(Some(None));
            };
            let read = open_in(self.0, &name_of(newest), OFlags::RDONLY)
                .and_then(|file| file.take(most).read_to_end(&mut text));
            // Newer ones may have replaced it since it was listed.
            if_still_there(read).map(|read| read.map(|_| Some((newest, text))))
        };
        patiently(attempt)?.ok_or(Errno::STALE.into())
    }

    /// Up to `most` bytes of the generation before the newest.
    pub fn read_previous(&self, most: u64) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        let previous = open_in(self.0, &name_of(self.newest()?.saturating_sub(1)), OFlags::RDONLY)?;
        previous.take(most).read_to_end(&mut text).map(|_| text)
    }

    /// Adds the generation after `base`, durably. Returns false if another node has written since
    /// `base`.
    pub fn commit(&self, base: u64, text: &[u8]) -> io::Result<bool> {
        let uncommitted = format!("{}{UNCOMMITTED}", Uuid::new_v4().simple());
        let link = || {
            let mut file =
                open_in(self.0, &uncommitted, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            file.write_all(text)?;
            file.sync_data()?;
            drop(file);
            failpoint::reached("generation.written");
            Ok::<_, io::Error>(rustix::fs::linkat(
                self.0,
                &uncommitted,
                self.0,
                name_of(base + 1),
                AtFlags::empty(),
            )?)
        };
        if let Err(error) = link() {
            _ = self.remove(&uncommitted);
            let was_overtaken = matches!(
                Errno::from_io_error(&error),
                Some(Errno::EXIST | Errno::NOENT | Errno::STALE)
            );
            return if was_overtaken { Ok(false) } else { Err(error) };
        }
        failpoint::reached("generation.linked");
        self.0.sync_all()?;

        // The number may have been free only because later generations had long replaced it.
        let names = self.names()?;
        let is_spent = |name: &&String| {
            name.ends_with(UNCOMMITTED) || number_of(name).is_some_and(|old| old < base)
        };
        names.iter().filter(is_spent).for_each(|name| _ = self.remove(name));
        Ok(names.iter().filter_map(|name| number_of(name)).max() == Some(base + 1))
    }

    /// The newest goes last, so that an older one never stands in for it.
    pub fn remove_all(&self) -> io::Result<()> {
        let mut names = self.names()?;
        names.retain(|name| name.ends_with(UNCOMMITTED) || number_of(name).is_some());
        names.sort_by_key(|name| number_of(name));
        names.iter().try_for_each(|name| {
            self.remove(name).inspect(|()| failpoint::reached("generation.removed"))
        })
    }
}
