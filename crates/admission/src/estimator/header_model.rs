//! Tests hypotheses against a provider that counts on arrival, in a token bucket or a fixed window.
//!
//! Its count is not comparable with a sliding total. But it includes the response's own call, and between
//! two responses it rises by what was sent, less any refill, unless it was reset or drained to zero.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use crate::Time;

/// A prediction matches if it is off by less than this fraction of the surcharge in question.
const TOLERANCE: f64 = 0.2;

/// The tokens of some calls, by the hypothesis under which the provider counts them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SentTokens {
    pub uncached_input: f64,
    pub cached_input: f64,
    pub output_cap: f64,
}

/// A response's count, and the totals of all calls up to its own.
#[derive(Clone, Copy)]
pub(crate) struct HeaderSample {
    pub granted_at: Time,
    pub count: f64,
    pub cumulative: SentTokens,
}

/// What a count shows of each hypothesis, or `None` if it is inconclusive.
#[derive(Clone, Copy)]
pub(crate) struct HeaderTests {
    pub counts_cached_input: Option<bool>,
    pub counts_cap: Option<bool>,
}

/// Whether the provider counts cached input, and whether it counts the output cap.
type Hypotheses = [bool; 2];

impl SentTokens {
    fn sum_counted(self, [counts_cached_input, counts_cap]: Hypotheses) -> f64 {
        self.uncached_input
            + f64::from(counts_cached_input) * self.cached_input
            + f64::from(counts_cap) * self.output_cap
    }
}

impl Add for SentTokens {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            uncached_input: self.uncached_input + other.uncached_input,
            cached_input: self.cached_input + other.cached_input,
            output_cap: self.output_cap + other.output_cap,
        }
    }
}

impl Sub for SentTokens {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            uncached_input: self.uncached_input - other.uncached_input,
            cached_input: self.cached_input - other.cached_input,
            output_cap: self.output_cap - other.output_cap,
        }
    }
}

impl HeaderSample {
    /// `own` is the tokens of this sample's call. The provider refills `refill_tokens` per `window`.
    pub fn test_hypotheses(
        self,
        own: SentTokens,
        previous: Option<Self>,
        refill_tokens: f64,
        window: Duration,
    ) -> HeaderTests {
        let previous = previous.filter(|previous| previous.granted_at < self.granted_at);
        let carried = previous.map(|previous| {
            let elapsed = (self.granted_at - previous.granted_at).div_duration_f64(window);
            (previous.count - refill_tokens * elapsed, self.cumulative - previous.cumulative)
        });
        let compute_error = |hypotheses: Hypotheses| {
            let alone = own.sum_counted(hypotheses);
            let continued =
                carried.map_or(alone, |(count, sent)| count + sent.sum_counted(hypotheses));
            (self.count - alone).abs().min((self.count - continued.max(alone)).abs())
        };
        let test_hypothesis = |surcharge: f64, build: fn(bool, bool) -> Hypotheses| {
            let matches = |holds| {
                [false, true]
                    .into_iter()
                    .any(|other| compute_error(build(holds, other)) < TOLERANCE * surcharge)
            };
            (matches(true) != matches(false)).then(|| matches(true))
        };
        HeaderTests {
            counts_cached_input: test_hypothesis(own.cached_input, |holds, other| [holds, other]),
            counts_cap: test_hypothesis(own.output_cap, |holds, other| [other, holds]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    const CALL: SentTokens =
        SentTokens { uncached_input: 200.0, cached_input: 0.0, output_cap: 4096.0 };

    fn test_cap(previous_count: f64, count: f64, refill_tokens: f64) -> Option<bool> {
        let previous =
            HeaderSample { granted_at: secs(0), count: previous_count, cumulative: CALL };
        let sample = HeaderSample { granted_at: secs(1), count, cumulative: CALL + CALL };
        let tests = sample.test_hypotheses(CALL, Some(previous), refill_tokens, secs(60));
        assert_eq!(tests.counts_cached_input, None);
        tests.counts_cap
    }

    #[test]
    fn a_count_is_read_after_a_reset_within_a_window_and_in_a_bucket() {
        assert_eq!(
            [232.0, 4328.0].map(|count| test_cap(9e4, count, 0.0)),
            [Some(false), Some(true)]
        );
        assert_eq!(
            [90_232.0, 94_328.0].map(|count| test_cap(9e4, count, 0.0)),
            [Some(false), Some(true)]
        );
        assert_eq!(
            [80_232.0, 84_328.0].map(|count| test_cap(9e4, count, 6e5)),
            [Some(false), Some(true)]
        );
    }

    #[test]
    fn cross_traffic_gives_no_result() {
        assert_eq!(test_cap(9e4, 120_000.0, 0.0), None);
    }
}
