//! Spreads grants over the window while the pool is backlogged. Without pacing, a fleet takes the whole pool in
//! seconds and then stalls until the window has passed.
//!
//! Tokens and requests each have a token bucket, and a waiter may be granted while neither has a deficit.

use crate::{
    Time, Wait, WaitReason,
    capacity::Rate,
    estimator::{PEAK_WINDOWS, WindowedMax},
};

/// The refill rate is a little above the limit's, to make up for time in which the window was full.
const RATE_FACTOR: f64 = 1.1;
const BURST_WINDOWS: f64 = 1.0 / 30.0;

#[derive(Default)]
pub(crate) struct Pacer {
    /// The credit at `refilled_at`. A negative value is a deficit.
    tokens: f64,
    requests: f64,
    refilled_at: Option<Time>,
    /// Credit may accumulate up to the largest recent call.
    max_cost: WindowedMax,
}

impl Pacer {
    /// How long until a waiter may be granted, behind others with these totals.
    pub fn compute_delay(&mut self, rate: &Rate, tokens_ahead: f64, requests_ahead: f64) -> Wait {
        self.refill(rate);
        let token_windows = (tokens_ahead - self.tokens) / rate.tokens;
        let request_windows = (requests_ahead - self.requests) / rate.requests;
        let windows = token_windows.max(request_windows).max(0.0) / (RATE_FACTOR * rate.speed);
        let reason =
            if token_windows > request_windows { WaitReason::Tokens } else { WaitReason::Requests };
        Wait::from_seconds(windows * rate.window.as_secs_f64(), reason)
    }

    /// Lets credit accumulate up to `tokens`.
    pub fn allow_burst(&mut self, rate: &Rate, tokens: f64) {
        self.refill(rate);
        self.max_cost.record_sample(rate.now, PEAK_WINDOWS * rate.window, tokens);
    }

    pub fn consume(&mut self, rate: &Rate, tokens: f64) {
        self.allow_burst(rate, tokens);
        self.tokens -= tokens;
        self.requests -= 1.0;
    }

    /// For `tokens` that a call was charged and did not use.
    pub fn refund_unused(&mut self, rate: &Rate, tokens: f64) {
        self.refill(rate);
        self.tokens = self.tokens.max((self.tokens + tokens).min(self.get_token_burst(rate)));
    }

    /// For a call that was never sent. Its credit may exceed the burst size, so that waiters can use it at once.
    pub fn refund_call(&mut self, rate: &Rate, tokens: f64) {
        self.refill(rate);
        self.tokens = (self.tokens + tokens).min(rate.tokens);
        self.requests = (self.requests + 1.0).min(rate.requests);
    }

    pub fn clear_deficit(&mut self, rate: &Rate) {
        self.refill(rate);
        self.tokens = self.tokens.max(0.0);
        self.requests = self.requests.max(0.0);
    }

    /// `max_tokens` may be negative.
    pub fn cap_credit(&mut self, rate: &Rate, max_tokens: f64) {
        self.refill(rate);
        self.tokens = self.tokens.min(max_tokens);
    }

    /// Has no credit until `time`, and refills from then.
    pub fn restart_at(&mut self, time: Time) {
        self.tokens = 0.0;
        self.requests = 0.0;
        self.refilled_at = Some(time);
    }

    fn get_token_burst(&self, rate: &Rate) -> f64 {
        self.max_cost.get_max(rate.now, PEAK_WINDOWS * rate.window).max(BURST_WINDOWS * rate.tokens)
    }

    fn refill(&mut self, rate: &Rate) {
        let windows = match self.refilled_at {
            Some(refilled_at) if refilled_at >= rate.now => return,
            Some(refilled_at) => {
                RATE_FACTOR * rate.speed * (rate.now - refilled_at).div_duration_f64(rate.window)
            }
            None => 1.0,
        };
        let add_credit = |credit: f64, per_window: f64, burst: f64| {
            // A deficit is repaid within a window, even if the limit has fallen since.
            let credit = credit.max(-per_window);
            credit.max((credit + windows * per_window).min(burst))
        };
        self.tokens = add_credit(self.tokens, rate.tokens, self.get_token_burst(rate));
        self.requests =
            add_credit(self.requests, rate.requests, (BURST_WINDOWS * rate.requests).max(1.0));
        self.refilled_at = Some(rate.now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    fn build_rate(now: u64) -> Rate {
        Rate { now: secs(now), window: secs(66), tokens: 60_000.0, requests: 600.0, speed: 1.0 }
    }

    #[test]
    fn a_deficit_is_repaid_a_little_faster_than_the_limits_rate() {
        let mut pacer = Pacer::default();
        pacer.consume(&build_rate(0), 12_000.0);
        assert_eq!(pacer.compute_delay(&build_rate(4), 0.0, 0.0).time.as_secs_f64().round(), 6.0);
        pacer.refund_call(&build_rate(4), 12_000.0);
        assert!(pacer.compute_delay(&build_rate(4), 0.0, 0.0).time.is_zero());
    }

    #[test]
    fn small_calls_are_paced_by_their_requests() {
        let mut pacer = Pacer::default();
        (0..30).for_each(|_| pacer.consume(&build_rate(0), 1.0));
        let delay = pacer.compute_delay(&build_rate(0), 0.0, 0.0);
        assert_eq!((delay.time.as_secs_f64().round(), delay.reason), (1.0, WaitReason::Requests));
    }
}
