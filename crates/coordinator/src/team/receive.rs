//! Handles the shared ledger's reply: the registry first, then the log, and then the request's own results.

use std::time::Duration;

use quotapool_admission::Time;
use quotapool_proto::StoreState;

use super::{
    State, Synchronization, TeamStateMachine,
    session::{Payload, PendingCall},
    status,
};
use crate::{
    Outcome,
    ledger::{
        StoreError,
        log::LogEntry,
        reply::{Receipt, Reply, TransactionResult},
    },
    membership::{Registry, Regression, SnapshotAge},
    processor::{EntryContext, Job, PendingBatch},
};

const MAX_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const HEARTBEATS_PER_WINDOW: u32 = 8;
/// While callers wait, this covers a lost notification.
const WAITING_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// While the peers are busy, this keeps a replica well within the length of the log.
const FOLLOWING_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);

impl TeamStateMachine {
    pub fn handle_response(&mut self, now: Duration, result: Result<Vec<u8>, StoreError>) {
        self.has_new_input = true;
        let call = self.session.take_in_flight();
        let reply = result.as_deref().map_err(Clone::clone).and_then(Reply::decode);
        if let Payload::Cleanup(transaction) = call.payload {
            return self.finish_cleanup(now, *transaction, call.batch, reply.ok().as_ref());
        }
        let previous_version =
            self.participant.get_registry().map(|registry| (registry.epoch, registry.version));
        let previous_generation = self.participant.get_membership().generation.started_at;
        let reply = match reply.and_then(|reply| self.read_registry(now, &reply).map(|()| reply)) {
            Ok(reply) => reply,
            Err(error) => return self.handle_failure(now, call, error),
        };
        self.processor.advance(self.clock.get_now(now));
        let sent_at = call.sent_at;
        let was_disconnected = self.session.needs_probe();
        let mut call = self.session.record_reply(call, &reply);
        let has_lost_data = self.participant.has_detected_loss()
            || self.participant.get_membership().generation.started_at != previous_generation;
        // After a loss of data, even what was applied may be gone.
        let receipt = if has_lost_data { None } else { call.apply_receipt(&reply) };
        if receipt.as_ref().is_some_and(|receipt| call.has_applied_proposal(receipt)) {
            self.participant.record_applied_proposal();
        }
        if was_disconnected {
            self.participant.record_disconnection(reply.now.saturating_sub(reply.previous_now));
        }
        if has_lost_data {
            self.finish_payload(call.payload, false);
            self.handle_data_loss(now, reply.sequence);
        } else {
            if self.participant.get_registry().map(|registry| (registry.epoch, registry.version))
                != previous_version
            {
                self.apply_membership();
            }
            self.follow_log(now, &reply, &mut call, receipt.as_ref());
            if self.is_replica_current && self.state == State::Connected {
                self.synchronize(reply.now, sent_at);
            }
            self.record_conflicts(&reply, &mut call);
            self.finish_payload(call.payload, true);
            // Peers may have dispatched or asked for waiters that were not known here until the probe.
            if was_disconnected && self.state == State::Connected {
                self.processor.resend_waiters();
            }
            self.check_window(now);
        }
        self.schedule_heartbeat(now, reply.list_entries().next().is_some());
    }

    /// Sets the clock, and updates the registry if the reply has one.
    fn read_registry(&mut self, now: Duration, reply: &Reply) -> Result<(), StoreError> {
        self.clock.record_reply(now, reply.now);
        let Some(stored) = &reply.registry else { return Ok(()) };
        let mut registry = Registry::decode(stored, reply.now)?;
        let was_legacy =
            self.participant.get_registry().is_some_and(|registry| registry.legacy.is_some());
        if let Some(legacy) = registry.legacy.as_ref().filter(|_| !was_legacy) {
            registry.read_at = legacy.to_ledger_time(stored.redis_now);
            self.clock.set_ledger_time(now, registry.read_at);
            if legacy.has_live_member(registry.read_at) {
                tracing::warn!(
                    team = %self.config.name,
                    "a coordinator of an earlier release is running; this one waits until all of those have stopped"
                );
            }
        }
        if let Some(membership) = &registry.membership {
            self.processor.secrets.adopt_secret(membership.secret);
        }
        let regression = if reply.sequence < self.replica.sequence {
            Some(Regression::Log)
        } else {
            (reply.acknowledged < self.session.get_acknowledged_batch())
                .then_some(Regression::Heartbeat)
        };
        self.participant.update_registry(registry, regression, self.session.get_last_contact())
    }

