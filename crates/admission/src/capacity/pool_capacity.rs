//! A view of a pool at one instant: its limits, its usage, and its allowances.

use std::time::Duration;

use super::PoolState;
use crate::{
    Amounts, CompletionAccounting, CounterKey, EstimatorState, OutputCap, PoolSettings,
    ReservationSpec, Resource, Scope, Time, UNLIMITED, Wait, WaitReason,
    counters::SlidingWindowCounter,
    estimator::{AggregateEstimate, ReservedCapacity, TokenBucketModel},
    team::TeamState,
};

/// Output that takes longer than this to generate spreads itself over time, so only part of it is paced.
const PACED_OUTPUT_WINDOWS: f64 = 1.0 / 6.0;
/// In slow start a pool allows so many calls in flight, and so many more for each measured call. So a provider
/// that states no limits is not restricted permanently.
const SLOW_START_STEP: u32 = 4;

/// How fast a pool may grant now.
#[derive(Clone, Copy)]
pub(crate) struct Rate {
    pub now: Time,
    pub window: Duration,
    /// What this coordinator may grant in a window.
    pub tokens: f64,
    pub requests: f64,
    /// Below 1 while the pool ramps up after a 429.
    pub speed: f64,
}

/// A lower bound on the sizes of some calls.
#[derive(Clone, Copy)]
pub(crate) struct MinSize {
    input_tokens: u32,
    output_cap: u32,
}

impl Default for MinSize {
    fn default() -> Self {
        Self { input_tokens: u32::MAX, output_cap: u32::MAX }
    }
}

impl MinSize {
    pub fn include_call(&mut self, call: &ReservationSpec) {
        self.input_tokens = self.input_tokens.min(call.input_tokens);
        self.output_cap = self.output_cap.min(call.output_cap);
    }
}

/// Amounts are for one window.
pub(crate) struct PoolCapacity<'a> {
    pub team: &'a TeamState,
    pub settings: &'a PoolSettings,
    pub estimates: &'a EstimatorState,
    pub aggregate: &'a AggregateEstimate,
    pub key: CounterKey,
    pub counter: &'a SlidingWindowCounter,
    /// The fraction of the pool that this coordinator grants from, borrowing included.
    pub share: f64,
    pub configured_limits: Amounts,
    /// The configured limits, or the provider's if those are lower.
    pub limits: Amounts,
    pub cross_traffic: Amounts,
    /// How far the completion total may exceed the limit.
    pub completion_allowance: f64,
    /// The part of the counter's totals that the provider is estimated not to count.
    pub surcharge_credit: Amounts,
    pub(super) high_priority_counter: &'a SlidingWindowCounter,
    pub(super) high_priority_peak: Amounts,
    /// One call may be granted whatever `share` is.
    pub(super) is_probing: bool,
    /// The most calls that may be in flight, while the limits are unknown.
    pub(super) slow_start_limit: Option<f64>,
    pub(super) token_bucket: &'a TokenBucketModel,
    /// Absent unless the provider has a token bucket and the counter includes every coordinator's grants.
    pub(super) bucket_deficit: Option<Amounts>,
    pub(super) is_backlogged: bool,
    /// So many tokens of the open calls' output caps are not held.
    cap_allowance: f64,
    /// Cached input is charged in full, and credited within its allowance once it is committed.
    is_testing_cached_input: bool,
    /// How the ledger charges the cap of a committed call, if it does.
    charged_cap: Option<OutputCap>,
}

impl<'a> PoolCapacity<'a> {
    pub fn new(state: &'a PoolState, team: &'a TeamState) -> Self {
        let PoolState {
            model,
            settings,
            estimates,
            aggregate,
            borrowing,
            token_bucket,
            surcharges,
            ..
        } = state;
        let (now, window) = (team.now, team.settings.window);
        let key = team.build_key(Scope::Pool(model.clone()));
        let counter = team.counters.get(&key);
        let share = borrowing.get_effective_share(now).unwrap_or(team.share.own);
        let cross_traffic = aggregate.cross_traffic.max(borrowing.cross_traffic);
        let cap_allowance = estimates.get_cap_allowance(settings);
        let cached_allowance = estimates.get_cached_input_allowance(settings);
        let unused_caps = surcharges.output_cap.get_totals();
        let measured_count = estimates.forecast.output.sample_count;
        Self {
            team,
            settings,
            estimates,
            aggregate,
            key,
            counter,
            share,
            configured_limits: state.get_configured_limits(team),
            limits: aggregate.limits,
            cross_traffic,
            completion_allowance: estimates.get_completion_allowance(settings),
            surcharge_credit: unused_caps.compute_credit(cap_allowance)
                + surcharges.cached_input.get_totals().compute_credit(cached_allowance),
            high_priority_counter: team.get_counter(Scope::HighPriority(model.clone())),
            high_priority_peak: estimates.reserved_capacity.get_peak_usage(now, window),
            is_probing: borrowing.is_probing,
            slow_start_limit: state
                .is_in_slow_start()
                .then(|| f64::from(SLOW_START_STEP * (1 + measured_count))),
            token_bucket,
            bucket_deficit: (settings.is_token_bucket && team.share.is_whole()).then(|| {
                token_bucket.compute_deficit(now, window, aggregate.limits - cross_traffic, counter)
            }),
            is_backlogged: state.is_backlogged,
            cap_allowance: (cap_allowance - unused_caps.sum_all().tokens).max(0.0) * share,
            is_testing_cached_input: cached_allowance > 0.0 && !state.is_cached_input_free(),
            charged_cap: state.get_charged_cap(),
        }
    }

