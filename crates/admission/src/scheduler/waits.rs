//! How long a call would wait: an estimate for `retry_after`, and a lower bound for rejecting it early.

use std::time::Duration;

use super::{Pacer, Queue, queue::FlowQueue};
use crate::{
    Amounts, Priority, ReservationSpec, Wait, WaitReason,
    capacity::{Constraint, PoolCapacity},
};

/// For one call that is not in the queue.
pub(crate) struct WaitEstimator<'a> {
    pub capacity: &'a PoolCapacity<'a>,
    pub queue: &'a Queue,
    /// Whether waiters of at least the call's priority are blocked by the pool's limits, and not by their own.
    pub has_waiters_ahead: bool,
    pub background_pause: Duration,
    pub call: &'a ReservationSpec,
    pub constraints: &'a [Constraint<'a>],
}

impl WaitEstimator<'_> {
    pub fn estimate_wait(&self, pacer: &mut Pacer) -> Wait {
        let capacity = self.capacity;
        let required = capacity.compute_required(self.call);
        let ahead = if self.has_waiters_ahead { self.sum_demand_ahead() } else { Amounts::ZERO };
        let compute_longest = |pool_ahead, flow_ahead| {
            let waits = self.constraints.iter().map(|constraint| {
                let ahead = if constraint.is_caller_scoped() { flow_ahead } else { pool_ahead };
                self.compute_wait(constraint, required + ahead - constraint.get_available())
            });
            waits.rev().reduce(Wait::select_longer).expect("every call has a constraint")
        };
        let mut wait = compute_longest(ahead, self.sum_flow_demand())
            .select_longer(Wait { time: self.background_pause, reason: WaitReason::Background });
        if let Some(source_backoff) = capacity.get_source_backoff(self.call) {
            wait = wait.select_longer(source_backoff);
        }
        let rate = capacity.get_rate();
        if self.has_waiters_ahead || rate.speed < 1.0 {
            let pause = capacity.estimates.backoff.get_remaining(rate.now);
            let stall_time = compute_longest(Amounts::ZERO, Amounts::ZERO).time.max(pause);
            let mut paced =
                pacer.compute_delay(&rate, ahead.tokens, ahead.requests).add_time(stall_time);
            if rate.speed < 1.0 {
                paced.reason = WaitReason::ProviderPause;
            } else if !wait.time.is_zero() {
                paced.reason = wait.reason;
            }
            wait = wait.select_longer(paced);
        }
        Wait { time: wait.time.max(Duration::from_millis(1)), ..wait }
    }

    /// The wait if every open reservation were refunded now.
    pub fn compute_min_wait(&self) -> Duration {
        let capacity = self.capacity;
        let source_pause = capacity
            .get_source_backoff(self.call)
            .filter(|wait| wait.reason == WaitReason::ProviderPause);
        let pause = capacity
            .estimates
            .backoff
            .get_remaining(capacity.team.now)
            .max(self.background_pause)
            .max(source_pause.map_or(Duration::ZERO, |wait| wait.time));
        let ahead = if self.has_waiters_ahead { self.sum_flow_demand() } else { Amounts::ZERO };
        let required = ahead + Amounts::from_calls(1.0, self.call.input_tokens.into(), 0.0);
        // Degraded mode may end at any time, and so may a throttle and the capacity reserved for high priority.
        let permanent = self.constraints.iter().filter(|constraint| {
            constraint.excluded_counter.is_none()
                && constraint.ends_at.is_none()
                && capacity.team.share.own == 1.0
        });
        let waits = permanent.map(|constraint| {
            let in_flight = constraint.counter.in_flight;
            let refundable = Amounts::from_calls(in_flight.calls, in_flight.input, 0.0);
            let mut shortfall = constraint.get_totals() - refundable + required - constraint.limits;
            let is_pool_window = constraint.key == capacity.key;
            if is_pool_window {
                shortfall -= capacity.surcharge_credit.max(Amounts::ZERO);
            }
            // The next response may show that the provider does not count at completion.
            shortfall.completed_tokens = 0.0;
            // A token bucket may have capacity long before the charges expire from the window.
            if is_pool_window && capacity.settings.is_token_bucket {
                shortfall = Amounts { requests: shortfall.requests, ..Amounts::ZERO };
            }
            self.compute_wait(constraint, shortfall).time
        });
        waits.fold(pause, Duration::max)
    }

    /// How long until `shortfall` is available: whole periods at the limit's rate, and the rest from expiring buckets.
    fn compute_wait(&self, constraint: &Constraint, shortfall: Amounts) -> Wait {
        let team = self.capacity.team;
        if let Some(ends_at) = constraint.ends_at {
            let remaining = ends_at.saturating_sub(team.now);
            let time = constraint
                .compute_time_to_expire(team.now, shortfall)
                .map_or(remaining, |time| time.min(remaining));
            return Wait { time, reason: WaitReason::CallerShare };
        }
        let per_period = constraint.limits * self.capacity.share;
        let period = constraint.key.period;
        let compute_for = |shortfall: Amounts| {
            let period_count = (shortfall - constraint.get_totals())
                .zip_with(per_period, |excess, limit| (excess / limit).ceil())
                .get_max()
                .max(0.0);
            let remainder = constraint
                .compute_time_to_expire(team.now, shortfall - per_period * period_count)
                .unwrap_or(period + team.settings.get_max_send_delay());
            Wait::from_seconds(
                period_count * period.as_secs_f64(),
                constraint.get_wait_reason(shortfall),
            )
            .add_time(remainder)
        };
        let for_requests = compute_for(Amounts { requests: shortfall.requests, ..Amounts::ZERO });
        compute_for(Amounts { requests: 0.0, ..shortfall }).select_longer(for_requests)
    }

    fn sum_flow_demand(&self) -> Amounts {
        self.queue[self.call.priority]
            .get_flow(self.call)
            .map_or(Amounts::ZERO, FlowQueue::sum_demand)
    }

    /// What would be served first: the higher levels, the call's own flow, and each other flow's fair part meanwhile.
    fn sum_demand_ahead(&self) -> Amounts {
        let level = &self.queue[self.call.priority];
        let own = self.sum_flow_demand();
        let others = level.sum_demand() - own;
        let other_flow_count = (level.list_flows().len() - usize::from(own.requests > 0.0)) as f64;
        let fair_part = (other_flow_count / others.requests.max(1.0))
            .max(other_flow_count * own.tokens / others.tokens.max(1.0))
            .min(1.0);
        let higher =
            Priority::HIGHEST_FIRST.into_iter().filter(|priority| *priority > self.call.priority);
        higher
            .fold(own + others * fair_part, |sum, priority| sum + self.queue[priority].sum_demand())
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        Decision, Wait, WaitPolicy, WaitReason,
        testing::{TestHarness, build_call, build_id, secs},
    };

    fn decide_admission(harness: &mut TestHarness, max_wait_seconds: u64) -> Decision {
        let policy = WaitPolicy::UpTo(secs(max_wait_seconds));
        harness.controller.decide_admission(&build_id(99), &build_call(600_000), policy)
    }

    #[test]
    fn a_call_is_rejected_early_only_if_no_refund_could_admit_it() {
        let mut open = TestHarness::new();
        open.add_open_call(&build_call(600_000));
        assert_eq!(decide_admission(&mut open, 5), Decision::Enqueue);

        let mut committed = TestHarness::new();
        committed.add_committed_call(&build_call(600_000));
        let expected = Decision::Reject(Wait { time: secs(61), reason: WaitReason::Tokens });
        assert_eq!(decide_admission(&mut committed, 5), expected);
        assert_eq!(decide_admission(&mut committed, 61), Decision::Enqueue);
    }

    #[test]
    fn the_estimated_wait_includes_the_waiters_ahead() {
        let mut harness = TestHarness::new();
        harness.add_committed_call(&build_call(990_000));
        (0..4).for_each(|_| _ = harness.enqueue_call(&build_call(500_000)));
        let Decision::Reject(wait) = decide_admission(&mut harness, 0) else {
            panic!("expected a rejection")
        };
        assert!((secs(170)..secs(200)).contains(&wait.time), "{wait:?}");
    }
}
