//! Meters OpenAI-compatible calls made with `reqwest`.
//!
//! ```no_run
//! use quotapool_client::{Client, http::Meter};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let meter = Meter::new(Client::connect("http://127.0.0.1:7411").await?);
//! // Over HTTP/2, calls past the provider's limit on streams would wait unseen, beyond their grants.
//! let http = reqwest::Client::builder().http1_only().build()?;
//! let http = reqwest_middleware::ClientBuilder::new(http).with(meter).build();
//! let body = r#"{"model": "muse-wonder-1.0", "input": "Hello"}"#;
//! let response = http.post("https://api.meta.ai/v1/responses").body(body).send().await?;
//! # Ok(())
//! # }
//! ```
//!
//! The gateway is this middleware behind a socket, so both take the same `x-quotapool-*` request
//! headers, add the same response headers, and refuse with a response in the provider's shape.

mod attempts;
mod body;
mod calibration;
mod call;
mod destination;
mod events;
mod fields;
mod follow;
mod held;
mod input;
mod intake;
mod jobs;
mod long_delay;
mod options;
mod output;
mod reading;
mod refusal;
mod reply;
mod route;
mod running;
mod sender;
mod size;
mod stream_error;
mod tokens;
mod usage;

use std::{sync::Arc, time::Duration};

use http::{Extensions, HeaderName, StatusCode};
use reqwest::{Request, Response};
use reqwest_middleware::{ClientWithMiddleware, Middleware, Next};
use tokio::sync::watch;

use self::{
    calibration::Calibration,
    call::ModelSet,
    held::BodyMemory,
    options::Options,
    route::{Api, Route},
    sender::{Sender, Turns},
};
pub use self::{
    call::CallSummary,
    destination::{Destination, Dispatcher},
    refusal::Refusal,
    route::wants_websocket,
};
use crate::{Client, Error, Priority};

/// How long the call waited for room, over all of its attempts.
pub const QUEUED_MS: HeaderName = HeaderName::from_static("x-quotapool-queued-ms");
/// How many times the call was sent.
pub const ATTEMPTS: HeaderName = HeaderName::from_static("x-quotapool-attempts");
/// The model that was called: the one asked for, or a fallback.
pub const MODEL: HeaderName = HeaderName::from_static("x-quotapool-model");
/// Marks a [`Refusal`], and names its cause.
pub const ERROR: HeaderName = HeaderName::from_static("x-quotapool-error");
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

/// The middleware. Clones share what has been learned about the size of calls.
#[derive(Clone)]
pub struct Meter {
    client: Client,
    options: Options,
    base_path: Arc<str>,
    max_priority: Priority,
    idle_timeout: Option<Duration>,
    learned: Arc<Learned>,
    memory: Arc<BodyMemory>,
    turns: Option<Arc<Turns>>,
    poller: Option<ClientWithMiddleware>,
    dispatcher: Option<Arc<dyn Dispatcher>>,
    stopping: watch::Receiver<bool>,
}

struct Learned {
    calibration: Calibration,
    /// Calls to these pass while no coordinator can say whether that has changed.
    without_pool: ModelSet,
    /// These refuse a call that asks for a stream's usage.
    without_stream_options: ModelSet,
}

impl Meter {
    pub fn new(client: Client) -> Self {
        let learned = Learned {
            calibration: Calibration::new(),
            without_pool: ModelSet::new(),
            without_stream_options: ModelSet::new(),
        };
        Self {
            client,
            options: Options::default(),
            base_path: "/".into(),
            max_priority: Priority::High,
            idle_timeout: None,
            learned: learned.into(),
            memory: BodyMemory::new(usize::MAX),
            turns: None,
            poller: None,
            dispatcher: None,
            stopping: watch::channel(false).1,
        }
    }

    /// An HTTP client whose model calls are metered, and whose background jobs are followed.
    pub fn into_client(self) -> reqwest::Result<ClientWithMiddleware> {
        // Fails only if the process has already chosen its cryptography, which serves as well.
        #[allow(deprecated, reason = "reqwest takes its cryptography from the process")]
        rustls::crypto::ring::default_provider().install_default().ok();
        // Over HTTP/2, calls past the provider's limit on streams would wait unseen, beyond their grants.
        let http = reqwest::Client::builder().http1_only().build()?;
        let meter = self.follow_jobs(http.clone());
        Ok(reqwest_middleware::ClientBuilder::new(http).with(meter).build())
    }

    /// Reserves through another client, such as one with another token.
    pub fn client(mut self, client: Client) -> Self {
        self.client = client;
        self
    }

    pub fn team(mut self, team: impl Into<String>) -> Self {
        self.options.team = team.into();
        self
    }

    pub fn caller(mut self, caller: impl Into<String>) -> Self {
        self.options.caller = caller.into();
        self
    }

