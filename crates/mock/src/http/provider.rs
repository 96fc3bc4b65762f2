//! The books on a real clock, and the task that plays out each accepted call.

use std::collections::{HashSet, VecDeque};
use std::hash::{DefaultHasher, Hasher};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::sync::watch;
use tokio::time::Instant;

use super::error::ApiError;
use super::generation::{Generation, reach};
use super::request::Request;
use crate::{Books, Latency, Settings, Statement, Ticket};

/// About a second of generation.
const TOKENS_PER_CHUNK: u64 = 64;
const MAX_CHUNKS: u64 = 32;
const MAX_STORED_CALLS: usize = 20_000;

pub(super) struct Provider {
    pub settings: Settings,
    opened: Instant,
    state: Mutex<State>,
}

struct State {
    books: Books,
    rng: StdRng,
    /// The latest calls, by serial number.
    calls: VecDeque<Generation>,
    throttled_bodies: HashSet<u64>,
}

impl Provider {
    pub fn new(settings: Settings) -> Arc<Self> {
        let state = Mutex::new(State {
            books: Books::new(&settings),
            rng: StdRng::seed_from_u64(settings.seed),
            calls: VecDeque::new(),
            throttled_bodies: HashSet::new(),
        });
        Arc::new(Self { settings, opened: Instant::now(), state })
    }

    pub fn statement(&self) -> Statement {
        self.with_state(|state, now| state.books.statement(now))
    }

    /// True and false by turns for the same body.
    pub fn is_first_send(&self, body: &[u8]) -> bool {
        let mut digest = DefaultHasher::new();
        digest.write(body);
        self.with_state(|State { throttled_bodies, .. }, _| {
            !throttled_bodies.remove(&digest.finish()) && throttled_bodies.insert(digest.finish())
        })
    }

    pub fn stored(&self, id: &str) -> Result<Generation, ApiError> {
        let find = |calls: &VecDeque<Generation>| {
            let serial = id.strip_prefix("resp_").or(id.strip_prefix("msg_"))?.parse().ok()?;
            calls.get(calls.binary_search_by_key(&serial, |call| call.serial).ok()?).cloned()
        };
        self.with_state(|state, _| find(&state.calls)).ok_or(ApiError::UnknownResponse)
    }

    /// An accepted call runs until its end or a cancel.
    pub fn start(self: &Arc<Self>, mut request: Request) -> Result<Generation, ApiError> {
        let accepted = self.with_state(|state, now| {
            let ticket = state.books.arrive(now, request.call())?;
            request.cached_tokens = ticket.cached_tokens.min(request.reported_input_tokens);
            // A chained call needs only the longest prefix.
            request.prefixes = Vec::from_iter(request.prefixes.pop());
            let latency = match request.duration {
                Some(generation) => Latency { first_byte: Duration::ZERO, generation },
                None => Latency::sample(
                    request.input_tokens - ticket.cached_tokens,
                    request.output_tokens,
                    self.settings.window,
                    &mut state.rng,
                ),
            };
            let call = Generation {
                serial: state.calls.back().map_or(1, |last| last.serial + 1),
                request,
                headers: ticket.headers,
                first_byte_at: Instant::now() + latency.first_byte,
                progress: watch::Sender::default(),
            };
            if state.calls.len() == MAX_STORED_CALLS {
                state.calls.pop_front();
            }
            state.calls.push_back(call.clone());
            Ok((call, ticket, latency.generation))
        });
        let (call, ticket, duration) =
            accepted.map_err(|refusal| ApiError::refused(refusal, self.settings.retry_after))?;
        tokio::spawn(Arc::clone(self).generate(call.clone(), ticket, duration));
        Ok(call)
    }

    async fn generate(self: Arc<Self>, call: Generation, mut ticket: Ticket, duration: Duration) {
        let total = call.request.output_tokens;
        let count = total.div_ceil(TOKENS_PER_CHUNK).clamp(1, MAX_CHUNKS);
        let (mut progress, mut so_far) = (call.progress.subscribe(), 0);
        for chunk in 1..=count {
            tokio::select! {
                () = reach(call.first_byte_at + duration.mul_f64(chunk as f64 / count as f64)) => {}
                _ = progress.wait_for(|progress| progress.cancelled) => break,
            }
            so_far = total * chunk / count;
            self.with_state(|state, now| state.books.generate(now, &mut ticket, so_far));
            if chunk < count {
                call.progress.send_modify(|progress| progress.output_tokens = so_far);
            }
        }
        self.with_state(|state, now| state.books.finish(now, ticket, so_far));
        call.progress
            .send_modify(|progress| (progress.output_tokens, progress.finished) = (so_far, true));
    }

    /// Reads the clock under the lock, so that the books never see it go back.
    fn with_state<T>(&self, act: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        act(&mut state, self.opened.elapsed())
    }
}
