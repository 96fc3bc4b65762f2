//! The simulated workers and network, as a queue of events.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use quotapool_client::Priority;
use quotapool_mock::{
    Books, Latency, META_WINDOW, Prefix, RateHeaders, Refusal, Settings, Ticket, Timing, WONDER,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    Arrivals, ReplayError, Scenario,
    gate::{Call, Gate},
    statistics::Statistics,
};
use crate::{
    CallSpec, Workload, backoff,
    trace::Trace,
    workload::{SessionCursor, Turn},
};

// In seconds, for a one-minute window.
const TRANSIT: Range<f64> = 0.02..0.15;
const UPLOAD_TOKENS_PER_SECOND: f64 = 5e6;
const REFUSAL_TRANSIT: f64 = 0.03;
const COMMIT_TRANSIT: Range<f64> = 0.01..0.04;
/// How often a provider that counts output as it is generated hears of it.
const GENERATION_STEP: f64 = 0.5;
const MAX_WINDOWS: u32 = 7 * 24 * 60;

enum Event {
    /// A worker's think time has passed, or the trace's next row is due.
    NewCall(Turn),
    StartWorker,
    Ask(Call),
    Arrive(Call),
    Accepted(Call, Option<RateHeaders>),
    Refused(Call, Option<RateHeaders>),
    /// With the times at which generation begins and ends.
    Generate(Call, Ticket, Range<Duration>),
    Commit(Call),
}

pub(super) struct Engine<'a> {
    scenario: &'a Scenario,
    gate: Box<dyn Gate>,
    books: Books,
    rng: StdRng,
    specs: Vec<CallSpec>,
    /// Of each of `specs`, in an open loop.
    arrival_times: Vec<Duration>,
    cursor: SessionCursor,
    calls: u64,
    now: Duration,
    /// By time, then in the order scheduled.
    events: BTreeMap<(Duration, u64), Event>,
    scheduled: u64,
    statistics: Statistics,
}

/// The most tokens that one call can have.
fn get_max_call_tokens(scenario: &Scenario) -> u64 {
    let limits = scenario.limits();
    limits.tokens.into_iter().chain(limits.input_tokens).fold(limits.context_tokens, u64::min)
}

/// Lowers a call's cap to what the context leaves.
fn fit_output_cap(scenario: &Scenario, spec: &CallSpec) -> Option<u64> {
    scenario.output_cap.map(|cap| cap.min(get_max_call_tokens(scenario) - spec.input_tokens))
}

/// Scales a call's output. Returns nothing for one that is too large to send.
fn fit_call(scenario: &Scenario, spec: CallSpec) -> Option<CallSpec> {
    let room =
        get_max_call_tokens(scenario).checked_sub(spec.input_tokens).filter(|room| *room > 0)?;
    let output = (spec.output_tokens as f64 * scenario.output_scale) as u64;
    Some(CallSpec {
        output_tokens: output.min(fit_output_cap(scenario, &spec).unwrap_or(room)),
        ..spec
    })
}

