//! The state machine of one team at one coordinator.
//!
//! A driver passes in the time, runs the script calls that [`TeamStateMachine::poll_transmit`] returns, gives
//! their results to [`TeamStateMachine::handle_response`], and sleeps until [`TeamStateMachine::poll_timeout`].

mod cleanup;
mod degraded;
mod receive;
mod reconnect;
mod session;
mod status;
mod transmit;

use std::{sync::Arc, time::Duration};

use quotapool_admission::{CoordinatorId, Name, Throttle, Time};
use quotapool_config::{OnOutage, TeamConfig};

use self::session::StoreSession;
pub use self::status::StatusScope;
use crate::{
    Error, Event, Outcome, Request,
    clock::Clock,
    ledger::{Key, StoreError},
    membership::{Participant, SnapshotAge},
    migration::Migration,
    processor::{Job, ObservedRecords, RequestProcessor, Ticket},
    recovery::{Journal, UnsavedUsage},
    replica::Replica,
    request::CancelHandle,
    reservation::Secret,
};

/// Requests that may await the store before more are refused.
const MAX_PENDING: usize = 200_000;

/// What a team needs to know of the coordinator that it runs on.
#[derive(Clone, Copy)]
pub struct Host {
    /// Random, and above 0.
    pub id: CoordinatorId,
    /// Random. It signs reservation ids, unless the team has a secret already.
    pub secret: Secret,
    /// The wall time at which the driver's clock is zero.
    pub started_at: Time,
    /// The store outlives this process, so estimates are worth saving to it.
    pub is_store_shared: bool,
    /// Somebody takes the team's events.
    pub reports_events: bool,
}

/// A throttle that has yet to be dated. A `duration` of zero clears one.
pub struct ThrottleCommand {
    pub caller: Name,
    pub share: f64,
    pub duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    /// It is joining the team and loading the ledger. Requests wait.
    Starting,
    Connected,
    /// It grants from `share` of each limit by itself, and restores its changes whenever Redis answers.
    Degraded {
        share: f64,
    },
    /// It is restoring its last changes. Requests wait.
    Returning {
        share: f64,
    },
    /// It has left the team.
    Closed,
}

/// The last reply after which the replica lacked no entry.
#[derive(Clone, Copy)]
struct Synchronization {
    age: SnapshotAge,
    /// When that request was sent, on the driver's clock.
    sent_at: Duration,
}

pub struct TeamStateMachine {
    config: Arc<TeamConfig>,
    host: Host,
    keys: Arc<[String]>,
    state: State,
    /// It takes no new requests, and leaves the team once the ledger has all of its changes.
    is_closing: bool,
    clock: Clock,
    session: StoreSession,
    participant: Participant,
    processor: RequestProcessor,
    replica: Replica,
    /// The last reply left no log entry unread.
    is_replica_current: bool,
    last_synchronization: Synchronization,
    observed_records: ObservedRecords,
    journal: Journal,
    migration: Option<Migration>,
    /// Callers that the config no longer has, whose reserves are rejected until they are all gone.
    removed_callers: Vec<Name>,
    /// Something has happened since the last attempt to plan a request.
    has_new_input: bool,
    maintenance_at: Duration,
}

impl TeamStateMachine {
    pub fn new(config: Arc<TeamConfig>, host: Host) -> Self {
        let settings = config.to_settings();
        let age = SnapshotAge { generation: Time::ZERO, taken_at: Time::ZERO, secret: host.secret };
        Self {
            host,
            keys: Key::list_current().map(|key| key.format_name(&config.name)).into(),
            state: State::Starting,
            is_closing: false,
            clock: Clock::new(host.started_at),
            session: StoreSession::default(),
            participant: Participant::new(host.id, settings.clone()),
            processor: RequestProcessor::new(host.id, host.secret, settings, host.reports_events),
            replica: Replica::new(0),
            is_replica_current: false,
            last_synchronization: Synchronization { age, sent_at: Duration::ZERO },
            observed_records: ObservedRecords::default(),
            journal: Journal::default(),
            migration: None,
            removed_callers: Vec::new(),
            has_new_input: true,
            maintenance_at: Duration::ZERO,
            config,
        }
    }

    pub fn submit_request(&mut self, now: Duration, request: Request, ticket: Ticket) {
        if self.admit_ticket(ticket) {
            self.processor.submit_request(now, request, ticket);
        }
    }

    pub fn request_status(&mut self, scope: StatusScope, ticket: Ticket) {
        if self.admit_ticket(ticket) {
            self.processor.queue_job(Job::Status(scope, ticket));
        }
    }

