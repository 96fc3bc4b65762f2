//! A call's size, as its caller gives it.

use quotapool_admission::{Name, Priority};
use quotapool_config::ModelConfig;
use quotapool_proto::ReserveRequest;

use crate::Error;

const MAX_TOKENS: u64 = 1_000_000_000;

/// A pool that a call may be granted from.
pub(crate) struct PoolChoice<'a> {
    pub requested: &'a str,
    pub pool: Name,
    pub limits: &'a ModelConfig,
}

impl PoolChoice<'_> {
    /// The pool and the name that it was requested by, if they differ.
    pub fn into_alias(self) -> Option<(Name, Name)> {
        let requested = Some(self.requested).filter(|requested| *requested != &*self.pool)?;
        Some((self.pool, Name::new(requested).ok()?))
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Size {
    pub input_tokens: u32,
    pub output_cap: u32,
}

impl Size {
    /// Lowers an estimated input or a default cap, where the call could otherwise never be granted. `share` is
    /// the largest fraction of the pool that the caller may use.
    pub fn from_request(
        request: &ReserveRequest,
        pool: &ModelConfig,
        priority: Priority,
        share: f64,
    ) -> Result<Self, Error> {
        let cap = match request.max_output_tokens {
            0 => pool.default_output_tokens,
            cap => cap,
        };
        let max_input = compute_max_input(pool, cap, priority, share)
            .saturating_add(request.cached_input_tokens);
        let min_input = request.input_tokens.saturating_sub(request.input_allowance_tokens);
        let mut input = max_input.clamp(min_input, request.input_tokens);
        if request.input_is_estimate {
            input = input.min(pool.context_tokens.unwrap_or(MAX_TOKENS).saturating_sub(cap));
        }
        let input_tokens = validate_token_count("input_tokens", input)?;
        let max_total =
            pool.context_tokens.into_iter().chain(pool.tokens).fold(MAX_TOKENS, u64::min);
        let output_cap = match request.max_output_tokens {
            0 => cap.min(max_total.saturating_sub(input)) as u32,
            _ => validate_token_count("max_output_tokens", cap)?,
        };
        Ok(Self { input_tokens, output_cap })
    }
}

fn compute_max_input(pool: &ModelConfig, cap: u64, priority: Priority, share: f64) -> u64 {
    let priority_share =
        if priority < Priority::High { 1.0 - pool.pool.protected_share } else { 1.0 };
    let apply_share = |limit: Option<u64>| {
        limit.map_or(MAX_TOKENS, |limit| (limit as f64 * priority_share.min(share)) as u64)
    };
    apply_share(pool.tokens).saturating_sub(cap).min(apply_share(pool.input_tokens))
}

pub(crate) fn validate_token_count(field: &str, count: u64) -> Result<u32, Error> {
    match count {
        0..=MAX_TOKENS => Ok(count as u32),
        _ => {
            Err(Error::invalid_argument(format!("{field} is {count}; the maximum is {MAX_TOKENS}")))
        }
    }
}

/// `prefix` is the path to the two fields, for the error message.
pub(crate) fn validate_cached_tokens(prefix: &str, cached: u64, input: u64) -> Result<u64, Error> {
    (cached <= input).then_some(cached).ok_or_else(|| {
        Error::invalid_argument(format!(
            "{prefix}cached_input_tokens is {cached}, more than the {input} of {prefix}input_tokens, \
             which must include it"
        ))
    })
}
