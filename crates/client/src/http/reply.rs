//! Reads a provider's response on its way to the caller.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{future::BoxFuture, stream};
use http::{header, response::Parts};
use http_body_util::BodyExt;
use quotapool_proto::ProviderResponse;
use reqwest::{Body, Response, ResponseBuilderExt};
use serde_json::json;
use tokio::time::{Instant, timeout_at};

use super::{
    events::{self, Events},
    output::is_opening_event,
    reading::Reading,
    stream_error::StreamError,
};

/// A reply that takes longer than this to arrive is passed on as it comes.
const PROMPT: Duration = Duration::from_millis(100);
/// A stream's opening events are withheld for at most this long, in case a refusal follows them.
const OPENING_TIMEOUT: Duration = Duration::from_secs(5);
/// A stream with no event by then is taken to be reasoning in silence.
const FIRST_EVENT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_OPENING_BYTES: usize = 16 << 20;
/// Past this, a reply is passed on unread.
const MAX_READ_BYTES: usize = 256 << 20;
const MEDIA_TYPES: [&str; 4] = ["audio/", "image/", "video/", "application/octet-stream"];

fn has_type(response: &Response, start: &str) -> bool {
    let content_type = response.headers().get(header::CONTENT_TYPE);
    content_type
        .is_some_and(|name| name.as_bytes().to_ascii_lowercase().starts_with(start.as_bytes()))
}

pub(super) fn is_stream(response: &Response) -> bool {
    response.status().is_success() && has_type(response, "text/event-stream")
}

fn is_media(response: &Response) -> bool {
    MEDIA_TYPES.iter().any(|start| has_type(response, start))
}

/// What the coordinator is told: the status and the rate-limit headers.
pub(super) fn head(response: &Response) -> ProviderResponse {
    ProviderResponse::new(response.status(), response.headers())
}

/// Only a 429's body is passed on: other errors may quote the prompt or the key.
pub(super) fn add_error_body(head: &mut ProviderResponse, body: &[u8]) {
    if head.status == 429 {
        head.error_body = String::from_utf8_lossy(
            &body[..body.len().min(ProviderResponse::MAX_ERROR_BODY_BYTES)],
        )
        .into();
    }
}

fn take_apart(response: Response) -> (Parts, Body) {
    let with_url = http::Response::builder().url(response.url().clone());
    let (mut parts, body) = http::Response::<Body>::from(response).into_parts();
    parts.extensions.extend(with_url.extensions_ref().cloned().unwrap_or_default());
    (parts, body)
}

/// Reads a whole body, and returns it with a response that still has it.
pub(super) async fn buffer(response: Response) -> reqwest::Result<(Response, Bytes)> {
    let (parts, body) = take_apart(response);
    let bytes = body.collect().await?.to_bytes();
    Ok((http::Response::from_parts(parts, bytes.clone()).into(), bytes))
}

/// A response, and the bytes that have been read of its body.
pub(super) enum Arrival {
    /// The response still has them.
    Whole(Response, Bytes),
    /// The response has only the rest, and is for [`tap`].
    Ongoing(Response, Bytes),
}

