//! Detects changes of a pool's estimates, for the log.

use std::{fmt, time::Duration};

use crate::{Name, Resource, Time, capacity::PoolCapacity, estimator::RelaxedHypotheses};

/// Cross traffic varies with every response, so it is logged only when it changes by this fraction of a limit.
const MIN_CROSS_TRAFFIC_CHANGE: f64 = 0.05;

/// Amounts are for one window.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EstimateChange {
    HoldsCaps(bool),
    CountsAtCompletion(bool),
    CountsCachedInput(bool),
    Limit(Resource, f64),
    CrossTraffic { tokens: f64, requests: f64 },
    Paused(Duration),
    QuarantinedSources(usize),
}

impl fmt::Display for EstimateChange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::HoldsCaps(true) => {
                write!(out, "the provider may charge output caps, so they are held")
            }
            Self::HoldsCaps(false) => write!(out, "the provider seems not to charge output caps"),
            Self::CountsAtCompletion(true) => {
                write!(out, "the provider may count calls as they finish")
            }
            Self::CountsAtCompletion(false) => {
                write!(out, "the provider seems not to count calls as they finish")
            }
            Self::CountsCachedInput(true) => write!(out, "the provider may count cached input"),
            Self::CountsCachedInput(false) => {
                write!(out, "the provider seems not to count cached input")
            }
            Self::Limit(resource, amount) => {
                write!(out, "the limit is {amount} {}", resource.as_str().replace('_', " "))
            }
            Self::CrossTraffic { tokens, requests } => {
                write!(
                    out,
                    "outside traffic is estimated at {tokens} tokens and {requests} requests a window"
                )
            }
            Self::Paused(time) => write!(out, "after a 429, the pool is paused for {time:.1?}"),
            Self::QuarantinedSources(count) => {
                write!(
                    out,
                    "quarantined_sources={count}: their responses are not confirmed by another key or caller"
                )
            }
        }
    }
}

/// The last logged value of each estimate.
#[derive(Default)]
pub(super) struct ChangeDetector {
    /// Absent until the first comparison, since a prior is not a change.
    hypotheses: Option<RelaxedHypotheses>,
    /// By resource, the configured limit less the one in force.
    limit_reductions: [f64; 4],
    /// Tokens and requests.
    cross_traffic: [f64; 2],
    paused_until: Time,
    quarantined_count: usize,
    /// Each has the caller that caused it.
    changes: Vec<(EstimateChange, Option<Name>)>,
}

impl ChangeDetector {
    pub fn take_changes(&mut self) -> impl Iterator<Item = (EstimateChange, Option<Name>)> {
        self.changes.drain(..)
    }

    pub fn detect_changes(&mut self, capacity: &PoolCapacity, cause: Option<&Name>) {
        let PoolCapacity { team, settings, estimates, limits, cross_traffic, .. } = *capacity;
        let mut report_if = |has_changed: bool, change| {
            self.changes.extend(has_changed.then(|| (change, cause.cloned())));
        };
        let relaxed = estimates.get_relaxed_hypotheses(settings);
        let previous = self.hypotheses.replace(relaxed).unwrap_or(relaxed);
        report_if(
            relaxed.output_cap != previous.output_cap,
            EstimateChange::HoldsCaps(!relaxed.output_cap),
        );
        report_if(
            relaxed.completion != previous.completion,
            EstimateChange::CountsAtCompletion(!relaxed.completion),
        );
        report_if(
            relaxed.cached_input != previous.cached_input,
            EstimateChange::CountsCachedInput(!relaxed.cached_input),
        );

        let configured_limits = team.settings.select_limits(&settings.limits, team.settings.window);
        for (resource, reduction) in Resource::ALL.into_iter().zip(&mut self.limit_reductions) {
            let limit = limits.get(resource);
            report_if(
                update_value(reduction, configured_limits.get(resource) - limit),
                EstimateChange::Limit(resource, limit),
            );
        }

        let (tokens, requests) = (cross_traffic.tokens, cross_traffic.requests);
        let [last_tokens, last_requests] = self.cross_traffic;
        let relative_change = ((tokens - last_tokens) / limits.tokens)
            .abs()
            .max(((requests - last_requests) / limits.requests).abs());
        let is_significant =
            relative_change >= MIN_CROSS_TRAFFIC_CHANGE || tokens + requests == 0.0;
        report_if(
            is_significant && update_value(&mut self.cross_traffic, [tokens, requests]),
            EstimateChange::CrossTraffic { tokens, requests },
        );

        let pause = estimates.backoff.get_remaining(team.now);
        let is_significant = self.paused_until.abs_diff(estimates.backoff.ends_at) > pause / 2;
        let has_changed =
            is_significant && update_value(&mut self.paused_until, estimates.backoff.ends_at);
        report_if(has_changed && !pause.is_zero(), EstimateChange::Paused(pause));

        let count = capacity.aggregate.quarantined_sources.len();
        report_if(
            update_value(&mut self.quarantined_count, count),
            EstimateChange::QuarantinedSources(count),
        );
    }
}

/// Returns whether `stored` changed.
fn update_value<T: Copy + PartialEq>(stored: &mut T, value: T) -> bool {
    std::mem::replace(stored, value) != value
}
