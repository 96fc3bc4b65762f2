//! Statistics of each caller's measured calls, so that no caller's errors are charged to another.

use std::num::NonZeroUsize;

use lru::LruCache;
use serde::{Deserialize, Serialize};

use super::{
    OutputStats,
    sessions::{CacheCandidate, CacheState},
};
use crate::{Name, ReservationSpec, Usage};

const MAX_CALLERS: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
/// The weight that earlier samples keep with each new one.
const DECAY: f64 = 0.98;
/// With no sign of a warm prefix, the prior is a miss with the weight of this fraction of a call.
const MISS_PRIOR_WEIGHT: f64 = 0.1;
/// Without a warm prefix, no more than this multiple of the largest recent cache read is predicted.
const MAX_READ_GROWTH: f64 = 1.25;
/// From this frequency of misses, a call needs capacity for a whole miss.
const FREQUENT_MISSES: f64 = 0.15;

pub(crate) struct CallerStatsTable(LruCache<Name, CallerStats>);

#[derive(Default)]
pub(crate) struct CallerStats {
    pub output: OutputStats,
    pub input_error: InputError,
    /// By [`CacheState`].
    hit_rates: [HitRate; 3],
}

/// Decaying sums of the input that a caller declared, and of what it used beyond that.
#[derive(Default)]
pub(crate) struct InputError {
    sums: ErrorSample,
    /// The largest sample, decayed as the sums are. It is excluded, so that one outlier changes nothing.
    outlier: ErrorSample,
}

#[derive(Clone, Copy, Default)]
struct ErrorSample {
    call_count: f64,
    declared: f64,
    excess: f64,
}

/// Decaying sums over calls whose prefix might have been cached.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct HitRate {
    candidate_tokens: f64,
    cached_tokens: f64,
    max_cached_tokens: f64,
    call_count: f64,
    miss_count: f64,
}

pub(crate) struct CachePrediction {
    pub cached_tokens: f64,
    /// The part of `cached_tokens` to keep capacity for, in case of a miss.
    pub miss_tokens: f64,
}

impl Default for CallerStatsTable {
    fn default() -> Self {
        Self(LruCache::sparse(MAX_CALLERS))
    }
}

impl CallerStatsTable {
    pub fn get_stats(&self, caller: &Name) -> &CallerStats {
        static EMPTY: std::sync::LazyLock<CallerStats> = std::sync::LazyLock::new(Default::default);
        self.0.peek(caller).unwrap_or(&EMPTY)
    }

    pub fn record_usage(
        &mut self,
        call: &ReservationSpec,
        candidate: CacheCandidate,
        usage: Usage,
    ) {
        let stats = self.0.get_or_insert_mut_ref(&call.caller, CallerStats::default);
        stats.output.record_output(call, usage.output);
        stats.input_error.record_input(call.prompt.tokens.into(), usage.input.into());
        stats.hit_rates[candidate.state as usize].record_read(candidate, usage);
    }
}

impl CallerStats {
    /// `pool_rate` covers the warm calls of all callers, and is the prior for a warm call.
    pub fn predict_cache_read(
        &self,
        candidate: CacheCandidate,
        pool_rate: &HitRate,
    ) -> CachePrediction {
        let (own, tokens) =
            (&self.hit_rates[candidate.state as usize], f64::from(candidate.tokens));
        let (cached_tokens, miss_frequency) = if candidate.state == CacheState::Warm {
            let prior = pool_rate.estimate_rate(tokens, 1.0, 1.0);
            let miss_prior = pool_rate.estimate_miss_frequency(0.0);
            (
                tokens * own.estimate_rate(tokens, prior, 1.0),
                own.estimate_miss_frequency(miss_prior),
            )
        } else {
            let expected = tokens * own.estimate_rate(tokens, 0.0, MISS_PRIOR_WEIGHT);
            (
                expected.min(MAX_READ_GROWTH * own.max_cached_tokens),
                own.estimate_miss_frequency(1.0),
            )
        };
        let miss_tokens = cached_tokens * (miss_frequency / FREQUENT_MISSES).min(1.0);
        CachePrediction { cached_tokens, miss_tokens }
    }
}

impl InputError {
    fn record_input(&mut self, declared: f64, actual: f64) {
        let sample =
            ErrorSample { call_count: 1.0, declared: declared.max(1.0), excess: actual - declared };
        for total in [&mut self.sums, &mut self.outlier] {
            total.call_count *= DECAY;
            total.declared *= DECAY;
            total.excess *= DECAY;
        }
        self.sums.call_count += sample.call_count;
        self.sums.declared += sample.declared;
        self.sums.excess += sample.excess;
        if sample.excess > self.outlier.excess {
            self.outlier = sample;
        }
    }

