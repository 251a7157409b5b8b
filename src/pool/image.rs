//! An open image file, and the lock that keeps it to one writer.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::{Deref, Range};
use std::os::unix::fs::MetadataExt;

use rustix::fs::{Advice, FallocateFlags, OFlags};
use rustix::io::Errno;

use super::{Error, ImageId, Key, Part, Pool, Provisioning, Record, Result, locks};
use crate::block::copy::{ALIGNMENT, Buffer, chunks};
use crate::block::extents::{data_ranges, is_zero};
use crate::failpoint;
use crate::os::Context;
use crate::quantity::MIB;

/// A lock belongs to the open file, so a loop device that is given the file holds it until it is
/// unbound.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lock {
    /// For writing by one that is known to be the holder already. It keeps nobody out. In a shared
    /// pool it still takes a lock, so that the file server fences the file once this node's lease
    /// has run out.
    LeaseOnly,
    /// For reading only.
    Shared,
    /// For writing beside other nodes. No cache may hold a write back.
    Joint,
    Exclusive,
}

pub struct Image(File);

impl Deref for Image {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl From<File> for Image {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl Pool {
    pub(super) fn open_image(&self, id: ImageId, lock: Lock) -> Result<Option<Image>> {
        let access = match lock {
            Lock::Shared => OFlags::RDONLY,
            Lock::Joint => OFlags::RDWR | OFlags::DIRECT | OFlags::DSYNC,
            Lock::LeaseOnly | Lock::Exclusive => OFlags::RDWR,
        };
        self.directory
            .file(id, Part::Image, access)?
            .map(|file| self.lock(id, file, lock))
            .transpose()
    }

    pub(super) fn lock(&self, id: ImageId, file: File, lock: Lock) -> Result<Image> {
        let acquire = |bytes| match locks::acquire(&file, bytes, lock == Lock::Exclusive) {
            Ok(false) => Err(Error::Locked(id)),
            acquired => Ok(acquired.map(drop).doing(format_args!("lock {id}"))?),
        };
        match (lock, &self.sharing) {
            (Lock::LeaseOnly, None) => {}
            _ if failpoint::skips("image.lock") => {}
            (Lock::LeaseOnly, Some(_)) => acquire(&locks::LEASE)?,
            (_, None) => acquire(&locks::HOLDERS)?,
            // One byte is enough to keep out whoever asks for all. And when an NFS server restarts,
            // the device of a node that was fenced reclaims its old lock, which must not cost the
            // new holder its own.
            (_, Some(sharing)) => {
                acquire(&locks::HOLDERS)?;
                let own = locks::byte_for(Key::of(&sharing.node));
                for others in [locks::HOLDERS.start..own.start, own.end..locks::HOLDERS.end] {
                    locks::release(&file, &others)
                        .doing(format_args!("narrow the lock on {id}"))?;
                }
            }
        }
        // A lock that was had only after a stall fences nothing that was decided before it.
        if let Some(folders) = self.directory.folders.as_ref().filter(|_| lock != Lock::Shared) {
            folders.check_still_locked(id)?;
        }
        Ok(Image(file))
    }

    /// Whether a node has no lock on a shared image. Asking is what makes an NFS server drop a
    /// lapsed one.
    pub fn is_unlocked_by(&self, record: &Record, node: &str) -> Result<bool> {
        let image = self.image(record, Lock::LeaseOnly)?;
        let theirs = locks::byte_for(Key::of(node));
        let is_free = locks::acquire(&image, &theirs, true)
            .and_then(|is_free| locks::release(&image, &theirs).map(|()| is_free));
        Ok(is_free.doing(format_args!("try the lock of {}", record.id))?)
    }
}

impl Image {
    /// Sets the length first, in one step, so that a crash leaves the old length or the new.
    pub(super) fn extend(&self, size: u64, provisioning: Provisioning) -> Result<()> {
        // A copy's last block may have been written past the end, padded with zeros.
        let length = self.metadata().doing("inspect the image")?.len();
        if length != size && length <= size.next_multiple_of(ALIGNMENT as u64) {
            self.set_len(size).doing("lengthen the image")?;
        }
        failpoint::reached("image.lengthened");
        if provisioning == Provisioning::Thick {
            self.allocate(size)?;
        }
        self.sync_all().doing("sync the image")?;
        failpoint::reached("image.synced");
        Ok(())
    }

    pub(super) fn shorten(&self, size: u64) -> Result<()> {
        Ok(self.set_len(size).and_then(|()| self.sync_all()).doing("shorten the image")?)
    }

    pub(super) fn has_holes(&self, size: u64) -> Result<bool> {
        Ok(self.metadata().doing("inspect the image")?.blocks() * 512 < size)
    }

    /// In steps, because XFS wants as much free space as the range is long, allocated or not, and
    /// because a volume in use cannot be written while a step runs.
    pub(super) fn allocate(&self, size: u64) -> Result<()> {
        let mut position = 0;
        let mut step = 4096 * MIB;
        while position < size {
            let length = step.min(size - position);
            match rustix::fs::fallocate(&self.0, FallocateFlags::empty(), position, length) {
                Ok(()) => position += length,
                Err(Errno::NOSPC) if length > MIB => step = (length / 2).next_multiple_of(MIB),
                // The ledger holds the line instead.
                Err(Errno::OPNOTSUPP) => break,
                Err(errno) => Err(errno).doing("allocate the image")?,
            }
        }
        Ok(())
    }

    /// Whether the places where formats put their signatures, the start and the end of a range, are
    /// all zeros.
    pub fn looks_blank(&self, Range { start, end }: Range<u64>) -> Result<bool> {
        // The file may be open for direct I/O.
        let mut buffer = Buffer::default();
        for within in [start..end.min(start + 8 * MIB), end.saturating_sub(MIB).max(start)..end] {
            for range in chunks(data_ranges(self, within), end) {
                let range = range.doing("look for data in the image")?;
                buffer.read(self, &range).doing("read the image")?;
                if !is_zero(&buffer) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Turns a range back into zeros. A thick image keeps its blocks meanwhile, where the
    /// filesystem can.
    pub fn erase(&self, range: Range<u64>, provisioning: Provisioning) -> Result<()> {
        let clear = |how| {
            rustix::fs::fallocate(
                &self.0,
                how | FallocateFlags::KEEP_SIZE,
                range.start,
                range.end - range.start,
            )
        };
        if provisioning == Provisioning::Thick && clear(FallocateFlags::ZERO_RANGE).is_ok() {
            return Ok(());
        }
        let write_zeros = |range: std::io::Result<Range<u64>>| {
            let range = range?;
            (&self.0).seek(SeekFrom::Start(range.start))?;
            std::io::copy(&mut std::io::repeat(0).take(range.end - range.start), &mut &self.0)
                .map(drop)
        };
        let erased = match clear(FallocateFlags::PUNCH_HOLE) {
            Err(Errno::OPNOTSUPP) => data_ranges(self, range.clone()).try_for_each(write_zeros),
            punched => punched.map_err(Into::into),
        };
        Ok(erased.doing("zero the image")?)
    }

    /// Makes buffered writes durable and drops their pages, which would only slow direct I/O down.
    pub fn flush(&self) -> Result<()> {
        self.sync_data().doing("sync the image")?;
        Ok(rustix::fs::fadvise(&self.0, 0, None, Advice::DontNeed)
            .doing("drop the image's cache")?)
    }
}
