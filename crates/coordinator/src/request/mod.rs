//! Checks what callers send, before any of it reaches the store.

mod provider;
mod settlement;
mod size;
mod unmetered;

use std::{sync::Arc, time::Duration};

use quotapool_admission::{
    KeyDigest, Name, Priority, Prompt, ProviderReport, RecordId, ReservationSpec, SessionDigest,
    Time, Usage,
};
use quotapool_config::{Caller, Config, NO_POOL_SUFFIX, Role, TeamConfig};
use quotapool_proto::ReserveRequest;
use serde::{Deserialize, Serialize};

use self::size::{PoolChoice, Size, validate_cached_tokens};
pub use self::unmetered::UnmeteredCounts;
use crate::{
    Error, ErrorKind,
    record::DeclaredSize,
    reservation::{self, Reservation},
};

const MAX_REQUEST_ID_BYTES: usize = 256;
const MAX_FINGERPRINT_BYTES: usize = 256;
pub const MAX_SESSION_ID_BYTES: usize = 256;
pub const MAX_RESERVATION_ID_BYTES: usize = 1024;
const MAX_FALLBACK_MODELS: usize = 8;
/// A longer `max_wait` is treated as unlimited.
const MAX_WAIT: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_PRIOR_WAIT: Duration = Duration::from_secs(3600);
const ANONYMOUS: &str = "anonymous";

/// A valid operation, ready for its team.
#[derive(Clone, Debug)]
pub struct Request(pub(crate) Kind);

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    Reserve(Box<Reserve>),
    Settle(Box<Settle>),
}

#[derive(Clone, Debug)]
pub(crate) struct Reserve {
    pub record_id: RecordId,
    pub reservation: Reservation,
    /// The requested model, then its fallbacks. Empty when it has none.
    pub choices: Vec<Name>,
    /// The pools that were requested by an alias, each with that alias.
    aliases: Vec<(Name, Name)>,
    /// The provider of the requested model, and then of each fallback.
    providers: Vec<&'static str>,
    /// The declared cached tokens, which are cached only for the requested model.
    cached_tokens: u32,
    pub max_wait: Option<Duration>,
    pub waited: Duration,
}

impl Reserve {
    /// The caller's own name for the pool that the reservation is now in.
    pub fn get_requested_model(&self) -> &Name {
        let pool = &self.reservation.call.model;
        self.aliases.iter().find(|(aliased, _)| aliased == pool).map_or(pool, |(_, alias)| alias)
    }