    pub fn set_throttle(&mut self, now: Duration, command: ThrottleCommand, ticket: Ticket) {
        let ThrottleCommand { caller, share, duration } = command;
        let now = self.clock.get_now(now).ledger;
        let previous =
            self.processor.admission.get_throttles().get(&caller).map(|throttle| throttle.set_at);
        let set_at = now.max(previous.unwrap_or_default() + Duration::from_millis(1));
        let until = if duration.is_zero() { Time::ZERO } else { now + duration };
        if self.admit_ticket(ticket) {
            self.processor.queue_job(Job::Throttle(
                caller,
                Throttle { share, set_at, until },
                Some(ticket),
            ));
        }
    }

    /// The caller will not use the outcome of its reserve, whatever that is.
    pub fn cancel_request(&mut self, handle: CancelHandle, ticket: Ticket) {
        self.has_new_input = true;
        self.processor.cancel_request(handle, ticket);
    }

    /// The ledger has something for this coordinator.
    pub fn wake(&mut self) {
        self.session.schedule_heartbeat(Duration::ZERO);
    }

    /// Usage is dated by the host's wall clock, which may be stepped.
    pub fn set_wall_time(&mut self, now: Duration, wall_time: Time) {
        self.clock.set_wall_time(now, wall_time);
    }

    pub fn reconfigure(&mut self, config: Arc<TeamConfig>) {
        if config != self.config {
            self.config = config;
            self.has_new_input = true;
            self.participant.set_own_settings(&self.config.to_settings());
            if let State::Degraded { .. } | State::Returning { .. } = self.state {
                self.use_own_settings();
            }
        }
    }

    /// Rejects the waiters of a caller that was removed from the config.
    pub fn remove_caller(&mut self, caller: Name) {
        self.has_new_input = true;
        self.removed_callers.push(caller);
    }

    /// Sends waiters elsewhere, finishes what is pending, and leaves the team.
    pub fn close(&mut self) {
        self.has_new_input = true;
        if !std::mem::replace(&mut self.is_closing, true) && self.host.is_store_shared {
            self.processor.queue_saves();
        }
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    pub fn is_starting(&self) -> bool {
        self.state == State::Starting
    }

    /// Whether it has yet to claim a share that is there for it, and so would have next to none in degraded mode.
    pub fn lacks_share(&self) -> bool {
        self.config.on_outage == OnOutage::Share
            && self.state == State::Connected
            && self.participant.get_share().units == 0
            && self.participant.get_membership().count_unclaimed_units() > 0
    }

    /// The fraction of each limit that this coordinator grants from, if it is in degraded mode.
    pub fn get_degraded_share(&self) -> Option<f64> {
        match self.state {
            State::Degraded { share } | State::Returning { share } => Some(share),
            _ => None,
        }
    }

    pub fn is_degraded(&self) -> bool {
        self.get_degraded_share().is_some()
    }

    /// Whether this coordinator serves the team's shared queue, as far as it knows.
    pub fn is_leader(&self) -> bool {
        self.participant.is_leader()
    }

    /// Why the store's last request failed, if it did.
    pub fn get_store_error(&self) -> Option<&StoreError> {
        self.session.get_error()
    }

    /// The usage that would be lost if this coordinator stopped now.
    pub fn sum_unsaved_usage(&self) -> UnsavedUsage {
        let mut total = self.journal.sum_unsaved_usage(&self.replica.records);
        self.processor.add_deferred_usage(&mut total);
        total
    }

    pub fn take_outcomes(&mut self) -> impl Iterator<Item = (Ticket, Outcome)> {
        self.processor.take_outcomes()
    }

    pub fn take_events(&mut self) -> impl Iterator<Item = Event> {
        self.processor.take_events()
    }

    /// Returns whether a new request is accepted, and otherwise fails it.
    fn admit_ticket(&mut self, ticket: Ticket) -> bool {
        self.has_new_input = true;
        let error = if self.is_closing {
            Error::shutting_down()
        } else if self.processor.count_pending() >= MAX_PENDING {
            Error::resource_exhausted(format!("{MAX_PENDING} requests already await the store"))
        } else {
            if self.session.get_error().is_some() && self.is_idle() {
                self.session.clear_backoff();
            }
            return true;
        };
        self.processor.add_outcome(ticket, Outcome::Failed(error));
        false
    }

    fn is_idle(&self) -> bool {
        !self.processor.admission.is_in_use() && !self.processor.has_jobs()
    }
}
