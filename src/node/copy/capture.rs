//! Copies volumes as they are at one instant, for snapshots and clones. A copy is whole or is not
//! made.

use std::time::{Duration, Instant, SystemTime};

use crate::block::copy::{copy_data, data_size};
use crate::block::freeze::{self, Frozen, WriteWatch};
use crate::block::mount::Source;
use crate::block::{Filesystem, Limits, LoopDevice, Mount, MountOptions, btrfs};
use crate::failpoint;
use crate::metrics::METRICS;
use crate::node::{Error, Result, Volume};
use crate::os::Context;
use crate::pool::{Content, Draft, Image, Lock, Overrun, Record};
use crate::quantity::MIB;

pub const DEFAULT_MAX_FREEZE: Duration = Duration::from_secs(10);
/// How long an overrun keeps the same attempt from being made again.
const OVERRUN_COUNTS_FOR: Duration = Duration::from_secs(3600);
/// In bytes a second. A copy that would fit even at this rate needs no trial.
const SLOWEST_DISK: f64 = 20e6;
const TRIAL_SIZE: u64 = 64 * MIB;
/// A volume that can be neither frozen nor reflinked has to be quiet for this long before it is
/// copied.
const QUIET_TIME: Duration = Duration::from_millis(50);

/// The points at which the nodes of a group snapshot wait for each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// Nothing is frozen yet, and nothing is known to stand in the way.
    Ready,
    /// The copies are made, and the volumes are still frozen.
    Taken { thaws_at: Instant },
}

/// Tells the others that this node has reached a phase, and waits for them.
pub(in crate::node) type Meeting<'a> = &'a mut dyn FnMut(Phase) -> Result<()>;

/// One volume, and the copy that is being made of it.
pub(in crate::node) struct Capture<'a> {
    source: Volume<'a>,
    image: Image,
    pub draft: Draft<'a>,
    /// Set if the image can be written at all.
    device: Option<LoopDevice>,
    /// Set if that is through a mounted filesystem.
    mount: Option<Mount>,
    data: u64,
    frozen: Option<Frozen>,
    watch: Option<WriteWatch>,
}

impl<'a> Capture<'a> {
    /// Finds room for `copy`, which goes into the source's pool.
    pub fn prepare(mut source: Volume<'a>, copy: Record) -> Result<Self> {
        source.thaw_if_recorded()?;
        source.exclude_other_writers()?;
        source.replay_btrfs_log()?;
        Self::prepare_as_it_is(source, copy)
    }

    /// The same for a volume that no other node writes, and whose log is to be left alone.
    pub fn prepare_as_it_is(mut source: Volume<'a>, mut copy: Record) -> Result<Self> {
        let pool = source.pool;
        let device = source.mapped_device()?;
        let image = pool
            .image(&source.record, if device.is_some() { Lock::LeaseOnly } else { Lock::Shared })?;
        let device = device.filter(|device| !device.is_read_only());
        let mount = device.as_ref().map(|device| source.live_mount(device)).transpose()?.flatten();
        // Whatever is written out now need not be while writers wait.
        match (&mount, &device) {
            (Some(mount), _) => rustix::fs::syncfs(mount.root()?).doing("sync the filesystem")?,
            (None, Some(device)) => device.number().flush()?,
            (None, None) => {}
        }

        copy.has_shared_blocks = pool.abilities().reflinks;
        let data = data_size(&image, source.record.size).doing("measure the image")?;
        let draft = match copy.has_shared_blocks {
            true => {
                let family = pool.family_for_copy_of(&source.record);
                copy.family = family;
                let debt = pool.cost_of_sharing(&source.record, &image)?;
                let draft = pool.draft(copy.clone(), copy.promised_outright() + debt)?;
                pool.limit_copy_on_write(&image)?;
                source
                    .update(|record| (record.has_shared_blocks, record.family) = (true, family))?;
                draft
            }
            false => pool.draft(copy, data)?,
        };
        Ok(Self { source, image, draft, device, mount, data, frozen: None, watch: None })
    }

    fn reflinks(&self) -> bool {
        self.draft.record.has_shared_blocks
    }

    /// How long the volume would stay frozen, going by a trial on its own data if there is doubt.
    fn estimate(&self, limit: Duration) -> Result<Duration> {
        let at_worst = Duration::from_secs_f64(self.data as f64 / SLOWEST_DISK);
        if self.reflinks() || self.mount.is_none() {
            return Ok(Duration::ZERO);
        }
        if at_worst < limit / 2 {
            return Ok(at_worst);
        }
        let started = Instant::now();
        copy_data(&self.image, &self.draft.image, self.source.record.size, |taken| {
            taken < TRIAL_SIZE
        })
        .and_then(|_| self.draft.image.sync_data())
        .doing("try a copy")?;
        let estimate = started.elapsed().mul_f64((self.data as f64 / TRIAL_SIZE as f64).max(1.0));
        self.draft.image.set_len(0).doing("drop the trial copy")?;
        Ok(estimate)
    }

