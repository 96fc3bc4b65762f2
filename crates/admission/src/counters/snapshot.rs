//! All of a team's counters, updated from the ledger's log.

use std::{collections::BTreeMap, time::Duration};

use super::{CounterKey, InFlightTotals, Scope, SlidingWindowCounter, sliding_window::Origin};
use crate::{Amounts, Name, Time};

/// Scaled amounts are rounded up to a multiple of the inverse of this, so that they add up exactly.
const SCALED_STEPS_PER_UNIT: f64 = 64.0;

#[derive(Clone, Debug, Default)]
pub struct CounterSnapshot {
    counters: BTreeMap<CounterKey, SlidingWindowCounter>,
    /// By pool, how many callers have a counter.
    caller_counts: BTreeMap<Name, usize>,
    /// No bucket expires before this time.
    next_expiry: Time,
    /// Buckets that expire by this time have been dropped.
    expired_until: Time,
    tentative_keys: Vec<CounterKey>,
}

impl CounterSnapshot {
    pub fn set_bucket(&mut self, key: &CounterKey, expires_at: Time, amounts: Amounts) {
        self.next_expiry = self.next_expiry.min(expires_at);
        self.update_counter(key, |counter| counter.set_bucket(expires_at, Origin::Ledger, amounts));
    }

    pub fn set_in_flight(&mut self, key: &CounterKey, in_flight: InFlightTotals) {
        self.update_counter(key, |counter| counter.in_flight = in_flight);
    }

    /// Applies a transaction's deltas as the ledger did at `applied_at`.
    pub fn apply_deltas(
        &mut self,
        key: &CounterKey,
        applied_at: Time,
        buckets: &[(Time, Amounts)],
        in_flight: InFlightTotals,
    ) {
        let expired_until = self.expired_until.max(applied_at);
        let live = buckets.iter().filter(|(expires_at, _)| *expires_at > expired_until);
        self.next_expiry = live.clone().map(|bucket| bucket.0).fold(self.next_expiry, Time::min);
        self.update_counter(key, |counter| {
            for (expires_at, amounts) in live {
                counter.add_amounts(*expires_at, *amounts);
            }
            counter.in_flight += in_flight;
            // A snapshot that is still loading may see a reservation end without having seen it start.
            if counter.in_flight.calls < 0.0 {
                counter.in_flight = InFlightTotals::default();
            }
        });
    }

    /// A counter's totals as the ledger has them, without tentative grants or inherited usage.
    pub fn get_stored_totals(&self, key: &CounterKey) -> (Amounts, InFlightTotals) {
        let counter = self.get(key);
        let (totals, in_flight) = counter.confirmed.unwrap_or((counter.totals, counter.in_flight));
        (totals - counter.inherited, in_flight)
    }

    pub fn drop_if_idle(&mut self, key: &CounterKey) {
        if self.counters.get(key).is_some_and(SlidingWindowCounter::is_idle) {
            self.counters.remove(key);
            if let Scope::PoolCaller(model, _) = &key.scope {
                self.caller_counts.entry(model.clone()).and_modify(|count| *count -= 1);
            }
        }
    }

    /// The initial counters for degraded mode: these times `share`, with nothing in flight. `estimate_unrecorded`
    /// gives the usage that a counter's buckets lack, which is dated at `now`.
    pub(crate) fn scale_counters(
        &self,
        now: Time,
        share: f64,
        estimate_unrecorded: impl Fn(&CounterKey, &SlidingWindowCounter) -> Amounts,
    ) -> Self {
        let scale_amount =
            |amount: f64| (amount * share * SCALED_STEPS_PER_UNIT).ceil() / SCALED_STEPS_PER_UNIT;
        let mut scaled = Self::default();
        for (key, counter) in &self.counters {
            let mut buckets = BTreeMap::<Time, Amounts>::new();
            for ((expires_at, _), amounts) in &counter.buckets {
                *buckets.entry(*expires_at).or_default() += *amounts;
            }
            *buckets.entry(now + key.period).or_default() += estimate_unrecorded(key, counter);
            for (expires_at, amounts) in buckets.into_iter().filter(|(_, sum)| sum.get_max() > 0.0)
            {
                scaled.update_counter(key, |counter| {
                    counter.set_bucket(expires_at, Origin::Inherited, amounts.map(scale_amount))
                });
            }
        }
        scaled
    }

    /// The buckets of counters whose period is longer than `window`.
    pub fn list_long_buckets(
        &self,
        window: Duration,
    ) -> impl Iterator<Item = (CounterKey, Time, Amounts)> {
        let long = self.counters.iter().filter(move |(key, _)| key.period > window);
        long.flat_map(|(key, counter)| {
            let buckets = counter.buckets.iter();
            buckets.map(|((expires_at, _), amounts)| (key.clone(), *expires_at, *amounts))
        })
    }

