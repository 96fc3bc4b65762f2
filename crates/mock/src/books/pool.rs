//! One model's books: whom to admit, and what to charge when.

use std::time::Duration;

use super::apart::Apart;
use super::cache::PromptCache;
use super::counters::{Counters, Used};
use super::meter::ChargeId;
use super::stranger::StrangerCalls;
use super::{Call, HeaderCount, Limit, RateHeaders, Room, Totals};
use crate::{CachedInput, CapPolicy, Counting, HeaderMode, Limits, Settings, Timing, Vendor};

/// What is needed to finish charging an accepted call.
#[derive(Debug)]
pub(super) struct OpenCall {
    arrival: ChargeId,
    input_tokens: u64,
    /// The part of the arrival charge that stands for output still to come.
    prepaid_output: u64,
    /// Output already charged as it was generated.
    charged_output: u64,
    /// Output that the limit on output alone has counted.
    written: u64,
    has_separate_limit: bool,
}

#[derive(Debug)]
pub(super) struct Pool {
    pub model: String,
    pub vendor: Vendor,
    pub totals: Totals,
    window: Duration,
    apart: Apart,
    cache: PromptCache,
    counting: Counting,
    header_mode: HeaderMode,
    counters: Counters,
    stranger: Option<StrangerCalls>,
}

impl Pool {
    pub fn new(model: &str, limits: Limits, settings: &Settings) -> Self {
        let stranger = settings.stranger.as_ref().filter(|stranger| stranger.model == model);
        Self {
            model: model.to_owned(),
            vendor: settings.vendor,
            totals: Totals::new(limits),
            window: settings.window,
            apart: Apart::new(settings, limits),
            cache: PromptCache::new(settings),
            counting: settings.counting,
            header_mode: settings.headers,
            counters: Counters::new(settings, limits),
            stranger: stranger
                .zip(limits.tokens.or(limits.input_tokens))
                .map(|(stranger, limit)| StrangerCalls::new(stranger, limit, settings)),
        }
    }

    /// Lets in the stranger's calls up to `now`. Comes before anything else at that time.
    pub fn catch_up(&mut self, now: Duration) {
        while let Some((at, tokens)) = self.stranger.as_mut().and_then(|calls| calls.pop_due(now)) {
            if self.exceeded(at, tokens).or(self.apart.exceeded(at, tokens)).is_none() {
                self.apart.input.charge(at, tokens);
                self.counters.count_request(at);
                self.charge(at, tokens);
                self.totals.stranger_tokens += tokens;
            }
        }
    }

    /// Whatever the timing, a call is refused unless its input would fit.
    pub fn limit_exceeded_by(&mut self, now: Duration, call: &Call) -> Option<Limit> {
        if call.has_separate_limit {
            return None;
        }
        let input_tokens = self.get_counted_input(now, call);
        self.exceeded(now, input_tokens + self.prepaid_output(call))
            .or(self.apart.exceeded(now, input_tokens))
    }

    /// OpenAI and Azure count a refused request against the limit on requests.
    pub fn refuse(&mut self, now: Duration) {
        self.totals.refused += 1;
        if matches!(self.vendor, Vendor::OpenAi | Vendor::Azure) {
            self.counters.count_request(now);
        }
    }

    pub fn room_at(&mut self, now: Duration, later: Duration) -> Room {
        let (used, limits) = (self.counters.used_at(now, later), self.totals.limits);
        let Apart { input, output, recent_requests } = &mut self.apart;
        let calls = recent_requests.room_at(now, later).min(output.room_at(now, later));
        let tokens = limits.tokens.unwrap_or(u64::MAX).saturating_sub(used.tokens);
        Room {
            requests: limits.requests.saturating_sub(used.requests).min(calls),
            tokens: tokens.min(input.room_at(now, later)),
        }
    }

    pub fn accept(&mut self, now: Duration, call: &Call) -> (OpenCall, Option<RateHeaders>) {
        let before = self.counters.visible(now);
        let (input_tokens, prepaid_output) =
            (self.get_counted_input(now, call), self.prepaid_output(call));
        let input_now = match self.counting.timing {
            Timing::Arrival | Timing::Generated => input_tokens,
            Timing::Completion => 0,
        };
        let has_separate_limit = call.has_separate_limit;
        if !has_separate_limit {
            self.counters.count_request(now);
            self.apart.recent_requests.charge(now, 1);
        }
        let arrival = self.charge(now, input_now + prepaid_output);
        self.apart.input.charge(now, input_tokens);
        self.totals.input_tokens += call.input_tokens;
        self.totals.cached_input_tokens += self.read_cached_tokens(now, call);
        self.cache.write_prefixes(now, call.prefixes);
        self.totals.accepted += 1;
        self.totals.tokens += call.input_tokens;
        self.totals.counted_input_tokens += input_tokens;
        let headers = match self.header_mode {
            HeaderMode::OmitOwnCall => self.headers_showing(now, before),
            _ => self.headers(now),
        };
        (
            OpenCall {
                arrival,
                input_tokens,
                prepaid_output,
                charged_output: 0,
                written: 0,
                has_separate_limit,
            },
            headers,
        )
    }

