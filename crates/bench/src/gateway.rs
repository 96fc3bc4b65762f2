//! What a gateway adds to a call, with its coordinator on Redis.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use quotapool_client::Client;
use quotapool_mock::{
    WONDER,
    test_headers::{DURATION_MS, INPUT_TOKENS},
};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    pools,
    probes::{Readings, http, median_ms, timed},
    process::{Process, Redis, coordinator, listening, own_copy},
};

const OPEN_STREAMS: usize = 1_000;
const BURST: usize = 2_000;
const UPSTREAMS: usize = 50;

struct Stack {
    server: Process,
    _mock: Process,
    mock_url: String,
    gateway: Process,
    http: reqwest::Client,
}

pub async fn plain(redis: &Redis) -> Result<Readings> {
    let stack = Stack::start(redis, None)?;
    let [small, large] = stack.added_delays([&stack.mock_url, &stack.gateway.url()]).await?;
    let routing = stack.routing_gateway()?;
    let [routed, _] = stack.added_delays([&stack.gateway.url(), &routing.url()]).await?;
    let _streams = stack.open_streams(OPEN_STREAMS).await?;
    let memory = stack.gateway.resident_mb()?;
    Ok(vec![
        ("gateway_small_ms", small),
        ("gateway_4mb_ms", large),
        ("gateway_routing_ms", routed),
        ("gateway_streams_mb", memory),
    ])
}

/// The provider speaks TLS, and allows 100 HTTP/2 streams a connection.
pub async fn over_tls(redis: &Redis) -> Result<Readings> {
    let dir = tempfile::tempdir()?;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    fs::write(dir.path().join("cert"), identity.cert.pem())?;
    fs::write(dir.path().join("key"), identity.signing_key.serialize_pem())?;
    let stack = Stack::start(redis, Some(dir.path()))?;
    let [small, large] = stack.added_delays([&stack.mock_url, &stack.gateway.url()]).await?;

    let burst_ms = timed(stack.open_streams(BURST)).await?.as_secs_f64() * 1e3;
    let log = fs::read_to_string(dir.path().join("log"))?;
    let late = log.matches("left after its grant").count() as f64;
    Ok(vec![
        ("gateway_tls_small_ms", small),
        ("gateway_tls_4mb_ms", large),
        ("gateway_burst_ms", burst_ms),
        ("gateway_burst_late", late),
        ("gateway_burst_mb", stack.gateway.resident_mb()?),
    ])
}

impl Stack {
    /// `tls` is a folder with a `cert` and a `key`, and gets the gateway's `log`.
    fn start(redis: &Redis, tls: Option<&Path>) -> Result<Self> {
        let config = pools::config(1, 1, "", "").replace("m0", &format!("'{WONDER}'"));
        let (server, _) = coordinator(&config, Some(redis))?;
        let (mut mock, mut gateway) = (own_copy()?, own_copy()?);
        mock.args(["mock", "--requests", "1000000000", "--tokens", "1000000000000"]);
        let mut authorities = Vec::new();
        if let Some(dir) = tls {
            mock.arg("--tls-cert").arg(dir.join("cert")).arg("--tls-key").arg(dir.join("key"));
            gateway
                .env("SSL_CERT_FILE", dir.join("cert"))
                .stderr(fs::File::create(dir.join("log"))?);
            authorities.push(reqwest::Certificate::from_pem(&fs::read(dir.join("cert"))?)?);
        }
        let mock = listening(&mut mock)?;
        let mock_url = mock.url().replace("http", if tls.is_some() { "https" } else { "http" });
        gateway.args([
            "gateway",
            "--coordinator",
            &server.url(),
            "--upstream",
            &format!("{mock_url}/v1"),
        ]);
        Ok(Self {
            server,
            _mock: mock,
            mock_url,
            gateway: listening(&mut gateway)?,
            http: http(authorities)?,
        })
    }

    async fn send(
        &self,
        origin: &str,
        body: String,
        duration_ms: u32,
    ) -> reqwest::Result<reqwest::Response> {
        let request = self.http.post(format!("{origin}/v1/responses"));
        let request = request
            .bearer_auth("qp_token")
            .header(DURATION_MS, duration_ms)
            .header(INPUT_TOKENS, 900);
        request.body(body).send().await?.error_for_status()
    }

    /// A second gateway, with many upstreams that hold keys. The last of them serves the model.
    fn routing_gateway(&self) -> Result<Process> {
        let table = |name: String, pattern: String| {
            format!(
                "[upstreams.{name}]\nurl = '{}/v1'\nmodels = ['{pattern}']\nkey_env = 'KEY'\n",
                self.mock_url
            )
        };
        let others =
            (1..UPSTREAMS).map(|number| table(format!("a{number}"), format!("m{number}-*")));
        let config = tempfile::NamedTempFile::new()?;
        fs::write(&config, String::from_iter(others) + &table("z".into(), "muse-*".into()))?;
        let mut gateway = own_copy()?;
        gateway
            .args(["gateway", "--coordinator", &self.server.url(), "--config"])
            .arg(config.path());
        listening(gateway.env("KEY", "mock"))
    }

    /// What the second origin adds to the first, for a small call and one of 4 MB, sent to each by turns.
    async fn added_delays(&self, origins: [&str; 2]) -> Result<[f64; 2]> {
        let mut delays = Vec::new();
        for (messages, rounds) in [(1, 2000), (4000, 60)] {
            let text = "    let total = \"naïve\".len(); // and so on\n".repeat(21);
            let input = vec![json!({ "role": "user", "content": text }); messages];
            let body = json!({ "model": WONDER, "input": input }).to_string();
            let mut times = [const { Vec::new() }; 2];
            for side in [0, 1].repeat(rounds) {
                let call = self.send(origins[side], body.clone(), 0);
                times[side].push(timed(async { call.await?.bytes().await }).await?);
                // Lets the commit finish, as it would while a real caller reads the reply.
                sleep(Duration::from_millis(1)).await;
            }
            let [direct, metered] = times.map(median_ms);
            delays.push(metered - direct);
        }
        delays.try_into().ok().context("there are two sizes")
    }

    async fn open_streams(&self, count: usize) -> Result<Vec<reqwest::Response>> {
        let (origin, body) =
            (self.gateway.url(), json!({ "model": WONDER, "stream": true }).to_string());
        let streams =
            try_join_all((0..count).map(|_| self.send(&origin, body.clone(), u32::MAX))).await?;
        let status = Client::connect(&self.server.url()).await?.status("").await?;
        ensure!(status.pools[0].in_flight == count as u64, "{:?}", status.pools[0]);
        Ok(streams)
    }
}
