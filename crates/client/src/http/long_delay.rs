//! Makes a client fail at once, where it would otherwise sleep in silence through a long `Retry-After`.

use std::time::Duration;

use http::{HeaderValue, StatusCode};
use reqwest::Response;

use super::reply;

pub(super) const MAX_SDK_DELAY: Duration = Duration::from_mins(10);

/// Anthropic's SDKs obey any delay unless they are told not to retry. Codex obeys that of any 429, and
/// shows the message only of a 400.
pub(super) fn forbid_long_delay(mut response: Response, is_codex: bool) -> Response {
    if response.status().is_success() || reply::head(&response).retry_after() <= Some(MAX_SDK_DELAY)
    {
        return response;
    }
    response.headers_mut().insert(super::SHOULD_RETRY, HeaderValue::from_static("false"));
    if !is_codex {
        return response;
    }
    let mut response = http::Response::from(response);
    *response.status_mut() = StatusCode::BAD_REQUEST;
    response.into()
}
