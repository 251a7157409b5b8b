//! Runs a filesystem's own repair tool, which may throw away what it cannot make sense of.

use serde::{Deserialize, Serialize};

use super::tool::{BTRFS, E2FSCK, Tool, XFS_REPAIR};
use super::{Disk, Filesystem, Mount, MountOptions, Result, ext4, xfs};

/// xfs_repair starts hundreds of threads for each allocation group of an xfs that has very many,
/// unless prefetching is off.
const MOST_GROUPS_TO_PREFETCH: u64 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Clean,
    Repaired,
    StillDamaged,
}

/// Returns the verdict, and what the tools said.
pub fn repair(filesystem: Filesystem, device: &Disk) -> Result<(Verdict, String)> {
    // The tools take a log that is not replayed for damage. Only one that cannot be replayed is
    // given up.
    let mount = || Mount::new(filesystem, device, &MountOptions::default()).ok();
    let is_ext4 = filesystem == Filesystem::Ext4;
    let is_replayed =
        mount().inspect(|mount| _ = is_ext4.then(|| ext4::make_lost_and_found(mount))).is_some();
    let (tool, check, mend): (Tool, &[&str], &[&str]) = match filesystem {
        Filesystem::Xfs => (XFS_REPAIR, &["-n"], if is_replayed { &[] } else { &["-L"] }),
        Filesystem::Ext4 => (E2FSCK, &["-fy", "-Enodiscard"], &["-fy", "-Enodiscard"]),
        Filesystem::Btrfs => (BTRFS, &["check", "--readonly"], &["check", "--repair", "--force"]),
    };
    let path = device.to_string();
    let mut transcript = String::new();
    let size = device.size()?;
    let has_many_groups = filesystem == Filesystem::Xfs
        && xfs::group_size(device.file())?
            .is_none_or(|group| size / group > MOST_GROUPS_TO_PREFETCH);
    let bounds: &[&str] = if has_many_groups { &["-P"] } else { &[] };
    let mut passes = |options: &[&str]| {
        let output = tool.output(&[options, bounds, &[&path]].concat())?;
        transcript += &output.text;
        // One that was killed has left its work half done.
        if output.status.code().is_none() {
            Err(tool.failure(output))
        } else {
            Ok(output.status.success())
        }
    };
    let was_clean = passes(check)? && is_replayed;
    let is_clean = was_clean || passes(mend).and_then(|_| passes(check))?;
    let verdict = match mount().filter(|_| is_clean) {
        None => Verdict::StillDamaged,
        Some(mount) => {
            is_ext4.then(|| ext4::remove_lost_and_found(&mount, true)).transpose()?;
            if was_clean { Verdict::Clean } else { Verdict::Repaired }
        }
    };
    Ok((verdict, transcript))
}
