//! In degraded mode, a pool may borrow capacity beyond its coordinator's share. That serves clients that have
//! moved to it from another coordinator, and calls that are larger than the share.
//!
//! The provider's count shows how much all others use. Each response lets the pool borrow a third of what
//! nobody uses, so that concurrent borrowers do not collide. A coordinator whose share has been borrowed is
//! limited to the remainder. All values here are fractions of the limit.

use std::time::Duration;

use super::WindowedMax;
use crate::{Amounts, Time};

/// Peers that are active may not have filled their own shares yet, so their usage is multiplied by this.
const PEER_GROWTH_FACTOR: f64 = 1.5;
/// This much is never borrowed.
const MARGIN: f64 = 0.05;
/// A coordinator with less than this borrows without waiting a window, unless its peers use `BUSY_SHARE`.
const SMALL_SHARE: f64 = 0.05;
const BUSY_SHARE: f64 = 0.25;

/// The provider's count, and this coordinator's usage at the grant of the same call.
#[derive(Clone, Copy)]
pub(crate) struct BorrowingSample {
    /// Absent for a 429, without headers, or if the pool ignores cross traffic.
    pub count: Option<f64>,
    pub own_usage: f64,
    /// The part of `own_usage` that any accurate count includes.
    pub min_own_usage: f64,
}

#[derive(Default)]
pub(crate) struct Borrowing {
    /// The estimate from when degraded mode began. In that mode, cross traffic looks the same as a peer's.
    pub cross_traffic: Amounts,
    /// One call may be granted whatever the share, to get a count.
    pub is_probing: bool,
    peer_usage: WindowedMax,
    effective_share: f64,
    expires_at: Time,
    /// Responses have arrived since this time with no gap of a window.
    observed_since: Time,
    /// A response lacked a usable count, so nothing is borrowed until this time.
    suspended_until: Time,
}

impl Borrowing {
    pub fn new(cross_traffic: Amounts) -> Self {
        Self { cross_traffic, ..Self::default() }
    }

    pub fn record_sample(
        &mut self,
        now: Time,
        window: Duration,
        sample: BorrowingSample,
        assigned_share: f64,
    ) {
        let BorrowingSample { count, own_usage, min_own_usage } = sample;
        if count == Some(0.0) && min_own_usage <= 0.0 {
            // An accurate count cannot be told from a header that is always zero.
            return;
        }
        // A count that omits our own calls omits those of peers too.
        match count.filter(|count| *count >= min_own_usage / 2.0) {
            Some(count) => self.peer_usage.record_sample(now, window, count - own_usage),
            None => self.suspended_until = now + window,
        }
        if now >= self.expires_at {
            self.observed_since = now;
        }
        let claimed = own_usage.max(assigned_share);
        let peer_usage = self.peer_usage.get_max(now, window);
        // Peers may only be starting up as well, so their usage is first observed for a window.
        let has_observed_enough = now >= self.observed_since + window
            || assigned_share < SMALL_SHARE && peer_usage < BUSY_SHARE;
        let may_borrow = has_observed_enough && now >= self.suspended_until;
        let unused = 1.0 - MARGIN - PEER_GROWTH_FACTOR * peer_usage - claimed;
        self.effective_share = if peer_usage > 1.0 - assigned_share + 2.0 * MARGIN {
            (1.0 - peer_usage).max(SMALL_SHARE.min(assigned_share))
        } else if !may_borrow {
            assigned_share
        } else if unused >= 0.0 {
            claimed + unused / 3.0
        } else {
            (own_usage + unused).max(assigned_share)
        };
        self.expires_at = now + window;
    }

    /// The share that replaces the assigned one, for a window after each sample.
    pub fn get_effective_share(&self, now: Time) -> Option<f64> {
        (now < self.expires_at).then_some(self.effective_share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    fn compute_percent(count: Option<f64>, assigned_share: f64) -> f64 {
        let mut borrowing = Borrowing::default();
        let sample = BorrowingSample { count, own_usage: 0.1, min_own_usage: 0.1 };
        borrowing.record_sample(secs(0), secs(60), sample, assigned_share);
        assert_eq!(borrowing.get_effective_share(secs(60)), None);
        (100.0 * borrowing.get_effective_share(secs(59)).unwrap()).round()
    }

    #[test]
    fn a_third_of_the_unused_capacity_is_borrowed_for_a_window_and_none_without_a_usable_count() {
        let shares =
            [Some(0.3), Some(0.7), Some(0.0), None].map(|count| compute_percent(count, 0.02));
        assert_eq!(shares, [28.0, 2.0, 2.0, 2.0]);
    }

    #[test]
    fn a_share_is_lowered_only_once_peers_use_well_over_their_own() {
        assert_eq!([0.25, 0.7].map(|count| compute_percent(Some(count), 0.9)), [90.0, 40.0]);
    }
}
