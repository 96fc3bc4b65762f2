//! A reserve, through its waits and fallbacks.
//!
//! With fallbacks, each model is first probed, in order, for a wait that is likely to be short
//! enough. Failing that, each is waited for in turn.

use std::time::Duration;

use quotapool_admission::{
    AdmissionError, RecordId, ReservationSpec, Wait, WaitPolicy, WaitReason,
};
use quotapool_proto::{Denial, DenialReason};

use super::Ticket;
use crate::{Error, request::Reserve};

/// Under which limits an attempt next goes to the ledger.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    /// Those of any new call.
    First,
    /// Its own: admission has found capacity for it, this many times in a row.
    Retried(u8),
    /// None: it is a waiter, which only keeps its queue position or finds its grant.
    Queued,
}

pub(crate) struct Attempt {
    pub reserve: Box<Reserve>,
    pub ticket: Ticket,
    pub deadline: Option<Duration>,
    pub stage: Stage,
    /// The other coordinators have it in the queue of its present model.
    pub is_enqueued: bool,
    /// Its grant was slow to arrive, and has been requested again.
    pub was_redated: bool,
    /// How many of its transactions in a row have exceeded a limit.
    pub limit_failure_count: u8,
    arrived_at: Duration,
    fallback_step: usize,
    soonest_denial: Option<Wait>,
}

impl Attempt {
    pub fn new(now: Duration, reserve: Box<Reserve>, ticket: Ticket) -> Self {
        Self {
            ticket,
            deadline: reserve.max_wait.map(|wait| now + wait),
            stage: Stage::First,
            is_enqueued: false,
            was_redated: false,
            limit_failure_count: 0,
            arrived_at: now,
            fallback_step: 0,
            soonest_denial: None,
            reserve,
        }
    }

    pub fn get_id(&self) -> RecordId {
        self.reserve.record_id
    }

    pub fn get_spec(&self) -> &ReservationSpec {
        &self.reserve.reservation.call
    }

    pub fn get_wait_time(&self, now: Duration) -> Duration {
        self.reserve.waited + now.saturating_sub(self.arrived_at)
    }

    pub fn may_wait(&self, now: Duration) -> bool {
        self.deadline.is_none_or(|deadline| deadline > now)
    }

    pub fn get_wait_policy(&self, now: Duration) -> WaitPolicy {
        match self.deadline.map(|deadline| deadline.saturating_sub(now)) {
            None => WaitPolicy::Unlimited,
            Some(time) if self.fallback_step < self.reserve.choices.len() => {
                WaitPolicy::LikelyUpTo(time)
            }
            Some(time) => WaitPolicy::UpTo(time),
        }
    }

    /// Moves on to the next model, or returns the soonest of the denials if there is none.
    pub fn fall_back(&mut self, now: Duration, denied: Option<Wait>) -> Option<Denial> {
        self.soonest_denial = self.soonest_denial.into_iter().chain(denied).min();
        self.fallback_step += 1;
        let (step, choices) = (self.fallback_step, &self.reserve.choices);
        // After a wait that ran out, the later models get one last try.
        if step < 2 * choices.len() && (self.may_wait(now) || step != choices.len()) {
            self.reserve.set_model(choices[step % choices.len()].clone());
            self.stage = Stage::First;
            return None;
        }
        let Wait { time, reason } = self.soonest_denial.expect("only a denial leads here");
        Some(Denial {
            reason: to_denial_reason(reason).into(),
            retry_after: time.try_into().ok(),
            detail: String::new(),
        })
    }

    /// Returns nothing if only a fallback is too small for the call, so that the next may be tried.
    pub fn describe_error(&self, error: AdmissionError) -> Option<Error> {
        let ReservationSpec { model, input_tokens, output_cap, .. } = self.get_spec();
        Some(match error {
            AdmissionError::TooLarge { .. } if self.soonest_denial.is_some() => return None,
            AdmissionError::TooLarge { max_tokens } => Error::invalid_argument(format!(
                "{input_tokens} input tokens and an output cap of {output_cap} can never fit {model}: \
                 the maximum for this caller and priority is {max_tokens} tokens"
            )),
            AdmissionError::TooManyCallers { max } => Error::resource_exhausted(format!(
                "{model} already has {max} callers; use one name for each service, not each call"
            )),
            AdmissionError::TooManyOpen { max } => Error::resource_exhausted(format!(
                "{model} already has {max} open reservations; commit or cancel each one"
            )),
            AdmissionError::TooManyPools { max } => Error::resource_exhausted(format!(
                "patterns have given {max} models a pool already; check the name {model}, or give it a table"
            )),
            AdmissionError::TooManyUnserved { max } => Error::resource_exhausted(format!(
                "this caller has lately asked for {max} models that the provider has not served; check the name {model}"
            )),
            AdmissionError::NoPool => Error::not_found("the pool was removed from the config"),
        })
    }
}

pub(crate) fn to_denial_reason(reason: WaitReason) -> DenialReason {
    match reason {
        WaitReason::Requests => DenialReason::Requests,
        WaitReason::Tokens => DenialReason::Tokens,
        WaitReason::Background => DenialReason::Background,
        WaitReason::CallerShare => DenialReason::CallerShare,
        WaitReason::ProviderPause => DenialReason::ProviderPause,
        WaitReason::QueueFull => DenialReason::QueueFull,
    }
}
