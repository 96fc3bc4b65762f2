//! An error that arrives inside a 200, as the HTTP response that it stands for.

use std::collections::HashMap;

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header, response::Parts};
use quotapool_proto::ProviderResponse;
use serde_json::{Value, json};

const RATE_LIMIT_NAMES: [&str; 7] = [
    "rate_limit_exceeded",
    "rate_limit_error",
    "slow_down",
    "too_many_requests",
    "429",
    "flex_unavailable",
    "resource_unavailable",
];
const SERVER_ERROR_NAMES: [&str; 6] = [
    "overloaded_error",
    "server_is_overloaded",
    "service_overloaded",
    "no_capacity",
    "server_error",
    "api_error",
];

#[derive(Debug)]
pub(super) struct StreamError {
    pub status: StatusCode,
    error: Value,
}

impl StreamError {
    pub fn new(error: Value) -> Self {
        let has_name = |names: &[&str]| {
            [&error["code"], &error["type"]]
                .into_iter()
                .any(|name| names.contains(&&*format_value(name)))
        };
        let status = match () {
            () if has_name(&RATE_LIMIT_NAMES) => StatusCode::TOO_MANY_REQUESTS,
            () if has_name(&SERVER_ERROR_NAMES) => StatusCode::SERVICE_UNAVAILABLE,
            () => StatusCode::BAD_REQUEST,
        };
        Self { status, error }
    }

    pub fn is_rate_limit(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS
    }

    /// What the coordinator is told, given the headers of the 200. Only a 429's body is passed on.
    pub fn to_provider_response(&self, headers: &HeaderMap) -> ProviderResponse {
        let mut headers = headers.clone();
        self.add_headers(&mut headers);
        let mut response = ProviderResponse::new(self.status, &headers);
        super::reply::add_error_body(&mut response, self.format_body().as_bytes());
        response
    }

    /// Replaces the 200 that it arrived in.
    pub fn to_http_response(&self, mut parts: Parts) -> http::Response<String> {
        if let Some(delay) = self.to_provider_response(&parts.headers).retry_after() {
            parts.headers.insert(header::RETRY_AFTER, (delay.as_secs_f64().ceil() as u64).into());
            parts.headers.insert("retry-after-ms", (delay.as_millis() as u64).into());
        }
        self.add_headers(&mut parts.headers);
        parts.status = self.status;
        parts.headers.remove(header::CONTENT_LENGTH);
        parts.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        http::Response::from_parts(parts, self.format_body())
    }

    /// The outer `type` makes it Anthropic's envelope as well as OpenAI's.
    fn format_body(&self) -> String {
        json!({ "type": "error", "error": self.error }).to_string()
    }

    fn add_headers(&self, headers: &mut HeaderMap) {
        let stated: HashMap<String, Value> =
            serde_json::from_value(self.error["headers"].clone()).unwrap_or_default();
        for (name, value) in stated {
            if let Ok(name) = HeaderName::try_from(name)
                && ProviderResponse::reads_header(name.as_str())
                && let Ok(value) = HeaderValue::try_from(format_value(&value))
            {
                headers.insert(name, value);
            }
        }
    }
}

fn format_value(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}
