//! Makes filesystems that Linux 5.14 can mount, whatever the installed mkfs would turn on by
//! itself.

use std::fs::File;
use std::sync::OnceLock;

use super::tool::{self, Tool};
use super::{Disk, Filesystem, MkfsOptions, Result};
use crate::os::Context;
use crate::quantity::{GIB, MIB};

const EXT4_FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,large_file,huge_file,dir_nlink,extra_isize,metadata_csum,64bit,meta_bg";

/// A flag, a setting for it, and the first version that knows the setting; older ones refuse it.
type Pinned<'a> = (&'a str, &'a str, (u32, u32));

#[derive(Clone, Copy)]
pub enum Target<'a> {
    /// One that reads as zeros throughout. It is quicker than a device, where zeroing means
    /// writing.
    Image(&'a File),
    Device {
        device: &'a Disk,
        is_zeroed: bool,
    },
}

pub fn format(
    filesystem: Filesystem,
    target: Target,
    sector_size: u32,
    options: &MkfsOptions,
) -> Result<()> {
    let (path, size, is_zeroed) = match target {
        Target::Image(image) => {
            (tool::path_of(image), image.metadata().doing("inspect the image")?.len(), true)
        }
        Target::Device { device, is_zeroed } => (device.to_string(), device.size()?, is_zeroed),
    };
    let mut arguments = arguments(
        filesystem,
        version(filesystem)?,
        Shape { size, sector_size, is_zeroed },
        options,
    );
    arguments.push(path);
    program(filesystem).run(&arguments.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Fails, naming the package to install, if this node cannot make `filesystem`.
pub fn check_installed(filesystem: Filesystem) -> Result<()> {
    version(filesystem).map(drop)
}

fn program(filesystem: Filesystem) -> Tool {
    match filesystem {
        Filesystem::Xfs => tool::MKFS_XFS,
        Filesystem::Ext4 => tool::MKFS_EXT4,
        Filesystem::Btrfs => tool::MKFS_BTRFS,
    }
}

fn version(filesystem: Filesystem) -> Result<(u32, u32)> {
    static VERSIONS: [OnceLock<(u32, u32)>; 3] = [const { OnceLock::new() }; 3];
    let known = &VERSIONS[filesystem as usize];
    match known.get() {
        Some(version) => Ok(*version),
        None => program(filesystem).version().map(|version| *known.get_or_init(|| version)),
    }
}

/// What mkfs is about to write to.
#[derive(Clone, Copy)]
struct Shape {
    size: u64,
    sector_size: u32,
    is_zeroed: bool,
}

/// As many as plain mkfs.ext4 gives: one for each 4 KiB of a small filesystem, and for each 16 KiB
/// of a large one. Growth adds as many for every 128 MiB as the first had, which is the reason for
/// the least number.
fn ext4_inodes(size: u64) -> u64 {
    (size / 4096).clamp(8192, 131_072).max(size / 16384)
}

/// In MiB. mkfs.ext4's own choice rises in steps. This one rises evenly, so that a larger volume
/// never holds less.
fn ext4_journal_size(size: u64) -> u64 {
    if size <= 2 * GIB { (size / (32 * MIB)).max(4) } else { (size / (128 * MIB)).clamp(64, 1024) }
}

fn arguments(
    filesystem: Filesystem,
    version: (u32, u32),
    shape: Shape,
    options: &MkfsOptions,
) -> Vec<String> {
    let Shape { size, sector_size, is_zeroed } = shape;
    let sector = format!("size={sector_size}");
    let bytes_for_inode = format!("-i{}", size / ext4_inodes(size));
    let journal_size = format!("size={}", ext4_journal_size(size));
    // On zeros, mkfs.ext4 can skip the journal and the inode tables.
    let [journal, tables] = ["lazy_journal_init", "assume_storage_prezeroed"]
        .map(|key| format!("{key}={}", u8::from(is_zeroed)));
    let (switches, pinned): (&[&str], &[Pinned]) = match filesystem {
        Filesystem::Xfs => (
            &["-q", "-f", "-K"],
            &[
                ("-s", &sector, (0, 0)),
                ("-m", "bigtime=1", (5, 10)),
                ("-m", "inobtcount=1", (5, 10)),
                ("-m", "rmapbt=0", (0, 0)),
                ("-i", "nrext64=0", (5, 19)),
                ("-i", "exchange=0", (6, 10)),
                ("-n", "parent=0", (6, 10)),
                ("-m", "metadir=0", (6, 13)),
            ],
        ),
        Filesystem::Ext4 => (
            &["-q", "-F", "-b4096", "-I256", &bytes_for_inode, "-m0"],
            &[
                ("-J", &journal_size, (0, 0)),
                ("-O", EXT4_FEATURES, (0, 0)),
                ("-E", "nodiscard", (0, 0)),
                ("-E", "lazy_itable_init=1", (0, 0)),
                ("-E", &journal, (0, 0)),
                ("-E", &tables, (1, 47)),
            ],
        ),
        // The sector is by default the page size, and one of 64 KiB does not mount where pages are
        // smaller.
        Filesystem::Btrfs => {
            (&["-q", "-f", "-K", "-s4096"], &[("-O", "^block-group-tree", (6, 3))])
        }
    };

    // Some programs refuse a repeated setting and others keep only a flag's last use, so each flag
    // is passed once, and a setting of the user's replaces ours.
    let key = |setting: &str| {
        setting.trim_start_matches('^').split('=').next().unwrap_or_default().to_owned()
    };
    let ours = pinned.iter().filter(|(flag, setting, since)| {
        version >= *since && !options.settings(flag).any(|theirs| key(theirs) == key(setting))
    });
    let theirs = options.0.iter().map(|(flag, value)| (*flag, value.as_str()));
    let mut merged: Vec<(&str, String)> = Vec::new();
    for (flag, setting) in ours.map(|(flag, setting, _)| (*flag, *setting)).chain(theirs) {
        match merged.iter_mut().find(|(known, _)| *known == flag) {
            Some((_, value)) => *value = format!("{value},{setting}"),
            None => merged.push((flag, setting.into())),
        }
    }
    let merged = merged.into_iter().flat_map(|(flag, value)| [flag.into(), value]);
    switches.iter().map(ToString::to_string).chain(merged).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape { size: GIB, sector_size: 512, is_zeroed: true };

    #[test]
    fn the_sector_of_a_btrfs_does_not_depend_on_the_page_size() {
        assert!(
            arguments(Filesystem::Btrfs, (6, 2), SHAPE, &MkfsOptions::default())
                .contains(&"-s4096".into())
        );
    }

    #[test]
    fn newer_features_are_turned_off_only_where_mkfs_knows_them() {
        let xfs =
            |version| arguments(Filesystem::Xfs, version, SHAPE, &MkfsOptions::default()).join(" ");
        assert!(!xfs((5, 13)).contains("nrext64"));
        assert!(xfs((6, 18)).ends_with("rmapbt=0,metadir=0 -i nrext64=0,exchange=0 -n parent=0"));
    }

    #[test]
    fn the_users_setting_replaces_ours() {
        let options = MkfsOptions::parse(Filesystem::Xfs, "-m bigtime=0").unwrap();
        let line = arguments(Filesystem::Xfs, (6, 1), SHAPE, &options).join(" ");
        assert_eq!(line, "-q -f -K -s size=512 -m inobtcount=1,rmapbt=0,bigtime=0 -i nrext64=0");
    }
}