    pub fn get_provider(&self) -> &'static str {
        let index = self.choices.iter().position(|pool| *pool == self.reservation.call.model);
        self.providers[index.unwrap_or(0)]
    }

    /// Moves the reservation to another of its `choices`.
    pub fn set_model(&mut self, model: Name) {
        let is_first_choice = self.choices.first().is_none_or(|first| *first == model);
        let call = &mut self.reservation.call;
        call.prompt.cached_tokens = if is_first_choice { self.cached_tokens } else { 0 };
        call.model = model;
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Settle {
    pub record_id: RecordId,
    pub reservation: Reservation,
    pub signature: Option<u64>,
    pub action: Action,
    /// As far as it is known. An input of zero is unknown, unless the action is a plain commit.
    pub usage: Usage,
    /// What other models used within the call, by their pools.
    pub other_models: Vec<(Name, Usage)>,
    pub report: Option<ProviderReport>,
    /// Of the provider's response, or 0.
    pub status: u32,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum Action {
    Commit,
    /// The connection closed after the call had run for this long.
    CommitInterrupted(Duration),
    /// Commits without usage: the provider rejected the call, was overloaded, or gave no reason.
    CommitRefused,
    CommitOverloaded,
    CommitUnmeasured,
    Cancel,
    Renew,
    Expire,
}

impl From<Settle> for Request {
    fn from(settle: Settle) -> Self {
        Self(Kind::Settle(settle.into()))
    }
}

/// Identifies what a reserve may have been granted, to withdraw that if its caller has gone.
#[derive(Clone, Copy)]
pub struct CancelHandle {
    pub(crate) id: RecordId,
    pub(crate) size: DeclaredSize,
}

impl Request {
    pub fn get_team(&self) -> &Name {
        &self.get_reservation().team
    }

    pub fn get_spec(&self) -> &ReservationSpec {
        &self.get_reservation().call
    }

    /// Absent unless it is a reserve.
    pub fn get_cancel_handle(&self) -> Option<CancelHandle> {
        let Kind::Reserve(reserve) = &self.0 else { return None };
        Some(CancelHandle { id: reserve.record_id, size: self.get_spec().into() })
    }

    fn get_reservation(&self) -> &Reservation {
        match &self.0 {
            Kind::Reserve(reserve) => &reserve.reservation,
            Kind::Settle(settle) => &settle.reservation,
        }
    }
}

/// Checks requests against the config and, with authentication on, the caller's rights.
pub struct RequestValidator {
    pub config: Arc<Config>,
    pub caller: Option<Arc<Caller>>,
    /// The token has been taken out of the config, and may only settle the calls that it began.
    pub is_retired: bool,
    pub unmetered: Arc<UnmeteredCounts>,
}

impl RequestValidator {
    pub fn new(config: Arc<Config>, caller: Option<Arc<Caller>>) -> Self {
        Self { config, caller, is_retired: false, unmetered: Arc::default() }
    }

    /// Every operation but a settlement requires this.
    pub fn require_live_token(&self) -> Result<(), Error> {
        if self.is_retired { Err(Error::unknown_token()) } else { Ok(()) }
    }

    pub fn may_only_read(&self) -> bool {
        self.caller
            .as_ref()
            .is_some_and(|caller| caller.role == Role::Viewer || caller.team.is_none())
    }

    pub fn require_caller(&self) -> Result<(), Error> {
        self.require_live_token()?;
        match self.may_only_read() {
            true => Err(Error::permission_denied(
                "this token is a viewer's, or is for every team, and so reserves nothing",
            )),
            false => Ok(()),
        }
    }

    /// The team that a request names, or all that its token may see.
    pub fn list_visible_teams(&self, name: &str) -> Result<Vec<Name>, Error> {
        self.require_live_token()?;
        match name.is_empty() && self.get_own_team().is_none() {
            true => Ok(self.config.teams.keys().cloned().collect()),
            false => Ok(vec![self.resolve_team(name)?.name.clone()]),
        }
    }

    fn get_own_team(&self) -> Option<&Name> {
        self.caller.as_ref()?.team.as_ref()
    }

    /// `deadline` is how long the call itself may take.
    pub fn validate_reserve(
        &self,
        request: ReserveRequest,
        deadline: Option<Duration>,
    ) -> Result<Request, Error> {
        self.require_caller()?;
        // The caller would take NOT_FOUND as permission to send the call unmetered.
        let as_invalid = |error: Error| match error.kind {
            ErrorKind::NotFound if request.pool_is_optional => {
                Error::invalid_argument(error.message)
            }
            _ => error,
        };
        let team = self.resolve_team(&request.team).map_err(as_invalid)?;
        let (model, limits) = match team.find_pool(&request.model) {
            Some(pool) => pool,
            None if request.meter_without_pool => {
                let name = parse_name("model", &format!("{}{NO_POOL_SUFFIX}", request.model))?;
                (name, &team.without_pool)
            }
            None if request.pool_is_optional => {
                self.unmetered.record_call(&team.name, &request.model);
                return Err(Error::not_found("the model has no pool, so the call is not metered"));
            }
            None => return Err(describe_missing_pool(team, &request.model)),
        };
        let priority = self.resolve_priority(request.priority)?;
        let share = self.caller.as_ref().and_then(|caller| caller.policy.max_share).unwrap_or(1.0);
        let cached_tokens =
            validate_cached_tokens("", request.cached_input_tokens, request.input_tokens)?;
        let Size { input_tokens, output_cap } =
            Size::from_request(&request, limits, priority, share)?;
        let size = u64::from(input_tokens) + u64::from(output_cap);
        if let Some(context) =
            limits.context_tokens.filter(|&context| size > context && !limits.pool.is_shadow)
        {
            return Err(Error::invalid_argument(format!(
                "{input_tokens} input tokens and an output cap of {output_cap} can never fit {model}: \
                 the maximum is its context of {context} tokens"
            )));
        }
        let max_wait = request.max_wait.map(|wait| parse_duration("max_wait", wait)).transpose()?;
        let waited = request.waited.map(|wait| parse_duration("waited", wait)).transpose()?;
        let first = PoolChoice { requested: &request.model, pool: model.clone(), limits };
        let choices =
            list_choices(team, first, &request.fallback_models, size).map_err(as_invalid)?;
        let is_uncapped = request.max_output_tokens == 0;
        // A default value for the cap must not be charged as a real cap.
        let has_no_cap = is_uncapped
            && choices.iter().all(|choice| choice.limits.pool.get_nonrefundable_cap().is_some());
        let caller = self.resolve_caller_name(&request.caller)?;
        let cached_tokens = cached_tokens.min(input_tokens.into()) as u32;
        let call = ReservationSpec {
            policy: self.caller.as_ref().map(|caller| caller.policy.clone()),
            key: digest_key(&request.key_fingerprint)?,
            prompt: Prompt {
                tokens: input_tokens,
                cached_tokens,
                session: digest_session(&caller, &request.session_id)?,
                is_estimate: request.input_is_estimate,
            },
            is_uncapped,
            priority,
            is_background: request.background,
            has_separate_limit: choices.iter().all(|choice| {
                choice.limits.profile.separately_limited_tiers.contains(&&*request.service_tier)
            }),
            resend_digest: request.resend_digest.try_into().ok(),
            lease: request.lease.map(parse_lease).transpose()?.flatten(),
            ..ReservationSpec::new(
                model,
                caller,
                input_tokens,
                if has_no_cap { 0 } else { output_cap },
            )
        };
        let nonce = derive_nonce(request.request_id.as_deref())?;
        let reservation = Reservation {
            nonce,
            team: team.name.clone(),
            call,
            created_at: Time::ZERO,
            granted_offline: false,
        };
        Ok(Request(Kind::Reserve(Box::new(Reserve {
            record_id: reservation.compute_record_id(),
            reservation,
            choices: match request.fallback_models.is_empty() {
                true => Vec::new(),
                false => choices.iter().map(|choice| choice.pool.clone()).collect(),
            },
            providers: choices.iter().map(|choice| choice.limits.profile.name).collect(),
            cached_tokens,
            aliases: choices.into_iter().filter_map(PoolChoice::into_alias).collect(),
            max_wait: max_wait.into_iter().chain(deadline).min().filter(|&wait| wait < MAX_WAIT),
            waited: waited.unwrap_or_default().min(MAX_PRIOR_WAIT),
        }))))
    }

    /// The team that a request names, or that its token belongs to.
    pub fn resolve_team(&self, name: &str) -> Result<&Arc<TeamConfig>, Error> {
        if !name.is_empty() && !self.config.teams.contains_key(name) {
            parse_name("team", name)?;
        }
        let name = match self.get_own_team() {
            Some(own) if name.is_empty() || name == &**own => own,
            Some(own) => {
                let message = format!("this token belongs to team {own}, not {name}");
                return Err(Error::permission_denied(message));
            }
            None => name,
        };
        self.config.find_team(name).map_err(Error::not_found)
    }

    pub fn get_max_priority(&self) -> Priority {
        self.caller.as_ref().map_or(Priority::High, |caller| caller.max_priority)
    }

    fn resolve_caller_name(&self, name: &str) -> Result<Name, Error> {
        match &self.caller {
            Some(caller) => Ok(caller.name.clone()),
            None => parse_name("caller", if name.is_empty() { ANONYMOUS } else { name }),
        }
    }

    fn resolve_priority(&self, number: i32) -> Result<Priority, Error> {
        let highest = self.get_max_priority();
        let get_name = |priority| {
            let number = reservation::priority_number(priority);
            quotapool_proto::Priority::try_from(number).unwrap_or_default().as_str_name()
        };
        match reservation::priority_from_number(number) {
            None if number == 0 => Ok(highest.min(Priority::Normal)),
            Some(priority) if priority <= highest => Ok(priority),
            Some(priority) => Err(Error::permission_denied(format!(
                "{} is above this caller's max_priority, {}",
                get_name(priority),
                get_name(highest)
            ))),
            None => Err(Error::invalid_argument(format!("{number} is not a priority"))),
        }
    }
}

pub fn parse_name(field: &str, name: &str) -> Result<Name, Error> {
    Name::new(name).map_err(|cause| Error::invalid_argument(format!("{field}: {cause}")))
}

fn describe_missing_pool(team: &TeamConfig, model: &str) -> Error {
    match parse_name("model", model) {
        Err(invalid) => invalid,
        Ok(_) => Error::not_found(format!(
            "team {0} has no pool for the model {model:?}. Its models are {1}. To add one, put \
             [teams.{2}.models.{model:?}] with its `provider` and limits in the coordinators' \
             --config file",
            team.name,
            quotapool_admission::format_names(team.models.keys()),
            format_toml_key(&team.name),
        )),
    }
}

fn format_toml_key(name: &str) -> String {
    let is_bare = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.into() } else { format!("{name:?}") }
}

/// The requested pool, then those of the fallbacks. Omits a fallback whose context is too small for the call.
fn list_choices<'a>(
    team: &'a TeamConfig,
    first: PoolChoice<'a>,
    fallback_models: &'a [String],
    size: u64,
) -> Result<Vec<PoolChoice<'a>>, Error> {
    if fallback_models.len() > MAX_FALLBACK_MODELS {
        let message = format!("fallback_models may list at most {MAX_FALLBACK_MODELS}");
        return Err(Error::invalid_argument(message));
    }
    let mut choices = vec![first];
    for requested in fallback_models {
        let (pool, limits) =
            team.find_pool(requested).ok_or_else(|| describe_missing_pool(team, requested))?;
        let fits = limits.context_tokens.is_none_or(|context| size <= context);
        if fits && choices.iter().all(|choice| choice.pool != pool) {
            choices.push(PoolChoice { requested, pool, limits });
        }
    }
    Ok(choices)
}

