//! Summed changes to counters, and the layout that `lua/counters.lua` stores them in.

use bytes::{Buf, BufMut};
use quotapool_admission::{Amounts, CounterKey, CounterSnapshot, InFlightTotals, Time};
use serde::{Deserialize, Serialize};

use crate::record::{Record, read_counter_name, read_time, write_counter_name, write_time};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sign {
    Add,
    Subtract,
}

#[derive(Debug, Deserialize, Serialize)]
struct CounterDelta {
    key: CounterKey,
    in_flight: InFlightTotals,
    /// By expiry time.
    buckets: Vec<(Time, Amounts)>,
}

/// One transaction's changes. There are few, so they are searched in order.
#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct CounterDeltas(Vec<CounterDelta>);

impl CounterDeltas {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Buckets that have expired by `now` are left out.
    pub fn add_charge(&mut self, record: &Record, sign: Sign, now: Time) {
        let factor = if sign == Sign::Add { 1.0 } else { -1.0 };
        for charge in record.list_charges() {
            let delta = self.get_or_insert(charge.key);
            let InFlightTotals { calls, untracked_calls, input, expected_output } =
                charge.in_flight;
            delta.in_flight += InFlightTotals {
                calls: factor * calls,
                untracked_calls: factor * untracked_calls,
                input: factor * input,
                expected_output: factor * expected_output,
            };
            for (expires_at, amounts) in charge.buckets.into_iter().flatten() {
                if expires_at > now {
                    delta.add_bucket(expires_at, amounts * factor);
                }
            }
        }
    }

    pub fn add_bucket(&mut self, key: &CounterKey, expires_at: Time, amounts: Amounts) {
        self.get_or_insert(key).add_bucket(expires_at, amounts);
    }

    pub fn get_totals(&self, key: &CounterKey) -> (Amounts, InFlightTotals) {
        let Some(delta) = self.0.iter().find(|delta| delta.key == *key) else {
            return Default::default();
        };
        let sum = delta.buckets.iter().fold(Amounts::default(), |sum, bucket| sum + bucket.1);
        (sum, delta.in_flight)
    }

    /// Drops what adds up to nothing, as a renewal does.
    pub fn remove_zeros(&mut self) {
        self.0.retain_mut(|delta| {
            delta.buckets.retain(|(_, amounts)| *amounts != Amounts::default());
            !delta.buckets.is_empty() || delta.in_flight != InFlightTotals::default()
        });
    }

    pub fn get_last_expiry(&self) -> Option<Time> {
        self.0.iter().flat_map(|delta| &delta.buckets).map(|bucket| bucket.0).max()
    }

    pub fn apply_to(&self, counters: &mut CounterSnapshot, applied_at: Time) {
        for CounterDelta { key, in_flight, buckets } in &self.0 {
            counters.apply_deltas(key, applied_at, buckets, *in_flight);
        }
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        for CounterDelta { key, in_flight, buckets } in &self.0 {
            write_update(out, key, *in_flight, buckets);
        }
    }

    fn get_or_insert(&mut self, key: &CounterKey) -> &mut CounterDelta {
        let index = self.0.iter().position(|delta| delta.key == *key).unwrap_or_else(|| {
            let in_flight = InFlightTotals::default();
            self.0.push(CounterDelta { key: key.clone(), in_flight, buckets: Vec::new() });
            self.0.len() - 1
        });
        &mut self.0[index]
    }
}

impl CounterDelta {
    fn add_bucket(&mut self, expires_at: Time, amounts: Amounts) {
        match self.buckets.iter_mut().find(|bucket| bucket.0 == expires_at) {
            Some((_, sum)) => *sum += amounts,
            None => self.buckets.push((expires_at, amounts)),
        }
    }
}

/// An update with no deltas only drops the counter's expired buckets, and the counter if that empties it.
pub(crate) fn write_update(
    out: &mut Vec<u8>,
    key: &CounterKey,
    in_flight: InFlightTotals,
    buckets: &[(Time, Amounts)],
) {
    write_with_length(out, |out| write_counter_name(out, key));
    for gauge in
        [in_flight.calls, in_flight.untracked_calls, in_flight.input, in_flight.expected_output]
    {
        out.put_f64_le(gauge);
    }
    out.put_u16_le(buckets.len() as u16);
    for (expires_at, amounts) in buckets {
        write_with_length(out, |out| {
            write_counter_name(out, key);
            write_time(out, *expires_at);
        });
        write_time(out, *expires_at);
        for amount in [
            amounts.requests,
            amounts.input,
            amounts.output,
            amounts.completed_tokens,
            amounts.caps,
        ] {
            out.put_f64_le(amount);
        }
    }
}

pub(crate) fn write_with_length(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    const LENGTH_BYTES: usize = size_of::<u16>();
    let start = out.len();
    out.put_u16_le(0);
    write(out);
    let length = (out.len() - start - LENGTH_BYTES) as u16;
    out[start..start + LENGTH_BYTES].copy_from_slice(&length.to_le_bytes());
}

/// Reads the five sums of a bucket, with which a counter's totals begin too.
pub(crate) fn read_amounts(input: &mut &[u8]) -> Option<Amounts> {
    let mut read_sum = || input.try_get_f64_le().ok();
    let amounts = Amounts::from_calls(read_sum()?, read_sum()?, read_sum()?);
    Some(Amounts { completed_tokens: read_sum()?, caps: read_sum()?, ..amounts })
}

/// Copies one stored field into a snapshot, which adds up a counter's buckets for itself.
pub(crate) fn load_field(
    counters: &mut CounterSnapshot,
    mut field: &[u8],
    mut value: &[u8],
) -> Option<()> {
    let key = read_counter_name(&mut field)?;
    let amounts = read_amounts(&mut value)?;
    if let Some(expires_at) = read_time(&mut field) {
        counters.set_bucket(&key, expires_at, amounts);
    } else {
        let mut read_gauge = || value.try_get_f64_le().ok();
        let in_flight = InFlightTotals {
            calls: read_gauge()?,
            untracked_calls: read_gauge()?,
            input: read_gauge()?,
            expected_output: read_gauge()?,
        };
        counters.set_in_flight(&key, in_flight);
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_open_record, get_now_at, secs};

    #[test]
    fn a_renewal_changes_no_counter() {
        let open = build_open_record();
        let mut deltas = CounterDeltas::default();
        deltas.add_charge(&open, Sign::Subtract, secs(110));
        deltas.add_charge(&open.renew(get_now_at(secs(110)), secs(30), true), Sign::Add, secs(110));
        deltas.remove_zeros();
        assert!(deltas.is_empty());
    }

    #[test]
    fn a_late_refund_reaches_only_the_counters_that_still_hold_the_charge() {
        let open = build_open_record();
        let mut deltas = CounterDeltas::default();
        deltas.add_charge(&open, Sign::Subtract, secs(200));
        let refunds =
            open.route.counters.iter().map(|counter| deltas.get_totals(&counter.key).0.tokens);
        assert_eq!(Vec::from_iter(refunds), [0.0, 0.0, -1000.0]);
    }
}
