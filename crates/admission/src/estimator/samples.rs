//! Recent totals of a pool's counter, for comparison with headers that describe an earlier time.

use std::{collections::VecDeque, time::Duration};

use super::{
    SentTokens, WindowedMax,
    surcharge::{Surcharge, Surcharges},
};
use crate::{Amounts, Time, counters::SlidingWindowCounter};

/// The recent peak covers the window divided by this, which is longer than a provider's header lag.
const PEAK_SPANS_PER_WINDOW: u32 = 20;
/// Grants that are closer together share a sample.
const MAX_SAMPLES_PER_WINDOW: u32 = 2400;

/// A token total under each way of dating calls.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatedTokens {
    pub arrival: f64,
    pub completion: f64,
}

impl DatedTokens {
    pub fn get_max(self) -> f64 {
        self.arrival.max(self.completion)
    }
}

impl From<Amounts> for DatedTokens {
    fn from(amounts: Amounts) -> Self {
        Self { arrival: amounts.tokens, completion: amounts.completed_tokens }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SampledSurcharge {
    pub charged: DatedTokens,
    pub uncharged: DatedTokens,
}

impl From<Surcharge> for SampledSurcharge {
    fn from(surcharge: Surcharge) -> Self {
        Self { charged: surcharge.charged.into(), uncharged: surcharge.uncharged.into() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct UsageSample {
    pub tokens: DatedTokens,
    pub output: f64,
    pub caps: f64,
    pub requests: f64,
    /// The recent maximum of either token total.
    pub recent_peak: f64,
    pub cached_input: SampledSurcharge,
    pub unused_caps: SampledSurcharge,
    /// Of all calls that have been granted.
    pub cumulative: SentTokens,
}

impl UsageSample {
    pub fn to_amounts(self) -> Amounts {
        Amounts::from_calls(self.requests, self.tokens.arrival - self.output, self.output)
    }

    pub fn get_max_total(&self) -> f64 {
        self.tokens.get_max()
    }
}

#[derive(Default)]
pub(crate) struct UsageSamples {
    pub cumulative: SentTokens,
    /// The totals just after grants, each with the time of the first grant that it covers.
    at_grants: VecDeque<(Time, UsageSample)>,
    recent_peak: WindowedMax,
    /// The higher token total at the last update. It may have stayed that high until now.
    last_total: f64,
}

impl UsageSamples {
    pub fn build_sample(
        &self,
        now: Time,
        window: Duration,
        counter: &SlidingWindowCounter,
        surcharges: &Surcharges,
    ) -> UsageSample {
        UsageSample {
            tokens: counter.totals.into(),
            output: counter.totals.output,
            caps: counter.totals.caps,
            requests: counter.totals.requests,
            recent_peak: self
                .recent_peak
                .get_max(now, window / PEAK_SPANS_PER_WINDOW)
                .max(self.last_total),
            cached_input: surcharges.cached_input.get_totals().into(),
            unused_caps: surcharges.output_cap.get_totals().into(),
            cumulative: self.cumulative,
        }
    }

    pub fn record_peak(&mut self, now: Time, window: Duration, counter: &SlidingWindowCounter) {
        let total = DatedTokens::from(counter.totals).get_max();
        let previous_total = std::mem::replace(&mut self.last_total, total);
        self.recent_peak.record_sample(
            now,
            window / PEAK_SPANS_PER_WINDOW,
            previous_total.max(total),
        );
    }

    pub fn record_grant(
        &mut self,
        now: Time,
        window: Duration,
        counter: &SlidingWindowCounter,
        surcharges: &Surcharges,
    ) {
        let sample = self.build_sample(now, window, counter, surcharges);
        match self.at_grants.back_mut() {
            Some((time, last)) if now < *time + window / MAX_SAMPLES_PER_WINDOW => *last = sample,
            _ => self.at_grants.push_back((now, sample)),
        }
    }

    pub fn find_sample(&self, granted_at: Time) -> Option<UsageSample> {
        let next_index = self.at_grants.partition_point(|(time, _)| *time <= granted_at);
        Some(self.at_grants.get(next_index.checked_sub(1)?)?.1)
    }

    pub fn evict_before(&mut self, cutoff: Time) {
        self.at_grants.drain(..self.at_grants.partition_point(|(time, _)| *time < cutoff));
        self.at_grants.shrink_to(2 * self.at_grants.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_grant_finds_the_totals_of_its_own_time() {
        let mut samples = UsageSamples::default();
        let mut counter = SlidingWindowCounter::default();
        for second in [10, 20, 30] {
            counter.add_amounts(secs(60 + second), Amounts::from_calls(1.0, 5.0, 0.0));
            samples.record_grant(secs(second), secs(60), &counter, &Surcharges::default());
        }
        samples.evict_before(secs(15));
        let get_requests = |second| samples.find_sample(secs(second)).map(|sample| sample.requests);
        assert_eq!([10, 20, 30].map(get_requests), [None, Some(2.0), Some(3.0)]);
    }
}
