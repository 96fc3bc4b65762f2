//! The fleet's HTTP client for the mock provider.

use std::time::Duration;

use quotapool_client::{ProviderResponse, proto::Usage};
use quotapool_mock::{Statement, Totals, test_headers};
use reqwest::{Response, StatusCode};
use serde_json::{Value, json};

use super::FleetError;
use crate::{CallSpec, workload::Turn};

#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    pub spec: CallSpec,
    pub turn: Turn,
    pub output_cap: u64,
}

impl Call {
    pub fn get_session_id(&self) -> Option<String> {
        self.spec.session_index.map(|_| format!("session {}", self.turn.run_id))
    }
}

/// Where a call is sent instead of to the provider, and the caller that it names.
pub(super) struct GatewayRoute<'a> {
    pub origin: &'a str,
    pub caller: &'a str,
}

pub(super) enum Answer {
    Accepted { head: ProviderResponse, stream: Response },
    RateLimited(ProviderResponse),
}

pub(super) struct Provider {
    http: reqwest::Client,
    origin: String,
    model: String,
}

impl Provider {
    pub fn new(origin: &str, model: &str) -> Result<Self, FleetError> {
        // Fails only if the process has already chosen its cryptography, which serves as well.
        #[allow(deprecated, reason = "reqwest needs a provider, but the mock speaks plain HTTP")]
        rustls::crypto::ring::default_provider().install_default().ok();
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?,
            origin: origin.trim_end_matches('/').to_owned(),
            model: model.to_owned(),
        })
    }

    /// The provider's window, and its totals for the fleet's model.
    pub async fn books(&self) -> Result<(Duration, Totals), FleetError> {
        let response = self.http.get(format!("{}/mock/books", self.origin)).send().await?;
        let statement: Statement = response.error_for_status()?.json().await?;
        let totals = statement.models.get(&self.model);
        let totals = totals.ok_or_else(|| FleetError::UnknownModel(self.model.clone()))?;
        Ok((Duration::from_secs_f64(statement.window_seconds), *totals))
    }

    /// Starts a streamed call, and returns at its first byte.
    pub async fn send(
        &self,
        call: Call,
        gateway: Option<GatewayRoute<'_>>,
    ) -> Result<Answer, FleetError> {
        // Headers give the sizes. The first message only tells conversations apart.
        let input = json!([{ "role": "user", "content": format!("Task {}", call.turn.run_id) }]);
        let body = json!({ "model": self.model, "input": input, "max_output_tokens": call.output_cap, "stream": true });
        let origin = gateway.as_ref().map_or(&*self.origin, |gateway| gateway.origin);
        let mut request = self
            .http
            .post(format!("{origin}/v1/responses"))
            .header(test_headers::INPUT_TOKENS, call.spec.input_tokens)
            .header(test_headers::CACHED_TOKENS, call.spec.cached_tokens)
            .header(test_headers::OUTPUT_TOKENS, call.spec.output_tokens);
        if let Some(session_id) = call.get_session_id() {
            request = request.header(test_headers::SESSION, session_id);
        }
        if let Some(duration) = call.spec.duration {
            request = request.header(test_headers::DURATION_MS, duration.as_millis() as u64);
        }
        if let Some(gateway) = gateway {
            request = request
                .header("x-quotapool-input-tokens", call.spec.input_tokens)
                .header("x-quotapool-caller", gateway.caller);
        }
        let response = request.json(&body).send().await?;
        let head = head(&response);
        match response.status() {
            StatusCode::OK => Ok(Answer::Accepted { head, stream: response }),
            StatusCode::TOO_MANY_REQUESTS => {
                let error_body = response.text().await?;
                Ok(Answer::RateLimited(ProviderResponse { error_body, ..head }))
            }
            _ => {
                let body = response.text().await?;
                Err(FleetError::UnexpectedAnswer { status: head.status, body })
            }
        }
    }
}

/// Reads a stream to its end, for the usage in its final event.
pub(super) async fn read_usage(stream: Response) -> Result<Usage, FleetError> {
    let status = stream.status().as_u16().into();
    let body = stream.text().await?;
    let usage = body.lines().rev().find_map(|line| {
        let event: Value = serde_json::from_str(line.strip_prefix("data:")?).ok()?;
        let usage = &event["response"]["usage"];
        Some(Usage {
            input_tokens: usage["input_tokens"].as_u64()?,
            output_tokens: usage["output_tokens"].as_u64()?,
            cached_input_tokens: usage["input_tokens_details"]["cached_tokens"].as_u64()?,
        })
    });
    usage.ok_or(FleetError::UnexpectedAnswer { status, body })
}

fn head(response: &Response) -> ProviderResponse {
    let headers = response.headers().iter();
    ProviderResponse {
        status: response.status().as_u16().into(),
        headers: headers
            .filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.to_owned())))
            .collect(),
        error_body: String::new(),
    }
}