impl<'a> Engine<'a> {
    pub fn new(
        scenario: &'a Scenario,
        trace: &Trace,
        gate: Box<dyn Gate>,
        seed: u64,
    ) -> Result<Self, ReplayError> {
        let window = scenario.provider.window;
        let mut rng = StdRng::seed_from_u64(seed);
        let (arrival_times, specs): (Vec<_>, Vec<_>) = match scenario.arrivals {
            Arrivals::OpenLoop { .. } if !trace.has_arrival_times() => {
                return Err(ReplayError::NoArrivalTimes);
            }
            Arrivals::OpenLoop { speed, .. } => {
                let rows = trace.rows().iter();
                rows.filter_map(|row| {
                    Some((row.arrival.div_f64(speed), fit_call(scenario, row.call)?))
                })
                .unzip()
            }
            Arrivals::Fleet { .. } => {
                let calls = Workload::from(trace).calls.into_iter();
                (Vec::new(), calls.filter_map(|call| fit_call(scenario, call)).collect())
            }
        };
        if specs.is_empty() {
            return Err(ReplayError::NothingFits(get_max_call_tokens(scenario)));
        }
        let (measured, first_index) = match scenario.arrivals {
            Arrivals::OpenLoop { warm_up, .. } => {
                (warm_up..warm_up.max(arrival_times[specs.len() - 1]) + window, 0)
            }
            Arrivals::Fleet { warm_up, duration, .. } => {
                (warm_up..warm_up + duration, rng.random_range(..specs.len()))
            }
        };
        if measured.end > window * MAX_WINDOWS {
            return Err(ReplayError::TooLong(measured.end));
        }
        let statistics = Statistics::new(measured, window, trace.rows().len() - specs.len());
        let books = Books::new(&Settings { seed, ..scenario.provider.clone() });
        let (now, events) = (Duration::ZERO, BTreeMap::new());
        Ok(Self {
            scenario,
            gate,
            books,
            rng,
            cursor: SessionCursor::new(&specs, first_index),
            specs,
            arrival_times,
            calls: 0,
            now,
            events,
            scheduled: 0,
            statistics,
        })
    }

