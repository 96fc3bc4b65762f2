//! A saturating fleet in virtual time, which fails over as the client does and reports the provider's
//! headers. Its pool also has a daily limit, which it never reaches.

use std::{
    collections::BTreeMap,
    ops::{Range, RangeInclusive},
    time::Duration,
};

use quotapool_config::Config;
use quotapool_coordinator::{ErrorKind, Outcome};
use quotapool_mock::{Books, Call, Limits, Settings, Ticket, WONDER};
use quotapool_proto::{CommitRequest, ProviderResponse, ReserveRequest};
use quotapool_sim::config_text;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::store::FaultyStore;
use crate::harness::*;

pub const WINDOW: Duration = Duration::from_secs(6);
const WORKERS: usize = 9;
const DAILY_LIMIT: &str = "limits = [{ tokens = 100_000_000_000, per = '24h' }]\n";

/// Which coordinators the workers use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Spread {
    Even,
    /// Two thirds use the first.
    Uneven,
    AllOnFirst,
    /// Each commit goes to any of them, and so does the next reserve.
    Roaming,
}

enum Event {
    Reserve(usize),
    Finish(usize, Ticket),
}

#[derive(Default)]
struct Worker {
    coordinator: usize,
    calls: u64,
    input_tokens: u64,
    /// Between the grant and the acknowledged commit.
    grant: Option<(String, Duration)>,
    answer: ProviderResponse,
    awaits: Option<Label>,
}

struct EndedCall {
    granted_at: Duration,
    ended_at: Duration,
    tokens: u64,
    /// The coordinator that acknowledged its commit. Without one, the call counts only if it expired.
    acknowledged_by: Option<usize>,
}

impl EndedCall {
    fn is_certain(&self, may_be_lost: impl Fn(usize, Duration) -> bool) -> bool {
        self.acknowledged_by.is_some_and(|coordinator| !may_be_lost(coordinator, self.ended_at))
    }
}

pub struct Fleet {
    pub rng: StdRng,
    pub rig: Rig<FaultyStore>,
    pub alive: Vec<usize>,
    /// No new call begins in this time.
    pub idle: Range<Duration>,
    pub refusal_times: Vec<Duration>,
    /// When commits were answered with NOT_FOUND, as for a grant of a coordinator that never reached Redis.
    pub unknown_id_times: Vec<Duration>,
    config: Config,
    spread: Spread,
    provider: Books,
    workers: Vec<Worker>,
    events: BTreeMap<(Duration, u32), Event>,
    calls: Vec<EndedCall>,
}

impl Fleet {
    pub fn new(seed: u64, coordinators: usize, spread: Spread, provider_tokens: u64) -> Self {
        Self::with_provider(
            seed,
            coordinators,
            spread,
            Settings::counting_on_arrival(),
            provider_tokens,
        )
    }

    pub fn with_provider(
        seed: u64,
        coordinators: usize,
        spread: Spread,
        provider: Settings,
        provider_tokens: u64,
    ) -> Self {
        let text = config_text("default", WINDOW, Limits::WONDER) + DAILY_LIMIT;
        let (config, mut rig) =
            (Config::parse(&text, "").unwrap(), Rig::new(FaultyStore::default(), &text));
        (2..coordinators).for_each(|_| _ = rig.cluster.start(&config));
        let models =
            [(WONDER.into(), Limits { tokens: Some(provider_tokens), ..Limits::WONDER })].into();
        let worker = |index: usize| {
            let is_on_first = spread == Spread::AllOnFirst || spread == Spread::Uneven && index < 5;
            Worker {
                coordinator: if is_on_first { 0 } else { index % coordinators },
                ..Worker::default()
            }
        };
        let mut fleet = Self {
            rng: StdRng::seed_from_u64(seed),
            rig,
            alive: Vec::from_iter(0..coordinators),
            idle: Range::default(),
            refusal_times: Vec::new(),
            unknown_id_times: Vec::new(),
            config,
            spread,
            provider: Books::new(&Settings { window: WINDOW, models, ..provider }),
            workers: Vec::from_iter((0..WORKERS).map(worker)),
            events: BTreeMap::new(),
            calls: Vec::new(),
        };
        (0..WORKERS).for_each(|index| fleet.schedule(1.0..2.0, Event::Reserve(index)));
        fleet
    }

