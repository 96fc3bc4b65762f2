//! Back to the shared ledger: restores what it lacks, and then grants from it again.

use super::{State, TeamStateMachine, session::Payload};
use crate::{
    clock::Now,
    ledger::transaction::{Destination, Transaction},
    migration::Migration,
    processor::get_latest_record,
    recovery::{MergeContext, RestoreSet, Snapshot},
};

impl TeamStateMachine {
    /// Plans the next merges, and moves on to the next state once there are none.
    pub(super) fn plan_recovery(&mut self, now: Now) -> Payload {
        let is_ready = self.state != State::Connected
            && self.participant.is_registered()
            && self.replica.is_loaded()
            && self.is_replica_current
            && !self.participant.needs_generation(&self.get_intent(false));
        if !is_ready || !self.prepare_journal() {
            return Payload::Empty;
        }
        let membership = self.participant.get_membership();
        let generation = membership.generation;
        let get_stored =
            |id: &_| get_latest_record(&self.observed_records, &self.replica.records, id);
        let window = self.participant.get_team_settings().window;
        let mut transaction = self.start_transaction(now);
        let items = self.journal.plan_merges(
            &MergeContext { now, generation, window, get_stored: &get_stored },
            &mut transaction,
        );
        transaction.entry.deltas.remove_zeros();

        let is_restored = self.journal.get_restored_generation() == Some(generation.started_at)
            && !membership.is_recovering();
        match self.state {
            // A suspect may be about to report a rollback, which a newer snapshot from here would then hide.
            State::Degraded { share }
                if is_restored
                    && self.journal.is_nearly_drained()
                    && !membership.has_suspects() =>
            {
                self.state = State::Returning { share }
            }
            State::Returning { share } if !is_restored => self.state = State::Degraded { share },
            State::Starting | State::Returning { .. }
                if is_restored && items.is_empty() && membership.is_present(self.host.id) =>
            {
                self.enter_connected_mode(now);
            }
            _ => {}
        }
        if items.is_empty() { Payload::Empty } else { Payload::Merges(transaction.into(), items) }
    }

    /// Returns whether the journal's queue is ready. Merges wait until any snapshot has been restored.
    fn prepare_journal(&mut self) -> bool {
        let membership = self.participant.get_membership();
        let generation = membership.generation;
        let window = self.participant.get_team_settings().window;
        let is_restorer = generation.restorer == Some(self.host.id);
        if !is_restorer && (generation.is_migrating || membership.get_active_restorer().is_some()) {
            return false;
        } else if self.journal.is_prepared_for(generation.started_at, window) {
            return true;
        }
        let restore_set: Option<RestoreSet> = if !is_restorer {
            None
        } else if !generation.is_migrating {
            self.journal.get_snapshot().map(Snapshot::to_restore_set)
        } else if self.migration.get_or_insert_with(Migration::new).get_next_scan().is_some() {
            return false;
        } else {
            tracing::info!(team = %self.config.name, "migrating the data of an earlier release");
            self.migration.take().map(|migration| migration.into_restore_set(window))
        };
        self.journal.prepare(generation, window, restore_set, &self.replica.records);
        true
    }

    fn enter_connected_mode(&mut self, now: Now) {
        if self.is_degraded() {
            tracing::info!(team = %self.config.name, "Redis is back in use");
            self.processor.resend_throttles();
            self.processor.queue_deferred_settlements();
        }
        self.state = State::Connected;
        self.processor.set_connected_since(now.ledger);
        self.processor.set_settings(self.participant.get_team_settings());
        self.synchronize(self.session.get_last_contact(), now.local);
        self.apply_membership();
        self.processor.request_waiters();
    }

    pub(super) fn start_transaction(&self, now: Now) -> Transaction {
        Transaction::new(Destination {
            writer: self.host.id,
            now: now.to_stored_time(),
            is_offline: false,
        })
    }
}
