//! Checks commits, cancels and renewals.

use quotapool_admission::{Name, Usage};
use quotapool_proto::{
    self as proto, CancelRequest, CommitRequest, ModelUsage, ProviderResponse, RenewRequest,
};

use super::{
    Action, MAX_RESERVATION_ID_BYTES, Request, RequestValidator, Settle, parse_duration, provider,
    size::{validate_cached_tokens, validate_token_count},
};
use crate::{Error, reservation::Reservation};

/// Hosted tools add up a call's input over their turns, but no call uses its context this often.
const MAX_CONTEXTS_PER_CALL: u64 = 16;
const DEFAULT_CONTEXT_TOKENS: u64 = 1 << 20;
const MAX_OTHER_MODELS: usize = 8;

impl RequestValidator {
    pub fn validate_commit(&self, request: CommitRequest) -> Result<Request, Error> {
        let (mut reservation, signature) = self.parse_reservation_id(&request.reservation_id)?;
        let interrupted_after = request
            .interrupted_after
            .map(|time| parse_duration("interrupted_after", time))
            .transpose()?;
        // Some providers send zeros in place of counts that they lack.
        let is_measured = |usage: &proto::Usage| {
            *usage != proto::Usage::default() || reservation.call.prompt.tokens == 0
        };
        let usage = request
            .usage
            .filter(is_measured)
            .map(|usage| self.check_usage(&reservation, usage))
            .transpose()?;
        let action = match (interrupted_after, usage, &request.provider) {
            (Some(run_time), ..) => Action::CommitInterrupted(run_time),
            (_, Some(_), _) => Action::Commit,
            (.., Some(response)) if provider::is_rejected(response) => Action::CommitRefused,
            (.., Some(response)) if response.is_overloaded() => Action::CommitOverloaded,
            _ => Action::CommitUnmeasured,
        };
        let other_models = self.check_other_models(&reservation, request.other_models)?;
        // The usage of other models counts against the caller's limits too.
        reservation.call.policy = self.caller.as_ref().map(|caller| caller.policy.clone());
        let settle = self.build_settle((reservation, signature), action, request.provider)?;
        Ok(Settle { usage: usage.unwrap_or_default(), other_models, ..settle }.into())
    }

    pub fn validate_cancel(&self, request: CancelRequest) -> Result<Request, Error> {
        Ok(self
            .build_settle(
                self.parse_reservation_id(&request.reservation_id)?,
                Action::Cancel,
                None,
            )?
            .into())
    }

    pub fn validate_renew(&self, request: RenewRequest) -> Result<Request, Error> {
        let action = if request.expire { Action::Expire } else { Action::Renew };
        Ok(self
            .build_settle(
                self.parse_reservation_id(&request.reservation_id)?,
                action,
                request.provider,
            )?
            .into())
    }

    /// Usage that no call could have had is a mistake, and would stop the pool for a window.
    fn check_usage(&self, reservation: &Reservation, usage: proto::Usage) -> Result<Usage, Error> {
        let input_tokens = validate_token_count("usage.input_tokens", usage.input_tokens)?;
        let output_tokens = validate_token_count("usage.output_tokens", usage.output_tokens)?;
        let (call, used) = (&reservation.call, usage.input_tokens + usage.output_tokens);
        let pool = self.resolve_team(&reservation.team)?.find_pool(&call.model);
        let context_tokens = pool.and_then(|(_, limits)| limits.context_tokens);
        let reserved = u64::from(call.input_tokens) + u64::from(call.output_cap);
        let max_tokens =
            MAX_CONTEXTS_PER_CALL * context_tokens.unwrap_or(DEFAULT_CONTEXT_TOKENS).max(reserved);
        if used > max_tokens {
            return Err(Error::invalid_argument(format!(
                "usage of {used} tokens is more than a call to {} can have; the maximum is {max_tokens}. \
                 The reservation stays charged, and may be committed again",
                call.model
            )));
        }
        let cached =
            validate_cached_tokens("usage.", usage.cached_input_tokens, usage.input_tokens)? as u32;
        Ok(Usage { input: input_tokens, cached_input: cached, output: output_tokens })
    }

    /// A model without a pool is counted as unmetered, since its usage has already been spent.
    fn check_other_models(
        &self,
        reservation: &Reservation,
        models: Vec<ModelUsage>,
    ) -> Result<Vec<(Name, Usage)>, Error> {
        if models.len() > MAX_OTHER_MODELS {
            let message = format!(
                "other_models has {} entries; the maximum is {MAX_OTHER_MODELS}",
                models.len()
            );
            return Err(Error::invalid_argument(message));
        }
        let mut checked = Vec::new();
        for ModelUsage { model, usage } in models {
            let team = self.resolve_team(&reservation.team)?;
            let usage = self.check_usage(reservation, usage.unwrap_or_default())?;
            match team.find_pool(&model) {
                Some((pool, _)) => checked.push((pool, usage)),
                None => self.unmetered.record_call(&team.name, &model),
            }
        }
        Ok(checked)
    }

    fn build_settle(
        &self,
        (reservation, signature): (Reservation, Option<u64>),
        action: Action,
        response: Option<ProviderResponse>,
    ) -> Result<Settle, Error> {
        let team = self.resolve_team(&reservation.team)?;
        // The pool may have been removed from the config since the grant.
        let profile = team.find_pool(&reservation.call.model).map(|(_, limits)| limits.profile);
        let status = response.as_ref().map_or(0, |response| response.status);
        let report = response.and_then(|response| {
            provider::build_report(&response, &reservation, profile?, team.window)
        });
        let (usage, other_models) = Default::default();
        Ok(Settle {
            record_id: reservation.compute_record_id(),
            reservation,
            signature,
            action,
            usage,
            other_models,
            report,
            status,
        })
    }

    fn parse_reservation_id(&self, id: &str) -> Result<(Reservation, Option<u64>), Error> {
        if id.is_empty() || id.len() > MAX_RESERVATION_ID_BYTES {
            return Err(Error::invalid_argument(format!(
                "reservation_id is {} bytes long; pass the one from the grant",
                id.len()
            )));
        }
        let build_error = || Error::not_found("reservation_id is not one that quotapool gave out");
        let (reservation, signature) = Reservation::from_id(id).ok_or_else(build_error)?;
        if let Some(caller) = &self.caller
            && (caller.team.as_ref() != Some(&reservation.team)
                || caller.name != reservation.call.caller)
        {
            return Err(Error::permission_denied("the reservation belongs to another caller"));
        }
        Ok((reservation, signature))
    }
}
