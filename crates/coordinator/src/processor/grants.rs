//! Plans the transaction that grants: the leader's dispatches, and then new reserves.

use std::sync::Arc;

use quotapool_admission::{AdmissionError, AdmissionLimits, Amounts, Dispatch, ReservationSpec};

use super::{
    LedgerView, PendingBatch, RequestProcessor,
    attempt::{Attempt, Stage},
    job::{PlannedJob, ReserveResult},
    selection::MAX_JOB_COUNT,
};
use crate::{
    Outcome,
    ledger::{
        log::{Cause, Operation},
        transaction::NotifyScope,
    },
    record::{Flags, Record, ReservationState, Route},
};

const MAX_DISPATCH_COUNT: usize = MAX_JOB_COUNT / 2;
/// After so many, a call that keeps losing its capacity to other coordinators is treated as having none.
const MAX_LIMIT_FAILURES: u8 = 2;
/// In degraded mode each coordinator goes by what it last read, so peers are woken after this much of a pool.
const MAX_UNANNOUNCED_FRACTION: f64 = 0.01;

/// What the reserves of one pool, caller, key, priority and kind have in common within a batch.
struct ReserveGroup {
    example: ReservationSpec,
    route: Arc<Route>,
    admission: Result<(), AdmissionError>,
    limits: Option<AdmissionLimits>,
}

impl ReserveGroup {
    fn includes(&self, spec: &ReservationSpec) -> bool {
        let example = &self.example;
        example.caller == spec.caller
            && example.model == spec.model
            && example.key == spec.key
            && example.priority == spec.priority
            && example.is_background == spec.is_background
            && example.has_separate_limit == spec.has_separate_limit
            && example.policy == spec.policy
    }
}

impl RequestProcessor {
    pub(super) fn plan_grants(
        &mut self,
        view: &LedgerView,
        batch: &mut PendingBatch,
        reserves: Vec<Attempt>,
    ) {
        while view.may_dispatch
            && batch.grants.jobs.len() < MAX_DISPATCH_COUNT
            && let Some(dispatch) = self.admission.dispatch_next()
        {
            self.plan_dispatch(view, batch, dispatch);
        }
        let mut groups = Vec::new();
        for mut attempt in reserves {
            match self.plan_reserve(view, batch, &mut groups, &mut attempt) {
                Ok(result) => batch.grants.jobs.push(PlannedJob::Reserve(attempt, result)),
                Err(error) => match attempt.describe_error(error) {
                    Some(error) => self.finish_attempt(attempt, Outcome::Failed(error)),
                    None => self.deny_attempt(attempt, None),
                },
            }
        }
    }

    pub(super) fn build_route(&self, spec: &ReservationSpec) -> Arc<Route> {
        Route::new(&spec.model, &spec.caller, self.admission.list_counter_keys(spec))
    }

    /// An open record that is granted now.
    pub(super) fn build_record(
        &self,
        view: &LedgerView,
        spec: &ReservationSpec,
        route: Arc<Route>,
    ) -> Record {
        let lease = self.admission.get_settings().get_lease(spec);
        let mut record = Record::new(spec, route, self.now.to_stored_time(), lease);
        record.flags.set(Flags::CAP_IS_NONREFUNDABLE, self.admission.is_cap_nonrefundable(spec));
        record.flags.set(Flags::MAY_ORIGINATE_OFFLINE, view.is_offline());
        if let output_bound @ 1.. = self.admission.compute_output_bound(spec, None) {
            record.charge.output = output_bound;
        }
        record
    }

    fn plan_dispatch(&mut self, view: &LedgerView, batch: &mut PendingBatch, dispatch: Dispatch) {
        let Dispatch { id, call: spec, holder, is_aged, wait_time, limits } = dispatch;
        let model = spec.model.clone();
        let is_being_settled = batch.settlements.transaction.has_read(&id);
        if is_being_settled
            || view.get_record(&id).is_none() && !self.try_fit(batch, &spec, &limits)
        {
            return self.admission.rollback_dispatch(&model, &id);
        }
        let transaction = &mut batch.grants.transaction;
        if transaction.read_record(id, view.get_record(&id)).is_some() {
            transaction.entry.operations.push(Operation::FoundRecord(id, model.clone()));
        } else {
            let record = Record {
                owner: holder,
                wait_time,
                ..self.build_record(view, &spec, self.build_route(&spec))
            };
            self.apply_tentative_grant(&record);
            transaction.notify(self.count_unannounced(view, &spec));
            transaction.write_record(id, &record, Cause::Dispatched { spec, holder, is_aged });
        }
        batch.grants.jobs.push(PlannedJob::Dispatch(id, model));
    }