    pub fn run(mut self) -> Result<Statistics, ReplayError> {
        match self.scenario.arrivals {
            Arrivals::OpenLoop { .. } => self.schedule_row(0),
            Arrivals::Fleet { workers, .. } => {
                let ramp_up = self.scenario.ramp_up.as_secs_f64().max(f64::EPSILON);
                (0..workers).for_each(|_| self.soon(0.0..ramp_up, Event::StartWorker))
            }
        }
        while let Some(sample_at) = self.statistics.next_sample_at() {
            let next = self.events.keys().next().map_or(sample_at, |&(at, _)| at.min(sample_at));
            let (now, granted) = self.gate.run_until(next, &mut self.books)?;
            self.now = now;
            for call in granted {
                match self.gate.is_at_provider() {
                    true => self.arrive(call),
                    false => self.after_transit(call, Event::Arrive),
                }
            }
            if now >= sample_at {
                self.statistics.sample(self.books.statement(now).models[WONDER]);
            }
            while let Some(event) = self.events.first_entry().filter(|event| event.key().0 <= now) {
                let event = event.remove();
                self.handle(event);
            }
        }
        Ok(self.statistics)
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::NewCall(turn) => self.new_call(turn),
            Event::StartWorker => self.start_next_turn(None),
            Event::Ask(call) => self.gate.ask(call),
            Event::Arrive(call) => self.arrive(call),
            Event::Accepted(call, headers) => self.gate.accepted(&call, headers),
            Event::Refused(call, headers) => self.refused(call, headers),
            Event::Generate(call, ticket, generation) => self.generate(call, ticket, generation),
            Event::Commit(call) => {
                self.gate.finished(&call);
                self.free_worker(&call);
            }
        }
    }

    fn new_call(&mut self, turn: Turn) {
        let spec = self.specs[turn.call_index];
        let priority = match self.rng.random::<f64>() {
            draw if draw < self.scenario.high_share => Priority::High,
            draw if draw > 1.0 - self.scenario.low_share => Priority::Low,
            _ => Priority::Normal,
        };
        self.calls += 1;
        self.statistics.unfinished += 1;
        let call = Call {
            number: self.calls,
            attempt: 1,
            spec,
            turn,
            prefix: spec
                .session_index
                .map(|index| Prefix::from_session((index, turn.run_id), spec.cached_tokens)),
            cached_tokens: 0,
            output_cap: fit_output_cap(self.scenario, &spec),
            priority,
            asked_at: self.now,
        };
        match self.gate.is_at_provider() {
            true => self.after_transit(call, Event::Ask),
            false => self.gate.ask(call),
        }
        self.schedule_row(turn.call_index + 1);
    }

    /// Does nothing for a fleet, which has no arrival times.
    fn schedule_row(&mut self, call_index: usize) {
        if let Some(&arrival) = self.arrival_times.get(call_index) {
            self.at(arrival, Event::NewCall(Turn { call_index, run_id: 0 }));
        }
    }

    fn start_next_turn(&mut self, previous: Option<Turn>) {
        let turn = self.cursor.take_next_turn(&self.specs, previous);
        match self.specs[turn.call_index].think_time {
            Duration::ZERO => self.new_call(turn),
            think_time => {
                self.at(self.now + self.scaled(think_time.as_secs_f64()), Event::NewCall(turn))
            }
        }
    }

    fn free_worker(&mut self, call: &Call) {
        self.statistics.unfinished -= 1;
        if let Arrivals::Fleet { .. } = self.scenario.arrivals {
            self.start_next_turn(Some(call.turn));
        }
    }

    fn arrive(&mut self, mut call: Call) {
        match self.books.arrive(self.now, call.build_provider_call()) {
            Ok(ticket) => {
                self.statistics.served(self.now, &call);
                call.cached_tokens = ticket.cached_tokens;
                let (window, uncached) =
                    (self.scenario.provider.window, call.spec.input_tokens - call.cached_tokens);
                let latency = match call.spec.duration {
                    Some(duration) => Latency::split_total(duration, uncached, window),
                    None => {
                        Latency::sample(uncached, call.spec.output_tokens, window, &mut self.rng)
                    }
                };
                let first_byte = self.now + latency.first_byte;
                self.at(first_byte, Event::Accepted(call, ticket.headers));
                self.at(
                    first_byte,
                    Event::Generate(call, ticket, first_byte..first_byte + latency.generation),
                );
            }
            Err(Refusal::RateLimited { headers, .. }) => {
                self.at(
                    self.now + self.scaled(REFUSAL_TRANSIT),
                    Event::Refused(call, headers.map(|headers| *headers)),
                );
            }
            Err(refusal) => unreachable!("rows are cut to fit, yet: {refusal}"),
        }
    }

    fn generate(&mut self, call: Call, mut ticket: Ticket, generation: Range<Duration>) {
        if self.now >= generation.end {
            self.books.finish(self.now, ticket, call.spec.output_tokens);
            return self.soon(COMMIT_TRANSIT, Event::Commit(call));
        }
        let mut next = generation.end;
        if self.scenario.provider.counting.timing == Timing::Generated {
            let progress =
                (self.now - generation.start).div_duration_f64(generation.end - generation.start);
            self.books.generate(
                self.now,
                &mut ticket,
                (progress * call.spec.output_tokens as f64) as u64,
            );
            next = next.min(self.now + self.scaled(GENERATION_STEP));
        }
        self.at(next, Event::Generate(call, ticket, generation));
    }

    fn refused(&mut self, call: Call, headers: Option<RateHeaders>) {
        let Settings { retry_after, window, .. } = self.scenario.provider;
        self.gate.refused(&call, headers, retry_after);
        match backoff::delay(call.attempt, window, retry_after.unwrap_or_default(), &mut self.rng) {
            Some(delay) => {
                self.at(self.now + delay, Event::Ask(Call { attempt: call.attempt + 1, ..call }))
            }
            None => {
                self.statistics.failed += 1;
                self.free_worker(&call);
            }
        }
    }

    fn after_transit(&mut self, call: Call, event: fn(Call) -> Event) {
        let upload = call.spec.input_tokens as f64 / UPLOAD_TOKENS_PER_SECOND;
        self.soon(TRANSIT.start + upload..TRANSIT.end + upload, event(call));
    }

    fn scaled(&self, seconds: f64) -> Duration {
        self.scenario.provider.window.mul_f64(seconds / META_WINDOW.as_secs_f64())
    }

    fn soon(&mut self, seconds: Range<f64>, event: Event) {
        let seconds = self.rng.random_range(seconds);
        self.at(self.now + self.scaled(seconds), event);
    }

    fn at(&mut self, time: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((time, self.scheduled), event);
    }
}
