//! Tries a class's options on a volume while it is still a draft. Only mkfs and the kernel can
//! judge them, and a claim that bound with bad ones could never be used.

use super::limits::check_enforceable;
use crate::block::mkfs::{self, Target};
use crate::block::{self, Disk, Filesystem, MkfsOptions, Mount, MountOptions, ext4};
use crate::node::{Error, Node, Result};
use crate::os::Context;
use crate::pool::{Content, Draft, Header};

impl Node {
    /// Runs `work` on a device that shows the draft.
    pub(in crate::node) fn with_draft_device<T>(
        &self,
        draft: &Draft,
        work: impl FnOnce(&Disk) -> Result<T>,
    ) -> Result<T> {
        draft.image.flush()?;
        let sector_size = draft.record.layout.sector_size;
        let outcome = self
            .devices
            .supply
            .map_briefly(&draft.image, sector_size, |device| work(&device.plain()?))?;
        draft.check_no_write_was_lost()?;
        Ok(outcome)
    }

    pub(in crate::node) fn try_options(
        &self,
        draft: &mut Draft,
        mut options: MountOptions,
    ) -> Result<()> {
        let record = &mut draft.record;
        let Some(filesystem) = record.filesystem() else { return Ok(()) };
        record.journals_data = filesystem == Filesystem::Ext4 && options.ask_to_journal_data();
        check_enforceable(record, record.limits)?;

        let is_unformatted = matches!(record.content, Content::Blank | Content::Formatting);
        let has_mkfs_options = is_unformatted && !record.layout.mkfs_options.is_empty();
        // An imported ext4 may journal its data by default, which only a mount shows.
        let may_escape_limits =
            filesystem == Filesystem::Ext4 && !is_unformatted && record.limits.restrict_writes();
        if !has_mkfs_options && !options.has_filesystem_options() && !may_escape_limits {
            return Ok(());
        }
        let is_locked = matches!(record.header, Some(Header::Formatting | Header::Written));
        if is_locked || record.resizing || record.repairing.is_some() {
            return Ok(Mount::check_options(filesystem, &options)?);
        }
        if record.read_only && !is_unformatted {
            options.force_read_only();
        }
        draft.forget_progress()?;
        draft.extend()?;
        if is_unformatted {
            // A source may hold data that its record does not know of. Staging refuses such a copy,
            // as it does the source.
            let is_unaccounted = draft.record.content == Content::Blank
                && draft.record.source.is_some()
                && !draft.image.looks_blank(0..draft.record.size)?;
            if is_unaccounted {
                return Ok(Mount::check_options(filesystem, &options)?);
            }
            return self.format_draft(draft, filesystem, &options);
        }
        let journals_data = self.with_draft_device(draft, |disk| {
            let _mount = Mount::new(filesystem, disk, &options)?;
            Ok(filesystem == Filesystem::Ext4 && ext4::journals_data(disk)?)
        });
        match journals_data {
            // A copy of a damaged volume is made all the same, so that it can be repaired.
            Err(Error::Block(block::Error::Unmountable { .. })) => {}
            found => draft.record.journals_data = found?,
        }
        check_enforceable(&draft.record, draft.record.limits)
    }

    fn format_draft(
        &self,
        draft: &mut Draft,
        filesystem: Filesystem,
        options: &MountOptions,
    ) -> Result<()> {
        let layout = &draft.record.layout;
        let mkfs_options = MkfsOptions::parse(filesystem, &layout.mkfs_options)?;
        let is_zeroed = draft.record.source.is_none();
        let tried = self.with_draft_device(draft, |device| {
            mkfs::format(
                filesystem,
                Target::Device { device, is_zeroed },
                layout.sector_size,
                &mkfs_options,
            )?;
            if filesystem == Filesystem::Ext4 {
                ext4::remove_lost_and_found(
                    &Mount::new(filesystem, device, &MountOptions::default())?,
                    true,
                )?;
            }
            Ok(Mount::new(filesystem, device, options).map(drop)?)
        });
        tried.map_err(|error| blame_mkfs_options(error, filesystem, &layout.mkfs_options))?;
        if draft.record.header.is_some() {
            // The real one is made behind the header, once the first stage has brought the
            // passphrase.
            return Ok(draft.image.set_len(0).doing("drop the trial filesystem")?);
        }
        draft.record.content = Content::Filesystem(filesystem);
        Ok(())
    }
}

/// If mkfs or the first mount failed and the user gave mkfs options, they are the cause.
pub(in crate::node) fn blame_mkfs_options(
    error: Error,
    filesystem: Filesystem,
    options: &str,
) -> Error {
    let problem = match &error {
        _ if options.is_empty() => return error,
        Error::Block(block::Error::ToolFailed { program, output, status })
            if program.starts_with("mkfs") && status.code().is_some() =>
        {
            format!("is refused by mkfs.{filesystem}: {output}")
        }
        Error::Block(block::Error::Unmountable { cause, .. }) => {
            format!("makes a filesystem that this node's kernel cannot mount: {cause}")
        }
        _ => return error,
    };
    block::Error::BadMkfsOption { option: options.into(), problem }.into()
}
