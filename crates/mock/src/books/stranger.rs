//! When the stranger's calls arrive.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::{Settings, Stranger};

/// A Poisson process, drawn lazily so that the books need no timer.
#[derive(Debug)]
pub(super) struct StrangerCalls {
    tokens: u64,
    mean_gap_seconds: f64,
    next_at: Duration,
    until: Duration,
    rng: StdRng,
}

impl StrangerCalls {
    pub fn new(stranger: &Stranger, token_limit: u64, settings: &Settings) -> Self {
        let tokens = stranger.call_tokens.max(1);
        let calls_per_window = stranger.share * token_limit as f64 / tokens as f64;
        let mut calls = Self {
            tokens,
            mean_gap_seconds: settings.window.as_secs_f64() / calls_per_window,
            next_at: stranger.active.start,
            until: stranger.active.end,
            rng: StdRng::seed_from_u64(settings.seed),
        };
        calls.schedule_next();
        calls
    }

    /// Takes the time and size of the earliest call that is due by `now`.
    pub fn pop_due(&mut self, now: Duration) -> Option<(Duration, u64)> {
        let at = self.next_at;
        (at <= now && at < self.until).then(|| {
            self.schedule_next();
            (at, self.tokens)
        })
    }

    fn schedule_next(&mut self) {
        let gap = -(1.0 - self.rng.random::<f64>()).ln() * self.mean_gap_seconds;
        let gap = Duration::try_from_secs_f64(gap).unwrap_or(Duration::MAX);
        self.next_at = self.next_at.saturating_add(gap);
    }
}
