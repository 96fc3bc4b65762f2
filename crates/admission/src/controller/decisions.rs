//! The limits that the ledger checks for a call, what becomes of one that is not granted, and the leader's dispatches.

use std::time::Duration;

use super::AdmissionController;
use crate::{
    Amounts, CoordinatorId, LimitCheck, Name, Priority, RecordId, ReservationSpec, Time, Wait,
    WaitReason,
    capacity::{Constraint, PoolCapacity},
    pool::Pool,
    scheduler::WaitEstimator,
    team::TeamState,
};

const MAX_WAITERS_PER_POOL: usize = 50_000;
const MAX_WAITERS_PER_CALLER: usize = 20_000;

/// The limits under which the ledger may grant a call.
#[derive(Clone, Debug, Default)]
pub struct AdmissionLimits {
    /// The call must queue whatever its size, because others are ahead of it or the pool is paused.
    pub must_queue: bool,
    pub checks: Vec<LimitCheck>,
}

impl AdmissionLimits {
    const MUST_QUEUE: Self = Self { must_queue: true, checks: Vec::new() };

    /// The ledger checks each counter once, so the constraint on the lower priorities tightens the pool's own.
    fn from_constraints(pool: &Pool, call: &ReservationSpec, constraints: &[Constraint]) -> Self {
        let checked = constraints.iter().filter(|constraint| constraint.excluded_counter.is_none());
        let checks = checked.map(|constraint| {
            let available = constraints
                .iter()
                .filter(|other| other.key == constraint.key)
                .fold(constraint.get_available(), |available, other| {
                    available.min(pool.plan.get_available(other, call))
                });
            constraint.build_check(available)
        });
        Self { must_queue: false, checks: checks.collect() }
    }

    /// For this one call, which has been found to fit.
    fn for_call(team: &TeamState, pool: &Pool, call: &ReservationSpec, is_aged: bool) -> Self {
        if pool.state.settings.is_shadow {
            return Self::default();
        }
        let capacity = pool.get_capacity(team);
        Self::from_constraints(
            pool,
            call,
            &capacity.list_constraints(call, capacity.compute_required(call), is_aged),
        )
    }
}

