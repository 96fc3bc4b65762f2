//! Tokens that the provider counts only if an accounting hypothesis holds: cached input, and the
//! unused part of a nonrefundable output cap.
//!
//! The ledger charges them until the hypothesis is rejected. These counters record what was and was
//! not charged in the last window, so that a change of estimate applies to earlier calls at once.
//!
//! For example, 3M cached tokens were charged and the hypothesis has an allowance of 1M. Then 1M of the
//! ledger's total is credited. If 3M were left uncharged and a 429 resets the allowance, 3M are added.

use crate::{Amounts, Time, counters::SlidingWindowCounter};

#[derive(Default)]
pub(crate) struct SurchargeCounter {
    charged: SlidingWindowCounter,
    uncharged: SlidingWindowCounter,
}

/// A counter's totals over the last window.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Surcharge {
    pub charged: Amounts,
    pub uncharged: Amounts,
}

#[derive(Default)]
pub(crate) struct Surcharges {
    pub cached_input: SurchargeCounter,
    pub output_cap: SurchargeCounter,
}

impl SurchargeCounter {
    pub fn add_amounts(&mut self, is_charged: bool, expires_at: Time, amounts: Amounts) {
        if amounts.get_max() > 0.0 {
            let counter = if is_charged { &mut self.charged } else { &mut self.uncharged };
            counter.add_amounts(expires_at, amounts);
        }
    }

    pub fn get_totals(&self) -> Surcharge {
        Surcharge { charged: self.charged.totals, uncharged: self.uncharged.totals }
    }
}

impl Surcharges {
    pub fn drop_expired(&mut self, now: Time) {
        for counter in [&mut self.cached_input, &mut self.output_cap] {
            counter.charged.drop_expired(now);
            counter.uncharged.drop_expired(now);
        }
    }
}

impl Surcharge {
    pub fn sum_all(self) -> Amounts {
        self.charged + self.uncharged
    }

    /// What to subtract from the ledger's totals so that only the part beyond `allowance` counts.
    pub fn compute_credit(self, allowance: f64) -> Amounts {
        self.charged - self.sum_all().map(|tokens| (tokens - allowance).max(0.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UNLIMITED;

    #[test]
    fn only_the_part_beyond_the_allowance_counts_whatever_was_charged() {
        let surcharge =
            Surcharge { charged: Amounts::splat(300.0), uncharged: Amounts::splat(200.0) };
        let credits =
            [0.0, 400.0, UNLIMITED].map(|allowance| surcharge.compute_credit(allowance).tokens);
        assert_eq!(credits, [-200.0, 200.0, 300.0]);
    }
}