    pub fn within(&mut self, seconds: Range<f64>) -> Duration {
        self.rig.now() + secs(self.rng.random_range(seconds))
    }

    pub fn any_alive(&mut self) -> usize {
        self.alive[self.rng.random_range(..self.alive.len())]
    }

    /// Starts a coordinator that no worker uses yet.
    pub fn start(&mut self) -> usize {
        let new = self.rig.cluster.start(&self.config);
        self.rig.advance(0);
        new
    }

    /// Kills a coordinator and starts another. Its workers go to the next in their list.
    pub fn replace(&mut self, victim: usize) {
        self.rig.cluster.kill(victim);
        let new = self.start();
        self.alive.retain(|&coordinator| coordinator != victim);
        self.alive.push(new);
        for index in 0..WORKERS {
            if self.workers[index].coordinator == victim {
                let next =
                    if self.spread == Spread::AllOnFirst { 0 } else { index % self.alive.len() };
                self.workers[index].coordinator = self.alive[next];
                self.workers[index].awaits.take().inspect(|_| self.send(index));
            }
        }
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(self.rig.now() + time);
    }

    pub fn run_until(&mut self, end: Duration) {
        self.take_outcomes();
        while self.rig.now() < end {
            self.rig.step(self.events.keys().next().map_or(end, |(at, _)| end.min(*at)));
            self.take_outcomes();
            let now = self.rig.now();
            match self
                .events
                .first_entry()
                .filter(|event| event.key().0 <= now)
                .map(|event| event.remove())
            {
                Some(Event::Reserve(index)) if self.idle.contains(&now) => {
                    self.events.insert((self.idle.end, index as u32), Event::Reserve(index));
                }
                Some(Event::Reserve(index)) => {
                    self.workers[index].calls += 1;
                    self.workers[index].input_tokens = self.rng.random_range(20_000..300_000);
                    self.send(index);
                }
                Some(Event::Finish(index, ticket)) => {
                    self.provider.finish(now, ticket, 100);
                    self.send(index);
                }
                None => {}
            }
        }
    }

    /// The share of the configured limit that the provider serves in so many more windows.
    pub fn use_over(&mut self, windows: u32) -> f64 {
        let before = self.provider.statement(self.rig.now()).models[WONDER].tokens;
        self.run_for(windows * WINDOW);
        let after = self.provider.statement(self.rig.now()).models[WONDER].tokens;
        (after - before) as f64 / 4e6 / f64::from(windows)
    }

    /// The largest share of the configured limit that was granted within one window.
    pub fn compute_peak_use(&self) -> f64 {
        let sum_window_from = |start: Duration| -> u64 {
            let window = start..start + WINDOW;
            self.calls
                .iter()
                .filter(|call| window.contains(&call.granted_at))
                .map(|call| call.tokens)
                .sum()
        };
        self.calls.iter().map(|call| sum_window_from(call.granted_at)).max().unwrap() as f64 / 4e6
    }

    /// The tokens that the pool's counter must show at least and may show at most.
    pub fn compute_window_tokens(
        &self,
        may_be_lost: impl Fn(usize, Duration) -> bool,
    ) -> RangeInclusive<u64> {
        let now = self.rig.now();
        let certain = self
            .calls
            .iter()
            .filter(|call| call.granted_at + WINDOW > now && call.is_certain(&may_be_lost));
        // A call whose commit is lost counts from when its lease ends.
        let possible = self.calls.iter().filter(|call| {
            let lease = if call.is_certain(&may_be_lost) { Duration::ZERO } else { 2 * WINDOW };
            call.ended_at + lease + WINDOW + secs(0.2) > now
        });
        let unsettled =
            self.workers.iter().filter(|worker| worker.grant.is_some() || worker.awaits.is_some());
        let unsettled_tokens: u64 = unsettled.map(|worker| worker.input_tokens + 100).sum();
        certain.map(|call| call.tokens).sum()
            ..=possible.map(|call| call.tokens).sum::<u64>() + unsettled_tokens
    }

    /// The calls and the tokens of the whole run, at least and at most.
    pub fn compute_totals(
        &self,
        may_be_lost: impl Fn(usize, Duration) -> bool,
    ) -> (RangeInclusive<u64>, RangeInclusive<u64>) {
        let certain = self.calls.iter().filter(|call| call.is_certain(&may_be_lost));
        (
            certain.clone().count() as u64..=self.calls.len() as u64,
            certain.map(|call| call.tokens).sum()..=self.calls.iter().map(|call| call.tokens).sum(),
        )
    }

