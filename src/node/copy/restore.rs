//! Makes a volume that starts as a copy: of a volume in its pool, or of a snapshot anywhere.

use super::capture::{Capture, DEFAULT_MAX_FREEZE, take_together};
use super::transfer::Remote;
use crate::block::copy::{copy_data, data_size};
use crate::block::ext4::Superblock;
use crate::block::{self, Filesystem, Mount, MountOptions, btrfs, ext4};
use crate::failpoint;
use crate::node::spec::request::{Unit, check_sector_size};
use crate::node::{Access, Error, Node, Result, Volume, VolumeSpec};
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
            return Err(Error::UnfitSource(format!(
                "it is {state}, and a copy has to be the same"
            )));
        }
        let minimum = source.layout.filesystem.map_or(0, Filesystem::minimum_size);
        self.size.check_for_copy(source.capacity(), source.restore_size(), minimum)?;
        let mut copy = source.copy(id, self.name.clone());
        let parameters = self.parameters.clone();
        let sector_size = parameters.sector_size.unwrap_or(source.layout.sector_size);
        let unfit = |error: Error| Error::UnfitSource(error.to_string());
        check_sector_size(source, sector_size).map_err(unfit)?;
        let unit =
            if self.access == Access::Raw { Unit::Sector(sector_size) } else { Unit::Mebibyte };
        copy.size =
            self.size.fit(unit, source.capacity(), "the size of its source")? + source.data_start();
        if self.size.required > 0 {
            copy.set_requested(self.size.required);
        }
        let filesystem = self.access.resolve(&copy).map_err(unfit)?;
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
            needs_new_id: copy.header.is_some()
                && copy.content == Content::Filesystem(Filesystem::Btrfs),
            ..copy
        })
    }
}

impl Node {
    pub(in crate::node) fn restore<'a>(
        &'a self,
        pool: &'a Pool,
        id: ImageId,
        spec: &VolumeSpec,
        origin: Origin,
    ) -> Result<Draft<'a>> {
        let draft = match origin {
            Origin::Local(source) if source.kind == Kind::Volume => {
                self.clone_volume(pool, id, spec, source)?
            }
            Origin::Local(source) => self.copy_snapshot(pool, id, spec, source)?,
            Origin::Remote(remote) => {
                self.pull(pool, spec.copy_of(id, &remote.record)?, *remote)?
            }
        };
        failpoint::reached("restore.filled");
        // A raw reader gets the very bytes of its source.
        let is_plain_btrfs = draft.record.content == Content::Filesystem(Filesystem::Btrfs)
            && draft.record.header.is_none();
        if is_plain_btrfs && spec.access != Access::Raw {
            draft.forget_progress()?;
            btrfs::renew_id(&draft.image)?;
        }
        self.grow_foreign_ext4(&draft)?;
        Ok(draft)
    }

    /// An imported ext4 may have a layout that is safe to grow offline only while it is a copy.
    fn grow_foreign_ext4(&self, draft: &Draft) -> Result<()> {
        let record = &draft.record;
        let is_plain_ext4 =
            record.filesystem() == Some(Filesystem::Ext4) && record.header.is_none();
        if !is_plain_ext4
            || record.content == Content::Blank
            || record.read_only
            || record.repairing.is_some()
        {
            return Ok(());
        }
        draft.extend()?;
        let is_due =
            |ext4: Superblock| !ext4.is_safe_to_grow_offline() && ext4.is_smaller_than(record.size);
        if Superblock::read(&draft.image)?.is_some_and(is_due) {
            draft.forget_progress()?;
            self.with_draft_device(draft, |disk| {
                let mounted =
                    Mount::new(Filesystem::Ext4, disk, &MountOptions::default()).map(drop);
                match mounted.and_then(|()| ext4::check(disk)) {
                    Err(
                        error @ (block::Error::Unmountable { .. }
                        | block::Error::NeedsRepair { .. }),
                    ) => {
                        tracing::warn!(%error, "the copy is made for repair, and its ext4 keeps \
                            its size");
                        Ok(())
                    }
                    checked => Ok(checked.and_then(|()| block::grow_copy(Filesystem::Ext4, disk))?),
                }
            })?;
        }
        Ok(())
    }

    fn clone_volume<'a>(
        &'a self,
        pool: &'a Pool,
        id: ImageId,
        spec: &VolumeSpec,
        source: ImageId,
    ) -> Result<Draft<'a>> {
        let _lock = self.locks.take(source)?;
        let _cross_node_lock = pool.lock_across_nodes(source)?;
        let record = pool.record(source)?.ok_or(Error::NotFound(source))?;
        let copy = spec.copy_of(id, &record)?;
        let mut captures = [Capture::prepare(Volume { node: self, pool, record }, copy)?];
        take_together(&mut captures, DEFAULT_MAX_FREEZE, None)?;
        let [capture] = captures;
        capture.settle()
    }

    fn copy_snapshot<'a>(
        &self,
        pool: &'a Pool,
        id: ImageId,
        spec: &VolumeSpec,
        source: ImageId,
    ) -> Result<Draft<'a>> {
        let home = self.home(source)?;
        // The lock keeps the snapshot from being deleted meanwhile.
        let (snapshot, image) = home.open_to_read(source)?.ok_or(Error::NotFound(source))?;
        let record = spec.copy_of(id, &snapshot)?;
        if pool.can_reflink_from(&home) {
            let draft = pool.draft(
                Record { has_shared_blocks: true, family: snapshot.family, ..record.clone() },
                0,
            )?;
            match draft.reflink(&image) {
                // Before Linux 5.18 a reflink cannot cross mounts, even of one filesystem.
                Err(pool::Error::Os(error)) if error.errno() == Some(rustix::io::Errno::XDEV) => {}
                linked => {
                    return Ok(linked
                        .and_then(|()| pool.settle_sharing(&snapshot, &draft))
                        .map(|()| draft)?);
                }
            }
        }
        let draft =
            pool.draft(record, data_size(&image, snapshot.size).doing("measure the snapshot")?)?;
        draft.extend()?;
        let goes_on = |_| !self.stopping.is_cancelled();
        let is_whole =
            copy_data(&image, &draft.image, snapshot.size, goes_on).doing("copy the snapshot")?;
        if is_whole { Ok(draft) } else { Err(Error::Stopping) }
    }

    /// If the stream breaks, the draft is kept for the repeated call to go on with.
    fn pull<'a>(&self, pool: &'a Pool, record: Record, remote: Remote) -> Result<Draft<'a>> {
        let (mut draft, start) = match pool.resume(&record, remote.data)? {
            Some(resumed) => resumed,
            None => (pool.draft(record, remote.data)?, 0),
        };
        tracing::info!(from = start, data = remote.data, "pulling");
        draft.extend()?;
        let filled = remote.fill(&draft, start, &self.stopping, &Default::default(), |_| {});
        if matches!(filled, Err(Error::TransferBroken { .. })) {
            draft.set_aside();
        }
        filled.map(|_| draft)
    }
}