    /// Degraded mode has its own share and queue, so this does nothing there.
    pub(super) fn apply_membership(&mut self) {
        let Some(registry) = self.participant.get_registry().filter(|_| !self.is_degraded()) else {
            return;
        };
        let settings = self.participant.get_team_settings();
        if self.state == State::Starting
            || settings.window == self.processor.admission.get_settings().window
        {
            self.processor.set_settings(settings);
        }
        self.processor.apply_membership(self.participant.get_membership(), registry);
    }

    /// Applies the entries before the request, then its page of a scan, and then its own entries.
    fn follow_log(
        &mut self,
        now: Duration,
        reply: &Reply,
        call: &mut PendingCall,
        receipt: Option<&Receipt>,
    ) {
        let (first_sequence, applied_at) =
            receipt.map_or((0, Time::ZERO), |receipt| (receipt.sequence + 1, receipt.applied_at));
        let transactions = call.payload.list_transactions();
        let written = transactions
            .iter()
            .filter(|transaction| transaction.is_applied() && !transaction.is_read_only());
        let own_entries = Vec::from_iter(written.map(|transaction| &transaction.entry));
        let get_own_entry = |sequence: u64| {
            own_entries.get(usize::try_from(sequence.checked_sub(first_sequence)?).ok()?)
        };
        let last_sequence =
            reply.sequence.max((first_sequence + own_entries.len() as u64).saturating_sub(1));

        let sequence_before = self.replica.sequence;
        let mut stored_entries = reply.list_entries();
        while self.replica.sequence < reply.sequence {
            let sequence = self.replica.sequence + 1;
            if let Some(entry) = get_own_entry(sequence) {
                self.apply_entry(entry, applied_at);
                continue;
            }
            let stored = stored_entries
                .find(|stored| stored.sequence >= sequence)
                .filter(|stored| stored.sequence == sequence);
            let Some((Ok(entry), applied_at)) =
                stored.map(|stored| (rmp_serde::from_slice(stored.body), stored.applied_at))
            else {
                break;
            };
            self.apply_entry(&entry, applied_at);
        }
        if self.replica.sequence != reply.sequence && self.replica.sequence == sequence_before {
            tracing::debug!(team = %self.config.name, "log entries are missing; loading the ledger again");
            self.discard_replica(reply.sequence);
            if self.state == State::Connected {
                self.processor.request_waiters();
            }
        }
        if let (Some(scan), Some((next_cursor, fields))) = (&call.scan, &reply.page) {
            if self.replica.sequence == reply.sequence {
                self.replica.apply_page(scan, next_cursor, fields);
            }
            if let Some(migration) = &mut self.migration {
                migration.apply_page(scan, next_cursor, fields, &self.processor.admission);
            }
        }
        while let Some(entry) = get_own_entry(self.replica.sequence + 1) {
            self.apply_entry(entry, applied_at);
        }
        self.is_replica_current = self.replica.sequence == last_sequence;
        self.processor.advance(self.clock.get_now(now));
    }

    fn apply_entry(&mut self, entry: &LogEntry, applied_at: Time) {
        self.replica.apply_entry(entry, applied_at);
        if self.state == State::Connected {
            let membership = Some(self.participant.get_membership());
            let has_complete_counters = self.replica.is_attached();
            self.processor.apply_entry(
                entry,
                EntryContext {
                    applied_at,
                    records: &self.replica.records,
                    membership,
                    has_complete_counters,
                },
            );
        }
    }

