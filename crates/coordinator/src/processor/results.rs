//! Turns a batch's results into outcomes, waits, or another try.

use std::time::Duration;

use quotapool_admission::{Decision, Wait, WaitReason};
use quotapool_proto::{DenialReason, Grant};

use super::{
    Job, PendingBatch, RequestProcessor, Ticket,
    attempt::{Attempt, Stage},
    job::{BatchPart, PlannedJob, ReserveResult},
};
use crate::{
    Error, Outcome, StatusScope,
    ledger::reply::TransactionResult,
    record::{DeclaredSize, Flags, Record},
};

/// After so many, a call for which admission keeps finding capacity that the ledger does not have waits.
const MAX_RETRIES: u8 = 2;
/// Well below the heartbeat timeout, after which the leader withdraws the grants that a member has not read.
const MAX_GRANT_AGE: Duration = Duration::from_secs(1);

impl RequestProcessor {
    /// Answers the jobs of applied transactions, and queues the rest again. Returns the status requests.
    pub fn finish_batch(&mut self, batch: PendingBatch) -> Vec<(StatusScope, Ticket)> {
        let PendingBatch { mut lookups, settlements, grants, saves, statuses } = batch;
        self.admission.rollback_tentative_grants();
        if !grants.jobs.is_empty() {
            self.skips_invalidation_check =
                grants.transaction.result == Some(TransactionResult::Invalidated);
        }
        // What is sent again goes ahead of newer jobs, and so ahead of its own cancellation.
        let mut newer_jobs = std::mem::take(&mut self.pending);
        let was_looked_up = lookups.transaction.result.take().is_some();
        for planned in &mut lookups.jobs {
            if let PlannedJob::Other(Job::Settle(job), _) = planned {
                job.was_looked_up = was_looked_up;
            }
        }
        for part in [lookups, settlements, grants, saves] {
            self.finish_part(part);
        }
        while let Some(job) = self.pending.pop_back() {
            newer_jobs.push_front(job);
        }
        self.pending = newer_jobs;
        statuses
    }

    pub fn end_overdue_waits(&mut self) {
        while let Some(mut attempt) = self.waiters.pop_overdue(self.now.local) {
            self.dequeue_attempt(&mut attempt);
            self.decide_attempt(attempt);
        }
    }

    pub(super) fn deny_attempt(&mut self, mut attempt: Attempt, wait: Option<Wait>) {
        self.dequeue_attempt(&mut attempt);
        let max_time = self.admission.get_max_retry_after();
        let wait = wait.map(|wait| Wait { time: wait.time.min(max_time), ..wait });
        let Some(mut denial) = attempt.fall_back(self.now.local, wait) else {
            return self.pending.push_front(Job::Reserve(attempt));
        };
        denial.detail = match denial.reason() {
            reason @ DenialReason::QueueFull => reason.describe().into(),
            _ => self.admission.explain_wait(attempt.get_spec()),
        };
        self.outcomes.push((attempt.ticket, Outcome::Denied(denial)));
    }

    pub(super) fn deliver_grant(&mut self, mut attempt: Attempt, record: &Record) {
        let settings = self.admission.get_settings();
        let (lease, send_within) =
            (settings.get_lease(attempt.get_spec()), settings.get_send_timeout());
        // If `age` is too high, resend the reserve to refresh `started_at`. Do so only once, or a high
        // Redis round-trip time would loop forever.
        let age = (self.now.ledger + lease).saturating_sub(record.ends_at);
        if age > MAX_GRANT_AGE.min(send_within / 2)
            && !std::mem::replace(&mut attempt.was_redated, true)
        {
            return self.pending.push_front(Job::Reserve(attempt));
        }
        // A repeat gets the model that the first attempt got.
        let pool = &record.route.model;
        let is_own_model = *pool == attempt.get_spec().model;
        if !record.has_size(attempt.get_spec().into())
            || !is_own_model && !attempt.reserve.choices.contains(pool)
        {
            return self.finish_attempt(attempt, describe_reused_id());
        } else if !is_own_model {
            attempt.reserve.set_model(pool.clone());
        }
        let reservation = &mut attempt.reserve.reservation;
        reservation.created_at = record.created_at;
        reservation.granted_offline = record.flags.contains(Flags::MAY_ORIGINATE_OFFLINE);
        reservation.call.input_tokens = record.input_tokens;
        let grant = Grant {
            reservation_id: self.secrets.sign_reservation(reservation),
            model: attempt.reserve.get_requested_model().to_string(),
            provider: attempt.reserve.get_provider().into(),
            input_tokens: record.input_tokens.into(),
            lease: lease.try_into().ok(),
            send_within: send_within.try_into().ok(),
            shadow: settings.find_pool(pool).is_some_and(|pool| pool.is_shadow),
        };
        self.outcomes.push((attempt.ticket, Outcome::Granted(grant)));
    }

