//! A way that the provider might count, which gives a higher token total than the baseline does.
//!
//! At first a pool keeps that total within the limit. Each call that the provider accepts near the limit then
//! raises the **allowance** by which the total may exceed it: by the remainder in the call's headers, or without
//! headers by the present excess and a step. A 429 while the total is over the limit resets the allowance and starts
//! a cooldown. Headers that correlate with the hypothesis also reset it, so a provider with accurate headers is seldom probed.
//!
//! For example, the limit is 4M, and open calls have 4M of output caps and 60,000 tokens of input. A response
//! counts 60,000. The caps may now exceed the limit by about 4M, which doubles the calls in flight.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CONFIRMATION_WINDOWS, ESTIMATE_STEP, SENDS_PER_REFUSAL};
use crate::{Time, UNLIMITED};

const MAX_COOLDOWN_REQUESTS: u32 = 50 * SENDS_PER_REFUSAL;
/// The correlation score is an exponential moving average over about so many responses.
const SCORE_SAMPLE_COUNT: f64 = 8.0;
const STRONG_SCORE: f64 = 0.5;
/// A count matches the baseline if it is this many times nearer to it than to the hypothesis's total.
const BASELINE_MATCH_FACTOR: f64 = 8.0;
/// Cross traffic can raise a count to near the hypothesis's total by chance, so that match must be closer.
const HYPOTHESIS_MATCH_FACTOR: f64 = 32.0;
/// An accepted call is evidence against a hypothesis only if its total exceeds the limit by this fraction.
const OVERSHOOT_TOLERANCE: f64 = 0.05;
const REFUTED_WINDOWS: u32 = 5;

/// Our token totals just after a call was granted.
#[derive(Clone, Copy)]
pub(super) struct TokenTotals {
    pub baseline: f64,
    pub hypothetical: f64,
    /// The call's own part of `hypothetical`, which its headers may omit.
    pub own_call: f64,
}

/// What an accepted call is compared with.
#[derive(Clone, Copy)]
pub(super) struct TestContext {
    pub now: Time,
    pub window: Duration,
    pub limit: f64,
    /// The limit less cross traffic.
    pub available: f64,
    /// A token bucket can accept more than its limit in each of several windows.
    pub is_token_bucket: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct AccountingHypothesis {
    /// How far the hypothetical total may exceed the limit.
    allowance: f64,
    /// So many more calls must be accepted before `allowance` grows.
    #[serde(rename = "owed")]
    pub cooldown_requests: u32,
    /// Every call that was accepted since this time had the hypothetical total over the limit.
    over_since: Option<Time>,
    /// Until this time it explains no 429.
    refuted_until: Time,
    /// The last count less the baseline, and less the hypothetical total.
    #[serde(rename = "last_gaps")]
    last_residuals: Option<[f64; 2]>,
    /// From 1, if recent counts have moved with the hypothetical total, to -1, if with the baseline.
    #[serde(rename = "support")]
    correlation_score: f64,
    /// A 429 or the headers have supported it, which overrides a prior that rejects it.
    was_restored: bool,
    /// When `cooldown_requests` is cleared, if a single 429 has restored it.
    cooldown_ends_at: Option<Time>,
    last_explained_at: Time,
}

impl AccountingHypothesis {
    pub fn get_allowance(&self, is_rejected_by_prior: bool) -> f64 {
        if is_rejected_by_prior && !self.was_restored { UNLIMITED } else { self.allowance }
    }

    /// Whether recent headers or accepted calls are evidence against it.
    pub fn has_counterevidence(&self) -> bool {
        self.allowance > 0.0 || self.correlation_score < 0.0
    }

    /// Whether recent 429s or headers support it.
    pub fn is_likely(&self) -> bool {
        self.cooldown_requests > 0 || self.correlation_score > 1.0 / SCORE_SAMPLE_COUNT
    }

