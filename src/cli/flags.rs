//! The flags that commands share.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use super::logging::LogFlags;
use crate::cluster::DEFAULT_PEER_PORT;

const DEFAULT_ENDPOINT: &str = "unix:///run/bowline/csi.sock";

#[derive(Args)]
pub struct EndpointFlag {
    /// The CSI socket; CSI_ENDPOINT sets it too [default: unix:///run/bowline/csi.sock]
    #[arg(long, env = "BOWLINE_ENDPOINT")]
    endpoint: Option<String>,
}

#[derive(Args)]
pub struct ServerFlags {
    #[command(flatten)]
    pub endpoint: EndpointFlag,

    /// With false, nodes attach volumes as they stage them; give controller and nodes the same
    #[arg(long, env = "BOWLINE_ATTACH", default_value = "true", value_name = "BOOL")]
    #[arg(action = ArgAction::Set, value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub attach: bool,

    #[command(flatten)]
    pub log: LogFlags,
}

impl EndpointFlag {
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
