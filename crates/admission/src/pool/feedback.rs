//! Applies the provider's responses to a pool's estimates.

use std::time::Duration;

use super::Pool;
use crate::{
    CrossTrafficPolicy, EstimatorState, Name, ProviderReport, ReservationSpec, Resource, Time,
    capacity::PoolCapacity,
    estimator::{
        BorrowingSample, Confidence, HeaderSample, HeaderTests, Observation, UsageSample,
        get_max_backoff,
    },
    team::TeamState,
};

/// A token bucket shows cross traffic only by running low, so the pacer leaves so many mean calls in it.
const BUCKET_MARGIN_CALLS: f64 = 2.0;

impl Pool {
    pub fn record_request(&mut self, team: &TeamState, call: &ReservationSpec) {
        let EstimatorState { backoff, sources, .. } = &mut self.state.estimates;
        let may_probe =
            backoff.probe_above_priority.take_if(|priority| call.priority > *priority).is_some();
        if sources.record_request(team.now, team.settings.window, call, &self.state.settings)
            || may_probe
        {
            self.recompute_estimate(team, Some(&call.caller));
        }
    }

    /// The response's counts are used only if the counters have all of our own calls, as `has_complete_counters` states.
    pub fn record_response(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        granted_at: Time,
        report: &ProviderReport,
        has_complete_counters: bool,
    ) {
        let (now, window) = (team.now, team.settings.window);
        self.state.surcharges.drop_expired(now);
        let previous_hypotheses = self.state.estimates.get_relaxed_hypotheses(&self.state.settings);
        let was_cached_input_free = self.state.is_cached_input_free();
        let confidence = self.record_source_response(team, call, report);
        let is_outlier = confidence == Confidence::Outlier;
        let begins_pause = report.is_rate_limited
            && !is_outlier
            && self.apply_backoff(team, call, granted_at, report);
        if report.is_rate_limited {
            let EstimatorState { backoff, sources, .. } = &mut self.state.estimates;
            let paused_until = report
                .retry_after
                .map_or(backoff.ends_at, |wait| now + wait.min(get_max_backoff(window)));
            let source = sources.get_or_insert(now, window, self.state.aggregate.limits, call);
            source.paused_until = source.paused_until.max(paused_until);
        }
        if self.state.settings.is_token_bucket && confidence == Confidence::Confirmed {
            self.record_peaks(team);
            let elapsed_windows = now.saturating_sub(granted_at).div_duration_f64(window);
            let refill_rate = self.state.aggregate.limits - self.state.aggregate.cross_traffic;
            self.state.token_bucket.record_response(report, refill_rate * elapsed_windows);
        }
        if report.is_ramp_limit {
            // It is no evidence of the limits, or of how the provider counts.
            if begins_pause {
                let utilization = self
                    .state
                    .get_counter(team)
                    .totals
                    .compute_utilization(self.state.aggregate.limits);
                self.state.estimates.slow_ramp.restart(now, window, utilization);
            }
        } else if team.share.own < 1.0 && !is_outlier {
            self.update_borrowing(team, granted_at, report);
        } else if has_complete_counters && !is_outlier {
            self.update_hypotheses(team, call, granted_at, *report, begins_pause, confidence);
        }

        // Most responses show the configured limits and no cross traffic, and so cannot change the aggregate.
        let state = &self.state;
        let configured_limits = state.get_configured_limits(team);
        if report.is_rate_limited
            || report
                .list_headers()
                .any(|(resource, header)| (header.limit as f64) < configured_limits.get(resource))
            || state.aggregate.limits != configured_limits
            || state.aggregate.cross_traffic.get_max() > 0.0
            || state.estimates.has_recent_excess()
            || state.estimates.get_relaxed_hypotheses(&state.settings) != previous_hypotheses
        {
            self.recompute_estimate(team, Some(&call.caller));
        }
        if self.state.is_cached_input_free() != was_cached_input_free {
            self.update_waiter_estimates(team);
        }
    }

    pub fn record_source_response(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        report: &ProviderReport,
    ) -> Confidence {
        let limits = self.state.get_configured_limits(team);
        self.state.estimates.sources.record_response(
            team.now,
            team.settings.window,
            limits,
            call,
            report,
            &self.state.settings,
        )
    }

    /// Recomputes the aggregate of the feedback sources. `cause` is the caller to name in the log.
    pub fn recompute_estimate(&mut self, team: &TeamState, cause: Option<&Name>) {
        let (now, window) = (team.now, team.settings.window);
        self.state.estimates.sources.confirm_limits(now, window, &self.state.settings);
        let limits = self.state.get_configured_limits(team);
        let EstimatorState { sources, headroom, backoff, .. } = &mut self.state.estimates;
        let headroom = headroom.get_fraction(now, window);
        self.state.aggregate =
            sources.compute_aggregate(now, window, limits, headroom, &self.state.settings);
        if backoff.cap_if_unconfirmed(self.state.aggregate.paused_until) {
            self.pacer.restart_at(backoff.ends_at);
        }
        self.change_detector.detect_changes(&PoolCapacity::new(&self.state, team), cause);
        self.invalidate_plan();
    }

