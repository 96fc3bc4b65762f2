//! Frees memory on a Redis that is full. It refuses ordinary requests, and the team's ended records may be what fills it.

use std::time::Duration;

use super::{
    TeamStateMachine, degraded::DEGRADED_RETRY_INTERVAL, session::Payload,
    transmit::MAX_DELETIONS_PER_BATCH,
};
use crate::{
    clock::Now,
    ledger::{reply::Reply, transaction::Transaction},
};

impl TeamStateMachine {
    pub(super) fn plan_cleanup(&mut self, now: Now) -> Option<Payload> {
        let mut transaction = self.start_transaction(now);
        let generation = self.participant.get_membership().generation;
        let records = &mut self.journal.get_snapshot_mut()?.records;
        while transaction.entry.deleted_ids.len() < MAX_DELETIONS_PER_BATCH
            && let Some(id) =
                records.pop_deletable(now.ledger, |record| generation.compute_deletion_time(record))
        {
            transaction.read_record(id, records.get(&id));
            transaction.entry.deleted_ids.push(id.into());
        }
        (!transaction.is_read_only()).then(|| Payload::Cleanup(transaction.into()))
    }

    /// Drops the records that were deleted or have changed, and keeps the rest for another try.
    pub(super) fn finish_cleanup(
        &mut self,
        now: Duration,
        transaction: Transaction,
        batch: u64,
        reply: Option<&Reply>,
    ) {
        let receipt = reply.and_then(Reply::get_receipt).filter(|receipt| receipt.batch == batch);
        if receipt.is_none() {
            self.session.require_probe(now + DEGRADED_RETRY_INTERVAL);
        }
        self.session.schedule_heartbeat(Duration::ZERO);
        let Some(snapshot) = self.journal.get_snapshot_mut() else { return };
        let conflict = reply.and_then(|reply| reply.conflicts.first());
        let stored = Vec::from_iter(
            conflict.into_iter().flat_map(|values| transaction.decode_conflict(values)),
        );
        for id in &transaction.entry.deleted_ids {
            let Some(record) = snapshot.records.remove(id) else { continue };
            if receipt.is_none() || stored.contains(&(**id, Some(record.clone()))) {
                snapshot.records.insert(**id, record);
            }
        }
    }
}
