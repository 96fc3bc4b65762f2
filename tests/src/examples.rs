//! The programs in `examples/`.

use std::process::{Command, Stdio};

use quotapool_mock::{Limits, RunningMock, Settings};
use tempfile::TempDir;

use crate::{
    harness::*,
    sdk::{python, root},
};

fn python_stubs() -> TempDir {
    let stubs = tempfile::tempdir().unwrap();
    let outputs =
        ["python", "grpc_python"].map(|kind| format!("--{kind}_out={}", stubs.path().display()));
    output_of(
        python("")
            .args(["-m", "grpc_tools.protoc", "-Iproto", "quotapool/v1/quota.proto"])
            .args(outputs),
    );
    stubs
}

/// The Python one and the TypeScript one.
fn microservices(stubs: &TempDir, mock: &RunningMock, target: &str) -> [Command; 2] {
    let base_url = format!("{}/v1", mock.url());
    let (mut python, mut node) = (python(&base_url), Command::new("node"));
    python.env("PYTHONPATH", stubs.path()).args(["examples/microservice.py", target]);
    node.current_dir(root()).env("OPENAI_BASE_URL", base_url).env("MODEL_API_KEY", "mock");
    node.env("no_proxy", "127.0.0.1").env_remove("https_proxy").env_remove("http_proxy");
    node.args(["examples/microservice.ts", target]);
    [python, node]
}

#[tokio::test(flavor = "multi_thread")]
async fn the_examples_run_and_are_charged_what_they_use() {
    let mock =
        RunningMock::start(Settings { window: secs(2), ..Settings::default() }).await.unwrap();
    let (server, stubs) = (Server::start("", None), python_stubs());
    let gateway = Gateway::start(&server.url, &mock.url(), &[]);
    assert!(output_of(python(&gateway.url).arg("examples/agent.py")).contains("mock"));
    for mut service in microservices(&stubs, &mock, &format!("127.0.0.1:{}", server.port)) {
        assert!(output_of(&mut service).contains("output_tokens"));
    }
    let mut worker = Command::new(env!("CARGO_BIN_EXE_example-worker"));
    output_of(
        worker
            .env_clear()
            .env("MODEL_API_KEY", "mock")
            .args([&server.url, &format!("{}/v1", mock.url())]),
    );

    let pool = server.settled_pool().await;
    assert_eq!(pool.tokens_total, mock.statement().models[WONDER].tokens);
    assert_eq!((pool.callers.len(), pool.unmeasured_total), (4, 0), "{pool:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_microservices_report_a_429_so_that_the_pool_pauses() {
    let stubs = python_stubs();
    for language in 0..2 {
        let models = [(WONDER.into(), Limits { requests: 1, ..Limits::WONDER })].into();
        let mock = RunningMock::start(Settings { models, ..Settings::default() }).await.unwrap();
        let stranger = http().post(format!("{}/v1/responses", mock.url())).bearer_auth("mock");
        let stranger = stranger.header(quotapool_mock::test_headers::DURATION_MS, "0");
        stranger
            .json(&serde_json::json!({ "model": WONDER }))
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
        let server = Server::start("", None);
        let service =
            &mut microservices(&stubs, &mock, &format!("127.0.0.1:{}", server.port))[language];
        assert!(failure_of(service).contains("429"));
        let pool = server.settled_pool().await;
        assert_eq!((pool.provider_refusals_total, pool.pauses_total, pool.tokens_used), (1, 1, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_service_config_moves_a_waiting_microservice_to_the_next_coordinator() {
    let mock =
        RunningMock::start(Settings { window: secs(2), ..Settings::default() }).await.unwrap();
    let (redis, stubs) = (RedisServer::start(), python_stubs());
    let [mut first, second] = [(); 2].map(|()| Server::start("", Some(&redis.url())));
    let throttle = |words: &[&str]| {
        for caller in ["python-service", "node-service"] {
            output_of(
                quotapool().args(["throttle", caller, "--coordinator", &second.url]).args(words),
            );
        }
    };
    throttle(&["--share", "0", "--for", "5m"]);
    let target = format!("ipv4:127.0.0.1:{},127.0.0.1:{}", first.port, second.port);
    let services = microservices(&stubs, &mock, &target)
        .map(|mut service| service.stdout(Stdio::null()).spawn().unwrap());
    second.pool_when(|pool| pool.waiters() == 2).await;
    first.process.kill();
    throttle(&["--clear"]);
    let succeeded = tokio::task::block_in_place(|| {
        services.map(|mut service| service.wait().unwrap().success())
    });
    assert_eq!(succeeded, [true; 2]);
    let (ours, theirs) = (second.settled_pool().await, mock.statement().models[WONDER]);
    assert_eq!((ours.requests_used, ours.tokens_total), (2, theirs.tokens));
}
