//! LUKS2, through `cryptsetup`. A passphrase reaches it as a file in memory, and by no argument or
//! variable.

use std::fs::File;
use std::io::Write;

use rustix::fs::{MemfdFlags, memfd_create};

use super::disk::{MAPPING_PREFIX, mapping_name};
use super::tool::{CRYPTSETUP, KEY_DERIVER, Output, path_of};
use super::{Error, LoopDevice, LoopNumber, Result, users};
use crate::os::Context;
use crate::quantity::MIB;

/// As cryptsetup makes it by default, so that images from elsewhere fit.
pub const HEADER_SIZE: u64 = 16 * MIB;

/// By default it would take up to 1 GiB and two seconds for each volume.
const DERIVATION: [&str; 4] = [
    "--pbkdf=argon2id",
    "--pbkdf-memory=32768",
    "--pbkdf-parallel=1",
    "--pbkdf-force-iterations=4",
];
/// Its lock files need a writable /run, and the image lock does their job.
const NO_LOCKS: &str = "--disable-locks";
const WRONG_PASSPHRASE: i32 = 2;

/// It has no `Debug`, so it cannot be logged by accident.
#[derive(Clone, PartialEq)]
pub struct Passphrase(pub String);

impl Passphrase {
    fn in_file(&self) -> Result<File> {
        let write = |mut file: File| file.write_all(self.0.as_bytes()).map(|()| file);
        let file = memfd_create("passphrase", MemfdFlags::CLOEXEC)
            .map_err(Into::into)
            .map(File::from)
            .and_then(write);
        Ok(file.doing("pass the passphrase on")?)
    }

    /// Runs a command that has to be given this.
    fn output(&self, words: &[&str]) -> Result<Output> {
        let file = self.in_file()?;
        KEY_DERIVER
            .output(&[words, &[NO_LOCKS, "--batch-mode", "--key-file", &path_of(&file)]].concat())
    }

    /// Returns false if it opens no key slot.
    fn run(&self, words: &[&str]) -> Result<bool> {
        let output = self.output(words)?;
        match output.status.code() {
            Some(0) => Ok(true),
            Some(WRONG_PASSPHRASE) => Ok(false),
            _ => Err(KEY_DERIVER.failure(output)),
        }
    }
}

/// Fails, naming the cause, on a kernel that cannot decrypt.
pub fn check_supported() -> Result<()> {
    File::open("/dev/mapper/control")
        .map(drop)
        .map_err(|error| Error::NoDeviceMapper(format!("/dev/mapper/control: {error}")))
}

pub fn format(device: &LoopDevice, sector_size: u32, passphrase: &Passphrase) -> Result<()> {
    let path = device.number.to_string();
    let sector = sector_size.to_string();
    let offset = (HEADER_SIZE / 512).to_string();
    let layout = [
        "luksFormat",
        &path,
        "--type=luks2",
        "--cipher=aes-xts-plain64",
        "--sector-size",
        &sector,
        "--offset",
        &offset,
    ];
    // The whole of a larger area would be filled with noise. This one holds four slots.
    let output = passphrase.output(
        &[&layout[..], &["--key-size=512", "--luks2-keyslots-size=1M"], &DERIVATION].concat(),
    )?;
    if output.status.success() { device.number.flush() } else { Err(KEY_DERIVER.failure(output)) }
}

/// Returns false if the passphrase is wrong.
pub fn open(
    device: &LoopDevice,
    label: &str,
    passphrase: &Passphrase,
    discards: bool,
) -> Result<bool> {
    let path = device.number.to_string();
    let name = format!("{MAPPING_PREFIX}{}-{}", label.trim_start_matches("vol-"), device.number.0);
    // With its key in the keyring, the mapping could not grow without the passphrase.
    let mut words = vec!["open", &path, &name, "--type=luks2", "--disable-keyring"];
    words.extend(device.is_read_only().then_some("--readonly"));
    words.extend(discards.then_some("--allow-discards"));
    // The kernel loads the module at this first use, if it has it.
    passphrase.run(&words).map_err(|error| match std::fs::metadata("/sys/module/dm_crypt") {
        Err(_) => Error::NoDeviceMapper(error.to_string()),
        Ok(_) => error,
    })
}

/// Returns false if `known` is wrong.
pub fn add_passphrase(device: &LoopDevice, known: &Passphrase, new: &Passphrase) -> Result<bool> {
    let new = new.in_file()?;
    let is_added = known.run(
        &[&["luksAddKey", &device.number.to_string(), &path_of(&new)], &DERIVATION[..]].concat(),
    )?;
    device.number.flush().map(|()| is_added)
}

/// Returns false if it opens no slot.
pub fn remove_passphrase(device: &LoopDevice, passphrase: &Passphrase) -> Result<bool> {
    let is_removed = passphrase.run(&["luksRemoveKey", &device.number.to_string()])?;
    device.number.flush().map(|()| is_removed)
}

fn on_mapping(number: LoopNumber, words: &[&str]) -> Result<Option<Output>> {
    let Some(name) = number.mapping().as_deref().and_then(mapping_name) else { return Ok(None) };
    Ok(Some(CRYPTSETUP.output(&[words, &[NO_LOCKS, &name]].concat())?)
        .filter(|output| !output.status.success()))
}

/// Makes the device's mapping, if it has one, as large as the device allows.
pub fn resize(number: LoopNumber) -> Result<()> {
    on_mapping(number, &["resize"])?.map_or(Ok(()), |failed| Err(CRYPTSETUP.failure(failed)))
}

/// Removes the device's mapping, if it has one, or says who still uses that.
pub fn close(number: LoopNumber) -> Result<()> {
    const BUSY: i32 = 5;
    match on_mapping(number, &["close"])?.filter(|_| number.mapping().is_some()) {
        None => Ok(()),
        Some(failed) if failed.status.code() != Some(BUSY) => Err(CRYPTSETUP.failure(failed)),
        Some(_) => Err(Error::DeviceInUse { device: number, users: users::describe(number) }),
    }
}

/// The same, but one that is in use is removed by the kernel when it no longer is.
pub fn close_when_unused(number: LoopNumber) -> Result<()> {
    let failed =
        on_mapping(number, &["close", "--deferred"])?.filter(|_| number.mapping().is_some());
    failed.map_or(Ok(()), |failed| Err(CRYPTSETUP.failure(failed)))
}

/// The sector size of a LUKS2 image, if it is laid out as the driver's are, and takes little more
/// memory to unlock.
pub fn sector_size_of(image: &File) -> Result<Option<u32>> {
    let output =
        CRYPTSETUP.output(&["luksDump", "--dump-json-metadata", NO_LOCKS, &path_of(image)])?;
    let header: serde_json::Value = serde_json::from_str(&output.text).unwrap_or_default();
    let data = &header["segments"]["0"];
    let is_usual = data["offset"].as_str() == Some(&HEADER_SIZE.to_string())
        && data["size"] == "dynamic"
        && data.get("integrity").is_none();
    let mut slots = header["keyslots"].as_object().into_iter().flatten();
    let is_frugal = slots.all(|(_, slot)| {
        slot["kdf"]["memory"].as_u64().is_none_or(|kibibytes| kibibytes <= 64 * 1024)
    });
    Ok([512, 4096].into_iter().find(|size| is_usual && is_frugal && data["sector_size"] == *size))
}
