//! Encrypted volumes. The header is written at the first stage, since only that call brings the
//! passphrase.

use std::collections::HashMap;

use crate::block::luks::{self, Passphrase};
use crate::block::{Disk, LoopDevice};
use crate::failpoint;
use crate::node::{Error, Result, Volume};
use crate::pool::{Header, Lock, Provisioning};

/// What the node-stage secret holds.
#[derive(Clone, Default)]
pub struct Secrets {
    passphrase: Option<Passphrase>,
    /// The one that `passphrase` replaces.
    previous: Option<Passphrase>,
}

impl Secrets {
    /// A line's end is not part of a passphrase: `echo` and editors add one, and a terminal never
    /// passes it on.
    pub fn read(given: &HashMap<String, String>) -> Self {
        let value_of = |wanted: &str| {
            let (_, value) =
                given.iter().filter(|(key, _)| key.trim().eq_ignore_ascii_case(wanted)).max()?;
            Some(Passphrase(value.trim_end_matches(['\r', '\n']).into()))
                .filter(|passphrase| !passphrase.0.is_empty())
        };
        let passphrase = value_of("passphrase");
        Self {
            previous: value_of("previousPassphrase")
                .filter(|previous| Some(previous) != passphrase.as_ref()),
            passphrase,
        }
    }
}

impl Volume<'_> {
    /// What holds the volume's data, or `None` while that is locked.
    pub(in crate::node) fn disk_if_unlocked(&self, device: &LoopDevice) -> Result<Option<Disk>> {
        Ok(if self.record.header.is_some() {
            device.decrypted()
        } else {
            device.plain().map(Some)
        }?)
    }

    pub(in crate::node) fn disk(&self, device: &LoopDevice) -> Result<Disk> {
        self.disk_if_unlocked(device)?.ok_or(Error::NoPassphrase)
    }

    /// For a volume that is not mounted. The passphrase is checked even if an earlier call left it
    /// unlocked.
    pub(in crate::node) fn unlock(
        &mut self,
        device: &LoopDevice,
        secrets: &Secrets,
    ) -> Result<Disk> {
        if self.record.header.is_none() {
            return self.disk(device);
        }
        luks::check_supported()?;
        let passphrase = secrets.passphrase.as_ref().ok_or(Error::NoPassphrase)?;
        luks::close(device.number())?;
        if self.lacks_header() {
            self.write_header(device, passphrase)?;
        }
        let label = self.record.id.to_string();
        let discards = self.record.layout.provisioning == Provisioning::Thin;
        let opens = |passphrase| luks::open(device, &label, passphrase, discards);
        let is_open = match &secrets.previous {
            None => opens(passphrase)?,
            Some(previous) if device.is_read_only() => opens(passphrase)? || opens(previous)?,
            // The old one goes only once the new one has been seen to work.
            Some(previous) => {
                let is_open = opens(passphrase)?
                    || luks::add_passphrase(device, previous, passphrase)? && opens(passphrase)?;
                failpoint::reached("passphrase.added");
                if is_open && luks::remove_passphrase(device, previous)? {
                    tracing::info!("the passphrase is changed");
                    self.update(|record| {
                        record.passphrase_changed_at = Some(std::time::SystemTime::now())
                    })?;
                }
                is_open
            }
        };
        failpoint::reached("mapping.opened");
        if is_open { self.disk(device) } else { Err(Error::WrongPassphrase) }
    }

    pub(in crate::node) fn lacks_header(&self) -> bool {
        matches!(self.record.header, Some(Header::Blank | Header::Formatting))
    }

    fn write_header(&mut self, device: &LoopDevice, passphrase: &Passphrase) -> Result<()> {
        if self.record.header == Some(Header::Blank) {
            if !self.pool.image(&self.record, Lock::LeaseOnly)?.looks_blank(0..self.record.size)? {
                return Err(Error::NotBlank(self.record.id));
            }
            self.update(|record| record.header = Some(Header::Formatting))?;
        }
        luks::format(device, self.record.layout.sector_size, passphrase)?;
        failpoint::reached("header.written");
        self.update(|record| record.header = Some(Header::Written))
    }
}
