//! The state of a team's pools, for status, metrics and logs.

use std::{collections::BTreeMap, time::Duration};

use super::AdmissionController;
use crate::{
    Amounts, EstimateChange, Name, PoolSettings, Priority, ReservationSpec, Resource, Scope,
    Throttle, Totals, UNLIMITED, WaitReason, capacity::PoolCapacity,
    estimator::AccountingHypothesis, pool::Pool, team::TeamState,
};

/// Amounts are for one window.
#[derive(Clone, Debug)]
pub struct PoolReport {
    pub settings: PoolSettings,
    pub configured_limits: Amounts,
    /// The configured limits, or the provider's if those are lower.
    pub limits: Amounts,
    pub cross_traffic: Amounts,
    /// The limits in force other than the window's requests and tokens.
    pub additional_limits: Vec<LimitReport>,
    /// It takes its limits from headers, and has yet to see any.
    pub is_in_slow_start: bool,
    /// The fraction of each limit that is left unused for calls that are sent late.
    pub send_delay_margin: f64,
    pub requests_used: f64,
    pub tokens_used: f64,
    pub tokens_held: f64,
    /// The capacity that is reserved for high priority and unused.
    pub tokens_protected: f64,
    pub in_flight: f64,
    /// The highest priority first.
    pub queues: [QueueReport; 3],
    pub wait_reason: Option<WaitReason>,
    pub wait_explanation: String,
    pub remaining_pause: Duration,
    /// How many keys or callers are limited by responses that no other source confirms.
    pub quarantined_count: usize,
    pub cached_input: HypothesisReport,
    pub output_cap: HypothesisReport,
    pub completion: HypothesisReport,
    pub mean_output: f64,
    pub totals: Totals,
    pub callers: BTreeMap<Name, CallerReport>,
}

#[derive(Clone, Copy, Debug)]
pub struct LimitReport {
    pub resource: Resource,
    pub period: Duration,
    pub limit: f64,
    pub used: f64,
}

/// The waiters of one priority.
#[derive(Clone, Copy, Debug)]
pub struct QueueReport {
    pub priority: Priority,
    pub waiter_count: u64,
    pub tokens: u64,
    pub oldest_wait: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct HypothesisReport {
    /// How far the hypothetical total may exceed the limit.
    pub allowance: f64,
    /// So many more calls must be accepted before `allowance` grows.
    pub cooldown_requests: u32,
}

#[derive(Clone, Debug, Default)]
pub struct CallerReport {
    pub used: Amounts,
    pub in_flight: f64,
    /// The priorities at which it has waiters, the highest first.
    pub queues: Vec<QueueReport>,
    /// The first of those waiters.
    pub next_call: Option<ReservationSpec>,
}

impl QueueReport {
    fn new(priority: Priority) -> Self {
        Self { priority, waiter_count: 0, tokens: 0, oldest_wait: Duration::ZERO }
    }
}

impl CallerReport {
    pub fn count_waiters(&self) -> u64 {
        self.queues.iter().map(|queue| queue.waiter_count).sum()
    }
}

impl AdmissionController {
    /// The models that have a pool now.
    pub fn list_models(&self) -> impl Iterator<Item = &Name> {
        self.pools.keys()
    }

    /// The latest for each caller, whether or not it has ended.
    pub fn get_throttles(&self) -> &BTreeMap<Name, Throttle> {
        &self.team.throttles
    }

    /// Whether the team has any counter or waiter.
    pub fn is_in_use(&self) -> bool {
        self.team.counters.iter().next().is_some()
            || self.pools.values().any(|pool| !pool.queue.is_empty())
    }

    /// What remains of any pause that applies to `call`.
    pub fn get_remaining_pause(&self, call: &ReservationSpec) -> Duration {
        let pool_pause = self
            .pools
            .get(&call.model)
            .map(|pool| pool.state.estimates.backoff.get_remaining(self.team.now));
        pool_pause.unwrap_or_default().max(self.get_background_pause(call))
    }

    /// The team's limit on background submissions in a window, and their count.
    pub fn get_background_usage(&self) -> (f64, f64) {
        let settings = &self.team.settings;
        let limit = settings.select_limits(&settings.background_limits, settings.window).requests;
        (limit, self.team.get_counter(Scope::Background).totals.requests)
    }

    /// Each change has its pool's model, and the caller that caused it.
    pub fn take_estimate_changes(
        &mut self,
    ) -> impl Iterator<Item = (&Name, EstimateChange, Option<Name>)> {
        self.pools.iter_mut().flat_map(|(model, pool)| {
            pool.take_estimate_changes().map(move |(change, cause)| (model, change, cause))
        })
    }

    pub fn explain_wait(&mut self, call: &ReservationSpec) -> String {
        if !self.get_background_pause(call).is_zero() {
            return "background calls are paused after a 429 from the provider".into();
        }
        self.get_planned_pool(&call.model)
            .map_or_else(String::new, |(team, pool)| pool.explain_wait(team, call))
    }