    /// The snapshotter retries for ever, and must not stall a database for nothing each time.
    fn check_overrun(&self, data: u64, limit: Duration) -> Result<()> {
        let applies = |overrun: &&Overrun| {
            let is_recent = overrun.at.elapsed().is_ok_and(|age| age < OVERRUN_COUNTS_FOR);
            self.mount.is_some()
                && is_recent
                && limit <= overrun.limit
                && data >= overrun.data / 10 * 9
        };
        self.source
            .record
            .overrun
            .iter()
            .find(applies)
            .map_or(Ok(()), |overrun| Err(Error::Overran(overrun.limit)))
    }

    /// `is_alone` says that no other volume has to be caught at the same instant.
    fn hold_still(&mut self, deadline: Instant, is_alone: bool) -> Result<()> {
        let Some(device) = &self.device else { return Ok(()) };
        if self.mount.is_some() {
            // A freeze keeps writers waiting until all that is cached has been written.
            self.source.node.devices.pods.set(device.number(), Limits::default())?;
        }
        self.frozen =
            self.mount.as_ref().map(|mount| Frozen::new(mount, deadline)).transpose()?.flatten();
        if self.frozen.is_none() {
            self.source.note_thawed()?;
        }
        failpoint::reached("cut.frozen");
        if self.frozen.is_none() && !(is_alone && self.reflinks()) {
            self.watch = Some(WriteWatch::start(device)?);
        }
        Ok(())
    }

    fn check_unwritten(&self) -> Result<()> {
        if self.watch.as_ref().is_none_or(WriteWatch::is_untouched) {
            Ok(())
        } else {
            Err(Error::BeingWritten(self.source.record.id))
        }
    }

    /// Returns false if the deadline came first.
    fn take(&mut self, deadline: Option<Instant>) -> Result<bool> {
        self.draft.record.taken_at = Some(SystemTime::now());
        if self.reflinks() {
            return Ok(self.draft.reflink(&self.image).map(|()| true)?);
        }
        let size = self.source.record.size;
        self.data = data_size(&self.image, size).doing("measure the image")?;
        self.draft.promise(self.data)?;
        self.draft.image.set_len(size).doing("lengthen the copy")?;
        let watch = self.watch.as_ref();
        let node = self.source.node;
        let proceed = |_| {
            deadline.is_none_or(|deadline| Instant::now() < deadline)
                && watch.is_none_or(WriteWatch::is_untouched)
                && !node.stopping.is_cancelled()
        };
        let is_whole =
            copy_data(&self.image, &self.draft.image, size, proceed).doing("copy the image")?;
        if !is_whole {
            node.check_not_stopping()?;
        }
        self.check_unwritten().map(|()| is_whole)
    }

    /// Copies the image while it may be written. `let_go` is called if the rest needs nothing of
    /// the volume.
    pub fn take_as_it_comes(mut self, let_go: impl FnOnce()) -> Result<Draft<'a>> {
        self.mount = None;
        self.device = None;
        if !self.reflinks() {
            // Without its lock, too.
            self.image = self.source.pool.image(&self.source.record, Lock::LeaseOnly)?;
            let_go();
        }
        self.take(None)?;
        self.settle()
    }

    /// Books the blocks that the source now shares. It may have written more since room was found.
    pub fn settle(self) -> Result<Draft<'a>> {
        if self.reflinks() {
            self.source.pool.settle_sharing(&self.source.record, &self.draft)?;
        }
        Ok(self.draft)
    }
}

/// Takes every cut, such that there is an instant at which all the volumes were as their copies
/// are.
pub(in crate::node) fn take_together(
    captures: &mut [Capture],
    limit: Duration,
    mut meeting: Option<Meeting>,
) -> Result<()> {
    let data =
        captures.iter().filter(|capture| capture.mount.is_some()).map(|capture| capture.data).sum();
    captures.iter().try_for_each(|capture| capture.check_overrun(data, limit))?;
    let estimate =
        captures.iter().map(|capture| capture.estimate(limit)).sum::<Result<Duration>>()?;
    if estimate > limit {
        return Err(Error::TooSlow { data, estimate, limit });
    }
    let is_alone = captures.len() == 1 && meeting.is_none();
    // What cannot be frozen is copied first, and then watched, so that it keeps nobody waiting.
    for capture in captures.iter_mut().filter(|capture| capture.mount.is_none()) {
        capture.hold_still(Instant::now(), is_alone)?;
        if capture.watch.is_some() {
            std::thread::sleep(QUIET_TIME);
        }
        capture.take(None)?;
    }
    let mut meet = |phase| meeting.as_mut().map_or(Ok(()), |meet| meet(phase));
    meet(Phase::Ready)?;

    let started = Instant::now();
    let outcome =
        take_frozen(captures, limit, is_alone, |thaws_at| meet(Phase::Taken { thaws_at }));
    let mut thawed = Ok(true);
    for frozen in captures.iter_mut().filter_map(|capture| capture.frozen.as_mut()) {
        thawed = frozen.thaw().and_then(|was_held| thawed.map(|so_far| so_far && was_held));
        METRICS.freezes.observe(started.elapsed().as_secs_f64());
    }
    failpoint::reached("cut.thawed");
    // If a thaw failed the records keep saying so, and the next start tries again.
    let were_held = thawed?;
    for capture in captures.iter_mut().filter(|capture| capture.mount.is_some()) {
        let overrun = matches!(outcome, Err(Error::Overran(_))).then(|| Overrun {
            data,
            limit,
            at: SystemTime::now(),
        });
        capture.source.restore_limits()?;
        capture.source.update(|record| (record.frozen, record.overrun) = (false, overrun))?;
    }
    outcome.and(if were_held { Ok(()) } else { Err(Error::CalledOff) })
}

