//! Selects the next waiter, by EASY backfilling. The first call that a constraint blocks reserves its earliest start,
//! and others pass it only if they do not delay that.
//!
//! For example, a pool has 100K available, its head requires 500K, and 700K expires in 20 s. The head reserves that
//! time, at which there will be 300K of slack, so a call of 80K may pass it now. If only 450K were to expire, the
//! slack would be 50K, and that call would wait.
//!
//! A call has no predictable start if cross traffic or a higher priority uses what it requires. It blocks no other call.

use std::{ops::ControlFlow, time::Duration};

use super::Queue;
use crate::{
    Amounts, CounterKey, Priority, RecordId, ReservationSpec, Time, WaitReason,
    capacity::{Constraint, PoolCapacity},
};

/// A scan evaluates at most so many waiters of one flow. After so many in a level, it evaluates only each flow's first.
const MAX_FLOW_DEPTH: usize = 64;
const MAX_EVALUATION_COUNT: usize = 128;
/// A level that has waited this long behind higher ones is promoted, for up to a fraction of the pool.
const AGING_WINDOWS: f64 = 0.5;
const PROMOTED_SHARE: f64 = 0.1;

struct BackfillReservation {
    key: CounterKey,
    excludes_high_priority: bool,
    /// What others may use without delaying the reserved start.
    slack: Amounts,
    /// The highest priority that it applies to.
    max_priority: Priority,
}

impl BackfillReservation {
    fn is_for(&self, constraint: &Constraint) -> bool {
        self.excludes_high_priority == constraint.excluded_counter.is_some()
            && self.key == constraint.key
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Selection {
    pub id: RecordId,
    /// Its level has been promoted ahead of the higher ones.
    pub is_aged: bool,
}

/// The result of a scan of the queue at one instant.
#[derive(Default)]
pub(crate) struct Plan {
    /// A waiter that fits.
    pub ready: Option<Selection>,
    /// The first waiter that the pool's limits block. It stays the head until it is granted.
    pub head: Option<Selection>,
    /// The highest priority with a waiter for the pool's capacity. New calls above it bypass the queue.
    pub highest_backlogged_priority: Option<Priority>,
    pub wait_reason: Option<WaitReason>,
    reservations: Vec<BackfillReservation>,
}

#[derive(Clone, Copy, PartialEq)]
enum ScanResult {
    Ready,
    /// A caller-scoped constraint blocks it, and with it the rest of its flow.
    FlowBlocked,
    /// It has no backfill reservation, so a call of a lower level could delay it.
    Blocked,
    /// It has a backfill reservation or no predictable start, so later calls may be evaluated safely.
    Skipped,
}

impl Plan {
    /// The plan that follows this one. Background calls are skipped while `is_background_paused`.
    pub fn compute_next(
        &self,
        capacity: &PoolCapacity,
        queue: &Queue,
        is_background_paused: bool,
    ) -> Self {
        let head = self.head.and_then(|head| {
            let waiter = queue.get(&head.id).filter(|waiter| !waiter.is_dispatched)?;
            Some((head, waiter.call.priority))
        });
        let promoted = match head {
            Some((Selection { is_aged: true, .. }, priority)) => Some(priority),
            _ => find_aged_level(capacity, queue)
                .filter(|&aged| head.is_none_or(|(_, head_priority)| head_priority <= aged)),
        };
        let levels = promoted.map(|priority| (priority, true)).into_iter();
        let mut plan = Self::default();
        for (priority, is_aged) in
            levels.chain(Priority::HIGHEST_FIRST.map(|priority| (priority, false)))
        {
            let mut scan = LevelScan {
                plan: &mut plan,
                capacity,
                queue,
                priority,
                is_aged,
                is_background_paused,
                backfill_capacity: None,
                has_blocked_waiter: false,
            };
            let previous_head = head.filter(|(_, head_priority)| *head_priority == priority);
            _ = scan.evaluate_level(previous_head.map(|(head, _)| head.id));
            if scan.has_blocked_waiter && !is_aged || plan.ready.is_some() {
                break;
            }
        }
        plan
    }

    /// The capacity that `call` has under `constraint`, after the backfill reservations.
    pub fn get_available(&self, constraint: &Constraint, call: &ReservationSpec) -> Amounts {
        self.reservations
            .iter()
            .filter(|reservation| {
                call.priority <= reservation.max_priority && reservation.is_for(constraint)
            })
            .fold(constraint.get_available(), |available, reservation| {
                available.min(reservation.slack)
            })
    }

    /// The first of `constraints` that `call` does not satisfy.
    pub fn find_blocking<'a, 'b>(
        &self,
        constraints: &'a [Constraint<'b>],
        call: &ReservationSpec,
        required: Amounts,
    ) -> Option<&'a Constraint<'b>> {
        constraints
            .iter()
            .find(|constraint| !required.fits_in(self.get_available(constraint, call)))
    }

    /// Reserves the earliest time at which `required` satisfies all of `constraints`.
    fn reserve_start(
        &mut self,
        capacity: &PoolCapacity,
        constraints: &[Constraint],
        required: Amounts,
        max_priority: Priority,
    ) {
        let (now, max_send_delay) =
            (capacity.team.now, capacity.team.settings.get_max_send_delay());
        let compute_shortfall = |constraint: &Constraint| {
            required - constraint.get_available() + constraint.burst_allowance.max(Amounts::ZERO)
        };
        let wait = constraints.iter().try_fold(Duration::ZERO, |longest, constraint| {
            Some(
                constraint.compute_time_to_expire(now, compute_shortfall(constraint))?.max(longest),
            )
        });
        for constraint in constraints {
            let expiring = match wait {
                // A call that is granted now will have expired from this counter by then.
                Some(wait) if wait > constraint.key.period + max_send_delay => continue,
                Some(wait) => constraint.sum_expiring_by(now + wait),
                // It waits for open calls to end, which may be at any time.
                None => Amounts::ZERO,
            };
            self.reservations.push(BackfillReservation {
                key: constraint.key.clone(),
                excludes_high_priority: constraint.excluded_counter.is_some(),
                slack: expiring - compute_shortfall(constraint),
                max_priority,
            });
        }
    }
}

/// Adds the waiters of one priority level to a plan.
struct LevelScan<'a> {
    plan: &'a mut Plan,
    capacity: &'a PoolCapacity<'a>,
    queue: &'a Queue,
    priority: Priority,
    is_aged: bool,
    is_background_paused: bool,
    /// Once a start is reserved, the most that a call may require to pass it. It saves building each one's constraints.
    backfill_capacity: Option<Amounts>,
    has_blocked_waiter: bool,
}

