//! Prometheus metrics. Each can be summed over coordinators: a pool's own figures are exported by
//! one coordinator of its team only, and the rest count just this coordinator's work.

use std::{fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge},
    registry::Registry,
};
use quotapool_proto::{GetStatusResponse, LimitStatus, PoolStatus, StoreState, TeamStatus};

use crate::{
    activity::{Activity, ByCaller},
    coordinator::Served,
    history::{Counts, OTHERS},
};

/// Bounds the `caller` label.
const CALLERS_PER_POOL: usize = 10;

type Figure<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const POOL_GAUGES: [Figure<PoolStatus>; 13] = [
    ("pool_oldest_wait_seconds", "How long the oldest waiter has waited", PoolStatus::oldest_wait_seconds),
    ("pool_token_limit", "Tokens allowed per window; 0 for no limit", |pool| pool.token_limit as f64),
    ("pool_request_limit", "Requests allowed per window; 0 for no limit", |pool| pool.request_limit as f64),
    ("pool_tokens_used", "Tokens in the last window", |pool| pool.tokens_used as f64),
    ("pool_requests_used", "Requests in the last window", |pool| pool.requests_used as f64),
    ("pool_tokens_held", "Output held for calls in flight", |pool| pool.tokens_held as f64),
    ("pool_tokens_protected", "Room kept back for high priority", |pool| pool.tokens_protected as f64),
    ("pool_outside_tokens", "Room left for traffic from outside", |pool| pool.outside_tokens as f64),
    ("pool_outside_requests", "Requests left for traffic from outside", |pool| pool.outside_requests as f64),
    ("pool_headroom_ratio", "The free share of the tightest limit", |pool| 1.0 - pool.fullness()),
    ("pool_in_flight", "Open reservations", |pool| pool.in_flight as f64),
    ("pool_paused_seconds", "What is left of a pause after a 429", |pool| pool.paused_seconds),
    ("pool_shadow", "1 in shadow mode", |pool| pool.shadow.into()),
];

#[rustfmt::skip]
const FURTHER_LIMIT_GAUGES: [Figure<LimitStatus>; 2] = [
    ("pool_further_limit", "A limit on input, on output, or for another period", |limit| limit.limit as f64),
    ("pool_further_limit_used", "What it counts in its last period", |limit| limit.used as f64),
];

#[rustfmt::skip]
const POOL_COUNTERS: [Figure<PoolStatus>; 10] = [
    ("pool_grants", "Grants", |pool| pool.grants_total as f64),
    ("pool_tokens", "Tokens charged to settled calls", |pool| pool.tokens_total as f64),
    ("pool_waits", "Grants that waited or, in shadow mode, would have", |pool| pool.waits_total as f64),
    ("pool_wait_seconds", "The time that they waited", |pool| pool.wait_seconds_total),
    ("pool_provider_refusals", "429s from the provider", |pool| pool.provider_refusals_total as f64),
    ("pool_provider_overloads", "503s and 529s from the provider", |pool| pool.provider_overloads_total as f64),
    ("pool_pauses", "Pauses after a 429", |pool| pool.pauses_total as f64),
    ("pool_expiries", "Leases that ran out", |pool| pool.expiries_total as f64),
    ("pool_unmeasured", "Calls settled without usage", |pool| pool.unmeasured_total as f64),
    ("pool_ignored_headers", "Responses with absent, stale or junk headers", |pool| pool.ignored_headers_total as f64),
];

#[rustfmt::skip]
const CALLER_COUNTERS: [Figure<Counts>; 4] = [
    ("caller_requests", "Served calls that were settled here", |counts| counts.requests as f64),
    ("caller_input_tokens", "Their input, cached tokens included", |counts| counts.input as f64),
    ("caller_cached_input_tokens", "The part of it that was read from the cache", |counts| counts.cached_input as f64),
    ("caller_output_tokens", "Their output", |counts| counts.output as f64),
];

#[rustfmt::skip]
const TEAM_GAUGES: [Figure<TeamStatus>; 6] = [
    ("team_throttled_callers", "Callers that an admin has throttled", |team| team.throttles.len() as f64),
    ("team_coordinators", "Coordinators in the membership", |team| team.coordinators.into()),
    ("team_silent_coordinators", "Those that stopped answering", |team| team.silent_coordinators.into()),
    ("team_settings_differ", "1 if their settings differ", |team| team.settings_differ.into()),
    ("team_background_limit", "Background submissions allowed per window", |team| team.background_limit as f64),
    ("team_background_used", "Background submissions in the last window", |team| team.background_used as f64),
];

#[rustfmt::skip]
const COORDINATOR_GAUGES: [Figure<TeamStatus>; 2] = [
    ("store_up", "0 while this coordinator serves without Redis", |team| (team.store() != StoreState::Outage).into()),
    ("leads", "1 if this coordinator exports the team's pool_ and team_ metrics", |team| team.leads.into()),
];

struct Scrape {
    status: GetStatusResponse,
    served: Arc<Served>,
}

impl fmt::Debug for Scrape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.status.fmt(out)
    }
}

pub(super) fn render(status: GetStatusResponse, served: Arc<Served>) -> String {
    let (mut registry, mut out) = (Registry::with_prefix("quotapool"), String::new());
    registry.register_collector(Box::new(Scrape { status, served }));
    text::encode(&mut out, &registry).expect("a string takes any text");
    out
}

