//! The gateway's own Prometheus metrics. No label comes from a caller, so all are bounded.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use axum::response::Response;
use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};
use quotapool_client::{
    SettlementCounts,
    http::{ATTEMPTS, ERROR, QUEUED_MS},
};

const SECONDS_BOUNDS: [f64; 9] = [0.01, 0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0];

pub(crate) struct Metrics {
    registry: Registry,
    responses: Family<[(&'static str, String); 3], Counter>,
    retries: Counter,
    in_flight: Gauge,
    pending_settlements: Gauge,
    dropped_settlements: Counter,
    queued: Histogram,
    until_response: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("quotapool_gateway");
        let (responses, retries, in_flight): (Family<_, _>, Counter, Gauge) = Default::default();
        let [queued, until_response] = [(); 2].map(|()| Histogram::new(SECONDS_BOUNDS));
        registry.register(
            "responses",
            "By upstream and status, with the code of the gateway's own refusals",
            responses.clone(),
        );
        registry.register("retries", "Attempts after a call's first", retries.clone());
        registry.register("in_flight", "Requests that are waiting or running", in_flight.clone());
        registry.register(
            "queued_seconds",
            "How long metered calls waited for room",
            queued.clone(),
        );
        registry.register(
            "response_seconds",
            "From a request to the head of its response",
            until_response.clone(),
        );
        let (pending_settlements, dropped_settlements): (Gauge, Counter) = Default::default();
        registry.register(
            "pending_settlements",
            "Commits and cancels that no coordinator has answered yet",
            pending_settlements.clone(),
        );
        registry.register(
            "dropped_settlements",
            "Commits and cancels that were lost",
            dropped_settlements.clone(),
        );
        Self {
            registry,
            responses,
            retries,
            in_flight,
            pending_settlements,
            dropped_settlements,
            queued,
            until_response,
        }
    }

    pub fn count(&self, upstream: &str, response: &Response, took: Duration) {
        let header = |name| response.headers().get(name)?.to_str().ok();
        let number = |name| header(name)?.parse::<u64>().ok();
        let (status, error) = (response.status(), header(ERROR).unwrap_or_default());
        let labels = [("upstream", upstream), ("status", status.as_str()), ("error", error)];
        self.responses.get_or_create(&labels.map(|(name, value)| (name, value.to_owned()))).inc();
        self.retries.inc_by(number(ATTEMPTS).unwrap_or(0).saturating_sub(1));
        number(QUEUED_MS).inspect(|queued_ms| self.queued.observe(*queued_ms as f64 / 1e3));
        self.until_response.observe(took.as_secs_f64());
    }

    pub fn render(&self, in_flight: usize, settlements: &SettlementCounts) -> String {
        self.pending_settlements.set(settlements.get_pending() as i64);
        self.dropped_settlements.inner().store(settlements.get_dropped(), Relaxed);
        self.in_flight.set(in_flight as i64);
        let mut out = String::new();
        text::encode(&mut out, &self.registry).expect("a string takes any text");
        out
    }
}
