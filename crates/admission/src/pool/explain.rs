//! Why a call is blocked now, as text for status and denials.

use std::time::Duration;

use super::Pool;
use crate::{
    Amounts, ReservationSpec, Resource, Scope,
    capacity::{Constraint, PoolCapacity},
    team::TeamState,
};

impl Pool {
    pub fn explain_wait(&self, team: &TeamState, call: &ReservationSpec) -> String {
        let capacity = self.get_capacity(team);
        let required = capacity.compute_required(call);
        let constraints = capacity.list_constraints(call, required, false);
        match constraints.iter().find(|constraint| !required.fits_in(constraint.get_available())) {
            Some(constraint) if constraint.is_caller_scoped() => {
                explain_caller_constraint(team, constraint, required)
            }
            _ if !capacity.estimates.backoff.get_remaining(team.now).is_zero() => {
                "the pool is paused after a 429 from the provider".into()
            }
            Some(constraint) if constraint.key != capacity.key => {
                format!("the pool's {} is reached", describe_limit(constraint, required))
            }
            Some(constraint) => self.explain_window_constraint(&capacity, constraint, required),
            None if capacity.get_source_backoff(call).is_some() => {
                "the provider has refused this caller's key, or counts more against it".into()
            }
            None if capacity.get_rate().speed < 1.0 => {
                "the pool is ramping up after a pause".into()
            }
            None if self.plan.find_blocking(&constraints, call, required).is_some() => {
                "capacity is reserved for a larger call that came first".into()
            }
            None => {
                "calls are paced, since more are waiting than the window has capacity for".into()
            }
        }
    }

    fn explain_window_constraint(
        &self,
        capacity: &PoolCapacity,
        constraint: &Constraint,
        required: Amounts,
    ) -> String {
        let resource = find_exhausted_resource(constraint, required);
        let unused = (capacity.limits - capacity.counter.totals + capacity.surcharge_credit)
            .get(resource)
            .max(0.0);
        let required = required.get(resource);
        let unit = ["request", "token", "input token", "output token"][resource as usize];
        if self.state.is_in_slow_start() {
            "the provider has yet to state its limits, so only a few calls run at once".into()
        } else if unused < required && resource == Resource::Requests {
            "the request limit is reached".into()
        } else if unused < required {
            format!(
                "the {unit} limit is reached; the next call needs {required}, and {unused:.0} are free"
            )
        } else if capacity.share < 1.0 {
            "this coordinator has used its share, while Redis is out of use".into()
        } else if capacity.team.share.unreachable > 0.0 {
            "capacity is reserved for a coordinator that is unreachable".into()
        } else if unused - capacity.cross_traffic.get(resource) < required {
            "capacity is left for traffic from outside quotapool".into()
        } else if constraint.excluded_counter.is_some() {
            "the rest of the pool is protected for high priority".into()
        } else if capacity.get_held_output() > 0.0 {
            format!("the {unit} limit is reached, with the output that running calls may write")
        } else {
            format!("the {unit} limit is reached, with a margin for how the provider may count")
        }
    }
}

fn explain_caller_constraint(
    team: &TeamState,
    constraint: &Constraint,
    required: Amounts,
) -> String {
    if team.share.own < 1.0 && required.fits_in(constraint.limits - constraint.counter.totals) {
        return "this coordinator has only a share of the caller's limit, while Redis is out of use".into();
    }
    match (constraint.ends_at, &constraint.key.scope) {
        (Some(_), _) if constraint.limits.requests == 0.0 => {
            "an admin has stopped the caller".into()
        }
        (Some(_), _) if !constraint.can_eventually_fit(required) => {
            "the call is larger than the caller's throttle allows".into()
        }
        (Some(_), _) => "an admin has throttled the caller".into(),
        (_, Scope::Background) => "the team's background limit is reached".into(),
        (_, Scope::Caller(_)) => {
            format!("the caller's {} is reached", describe_limit(constraint, required))
        }
        _ => "the caller's share is used up".into(),
    }
}

/// If no resource has a shortfall, the completion total has one, and that counts tokens.
fn find_exhausted_resource(constraint: &Constraint, required: Amounts) -> Resource {
    let shortfall = required - constraint.get_available();
    Resource::ALL
        .into_iter()
        .find(|resource| shortfall.get(*resource) > 0.0)
        .unwrap_or(Resource::Tokens)
}

fn describe_limit(constraint: &Constraint, required: Amounts) -> String {
    let resource = find_exhausted_resource(constraint, required);
    let (limit, unit) = (constraint.limits.get(resource), resource.as_str().replace('_', " "));
    format!("limit of {limit} {unit} in {}", format_period(constraint.key.period))
}

fn format_period(period: Duration) -> String {
    match period.as_secs() {
        seconds @ 3600.. if seconds % 3600 == 0 => format!("{} h", seconds / 3600),
        _ => format!("{} s", period.as_secs_f64()),
    }
}