    pub fn get_window(&self) -> Duration {
        self.team.settings.window
    }

    /// The pool's counters for periods other than the window, with their limits.
    pub fn list_additional_limits(&self) -> impl Iterator<Item = (CounterKey, Amounts)> {
        let settings = &self.team.settings;
        settings.list_additional_periods(self.settings).map(move |period| {
            let mut limits = settings.select_limits(&self.settings.limits, period);
            if period == settings.get_subwindow(self.settings) && self.limits.requests < UNLIMITED {
                let per_subwindow = self.limits.requests / f64::from(self.settings.subwindow_count);
                limits.requests = limits.requests.min(per_subwindow.floor().max(1.0));
            }
            (CounterKey { period, ..self.key.clone() }, limits)
        })
    }

    /// The capacity that must be available for `call` to be granted.
    pub fn compute_required(&self, call: &ReservationSpec) -> Amounts {
        let unheld_cap = if call.is_background { 0.0 } else { self.get_unused_cap_allowance() };
        let output = (f64::from(call.output_cap) - unheld_cap)
            .max(call.estimate.output_tokens.into())
            .ceil();
        let input = f64::from(call.input_tokens);
        let miss_tokens = f64::from(call.estimate.miss_tokens);
        // At a provider that counts at completion, a cache miss affects only the completion total.
        let arrival_miss_tokens = if self.counts_at_completion() { 0.0 } else { miss_tokens };
        Amounts {
            completed_tokens: input + miss_tokens + output,
            ..Amounts::from_calls(1.0, input + arrival_miss_tokens, output)
        }
    }

    /// A lower bound on [`PoolCapacity::compute_required`] for any call of at least this size.
    pub fn compute_min_required(&self, size: MinSize) -> Amounts {
        let output = (f64::from(size.output_cap) - self.get_unused_cap_allowance()).max(0.0);
        Amounts::from_calls(1.0, size.input_tokens.into(), output)
    }

    pub fn get_send_delay_margin(&self) -> f64 {
        self.estimates.send_delay.get_margin(self.team.now, self.get_window())
    }

    pub fn get_forecast_output(&self) -> f64 {
        self.estimates.forecast.compute_held_output(self.counter, self.get_window())
    }

    pub fn get_early_output(&self) -> f64 {
        self.estimates.forecast.estimate_early_output(self.counter, self.get_window())
    }

    /// The output that is held for the calls in flight.
    pub fn get_held_output(&self) -> f64 {
        self.get_forecast_output().ceil().max(self.get_held_caps(self.counter))
    }

    pub fn get_high_priority_usage(&self) -> Amounts {
        let caps = self.get_held_caps(self.high_priority_counter);
        self.high_priority_counter.totals + Amounts { tokens: caps, output: caps, ..Amounts::ZERO }
    }

    /// The capacity for high priority alone, its current usage included.
    pub fn compute_reserved(&self) -> Amounts {
        let usage = self.get_high_priority_usage();
        let demand = self.estimates.reserved_capacity.estimate_demand(
            self.team.now,
            self.get_window(),
            usage,
        );
        ReservedCapacity::clamp_demand(demand, self.compute_min_reserved(), self.limits)
    }

