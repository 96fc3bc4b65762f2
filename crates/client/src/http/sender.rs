//! The way to the provider.

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{Extensions, HeaderValue, Method, header};
use http_body_util::BodyExt;
use quotapool_proto::Priority;
use reqwest::{Body, Request, Response};
use reqwest_middleware::Next;
use sha2::{Digest, Sha256};
use tokio::{
    sync::{Semaphore, SemaphorePermit, oneshot},
    time::timeout,
};

use super::{Failure, body::CallBody, route::Api};

const KEY_HEADERS: [&str; 3] = ["authorization", "x-api-key", "api-key"];
/// A connection that is slower than this holds up no other.
const MAX_TURN: Duration = Duration::from_secs(1);

/// Turns at opening a connection. A thousand TLS handshakes at once would all end late, whereas a
/// call that has waited for its turn can still hand a stale grant back.
pub(super) struct Turns([Semaphore; 3]);

impl Turns {
    pub fn new(at_once: usize) -> Self {
        Self([(); 3].map(|()| Semaphore::new(at_once)))
    }

    pub async fn take(&self, priority: Priority) -> SemaphorePermit<'_> {
        self.0[priority as usize - 1].acquire().await.expect("it is never closed")
    }
}

pub(super) struct Turn<'a> {
    pub permit: SemaphorePermit<'a>,
    pub arrive_by: Option<Instant>,
}

impl Turn<'_> {
    async fn hold_until(self, mut connected: oneshot::Receiver<()>) {
        let in_time = timeout(MAX_TURN, &mut connected).await;
        drop(self.permit);
        let outcome = match in_time {
            Ok(outcome) => outcome,
            Err(_) => connected.await,
        };
        let Some(arrive_by) = self.arrive_by.filter(|_| outcome.is_ok()) else { return };
        match arrive_by.checked_duration_since(Instant::now()) {
            Some(spare) => {
                tracing::debug!(spare_ms = spare.as_millis(), "a call left within its grant")
            }
            None => {
                let late_ms = arrive_by.elapsed().as_millis();
                tracing::warn!(
                    late_ms,
                    "a call left after its grant: the provider was slow to connect"
                );
            }
        }
    }
}

pub(super) struct Sender<'a, 'b> {
    pub request: Request,
    pub extensions: &'a mut Extensions,
    pub next: Next<'b>,
}

impl Sender<'_, '_> {
    pub async fn pass_on(self) -> Result<Response, Failure> {
        Ok(self.next.run(self.request, self.extensions).await?)
    }

    /// Usage cannot be read from a compressed reply.
    pub fn ask_for_plain_reply(&mut self) {
        let identity = HeaderValue::from_static("identity");
        self.request.headers_mut().insert(header::ACCEPT_ENCODING, identity);
    }

    /// Stands for the request's provider key, and does not reveal it. It is empty if there is none.
    pub fn key_fingerprint(&self) -> String {
        let headers = self.request.headers();
        let Some(value) = KEY_HEADERS.into_iter().find_map(|name| headers.get(name)) else {
            return String::new();
        };
        // The scheme is left out, so that a key is the same in every header.
        let key =
            value.as_bytes().trim_ascii().rsplit(|byte| *byte == b' ').next().unwrap_or_default();
        let digest = Sha256::new_with_prefix("quotapool key ").chain_update(key).finalize();
        format!("{:x}", u64::from_be_bytes(*digest.first_chunk().expect("SHA-256 gives 32 bytes")))
    }

    /// A request for the responses that this one makes, with the same credentials.
    pub fn poll(&self) -> Request {
        let mut request = self.request.try_clone().expect("it has no body");
        *request.method_mut() = Method::GET;
        for name in [header::CONTENT_ENCODING, header::CONTENT_LENGTH, header::CONTENT_TYPE] {
            request.headers_mut().remove(name);
        }
        request
    }

    /// The request, whose own body has been taken, with another that is not compressed.
    pub fn request_with(&self, body: Bytes) -> Request {
        let mut request = self.request.try_clone().expect("it has no body");
        request.headers_mut().remove(header::CONTENT_ENCODING);
        request.headers_mut().insert(header::CONTENT_LENGTH, body.len().into());
        *request.body_mut() = Some(body.into());
        request
    }

    /// Gives up the turn, if it has one, once the request is on the wire.
    pub async fn send(
        &mut self,
        mut request: Request,
        turn: Option<Turn<'_>>,
    ) -> reqwest_middleware::Result<Response> {
        let Some(turn) = turn else { return self.next.clone().run(request, self.extensions).await };
        let body = request.body_mut().take().unwrap_or_default();
        let bytes = body.collect().await?.to_bytes();
        let (connecting, connected) = oneshot::channel::<()>();
        *request.body_mut() = Some(Body::wrap_stream(stream::once(async move {
            connecting.send(()).ok();
            Ok::<_, Infallible>(bytes)
        })));
        let holding = turn.hold_until(connected).then(|()| std::future::pending());
        tokio::select! {
            biased;
            never = holding => never,
            response = self.next.clone().run(request, self.extensions) => response,
        }
    }

    /// The provider's count of a call's whole input, where its API has one.
    pub async fn count(&mut self, api: Api, body: &CallBody, within: Duration) -> Option<u64> {
        let endpoint = match api {
            Api::Responses | Api::Compact => "input_tokens",
            Api::Messages => "count_tokens",
            _ => return None,
        };
        let mut request = self.request_with(body.for_counting().ok()?.into());
        *request.timeout_mut() = Some(within);
        {
            let mut path = request.url_mut().path_segments_mut().ok()?;
            path.pop_if_empty();
            if api == Api::Compact {
                path.pop();
            }
            path.push(endpoint);
        }
        let answer = self.send(request, None).await.ok()?.bytes().await.ok()?;
        serde_json::from_slice::<serde_json::Value>(&answer).ok()?["input_tokens"].as_u64()
    }
}

/// Points a request whose path names a deployment at another.
pub(super) fn change_deployment(request: &mut Request, to: &str) {
    let url = request.url().clone();
    let segments = Vec::from_iter(url.path().split('/'));
    if let Some(at) = segments.iter().position(|word| word.eq_ignore_ascii_case("deployments")) {
        request.url_mut().set_path(&segments[..=at].join("/"));
        if let Ok(mut path) = request.url_mut().path_segments_mut() {
            path.push(to).extend(segments.iter().skip(at + 2));
        }
    }
}
