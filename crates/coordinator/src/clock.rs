//! This coordinator's estimate of the ledger's clock. Each request states the times that it allows, so a
//! step of Redis's own clock does not move the windows.

use std::time::Duration;

use quotapool_admission::Time;

/// How far the ledger's clock may be ahead of this host's, until the ledger has answered.
const MAX_SKEW: Duration = Duration::from_secs(60);

/// One instant on each of the three clocks.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Now {
    /// The driver's monotonic clock.
    pub local: Duration,
    pub ledger: Time,
    pub wall: Time,
}

impl Now {
    /// The ledger time in the whole milliseconds that records hold.
    pub fn to_stored_time(self) -> Time {
        Time::from_millis(to_millis(self.ledger))
    }

    /// The instant at an earlier `local` time, by the present offsets of the other two clocks.
    pub fn rewind_to(self, local: Duration) -> Self {
        let elapsed = self.local.saturating_sub(local);
        Self {
            local,
            ledger: self.ledger.saturating_sub(elapsed),
            wall: self.wall.saturating_sub(elapsed),
        }
    }

    pub fn to_wall_time(self, ledger_time: Time) -> Time {
        (self.wall + ledger_time).saturating_sub(self.ledger)
    }
}

pub(crate) fn to_millis(time: Time) -> u64 {
    time.as_secs().saturating_mul(1000).saturating_add(time.subsec_millis().into())
}

/// The times at which the ledger may date a request. It takes `likely` if its own time is after `latest`.
#[derive(Debug, PartialEq)]
pub(crate) struct AllowedTimes {
    pub earliest: Time,
    pub likely: Time,
    pub latest: Time,
}

pub(crate) struct Clock {
    /// The ledger's time less the local one: the greatest lower bound that replies have given.
    ledger_offset: Option<Duration>,
    wall_offset: Duration,
}

impl Clock {
    /// `started_at` is the wall time at local time zero.
    pub fn new(started_at: Time) -> Self {
        Self { ledger_offset: None, wall_offset: started_at }
    }

    pub fn get_now(&self, local: Duration) -> Now {
        Now { local, ledger: local + self.get_offset(), wall: local + self.wall_offset }
    }

    pub fn to_local_time(&self, ledger_time: Time) -> Duration {
        ledger_time.saturating_sub(self.get_offset())
    }

    pub fn get_allowed_times(&self, local: Duration, tolerance: Duration) -> AllowedTimes {
        let likely = local + self.get_offset();
        match self.ledger_offset {
            None => AllowedTimes { earliest: Time::ZERO, likely, latest: likely + MAX_SKEW },
            Some(_) => AllowedTimes { earliest: likely, likely, latest: likely + tolerance },
        }
    }

    pub fn record_reply(&mut self, local: Duration, ledger_time: Time) {
        self.ledger_offset = self.ledger_offset.max(Some(ledger_time.saturating_sub(local)));
    }

    /// Replaces the estimate, even with an earlier time.
    pub fn set_ledger_time(&mut self, local: Duration, ledger_time: Time) {
        self.ledger_offset = Some(ledger_time.saturating_sub(local));
    }

    pub fn set_wall_time(&mut self, local: Duration, wall_time: Time) {
        self.wall_offset = wall_time.saturating_sub(local);
    }

    fn get_offset(&self) -> Duration {
        self.ledger_offset.unwrap_or(self.wall_offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    #[test]
    fn a_slow_reply_does_not_set_the_estimate_back() {
        let mut clock = Clock::new(secs(1000));
        clock.record_reply(secs(1), secs(501));
        clock.record_reply(secs(5), secs(502));
        let allowed = AllowedTimes { earliest: secs(506), likely: secs(506), latest: secs(507) };
        assert_eq!(clock.get_allowed_times(secs(6), secs(1)), allowed);
    }

    #[test]
    fn wall_time_follows_the_host_and_not_the_ledger() {
        let mut clock = Clock::new(secs(1000));
        clock.record_reply(secs(0), secs(500));
        clock.set_wall_time(secs(10), secs(9000));
        assert_eq!(clock.get_now(secs(10)).to_wall_time(secs(507)), secs(8997));
    }
}
