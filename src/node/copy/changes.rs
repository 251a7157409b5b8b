//! Changed-block tracking: which ranges of a snapshot hold data, and which differ from an earlier
//! one's.

use std::ops::Range;
use std::sync::Arc;

use crate::block::{delta, extents};
use crate::node::executor::Place;
use crate::node::{Error, Node, Result};
use crate::os::Context;
use crate::pool::{Image, ImageId, Pool, Record};

const DEFAULT_BATCH: usize = 4096;
/// Keeps a message well under the 4 MiB that gRPC clients accept.
const LARGEST_BATCH: usize = 65536;

#[derive(Clone, Copy, Debug)]
pub struct RangeQuery {
    pub target: ImageId,
    /// With none, the ranges that hold data are wanted.
    pub base: Option<ImageId>,
    pub start: u64,
    /// The most ranges in one batch, or zero for the default.
    pub batch: usize,
}

/// Where two images of one pool differ, ascending.
pub(in crate::node) fn differences<'a>(
    pool: &Pool,
    (earlier, base): &'a (Record, Image),
    (later, image): &'a (Record, Image),
    within: Range<u64>,
) -> Box<dyn Iterator<Item = std::io::Result<Range<u64>>> + 'a> {
    match earlier.has_shared_blocks && later.has_shared_blocks && pool.abilities().maps_extents {
        true => Box::new(delta::coalesce(delta::by_extents(base, image, within))),
        false => Box::new(delta::coalesce(delta::by_content(base, image, within))),
    }
}

impl Node {
    /// Hands `emit` the snapshot's size and the ranges, ascending and at least once, until it gives
    /// false.
    pub async fn ranges(
        self: &Arc<Self>,
        RangeQuery { target, base, start, batch }: RangeQuery,
        emit: impl Fn(u64, Vec<Range<u64>>) -> bool + Send + 'static,
    ) -> Result<()> {
        let permit = self.long_read_permit(target).await?;
        self.on_pool(Place::HomeOf(target), move |node, pool| {
            let open = |id| pool.open_to_read(id)?.ok_or(Error::NotFound(id));
            let target = open(target)?;
            let base = base.map(open).transpose()?;
            let (record, image) = &target;
            let size = record.capacity();
            let skipped = record.data_start();
            if start > size {
                return Err(Error::PastTheEnd { offset: start, size });
            }
            let within = start + skipped..record.size;
            let ranges = match &base {
                None => Box::new(delta::coalesce(extents::data_ranges(image, within))),
                Some((base, _)) if base.source != record.source => {
                    return Err(Error::UnrelatedSnapshots);
                }
                Some(base) => differences(pool, base, &target, within),
            };

            let most = if batch == 0 { DEFAULT_BATCH } else { batch.min(LARGEST_BATCH) };
            let mut ranges = ranges
                .map(|range| range.map(|range| range.start - skipped..range.end - skipped))
                .peekable();
            loop {
                node.check_not_stopping()?;
                let found = ranges
                    .by_ref()
                    .take(most)
                    .collect::<Result<_, _>>()
                    .doing("map the snapshot")?;
                permit.renew();
                // A stream that just ends would pass for whole.
                if !emit(size, found) {
                    return node.check_not_stopping();
                }
                if ranges.peek().is_none() {
                    return Ok(());
                }
            }
        })
        .await
    }
}
