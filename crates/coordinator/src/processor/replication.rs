//! Applies a log entry to the admission controller. Every coordinator applies the same entries in the same
//! order, so each has the same queue and estimates, and any can take over as leader at once.

use quotapool_admission::{
    CoordinatorId, Name, RecordId, ReservationSpec, Settlement, SettlementKind, Time,
};

use super::{Job, RecentDispatch, RequestProcessor, job::Withdrawal};
use crate::{
    EndedCall, Event,
    clock::to_millis,
    ledger::log::{Cause, LogEntry, Operation},
    membership::{HEARTBEAT_TIMEOUT, Membership},
    record::{Flags, Record, ReservationState},
    replica::RecordTable,
    request::Action,
};

#[derive(Clone, Copy)]
pub(crate) struct EntryContext<'a> {
    pub applied_at: Time,
    /// They include this entry's changes.
    pub records: &'a RecordTable,
    /// Absent in degraded mode.
    pub membership: Option<&'a Membership>,
    /// No entry is missing from the counters, so the provider's counts can be compared with them.
    pub has_complete_counters: bool,
}

impl RequestProcessor {
    pub fn apply_entry(&mut self, entry: &LogEntry, context: EntryContext) {
        let counters = self.admission.get_counters_mut();
        entry.deltas.apply_to(counters, context.applied_at);
        entry.idle_counters.iter().for_each(|key| counters.drop_if_idle(key));
        self.admission.advance(context.applied_at);

        let is_from_peer = entry.writer != self.coordinator;
        // The pools that the entry changed, and whether it granted in each.
        let mut changed_pools = Vec::<(&Name, bool)>::new();
        for operation in &entry.operations {
            match operation {
                Operation::Change(id, record, cause) => {
                    self.apply_change(*id, record, cause, entry.writer, context);
                    let has_granted = cause.is_grant();
                    match changed_pools.iter_mut().find(|(model, _)| **model == record.route.model)
                    {
                        Some((_, any_granted)) => *any_granted |= has_granted,
                        None => changed_pools.push((&record.route.model, has_granted)),
                    }
                }
                Operation::FoundRecord(id, model) => {
                    self.admission.remove_granted_waiter(model, id);
                    self.resend_waiters_with_id(id);
                }
                // This coordinator's own waiters are enqueued and dequeued as it decides on them.
                Operation::Enqueue { id, spec, wait_time }
                    if is_from_peer
                        && context
                            .membership
                            .is_some_and(|members| members.is_present(entry.writer)) =>
                {
                    self.admission.enqueue_waiter(*id, spec, entry.writer, *wait_time);
                }
                Operation::Dequeue(id, model) if is_from_peer => {
                    self.admission.dequeue_waiter(model, id, entry.writer)
                }
                Operation::RequestWaiters if is_from_peer => self.resend_waiters(),
                Operation::SetThrottle(caller, throttle) => {
                    _ = self.admission.apply_throttle(caller, *throttle)
                }
                _ => {}
            }
        }
        if context.has_complete_counters {
            for (model, has_granted) in changed_pools {
                self.admission.sample_counters(model, has_granted);
            }
        }
    }

