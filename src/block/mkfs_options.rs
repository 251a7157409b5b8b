//! The user's extra mkfs arguments. Only those that stay inside the volume are let through.

use super::{Error, Filesystem, Result};

const LONGEST: usize = 1024;

/// Flags with their values, in the order given.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MkfsOptions(pub(super) Vec<(&'static str, String)>);

impl MkfsOptions {
    /// Splits `text` into words as a shell would, but expands nothing.
    pub fn parse(filesystem: Filesystem, text: &str) -> Result<Self> {
        if text.len() > LONGEST {
            return Err(refuse(text, "is longer than 1024 bytes"));
        }
        let mut words = shlex::split(text)
            .ok_or_else(|| refuse(text, "has a quote that is never closed"))?
            .into_iter();
        let mut options = Vec::new();
        while let Some(word) = words.next() {
            if ALWAYS_GIVEN.contains(&word.as_str()) {
                continue;
            }
            let allowed = flags(filesystem);
            let Some((flag, attached)) =
                allowed.iter().find_map(|flag| Some((*flag, word.strip_prefix(flag)?)))
            else {
                return Err(refuse(
                    &word,
                    &format!("is not allowed for {filesystem}; use {}", allowed.join(" ")),
                ));
            };
            let value = match attached {
                "" => words.next().ok_or_else(|| refuse(flag, "needs a value"))?,
                attached if flag.starts_with("--") => attached.trim_start_matches('=').to_owned(),
                attached => attached.to_owned(),
            };
            if value.contains('\0') {
                return Err(refuse(&value, "contains a NUL"));
            }
            if !is_label(flag) {
                for setting in value.split([',', ' ', '\t', '\n']) {
                    if let Some(reason) = objection(filesystem, flag, &setting.to_ascii_lowercase())
                    {
                        return Err(refuse(
                            &format!("{flag} {setting}"),
                            &format!("is not allowed: {reason}"),
                        ));
                    }
                }
            }
            options.push((flag, value));
        }
        Ok(Self(options))
    }

    /// Every comma-separated setting given with `flag`.
    pub(super) fn settings(&self, flag: &str) -> impl Iterator<Item = &str> {
        self.0
            .iter()
            .filter(move |(given, _)| *given == flag)
            .flat_map(|(_, value)| value.split(','))
    }
}

/// Force, quiet and no-discard, which people copy from recipes and the driver passes anyway.
const ALWAYS_GIVEN: [&str; 4] = ["-f", "-F", "-q", "-K"];

fn flags(filesystem: Filesystem) -> &'static [&'static str] {
    match filesystem {
        Filesystem::Xfs => &["-b", "-d", "-i", "-l", "-L", "-m", "-n"],
        Filesystem::Ext4 => &["-b", "-e", "-E", "-G", "-i", "-I", "-J", "-L", "-m", "-N", "-O"],
        Filesystem::Btrfs => &[
            "-d",
            "-L",
            "-m",
            "-n",
            "-O",
            "-R",
            "--checksum",
            "--csum",
            "--data",
            "--features",
            "--label",
            "--metadata",
            "--nodesize",
        ],
    }
}

fn is_label(flag: &str) -> bool {
    matches!(flag, "-L" | "--label")
}

fn objection(filesystem: Filesystem, flag: &str, setting: &str) -> Option<&'static str> {
    let key = setting.split('=').next().unwrap_or_default();
    match (filesystem, flag, key) {
        _ if setting.contains('/') => Some("it names a file outside the volume"),
        (Filesystem::Xfs, _, "name" | "file" | "logdev" | "internal")
        | (Filesystem::Ext4, _, "device" | "journal_dev") => {
            Some("a volume cannot use another device")
        }
        (Filesystem::Xfs, "-d", "size" | "sectsize") | (Filesystem::Ext4, "-E", "offset") => {
            Some("the claim and sectorSize decide that")
        }
        (Filesystem::Ext4, "-E", "discard") => Some("it would give a thick volume's space away"),
        (Filesystem::Ext4, "-b", size) if size != "4096" => {
            Some("only 4096-byte blocks are safe to grow")
        }
        (Filesystem::Ext4, "-E", "resize") => Some("only the meta_bg layout is safe to grow"),
        (Filesystem::Ext4, "-O", feature) => {
            let is_off = feature.starts_with(['^', '-']);
            let unsafe_to_grow = match feature.trim_start_matches(['^', '-', '+']) {
                "none" | "clear" => true,
                "resize_inode" | "bigalloc" | "sparse_super2" | "journal_dev" => !is_off,
                "meta_bg" | "has_journal" => is_off,
                _ => false,
            };
            unsafe_to_grow.then_some("only the journalled meta_bg layout is safe to grow")
        }
        _ => None,
    }
}

fn refuse(option: &str, problem: &str) -> Error {
    Error::BadMkfsOption { option: option.chars().take(80).collect(), problem: problem.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_may_be_attached_or_quoted() {
        let options = MkfsOptions::parse(Filesystem::Ext4, " -F -i4096  -L 'my $(data)' ").unwrap();
        assert_eq!(options.0, [("-i", "4096".into()), ("-L", "my $(data)".into())]);
    }

    #[test]
    fn nothing_outside_the_volume_can_be_named() {
        let cases = [
            (Filesystem::Btrfs, "/dev/sda"),
            (Filesystem::Btrfs, "--rootdir /etc"),
            (Filesystem::Xfs, "-l logdev=sda"),
            (Filesystem::Xfs, "-d su=4k,name=sda"),
            (Filesystem::Xfs, "-p proto"),
            (Filesystem::Ext4, "-d /etc"),
            (Filesystem::Ext4, "-J device=LABEL=log"),
            (Filesystem::Ext4, "-O quota,^meta_bg"),
            (Filesystem::Ext4, "-b 1024"),
        ];
        for (filesystem, text) in cases {
            assert!(MkfsOptions::parse(filesystem, text).is_err(), "{text}");
        }
    }
}