fn series(
    family: &mut MetricEncoder,
    labels: &[(&str, &str)],
    metric: &impl EncodeMetric,
) -> fmt::Result {
    metric.encode(family.encode_family(&labels)?)
}

impl Collector for Scrape {
    fn encode(&self, mut out: DescriptorEncoder) -> fmt::Result {
        self.pools(&mut out)?;
        let led = Vec::from_iter(self.status.teams.iter().filter(|team| team.leads));
        let all = Vec::from_iter(&self.status.teams);
        for (figures, teams) in [(&TEAM_GAUGES[..], led), (&COORDINATOR_GAUGES, all)] {
            for (name, help, read) in figures {
                let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
                for team in &teams {
                    series(&mut family, &[("team", &team.team)], &ConstGauge::new(read(team)))?;
                }
            }
        }
        self.activity(&mut out)
    }
}

impl Scrape {
    fn pools(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let pools = || {
            self.status
                .pools
                .iter()
                .map(|pool| (pool, [("team", &*pool.team), ("model", &pool.model)]))
        };
        for (name, help, read) in POOL_GAUGES {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            pools().try_for_each(|(pool, labels)| {
                series(&mut family, &labels, &ConstGauge::new(read(pool)))
            })?;
        }
        for (name, help, read) in POOL_COUNTERS {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Counter)?;
            pools().try_for_each(|(pool, labels)| {
                series(&mut family, &labels, &ConstCounter::new(read(pool)))
            })?;
        }
        let mut family =
            out.encode_descriptor("pool_waiters", "Calls in the queue", None, MetricType::Gauge)?;
        for (pool, [team, model]) in pools() {
            for class in &pool.queue {
                let labels = [team, model, ("priority", class.priority().word())];
                series(&mut family, &labels, &ConstGauge::new(class.waiters as f64))?;
            }
        }
        for (name, help, read) in FURTHER_LIMIT_GAUGES {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (pool, [team, model]) in pools() {
                for limit in &pool.further_limits {
                    let period = limit.period_seconds.to_string();
                    let labels =
                        [team, model, ("measure", &limit.measure), ("period_seconds", &period)];
                    series(&mut family, &labels, &ConstGauge::new(read(limit)))?;
                }
            }
        }
        let help = "Tokens in the last window, for the largest callers";
        let mut family =
            out.encode_descriptor("pool_caller_tokens_used", help, None, MetricType::Gauge)?;
        for (pool, [team, model]) in pools() {
            for caller in pool.callers.iter().take(CALLERS_PER_POOL) {
                let labels = [team, model, ("caller", &caller.caller)];
                series(&mut family, &labels, &ConstGauge::new(caller.tokens_used as f64))?;
            }
        }
        Ok(())
    }

    fn activity(&self, out: &mut DescriptorEncoder) -> fmt::Result {
        let teams = || {
            let handles = self
                .status
                .teams
                .iter()
                .filter_map(|team| self.served.teams.get_key_value(&*team.team));
            handles.map(|(team, handle)| (("team", &**team), &*handle.activity))
        };
        let mut family = out.encode_descriptor(
            "operations",
            "Operations answered here",
            None,
            MetricType::Counter,
        )?;
        for (team, activity) in teams() {
            for (outcome, count) in Activity::OUTCOMES.iter().zip(&activity.outcomes) {
                series(&mut family, &[team, ("outcome", outcome)], count)?;
            }
        }
        let help = "Calls that gateways let through because their model has no pool";
        let mut family =
            out.encode_descriptor("unmetered_calls", help, None, MetricType::Counter)?;
        for (team, _) in teams() {
            for (model, count) in self.served.unmetered.get_team_counts(team.1) {
                series(&mut family, &[team, ("model", &model)], &ConstCounter::new(count))?;
            }
        }
        for (name, help, read) in CALLER_COUNTERS {
            let mut family = out.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (team, activity) in teams() {
                let ByCaller { named, others } = &*activity.by_caller();
                let named =
                    named.iter().map(|((model, caller), counts)| (&**model, &**caller, counts));
                for (model, caller, counts) in
                    named.chain((others.requests > 0).then_some((OTHERS, OTHERS, others)))
                {
                    series(
                        &mut family,
                        &[team, ("model", model), ("caller", caller)],
                        &ConstCounter::new(read(counts)),
                    )?;
                }
            }
        }
        let help = "Lines that were left out of the usage log, because the disk could not keep up";
        let mut family =
            out.encode_descriptor("usage_log_dropped", help, None, MetricType::Counter)?;
        teams()
            .try_for_each(|(team, activity)| series(&mut family, &[team], &activity.unlogged))?;
        let help = "From a reserve to its grant, here";
        let mut family =
            out.encode_descriptor("grant_wait_seconds", help, None, MetricType::Histogram)?;
        for (team, activity) in teams() {
            for (priority, waits) in Activity::PRIORITIES.iter().zip(&activity.waits) {
                series(&mut family, &[team, ("priority", priority.word())], waits)?;
            }
        }
        let help = "This coordinator's calls to the store";
        let mut family =
            out.encode_descriptor("store_call_seconds", help, None, MetricType::Histogram)?;
        teams().try_for_each(|(team, activity)| series(&mut family, &[team], &activity.store_calls))
    }
}