    /// The wait that applies to `call` because its source is quarantined, if any does.
    pub fn get_source_backoff(&self, call: &ReservationSpec) -> Option<Wait> {
        let source = self.aggregate.find_quarantine(call)?;
        if self.team.now < source.paused_until {
            return Some(Wait {
                time: source.paused_until - self.team.now,
                reason: WaitReason::ProviderPause,
            });
        }
        let shortfall =
            self.counter.totals + self.compute_required(call) + source.cross_traffic - self.limits;
        let shortfall = Amounts { completed_tokens: 0.0, ..shortfall };
        let reason =
            if shortfall.requests > 0.0 { WaitReason::Requests } else { WaitReason::Tokens };
        (source.cross_traffic != self.aggregate.cross_traffic && shortfall.get_max() > 0.0)
            .then_some(Wait { time: self.get_window(), reason })
    }

    pub fn get_rate(&self) -> Rate {
        let (now, limits) = (self.team.now, self.limits * self.share);
        Rate {
            now,
            window: self.get_window(),
            tokens: limits.get_input_limit(),
            requests: limits.requests,
            speed: self.estimates.get_speed(now),
        }
    }

    /// The tokens that a call takes from the pacer, scaled to the token limit with the highest utilization.
    pub fn compute_pacing_cost(&self, call: &ReservationSpec) -> f64 {
        let credited_tokens =
            if self.is_testing_cached_input { call.estimate.cached_tokens } else { 0 };
        let input = f64::from(call.input_tokens.saturating_sub(credited_tokens));
        let paced_share = (PACED_OUTPUT_WINDOWS
            * self.estimates.forecast.count_calls_in(self.get_window()))
        .min(1.0);
        let min_output = self
            .charged_cap
            .map_or(0, |cap| cap.compute_min_output(call.input_tokens, call.output_cap));
        let output = (paced_share * f64::from(call.estimate.output_tokens)).max(min_output.into());

        let usage = self.bucket_deficit.unwrap_or(self.counter.totals);
        let get_utilization =
            |resource: &Resource| usage.get(*resource) / self.limits.get(*resource);
        let bottleneck = [Resource::OutputTokens, Resource::InputTokens, Resource::Tokens]
            .into_iter()
            .filter(|resource| self.limits.get(*resource) < UNLIMITED)
            .max_by(|left, right| get_utilization(left).total_cmp(&get_utilization(right)))
            .unwrap_or(Resource::Tokens);
        let scale = self.limits.get_input_limit() / self.limits.get(bottleneck);
        scale * Amounts::from_calls(1.0, input, output).get(bottleneck) / self.get_burst_speed()
    }

    /// Whether all of the `queued` calls would fit in the limits, without the margins.
    pub fn can_fit_queue(&self, queued: Amounts) -> bool {
        let output =
            self.get_forecast_output() + queued.requests * self.estimates.forecast.output.mean;
        let unused_reserved =
            (self.compute_reserved() - self.get_high_priority_usage()).max(Amounts::ZERO);
        let total = self.counter.totals
            + queued
            + Amounts::from_calls(0.0, 0.0, output)
            + unused_reserved
            + self.cross_traffic
            - self.surcharge_credit;
        Amounts { completed_tokens: 0.0, ..total }.fits_in(self.limits * self.share)
    }

    /// An upper estimate of what peers granted in the last `missed_time`, for which this replica has no log entries:
    /// all `queued` calls, and twice the grants of an equal time before. It is capped at the unused capacity.
    pub fn estimate_missed_grants(&self, missed_time: Duration, queued: Amounts) -> Amounts {
        let totals = self.counter.totals;
        let cutoff = (self.team.now + self.get_window()).saturating_sub(2 * missed_time);
        let recent = totals - self.counter.sum_expiring_by(cutoff);
        Amounts { caps: 0.0, ..queued + recent * 2.0 }
            .min((self.limits - totals).max(Amounts::ZERO))
    }

    /// The part of [`PoolCapacity::compute_reserved`] that `protected_share` sets.
    pub(super) fn compute_min_reserved(&self) -> Amounts {
        ReservedCapacity::clamp_demand(
            Amounts::ZERO,
            self.limits * self.settings.protected_share,
            self.limits,
        )
    }

    pub(super) fn counts_at_completion(&self) -> bool {
        self.estimates.completion.is_likely()
            || self.settings.completion_accounting == CompletionAccounting::Counted
    }

    pub(super) fn get_held_caps(&self, counter: &SlidingWindowCounter) -> f64 {
        (counter.totals.caps - self.cap_allowance).max(0.0)
    }

    pub(super) fn holds_caps(&self) -> bool {
        self.estimates.get_cap_allowance(self.settings) < UNLIMITED
    }

    fn get_unused_cap_allowance(&self) -> f64 {
        (self.cap_allowance - self.counter.totals.caps).max(0.0)
    }
}
