//! A team's requests to the shared store: their numbers, their timing, and what became of a lost one.
//!
//! One request is in flight at a time. After a failure the next is a probe, which carries no transaction.
//! Its batch number fences off the failed request, and its reply has the receipt of that request if it was applied.

use std::time::Duration;

use quotapool_admission::Time;

use crate::{
    ledger::{
        StoreError, StoreErrorKind,
        call::Scan,
        reply::{Receipt, Reply, TransactionResult},
        transaction::Transaction,
    },
    processor::PendingBatch,
    recovery::RestoreItem,
};

/// What a request does besides keeping the membership and the replica up to date.
pub(super) enum Payload {
    Empty,
    Probe,
    Jobs(Box<PendingBatch>),
    Merges(Box<Transaction>, Vec<RestoreItem>),
    /// Deletions on a server that is out of memory.
    Cleanup(Box<Transaction>),
}

impl Payload {
    pub fn list_transactions(&mut self) -> Vec<&mut Transaction> {
        match self {
            Self::Empty | Self::Probe => Vec::new(),
            Self::Jobs(batch) => batch.list_transactions().collect(),
            Self::Merges(transaction, _) | Self::Cleanup(transaction) => vec![transaction],
        }
    }
}

pub(super) struct PendingCall {
    pub batch: u64,
    pub sent_at: Duration,
    pub payload: Payload,
    /// Its last transaction updates the membership.
    pub has_proposal: bool,
    pub scan: Option<Scan>,
}

impl PendingCall {
    /// Gives each transaction its result, if `reply` has this call's receipt.
    pub fn apply_receipt(&mut self, reply: &Reply) -> Option<Receipt> {
        let receipt = reply.get_receipt().filter(|receipt| receipt.batch == self.batch)?;
        for (transaction, result) in
            self.payload.list_transactions().into_iter().zip(&receipt.results)
        {
            transaction.result = Some(*result);
        }
        Some(receipt)
    }

    pub fn has_applied_proposal(&self, receipt: &Receipt) -> bool {
        self.has_proposal && receipt.results.last() == Some(&TransactionResult::Applied)
    }
}

struct Failure {
    error: StoreError,
    /// When the first of the failed requests in a row was sent.
    began_at: Duration,
    needs_probe: bool,
}

#[derive(Default)]
pub(super) struct StoreSession {
    last_batch: u64,
    acknowledged_batch: u64,
    /// The ledger's time at the last reply.
    last_contact: Time,
    in_flight: Option<PendingCall>,
    /// A request that failed, and may have been applied.
    in_doubt: Option<PendingCall>,
    failure: Option<Failure>,
    /// No request is sent before this time.
    retry_at: Duration,
    /// A request is sent at this time even if it has nothing to do.
    heartbeat_at: Duration,
}

impl StoreSession {
    pub fn get_acknowledged_batch(&self) -> u64 {
        self.acknowledged_batch
    }

    pub fn get_last_contact(&self) -> Time {
        self.last_contact
    }

    pub fn get_error(&self) -> Option<&StoreError> {
        self.failure.as_ref().map(|failure| &failure.error)
    }

    pub fn needs_probe(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.needs_probe)
    }

    pub fn is_heartbeat_due(&self, now: Duration) -> bool {
        now >= self.heartbeat_at
    }

    /// When a request for work that falls due at `due_at` may be sent. It is absent while one is in flight.
    pub fn get_send_time(&self, due_at: Duration) -> Option<Duration> {
        self.in_flight.is_none().then(|| due_at.min(self.heartbeat_at).max(self.retry_at))
    }

    /// Moves the next heartbeat forward to `time`.
    pub fn schedule_heartbeat(&mut self, time: Duration) {
        self.heartbeat_at = self.heartbeat_at.min(time);
    }

    pub fn clear_backoff(&mut self) {
        self.retry_at = Duration::ZERO;
    }

    /// Returns the request's batch number.
    pub fn begin_call(
        &mut self,
        now: Duration,
        payload: Payload,
        has_proposal: bool,
        scan: Option<Scan>,
    ) -> u64 {
        self.last_batch += 1;
        self.heartbeat_at = Duration::MAX;
        self.in_flight =
            Some(PendingCall { batch: self.last_batch, sent_at: now, payload, has_proposal, scan });
        self.last_batch
    }

    pub fn take_in_flight(&mut self) -> PendingCall {
        self.in_flight.take().expect("a request was in flight")
    }

    pub fn has_jobs_in_doubt(&self) -> bool {
        self.in_doubt.as_ref().is_some_and(|call| matches!(call.payload, Payload::Jobs(_)))
    }

    /// Backs off after a cleanup that failed, and has the next request find out what is wrong now.
    pub fn require_probe(&mut self, retry_at: Duration) {
        self.retry_at = retry_at;
        if let Some(failure) = &mut self.failure {
            failure.error.kind = StoreErrorKind::Other;
        }
    }

    /// Takes the request in doubt if it has callers' jobs, which cannot wait for Redis.
    pub fn take_jobs_in_doubt(&mut self) -> Option<PendingCall> {
        self.in_doubt.take_if(|call| matches!(call.payload, Payload::Jobs(_)))
    }

    /// Returns when the failures in a row began, unless this is the first.
    pub fn record_failure(
        &mut self,
        call: PendingCall,
        error: StoreError,
        retry_at: Duration,
    ) -> Option<Duration> {
        let failing_since = self.failure.as_ref().map(|failure| failure.began_at);
        self.failure = Some(Failure {
            error,
            began_at: failing_since.unwrap_or(call.sent_at),
            needs_probe: true,
        });
        if !matches!(call.payload, Payload::Probe) {
            self.in_doubt = Some(call);
        }
        self.retry_at = retry_at;
        self.heartbeat_at = Duration::ZERO;
        failing_since
    }

    /// Returns the request that the reply gives the results of: for a probe, the one in doubt.
    pub fn record_reply(&mut self, call: PendingCall, reply: &Reply) -> PendingCall {
        self.acknowledged_batch = reply.acknowledged;
        self.last_contact = reply.now;
        let Payload::Probe = call.payload else {
            self.failure = None;
            return call;
        };
        // The failure may be one that only transactions cause, so it ends with the next request.
        if let Some(failure) = &mut self.failure {
            failure.needs_probe = false;
            self.heartbeat_at = Duration::ZERO;
        }
        self.in_doubt.take().map_or(call, |failed| PendingCall { scan: None, ..failed })
    }
}