impl LevelScan<'_> {
    fn evaluate_level(&mut self, previous_head: Option<RecordId>) -> ControlFlow<()> {
        let (capacity, queue) = (self.capacity, self.queue);
        let level = &queue[self.priority];
        let min_required = capacity.compute_min_required(level.min_size);
        let get_eligible = |id: &RecordId| {
            let call = &queue.get(id)?.call;
            capacity.get_source_backoff(call).is_none().then_some((*id, call))
        };
        if let Some((id, call)) = previous_head.as_ref().and_then(get_eligible) {
            self.visit_waiter(id, call, min_required)?;
        }
        let mut evaluation_count = 0;
        for (_, flow) in level.list_flows() {
            for (id, call) in flow.list_ids().filter_map(get_eligible).take(MAX_FLOW_DEPTH) {
                let result = self.visit_waiter(id, call, min_required)?;
                evaluation_count += 1;
                if result == ScanResult::FlowBlocked || evaluation_count >= MAX_EVALUATION_COUNT {
                    break;
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// Breaks once a waiter is ready, a promoted level has reserved its start, or no later waiter can pass.
    fn visit_waiter(
        &mut self,
        id: RecordId,
        call: &ReservationSpec,
        min_required: Amounts,
    ) -> ControlFlow<(), ScanResult> {
        // The head is visited first, and again in its flow.
        let is_head = self.plan.head.is_some_and(|head| head.id == id);
        let result = if is_head { ScanResult::Skipped } else { self.evaluate_waiter(id, call) };
        self.has_blocked_waiter |= result == ScanResult::Blocked;
        let can_none_pass = self.has_blocked_waiter
            && self.backfill_capacity.is_some_and(|capacity| !min_required.fits_in(capacity));
        if result == ScanResult::Ready || self.is_aged && self.plan.head.is_some() || can_none_pass
        {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(result)
        }
    }

    fn evaluate_waiter(&mut self, id: RecordId, call: &ReservationSpec) -> ScanResult {
        let (plan, capacity) = (&mut *self.plan, self.capacity);
        let required = capacity.compute_required(call);
        if self.backfill_capacity.is_some_and(|capacity| !required.fits_in(capacity)) {
            return ScanResult::Blocked;
        } else if call.is_background && self.is_background_paused {
            plan.wait_reason.get_or_insert(WaitReason::Background);
            return ScanResult::FlowBlocked;
        }
        let selection = Selection { id, is_aged: self.is_aged };
        let constraints = capacity.list_constraints(call, required, self.is_aged);
        let backlogged_priority = plan.highest_backlogged_priority.max(Some(call.priority));
        let Some(blocking) = plan.find_blocking(&constraints, call, required) else {
            plan.ready = Some(selection);
            plan.highest_backlogged_priority = backlogged_priority;
            return ScanResult::Ready;
        };
        plan.wait_reason
            .get_or_insert(blocking.get_wait_reason(required - blocking.get_available()));
        if blocking.is_caller_scoped() {
            let is_reserved =
                plan.reservations.iter().any(|reservation| reservation.is_for(blocking));
            if blocking.can_eventually_fit(required) && !is_reserved {
                plan.reserve_start(
                    capacity,
                    std::slice::from_ref(blocking),
                    required,
                    call.priority,
                );
            }
            return ScanResult::FlowBlocked;
        }
        let pool_constraints =
            &constraints[constraints.partition_point(Constraint::is_caller_scoped)..];
        if pool_constraints.iter().any(|constraint| !constraint.can_eventually_fit(required)) {
            return ScanResult::Skipped;
        }
        plan.highest_backlogged_priority = backlogged_priority;
        let is_head = plan.head.is_none();
        if is_head {
            plan.head = Some(selection);
            let max_priority = if self.is_aged { Priority::High } else { call.priority };
            plan.reserve_start(capacity, pool_constraints, required, max_priority);
        }
        self.backfill_capacity = pool_constraints
            .iter()
            .map(|constraint| plan.get_available(constraint, call))
            .reduce(Amounts::min);
        if is_head { ScanResult::Skipped } else { ScanResult::Blocked }
    }
}

/// The level, if any, that is due to be promoted ahead of a higher one.
fn find_aged_level(capacity: &PoolCapacity, queue: &Queue) -> Option<Priority> {
    let (now, window) = (capacity.team.now, capacity.get_window());
    // Higher calls that bypass the queue starve a level just as higher waiters do.
    let is_busy = |priority: Priority| {
        let level = &queue[priority];
        level.waiter_count > 0 || level.bypassed_queue_at.is_some_and(|time| now < time + window)
    };
    let is_due = |&priority: &Priority| {
        let level = &queue[priority];
        level.waiter_count > 0
            && now
                >= level.next_promotion_at.max(level.waiting_since + window.mul_f64(AGING_WINDOWS))
            && Priority::HIGHEST_FIRST
                .into_iter()
                .any(|higher| higher > priority && is_busy(higher))
    };
    [Priority::Low, Priority::Normal]
        .into_iter()
        .filter(is_due)
        .min_by_key(|&priority| queue[priority].next_promotion_at)
}

/// When a level is next promoted, after a promotion that was due at `due_at` and used `share` of the pool.
pub(crate) fn compute_next_promotion(capacity: &PoolCapacity, due_at: Time, share: f64) -> Time {
    let bucket_width = capacity.key.compute_bucket_width(Duration::ZERO);
    due_at.max(capacity.team.now.saturating_sub(bucket_width))
        + capacity.get_window().mul_f64(share.min(1.0) / capacity.share / PROMOTED_SHARE)
}

#[cfg(test)]
mod tests;
