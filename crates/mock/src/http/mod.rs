//! The provider over HTTP.

mod chat;
mod error;
mod front;
mod generation;
mod messages;
mod prefixes;
mod provider;
mod request;
mod responses;
mod scenario;
pub mod test_headers;
mod transport;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, HeaderName};
use axum::routing::{get, post};
use axum::{Json, Router, middleware};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use self::provider::Provider;
pub use self::transport::Transport;
use crate::{RateHeaders, Settings, Statement};

/// Meta takes 50 MB of inline media, which base64 makes a third larger.
const MAX_BODY_BYTES: usize = 80 << 20;

/// Serves `/v1` and `GET /mock/books` until `shutdown`, without waiting for calls still running.
pub async fn serve(
    settings: Settings,
    transport: Transport,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) -> io::Result<()> {
    tokio::select! {
        result = transport.serve(listener, router(Provider::new(settings))) => result,
        () = shutdown => Ok(()),
    }
}

/// A mock on a free loopback port, which stops listening when dropped.
pub struct RunningMock {
    address: SocketAddr,
    provider: Arc<Provider>,
    server: JoinHandle<io::Result<()>>,
}

impl RunningMock {
    pub async fn start(settings: Settings) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let provider = Provider::new(settings);
        let server =
            tokio::spawn(Transport::default().serve(listener, router(Arc::clone(&provider))));
        Ok(Self { address, provider, server })
    }

    /// The origin, without `/v1`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn statement(&self) -> Statement {
        self.provider.statement()
    }
}

impl Drop for RunningMock {
    fn drop(&mut self) {
        self.server.abort();
    }
}

fn router(provider: Arc<Provider>) -> Router {
    let routes = Router::new()
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/input_tokens", post(responses::count))
        .route("/v1/responses/{id}", get(responses::retrieve))
        .route("/v1/responses/{id}/cancel", post(responses::cancel))
        .route("/v1/chat/completions", post(chat::create))
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(responses::count))
        .route("/v1/models", get(models))
        .route("/mock/books", get(statement))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::clone(&provider));
    // Nested, so that a path may be rewritten before it is routed.
    Router::new()
        .fallback_service(routes)
        .layer(middleware::from_fn_with_state(provider, front::receive))
}

async fn statement(State(provider): State<Arc<Provider>>) -> Json<Statement> {
    Json(provider.statement())
}

async fn models(State(provider): State<Arc<Provider>>) -> Json<Value> {
    let models = provider.settings.models.keys().map(|id| json!({ "id": id, "object": "model" }));
    Json(json!({ "object": "list", "data": Vec::from_iter(models) }))
}

fn header_map(headers: Option<RateHeaders>) -> HeaderMap {
    let pairs = headers.into_iter().flat_map(RateHeaders::to_pairs);
    let parse_pair = |(name, value): (String, String)| {
        Some((HeaderName::try_from(name).ok()?, value.try_into().ok()?))
    };
    pairs.filter_map(parse_pair).collect()
}
