//! Counts what happens in this process. What can be looked up is looked up when it is scraped.

use std::sync::LazyLock;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::new);

type Labels<const COUNT: usize> = [(&'static str, String); COUNT];

pub struct Metrics {
    pub calls: Family<Labels<2>, Histogram>,
    pub freezes: Histogram,
    pub moves: Family<Labels<1>, Counter>,
    pub received_bytes: Counter,
    pub fences: Family<Labels<1>, Counter>,
}

/// From a millisecond to a minute.
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 4.0, 9))
}

/// Counters that start at zero. Prometheus misses the first rise of one that appears with it.
fn counters(key: &'static str, values: &[&str]) -> Family<Labels<1>, Counter> {
    let family = Family::default();
    values.iter().for_each(|value| drop(family.get_or_create(&[(key, value.to_string())])));
    family
}

impl Metrics {
    fn new() -> Self {
        Self {
            calls: Family::new_with_constructor(seconds),
            freezes: seconds(),
            moves: counters("outcome", &["moved", "failed"]),
            received_bytes: Counter::default(),
            fences: counters("action", &["took_over", "shut_down"]),
        }
    }

    pub fn count_move(&self, has_moved: bool) {
        self.moves
            .get_or_create(&[("outcome", if has_moved { "moved" } else { "failed" }.into())])
            .inc();
    }

    pub fn count_fence(&self, action: &str) {
        self.fences.get_or_create(&[("action", action.into())]).inc();
    }

    pub fn register_in(&self, registry: &mut Registry) {
        registry.register("call_seconds", "How long calls took to answer", self.calls.clone());
        registry.register(
            "freeze_seconds",
            "How long volumes were frozen to be copied",
            self.freezes.clone(),
        );
        registry.register("moves", "Attempts to move a volume or snapshot", self.moves.clone());
        registry.register(
            "received_bytes",
            "Image data received from other nodes",
            self.received_bytes.clone(),
        );
        registry.register(
            "fences",
            "Shared volumes taken from a node that had not let go",
            self.fences.clone(),
        );
    }
}
