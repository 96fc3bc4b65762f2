//! `POST /v1/chat/completions`. A stream carries usage only when asked to.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::response::sse::Event;
use serde_json::{Value, json};

use super::error::ApiError;
use super::generation::{CHUNK_TEXT, Script, done};
use super::provider::Provider;
use super::request::Request;

pub(super) async fn create(
    State(provider): State<Arc<Provider>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let call = provider.start(Request::parse(&provider, &headers, &body)?)?;
    let request = &call.request;
    let finish_reason = if request.truncated { "length" } else { "stop" };
    let message = json!({ "role": "assistant", "content": CHUNK_TEXT });
    let usage = json!({
        "prompt_tokens": request.input_tokens,
        "completion_tokens": request.output_tokens,
        "total_tokens": request.input_tokens + request.output_tokens,
        "prompt_tokens_details": { "cached_tokens": request.cached_tokens },
    });
    let completion = |object: &str, choices: Value, usage: &Value| {
        let id = format!("chatcmpl_{}", call.serial);
        json!({ "id": id, "object": object, "created": 0, "model": request.model, "choices": choices, "usage": usage })
    };
    let chunk = |choices, usage| {
        Event::default().data(completion("chat.completion.chunk", choices, usage).to_string())
    };
    let body = || {
        let choice = json!({ "index": 0, "message": message, "finish_reason": finish_reason });
        completion("chat.completion", json!([choice]), &usage)
    };
    let script = || {
        let last = json!([{ "index": 0, "delta": {}, "finish_reason": finish_reason }]);
        let counts = request.include_usage.then(|| chunk(json!([]), &usage));
        Script {
            opening: Vec::new(),
            delta: chunk(json!([{ "index": 0, "delta": message }]), &Value::Null),
            closing: [Some(chunk(last, &Value::Null)), counts, Some(done())]
                .into_iter()
                .flatten()
                .collect(),
        }
    };
    Ok(call.deliver(body, script).await)
}