/// Reads an error, or a reply that comes promptly. A provider may instead keep a slow reply alive
/// with blanks, which the caller must get too. If the call `may_retry`, a stream's opening is read too.
pub(super) async fn arrive(response: Response, may_retry: bool) -> reqwest::Result<Arrival> {
    if !response.status().is_success() {
        return buffer(response).await.map(|(response, bytes)| Arrival::Whole(response, bytes));
    } else if is_stream(&response) && may_retry {
        return read_opening(response).await;
    } else if is_stream(&response) || is_media(&response) {
        return Ok(Arrival::Ongoing(response, Bytes::new()));
    }
    let (parts, mut body) = take_apart(response);
    let (mut bytes, deadline) = (BytesMut::new(), Instant::now() + PROMPT);
    while let Ok(frame) = timeout_at(deadline, body.frame()).await {
        let Some(frame) = frame.transpose()? else {
            let bytes = bytes.freeze();
            let response = http::Response::from_parts(parts, bytes.clone());
            return Ok(Arrival::Whole(response.into(), bytes));
        };
        bytes.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
    Ok(Arrival::Ongoing(http::Response::from_parts(parts, body).into(), bytes.freeze()))
}

/// Reads a stream up to its first output. A rate-limit failure before that becomes a 429, so that the
/// caller gets no event of an attempt that is retried.
async fn read_opening(response: Response) -> reqwest::Result<Arrival> {
    let (parts, mut body) = take_apart(response);
    let (mut bytes, started_at, mut timeout) =
        (BytesMut::new(), Instant::now(), FIRST_EVENT_TIMEOUT);
    let (mut events, mut reading) = (Events::default(), Reading::default());
    'frames: while bytes.len() < MAX_OPENING_BYTES
        && let Ok(Some(frame)) = timeout_at(started_at + timeout, body.frame()).await
    {
        let chunk = frame?.into_data().unwrap_or_default();
        bytes.extend_from_slice(&chunk);
        events.push(&chunk);
        timeout = OPENING_TIMEOUT;
        while let Some(event) = events.next() {
            let data = events::data(&event);
            if is_opening_event(&data) {
                continue;
            }
            reading.event(&data);
            // A failure that names no cause may be followed by an `error` event.
            if reading.is_rate_limited() || !reading.has_failed || reading.error.is_some() {
                break 'frames;
            }
        }
    }
    // Azure may name the cause in no event, but then states a delay.
    if reading.has_failed
        && reading.error.is_none()
        && parts.headers.contains_key(header::RETRY_AFTER)
    {
        reading.error = Some(StreamError::new(
            json!({ "code": "rate_limit_exceeded", "message": "Rate limit exceeded." }),
        ));
    }
    let response = Response::from(http::Response::from_parts(parts, body));
    Ok(match reading.error.as_ref().filter(|_| reading.is_rate_limited()) {
        Some(error) => {
            let (response, bytes) = replace_with_error(response, error);
            Arrival::Whole(response, bytes)
        }
        None => Arrival::Ongoing(response, bytes.freeze()),
    })
}

/// The HTTP error that a failed 200 stands for, and its body.
pub(super) fn replace_with_error(response: Response, error: &StreamError) -> (Response, Bytes) {
    let response = error.to_http_response(take_apart(response).0).map(Bytes::from);
    let bytes = response.body().clone();
    (response.into(), bytes)
}

enum Content {
    Events { events: Events, hides_usage: bool },
    Json(BytesMut),
    Unread,
}

/// What it returns is awaited before the caller gets the reply's last bytes.
type OnEnd = Box<dyn FnOnce(&Reading) -> BoxFuture<'static, ()> + Send>;

struct Tap {
    body: Body,
    first: Bytes,
    /// A caller that knows the length hangs up after the last byte, without waiting for the end.
    bytes_to_come: Option<u64>,
    content: Content,
    reading: Reading,
    on_end: Option<OnEnd>,
}

/// Passes on `first` and then the body as it comes. Calls `on_end` once it has seen the call end,
/// or the reply is dropped. With `hides_usage`, a chunk that carries only usage is left out.
pub(super) fn tap(
    response: Response,
    first: Bytes,
    hides_usage: bool,
    on_end: impl FnOnce(&Reading) -> BoxFuture<'static, ()> + Send + 'static,
) -> Response {
    let content = match (is_stream(&response), is_media(&response)) {
        (true, _) => Content::Events { events: Events::default(), hides_usage },
        (_, true) => Content::Unread,
        _ => Content::Json(BytesMut::new()),
    };
    let bytes_to_come = response.content_length().map(|rest| rest + first.len() as u64);
    let (mut parts, body) = take_apart(response);
    if matches!(content, Content::Events { hides_usage: true, .. }) {
        parts.headers.remove(header::CONTENT_LENGTH);
    }
    let on_end = Some(Box::new(on_end) as OnEnd);
    let tap = Tap { body, first, bytes_to_come, content, reading: Reading::default(), on_end };
    let chunks = stream::try_unfold(Some(tap), async |tap| match tap {
        Some(tap) => tap.next().await.map(Some),
        None => Ok(None),
    });
    http::Response::from_parts(parts, Body::wrap_stream(chunks)).into()
}

impl Tap {
    /// The next bytes for the caller, and the tap again unless they are the last.
    async fn next(mut self) -> reqwest::Result<(Bytes, Option<Self>)> {
        let chunk = match std::mem::take(&mut self.first) {
            first if !first.is_empty() => Some(first),
            _ => {
                let frame = self.body.frame().await.transpose()?;
                frame.map(|frame| frame.into_data().unwrap_or_default())
            }
        };
        let (is_over, chunk) = (chunk.is_none(), chunk.unwrap_or_default());
        self.bytes_to_come = self.bytes_to_come.map(|rest| rest.saturating_sub(chunk.len() as u64));
        let is_last = is_over || self.bytes_to_come == Some(0);
        let shown = self.read(chunk, is_last);
        // Callers hang up as soon as they have the last event.
        let has_ended = is_last || self.reading.ended || self.reading.error.is_some();
        if let Some(on_end) = self.on_end.take_if(|_| has_ended) {
            on_end(&self.reading).await;
        }
        Ok((shown, (!is_over).then_some(self)))
    }

    /// Returns what the caller is to get of it.
    fn read(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        match &mut self.content {
            Content::Events { events, hides_usage } => {
                events.push(&chunk);
                let mut whole = Vec::from_iter(std::iter::from_fn(|| events.next()));
                whole.extend(is_last.then(|| events.rest()));
                whole.retain(|event| !self.reading.event(&events::data(event)));
                if *hides_usage {
                    return whole.concat().into();
                }
            }
            Content::Json(json) if json.len() > MAX_READ_BYTES => self.content = Content::Unread,
            Content::Json(json) => {
                json.extend_from_slice(&chunk);
                if is_last {
                    self.reading.body(&json.split());
                }
            }
            Content::Unread => {}
        }
        chunk
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        if let Some(on_end) = self.on_end.take() {
            self.reading.was_cut = true;
            drop(on_end(&self.reading));
        }
    }
}
