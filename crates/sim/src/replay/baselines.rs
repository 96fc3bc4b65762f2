//! The rules that teams use today, each with one first-come-first-served queue.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use quotapool_mock::{Books, Limits, RateHeaders};

use super::{
    ReplayError, Rule,
    gate::{Call, Gate},
};

const HEADROOM_SHARE: f64 = 0.6;
const POLLS_PER_WINDOW: u32 = 1200;
/// Half a second in a minute, so that the sliding rules do not lose to transit time alone.
const ALLOWANCES_PER_WINDOW: u32 = 120;

/// A sliding sum whose entries can be amended while they are in it.
struct Log {
    span: Duration,
    entries: VecDeque<(Duration, f64)>,
    dropped: usize,
    sum: f64,
}

impl Log {
    fn new(span: Duration) -> Self {
        Self { span, entries: VecDeque::new(), dropped: 0, sum: 0.0 }
    }

    fn add(&mut self, now: Duration, amount: f64) -> usize {
        self.entries.push_back((now, amount));
        self.sum += amount;
        self.dropped + self.entries.len() - 1
    }

    fn amend(&mut self, entry: usize, amount: f64) {
        if let Some(index) = entry.checked_sub(self.dropped) {
            self.sum += amount - std::mem::replace(&mut self.entries[index].1, amount);
        }
    }

    fn advance(&mut self, now: Duration) {
        while let Some(&(_, amount)) = self.entries.front().filter(|(at, _)| *at + self.span <= now)
        {
            self.entries.pop_front();
            (self.sum, self.dropped) = (self.sum - amount, self.dropped + 1);
        }
    }
}

pub(super) struct Baseline {
    rule: Rule,
    window: Duration,
    token_limit: f64,
    request_limit: f64,
    now: Duration,
    queue: VecDeque<Call>,
    requests: Log,
    tokens: Log,
    /// A bucket's level, or what is held for calls in flight.
    level: f64,
    /// Entries in `tokens`, by call number.
    entries: HashMap<u64, usize>,
}

fn reserved(call: &Call) -> f64 {
    (call.spec.input_tokens + call.output_cap.unwrap_or(0)) as f64
}

impl Baseline {
    pub fn new(rule: Rule, limits: Limits, window: Duration) -> Self {
        let share = if rule == Rule::Headroom { HEADROOM_SHARE } else { 1.0 };
        let span = window + window / ALLOWANCES_PER_WINDOW;
        Self {
            rule,
            window,
            token_limit: limits.tokens.map_or(f64::MAX, |tokens| share * tokens as f64),
            request_limit: limits.requests as f64,
            now: Duration::ZERO,
            queue: VecDeque::new(),
            requests: Log::new(span),
            tokens: Log::new(if rule == Rule::HoldUntilCommit { window } else { span }),
            level: 0.0,
            entries: HashMap::new(),
        }
    }

    fn fits(&self, call: &Call) -> bool {
        let used = self.tokens.sum + self.level;
        let has_tokens = used + reserved(call) <= self.token_limit || used < 1.0;
        self.rule == Rule::RetryLoop || has_tokens && self.requests.sum < self.request_limit
    }

    fn grant(&mut self) -> Option<Call> {
        let call = *self.queue.front().filter(|call| self.fits(call))?;
        self.requests.add(self.now, 1.0);
        match self.rule {
            Rule::TokenBucket | Rule::HoldUntilCommit => self.level += reserved(&call),
            _ => drop(self.entries.insert(call.number, self.tokens.add(self.now, reserved(&call)))),
        }
        self.queue.pop_front()
    }

    fn settle(&mut self, call: &Call, used: f64) {
        if let Some(entry) = self.entries.remove(&call.number) {
            self.tokens.amend(entry, used);
        } else if self.rule == Rule::TokenBucket {
            self.level = (self.level + used - reserved(call)).max(0.0);
        } else {
            self.level -= reserved(call);
            self.tokens.add(self.now, used);
        }
    }

    fn advance(&mut self, to: Duration) {
        if self.rule == Rule::TokenBucket {
            let refill = (to - self.now).div_duration_f64(self.window) * self.token_limit;
            self.level = (self.level - refill).max(0.0);
        }
        self.requests.advance(to);
        self.tokens.advance(to);
        self.now = to;
    }
}

impl Gate for Baseline {
    fn ask(&mut self, call: Call) {
        self.queue.push_back(call);
    }

    fn accepted(&mut self, _: &Call, _: Option<RateHeaders>) {}

    fn finished(&mut self, call: &Call) {
        self.settle(call, (call.spec.input_tokens + call.spec.output_tokens) as f64);
    }

    fn refused(&mut self, call: &Call, _: Option<RateHeaders>, _: Option<Duration>) {
        self.settle(call, 0.0);
    }

    fn run_until(
        &mut self,
        limit: Duration,
        _: &mut Books,
    ) -> Result<(Duration, Vec<Call>), ReplayError> {
        let granted: Vec<_> = std::iter::from_fn(|| self.grant()).collect();
        if granted.is_empty() {
            let next_poll = self.now + self.window / POLLS_PER_WINDOW;
            self.advance(if self.queue.is_empty() { limit } else { limit.min(next_poll) });
        }
        Ok((self.now, granted))
    }
}
