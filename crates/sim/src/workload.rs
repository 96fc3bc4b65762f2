//! The sizes of the calls that a fleet makes.

use std::{ops::Range, time::Duration};

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::trace::Trace;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallSpec {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// In a session, the prefix that repeats the previous call, which is a cache hit only if that call
    /// was recent enough. Otherwise the input that is read from the cache.
    pub cached_tokens: u64,
    pub session_index: Option<u32>,
    /// The provider's time. Absent for the mock's own latency.
    pub duration: Option<Duration>,
    /// The client's time before the call.
    pub think_time: Duration,
}

impl CallSpec {
    /// Whether `next` is the following turn of this call's session.
    pub fn is_followed_by(&self, next: &Self) -> bool {
        self.session_index.is_some() && self.session_index == next.session_index
    }
}

/// Calls in the order in which workers take them, starting over after the last. A session's calls are
/// consecutive, and one worker makes them all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    pub calls: Vec<CallSpec>,
}

struct Kind {
    per_round: usize,
    input_tokens: u64,
    output_tokens: Range<u64>,
}

const CHAT_TURN: Kind = Kind { per_round: 30, input_tokens: 3_000, output_tokens: 100..400 };
const REVIEW: Kind = Kind { per_round: 12, input_tokens: 50_000, output_tokens: 200..600 };
const AGENT_TURN: Kind = Kind { per_round: 4, input_tokens: 400_000, output_tokens: 100..500 };
const WHOLE_REPOSITORY: Kind =
    Kind { per_round: 1, input_tokens: 1_000_000, output_tokens: 200..600 };
const BUILT_IN_ROUNDS: usize = 100;

impl Workload {
    /// 3K chat turns, 50K reviews, 400K agent turns and 1M requests. The mix is shuffled a round
    /// at a time, so that even a short run meets every kind.
    pub fn built_in(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut calls = Vec::new();
        for _ in 0..BUILT_IN_ROUNDS {
            let round_start = calls.len();
            for kind in [CHAT_TURN, REVIEW, AGENT_TURN, WHOLE_REPOSITORY] {
                calls.extend((0..kind.per_round).map(|_| CallSpec {
                    input_tokens: kind.input_tokens,
                    output_tokens: rng.random_range(kind.output_tokens.clone()),
                    ..CallSpec::default()
                }));
            }
            calls[round_start..].shuffle(&mut rng);
        }
        Self { calls }
    }

    /// The chat turns of the built-in mix.
    pub fn chat(seed: u64) -> Self {
        let mut mix = Self::built_in(seed);
        mix.calls.retain(|call| call.input_tokens == CHAT_TURN.input_tokens);
        mix
    }
}

impl From<&Trace> for Workload {
    fn from(trace: &Trace) -> Self {
        let mut calls = Vec::from_iter(trace.rows().iter().map(|row| row.call));
        calls.sort_by_key(|call| call.session_index);
        Self { calls }
    }
}

/// Deals out the sessions of a [`Workload`] in turn. A call outside any session counts as one.
pub(crate) struct SessionCursor {
    next_index: usize,
    started_count: u64,
}

/// One worker's position in one run of a session.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub call_index: usize,
    /// Unique to this run of the session, so that a repeat of it starts with a cold cache.
    pub run_id: u64,
}

impl SessionCursor {
    /// Starts from the first session that begins at or after `index`.
    pub fn new(calls: &[CallSpec], index: usize) -> Self {
        let next_index = if index == 0 { 0 } else { find_next_session(calls, index - 1) };
        Self { next_index, started_count: 0 }
    }

    /// The turn that follows `previous`, or else the first of the next session.
    pub fn take_next_turn(&mut self, calls: &[CallSpec], previous: Option<Turn>) -> Turn {
        if let Some(turn) = previous
            && calls
                .get(turn.call_index + 1)
                .is_some_and(|next| calls[turn.call_index].is_followed_by(next))
        {
            return Turn { call_index: turn.call_index + 1, ..turn };
        }
        let call_index = self.next_index;
        self.next_index = find_next_session(calls, call_index);
        self.started_count += 1;
        Turn { call_index, run_id: self.started_count }
    }
}

fn find_next_session(calls: &[CallSpec], index: usize) -> usize {
    (index + 1..calls.len()).find(|&next| !calls[index].is_followed_by(&calls[next])).unwrap_or(0)
}
