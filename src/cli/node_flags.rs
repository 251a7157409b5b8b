//! The flags that describe a node and its pools.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{Outcome, ServerFlags};
use crate::block::PodCgroup;
use crate::block::nfs::Export;
use crate::choice::choose;
use crate::kubernetes::LONGEST_SHARED_NAME;
use crate::node;
use crate::pool::{self, HostFolder, Overcommit, Reserve, Sharing};
use crate::quantity::{Bytes, MIB};

const DEFAULT_RESERVE: Reserve = Reserve::Bytes(256 * MIB);

#[derive(Args)]
pub struct NodeFlags {
    /// This node's name [default: the host name]
    #[arg(long, env = "BOWLINE_NODE_ID")]
    node_id: Option<String>,

    /// A directory to keep volumes in; may be repeated [default, with no shared pool either:
    /// default=/var/lib/bowline]
    #[arg(long = "pool", env = "BOWLINE_POOL", value_name = "NAME=DIR", value_parser = pool_flag)]
    pools: Vec<Named<PathBuf>>,

    /// A directory that other nodes have too, on NFS, CephFS or GlusterFS; may be repeated
    #[arg(long = "shared-pool", env = "BOWLINE_SHARED_POOL", value_name = "NAME=DIR", value_parser = pool_flag)]
    shared_pools: Vec<Named<PathBuf>>,

    /// An export for the driver to mount at a shared pool's directory; may be repeated
    #[arg(long, env = "BOWLINE_NFS", value_name = "NAME=SERVER:/PATH[?OPTION&…]", value_parser = nfs_flag)]
    nfs: Vec<Named<Export>>,

    /// Where the host has a pool's directory, so that a disk that is missing there is noticed; may
    /// be repeated
    #[arg(long, env = "BOWLINE_HOST_DIR", value_name = "NAME=DIR", value_parser = pool_flag, requires = "host_pid")]
    host_dir: Vec<Named<PathBuf>>,

    /// A process of the host, if the driver is in a container; exports are mounted in its network,
    /// and so outlive that
    #[arg(long, env = "BOWLINE_HOST_PID", value_name = "PID")]
    host_pid: Option<u32>,

    /// Space that volumes leave free, as bytes or a percentage, in one pool or all; may be repeated
    /// [default: 256Mi]
    #[arg(long, env = "BOWLINE_RESERVE", value_name = "[NAME=]SIZE", value_delimiter = ',', value_parser = for_pool(str::parse::<Reserve>))]
    reserve: Vec<(Option<String>, Reserve)>,

    /// Keep deleted volumes for so long, such as 7d, in one pool or all; may be repeated [default:
    /// not at all]
    #[arg(long, env = "BOWLINE_KEEP_DELETED", value_name = "[NAME=]TIME", value_delimiter = ',')]
    #[arg(value_parser = for_pool(super::flags::time))]
    keep_deleted: Vec<(Option<String>, Duration)>,

    /// A pool whose directory must be the top of a mounted filesystem; may be repeated
    #[arg(long, env = "BOWLINE_REQUIRE_MOUNT", value_name = "NAME", value_delimiter = ',', value_parser = pool_name)]
    require_mount: Vec<String>,

    /// How many times the space that thin volumes could really have may be promised to them, in one
    /// pool or in all that are on ext4 or xfs; may be repeated [default: 10 on those, and 1 on any
    /// other]
    #[arg(long, env = "BOWLINE_OVERCOMMIT", value_name = "[NAME=]RATIO", value_delimiter = ',')]
    #[arg(value_parser = for_pool(ratio))]
    overcommit: Vec<(Option<String>, f64)>,

    /// How many volumes may be attached to this node at once
    #[arg(long, env = "BOWLINE_MAX_VOLUMES", default_value = "1024", value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=7000))]
    max_volumes: u16,

