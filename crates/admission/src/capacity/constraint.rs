//! One counter with its effective limits. A call may be granted when it satisfies each of its constraints.

use std::time::Duration;

use crate::{Amounts, CounterKey, Scope, Time, WaitReason, counters::SlidingWindowCounter};

/// What the ledger checks on one counter.
#[derive(Clone, Debug, PartialEq)]
pub struct LimitCheck {
    pub key: CounterKey,
    pub effective_limits: Amounts,
    /// Open calls hold their output caps, and not their expected output.
    pub holds_caps: bool,
    /// So many tokens of those caps, or of that expected output, are not held.
    pub credit: f64,
}

pub(crate) struct Constraint<'a> {
    pub key: CounterKey,
    pub counter: &'a SlidingWindowCounter,
    /// The constraint on the lower priorities subtracts the high-priority counter.
    pub excluded_counter: Option<&'a SlidingWindowCounter>,
    pub limits: Amounts,
    /// `limits` after margins, shares and allowances.
    pub effective_limits: Amounts,
    /// The counter's totals and the held output.
    pub usage: Amounts,
    /// The part of `usage` that is expected to be replaced as it expires.
    pub non_expiring_usage: Amounts,
    /// The part of `effective_limits` that comes from a token bucket or a surcharge, and so may not last. It can be negative.
    pub burst_allowance: Amounts,
    /// Set if it is a throttle.
    pub ends_at: Option<Time>,
    holds_caps: bool,
    credit: f64,
}

impl<'a> Constraint<'a> {
    pub fn new(
        key: CounterKey,
        counter: &'a SlidingWindowCounter,
        limits: Amounts,
        effective_limits: Amounts,
        holds_caps: bool,
        held_output: f64,
    ) -> Self {
        let caps = counter.totals.caps - counter.inherited.caps;
        Self {
            key,
            counter,
            excluded_counter: None,
            limits,
            effective_limits,
            usage: counter.totals
                + Amounts { tokens: held_output, output: held_output, ..Amounts::ZERO },
            non_expiring_usage: Amounts::ZERO,
            burst_allowance: Amounts::ZERO,
            ends_at: None,
            holds_caps,
            credit: if holds_caps { caps } else { counter.in_flight.expected_output } - held_output,
        }
    }

    /// Whether it applies to only some of the pool's calls: one caller's, background ones, or those with a separate limit.
    pub fn is_caller_scoped(&self) -> bool {
        !matches!(self.key.scope, Scope::Pool(_))
    }

    pub fn get_available(&self) -> Amounts {
        self.effective_limits - self.usage
    }

    pub fn get_wait_reason(&self, shortfall: Amounts) -> WaitReason {
        match self.key.scope {
            Scope::Background => WaitReason::Background,
            Scope::Caller(_) | Scope::PoolCaller(..) => WaitReason::CallerShare,
            _ if shortfall.requests > 0.0 => WaitReason::Requests,
            _ => WaitReason::Tokens,
        }
    }

    /// Whether expiries alone can make `required` available.
    pub fn can_eventually_fit(&self, required: Amounts) -> bool {
        required.fits_in(self.effective_limits - self.burst_allowance - self.non_expiring_usage)
    }

    /// The sum of the buckets that it counts.
    pub fn get_totals(&self) -> Amounts {
        self.counter.totals
            - self.excluded_counter.map_or(Amounts::ZERO, |excluded| excluded.totals)
    }

    pub fn sum_expiring_by(&self, time: Time) -> Amounts {
        let excluded =
            self.excluded_counter.map_or(Amounts::ZERO, |excluded| excluded.sum_expiring_by(time));
        self.counter.sum_expiring_by(time) - excluded
    }

    /// How long until `amounts` have expired, if the buckets hold that much.
    pub fn compute_time_to_expire(&self, now: Time, mut amounts: Amounts) -> Option<Duration> {
        if amounts.get_max() <= 0.0 {
            return Some(Duration::ZERO);
        }
        self.counter.buckets.iter().find_map(|(key, bucket)| {
            let excluded = self.excluded_counter.and_then(|excluded| excluded.buckets.get(key));
            amounts -= *bucket - excluded.copied().unwrap_or_default();
            (amounts.get_max() <= 0.0).then(|| key.0.saturating_sub(now))
        })
    }

    /// A check that lets the ledger grant at most `available` on top of the usage in this replica.
    pub fn build_check(&self, available: Amounts) -> LimitCheck {
        LimitCheck {
            key: self.key.clone(),
            effective_limits: self.usage - self.counter.inherited + available,
            holds_caps: self.holds_caps,
            credit: self.credit,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{get_pool_key, secs};

    #[test]
    fn expiring_buckets_make_capacity_available_and_held_output_does_not() {
        let mut counter = SlidingWindowCounter::default();
        for second in [10, 20] {
            counter.add_amounts(secs(second), Amounts::from_calls(1.0, 300.0, 0.0));
        }
        let limits = Amounts::splat(1000.0);
        let constraint = Constraint::new(get_pool_key(), &counter, limits, limits, true, 200.0);
        let get_wait = |tokens| {
            let shortfall = Amounts::from_calls(1.0, tokens, 0.0) - constraint.get_available();
            constraint.compute_time_to_expire(secs(5), shortfall)
        };
        assert_eq!(
            [200.0, 500.0, 501.0, 801.0].map(get_wait),
            [Some(secs(0)), Some(secs(5)), Some(secs(15)), None]
        );
    }
}