    #[track_caller]
    pub fn assert_no_failed_call(&self) {
        assert_eq!((&self.refusal_times[..], &self.unknown_id_times[..]), (&[][..], &[][..]));
    }

    pub fn is_anyone_waiting(&self) -> bool {
        self.workers.iter().any(|worker| worker.awaits.is_some())
    }

    fn take_outcomes(&mut self) {
        for index in 0..WORKERS {
            let label =
                self.workers[index].awaits.take_if(|label| self.rig.outcomes.contains_key(label));
            if let Some(label) = label {
                let outcome = self.rig.outcome(label);
                self.receive(index, outcome);
            }
        }
    }

    fn schedule(&mut self, seconds: Range<f64>, event: Event) {
        let at = self.within(seconds);
        self.events.insert((at, self.rng.random()), event);
    }

    /// Sends a worker's reserve or commit, or sends it again.
    fn send(&mut self, index: usize) {
        if self.spread == Spread::Roaming && self.workers[index].grant.is_some() {
            self.workers[index].coordinator = self.any_alive();
        }
        let Worker { coordinator, calls, input_tokens, grant, answer, awaits } =
            &mut self.workers[index];
        let rig = self.rig.at(*coordinator);
        *awaits = Some(match grant {
            Some((id, _)) => {
                let commit = used(id, *input_tokens, 100);
                let usage = commit.usage.filter(|_| answer.status == 200);
                let commit = CommitRequest { provider: Some(answer.clone()), usage, ..commit };
                rig.send(|validator| validator.validate_commit(commit))
            }
            None => {
                let request = ask(*input_tokens + 100).id(&format!("{index} {calls}"));
                rig.begin(ReserveRequest { max_wait: None, ..request })
            }
        });
    }

    fn receive(&mut self, index: usize, outcome: Outcome) {
        let (now, worker) = (self.rig.now(), &mut self.workers[index]);
        match outcome {
            Outcome::Granted(grant) => {
                worker.grant = Some((grant.reservation_id, now));
                let input_tokens = worker.input_tokens;
                let call = Call {
                    model: WONDER,
                    input_tokens,
                    max_output_tokens: Some(100),
                    ..Call::default()
                };
                let Ok(ticket) = self.provider.arrive(now, call) else {
                    self.refusal_times.push(now);
                    worker.answer = ProviderResponse { status: 429, ..Default::default() };
                    return self.send(index);
                };
                let headers =
                    ticket.headers.into_iter().flat_map(|headers| headers.to_pairs()).collect();
                worker.answer =
                    ProviderResponse { status: 200, headers, error_body: String::new() };
                self.schedule(0.05..1.0, Event::Finish(index, ticket));
            }
            Outcome::Committed { charged_tokens } => {
                let is_served = worker.answer.status == 200;
                assert_eq!(charged_tokens, if is_served { worker.input_tokens + 100 } else { 0 });
                let coordinator = worker.coordinator;
                self.end_call(index, is_served.then_some(coordinator));
            }
            Outcome::Failed(error) if error.kind == ErrorKind::Unavailable => {
                let here = worker.coordinator;
                self.workers[index].coordinator =
                    *self.alive.iter().find(|other| **other != here).unwrap();
                self.send(index);
            }
            Outcome::Failed(error) if error.kind == ErrorKind::NotFound => {
                self.unknown_id_times.push(now);
                self.end_call(index, None);
            }
            // Its grant expired before it was received. As the client does, it asks again under a new id.
            Outcome::Failed(error)
                if error.kind == ErrorKind::FailedPrecondition && worker.grant.is_none() =>
            {
                self.end_call(index, None);
            }
            other => panic!("at {now:?}: {other:?}"),
        }
    }

    fn end_call(&mut self, index: usize, acknowledged_by: Option<usize>) {
        let (ended_at, worker) = (self.rig.now(), &mut self.workers[index]);
        let granted_at = worker.grant.take().map_or(Duration::ZERO, |(_, granted_at)| granted_at);
        self.calls.push(EndedCall {
            granted_at,
            ended_at,
            tokens: worker.input_tokens + 100,
            acknowledged_by,
        });
        self.schedule(0.0..0.01, Event::Reserve(index));
    }
}
