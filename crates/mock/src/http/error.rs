//! Failures, in each vendor's envelope.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream;
use serde_json::{Value, json};

use super::generation::{named, sse};
use super::header_map;
use crate::{RateHeaders, Refusal, Vendor};

const THROTTLE_RETRY_AFTER: Duration = Duration::from_secs(2);
const TIER_RETRY_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(super) enum ApiError {
    Invalid(String),
    UnknownModel(String),
    UnknownPath,
    UnknownResponse,
    WrongKey(String),
    TooLarge,
    Overloaded,
    OutOfCredit,
    /// Traffic has grown too fast.
    RampLimited,
    /// OpenAI's flex tier has no capacity, or Anthropic's fast mode is at its own limit.
    TierLimited,
    /// Anthropic has compiled too many schemas.
    SchemaLimited,
    /// The error is delivered as events in a 200.
    InStream(Box<ApiError>),
    RateLimited {
        message: String,
        headers: Option<Box<RateHeaders>>,
        retry_after: Option<Duration>,
    },
}

impl ApiError {
    pub fn throttled() -> Self {
        Self::RateLimited {
            message: "Rate limit exceeded.".to_owned(),
            headers: None,
            retry_after: Some(THROTTLE_RETRY_AFTER),
        }
    }

    pub fn refused(refusal: Refusal, retry_after: Option<Duration>) -> Self {
        let message = refusal.to_string();
        match refusal {
            Refusal::UnknownModel(_) => Self::UnknownModel(message),
            Refusal::ContextExceeded { .. } => Self::Invalid(message),
            Refusal::RateLimited { headers, .. } => {
                Self::RateLimited { message, headers, retry_after }
            }
        }
    }
}

/// The vendor's front puts it into words.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

impl ApiError {
    pub fn in_words_of(self, vendor: Vendor) -> Response {
        let is_in_stream = matches!(self, Self::InStream(_));
        let (status, headers, body) = self.into_parts(vendor);
        match is_in_stream {
            true => build_failed_stream(vendor, headers, &body["error"]),
            false => (status, headers, Json(body)).into_response(),
        }
    }

    fn into_parts(self, vendor: Vendor) -> (StatusCode, HeaderMap, Value) {
        const INVALID: &str = "invalid_request_error";
        let (mut rate_headers, mut wait) = (None, None);
        let mut headers = HeaderMap::new();
        let (status, kind, code, mut message) = match (self, vendor) {
            (Self::InStream(error), _) => return error.into_parts(vendor),
            (Self::RampLimited, _) => {
                let is_anthropic = vendor == Vendor::Anthropic;
                let code = if is_anthropic { "ramp_limit_exceeded" } else { "slow_down" };
                (429, "rate_limit_error", Some(code), "Traffic is growing too fast.".into())
            }
            (Self::TierLimited, Vendor::Anthropic) => {
                wait = Some(TIER_RETRY_AFTER);
                headers.insert("anthropic-fast-output-tokens-limit", 100_000.into());
                headers.insert("anthropic-fast-output-tokens-remaining", 0.into());
                (429, "rate_limit_error", None, "Rate limit exceeded.".into())
            }
            (Self::TierLimited, _) => {
                wait = Some(TIER_RETRY_AFTER);
                (429, "rate_limit_error", Some("flex_unavailable"), "Flex has no capacity.".into())
            }
            (Self::SchemaLimited, _) => {
                wait = Some(TIER_RETRY_AFTER);
                let code = Some("schema_compilation_rate_limit_exceeded");
                (429, "rate_limit_error", code, "Too many schemas were compiled.".into())
            }
            (Self::Invalid(message), _) => (400, INVALID, None, message),
            (Self::UnknownModel(message), _) => (404, INVALID, Some("model_not_found"), message),
            (Self::UnknownPath, _) => (404, INVALID, None, "Resource not found.".into()),
            (Self::UnknownResponse, _) => (404, INVALID, None, "No response has that id.".into()),
            (Self::WrongKey(key), _) => (
                401,
                "authentication_error",
                Some("invalid_api_key"),
                format!("Incorrect API key provided: {key}."),
            ),
            (Self::TooLarge, _) => {
                (413, "payload_too_large", None, "A background body may be at most 1 MiB.".into())
            }
            (Self::Overloaded, Vendor::Anthropic) => {
                (529, "overloaded_error", None, "Overloaded".into())
            }
            (Self::Overloaded, Vendor::Azure) => (
                429,
                "rate_limit_error",
                Some("429"),
                "The system is experiencing high demand.".into(),
            ),
            (Self::Overloaded, _) => (
                503,
                "server_error",
                Some("server_is_overloaded"),
                "The server is overloaded.".into(),
            ),
            (Self::OutOfCredit, Vendor::Anthropic) => (
                429,
                "rate_limit_error",
                Some("enforced_spend_limit_reached"),
                "The month's cap is spent.".into(),
            ),
            (Self::OutOfCredit, _) => {
                (429, "insufficient_quota", Some("insufficient_quota"), "Check your plan.".into())
            }
            (Self::RateLimited { message, headers, retry_after }, _) => {
                (rate_headers, wait) = (headers.map(|headers| *headers), retry_after);
                let code = if vendor == Vendor::Azure { "429" } else { "rate_limit_exceeded" };
                (429, "rate_limit_error", Some(code), message)
            }
        };
        headers.extend(header_map(rate_headers));
        if let Some(wait) = wait {
            let seconds = wait.as_secs_f64().ceil() as u64;
            headers.insert(header::RETRY_AFTER, seconds.into());
            if vendor == Vendor::Azure {
                headers.insert("retry-after-ms", (wait.as_millis() as u64).into());
            }
            message += &match vendor {
                Vendor::OpenAi => format!(" Please try again in {}s.", wait.as_secs_f64()),
                _ => format!(" Please retry after {seconds} seconds."),
            };
        }
        let body = match vendor {
            Vendor::Anthropic => {
                json!({ "type": "error", "error": { "type": kind, "message": message, "details": { "error_code": code } } })
            }
            Vendor::Azure => json!({ "error": { "code": code, "message": message } }),
            Vendor::Meta | Vendor::OpenAi => {
                json!({ "error": { "message": message, "type": kind, "param": null, "code": code } })
            }
        };
        (StatusCode::from_u16(status).expect("a valid status"), headers, body)
    }
}

/// A Responses stream that fails before any output. Azure also sends `Retry-After` and an `error`
/// event, and OpenAI states the delay only in the message.
fn build_failed_stream(vendor: Vendor, mut headers: HeaderMap, error: &Value) -> Response {
    let build_event = |name, status, error: Value| {
        named(
            name,
            json!({ "response": { "id": "resp_refused", "status": status, "error": error } }),
        )
    };
    let mut events = vec![build_event("response.created", "in_progress", Value::Null)];
    let mut error = json!({ "code": "rate_limit_exceeded", "message": error["message"] });
    if vendor == Vendor::Azure {
        events.push(named("error", json!({ "error": error.take() })));
    } else {
        headers.remove(header::RETRY_AFTER);
    }
    events.push(build_event("response.failed", "failed", error));
    (headers, sse(stream::iter(events))).into_response()
}
