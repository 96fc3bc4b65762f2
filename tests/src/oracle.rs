//! Random operations on both stores at once, checked against a plain list of reservations.

use quotapool_coordinator::Outcome;
use quotapool_proto::{CommitRequest, Grant, ReserveRequest};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::harness::*;

const CONFIG: &str = r#"
[teams.default]
background_submissions = 4
background_lease = "45s"
[teams.default.models."muse-wonder-1.0"]
requests = 12
tokens = 100_000
output_cap = "held"
"#;
const SEEDS: u64 = 12;
const STEPS: usize = 500;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Used(u64, u64),
    Unknown,
    Refused,
    Cancelled,
}

struct Entry {
    request: ReserveRequest,
    id: String,
    granted: f64,
    /// The end of the lease, or the settlement.
    ends: f64,
    state: State,
    was_renewed: bool,
}

impl Entry {
    fn lease(&self) -> f64 {
        if self.request.background { 45.0 } else { 30.0 }
    }

    fn is_open(&self, now: f64) -> bool {
        self.state == State::Open && now < self.ends
    }

    /// Requests, background calls, tokens by start and tokens by finish, if each entry stays
    /// `slack` longer than it must.
    fn counts(&self, now: f64, slack: f64) -> [u64; 4] {
        let (input, cap) = (self.request.input_tokens, self.request.max_output_tokens);
        let since_grant = u64::from(now < self.granted + 61.0 + slack);
        let since_end = u64::from(now < self.ends + 60.0 + slack);
        let (start, finish) = match self.state {
            State::Cancelled => return [0; 4],
            State::Refused => (0, 0),
            State::Open if self.request.background && !(self.was_renewed && self.is_open(now)) => {
                let tokens = (input + cap) * u64::from(now < self.granted + 120.0 + slack);
                (tokens, tokens)
            }
            _ if self.is_open(now) => ((input + cap) * since_grant, 0),
            State::Open | State::Unknown => {
                let tokens = (input + cap) * since_end.max(since_grant);
                (tokens, tokens)
            }
            State::Used(used, output) => {
                let early = used.min(input);
                (
                    early * since_grant + (used + output - early) * since_end,
                    (used + output) * since_end,
                )
            }
        };
        [since_grant, since_grant * u64::from(self.request.background), start, finish]
    }
}

/// With `is_strict`, it also leaves all that the rule may: a bucket's 250 ms, a margin of 0.5%, and
/// the most that is hedged for calls in flight.
fn fits(entries: &[Entry], request: &ReserveRequest, now: f64, is_strict: bool) -> bool {
    let slack = if is_strict { 0.25 } else { 0.0 };
    let sum =
        |index: usize| entries.iter().map(|entry| entry.counts(now, slack)[index]).sum::<u64>();
    let (margin, hedge) = if is_strict { (500, 5000) } else { (0, 0) };
    let need = request.input_tokens + request.max_output_tokens;
    sum(0) < 12
        && (!request.background || sum(1) < 4)
        && (sum(2) + margin).max(sum(3) + hedge) + need <= 100_000
}

struct Trial {
    rigs: [Rig; 2],
    entries: Vec<Entry>,
    rng: StdRng,
    seed: u64,
}

impl Trial {
    fn both<T: std::fmt::Debug>(&mut self, action: impl Fn(&mut Rig) -> T) -> T {
        let at = self.rng.random_range(0..2);
        let [redis, embedded] = self.rigs.each_mut().map(|rig| action(rig.at(at)));
        assert_eq!(
            format!("{redis:?}"),
            format!("{embedded:?}"),
            "the stores differ, seed {}",
            self.seed
        );
        redis
    }

    fn reserve(&mut self, step: usize, now: f64) -> bool {
        let request = ReserveRequest {
            input_tokens: self.rng.random_range(0..30_000),
            max_output_tokens: self.rng.random_range(1..8000),
            background: self.rng.random_bool(0.25),
            // A new caller has no history for the pool to correct its input by.
            ..ask(100).id(&step.to_string()).by(&step.to_string())
        };
        let Outcome::Granted(grant) = self.both(|rig| rig.reserve(request.clone())) else {
            assert!(
                !fits(&self.entries, &request, now, true),
                "a needless denial, seed {}",
                self.seed
            );
            return false;
        };
        assert!(
            fits(&self.entries, &request, now, false),
            "a grant without room, seed {}",
            self.seed
        );
        let mut entry = Entry {
            request,
            id: grant.reservation_id,
            granted: now,
            ends: 0.0,
            state: State::Open,
            was_renewed: false,
        };
        entry.ends = now + entry.lease();
        self.entries.push(entry);
        true
    }

