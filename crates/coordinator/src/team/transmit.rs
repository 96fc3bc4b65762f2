//! Plans the next request to the shared ledger.

use std::time::Duration;

use quotapool_admission::Time;
use quotapool_config::OnOutage;

use super::{State, TeamStateMachine, session::Payload};
use crate::{
    Error,
    clock::{Now, to_millis},
    ledger::{
        Key, Script, ScriptCall, StoreErrorKind,
        call::{EncodedTransaction, RequestHeader, Scan, encode_call},
    },
    membership::{HEARTBEAT_TIMEOUT, Intent, MemberStatus},
    migration,
    processor::{Job, LedgerView, Source},
    replica::RecordTable,
};

/// These keep a script call short.
pub(super) const MAX_EXPIRIES_PER_BATCH: usize = 32;
pub(super) const MAX_DELETIONS_PER_BATCH: usize = 256;
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(5);

impl TeamStateMachine {
    /// When [`TeamStateMachine::poll_transmit`] next has something to do, short of a reply or a request.
    pub fn poll_timeout(&self) -> Option<Duration> {
        let get_local_time = |records: &RecordTable, may_dispatch: bool, may_expire: bool| {
            let dispatch_at =
                self.processor.admission.get_next_dispatch_time().filter(|_| may_dispatch);
            let expire_at = records.get_next_lease_timer().filter(|_| may_expire);
            dispatch_at
                .into_iter()
                .chain(expire_at)
                .min()
                .map(|time| self.clock.to_local_time(time))
        };
        let offline_at = match self.state {
            State::Degraded { .. } if self.processor.has_jobs() => Some(Duration::ZERO),
            State::Degraded { .. } => {
                get_local_time(self.journal.get_offline_records(), true, true)
            }
            State::Closed => return None,
            _ => None,
        };
        let due_at = match self.has_new_input {
            true => Some(Duration::ZERO),
            false => {
                get_local_time(&self.replica.records, self.may_dispatch(), self.may_maintain())
            }
        };
        let send_at = self.session.get_send_time(due_at.unwrap_or(Duration::MAX));
        [offline_at, send_at, self.processor.get_next_deadline()].into_iter().flatten().min()
    }

    /// Does what is due. A call that it returns must be followed by [`TeamStateMachine::handle_response`].
    pub fn poll_transmit(&mut self, now: Duration) -> Option<ScriptCall> {
        let now = self.clock.get_now(now);
        self.processor.advance(now);
        let may_send =
            self.session.get_send_time(Duration::ZERO).is_some_and(|time| time <= now.local);
        self.reject_unservable_reserves(may_send);
        self.processor.end_overdue_waits();
        self.serve_offline(now);
        if !may_send || self.state == State::Closed {
            return None;
        }
        self.has_new_input = false;
        let is_out_of_memory = self.is_degraded()
            && self.session.needs_probe()
            && self
                .session
                .get_error()
                .is_some_and(|error| error.kind == StoreErrorKind::OutOfMemory);
        if let Some(cleanup) = is_out_of_memory.then(|| self.plan_cleanup(now)).flatten() {
            return Some(self.encode_request(now, cleanup, None, None));
        }
        let registry = self.participant.get_registry();
        let legacy = registry.and_then(|registry| {
            registry.legacy.as_ref().filter(|legacy| legacy.has_live_member(registry.read_at))
        });
        let is_member = registry.is_some_and(|registry| {
            registry
                .membership
                .as_ref()
                .is_some_and(|members| members.members.contains_key(&self.host.id))
        });
        if self.session.needs_probe() || registry.is_none() {
            return Some(self.encode_request(now, Payload::Probe, None, None));
        } else if self.is_leaving() && !is_member {
            self.state = State::Closed;
            return None;
        } else if legacy.is_some() {
            let is_due = self.session.is_heartbeat_due(now.local);
            return is_due.then(|| self.encode_request(now, Payload::Empty, None, None));
        }
        self.plan_request(now)
    }

