//! The process's Prometheus metrics. Label values are `&'static str`, so no object's name can become one, but a
//! cluster's in `controller::cluster_gauges`.

use std::sync::LazyLock;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

pub(crate) type Label = (&'static str, &'static str);
type Labels = Vec<Label>;

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(|| Mutex::new(Registry::with_prefix("capkv")));

/// In the OpenMetrics format.
pub(crate) fn text() -> Result<String, std::fmt::Error> {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &REGISTRY.lock()).map(|()| text)
}

pub(crate) fn registered<M: Metric + Clone>(name: &str, help: &str, metric: M) -> M {
    REGISTRY.lock().register(name, help, metric.clone());
    metric
}

pub struct Counters(Family<Labels, Counter>);

impl Counters {
    pub fn new(name: &str, help: &str) -> Self {
        Self(registered(name, help, Family::default()))
    }

    pub fn add(&self, labels: &[Label], count: u64) {
        self.0.get_or_create(&labels.into()).inc_by(count);
    }
}

pub struct Durations(Family<Labels, Histogram>);

impl Durations {
    /// From a millisecond to a minute.
    pub fn short(name: &str, help: &str) -> Self {
        Self(registered(
            name,
            help,
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9))),
        ))
    }

    /// From a second to an hour.
    pub fn long(name: &str, help: &str) -> Self {
        Self(registered(
            name,
            help,
            Family::new_with_constructor(|| Histogram::new(exponential_buckets(1.0, 2.0, 13))),
        ))
    }

    pub fn observe(&self, labels: &[Label], duration: Duration) {
        self.0
            .get_or_create(&labels.into())
            .observe(duration.as_secs_f64());
    }
}

/// Gauges of how many things are in some state.
pub struct Gauges(Family<Labels, Gauge>);

impl Gauges {
    pub fn new(name: &str, help: &str) -> Self {
        Self(registered(name, help, Family::default()))
    }

    pub fn count(&self, labels: &[Label]) -> GaugeGuard {
        let gauge = self.0.get_or_create(&labels.into()).clone();
        gauge.inc();
        GaugeGuard(gauge)
    }

    /// Exports the series, though nothing is counted in it yet.
    pub fn declare(&self, labels: &[Label]) {
        drop(self.count(labels));
    }
}

/// Counts as one until it is dropped.
pub struct GaugeGuard(Gauge);

impl Drop for GaugeGuard {
    fn drop(&mut self) {
        self.0.dec();
    }
}

#[deprecated(note = "renamed to Gauges")]
pub type Census = Gauges;
#[deprecated(note = "renamed to GaugeGuard")]
pub type Counted = GaugeGuard;
