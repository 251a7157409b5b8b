//! The flags that commands share.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use super::Outcome;
use super::logging::LogFlags;
use crate::choice::choose;
use crate::cluster::DEFAULT_PEER_PORT;
use crate::pool::{self, Reserve};
use crate::quantity::{Bytes, MIB};
use crate::volume;

const DEFAULT_ENDPOINT: &str = "unix:///run/bowline/csi.sock";
const DEFAULT_RESERVE: Reserve = Reserve::Bytes(256 * MIB);

#[derive(Args)]
pub struct ServerFlags {
    /// The CSI socket; CSI_ENDPOINT sets it too [default: unix:///run/bowline/csi.sock]
    #[arg(long, env = "BOWLINE_ENDPOINT")]
    endpoint: Option<String>,

    /// With false, nodes attach volumes as they stage them; give controller and nodes the same
    #[arg(long, env = "BOWLINE_ATTACH", default_value = "true", value_name = "BOOL")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub attach: bool,

    #[command(flatten)]
    pub log: LogFlags,
}

impl ServerFlags {
    pub fn socket_path(&self) -> Result<PathBuf, String> {
        let endpoint = self.endpoint.clone().or_else(|| std::env::var("CSI_ENDPOINT").ok());
        let endpoint = endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim();
        let path = match endpoint.split_once(':') {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => path.strip_prefix("//").unwrap_or(path),
            Some((scheme, _)) if !scheme.contains('/') => "",
            _ => endpoint,
        };
        std::path::absolute(path).map_err(|_| format!("--endpoint {endpoint:?} is no Unix socket; write unix:///PATH"))
    }
}

#[derive(Args)]
pub struct NodeFlags {
    /// This node's name [default: the host name]
    #[arg(long, env = "BOWLINE_NODE_ID")]
    node_id: Option<String>,

    /// A directory to keep volumes in; may be repeated
    #[arg(long = "pool", env = "BOWLINE_POOL", value_name = "NAME=DIR", value_parser = pool_flag)]
    #[arg(default_value = "default=/var/lib/bowline")]
    pools: Vec<PoolList>,

    /// Space that volumes leave free, as bytes or a percentage, in one pool or all; may be repeated [default: 256Mi]
    #[arg(long, env = "BOWLINE_RESERVE", value_name = "[NAME=]SIZE", value_delimiter = ',', value_parser = reserve_flag)]
    reserve: Vec<(Option<String>, Reserve)>,

    /// A pool whose directory must be the top of a mounted filesystem; may be repeated
    #[arg(long, env = "BOWLINE_REQUIRE_MOUNT", value_name = "NAME", value_delimiter = ',', value_parser = pool_name)]
    require_mount: Vec<String>,

    /// How many times the space that thin volumes could really have may be promised to them
    #[arg(long, env = "BOWLINE_OVERCOMMIT", default_value = "10", value_name = "RATIO", value_parser = ratio)]
    overcommit: f64,

    /// How many volumes may be attached to this node at once
    #[arg(long, env = "BOWLINE_MAX_VOLUMES", default_value = "1024", value_name = "COUNT")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=7000))]
    max_volumes: u16,

    /// The most that this node sends to others in a second, such as 100Mi; 0 is no limit
    #[arg(long, env = "BOWLINE_TRANSFER_LIMIT", default_value = "0", value_name = "SIZE")]
    transfer_limit: Bytes,
}

#[derive(Clone)]
struct PoolList(Vec<(String, PathBuf)>);

