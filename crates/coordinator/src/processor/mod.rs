//! A team's requests at this coordinator, whichever ledger is in use.
//!
//! Jobs wait here for the next batch. `selection` picks that batch, and `settlements` and `grants` plan it.
//! Once the ledger has answered, `replication` applies the log and `results` answers the callers.

mod attempt;
mod deferred;
mod grants;
mod job;
mod replication;
mod results;
mod selection;
mod settlements;
mod waiters;

use std::{collections::VecDeque, time::Duration};

use quotapool_admission::{
    AdmissionController, CoordinatorId, Name, RecordId, ReservationSpec, TeamSettings, Throttle,
    Time,
};

pub use self::job::Ticket;
use self::{
    attempt::Attempt,
    deferred::DeferredSettlements,
    job::{SettleJob, SettleOrigin, Withdrawal},
    waiters::Waiters,
};
pub(crate) use self::{
    attempt::to_denial_reason,
    job::{Job, PendingBatch},
    replication::EntryContext,
    selection::{LedgerView, ObservedRecords, Source, get_latest_record},
};
use crate::{
    Error, Event, Outcome,
    clock::Now,
    membership::{GrantRates, HEARTBEAT_TIMEOUT, Membership, Registry},
    request::{CancelHandle, Kind, Request},
    reservation::{Secret, Secrets},
};

/// A grant to another coordinator's waiter.
struct RecentDispatch {
    id: RecordId,
    holder: CoordinatorId,
    granted_at: Time,
}

pub(crate) struct RequestProcessor {
    pub admission: AdmissionController,
    pub grant_rates: GrantRates,
    pub secrets: Secrets,
    coordinator: CoordinatorId,
    now: Now,
    /// When this coordinator last began to grant from the shared ledger.
    connected_since: Time,
    pending: VecDeque<Job>,
    deferred_settlements: DeferredSettlements,
    waiters: Waiters,
    outcomes: Vec<(Ticket, Outcome)>,
    /// Absent if nobody takes them.
    events: Option<Vec<Event>>,
    recent_dispatches: VecDeque<RecentDispatch>,
    /// The fraction of a pool that has been granted since the peers were last woken.
    unannounced_fraction: f64,
    /// The last batch was invalidated. The next is not checked, so that constant invalidation cannot starve it.
    skips_invalidation_check: bool,
    /// Estimates have changed in a way that should be saved at once.
    needs_save: bool,
}

impl RequestProcessor {
    pub fn new(
        coordinator: CoordinatorId,
        secret: Secret,
        settings: TeamSettings,
        reports_events: bool,
    ) -> Self {
        Self {
            admission: AdmissionController::new(settings),
            grant_rates: GrantRates::default(),
            secrets: Secrets::new(secret),
            coordinator,
            now: Now::default(),
            connected_since: Time::ZERO,
            pending: VecDeque::new(),
            deferred_settlements: DeferredSettlements::default(),
            waiters: Waiters::default(),
            outcomes: Vec::new(),
            events: reports_events.then(Vec::new),
            recent_dispatches: VecDeque::new(),
            unannounced_fraction: 0.0,
            skips_invalidation_check: false,
            needs_save: false,
        }
    }

    pub fn advance(&mut self, now: Now) {
        self.now = now;
        self.admission.advance(now.ledger);
    }

    pub fn set_connected_since(&mut self, time: Time) {
        self.connected_since = time;
    }

    pub fn count_pending(&self) -> usize {
        self.pending.len()
    }

    pub fn has_jobs(&self) -> bool {
        !self.pending.is_empty() || self.waiters.has_resends()
    }

