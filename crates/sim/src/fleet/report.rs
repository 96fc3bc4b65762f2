//! What a fleet achieved.

use std::time::Duration;

use quotapool_mock::Totals;
use serde::Serialize;

/// The input size from which a call counts as large. Retry loops starve these first.
pub const LARGE_CALL_TOKENS: u64 = 250_000;

#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// Counted tokens as a fraction of the limit over the run; requests, for a model without a token limit.
    /// A provider that counts late or refills can be taken past 1.
    pub quota_used: f64,
    pub tokens: u64,
    /// The fraction of the input that was read from the cache.
    pub cache_hit_rate: f64,
    pub sends: u64,
    /// Sends that drew a 429.
    pub refused: u64,
    /// Calls that the provider accepted.
    pub served: u64,
    /// Those among them of at least [`LARGE_CALL_TOKENS`].
    pub large_served: u64,
    /// Calls given up after their last attempt.
    pub failed: u64,
    /// Calls neither served nor failed when the run ended.
    pub still_waiting: u64,
    /// Rows of the workload that were left out because the context cannot hold them.
    pub skipped_rows: usize,
    pub waits: Waits,
}

/// From wanting to call until the send that was accepted, in real time, over served calls.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Waits {
    pub mean_seconds: f64,
    pub p50_seconds: f64,
    pub p95_seconds: f64,
    pub p99_seconds: f64,
    pub max_seconds: f64,
}

impl Waits {
    pub(crate) fn of(waits: &mut [Duration]) -> Self {
        waits.sort_unstable();
        let percentile = |percent: usize| {
            let rank = (waits.len() * percent).div_ceil(100);
            waits.get(rank.saturating_sub(1)).map_or(0.0, Duration::as_secs_f64)
        };
        Self {
            mean_seconds: waits.iter().sum::<Duration>().as_secs_f64() / waits.len().max(1) as f64,
            p50_seconds: percentile(50),
            p95_seconds: percentile(95),
            p99_seconds: percentile(99),
            max_seconds: percentile(100),
        }
    }
}

/// What only the workers can know. The rest of a report comes from the provider's books.
#[derive(Default)]
pub(super) struct Statistics {
    pub failed: u64,
    pub still_waiting: u64,
    large_served: u64,
    waits: Vec<Duration>,
}

impl Statistics {
    pub fn accepted(&mut self, input_tokens: u64, waited: Duration) {
        self.large_served += u64::from(input_tokens >= LARGE_CALL_TOKENS);
        self.waits.push(waited);
    }

    pub fn report(
        &mut self,
        before: Totals,
        after: Totals,
        windows: u32,
        skipped_rows: usize,
    ) -> Report {
        let get_growth = |total: fn(&Totals) -> u64| total(&after) - total(&before);
        let tokens = get_growth(|totals| totals.counted_input_tokens + totals.output_tokens);
        let served = after.accepted - before.accepted;
        let refused = after.refused - before.refused;
        let (used, limit) = match after.limits.tokens {
            Some(limit) => (tokens, limit),
            None => (served, after.limits.requests),
        };
        Report {
            quota_used: used as f64 / (limit as f64 * f64::from(windows)),
            tokens,
            cache_hit_rate: get_growth(|totals| totals.cached_input_tokens) as f64
                / get_growth(|totals| totals.input_tokens).max(1) as f64,
            sends: served + refused,
            refused,
            served,
            large_served: self.large_served,
            failed: self.failed,
            still_waiting: self.still_waiting,
            skipped_rows,
            waits: Waits::of(&mut self.waits),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let mut waits: Vec<_> = (1..=200).rev().map(Duration::from_secs).collect();
        let Waits { p50_seconds, p95_seconds, p99_seconds, max_seconds, .. } =
            Waits::of(&mut waits);
        assert_eq!([p50_seconds, p95_seconds, p99_seconds, max_seconds], [100., 190., 198., 200.]);
    }

    #[test]
    fn a_run_that_served_nothing_has_no_waits() {
        assert_eq!(Waits::of(&mut []).max_seconds, 0.0);
    }
}
