//! How much room a pool has, and the admission of what asks for it.

use std::str::FromStr;
use std::time::Duration;

use rustix::fs::{StatVfs, StatVfsMountFlags};
use serde::{Deserialize, Serialize};

use super::books::{Promise, Totals};
use super::ledger::Ledger;
use super::quota::Quota;
use super::{Error, ImageId, Provisioning, Record, Result};
use crate::os::Context;
use crate::quantity::{Bytes, GIB, MIB};

/// Old measurements only ever understate the room, so reports may use them for this long.
const MEASUREMENTS_LAST: Duration = Duration::from_secs(5);
const DEFAULT_OVERCOMMIT: f64 = 10.0;
/// Where a failed write can pass for a success, the reserve is what gives time to stop the writers.
const LEAST_SAFE_RESERVE: u64 = 64 * MIB;
const HIGHEST_FLOOR: u64 = 2 * GIB;

/// Space that volumes leave free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reserve {
    Bytes(u64),
    Percent(f64),
}

impl FromStr for Reserve {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().strip_suffix('%') {
            Some(percent) => match percent.trim().parse() {
                Ok(percent) if (0.0..100.0).contains(&percent) => Ok(Self::Percent(percent)),
                _ => Err(format!("{text:?} is not a percentage from 0 to below 100")),
            },
            None => text
                .parse()
                .map(|Bytes(bytes)| Self::Bytes(bytes))
                .map_err(|error| error.to_string()),
        }
    }
}

/// What new volumes could still have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub thick: u64,
    pub thin: u64,
    /// The limit for any one volume.
    pub largest: u64,
}

impl Room {
    pub fn of(self, provisioning: Provisioning) -> u64 {
        match provisioning {
            Provisioning::Thick => self.thick,
            Provisioning::Thin => self.thin,
        }
    }

    pub(super) fn at_most(self, largest: u64) -> Self {
        Self { largest, ..self }
    }
}

/// A pool's figures, in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Space {
    /// These two are the filesystem's.
    pub size: u64,
    pub used: u64,
    /// Set aside for thick volumes.
    pub reserved: u64,
    pub thin_promised: u64,
    /// What a new thick volume could have.
    pub room: u64,
}

/// How many times the space that thin volumes could really have may be promised to them.
#[derive(Clone, Copy, Debug)]
pub enum Overcommit {
    /// For a pool that reports failed writes. Any other promises no more than is there.
    WhereSafe(f64),
    /// Given for this very pool.
    Always(f64),
}

impl Default for Overcommit {
    fn default() -> Self {
        Self::WhereSafe(DEFAULT_OVERCOMMIT)
    }
}

/// How close a pool is to the point where writes may be lost, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    pub free: u64,
    /// With less free than this, volumes that could lose a write are stopped.
    pub floor: u64,
}

struct Figures {
    totals: Totals,
    size: i128,
    free: i128,
    reserve: i128,
    /// What a quota still allows, less the reserve. It counts each file's length, whatever the file
    /// holds.
    under_quota: Option<i128>,
}

impl Figures {
    fn floor(&self) -> i128 {
        floor_of(self.reserve)
    }
}

impl Ledger {
    fn overcommit(&self) -> f64 {
        match self.settings.overcommit {
            Overcommit::WhereSafe(_) if !self.directory.reports_failed_writes() => 1.0,
            Overcommit::WhereSafe(ratio) | Overcommit::Always(ratio) => ratio,
        }
    }

    /// The real space that stands behind so many thin bytes.
    pub fn thin_share_of(&self, bytes: u64) -> u64 {
        scale(bytes.into(), 1.0 / self.overcommit()).try_into().unwrap_or(bytes)
    }

    /// Promises `record` its size and `pending` bytes of data, counting what it was promised
    /// before.
    pub fn admit(&self, record: &Record, pending: u64) -> Result<()> {
        let mut promise = Promise { is_being_allocated: true, ..self.promise(record) };
        promise.terms.pending = pending;
        // Should this node die before it has entered the image, another one's sweep has to find the
        // promise.
        promise.terms.is_temporary |= self.accounts.is_some();
        self.with_exact_figures(|| {
            self.book(record.id, || self.judge(record.id, promise.clone()).map(Some))
        })?;
        self.hold_room_for_maps();
        Ok(())
    }

