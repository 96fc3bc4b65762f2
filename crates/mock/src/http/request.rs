//! Reads and sizes a call to any of the three APIs.

use std::time::Duration;

use axum::http::HeaderMap;
use serde::Deserialize;
use serde_json::Value;

use super::error::ApiError;
use super::front::DEPLOYMENT;
use super::generation::Generation;
use super::prefixes::{list_prefixes, remove_cache_markers};
use super::provider::Provider;
use super::{scenario, test_headers};
use crate::{Call, Prefix, Vendor};

const BYTES_PER_TOKEN: u64 = 4;
const ATTACHMENT_TOKENS: u64 = 1_262;
const DEFAULT_OUTPUT_TOKENS: u64 = 64;
const MIN_OUTPUT_CAP: u64 = 16;
const MAX_BACKGROUND_BYTES: usize = 1 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    model: Option<String>,
    #[serde(alias = "messages")]
    input: Value,
    #[serde(alias = "system")]
    instructions: Value,
    tools: Value,
    previous_response_id: Option<String>,
    #[serde(alias = "max_tokens", alias = "max_completion_tokens")]
    max_output_tokens: Option<u64>,
    stream: Option<bool>,
    stream_options: Value,
    background: Option<bool>,
    cache_control: Value,
    thread: Value,
    speed: Value,
    completion_window: Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Plain,
    Streamed,
    Background,
}

#[derive(Clone)]
pub(super) struct Request {
    pub model: String,
    pub delivery: Delivery,
    /// All that is charged, a chain's earlier turns included.
    pub input_tokens: u64,
    /// What `usage` shows of it.
    pub reported_input_tokens: u64,
    pub cached_tokens: u64,
    /// Empty for a call that does not ask Anthropic to cache its prompt.
    pub prefixes: Vec<Prefix>,
    /// A provider stops a stream when its client disconnects, unless it stores the response regardless.
    pub stops_on_disconnect: bool,
    has_separate_limit: bool,
    /// Instructions and tools, which a chain does not carry over.
    pub preamble_tokens: u64,
    pub output_tokens: u64,
    /// The cap cut the output short.
    pub truncated: bool,
    pub include_usage: bool,
    pub duration: Option<Duration>,
    max_output_tokens: Option<u64>,
}

impl Request {
    pub fn parse(provider: &Provider, headers: &HeaderMap, bytes: &[u8]) -> Result<Self, ApiError> {
        scenario::force_failure(provider, headers, bytes)?;
        let mut body: Body = serde_json::from_slice(bytes)
            .map_err(|error| ApiError::Invalid(format!("Invalid request body: {error}.")))?;
        let deployment =
            headers.get(DEPLOYMENT).and_then(|name| name.to_str().ok()).map(String::from);
        let vendor = provider.settings.vendor;
        let Some(model) = deployment.or(body.model) else {
            return invalid("The request names no model.");
        };
        if vendor != Vendor::Anthropic
            && body.max_output_tokens.is_some_and(|cap| cap < MIN_OUTPUT_CAP)
        {
            return invalid(format!("max_output_tokens must be at least {MIN_OUTPUT_CAP}."));
        }
        let delivery = match (body.stream == Some(true), body.background == Some(true)) {
            (false, false) => Delivery::Plain,
            (true, false) => Delivery::Streamed,
            (true, true) if vendor != Vendor::Meta => Delivery::Streamed,
            (false, true) if vendor == Vendor::Meta && bytes.len() > MAX_BACKGROUND_BYTES => {
                return Err(ApiError::TooLarge);
            }
            (false, true) => Delivery::Background,
            (true, true) => return invalid("A background call cannot stream."),
        };
        let previous_id =
            body.previous_response_id.as_deref().or(body.thread["previous_message_id"].as_str());
        let previous = previous_id.map(|id| provider.stored(id)).transpose()?;
        let inherited = previous.as_ref().map_or(0, Generation::context_tokens);
        let mut parts = vec![&mut body.tools, &mut body.instructions];
        match &mut body.input {
            Value::Array(messages) => parts.extend(messages),
            text => parts.push(text),
        }
        let has_marker = parts
            .iter_mut()
            .fold(!body.cache_control.is_null(), |found, part| remove_cache_markers(part) | found);
        let mut cached_tokens = number(headers, test_headers::CACHED_TOKENS)?.unwrap_or(0);
        let prefixes = match headers.get(test_headers::SESSION) {
            Some(session) => {
                vec![Prefix::from_session(session, std::mem::take(&mut cached_tokens))]
            }
            None if vendor == Vendor::Anthropic && !has_marker => Vec::new(),
            None => list_prefixes(previous.and_then(|call| call.get_prompt_prefix()), &parts),
        };
        let preamble_tokens = tokens(&body.instructions) + tokens(&body.tools);
        let sent = number(headers, test_headers::INPUT_TOKENS)?
            .unwrap_or_else(|| preamble_tokens + tokens(&body.input));
        let wanted = number(headers, test_headers::OUTPUT_TOKENS)?.unwrap_or(DEFAULT_OUTPUT_TOKENS);
        let output_tokens = body.max_output_tokens.map_or(wanted, |cap| wanted.min(cap));
        Ok(Self {
            model,
            delivery,
            input_tokens: inherited + sent,
            reported_input_tokens: if headers
                .get(test_headers::SCENARIO)
                .is_some_and(|name| name == scenario::NEW_TURN_USAGE)
            {
                sent
            } else {
                inherited + sent
            },
            cached_tokens,
            prefixes,
            stops_on_disconnect: vendor != Vendor::Meta && body.background != Some(true),
            has_separate_limit: match vendor {
                Vendor::OpenAi => matches!(body.completion_window.as_str(), Some("2h" | "8h")),
                Vendor::Anthropic => body.speed == "fast",
                Vendor::Meta | Vendor::Azure => false,
            },
            preamble_tokens: preamble_tokens.min(sent),
            output_tokens,
            truncated: output_tokens < wanted,
            include_usage: body.stream_options["include_usage"] == true,
            duration: number(headers, test_headers::DURATION_MS)?.map(Duration::from_millis),
            max_output_tokens: body.max_output_tokens,
        })
    }

    pub fn call(&self) -> Call<'_> {
        Call {
            model: &self.model,
            input_tokens: self.input_tokens,
            prefixes: &self.prefixes,
            cached_tokens: self.cached_tokens,
            has_separate_limit: self.has_separate_limit,
            max_output_tokens: self.max_output_tokens,
            background: self.delivery == Delivery::Background,
        }
    }
}

fn invalid<T>(message: impl Into<String>) -> Result<T, ApiError> {
    Err(ApiError::Invalid(message.into()))
}

/// Held to 32 bits, so that no sum in the books can overflow.
fn number(headers: &HeaderMap, name: &str) -> Result<Option<u64>, ApiError> {
    let Some(value) = headers.get(name) else { return Ok(None) };
    match value.to_str().ok().and_then(|text| text.parse::<u32>().ok()) {
        Some(number) => Ok(Some(number.into())),
        None => invalid(format!("{name} is {value:?}; use a whole number up to {}.", u32::MAX)),
    }
}

pub(super) fn tokens(value: &Value) -> u64 {
    match value {
        Value::String(text) if text.starts_with("data:") => ATTACHMENT_TOKENS,
        Value::String(text) => (text.len() as u64).div_ceil(BYTES_PER_TOKEN),
        Value::Array(items) => items.iter().map(tokens).sum(),
        Value::Object(fields) => fields.values().map(tokens).sum(),
        Value::Null | Value::Bool(_) | Value::Number(_) => 0,
    }
}
