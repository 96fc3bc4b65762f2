//! One model's request and token counts, as they are and as lagging headers see them.

use std::collections::VecDeque;
use std::time::Duration;

use super::meter::{ChargeId, Meter};
use crate::{Limits, Settings, WindowKind};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Used {
    pub requests: u64,
    pub tokens: u64,
}

#[derive(Debug)]
pub(super) struct Counters {
    live: Meters,
    lagging: Option<Lagging>,
}

impl Counters {
    pub fn new(settings: &Settings, limits: Limits) -> Self {
        let token_limit = limits.tokens.unwrap_or(u64::MAX);
        let live = Meters {
            requests: Meter::new(WindowKind::Sliding, settings.window, limits.requests),
            tokens: Meter::new(settings.counting.window, settings.window, token_limit),
        };
        let lagging = (!settings.header_lag.is_zero()).then(|| Lagging {
            lag: settings.header_lag,
            meters: live.clone(),
            pending: VecDeque::new(),
        });
        Self { live, lagging }
    }

    pub fn used(&mut self, now: Duration) -> Used {
        self.live.used(now)
    }

    pub fn used_at(&mut self, now: Duration, later: Duration) -> Used {
        let Meters { requests, tokens } = &mut self.live;
        Used { requests: requests.used_at(now, later), tokens: tokens.used_at(now, later) }
    }

    /// The counts that headers are made from.
    pub fn visible(&mut self, now: Duration) -> Used {
        match &mut self.lagging {
            Some(lagging) => lagging.used(now),
            None => self.live.used(now),
        }
    }

    pub fn count_request(&mut self, now: Duration) {
        self.defer(now, Change::Request);
        self.live.requests.charge(now, 1);
    }

    pub fn charge(&mut self, now: Duration, tokens: u64) -> ChargeId {
        self.defer(now, Change::Charge(tokens));
        self.live.tokens.charge(now, tokens)
    }

    pub fn refund(&mut self, now: Duration, charge: ChargeId, tokens: u64) {
        self.defer(now, Change::Refund(charge, tokens));
        self.live.tokens.refund(now, charge, tokens);
    }

    fn defer(&mut self, now: Duration, change: Change) {
        if let Some(lagging) = &mut self.lagging {
            lagging.pending.push_back((now, change));
        }
    }
}

#[derive(Clone, Debug)]
struct Meters {
    requests: Meter,
    tokens: Meter,
}

impl Meters {
    fn used(&mut self, now: Duration) -> Used {
        Used { requests: self.requests.used(now), tokens: self.tokens.used(now) }
    }
}

#[derive(Clone, Copy, Debug)]
enum Change {
    Request,
    Charge(u64),
    Refund(ChargeId, u64),
}

/// Replays every change late. Snapshots would be simpler, but would not age while the pool idles.
#[derive(Debug)]
struct Lagging {
    lag: Duration,
    meters: Meters,
    pending: VecDeque<(Duration, Change)>,
}

impl Lagging {
    fn used(&mut self, now: Duration) -> Used {
        let Some(then) = now.checked_sub(self.lag) else { return Used::default() };
        while let Some(&(at, change)) = self.pending.front()
            && at <= then
        {
            self.pending.pop_front();
            match change {
                Change::Request => _ = self.meters.requests.charge(at, 1),
                Change::Charge(tokens) => _ = self.meters.tokens.charge(at, tokens),
                Change::Refund(charge, tokens) => self.meters.tokens.refund(at, charge, tokens),
            }
        }
        self.meters.used(then)
    }
}