    /// Fails if the disk could not pay all its debts, even from the part of the reserve that can
    /// safely be used.
    pub fn check_solvent(&self) -> Result<()> {
        self.with_exact_figures(|| {
            let figures = self.figures()?;
            let totals = figures.totals;
            let thin_debt =
                if totals.shared_debt > 0 { totals.thin_promised - totals.thin_owned } else { 0 };
            let wanted = bytes(totals.thick_debt + totals.map_debt + thin_debt);
            let room = bytes(figures.free - figures.floor());
            if wanted > room { Err(self.full(wanted, room)) } else { Ok(()) }
        })
    }

    /// Fails if the reserve has been eaten into, by more than records could account for.
    pub fn check_reserve(&self) -> Result<()> {
        let check = || {
            let Figures { totals, free, reserve, .. } = self.figures()?;
            // Whatever has been written since the last measurement may have paid off debts.
            let free_then = self.disk.books.lock().measurement.free_at_start;
            let debt = totals.thick_debt + totals.map_debt;
            let unpaid = (debt - free_then.map_or(debt, |then| (then - free).max(0))).max(0);
            match bytes(unpaid + (reserve - reserve / 16).max(1 << 16) - free) {
                0 => Ok(()),
                short => Err(Error::Overdrawn { pool: self.settings.name.clone(), short }),
            }
        };
        let Figures { totals, free, reserve, .. } = self.figures()?;
        if free - totals.thick_debt - totals.map_debt < reserve {
            self.disk.refresh(Duration::ZERO, free);
        }
        check()
    }

    /// The books may understate the room. So before a refusal, they are brought up to date.
    fn with_exact_figures(&self, check: impl Fn() -> Result<()>) -> Result<()> {
        check().or_else(|_| {
            self.disk.await_deletions();
            self.disk.measure(|promise| !promise.is_being_allocated);
            // An image that is half allocated counts twice, so the last look waits until none is.
            let _alone = self.disk.allocating.write();
            self.disk.measure(|promise| promise.is_being_allocated);
            check()
        })
    }

    fn full(&self, wanted: u64, room: u64) -> Error {
        Error::Full { pool: self.settings.name.clone(), wanted, room }
    }

    fn judge(&self, id: ImageId, promise: Promise) -> Result<Promise> {
        let before = self.booked(id).unwrap_or_else(|| self.nothing());
        let promise = Promise { usage: before.usage, ..promise };
        let figures = self.figures()?;
        let room = self.room_by(&figures);
        let is_thin = promise.terms.provisioning == Provisioning::Thin;
        let more_thin =
            if is_thin { promise.terms.size.saturating_sub(before.terms.size) } else { 0 };
        let more_thick = promise.debt().saturating_sub(before.debt());
        let more_length = promise.terms.length().saturating_sub(before.terms.length());
        let under_quota = figures.under_quota.map_or(u64::MAX, whole_mebibytes);
        for (wanted, room) in
            [(more_thin, room.thin), (more_thick, room.thick), (more_length, under_quota)]
        {
            if wanted > room {
                return Err(self.full(wanted, room));
            }
        }
        Ok(promise)
    }

    /// Answers from the books, after a short wait for a new measurement if one is due. If the books
    /// show room for `enough`, nothing is measured.
    pub fn room(&self, enough: Option<u64>) -> Result<Room> {
        self.catch_up()?;
        let figures = self.figures()?;
        let booked = self.room_by(&figures);
        if enough.is_some_and(|enough| booked.thick.min(booked.thin) >= enough) {
            return Ok(booked);
        }
        self.disk.refresh(MEASUREMENTS_LAST, figures.free);
        Ok(self.room_by(&self.figures()?))
    }

    pub fn space(&self) -> Result<Space> {
        // A pool that is read-only has no room, and figures all the same.
        let room = self.room(None).unwrap_or_default().thick;
        let terms = self.terms();
        let disk = self.statistics()?;
        let promised = |how| {
            terms.values().filter(|terms| terms.provisioning == how).map(|terms| terms.size).sum()
        };
        Ok(Space {
            size: disk.f_blocks * disk.f_frsize,
            used: disk.f_blocks.saturating_sub(disk.f_bfree) * disk.f_frsize,
            reserved: promised(Provisioning::Thick),
            thin_promised: promised(Provisioning::Thin),
            room,
        })
    }

    /// This asks the filesystem one question, and looks at no image.
    pub fn headroom(&self) -> Result<Headroom> {
        let disk = self.statistics()?;
        let reserve = self.reserve_of(i128::from(disk.f_blocks) * i128::from(disk.f_frsize));
        Ok(Headroom {
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
            floor: bytes(floor_of(reserve)),
        })
    }

