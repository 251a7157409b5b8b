//! A volume's I/O limits. They are in force exactly while it is staged, so mkfs and repair run free.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::parameters::by_known_key;
use super::{Error, Node, Result, Volume};
use crate::block::Limits;
use crate::failpoint;
use crate::pool::ImageId;
use crate::quantity::Bytes;

pub(super) const KEYS: [&str; 4] = ["readIops", "writeIops", "readBytesPerSecond", "writeBytesPerSecond"];

/// One for each of [`KEYS`]. What is not given stays as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimitChanges([Option<u64>; 4]);

impl LimitChanges {
    pub fn parse(given: &HashMap<String, String>) -> Result<Self> {
        Self::among(&by_known_key(given, &KEYS)?)
    }

    pub(super) fn among(values: &BTreeMap<&str, &str>) -> Result<Self> {
        let [one, two, three, four] = KEYS.map(|key| values.get(key).map(|text| limit(key, text)).transpose());
        Ok(Self([one?, two?, three?, four?]))
    }

    pub fn applied_to(self, old: Limits) -> Limits {
        let [read_iops, write_iops, read_bytes, write_bytes] = self.0;
        Limits {
            read_iops: read_iops.unwrap_or(old.read_iops),
            write_iops: write_iops.unwrap_or(old.write_iops),
            read_bytes_per_second: read_bytes.unwrap_or(old.read_bytes_per_second),
            write_bytes_per_second: write_bytes.unwrap_or(old.write_bytes_per_second),
        }
    }

    /// `parameters`, with these in the place of any that they have.
    pub fn merged_into(self, parameters: &HashMap<String, String>) -> HashMap<String, String> {
        let mut merged = parameters.clone();
        for (key, limit) in KEYS.into_iter().zip(self.0).filter_map(|(key, limit)| Some((key, limit?))) {
            merged.retain(|given, _| !given.trim().eq_ignore_ascii_case(key));
            merged.insert(key.into(), limit.to_string());
        }
        merged
    }
}

fn limit(key: &'static str, text: &str) -> Result<u64> {
    if ["max", "none", "unlimited"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(0);
    }
    // Below these a volume would seem to hang, and a number of MiB was probably meant.
    let allowed = if key.ends_with("Iops") { 10..=i32::MAX as u64 } else { 64 * 1024..=i64::MAX as u64 };
    let problem = match text.parse() {
        Ok(Bytes(limit)) if limit == 0 || allowed.contains(&limit) => return Ok(limit),
        Ok(_) => format!("{text:?} is not from {} to {}; 0 is no limit", allowed.start(), allowed.end()),
        Err(error) => error.to_string(),
    };
    Err(Error::BadParameter { key, problem })
}

impl Node {
    /// Changes the record and, if the volume is staged here, its device.
    pub async fn modify(self: &Arc<Self>, id: ImageId, changes: LimitChanges) -> Result<()> {
        self.change(id, move |volume| {
            let limits = changes.applied_to(volume.record.limits);
            if !volume.node.devices.mounts(id)?.is_empty() {
                volume.node.devices.pods.check(limits)?;
            }
            if limits != volume.record.limits {
                // What a move has sent so far has the old record.
                volume.update(|record| (record.limits, record.passage) = (limits, None))?;
            }
            failpoint::reached("limits.recorded");
            volume.restore_limits()
        })
        .await
    }
}

impl Volume<'_> {
    /// Puts the record's limits in force, if the volume is staged.
    pub(super) fn restore_limits(&self) -> Result<()> {
        let devices = &self.node.devices;
        let device = if devices.mounts(self.record.id)?.is_empty() { None } else { self.mapped_device()? };
        Ok(device.map_or(Ok(()), |device| devices.pods.set(device.number(), self.record.limits))?)
    }
}
