//! Many mount failures are explained only in the kernel's log.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

pub struct KernelLog(Option<File>);

impl KernelLog {
    pub fn from_now() -> Self {
        let log = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open("/dev/kmsg");
        Self(log.and_then(|mut log| log.seek(SeekFrom::End(0)).map(|_| log)).ok())
    }

    /// The first few warnings and errors about `device`.
    pub fn complaints(&self, device: &str) -> Vec<String> {
        const WARNING: u32 = 4;
        let name = format!("{device})");
        let is_complaint = |line: String| {
            let (header, text) = line.lines().next()?.split_once(';')?;
            let level = header.split(',').next()?.parse::<u32>().ok()? % 8;
            (level <= WARNING && text.contains(&name)).then(|| text.to_owned())
        };
        self.0
            .as_ref()
            .map(|log| messages(log).filter_map(is_complaint).take(3).collect())
            .unwrap_or_default()
    }
}

/// Reads a descriptor that gives one message for each read, until it has no more.
pub fn messages(mut source: &File) -> impl Iterator<Item = String> {
    let mut buffer = vec![0; 8192];
    std::iter::from_fn(move || {
        let length = source.read(&mut buffer).ok().filter(|&length| length > 0)?;
        Some(String::from_utf8_lossy(&buffer[..length]).trim_end_matches(['\n', '\0']).to_owned())
    })
}
