//! Updates the accounting hypotheses from one response. What neither they nor our own calls explain is
//! attributed to cross traffic.

use std::time::Duration;

use super::{
    ESTIMATE_STEP, EstimatorState, HeaderTests, UsageSample,
    hypothesis::{TestContext, TokenTotals},
};
use crate::{
    Amounts, CachedInput, CompletionAccounting, CrossTrafficPolicy, OutputCap, PoolSettings,
    ProviderReport, RateLimitHeader, ReservationSpec, Time, UNLIMITED,
};

/// One response, and our own totals around it. Its headers describe some time between shortly before the
/// grant and `now`, so each total is taken at its minimum or its maximum over that interval.
#[derive(Clone, Copy)]
pub(crate) struct Observation<'a> {
    pub now: Time,
    pub window: Duration,
    pub call: &'a ReservationSpec,
    pub report: ProviderReport,
    pub at_grant: UsageSample,
    pub current: UsageSample,
    pub configured_limits: Amounts,
    pub limits: Amounts,
    pub cross_traffic: Amounts,
    pub inferred_share: f64,
    /// An upper estimate of what the open calls have generated.
    pub max_open_output: f64,
    pub forecast_output: f64,
    pub early_output: f64,
    /// It is the 429 that began a pause, and not that of a call which was in transit by then.
    pub begins_pause: bool,
    /// An unconfirmed 429 restores no hypothesis.
    pub is_confirmed: bool,
    /// Absent without a usable count from a provider that counts on arrival.
    pub header_tests: Option<HeaderTests>,
    /// The ledger leaves cached input uncharged.
    pub is_cached_input_free: bool,
}

impl Observation<'_> {
    /// A header that always reports the whole limit as remaining gives no count.
    fn get_token_count(&self) -> Option<f64> {
        self.report.tokens.map(|header| header.used as f64).filter(|used| *used > 0.0)
    }

    fn get_peak_tokens(&self) -> f64 {
        let get_peak = |sample: &UsageSample| sample.get_max_total().max(sample.recent_peak);
        get_peak(&self.at_grant).max(get_peak(&self.current))
    }

    /// For the resource that caps are charged to first: its totals, its limit, and the provider's count of it.
    fn get_cap_totals(&self) -> (TokenTotals, f64, Option<f64>) {
        let (total, limit, count) = match self.limits.output < self.limits.tokens {
            true => (self.at_grant.output, self.limits.output, None),
            false => (self.at_grant.tokens.arrival, self.limits.tokens, self.get_token_count()),
        };
        let UsageSample { caps, unused_caps, .. } = self.at_grant;
        let totals = TokenTotals {
            baseline: total - unused_caps.charged.arrival,
            hypothetical: total + caps + unused_caps.uncharged.arrival,
            own_call: self.call.output_cap.into(),
        };
        (totals, limit, count)
    }

    /// Adds all cached input to the totals of `sample`, and subtracts output if input has a separate limit.
    fn include_cached_input(&self, mut sample: UsageSample) -> UsageSample {
        let output = if self.limits.input < self.limits.tokens { sample.output } else { 0.0 };
        let (tokens, uncharged) = (&mut sample.tokens, sample.cached_input.uncharged);
        tokens.arrival = tokens.arrival + uncharged.arrival - output;
        tokens.completion = tokens.completion + uncharged.completion - output;
        sample
    }

    fn exclude_cached_input(mut self) -> Self {
        for sample in [&mut self.at_grant, &mut self.current] {
            sample.tokens.arrival -= sample.cached_input.charged.arrival;
            sample.tokens.completion -= sample.cached_input.charged.completion;
        }
        self
    }

    fn build_context(&self, limit: f64, settings: &PoolSettings) -> TestContext {
        TestContext {
            now: self.now,
            window: self.window,
            limit,
            available: limit.min(self.limits.tokens - self.cross_traffic.tokens),
            is_token_bucket: settings.is_token_bucket,
        }
    }
}

impl EstimatorState {
    pub(crate) fn record_observation(
        &mut self,
        observation: &Observation,
        settings: &PoolSettings,
    ) {
        let is_rate_limited = observation.report.is_rate_limited;
        if !is_rate_limited {
            self.test_cached_input(observation, settings);
        } else if observation.is_confirmed && self.attribute_to_cached_input(observation, settings)
        {
            return;
        }
        // Cached input that the provider ignores would seem to refute each of the other hypotheses.
        let may_be_free =
            settings.cached_input == CachedInput::Learn && self.cached_input.has_counterevidence();
        let adjusted = if may_be_free { observation.exclude_cached_input() } else { *observation };
        if !is_rate_limited {
            self.test_other_hypotheses(&adjusted, settings);
        } else if observation.is_confirmed
            && self.attribute_to_other_hypotheses(&adjusted, settings)
        {
            return;
        }
        if settings.cross_traffic == CrossTrafficPolicy::Learn {
            self.record_excess(observation, settings);
            if is_rate_limited {
                self.attribute_to_cross_traffic(observation);
            }
        }
    }

