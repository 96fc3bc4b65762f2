//! `/v1/responses`: plain, streamed, chained and background calls, and the count endpoint.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{Path, RawQuery, State};
use axum::http::HeaderMap;
use axum::response::sse::Event;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::error::ApiError;
use super::generation::{CHUNK_TEXT, CancelOnDrop, Generation, Progress, Script, done, named, sse};
use super::provider::Provider;
use super::request::{Delivery, Request};
use crate::Vendor;

pub(super) async fn create(
    State(provider): State<Arc<Provider>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, ApiError> {
    let request = Request::parse(&provider, &headers, &body)?;
    let refuses_in_stream =
        provider.settings.vendor == Vendor::Azure && request.delivery == Delivery::Streamed;
    let call = provider.start(request).map_err(|error| match error {
        ApiError::RateLimited { .. } if refuses_in_stream => ApiError::InStream(error.into()),
        _ => error,
    })?;
    let whole =
        Progress { output_tokens: call.request.output_tokens, finished: true, cancelled: false };
    let body = || match call.request.delivery {
        Delivery::Background => unfinished(&call, "queued"),
        _ => response(&call, whole),
    };
    let delta =
        json!({ "delta": CHUNK_TEXT, "item_id": "msg_1", "output_index": 0, "content_index": 0 });
    let script = || Script {
        opening: opening(&call),
        delta: named("response.output_text.delta", delta),
        closing: vec![last_event(response(&call, whole)), done()],
    };
    Ok(call.deliver(body, script).await)
}

pub(super) async fn retrieve(
    State(provider): State<Arc<Provider>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let call = provider.stored(&id)?;
    if !query.is_some_and(|query| query.contains("stream=true")) {
        return Ok(Json(response(&call, *call.progress.borrow())).into_response());
    }
    let created = opening(&call).remove(0);
    let last = async move {
        call.finished().await;
        last_event(response(&call, *call.progress.borrow()))
    };
    Ok(sse(stream::iter([created]).chain(stream::once(last)).chain(stream::iter([done()]))))
}

pub(super) async fn cancel(
    State(provider): State<Arc<Provider>>,
    Path(id): Path<String>,
) -> Result<Json<Value>, ApiError> {
    let call = provider.stored(&id)?;
    drop(CancelOnDrop(call.progress.clone()));
    call.finished().await;
    Ok(Json(response(&call, *call.progress.borrow())))
}

pub(super) async fn count(
    State(provider): State<Arc<Provider>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Json<Value>, ApiError> {
    let input_tokens = Request::parse(&provider, &headers, &body)?.input_tokens;
    Ok(Json(json!({ "object": "response.input_tokens", "input_tokens": input_tokens })))
}

fn opening(call: &Generation) -> Vec<Event> {
    let part = json!({ "type": "output_text", "text": "", "annotations": [] });
    vec![
        named("response.created", json!({ "response": unfinished(call, "in_progress") })),
        named("response.output_item.added", json!({ "output_index": 0, "item": message(&[]) })),
        named(
            "response.content_part.added",
            json!({ "output_index": 0, "content_index": 0, "part": part }),
        ),
    ]
}

fn last_event(response: Value) -> Event {
    let kind = if response["status"] == "completed" { "completed" } else { "incomplete" };
    named(&format!("response.{kind}"), json!({ "response": response }))
}

fn message(content: &[Value]) -> Value {
    json!({ "id": "msg_1", "type": "message", "role": "assistant", "content": content })
}

fn unfinished(call: &Generation, status: &str) -> Value {
    json!({
        "id": format!("resp_{}", call.serial),
        "object": "response",
        "model": call.request.model,
        "status": status,
        "output": [],
        "usage": null,
    })
}

fn response(call: &Generation, progress: Progress) -> Value {
    let Request { reported_input_tokens, cached_tokens, truncated, .. } = call.request;
    let mut response = match progress {
        Progress { finished: false, .. } => return unfinished(call, "in_progress"),
        Progress { cancelled: true, .. } => unfinished(call, "cancelled"),
        _ => unfinished(call, if truncated { "incomplete" } else { "completed" }),
    };
    response["output"] = json!([message(&[
        json!({ "type": "output_text", "text": CHUNK_TEXT, "annotations": [] })
    ])]);
    response["usage"] = json!({
        "input_tokens": reported_input_tokens,
        "input_tokens_details": { "cached_tokens": cached_tokens },
        "output_tokens": progress.output_tokens,
        "total_tokens": reported_input_tokens + progress.output_tokens,
    });
    if response["status"] == "incomplete" {
        response["incomplete_details"] = json!({ "reason": "max_output_tokens" });
    }
    response
}
