//! What reflinks cost. They take no space at first, but a thick volume needs a new block for each
//! shared one that it rewrites, and that space has to be there.

use super::{Draft, Image, Pool, Provisioning, Record, Result};
use crate::block::extents::{self, Extent};
use crate::os::Context;

impl Pool {
    pub fn can_reflink_from(&self, other: &Pool) -> bool {
        self.abilities().reflinks && self.ledger.shares_disk_with(&other.ledger)
    }

    /// How much more the pool would owe the volume if its image were reflinked now.
    pub fn cost_of_sharing(&self, record: &Record, image: &Image) -> Result<u64> {
        let would_be_shared =
            |extent: &Extent| !extent.is_shared && (!extent.is_unwritten || self.abilities().shares_unwritten);
        let bytes = match self.abilities().maps_extents {
            true => extents::total(image, would_be_shared).doing("map the image")?,
            false => self.ledger.owned_by(record.id),
        };
        Ok(match record.layout.provisioning {
            _ if record.is_sealed() => 0,
            Provisioning::Thick => bytes,
            Provisioning::Thin => self.ledger.thin_share_of(bytes),
        })
    }

    /// Replaces that estimate with the facts, and fails if some volume could now run out of space.
    pub fn settle_sharing(&self, source: &Record, copy: &Draft) -> Result<()> {
        if !source.is_sealed() {
            self.ledger.enter(source);
        }
        copy.promise(0)?;
        self.ledger.check_solvent()
    }
}
