//! An image, or what has changed in it, as a stream of checksummed chunks. Holes and zeros are not
//! sent.

use std::ops::Range;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::BoxStream;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::changes::differences;
use crate::block::copy::{Buffer, CHUNK, chunks, data_size, go_direct};
use crate::block::extents::{data_ranges, is_zero};
use crate::failpoint;
use crate::metrics::METRICS;
use crate::node::executor::Place;
use crate::node::moves::source::stamp_of_base;
use crate::node::slot::permit_of;
use crate::node::stall::RenewedPermit;
use crate::node::{Error, Node, Result, Volume};
use crate::os::Context;
use crate::pool::{self, Draft, Image, ImageId, Kind, Lock, Pool, Record};
use crate::quantity::MIB;

/// At most this much is sent again after an interruption.
const CHECKPOINT_EVERY: u64 = 64 * MIB;

/// The stream ends with an empty chunk at the image's size, so one that is cut off cannot pass for
/// whole.
pub struct Chunk {
    pub offset: u64,
    pub data: Bytes,
    /// In place of data: so many bytes have changed to zeros.
    pub zeros: u64,
    pub checksum: u64,
}

impl Chunk {
    fn new(offset: u64, data: Bytes, zeros: u64) -> Self {
        Self {
            offset,
            checksum: xxh3_64_with_seed(&data, offset ^ zeros.reverse_bits()),
            data,
            zeros,
        }
    }

    fn is_intact(&self) -> bool {
        self.checksum == Self::new(self.offset, self.data.clone(), self.zeros).checksum
    }
}

/// What a permit lets another node read: a snapshot, or with a ticket or a base, an image that is
/// moving.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub id: ImageId,
    pub ticket: Option<u64>,
    /// Alone, the copy that is sent ahead. With a ticket, what differs from that copy.
    pub base: Option<u64>,
}

impl Reading {
    /// Fails once what was offered may have changed or gone.
    fn check(self, pool: &Pool) -> Result<()> {
        let has_ticket = self.ticket.is_none()
            || pool.copy_record(self.id)?.is_some_and(|record| record.ticket() == self.ticket);
        let has_base = self.base.is_none() || stamp_of_base(pool, self.id)? == self.base;
        if has_ticket && has_base { Ok(()) } else { Err(Error::MoveCalledOff) }
    }

    /// A move takes no lock, so that it never keeps a volume from being attached or deleted where
    /// it is.
    fn open(self, pool: &Pool, id: ImageId) -> Result<(Record, Image)> {
        if self.ticket.or(self.base).is_none() {
            return pool.open_to_read(id)?.ok_or(Error::NotFound(id));
        }
        let record = pool.record(id)?.ok_or(Error::MoveCalledOff)?;
        Ok(pool.image(&record, Lock::LeaseOnly).map(|image| (record, image))?)
    }
}

pub struct Offer {
    pub record: Record,
    /// How many bytes of it are data.
    pub data: u64,
    pub reading: Reading,
}

/// Gives chunks, or why there are no more.
pub type Chunks = BoxStream<'static, Result<Chunk, String>>;

/// An image on another node.
pub struct Remote {
    pub record: Record,
    /// How many bytes of it are data.
    pub data: u64,
    /// Starts the stream at an offset.
    pub open: Box<dyn FnOnce(u64) -> Chunks + Send>,
}

impl Remote {
    /// Keeps `permit` for as long as chunks keep coming.
    pub(in crate::node) fn holding(self, permit: RenewedPermit) -> Self {
        let open = move |offset| (self.open)(offset).inspect(move |_| permit.renew()).boxed();
        Self { record: self.record, data: self.data, open: Box::new(open) }
    }

    /// Writes the stream to `draft` from `start` on, tells `report` how much has come, and returns
    /// that. If the stream breaks or the node stops, the draft has a checkpoint to go on from.
    pub(in crate::node) fn fill(
        self,
        draft: &Draft,
        start: u64,
        stopping: &CancellationToken,
        called_off: &CancellationToken,
        report: impl Fn(u64),
    ) -> Result<u64> {
        go_direct(&draft.image);
        let mut buffer = Buffer::default();
        let mut position = start;
        let mut received = 0;
        let mut saved = 0;
        let mut chunks = (self.open)(start);
        let runtime = Handle::current();
        let cause = loop {
            report(received);
            let next = stopping.run_until_cancelled(called_off.run_until_cancelled(chunks.next()));
            let chunk = match runtime.block_on(next).flatten().flatten() {
                _ if stopping.is_cancelled() => break Error::Stopping.to_string(),
                _ if called_off.is_cancelled() => return Err(Error::MoveCalledOff),
                Some(Ok(chunk)) => chunk,
                Some(Err(cause)) => break cause,
                None => break "the stream ended early".into(),
            };
            let length = (chunk.data.len() as u64).max(chunk.zeros);
            let end = chunk.offset.saturating_add(length);
            if !chunk.is_intact()
                || chunk.offset < position
                || length > CHUNK
                || end > self.record.size
            {
                break format!("the chunk at byte {} is damaged", chunk.offset);
            }
            if length == 0 && end == self.record.size {
                return Ok(received);
            }
            if chunk.zeros > 0 {
                draft.image.erase(chunk.offset..end, draft.record.layout.provisioning)?;
            } else {
                buffer.resize(chunk.data.len()).copy_from_slice(&chunk.data);
                buffer.write(&draft.image, chunk.offset).doing("write the image")?;
            }
            METRICS.received_bytes.inc_by(chunk.data.len() as u64);
            failpoint::reached("chunk.written");
            position = end;
            received += chunk.data.len() as u64;
            if received - saved >= CHECKPOINT_EVERY {
                draft.checkpoint(position)?;
                saved = received;
            }
        };
        draft.checkpoint(position)?;
        Err(Error::TransferBroken { position, cause })
    }
}

