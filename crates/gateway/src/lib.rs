//! An OpenAI-compatible proxy: the client's HTTP middleware, behind a socket.
//!
//! It talks only to its upstreams, follows no redirect, and neither stores nor logs a prompt or a key.

mod clients;
mod credentials;
mod dispatch;
mod held_request;
mod in_flight;
mod keepalive;
mod key;
mod lines;
mod metrics;
mod objects;
mod path;
mod redaction;
mod reply_filter;
mod upload;
mod upstream;
mod upstreams;

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{Extensions, HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use quotapool_client::{
    Builder,
    http::{Meter, Refusal, wants_websocket},
};
use reqwest::Url;
use reqwest_middleware::{ClientWithMiddleware, Middleware};
use tokio::{sync::watch, time::timeout};
use tracing::Instrument;

use self::{
    clients::Clients,
    credentials::Credentials,
    dispatch::Dispatch,
    in_flight::{InFlight, Summary},
    metrics::Metrics,
    path::ApiPath,
    upload::Upload,
    upstream::root_cause,
    upstreams::{Clues, Upstreams},
};
pub use self::{
    clients::needs_tokens,
    credentials::TOKEN_PREFIX,
    key::HeldKey,
    objects::{ObjectPolicy, Sharing},
    upstream::Upstream,
};

const FLUSH_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const READINESS_TIMEOUT: Duration = Duration::from_secs(4);
/// So many TLS handshakes take a small part of the time that a grant allows.
const MAX_CONNECTING: usize = 64;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const UPSTREAM_HEADER: &str = "x-quotapool-upstream";
/// A request has this origin until its upstream is known. Nothing is ever sent to it.
const UNROUTED: &str = "http://gateway.invalid";

/// What a gateway takes from the config, and so what may change while it runs.
pub struct Routes {
    /// At least one.
    pub upstreams: Vec<Upstream>,
    /// The SHA-256 digests of tokens, so that one without the usual prefix is known as an API key too.
    pub token_digests: HashSet<[u8; 32]>,
}

pub struct Settings {
    /// Reaches the coordinators. Its token, if any, serves calls that bring none.
    pub coordinators: Builder,
    pub routes: Routes,
    /// Held keys are lent only while the coordinators turn away calls that bring no token.
    pub must_need_tokens: bool,
    /// Empty for the default team, or the token's.
    pub team: String,
    pub max_wait: Duration,
    /// The most that the bodies of all unanswered calls may hold together.
    pub max_held_bytes: usize,
    /// How long a load balancer in front lets a connection be silent.
    pub idle_timeout: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "the upstream must be a base URL such as https://api.meta.ai/v1, with no password or query"
    )]
    Upstream,
    #[error("cannot set up TLS to the upstream: {0}")]
    Tls(String),
    #[error(transparent)]
    Coordinator(#[from] quotapool_client::Error),
}

#[derive(Clone)]
pub struct Gateway(Arc<Inner>);

struct Inner {
    clients: Clients,
    in_flight: InFlight,
    idle_timeout: Option<Duration>,
    meter: Meter,
    metrics: Metrics,
    upstreams: watch::Sender<Arc<Upstreams>>,
    stopping: watch::Sender<bool>,
    is_ready: AtomicBool,
}

impl Gateway {
    pub fn new(settings: Settings) -> Result<Self, StartError> {
        let upstreams = watch::Sender::new(Arc::new(Upstreams::new(settings.routes)));
        let clients = Clients::new(settings.coordinators, settings.must_need_tokens)?;
        let stopping = watch::Sender::new(false);
        let meter = Meter::new(clients.default.clone())
            .stopping(stopping.subscribe())
            .team(settings.team)
            .max_wait(settings.max_wait)
            .max_held_bytes(settings.max_held_bytes)
            .max_connecting(MAX_CONNECTING)
            .idle_timeout(settings.idle_timeout);
        let in_flight = InFlight::default();
        Ok(Self(Arc::new(Inner {
            clients,
            in_flight,
            idle_timeout: settings.idle_timeout,
            meter,
            metrics: Metrics::new(),
            upstreams,
            stopping,
            is_ready: true.into(),
        })))
    }