    /// `count` is from the accepted call's headers, if they count a sliding window.
    pub(super) fn on_accepted(
        &mut self,
        context: TestContext,
        totals: TokenTotals,
        count: Option<f64>,
    ) {
        let vote = count.map_or(0.0, |count| self.compute_vote(count, totals));
        self.record_vote(context.now, Some(vote));
        if self.is_likely() {
            return;
        }
        let excess = totals.hypothetical - context.available;
        let step = ESTIMATE_STEP * context.limit;
        let increment = match count {
            Some(count) => context.limit - count - totals.own_call - step,
            None => excess.max(0.0) + totals.own_call + step,
        };
        let min_allowance =
            self.allowance + if self.correlation_score < -STRONG_SCORE { step } else { 0.0 };
        self.allowance = min_allowance.max(excess + increment).min(UNLIMITED).ceil();
        self.record_overshoot(context, totals.hypothetical);
    }

    /// For an accepted call whose headers were tested by [`super::HeaderSample::test_hypotheses`].
    pub(super) fn record_header_test(
        &mut self,
        context: TestContext,
        total: f64,
        holds: Option<bool>,
    ) {
        self.record_vote(context.now, holds.map(|holds| if holds { 1.0 } else { -1.0 }));
        if !self.is_likely() {
            if self.correlation_score < -STRONG_SCORE {
                self.allowance = UNLIMITED;
            }
            self.record_overshoot(context, total);
        }
    }

    /// Counts an accepted call towards the cooldown, and adds any `vote` to the score.
    pub(super) fn record_vote(&mut self, now: Time, vote: Option<f64>) {
        if let Some(vote) = vote {
            self.correlation_score += (vote - self.correlation_score) / SCORE_SAMPLE_COUNT;
        }
        let has_cooled_down = self.cooldown_ends_at.take_if(|time| *time <= now).is_some();
        self.cooldown_requests =
            if has_cooled_down { 0 } else { self.cooldown_requests.saturating_sub(1) };
        if self.correlation_score > STRONG_SCORE && now >= self.refuted_until {
            self.restore();
        }
    }

    /// Returns whether the hypothesis explains the 429. If it `was_rejected`, a single 429 restores it for at
    /// most a window.
    pub(super) fn on_rate_limited(
        &mut self,
        now: Time,
        window: Duration,
        is_over_limit: bool,
        was_rejected: bool,
    ) -> bool {
        self.over_since = None;
        let is_explained = is_over_limit && now >= self.refuted_until;
        if is_explained {
            let is_confirmed = now < self.last_explained_at + CONFIRMATION_WINDOWS * window;
            self.cooldown_ends_at = (was_rejected && !is_confirmed).then_some(now + window);
            self.cooldown_requests =
                (self.cooldown_requests + SENDS_PER_REFUSAL).min(MAX_COOLDOWN_REQUESTS);
            self.last_explained_at = now;
            self.restore();
        }
        is_explained
    }

    /// Enforces the limit on the hypothetical total again.
    fn restore(&mut self) {
        self.allowance = 0.0;
        self.was_restored = true;
    }

    /// Refutes the hypothesis if calls are accepted at twice the limit, or above it for a whole window.
    fn record_overshoot(&mut self, context: TestContext, total: f64) {
        let TestContext { now, window, limit, .. } = context;
        let is_over = total > (1.0 + OVERSHOOT_TOLERANCE) * limit && !context.is_token_bucket;
        self.over_since = is_over.then(|| self.over_since.unwrap_or(now));
        if total > (2.0 + OVERSHOOT_TOLERANCE) * limit
            || self.over_since.is_some_and(|since| now >= since + window)
        {
            self.allowance = UNLIMITED;
            self.refuted_until = now + REFUTED_WINDOWS * window;
        }
    }

