//! Admission for large calls at a provider that counts at completion.
//!
//! Such a provider refuses a call if another completes, and fills the limit, while it is in transit. An even flow
//! needs a margin for that at all times. Calls that start together need it only once, when the previous burst
//! expires from the window, so the pool paces them much faster.
//!
//! The time between bursts is a window plus part of a call's duration, for example 66 s. A burst of the whole
//! limit then uses 91% of the quota, and one of 110% uses all of it. So a burst may exceed the limit, while the
//! long-run rate stays within it.

use super::PoolCapacity;
use crate::estimator::ESTIMATE_STEP;

/// The fraction of the limit by which a burst may exceed it.
pub(crate) const MAX_BURST_OVERSHOOT: f64 = 0.15;
/// A pool's calls are large if their mean, or their token-weighted mean, is above this fraction of its limit.
const LARGE_MEAN_SHARE: f64 = 0.01;
const LARGE_WEIGHTED_MEAN_SHARE: f64 = 0.03;
/// A burst starts with a margin for this many large calls to complete, up to a fraction of the limit.
const MARGIN_CALL_COUNT: f64 = 1.5;
const MAX_MARGIN_SHARE: f64 = 0.15;
/// A burst has this multiple of the usual rate, so that its short calls do not all complete while a large one
/// is being uploaded.
const BURST_SPEED: f64 = 15.0;
/// The pacer's credit in a burst, in windows.
const MAX_CREDIT_WINDOWS: f64 = 1.0 / 600.0;

impl PoolCapacity<'_> {
    /// High priority, cross traffic and late sends need an even flow.
    pub(super) fn is_in_burst_mode(&self) -> bool {
        let (limit, totals) = (self.limits.tokens, self.counter.totals);
        let has_large_calls = totals.tokens > LARGE_MEAN_SHARE * limit * totals.requests
            || self.estimates.forecast.get_weighted_mean_charge()
                > LARGE_WEIGHTED_MEAN_SHARE * limit;
        has_large_calls
            && self.counts_at_completion()
            && self.get_send_delay_margin() == 0.0
            && self.completion_allowance == 0.0
            && self.high_priority_peak.requests == 0.0
            && self.cross_traffic.tokens <= ESTIMATE_STEP * limit
    }

    pub(super) fn get_burst_speed(&self) -> f64 {
        if self.is_in_burst_mode() { BURST_SPEED } else { 1.0 }
    }

    /// The most credit that the pacer may have, if the pool is in burst mode.
    pub fn get_max_burst_credit(&self) -> Option<f64> {
        (self.is_backlogged && self.is_in_burst_mode())
            .then_some(MAX_CREDIT_WINDOWS * self.limits.tokens)
    }

    /// The margin on the completion total, for calls that complete while a burst is in transit.
    pub(super) fn compute_burst_margin(&self) -> f64 {
        if self.estimates.output_cap.is_likely() {
            // Charged caps explain the same 429s, and holding them already gives a margin.
            return 0.0;
        }
        let margin = MARGIN_CALL_COUNT * self.estimates.forecast.get_weighted_mean_charge();
        // With a backlog, short calls of the same burst may complete too. An empty pool needs no margin.
        let backlog = if self.is_backlogged { self.counter.totals.completed_tokens } else { 0.0 };
        margin
            .min(self.counter.in_flight.input + backlog)
            .min(MAX_MARGIN_SHARE * self.limits.tokens)
    }

    /// How far the arrival total may exceed the limit. It is what a token bucket at the limit's rate allows.
    pub(super) fn compute_burst_overshoot(&self) -> f64 {
        let (now, window) = (self.team.now, self.get_window());
        if !self.team.share.is_whole()
            || !self.estimates.is_completion_counting_confirmed(now, window)
        {
            return 0.0;
        }
        let deficit = self.token_bucket.compute_deficit(now, window, self.limits, self.counter);
        let max_overshoot = MAX_BURST_OVERSHOOT * self.limits.tokens;
        (max_overshoot + self.counter.totals.tokens - deficit.tokens).clamp(0.0, max_overshoot)
    }
}
