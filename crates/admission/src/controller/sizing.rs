//! What a call is charged, and whether it can ever be granted.

use std::time::Duration;

use super::AdmissionController;
use crate::{Amounts, Charge, CounterKey, ReservationSpec, Scope, Usage, capacity::PoolState};

const MAX_OPEN_PER_POOL: u64 = 1_000_000;
const MAX_CALLERS_PER_POOL: u64 = 4096;
const MAX_POOLS_BY_PATTERN: usize = 256;
const MAX_UNSERVED_POOLS_PER_CALLER: usize = 64;

/// Why a call cannot be granted, however long it waits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AdmissionError {
    NoPool,
    TooLarge { max_tokens: u64 },
    TooManyCallers { max: u64 },
    TooManyOpen { max: u64 },
    TooManyPools { max: usize },
    TooManyUnserved { max: usize },
}

impl AdmissionController {
    /// Checks that the pool can take another call from this caller, of any size. It creates a pattern's pool.
    pub fn check_caller(&mut self, call: &ReservationSpec) -> Result<(), AdmissionError> {
        if !self.pools.contains_key(&call.model) {
            self.check_new_pool(call)?;
        }
        let (team, pool) = self.get_or_create_pool(&call.model).ok_or(AdmissionError::NoPool)?;
        if team.counters.count_callers(&call.model) as u64 >= MAX_CALLERS_PER_POOL
            && !team.counters.contains(&team.build_caller_key(call))
        {
            Err(AdmissionError::TooManyCallers { max: MAX_CALLERS_PER_POOL })
        } else if pool.state.get_counter(team).in_flight.calls >= MAX_OPEN_PER_POOL as f64 {
            Err(AdmissionError::TooManyOpen { max: MAX_OPEN_PER_POOL })
        } else {
            Ok(())
        }
    }

    /// Checks that a call would fit in each of its limits if they were unused.
    pub fn check_size(&self, call: &ReservationSpec) -> Result<(), AdmissionError> {
        let mut limits =
            self.get_pool_state(call).ok_or(AdmissionError::NoPool)?.list_size_limits(call);
        match limits.find(|limit| i64::from(call.input_tokens) > limit.max_input) {
            Some(limit) => Err(AdmissionError::TooLarge { max_tokens: limit.max_tokens }),
            None => Ok(()),
        }
    }

    /// The counters that a call is charged to. The first two are its pool's and its caller's.
    pub fn list_counter_keys(&self, call: &ReservationSpec) -> Vec<CounterKey> {
        self.team.list_counter_keys(call)
    }

    /// Sets the `input_tokens` and the `estimate` of a call that has waited for `wait_time`.
    pub fn estimate_call(&self, call: &mut ReservationSpec, wait_time: Duration) {
        if let Some(state) = self.get_pool_state(call) {
            state.estimate_call(self.team.now, call, wait_time);
        }
    }

    /// The capacity that must be available for a call to be granted.
    pub fn get_required_capacity(&self, call: &ReservationSpec) -> Amounts {
        let pool = self.pools.get(&call.model);
        pool.map_or(Amounts::ZERO, |pool| pool.get_capacity(&self.team).compute_required(call))
    }

    /// The fraction of its pool that a call's request or its input is, whichever is larger.
    pub fn compute_pool_share(&self, call: &ReservationSpec) -> f64 {
        self.get_pool_state(call)
            .map_or(0.0, |state| state.aggregate.compute_pool_share(1.0, call.input_tokens.into()))
    }

    /// Whether the provider is estimated to charge a call's cap on arrival, with no refund.
    pub fn is_cap_nonrefundable(&self, call: &ReservationSpec) -> bool {
        self.get_pool_state(call).is_some_and(|state| state.get_charged_cap().is_some())
    }

    pub fn compute_measured_charge(&self, call: &ReservationSpec, usage: Usage) -> Charge {
        match self.get_pool_state(call) {
            Some(state) => state.compute_measured_charge(call, usage),
            None => Charge { input: usage.input, output: usage.output },
        }
    }

    /// An upper bound on the output of a call whose usage is unknown. `interrupted_after` is how long it had run
    /// when its caller disconnected.
    pub fn compute_output_bound(
        &self,
        call: &ReservationSpec,
        interrupted_after: Option<Duration>,
    ) -> u32 {
        self.get_pool_state(call)
            .map_or(call.output_cap, |state| state.compute_output_bound(call, interrupted_after))
    }

    fn get_pool_state(&self, call: &ReservationSpec) -> Option<&PoolState> {
        Some(&self.pools.get(&call.model)?.state)
    }

    /// One caller's mistyped names must not use up the pools that other callers' new models need.
    fn check_new_pool(&self, call: &ReservationSpec) -> Result<(), AdmissionError> {
        let team = &self.team;
        let list_pattern_pools =
            || self.pools.iter().filter(|(model, _)| !team.settings.pools.contains_key(*model));
        let unserved = list_pattern_pools().filter(|(model, pool)| {
            let key = team.build_key(Scope::PoolCaller((*model).clone(), call.caller.clone()));
            !pool.state.estimates.has_any_response() && team.counters.contains(&key)
        });
        if list_pattern_pools().count() >= MAX_POOLS_BY_PATTERN {
            Err(AdmissionError::TooManyPools { max: MAX_POOLS_BY_PATTERN })
        } else if unserved.count() >= MAX_UNSERVED_POOLS_PER_CALLER {
            Err(AdmissionError::TooManyUnserved { max: MAX_UNSERVED_POOLS_PER_CALLER })
        } else {
            Ok(())
        }
    }
}
