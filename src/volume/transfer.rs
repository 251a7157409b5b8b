//! An image as a stream of checksummed chunks, with its holes and zeros left out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Error, Node, Result};
use crate::block::copy::{Buffer, chunks, data_size, go_direct};
use crate::block::extents::{data_ranges, is_zero};
use crate::os::Context;
use crate::pool::{ImageId, Record};

/// The stream ends with an empty chunk at the image's size, so one that is cut off cannot pass for whole.
pub struct Chunk {
    pub offset: u64,
    pub data: Bytes,
    pub checksum: u64,
}

impl Chunk {
    fn new(offset: u64, data: Bytes) -> Self {
        Self { offset, checksum: xxh3_64_with_seed(&data, offset), data }
    }

    pub fn is_intact(&self) -> bool {
        self.checksum == xxh3_64_with_seed(&self.data, self.offset)
    }
}

/// Gives chunks, or why there are no more.
pub type Chunks = Box<dyn Iterator<Item = Result<Chunk, String>>>;

/// A snapshot on another node.
pub struct Remote {
    pub record: Record,
    /// How many bytes of it are data.
    pub data: u64,
    /// Starts the stream at an offset.
    pub open: Box<dyn FnOnce(u64) -> Chunks + Send>,
}

/// Holds all of a node's outgoing transfers together to one rate.
pub(super) struct Throttle {
    bytes_per_second: Option<u64>,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, free_at: Mutex::new(Instant::now()) }
    }

    fn wait_to_send(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else { return };
        let (mut free_at, now) = (self.free_at.lock(), Instant::now());
        let start = now.max(*free_at);
        *free_at = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
        drop(free_at);
        std::thread::sleep(start - now);
    }
}

/// A buffer that goes back for reuse once the network is done with it. Fresh memory costs more than the read.
struct Lent(Option<Buffer>, std::sync::mpsc::Sender<Buffer>);

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        _ = self.0.take().map(|buffer| self.1.send(buffer));
    }
}

impl Node {
    /// A snapshot's record, and how many bytes of it are data.
    pub async fn offer(self: &Arc<Self>, id: ImageId) -> Result<(Record, u64)> {
        self.in_pool(id.pool, move |_, pool| {
            let (record, image) = pool.open_to_read(id)?.ok_or(Error::NotFound(id))?;
            let data = data_size(&image, record.size).doing("measure the snapshot")?;
            Ok((record, data))
        })
        .await
    }

    /// Hands a snapshot to `emit` from `start` on, until that gives false.
    pub async fn send(
        self: &Arc<Self>,
        id: ImageId,
        start: u64,
        emit: impl Fn(Chunk) -> bool + Send + 'static,
    ) -> Result<()> {
        self.read_at_length(id.pool, move |node, pool| {
            let (record, image) = pool.open_to_read(id)?.ok_or(Error::NotFound(id))?;
            go_direct(&image);
            let (give_back, returned) = std::sync::mpsc::channel();
            for range in chunks(data_ranges(&image, start..record.size)) {
                let (range, mut buffer): (_, Buffer) =
                    (range.doing("look for data")?, returned.try_recv().unwrap_or_default());
                buffer.read(&image, &range).doing("read the snapshot")?;
                let data = Bytes::from_owner(Lent(Some(buffer), give_back.clone()));
                if !is_zero(&data) {
                    node.throttle.wait_to_send(data.len());
                    if !emit(Chunk::new(range.start, data)) {
                        return Ok(());
                    }
                }
            }
            emit(Chunk::new(record.size, Bytes::new()));
            Ok(())
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_or_offset_is_noticed() {
        let chunk = || Chunk::new(4096, Bytes::from_static(b"data"));
        assert!(chunk().is_intact());
        assert!(!Chunk { data: Bytes::from_static(b"dada"), ..chunk() }.is_intact());
        assert!(!Chunk { offset: 0, ..chunk() }.is_intact());
    }
}
