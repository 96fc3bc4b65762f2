//! One counter: buckets by expiry time, and totals over its open reservations.

use std::{collections::BTreeMap, ops::AddAssign};

use serde::{Deserialize, Serialize};

use crate::{Amounts, Time};

/// Sums over a counter's open reservations.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct InFlightTotals {
    pub calls: f64,
    /// The background calls among them that nobody polls. The two token sums exclude them.
    pub untracked_calls: f64,
    pub input: f64,
    pub expected_output: f64,
}

impl AddAssign for InFlightTotals {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.untracked_calls += other.untracked_calls;
        self.input += other.input;
        self.expected_output += other.expected_output;
    }
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Origin {
    Ledger,
    /// It was charged to Redis before degraded mode, so no offline record accounts for it.
    Inherited,
}

#[derive(Clone, Debug)]
pub(crate) struct SlidingWindowCounter {
    /// By expiry time.
    pub buckets: BTreeMap<(Time, Origin), Amounts>,
    /// The sum of the buckets and of any tentative grants.
    pub totals: Amounts,
    /// The part of `totals` whose origin is [`Origin::Inherited`].
    pub inherited: Amounts,
    pub in_flight: InFlightTotals,
    /// The sum of all buckets that have expired since this counter was created.
    pub expired: Amounts,
    /// `totals` and `in_flight` as they were before the tentative grants, if there are any.
    pub(super) confirmed: Option<(Amounts, InFlightTotals)>,
}

impl Default for SlidingWindowCounter {
    fn default() -> Self {
        Self::new()
    }
}

impl SlidingWindowCounter {
    pub(super) const fn new() -> Self {
        Self {
            buckets: BTreeMap::new(),
            totals: Amounts::ZERO,
            inherited: Amounts::ZERO,
            in_flight: InFlightTotals {
                calls: 0.0,
                untracked_calls: 0.0,
                input: 0.0,
                expected_output: 0.0,
            },
            expired: Amounts::ZERO,
            confirmed: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.buckets.is_empty() && self.in_flight.calls == 0.0
    }

    pub fn sum_expiring_by(&self, time: Time) -> Amounts {
        let buckets = self.buckets.range(..=(time, Origin::Inherited));
        buckets.fold(Amounts::ZERO, |sum, (_, amounts)| sum + *amounts)
    }

    pub(super) fn set_bucket(&mut self, expires_at: Time, origin: Origin, amounts: Amounts) {
        let delta =
            amounts - self.buckets.insert((expires_at, origin), amounts).unwrap_or_default();
        self.totals += delta;
        if origin == Origin::Inherited {
            self.inherited += delta;
        }
    }

    pub fn add_amounts(&mut self, expires_at: Time, amounts: Amounts) {
        *self.buckets.entry((expires_at, Origin::Ledger)).or_default() += amounts;
        self.totals += amounts;
    }

    pub fn drop_expired(&mut self, now: Time) {
        while let Some(bucket) = self.buckets.first_entry().filter(|bucket| bucket.key().0 <= now) {
            let ((_, origin), amounts) = bucket.remove_entry();
            self.totals -= amounts;
            self.expired += amounts;
            if origin == Origin::Inherited {
                self.inherited -= amounts;
            }
        }
    }
}