    /// A gateway that is not ready answers only its probes.
    pub fn set_ready(&self, is_ready: bool) {
        self.0.is_ready.store(is_ready, Relaxed);
    }

    fn require_ready(&self) -> Result<(), Refusal> {
        let message = "no coordinator has answered since this gateway started";
        let refusal = || {
            Refusal::new(StatusCode::SERVICE_UNAVAILABLE, "coordinator_unavailable", message)
                .retryable()
        };
        self.0.is_ready.load(Relaxed).then_some(()).ok_or_else(refusal)
    }

    /// Calls that have begun keep the routes that they began with.
    pub fn reroute(&self, routes: Routes) {
        self.0
            .upstreams
            .send_modify(|upstreams| *upstreams = Arc::new(upstreams.replaced_by(routes)));
    }

    /// Turns away the calls that are waiting, so that their SDKs try elsewhere. Returns whether
    /// the others all ended before `give_up`, and logs those that did not.
    pub async fn drain(&self, give_up: impl Future<Output = ()>) -> bool {
        self.0.stopping.send_replace(true);
        tracing::info!(
            calls = self.0.in_flight.len(),
            "stopping once the calls in flight have ended"
        );
        tokio::select! {
            biased;
            () = self.0.in_flight.all_ended() => return true,
            () = give_up => self.0.in_flight.log_as_cut(),
        }
        false
    }

    /// Waits until a coordinator has answered every settlement, or for `give_up`. Returns how many it has not.
    pub async fn flush(&self, give_up: impl Future<Output = ()>) -> u64 {
        let counts = self.0.clients.default.get_settlement_counts();
        let flushing = async {
            while counts.get_pending() > 0 {
                tokio::time::sleep(FLUSH_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            () = flushing => {}
            () = give_up => {}
        }
        counts.get_pending()
    }

    pub fn router(&self) -> Router {
        Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics))
            .fallback(proxy)
            .with_state(self.clone())
    }

    async fn forward(
        &self,
        request: Request,
        summary: Summary,
        route: &mut Option<Arc<Dispatch>>,
    ) -> Result<Response, Refusal> {
        let Inner { clients, meter, .. } = &*self.0;
        let upstreams = self.0.upstreams.borrow().clone();
        let (mut head, body) = request.into_parts();
        let upload = Upload::new(body);
        self.require_ready()?;
        let mut url = Url::parse(UNROUTED).expect("a valid URL");
        url.set_path(head.uri.path());
        url.set_query(head.uri.query());
        ApiPath::of(&url)?;
        let Credentials { token, own_key } =
            Credentials::take(&mut head.headers, &mut url, &upstreams.token_digests);
        let caller = clients.for_token(token.as_deref()).await?;
        let max_priority = caller.max_priority.ok_or_else(|| {
            Refusal::new(
                StatusCode::FORBIDDEN,
                "permission_denied",
                "this token may only read status, usage and metrics",
            )
        })?;
        if wants_websocket(&head.headers) {
            return Err(Refusal::websocket());
        }

        remove_hop_headers(&mut head.headers);
        head.headers.remove(header::HOST);
        let named = head.headers.remove(UPSTREAM_HEADER);
        let clues = Clues {
            named: named.map(|name| String::from_utf8_lossy(name.as_bytes()).into()),
            own_key,
            is_from_anthropic_sdk: head.headers.contains_key("anthropic-version"),
        };
        let mut request = reqwest::Request::new(head.method, url);
        *request.headers_mut() = head.headers;
        *request.body_mut() = upload.into_body();

        let dispatch = Arc::new(Dispatch::new(
            upstreams.clone(),
            &request,
            clues,
            caller.clone(),
            summary.clone(),
        ));
        *route = Some(dispatch.clone());
        let through = |stack: Vec<Arc<dyn Middleware>>| {
            ClientWithMiddleware::new(upstreams.all[0].http.clone(), stack)
        };
        let meter = meter
            .clone()
            .client(caller.client)
            .max_priority(max_priority)
            .dispatcher(dispatch.clone())
            .follow_jobs(through(vec![dispatch.clone()]));
        let (stack, mut extensions) = (through(vec![Arc::new(meter), dispatch]), Extensions::new());
        extensions.insert(summary);
        let response = stack.execute_with_extensions(request, &mut extensions).await;
        let mut response = axum::http::Response::<reqwest::Body>::from(response.map_err(failed)?);
        remove_hop_headers(response.headers_mut());
        Ok(response.map(Body::new))
    }
}

