//! Plans every job that grants nothing: commits, cancels, renewals, expiries and maintenance.

use std::time::Duration;

use quotapool_admission::{Charge, RecordId, ReservationSpec, Usage};

use super::{
    Job, LedgerView, PendingBatch, RequestProcessor, Source,
    job::{PlannedJob, SettleJob, SettleOrigin, Withdrawal},
};
use crate::{
    Error, Outcome,
    clock::{Now, to_millis},
    ledger::{
        log::{Cause, Operation},
        transaction::{NotifyScope, Transaction},
    },
    record::{Flags, Record, ReservationState},
    replica::format_throttle_field,
    request::{Action, Settle},
    reservation::digest,
};

/// A provider that answers 503 any later than this may have worked on the call first.
const MAX_REFUSAL_DELAY: Duration = Duration::from_secs(10);

impl RequestProcessor {
    pub(super) fn plan_job(&mut self, view: &LedgerView, batch: &mut PendingBatch, job: Job) {
        if let Job::Settle(SettleJob { settle, origin: SettleOrigin::Request(ticket), .. }) = &job
            && let Some(outcome) = self.try_defer_settlement(view, settle)
        {
            return self.outcomes.push((*ticket, outcome));
        }
        let transaction = &mut batch.settlements.transaction;
        let mut outcome = None;
        match &job {
            Job::Reserve(_) => unreachable!("reserves are planned with the grants"),
            Job::Status(scope, ticket) => return batch.statuses.push((*scope, *ticket)),
            Job::Throttle(..) | Job::SaveEstimates(..) | Job::DeleteLearnedField(_) => {
                return self.plan_save(view, batch, job);
            }
            Job::Settle(settle_job) => {
                let id = settle_job.settle.record_id;
                let is_unknown = !transaction.has_read(&id) && view.get_record(&id).is_none();
                // The replica may be behind, and a wrong guess would fail the other settlements.
                if is_unknown && !settle_job.was_looked_up && !view.is_offline() {
                    batch.lookups.transaction.read_record(id, None);
                    return batch.lookups.jobs.push(PlannedJob::Other(job, None));
                }
                let result = self.plan_settle(view, transaction, settle_job);
                match (settle_job.origin, result) {
                    (SettleOrigin::Request(ticket), result) => outcome = Some((ticket, result)),
                    (SettleOrigin::Deferred { .. }, result) => {
                        self.finish_deferred_settlement(&id, &result)
                    }
                }
            }
            Job::Withdraw(withdrawal) => self.plan_withdrawal(view, transaction, withdrawal),
            Job::Expire(id) => _ = self.read_current_record(view, transaction, *id),
            Job::Dequeue(id, model) if !view.has_peers || self.is_waiting(id, model) => return,
            Job::Dequeue(id, model) => {
                transaction.entry.operations.push(Operation::Dequeue(*id, model.clone()));
                if self.admission.has_waiters(model) {
                    transaction.notify(NotifyScope::Leader);
                }
            }
            Job::RequestWaiters if !view.has_peers => return,
            Job::RequestWaiters => {
                transaction.entry.operations.push(Operation::RequestWaiters);
                transaction.notify(NotifyScope::Invalidation);
            }
            Job::DeleteRecords(ids) => {
                let has_ended = |id: &&RecordId| {
                    view.get_record(id).is_some_and(|record| record.state != ReservationState::Open)
                };
                transaction.entry.deleted_ids.extend(
                    ids.iter().filter(has_ended).map(|id| serde_bytes::ByteArray::new(*id)),
                );
            }
            Job::DeleteCounter(key) => transaction.entry.idle_counters.push(key.clone()),
        }
        batch.settlements.jobs.push(PlannedJob::Other(job, outcome));
    }

    /// Reads a record, and first expires it if its lease has ended.
    pub(super) fn read_current_record(
        &self,
        view: &LedgerView,
        transaction: &mut Transaction,
        id: RecordId,
    ) -> Option<Record> {
        let mut record = transaction.read_record(id, view.get_record(&id))?;
        if record.is_overdue(self.now) {
            record = record.expire(self.now);
            transaction.write_record(id, &record, Cause::Expired);
        }
        Some(record)
    }

    fn plan_save(&mut self, view: &LedgerView, batch: &mut PendingBatch, job: Job) {
        let transaction = &mut batch.saves.transaction;
        let mut outcome = None;
        match &job {
            Job::Throttle(caller, throttle, ticket) => {
                // A later one may have arrived since this was queued.
                let throttle = self.admission.apply_throttle(caller, *throttle);
                let value = rmp_serde::to_vec(&throttle).expect("plain data encodes");
                transaction.write_learned_field(format_throttle_field(caller), Some(value));
                transaction.entry.operations.push(Operation::SetThrottle(caller.clone(), throttle));
                transaction.notify(NotifyScope::Invalidation);
                outcome = ticket
                    .map(|ticket| (ticket, Outcome::Throttled { is_shared: !view.is_offline() }));
            }
            Job::SaveEstimates(model, state) => {
                transaction.write_learned_field(model.to_string(), Some(state.clone()));
                transaction.entry.operations.push(Operation::SaveEstimates(model.clone()));
            }
            Job::DeleteLearnedField(field) => transaction.write_learned_field(field.clone(), None),
            _ => unreachable!("only these jobs change the learned hash"),
        }
        batch.saves.jobs.push(PlannedJob::Other(job, outcome));
    }

