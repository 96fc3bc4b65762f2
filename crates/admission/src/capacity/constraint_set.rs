//! Builds the constraints that apply to a call.

use super::{Constraint, PoolCapacity};
use crate::{
    Amounts, CounterKey, Priority, ReservationSpec, UNLIMITED, counters::SlidingWindowCounter,
    estimator::TokenBucketModel,
};

/// Covers output that the provider counts while a call is in transit.
const TOKEN_MARGIN: f64 = 0.005;
/// Calls do not complete evenly, so the completion margin is this multiple of the mean, up to a fraction of the limit.
const COMPLETION_SAFETY_FACTOR: f64 = 1.5;
const MAX_COMPLETION_MARGIN: f64 = 0.05;

impl<'a> PoolCapacity<'a> {
    /// The caller-scoped constraints come first. A call that `is_aged` may use capacity that high priority is
    /// expected to use again.
    pub fn list_constraints(
        &self,
        call: &ReservationSpec,
        required: Amounts,
        is_aged: bool,
    ) -> Vec<Constraint<'a>> {
        let team = self.team;
        let share_limit = call.get_max_share().map(|share| {
            let limits = (self.configured_limits * share)
                .map(f64::round)
                .max(Amounts::from_calls(1.0, 0.0, 0.0));
            (team.build_caller_key(call), limits)
        });
        let build_constraint = |(key, limits)| self.build_simple_constraint(key, limits, required);
        let mut constraints = Vec::from_iter(self.build_throttle_constraint(call));
        constraints.extend(
            share_limit.into_iter().chain(team.list_team_limits(call)).map(build_constraint),
        );
        if call.has_separate_limit {
            constraints
                .push(build_constraint((team.build_primary_key(call), Amounts::splat(UNLIMITED))));
            return constraints;
        }
        constraints.extend(self.list_additional_limits().map(build_constraint));