impl NodeFlags {
    pub fn settings(&self, server: &ServerFlags) -> Outcome<volume::Settings> {
        let transfer_limit = Some(self.transfer_limit.0).filter(|limit| *limit > 0);
        let (max_volumes, attach_on_stage) = (self.max_volumes.into(), !server.attach);
        Ok(volume::Settings {
            node_id: self.node_id()?,
            pools: self.pool_settings()?,
            max_volumes,
            attach_on_stage,
            transfer_limit,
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
        let mut pools: Vec<pool::Settings> = Vec::new();
        for (name, path) in self.pools.iter().flat_map(|list| list.0.clone()) {
            if pools.iter().any(|pool| pool.name == name) {
                return Err(format!("--pool names {name:?} twice").into());
            }
            let reserve_for = |scope: Option<&String>| self.reserve.iter().rfind(|(pool, _)| pool.as_ref() == scope);
            let reserve = reserve_for(Some(&name)).or(reserve_for(None)).map_or(DEFAULT_RESERVE, |found| found.1);
            let require_mount = self.require_mount.contains(&name);
            pools.push(pool::Settings { name, path, reserve, overcommit: self.overcommit, require_mount });
        }
        let known: Vec<_> = pools.iter().map(|pool| (pool.name.as_str(), ())).collect();
        for name in self.reserve.iter().filter_map(|(name, _)| name.as_ref()).chain(&self.require_mount) {
            choose("pool", name, &known)?;
        }
        Ok(pools)
    }
}

fn pool_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    if is_plain && (1..=63).contains(&name.len()) {
        return Ok(name);
    }
    Err(format!("{text:?} is no pool name: use up to 63 letters, digits, dots, dashes and underscores"))
}

/// A comma starts another pool only before `NAME=`, so that a directory's name may hold one.
fn pool_flag(text: &str) -> Result<PoolList, String> {
    let mut entries: Vec<(String, String)> = Vec::new();
    for piece in text.split(',') {
        match (piece.split_once('=').map(|(name, path)| (pool_name(name), path)), entries.last_mut()) {
            (Some((Ok(name), path)), _) => entries.push((name, path.into())),
            (_, Some((_, path))) => *path = format!("{path},{piece}"),
            (Some((Err(problem), _)), None) => return Err(problem),
            (None, None) => return Err(format!("write NAME=DIR, such as default={piece}")),
        }
    }
    let absolute = |(name, path): (String, String)| match std::path::absolute(path.trim()) {
        Ok(path) if path.components().any(|part| part.as_os_str() == "~") => Err("write \"~\" out in full".into()),
        Ok(path) => Ok((name, path)),
        Err(_) => Err(format!("pool {name:?} needs a directory")),
    };
    entries.into_iter().map(absolute).collect::<Result<_, _>>().map(PoolList)
}

fn reserve_flag(text: &str) -> Result<(Option<String>, Reserve), String> {
    match text.split_once('=') {
        Some((name, size)) => Ok((Some(pool_name(name)?), size.parse()?)),
        None => Ok((None, text.parse()?)),
    }
}

fn ratio(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|ratio| (1.0..=1e6).contains(ratio)).ok_or("write a number from 1 to 1000000")
}

#[derive(Args)]
pub struct TlsFlags {
    /// The folder with this role's ca.crt, tls.crt and tls.key; they are read again for each connection
    #[arg(long, env = "BOWLINE_TLS_DIR", value_name = "DIR")]
    pub tls_dir: PathBuf,
}

/// Also takes an IPv6 address and port with no brackets, which is all that a pod's variables can spell.
pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let split = || {
        let (host, port) = text.rsplit_once(':')?;
        let host = if host.is_empty() { "0.0.0.0" } else { host };
        Some(SocketAddr::new(host.parse().ok()?, port.parse().ok()?))
    };
    let bare = || text.parse().ok().map(|ip| SocketAddr::new(ip, DEFAULT_PEER_PORT));
    text.parse()
        .ok()
        .or_else(split)
        .or_else(bare)
        .ok_or_else(|| format!("write IP:PORT, such as 0.0.0.0:{DEFAULT_PEER_PORT}"))
}

pub fn peer_address(text: &str) -> Result<String, String> {
    let text = text.trim();
    match (text.parse::<IpAddr>(), text.rsplit_once(':')) {
        (Ok(ip), _) => Ok(SocketAddr::new(ip, DEFAULT_PEER_PORT).to_string()),
        _ if text.is_empty() || text.contains(['/', ' ']) => Err("write HOST or HOST:PORT, with no scheme".into()),
        (_, None) => Ok(format!("{text}:{DEFAULT_PEER_PORT}")),
        (_, Some((_, port))) => port.parse::<u16>().map(|_| text.into()).map_err(|_| format!("{port:?} is not a port")),
    }
}