    fn plan_reserve(
        &mut self,
        view: &LedgerView,
        batch: &mut PendingBatch,
        groups: &mut Vec<ReserveGroup>,
        attempt: &mut Attempt,
    ) -> Result<ReserveResult, AdmissionError> {
        let group = self.find_group(groups, attempt.get_spec());
        group.admission?;
        let wait_time = attempt.get_wait_time(self.now.local);
        self.admission.estimate_call(&mut attempt.reserve.reservation.call, wait_time);
        let (id, spec) = (attempt.get_id(), attempt.get_spec());
        self.admission.check_size(spec)?;
        if let Some(record) = self.read_current_record(view, &mut batch.grants.transaction, id) {
            return Ok(self.plan_repeat(batch, attempt, record));
        }

        let exact_limits;
        let limits = match attempt.stage {
            Stage::First => {
                batch.grants.transaction.checks_invalidation = !self.skips_invalidation_check;
                Some(&*group.limits.get_or_insert_with(|| self.admission.compute_limits(spec)))
            }
            Stage::Retried(_) => {
                exact_limits = self.admission.compute_exact_limits(spec);
                Some(&exact_limits)
            }
            Stage::Queued => None,
        };
        let limits = limits.filter(|limits| {
            !limits.must_queue && attempt.limit_failure_count < MAX_LIMIT_FAILURES
        });
        if !limits.is_some_and(|limits| self.try_fit(batch, spec, limits)) {
            return Ok(self.plan_enqueue(view, batch, attempt));
        }
        let record = Record {
            owner: self.coordinator,
            wait_time,
            ..self.build_record(view, spec, group.route.clone())
        };
        let shadow_wait = self.admission.compute_shadow_wait(&id, spec);
        if self.admission.get_settings().find_pool(&spec.model).is_some_and(|pool| pool.is_shadow) {
            self.apply_tentative_grant(&record);
        }
        let transaction = &mut batch.grants.transaction;
        transaction.notify(self.count_unannounced(view, spec));
        transaction.write_record(id, &record, Cause::Granted { spec: spec.clone(), shadow_wait });
        Ok(ReserveResult::Granted(record))
    }

    fn find_group<'a>(
        &mut self,
        groups: &'a mut Vec<ReserveGroup>,
        spec: &ReservationSpec,
    ) -> &'a mut ReserveGroup {
        let index = groups.iter().position(|group| group.includes(spec)).unwrap_or_else(|| {
            let admission = self.admission.check_caller(spec);
            groups.push(ReserveGroup {
                example: spec.clone(),
                route: self.build_route(spec),
                admission,
                limits: None,
            });
            groups.len() - 1
        });
        &mut groups[index]
    }

    fn plan_repeat(
        &self,
        batch: &mut PendingBatch,
        attempt: &Attempt,
        record: Record,
    ) -> ReserveResult {
        let (id, spec) = (attempt.get_id(), attempt.get_spec());
        let transaction = &mut batch.grants.transaction;
        transaction.entry.operations.push(Operation::FoundRecord(id, spec.model.clone()));
        if record.state != ReservationState::Open || !record.has_size(spec.into()) {
            return ReserveResult::Mismatch(record);
        }
        let record = record.repeat_grant(self.now, self.admission.get_settings().get_lease(spec));
        transaction.write_record(id, &record, Cause::Repeated);
        ReserveResult::Granted(record)
    }

    fn plan_enqueue(
        &self,
        view: &LedgerView,
        batch: &mut PendingBatch,
        attempt: &Attempt,
    ) -> ReserveResult {
        let was_enqueued = attempt.may_wait(self.now.local);
        if was_enqueued && view.has_peers {
            let (spec, transaction) = (attempt.get_spec(), &mut batch.grants.transaction);
            let wait_time = attempt.get_wait_time(self.now.local);
            transaction.entry.operations.push(Operation::Enqueue {
                id: attempt.get_id(),
                spec: spec.clone(),
                wait_time,
            });
            // The peers must learn of a priority's first waiter before they let another call pass it.
            let is_first = self.admission.would_be_first_waiter(spec);
            transaction.notify(if is_first {
                NotifyScope::Invalidation
            } else {
                NotifyScope::Leader
            });
        }
        ReserveResult::NoCapacity { was_enqueued }
    }

    /// Checks a grant against the replica and the batch so far. If it fits, the ledger will check it too.
    fn try_fit(
        &self,
        batch: &mut PendingBatch,
        spec: &ReservationSpec,
        limits: &AdmissionLimits,
    ) -> bool {
        let (settlements, grants) = (&batch.settlements.transaction, &mut batch.grants.transaction);
        let required = self.admission.get_required_capacity(spec);
        grants.limits.try_add_grant(&limits.checks, required, |key| {
            let (amounts, mut in_flight) = self.admission.get_counters().get_stored_totals(key);
            let (settled_amounts, settled_in_flight) = settlements.entry.deltas.get_totals(key);
            in_flight += settled_in_flight;
            [(amounts + settled_amounts, in_flight), grants.entry.deltas.get_totals(key)]
        })
    }

    /// Lets the next admission decision of this batch see a grant that the ledger has yet to make.
    fn apply_tentative_grant(&mut self, record: &Record) {
        for charge in record.list_charges() {
            let amounts = charge
                .buckets
                .iter()
                .flatten()
                .fold(Amounts::default(), |sum, bucket| sum + bucket.1);
            self.admission.get_counters_mut().apply_tentative_grant(
                charge.key,
                amounts,
                charge.in_flight,
            );
        }
    }

    fn count_unannounced(&mut self, view: &LedgerView, spec: &ReservationSpec) -> NotifyScope {
        if view.has_peers {
            self.unannounced_fraction += self.admission.compute_pool_share(spec);
        }
        if self.unannounced_fraction < MAX_UNANNOUNCED_FRACTION {
            return NotifyScope::Nobody;
        }
        self.unannounced_fraction = 0.0;
        NotifyScope::Everyone
    }
}
