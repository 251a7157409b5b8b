//! Replaces a damaged record, from its spare copy or else from the image.
//!
//! The spare may be a change behind or ahead, so it is believed only as far as the image and the
//! kernel agree. Wherever there is doubt, the new record takes the side on which nothing is
//! formatted or deleted.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::block::{Filesystem, LoopDevice, luks, probe};
use crate::node::executor::Place;
use crate::node::{Error, Node, Parameters, Result, Volume};
use crate::os::Context;
use crate::pool::{
    self, Arrival, Content, Header, Holder, Image, ImageId, Kind, Layout, Lock, MoveState, Pool,
    PoolId, Provisioning, Record,
};

/// What an operator knows of a volume whose spare record is lost too.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Description {
    pub filesystem: Option<Filesystem>,
    pub is_raw: bool,
    /// As in a StorageClass.
    pub parameters: HashMap<String, String>,
}

/// What the other pools have of the image.
#[derive(Clone, Serialize, Deserialize)]
pub enum OtherCopy {
    None,
    /// A whole draft, which this pool may have handed over to.
    Draft,
    /// The source of a move that has been decided, with its record.
    HandedOver(PoolId, Box<Record>),
    Present(PoolId),
    /// Some pool did not answer.
    Unknown,
}

/// What this pool has to show that its copy has moved away.
#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    None,
    Shown,
    /// It would have been in the record.
    Lost,
}

struct Mending<'a> {
    node: &'a Node,
    pool: &'a Pool,
    id: ImageId,
    image: Image,
    device: Option<LoopDevice>,
}

impl Node {
    /// Returns what was done, as a sentence.
    pub async fn mend_record(
        self: &Arc<Self>,
        id: ImageId,
        other: OtherCopy,
        given: Description,
    ) -> Result<String> {
        self.with_image_lock(Place::HomeOf(id), id, move |node, pool| {
            match pool.copy_record(id) {
                Err(pool::Error::DamagedRecord { .. }) => {}
                readable => return Ok(readable.map(|_| format!("The record of {id} is whole."))?),
            }
            let spare = pool.spare_record(id)?;
            let mut origin = if spare.is_some() {
                "its spare copy"
            } else {
                "the image, which does not tell its claim"
            };
            let record = match (pool.finished_image(id)?, other) {
                (Some(image), other) => {
                    let device =
                        node.devices.find(id, &image.metadata().doing("inspect the image")?)?;
                    Mending { node, pool, id, image, device }.record(spare, &other, &given)?
                }
                // Its image is a draft, or has gone.
                (None, OtherCopy::Unknown) => {
                    let problem = "a move may depend on its draft, and a pool is silent".into();
                    return Err(Error::CannotMend { id, problem });
                }
                (None, OtherCopy::HandedOver(from, source))
                    if source.handed_to() == Some(pool.id()) =>
                {
                    origin = "the source of its move";
                    filled_draft(from, &source)
                }
                (None, _) => spare.unwrap_or_else(|| tombstone(id)),
            };
            pool.reinstate(&record)?;
            node.count_as_attached(std::slice::from_ref(&record));
            if let Err(error) = (Volume { node, pool, record }).thaw_if_recorded() {
                tracing::error!(%error, "the volume may still be frozen");
            }
            Ok(format!("The record of {id} is mended from {origin}."))
        })
        .await
    }
}

/// A source hands over only once the target's draft is whole and durable.
fn filled_draft(from: PoolId, source: &Record) -> Record {
    let move_state =
        Some(MoveState::Arriving(Arrival { from, ticket: source.ticket(), base: None }));
    Record { move_state, progress: Some(source.size), ..source.for_target() }
}

fn tombstone(id: ImageId) -> Record {
    let layout = Layout {
        provisioning: Provisioning::Thin,
        sector_size: 512,
        filesystem: None,
        mkfs_options: String::new(),
    };
    Record { deleted: true, ..Record::blank(id, id.to_string(), crate::quantity::MIB, layout) }
}

