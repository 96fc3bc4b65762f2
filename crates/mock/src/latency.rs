//! How long the provider takes over a call.

use std::ops::Range;
use std::time::Duration;

use rand::{Rng, RngExt};

use crate::META_WINDOW;

const STARTUP_SECONDS: f64 = 0.3;
const INPUT_TOKENS_PER_SECOND: f64 = 50_000.0;
const OUTPUT_TOKENS_PER_SECOND: f64 = 60.0;
const GENERATION_SPREAD: Range<f64> = 0.8..1.3;

/// The two phases of an accepted call. Time on the network is not included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latency {
    /// From arrival until a stream's headers are sent.
    pub first_byte: Duration,
    /// From then until the last token.
    pub generation: Duration,
}

impl Latency {
    /// Splits a recorded `total`, which is for a window of a minute.
    pub fn split_total(total: Duration, input_tokens: u64, window: Duration) -> Self {
        let scale = window.div_duration_f64(META_WINDOW);
        let first_byte = total.min(Duration::from_secs_f64(compute_prefill_seconds(input_tokens)));
        Self {
            first_byte: first_byte.mul_f64(scale),
            generation: (total - first_byte).mul_f64(scale),
        }
    }

    /// Scaled so that a call takes the same fraction of any `window` as it would of a minute.
    pub fn sample(
        input_tokens: u64,
        output_tokens: u64,
        window: Duration,
        rng: &mut impl Rng,
    ) -> Self {
        let scale = window.div_duration_f64(META_WINDOW);
        let reading = compute_prefill_seconds(input_tokens);
        let writing =
            output_tokens as f64 / OUTPUT_TOKENS_PER_SECOND * rng.random_range(GENERATION_SPREAD);
        Self {
            first_byte: Duration::from_secs_f64(reading * scale),
            generation: Duration::from_secs_f64(writing * scale),
        }
    }
}

fn compute_prefill_seconds(input_tokens: u64) -> f64 {
    STARTUP_SECONDS + input_tokens as f64 / INPUT_TOKENS_PER_SECOND
}
