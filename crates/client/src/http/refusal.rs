//! Our own refusals, in the provider's error shape.

use std::time::Duration;

use http::{StatusCode, header};
use serde_json::json;

use crate::{Code, Error};

/// A call that quotapool itself turns away. As a response it has an `x-quotapool-error` header,
/// and tells the official SDKs not to retry.
#[derive(Clone, Debug)]
pub struct Refusal {
    status: StatusCode,
    code: String,
    message: String,
    retry_after: Option<Duration>,
    retryable: bool,
}

impl Refusal {
    pub fn new(status: StatusCode, code: &str, message: impl Into<String>) -> Self {
        Self {
            status,
            code: code.into(),
            message: message.into(),
            retry_after: None,
            retryable: false,
        }
    }

    /// Leaves the SDK free to retry, as it would have after the same failure without us.
    pub fn retryable(self) -> Self {
        Self { retryable: true, ..self }
    }

    pub(super) fn with_retry_after(self, delay: Duration) -> Self {
        Self { retry_after: Some(delay), ..self }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    pub fn too_large(what: &str, max_bytes: usize) -> Self {
        let message = format!("{what} may be at most {} MiB", max_bytes >> 20);
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", message)
    }

    /// A WebSocket's calls cannot be metered. For the Responses API, clients take this status as
    /// the sign to use plain HTTP.
    pub fn websocket() -> Self {
        let message = "calls over a WebSocket cannot be metered; make them over plain HTTP";
        Self::new(StatusCode::UPGRADE_REQUIRED, "websocket_not_supported", message)
    }

    pub fn into_response(self) -> http::Response<String> {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let message = format!("quotapool: {}", self.message);
        // The outer `type` makes it Anthropic's envelope as well as OpenAI's.
        let error = json!({ "message": message, "type": kind, "param": null, "code": self.code });
        let mut response = http::Response::builder()
            .status(self.status)
            .header(header::CONTENT_TYPE, "application/json")
            .header(super::SHOULD_RETRY, self.retryable.to_string())
            .header(super::ERROR, self.code);
        if let Some(wait) = self.retry_after {
            response = response.header(header::RETRY_AFTER, wait.as_secs_f64().ceil() as u64);
        }
        let body = json!({ "type": "error", "error": error }).to_string();
        response.body(body).expect("codes are plain words")
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let (status, code) = match &error {
            Error::Denied { retry_after, .. } => {
                let refusal =
                    Self::new(StatusCode::TOO_MANY_REQUESTS, "pool_full", error.to_string());
                return refusal.with_retry_after(*retry_after);
            }
            // The coordinator's advice is for gRPC. Here it would displace the provider's key.
            Error::Rejected { code: Code::Unauthenticated, .. } => {
                let message = "the quotapool token is missing or matches no caller; send it as \
                               the API key or as `x-quotapool-token`, or start the gateway with --token";
                return Self::new(StatusCode::UNAUTHORIZED, "invalid_token", message);
            }
            Error::Rejected { code, .. } => match code {
                Code::NotFound => (StatusCode::NOT_FOUND, "model_not_found"),
                Code::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid_request"),
                Code::PermissionDenied => (StatusCode::FORBIDDEN, "permission_denied"),
                Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "limit_reached"),
                _ => (StatusCode::INTERNAL_SERVER_ERROR, "internal"),
            },
            Error::Setting(_) => (StatusCode::BAD_REQUEST, "invalid_request"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "coordinator_unavailable"),
        };
        Self::new(status, code, error.to_string())
    }
}
