//! Usage that bypasses quotapool, as one feedback source has observed it. The estimate decays unless it is
//! observed again.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CONFIRMATION_WINDOWS, ESTIMATE_STEP, PEAK_WINDOWS, SENDS_PER_REFUSAL, WindowedMax};
use crate::{Amounts, Time, UNLIMITED};

/// The observed usage is increased by at least this fraction of itself.
const MIN_HEADROOM: f64 = 0.05;
const HEADROOM_DECAY_PER_WINDOW: f64 = 0.016;
const MAX_HEADROOM_STEP: f64 = 0.14;
/// This fraction of the limit is never left to cross traffic, so that responses can refute a wrong estimate.
const MIN_OWN_SHARE: f64 = 0.05;
/// An inferred share decays to zero over [`SENDS_PER_REFUSAL`] responses, within these bounds.
const MIN_INFERRED_WINDOWS: f64 = 5.0;
const MAX_INFERRED_WINDOWS: f64 = 20.0;
/// A 429 that would imply a larger share more likely has another cause.
const MAX_INFERRED_SHARE: f64 = 2.0 / 3.0;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct CrossTraffic {
    tokens: WindowedMax,
    requests: WindowedMax,
    /// The share of the limits that was inferred from 429s without a count, and the time of the last one.
    inferred: (f64, Time),
    #[serde(rename = "replies_since")]
    responses_since_inference: u32,
    /// `inferred` is from a single 429, and so lasts only for a window.
    #[serde(default)]
    is_unconfirmed: bool,
}

impl CrossTraffic {
    /// `excess` is what a response's headers counted beyond our own calls.
    pub fn record_excess(&mut self, now: Time, window: Duration, excess: Amounts) {
        self.responses_since_inference = self.responses_since_inference.saturating_add(1);
        self.tokens.record_sample(now, PEAK_WINDOWS * window, excess.tokens);
        self.requests.record_sample(now, PEAK_WINDOWS * window, excess.requests);
    }

    /// A 429 without a count implies that others use our `unused_share` of the limit. The estimate becomes a step
    /// above that, or above `current_share` if that is higher.
    pub fn infer_share(
        &mut self,
        now: Time,
        window: Duration,
        unused_share: f64,
        current_share: f64,
    ) {
        if unused_share <= MAX_INFERRED_SHARE {
            let share = (unused_share.max(current_share) + ESTIMATE_STEP).min(MAX_INFERRED_SHARE);
            let (last_share, last_at) = self.inferred;
            self.is_unconfirmed =
                last_share == 0.0 || now >= last_at + CONFIRMATION_WINDOWS * window;
            self.inferred = (share, now);
            self.responses_since_inference = 0;
        }
    }

    /// It decays quadratically, so slowly at first.
    pub fn get_inferred_share(&self, now: Time, window: Duration) -> f64 {
        let (share, inferred_at) = self.inferred;
        let elapsed_windows = now.saturating_sub(inferred_at).div_duration_f64(window);
        if self.is_unconfirmed && elapsed_windows >= 1.0 {
            return 0.0;
        }
        let progress = (f64::from(self.responses_since_inference) / f64::from(SENDS_PER_REFUSAL))
            .clamp(elapsed_windows / MAX_INFERRED_WINDOWS, elapsed_windows / MIN_INFERRED_WINDOWS);
        share * (1.0 - progress * progress).max(0.0)
    }

    /// The capacity to leave for cross traffic in each window.
    pub fn compute_allowance(
        &self,
        now: Time,
        window: Duration,
        limits: Amounts,
        headroom: f64,
    ) -> Amounts {
        let inferred_share = self.get_inferred_share(now, window);
        let compute = |observed: f64, headroom: f64, limit: f64| {
            let allowance = ((1.0 + MIN_HEADROOM + headroom) * observed)
                .max(inferred_share * limit)
                .min((1.0 - MIN_OWN_SHARE) * limit);
            if limit < UNLIMITED { allowance.round() } else { 0.0 }
        };
        let span = PEAK_WINDOWS * window;
        let tokens = compute(self.tokens.get_max(now, span), headroom, limits.tokens);
        let requests = compute(self.requests.get_max(now, span), 0.0, limits.requests);
        // Providers with separate limits on these use token buckets, whose counts show no cross traffic.
        let [input, output] = [limits.input, limits.output].map(|limit| compute(0.0, 0.0, limit));
        Amounts { requests, tokens, input, output, completed_tokens: tokens, caps: 0.0 }
    }
}

/// A fraction from 0 to 1 that is added to observed cross traffic, and the time of its last increase.
///
/// Cross traffic is bursty, and a count that resets or drains understates it. Each 429 raises the headroom,
/// and each window lowers it. The two balance when one send in [`SENDS_PER_REFUSAL`] is refused.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Headroom(f64, Time);

impl Headroom {
    pub fn get_fraction(&self, now: Time, window: Duration) -> f64 {
        let decay = HEADROOM_DECAY_PER_WINDOW * now.saturating_sub(self.1).div_duration_f64(window);
        (self.0 - decay).max(0.0)
    }

    /// For a 429 despite an allowance for cross traffic. `send_count` is our requests in the window.
    pub(super) fn on_rate_limited(&mut self, now: Time, window: Duration, send_count: f64) {
        let step = HEADROOM_DECAY_PER_WINDOW * f64::from(SENDS_PER_REFUSAL) / send_count.max(1.0);
        *self = Self((self.get_fraction(now, window) + step.min(MAX_HEADROOM_STEP)).min(1.0), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    fn get_token_allowance(traffic: &CrossTraffic, now: u64, headroom: f64) -> f64 {
        traffic
            .compute_allowance(
                secs(now),
                secs(60),
                Amounts::from_calls(100.0, 4000.0, 0.0),
                headroom,
            )
            .tokens
    }

    #[test]
    fn observed_usage_has_an_allowance_that_a_429_raises_and_that_expires() {
        let mut traffic = CrossTraffic::default();
        traffic.record_excess(secs(0), secs(60), Amounts::from_calls(0.0, 1000.0, 0.0));
        assert_eq!([0, 150].map(|now| get_token_allowance(&traffic, now, 0.0)), [1050.0, 0.0]);
        let mut headroom = Headroom::default();
        headroom.on_rate_limited(secs(0), secs(60), 10.0);
        assert_eq!(
            get_token_allowance(&traffic, 0, headroom.get_fraction(secs(0), secs(60))),
            1190.0
        );
    }

    #[test]
    fn a_429_without_a_count_implies_the_unused_share_unless_that_is_most_of_the_pool() {
        for (unused_share, expected) in [(0.25, [1200.0, 900.0, 0.0]), (0.9, [0.0; 3])] {
            let mut traffic = CrossTraffic::default();
            traffic.infer_share(secs(0), secs(60), unused_share, 0.0);
            assert_eq!(
                [0, 60].map(|now| get_token_allowance(&traffic, now, 0.0)),
                [expected[0], 0.0]
            );
            traffic.infer_share(secs(0), secs(60), unused_share, 0.0);
            assert_eq!([0, 600, 1200].map(|now| get_token_allowance(&traffic, now, 0.0)), expected);
        }
    }
}