    pub fn generate(&mut self, now: Duration, call: &mut OpenCall, output_so_far: u64) {
        if self.counting.timing == Timing::Generated {
            self.charge_output(now, call, output_so_far);
        }
    }

    pub fn finish(&mut self, now: Duration, mut call: OpenCall, output_tokens: u64) {
        if self.counting.timing == Timing::Arrival {
            // Prepaid output keeps the date of the arrival.
            call.charged_output = output_tokens.min(call.prepaid_output);
            call.prepaid_output -= call.charged_output;
        }
        self.charge_output(now, &mut call, output_tokens);
        if self.counting.cap == CapPolicy::Refunded {
            self.counters.refund(now, call.arrival, call.prepaid_output);
        }
        if self.counting.timing == Timing::Completion {
            self.charge(now, call.input_tokens);
        }
        self.totals.finished += 1;
        self.totals.tokens += output_tokens;
        self.totals.output_tokens += output_tokens;
        if self.counting.cap != CapPolicy::Refunded {
            self.totals.unused_cap_tokens += call.prepaid_output;
        }
    }

    pub fn headers(&mut self, now: Duration) -> Option<RateHeaders> {
        let used = self.counters.visible(now);
        self.headers_showing(now, used)
    }

    fn headers_showing(&mut self, now: Duration, used: Used) -> Option<RateHeaders> {
        let used = match self.header_mode {
            HeaderMode::Missing => return None,
            HeaderMode::AlwaysFull => Used::default(),
            HeaderMode::Truthful | HeaderMode::OmitOwnCall => used,
        };
        let limits = self.totals.limits;
        Some(RateHeaders {
            vendor: self.vendor,
            window: self.window,
            input: self.apart.input.get_header_count(now),
            output: self.apart.output.get_header_count(now),
            requests: HeaderCount::new(limits.requests, used.requests),
            tokens: limits.tokens.map(|limit| HeaderCount::new(limit, used.tokens)),
        })
    }

    pub fn read_cached_tokens(&self, now: Duration, call: &Call) -> u64 {
        self.cache.read_tokens(now, call.prefixes).max(call.cached_tokens).min(call.input_tokens)
    }

    pub fn get_counted_input(&self, now: Duration, call: &Call) -> u64 {
        match self.counting.cached_input {
            _ if call.has_separate_limit => 0,
            CachedInput::Counted => call.input_tokens,
            CachedInput::Free => call.input_tokens - self.read_cached_tokens(now, call),
        }
    }

    fn prepaid_output(&self, call: &Call) -> u64 {
        match self.counting.cap {
            _ if call.has_separate_limit => 0,
            CapPolicy::Ignored => 0,
            CapPolicy::Refunded | CapPolicy::Kept => call.max_output_tokens.unwrap_or(0),
            CapPolicy::Minimum => {
                call.max_output_tokens.unwrap_or(0).saturating_sub(call.input_tokens)
            }
        }
    }

    fn exceeded(&mut self, now: Duration, tokens: u64) -> Option<Limit> {
        let (used, limits) = (self.counters.used(now), self.totals.limits);
        if limits.tokens.is_some_and(|limit| used.tokens + tokens > limit) {
            Some(Limit::Tokens)
        } else {
            (used.requests >= limits.requests).then_some(Limit::Requests)
        }
    }

    /// Dates new output at `now`, without counting twice what the cap has paid for.
    fn charge_output(&mut self, now: Duration, call: &mut OpenCall, output_so_far: u64) {
        if call.has_separate_limit {
            return;
        }
        let written_before = std::mem::replace(&mut call.written, output_so_far);
        self.apart.output.charge(now, output_so_far.saturating_sub(written_before));
        let fresh = output_so_far.saturating_sub(call.charged_output);
        let prepaid = fresh.min(call.prepaid_output);
        call.charged_output += fresh;
        call.prepaid_output -= prepaid;
        if self.counting.cap == CapPolicy::Refunded {
            self.counters.refund(now, call.arrival, prepaid);
            self.charge(now, fresh);
        } else {
            self.charge(now, fresh - prepaid);
        }
    }

    fn charge(&mut self, now: Duration, tokens: u64) -> ChargeId {
        let charge = self.counters.charge(now, tokens);
        let (used, totals) = (self.counters.used(now), &mut self.totals);
        totals.peak_window_requests = totals.peak_window_requests.max(used.requests);
        totals.peak_window_tokens = totals.peak_window_tokens.max(used.tokens);
        charge
    }
}