fn take_frozen(
    captures: &mut [Capture],
    limit: Duration,
    is_alone: bool,
    meet: impl FnOnce(Instant) -> Result<()>,
) -> Result<()> {
    let mut mounted: Vec<_> =
        captures.iter_mut().filter(|capture| capture.mount.is_some()).collect();
    mounted
        .iter_mut()
        .try_for_each(|capture| capture.source.update(|record| record.frozen = true))?;
    let deadline = Instant::now() + limit;
    mounted.iter_mut().try_for_each(|capture| capture.hold_still(deadline, is_alone))?;
    for capture in &mut mounted {
        if !capture.take(Some(deadline))? || Instant::now() >= deadline {
            return Err(Error::Overran(limit));
        }
        failpoint::reached("cut.taken");
    }
    if let Err(error) = meet(deadline) {
        return Err(if Instant::now() >= deadline { Error::Overran(limit) } else { error });
    }
    captures.iter().try_for_each(Capture::check_unwritten)
}

impl Volume<'_> {
    fn exclude_other_writers(&mut self) -> Result<()> {
        if !self.pool.is_shared() {
            return Ok(());
        }
        if let Some(writer) = self
            .record
            .attachments()
            .find(|holder| !holder.read_only && holder.node != self.node.id())
        {
            return Err(Error::HeldElsewhere(writer.node.clone()));
        }
        self.outlast_departed(|holder| holder.read_only)
    }

    /// A handle on the volume's filesystem, if it is mounted anywhere. It is this device's for
    /// certain.
    fn live_mount(&self, device: &LoopDevice) -> Result<Option<Mount>> {
        let Content::Filesystem(filesystem) = self.record.content else { return Ok(None) };
        if self.record.holders.iter().any(|holder| holder.raw) {
            return Ok(None);
        }
        for (path, _) in self.node.devices.mounts(self.record.id)? {
            if let Some((mount, _)) = Mount::at(&path)?
                .filter(|(_, source)| *source == Source::Filesystem(device.number()))
            {
                return Ok(Some(mount));
            }
        }
        // It may be mounted in another namespace only. Mounting it again reaches the same
        // filesystem.
        let Some(disk) = self.disk_if_unlocked(device)? else { return Ok(None) };
        Ok(disk
            .is_mounted()?
            .then(|| Mount::new(filesystem, &disk, &MountOptions::default()))
            .transpose()?)
    }

    /// A copy of a btrfs cannot get its own id before its log is replayed, and cannot be mounted
    /// beside its source to replay it. So the log of a btrfs that crashed is replayed here, before
    /// it is copied.
    fn replay_btrfs_log(&mut self) -> Result<()> {
        let is_raw = self.record.holders.iter().any(|holder| holder.raw);
        if self.record.content != Content::Filesystem(Filesystem::Btrfs)
            || is_raw
            || self.record.header.is_some()
            || self.record.attachments().any(|holder| holder.multi_node)
            || !self.node.devices.mounts(self.record.id)?.is_empty()
        {
            return Ok(());
        }
        let device = self.mapped_device()?;
        let image = self.pool.image(
            &self.record,
            if device.is_some() { Lock::LeaseOnly } else { Lock::Exclusive },
        )?;
        if !btrfs::has_log(&image)? {
            return Ok(());
        }
        self.stay()?;
        let replay = |device: &LoopDevice| {
            Mount::new(Filesystem::Btrfs, &device.plain()?, &MountOptions::default()).map(drop)
        };
        Ok(match device {
            Some(device) => replay(&device),
            None => {
                self.node.devices.supply.map_briefly(&image, self.record.layout.sector_size, replay)
            }
        }?)
    }

    /// Lifts a freeze that a killed driver left.
    pub(in crate::node) fn thaw_if_recorded(&mut self) -> Result<()> {
        let is_anothers = self.pool.is_shared()
            && self.record.holders.iter().any(|holder| holder.node != self.node.id());
        if self.record.frozen && !is_anothers {
            if let Some(device) = self.mapped_device()?
                && let Some(mount) = self.live_mount(&device)?
            {
                freeze::thaw(&mount)?;
            }
            self.note_thawed()?;
        }
        Ok(())
    }

    fn note_thawed(&mut self) -> Result<()> {
        self.restore_limits()?;
        self.update(|record| record.frozen = false)
    }
}