        let margin = Amounts { requests: 0.0, completed_tokens: 0.0, ..self.limits * TOKEN_MARGIN }
            + self.limits * self.get_send_delay_margin();
        let usable = self.limits
            - margin
            - self.compute_unreachable_allowance(&self.key, self.counter, self.limits);
        // No margin or estimate may block a call permanently, so an empty pool always has capacity for it.
        let mut pool_constraint = self.build_pool_constraint(usable.max(required), required);
        let has_reserved_capacity =
            self.high_priority_peak.requests > 0.0 || self.settings.protected_share > 0.0;
        let is_restricted = call.priority < Priority::High && has_reserved_capacity;
        if is_restricted && !is_aged {
            pool_constraint.non_expiring_usage +=
                self.high_priority_peak.max(self.high_priority_counter.totals);
        }
        constraints.push(pool_constraint);
        constraints
            .extend(is_restricted.then(|| self.build_low_priority_constraint(usable, required)));
        constraints
    }

    /// Unlike other constraints, it makes no exception for a call that is larger than its limit.
    fn build_throttle_constraint(&self, call: &ReservationSpec) -> Option<Constraint<'a>> {
        let throttle = self
            .team
            .throttles
            .get(&call.caller)
            .filter(|throttle| self.team.now < throttle.until)?;
        let limits = (self.limits * throttle.share).map(f64::ceil);
        let mut constraint =
            self.build_simple_constraint(self.team.build_caller_key(call), limits, Amounts::ZERO);
        constraint.ends_at = Some(throttle.until);
        Some(constraint)
    }

    /// For any limit but the pool's own in the window, so it has no margins and no allowances.
    fn build_simple_constraint(
        &self,
        key: CounterKey,
        limits: Amounts,
        required: Amounts,
    ) -> Constraint<'a> {
        let counter = self.team.counters.get(&key);
        let limits = Amounts { completed_tokens: UNLIMITED, ..limits };
        let usable = limits - self.compute_unreachable_allowance(&key, counter, limits);
        let effective_limits = (usable.max(required) * self.team.share.own).map(f64::floor);
        let held_output = self.get_held_caps(counter).max(counter.in_flight.expected_output);
        Constraint::new(key, counter, limits, effective_limits, self.holds_caps(), held_output)
    }

    fn build_pool_constraint(&self, usable: Amounts, required: Amounts) -> Constraint<'a> {
        let Self { counter, estimates, limits, cross_traffic, .. } = *self;
        // Some of the open calls will complete while a new one is in transit.
        let completing_share = COMPLETION_SAFETY_FACTOR
            * estimates.forecast.count_calls_in(self.team.settings.get_max_send_delay());
        let mut completion_margin = (completing_share.min(1.0) * counter.in_flight.input)
            .min(MAX_COMPLETION_MARGIN * limits.tokens);
        let mut overshoot = estimates.late_output.get_allowance(false).min(self.get_early_output());
        if self.is_in_burst_mode() {
            completion_margin = completion_margin.max(self.compute_burst_margin());
            overshoot += self.compute_burst_overshoot();
        }
        let allowance = Amounts {
            tokens: overshoot,
            completed_tokens: self.completion_allowance - completion_margin,
            ..Amounts::ZERO
        };
        let bucket_allowance = self.bucket_deficit.map_or(Amounts::ZERO, |deficit| {
            TokenBucketModel::compute_allowance(deficit, limits, cross_traffic, required, counter)
        });
        let burst_allowance = bucket_allowance + self.surcharge_credit;
        let total = usable + allowance + burst_allowance - cross_traffic;
        let own_part =
            if self.is_probing { Amounts { requests: 1.0, ..total } } else { total * self.share };
        let mut effective_limits = own_part.map(f64::floor);
        if let Some(max_in_flight) = self.slow_start_limit {
            effective_limits.requests =
                counter.totals.requests + max_in_flight - counter.in_flight.calls;
        }
        let mut constraint = Constraint::new(
            self.key.clone(),
            counter,
            limits,
            effective_limits,
            self.holds_caps(),
            self.get_held_output(),
        );
        constraint.burst_allowance = burst_allowance;
        constraint
    }

    /// Limits normal and low priority to the capacity that is not reserved for high priority.
    fn build_low_priority_constraint(&self, usable: Amounts, required: Amounts) -> Constraint<'a> {
        let (counter, high) = (self.counter, self.high_priority_counter);
        let reserved = self.compute_reserved();
        let mut shared_capacity = usable - reserved;
        // A call that is larger than the shared capacity may use the estimated part of the reserved capacity, once
        // no other call of a lower priority is in the window.
        let is_oversized =
            !Amounts { requests: 0.0, ..required }.fits_in(shared_capacity - self.cross_traffic);
        if is_oversized {
            shared_capacity = usable - self.compute_min_reserved();
            if high.is_idle() {
                shared_capacity = shared_capacity.max(required);
            }
        }
        shared_capacity.requests = shared_capacity.requests.max(1.0);
        let mut constraint = self.build_pool_constraint(shared_capacity, required);
        if is_oversized && reserved.tokens > self.compute_min_reserved().tokens {
            constraint.effective_limits.requests = constraint.effective_limits.requests.min(1.0);
        }
        // Count the last window's open calls as completed, so that none can complete into the reserved capacity.
        let recent_input = counter.totals.input - high.totals.input;
        let open_input = (counter.in_flight.input - high.in_flight.input).min(recent_input);
        let completed_tokens =
            counter.totals.completed_tokens - high.totals.completed_tokens + open_input;
        constraint.usage =
            Amounts { completed_tokens, ..constraint.usage - self.get_high_priority_usage() };
        constraint.excluded_counter = Some(high);
        constraint
    }

    /// The capacity that unreachable coordinators may be granting in degraded mode.
    fn compute_unreachable_allowance(
        &self,
        key: &CounterKey,
        counter: &SlidingWindowCounter,
        limits: Amounts,
    ) -> Amounts {
        let share = self.team.share;
        if share.unreachable == 0.0 {
            return Amounts::ZERO;
        }
        let earlier_usage = counter.sum_expiring_by(share.unreachable_since + key.period);
        (limits - earlier_usage).max(Amounts::ZERO) * share.unreachable
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Share,
        testing::{TestHarness, build_call, build_id, secs},
    };

    #[test]
    fn an_unreachable_coordinator_keeps_its_share_of_what_was_available_and_of_what_expires() {
        let mut harness = TestHarness::new();
        harness.add_committed_call(&build_call(600_000));
        harness.controller.set_share(Share {
            own: 1.0,
            unreachable: 0.5,
            unreachable_since: secs(5),
        });
        assert_eq!(harness.get_max_immediate_tokens(Priority::Normal), 195_000);
        harness.advance(61);
        assert_eq!(harness.get_max_immediate_tokens(Priority::Normal), 495_000);
    }

    #[test]
    fn lower_priorities_leave_the_recent_demand_of_high_priority_unused() {
        let mut harness = TestHarness::new();
        let call = ReservationSpec { priority: Priority::High, ..build_call(400_000) };
        harness.controller.record_grant(build_id(0), &call, None);
        harness.add_committed_call(&call);
        let max_tokens = [Priority::High, Priority::Low]
            .map(|priority| harness.get_max_immediate_tokens(priority));
        assert_eq!(max_tokens, [595_000, 435_000]);
    }
}