    fn plan_request(&mut self, now: Now) -> Option<ScriptCall> {
        let mut payload = self.plan_recovery(now);
        if self.may_serve() {
            payload = self.plan_jobs(now);
        }
        let is_empty = matches!(payload, Payload::Empty);
        let intent = self.get_intent(is_empty);
        let connected_until = self.last_synchronization.age.taken_at;
        let follows_traffic =
            self.state == State::Connected && self.config.on_outage == OnOutage::Share;
        let grant_rates = follows_traffic.then_some(&self.processor.grant_rates);
        let proposal = self.participant.propose_update(&intent, grant_rates, connected_until);
        let scan = match &self.migration {
            _ if !self.participant.is_registered() => None,
            Some(migration) if self.replica.is_loaded() => migration.get_next_scan().cloned(),
            _ => self.replica.get_next_scan().cloned(),
        };
        // A proposal that wakes nobody can wait for a request that is sent anyway.
        let is_urgent =
            proposal.as_ref().is_some_and(|proposal| !proposal.header.notifies.is_empty());
        let has_work = !is_empty || is_urgent || scan.is_some();
        (has_work || self.session.is_heartbeat_due(now.local))
            .then(|| self.encode_request(now, payload, proposal, scan))
    }

    /// `is_payload_empty` says that the request carries nothing that has to be applied first.
    pub(super) fn get_intent(&self, is_payload_empty: bool) -> Intent {
        let status = match self.state {
            _ if self.is_leaving() && is_payload_empty => None,
            State::Returning { .. } if is_payload_empty && self.journal.is_drained() => {
                Some(MemberStatus::Connected)
            }
            State::Degraded { .. } | State::Returning { .. } => Some(MemberStatus::Partitioned),
            _ => Some(MemberStatus::Connected),
        };
        Intent {
            status,
            may_lead: self.state != State::Starting,
            restored_generation: self.journal.get_restored_generation(),
            snapshot: self.journal.get_snapshot().map(|snapshot| snapshot.age),
            secret: *self.processor.secrets.get_current(),
        }
    }

    fn is_leaving(&self) -> bool {
        self.is_closing
            && (self.state == State::Starting
                || self.state == State::Connected && !self.processor.has_jobs())
    }

    fn may_serve(&self) -> bool {
        self.state == State::Connected
            && self.participant.is_registered()
            && self.participant.get_membership().is_present(self.host.id)
    }

    fn may_dispatch(&self) -> bool {
        self.is_leader() && self.is_replica_current && !self.is_closing && self.may_serve()
    }

    fn may_maintain(&self) -> bool {
        self.may_dispatch() && self.replica.is_attached()
    }

    /// While a request is in flight, its reserves may yet come back, so `removed_callers` is kept.
    fn reject_unservable_reserves(&mut self, is_session_idle: bool) {
        if self.is_closing {
            self.processor.reject_reserves(&Error::shutting_down(), |_| true);
        }
        if !self.removed_callers.is_empty() {
            let error = Error::unauthenticated("the caller was removed from the config");
            self.processor
                .reject_reserves(&error, |spec| self.removed_callers.contains(&spec.caller));
            if self.is_degraded() || is_session_idle && !self.session.needs_probe() {
                self.removed_callers.clear();
            }
        }
    }

    fn plan_jobs(&mut self, now: Now) -> Payload {
        self.queue_maintenance(now);
        let membership = self.participant.get_membership();
        let view = LedgerView {
            records: &self.replica.records,
            source: Source::Shared {
                generation: membership.generation,
                observed: &self.observed_records,
            },
            has_peers: membership.has_peers(),
            may_dispatch: self.may_dispatch(),
        };
        let batch = self.processor.plan_batch(&view);
        if batch.is_empty() { Payload::Empty } else { Payload::Jobs(batch.into()) }
    }