    /// The input that a call is expected to use beyond `declared`. Past a factor of two the error is
    /// taken to be additive, as that of hidden input is.
    pub fn predict_excess(&self, declared: f64) -> f64 {
        let excess = (self.sums.excess - self.outlier.excess).max(0.0);
        let ratio = excess / (self.sums.declared - self.outlier.declared).max(1.0);
        if ratio <= 1.0 {
            return ratio * declared;
        }
        excess / (self.sums.call_count - self.outlier.call_count).max(1.0)
    }
}

impl HitRate {
    pub fn record_read(&mut self, candidate: CacheCandidate, usage: Usage) {
        let tokens = f64::from(candidate.tokens.min(usage.input));
        let cached = f64::from(usage.cached_input).min(tokens);
        self.candidate_tokens = DECAY * self.candidate_tokens + tokens;
        self.cached_tokens = DECAY * self.cached_tokens + cached;
        self.max_cached_tokens = cached.max(DECAY * self.max_cached_tokens);
        self.call_count = DECAY * self.call_count + 1.0;
        self.miss_count = DECAY * self.miss_count + f64::from(cached < tokens / 2.0);
    }

    /// The prior counts as `prior_weight` calls of `tokens` each.
    fn estimate_rate(&self, tokens: f64, prior: f64, prior_weight: f64) -> f64 {
        let prior_tokens = prior_weight * tokens.max(1.0);
        (self.cached_tokens + prior * prior_tokens) / (self.candidate_tokens + prior_tokens)
    }

    fn estimate_miss_frequency(&self, prior: f64) -> f64 {
        (self.miss_count + prior) / (self.call_count + 1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_call, build_call_by};

    const WARM: CacheCandidate = CacheCandidate { state: CacheState::Warm, tokens: 100_000 };

    fn build_usage(input: u32, cached_input: u32) -> Usage {
        Usage { input, cached_input, output: 1 }
    }

    #[test]
    fn a_repeated_underestimate_is_corrected_for_its_caller_alone_and_an_outlier_is_not() {
        let mut table = CallerStatsTable::default();
        let (careless, outlier) = (build_call_by("careless", 100), build_call_by("outlier", 100));
        (0..100).for_each(|_| table.record_usage(&careless, WARM, build_usage(5000, 0)));
        table.record_usage(&outlier, WARM, build_usage(16_000_000, 0));
        let predict = |call: &ReservationSpec, declared| {
            table.get_stats(&call.caller).input_error.predict_excess(declared)
        };
        assert_eq!(predict(&careless, 100.0).round(), 4900.0);
        assert_eq!(predict(&careless, 50_000.0).round(), 4900.0);
        assert_eq!([predict(&outlier, 100.0), predict(&build_call(100), 100.0)], [0.0, 0.0]);
    }

    #[test]
    fn erratic_hits_lower_the_prediction_and_require_capacity_for_a_miss() {
        let (mut table, call) = (CallerStatsTable::default(), build_call(100_000));
        let predict = |table: &CallerStatsTable| {
            table.get_stats(&call.caller).predict_cache_read(WARM, &HitRate::default())
        };
        assert_eq!((predict(&table).cached_tokens, predict(&table).miss_tokens), (100_000.0, 0.0));
        for cached in [100_000, 100_000, 0, 100_000, 100_000].repeat(40) {
            table.record_usage(&call, WARM, build_usage(100_000, cached));
        }
        let prediction = predict(&table);
        assert!((79_000.0..82_000.0).contains(&prediction.cached_tokens));
        assert_eq!(prediction.miss_tokens, prediction.cached_tokens);
    }

    #[test]
    fn a_shared_system_prompt_predicts_no_more_than_its_own_size() {
        let (mut table, call) = (CallerStatsTable::default(), build_call(16_000));
        let unknown = |tokens| CacheCandidate { state: CacheState::Unknown, tokens };
        (0..100)
            .for_each(|_| table.record_usage(&call, unknown(16_000), build_usage(16_000, 15_000)));
        let stats = table.get_stats(&call.caller);
        assert_eq!(
            stats.predict_cache_read(unknown(300_000), &HitRate::default()).cached_tokens,
            18_750.0
        );
    }
}
