//! After a 429, a pool or the team's background calls pause, and their rate then ramps back up.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Priority, ProviderReport, Time};

const INITIAL_DELAY: Duration = Duration::from_millis(500);
const MAX_DELAY: Duration = Duration::from_secs(30);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(180);
/// The fraction of the full rate at which a ramp begins.
const RESUME_SPEED: f64 = 0.25;
/// A ramp lasts this multiple of its pause, up to a fraction of the window.
const RAMP_FACTOR: u32 = 4;
const MAX_RAMP_WINDOWS: f64 = 0.25;
/// One source's 429 pauses the other sources for no longer, unless one of them confirms it.
const MAX_UNCONFIRMED_PAUSE: Duration = Duration::from_secs(1);

/// No single response pauses a pool for longer, whatever its Retry-After. The next call is then a probe.
pub(crate) fn get_max_backoff(window: Duration) -> Duration {
    window.min(MAX_RETRY_AFTER)
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Backoff {
    began_at: Time,
    pub ends_at: Time,
    #[serde(rename = "ramp")]
    ramp_duration: Duration,
    /// The exponential delay, which applies if a 429 has no Retry-After.
    #[serde(rename = "backoff")]
    delay: Duration,
    /// While this is set, the pause needs no confirmation. A request of a higher priority clears it.
    #[serde(rename = "undoubted_up_to")]
    pub probe_above_priority: Option<Priority>,
}

impl Backoff {
    pub fn get_remaining(&self, now: Time) -> Duration {
        self.ends_at.saturating_sub(now)
    }

    /// The fraction of its full rate that the pool has regained.
    pub fn get_speed(&self, now: Time) -> f64 {
        if now >= self.ends_at + self.ramp_duration {
            return 1.0;
        }
        let elapsed = now.saturating_sub(self.ends_at);
        RESUME_SPEED + (1.0 - RESUME_SPEED) * elapsed.div_duration_f64(self.ramp_duration)
    }

    /// Returns whether the 429 began a new pause. That of a call which was granted before the last pause began
    /// only extends that pause. `min_delay` is the wait that the headers' counts imply.
    pub fn on_rate_limited(
        &mut self,
        now: Time,
        window: Duration,
        granted_at: Time,
        report: &ProviderReport,
        min_delay: Duration,
    ) -> bool {
        let is_first = self.delay.is_zero();
        let is_new = is_first || now >= self.ends_at && granted_at > self.began_at;
        let mut duration = report.retry_after.unwrap_or_default();
        if is_new {
            // A 429 within twice the ramp's duration means that the last pause was too short.
            let is_repeated = !is_first && now < self.ends_at + 2 * self.ramp_duration;
            let delay = if is_repeated { (2 * self.delay).min(MAX_DELAY) } else { INITIAL_DELAY };
            *self = Self { began_at: now, ends_at: now, delay, ..Self::default() };
            if duration.is_zero() {
                duration = delay.mul_f32(1.0 + report.jitter / 2.0).max(min_delay).min(MAX_DELAY);
            }
        }
        let duration =
            Duration::from_millis(duration.min(get_max_backoff(window)).as_millis() as u64);
        if !duration.is_zero() && now + duration > self.ends_at {
            self.ends_at = now + duration;
            self.ramp_duration = (RAMP_FACTOR * duration).min(window.mul_f64(MAX_RAMP_WINDOWS));
        }
        is_new
    }

    /// Shortens a pause that needs confirmation to `confirmed_until`, but not below [`MAX_UNCONFIRMED_PAUSE`].
    /// Returns whether it changed.
    pub fn cap_if_unconfirmed(&mut self, confirmed_until: Time) -> bool {
        let ends_at = confirmed_until.max(self.began_at + MAX_UNCONFIRMED_PAUSE);
        let is_shortened = ends_at < self.ends_at && self.probe_above_priority.is_none();
        if is_shortened {
            self.ends_at = ends_at;
            self.ramp_duration = self.ramp_duration.min(ends_at - self.began_at);
        }
        is_shortened
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    fn record_429(
        backoff: &mut Backoff,
        now: Time,
        granted_at: Time,
        retry_after: Option<u64>,
    ) -> bool {
        let report = ProviderReport {
            is_rate_limited: true,
            retry_after: retry_after.map(secs),
            ..Default::default()
        };
        backoff.on_rate_limited(now, secs(60), granted_at, &report, Duration::ZERO)
    }

    #[test]
    fn a_pause_lasts_for_retry_after_and_the_rate_then_ramps_up_from_a_quarter() {
        let mut backoff = Backoff::default();
        assert_eq!(backoff.get_speed(secs(0)), 1.0);
        record_429(&mut backoff, secs(10), secs(9), Some(2));
        assert_eq!(backoff.get_remaining(secs(11)), secs(1));
        assert_eq!([12, 16, 20].map(|now| backoff.get_speed(secs(now))), [0.25, 0.625, 1.0]);
    }

    #[test]
    fn a_later_calls_429_doubles_the_delay_and_an_earlier_calls_does_not() {
        let mut backoff = Backoff::default();
        assert!(record_429(&mut backoff, secs(10), secs(9), None));
        assert!(!record_429(&mut backoff, secs(11), secs(9), None));
        assert!(record_429(&mut backoff, secs(12), secs(11), None));
        assert_eq!(backoff.get_remaining(secs(12)), secs(1));
    }

    #[test]
    fn an_unconfirmed_pause_is_capped_at_a_second() {
        let mut backoff = Backoff::default();
        record_429(&mut backoff, secs(10), secs(9), Some(30));
        assert!(!backoff.cap_if_unconfirmed(secs(40)));
        assert!(backoff.cap_if_unconfirmed(Time::ZERO));
        assert_eq!(backoff.ends_at, secs(11));
    }
}
