//! A margin for callers that send their calls later than the send timeout allows.
//!
//! A call that arrives late expires late from the provider's window, so the provider still counts some of what has
//! expired from ours. A 429 returns at once, so the time from its grant to its report measures the delay. If that
//! exceeds the maximum by 3 s, a pool with a window of 60 s keeps a margin of 3 s of its rate, times a safety factor.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::CONFIRMATION_WINDOWS;
use crate::Time;

/// A later 429 is more likely a failure within a stream, or a slow report.
const MAX_DELAY_WINDOWS: f64 = 1.0 / 6.0;
const DECAY_WINDOWS: u32 = 60;
/// Calls do not expire evenly, so the margin is this multiple of the mean.
const SAFETY_FACTOR: f64 = 1.5;

/// Delays are fractions of the window.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct SendDelayEstimator {
    #[serde(rename = "windows")]
    delay: f64,
    #[serde(rename = "seen_at")]
    updated_at: Time,
    /// The last delay and its time. A margin needs two samples.
    #[serde(default)]
    last_sample: (f64, Time),
}

impl SendDelayEstimator {
    /// `excess_delay` is the time from the grant to the 429, less the maximum send delay.
    pub fn on_rate_limited(&mut self, now: Time, window: Duration, excess_delay: Duration) {
        let delay = excess_delay.div_duration_f64(window);
        if delay == 0.0 || delay > MAX_DELAY_WINDOWS {
            return;
        }
        let (last_delay, last_at) = std::mem::replace(&mut self.last_sample, (delay, now));
        let is_confirmed = last_delay > 0.0 && now < last_at + CONFIRMATION_WINDOWS * window;
        let delay = delay.max(last_delay);
        if is_confirmed && delay > self.get_decayed_delay(now, window) {
            self.delay = delay;
            self.updated_at = now;
        }
    }

    /// The fraction of each limit to leave unused.
    pub fn get_margin(&self, now: Time, window: Duration) -> f64 {
        SAFETY_FACTOR * self.get_decayed_delay(now, window)
    }

    fn get_decayed_delay(&self, now: Time, window: Duration) -> f64 {
        let decay = now.saturating_sub(self.updated_at).div_duration_f64(DECAY_WINDOWS * window);
        self.delay * (1.0 - decay).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn the_longest_confirmed_delay_sets_a_margin_that_decays_and_a_failure_in_a_long_stream_sets_none()
     {
        let mut estimator = SendDelayEstimator::default();
        estimator.on_rate_limited(secs(0), secs(60), secs(2));
        assert_eq!(estimator.get_margin(secs(0), secs(60)), 0.0);
        for delay in [4, 1, 30] {
            estimator.on_rate_limited(secs(0), secs(60), secs(delay));
        }
        let get_percent = |now| (100.0 * estimator.get_margin(secs(now), secs(60))).round();
        assert_eq!([0, 1800, 3600].map(get_percent), [10.0, 5.0, 0.0]);
    }
}