    /// A deletion is queued first, so one that has to be repeated is near the front.
    pub fn has_pending_deletion(&self) -> bool {
        self.pending
            .iter()
            .take(2 * selection::MAX_JOB_COUNT)
            .any(|job| matches!(job, Job::DeleteRecords(_)))
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn get_next_deadline(&self) -> Option<Duration> {
        self.waiters.get_next_deadline()
    }

    pub fn add_outcome(&mut self, ticket: Ticket, outcome: Outcome) {
        self.outcomes.push((ticket, outcome));
    }

    pub fn take_outcomes(&mut self) -> impl Iterator<Item = (Ticket, Outcome)> {
        self.outcomes.drain(..)
    }

    pub fn take_events(&mut self) -> impl Iterator<Item = Event> {
        self.events.iter_mut().flat_map(|events| events.drain(..))
    }

    pub fn take_save_request(&mut self) -> bool {
        std::mem::take(&mut self.needs_save)
    }

    pub fn queue_job(&mut self, job: Job) {
        self.pending.push_back(job);
    }

    pub fn queue_job_first(&mut self, job: Job) {
        self.pending.push_front(job);
    }

    pub fn submit_request(&mut self, now: Duration, request: Request, ticket: Ticket) {
        self.pending.push_back(match request.0 {
            Kind::Reserve(reserve) => Job::Reserve(Attempt::new(now, reserve, ticket)),
            Kind::Settle(settle) => Job::Settle(SettleJob {
                settle,
                origin: SettleOrigin::Request(ticket),
                was_looked_up: false,
            }),
        });
    }

    pub fn cancel_request(&mut self, handle: CancelHandle, ticket: Ticket) {
        // A reserve that is not waiting is pending or granted, and the withdrawal comes after it.
        if !self.cancel_waiter(ticket) {
            let cancelled = Some((ticket, handle.size));
            let withdrawal = Withdrawal {
                id: handle.id,
                owner: self.coordinator,
                granted_by: Time::MAX,
                cancelled,
            };
            self.pending.push_back(Job::Withdraw(withdrawal));
        }
    }

    /// Waiters are checked against the new settings too.
    pub fn set_settings(&mut self, settings: &TeamSettings) {
        if settings != self.admission.get_settings() {
            self.admission.set_settings(settings.clone());
            self.resend_waiters();
        }
    }

    /// Drops the waiters of members that are gone. The leader also withdraws the grants that they never read.
    pub fn apply_membership(&mut self, membership: &Membership, registry: &Registry) {
        let own_id = self.coordinator;
        self.admission.retain_holders(|holder| holder == own_id || membership.is_present(holder));
        self.admission.set_share(membership.compute_share(own_id));
        self.grant_rates.retain_coordinators(|id| membership.is_alive(id));
        self.recent_dispatches.retain(|&RecentDispatch { id, holder, granted_at }| {
            let is_alive = membership.is_alive(holder);
            let is_unread =
                registry.get_heartbeat(holder).is_some_and(|seen_at| granted_at > seen_at);
            if !is_alive && is_unread && membership.leader == Some(own_id) {
                let withdrawal =
                    Withdrawal { id, owner: holder, granted_by: granted_at, cancelled: None };
                self.pending.push_back(Job::Withdraw(withdrawal));
            }
            is_alive
        });
        if !membership.is_present(own_id) {
            self.resend_waiters();
        }
    }

    /// Rebuilds the shared queue, after log entries were missed.
    pub fn request_waiters(&mut self) {
        self.admission.confirm_waiters_by(self.now.ledger + HEARTBEAT_TIMEOUT);
        self.resend_waiters();
        self.pending.push_back(Job::RequestWaiters);
    }

    pub fn resend_waiters(&mut self) {
        self.waiters.mark_all_for_resend();
    }

    /// Redis may have lost a throttle, or never had it.
    pub fn resend_throttles(&mut self) {
        let to_job =
            |(caller, throttle): (&Name, &Throttle)| Job::Throttle(caller.clone(), *throttle, None);
        self.pending.extend(self.admission.get_throttles().iter().map(to_job));
    }

    pub fn queue_saves(&mut self) {
        self.pending.extend(self.admission.take_unsaved_estimates().map(|(model, state)| {
            Job::SaveEstimates(
                model.clone(),
                rmp_serde::to_vec_named(state).expect("plain data encodes"),
            )
        }));
    }

    pub fn queue_idle_counters(&mut self) {
        self.pending.extend(self.admission.list_idle_counters().cloned().map(Job::DeleteCounter));
    }

    /// Fails the matching reserves, whether they are pending or waiting.
    pub fn reject_reserves(
        &mut self,
        error: &Error,
        is_rejected: impl Fn(&ReservationSpec) -> bool,
    ) {
        let mut rejected = self.waiters.remove_matching(|attempt| is_rejected(attempt.get_spec()));
        for job in std::mem::take(&mut self.pending) {
            match job {
                Job::Reserve(attempt) if is_rejected(attempt.get_spec()) => rejected.push(attempt),
                other => self.pending.push_back(other),
            }
        }
        for attempt in rejected {
            self.finish_attempt(attempt, Outcome::Failed(error.clone()));
        }
    }

    /// Returns whether `ticket` was a waiter's.
    fn cancel_waiter(&mut self, ticket: Ticket) -> bool {
        let Some(attempt) = self.waiters.remove(ticket) else { return false };
        self.finish_attempt(attempt, Outcome::Failed(Error::cancelled("the caller hung up")));
        true
    }

    /// Ends an attempt without a grant.
    fn finish_attempt(&mut self, mut attempt: Attempt, outcome: Outcome) {
        self.dequeue_attempt(&mut attempt);
        self.outcomes.push((attempt.ticket, outcome));
    }

    /// Takes an attempt out of the queue, unless a repeat of it still waits here.
    fn dequeue_attempt(&mut self, attempt: &mut Attempt) {
        let was_enqueued = std::mem::take(&mut attempt.is_enqueued);
        let (id, model) = (attempt.get_id(), &attempt.get_spec().model);
        if was_enqueued && !self.is_waiting(&id, model) {
            self.admission.dequeue_waiter(model, &id, self.coordinator);
            // The leader should learn of it before it dispatches the waiter.
            self.pending.push_front(Job::Dequeue(id, model.clone()));
        }
    }

    fn is_waiting(&self, id: &RecordId, model: &Name) -> bool {
        self.waiters.list_by_id(id).any(|attempt| attempt.get_spec().model == *model)
    }
}
