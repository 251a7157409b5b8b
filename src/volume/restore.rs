//! Makes a volume that starts as a copy: of a volume in its pool, or of a snapshot anywhere.

use super::cut::{Cut, DEFAULT_MAX_FREEZE, take_together};
use super::transfer::Remote;
use super::{Access, Error, Node, Result, Volume, VolumeSpec};
use crate::block::copy::{copy_data, data_size};
use crate::block::{Filesystem, btrfs};
use crate::failpoint;
use crate::os::Context;
use crate::pool::{self, Content, Draft, ImageId, Kind, Layout, Pool, Record};

/// Where a new volume's data is.
pub enum Origin {
    /// A snapshot on this node, or a volume in the same pool.
    Local(ImageId),
    Remote(Box<Remote>),
}

impl VolumeSpec {
    /// The record of a volume made to this spec from `source`.
    fn copy_of(&self, id: ImageId, source: &Record) -> Result<Record> {
        if self.parameters.is_encrypted != source.header.is_some() {
            let state = if self.parameters.is_encrypted { "not encrypted" } else { "encrypted" };
            return Err(Error::UnfitSource(format!("it is {state}, and a copy has to be the same")));
        }
        let size =
            self.size.for_copy(source.capacity(), source.layout.filesystem.map_or(0, Filesystem::minimum_size))?;
        let copy = Record { size: size + source.data_start(), ..source.copy(id, self.name.clone()) };
        let filesystem = self.access.resolve(&copy).map_err(|error| Error::UnfitSource(error.to_string()))?;
        let (parameters, sector_size) = (self.parameters.clone(), source.layout.sector_size);
        if parameters.sector_size.is_some_and(|wanted| wanted != sector_size) {
            return Err(Error::UnfitSource(format!(
                "its sector size is {sector_size}, and a copy cannot have another"
            )));
        }
        let layout = Layout {
            provisioning: parameters.provisioning,
            sector_size,
            filesystem,
            mkfs_options: parameters.mkfs_options,
        };
        Ok(Record {
            layout,
            source: self.source,
            read_only: self.is_read_only,
            claim: parameters.claim,
            follows: parameters.follows,
            limits: parameters.limits,
            needs_new_id: copy.header.is_some() && copy.content == Content::Filesystem(Filesystem::Btrfs),
            ..copy
        })
    }
}

impl Node {
    pub(super) fn restore(&self, pool: &Pool, id: ImageId, spec: &VolumeSpec, origin: Origin) -> Result<Record> {
        let draft = match origin {
            Origin::Local(source) if source.kind == Kind::Volume => self.clone_volume(pool, id, spec, source)?,
            Origin::Local(source) => self.copy_snapshot(pool, id, spec, source)?,
            Origin::Remote(remote) => pull(pool, spec.copy_of(id, &remote.record)?, *remote)?,
        };
        failpoint::reached("restore.filled");
        // A raw reader gets the very bytes of its source.
        let is_plain_btrfs =
            draft.record.content == Content::Filesystem(Filesystem::Btrfs) && draft.record.header.is_none();
        if is_plain_btrfs && spec.access != Access::Raw {
            draft.forget_progress()?;
            btrfs::renew_id(&draft.image)?;
        }
        Ok(draft.finish()?)
    }

    fn clone_volume<'a>(
        &'a self,
        pool: &'a Pool,
        id: ImageId,
        spec: &VolumeSpec,
        source: ImageId,
    ) -> Result<Draft<'a>> {
        let (_turn, _shared_turn) = (self.take_turn(source)?, pool.take_turn(source)?);
        let record = pool.record(source)?.ok_or(Error::NotFound(source))?;
        let copy = spec.copy_of(id, &record)?;
        let mut cuts = [Cut::prepare(Volume { node: self, pool, record }, copy)?];
        take_together(&mut cuts, DEFAULT_MAX_FREEZE, None)?;
        let [cut] = cuts;
        cut.settle()
    }

    fn copy_snapshot<'a>(&self, pool: &'a Pool, id: ImageId, spec: &VolumeSpec, source: ImageId) -> Result<Draft<'a>> {
        let home = self.home(source)?;
        // The lock keeps the snapshot from being deleted meanwhile.
        let (snapshot, image) = home.open_to_read(source)?.ok_or(Error::NotFound(source))?;
        let record = spec.copy_of(id, &snapshot)?;
        if pool.can_reflink_from(&home) {
            let draft = pool.draft(Record { shares: true, ..record.clone() }, 0)?;
            match draft.reflink(&image) {
                // Before Linux 5.18 a reflink cannot cross mounts, even of one filesystem.
                Err(pool::Error::Os(error)) if error.errno() == Some(rustix::io::Errno::XDEV) => {}
                linked => return Ok(linked.and_then(|()| pool.settle_sharing(&snapshot, &draft)).map(|()| draft)?),
            }
        }
        let draft = pool.draft(record, data_size(&image, snapshot.size).doing("measure the snapshot")?)?;
        draft.extend()?;
        copy_data(&image, &draft.image, snapshot.size, |_| true).doing("copy the snapshot")?;
        Ok(draft)
    }
}

/// If the stream breaks, the draft is kept for the repeated call to go on with.
fn pull(pool: &Pool, record: Record, remote: Remote) -> Result<Draft<'_>> {
    let (mut draft, start) = match pool.resume(&record, remote.data)? {
        Some(resumed) => resumed,
        None => (pool.draft(record, remote.data)?, 0),
    };
    tracing::info!(from = start, data = remote.data, "pulling");
    draft.extend()?;
    let filled = remote.fill(&draft, start, |_| true);
    if matches!(filled, Err(Error::TransferBroken { .. })) {
        draft.set_aside();
    }
    filled.map(|_| draft)
}
