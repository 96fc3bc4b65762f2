//! Operations that await a result, kept whole so that they can be sent to another coordinator.
//! Every one is safe to repeat.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use prost::{Message, bytes::Bytes};
use quotapool_proto::{
    CancelRequest, HangUp, Operation, ReserveResponse, operation::Kind,
    operation_result::Kind as Answer, reserve_response::Outcome,
};
use tokio::sync::oneshot;

use crate::{Code, Error, SettlementCounts, settlements::PendingSettlement};

/// An answer, and when it arrived.
pub(crate) type Reply = Result<(Answer, Instant), Error>;

/// The client's own tags start at 1.
const UNTRACKED: u64 = 0;
/// A coordinator takes a commit for an hour after its reservation expires, and a lease may be as long.
const MAX_SETTLEMENT_AGE: Duration = Duration::from_hours(2);
const MAX_PENDING_SETTLEMENTS: u64 = 100_000;

pub(crate) struct EncodedOperation {
    tag: u64,
    pub bytes: Bytes,
    /// Absent unless it is a reserve.
    pub reserve: Option<ReserveOptions>,
}

#[derive(Clone, Copy)]
pub(crate) struct ReserveOptions {
    max_wait: Option<Duration>,
    /// The request id is ours, so no other attempt can be holding its grant.
    pub has_own_id: bool,
}

impl EncodedOperation {
    /// Gives a reserve a request id if it has none, so that it is safe to repeat.
    pub fn new(mut operation: Operation) -> Self {
        let mut reserve = None;
        if let Some(Kind::Reserve(request)) = &mut operation.kind {
            let max_wait = request.max_wait.and_then(|wait| wait.try_into().ok());
            reserve = Some(ReserveOptions { max_wait, has_own_id: request.request_id.is_none() });
            request.request_id.get_or_insert_with(|| {
                uuid::Uuid::new_v4().simple().encode_lower(&mut uuid::Uuid::encode_buffer()).into()
            });
        }
        Self { tag: operation.tag, bytes: operation.encode_to_vec().into(), reserve }
    }

    /// A reserve that is sent again states how long it has waited, and keeps its deadline.
    fn encode_resend(&self, waited: Duration) -> Bytes {
        let Some(ReserveOptions { max_wait, .. }) = self.reserve else { return self.bytes.clone() };
        let mut operation = Operation::decode(self.bytes.clone()).expect("it was encoded here");
        if let Some(Kind::Reserve(request)) = &mut operation.kind {
            // A retried call has waited through its earlier attempts too.
            let earlier =
                request.waited.and_then(|wait| wait.try_into().ok()).unwrap_or(Duration::ZERO);
            request.waited = (earlier + waited).try_into().ok();
            request.max_wait =
                max_wait.and_then(|wait| wait.saturating_sub(waited).try_into().ok());
        }
        operation.encode_to_vec().into()
    }
}

struct Entry {
    operation: EncodedOperation,
    began: Instant,
    /// How many coordinators in a row have failed it, and since when.
    failures: Option<(usize, Instant)>,
    reply: oneshot::Sender<Reply>,
    settlement: Option<PendingSettlement>,
}

/// A settlement whose caller has been told that no coordinator is available.
struct Retry {
    operation: EncodedOperation,
    began: Instant,
    _pending: PendingSettlement,
}

#[derive(Default)]
pub(crate) struct Unanswered {
    entries: BTreeMap<u64, Entry>,
    retries: BTreeMap<u64, Retry>,
    settlements: Arc<SettlementCounts>,
    /// From the first to the latest failure since any coordinator answered.
    outage: Option<(Instant, Instant)>,
    /// What has yet to be written to the current stream.
    pub outbox: Vec<Bytes>,
}

impl Unanswered {
    pub fn new(settlements: Arc<SettlementCounts>) -> Self {
        Self { settlements, ..Self::default() }
    }

    pub fn add(
        &mut self,
        operation: EncodedOperation,
        reply: oneshot::Sender<Reply>,
        settlement: Option<PendingSettlement>,
    ) {
        self.outbox.push(operation.bytes.clone());
        let entry = Entry { operation, began: Instant::now(), failures: None, reply, settlement };
        self.entries.insert(entry.operation.tag, entry);
    }

    pub fn hang_up(&mut self, tag: u64) {
        if self.entries.contains_key(&tag) {
            self.send_untracked(tag, Kind::HangUp(HangUp {}));
        }
    }

