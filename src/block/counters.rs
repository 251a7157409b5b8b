//! What the kernel has counted on a device.

use serde::{Deserialize, Serialize};

use super::LoopNumber;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counters {
    pub reads: u64,
    pub read_bytes: u64,
    pub read_millis: u64,
    pub writes: u64,
    pub written_bytes: u64,
    pub write_millis: u64,
    pub discarded_bytes: u64,
}

impl LoopNumber {
    /// Returns `None` if the kernel is not counting.
    pub fn counters(self) -> Option<Counters> {
        self.attribute("queue/iostats").filter(|is_counting| is_counting == "1")?;
        let fields: Vec<u64> = self
            .attribute("stat")?
            .split_whitespace()
            .map(|count| count.parse().ok())
            .collect::<Option<_>>()?;
        let [
            reads,
            _,
            read,
            read_millis,
            writes,
            _,
            written,
            write_millis,
            _,
            _,
            _,
            _,
            _,
            discarded,
            ..,
        ] = fields[..]
        else {
            return None;
        };
        let [read_bytes, written_bytes, discarded_bytes] =
            [read, written, discarded].map(|sectors| sectors * 512);
        Some(Counters {
            reads,
            read_bytes,
            read_millis,
            writes,
            written_bytes,
            write_millis,
            discarded_bytes,
        })
    }
}
