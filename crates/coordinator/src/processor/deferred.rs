//! Settlements at a coordinator that has yet to reach Redis, and so cannot verify the ids of its peers.
//!
//! Rejecting them would lose their usage, and UNAVAILABLE would make a client leave the only coordinator that
//! it may have. So they are acknowledged, and verified once Redis answers. They change nothing until then.

use std::{collections::BTreeMap, time::Duration};

use quotapool_admission::RecordId;

use super::{
    Job, LedgerView, RequestProcessor, Source,
    job::{SettleJob, SettleOrigin},
    settlements::describe_settlement,
};
use crate::{Error, ErrorKind, Outcome, UnsavedUsage, record::Record, request::Settle};

const MAX_DEFERRED_COUNT: usize = 200_000;
/// The granter may restore its record only after this coordinator has connected. There is one attempt for each
/// maintenance interval.
const MAX_ATTEMPT_COUNT: u8 = 24;

pub(super) struct DeferredSettlement {
    settle: Box<Settle>,
    /// The record as the caller was told that it ended.
    record: Record,
    acknowledged_at: Duration,
    attempt_count: u8,
}

pub(super) type DeferredSettlements = BTreeMap<RecordId, DeferredSettlement>;

impl RequestProcessor {
    pub fn queue_deferred_settlements(&mut self) {
        let count_before = self.deferred_settlements.len();
        self.deferred_settlements.retain(|_, deferred| deferred.attempt_count < MAX_ATTEMPT_COUNT);
        if let count @ 1.. = count_before - self.deferred_settlements.len() {
            tracing::warn!(
                count,
                "settlements from an outage were dropped, since no coordinator has their reservations"
            );
        }
        for deferred in self.deferred_settlements.values_mut() {
            deferred.attempt_count += 1;
            self.pending.push_back(Job::Settle(SettleJob {
                settle: deferred.settle.clone(),
                origin: SettleOrigin::Deferred { acknowledged_at: deferred.acknowledged_at },
                was_looked_up: false,
            }));
        }
    }

    pub fn add_deferred_usage(&self, total: &mut UnsavedUsage) {
        for usage in
            self.deferred_settlements.values().filter_map(|deferred| deferred.record.get_usage())
        {
            total.add_call(usage);
        }
    }

    /// Returns the outcome if the settlement cannot be verified yet, or if an earlier one for its id is deferred.
    pub(super) fn try_defer_settlement(
        &mut self,
        view: &LedgerView,
        settle: &Settle,
    ) -> Option<Outcome> {
        let (id, spec) = (settle.record_id, &settle.reservation.call);
        let get_lease = || self.admission.get_settings().get_lease(spec);
        if let Some(earlier) = self.deferred_settlements.get(&id) {
            return Some(describe_settlement(settle.action, &earlier.record, get_lease()));
        }
        let has_never_connected = matches!(view.source, Source::Offline { snapshot: None });
        if !has_never_connected || view.get_record(&id).is_some() || self.secrets.has_signed(settle)
        {
            return None;
        } else if self.deferred_settlements.len() >= MAX_DEFERRED_COUNT {
            return Some(Outcome::Failed(Error::resource_exhausted(format!(
                "{MAX_DEFERRED_COUNT} settlements already wait for this coordinator to reach Redis"
            ))));
        }
        let mut open = self.build_record(view, spec, self.build_route(spec));
        open.started_at = settle.reservation.created_at;
        let record = self.compute_transition(&open, settle, get_lease(), self.now).unwrap_or(open);
        let outcome = describe_settlement(settle.action, &record, get_lease());
        if record.state.is_settled() {
            // The provider's response will be out of date by the time that it is applied.
            let settle = Box::new(Settle { report: None, ..settle.clone() });
            let deferred = DeferredSettlement {
                settle,
                record,
                acknowledged_at: self.now.local,
                attempt_count: 0,
            };
            self.deferred_settlements.insert(id, deferred);
        }
        Some(outcome)
    }

    /// Once it has been planned against a record, it is repeated like any job until its transaction is applied.
    pub(super) fn finish_deferred_settlement(&mut self, id: &RecordId, outcome: &Outcome) {
        if !matches!(outcome, Outcome::Failed(error) if error.kind == ErrorKind::NotFound) {
            self.deferred_settlements.remove(id);
        }
    }
}
