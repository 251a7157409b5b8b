//! Says who is keeping a device busy. This reads all of /proc, so it serves error messages only.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::Path;

use super::{LoopNumber, mount_table};

const MOST_NAMED: usize = 6;

pub fn describe(device: LoopNumber) -> String {
    let mut users = BTreeSet::new();
    let own = device.mapping();
    for holder in children(&device.sysfs("holders"))
        .filter(|holder| holder.file_name().to_str() != own.as_deref())
    {
        let name = fs::read_to_string(holder.path().join("dm/name")).unwrap_or_default();
        users.insert(
            format!("the device {} {}", holder.file_name().display(), name).trim_end().to_owned(),
        );
    }
    for upper in LoopNumber::all().unwrap_or_default() {
        if upper
            .attribute("loop/backing_file")
            .is_some_and(|path| is_node_of(Path::new(&path), device))
        {
            users.insert(format!("{upper}, which is stacked on it"));
        }
    }

    let mut namespaces = HashSet::new();
    for process in children(Path::new("/proc")) {
        let Some(pid) = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok())
        else {
            continue;
        };
        let process = process.path();
        let command = fs::read_to_string(process.join("comm")).unwrap_or_default();
        let who = format!("process {pid} ({})", command.trim_end().escape_debug());
        if fs::read_link(process.join("ns/mnt")).is_ok_and(|namespace| namespaces.insert(namespace))
        {
            for mount in mount_table::read(&process).unwrap_or_default() {
                if mount.loop_device() == Some(device) && !mount.is_device_node() {
                    users.insert(format!("a mount at {:?} in the namespace of {who}", mount.point));
                }
            }
        }
        let is_device =
            |fd: fs::DirEntry| fs::read_link(fd.path()).is_ok_and(|to| is_node_of(&to, device));
        if children(&process.join("fd")).any(is_device) {
            users.insert(format!("{who}, which has it open"));
        }
    }

    if users.is_empty() {
        return "something that this process cannot see, such as a lazily unmounted filesystem or a \
            process in another PID namespace"
            .into();
    }
    users.into_iter().take(MOST_NAMED).collect::<Vec<_>>().join("; ")
}

pub(super) fn children(directory: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}

/// Judges by the path alone: a `stat` of other programs' files could hang on their dead mounts.
fn is_node_of(path: &Path, device: LoopNumber) -> bool {
    let is_device =
        |name: &str| path.starts_with("/dev") && LoopNumber::beneath(name) == Some(device);
    path.file_name().and_then(|name| name.to_str()).is_some_and(is_device)
}
