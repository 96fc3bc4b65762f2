//! The retry loop of a simulated worker, as Meta advises it.

use std::time::Duration;

use quotapool_mock::META_WINDOW;
use rand::{Rng, RngExt};

// For a one-minute window; they shrink with a shorter one.
const FIRST_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(30);
const MAX_ATTEMPTS: u32 = 6;

/// How long to wait after an attempt drew a 429, or nothing if that was the last.
pub(crate) fn delay(
    attempt: u32,
    window: Duration,
    retry_after: Duration,
    rng: &mut impl Rng,
) -> Option<Duration> {
    (attempt < MAX_ATTEMPTS).then(|| {
        let delay = (FIRST_DELAY * 2u32.pow(attempt - 1))
            .min(MAX_DELAY)
            .mul_f64(window.div_duration_f64(META_WINDOW));
        delay.max(retry_after) + delay.mul_f64(rng.random())
    })
}
