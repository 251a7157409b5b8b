//! Finds filesystems that have grown far past the size that mkfs laid them out for.

use crate::block::ext4::Superblock;
use crate::block::{Filesystem, xfs};
use crate::node::{Node, Result, Volume};
use crate::pool::{Content, Kind, Lock, Pool};
use crate::quantity::{Bytes, MIB};

/// mkfs.xfs makes four, and growth adds more of the same size. Mounting and repair slow down with
/// their number.
const MOST_XFS_GROUPS: u64 = 256;
/// mkfs.ext4 gives a journal at least 1/256 of the filesystem, until that is ample.
const MOST_BYTES_FOR_JOURNAL_BYTE: u64 = 2048;
const AMPLE_JOURNAL: u64 = 128 * MIB;

impl Node {
    /// Advice on each such volume that is this node's to speak of.
    pub(in crate::node) fn outgrown_volumes(&self, pool: &Pool) -> Vec<String> {
        let own = pool.ids(Kind::Volume, None, usize::MAX).into_iter();
        let advice =
            own.filter(|id| !pool.is_shared() || self.devices.is_mapped(*id)).filter_map(|id| {
                let volume = Volume { node: self, pool, record: pool.record(id).ok()?? };
                let symptom = volume.sign_of_outgrowing().ok()??;
                let name = volume
                    .record
                    .claim
                    .map_or(id.to_string(), |claim| format!("{}/{}", claim.namespace, claim.name));
                Some(format!(
                    "{name} has outgrown its layout: {symptom}; copy its files into a new \
                claim of its size"
                ))
            });
        advice.collect()
    }
}

impl Volume<'_> {
    fn sign_of_outgrowing(&self) -> Result<Option<String>> {
        let Content::Filesystem(filesystem) = self.record.content else { return Ok(None) };
        let size = self.record.capacity();
        let image = self.pool.image(&self.record, Lock::LeaseOnly)?;
        let decrypted =
            self.mapped_device()?.map(|device| device.decrypted()).transpose()?.flatten();
        let file = match (self.record.header, &decrypted) {
            (None, _) => &*image,
            (Some(_), Some(disk)) => disk.file(),
            (Some(_), None) => return Ok(None),
        };
        Ok(match filesystem {
            Filesystem::Xfs => {
                let groups = xfs::group_size(file)?.map(|group| size.div_ceil(group));
                groups
                    .filter(|count| *count > MOST_XFS_GROUPS)
                    .map(|count| format!("its xfs has {count} allocation groups"))
            }
            Filesystem::Ext4 => {
                let journal = Superblock::read(file)?.map(|superblock| superblock.journal_size());
                let is_tight = |journal: &u64| {
                    (1..AMPLE_JOURNAL).contains(journal)
                        && size / journal > MOST_BYTES_FOR_JOURNAL_BYTE
                };
                journal
                    .filter(is_tight)
                    .map(|journal| format!("its ext4 has a journal of only {}", Bytes(journal)))
            }
            Filesystem::Btrfs => None,
        })
    }
}
