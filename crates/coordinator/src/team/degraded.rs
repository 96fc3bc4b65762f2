//! Degraded mode: entering it, and serving without Redis.

use std::time::Duration;

use quotapool_admission::TeamSettings;
use quotapool_config::OnOutage;
use quotapool_proto::StoreState;

use super::{
    State, TeamStateMachine,
    session::{Payload, PendingCall},
    transmit::MAX_EXPIRIES_PER_BATCH,
};
use crate::{
    Error,
    clock::Now,
    ledger::{StoreError, reply::TransactionResult},
    membership::HEARTBEAT_TIMEOUT,
    processor::{EntryContext, Job, LedgerView, Source},
    recovery::Snapshot,
    replica::Replica,
};

/// A failed request is retried for this long before degraded mode begins.
const GRACE_PERIOD: Duration = Duration::from_millis(300);
const GRACE_RETRY_INTERVAL: Duration = Duration::from_millis(20);
pub(super) const DEGRADED_RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A thousand idle teams must not crowd out a busy one.
const IDLE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

impl TeamStateMachine {
    pub(super) fn handle_failure(&mut self, now: Duration, call: PendingCall, error: StoreError) {
        let has_jobs = matches!(call.payload, Payload::Jobs(_)) || self.session.has_jobs_in_doubt();
        let interval = match self.state {
            _ if self.is_idle() && !has_jobs && !self.is_closing => IDLE_RETRY_INTERVAL,
            State::Degraded { .. } => DEGRADED_RETRY_INTERVAL,
            _ => GRACE_RETRY_INTERVAL,
        };
        let cause = error.message.clone();
        // Never on a first failure: after one lost reply, the peers are still using the capacity.
        let failing_since = self.session.record_failure(call, error, now + interval);
        if self.is_degraded() || failing_since.is_some_and(|since| now >= since + GRACE_PERIOD) {
            self.enter_degraded_mode(now, &cause);
        }
    }

    /// `sequence` is where the ledger's log now ends.
    pub(super) fn handle_data_loss(&mut self, now: Duration, sequence: u64) {
        if self.state != State::Starting {
            self.enter_degraded_mode(now, "Redis has lost data, which is being restored");
        }
        self.discard_replica(sequence);
        self.migration = None;
        self.apply_membership();
    }

    /// Counters are cut to the window, so the records have to be moved to new ones.
    pub(super) fn check_window(&mut self, now: Duration) {
        let has_changed = self.participant.get_team_settings().window
            != self.processor.admission.get_settings().window;
        if self.state == State::Connected && has_changed {
            self.enter_degraded_mode(now, "the window has changed");
        }
    }

    /// Starts a new replica, and keeps what the old one had in case the ledger has lost it.
    pub(super) fn discard_replica(&mut self, sequence: u64) {
        let replica = std::mem::replace(&mut self.replica, Replica::new(sequence));
        self.is_replica_current = false;
        self.observed_records.clear();
        if !replica.is_attached() {
            return self.journal.add_later_records(&replica.records);
        }
        let admission = &self.processor.admission;
        let window = admission.get_settings().window;
        let long_buckets = admission.get_counters().list_long_buckets(window).collect();
        self.journal.set_snapshot(Snapshot {
            age: self.last_synchronization.age,
            records: replica.records,
            long_buckets,
            window,
        });
    }

    /// A new window waits for Redis, since offline records are charged under the old one.
    pub(super) fn use_own_settings(&mut self) {
        let window = self.processor.admission.get_settings().window;
        self.processor.set_settings(&TeamSettings { window, ..self.config.to_settings() });
    }

    fn enter_degraded_mode(&mut self, now: Duration, cause: &str) {
        if let Some(share) = self.get_degraded_share() {
            self.state = State::Degraded { share };
            return;
        }
        if let Some(call) = self.session.take_jobs_in_doubt() {
            self.finish_payload(call.payload, false);
        }
        let membership = self.participant.get_membership();
        let unsynchronized_for = now.saturating_sub(self.last_synchronization.sent_at);
        // After a timeout, the peers have cut this coordinator's share to an equal one.
        let member_count = membership.members.len().max(1);
        let max_share =
            if unsynchronized_for >= HEARTBEAT_TIMEOUT { 1.0 / member_count as f64 } else { 1.0 };
        let share = self.participant.get_share().to_fraction().min(max_share);
        // A coordinator that is alone has missed no grant.
        let missed_time = membership.has_peers().then_some(unsynchronized_for);
        tracing::warn!(team = %self.config.name, cause, share, "Redis is out of use; serving without it");
        self.state = State::Degraded { share };
        self.discard_replica(self.replica.sequence);
        self.processor.admission.enter_degraded_mode(share, missed_time);
        self.processor.admission.retain_holders(|holder| holder == self.host.id);
        self.use_own_settings();
        self.processor.resend_waiters();
    }

    /// In degraded mode, plans one batch and applies it here. Nobody else writes these records, so no
    /// comparison or limit check can fail.
    pub(super) fn serve_offline(&mut self, now: Now) {
        let State::Degraded { .. } = self.state else { return };
        if self.config.on_outage == OnOutage::Refuse {
            let error = Error::unavailable("Redis is unreachable or being repaired; try again");
            self.processor.reject_reserves(&error, |_| true);
        }
        for id in std::iter::from_fn(|| self.journal.pop_overdue_offline_record(now.ledger))
            .take(MAX_EXPIRIES_PER_BATCH)
        {
            self.processor.queue_job_first(Job::Expire(id));
        }
        if self.take_maintenance_turn(now) {
            self.processor.queue_idle_counters();
        }
        let mut batch = self.processor.plan_batch(&LedgerView {
            records: self.journal.get_offline_records(),
            source: Source::Offline {
                snapshot: self.journal.get_snapshot().map(|snapshot| &snapshot.records),
            },
            has_peers: false,
            may_dispatch: true,
        });
        let applied_at = now.to_stored_time();
        for transaction in batch.list_transactions() {
            transaction.result = Some(TransactionResult::Applied);
            self.journal.apply_offline_entry(&transaction.entry, applied_at);
            let records = self.journal.get_offline_records();
            let context =
                EntryContext { applied_at, records, membership: None, has_complete_counters: true };
            self.processor.apply_entry(&transaction.entry, context);
        }
        self.processor.advance(now);
        self.finish_batch(batch, Some(StoreState::Outage));
        self.log_estimate_changes();
    }
}
