//! Serves `/metrics`: what the process has counted, and how its pools, volumes and certificates are
//! now.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http::{Request, Response, StatusCode, header};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;

use super::Outcome;
use crate::metrics::METRICS;
use crate::node::{Entry, Node, PoolEntry, Scope, Survey};
use crate::os::Context;
use crate::peer::Tls;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// A name, its help, and how to read it.
type Series<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

const POOL_GAUGES: [Series<PoolEntry>; 6] = [
    ("pool_up", "Whether the pool is in reach", |pool| Some(pool.space.is_some().into())),
    ("pool_size_bytes", "The size of its filesystem", |pool| Some(pool.space?.size)),
    ("pool_used_bytes", "What is used of its filesystem", |pool| Some(pool.space?.used)),
    ("pool_reserved_bytes", "What is set aside for thick volumes", |pool| {
        Some(pool.space?.reserved)
    }),
    ("pool_thin_promised_bytes", "The sizes of its thin volumes", |pool| {
        Some(pool.space?.thin_promised)
    }),
    ("pool_room_bytes", "What a new thick volume could have", |pool| Some(pool.space?.room)),
];

const VOLUME_GAUGES: [Series<Entry>; 3] = [
    ("volume_size_bytes", "The volume's size", |volume| Some(volume.size)),
    ("volume_allocated_bytes", "What its image takes in the pool", |volume| Some(volume.allocated)),
    ("volume_used_bytes", "What its filesystem has in use", |volume| volume.used),
];

const VOLUME_COUNTERS: [Series<Entry>; 6] = [
    ("volume_reads", "Reads from its device", |volume| Some(volume.io?.reads)),
    ("volume_writes", "Writes to its device", |volume| Some(volume.io?.writes)),
    ("volume_read_bytes", "Bytes read", |volume| Some(volume.io?.read_bytes)),
    ("volume_written_bytes", "Bytes written", |volume| Some(volume.io?.written_bytes)),
    ("volume_read_seconds", "Time spent in reads", |volume| Some(volume.io?.read_millis)),
    ("volume_write_seconds", "Time spent in writes", |volume| Some(volume.io?.write_millis)),
];

#[derive(Clone)]
pub struct Scraped {
    pub node: Option<Arc<Node>>,
    pub tls: Option<Arc<Tls>>,
}

impl Scraped {
    /// Goes on for as long as the process lives.
    pub async fn serve_on(self, address: Option<SocketAddr>) -> Outcome {
        let Some(address) = address else { return Ok(()) };
        let listener =
            TcpListener::bind(address).await.doing(format_args!("listen on {address}"))?;
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        tokio::spawn(async move {
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                };
                let scraped = self.clone();
                let service =
                    hyper::service::service_fn(move |request| scraped.clone().answer(request));
                let mut server = http1::Builder::new();
                tokio::spawn(
                    server.timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(())
    }

    async fn answer<B>(self, request: Request<B>) -> Result<Response<String>, Infallible> {
        let mut response = Response::new(String::new());
        if request.uri().path() != "/metrics" {
            *response.status_mut() = StatusCode::NOT_FOUND;
            return Ok(response);
        }
        let survey = match &self.node {
            Some(node) => node.survey(Scope::Volumes, &[]).await,
            None => Survey::default(),
        };
        let mut registry = Registry::with_prefix("bowline");
        METRICS.register_in(&mut registry);
        registry.register_collector(Box::new(Present {
            survey,
            expiry: self.tls.and_then(|tls| tls.expiry()),
        }));
        text::encode(response.body_mut(), &registry).expect("a string takes all that is written");
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, header::HeaderValue::from_static(OPEN_METRICS));
        Ok(response)
    }
}

#[derive(Debug)]
struct Present {
    survey: Survey,
    expiry: Option<SystemTime>,
}

type Labels = Vec<(&'static str, String)>;

fn of_pool(pool: &PoolEntry) -> Labels {
    vec![("node", pool.node.clone()), ("pool", pool.name.clone())]
}

/// The claim's are named as kubelet names them, so that series can be joined.
fn of_volume(volume: &Entry) -> Labels {
    let [node, namespace, claim] = [&volume.node, &volume.namespace, &volume.claim]
        .map(|text| text.clone().unwrap_or_default());
    let own = [("volume", volume.id.to_string()), ("node", node), ("pool", volume.pool.clone())];
    own.into_iter().chain([("namespace", namespace), ("persistentvolumeclaim", claim)]).collect()
}

fn encode<M: EncodeMetric>(
    encoder: &mut DescriptorEncoder,
    (name, help, kind): (&str, &str, MetricType),
    mut samples: impl Iterator<Item = (Labels, M)>,
) -> std::fmt::Result {
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    samples.try_for_each(|(labels, sample)| sample.encode(family.encode_family(&labels)?))
}

impl Collector for Present {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Survey { pools, images, .. } = &self.survey;
        let out = &mut encoder;
        for (name, help, read) in POOL_GAUGES {
            let samples =
                pools.iter().filter_map(|pool| Some((of_pool(pool), ConstGauge::new(read(pool)?))));
            encode(out, (name, help, MetricType::Gauge), samples)?;
        }
        for (name, help, read) in VOLUME_GAUGES {
            let samples = images
                .iter()
                .filter_map(|volume| Some((of_volume(volume), ConstGauge::new(read(volume)?))));
            encode(out, (name, help, MetricType::Gauge), samples)?;
        }
        for (name, help, read) in VOLUME_COUNTERS {
            let unit = if name.ends_with("seconds") { 1000.0 } else { 1.0 };
            let sample =
                |volume| Some((of_volume(volume), ConstCounter::new(read(volume)? as f64 / unit)));
            encode(out, (name, help, MetricType::Counter), images.iter().filter_map(sample))?;
        }
        let ailing_pools: Vec<_> =
            pools.iter().map(|pool| (of_pool(pool), &pool.condition)).collect();
        let ailing_volumes =
            images.iter().map(|volume| (of_volume(volume), &volume.condition)).collect();
        for (name, all) in [("pool_unhealthy", ailing_pools), ("volume_unhealthy", ailing_volumes)]
        {
            let samples = all.into_iter().map(|(mut labels, condition)| {
                labels.push((
                    "reason",
                    condition
                        .as_ref()
                        .map(|condition| condition.reason.clone())
                        .unwrap_or_default(),
                ));
                (labels, ConstGauge::new(u64::from(condition.is_some())))
            });
            encode(
                out,
                (name, "Whether something is wrong with it, and the reason", MetricType::Gauge),
                samples,
            )?;
        }
        let Some(expiry) =
            self.expiry.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok())
        else {
            return Ok(());
        };
        let name = "certificate_expiry_timestamp_seconds";
        let help = "When this role's certificate or its CA runs out";
        ConstGauge::new(expiry.as_secs()).encode(out.encode_descriptor(
            name,
            help,
            None,
            MetricType::Gauge,
        )?)
    }
}
