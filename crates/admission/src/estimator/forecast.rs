//! Predicts the output of the calls in flight.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{ReservationSpec, counters::SlidingWindowCounter};

/// Until so many calls have been measured, output caps are held in place of the forecast.
const MIN_SAMPLE_COUNT: u32 = 10;
/// The means are moving averages over about so many calls.
const MAX_SAMPLE_COUNT: u32 = 1000;
/// Bounds the effect of one implausible commit on the mean.
const MAX_UNCAPPED_OUTPUT: u32 = 262_144;
/// At most this multiple of the expected output is held, since a burst of short calls does not last a window.
const MAX_HELD_FACTOR: f64 = 2.0;
/// An unmeasured call is charged this multiple of the largest recent output.
const OUTPUT_BOUND_FACTOR: f64 = 2.0;
/// A history of very short outputs does not bound the next one.
const MIN_OUTPUT_BOUND: u32 = 1024;
const MAX_OUTPUT_DECAY: f64 = 0.995;

/// The output of one caller's measured calls, or of a pool's.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct OutputStats {
    #[serde(rename = "measured")]
    pub sample_count: u32,
    #[serde(rename = "mean_output")]
    pub mean: f64,
    #[serde(rename = "max_output")]
    max: f64,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Forecast {
    #[serde(flatten)]
    pub output: OutputStats,
    #[serde(rename = "mean_ms")]
    mean_duration_ms: f64,
    /// The first two moments of a call's charge.
    #[serde(default)]
    charge_moments: [f64; 2],
}

impl OutputStats {
    pub fn record_output(&mut self, call: &ReservationSpec, output_tokens: u32) {
        let max_tokens = if call.is_uncapped { MAX_UNCAPPED_OUTPUT } else { call.output_cap };
        let sample = f64::from(output_tokens.min(max_tokens));
        self.sample_count = (self.sample_count + 1).min(MAX_SAMPLE_COUNT);
        self.mean += (sample - self.mean) / f64::from(self.sample_count);
        self.max = sample.max(MAX_OUTPUT_DECAY * self.max);
    }

    pub fn has_enough_samples(&self) -> bool {
        self.sample_count >= MIN_SAMPLE_COUNT
    }

    pub fn predict_output(&self, call: &ReservationSpec) -> u32 {
        let mean = self.mean.ceil() as u32;
        if call.is_uncapped { mean } else { mean.min(call.output_cap) }
    }

    /// A likely upper bound on a call's output, if there are enough samples.
    pub fn get_upper_bound(&self) -> Option<u32> {
        let bound = (OUTPUT_BOUND_FACTOR * self.max.max(self.mean)).ceil() as u32;
        self.has_enough_samples().then_some(bound.max(MIN_OUTPUT_BOUND))
    }
}

impl Forecast {
    pub fn record_call(
        &mut self,
        call: &ReservationSpec,
        output_tokens: u32,
        charged_tokens: f64,
        duration: Duration,
    ) {
        self.output.record_output(call, output_tokens);
        let weight = 1.0 / f64::from(self.output.sample_count);
        self.mean_duration_ms += weight * (duration.as_secs_f64() * 1e3 - self.mean_duration_ms);
        for (moment, sample) in
            self.charge_moments.iter_mut().zip([charged_tokens, charged_tokens.powi(2)])
        {
            *moment += weight * (sample - *moment);
        }
    }

    /// The mean charge of the call that a random token belongs to. Rare large calls dominate it.
    pub fn get_weighted_mean_charge(&self) -> f64 {
        self.charge_moments[1] / self.charge_moments[0].max(1.0)
    }

    /// An upper estimate of what the open calls have generated. Without enough samples, each has the cap of `call`.
    pub fn estimate_max_open_output(
        &self,
        counter: &SlidingWindowCounter,
        call: &ReservationSpec,
    ) -> f64 {
        let per_call = if self.output.has_enough_samples() {
            self.output.mean
        } else {
            call.output_cap.into()
        };
        counter.in_flight.calls * per_call
    }

    /// How many sequential calls of the mean duration fit in `span`.
    pub fn count_calls_in(&self, span: Duration) -> f64 {
        span.as_secs_f64() * 1e3 / (self.mean_duration_ms + 1.0)
    }

    /// The output to hold capacity for: what the open calls would generate in a window, less the last window's output.
    /// In steady traffic that is near zero. It uses the generation rate, because short calls end first and so bias
    /// the mean output at first.
    ///
    /// For example, 100 calls are open, and each generates 600 tokens in 20 s, which is 180,000 tokens a minute. If
    /// the last minute had 150,000, then 30,000 are held.
    pub fn compute_held_output(&self, counter: &SlidingWindowCounter, window: Duration) -> f64 {
        let growth = self.estimate_output_per_window(counter, window) - counter.totals.output;
        let expected = counter.in_flight.expected_output;
        growth.min(MAX_HELD_FACTOR * expected).min(counter.totals.caps.max(expected)).max(0.0)
    }

    /// How much of the counter's output was generated before the window began. It is above zero only if calls
    /// outlast the window, and more of them have ended than usual.
    pub fn estimate_early_output(&self, counter: &SlidingWindowCounter, window: Duration) -> f64 {
        let excess = counter.totals.output - self.estimate_output_per_window(counter, window);
        excess.max(0.0) * (1.0 - self.count_calls_in(window)).max(0.0)
    }

    fn estimate_output_per_window(&self, counter: &SlidingWindowCounter, window: Duration) -> f64 {
        let tracked_calls = counter.in_flight.calls - counter.in_flight.untracked_calls;
        tracked_calls * self.output.mean * self.count_calls_in(window)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Amounts, InFlightTotals,
        testing::{build_call, secs},
    };

    #[test]
    fn only_output_beyond_the_last_windows_is_held() {
        let mut forecast = Forecast::default();
        forecast.record_call(
            &ReservationSpec { output_cap: 4000, ..build_call(1) },
            600,
            601.0,
            secs(20),
        );
        for (last_output, expected) in [(150_000.0, 30_000.0), (200_000.0, 0.0), (0.0, 120_000.0)] {
            let mut counter = SlidingWindowCounter::default();
            counter.add_amounts(
                secs(60),
                Amounts { caps: 4e5, ..Amounts::from_calls(0.0, 0.0, last_output) },
            );
            counter.in_flight =
                InFlightTotals { calls: 100.0, expected_output: 6e4, ..InFlightTotals::default() };
            assert!((forecast.compute_held_output(&counter, secs(60)) - expected).abs() < 20.0);
        }
    }
}
