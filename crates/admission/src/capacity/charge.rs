//! What a call is charged: an estimate while it is open, then its usage as the provider counts it.

use std::time::Duration;

use super::PoolState;
use crate::{
    Amounts, Charge, Estimate, OutputCap, Priority, ReservationSpec, Resource, Settlement,
    SettlementKind, Time, UNLIMITED, Usage,
    estimator::{CacheState, OutputStats, SentTokens},
    team::TeamState,
};

/// Above the fastest of the supported models. It bounds reasoning, which a stream does not show.
const MAX_OUTPUT_TOKENS_PER_SECOND: f64 = 400.0;

pub(crate) struct SizeLimit {
    pub max_tokens: u64,
    /// Negative if the output cap alone is too large.
    pub max_input: i64,
}

impl PoolState {
    pub fn estimate_call(&self, now: Time, call: &mut ReservationSpec, wait_time: Duration) {
        let (prompt, stats) = (call.prompt, self.caller_stats.get_stats(&call.caller));
        let candidate =
            self.sessions.find_candidate(now, self.settings.cache_ttl, prompt, wait_time);
        let cache_read = stats.predict_cache_read(candidate, &self.estimates.warm_hit_rate);
        let declared = f64::from(prompt.tokens);
        let mut input = declared + stats.input_error.predict_excess(declared);
        let mut min_input = declared;
        let mut miss_tokens = 0.0;
        if self.is_cached_input_free() {
            input -= cache_read.cached_tokens;
            miss_tokens = cache_read.miss_tokens;
            // More may be cached than is known here, so an estimated size is never rejected as too large.
            min_input = match prompt.is_estimate {
                true => 0.0,
                false => declared - cache_read.cached_tokens.max(prompt.cached_tokens.into()),
            };
        }
        // No prediction makes a call too large for its pool.
        let max_input = self.list_size_limits(call).map(|limit| limit.max_input).min();
        let max_input = max_input.map_or(UNLIMITED, |tokens| tokens as f64).max(min_input);
        call.input_tokens = input.min(max_input).round() as u32;
        call.estimate = Estimate {
            cached_tokens: cache_read.cached_tokens as u32,
            miss_tokens: miss_tokens.min(max_input - input).max(0.0) as u32,
            output_tokens: self.get_output_stats(call).predict_output(call),
        };
    }

    pub fn compute_measured_charge(&self, call: &ReservationSpec, usage: Usage) -> Charge {
        let free_input = if self.is_cached_input_free() { usage.cached_input } else { 0 };
        let min_output = self
            .get_charged_cap()
            .map_or(0, |cap| cap.compute_min_output(usage.input, call.output_cap));
        Charge { input: usage.input - free_input, output: usage.output.max(min_output) }
    }

    pub fn compute_output_bound(
        &self,
        call: &ReservationSpec,
        interrupted_after: Option<Duration>,
    ) -> u32 {
        let has_stopped = self.settings.stops_on_disconnect && !call.is_background;
        let run_time = interrupted_after.filter(|_| has_stopped);
        let may_hold_cap = match self.settings.output_cap {
            OutputCap::Learn => self.estimates.output_cap.is_likely(),
            setting => setting == OutputCap::Held,
        };
        if self.get_charged_cap().is_some() || may_hold_cap && run_time.is_none() {
            return call.output_cap;
        }
        let by_time =
            run_time.map(|time| (time.as_secs_f64() * MAX_OUTPUT_TOKENS_PER_SECOND).ceil() as u32);
        let by_history = self.get_output_stats(call).get_upper_bound();
        let cap = (call.output_cap > 0).then_some(call.output_cap);
        [by_time, by_history, cap].into_iter().flatten().min().unwrap_or(0)
    }

