//! Where loop devices come from and go back to.
//!
//! The driver adds devices of its own and removes them after use, so it neither competes for free
//! numbers nor leaves a setting behind. Turning discard off and removing a device each wait some 20
//! ms for the kernel, so both happen off the caller's path: two devices are kept ready with discard
//! off. They are parked on an empty memory file, which keeps other programs from taking them.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{self, JoinHandle};

use nix::errno::Errno;
use nix::libc;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};

use super::loop_device::{AUTOCLEAR, DIRECT_IO, READ_ONLY};
use super::{Error, LoopDevice, LoopNumber, Mapping, Result, sys};
use crate::os::{Context, patiently};

/// Far above the numbers that `losetup -f` hands out, and within the limit for `loop.max_part=63`.
const NUMBERS: Range<u32> = 1000..16000;
const SPARES: usize = 2;
const ATTEMPTS: usize = 16;

pub struct LoopSupply {
    control: File,
    added: AtomicU32,
    spares: Mutex<Vec<LoopDevice>>,
    /// The mapped devices that may become spares again: this process mapped them, and no pod gets
    /// their nodes.
    reusable: Mutex<HashSet<LoopNumber>>,
    chores: Mutex<Vec<JoinHandle<()>>>,
}

impl LoopSupply {
    /// Fails, naming the cause, on a machine that cannot make loop devices.
    pub fn new() -> Result<Arc<Self>> {
        let control = File::options()
            .read(true)
            .write(true)
            .open("/dev/loop-control")
            .map_err(Error::NoLoopSupport)?;
        if rustix::fs::statvfs("/sys")
            .doing("inspect /sys")?
            .f_flag
            .contains(rustix::fs::StatVfsMountFlags::RDONLY)
        {
            return Err(Error::ReadOnlySys);
        }
        let supply = Arc::new(Self {
            control,
            added: 0.into(),
            spares: Mutex::default(),
            reusable: Mutex::default(),
            chores: Mutex::default(),
        });
        let abandoned = LoopNumber::all()?.into_iter().filter(|number| NUMBERS.contains(&number.0));
        let abandoned: Vec<_> =
            abandoned.filter(|number| number.backing_name().is_none()).collect();
        for _ in 0..SPARES {
            let device = supply.bind_new(Self::park)?;
            supply.in_background(move |supply| supply.shelve(device));
        }
        // A driver that was killed leaves its spares behind, unbound.
        supply.in_background(move |supply| {
            abandoned
                .into_iter()
                .for_each(|number| _ = sys::loop_remove(&supply.control, number.0));
            Ok(())
        });
        Ok(supply)
    }

    /// Presents `backing` as a device. The kernel keeps this very open file, and so any lock on it.
    pub fn map(self: &Arc<Self>, backing: &File, mapping: Mapping) -> Result<LoopDevice> {
        let flags = DIRECT_IO | if mapping.read_only { READ_ONLY } else { 0 };
        let bind = |number| bind(number, backing, mapping, flags);
        let spare = if mapping.discard { None } else { self.take_spare() };
        let reused = match spare {
            Some(number) => bind(number).inspect_err(|_| self.remove_later(number))?,
            None => None,
        };
        let device = match reused {
            Some(device) => device,
            None => {
                spare.into_iter().for_each(|number| self.remove_later(number));
                self.bind_new(bind)?
            }
        };

        // A device's last user may have left it read-only, and older kernels reset the discard
        // limit.
        let number = device.number;
        let finish = || {
            sys::set_read_only(&device.file, mapping.read_only)
                .doing(format_args!("set the mode of {number}"))?;
            if mapping.discard { Ok(()) } else { device.forbid_discard() }
        };
        if let Err(error) = finish() {
            drop(device);
            self.release(number)?;
            return Err(error);
        }
        if !mapping.is_handed_out {
            self.reusable.lock().insert(number);
        }
        Ok(device)
    }

    /// Maps `backing` just for `work`. If the driver dies meanwhile, the kernel unbinds the device.
    pub fn map_briefly<T, E: From<Error>>(
        self: &Arc<Self>,
        backing: &File,
        sector_size: u32,
        work: impl FnOnce(&LoopDevice) -> Result<T, E>,
    ) -> Result<T, E> {
        let mapping = Mapping::private(sector_size);
        let device =
            self.bind_new(|number| bind(number, backing, mapping, DIRECT_IO | AUTOCLEAR))?;
        let outcome = work(&device);
        let number = device.number;
        drop(device);
        self.remove_later(number);
        outcome
    }

    /// Unbinds a device, or says who still uses it. The caller must not have it open.
    pub fn release(self: &Arc<Self>, number: LoopNumber) -> Result<()> {
        let is_reusable = self.reusable.lock().remove(&number);
        let worth_keeping = is_reusable && number.forbids_discard();
        // Another program may take the device between its unbinding and its removal.
        number.unbind(|| if is_reusable { Ok(()) } else { number.reset_permissions() })?;
        if NUMBERS.contains(&number.0) {
            self.in_background(move |supply| {
                if worth_keeping && supply.spares.lock().len() < SPARES {
                    return Self::park(number)?.map_or(Ok(()), |device| supply.shelve(device));
                }
                supply.remove(number)
            });
        }
        Ok(())
    }