fn failed(error: reqwest_middleware::Error) -> Refusal {
    // The rest of a URL may hold a key.
    let origin =
        error.url().map_or("the upstream".into(), |url| url.origin().ascii_serialization());
    let cause = root_cause(&error.without_url());
    tracing::warn!(origin, cause, "a call to the upstream failed");
    let message = format!("the call to {origin} failed: {cause}");
    Refusal::new(StatusCode::BAD_GATEWAY, "upstream_failed", message).retryable()
}

async fn proxy(State(gateway): State<Gateway>, request: Request) -> Response {
    let span = tracing::info_span!("gateway", method = %request.method());
    let traceparent = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
    quotapool_client::proto::trace::continue_from(&span, traceparent.unwrap_or_default());
    let (summary, idle_timeout) = (Summary::default(), gateway.0.idle_timeout);
    let listing = gateway.0.in_flight.list(request.uri().path(), summary.clone());
    let filled_in = summary.clone();
    let response = async move {
        let (began, mut route) = (Instant::now(), None);
        let forwarded = gateway.forward(request, filled_in, &mut route).instrument(span).await;
        let response = forwarded.unwrap_or_else(|refusal| refusal.into_response().into_response());
        gateway.0.metrics.count(
            route.as_deref().map_or("", Dispatch::upstream_name),
            &response,
            began.elapsed(),
        );
        response
    };
    let response = match idle_timeout {
        Some(timeout) => keepalive::respond(response.boxed(), &summary, timeout / 2).await,
        None => response.await,
    };
    response.map(|body| Body::new(body.inspect_frame(move |_| _ = &listing)))
}

async fn metrics(State(gateway): State<Gateway>, headers: HeaderMap) -> Response {
    let token = headers.get(header::AUTHORIZATION).map(credentials::bare_key);
    match gateway.0.clients.admit_promptly(token).await {
        Ok(()) => (
            [(header::CONTENT_TYPE, OPEN_METRICS)],
            gateway.0.metrics.render(
                gateway.0.in_flight.len(),
                gateway.0.clients.default.get_settlement_counts(),
            ),
        )
            .into_response(),
        Err(error) => Refusal::from(error).into_response().into_response(),
    }
}

async fn readiness(State(gateway): State<Gateway>) -> (StatusCode, &'static str) {
    match timeout(READINESS_TIMEOUT, gateway.0.clients.default.check()).await {
        Ok(Ok(()) | Err(quotapool_client::Error::Rejected { .. }))
            if gateway.require_ready().is_ok() =>
        {
            (StatusCode::OK, "ok\n")
        }
        _ => (StatusCode::SERVICE_UNAVAILABLE, "no coordinator is available\n"),
    }
}

/// Removes the headers that describe one connection rather than the message.
fn remove_hop_headers(headers: &mut HeaderMap) {
    const HOP: [&str; 9] = [
        "connection",
        "expect",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    let named = headers.get(header::CONNECTION).cloned();
    let named = named.iter().filter_map(|names| names.to_str().ok());
    for name in named.flat_map(|names| names.split(',')).map(str::trim).chain(HOP) {
        headers.remove(name);
    }
}
