//! A volume's I/O limits. They are in force exactly while it is staged, so mkfs and repair run
//! free.

use std::collections::BTreeMap;

use crate::block::{Filesystem, Limits, ext4};
use crate::node::{Error, Result, Volume};
use crate::pool::Record;
use crate::quantity::Bytes;

pub(in crate::node) const KEYS: [&str; 4] =
    ["readIops", "writeIops", "readBytesPerSecond", "writeBytesPerSecond"];

/// One for each of [`KEYS`]. What is not given stays as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::node) struct LimitChanges([Option<u64>; 4]);

impl From<Limits> for LimitChanges {
    fn from(
        Limits { read_iops, write_iops, read_bytes_per_second, write_bytes_per_second }: Limits,
    ) -> Self {
        Self([read_iops, write_iops, read_bytes_per_second, write_bytes_per_second].map(Some))
    }
}

impl LimitChanges {
    pub fn among(values: &BTreeMap<&str, &str>) -> Result<Self> {
        let [one, two, three, four] =
            KEYS.map(|key| values.get(key).map(|text| limit(key, text)).transpose());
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

    /// Those that are given, each with its key.
    pub fn given(self) -> impl Iterator<Item = (&'static str, u64)> {
        KEYS.into_iter().zip(self.0).filter_map(|(key, limit)| Some((key, limit?)))
    }
}

/// Fails if the volume's writes would get past these limits.
pub(in crate::node) fn check_enforceable(record: &Record, limits: Limits) -> Result<()> {
    if record.journals_data && limits.restrict_writes() {
        Err(Error::JournalEscapesLimits)
    } else {
        Ok(())
    }
}

fn limit(key: &'static str, text: &str) -> Result<u64> {
    if ["max", "none", "unlimited"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(0);
    }
    // Below these a volume would seem to hang, and a number of MiB was probably meant.
    let allowed =
        if key.ends_with("Iops") { 10..=i32::MAX as u64 } else { 64 * 1024..=i64::MAX as u64 };
    let problem = match text.parse() {
        Ok(Bytes(limit)) if limit == 0 || allowed.contains(&limit) => return Ok(limit),
        Ok(_) => {
            format!("{text:?} is not from {} to {}; 0 is no limit", allowed.start(), allowed.end())
        }
        Err(error) => error.to_string(),
    };
    Err(Error::BadParameter { key, problem })
}

impl Volume<'_> {
    /// Asks a mounted ext4 whether it journals its data, since a record of format 1 does not say.
    pub(in crate::node) fn note_journal_mode(&mut self) -> Result<()> {
        if self.record.filesystem() != Some(Filesystem::Ext4) {
            return Ok(());
        }
        let Some(device) = self.mapped_device()? else { return Ok(()) };
        let Some(disk) = self.disk_if_unlocked(&device)? else { return Ok(()) };
        // This fails if it is not mounted.
        let Ok(journals_data) = ext4::journals_data(&disk) else { return Ok(()) };
        self.update(|record| record.journals_data = journals_data)
    }

    /// Puts the record's limits in force, if the volume is staged.
    pub(in crate::node) fn restore_limits(&self) -> Result<()> {
        let devices = &self.node.devices;
        let device =
            if devices.mounts(self.record.id)?.is_empty() { None } else { self.mapped_device()? };
        Ok(device.map_or(Ok(()), |device| devices.pods.set(device.number(), self.record.limits))?)
    }
}
