//! Mounts an NFSv4 export, with no helper program.

use std::fs::File;
use std::net::{IpAddr, ToSocketAddrs};
use std::path::Path;
use std::str::FromStr;

use nix::sched::{CloneFlags, setns};
use rustix::io::Errno;
use rustix::mount::{self as api, FsMountFlags, FsOpenFlags, MountAttrFlags};

use super::{Error, Mount, Result, kernel_log, mount_table};
use crate::os::Context;

#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    server: String,
    path: String,
    options: Vec<(String, Option<String>)>,
    /// The process in whose network the mount is made, and under whose host name. A mount keeps its
    /// network for life, so one made in a pod's would hang for ever once the pod had gone.
    host: Option<u32>,
}

impl FromStr for Export {
    type Err = String;

    /// `SERVER:/PATH`, which `?OPTION&OPTION` may follow.
    fn from_str(text: &str) -> Result<Self, String> {
        let (place, given) = text.trim().split_once('?').unwrap_or((text.trim(), ""));
        let Some((server, path)) = place
            .split_once(":/")
            .filter(|(server, path)| !server.is_empty() && !path.starts_with('/'))
        else {
            return Err(format!("{text:?} is no NFS export; write SERVER:/PATH"));
        };
        let mut options = Vec::new();
        for option in given.split(['&', ',']).map(str::trim).filter(|option| !option.is_empty()) {
            let (key, value) = option
                .split_once('=')
                .map_or((option, None), |(key, value)| (key, Some(value.trim())));
            match (key.trim().to_ascii_lowercase().as_str(), value) {
                ("soft" | "softerr", _) => {
                    return Err(format!(
                        "{option:?} drops writes when the server is slow; leave it out"
                    ));
                }
                ("vers" | "nfsvers", Some("4"))
                | ("noatime" | "relatime" | "defaults" | "_netdev", None) => {}
                ("vers" | "nfsvers", Some(version @ ("4.1" | "4.2"))) => {
                    options.push(("vers".into(), Some(version.into())))
                }
                ("vers" | "nfsvers", _) => {
                    return Err(format!(
                        "{option:?}: only NFS 4.1 and 4.2 are mounted by the driver"
                    ));
                }
                (key, value) => options.push((key.into(), value.map(Into::into))),
            }
        }
        Ok(Self { server: server.trim().into(), path: format!("/{path}"), options, host: None })
    }
}

impl Export {
    pub fn for_host(self, host: Option<u32>) -> Self {
        Self { host, ..self }
    }

    fn source(&self) -> String {
        format!("{}:{}", self.server, self.path)
    }

    /// This waits for as long as the server is silent.
    pub fn ensure_mounted(&self, point: &Path) -> Result<()> {
        let failed = |cause| Error::NfsRefused { export: self.source(), cause };
        // Looking at the mount point itself could hang.
        let parent = point.parent().unwrap_or(point);
        let parent = std::fs::create_dir_all(parent).and_then(|()| parent.canonicalize());
        let point = parent
            .doing(format_args!("create {point:?}"))?
            .join(point.file_name().unwrap_or_default());
        let mounted = mount_table::own()?.into_iter().rfind(|mount| mount.point == point);
        if mounted.as_ref().is_some_and(|mount| mount.source == Path::new(&self.source())) {
            return Ok(());
        }
        let mut addresses = (self.server.trim_matches(['[', ']']), 0)
            .to_socket_addrs()
            .map_err(|error| failed(error.to_string()))?;
        let address =
            addresses.next().ok_or_else(|| failed("the server has no address".into()))?.ip();
        if let Some(mount) = mounted {
            // Mounts of one export all show the name under which it was first mounted.
            let is_same = mount.source.to_string_lossy().ends_with(&format!(":{}", self.path))
                && mount.options.split(',').any(|option| option == format!("addr={address}"));
            return if is_same {
                Ok(())
            } else {
                Err(failed(format!("{:?} is mounted at {point:?}; unmount it", mount.source)))
            };
        }
        std::fs::create_dir_all(&point).doing(format_args!("create {point:?}"))?;
        // On a thread of its own, which the host's namespaces end with.
        let (mounted, ()) = crate::os::together(|| self.mount_as_host(address), || ());
        mounted?.map_err(failed)?.attach(&point)
    }

    /// The inner error is the kernel's reason for refusing.
    fn mount_as_host(&self, address: IpAddr) -> Result<Result<Mount, String>> {
        for path in self
            .host
            .iter()
            .flat_map(|pid| ["net", "uts"].map(|kind| format!("/proc/{pid}/ns/{kind}")))
        {
            File::open(&path)
                .and_then(|namespace| Ok(setns(namespace, CloneFlags::empty())?))
                .doing(format_args!("enter {path}"))?;
        }
        let attempt = |version: &str| {
            let context = File::from(
                api::fsopen("nfs4", FsOpenFlags::FSOPEN_CLOEXEC)
                    .doing("load the kernel's NFS client")?,
            );
            let ours = [
                ("source", self.source()),
                ("addr", address.to_string()),
                ("vers", version.into()),
            ];
            let ours = ours.iter().map(|(key, value)| (*key, Some(value.as_str())));
            let mut all = ours
                .chain(self.options.iter().map(|(key, value)| (key.as_str(), value.as_deref())));
            let set = all.try_for_each(|(key, value)| match value {
                Some(value) => api::fsconfig_set_string(&context, key, value),
                None => api::fsconfig_set_flag(&context, key),
            });
            let mounted = set.and_then(|()| api::fsconfig_create(&context));
            let mounted = mounted.and_then(|()| {
                api::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
            });
            Ok::<_, Error>(
                mounted
                    .map_err(|errno| (errno, kernel_log::messages(&context).collect::<Vec<_>>())),
            )
        };
        let mounted = match attempt("4.2")? {
            Err((Errno::PROTONOSUPPORT, _)) => attempt("4.1")?,
            mounted => mounted,
        };
        Ok(mounted
            .map(Mount)
            .map_err(|(errno, said)| [vec![errno.to_string()], said].concat().join("; ")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exports_are_read_as_people_write_them() {
        let export: Export = " [fd00::1]:/a b?NFSVERS=4.1&nconnect=4,noatime".parse().unwrap();
        assert_eq!(export.source(), "[fd00::1]:/a b");
        assert_eq!(
            export.options,
            [("vers".into(), Some("4.1".into())), ("nconnect".into(), Some("4".into()))]
        );
        for bad in ["nas", ":/a", "nfs://nas/a", "nas:/a?soft", "nas:/a?vers=3"] {
            assert!(bad.parse::<Export>().is_err(), "{bad}");
        }
    }
}
