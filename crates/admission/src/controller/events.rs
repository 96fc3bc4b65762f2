//! The effect of each operation in the ledger's log, at the time of the last [`AdmissionController::advance`].

use std::time::Duration;

use super::AdmissionController;
use crate::{
    CoordinatorId, Name, ProviderReport, RecordId, ReservationSpec, Settlement, Throttle, Time,
    estimator::Confidence,
    pool::Pool,
    scheduler::{Selection, Waiter},
};

impl AdmissionController {
    pub fn enqueue_waiter(
        &mut self,
        id: RecordId,
        call: &ReservationSpec,
        holder: CoordinatorId,
        wait_time: Duration,
    ) {
        if let Some((team, pool)) = self.get_or_create_pool(&call.model) {
            pool.enqueue_waiter(team, id, call, holder, wait_time);
        }
    }

    pub fn dequeue_waiter(&mut self, model: &Name, id: &RecordId, holder: CoordinatorId) {
        if let Some(pool) = self.pools.get_mut(model) {
            pool.queue.remove_holder(id, holder);
            pool.invalidate_plan();
        }
    }

    /// The ledger already has a reservation with this id.
    pub fn remove_granted_waiter(&mut self, model: &Name, id: &RecordId) {
        if let Some((team, pool)) = self.get_pool_mut(model) {
            pool.remove_granted_waiter(team, id);
        }
    }

    /// Removes the waiters that no present coordinator holds.
    pub fn retain_holders(&mut self, is_present: impl Fn(CoordinatorId) -> bool) {
        self.retain_waiters(|waiter| {
            waiter.holders.retain(|holder| is_present(*holder));
            true
        });
    }

    /// After log entries were missed: removes each waiter at `deadline`, unless it is enqueued again by then.
    pub fn confirm_waiters_by(&mut self, deadline: Time) {
        self.retain_waiters(|waiter| {
            waiter.is_unconfirmed = true;
            true
        });
        self.confirmation_deadline = Some(deadline);
    }

    /// For a call that was granted without a dispatch. In shadow mode, `shadow_wait` is how long it would have waited.
    pub fn record_grant(
        &mut self,
        id: RecordId,
        call: &ReservationSpec,
        shadow_wait: Option<Duration>,
    ) {
        if let Some((team, pool)) = self.get_or_create_pool(&call.model) {
            pool.record_grant(team, id, call, None);
            if let Some(wait_time) = shadow_wait {
                pool.record_wait(wait_time);
            }
        }
    }

    pub fn record_dispatch(&mut self, id: RecordId, call: &ReservationSpec, is_aged: bool) {
        if let Some((team, pool)) = self.get_or_create_pool(&call.model) {
            pool.record_grant(team, id, call, Some(Selection { id, is_aged }));
        }
    }

    /// For a dispatch of this coordinator's that was not applied. The waiter has its position again.
    pub fn rollback_dispatch(&mut self, model: &Name, id: &RecordId) {
        if let Some((team, pool)) = self.get_pool_mut(model) {
            pool.rollback_dispatch(team, id);
        }
    }

    pub fn record_settlement(&mut self, call: &ReservationSpec, settlement: Settlement) {
        if let Some((team, pool)) = self.get_pool_mut(&call.model) {
            pool.record_settlement(team, call, settlement);
        }
    }

    pub fn record_expiry(&mut self, model: &Name) {
        if let Some(pool) = self.pools.get_mut(model) {
            pool.state.estimates.totals.expiries += 1;
        }
    }

    /// The response's counts are used only if the counters have all of our own calls, as `has_complete_counters` states.
    pub fn record_response(
        &mut self,
        call: &ReservationSpec,
        granted_at: Time,
        report: &ProviderReport,
        has_complete_counters: bool,
    ) {
        let (team, Some(pool)) = (&self.team, self.pools.get_mut(&call.model)) else { return };
        pool.state.estimates.totals.provider_refusals += u64::from(report.is_rate_limited);
        let call = &ReservationSpec { key: report.key, ..call.clone() };
        if !team.settings.applies_background_limits(call) {
            return pool.record_response(team, call, granted_at, report, has_complete_counters);
        }
        // A background call's 429 may be for the background limit alone, so it pauses only background calls.
        let confidence = pool.record_source_response(team, call, report);
        if report.is_rate_limited && confidence != Confidence::Outlier {
            let backoff = &mut self.background_backoff;
            let confirmed_until = backoff.ends_at;
            backoff.on_rate_limited(
                team.now,
                team.settings.window,
                granted_at,
                report,
                Duration::ZERO,
            );
            if confidence == Confidence::Unconfirmed {
                backoff.cap_if_unconfirmed(confirmed_until);
            }
            self.pools.values_mut().for_each(Pool::invalidate_plan);
        }
    }

    /// Call this for each pool that a log entry changed, after the entry's other operations.
    pub fn sample_counters(&mut self, model: &Name, has_granted: bool) {
        if let Some((team, pool)) = self.get_pool_mut(model) {
            pool.sample_counters(team, has_granted);
        }
    }

    /// For when a partitioned peer's calls, which looked like cross traffic, are added to the counters.
    pub fn forget_cross_traffic(&mut self, model: &Name) {
        if let Some((team, pool)) = self.get_pool_mut(model) {
            pool.state.estimates.forget_cross_traffic();
            pool.recompute_estimate(team, None);
        }
    }

    /// Returns the throttle that is in force, which is the later of this and any existing one.
    pub fn apply_throttle(&mut self, caller: &Name, throttle: Throttle) -> Throttle {
        let current = self.team.throttles.entry(caller.clone()).or_insert(throttle);
        if current.set_at < throttle.set_at {
            *current = throttle;
        }
        self.pools.values_mut().for_each(Pool::invalidate_plan);
        *current
    }

    pub(super) fn retain_waiters(&mut self, mut is_retained: impl FnMut(&mut Waiter) -> bool) {
        for pool in self.pools.values_mut().filter(|pool| !pool.queue.is_empty()) {
            pool.queue.retain(&mut is_retained);
            pool.invalidate_plan();
        }
    }
}
