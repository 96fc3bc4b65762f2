//! The limits of a transaction that makes grants.
//!
//! Each grant is first checked against the replica, on top of the grants before it. What remains is, for
//! each limit, the most that the stored total may be for all of them still to fit. The script checks that.

use bytes::BufMut;
use quotapool_admission::{Amounts, CounterKey, InFlightTotals, LimitCheck, UNLIMITED};

use super::counters::write_with_length;
use crate::record::write_counter_name;

/// Margins and shares lower [`UNLIMITED`], but not this far.
const MAX_CHECKED_LIMIT: f64 = UNLIMITED / 16.0;

/// The positions of a counter's totals in `lua/counters.lua`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Total {
    Requests = 1,
    Input = 2,
    Output = 3,
    Completed = 4,
    Caps = 5,
    ExpectedOutput = 9,
    Zero = 10,
}

pub(crate) type Totals = (Amounts, InFlightTotals);

/// The sum of `totals` may be at most `max`.
#[derive(Debug)]
struct Limit {
    totals: [Total; 3],
    max: f64,
}

impl Limit {
    fn sum_totals(&self, (amounts, in_flight): &Totals) -> f64 {
        let get_value = |total| match total {
            Total::Requests => amounts.requests,
            Total::Input => amounts.input,
            Total::Output => amounts.output,
            Total::Completed => amounts.completed_tokens,
            Total::Caps => amounts.caps,
            Total::ExpectedOutput => in_flight.expected_output,
            Total::Zero => 0.0,
        };
        self.totals.into_iter().map(get_value).sum()
    }
}

#[derive(Default)]
pub(crate) struct TransactionLimits(Vec<(CounterKey, Limit)>);

impl TransactionLimits {
    /// Returns whether `required` fits, and if so tightens the limits to cover it. For a counter, `get_totals`
    /// gives its totals before this transaction, and what the transaction has added so far.
    pub fn try_add_grant(
        &mut self,
        checks: &[LimitCheck],
        required: Amounts,
        get_totals: impl Fn(&CounterKey) -> [Totals; 2],
    ) -> bool {
        let mut limits = Vec::new();
        for check in checks {
            let [stored, added] = get_totals(&check.key);
            for mut limit in list_limits(check, required) {
                limit.max -= limit.sum_totals(&added);
                if limit.sum_totals(&stored) > limit.max {
                    return false;
                }
                limits.push((&check.key, limit));
            }
        }
        for (key, limit) in limits {
            match self.0.iter_mut().find(|known| known.1.totals == limit.totals && known.0 == *key)
            {
                Some((_, known)) => known.max = known.max.min(limit.max),
                None => self.0.push((key.clone(), limit)),
            }
        }
        true
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        for (key, limit) in &self.0 {
            write_with_length(out, |out| write_counter_name(out, key));
            out.put_slice(&limit.totals.map(|total| total as u8));
            out.put_f64_le(limit.max);
        }
    }
}

/// Open calls hold their output less `check.credit`, but never less than nothing. So each limit on
/// output is checked both with the held output and without it.
fn list_limits(check: &LimitCheck, required: Amounts) -> impl Iterator<Item = Limit> {
    use Total::{Caps, Completed, ExpectedOutput, Input, Output, Requests, Zero};
    let held = if check.holds_caps { Caps } else { ExpectedOutput };
    let effective_limits = check.effective_limits;
    let input = required.input.floor();
    let output = required.output.floor();
    let completed_tokens = (required.completed_tokens - required.output).floor() + output;
    let limits = [
        ([Requests, Zero, Zero], effective_limits.requests - 1.0),
        ([Input, Output, held], effective_limits.tokens - input - output + check.credit),
        ([Input, Output, Zero], effective_limits.tokens - input - output),
        ([Input, Zero, Zero], effective_limits.input - input),
        ([Output, held, Zero], effective_limits.output - output + check.credit),
        ([Output, Zero, Zero], effective_limits.output - output),
        ([Completed, Zero, Zero], effective_limits.completed_tokens - completed_tokens),
    ];
    let limits = limits.into_iter().map(|(totals, max)| Limit { totals, max });
    limits.filter(|limit| limit.max < MAX_CHECKED_LIMIT)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::build_route;

    fn build_check(credit: f64) -> [LimitCheck; 1] {
        let effective_limits = Amounts { tokens: 1000.0, ..Amounts::splat(UNLIMITED) };
        [LimitCheck {
            key: build_route().counters[0].key.clone(),
            effective_limits,
            holds_caps: true,
            credit,
        }]
    }

    fn build_totals(input: f64, caps: f64) -> Totals {
        (Amounts { caps, ..Amounts::from_calls(0.0, input, 0.0) }, InFlightTotals::default())
    }

    #[test]
    fn the_limit_leaves_room_for_each_grant_that_fits_and_for_none_that_does_not() {
        let mut limits = TransactionLimits::default();
        let mut try_grant = |tokens, added| {
            let get_totals = |_: &_| [build_totals(100.0, 0.0), build_totals(added, 0.0)];
            limits.try_add_grant(
                &build_check(0.0),
                Amounts::from_calls(1.0, tokens, 0.0),
                get_totals,
            )
        };
        assert!(try_grant(500.0, 0.0) && !try_grant(401.0, 500.0) && try_grant(300.0, 500.0));
        assert!(limits.0.iter().all(|(_, limit)| limit.max == 200.0));
    }

    #[test]
    fn a_credit_frees_held_caps_and_nothing_more() {
        let fits = |tokens| {
            let get_totals = |_: &_| [build_totals(100.0, 300.0), Totals::default()];
            let required = Amounts::from_calls(1.0, tokens, 0.0);
            TransactionLimits::default().try_add_grant(&build_check(5000.0), required, get_totals)
        };
        assert_eq!([900.0, 901.0].map(fits), [true, false]);
    }
}
