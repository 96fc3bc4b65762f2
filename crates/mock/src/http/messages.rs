//! `POST /v1/messages`. As at Anthropic, `input_tokens` leaves out cache reads and writes.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use serde_json::{Value, json};

use super::error::ApiError;
use super::generation::{CHUNK_TEXT, Script, named};
use super::provider::Provider;
use super::request::Request;

pub(super) async fn create(
    State(provider): State<Arc<Provider>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let call = provider.start(Request::parse(&provider, &headers, &body)?)?;
    let request = &call.request;
    let stop_reason = if request.truncated { "max_tokens" } else { "end_turn" };
    let unread = request.input_tokens - request.cached_tokens;
    let written = if request.prefixes.is_empty() { 0 } else { unread };
    let message = |content: Value, output_tokens: u64| {
        json!({
            "id": format!("msg_{}", call.serial),
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": content,
            "usage": {
                "input_tokens": unread - written,
                "cache_creation_input_tokens": written,
                "cache_read_input_tokens": request.cached_tokens,
                "output_tokens": output_tokens,
            },
        })
    };
    let body = || {
        let mut whole =
            message(json!([{ "type": "text", "text": CHUNK_TEXT }]), request.output_tokens);
        whole["stop_reason"] = stop_reason.into();
        whole
    };
    let script = || Script {
        opening: vec![
            named("message_start", json!({ "message": message(json!([]), 1) })),
            named(
                "content_block_start",
                json!({ "index": 0, "content_block": { "type": "text", "text": "" } }),
            ),
        ],
        delta: named(
            "content_block_delta",
            json!({ "index": 0, "delta": { "type": "text_delta", "text": CHUNK_TEXT } }),
        ),
        closing: vec![
            named("content_block_stop", json!({ "index": 0 })),
            named(
                "message_delta",
                json!({ "delta": { "stop_reason": stop_reason }, "usage": { "output_tokens": request.output_tokens } }),
            ),
            named("message_stop", json!({})),
        ],
    };
    Ok(call.deliver(body, script).await)
}
