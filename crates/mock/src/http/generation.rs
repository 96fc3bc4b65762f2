//! An accepted call, and the ways that its output is delivered.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::header_map;
use super::request::{Delivery, Request};
use crate::{Prefix, RateHeaders};

/// The text is a placeholder of no particular length; `usage` carries the size.
pub(super) const CHUNK_TEXT: &str = "mock ";

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub output_tokens: u64,
    pub cancelled: bool,
    /// The books have the call as finished.
    pub finished: bool,
}

#[derive(Clone)]
pub(super) struct Generation {
    pub serial: u64,
    pub request: Request,
    pub headers: Option<RateHeaders>,
    pub first_byte_at: Instant,
    pub progress: watch::Sender<Progress>,
}

/// A stream's events: those before the output, one for each chunk of it, and those after.
pub(super) struct Script {
    pub opening: Vec<Event>,
    pub delta: Event,
    pub closing: Vec<Event>,
}

/// Cancels a call that is still running.
pub(super) struct CancelOnDrop(pub watch::Sender<Progress>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.send_modify(|progress| progress.cancelled |= !progress.finished);
    }
}

impl Generation {
    /// What a call that chains from this one inherits.
    pub fn context_tokens(&self) -> u64 {
        self.request.input_tokens - self.request.preamble_tokens
            + self.progress.borrow().output_tokens
    }

    /// The prompt, as the cached prefix of a call that chains from this one.
    pub fn get_prompt_prefix(&self) -> Option<Prefix> {
        let tokens = self.request.input_tokens - self.request.preamble_tokens;
        self.request.prefixes.last().map(|prefix| Prefix { tokens, ..*prefix })
    }

    pub async fn finished(&self) {
        self.progress.subscribe().wait_for(|progress| progress.finished).await.ok();
    }

    /// Answers with `body` once the call has finished, or at once for a background one; or streams.
    pub async fn deliver(
        &self,
        body: impl FnOnce() -> Value,
        script: impl FnOnce() -> Script,
    ) -> Response {
        let body = match self.request.delivery {
            Delivery::Background => Json(body()).into_response(),
            Delivery::Plain => {
                self.finished().await;
                Json(body()).into_response()
            }
            Delivery::Streamed => {
                let guard =
                    self.request.stops_on_disconnect.then(|| CancelOnDrop(self.progress.clone()));
                reach(self.first_byte_at).await;
                let Script { opening, delta, closing } = script();
                let deltas = self.chunks().map(move |()| {
                    let _owned_by_stream = &guard;
                    delta.clone()
                });
                sse(stream::iter(opening).chain(deltas).chain(stream::iter(closing)))
            }
        };
        let id = [("x-request-id", format!("req_{}", self.serial))];
        (header_map(self.headers), id, body).into_response()
    }

    /// Yields whenever there is more output, and at least once, until the call has finished.
    fn chunks(&self) -> impl Stream<Item = ()> + use<> {
        stream::unfold((self.progress.subscribe(), Some(0)), async |(mut progress, sent)| {
            let sent = sent?;
            let now =
                *progress.wait_for(|now| now.finished || now.output_tokens > sent).await.ok()?;
            Some(((), (progress, (!now.finished).then_some(now.output_tokens))))
        })
    }
}

/// A timer would add a millisecond even to a time that has passed.
pub(super) async fn reach(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

pub(super) fn sse(events: impl Stream<Item = Event> + Send + 'static) -> Response {
    Sse::new(events.map(Ok::<_, Infallible>)).into_response()
}

pub(super) fn named(kind: &str, mut data: Value) -> Event {
    data["type"] = kind.into();
    Event::default().event(kind).data(data.to_string())
}

pub(super) fn done() -> Event {
    Event::default().data("[DONE]")
}