    /// The token limits that a call must fit in even when they are unused.
    pub fn list_size_limits<'a>(
        &'a self,
        call: &'a ReservationSpec,
    ) -> impl Iterator<Item = SizeLimit> {
        let settings = &self.settings;
        let priority_share =
            if call.priority < Priority::High { 1.0 - settings.protected_share } else { 1.0 };
        let share = priority_share.min(call.get_max_share().unwrap_or(1.0));
        let pool_limits = settings.limits.iter().filter(|_| !call.has_separate_limit);
        let limits = pool_limits
            .map(move |limit| (limit, if limit.period.is_none() { share } else { 1.0 }))
            .chain(call.get_caller_limits().iter().map(|limit| (limit, 1.0)));
        limits.filter(|_| !settings.is_shadow).filter_map(|(limit, share)| {
            let max_tokens = (limit.amount as f64 * share).round() as u64;
            let output = match limit.resource {
                Resource::Tokens => call.output_cap,
                Resource::InputTokens => 0,
                Resource::Requests | Resource::OutputTokens => return None,
            };
            Some(SizeLimit { max_tokens, max_input: max_tokens as i64 - i64::from(output) })
        })
    }

    /// A call's tokens as the provider may count them on arrival.
    pub fn split_sent_tokens(&self, call: &ReservationSpec) -> SentTokens {
        let cap = self.settings.get_nonrefundable_cap().unwrap_or(OutputCap::Kept);
        SentTokens {
            uncached_input: f64::from(call.prompt.tokens) - f64::from(call.estimate.cached_tokens),
            cached_input: call.estimate.cached_tokens.into(),
            output_cap: cap.compute_min_output(call.prompt.tokens, call.output_cap).into(),
        }
    }

    /// Updates the estimators from a call that the provider served.
    pub fn record_served_call(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        settlement: Settlement,
    ) {
        let Settlement { granted_at, wait_time, .. } = settlement;
        let mut input_tokens = call.prompt.tokens;
        if let SettlementKind::Measured(usage) = settlement.kind {
            let candidate = self.sessions.find_candidate(
                granted_at,
                self.settings.cache_ttl,
                call.prompt,
                wait_time,
            );
            if candidate.state == CacheState::Warm {
                self.estimates.warm_hit_rate.record_read(candidate, usage);
            }
            self.caller_stats.record_usage(call, candidate, usage);
            if !call.has_separate_limit {
                // One implausible commit must not set the margin for all other calls.
                let max_sample = 2.0 * (f64::from(call.prompt.tokens) + f64::from(call.output_cap));
                let charged_tokens = (settlement.charge.sum_tokens() as f64).min(max_sample);
                let duration = team.now.saturating_sub(granted_at);
                self.estimates.forecast.record_call(call, usage.output, charged_tokens, duration);
                self.record_surcharges(team, call, settlement, usage);
            }
            input_tokens = usage.input;
        }
        if let Some(session) = call.prompt.session {
            self.sessions.record_call(session, granted_at, input_tokens);
        }
    }

    /// Dates each surcharge as the ledger dates the tokens that it is a part of.
    fn record_surcharges(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        settlement: Settlement,
        usage: Usage,
    ) {
        let (window, max_send_delay) = (team.settings.window, team.settings.get_max_send_delay());
        let width_ms =
            team.build_primary_key(call).compute_bucket_width(max_send_delay).as_millis();
        let round_up =
            |time: Time| Time::from_millis(time.as_millis().next_multiple_of(width_ms) as u64);
        let arrival_expiry = round_up(settlement.granted_at + window + max_send_delay);
        let completion_expiry = round_up(team.now + window);
        let cap = self.settings.get_nonrefundable_cap().unwrap_or(OutputCap::Ignored);
        let unused_cap =
            cap.compute_min_output(usage.input, call.output_cap).saturating_sub(usage.output);
        for (counter, is_charged, amounts) in [
            (
                &mut self.surcharges.cached_input,
                settlement.charge.input == usage.input,
                Amounts::from_calls(0.0, usage.cached_input.into(), 0.0),
            ),
            (
                &mut self.surcharges.output_cap,
                settlement.charge.output > usage.output,
                Amounts::from_calls(0.0, 0.0, unused_cap.into()),
            ),
        ] {
            counter.add_amounts(
                is_charged,
                arrival_expiry,
                Amounts { completed_tokens: 0.0, ..amounts },
            );
            counter.add_amounts(
                is_charged,
                completion_expiry,
                Amounts { completed_tokens: amounts.completed_tokens, ..Amounts::ZERO },
            );
        }
    }

    /// The caller's own statistics, or the pool's until the caller has enough samples.
    fn get_output_stats(&self, call: &ReservationSpec) -> &OutputStats {
        let own = &self.caller_stats.get_stats(&call.caller).output;
        if own.has_enough_samples() { own } else { &self.estimates.forecast.output }
    }
}