    /// The leader expires leases, and deletes what is no longer needed.
    fn queue_maintenance(&mut self, now: Now) {
        let generation = self.participant.get_membership().generation;
        let get_deletion_time = |record: &_| generation.compute_deletion_time(record);
        let is_periodic = self.take_maintenance_turn(now);
        if is_periodic {
            self.processor.queue_deferred_settlements();
        }
        if !self.may_maintain() {
            if is_periodic {
                self.replica.records.prune_timers(now.ledger, get_deletion_time);
                self.replica.records.shrink();
            }
            return;
        }
        let max_count =
            if self.processor.has_pending_deletion() { 0 } else { MAX_DELETIONS_PER_BATCH };
        let records = &mut self.replica.records;
        let deletable = std::iter::from_fn(|| records.pop_deletable(now.ledger, get_deletion_time));
        let deleted_ids = Vec::from_iter(deletable.take(max_count));
        if !deleted_ids.is_empty() {
            self.processor.queue_job_first(Job::DeleteRecords(deleted_ids));
        }
        for id in
            std::iter::from_fn(|| records.pop_overdue(now.ledger)).take(MAX_EXPIRIES_PER_BATCH)
        {
            self.processor.queue_job_first(Job::Expire(id));
        }
        if (self.processor.take_save_request() || is_periodic) && self.host.is_store_shared {
            self.processor.queue_saves();
        }
        if is_periodic {
            records.shrink();
            self.processor.queue_idle_counters();
            for field in self.replica.learned_expiries.take_expired(now.ledger) {
                self.processor.queue_job(Job::DeleteLearnedField(field));
            }
        }
    }

    pub(super) fn take_maintenance_turn(&mut self, now: Now) -> bool {
        let is_due = now.local >= self.maintenance_at;
        if is_due {
            self.maintenance_at = now.local + MAINTENANCE_INTERVAL;
        }
        is_due
    }

    fn encode_request(
        &mut self,
        now: Now,
        mut payload: Payload,
        proposal: Option<EncodedTransaction>,
        scan: Option<Scan>,
    ) -> ScriptCall {
        let (registry, membership) =
            (self.participant.get_registry(), self.participant.get_membership());
        let settings = self.participant.get_team_settings();
        let is_cleanup = matches!(payload, Payload::Cleanup(_));
        let is_legacy = registry.is_some_and(|registry| registry.legacy.is_some());
        let reads_registry = matches!(payload, Payload::Probe)
            || is_legacy
            || proposal.is_some()
            || self.participant.get_next_timeout().is_some_and(|timeout| timeout <= now.ledger);
        let is_migrating = is_legacy || membership.generation.is_migrating;
        let mut keep_until: Time =
            now.ledger + if is_migrating { migration::REGISTRY_TTL } else { settings.window };
        let mut transactions = Vec::new();
        for transaction in payload.list_transactions() {
            keep_until = keep_until.max(transaction.compute_keep_until());
            let mut encoded =
                transaction.encode(membership.leader, membership.has_peers() && !is_cleanup);
            encoded.header.unlinks.extend(is_cleanup.then_some(Key::Log));
            transactions.push(encoded);
        }
        let has_proposal = proposal.is_some();
        transactions.extend(proposal);
        let keys = match membership.generation.is_migrating {
            true => self
                .keys
                .iter()
                .cloned()
                .chain(migration::list_legacy_keys().map(|key| key.format_name(&self.config.name)))
                .collect(),
            false => self.keys.clone(),
        };
        let times = self.clock.get_allowed_times(now.local, settings.get_send_timeout());
        let header = RequestHeader {
            caller: self.host.id,
            acknowledged: self.session.get_acknowledged_batch(),
            epoch: registry.map_or(0, |registry| registry.epoch),
            registry_version: registry.map_or(0, |registry| registry.version),
            sequence: (registry.is_some() && !is_cleanup).then_some(self.replica.sequence),
            earliest: to_millis(times.earliest),
            likely: to_millis(times.likely),
            latest: to_millis(times.latest),
            keep_until: to_millis(keep_until + HEARTBEAT_TIMEOUT),
            reads_registry,
            is_cleanup,
            scan: scan.clone(),
            batch: self.session.begin_call(now.local, payload, has_proposal, scan),
            ..RequestHeader::default()
        };
        encode_call(
            if is_cleanup { Script::LedgerCleanup } else { Script::Ledger },
            keys,
            header,
            transactions,
        )
    }
}