    fn apply_change(
        &mut self,
        id: RecordId,
        record: &Record,
        cause: &Cause,
        writer: CoordinatorId,
        context: EntryContext,
    ) {
        let is_own = writer == self.coordinator;
        match cause {
            Cause::Granted { spec, shadow_wait } => {
                self.admission.record_grant(id, spec, *shadow_wait);
                self.record_grant_rate(spec, writer, context);
                self.resend_waiters_with_id(&id);
            }
            Cause::Dispatched { spec, holder, is_aged } => {
                self.admission.record_dispatch(id, spec, *is_aged);
                self.record_grant_rate(spec, *holder, context);
                self.deliver_dispatch(id, record, *holder, context.applied_at);
            }
            Cause::Expired => {
                self.admission.record_expiry(&record.route.model);
                // In degraded mode, the call may well have been settled at another coordinator.
                if is_own && context.membership.is_some() {
                    self.report_ended_call(record, record.to_spec(), 0);
                }
            }
            Cause::Withdrawn => {
                self.record_settlement(record, &record.to_spec(), SettlementKind::Cancelled, false)
            }
            Cause::Reported { action, report, provider_status, prompt } => {
                let spec = ReservationSpec { prompt: *prompt, ..record.to_spec() };
                if let Some(report) = report {
                    let granted_at =
                        context.records.get_grant_time(&id).unwrap_or(record.started_at);
                    self.admission.record_response(
                        &spec,
                        granted_at,
                        report,
                        context.has_complete_counters,
                    );
                    self.needs_save |= report.is_rate_limited;
                    if let Some(events) =
                        self.events.as_mut().filter(|_| is_own && report.is_rate_limited)
                    {
                        let paused_for = self.admission.get_remaining_pause(&spec);
                        events
                            .push(Event::ProviderRefusal { model: spec.model.clone(), paused_for });
                    }
                }
                let kind = match record.state {
                    ReservationState::Open | ReservationState::Expired => return,
                    ReservationState::Committed => SettlementKind::Measured(record.usage),
                    ReservationState::Unmeasured => SettlementKind::Unmeasured,
                    ReservationState::Refused => SettlementKind::Refused,
                    ReservationState::Cancelled => SettlementKind::Cancelled,
                };
                self.record_settlement(record, &spec, kind, *action == Action::CommitOverloaded);
                if is_own {
                    self.report_ended_call(record, spec, *provider_status);
                }
            }
            // A partitioned peer's calls have looked like cross traffic, and the counters now include them.
            Cause::Restored
                if !is_own
                    && record.flags.contains(Flags::MAY_ORIGINATE_OFFLINE)
                    && record.created_at > self.connected_since
                    && record.state.is_settled() =>
            {
                self.admission.forget_cross_traffic(&record.route.model);
            }
            Cause::Repeated | Cause::Restored => {}
        }
    }

    fn record_settlement(
        &mut self,
        record: &Record,
        spec: &ReservationSpec,
        kind: SettlementKind,
        was_overloaded: bool,
    ) {
        let charge = if record.state.is_settled() { record.charge } else { Default::default() };
        let settlement = Settlement {
            kind,
            granted_at: record.started_at,
            wait_time: record.wait_time,
            charge,
            was_overloaded,
        };
        self.admission.record_settlement(spec, settlement);
    }

    fn record_grant_rate(
        &mut self,
        spec: &ReservationSpec,
        holder: CoordinatorId,
        context: EntryContext,
    ) {
        if context.membership.is_some() {
            let window = self.admission.get_settings().window;
            self.grant_rates.record_grant(
                context.applied_at,
                window,
                holder,
                self.admission.compute_pool_share(spec),
            );
        }
    }

    fn deliver_dispatch(
        &mut self,
        id: RecordId,
        record: &Record,
        holder: CoordinatorId,
        granted_at: Time,
    ) {
        if holder != self.coordinator {
            let is_old = |dispatch: &mut RecentDispatch| {
                dispatch.granted_at + 2 * HEARTBEAT_TIMEOUT < granted_at
            };
            while self.recent_dispatches.pop_front_if(is_old).is_some() {}
            self.recent_dispatches.push_back(RecentDispatch { id, holder, granted_at });
        } else if let Some(attempt) = self.waiters.remove_by_id(&id) {
            self.deliver_grant(attempt, record);
        } else {
            let withdrawal =
                Withdrawal { id, owner: holder, granted_by: Time::MAX, cancelled: None };
            self.pending.push_back(Job::Withdraw(withdrawal));
        }
        self.resend_waiters_with_id(&id);
    }

    /// Each such waiter then finds the record that the id now has.
    fn resend_waiters_with_id(&mut self, id: &RecordId) {
        while let Some(attempt) = self.waiters.remove_by_id(id) {
            self.pending.push_front(Job::Reserve(attempt));
        }
    }

    fn report_ended_call(&mut self, record: &Record, spec: ReservationSpec, provider_status: u32) {
        if let Some(events) = &mut self.events {
            events.push(Event::Ended(EndedCall {
                spec,
                state: record.state,
                ended_at: Time::from_millis(to_millis(self.now.to_wall_time(record.ends_at))),
                usage: record.get_usage(),
                charged_tokens: record.charge.sum_tokens(),
                wait_time: record.wait_time,
                run_time: record.ends_at.saturating_sub(record.started_at),
                provider_status,
            }));
        }
    }
}
