//! The usage that transactions append to a list, until it is rolled up into the history.

use std::ops::AddAssign;

use quotapool_admission::{Name, Usage};
use serde::{Deserialize, Serialize};

use super::counters::Sign;
use crate::{migration, record::Record};

/// The counts are signed, since a late commit subtracts what was counted when its call expired.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct UsageCounts {
    pub requests: i64,
    pub input: i64,
    pub cached_input: i64,
    pub output: i64,
}

impl UsageCounts {
    /// `sign` is 1 or -1.
    pub fn of_call(usage: Usage, sign: i64) -> Self {
        let [input, cached_input, output] =
            [usage.input, usage.cached_input, usage.output].map(|count| sign * i64::from(count));
        Self { requests: sign, input, cached_input, output }
    }

    pub fn sum_tokens(&self) -> i64 {
        self.input + self.output
    }
}

impl AddAssign for UsageCounts {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.input += other.input;
        self.cached_input += other.cached_input;
        self.output += other.output;
    }
}

/// The usage of one caller and model in one second of wall time.
#[derive(Debug, Deserialize, PartialEq, Serialize)]
pub struct UsageRow {
    pub second: u32,
    pub model: Name,
    pub caller: Name,
    pub counts: UsageCounts,
}

#[derive(Default)]
pub(crate) struct UsageRows(Vec<UsageRow>);

impl UsageRows {
    pub fn add_record(&mut self, record: &Record, sign: Sign) {
        let Some(usage) = record.get_usage().filter(|_| record.usage_second > 0) else { return };
        let counts = UsageCounts::of_call(usage, if sign == Sign::Add { 1 } else { -1 });
        let (second, model, caller) =
            (record.usage_second, &record.route.model, &record.route.caller);
        let is_same = |row: &&mut UsageRow| {
            row.second == second && row.caller == *caller && row.model == *model
        };
        match self.0.iter_mut().find(is_same) {
            Some(row) => row.counts += counts,
            None => self.0.push(UsageRow {
                second,
                model: model.clone(),
                caller: caller.clone(),
                counts,
            }),
        }
    }

    /// An item of the list is one or more MessagePack rows.
    pub fn encode(&self, out: &mut Vec<u8>) {
        for row in self.0.iter().filter(|row| row.counts != UsageCounts::default()) {
            rmp_serde::encode::write(out, row).expect("plain data encodes");
        }
    }
}

/// The rows of one item of the list.
pub fn decode_usage(mut item: &[u8]) -> Vec<UsageRow> {
    migration::decode_format_2_usage(item)
        .unwrap_or_else(|| std::iter::from_fn(|| rmp_serde::from_read(&mut item).ok()).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, build_open_record, get_now_at, secs};

    #[test]
    fn a_late_commit_subtracts_the_expiry_from_the_second_that_it_was_counted_in() {
        let mut rows = UsageRows::default();
        rows.add_record(&build_open_record().expire(get_now_at(secs(140))), Sign::Subtract);
        rows.add_record(&build_committed_record(), Sign::Add);
        rows.add_record(&build_committed_record(), Sign::Add);
        let mut item = Vec::new();
        rows.encode(&mut item);
        let decoded =
            decode_usage(&item).into_iter().map(|row| (row.second, row.counts.sum_tokens()));
        assert_eq!(Vec::from_iter(decoded), [(130, -1000), (110, 1900)]);
    }
}
