//! The real `openai` and `anthropic` Python packages, and the Node `openai` package.

use std::{path::Path, process::Command};

use quotapool_client::Client;
use quotapool_mock::{Limits, RunningMock, Settings, Vendor};

use crate::harness::*;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Python from the environment that `scripts/test` makes, with the SDK pointed at `base_url`.
pub fn python(base_url: &str) -> Command {
    let mut command = Command::new(root().join("target/python/bin/python"));
    command
        .current_dir(root())
        .env_clear()
        .env("OPENAI_BASE_URL", base_url)
        .env("MODEL_API_KEY", "mock");
    command
}

#[tokio::test(flavor = "multi_thread")]
async fn the_openai_package_completes_every_kind_of_call() {
    let (mock, server, gateway) = stack("").await;
    output_of(python(&gateway.url).args(["tests/python/calls.py", "each_kind"]));
    let (ours, theirs) = (server.settled_pool().await, mock.statement().models[WONDER]);
    assert_eq!(
        (ours.requests_used, ours.tokens_used),
        (theirs.accepted + 1, theirs.tokens),
        "one was throttled"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_anthropic_package_works_whether_or_not_its_base_url_ends_with_v1() {
    let (mock, server, gateway) = stack("").await;
    output_of(python(&gateway.url).args(["tests/python/calls.py", "messages"]));
    let (ours, theirs) = (server.settled_pool().await, mock.statement().models[WONDER]);
    assert_eq!((ours.requests_used, ours.tokens_used), (4, theirs.tokens));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_sdk_with_a_short_timeout_gets_a_429_in_time_and_comes_back() {
    let (mock, _server, gateway) = stack(&one_request("5s")).await;
    output_of(python(&gateway.url).args(["tests/python/calls.py", "impatient"]));
    assert_eq!(mock.statement().models[WONDER].accepted, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_sdk_reads_a_stream_that_was_kept_alive_and_raises_its_error() {
    let (mock, server, _) = stack(&one_request("2s")).await;
    let gateway = Gateway::start(&server.url, &mock.url(), &["--idle-timeout", "1s"]);
    output_of(python(&gateway.url).args(["tests/python/calls.py", "kept_alive"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn fifty_openai_workers_saturate_a_pool_without_a_failure() {
    let _alone = alone().await;
    let limits = Limits { tokens: Some(150_000), ..Limits::WONDER };
    let settings = Settings {
        window: secs(3),
        models: [(WONDER.into(), limits)].into(),
        ..Settings::default()
    };
    let (mock, redis) = (RunningMock::start(settings).await.unwrap(), RedisServer::start());
    let server =
        Server::start(&quotapool_sim::config_text("default", secs(3), limits), Some(&redis.url()));
    let gateway = Gateway::start(&server.url, &mock.url(), &[]);
    output_of(python(&gateway.url).args(["tests/python/calls.py", "saturate"]));
    let (ours, theirs) = (server.settled_pool().await, mock.statement().models[WONDER]);
    assert_eq!((theirs.accepted, ours.tokens_total), (150, theirs.tokens));
    assert_few_refusals(theirs.refused, theirs.accepted);
    assert!(ours.waits_total > 100, "{ours:?}");
}

/// The config of docs/providers.md, with a mock in place of each provider.
#[tokio::test(flavor = "multi_thread")]
async fn every_sdk_reaches_its_provider_through_one_gateway_with_only_a_token() {
    let page = std::fs::read_to_string(root().join("docs/providers.md")).unwrap();
    let blocks = |kind: &str| {
        let starts =
            page.split(&format!("```{kind}\n")).skip(1).map(String::from).collect::<Vec<_>>();
        String::from_iter(starts.iter().map(|start| start.split("```").next().unwrap()))
    };
    let (mut config, mut mocks, mut command) = (blocks("toml"), Vec::new(), quotapool());
    for (vendor, origin, variable, models) in [
        (Vendor::Meta, "https://api.meta.ai", "MODEL_API_KEY", &[WONDER][..]),
        (Vendor::OpenAi, "https://api.openai.com", "OPENAI_API_KEY", &["gpt-6.2-sol"]),
        (Vendor::Anthropic, "https://api.anthropic.com", "ANTHROPIC_API_KEY", &["claude-opus-5-6"]),
        (
            Vendor::Azure,
            "https://RESOURCE.openai.azure.com",
            "AZURE_OPENAI_API_KEY",
            &["chat-prod"],
        ),
    ] {
        let key = format!("key-for-{vendor:?}");
        let settings = Settings {
            api_key: Some(key.clone()),
            window: secs(2),
            ..Settings::of(vendor, models)
        };
        let mock = RunningMock::start(settings).await.unwrap();
        config = config.replace(origin, &mock.url());
        command.env(variable, key);
        mocks.push((mock, models[0]));
    }
    assert!(!config.contains("https://"), "{config}");
    let (token, address) = (token_of("app"), format!("127.0.0.1:{}", free_port()));
    config += &caller("app", "default", "");
    command.env_remove("QUOTAPOOL_UPSTREAM");
    let server = Server::launch(command, free_port(), &config, &["--gateway", &address]);

    let local = |kind| blocks(kind).replace("127.0.0.1:7413", &address);
    let mut run = python("");
    run.env_remove("OPENAI_BASE_URL").env("QUOTAPOOL_TOKEN", &token);
    let script = local("python") + include_str!("../python/providers.py");
    assert_eq!(output_of(run.args(["-c", &script])), "mock \n".repeat(4));
    let mut node = Command::new("node");
    node.current_dir(root().join("target/node")).env("QUOTAPOOL_TOKEN", &token);
    let script = local("js") + include_str!("../node/providers.js");
    assert_eq!(output_of(node.args(["--input-type=module", "--eval", &script])), "mock \n");

    let client = Client::builder(&server.url).token(&token).build().unwrap();
    for (mock, model) in mocks {
        let (theirs, pool) =
            (mock.statement().models[model], model.replace("claude-opus-5-6", "opus-5"));
        let charged = theirs.counted_input_tokens + theirs.output_tokens + theirs.unused_cap_tokens;
        let ours = wait_until("all is settled", async || {
            let mut pools = client.status("").await.unwrap().pools.into_iter();
            pools.find(|ours| ours.model == pool && ours.in_flight == 0)
        })
        .await;
        assert_eq!((ours.requests_used, ours.tokens_total), (theirs.accepted, charged), "{model}");
    }
}
