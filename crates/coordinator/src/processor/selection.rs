//! Picks the jobs of the next batch.

use foldhash::{HashMap, HashSet};
use quotapool_admission::{Name, RecordId};

use super::{Job, PendingBatch, RequestProcessor, attempt::Attempt};
use crate::{
    ledger::transaction::Destination, membership::Generation, record::Record, replica::RecordTable,
};

/// These keep a script call under a few milliseconds. Each pool and caller costs as much as several jobs.
pub(super) const MAX_JOB_COUNT: usize = 128;
const MAX_ROUTE_COUNT: usize = 32;

/// The values that the last reply's conflicts returned. They may be ahead of the replica.
pub(crate) type ObservedRecords = HashMap<RecordId, Option<Record>>;

pub(crate) fn get_latest_record<'a>(
    observed: &'a ObservedRecords,
    replicated: &'a RecordTable,
    id: &RecordId,
) -> Option<&'a Record> {
    observed.get(id).map_or_else(|| replicated.get(id), Option::as_ref)
}

/// The ledger that a batch is planned against.
pub(crate) struct LedgerView<'a> {
    pub records: &'a RecordTable,
    pub source: Source<'a>,
    pub has_peers: bool,
    /// This coordinator grants to waiters.
    pub may_dispatch: bool,
}

pub(crate) enum Source<'a> {
    Shared {
        generation: Generation,
        observed: &'a ObservedRecords,
    },
    /// The records are this coordinator's own. `snapshot` has the shared ones as they last were.
    Offline {
        snapshot: Option<&'a RecordTable>,
    },
}

impl LedgerView<'_> {
    pub(super) fn get_record(&self, id: &RecordId) -> Option<&Record> {
        match &self.source {
            Source::Shared { observed, .. } => get_latest_record(observed, self.records, id),
            Source::Offline { .. } => self.records.get(id),
        }
    }

    pub(super) fn is_offline(&self) -> bool {
        matches!(self.source, Source::Offline { .. })
    }
}

#[derive(Default)]
struct Selection {
    reserves: Vec<Attempt>,
    others: Vec<Job>,
    reserved_ids: HashSet<RecordId>,
    other_ids: HashSet<RecordId>,
    routes: Vec<(Name, Name)>,
    /// Jobs that each cost as much as a route.
    costly_job_count: usize,
}

impl Selection {
    fn is_full(&self) -> bool {
        self.reserves.len() + self.others.len() >= MAX_JOB_COUNT
            || self.routes.len() + self.costly_job_count >= MAX_ROUTE_COUNT
    }

    /// Returns a job that must wait for the next batch. Reserves are a transaction of their own, and two
    /// transactions of one request may not name the same record.
    fn try_add(&mut self, job: Job) -> Result<(), Job> {
        let (id, spec) = match &job {
            Job::Reserve(attempt) => (Some(attempt.get_id()), Some(attempt.get_spec())),
            Job::Settle(job) => (Some(job.settle.record_id), Some(&job.settle.reservation.call)),
            Job::Withdraw(withdrawal) => (Some(withdrawal.id), None),
            Job::Expire(id) => (Some(*id), None),
            _ => (None, None),
        };
        let (own_ids, conflicting_ids) = match job {
            Job::Reserve(_) => (&mut self.reserved_ids, &self.other_ids),
            _ => (&mut self.other_ids, &self.reserved_ids),
        };
        if id.is_some_and(|id| conflicting_ids.contains(&id)) {
            return Err(job);
        }
        own_ids.extend(id);
        if let Some(spec) = spec
            && !self
                .routes
                .iter()
                .any(|(model, caller)| *caller == spec.caller && *model == spec.model)
        {
            self.routes.push((spec.model.clone(), spec.caller.clone()));
        }
        self.costly_job_count +=
            usize::from(matches!(job, Job::DeleteCounter(_) | Job::SaveEstimates(..)));
        match job {
            Job::Reserve(attempt) => self.reserves.push(attempt),
            other => self.others.push(other),
        }
        Ok(())
    }
}

impl RequestProcessor {
    /// Plans the next batch. It is empty only if no job is left.
    pub fn plan_batch(&mut self, view: &LedgerView) -> PendingBatch {
        let now = self.now.to_stored_time();
        let mut batch = PendingBatch::new(Destination {
            writer: self.coordinator,
            now,
            is_offline: view.is_offline(),
        });
        loop {
            let selection = self.select_jobs();
            for job in selection.others {
                self.plan_job(view, &mut batch, job);
            }
            self.plan_grants(view, &mut batch, selection.reserves);
            if !batch.is_empty() || !self.has_jobs() {
                batch
                    .list_transactions()
                    .for_each(|transaction| transaction.entry.deltas.remove_zeros());
                return batch;
            }
        }
    }

    /// Resent waiters take at most half of a batch while other jobs are pending, so they delay none for long.
    fn select_jobs(&mut self) -> Selection {
        let mut selection = Selection::default();
        let share = if self.pending.is_empty() { 1 } else { 2 };
        while selection.reserves.len() < MAX_JOB_COUNT / share
            && selection.routes.len() < MAX_ROUTE_COUNT / share
            && let Some(attempt) = self.waiters.pop_resend()
        {
            if let Err(job) = selection.try_add(Job::Reserve(attempt)) {
                self.pending.push_front(job);
            }
        }
        while !selection.is_full()
            && let Some(job) = self.pending.pop_front()
        {
            if let Err(job) = selection.try_add(job) {
                self.pending.push_front(job);
                break;
            }
        }
        selection
    }
}