    /// Acts on a recent reservation, whatever its state.
    fn revisit(&mut self, now: f64) {
        let index = self.entries.len() - 1 - self.rng.random_range(0..self.entries.len().min(6));
        let (id, request) = (self.entries[index].id.clone(), self.entries[index].request.clone());
        let remembered = now < self.entries[index].ends + 60.0;
        let (input, output) = (self.rng.random_range(0..35_000), self.rng.random_range(0..9000));
        let action = self.rng.random_range(0..8);
        let (outcome, settled) = match action {
            0..3 => {
                (self.both(|rig| rig.commit(used(&id, input, output))), State::Used(input, output))
            }
            3 => (self.both(|rig| rig.commit(answered(&id, 400, &[]))), State::Refused),
            4 => {
                let commit = CommitRequest { reservation_id: id, ..Default::default() };
                (self.both(|rig| rig.commit(commit.clone())), State::Unknown)
            }
            5 => (self.both(|rig| rig.cancel(&id)), State::Cancelled),
            6 => (self.both(|rig| rig.renew(&id)), State::Open),
            _ if remembered => (self.both(|rig| rig.reserve(request.clone())), State::Open),
            _ => return,
        };
        let entry = &mut self.entries[index];
        match outcome {
            Outcome::Failed(_) => {
                assert!(!entry.is_open(now), "an open one failed, seed {}", self.seed)
            }
            Outcome::Granted(grant) => {
                assert_eq!(grant.reservation_id, entry.id);
                if entry.is_open(now) {
                    entry.granted = now;
                    entry.ends = now + entry.lease();
                }
            }
            Outcome::Renewed { .. } => {
                (entry.ends, entry.was_renewed) = (now + entry.lease(), true)
            }
            _ if entry.state == State::Open => (entry.state, entry.ends) = (settled, now),
            _ => {}
        }
    }
}

#[test]
fn both_stores_agree_with_each_other_and_with_the_oracle() {
    let (mut grants, mut denials) = (0, 0);
    for seed in 0..SEEDS {
        let rigs = [Store::redis(), Store::embedded()].map(|store| Rig::new(store, CONFIG));
        let mut trial = Trial { rigs, entries: Vec::new(), rng: StdRng::seed_from_u64(seed), seed };
        for step in 0..STEPS {
            let now = trial.rigs[0].now().as_secs_f64();
            match trial.rng.random_range(0..10) {
                0..2 => {
                    // Eighths of a second are exact in binary and in milliseconds.
                    let longest = if trial.rng.random_bool(0.1) { 600 } else { 80 };
                    let seconds = f64::from(trial.rng.random_range(0..longest)) / 8.0;
                    trial.both(|rig| rig.advance(seconds));
                }
                2..6 if !trial.entries.is_empty() => trial.revisit(now),
                _ if trial.reserve(step, now) => grants += 1,
                _ => denials += 1,
            }
            trial.both(Rig::pool);
        }
    }
    assert!(grants > 500 && denials > 500, "{grants} grants and {denials} denials test too little");
}

/// The oracle has no queue and learns nothing, so here the stores are only set against each other.
#[test]
fn both_stores_agree_when_calls_wait_and_commits_bring_headers() {
    let (mut waits, mut refusals) = (0, 0);
    for seed in 0..SEEDS / 2 {
        let config = CONFIG.replace("output_cap = \"held\"", "");
        let rigs = [Store::redis(), Store::embedded()].map(|store| Rig::new(store, &config));
        let mut trial = Trial { rigs, entries: Vec::new(), rng: StdRng::seed_from_u64(seed), seed };
        for _ in 0..STEPS {
            let rng = &mut trial.rng;
            let request = ReserveRequest {
                input_tokens: rng.random_range(0..30_000),
                priority: rng.random_range(1..=3),
                background: rng.random_bool(0.1),
                ..ask(100).by(&rng.random_range(0..3).to_string()).waiting(rng.random_range(0..90))
            };
            let (status, left) = (
                if rng.random_bool(0.05) { 429 } else { 200 },
                rng.random_range(60_000..=100_000).to_string(),
            );
            let headers =
                [("x-ratelimit-limit-tokens", "100000"), ("x-ratelimit-remaining-tokens", &left)];
            let (seconds, input) =
                (f64::from(rng.random_range(0..80)) / 8.0, rng.random_range(1..30_000));
            trial.both(|rig| {
                rig.begin(request.clone());
                rig.advance(seconds);
                let outcomes = std::mem::take(&mut rig.outcomes);
                for (_, outcome) in outcomes.values() {
                    if let Outcome::Granted(Grant { reservation_id: id, .. }) = outcome {
                        let usage = used(id, input, 50).usage.filter(|_| status == 200);
                        rig.commit(CommitRequest { usage, ..answered(id, status, &headers) })
                            .charged();
                    }
                }
                (outcomes, rig.pool())
            });
        }
        let pool = trial.both(Rig::pool);
        (waits, refusals) = (waits + pool.waits_total, refusals + pool.provider_refusals_total);
    }
    assert!(waits > 300 && refusals > 20, "{waits} waits and {refusals} refusals test too little");
}