    /// The most that this node sends to others in a second, such as 100Mi; 0 is no limit
    #[arg(long, env = "BOWLINE_TRANSFER_LIMIT", default_value = "0", value_name = "SIZE")]
    transfer_limit: Bytes,

    /// How many volumes may be moving to this node at once; others wait
    #[arg(long, env = "BOWLINE_MAX_MOVES", default_value = "2", value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=32))]
    max_moves: u8,

    /// The cgroup that holds all pods, for I/O limits; of several, the first that exists
    #[arg(long, env = "BOWLINE_POD_CGROUP", value_name = "DIR", value_delimiter = ',')]
    #[arg(default_value = "/sys/fs/cgroup/kubepods.slice,/sys/fs/cgroup/kubepods")]
    pod_cgroup: Vec<PathBuf>,
}

/// What one use of a flag gives, by pool name.
#[derive(Clone)]
struct Named<T>(Vec<(String, T)>);

fn entries<T: Clone>(flags: &[Named<T>]) -> impl Iterator<Item = (String, T)> {
    flags.iter().flat_map(|flag| flag.0.clone())
}

impl NodeFlags {
    pub fn settings(&self, server: &ServerFlags) -> Outcome<node::Settings> {
        let transfer_limit = Some(self.transfer_limit.0).filter(|limit| *limit > 0);
        let max_volumes = self.max_volumes.into();
        let attach_on_stage = !server.attach;
        Ok(node::Settings {
            node_id: self.node_id()?,
            pools: self.pool_settings()?,
            max_volumes,
            attach_on_stage,
            transfer_limit,
            max_moves: self.max_moves.into(),
            pods: PodCgroup(self.pod_cgroup.clone()),
            scratch: server.endpoint.socket_path()?.with_file_name(""),
        })
    }

    pub fn node_id(&self) -> Outcome<String> {
        let node_id = match &self.node_id {
            Some(given) => given.trim().to_owned(),
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        if !(1..=256).contains(&node_id.len()) || node_id.contains(char::is_control) {
            return Err("--node-id must be 1 to 256 bytes of text".into());
        }
        Ok(node_id)
    }

    pub fn pool_settings(&self) -> Outcome<Vec<pool::Settings>> {
        let mut pools = Vec::<pool::Settings>::new();
        let node = self.node_id()?;
        let sharing = |name: &str| {
            let export = entries(&self.nfs)
                .find(|(pool, _)| pool == name)
                .map(|(_, export)| export.for_host(self.host_pid));
            Some(Sharing { node: node.clone(), export })
        };
        let mut places: Vec<_> =
            entries(&self.pools).map(|(name, path)| (None, name, path)).collect();
        places.extend(entries(&self.shared_pools).map(|(name, path)| (sharing(&name), name, path)));
        if places.is_empty() {
            places.push((None, "default".into(), "/var/lib/bowline".into()));
        }
        for (sharing, name, path) in places {
            if pools.iter().any(|pool| pool.name == name) {
                return Err(
                    format!("--pool names {name:?} twice, or --shared-pool does too").into()
                );
            }
            if sharing.is_some()
                && (name.len() > LONGEST_SHARED_NAME || name.ends_with(['-', '_', '.']))
            {
                return Err(format!(
                    "{name:?} becomes part of a label, so it must end in a letter or digit and \
                     have at most {LONGEST_SHARED_NAME}"
                )
                .into());
            }
            let reserve = setting_of(&name, &self.reserve).unwrap_or(DEFAULT_RESERVE);
            let keeps_deleted = setting_of(&name, &self.keep_deleted);
            let require_mount = self.require_mount.contains(&name);
            let is_named = self.overcommit.iter().any(|(pool, _)| pool.as_ref() == Some(&name));
            let scope = if is_named { Overcommit::Always } else { Overcommit::WhereSafe };
            let overcommit = setting_of(&name, &self.overcommit).map(scope).unwrap_or_default();
            let host_path = entries(&self.host_dir).find(|(pool, _)| *pool == name);
            let on_host =
                self.host_pid.zip(host_path).map(|(pid, (_, path))| HostFolder { pid, path });
            pools.push(pool::Settings {
                on_host,
                name,
                path,
                reserve,
                overcommit,
                require_mount,
                keeps_deleted,
                sharing,
            });
        }
        let known: Vec<_> = pools.iter().map(|pool| (pool.name.as_str(), ())).collect();
        let scopes = self
            .reserve
            .iter()
            .map(|(name, _)| name)
            .chain(self.keep_deleted.iter().map(|(name, _)| name));
        let scopes = scopes.chain(self.overcommit.iter().map(|(name, _)| name));
        let on_host: Vec<_> = entries(&self.host_dir).map(|(name, _)| name).collect();
        for name in scopes.flatten().chain(&self.require_mount).chain(&on_host) {
            choose("pool", name, &known)?;
        }
        let shared: Vec<_> = pools
            .iter()
            .filter(|pool| pool.sharing.is_some())
            .map(|pool| (pool.name.as_str(), ()))
            .collect();
        entries(&self.nfs).try_for_each(|(name, _)| choose("shared pool", &name, &shared))?;
        Ok(pools)
    }
}

fn pool_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && (1..=63).contains(&name.len()) {
        return Ok(name);
    }
    Err(format!(
        "{text:?} is no pool name: use up to 63 letters, digits, dots, dashes and underscores"
    ))
}

