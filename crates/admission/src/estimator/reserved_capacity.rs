//! Capacity that only high priority may use. A granted token is charged for a whole window, so high priority has
//! short waits only if the lower priorities leave some capacity unused.
//!
//! Charges expire continuously from a full pool, and high priority is served first. So the unused capacity need
//! only cover a burst: how far recent high-priority grants were ahead of the expiries.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::WindowedMax;
use crate::{Amounts, Time};

const MEMORY_WINDOWS: u32 = 3;
const SAFETY_FACTOR: f64 = 1.4;
/// So that the lower priorities still progress when high priority alone could fill the pool.
const MAX_ESTIMATED_SHARE: f64 = 0.9;

/// The recent maximum of high priority's usage in a window, and in a burst.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct ReservedCapacity {
    window: PeakUsage,
    burst: PeakUsage,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
struct PeakUsage {
    tokens: WindowedMax,
    requests: WindowedMax,
}

impl PeakUsage {
    fn record_sample(&mut self, now: Time, window: Duration, amounts: Amounts) {
        self.tokens.record_sample(now, MEMORY_WINDOWS * window, amounts.tokens);
        self.requests.record_sample(now, MEMORY_WINDOWS * window, amounts.requests);
    }

    fn get_max(&self, now: Time, window: Duration) -> Amounts {
        let tokens = self.tokens.get_max(now, MEMORY_WINDOWS * window);
        let requests = self.requests.get_max(now, MEMORY_WINDOWS * window);
        Amounts { requests, tokens, completed_tokens: tokens, ..Amounts::ZERO }
    }
}

/// How far high-priority grants are ahead of the expiries from the pool's counter.
#[derive(Default)]
pub(crate) struct BurstTracker {
    size: Amounts,
    last_expired: Amounts,
}

impl BurstTracker {
    /// `expired` is the counter's cumulative expiries. Returns the burst's new size.
    pub fn record_grant(&mut self, grant: Amounts, expired: Amounts) -> Amounts {
        let last_expired = std::mem::replace(&mut self.last_expired, expired);
        // A counter that was reloaded counts from zero again.
        let remaining = if last_expired.fits_in(expired) {
            self.size - (expired - last_expired)
        } else {
            Amounts::ZERO
        };
        self.size = remaining.max(Amounts::ZERO) + grant;
        self.size
    }
}

impl ReservedCapacity {
    pub fn record_usage(&mut self, now: Time, window: Duration, usage: Amounts) {
        self.window.record_sample(now, window, usage);
    }

    pub fn record_burst(&mut self, now: Time, window: Duration, burst: Amounts) {
        self.burst.record_sample(now, window, burst);
    }

    pub fn get_peak_usage(&self, now: Time, window: Duration) -> Amounts {
        self.window.get_max(now, window)
    }

    /// High priority's total demand in a window, given its `usage` of the current one.
    pub fn estimate_demand(&self, now: Time, window: Duration, usage: Amounts) -> Amounts {
        let with_burst = usage + self.burst.get_max(now, window) * SAFETY_FACTOR;
        (self.get_peak_usage(now, window) * SAFETY_FACTOR).min(with_burst)
    }

    /// The capacity to reserve for `demand`. It is at least `floor`, and leaves at least one request.
    pub fn clamp_demand(demand: Amounts, floor: Amounts, limits: Amounts) -> Amounts {
        let reserved = demand.min(limits * MAX_ESTIMATED_SHARE).max(floor);
        Amounts { requests: reserved.requests.ceil().min(limits.requests - 1.0), ..reserved }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    fn from_tokens(tokens: f64) -> Amounts {
        Amounts::from_calls(0.0, tokens, 0.0)
    }

    #[test]
    fn a_burst_is_the_grants_less_the_expiries() {
        let mut tracker = BurstTracker::default();
        let sizes = [0.0, 30.0, 500.0]
            .map(|expired| tracker.record_grant(from_tokens(100.0), from_tokens(expired)).tokens);
        assert_eq!(sizes, [100.0, 170.0, 100.0]);
    }

    #[test]
    fn demand_includes_a_burst_for_three_windows_but_stays_near_the_peak_usage() {
        let mut reserved = ReservedCapacity::default();
        reserved.record_usage(secs(0), secs(60), from_tokens(400.0));
        reserved.record_burst(secs(0), secs(60), from_tokens(100.0));
        let estimate =
            |(now, usage)| reserved.estimate_demand(secs(now), secs(60), from_tokens(usage)).tokens;
        let demands = [(180, 200.0), (180, 400.0), (180, 500.0), (225, 0.0)].map(estimate);
        assert_eq!(demands, [340.0, 540.0, 560.0, 0.0]);
    }
}