    fn finish_part(&mut self, BatchPart { transaction, jobs }: BatchPart) {
        let is_applied = transaction.is_applied();
        for planned in jobs {
            match planned {
                PlannedJob::Reserve(attempt, result) if is_applied => {
                    self.answer_reserve(attempt, result)
                }
                PlannedJob::Reserve(mut attempt, _) => {
                    attempt.limit_failure_count +=
                        u8::from(transaction.result == Some(TransactionResult::LimitExceeded));
                    self.pending.push_back(Job::Reserve(attempt));
                }
                PlannedJob::Dispatch(..) if is_applied => {}
                PlannedJob::Dispatch(id, model) => self.admission.rollback_dispatch(&model, &id),
                PlannedJob::Other(_, outcome) if is_applied => self.outcomes.extend(outcome),
                PlannedJob::Other(job, _) => self.pending.push_back(job),
            }
        }
    }

    fn answer_reserve(&mut self, mut attempt: Attempt, result: ReserveResult) {
        attempt.limit_failure_count = 0;
        match result {
            ReserveResult::Granted(record) => self.deliver_grant(attempt, &record),
            ReserveResult::Mismatch(record) if record.has_size(attempt.get_spec().into()) => {
                let message = "the reservation with this request_id has ended; use a new one for another attempt";
                self.finish_attempt(attempt, Outcome::Failed(Error::failed_precondition(message)));
            }
            ReserveResult::Mismatch(_) => self.finish_attempt(attempt, describe_reused_id()),
            ReserveResult::NoCapacity { was_enqueued } => {
                attempt.is_enqueued |= was_enqueued;
                self.decide_attempt(attempt);
            }
        }
    }

    fn decide_attempt(&mut self, mut attempt: Attempt) {
        let (now, id, spec) = (self.now.local, attempt.get_id(), attempt.get_spec());
        let queued_size = self.admission.get_waiter(&spec.model, &id).map(DeclaredSize::from);
        if queued_size.is_some_and(|size| size != spec.into()) {
            return self.finish_attempt(attempt, describe_reused_id());
        }
        // A decision plans the whole queue, which a resent waiter has no need of.
        let decision = match attempt.stage {
            Stage::Queued if queued_size.is_some() && attempt.may_wait(now) => Decision::Enqueue,
            _ => self.admission.decide_admission(&id, spec, attempt.get_wait_policy(now)),
        };
        let retry_count = if let Stage::Retried(count) = attempt.stage { count } else { 0 };
        match decision {
            Decision::Retry if retry_count < MAX_RETRIES => {
                attempt.stage = Stage::Retried(retry_count + 1);
                self.pending.push_back(Job::Reserve(attempt));
            }
            Decision::Retry if !attempt.may_wait(now) => {
                let wait = Wait { time: Duration::from_millis(1), reason: WaitReason::Tokens };
                self.deny_attempt(attempt, Some(wait));
            }
            Decision::Retry | Decision::Enqueue => {
                self.admission.enqueue_waiter(
                    id,
                    spec,
                    self.coordinator,
                    attempt.get_wait_time(now),
                );
                attempt.stage = Stage::Queued;
                self.waiters.insert(attempt);
            }
            Decision::Reject(wait) => self.deny_attempt(attempt, Some(wait)),
        }
    }
}

fn describe_reused_id() -> Outcome {
    let message = "this request_id was used for a call of another size or model; use a new one";
    Outcome::Failed(Error::already_exists(message))
}
