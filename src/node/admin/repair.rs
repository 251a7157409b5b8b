//! Repairs a volume's filesystem on an operator's word, after keeping a copy of it.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::block::repair::{Verdict, repair};
use crate::block::{Filesystem, LoopDevice, Mapping, mkfs};
use crate::failpoint;
use crate::node::copy::capture::{Capture, DEFAULT_MAX_FREEZE, take_together};
use crate::node::{Error, Node, Result, Secrets, Volume};
use crate::pool::{Content, ImageId, Key, Kind, Lock, Record};

/// How the names of those copies start.
pub const KEPT_BEFORE_REPAIR: &str = "before repair of ";

#[derive(Serialize, Deserialize)]
pub struct Repair {
    pub copy: ImageId,
    pub verdict: Verdict,
    pub transcript: String,
}

impl Node {
    /// The volume may be attached, since a pod that cannot mount it keeps it so, but not mounted.
    pub async fn repair(self: &Arc<Self>, id: ImageId, secrets: Secrets) -> Result<Repair> {
        self.with_locked_volume(id, move |volume| volume.repair(&secrets)).await
    }
}

impl Volume<'_> {
    fn repair(&mut self, secrets: &Secrets) -> Result<Repair> {
        let id = self.record.id;
        let this_node = self.node.id();
        let Content::Filesystem(filesystem) = self.record.content else {
            return Err(Error::NoFilesystem);
        };
        if let Some(holder) =
            self.live_holders().find(|holder| holder.node != this_node || holder.read_only)
        {
            return Err(Error::AttachedTo(holder.node.clone()));
        }
        if !self.node.devices.mounts(id)?.is_empty() {
            return Err(Error::InUse);
        }
        mkfs::check_installed(filesystem)?;
        self.outlast_departed(|_| false)?;
        // On a full or failing disk, the tools would take what they cannot read or write for
        // damage.
        self.check_disk()?;
        let (copy, (verdict, transcript)) = if self.record.attachment_on(this_node).is_some() {
            let device = self.device(false)?;
            self.repair_on(&device, filesystem, secrets)?
        } else {
            // A repair that was killed may have left its device.
            self.node.release(id, self.pool.image_metadata(id)?)?;
            let image = self.pool.image(&self.record, Lock::Exclusive)?;
            let node = self.node;
            let device =
                node.devices.map(id, &image, Mapping::private(self.record.layout.sector_size))?;
            let outcome = self.repair_on(&device, filesystem, secrets);
            drop((device, image));
            node.release(id, None).and(outcome)?
        };
        failpoint::reached("repair.finished");
        let image = self.pool.image(&self.record, Lock::LeaseOnly)?;
        self.pool.replenish(&self.record, &image);
        image.flush()?;
        self.update(|record| (record.repairing, record.resizing) = (None, false))?;
        Ok(Repair { copy, verdict, transcript })
    }

    fn repair_on(
        &mut self,
        device: &LoopDevice,
        filesystem: Filesystem,
        secrets: &Secrets,
    ) -> Result<(ImageId, (Verdict, String))> {
        let disk = self.unlock(device, secrets)?;
        let mut work = || {
            if disk.is_mounted()? {
                return Err(Error::InUse);
            }
            let earlier = self
                .record
                .repairing
                .map(|copy| self.pool.record(copy))
                .transpose()
                .ok()
                .flatten()
                .flatten();
            let copy = earlier.map_or_else(|| self.keep_copy(), |copy| Ok(copy.id))?;
            self.update(|record| (record.repairing, record.move_state) = (Some(copy), None))?;
            Ok((copy, repair(filesystem, &disk)?))
        };
        let outcome = work();
        drop(disk);
        // The publish that will stage it again brings no passphrase.
        if self.record.restaging {
            outcome
        } else {
            self.node.devices.lock_and_unlimit(self.record.id).and(outcome)
        }
    }

    fn keep_copy(&mut self) -> Result<ImageId> {
        let node = self.node;
        let pool = self.pool;
        let now = humantime::format_rfc3339_millis(SystemTime::now());
        let name = format!("{KEPT_BEFORE_REPAIR}{} at {now}", self.record.name);
        let id = ImageId { kind: Kind::Snapshot, pool: pool.id(), key: Key::of(&name) };
        let _locks = (node.locks.take(id)?, pool.lock_across_nodes(id)?);
        let copy = Record { claim: self.record.claim.clone(), ..self.record.copy(id, name) };
        let source = Volume { node, pool, record: self.record.clone() };
        let mut captures = [Capture::prepare_as_it_is(source, copy)?];
        take_together(&mut captures, DEFAULT_MAX_FREEZE, None)?;
        let [capture] = captures;
        capture.settle()?.finish()?;
        self.record = pool.record(self.record.id)?.ok_or(Error::NotFound(self.record.id))?;
        Ok(id)
    }

    pub(in crate::node) fn check_not_half_repaired(&self) -> Result<()> {
        if self.record.repairing.is_some() {
            Err(Error::HalfRepaired(self.record.id))
        } else {
            Ok(())
        }
    }
}
