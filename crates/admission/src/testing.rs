//! Builders for the unit tests, and a controller with one pool of 1M tokens a minute and no ledger.

use std::time::Duration;

use crate::{
    AdmissionController, Amounts, CounterKey, InFlightTotals, Limit, Name, PoolSettings, Priority,
    RecordId, ReservationSpec, Resource, Scope, TeamSettings,
};

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn build_id(number: u8) -> RecordId {
    [number; 16]
}

pub fn get_model() -> Name {
    Name::new("model").unwrap()
}

pub fn get_pool_key() -> CounterKey {
    CounterKey { scope: Scope::Pool(get_model()), period: secs(60) }
}

pub fn build_settings(requests: u64, tokens: u64) -> TeamSettings {
    let build_limit = |resource, amount| Limit { resource, amount, period: None };
    let limits =
        vec![build_limit(Resource::Requests, requests), build_limit(Resource::Tokens, tokens)];
    TeamSettings {
        window: secs(60),
        lease: secs(30),
        background_lease: secs(600),
        background_limits: vec![build_limit(Resource::Requests, 600)],
        pools: [(get_model(), PoolSettings { limits, ..PoolSettings::default() })].into(),
    }
}

pub fn build_call(input_tokens: u32) -> ReservationSpec {
    build_call_by("default", input_tokens)
}

pub fn build_call_by(caller: &str, input_tokens: u32) -> ReservationSpec {
    ReservationSpec::new(get_model(), Name::new(caller).unwrap(), input_tokens, 0)
}

pub struct TestHarness {
    pub controller: AdmissionController,
    waiter_count: u8,
}

impl TestHarness {
    pub fn new() -> Self {
        Self {
            controller: AdmissionController::new(build_settings(3000, 1_000_000)),
            waiter_count: 0,
        }
    }

    pub fn advance(&mut self, seconds: u64) {
        self.controller.advance(self.controller.get_now() + secs(seconds));
    }

    pub fn add_committed_call(&mut self, call: &ReservationSpec) {
        self.add_charge(
            call,
            Amounts::from_calls(1.0, call.input_tokens.into(), 0.0),
            InFlightTotals::default(),
        );
    }

    pub fn add_open_call(&mut self, call: &ReservationSpec) {
        let input = f64::from(call.input_tokens);
        let amounts = Amounts { completed_tokens: 0.0, ..Amounts::from_calls(1.0, input, 0.0) };
        self.add_charge(
            call,
            amounts,
            InFlightTotals { calls: 1.0, input, ..InFlightTotals::default() },
        );
    }

    /// Ids are numbered from 0.
    pub fn enqueue_call(&mut self, call: &ReservationSpec) -> RecordId {
        let id = build_id(self.waiter_count);
        self.waiter_count += 1;
        self.controller.enqueue_waiter(id, call, 2, Duration::ZERO);
        id
    }

    /// Grants and commits each waiter that the leader would dispatch now.
    pub fn dispatch_all(&mut self) -> Vec<RecordId> {
        Vec::from_iter(std::iter::from_fn(|| {
            let dispatch = self.controller.dispatch_next()?;
            self.add_committed_call(&dispatch.call);
            self.controller.record_dispatch(dispatch.id, &dispatch.call, dispatch.is_aged);
            Some(dispatch.id)
        }))
    }

    /// The size of the largest call that would be granted without queueing.
    pub fn get_max_immediate_tokens(&mut self, priority: Priority) -> u64 {
        let limits = self.controller.compute_limits(&ReservationSpec { priority, ..build_call(1) });
        let used = self.controller.get_counters().get(&get_pool_key()).totals.tokens;
        limits.checks.last().map_or(0, |check| (check.effective_limits.tokens - used) as u64)
    }

    fn add_charge(&mut self, call: &ReservationSpec, amounts: Amounts, in_flight: InFlightTotals) {
        let now = self.controller.get_now();
        for key in self.controller.list_counter_keys(call) {
            self.controller.get_counters_mut().apply_deltas(
                &key,
                now,
                &[(now + secs(61), amounts)],
                in_flight,
            );
        }
        self.controller.sample_counters(&call.model, true);
    }
}
