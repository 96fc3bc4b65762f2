//! The estimates of one pool that are saved to Redis. Each `rename` here and in their types is a stored name.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    AccountingHypothesis, Backoff, CONFIRMATION_WINDOWS, ReservedCapacity, caller_stats::HitRate,
    cross_traffic::Headroom, forecast::Forecast, send_delay::SendDelayEstimator,
    slow_ramp::SlowRamp, sources::FeedbackSources,
};
use crate::{CachedInput, CompletionAccounting, OutputCap, PoolSettings, Time, UNLIMITED};

/// The leader saves it periodically, for coordinators that start later.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct EstimatorState {
    pub changed_at: Time,
    /// That cached input counts.
    pub(crate) cached_input: AccountingHypothesis,
    /// That the output cap is charged on arrival.
    #[serde(rename = "cap")]
    pub(crate) output_cap: AccountingHypothesis,
    /// That all of a call's tokens count at its completion.
    #[serde(rename = "finish")]
    pub(crate) completion: AccountingHypothesis,
    /// That output counts at completion, and not as it is generated.
    pub(crate) late_output: AccountingHypothesis,
    /// That input counts on arrival as well. Only its cooldown is used, to stop bursts above the limit.
    pub(super) arrival: AccountingHypothesis,
    /// The last response that only counting at completion explains.
    pub(super) completion_evidence_at: Option<Time>,
    #[serde(rename = "lateness")]
    pub(crate) send_delay: SendDelayEstimator,
    pub(crate) forecast: Forecast,
    /// Of all callers' calls whose prefix was expected to be cached.
    pub(crate) warm_hit_rate: HitRate,
    #[serde(rename = "witnesses")]
    pub(crate) sources: FeedbackSources,
    pub(crate) headroom: Headroom,
    /// The tokens and the requests that the last headers counted beyond our own calls.
    #[serde(rename = "last_beyond_ours")]
    pub(super) last_excess: [f64; 2],
    #[serde(rename = "protection")]
    pub(crate) reserved_capacity: ReservedCapacity,
    #[serde(rename = "pause")]
    pub(crate) backoff: Backoff,
    pub(crate) slow_ramp: SlowRamp,
    pub(crate) totals: Totals,
}

/// Cumulative counts, for status and metrics.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Totals {
    pub grants: u64,
    pub waits: u64,
    #[serde(rename = "waited")]
    pub wait_time: Duration,
    pub provider_refusals: u64,
    pub provider_overloads: u64,
    pub pauses: u64,
    pub expiries: u64,
    pub ignored_headers: u64,
    pub unmeasured: u64,
    pub settled_tokens: u64,
}

/// Which hypotheses have an allowance above zero.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct RelaxedHypotheses {
    pub output_cap: bool,
    pub completion: bool,
    pub cached_input: bool,
}

impl EstimatorState {
    /// So many tokens of the open calls' output caps are not held.
    pub(crate) fn get_cap_allowance(&self, settings: &PoolSettings) -> f64 {
        let allowance = match settings.output_cap {
            OutputCap::Learn => {
                self.output_cap.get_allowance(settings.priors.output_cap_is_ignored)
            }
            OutputCap::Ignored => UNLIMITED,
            OutputCap::Held | OutputCap::Minimum | OutputCap::Kept => 0.0,
        };
        // Until output has been measured the caps are its only bound, unless a token bucket can absorb it.
        if settings.is_token_bucket || self.forecast.output.has_enough_samples() {
            allowance
        } else {
            0.0
        }
    }

    /// How far the completion total may exceed the limit.
    pub(crate) fn get_completion_allowance(&self, settings: &PoolSettings) -> f64 {
        match settings.completion_accounting {
            CompletionAccounting::Learn => {
                self.completion.get_allowance(settings.priors.counts_on_arrival)
            }
            CompletionAccounting::Ignored => UNLIMITED,
            CompletionAccounting::Counted => 0.0,
        }
    }

    /// So many cached tokens in a window are not counted.
    pub(crate) fn get_cached_input_allowance(&self, settings: &PoolSettings) -> f64 {
        match settings.cached_input {
            CachedInput::Learn => {
                self.cached_input.get_allowance(settings.priors.cached_input_is_free)
            }
            CachedInput::Free => UNLIMITED,
            CachedInput::Counted => 0.0,
        }
    }

    pub(crate) fn get_relaxed_hypotheses(&self, settings: &PoolSettings) -> RelaxedHypotheses {
        let priors = settings.priors;
        RelaxedHypotheses {
            output_cap: self.output_cap.get_allowance(priors.output_cap_is_ignored) > 0.0,
            completion: self.completion.get_allowance(priors.counts_on_arrival) > 0.0,
            cached_input: self.cached_input.get_allowance(priors.cached_input_is_free) > 0.0,
        }
    }

    /// Whether responses have shown that calls count at completion, and no 429 that they also count on arrival.
    pub(crate) fn is_completion_counting_confirmed(&self, now: Time, window: Duration) -> bool {
        self.completion_evidence_at.is_some_and(|time| now < time + CONFIRMATION_WINDOWS * window)
            && self.completion.is_likely()
            && !self.arrival.is_likely()
    }

    /// The fraction of its full rate that the pool may use.
    pub(crate) fn get_speed(&self, now: Time) -> f64 {
        self.backoff.get_speed(now).min(self.slow_ramp.get_speed(now))
    }

    /// Whether the provider has ever responded to a call for this model.
    pub(crate) fn has_any_response(&self) -> bool {
        self.forecast.output.sample_count > 0 || !self.sources.is_empty()
    }

    /// Whether the last headers counted more than our own calls.
    pub(crate) fn has_recent_excess(&self) -> bool {
        self.last_excess.iter().any(|excess| *excess > 0.0)
    }

    /// For cross traffic that turned out to be a peer's. Its 429s may have restored hypotheses too.
    pub(crate) fn forget_cross_traffic(&mut self) {
        self.sources.clear_cross_traffic();
        self.headroom = Headroom::default();
        self.completion_evidence_at = None;
        self.clear_cooldowns();
    }

    pub(super) fn clear_cooldowns(&mut self) {
        for hypothesis in [&mut self.output_cap, &mut self.completion, &mut self.late_output] {
            hypothesis.cooldown_requests = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A field that is renamed without its stored name would silently get its default value.
    #[test]
    fn a_stored_state_is_written_back_with_the_same_names_and_values() {
        let stored = include_str!("stored_state.json");
        let state: EstimatorState = serde_json::from_str(stored).unwrap();
        let parse = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
        assert_eq!(parse(&serde_json::to_string(&state).unwrap()), parse(stored));
    }
}
