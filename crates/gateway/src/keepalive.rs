//! Keeps a queued stream alive behind a load balancer that closes silent connections.
//!
//! Bytes can only follow a status, so this answers 200 before the provider has. A failure then
//! arrives as an `error` event, which the official SDKs raise.

use std::time::Duration;

use axum::{
    body::Body,
    http::header,
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, future::BoxFuture, stream};
use tokio::time::timeout;

use crate::in_flight::Summary;

const COMMENT: &[u8] = b": waiting\n\n";
const MAX_ERROR_BYTES: usize = 1 << 20;

/// The response if it comes within `interval`, or is to no stream. Otherwise a stream that has a
/// comment at each interval until then.
pub(crate) async fn respond(
    mut response: BoxFuture<'static, Response>,
    summary: &Summary,
    interval: Duration,
) -> Response {
    loop {
        match timeout(interval, &mut response).await {
            Ok(response) => return response,
            Err(_) if summary.get().is_some_and(|call| call.streams) => break,
            Err(_) => {}
        }
    }
    let rest = stream::unfold(Some(response), move |response| async move {
        let mut response = response?;
        Some(match timeout(interval, &mut response).await {
            Ok(answer) => (as_events(answer).await, None),
            Err(_) => (Body::from(COMMENT), Some(response)),
        })
    });
    let bodies = stream::iter([Body::from(COMMENT)]).chain(rest);
    let headers =
        [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
    (headers, Body::from_stream(bodies.flat_map(Body::into_data_stream))).into_response()
}

async fn as_events(response: Response) -> Body {
    let status = response.status();
    if status.is_success() {
        return response.into_body();
    }
    let body = axum::body::to_bytes(response.into_body(), MAX_ERROR_BYTES).await;
    let error = serde_json::from_slice::<serde_json::Value>(&body.unwrap_or_default());
    let error = error.ok().filter(|error| error.get("error").is_some()).unwrap_or_else(
        || serde_json::json!({ "error": { "message": format!("the provider answered {status}") } }),
    );
    format!("event: error\ndata: {error}\n\n").into()
}
