//! Copies an image's data and nothing else, as a rule past the page cache, which would only crowd
//! out the pods'.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, OFlags};

use super::extents::{data_ranges, is_zero};
use crate::quantity::MIB;

pub const CHUNK: u64 = MIB;
/// Enough for direct I/O on any sector size. A coarser one would copy holes.
pub const ALIGNMENT: usize = 4096;
/// Enough to keep a disk busy in both directions.
const WORKERS: usize = 4;
/// An image is in scraps if it has at least so many ranges of data, and they average less than
/// this.
const MANY_SCRAPS: u64 = 1000;
const SCRAP: u64 = 64 * 1024;

/// Up to a chunk of memory that is aligned for direct I/O.
pub struct Buffer {
    memory: Vec<u8>,
    used: Range<usize>,
}

impl Default for Buffer {
    fn default() -> Self {
        let memory = vec![0; length_of(&(0..CHUNK)) + ALIGNMENT];
        let start = memory.as_ptr().align_offset(ALIGNMENT);
        Self { memory, used: start..start }
    }
}

impl Buffer {
    /// `length` is at most [`CHUNK`].
    pub fn resize(&mut self, length: usize) -> &mut Self {
        self.used.end = self.used.start + length;
        self
    }

    /// The chunk may end where the file does, inside a block. Direct I/O still has to ask for the
    /// whole block.
    pub fn read(&mut self, file: &File, chunk: &Range<u64>) -> io::Result<()> {
        let length = length_of(chunk);
        let padded = self.resize(length.next_multiple_of(ALIGNMENT));
        let mut filled = 0;
        while filled < length {
            match file.read_at(&mut padded[filled..], chunk.start + filled as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => filled += count,
            }
        }
        self.resize(length);
        Ok(())
    }

    /// Pads a last block with zeros, so the caller must set the file's length afterwards.
    pub fn write(&mut self, file: &File, offset: u64) -> io::Result<()> {
        let length = self.len();
        let padded = self.resize(length.next_multiple_of(ALIGNMENT));
        padded[length..].fill(0);
        let written = file.write_all_at(padded, offset);
        self.resize(length);
        written
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.memory[self.used.clone()]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.memory[self.used.clone()]
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

fn length_of(chunk: &Range<u64>) -> usize {
    usize::try_from(chunk.end - chunk.start).expect("a chunk fits in memory")
}

/// A filesystem that cannot do direct I/O refuses this, and stays buffered.
pub fn go_direct(file: &File) {
    _ = rustix::fs::fcntl_getfl(file)
        .and_then(|flags| rustix::fs::fcntl_setfl(file, flags | OFlags::DIRECT));
}

/// Cuts ascending ranges of a file of `size` bytes into aligned chunks that do not overlap.
pub fn chunks(
    ranges: impl Iterator<Item = io::Result<Range<u64>>>,
    size: u64,
) -> impl Iterator<Item = io::Result<Range<u64>>> {
    let alignment = ALIGNMENT as u64;
    let mut covered = 0;
    ranges.flat_map(move |range| {
        let (range, error) = range.map_or_else(|error| (0..0, Some(error)), |range| (range, None));
        let start = covered.max(range.start / alignment * alignment);
        let end = size.min(range.end.next_multiple_of(alignment));
        covered = covered.max(end);
        let pieces =
            (start..end).step_by(length_of(&(0..CHUNK))).map(move |at| Ok(at..end.min(at + CHUNK)));
        pieces.chain(error.map(Err))
    })
}

pub fn data_size(file: &File, size: u64) -> io::Result<u64> {
    data_ranges(file, 0..size).map(|range| range.map(|range| range.end - range.start)).sum()
}

/// Copies the data in the first `size` bytes to `target`, which reads as zeros. `proceed` is asked
/// before each chunk, with how much has been taken in hand. Returns false if it said no.
pub fn copy_data(
    source: &File,
    target: &File,
    size: u64,
    proceed: impl Fn(u64) -> bool + Sync,
) -> io::Result<bool> {
    go_direct(source);
    // Scraps would each wait for the disk twice. The page cache gathers them, and allocates for all
    // at once.
    let tally = |(count, bytes), range: io::Result<Range<u64>>| {
        range.map(|range| (count + 1, bytes + range.end - range.start))
    };
    let (count, bytes) = data_ranges(source, 0..size).try_fold((0, 0), tally)?;
    let is_scraps = count >= MANY_SCRAPS && bytes < count * SCRAP;
    if !is_scraps {
        go_direct(target);
    }
    // Writes to space that is already allocated can run side by side.
    let allocate = |range: &io::Result<Range<u64>>| {
        if let (Ok(range), false) = (range, is_scraps) {
            _ = rustix::fs::fallocate(
                target,
                FallocateFlags::empty(),
                range.start,
                range.end - range.start,
            );
        }
    };
    let queue = Mutex::new(Some((chunks(data_ranges(source, 0..size).inspect(allocate), size), 0)));
    let work = || {
        let mut buffer = Buffer::default();
        loop {
            let (chunk, taken) = {
                let mut queue = queue.lock();
                let Some((chunks, taken)) = &mut *queue else { return Ok(false) };
                let Some(chunk) = chunks.next().transpose()? else { return Ok(true) };
                let before = std::mem::replace(taken, *taken + chunk.end - chunk.start);
                (chunk, before)
            };
            if !proceed(taken) {
                return Ok(false);
            }
            buffer.read(source, &chunk)?;
            if !is_zero(&buffer) {
                buffer.write(target, chunk.start)?;
            }
        }
    };
    let work_or_stop_all = || {
        let outcome: io::Result<bool> = work();
        if !matches!(outcome, Ok(true)) {
            *queue.lock() = None;
        }
        outcome
    };
    std::thread::scope(|scope| {
        let workers = [(); WORKERS].map(|()| scope.spawn(work_or_stop_all));
        let outcomes = workers
            .map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        outcomes.into_iter().try_fold(true, |so_far, outcome| Ok(outcome? && so_far))
    })
}
