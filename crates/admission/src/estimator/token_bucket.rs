//! A replica of the token bucket of a provider that restores capacity continuously.
//!
//! A sliding total within the limit never empties such a bucket, but it wastes whatever a window left unused. So
//! the total may exceed the limit while the bucket stays at least half full.
//!
//! For example, the limit is 2M, and an even flow has used 2M in the last window. The bucket is then almost full,
//! and 1M more may be granted. After that the flow is limited to the refill rate.

use std::time::Duration;

use crate::{Amounts, ProviderReport, Time, counters::SlidingWindowCounter};

/// The rest is for bursts of high priority, underestimates, and output that is still unreported.
const USABLE_SHARE: f64 = 0.5;
/// A call that is larger than the usable share needs this fraction of the limit besides its own size.
const LARGE_CALL_MARGIN: f64 = 0.05;
/// The fraction of the limit by which one update may deepen an overdraft. Many calls' output can overdraw a
/// bucket for minutes, but one implausible commit must not.
const MAX_OVERDRAFT_STEP: f64 = 0.5;

#[derive(Default)]
pub(crate) struct TokenBucketModel {
    /// How far the bucket was from full at `updated_at`.
    deficit: Amounts,
    /// `deficit` as multiples of the limits, so that a limit that falls does not lengthen an overdraft.
    deficit_windows: Amounts,
    updated_at: Time,
    /// The counter's fields at `updated_at`.
    last_totals: Amounts,
    last_expired: Amounts,
}

impl TokenBucketModel {
    /// The deficit at `now`, if the bucket gains `limits` in each window.
    pub fn compute_deficit(
        &self,
        now: Time,
        window: Duration,
        limits: Amounts,
        counter: &SlidingWindowCounter,
    ) -> Amounts {
        let refilled = limits * now.saturating_sub(self.updated_at).div_duration_f64(window);
        // A counter that was dropped or reloaded counts from zero again.
        let is_same_counter = counter.expired.requests >= self.last_expired.requests;
        let recorded =
            if is_same_counter { self.last_totals + self.last_expired } else { Amounts::ZERO };
        ((self.deficit - refilled).max(Amounts::ZERO) + counter.totals + counter.expired - recorded)
            .max(Amounts::ZERO)
    }

    /// `size_windows` is the bucket's size as a multiple of `limits`. It is set if the provider has no token
    /// bucket, and this model only bounds bursts.
    pub fn update_deficit(
        &mut self,
        now: Time,
        window: Duration,
        limits: Amounts,
        size_windows: Option<f64>,
        counter: &SlidingWindowCounter,
    ) {
        let elapsed_windows = now.saturating_sub(self.updated_at).div_duration_f64(window);
        let max_windows = self.deficit_windows.map(|windows| {
            size_windows.unwrap_or((windows - elapsed_windows + MAX_OVERDRAFT_STEP).max(1.0))
        });
        let max_deficit = limits.zip_with(max_windows, |limit, windows| limit * windows);
        let deficit = self.compute_deficit(now, window, limits, counter).min(max_deficit);
        *self = Self {
            deficit,
            deficit_windows: deficit.zip_with(limits, |deficit, limit| deficit / limit.max(1.0)),
            updated_at: now,
            last_totals: counter.totals,
            last_expired: counter.expired,
        };
    }

    /// The provider's count includes cross traffic. The bucket has gained `refilled` since the count was taken.
    pub fn record_response(&mut self, report: &ProviderReport, refilled: Amounts) {
        let [tokens, input, output] = [report.tokens, report.input, report.output]
            .map(|header| header.map_or(0.0, |header| header.used.min(header.limit) as f64));
        self.deficit =
            self.deficit.max(Amounts { tokens, input, output, ..Amounts::ZERO } - refilled);
    }

    /// How far the token totals may exceed `limits` less `cross_traffic`. It is negative while the bucket has less
    /// capacity than the window: after cross traffic has drained it, or output has overdrawn it.
    pub fn compute_allowance(
        deficit: Amounts,
        limits: Amounts,
        cross_traffic: Amounts,
        required: Amounts,
        counter: &SlidingWindowCounter,
    ) -> Amounts {
        let until_empty = counter.totals - deficit + cross_traffic;
        let usable = (limits * USABLE_SHARE).max(required + limits * LARGE_CALL_MARGIN).min(limits);
        let allowance = (until_empty - (limits - usable)).max(Amounts::ZERO);
        let Amounts { tokens, input, output, .. } = allowance.min(until_empty);
        Amounts { tokens, input, output, ..Amounts::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{RateLimitHeader, testing::secs};

    const LIMITS: Amounts = Amounts::splat(6000.0);

    fn build_counter(tokens: f64) -> SlidingWindowCounter {
        let mut counter = SlidingWindowCounter::default();
        counter.add_amounts(secs(60), Amounts::from_calls(1.0, tokens, 0.0));
        counter
    }

    #[test]
    fn the_deficit_falls_at_the_refill_rate_and_one_commit_overdraws_by_at_most_the_limit() {
        for (tokens, expected) in [(3000.0, [3000.0, 2000.0, 0.0]), (1e9, [6000.0, 5000.0, 0.0])] {
            let (mut model, counter) = (TokenBucketModel::default(), build_counter(tokens));
            model.update_deficit(secs(0), secs(60), LIMITS, None, &counter);
            let get_deficit =
                |now| model.compute_deficit(secs(now), secs(60), LIMITS, &counter).tokens;
            assert_eq!([0, 10, 60].map(get_deficit), expected);
        }
    }

    #[test]
    fn a_count_raises_the_deficit_and_never_lowers_it() {
        let mut model = TokenBucketModel::default();
        for used in [4000, 1000] {
            let tokens = Some(RateLimitHeader { limit: 6000, used });
            model.record_response(
                &ProviderReport { tokens, ..Default::default() },
                Amounts::splat(100.0),
            );
            assert_eq!(model.deficit.tokens, 3900.0);
        }
    }

    #[test]
    fn a_full_window_may_be_exceeded_until_the_bucket_is_half_empty() {
        let counter = build_counter(6000.0);
        let get_allowance = |deficit| {
            TokenBucketModel::compute_allowance(
                Amounts::splat(deficit),
                LIMITS,
                Amounts::ZERO,
                Amounts::ZERO,
                &counter,
            )
            .tokens
        };
        assert_eq!([0.0, 3000.0, 7000.0].map(get_allowance), [3000.0, 0.0, -1000.0]);
    }
}
