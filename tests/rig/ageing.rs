//! Writes as a database does over months: small blocks, all over the volume.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bowline_csi::block::copy::{Buffer, CHUNK};

use super::{Volume, noise};

pub const BLOCK: u64 = 4096;

/// Opens a device or file so that each write has reached it, or failed, when the call returns.
pub fn open_direct(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(nix::libc::O_DIRECT).open(path)
}

/// Writes bytes that depend on `seed`, from memory that is aligned for direct I/O.
pub fn write_noise(file: &File, seed: u64, offset: u64, length: u64) -> io::Result<()> {
    let mut buffer = Buffer::default();
    buffer.resize(length.try_into().unwrap()).copy_from_slice(&noise(seed, length));
    file.write_all_at(&buffer, offset)
}

pub fn holds_noise(file: &File, seed: u64, offset: u64, length: u64) -> bool {
    let mut buffer = Buffer::default();
    buffer.read(file, &(offset..offset + length)).unwrap();
    *buffer == noise(seed, length)
}

/// The numbers of `count` blocks of a volume, picked at random.
pub fn random_blocks(seed: u64, count: u64, size: u64) -> Vec<u64> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u64(0..size / BLOCK)).collect()
}

impl Volume {
    /// Writes these blocks of the device or the data file, durably. Each gets bytes that depend on
    /// `seed` and its number.
    pub fn scatter(&self, seed: u64, blocks: &[u64]) -> io::Result<()> {
        // Through the cache, which sends many at once.
        let device = File::options().write(true).open(self.data_path())?;
        blocks.iter().try_for_each(|block| {
            device.write_all_at(&noise(seed ^ block, BLOCK), block * BLOCK)
        })?;
        device.sync_data()?;
        Ok(rustix::fs::fadvise(&device, 0, None, rustix::fs::Advice::DontNeed)?)
    }

    #[track_caller]
    pub fn assert_scattered(&self, seed: u64, blocks: &[u64]) {
        let device = open_direct(&self.data_path()).unwrap();
        let mut buffer = Buffer::default();
        for block in blocks {
            buffer.read(&device, &(block * BLOCK..(block + 1) * BLOCK)).unwrap();
            assert!(
                *buffer == noise(seed ^ block, BLOCK),
                "block {block} is not as it was written"
            );
        }
    }

    /// Writes every byte of a volume that is raw or not mounted again as it is, and asserts that
    /// each write succeeds.
    #[track_caller]
    pub fn assert_can_be_rewritten(&self) {
        let mut device = open_direct(&self.attach().unwrap()).unwrap();
        let size = device.seek(SeekFrom::End(0)).unwrap();
        assert!(size >= self.size, "the device is cut off");
        let mut buffer = Buffer::default();
        for start in (0..size).step_by(CHUNK.try_into().unwrap()) {
            buffer.read(&device, &(start..size.min(start + CHUNK))).unwrap();
            device.write_all_at(&buffer, start).unwrap();
        }
        device.sync_data().unwrap();
    }
}