    /// Returns 1 if `count` has moved with the hypothetical total since the last response, -1 if with the baseline,
    /// and 0 unless one is twice as near. Cross traffic offsets a count, so its level decides only on a close match.
    fn compute_vote(&mut self, count: f64, totals: TokenTotals) -> f64 {
        let residuals = [count - totals.baseline, count - totals.hypothetical];
        let last_residuals = self.last_residuals.replace(residuals).unwrap_or(residuals);
        let [baseline_error, hypothesis_error] = residuals.map(f64::abs);
        if BASELINE_MATCH_FACTOR * baseline_error < hypothesis_error {
            return -1.0;
        } else if HYPOTHESIS_MATCH_FACTOR * hypothesis_error < baseline_error {
            return 1.0;
        }
        let [baseline_drift, hypothesis_drift] =
            [0, 1].map(|index| (residuals[index] - last_residuals[index]).abs());
        f64::from(2.0 * hypothesis_drift < baseline_drift)
            - f64::from(2.0 * baseline_drift < hypothesis_drift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    const LIMIT: f64 = 4e6;

    fn accept_call(
        hypothesis: &mut AccountingHypothesis,
        now: u64,
        total: f64,
        count: Option<f64>,
    ) {
        let totals = TokenTotals { baseline: 60_000.0, hypothetical: total, own_call: 0.0 };
        let context = TestContext {
            now: secs(now),
            window: secs(60),
            limit: LIMIT,
            available: LIMIT,
            is_token_bucket: false,
        };
        hypothesis.on_accepted(context, totals, count);
    }

    #[test]
    fn one_low_count_doubles_the_permitted_total() {
        let mut hypothesis = AccountingHypothesis::default();
        accept_call(&mut hypothesis, 0, LIMIT, Some(60_000.0));
        assert_eq!(hypothesis.allowance, 3_740_000.0);
    }

    #[test]
    fn without_a_count_each_accepted_call_doubles_the_allowance() {
        let mut hypothesis = AccountingHypothesis::default();
        let allowances = [(); 3].map(|()| {
            let total = LIMIT + hypothesis.allowance;
            accept_call(&mut hypothesis, 0, total, None);
            hypothesis.allowance
        });
        assert_eq!(allowances, [200_000.0, 600_000.0, 1_400_000.0]);
    }

    #[test]
    fn a_429_resets_the_allowance_until_the_cooldown_ends() {
        let mut hypothesis = AccountingHypothesis::default();
        accept_call(&mut hypothesis, 0, LIMIT, None);
        assert!(!hypothesis.on_rate_limited(secs(1), secs(60), false, false));
        assert!(hypothesis.on_rate_limited(secs(1), secs(60), true, false));
        (1..SENDS_PER_REFUSAL).for_each(|_| accept_call(&mut hypothesis, 2, LIMIT, Some(1.0)));
        assert_eq!(hypothesis.allowance, 0.0);
        accept_call(&mut hypothesis, 2, LIMIT, None);
        assert!(hypothesis.allowance > 0.0);
    }

    #[test]
    fn one_429_overrides_a_rejecting_prior_for_a_window_and_a_second_for_longer() {
        let mut hypothesis = AccountingHypothesis::default();
        assert_eq!(hypothesis.get_allowance(true), UNLIMITED);
        for (refused_at, is_probed_again) in [(10_000, true), (10_100, false)] {
            assert!(hypothesis.on_rate_limited(secs(refused_at), secs(60), true, true));
            assert_eq!(hypothesis.get_allowance(true), 0.0);
            accept_call(&mut hypothesis, refused_at + 60, LIMIT, None);
            assert_eq!(hypothesis.get_allowance(true) > 0.0, is_probed_again);
        }
    }

    #[test]
    fn a_window_of_accepted_calls_over_the_limit_refutes_it() {
        let mut hypothesis = AccountingHypothesis::default();
        (0..=60).for_each(|now| accept_call(&mut hypothesis, now, 1.2 * LIMIT, None));
        assert!(!hypothesis.on_rate_limited(secs(61), secs(60), true, true));
    }

    #[test]
    fn a_count_that_moves_with_the_total_supports_it_whatever_the_offset() {
        let mut hypothesis = AccountingHypothesis::default();
        for total in [2e6, 3e6, 2.5e6, 3e6].repeat(5) {
            accept_call(&mut hypothesis, 0, total, Some(total - 500_000.0));
        }
        assert!(hypothesis.is_likely() && hypothesis.allowance == 0.0);
    }
}