impl Mending<'_> {
    fn refusal(&self, problem: &str) -> Error {
        Error::CannotMend { id: self.id, problem: problem.into() }
    }

    fn record(
        &self,
        spare: Option<Record>,
        other: &OtherCopy,
        given: &Description,
    ) -> Result<Record> {
        let departure = match &spare {
            Some(spare) if spare.ticket().is_some() && spare.arrival().is_none() => Evidence::Shown,
            // Only the pool that made an image marks its leaving.
            None if self.id.pool != self.pool.id() => Evidence::Lost,
            None if self.pool.may_be_elsewhere(self.id)? => Evidence::Shown,
            _ => Evidence::None,
        };
        let mut record = spare.map_or_else(|| self.rebuild(given), Ok)?;
        record.deleted = false;
        record.progress = None;
        record.move_state = self.move_state(&record, departure, other)?;
        // Thawing what is not frozen does no harm.
        record.frozen |= self.device.is_some();
        self.forbid_formatting(&mut record)?;
        self.note_holder(&mut record)?;
        Ok(record)
    }

    fn move_state(
        &self,
        record: &Record,
        departure: Evidence,
        other: &OtherCopy,
    ) -> Result<Option<MoveState>> {
        let ticket = record.ticket().unwrap_or_default();
        Ok(match (other, record.move_state) {
            (OtherCopy::Unknown, _) if departure != Evidence::None => {
                return Err(self.refusal(
                    "it may have moved to a pool that is silent; bring that back, or retire it",
                ));
            }
            (&OtherCopy::Present(to), _)
                if departure == Evidence::Shown
                    && self.device.is_none()
                    && to != self.pool.id() =>
            {
                Some(MoveState::HandedOver { ticket, to })
            }
            (OtherCopy::Present(_), _) => {
                return Err(self.refusal(
                    "another pool has the volume too, and nothing shows which copy is newer",
                ));
            }
            (OtherCopy::Draft, handed @ Some(MoveState::HandedOver { .. })) => handed,
            (_, base @ Some(MoveState::Base { .. })) => base,
            // With its ticket torn up, no draft elsewhere can take this copy's place.
            _ => None,
        })
    }

    /// A record that allows mkfs or a new header stays so only while the image is blank.
    fn forbid_formatting(&self, record: &mut Record) -> Result<()> {
        if record.header.is_some() && !self.image.looks_blank(0..record.size)? {
            record.header = Some(Header::Written);
        }
        if !matches!(record.content, Content::Blank | Content::Formatting) {
            return Ok(());
        }
        let Some(planned) = record.layout.filesystem else {
            record.content = Content::Raw;
            return Ok(());
        };
        if !self.image.looks_blank(record.data_start()..record.size)? {
            record.content = Content::Filesystem(self.probed_filesystem()?.unwrap_or(planned));
        }
        Ok(())
    }

    fn probed_filesystem(&self) -> Result<Option<Filesystem>> {
        Ok(probe::signature(&self.image)?.and_then(|found| found.parse().ok()))
    }

    /// A device never exists without its record saying so.
    fn note_holder(&self, record: &mut Record) -> Result<()> {
        let is_recorded = record.holders.iter().any(|holder| holder.node == self.node.id());
        match &self.device {
            Some(device) if !is_recorded => record.holders.push(Holder {
                node: self.node.id().into(),
                read_only: device.is_read_only(),
                raw: record.filesystem().is_none(),
                multi_node: record.holders.iter().any(|holder| holder.multi_node),
                fenced_by_lock: self.pool.fences(),
                pending_detach: None,
            }),
            None if self.pool.is_shared() && record.holders.is_empty() => {
                if let Err(pool::Error::Locked(_)) = self.pool.image(record, Lock::Exclusive) {
                    return Err(Error::MappedElsewhere);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn rebuild(&self, given: &Description) -> Result<Record> {
        let parameters = Parameters::parse(&given.parameters)?;
        let metadata = self.image.metadata().doing("inspect the image")?;
        let is_described = given.is_raw || given.filesystem.is_some();
        let is_luks = probe::signature(&self.image)?.is_some_and(|found| found == "crypto_LUKS");
        let filesystem = if is_described { given.filesystem } else { self.probed_filesystem()? };
        if !is_described && filesystem.is_none() {
            return Err(self.refusal(
                "its spare is lost too, and the image shows no filesystem; say what it holds with \
                 --block or --filesystem, and add -p encrypted=true if its class has that",
            ));
        }
        let is_encrypted = parameters.is_encrypted || is_luks && filesystem.is_some();
        let header_sectors =
            is_luks.then(|| luks::sector_size_of(&self.image)).transpose()?.flatten();
        // Any filesystem works on the smaller sectors, which are also the default for raw block.
        let sector_size = (self.device.as_ref().and_then(LoopDevice::sector_size))
            .or(header_sectors.filter(|_| is_encrypted))
            .or(parameters.sector_size)
            .unwrap_or(512);
        let size = metadata.len();
        if size <= if is_encrypted { luks::HEADER_SIZE } else { 0 }
            || !size.is_multiple_of(sector_size.into())
        {
            return Err(self.refusal("the image's length is not that of a volume"));
        }
        let is_sparse = metadata.blocks() * 512 < size;
        let provisioning = if is_sparse { Provisioning::Thin } else { parameters.provisioning };
        let layout = Layout { provisioning, sector_size, filesystem, mkfs_options: String::new() };
        Ok(Record {
            // `forbid_formatting` moves these two on, unless the image is blank.
            content: Content::Blank,
            header: is_encrypted.then_some(Header::Blank),
            limits: parameters.limits,
            follows: parameters.follows || self.id.pool != self.pool.id(),
            has_shared_blocks: self.pool.abilities().reflinks,
            taken_at: metadata.modified().ok().filter(|_| self.id.kind == Kind::Snapshot),
            ..Record::blank(self.id, self.id.to_string(), size, layout)
        })
    }
}