    /// Hands a replica that has finished loading to the admission controller, and notes that it is current.
    pub(super) fn synchronize(&mut self, ledger_time: Time, sent_at: Duration) {
        let generation = self.participant.get_membership().generation.started_at;
        if let Some(loaded) = self.replica.take_loaded_state() {
            loaded.apply_to(&mut self.processor.admission);
            self.journal.clear(generation);
        }
        if self.replica.is_attached() {
            let secret = self.participant.get_membership().secret;
            let age = SnapshotAge { generation, taken_at: ledger_time, secret };
            self.last_synchronization = Synchronization { age, sent_at };
        }
    }

    fn record_conflicts(&mut self, reply: &Reply, call: &mut PendingCall) {
        self.observed_records.clear();
        let transactions = call.payload.list_transactions();
        let conflicted = transactions
            .iter()
            .filter(|transaction| transaction.result == Some(TransactionResult::Conflict));
        for (transaction, values) in conflicted.zip(&reply.conflicts) {
            self.observed_records.extend(transaction.decode_conflict(values));
        }
    }

    /// `may_report_status` is false if the replica is about to be discarded.
    pub(super) fn finish_payload(&mut self, payload: Payload, may_report_status: bool) {
        match payload {
            Payload::Jobs(batch) => {
                let is_complete =
                    may_report_status && self.is_replica_current && self.replica.is_attached();
                let store = if self.host.is_store_shared {
                    StoreState::Connected
                } else {
                    StoreState::Embedded
                };
                self.finish_batch(*batch, is_complete.then_some(store));
            }
            Payload::Merges(transaction, items) if !transaction.is_applied() => {
                self.journal.requeue(items)
            }
            _ => {}
        }
    }

    /// Status requests are answered if there is a `store` to report, and are otherwise queued again.
    pub(super) fn finish_batch(&mut self, batch: PendingBatch, store: Option<StoreState>) {
        for (scope, ticket) in self.processor.finish_batch(batch) {
            let Some(store) = store else {
                self.processor.queue_job(Job::Status(scope, ticket));
                continue;
            };
            let status = status::build_team_status(
                &self.config,
                &mut self.processor.admission,
                &self.participant,
                store,
                scope,
            );
            self.processor.add_outcome(ticket, Outcome::Status(status));
        }
    }

    pub(super) fn log_estimate_changes(&mut self) {
        for (model, change, cause) in self.processor.admission.take_estimate_changes() {
            tracing::info!(team = %self.config.name, %model, caller = cause.as_deref(), "{change}");
        }
    }

    fn schedule_heartbeat(&mut self, now: Duration, are_peers_busy: bool) {
        self.log_estimate_changes();
        let has_waiters = self.processor.has_waiters()
            || self.is_leader() && self.processor.admission.get_next_dispatch_time().is_some();
        let interval = match self.state {
            State::Connected if !self.is_replica_current => Duration::ZERO,
            State::Connected if are_peers_busy => FOLLOWING_HEARTBEAT_INTERVAL,
            State::Connected if has_waiters && self.participant.get_membership().has_peers() => {
                WAITING_HEARTBEAT_INTERVAL
            }
            State::Connected => MAX_HEARTBEAT_INTERVAL,
            _ if !self.is_replica_current && self.participant.is_registered() => Duration::ZERO,
            _ => FOLLOWING_HEARTBEAT_INTERVAL,
        };
        let max_interval = self.participant.get_team_settings().window / HEARTBEATS_PER_WINDOW;
        self.session.schedule_heartbeat(now + interval.min(max_interval));
        if let Some(timeout) = self.participant.get_next_timeout() {
            self.session.schedule_heartbeat(self.clock.to_local_time(timeout));
        }
    }
}