pub fn parse_duration(field: &str, value: prost_types::Duration) -> Result<Duration, Error> {
    value.try_into().map_err(|_| Error::invalid_argument(format!("{field} may not be negative")))
}

/// In the whole milliseconds that an id can hold.
fn parse_lease(requested: prost_types::Duration) -> Result<Option<Duration>, Error> {
    let millis = u32::try_from(parse_duration("lease", requested)?.as_millis()).unwrap_or(u32::MAX);
    Ok((millis > 0).then(|| Duration::from_millis(millis.into())))
}

fn derive_nonce(request_id: Option<&str>) -> Result<[u8; 16], Error> {
    match request_id {
        None => Ok(uuid::Uuid::new_v4().into_bytes()),
        Some(id) if (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) => {
            Ok(reservation::digest(&[id.as_bytes()]))
        }
        Some(id) => Err(Error::invalid_argument(format!(
            "request_id must be 1 to {MAX_REQUEST_ID_BYTES} bytes long, not {}; or leave it unset",
            id.len()
        ))),
    }
}

fn digest_key(fingerprint: &str) -> Result<Option<KeyDigest>, Error> {
    match fingerprint.len() {
        0 => Ok(None),
        1..=MAX_FINGERPRINT_BYTES => {
            let digest = reservation::digest(&[fingerprint.as_bytes()]);
            Ok(digest.first_chunk().and_then(|bytes| KeyDigest::new(u32::from_be_bytes(*bytes))))
        }
        length => Err(Error::invalid_argument(format!(
            "key_fingerprint is {length} bytes long; the maximum is {MAX_FINGERPRINT_BYTES}"
        ))),
    }
}

fn digest_session(caller: &Name, session_id: &str) -> Result<Option<SessionDigest>, Error> {
    match session_id.len() {
        0 => Ok(None),
        1..=MAX_SESSION_ID_BYTES => {
            let digest = reservation::digest(&[caller.as_bytes(), b"\0", session_id.as_bytes()]);
            Ok(SessionDigest::new(u128::from_be_bytes(digest) as u64))
        }
        length => Err(Error::invalid_argument(format!(
            "session_id is {length} bytes long; the maximum is {MAX_SESSION_ID_BYTES}"
        ))),
    }
}