/// A waiter that the leader may grant now.
#[derive(Clone, Debug)]
pub struct Dispatch {
    pub id: RecordId,
    pub call: ReservationSpec,
    pub holder: CoordinatorId,
    /// Its priority level has been promoted ahead of the higher ones.
    pub is_aged: bool,
    pub wait_time: Duration,
    pub limits: AdmissionLimits,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitPolicy {
    Unlimited,
    /// The call is rejected early only if a lower bound on its wait is above this.
    UpTo(Duration),
    /// The call has a fallback, so it is rejected if its estimated wait is above this.
    LikelyUpTo(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decision {
    /// It fits now, and should be planned again with [`AdmissionController::compute_exact_limits`].
    Retry,
    Enqueue,
    Reject(Wait),
}

impl AdmissionController {
    /// The limits for any new call of this pool, caller, key, priority and kind, whatever its size.
    pub fn compute_limits(&mut self, call: &ReservationSpec) -> AdmissionLimits {
        let is_paused = !self.get_background_pause(call).is_zero();
        let Some((team, pool)) = self.record_request(call) else {
            return AdmissionLimits::MUST_QUEUE;
        };
        if pool.state.settings.is_shadow {
            return AdmissionLimits::default();
        }
        let must_queue = is_paused
            || pool.state.estimates.get_speed(team.now) < 1.0
            || pool.plan.highest_backlogged_priority >= Some(call.priority)
            || pool.state.aggregate.find_quarantine(call).is_some();
        if must_queue && !call.has_separate_limit {
            return AdmissionLimits::MUST_QUEUE;
        }
        let constraints = pool.get_capacity(team).list_constraints(
            call,
            Amounts::from_calls(1.0, 0.0, 0.0),
            false,
        );
        AdmissionLimits::from_constraints(pool, call, &constraints)
    }

    /// The limits for one call after [`Decision::Retry`].
    pub fn compute_exact_limits(&mut self, call: &ReservationSpec) -> AdmissionLimits {
        match self.get_planned_pool(&call.model) {
            Some((team, pool)) if !pool.state.settings.is_shadow => {
                AdmissionLimits::for_call(team, pool, call, false)
            }
            _ => self.compute_limits(call),
        }
    }

    /// For a call that the ledger did not grant.
    pub fn decide_admission(
        &mut self,
        id: &RecordId,
        call: &ReservationSpec,
        wait_policy: WaitPolicy,
    ) -> Decision {
        let background_pause = self.get_background_pause(call);
        let Some((team, pool)) = self.record_request(call) else { return Decision::Retry };
        let capacity = PoolCapacity::new(&pool.state, team);
        let (required, rate) = (capacity.compute_required(call), capacity.get_rate());
        let constraints = capacity.list_constraints(call, required, false);
        let blocking_reason = match pool.plan.find_blocking(&constraints, call, required) {
            _ if !background_pause.is_zero() => Some(WaitReason::Background),
            Some(constraint) if constraint.is_caller_scoped() => {
                Some(constraint.get_wait_reason(required))
            }
            _ if !capacity.estimates.backoff.get_remaining(team.now).is_zero() => {
                Some(WaitReason::ProviderPause)
            }
            Some(constraint) => {
                Some(constraint.get_wait_reason(required - constraint.get_available()))
            }
            None => capacity.get_source_backoff(call).map(|wait| wait.reason),
        };
        let has_waiters_ahead = pool.plan.highest_backlogged_priority >= Some(call.priority);
        let cannot_wait = matches!(
            wait_policy,
            WaitPolicy::UpTo(Duration::ZERO) | WaitPolicy::LikelyUpTo(Duration::ZERO)
        );
        // A call that can wait queues behind others. One that cannot may backfill at once.
        let may_backfill = cannot_wait
            && pool.plan.ready.is_none()
            && pool.pacer.compute_delay(&rate, 0.0, 0.0).time.is_zero();
        if blocking_reason.is_none() && (may_backfill || !has_waiters_ahead && rate.speed == 1.0) {
            return Decision::Retry;
        }
        let queue = &pool.queue;
        let estimator = WaitEstimator {
            capacity: &capacity,
            queue,
            has_waiters_ahead,
            background_pause,
            call,
            constraints: &constraints,
        };
        let is_queue_full = queue.len() >= MAX_WAITERS_PER_POOL
            || queue.count_caller_waiters(&call.caller) >= MAX_WAITERS_PER_CALLER;
        let reason = match wait_policy {
            _ if cannot_wait => blocking_reason,
            _ if queue.get(id).is_some() => return Decision::Enqueue,
            _ if is_queue_full => Some(WaitReason::QueueFull),
            WaitPolicy::UpTo(time) if estimator.compute_min_wait() > time => blocking_reason,
            WaitPolicy::LikelyUpTo(time)
                if estimator.estimate_wait(&mut pool.pacer).time > time =>
            {
                blocking_reason
            }
            _ => return Decision::Enqueue,
        };
        let wait = estimator.estimate_wait(&mut pool.pacer);
        Decision::Reject(Wait { reason: reason.unwrap_or(wait.reason), ..wait })
    }

    /// For a pool in shadow mode: how long a call would have waited.
    pub fn compute_shadow_wait(
        &mut self,
        id: &RecordId,
        call: &ReservationSpec,
    ) -> Option<Duration> {
        self.pools.get(&call.model).filter(|pool| pool.state.settings.is_shadow)?;
        match self.decide_admission(id, call, WaitPolicy::UpTo(Duration::ZERO)) {
            Decision::Reject(wait) => Some(wait.time),
            _ => None,
        }
    }

    /// An upper bound for `retry_after`. A share applies only until Redis is back, so a longer estimate is unreliable.
    pub fn get_max_retry_after(&self) -> Duration {
        if self.team.share.own < 1.0 { self.team.settings.window } else { Duration::MAX }
    }

    /// For the leader: takes a waiter that may be granted. Apply it as a tentative grant before calling this again.
    pub fn dispatch_next(&mut self) -> Option<Dispatch> {
        let team = &self.team;
        let (pool, selection) =
            self.pools.values_mut().filter(|pool| pool.may_dispatch(team.now)).find_map(
                |pool| {
                    pool.update_plan(team, self.background_backoff.ends_at);
                    pool.plan.ready.map(|selection| (pool, selection))
                },
            )?;
        let waiter = pool.queue.get(&selection.id)?;
        let dispatch = Dispatch {
            id: selection.id,
            call: waiter.call.clone(),
            holder: *waiter.holders.last()?,
            is_aged: selection.is_aged,
            wait_time: team.now.saturating_sub(waiter.get_enqueue_time()),
            limits: AdmissionLimits::for_call(team, pool, &waiter.call, selection.is_aged),
        };
        pool.apply_dispatch(team, selection);
        Some(dispatch)
    }

    /// When [`AdmissionController::dispatch_next`] may next return a waiter, unless a log entry arrives first.
    pub fn get_next_dispatch_time(&self) -> Option<Time> {
        self.pools.values().filter_map(Pool::get_next_dispatch_time).min()
    }

    /// Whether its pool has no waiter of this call's priority or above.
    pub fn would_be_first_waiter(&self, call: &ReservationSpec) -> bool {
        let mut priorities =
            Priority::HIGHEST_FIRST.into_iter().filter(|priority| *priority >= call.priority);
        self.pools
            .get(&call.model)
            .is_some_and(|pool| priorities.all(|priority| pool.queue[priority].waiter_count == 0))
    }

    pub fn has_waiters(&self, model: &Name) -> bool {
        self.pools.get(model).is_some_and(|pool| !pool.queue.is_empty())
    }

    pub fn get_waiter(&self, model: &Name, id: &RecordId) -> Option<&ReservationSpec> {
        Some(&self.pools.get(model)?.queue.get(id)?.call)
    }

    /// Returns the call's pool, with its plan up to date.
    fn record_request(&mut self, call: &ReservationSpec) -> Option<(&TeamState, &mut Pool)> {
        self.pools.get_mut(&call.model)?.record_request(&self.team, call);
        self.get_planned_pool(&call.model)
    }
}