    fn update_borrowing(&mut self, team: &TeamState, granted_at: Time, report: &ProviderReport) {
        let Some(at_grant) = self.samples.find_sample(granted_at) else { return };
        let (limits, usage) = (self.state.aggregate.limits, at_grant.to_amounts());
        let samples = report.list_headers().map(|(resource, header)| {
            // A count may omit the response's own call, and the tokens of any call that has not completed.
            let min_usage = match resource {
                Resource::Requests => at_grant.requests - 1.0,
                Resource::Tokens => at_grant.tokens.arrival.min(at_grant.tokens.completion),
                _ => usage.get(resource),
            };
            // Capacity above the configured limit may not be borrowed.
            let limit = limits.get(resource);
            let count = header.used as f64 / limit.min(header.limit as f64);
            (
                count,
                BorrowingSample {
                    count: Some(count),
                    own_usage: usage.get(resource) / limit,
                    min_own_usage: min_usage / limit,
                },
            )
        });
        let own_usage = at_grant.tokens.arrival / limits.tokens;
        let mut sample = match samples.max_by(|left, right| left.0.total_cmp(&right.0)) {
            Some((_, most_utilized)) => most_utilized,
            None => BorrowingSample { count: None, own_usage, min_own_usage: own_usage },
        };
        if report.is_rate_limited || self.state.settings.cross_traffic != CrossTrafficPolicy::Learn
        {
            sample.count = None;
        }
        self.state.borrowing.record_sample(team.now, team.settings.window, sample, team.share.own);
    }

    /// Returns whether the 429 began a new pause.
    fn apply_backoff(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        granted_at: Time,
        report: &ProviderReport,
    ) -> bool {
        let (now, window) = (team.now, team.settings.window);
        // How long until the provider has capacity for the call, if cross traffic takes half of what expires.
        let min_delay_windows = report.tokens.or(report.input).map_or(0.0, |header| {
            2.0 * (header.used as f64 + f64::from(call.input_tokens) - header.limit as f64)
                / header.limit as f64
        });
        let min_delay = window.mul_f64(min_delay_windows.clamp(0.0, 1e6));
        let EstimatorState { sources, backoff, totals, .. } = &mut self.state.estimates;
        let previous_end = backoff.ends_at;
        let is_new = backoff.on_rate_limited(now, window, granted_at, report, min_delay);
        totals.pauses += u64::from(is_new);
        if backoff.ends_at > previous_end {
            self.pacer.restart_at(backoff.ends_at);
            // With no key and no other source, nothing suggests that the 429 is for another account.
            let is_only_source = call.key.is_none()
                && sources.list_other_sources(now, window, call).next().is_none();
            backoff.probe_above_priority = is_only_source.then_some(call.priority);
        }
        is_new
    }

    fn test_headers(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        granted_at: Time,
        report: &ProviderReport,
        at_grant: UsageSample,
    ) -> Option<HeaderTests> {
        let settings = &self.state.settings;
        let is_testable = settings.priors.counts_on_arrival && !report.is_rate_limited;
        let header = report.tokens.filter(|header| is_testable && header.used > 0)?;
        let sample =
            HeaderSample { granted_at, count: header.used as f64, cumulative: at_grant.cumulative };
        // The ledger's record has the charge, but not the estimate behind it.
        let mut call = call.clone();
        self.state.estimate_call(granted_at, &mut call, Duration::ZERO);
        let refill_tokens = if settings.is_token_bucket { header.limit as f64 } else { 0.0 };
        let previous = self.last_header.replace(sample);
        Some(sample.test_hypotheses(
            self.state.split_sent_tokens(&call),
            previous,
            refill_tokens,
            team.settings.window,
        ))
    }

    fn update_hypotheses(
        &mut self,
        team: &TeamState,
        call: &ReservationSpec,
        granted_at: Time,
        mut report: ProviderReport,
        begins_pause: bool,
        confidence: Confidence,
    ) {
        let (now, window) = (team.now, team.settings.window);
        let is_confirmed = confidence == Confidence::Confirmed;
        if report.is_rate_limited && is_confirmed {
            let excess_delay = now.saturating_sub(granted_at + team.settings.get_max_send_delay());
            self.state.estimates.send_delay.on_rate_limited(now, window, excess_delay);
        }
        let at_grant = self.samples.find_sample(granted_at);
        // A count is usable only if our own usage at that time is known, for every coordinator.
        let is_comparable =
            at_grant.is_some() && now <= granted_at + window && team.share.unreachable == 0.0;
        if !report.has_headers() || !is_comparable {
            self.state.estimates.totals.ignored_headers += 1;
            report.tokens = None;
            report.requests = None;
        }
        let header_tests =
            at_grant.and_then(|sample| self.test_headers(team, call, granted_at, &report, sample));
        let capacity = self.get_capacity(team);
        let rate = capacity.get_rate();
        let current =
            self.samples.build_sample(now, window, capacity.counter, &self.state.surcharges);
        let observation = Observation {
            now,
            window,
            call,
            report,
            at_grant: at_grant.unwrap_or(current),
            current,
            configured_limits: capacity.configured_limits,
            limits: capacity.limits,
            cross_traffic: capacity.cross_traffic,
            inferred_share: capacity.aggregate.inferred_share,
            max_open_output: capacity
                .estimates
                .forecast
                .estimate_max_open_output(capacity.counter, call),
            forecast_output: capacity.get_forecast_output(),
            early_output: capacity.get_early_output(),
            begins_pause,
            is_confirmed,
            header_tests,
            is_cached_input_free: self.state.is_cached_input_free(),
        };
        self.state.estimates.record_observation(&observation, &self.state.settings);
        if let Some(header) = report.tokens
            && self.state.estimates.headroom.get_fraction(now, window) > 0.0
        {
            let mean_call_tokens = current.tokens.arrival / current.requests.max(1.0);
            self.pacer.cap_credit(
                &rate,
                header.limit as f64 - header.used as f64 - BUCKET_MARGIN_CALLS * mean_call_tokens,
            );
        }
    }
}