    /// What could be used for a moment without harm to any promise.
    pub fn spare_bytes(&self) -> Result<u64> {
        let figures = self.figures()?;
        // Well above the floor, at which volumes would be stopped.
        Ok(bytes(figures.free - figures.totals.thick_debt - figures.floor() * 3 / 2))
    }

    /// The filesystem's free space, less the reserve and what thick volumes need for their data.
    pub fn unowed_bytes(&self) -> Result<u64> {
        let thick_debt = self.disk.books.lock().totals.thick_debt;
        let disk = self.statistics()?;
        let in_bytes = |blocks: u64| i128::from(blocks) * i128::from(disk.f_frsize);
        Ok(bytes(in_bytes(disk.f_bavail) - thick_debt - self.reserve_of(in_bytes(disk.f_blocks))))
    }

    fn statistics(&self) -> Result<StatVfs> {
        Ok(rustix::fs::fstatvfs(&self.directory.handle).doing("read the pool's free space")?)
    }

    fn reserve_of(&self, size: i128) -> i128 {
        let configured = match self.settings.reserve {
            Reserve::Bytes(bytes) => bytes.into(),
            Reserve::Percent(percent) => scale(size, percent / 100.0),
        };
        if self.directory.reports_failed_writes() {
            configured
        } else {
            configured.max(LEAST_SAFE_RESERVE.into())
        }
    }

    fn figures(&self) -> Result<Figures> {
        // Debts are read before free space, so an allocation in between counts twice and not never.
        let totals = self.disk.books.lock().totals;
        let (disk, held) = self.disk.with_steady_reserve(&self.directory, || self.statistics());
        let disk = disk?;
        if disk.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return Err(rustix::io::Errno::ROFS)
                .doing(format_args!("write to pool {:?}", self.settings.name))?;
        }
        let in_bytes = |blocks: u64| i128::from(blocks) * i128::from(disk.f_frsize);
        let size = in_bytes(disk.f_blocks);
        let free = in_bytes(disk.f_bavail) + i128::from(held);
        let mut figures =
            Figures { totals, size, free, reserve: self.reserve_of(size), under_quota: None };
        if let Some(quota) = Quota::over(&self.directory)? {
            let booked: i128 = self.terms().values().map(|terms| i128::from(terms.length())).sum();
            // A mount of the quota's own folder shows the quota as its size, and so has counted the
            // images already.
            if (figures.size - quota.limit).abs() <= in_bytes(1) {
                figures.free += quota.used_by_images;
            }
            figures.reserve = self.reserve_of(quota.limit.min(figures.size));
            figures.under_quota =
                Some(quota.limit - quota.used_by_others - booked - figures.reserve);
        }
        Ok(figures)
    }

    fn room_by(&self, figures: &Figures) -> Room {
        let totals = figures.totals;
        let unpromised = figures.free - figures.reserve - totals.thick_debt - totals.map_debt;

        // Thin volumes may be promised `overcommit` times what they have or could get.
        // But not while they could use up space that a thick volume needs to rewrite itself.
        let overcommit = if totals.shared_debt > 0 { 1.0 } else { self.overcommit() };
        let thin_debt = (scale(totals.thin_promised, 1.0 / overcommit) - totals.thin_owned).max(0);
        // A new volume's extent map has to fit as well.
        let ratio = i128::from(self.directory.data_for_map_byte());
        let less_map = |bytes: i128| bytes * ratio / (ratio + 1);
        let thin = match unpromised {
            ..=0 => 0,
            _ => scale(less_map(unpromised) + totals.thin_owned, overcommit) - totals.thin_promised,
        };
        let allowed = |bytes: i128| {
            whole_mebibytes(figures.under_quota.map_or(bytes, |left| left.min(bytes)))
        };
        Room { thick: allowed(less_map(unpromised) - thin_debt), thin: allowed(thin), largest: 0 }
    }
}

fn floor_of(reserve: i128) -> i128 {
    (reserve / 2).min(HIGHEST_FLOOR.into())
}

fn bytes(figure: i128) -> u64 {
    u64::try_from(figure.clamp(0, i64::MAX.into())).unwrap_or_default()
}

fn whole_mebibytes(figure: i128) -> u64 {
    bytes(figure) / MIB * MIB
}

#[expect(clippy::cast_possible_truncation, reason = "a fraction of a byte does not matter")]
fn scale(bytes: i128, factor: f64) -> i128 {
    (bytes as f64 * factor) as i128
}
