//! The share of each limit that a coordinator may grant from in degraded mode.
//!
//! Shares follow the traffic, since clients mostly use one coordinator. Among connected members they never
//! add up to more than the whole: a coordinator lowers its share before it tells the ledger, and raises it
//! only once the ledger has stored the new value.

use std::time::Duration;

use quotapool_admission::{CoordinatorId, Time};

use super::{MemberStatus, Membership};

/// Shares are whole numbers of these parts. Every coordinator grants from at least one.
pub(crate) const SHARE_UNITS: u8 = 64;
/// Each change makes every member read the registry, so a share is lowered only when it is this far too high.
const TOLERANCE_UNITS: u8 = 4;
/// A few grants say little about where the traffic is. What they lack of this fraction of a pool is split evenly.
const MIN_TOTAL_RATE: f64 = 0.25;

/// The recent grants to each coordinator's callers, as fractions of their pools. They decay over about a
/// window, but only when a grant is recorded, so idle time changes no share.
#[derive(Default)]
pub(crate) struct GrantRates {
    by_coordinator: Vec<(CoordinatorId, f64)>,
    updated_at: Time,
}

impl GrantRates {
    pub fn record_grant(
        &mut self,
        now: Time,
        window: Duration,
        holder: CoordinatorId,
        pool_fraction: f64,
    ) {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.updated_at, now));
        if !elapsed.is_zero() {
            let decay = (-elapsed.div_duration_f64(window)).exp();
            self.by_coordinator.iter_mut().for_each(|(_, rate)| *rate *= decay);
        }
        match self.by_coordinator.iter_mut().find(|(id, _)| *id == holder) {
            Some((_, rate)) => *rate += pool_fraction,
            None => self.by_coordinator.push((holder, pool_fraction)),
        }
    }

    /// The clients of a failed coordinator will move to the others.
    pub fn retain_coordinators(&mut self, is_alive: impl Fn(CoordinatorId) -> bool) {
        self.by_coordinator.retain(|(id, _)| is_alive(*id));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct FallbackShare {
    pub units: u8,
    pub has_granted: bool,
}

impl FallbackShare {
    /// The share to request for `coordinator`. It is this one unless the traffic differs enough.
    pub fn revise(
        self,
        coordinator: CoordinatorId,
        rates: &GrantRates,
        membership: &Membership,
    ) -> Self {
        let own_rate =
            rates.by_coordinator.iter().find(|(id, _)| *id == coordinator).map(|own| own.1);
        let total_rate: f64 = rates.by_coordinator.iter().map(|(_, rate)| rate).sum();
        let list_alive =
            || membership.members.values().filter(|member| member.status != MemberStatus::Failed);
        let alive_count = list_alive().count().max(1) as f64;
        let even_rate = (MIN_TOTAL_RATE - total_rate).max(0.0);
        let ratio = (own_rate.unwrap_or(0.0) + even_rate / alive_count) / (total_rate + even_rate);
        let units = 1 + (ratio * (f64::from(SHARE_UNITS) - alive_count)).round() as u8;
        let can_rise = units > self.units && membership.count_unclaimed_units() > 0;
        // A new member's one unit has to come from another's share.
        let has_excess = units + TOLERANCE_UNITS <= self.units
            || units < self.units && list_alive().any(|member| member.share_units == 0);
        let has_granted = own_rate.is_some();
        if can_rise || has_excess || has_granted && !self.has_granted {
            Self { units, has_granted }
        } else {
            self
        }
    }

    pub fn to_fraction(self) -> f64 {
        f64::from(self.units.max(1)) / f64::from(SHARE_UNITS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{membership::tests::build_membership, testing::secs};

    #[test]
    fn a_share_follows_much_traffic_and_stays_near_an_even_one_after_little() {
        let revise_after = |pool_fraction| {
            let mut rates = GrantRates::default();
            rates.record_grant(secs(1), secs(60), 3, pool_fraction);
            FallbackShare { units: 48, has_granted: true }
                .revise(2, &rates, &build_membership())
                .units
        };
        assert_eq!([0.0, 0.02, 0.5].map(revise_after), [32, 30, 1]);
    }
}
