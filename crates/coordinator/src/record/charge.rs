//! What a reservation is charged in each state. A change of state subtracts the old charge and adds the
//! new one, so nothing counts twice and a refund touches only its own buckets.
//!
//! | State | Dated at the grant | Dated at the end |
//! |---|---|---|
//! | Open | The request, the input and the cap | |
//! | Committed | The request, the reserved part of the input, and a nonrefundable cap | The rest |
//! | Expired, unmeasured | The request | The input, and a bound on the output |
//! | Refused | The request | |
//! | Cancelled | | |
//!
//! Nobody reports the end of an untracked background call, so all that it reserved counts from the grant,
//! for two windows.
//!
//! In degraded mode a call may be granted at one coordinator and settled at another. So that it counts once,
//! the granter keeps what is dated at the grant even if the call expires there, and a reconstructed record
//! is charged only the rest.

use quotapool_admission::{Amounts, CounterKey, InFlightTotals, Time};

use super::{Flags, Record, ReservationState::*, route::Extension};

/// A reservation's charge to one counter.
pub(crate) struct CounterCharge<'a> {
    pub key: &'a CounterKey,
    /// Amounts by expiry time.
    pub buckets: [Option<(Time, Amounts)>; 2],
    pub in_flight: InFlightTotals,
}

struct DatedAmounts {
    amounts: Amounts,
    dated_at: Time,
    extension: Extension,
}

impl Record {
    /// The one charge function: this record's charge to each counter of its route.
    pub fn list_charges(&self) -> impl Iterator<Item = CounterCharge<'_>> {
        let at_grant = self.compute_grant_amounts();
        let is_granter = !self.flags.contains(Flags::RECONSTRUCTED);
        let grant_part = (is_granter && self.state != Cancelled).then_some(DatedAmounts {
            amounts: at_grant,
            dated_at: self.started_at,
            extension: Extension::SendDelay,
        });
        let parts = [grant_part, self.compute_end_amounts(at_grant)];
        let in_flight = self.compute_in_flight_totals();
        self.route.counters.iter().map(move |counter| CounterCharge {
            key: &counter.key,
            buckets: parts.each_ref().map(|part| {
                let DatedAmounts { amounts, dated_at, extension } = *part.as_ref()?;
                Some((counter.compute_expiry(dated_at, extension, self.route.window), amounts))
            }),
            in_flight,
        })
    }

    fn compute_grant_amounts(&self) -> Amounts {
        let is_tracked = !self.flags.contains(Flags::UNTRACKED);
        let (input, output, cap) = match self.state {
            Open if is_tracked => (self.input_tokens, 0, self.output_cap),
            Expired if is_tracked && self.flags.contains(Flags::OFFLINE) => {
                (self.input_tokens, 0, 0)
            }
            Committed => {
                let is_nonrefundable = self.flags.contains(Flags::CAP_IS_NONREFUNDABLE);
                let output = if is_nonrefundable { self.output_cap } else { 0 };
                (self.input_tokens.min(self.charge.input), output.min(self.charge.output), 0)
            }
            _ => (0, 0, 0),
        };
        let amounts = Amounts::from_calls(1.0, input.into(), output.into());
        Amounts { completed_tokens: 0.0, caps: cap.into(), ..amounts }
    }

    fn compute_end_amounts(&self, at_grant: Amounts) -> Option<DatedAmounts> {
        let (dated_at, extension) = match self.state {
            Open | Expired if self.flags.contains(Flags::UNTRACKED) => {
                let amounts =
                    Amounts::from_calls(0.0, self.input_tokens.into(), self.output_cap.into());
                return Some(DatedAmounts {
                    amounts,
                    dated_at: self.started_at,
                    extension: Extension::Window,
                });
            }
            Committed => (self.ends_at, Extension::None),
            // With no response from the provider, the call may yet be on its way.
            Expired | Unmeasured => {
                (self.ends_at.max(self.started_at + self.route.max_send_delay), Extension::None)
            }
            Open | Refused | Cancelled => return None,
        };
        let whole = Amounts::from_calls(1.0, self.charge.input.into(), self.charge.output.into());
        Some(DatedAmounts { amounts: whole - at_grant, dated_at, extension })
    }

    fn compute_in_flight_totals(&self) -> InFlightTotals {
        match self.state {
            Open if self.flags.contains(Flags::UNTRACKED) => {
                InFlightTotals { calls: 1.0, untracked_calls: 1.0, ..InFlightTotals::default() }
            }
            Open => InFlightTotals {
                calls: 1.0,
                untracked_calls: 0.0,
                input: self.input_tokens.into(),
                expected_output: self.expected_output.into(),
            },
            _ => InFlightTotals::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, build_open_record, get_now_at, secs};

    /// The expiry second, requests and tokens of each bucket in the pool's counter.
    fn list_pool_buckets(record: &Record) -> Vec<(u64, f64, f64)> {
        let buckets = record.list_charges().next().unwrap().buckets.into_iter().flatten();
        buckets
            .map(|(expiry, amounts)| (expiry.as_secs(), amounts.requests, amounts.tokens))
            .collect()
    }

    #[test]
    fn input_is_dated_at_the_grant_and_output_at_the_commit() {
        assert_eq!(list_pool_buckets(&build_open_record()), [(161, 1.0, 1000.0)]);
        assert_eq!(
            list_pool_buckets(&build_committed_record()),
            [(161, 1.0, 900.0), (170, 0.0, 50.0)]
        );
    }

    #[test]
    fn an_expired_call_is_charged_from_the_end_of_its_lease_however_late_it_is_found() {
        let expired = build_open_record().expire(get_now_at(secs(5000)));
        assert_eq!(list_pool_buckets(&expired), [(161, 1.0, 0.0), (190, 0.0, 1100.0)]);
    }

    #[test]
    fn a_granter_and_a_reconstructed_record_are_charged_the_input_once_between_them() {
        let mut expired = build_open_record().expire(get_now_at(secs(130)));
        expired.flags |= Flags::OFFLINE;
        let mut committed = build_committed_record();
        committed.flags |= Flags::OFFLINE | Flags::RECONSTRUCTED;
        assert_eq!(list_pool_buckets(&expired), [(161, 1.0, 1000.0), (190, 0.0, 100.0)]);
        assert_eq!(list_pool_buckets(&committed), [(170, 0.0, 50.0)]);
    }
}
