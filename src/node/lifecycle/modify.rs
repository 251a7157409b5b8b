//! The parameters that a VolumeAttributesClass can change: I/O limits, and a lower sector size.

use std::collections::HashMap;
use std::sync::Arc;

use crate::block::Limits;
use crate::failpoint;
use crate::node::spec::limits::{self, LimitChanges, check_enforceable};
use crate::node::spec::parameters::{SECTOR_SIZE, by_known_key, sector_size};
use crate::node::spec::request::check_sector_size;
use crate::node::{Node, Result};
use crate::pool::ImageId;

/// What is not given stays as it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Modification {
    limits: LimitChanges,
    sector_size: Option<u32>,
}

impl Modification {
    pub fn parse(given: &HashMap<String, String>) -> Result<Self> {
        let values = by_known_key(given, &[&limits::KEYS[..], &[SECTOR_SIZE]].concat())?;
        let sector_size = values.get(SECTOR_SIZE).copied().map(sector_size).transpose()?;
        Ok(Self { limits: LimitChanges::among(&values)?, sector_size })
    }

    /// Sets every limit.
    pub fn to_limits(limits: Limits) -> Self {
        Self { limits: limits.into(), sector_size: None }
    }

    /// `parameters`, with these in the place of any that they have.
    pub fn merged_into(self, parameters: &HashMap<String, String>) -> HashMap<String, String> {
        let mut merged = parameters.clone();
        for (key, value) in
            self.limits.given().chain(self.sector_size.map(|size| (SECTOR_SIZE, size.into())))
        {
            merged.retain(|given, _| !given.trim().eq_ignore_ascii_case(key));
            merged.insert(key.into(), value.to_string());
        }
        merged
    }
}

impl Node {
    /// Changes the record and, if the volume is staged here, its limits. The sector size changes at
    /// the next stage.
    pub async fn modify(self: &Arc<Self>, id: ImageId, changes: Modification) -> Result<()> {
        self.with_locked_volume(id, move |volume| {
            let limits = changes.limits.applied_to(volume.record.limits);
            let sector_size = changes.sector_size.unwrap_or(volume.record.layout.sector_size);
            check_sector_size(&volume.record, sector_size)?;
            if limits.restrict_writes() {
                volume.note_journal_mode()?;
            }
            check_enforceable(&volume.record, limits)?;
            if !volume.node.devices.mounts(id)?.is_empty() {
                volume.node.devices.pods.check(limits)?;
            }
            if limits != volume.record.limits || sector_size != volume.record.layout.sector_size {
                volume.update(|record| {
                    record.limits = limits;
                    record.layout.sector_size = sector_size;
                    // What a move has sent so far has the old record.
                    record.move_state = None;
                })?;
            }
            failpoint::reached("limits.recorded");
            volume.restore_limits()
        })
        .await
    }
}
