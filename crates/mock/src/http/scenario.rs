//! The failures that a test forces with [`super::test_headers::SCENARIO`].

use axum::http::HeaderMap;

use super::error::ApiError;
use super::provider::Provider;
use super::test_headers::SCENARIO;

pub(super) const NEW_TURN_USAGE: &str = "new-turn-usage";

/// Fails as the request's scenario says. With the suffix `-once`, a repeat of the body succeeds.
pub(super) fn force_failure(
    provider: &Provider,
    headers: &HeaderMap,
    body: &[u8],
) -> Result<(), ApiError> {
    let Some(scenario) = headers.get(SCENARIO) else { return Ok(()) };
    let scenario = scenario.to_str().unwrap_or_default();
    let once = scenario.strip_suffix("-once");
    let error = match once.unwrap_or(scenario) {
        NEW_TURN_USAGE => return Ok(()),
        "throttle" => ApiError::throttled(),
        "throttle-in-stream" => ApiError::InStream(ApiError::throttled().into()),
        "overloaded" => ApiError::Overloaded,
        "out-of-credit" => ApiError::OutOfCredit,
        "ramp-limit" => ApiError::RampLimited,
        "tier-limit" => ApiError::TierLimited,
        "schema-limit" => ApiError::SchemaLimited,
        _ => {
            return Err(ApiError::Invalid(format!(
                "{SCENARIO} is {scenario:?}; use throttle, throttle-in-stream, overloaded, \
                 out-of-credit, ramp-limit, tier-limit, schema-limit or {NEW_TURN_USAGE}."
            )));
        }
    };
    if once.is_some() && !provider.is_first_send(body) { Ok(()) } else { Err(error) }
}
