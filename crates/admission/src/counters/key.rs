//! Identifies a counter by the calls that it counts and by its period.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Name;

const BUCKETS_PER_PERIOD: u32 = 240;
/// There are many callers, and their counters in a pool serve only shares and status.
const BUCKETS_PER_CALLER_PERIOD: u32 = 16;
const MIN_BUCKET_WIDTH: Duration = Duration::from_millis(10);

/// Which calls a counter counts.
#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Scope {
    Pool(Name),
    /// The calls to a pool's model that count against another limit of the provider's.
    SeparateLimit(Name),
    /// The high-priority calls of a pool.
    HighPriority(Name),
    /// A pool, and a caller of it.
    PoolCaller(Name, Name),
    /// A caller, in all of the team's pools.
    Caller(Name),
    /// The background calls of all of the team's pools.
    Background,
}

#[derive(Clone, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub struct CounterKey {
    pub scope: Scope,
    pub period: Duration,
}

impl CounterKey {
    /// The interval between expiry times. A charge can outlast its period by `max_send_delay`.
    pub fn compute_bucket_width(&self, max_send_delay: Duration) -> Duration {
        let bucket_count = match self.scope {
            Scope::PoolCaller(..) => BUCKETS_PER_CALLER_PERIOD,
            _ => BUCKETS_PER_PERIOD,
        };
        let width = (self.period.max(max_send_delay) / bucket_count).max(MIN_BUCKET_WIDTH);
        Duration::from_millis(width.as_millis() as u64)
    }
}