    /// Removes the spares and waits for background work, so that nothing is left at exit.
    pub fn close(self: &Arc<Self>) {
        let finish_chores =
            || std::iter::from_fn(|| self.chores.lock().pop()).for_each(|chore| _ = chore.join());
        finish_chores();
        let spares: Vec<_> = self.spares.lock().drain(..).map(|device| device.number).collect();
        spares.into_iter().for_each(|number| self.remove_later(number));
        finish_chores();
    }

    /// Adds a device and binds it. Another program may get to it first; then there is another try.
    fn bind_new(
        self: &Arc<Self>,
        bind: impl Fn(LoopNumber) -> Result<Option<LoopDevice>>,
    ) -> Result<LoopDevice> {
        for _ in 0..ATTEMPTS {
            let number = self.add()?;
            if let Some(device) = bind(number).inspect_err(|_| self.remove_later(number))? {
                return Ok(device);
            }
            // A device that someone is removing leaves /dev just before it leaves /sys.
            let agree = || {
                Ok::<_, Error>((number.path().exists() == number.sysfs("").exists()).then_some(()))
            };
            if patiently(agree)?.is_none() {
                self.remove(number)?;
                return Err(Error::StaticDev(number));
            }
        }
        Err(Error::NoFreeDevice)
    }

    fn add(&self) -> Result<LoopNumber> {
        for _ in NUMBERS {
            let number = NUMBERS.start
                + self.added.fetch_add(1, Ordering::Relaxed) % (NUMBERS.end - NUMBERS.start);
            match sys::loop_add(&self.control, number) {
                Err(Errno::EEXIST) => {}
                added => {
                    return Ok(added.map(|()| LoopNumber(number)).doing("add a loop device")?);
                }
            }
        }
        Err(Error::NoFreeDevice)
    }

    fn remove(&self, number: LoopNumber) -> Result<()> {
        let attempt = || match sys::loop_remove(&self.control, number.0) {
            Err(Errno::EBUSY) => Ok(None),
            Ok(()) | Err(Errno::ENODEV) => Ok(Some(())),
            Err(errno) => Err(errno),
        };
        Ok(patiently(attempt).map(drop).doing(format_args!("remove {number}"))?)
    }

    fn remove_later(self: &Arc<Self>, number: LoopNumber) {
        self.in_background(move |supply| supply.remove(number));
    }

    /// A parked device unbinds itself when it is closed, by a kill too.
    fn park(number: LoopNumber) -> Result<Option<LoopDevice>> {
        let nothing =
            memfd_create("bowline-spare", MemfdFlags::CLOEXEC).doing("make a memory file")?;
        bind(number, &nothing.into(), Mapping::private(512), AUTOCLEAR)
    }

    fn shelve(&self, device: LoopDevice) -> Result<()> {
        let number = device.number;
        let prepared = device.forbid_discard();
        let mut spares = self.spares.lock();
        if prepared.is_ok() && spares.len() < SPARES {
            spares.insert(0, device);
            return Ok(());
        }
        drop((spares, device));
        self.remove(number).and(prepared)
    }

    fn take_spare(self: &Arc<Self>) -> Option<LoopNumber> {
        let mut spares = self.spares.lock();
        let spare = spares.pop()?;
        if spares.is_empty() {
            self.in_background(|supply| supply.shelve(supply.bind_new(Self::park)?));
        }
        drop(spares);
        Some(spare.number)
    }

    fn in_background(
        self: &Arc<Self>,
        chore: impl FnOnce(&Arc<Self>) -> Result<()> + Send + 'static,
    ) {
        let supply = Arc::clone(self);
        let run = move || {
            chore(&supply)
                .unwrap_or_else(|error| tracing::warn!(%error, "loop device upkeep failed"))
        };
        let mut chores = self.chores.lock();
        chores.retain(|chore| !chore.is_finished());
        chores.extend(thread::Builder::new().spawn(run).ok());
    }
}

/// Returns `None` if the device was taken or removed in the meantime.
fn bind(
    number: LoopNumber,
    backing: &File,
    mapping: Mapping,
    flags: u32,
) -> Result<Option<LoopDevice>> {
    let file = match File::options().read(true).write(true).open(number.path()) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO)) => {
            return Ok(None);
        }
        opened => opened.doing(format_args!("open {number}"))?,
    };
    match sys::loop_configure(&file, backing, mapping, flags) {
        Err(Errno::EBUSY | Errno::ENXIO) => return Ok(None),
        configured => configured.doing(format_args!("bind {number}"))?,
    }
    // Since Linux 6.8 a device may not be mountable while it is open for writing, so keep a reader.
    let reader = File::open(number.path()).and_then(|reader| LoopDevice::from_file(number, reader));
    Ok(Some(
        reader
            .inspect_err(|_| _ = sys::loop_clear(&file))
            .doing(format_args!("inspect {number}"))?,
    ))
}
