//! Corrects each caller's first guesses from what its own calls turned out to use.
//! It keeps counts and digests, never text.

use std::{num::NonZeroUsize, sync::Mutex};

use lru::LruCache;

use super::size::{Hidden, Size};

const CONVERSATIONS: NonZeroUsize = NonZeroUsize::new(20_000).unwrap();
const HABITS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
/// The weight of a caller's earlier text against its latest.
const TEXT_MEMORY: f64 = 0.9;
/// A shortfall rises at once, and keeps this much of its excess with each smaller one.
const SHORTFALL_MEMORY: f64 = 0.7;
/// Keeps a few tiny calls, whose fixed costs dwarf their text, from setting the rate.
const PRIOR_TOKENS: f64 = 200.0;
/// A rate beyond these comes from input that the request does not show, not from its text.
const MIN_RATE: f64 = 0.25;
const MAX_RATE: f64 = 4.0;

/// A digest of a caller and a model. Nothing learned under one affects another.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(super) struct Learner(pub u64);

#[derive(Clone, Copy, Default)]
struct Sample {
    guessed: f64,
    actual: f64,
}

impl Sample {
    fn rate(self) -> f64 {
        ((self.actual + PRIOR_TOKENS) / (self.guessed + PRIOR_TOKENS)).clamp(MIN_RATE, MAX_RATE)
    }
}

struct Turn {
    size: Size,
    tokens: f64,
}

pub(super) struct Calibration(Mutex<Samples>);

struct Samples {
    last_turns: LruCache<(Learner, u64), Turn>,
    text: LruCache<Learner, Sample>,
    /// The tokens beyond the guess, for each thing of that kind in a call.
    shortfalls: LruCache<(Learner, Hidden), f64>,
}

impl Calibration {
    pub fn new() -> Self {
        Self(Mutex::new(Samples {
            last_turns: LruCache::sparse(CONVERSATIONS),
            text: LruCache::sparse(HABITS),
            shortfalls: LruCache::sparse(HABITS),
        }))
    }

    /// A conversation's next turn is its last one as measured, plus a guess at what was added.
    pub fn estimate(&self, learner: Learner, size: &Size) -> u64 {
        let mut samples = self.0.lock().expect("no holder panics");
        let text_rate = samples.text.get(&learner).map_or(1.0, |sample| sample.rate());
        let shortfall = |(kind, count)| Some(samples.shortfalls.get(&(learner, kind))? * count);
        let unseen = size.attachments + size.hidden().and_then(shortfall).unwrap_or(0.0);
        let last = size.conversation.and_then(|digest| samples.last_turns.get(&(learner, digest)));
        let tokens = match last.map(|turn| (turn.size, turn.tokens)) {
            Some((last, actual)) if last.attachments == 0.0 => {
                let rate = Sample { guessed: last.text, actual }.rate();
                let text = match size.text - last.text {
                    added @ 0.0.. => actual + rate * added,
                    _ => rate * size.text,
                };
                text + unseen
            }
            Some((last, actual))
                if size.text >= last.text && size.attachments >= last.attachments =>
            {
                let new_share = 1.0 - last.attachments / size.attachments;
                actual + text_rate * (size.text - last.text) + new_share * unseen
            }
            _ => text_rate * size.text + unseen,
        };
        tokens.ceil() as u64
    }

    pub fn has_measured_files(&self, learner: Learner) -> bool {
        self.0.lock().expect("no holder panics").shortfalls.contains(&(learner, Hidden::Files))
    }

    /// `tokens` is what the request's own input came to. It `is_sum` if a hosted tool had the
    /// input read several times, and then says nothing of its text.
    pub fn learn(&self, learner: Learner, size: &Size, tokens: u64, is_sum: bool) {
        let (mut samples, actual) = (self.0.lock().expect("no holder panics"), tokens as f64);
        if let Some((kind, count)) = size.hidden() {
            let text = size.text * samples.text.get(&learner).map_or(1.0, |sample| sample.rate());
            let beyond = (actual - text - size.attachments).max(0.0) / count;
            let seen = if kind == Hidden::ToolRounds && !is_sum { 0.0 } else { beyond };
            let known = samples.shortfalls.get_or_insert_mut((learner, kind), || seen);
            *known = seen + SHORTFALL_MEMORY * (*known - seen).max(0.0);
        }
        let Some(conversation) = size.conversation.filter(|_| !is_sum) else { return };
        samples.last_turns.put((learner, conversation), Turn { size: *size, tokens: actual });
        if size.attachments == 0.0 {
            let sums = samples.text.get_or_insert_mut(learner, Sample::default);
            sums.guessed = TEXT_MEMORY * sums.guessed + size.text;
            sums.actual = TEXT_MEMORY * sums.actual + actual.min(MAX_RATE * size.text);
        }
    }
}
