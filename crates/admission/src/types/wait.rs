//! An estimated wait, with its main reason.

use std::time::Duration;

const MAX_ESTIMATED_WAIT: Duration = Duration::from_hours(365 * 24);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum WaitReason {
    Requests,
    Tokens,
    Background,
    CallerShare,
    ProviderPause,
    QueueFull,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Wait {
    pub time: Duration,
    pub reason: WaitReason,
}

impl Wait {
    /// Rounds up to the whole milliseconds of the ledger's clock.
    pub(crate) fn from_seconds(seconds: f64, reason: WaitReason) -> Self {
        let time = Duration::from_millis((seconds * 1e3).ceil() as u64);
        Self { time: time.min(MAX_ESTIMATED_WAIT), reason }
    }

    pub(crate) fn add_time(self, time: Duration) -> Self {
        Self { time: self.time + time, ..self }
    }

    /// Returns `self` if the times are equal.
    pub(crate) fn select_longer(self, other: Self) -> Self {
        if other.time > self.time { other } else { self }
    }
}
