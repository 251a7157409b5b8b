//! The flags that commands share.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use super::logging::LogFlags;
use crate::peer::DEFAULT_PEER_PORT;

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

    /// Where to serve Prometheus metrics, such as :9809 [default: nowhere]
    #[arg(long, env = "BOWLINE_METRICS_ADDRESS", value_name = "ADDR", value_parser = socket_address)]
    pub metrics_address: Option<SocketAddr>,

    #[command(flatten)]
    pub log: LogFlags,
}

#[derive(Args)]
pub struct ControllerFlags {
    /// A node's peer API; may be repeated
    #[arg(long = "peer", env = "BOWLINE_PEER", value_name = "ADDR", value_delimiter = ',', value_parser = peer_address)]
    pub peers: Vec<String>,

    /// In Kubernetes, let volumes follow their pods; this takes rights to label nodes and to watch
    /// pods
    #[arg(long, env = "BOWLINE_MOBILITY", conflicts_with = "peers", value_parser = BoolishValueParser::new())]
    pub mobility: bool,

    /// In Kubernetes, how often to look at every volume's health, for Events on its claim
    #[arg(long, env = "BOWLINE_HEALTH_INTERVAL", default_value = "1m", value_name = "TIME", value_parser = time)]
    pub health_interval: Duration,

    /// In Kubernetes, evict a pod whose filesystem has shut down, if something would replace it
    #[arg(long, env = "BOWLINE_EVICT_PODS", conflicts_with = "peers", value_parser = BoolishValueParser::new())]
    pub evict_pods: bool,
}

pub fn time(text: &str) -> Result<Duration, String> {
    const LIMITS: std::ops::RangeInclusive<Duration> =
        Duration::from_secs(1)..=Duration::from_secs(366 * 24 * 3600);
    if text.trim().ends_with('M') {
        return Err(format!("{text:?} could be minutes or months; write min or months"));
    }
    let time = humantime::parse_duration(&text.trim().to_lowercase())
        .ok()
        .filter(|time| LIMITS.contains(time));
    time.ok_or_else(|| {
        format!("{text:?} is not a time from a second to a year, such as 30s, 12h or 7d")
    })
}

impl EndpointFlag {
    pub fn socket_path(&self) -> Result<PathBuf, String> {
        let endpoint = self.endpoint.clone().or_else(|| std::env::var("CSI_ENDPOINT").ok());
        let endpoint = endpoint.as_deref().unwrap_or(DEFAULT_ENDPOINT).trim();
        let path = match endpoint.split_once(':') {
            Some((scheme, path)) if scheme.eq_ignore_ascii_case("unix") => {
                path.strip_prefix("//").unwrap_or(path)
            }
            Some((scheme, _)) if !scheme.contains('/') => "",
            _ => endpoint,
        };
        std::path::absolute(path)
            .map_err(|_| format!("--endpoint {endpoint:?} is no Unix socket; write unix:///PATH"))
    }
}

#[derive(Args)]
pub struct TlsFlags {
    /// The folder with this role's ca.crt, tls.crt and tls.key; they are read again for each
    /// connection
    #[arg(long, env = "BOWLINE_TLS_DIR", value_name = "DIR")]
    pub tls_dir: PathBuf,
}

/// Also takes an IPv6 address and port with no brackets, which is all that a pod's variables can
/// spell.
fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let split = || {
        let (host, port) = text.rsplit_once(':')?;
        let host = if host.is_empty() { "0.0.0.0" } else { host };
        Some(SocketAddr::new(host.parse().ok()?, port.parse().ok()?))
    };
    text.parse()
        .ok()
        .or_else(split)
        .ok_or_else(|| "write IP:PORT, or :PORT for every address".into())
}

pub fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let bare = |problem| {
        text.trim().parse().map(|ip| SocketAddr::new(ip, DEFAULT_PEER_PORT)).map_err(|_| problem)
    };
    socket_address(text).or_else(bare)
}

fn peer_address(text: &str) -> Result<String, String> {
    let text = text.trim();
    match (text.parse::<IpAddr>(), text.rsplit_once(':')) {
        (Ok(ip), _) => Ok(SocketAddr::new(ip, DEFAULT_PEER_PORT).to_string()),
        _ if text.is_empty() || text.contains(['/', ' ']) => {
            Err("write HOST or HOST:PORT, with no scheme".into())
        }
        (_, None) => Ok(format!("{text}:{DEFAULT_PEER_PORT}")),
        (_, Some((_, port))) => {
            port.parse::<u16>().map(|_| text.into()).map_err(|_| format!("{port:?} is not a port"))
        }
    }
}
