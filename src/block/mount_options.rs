//! Mount options as mount(8) takes them, sorted into what the mount and the filesystem each get.

use std::sync::LazyLock;

use rustix::mount::MountAttrFlags as Attr;

use super::{Error, Result};

/// The kernel's limit for one key or value.
const LONGEST: usize = 255;

#[derive(Clone, Debug)]
pub struct MountOptions {
    pub(super) set: Attr,
    pub(super) clear: Attr,
    /// Options for the filesystem itself, as key and optional value.
    pub(super) filesystem: Vec<(String, Option<String>)>,
}

impl Default for MountOptions {
    fn default() -> Self {
        Self { set: Attr::empty(), clear: Attr::empty(), filesystem: Vec::new() }
    }
}

impl MountOptions {
    /// Each entry may hold several options, split at commas outside double quotes. Later ones win.
    pub fn parse(entries: &[String]) -> Result<Self> {
        let mut options = Self::default();
        for entry in entries {
            let mut quoted = false;
            let at_comma = |character| {
                quoted ^= character == '"';
                character == ',' && !quoted
            };
            for option in entry.split(at_comma).map(str::trim).filter(|option| !option.is_empty()) {
                options.add(option).map_err(|problem| Error::BadMountOption {
                    option: option.chars().take(LONGEST).collect(),
                    problem: problem.into(),
                })?;
            }
        }
        Ok(options)
    }

    pub fn is_read_only(&self) -> bool {
        self.set.contains(Attr::MOUNT_ATTR_RDONLY)
    }

    /// Whether any is for the filesystem to judge.
    pub fn has_filesystem_options(&self) -> bool {
        !self.filesystem.is_empty()
    }

    /// Whether xfs and ext4 would both take them all.
    pub fn suit_any_filesystem(&self) -> bool {
        const COMMON: [&str; 14] = [
            "async",
            "context",
            "defcontext",
            "dirsync",
            "discard",
            "fscontext",
            "grpid",
            "grpquota",
            "lazytime",
            "nodiscard",
            "nolazytime",
            "rootcontext",
            "sync",
            "usrquota",
        ];
        self.filesystem.iter().all(|(key, _)| COMMON.contains(&key.as_str()))
    }

    pub fn ask_to_journal_data(&self) -> bool {
        let last = self.filesystem.iter().rfind(|(key, _)| key == "data");
        last.is_some_and(|(_, value)| value.as_deref() == Some("journal"))
    }

    pub fn force_read_only(&mut self) {
        self.turn(Attr::MOUNT_ATTR_RDONLY, true);
    }

    fn add(&mut self, option: &str) -> Result<(), &'static str> {
        let (key, value) =
            option.split_once('=').map_or((option, None), |(key, value)| (key, Some(value.trim())));
        let key = key.trim().to_ascii_lowercase();
        if option.matches('"').count() % 2 == 1 {
            return Err("its quote is never closed");
        }
        if key.len() > LONGEST
            || value.is_some_and(|value| value.len() > LONGEST)
            || option.contains('\0')
        {
            return Err("the kernel takes at most 255 bytes, and no NUL");
        }
        match (key.as_str(), value) {
            ("ro" | "rw", None) => self.turn(Attr::MOUNT_ATTR_RDONLY, key == "ro"),
            ("nosuid" | "suid", None) => self.turn(Attr::MOUNT_ATTR_NOSUID, key == "nosuid"),
            ("nodev" | "dev", None) => self.turn(Attr::MOUNT_ATTR_NODEV, key == "nodev"),
            ("noexec" | "exec", None) => self.turn(Attr::MOUNT_ATTR_NOEXEC, key == "noexec"),
            ("nodiratime" | "diratime", None) => {
                self.turn(Attr::MOUNT_ATTR_NODIRATIME, key == "nodiratime")
            }
            ("nosymfollow" | "symfollow", None) => {
                self.turn(Attr::MOUNT_ATTR_NOSYMFOLLOW, key == "nosymfollow")
            }
            ("noatime", None) => self.access_times(Attr::MOUNT_ATTR_NOATIME),
            ("strictatime", None) => self.access_times(Attr::MOUNT_ATTR_STRICTATIME),
            ("relatime" | "atime", None) => self.access_times(Attr::MOUNT_ATTR_RELATIME),
            ("owner" | "group", None) => {
                self.turn(Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_NODEV, true)
            }
            ("user" | "users", None) => {
                self.turn(
                    Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_NODEV | Attr::MOUNT_ATTR_NOEXEC,
                    true,
                );
            }
            // These speak to mount(8) or systemd, or restate a default.
            ("defaults" | "auto" | "noauto" | "nofail" | "_netdev" | "nouser" | "comment", _) => {}
            (
                "silent" | "loud" | "iversion" | "noiversion" | "norelatime" | "nostrictatime",
                None,
            ) => {}
            (key, _) if key.starts_with("x-") => {}
            ("source" | "device" | "logdev" | "rtdev" | "journal_dev" | "journal_path", _) => {
                return Err("a volume cannot use another device");
            }
            ("subvol" | "subvolid", _) => return Err("a volume is always mounted whole"),
            ("bind" | "rbind" | "move" | "remount" | "loop", _) => {
                return Err("the driver decides how to mount");
            }
            // mount(8) does the same: without SELinux a label means nothing, and the kernel would
            // refuse it.
            ("context" | "fscontext" | "defcontext" | "rootcontext", Some(_)) if !*HAS_SELINUX => {
                tracing::warn!(option, "this kernel runs no SELinux, so the label is not applied");
            }
            _ => self.filesystem.push((key, value.map(|value| value.replace('"', "")))),
        }
        Ok(())
    }

    fn turn(&mut self, flags: Attr, on: bool) {
        self.set.set(flags, on);
        self.clear.set(flags, !on);
    }

    /// The three modes share one field, which has to be cleared whole.
    fn access_times(&mut self, mode: Attr) {
        self.turn(Attr::MOUNT_ATTR__ATIME, false);
        self.set.insert(mode);
    }
}

/// Until a policy is loaded every process is labelled `kernel`, and labels are refused.
static HAS_SELINUX: LazyLock<bool> = LazyLock::new(|| {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    cfg!(test)
        || (read("/proc/filesystems").contains("selinuxfs")
            && read("/proc/self/attr/current").contains(':'))
});

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(entries: &[&str]) -> Result<MountOptions> {
        MountOptions::parse(&entries.iter().map(ToString::to_string).collect::<Vec<_>>())
    }

    #[test]
    fn a_quoted_label_keeps_its_commas() {
        let options =
            parse(&[r#"noatime, context="system_u:object_r:container_file_t:s0:c1,c2",Discard"#])
                .unwrap();
        let label = Some("system_u:object_r:container_file_t:s0:c1,c2".into());
        assert_eq!(options.filesystem, [("context".into(), label), ("discard".into(), None)]);
        assert_eq!(options.set, Attr::MOUNT_ATTR_NOATIME);
    }

    #[test]
    fn the_last_word_wins() {
        let options = parse(&["ro,noatime", "users", "rw,exec,strictatime"]).unwrap();
        assert_eq!(
            options.set,
            Attr::MOUNT_ATTR_NOSUID | Attr::MOUNT_ATTR_NODEV | Attr::MOUNT_ATTR_STRICTATIME
        );
    }

    #[test]
    fn options_that_reach_outside_are_refused() {
        for option in ["logdev=/dev/sda", "SOURCE=/dev/sda", "bind", "context=\"open"] {
            assert!(matches!(parse(&[option]), Err(Error::BadMountOption { .. })), "{option}");
        }
    }
}
