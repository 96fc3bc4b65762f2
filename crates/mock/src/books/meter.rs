//! A count that forgets, in each of the three kinds of window.

use std::collections::VecDeque;
use std::time::Duration;

use crate::WindowKind;

/// How far into a fixed window the clock starts, so that no run begins aligned with the resets.
const FIXED_PHASE_SIXTIETHS: u32 = 23;

/// Names a charge, so that a refund touches no other.
#[derive(Clone, Copy, Debug)]
pub(super) struct ChargeId(u64);

#[derive(Clone, Debug)]
pub(super) struct Meter {
    window: Duration,
    state: State,
}

#[derive(Clone, Debug)]
enum State {
    Sliding { charges: VecDeque<(Duration, u64)>, expired: u64, sum: u64 },
    Fixed { period: u64, sum: u64 },
    Bucket { level: f64, drained_at: Duration, limit: u64 },
}

impl Meter {
    pub fn new(kind: WindowKind, window: Duration, limit: u64) -> Self {
        let state = match kind {
            WindowKind::Sliding => State::Sliding { charges: VecDeque::new(), expired: 0, sum: 0 },
            WindowKind::Fixed => State::Fixed { period: 0, sum: 0 },
            WindowKind::Bucket => State::Bucket { level: 0.0, drained_at: Duration::ZERO, limit },
        };
        Self { window, state }
    }

    pub fn used(&mut self, now: Duration) -> u64 {
        self.advance(now);
        match self.state {
            State::Sliding { sum, .. } | State::Fixed { sum, .. } => sum,
            State::Bucket { level, .. } => level.ceil() as u64,
        }
    }

    /// What the count will be at a `later` time, if nothing more is charged.
    pub fn used_at(&mut self, now: Duration, later: Duration) -> u64 {
        self.advance(now);
        match &self.state {
            State::Sliding { charges, sum, .. } => {
                let gone = charges.iter().take_while(|(at, _)| *at + self.window <= later);
                sum - gone.map(|(_, amount)| amount).sum::<u64>()
            }
            _ => self.clone().used(later),
        }
    }

    pub fn charge(&mut self, now: Duration, amount: u64) -> ChargeId {
        self.advance(now);
        match &mut self.state {
            State::Sliding { charges, expired, sum } => {
                let id = ChargeId(*expired + charges.len() as u64);
                charges.push_back((now, amount));
                *sum += amount;
                id
            }
            State::Fixed { period, sum } => {
                *sum += amount;
                ChargeId(*period)
            }
            State::Bucket { level, .. } => {
                *level += amount as f64;
                ChargeId(0)
            }
        }
    }

    /// Returns part of a charge, unless it has already left the window.
    pub fn refund(&mut self, now: Duration, ChargeId(id): ChargeId, amount: u64) {
        self.advance(now);
        match &mut self.state {
            State::Sliding { charges, expired, sum } if id >= *expired => {
                charges[(id - *expired) as usize].1 -= amount;
                *sum -= amount;
            }
            State::Fixed { period, sum } if id == *period => *sum -= amount,
            State::Bucket { level, .. } => *level = (*level - amount as f64).max(0.0),
            State::Sliding { .. } | State::Fixed { .. } => {}
        }
    }

    fn advance(&mut self, now: Duration) {
        match &mut self.state {
            State::Sliding { charges, expired, sum } => {
                while let Some(&(at, amount)) = charges.front()
                    && at + self.window <= now
                {
                    charges.pop_front();
                    *expired += 1;
                    *sum -= amount;
                }
            }
            State::Fixed { period, sum } => {
                let shifted = now + self.window * FIXED_PHASE_SIXTIETHS / 60;
                let current = (shifted.as_nanos() / self.window.as_nanos()) as u64;
                if current != *period {
                    (*period, *sum) = (current, 0);
                }
            }
            State::Bucket { level, drained_at, limit } => {
                let windows = now.saturating_sub(*drained_at).div_duration_f64(self.window);
                *level = (*level - windows * *limit as f64).max(0.0);
                *drained_at = now;
            }
        }
    }
}