    fn plan_withdrawal(
        &mut self,
        view: &LedgerView,
        transaction: &mut Transaction,
        withdrawal: &Withdrawal,
    ) {
        let Withdrawal { id, owner, granted_by, cancelled } = *withdrawal;
        if let Some((ticket, _)) = cancelled {
            self.cancel_waiter(ticket);
        }
        if let Some(record) = transaction.read_record(id, view.get_record(&id))
            && record.state == ReservationState::Open
            && record.owner == owner
            && record.started_at <= granted_by
            && cancelled.is_none_or(|(_, size)| record.has_size(size))
        {
            transaction.write_record(id, &record, Cause::Withdrawn);
            transaction.notify(NotifyScope::Leader);
        }
    }

    fn plan_settle(
        &mut self,
        view: &LedgerView,
        transaction: &mut Transaction,
        job: &SettleJob,
    ) -> Outcome {
        let settle = &job.settle;
        let record = match self.find_record(view, transaction, job) {
            Ok(record) => record,
            Err(error) => return Outcome::Failed(error),
        };
        let lease = self.admission.get_settings().get_lease(&settle.reservation.call);
        let now = match job.origin {
            SettleOrigin::Request(_) => self.now,
            SettleOrigin::Deferred { acknowledged_at } => self.now.rewind_to(acknowledged_at),
        };
        let Some(next) = self.compute_transition(&record, settle, lease, now) else {
            return describe_settlement(settle.action, &record, lease);
        };
        let Settle { action, status, .. } = **settle;
        // A call's headers are recorded once, but a 429 may follow them.
        let is_first_report = !record.flags.contains(Flags::HAS_RESPONSE);
        let report = settle.report.filter(|report| match action {
            Action::Expire => false,
            Action::Renew => is_first_report,
            _ => is_first_report || report.is_rate_limited,
        });
        let prompt = settle.reservation.call.prompt;
        let cause = match action {
            Action::Expire => Cause::Expired,
            _ => Cause::Reported { action, report, provider_status: status, prompt },
        };
        transaction.write_record(settle.record_id, &next, cause);
        if settle.report.is_some_and(|report| report.is_rate_limited) {
            transaction.notify(NotifyScope::Invalidation);
        } else if action != Action::Renew && self.admission.has_waiters(&record.route.model) {
            transaction.notify(NotifyScope::Leader);
        }
        self.plan_other_models(view, transaction, settle, &next);
        describe_settlement(action, &next, lease)
    }

    /// The record that a reservation id names. A signed id reconstructs one that is missing, where that
    /// cannot charge a call twice.
    fn find_record(
        &self,
        view: &LedgerView,
        transaction: &mut Transaction,
        job: &SettleJob,
    ) -> Result<Record, Error> {
        let (id, reservation) = (job.settle.record_id, &job.settle.reservation);
        let spec = &reservation.call;
        let stored = self.read_current_record(view, transaction, id);
        let last_shared = match view.source {
            Source::Offline { snapshot } => snapshot.and_then(|records| records.get(&id)),
            Source::Shared { .. } => None,
        };
        // An earlier release may have signed no ids, or the team may have had another secret.
        if !self.secrets.has_signed(&job.settle)
            && !stored.as_ref().or(last_shared).is_some_and(|record| confirms_id(record, spec))
        {
            return Err(Error::not_found(
                "reservation_id is not one that quotapool gave out, or is no longer remembered",
            ));
        }
        if let Some(mut record) =
            stored.or_else(|| last_shared.filter(|record| record.state.is_settled()).cloned())
        {
            // A grant that its coordinator never received was made again there, in degraded mode.
            if reservation.granted_offline {
                record.flags.insert(Flags::MAY_ORIGINATE_OFFLINE);
            }
            return Ok(record);
        }
        let window = self.admission.get_settings().window;
        if let Source::Shared { generation, .. } = view.source
            && !generation.may_reconstruct(
                reservation.created_at,
                reservation.granted_offline,
                window,
                self.now.ledger,
            )
        {
            return Err(Error::not_found(
                "the reservation is no longer remembered: that lasts a window after it is settled, or an hour after it expires",
            ));
        }
        let fresh = self.build_record(view, spec, self.build_route(spec));
        let mut record = match last_shared {
            Some(shared) => Record {
                state: ReservationState::Open,
                ends_at: fresh.ends_at,
                usage_second: 0,
                owner: 0,
                ..shared.clone()
            },
            None => Record {
                created_at: reservation.created_at,
                started_at: reservation.created_at,
                ..fresh
            },
        };
        record.flags.set(Flags::MAY_ORIGINATE_OFFLINE, reservation.granted_offline);
        record.flags.set(Flags::RECONSTRUCTED, view.is_offline());
        transaction.write_record(id, &record, Cause::Restored);
        Ok(record)
    }