    pub fn priority(mut self, priority: Priority) -> Self {
        self.options.priority = priority;
        self
    }

    /// How long a call may queue and back off in all. By default there is no bound.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.options.max_wait = Some(max_wait);
        self
    }

    /// Meters only URLs whose path has this in it, for a client that calls other services too.
    pub fn base_path(mut self, path: &str) -> Self {
        self.base_path = path.into();
        self
    }

    /// Bounds the memory that the bodies of unanswered calls hold together. When it is full, waiting
    /// calls of the caller that holds the most get a 503.
    pub fn max_held_bytes(mut self, max_bytes: usize) -> Self {
        self.memory = BodyMemory::new(max_bytes);
        self
    }

    /// The highest priority of the client's token, so that no call sheds others by claiming more.
    pub fn max_priority(mut self, priority: Priority) -> Self {
        self.max_priority = priority;
        self
    }

    /// Treats calls that do not stream as if their callers had stated this timeout.
    pub fn idle_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// Has only so many calls of a priority open their connections at once, so that in a burst
    /// none outlasts its grant. Later middleware and redirects cannot then resend a body.
    pub fn max_connecting(mut self, calls: usize) -> Self {
        self.turns = Some(Turns::new(calls).into());
        self
    }

    /// Polls each background job through this client until it ends. Without that, a job that its
    /// caller does not poll stays charged in full for two windows.
    pub fn follow_jobs(mut self, http: impl Into<ClientWithMiddleware>) -> Self {
        self.poller = Some(http.into());
        self
    }

    /// Without one, a call goes to its URL, and the host tells whose rules apply.
    pub fn dispatcher(mut self, dispatcher: Arc<dyn Dispatcher>) -> Self {
        self.dispatcher = Some(dispatcher);
        self
    }

    /// Once this turns true, calls that have yet to be sent get a 503 that an SDK retries.
    pub fn stopping(mut self, stopping: watch::Receiver<bool>) -> Self {
        self.stopping = stopping;
        self
    }

    async fn unless_stopping<T>(&self, waiting: impl Future<Output = T>) -> Result<T, Refusal> {
        let mut stopping = self.stopping.clone();
        tokio::select! {
            output = waiting => Ok(output),
            true = async { stopping.wait_for(|stopping| *stopping).await.is_ok() } => {
                let message = "this gateway is stopping, and did not send the call";
                Err(Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "stopping", message).retryable())
            }
        }
    }

    async fn meter(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response, Failure> {
        let mut meter = self.clone();
        meter.options = meter.options.take_from(request.headers_mut())?;
        let route = match request.url().path() {
            path if path.contains(&*self.base_path) => {
                Route::of(request.method(), path, request.headers())
            }
            _ => Route::Other,
        };
        meter.client = meter.client.select_team(&meter.options.team);
        let mut sender = Sender { request, extensions, next };
        let is_key_held = meter.may_use_held_key();
        match route {
            Route::Call { api, deployment } => return meter.call(api, deployment, sender).await,
            Route::Count if meter.dispatcher.is_some() => {
                return meter.call(Api::Count, None, sender).await;
            }
            Route::Job if is_key_held => return meter.call(Api::Job, None, sender).await,
            Route::Socket => return Err(Refusal::websocket().into()),
            _ => {}
        }
        // The dispatcher has to check the body for other callers' objects.
        let _hold = if is_key_held { Some(meter.buffer_json(&mut sender).await?) } else { None };
        match route {
            Route::Follow(id) => return meter.follow(id, sender).await,
            Route::EditConversation(id) => meter.forget(&id).await,
            _ => {}
        }
        sender.pass_on().await
    }

    fn may_use_held_key(&self) -> bool {
        self.dispatcher.as_ref().is_some_and(|dispatcher| dispatcher.may_use_held_key())
    }

    /// The priority that the coordinator will give a call, unless it refuses it.
    fn granted_priority(&self) -> Priority {
        match self.options.priority {
            Priority::Unspecified => Priority::Normal.min(self.max_priority),
            priority => priority.min(self.max_priority),
        }
    }
}

#[tonic::async_trait]
impl Middleware for Meter {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let is_codex = options::has_user_agent(request.headers(), "codex");
        let response =
            self.meter(request, extensions, next).await.or_else(|failure| match failure {
                Failure::Refused(refusal) => Ok(refusal.into_response().into()),
                Failure::Coordinator(error) => Ok(Refusal::from(error).into_response().into()),
                Failure::Transport(error) => Err(error),
            });
        Ok(long_delay::forbid_long_delay(response?, is_codex))
    }
}

enum Failure {
    Refused(Refusal),
    Coordinator(Error),
    Transport(reqwest_middleware::Error),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Coordinator(error)
    }
}

impl From<reqwest_middleware::Error> for Failure {
    fn from(error: reqwest_middleware::Error) -> Self {
        Self::Transport(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Transport(error.into())
    }
}