/// A comma starts another pool only before `NAME=`, so that a directory's name may hold one.
fn by_name(text: &str) -> Result<Vec<(String, String)>, String> {
    let mut entries: Vec<(String, String)> = Vec::new();
    for piece in text.split(',') {
        match (
            piece.split_once('=').map(|(name, path)| (pool_name(name), path)),
            entries.last_mut(),
        ) {
            (Some((Ok(name), path)), _) => entries.push((name, path.into())),
            (_, Some((_, path))) => *path = format!("{path},{piece}"),
            (Some((Err(problem), _)), None) => return Err(problem),
            (None, None) => return Err(format!("write NAME=DIR, such as default={piece}")),
        }
    }
    Ok(entries)
}

fn nfs_flag(text: &str) -> Result<Named<Export>, String> {
    by_name(text)?
        .into_iter()
        .map(|(name, export)| Ok((name, export.parse()?)))
        .collect::<Result<_, _>>()
        .map(Named)
}

fn pool_flag(text: &str) -> Result<Named<PathBuf>, String> {
    let absolute = |(name, path): (String, String)| match std::path::absolute(path.trim()) {
        Ok(path) if path.components().any(|part| part.as_os_str() == "~") => {
            Err("write \"~\" out in full".into())
        }
        Ok(path) => Ok((name, path)),
        Err(_) => Err(format!("pool {name:?} needs a directory")),
    };
    by_name(text)?.into_iter().map(absolute).collect::<Result<_, _>>().map(Named)
}

/// Reads `NAME=VALUE` for one pool, or `VALUE` for all.
fn for_pool<T>(
    value: fn(&str) -> Result<T, String>,
) -> impl Fn(&str) -> Result<(Option<String>, T), String> + Clone {
    move |text| match text.split_once('=') {
        Some((name, text)) => Ok((Some(pool_name(name)?), value(text)?)),
        None => Ok((None, value(text)?)),
    }
}

/// What is given last for the pool or, failing that, for all.
fn setting_of<T: Copy>(pool: &str, given: &[(Option<String>, T)]) -> Option<T> {
    let last_for = |scope: Option<&str>| given.iter().rfind(|(name, _)| name.as_deref() == scope);
    last_for(Some(pool)).or(last_for(None)).map(|(_, value)| *value)
}

fn ratio(text: &str) -> Result<f64, String> {
    let ratio = text.trim().parse().ok().filter(|ratio| (1.0..=1e6).contains(ratio));
    ratio.ok_or_else(|| "write a number from 1 to 1000000".into())
}