    pub(crate) fn drop_expired(&mut self, now: Time) {
        self.expired_until = self.expired_until.max(now);
        if now >= self.next_expiry {
            self.rollback_tentative_grants();
            self.counters.values_mut().for_each(|counter| counter.drop_expired(now));
            let first_keys =
                self.counters.values().filter_map(|counter| counter.buckets.keys().next());
            self.next_expiry =
                first_keys.map(|(expires_at, _)| *expires_at).min().unwrap_or(Time::MAX);
        }
    }

    /// Counts a grant that the ledger has yet to make. Any other update rolls it back.
    pub fn apply_tentative_grant(
        &mut self,
        key: &CounterKey,
        amounts: Amounts,
        in_flight: InFlightTotals,
    ) {
        let counter = self.get_or_insert(key);
        let is_first = counter.confirmed.is_none();
        counter.confirmed.get_or_insert((counter.totals, counter.in_flight));
        counter.totals += amounts;
        counter.in_flight += in_flight;
        if is_first {
            self.tentative_keys.push(key.clone());
        }
    }

    pub(crate) fn rollback_tentative_grants(&mut self) {
        for key in self.tentative_keys.drain(..) {
            if let Some(counter) = self.counters.get_mut(&key)
                && let Some(confirmed) = counter.confirmed.take()
            {
                (counter.totals, counter.in_flight) = confirmed;
            }
        }
    }

    /// Returns an empty counter if `key` has none.
    pub(crate) fn get(&self, key: &CounterKey) -> &SlidingWindowCounter {
        static EMPTY: SlidingWindowCounter = SlidingWindowCounter::new();
        self.counters.get(key).unwrap_or(&EMPTY)
    }

    pub(crate) fn contains(&self, key: &CounterKey) -> bool {
        self.counters.contains_key(key)
    }

    pub(crate) fn count_callers(&self, model: &Name) -> usize {
        self.caller_counts.get(model).copied().unwrap_or(0)
    }

    pub(crate) fn list_callers<'a>(
        &'a self,
        model: &'a Name,
    ) -> impl Iterator<Item = (&'a Name, &'a SlidingWindowCounter)> {
        let first_key = CounterKey {
            scope: Scope::PoolCaller(model.clone(), Name::min_value()),
            period: Duration::ZERO,
        };
        self.counters.range(first_key..).map_while(move |(key, counter)| match &key.scope {
            Scope::PoolCaller(pool, caller) if pool == model => Some((caller, counter)),
            _ => None,
        })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&CounterKey, &SlidingWindowCounter)> {
        self.counters.iter()
    }

    fn update_counter(&mut self, key: &CounterKey, update: impl FnOnce(&mut SlidingWindowCounter)) {
        self.rollback_tentative_grants();
        // The first lookup saves cloning the key.
        match self.counters.get_mut(key) {
            Some(counter) => update(counter),
            None => update(self.get_or_insert(key)),
        }
    }

    fn get_or_insert(&mut self, key: &CounterKey) -> &mut SlidingWindowCounter {
        self.counters.entry(key.clone()).or_insert_with(|| {
            if let Scope::PoolCaller(model, _) = &key.scope {
                *self.caller_counts.entry(model.clone()).or_default() += 1;
            }
            SlidingWindowCounter::new()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{get_pool_key, secs};

    fn build_snapshot() -> CounterSnapshot {
        let mut snapshot = CounterSnapshot::default();
        for (expires_at, tokens) in [(10, 100.0), (20, 999.0), (20, 300.0)] {
            snapshot.set_bucket(
                &get_pool_key(),
                secs(expires_at),
                Amounts::from_calls(1.0, tokens, 0.0),
            );
        }
        snapshot
    }

    #[test]
    fn setting_a_bucket_replaces_it_and_buckets_expire_on_time() {
        let mut snapshot = build_snapshot();
        for (now, tokens) in [(9, 400.0), (10, 300.0), (20, 0.0)] {
            snapshot.drop_expired(secs(now));
            assert_eq!(snapshot.get(&get_pool_key()).totals.tokens, tokens);
        }
    }

    #[test]
    fn a_tentative_grant_lasts_until_the_next_update() {
        let (mut snapshot, key) = (build_snapshot(), get_pool_key());
        let amounts = Amounts::from_calls(1.0, 50.0, 0.0);
        snapshot.apply_tentative_grant(&key, amounts, InFlightTotals::default());
        assert_eq!(snapshot.get(&key).totals.tokens, 450.0);
        snapshot.set_in_flight(&key, InFlightTotals::default());
        assert_eq!(snapshot.get(&key).totals.tokens, 400.0);
    }

    #[test]
    fn degraded_mode_inherits_its_share_of_each_bucket_and_of_unrecorded_usage() {
        let mut scaled = build_snapshot()
            .scale_counters(secs(5), 0.5, |_, _| Amounts::from_calls(0.0, 0.0, 40.0));
        assert_eq!(scaled.get(&get_pool_key()).inherited.tokens, 220.0);
        scaled.drop_expired(secs(20));
        assert_eq!(scaled.get(&get_pool_key()).totals.tokens, 20.0);
    }
}
