//! Slows a pool's growth after a 429 that is about acceleration, and not about a limit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Time;

const MIN_SPEED: f64 = 0.05;
const MAX_WINDOWS: u32 = 16;

/// The rate rises linearly from `initial_speed` to that of the limit.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub(crate) struct SlowRamp {
    started_at: Time,
    duration: Duration,
    initial_speed: f64,
}

impl SlowRamp {
    /// `usage_share` is the fraction of the limit that the last window used. The first ramp lasts a
    /// window, and one that interrupts another lasts twice as long as that one.
    pub fn restart(&mut self, now: Time, window: Duration, usage_share: f64) {
        let is_active = now < self.started_at + self.duration;
        let duration =
            if is_active { (2 * self.duration).min(MAX_WINDOWS * window) } else { window };
        let initial_speed = usage_share.min(self.get_speed(now)).max(MIN_SPEED);
        *self = Self { started_at: now, duration, initial_speed };
    }

    /// A fraction of the limit's rate.
    pub fn get_speed(&self, now: Time) -> f64 {
        let elapsed = now.saturating_sub(self.started_at);
        if elapsed >= self.duration {
            return 1.0;
        }
        self.initial_speed + (1.0 - self.initial_speed) * elapsed.div_duration_f64(self.duration)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn the_rate_rises_from_current_usage_and_more_slowly_after_each_429() {
        let mut ramp = SlowRamp::default();
        ramp.restart(secs(0), secs(60), 0.25);
        assert_eq!([0, 30, 60].map(|now| ramp.get_speed(secs(now))), [0.25, 0.625, 1.0]);
        ramp.restart(secs(30), secs(60), 0.5);
        assert_eq!([30, 90, 150].map(|now| ramp.get_speed(secs(now))), [0.5, 0.75, 1.0]);
    }
}
