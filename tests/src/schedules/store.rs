//! The store's side of the faults.

use std::time::Duration;

use quotapool_coordinator::ledger::{
    Key, Script, ScriptCall, StoreError, StoreErrorKind, UsageCounts, decode_usage,
};
use quotapool_sim::cluster::{Backend, EPOCH, Exchange};
use quotapool_store::EmbeddedStore;

use crate::harness::secs;

const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// A store that is down, hangs, forgets, or loses replies, as its fields say.
#[derive(Default)]
pub struct FaultyStore {
    pub store: EmbeddedStore,
    pub down_until: Duration,
    pub hung_until: Duration,
    /// Until then it runs only cleanups.
    pub full_until: Duration,
    pub drops_notifications_until: Duration,
    /// Coordinators that cannot reach it, and until when.
    pub partitions: Vec<(usize, Duration)>,
    /// The coordinator whose next reply is late by this much, and lost if that is past the timeout.
    pub slow_reply: Option<(usize, Duration)>,
    pub delayed_calls: Vec<ScriptCall>,
    /// How far its clock is off.
    pub ahead: Duration,
    pub behind: Duration,
}

impl FaultyStore {
    /// The calls and tokens in the usage list, which nothing rolls up here.
    pub fn sum_usage(&mut self) -> (u64, u64) {
        let items = self.store.keyspace.get_list_mut(Key::Usage.format_name("default").as_bytes());
        let mut total = UsageCounts::default();
        items.iter().flat_map(|item| decode_usage(item)).for_each(|row| total += row.counts);
        (total.requests.max(0) as u64, total.sum_tokens().max(0) as u64)
    }
}

impl Backend for FaultyStore {
    fn exchange(&mut self, coordinator: usize, call: ScriptCall, now: Duration) -> Exchange {
        let failure = |delay| Exchange {
            result: Err(StoreError::new("a fault")),
            delay,
            notifications: Vec::new(),
        };
        if now < self.down_until
            || self.partitions.iter().any(|&(who, until)| who == coordinator && now < until)
        {
            return failure(secs(0.001));
        }
        if now < self.full_until && call.script == Script::Ledger {
            let error = StoreError { kind: StoreErrorKind::OutOfMemory, message: "OOM".into() };
            return Exchange { result: Err(error), ..failure(secs(0.001)) };
        }
        if now + CALL_TIMEOUT <= self.hung_until {
            self.delayed_calls.push(call);
            return failure(CALL_TIMEOUT);
        }
        let runs_at = now.max(self.hung_until);
        // Redis runs what it had received, though the callers have timed out.
        for delayed in std::mem::take(&mut self.delayed_calls) {
            let result =
                self.store.run_script(&delayed, EPOCH + runs_at + self.ahead - self.behind);
            assert!(result.is_ok(), "the script failed: {result:?}");
        }
        let result = self.store.run_script(&call, EPOCH + runs_at + self.ahead - self.behind);
        assert!(result.is_ok(), "the script failed: {result:?}");
        let slow = self.slow_reply.take_if(|(who, _)| *who == coordinator);
        match runs_at - now + slow.map_or(secs(0.001), |(_, delay)| delay) {
            delay if delay >= CALL_TIMEOUT => failure(CALL_TIMEOUT),
            delay if now < self.drops_notifications_until => {
                Exchange { result, delay, notifications: Vec::new() }
            }
            delay => Exchange {
                result,
                delay,
                notifications: self.store.keyspace.get_published().to_vec(),
            },
        }
    }
}
