//! A provider that speaks TLS and limits HTTP/2 streams. Only on Linux does `SSL_CERT_FILE` make
//! the gateway trust it.

use futures_util::future::join_all;
use quotapool_mock::test_headers::DURATION_MS;
use serde_json::json;

use crate::harness::*;

struct TlsMock {
    pki: Pki,
    origin: String,
    _process: Process,
}

impl TlsMock {
    fn start(max_streams: &str) -> Self {
        let (pki, port, mut command) = (Pki::new(), free_port(), quotapool());
        let [_, cert, key] = pki.paths();
        command.args([
            "mock",
            "--listen",
            &format!("127.0.0.1:{port}"),
            "--max-streams",
            max_streams,
        ]);
        command.args(["--tls-cert", &cert, "--tls-key", &key]);
        let _process = Process::start(&mut command, tempfile::tempdir().unwrap(), port);
        Self { pki, origin: format!("https://127.0.0.1:{port}"), _process }
    }

    fn client(&self) -> reqwest::Client {
        let authority = std::fs::read(&self.pki.paths()[0]).unwrap();
        let authority = reqwest::Certificate::from_pem(&authority).unwrap();
        http_builder().tls_certs_only([authority]).build().unwrap()
    }

    fn gateway(&self, server: &Server) -> Gateway {
        let mut command = quotapool();
        command.env("SSL_CERT_FILE", &self.pki.paths()[0]).env("NO_PROXY", "127.0.0.1");
        Gateway::launch(command, &server.url, &self.origin, &[])
    }
}

async fn endless_stream(http: &reqwest::Client, base: &str) -> reqwest::Response {
    let body = json!({ "model": WONDER, "stream": true, "max_output_tokens": 100 });
    let request = http.post(format!("{base}/responses")).header(DURATION_MS, AN_HOUR_MS);
    request.json(&body).send().await.unwrap().error_for_status().unwrap()
}

#[tokio::test]
async fn the_mock_holds_back_a_stream_past_its_limit() {
    let mock = TlsMock::start("2");
    let (http, base) = (mock.client(), format!("{}/v1", mock.origin));
    let mut open = vec![endless_stream(&http, &base).await, endless_stream(&http, &base).await];
    assert_eq!(open[0].version(), reqwest::Version::HTTP_2);
    let mut third = Box::pin(endless_stream(&http, &base));
    assert!(tokio::time::timeout(secs(0.3), &mut third).await.is_err());
    open.pop();
    third.await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_thousand_calls_at_once_all_reach_the_provider_and_unread_ones_hold_up_none() {
    let _alone = alone().await;
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let (mock, server) = (TlsMock::start("100"), Server::start("", None));
    let (gateway, http) = (mock.gateway(&server), http());
    let calls = join_all((0..2000).map(|_| endless_stream(&http, &gateway.url)));
    let _unread = tokio::time::timeout(secs(60), calls).await.unwrap();
    let pool = server.pool_when(|pool| pool.in_flight == 2000).await;
    assert_eq!(pool.requests_used, 2000, "a grant that went stale was handed back");
    let other = gateway.call("responses", json!({ "model": WONDER, "stream": true }), &[]).await;
    assert!(other.text().await.unwrap().contains("response.completed"));
}

#[tokio::test]
async fn stalled_readers_at_a_low_stream_limit_freeze_no_other_call() {
    let (mock, server) = (TlsMock::start("3"), Server::start("", None));
    let (gateway, http) = (mock.gateway(&server), http());
    let _stalled = join_all((0..3).map(|_| endless_stream(&http, &gateway.url))).await;
    let call = gateway.call("responses", json!({ "model": WONDER }), &[]);
    assert_eq!(tokio::time::timeout(secs(30), call).await.unwrap().status(), 200);
}