    /// Returns nothing if the action changes nothing. The first settlement stands.
    pub(super) fn compute_transition(
        &self,
        record: &Record,
        settle: &Settle,
        lease: Duration,
        now: Now,
    ) -> Option<Record> {
        let is_open = record.state == ReservationState::Open;
        let state = match settle.action {
            _ if record.state.is_settled() => return None,
            Action::Renew => {
                return is_open.then(|| record.clone().renew(now, lease, settle.report.is_some()));
            }
            Action::Expire => return is_open.then(|| record.clone().expire_early(now)),
            Action::Commit => ReservationState::Committed,
            Action::CommitRefused => ReservationState::Refused,
            Action::CommitOverloaded if now.ledger <= record.started_at + MAX_REFUSAL_DELAY => {
                ReservationState::Refused
            }
            Action::CommitOverloaded | Action::CommitInterrupted(_) | Action::CommitUnmeasured => {
                ReservationState::Unmeasured
            }
            Action::Cancel => ReservationState::Cancelled,
        };
        let spec = &settle.reservation.call;
        let mut charge = self.admission.compute_measured_charge(spec, settle.usage);
        let mut usage = settle.usage;
        if state != ReservationState::Committed {
            let run_time = if let Action::CommitInterrupted(run_time) = settle.action {
                Some(run_time)
            } else {
                None
            };
            charge = Charge {
                output: charge.output.max(self.admission.compute_output_bound(spec, run_time)),
                ..charge
            };
            usage = Usage {
                input: if usage.input > 0 { usage.input } else { spec.prompt.tokens },
                ..usage
            };
        }
        Some(record.clone().settle(now, state, charge, usage))
    }

    /// Records what other models used within a call, each as a committed call of its own.
    fn plan_other_models(
        &mut self,
        view: &LedgerView,
        transaction: &mut Transaction,
        settle: &Settle,
        outer: &Record,
    ) {
        let outer_spec = &settle.reservation.call;
        for (index, (model, usage)) in (0_u8..).zip(&settle.other_models) {
            let spec = ReservationSpec {
                policy: outer_spec.policy.clone(),
                priority: outer_spec.priority,
                is_uncapped: true,
                ..ReservationSpec::new(model.clone(), outer_spec.caller.clone(), usage.input, 0)
            };
            let id =
                digest(&[&settle.record_id, &to_millis(outer.created_at).to_le_bytes(), &[index]]);
            if self.admission.check_caller(&spec).is_err()
                || transaction.read_record(id, view.get_record(&id)).is_some()
            {
                continue;
            }
            let mut record = Record {
                started_at: outer.started_at,
                ..self.build_record(view, &spec, self.build_route(&spec))
            };
            record.flags.insert(Flags::MAY_ORIGINATE_OFFLINE);
            let charge = self.admission.compute_measured_charge(&spec, *usage);
            let record = record.settle(self.now, ReservationState::Committed, charge, *usage);
            let cause = Cause::Reported {
                action: Action::Commit,
                report: None,
                provider_status: settle.status,
                prompt: spec.prompt,
            };
            transaction.write_record(id, &record, cause);
        }
    }
}

/// Whether a record confirms what an unsigned reservation id states.
fn confirms_id(record: &Record, stated: &ReservationSpec) -> bool {
    record.has_size(stated.into())
        && record.input_tokens == stated.input_tokens
        && record.priority == stated.priority
        && (&record.route.model, &record.route.caller) == (&stated.model, &stated.caller)
}

/// The outcome of an action that left `record` as it is now.
pub(super) fn describe_settlement(action: Action, record: &Record, lease: Duration) -> Outcome {
    let fail =
        |problem| Outcome::Failed(Error::failed_precondition(format!("the reservation {problem}")));
    match (action, record.state) {
        (Action::Expire, _) => Outcome::Renewed { lease: Duration::ZERO },
        (Action::Renew, ReservationState::Open) => Outcome::Renewed { lease },
        (Action::Cancel, ReservationState::Cancelled) => Outcome::Cancelled,
        (_, ReservationState::Cancelled) => fail("was already cancelled"),
        (Action::Renew, ReservationState::Expired) => {
            fail("has expired and stays charged; a commit still corrects it")
        }
        (Action::Renew | Action::Cancel, _) => fail("was already committed"),
        _ => Outcome::Committed { charged_tokens: record.charge.sum_tokens() },
    }
}