    fn test_cached_input(&mut self, observation: &Observation, settings: &PoolSettings) {
        let UsageSample { tokens, cached_input, .. } =
            observation.include_cached_input(observation.at_grant);
        // Only the lower of the two totals is certain to be counted.
        let (total, cached_tokens) = if settings.priors.counts_on_arrival
            || tokens.arrival < tokens.completion
        {
            (tokens.arrival, cached_input.charged.arrival + cached_input.uncharged.arrival)
        } else {
            (tokens.completion, cached_input.charged.completion + cached_input.uncharged.completion)
        };
        let context = observation.build_context(observation.limits.get_input_limit(), settings);
        if let Some(tests) = observation.header_tests {
            self.cached_input.record_header_test(context, total, tests.counts_cached_input);
        } else if cached_tokens > 0.0 {
            let totals = TokenTotals {
                baseline: total - cached_tokens,
                hypothetical: total,
                own_call: observation.call.input_tokens.into(),
            };
            self.cached_input.on_accepted(context, totals, observation.get_token_count());
        }
    }

    /// Returns whether cached input above the limit explains the 429.
    fn attribute_to_cached_input(
        &mut self,
        observation: &Observation,
        settings: &PoolSettings,
    ) -> bool {
        let Observation { now, window, at_grant, current, call, .. } = *observation;
        // With no allowance, it explains only the calls that were in transit when the allowance was reset.
        let was_probing = self.get_cached_input_allowance(settings) > 0.0
            || self.cached_input.cooldown_requests > 0 && !observation.begins_pause;
        if settings.cached_input != CachedInput::Learn || !was_probing {
            return false;
        }
        let [at_grant, current] =
            [at_grant, current].map(|sample| observation.include_cached_input(sample));
        let completion_total = at_grant.tokens.completion.max(current.tokens.completion)
            + f64::from(call.prompt.tokens);
        let own_uncharged = f64::from(call.prompt.tokens.saturating_sub(call.input_tokens));
        let total = completion_total.max(at_grant.tokens.arrival + own_uncharged);
        let cached = at_grant.cached_input;
        let has_cached_input = cached.charged.completion + cached.uncharged.completion > 0.0;
        let is_over_limit = has_cached_input && total > observation.limits.get_input_limit();
        let is_explained = self.cached_input.on_rate_limited(
            now,
            window,
            is_over_limit,
            observation.is_cached_input_free,
        );
        if is_explained {
            // What looked like cross traffic was the cached input.
            self.sources.clear_cross_traffic();
        }
        is_explained
    }

    fn test_other_hypotheses(&mut self, observation: &Observation, settings: &PoolSettings) {
        let Observation { now, at_grant, call, early_output, .. } = *observation;
        let (cap_totals, cap_limit, cap_count) = observation.get_cap_totals();
        let cap_context = observation.build_context(cap_limit, settings);
        let sliding_count = match observation.header_tests {
            Some(tests) => {
                self.output_cap.record_header_test(
                    cap_context,
                    cap_totals.hypothetical,
                    tests.counts_cap,
                );
                None
            }
            None => {
                self.output_cap.on_accepted(cap_context, cap_totals, cap_count);
                observation.get_token_count()
            }
        };
        let context = observation.build_context(observation.limits.tokens, settings);
        let (tokens, own_call) = (at_grant.tokens, f64::from(call.input_tokens));
        let totals =
            TokenTotals { baseline: tokens.arrival, hypothetical: tokens.completion, own_call };
        self.completion.on_accepted(context, totals, sliding_count);
        self.arrival.record_vote(now, None);
        // A count below the arrival total may only omit calls that are in transit. One above it is evidence.
        let step = ESTIMATE_STEP * context.limit;
        if sliding_count.is_some_and(|count| {
            count > tokens.arrival + step && (count - tokens.completion).abs() < step / 8.0
        }) {
            self.completion_evidence_at = Some(now);
        }
        if early_output > 0.0 {
            let totals = TokenTotals {
                baseline: tokens.arrival - early_output,
                hypothetical: tokens.arrival,
                own_call,
            };
            self.late_output.on_accepted(context, totals, sliding_count);
        }
    }

