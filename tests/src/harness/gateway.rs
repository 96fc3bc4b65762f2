//! Gateway processes, and calls through them.

use std::{fs, path::Path, process::Command};

use quotapool_mock::{RunningMock, Settings, test_headers::DURATION_MS};
use reqwest::{RequestBuilder, Response};
use serde_json::Value;

use super::{Heard, Process, Server, WONDER, free_port, puppet, quotapool};

/// Far longer than any test, for a call that must still be running.
pub const AN_HOUR_MS: &str = "3600000";

pub fn http_builder() -> reqwest::ClientBuilder {
    #[allow(deprecated, reason = "reqwest takes its cryptography from the process")]
    rustls::crypto::ring::default_provider().install_default().ok();
    reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none())
}

pub fn http() -> reqwest::Client {
    http_builder().tls_certs_only([]).build().unwrap()
}

pub async fn json_of(response: Response) -> Value {
    response.json().await.unwrap()
}

pub struct Gateway {
    pub process: Process,
    /// Ends with `/v1`.
    pub url: String,
}

impl Gateway {
    pub fn start(coordinator: &str, upstream_origin: &str, arguments: &[&str]) -> Self {
        Self::launch(quotapool(), coordinator, upstream_origin, arguments)
    }

    pub fn launch(
        mut command: Command,
        coordinator: &str,
        upstream_origin: &str,
        arguments: &[&str],
    ) -> Self {
        let port = free_port();
        command
            .args(["gateway", "--coordinator", coordinator])
            .env("QUOTAPOOL_LOG", "trace,h2=info,hyper_util=info");
        command.args(["--upstream", &format!("{upstream_origin}/v1")]);
        command.args(["--listen", &format!("127.0.0.1:{port}")]).args(arguments);
        let process = Process::start(&mut command, tempfile::tempdir().unwrap(), port);
        Self { process, url: format!("http://127.0.0.1:{port}/v1") }
    }

    /// With this config file, and no upstream but those that it names.
    pub fn with_config(coordinator: &str, config: &str, arguments: &[&str]) -> Self {
        let (port, dir) = (free_port(), tempfile::tempdir().unwrap());
        let mut command = gateway_command(coordinator, config, dir.path());
        command.args(["--listen", &format!("127.0.0.1:{port}")]).args(arguments);
        Self {
            process: Process::start(&mut command, dir, port),
            url: format!("http://127.0.0.1:{port}/v1"),
        }
    }

    /// A call that the mock answers at once, unless `headers` say otherwise.
    pub fn post(&self, path: &str, body: &Value, headers: &[(&str, &str)]) -> RequestBuilder {
        let at_once = [(DURATION_MS, "0")];
        let headers = headers.iter().chain(&at_once);
        let request = http().post(format!("{}/{path}", self.url)).json(body);
        headers.fold(request, |request, (name, value)| request.header(*name, *value))
    }

    pub async fn call(&self, path: &str, body: Value, headers: &[(&str, &str)]) -> Response {
        self.post(path, &body, headers).send().await.unwrap()
    }

    pub async fn wait_for_metric(&self, text: &str) {
        super::wait_until(text, async || {
            let response = http().get(self.url.replace("v1", "metrics")).send().await.unwrap();
            response.text().await.unwrap().contains(text).then_some(())
        })
        .await
    }

    pub async fn get(&self, path: &str) -> Response {
        http().get(format!("{}/{path}", self.url)).send().await.unwrap()
    }
}

/// What [`gateway_command`] has in the variable `HELD_KEY`, and in the file `key`.
pub const HELD_KEY: &str = "sk-held-in-a-variable";
pub const FILED_KEY: &str = "sk-held-in-a-file";

pub fn gateway_command(coordinator: &str, config: &str, dir: &Path) -> Command {
    assert!(
        config.contains("[upstreams."),
        "without one, the gateway would call the real provider"
    );
    fs::write(dir.join("quotapool.toml"), config).unwrap();
    fs::write(dir.join("key"), format!("\u{feff}{FILED_KEY}\r\n")).unwrap();
    let mut command = quotapool();
    command
        .env_remove("QUOTAPOOL_UPSTREAM")
        .env("HELD_KEY", HELD_KEY)
        .env("QUOTAPOOL_LOG", "trace,h2=info");
    command
        .args(["gateway", "--coordinator", coordinator, "--config"])
        .arg(dir.join("quotapool.toml"));
    command
}

/// The table of an upstream that serves the models whose names begin with its own.
pub fn upstream(name: &str, provider: &str, origin: &str, settings: &str) -> String {
    format!(
        "[upstreams.{name}]\nprovider = '{provider}'\nurl = '{origin}/v1'\nmodels = ['{name}*']\n{settings}\n"
    )
}

/// A pool for every model, which holds nobody up.
pub const ANY_MODEL: &str = "[teams.default.models.'*']\nrequests = 1000\n";

/// A mock, a coordinator on the embedded store, and a gateway between them.
pub async fn stack(config: &str) -> (RunningMock, Server, Gateway) {
    start_stack(Settings::default(), config).await
}

pub async fn start_stack(provider: Settings, config: &str) -> (RunningMock, Server, Gateway) {
    let mock = RunningMock::start(provider).await.unwrap();
    let server = Server::start(config, None);
    let gateway = Gateway::start(&server.url, &mock.url(), &[]);
    (mock, server, gateway)
}

/// The same, with a puppet for the provider.
pub async fn puppet_stack(config: &str) -> (Heard, Server, Gateway) {
    let ((upstream, heard), server) = (puppet().await, Server::start(config, None));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    (heard, server, gateway)
}

/// A config whose Muse Wonder takes one call a window.
pub fn one_request(window: &str) -> String {
    format!("[teams.default]\nwindow = '{window}'\nmodels.'{WONDER}'.requests = 1")
}

/// Starts a stream that never ends, and returns the tokens that were reserved for its input.
pub async fn estimate_of(
    gateway: &Gateway,
    server: &Server,
    mut body: Value,
    headers: &[(&str, &str)],
) -> u64 {
    let before = server.settled_pool().await.tokens_used;
    body["stream"] = true.into();
    let first_output = hex::encode("data: {\"type\":\"response.output_item.added\"}\n\n");
    let endless = [(DURATION_MS, AN_HOUR_MS), ("x-reply", &first_output), ("x-stall-after", "1")];
    let _running = gateway.call("responses", body, &[&endless, headers].concat()).await;
    server.pool().await.tokens_used - before
}
