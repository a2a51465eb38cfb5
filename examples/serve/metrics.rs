//! The guard's totals as Prometheus metrics, read at each scrape.

use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::service::Service;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

struct Totals(Arc<Service>);

impl fmt::Debug for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.model.fmt(f)
    }
}

impl Collector for Totals {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut put = |name, help, metric: &dyn EncodeMetric| {
            metric.encode(encoder.encode_descriptor(name, help, None, metric.metric_type())?)
        };
        let stats = self.0.model.stats();
        for (name, help, count) in [
            ("scans", "Scans of the weights.", stats.scans),
            ("repaired", "Elements restored bit for bit.", stats.repaired),
            ("recurring", "Elements that failed again; retire that memory.", stats.recurring),
            ("unrecoverable", "Tiles that were beyond repair.", stats.unrecoverable),
            ("retired", "Moves out of stuck memory.", stats.retired),
        ] {
            put(name, help, &ConstCounter::new(count))?;
        }
        let [all, longest] = [stats.scan_time, stats.longest_scan_time].map(|t| t.as_secs_f64());
        let health = self.0.model.health().state as i64;
        put("health", "0 is ok, 1 degraded and 2 failed.", &ConstGauge::new(health))?;
        put("scan_seconds", "Time spent in scans.", &ConstCounter::new(all))?;
        put("longest_scan_seconds", "The longest scan.", &ConstGauge::new(longest))
    }
}

pub fn registry(service: Arc<Service>) -> Registry {
    let mut registry = Registry::with_prefix("bitmend");
    registry.register_collector(Box::new(Totals(service)));
    registry
}

pub fn encode(registry: &Registry) -> String {
    let mut body = String::new();
    text::encode(&mut body, registry).expect("a string takes all that is written");
    body
}
