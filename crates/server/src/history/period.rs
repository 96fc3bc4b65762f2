//! Usage in one period, and the rings of periods that a team's history keeps.
//!
//! A period is the field `RING INDEX` of the history. When a ring comes round, a newer period takes the
//! place of the oldest, so history has a bounded size and needs no clearing.

use std::{cmp::Reverse, collections::HashMap, time::Duration};

use quotapool_admission::Time;
use serde::{Deserialize, Serialize};

use super::Counts;

/// Stands for the smallest callers of a period that has too many. No real name has braces.
pub(crate) const OTHERS: &str = "{others}";

#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Ring {
    name: &'static str,
    pub step: Duration,
    pub length: u64,
    max_rows: usize,
}

impl Ring {
    pub const QUARTER_MINUTES: Self = Self::new("15s", Duration::from_secs(15), 64, 1000);
    pub const MINUTES: Self = Self::new("1m", Duration::from_mins(1), 64, 1000);
    pub const QUARTER_HOURS: Self = Self::new("15m", Duration::from_mins(15), 100, 1000);
    pub const HOURS: Self = Self::new("1h", Duration::from_hours(1), 8 * 24, 5000);
    pub const DAYS: Self = Self::new("1d", Duration::from_hours(24), 400, 5000);
    pub const ALL: [Self; 5] =
        [Self::QUARTER_MINUTES, Self::MINUTES, Self::QUARTER_HOURS, Self::HOURS, Self::DAYS];

    const fn new(name: &'static str, step: Duration, length: u64, max_rows: usize) -> Self {
        Self { name, step, length, max_rows }
    }

    /// Periods are numbered from the Unix epoch.
    pub fn number_at(self, time: Time) -> u64 {
        time.as_secs() / self.step.as_secs()
    }

    pub fn start_of(self, number: u64) -> Time {
        Time::from_secs(number * self.step.as_secs())
    }

    pub fn field(self, number: u64) -> String {
        format!("{} {}", self.name, number % self.length)
    }
}

/// By model and caller.
pub(crate) type Rows<'a> = HashMap<(&'a str, &'a str), Counts>;

/// As it is stored, in MessagePack.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Period<'a> {
    pub number: u64,
    /// A model, a caller and their counts.
    #[serde(borrow)]
    pub rows: Vec<(&'a str, &'a str, Counts)>,
}

impl<'a> Period<'a> {
    pub fn decode(stored: &'a [u8]) -> Self {
        rmp_serde::from_slice(stored).unwrap_or_default()
    }

    /// The value of a field once a period's rows have been added, unless it holds a later period.
    pub fn with_rows(self, ring: Ring, number: u64, mut rows: Rows<'a>) -> Option<Vec<u8>> {
        let earlier = (self.number <= number)
            .then_some(self.rows)?
            .into_iter()
            .filter(|_| self.number == number);
        earlier.for_each(|(model, caller, counts)| {
            *rows.entry((model, caller)).or_default() += counts
        });
        let mut rows =
            Vec::from_iter(rows.into_iter().filter(|(_, counts)| *counts != Counts::default()));
        rows.sort_unstable_by_key(|(names, counts)| {
            (names.1 == OTHERS, Reverse(counts.sum_tokens()), *names)
        });
        let mut others = Rows::new();
        for ((model, _), counts) in rows.split_off(rows.len().min(ring.max_rows)) {
            *others.entry((model, OTHERS)).or_default() += counts;
        }
        let rows =
            rows.into_iter().chain(others).map(|((model, caller), counts)| (model, caller, counts));
        Some(
            rmp_serde::to_vec(&Period { number, rows: rows.collect() })
                .expect("plain data encodes"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rows<'a>(callers: &[(&'a str, i64)]) -> Rows<'a> {
        let counts = |input| Counts { requests: 1, input, ..Counts::default() };
        callers.iter().map(|&(caller, input)| (("m", caller), counts(input))).collect()
    }

    #[test]
    fn the_smallest_callers_are_added_up_and_a_later_period_replaces_an_earlier() {
        let ring = Ring { max_rows: 2, ..Ring::DAYS };
        let first =
            Period::default().with_rows(ring, 7, rows(&[("a", 5), ("b", 1), ("c", 9)])).unwrap();
        let second =
            Period::decode(&first).with_rows(ring, 7, rows(&[("d", 20), ("c", 1)])).unwrap();
        let next = Period::decode(&second).with_rows(ring, 407, rows(&[("a", 2)])).unwrap();
        let inputs = |stored| {
            Vec::from_iter(Period::decode(stored).rows.iter().map(|row| (row.1, row.2.input)))
        };
        assert_eq!(inputs(&second), [("d", 20), ("c", 10), (OTHERS, 6)]);
        assert_eq!(inputs(&next), [("a", 2)]);
        assert_eq!(Period::decode(&next).with_rows(ring, 7, rows(&[("a", 2)])), None);
    }
}
