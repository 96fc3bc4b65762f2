//! Work that awaits the ledger, and a batch of it in flight.

use std::time::Duration;

use quotapool_admission::{CoordinatorId, CounterKey, Name, RecordId, Throttle, Time};

use super::attempt::Attempt;
use crate::{
    Outcome, StatusScope,
    ledger::transaction::{Destination, Transaction},
    record::{DeclaredSize, Record},
    request::Settle,
};

/// Names a request to a team until its outcome is taken. Each is higher than any before it.
pub type Ticket = u64;

pub(crate) enum Job {
    Reserve(Attempt),
    Settle(SettleJob),
    Withdraw(Withdrawal),
    Dequeue(RecordId, Name),
    RequestWaiters,
    Status(StatusScope, Ticket),
    Throttle(Name, Throttle, Option<Ticket>),
    SaveEstimates(Name, Vec<u8>),
    // Only the leader has these.
    Expire(RecordId),
    DeleteRecords(Vec<RecordId>),
    DeleteCounter(CounterKey),
    DeleteLearnedField(String),
}

pub(crate) struct SettleJob {
    pub settle: Box<Settle>,
    pub origin: SettleOrigin,
    /// The ledger has been asked for its record, which the replica lacked.
    pub was_looked_up: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum SettleOrigin {
    Request(Ticket),
    /// It was acknowledged at this local time, before its id could be verified.
    Deferred {
        acknowledged_at: Duration,
    },
}

/// Refunds a grant that nobody received.
pub(crate) struct Withdrawal {
    pub id: RecordId,
    pub owner: CoordinatorId,
    pub granted_by: Time,
    /// The reserve that was cancelled, and its size. A grant of another size is another caller's.
    pub cancelled: Option<(Ticket, DeclaredSize)>,
}

pub(crate) enum ReserveResult {
    Granted(Record),
    /// The id has a reservation that has ended, or that has another size.
    Mismatch(Record),
    NoCapacity {
        was_enqueued: bool,
    },
}

/// A job, with what follows if its transaction is applied.
pub(crate) enum PlannedJob {
    Reserve(Attempt, ReserveResult),
    /// The leader's grant to a waiter. The log entry delivers it.
    Dispatch(RecordId, Name),
    Other(Job, Option<(Ticket, Outcome)>),
}

pub(crate) struct BatchPart {
    pub transaction: Transaction,
    pub jobs: Vec<PlannedJob>,
}

/// The transactions of one request. They succeed or fail separately, so a full pool never rejects a commit.
pub(crate) struct PendingBatch {
    pub lookups: BatchPart,
    pub settlements: BatchPart,
    pub grants: BatchPart,
    pub saves: BatchPart,
    pub statuses: Vec<(StatusScope, Ticket)>,
}

impl PendingBatch {
    pub fn new(destination: Destination) -> Self {
        let build_part =
            || BatchPart { transaction: Transaction::new(destination), jobs: Vec::new() };
        Self {
            lookups: build_part(),
            settlements: build_part(),
            grants: build_part(),
            saves: build_part(),
            statuses: Vec::new(),
        }
    }

    pub fn is_empty(&self) -> bool {
        let parts = [&self.lookups, &self.settlements, &self.grants, &self.saves];
        self.statuses.is_empty() && parts.iter().all(|part| part.jobs.is_empty())
    }

    /// In the order that the ledger applies them.
    pub fn list_transactions(&mut self) -> impl Iterator<Item = &mut Transaction> {
        let parts = [&mut self.lookups, &mut self.settlements, &mut self.grants, &mut self.saves];
        parts.into_iter().filter(|part| !part.jobs.is_empty()).map(|part| &mut part.transaction)
    }
}