    pub fn answer(&mut self, tag: u64, answer: Answer, now: Instant) {
        self.outage = None;
        let entry = self.entries.remove(&tag);
        let is_unobserved = match &entry {
            Some(entry) => entry.settlement.is_some() && entry.reply.is_closed(),
            None => self.retries.remove(&tag).is_some(),
        };
        // FAILED_PRECONDITION means that an earlier settlement stands.
        if let Answer::Failure(failure) = &answer
            && is_unobserved
            && Code::from(failure.code) != Code::FailedPrecondition
        {
            self.settlements.add_dropped(1, &failure.message);
        }
        let Some(entry) = entry else { return };
        let reply = match answer {
            Answer::Failure(failure) => {
                Err(Error::Rejected { code: failure.code.into(), message: failure.message })
            }
            answer => Ok((answer, now)),
        };
        if let Err(unreceived) = entry.reply.send(reply)
            && let Some(cancel) = refund(unreceived)
                .filter(|_| entry.operation.reserve.is_some_and(|reserve| reserve.has_own_id))
        {
            self.send_untracked(UNTRACKED, cancel);
        }
    }

    fn send_untracked(&mut self, tag: u64, kind: Kind) {
        let operation = Operation { tag, kind: Some(kind), ..Default::default() };
        self.outbox.push(operation.encode_to_vec().into());
    }

    /// Queues everything again for a new stream. A wait keeps its place and its deadline.
    pub fn resend(&mut self) {
        self.outbox.clear();
        self.outbox.extend(self.retries.values().map(|retry| retry.operation.bytes.clone()));
        self.entries
            .retain(|_, entry| entry.operation.reserve.is_none() || !entry.reply.is_closed());
        self.outbox.extend(
            self.entries.values().map(|entry| entry.operation.encode_resend(entry.began.elapsed())),
        );
    }

    /// Counts a coordinator's failure. One that had been serving ends any earlier run of them.
    /// Time already lost in an outage counts for new operations too, unless it is `stale_after` old.
    pub fn count_failure(&mut self, was_serving: bool, stale_after: Duration) {
        let now = Instant::now();
        let ongoing = self.outage.filter(|&(_, latest)| !was_serving && now - latest < stale_after);
        let began = ongoing.map_or(now, |(began, _)| began);
        self.outage = Some((began, now));
        for entry in self.entries.values_mut() {
            let (count, since) = entry.failures.filter(|_| !was_serving).unwrap_or((0, began));
            entry.failures = Some((count + 1, since));
        }
    }

    /// Fails what every coordinator has failed, and has run out of time. A settlement is still retried.
    pub fn give_up(&mut self, coordinators: usize, timeout: Duration, cause: &str) {
        // The stream that it was meant for is gone, and `resend` fills it again.
        self.outbox.clear();
        self.fail(&Error::Unavailable(cause.into()), |entry| {
            let max_wait = entry.operation.reserve.and_then(|reserve| reserve.max_wait);
            let is_late = max_wait.is_some_and(|wait| entry.began.elapsed() >= wait);
            let failures = entry.failures.filter(|&(count, _)| count >= coordinators);
            failures.is_some_and(|(_, since)| is_late || since.elapsed() >= timeout)
        });
        let mut dropped_count = 0;
        while let Some(oldest) = self.retries.first_entry()
            && (oldest.get().began.elapsed() > MAX_SETTLEMENT_AGE
                || self.settlements.get_pending() > MAX_PENDING_SETTLEMENTS)
        {
            oldest.remove();
            dropped_count += 1;
        }
        self.settlements.add_dropped(dropped_count, cause);
    }

    pub fn fail_all(&mut self, error: &Error) {
        self.fail(error, |_| true);
        self.settlements.add_dropped(std::mem::take(&mut self.retries).len(), &error.to_string());
    }

    fn fail(&mut self, error: &Error, is_failed: impl Fn(&Entry) -> bool) {
        for (tag, entry) in self.entries.extract_if(.., |_, entry| is_failed(entry)) {
            let Entry { operation, began, reply, settlement, .. } = entry;
            self.retries
                .extend(settlement.map(|_pending| (tag, Retry { operation, began, _pending })));
            reply.send(Err(error.clone())).ok();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty() && self.retries.is_empty()
    }
}

/// The operation that returns a grant which nobody received.
pub(crate) fn refund(reply: Reply) -> Option<Kind> {
    match reply {
        Ok((Answer::Reserve(ReserveResponse { outcome: Some(Outcome::Grant(grant)) }), _)) => {
            Some(Kind::Cancel(CancelRequest { reservation_id: grant.reservation_id }))
        }
        _ => None,
    }
}