/// Holds all of a node's outgoing transfers together to one rate.
pub(in crate::node) struct Throttle {
    bytes_per_second: Option<u64>,
    free_at: Mutex<Instant>,
}

impl Throttle {
    pub fn new(bytes_per_second: Option<u64>) -> Self {
        Self { bytes_per_second, free_at: Mutex::new(Instant::now()) }
    }

    fn wait_to_send(&self, bytes: usize) {
        let Some(rate) = self.bytes_per_second else { return };
        let mut free_at = self.free_at.lock();
        let now = Instant::now();
        let start = now.max(*free_at);
        *free_at = start + Duration::from_secs_f64(bytes as f64 / rate as f64);
        drop(free_at);
        std::thread::sleep(start - now);
    }
}

/// A buffer that goes back for reuse once the network is done with it. Fresh memory costs more than
/// the read.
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
    /// Offers an image that nothing can be writing.
    pub async fn offer(self: &Arc<Self>, id: ImageId) -> Result<Offer> {
        self.on_pool(Place::HomeOf(id), move |node, pool| {
            let volume =
                Volume { node, pool, record: pool.record(id)?.ok_or(Error::NotFound(id))? };
            let departed =
                volume.record.holders.iter().filter(|holder| holder.pending_detach.is_some());
            if let Some(writer) =
                volume.live_holders().chain(departed).find(|holder| !holder.read_only)
            {
                return Err(Error::AttachedTo(writer.node.clone()));
            }
            let (record, image) = pool.open_to_read(id)?.ok_or(Error::NotFound(id))?;
            let data = data_size(&image, record.size).doing("measure the snapshot")?;
            Ok(Offer { record, data, reading: Reading { id, ticket: None, base: None } })
        })
        .await
    }

    /// For a stream that lasts as long as its reader likes.
    pub(in crate::node) async fn long_read_permit(
        self: &Arc<Self>,
        id: ImageId,
    ) -> Result<RenewedPermit> {
        let slot = self.slot_at(Place::HomeOf(id)).await?;
        Ok(RenewedPermit::new(permit_of(&slot.long_reads).await, &slot))
    }

    /// Hands an image to `emit` from `start` on, until that gives false.
    pub async fn send(
        self: &Arc<Self>,
        reading: Reading,
        start: u64,
        emit: impl Fn(Chunk) -> bool + Send + 'static,
    ) -> Result<()> {
        let permit = self.long_read_permit(reading.id).await?;
        self.on_pool(Place::HomeOf(reading.id), move |node, pool| {
            let generation = || {
                (reading.id.kind == Kind::Volume).then(|| pool.generation(reading.id)).transpose()
            };
            let at_first = generation()?;
            let base =
                reading.base.map(|_| reading.open(pool, pool.base_of(reading.id))).transpose()?;
            let (base, source) = match (base, reading.ticket) {
                (Some(base), None) => (None, base),
                (base, _) => (base, reading.open(pool, reading.id)?),
            };
            reading.check(pool)?;
            let (record, image) = &source;
            let within = start..source.0.size;
            go_direct(image);
            let ranges: Box<dyn Iterator<Item = std::io::Result<Range<u64>>>> = match &base {
                Some(base) => differences(pool, base, &source, within),
                None => Box::new(data_ranges(image, within)),
            };

            let (give_back, returned) = std::sync::mpsc::channel();
            let mut checked = Instant::now();
            for range in chunks(ranges, record.size) {
                node.check_not_stopping()?;
                permit.renew();
                let (range, mut buffer): (_, Buffer) =
                    (range.doing("look for data")?, returned.try_recv().unwrap_or_default());
                buffer.read(image, &range).doing("read the image")?;
                let data = Bytes::from_owner(Lent(Some(buffer), give_back.clone()));
                let chunk = match is_zero(&data) {
                    true if base.is_none() => continue,
                    true => Chunk::new(range.start, Bytes::new(), range.end - range.start),
                    false => Chunk::new(range.start, data, 0),
                };
                node.throttle.wait_to_send(chunk.data.len());
                if !emit(chunk) {
                    return node.check_not_stopping();
                }
                failpoint::reached("chunk.sent");
                if checked.elapsed() > Duration::from_millis(500) {
                    checked = reading.check(pool).map(|()| Instant::now())?;
                }
            }
            // A file that was deleted meanwhile just seems to have no more data.
            reading.check(pool)?;
            if generation()? != at_first || record.has_joint_writers() {
                return Err(pool::Error::Locked(reading.id).into());
            }
            if emit(Chunk::new(record.size, Bytes::new(), 0)) {
                Ok(())
            } else {
                node.check_not_stopping()
            }
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_changed_byte_or_offset_is_noticed() {
        let chunk = || Chunk::new(4096, Bytes::from_static(b"data"), 0);
        assert!(chunk().is_intact());
        assert!(!Chunk { data: Bytes::from_static(b"dada"), ..chunk() }.is_intact());
        assert!(!Chunk { offset: 0, ..chunk() }.is_intact());
        assert!(!Chunk { zeros: 4096, ..chunk() }.is_intact());
    }
}
