//! Checks an admin's throttle, and puts it on record.

use std::time::Duration;

use quotapool_admission::Throttle;
use quotapool_config::Role;
use quotapool_coordinator::{
    ThrottleCommand,
    request::{parse_duration, parse_name},
};
use quotapool_proto::{IncidentKind, ThrottleRequest, ThrottleResponse, words::span};

use crate::{Coordinator, Error, Outcome, RequestValidator, driver::Command, history::incident};

impl Coordinator {
    pub(crate) async fn throttle(
        &self,
        validator: &RequestValidator,
        request: ThrottleRequest,
    ) -> Result<ThrottleResponse, Error> {
        validator.require_live_token()?;
        let admin = validator.caller.as_ref().map_or("Someone with no token", |admin| &admin.name);
        let (team, caller) =
            (validator.resolve_team(&request.team)?, parse_name("caller", &request.caller)?);
        if validator.caller.as_ref().is_some_and(|caller| caller.role != Role::Admin) {
            tracing::warn!(team = %team.name, %caller, by = admin, "refused a throttle from a token that is no admin's");
            return Err(Error::permission_denied(
                "only a token with `role = \"admin\"` may throttle",
            ));
        }
        let (share, time) =
            (request.share, parse_duration("duration", request.duration.unwrap_or_default())?);
        let mut declared = validator
            .config
            .callers
            .values()
            .filter(|known| known.team.as_ref() == Some(&team.name));
        if !(0.0..=1.0).contains(&share) {
            return Err(Error::invalid_argument(format!(
                "the share must be from 0 to 1, such as 0.05, not {share}"
            )));
        } else if time > Throttle::MAX_DURATION {
            return Err(Error::invalid_argument(
                "a throttle lasts at most a week; for longer, set the caller's `max_share`",
            ));
        } else if validator.caller.is_some()
            && !time.is_zero()
            && !declared.any(|known| known.name == caller)
        {
            return Err(Error::not_found(format!(
                "team {} has no caller {:?}",
                team.name, &*caller
            )));
        }
        let handle = self.team(&team.name)?;
        let order = ThrottleCommand { caller: caller.clone(), share, duration: time };
        let Outcome::Throttled { is_shared } =
            handle.ask(|to| Command::Throttle(order, to)).await?
        else {
            unreachable!("a throttle has one kind of outcome");
        };
        let deed = match share {
            _ if time.is_zero() => format!("{admin} cleared the throttle of {caller}"),
            0.0 => format!("{admin} stopped {caller} for {}", span(time.as_secs_f64())),
            _ => format!(
                "{admin} throttled {caller} to a share of {share} for {}",
                span(time.as_secs_f64())
            ),
        };
        tracing::warn!(team = %team.name, "{deed}");
        handle.history.note(incident(IncidentKind::Throttle, "", &caller, Duration::ZERO, deed));
        let warning = if !is_shared {
            "Redis is out of use, so only this coordinator knows. Tell each of the others; they will agree once Redis is back."
        } else if team.models.values().any(|model| model.pool.is_shadow) {
            "Pools in shadow mode hold nobody, so this does not apply to them."
        } else {
            ""
        };
        Ok(ThrottleResponse { warning: warning.into() })
    }
}