    /// Returns whether a hypothesis other than that of cached input explains the 429.
    fn attribute_to_other_hypotheses(
        &mut self,
        observation: &Observation,
        settings: &PoolSettings,
    ) -> bool {
        let Observation { now, window, at_grant, current, call, .. } = *observation;
        let (limit, cross_tokens) = (observation.limits.tokens, observation.cross_traffic.tokens);
        let is_arrival_over_limit = at_grant.tokens.arrival > limit;
        let completion_total = at_grant.tokens.completion.max(current.tokens.completion)
            + f64::from(call.input_tokens);
        // Bursts of cross traffic exceed the difference between the two totals, so a count is better evidence.
        let completion_limit = match observation.get_token_count() {
            _ if cross_tokens <= ESTIMATE_STEP * limit => limit,
            Some(_) => UNLIMITED,
            None => at_grant.tokens.arrival.max(limit - cross_tokens),
        };
        let is_late_output =
            self.late_output.on_rate_limited(now, window, is_arrival_over_limit, false);

        let completion_allowance = self.get_completion_allowance(settings);
        let is_completion = settings.completion_accounting != CompletionAccounting::Ignored
            && self.completion.on_rate_limited(
                now,
                window,
                completion_total > completion_limit,
                completion_allowance >= UNLIMITED,
            );
        if is_completion && observation.get_token_count().is_none() {
            self.completion_evidence_at = Some(now);
        }
        if is_completion && completion_allowance == 0.0 {
            return true;
        }

        let (cap_totals, cap_limit, _) = observation.get_cap_totals();
        let cap_allowance = self.output_cap.get_allowance(settings.priors.output_cap_is_ignored);
        let is_cap = settings.output_cap != OutputCap::Ignored
            && self.output_cap.on_rate_limited(
                now,
                window,
                cap_totals.hypothetical > cap_limit,
                cap_allowance >= UNLIMITED,
            );
        if is_cap && cap_allowance > 0.0 {
            // What looked like cross traffic was the charged caps.
            self.sources.clear_cross_traffic();
        }

        let is_burst_overshoot = self.is_completion_counting_confirmed(now, window)
            && self.arrival.on_rate_limited(
                now,
                window,
                !is_completion && is_arrival_over_limit,
                false,
            );
        let is_explained = is_late_output || is_completion || is_cap || is_burst_overshoot;
        if !is_explained && observation.begins_pause {
            // It has another cause, which may have caused the earlier 429s too.
            self.clear_cooldowns();
        }
        is_explained
    }

    fn attribute_to_cross_traffic(&mut self, observation: &Observation) {
        let Observation { now, window, at_grant, limits, call, .. } = *observation;
        if observation.get_token_count().is_some() {
            if observation.cross_traffic.tokens > 0.0 {
                self.headroom.on_rate_limited(now, window, observation.current.requests);
            }
        } else if observation.begins_pause {
            let utilization = at_grant.to_amounts().compute_utilization(limits);
            let traffic = &mut self.sources.get_or_insert(now, window, limits, call).cross_traffic;
            let current_share =
                traffic.get_inferred_share(now, window).max(observation.inferred_share);
            traffic.infer_share(now, window, 1.0 - utilization, current_share);
        }
    }

    /// Records what the headers count beyond our own calls.
    fn record_excess(&mut self, observation: &Observation, settings: &PoolSettings) {
        let Observation {
            now,
            window,
            at_grant,
            current,
            report,
            configured_limits,
            limits,
            call,
            ..
        } = *observation;
        let compute_excess = |header: Option<RateLimitHeader>,
                              own_usage: f64,
                              configured_limit: f64| {
            // If the provider's limit is above the configured one, others may use the difference.
            header.map_or(0.0, |header| {
                header.used as f64 - own_usage - (header.limit as f64 - configured_limit).max(0.0)
            })
        };
        let own_tokens = self.estimate_own_tokens(observation, settings);
        let tokens = compute_excess(report.tokens, own_tokens, configured_limits.tokens);
        let own_requests = at_grant.requests.max(current.requests);
        let requests = compute_excess(report.requests, own_requests, configured_limits.requests);
        // The excess is capped at a step above the previous response's, or above the estimate if that is higher.
        let [last_tokens, last_requests] =
            std::mem::replace(&mut self.last_excess, [tokens, requests]);
        let estimate = observation.cross_traffic;
        let max_excess = Amounts { tokens: last_tokens, requests: last_requests, ..estimate }
            .max(estimate)
            + limits * ESTIMATE_STEP;
        let excess = Amounts { tokens, requests, ..Amounts::ZERO }.min(max_excess);
        self.sources
            .get_or_insert(now, window, limits, call)
            .cross_traffic
            .record_excess(now, window, excess);
    }

    /// How much of the provider's count may be ours. Until a 429 confirms cross traffic, this allows for headers
    /// that lag, and for output that is counted as it is generated.
    fn estimate_own_tokens(&self, observation: &Observation, settings: &PoolSettings) -> f64 {
        let Observation { now, window, at_grant, current, forecast_output, .. } = *observation;
        let tokens = if observation.report.is_rate_limited {
            at_grant.get_max_total() - f64::from(observation.call.input_tokens) + forecast_output
        } else if self.headroom.get_fraction(now, window) == 0.0 {
            observation.get_peak_tokens() + observation.max_open_output
        } else if self.completion.is_likely() {
            at_grant.tokens.completion + forecast_output
        } else {
            at_grant.tokens.arrival.max(current.tokens.arrival) + forecast_output
        };
        let caps = at_grant.caps.max(current.caps) + at_grant.unused_caps.uncharged.arrival;
        let cached_input = at_grant.cached_input.uncharged.get_max();
        tokens
            + (caps - self.get_cap_allowance(settings)).max(0.0)
            + (cached_input - self.get_cached_input_allowance(settings)).max(0.0)
    }
}

#[cfg(test)]
mod tests;