    pub fn build_report(&mut self, model: &Name) -> Option<PoolReport> {
        let (team, pool) = self.get_planned_pool(model)?;
        let capacity = pool.get_capacity(team);
        let PoolCapacity { settings, estimates, counter, .. } = capacity;
        let active_callers =
            team.counters.list_callers(model).filter(|(_, counter)| !counter.is_idle());
        let mut callers = BTreeMap::from_iter(active_callers.map(|(caller, counter)| {
            let report = CallerReport {
                used: counter.totals,
                in_flight: counter.in_flight.calls,
                ..CallerReport::default()
            };
            (caller.clone(), report)
        }));
        let queues = Priority::HIGHEST_FIRST
            .map(|priority| build_queue_report(team, pool, priority, &mut callers));
        let flows = Priority::HIGHEST_FIRST
            .into_iter()
            .flat_map(|priority| pool.queue[priority].list_flows());
        let next_ids = pool
            .plan
            .head
            .iter()
            .map(|head| &head.id)
            .chain(flows.flat_map(|(_, flow)| flow.list_ids()));
        let next_waiter = next_ids.filter_map(|id| pool.queue.get(id)).next();
        let build_hypothesis_report = |hypothesis: &AccountingHypothesis, allowance| {
            HypothesisReport { allowance, cooldown_requests: hypothesis.cooldown_requests }
        };
        let cached_allowance = if pool.state.is_cached_input_free() {
            UNLIMITED
        } else {
            estimates.get_cached_input_allowance(settings)
        };
        let usage = counter.totals - capacity.surcharge_credit;
        Some(PoolReport {
            settings: settings.clone(),
            configured_limits: capacity.configured_limits,
            limits: capacity.limits,
            cross_traffic: capacity.cross_traffic,
            additional_limits: build_limit_reports(&capacity, usage),
            is_in_slow_start: pool.state.is_in_slow_start(),
            send_delay_margin: capacity.get_send_delay_margin(),
            requests_used: usage.requests,
            tokens_used: usage.tokens.max(usage.completed_tokens - capacity.completion_allowance),
            tokens_held: capacity.get_held_output(),
            tokens_protected: (capacity.compute_reserved() - capacity.get_high_priority_usage())
                .tokens
                .max(0.0),
            in_flight: counter.in_flight.calls,
            queues,
            wait_reason: pool.plan.wait_reason,
            wait_explanation: next_waiter
                .map(|waiter| pool.explain_wait(team, &waiter.call))
                .unwrap_or_default(),
            remaining_pause: estimates.backoff.get_remaining(team.now),
            quarantined_count: capacity.aggregate.quarantined_sources.len(),
            cached_input: build_hypothesis_report(&estimates.cached_input, cached_allowance),
            output_cap: build_hypothesis_report(
                &estimates.output_cap,
                estimates.get_cap_allowance(settings),
            ),
            completion: build_hypothesis_report(
                &estimates.completion,
                capacity.completion_allowance,
            ),
            mean_output: estimates.forecast.output.mean,
            totals: estimates.totals,
            callers,
        })
    }
}

/// Also adds each flow of this priority to its caller's report.
fn build_queue_report(
    team: &TeamState,
    pool: &Pool,
    priority: Priority,
    callers: &mut BTreeMap<Name, CallerReport>,
) -> QueueReport {
    let mut level_report = QueueReport::new(priority);
    for (caller, flow) in pool.queue[priority].list_flows() {
        let Some(first) = flow.list_ids().find_map(|id| pool.queue.get(id)) else { continue };
        let caller_report = callers.entry(caller.clone()).or_default();
        if caller_report.queues.last().is_none_or(|last| last.priority != priority) {
            caller_report.queues.push(QueueReport::new(priority));
        }
        for report in caller_report.queues.last_mut().into_iter().chain([&mut level_report]) {
            report.waiter_count += flow.list_ids().len() as u64;
            report.tokens += flow.input_tokens;
            report.oldest_wait =
                report.oldest_wait.max(team.now.saturating_sub(first.get_enqueue_time()));
        }
        caller_report.next_call.get_or_insert_with(|| first.call.clone());
    }
    level_report
}

fn build_limit_reports(capacity: &PoolCapacity, window_usage: Amounts) -> Vec<LimitReport> {
    let window_limits = Amounts { requests: UNLIMITED, tokens: UNLIMITED, ..capacity.limits };
    let other_periods = capacity
        .list_additional_limits()
        .map(|(key, limits)| (key.period, limits, capacity.team.counters.get(&key).totals));
    let periods =
        [(capacity.get_window(), window_limits, window_usage)].into_iter().chain(other_periods);
    let reports = periods.flat_map(|(period, limits, usage)| {
        Resource::ALL.map(|resource| LimitReport {
            resource,
            period,
            limit: limits.get(resource),
            used: usage.get(resource),
        })
    });
    reports.filter(|report| report.limit < UNLIMITED).collect()
}
