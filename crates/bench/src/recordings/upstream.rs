//! A gateway and a coordinator, in front of a local upstream that plays back recorded replies.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use axum::http::{HeaderMap, Response, StatusCode, Uri};
use clap::ValueEnum;
use quotapool_client::Client;
use quotapool_mock::Vendor;
use tokio::{net::TcpListener, task::JoinSet};

use crate::process::{self, Process};

const INDEX_HEADER: &str = "x-recording-index";

#[derive(Clone)]
pub(super) struct RecordedReply {
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

pub(super) struct ReplayStack {
    pub client: Client,
    http: reqwest::Client,
    gateway: Process,
    _coordinator: Process,
    _upstream: JoinSet<std::io::Result<()>>,
}

impl ReplayStack {
    /// Every model has a pool of this provider's, with the limits that its headers state.
    pub async fn start(provider: &str, replies: Vec<RecordedReply>) -> Result<Self> {
        let play_back = async move |uri: Uri, headers: HeaderMap| {
            let index = headers
                .get(INDEX_HEADER)
                .and_then(|index| index.to_str().ok()?.parse::<usize>().ok());
            // A count request carries the index too, but has no recording.
            let reply = index
                .filter(|_| !uri.path().ends_with("_tokens"))
                .and_then(|index| replies.get(index));
            let reply = reply.ok_or(StatusCode::NOT_FOUND)?;
            let builder = reply
                .headers
                .iter()
                .fold(Response::builder(), |builder, (name, value)| builder.header(name, value));
            builder.body(reply.body.clone()).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
        };
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let origin = format!("http://{}", listener.local_addr()?);
        let mut upstream = JoinSet::new();
        upstream
            .spawn(axum::serve(listener, axum::Router::new().fallback(play_back)).into_future());
        let config =
            format!("[teams.default]\npresets = false\nmodels.'*'.provider = '{provider}'");
        let (coordinator, _) = process::coordinator(&config, None)?;
        Ok(Self {
            client: Client::connect(&coordinator.url()).await?,
            http: build_http_client()?,
            gateway: process::start_gateway(&coordinator.url(), provider, &origin)?,
            _coordinator: coordinator,
            _upstream: upstream,
        })
    }

    /// Sends a request as the caller named `index`, and returns the body that comes back.
    pub async fn send_request(
        &self,
        index: usize,
        path: &str,
        body: &serde_json::Value,
    ) -> Result<String> {
        let request = self.http.post(self.gateway.url() + path).json(body);
        let response =
            request.header(INDEX_HEADER, index).header("x-quotapool-caller", index).send().await?;
        Ok(response.text().await?)
    }
}

pub(super) fn build_http_client() -> Result<reqwest::Client> {
    #[allow(deprecated, reason = "reqwest takes its cryptography from the process")]
    rustls::crypto::ring::default_provider().install_default().ok();
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?)
}

pub(super) fn parse_vendor(provider: &str) -> Result<Vendor> {
    Vendor::from_str(provider, true)
        .ok()
        .with_context(|| format!("the mock has no provider {provider:?}"))
}
