//! The history of who used what: counted once, and shown by the command, the metrics and the log.

use std::sync::atomic::{AtomicBool, Ordering};

use quotapool_client::{Client, Request, Usage};
use quotapool_mock::{Limits, RunningMock, Settings, test_headers::*};
use quotapool_proto::GetUsageRequest;
use serde_json::{Value, json};

use crate::harness::*;

async fn spend(
    client: &Client,
    model: &str,
    caller: &str,
    [input_tokens, cached, output_tokens]: [u64; 3],
) {
    let reservation = client.reserve(Request::new(model, 100, 100).caller(caller)).await.unwrap();
    reservation.commit(Usage { input_tokens, output_tokens }.cached(cached)).await.unwrap();
}

/// Each caller's requests, input and output, in the order of their names.
async fn totals(server: &Server) -> Vec<[u64; 3]> {
    let request = GetUsageRequest { by: vec!["caller".into()], ..Default::default() };
    let mut rows = server.client().await.usage(request).await.unwrap().rows;
    rows.sort_by(|one, other| one.caller.cmp(&other.caller));
    rows.iter().map(|row| [row.requests, row.input_tokens, row.output_tokens]).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_command_gives_a_table_json_and_csv_in_which_names_stay_text() {
    let server = Server::start("[teams.default.models.opus]\nprovider = 'anthropic'", None);
    let client = server.client().await;
    spend(&client, WONDER, "=cmd|' /C calc'!A0", [10, 0, 1]).await;
    spend(&client, WONDER, "a,\"b\"", [2000, 500, 30]).await;
    spend(&client, "opus", "a,\"b\"", [300_000, 299_000, 40]).await;
    client.reserve(Request::new(WONDER, 9, 9)).await.unwrap().cancel().await.unwrap();
    let refusal = answered("", 400, &[]).provider;
    client.reserve(Request::new(WONDER, 9, 9)).await.unwrap().settle(None, refusal).await.unwrap();

    let usage = |flags: &[&str]| {
        let mut command = quotapool();
        command.args(["usage", "--coordinator", &server.url]).args(flags);
        command
    };
    let rows: Value =
        serde_json::from_str(&output_of(&mut usage(&["--json", "--by", "model", "--since", "1y"])))
            .unwrap();
    assert_eq!(
        rows,
        json!([
            { "model": "opus", "requests": 1, "input_tokens": 300_000, "cached_input_tokens": 299_000, "output_tokens": 40 },
            { "model": WONDER, "requests": 2, "input_tokens": 2010, "cached_input_tokens": 500, "output_tokens": 31 },
        ])
    );
    assert_eq!(
        output_of(&mut usage(&["--csv", "--by", "caller"])),
        "caller,requests,input_tokens,cached_input_tokens,output_tokens\n\"a,\"\"b\"\"\",2,302000,299500,70\n'=cmd|' /C calc'!A0,1,10,0,1\n"
    );
    let output = usage(&["--by", "caller,model,day,hour"]).output().unwrap();
    let [table, warning] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        table.contains("300,000")
            && table.contains(":00Z")
            && warning.contains("ends when the coordinator stops")
    );
    assert!(
        failure_of(&mut usage(&["--by", "hour", "--since", "8d"]))
            .contains("hours are kept for a week")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_counts_once_however_it_is_repeated_and_its_estimate_stands_until_a_late_commit() {
    let redis = RedisServer::start();
    let mut servers =
        [(); 2].map(|()| Server::start("[teams.default]\nlease = '200ms'", Some(&redis.url())));
    let client = servers[0].client().await;
    let id = client.reserve(Request::new(WONDER, 5000, 100)).await.unwrap().detach().unwrap();
    wait_until("it expires", async || (totals(&servers[1]).await == [[1, 5000, 0]]).then_some(()))
        .await;
    for server in [&servers[1], &servers[0], &servers[1]] {
        server.stub().await.commit(used(&id, 4000, 50)).await.unwrap();
    }
    // A new window has every coordinator replay its journal.
    servers[0].reload("[teams.default]\nwindow = '90s'", "Redis is back in use");
    servers.iter_mut().for_each(|server| server.process.kill());
    assert_eq!(totals(&Server::start("", Some(&redis.url()))).await, [[1, 4000, 50]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_are_logged_and_counted_by_caller_and_the_gateway_has_metrics_of_its_own() {
    let (mock, dir) =
        (RunningMock::start(Settings::default()).await.unwrap(), tempfile::tempdir().unwrap());
    let log = dir.path().join("usage.jsonl");
    let mut server =
        Server::start_on(free_port(), &one_request("1s"), &["--usage-log", log.to_str().unwrap()]);
    let gateway = Gateway::start(&server.url, &mock.url(), &[]);
    let headers =
        [("x-quotapool-caller", "a \"b\""), (INPUT_TOKENS, "900"), (CACHED_TOKENS, "400")];
    let call = |model| {
        gateway.call("responses", json!({ "model": model, "input": "a secret prompt" }), &headers)
    };
    futures_util::future::join_all([WONDER, WONDER, "unheard-of"].map(call)).await;
    server.settled_pool().await;
    let client = server.client().await;
    for caller in 0..250 {
        spend(&client, SPARK, &caller.to_string(), [1, 0, 1]).await;
    }
    let metrics = server.metrics().await;
    let counters = Vec::from_iter(
        metrics.lines().filter(|line| line.starts_with("quotapool_caller_requests_total")),
    );
    assert!(
        counters.len() == 201 && counters[200].contains(r#"caller="{others}"} 51"#),
        "{counters:?}"
    );
    assert!(metrics.contains(r#"cached_input_tokens_total{team="default",model="muse-wonder-1.0",caller="a \"b\""} 800"#), "{metrics}");
    let own = http()
        .get(gateway.url.replace("/v1", "/metrics"))
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    for line in [
        r#"{upstream="default",status="200",error=""} 2"#,
        r#"status="404",error="model_not_found"} 1"#,
        "queued_seconds_count 2",
    ] {
        assert!(own.contains(line), "{line} is not in {own}");
    }

    server.process.terminate();
    let text = std::fs::read_to_string(log).unwrap();
    let second: Value = serde_json::from_str(text.lines().nth(1).unwrap()).unwrap();
    let fields = [
        "caller",
        "model",
        "status",
        "provider_status",
        "input_tokens",
        "cached_input_tokens",
        "output_tokens",
    ];
    assert_eq!(
        json!(fields.map(|field| &second[field])),
        json!(["a \"b\"", WONDER, "committed", 200, 900, 400, 64])
    );
    assert!(
        second["wait_seconds"].as_f64() > Some(0.3)
            && text.lines().count() == 252
            && !text.contains("secret"),
        "{second}"
    );
}

/// Each caller has a mock and a gateway of its own, so that the mock's books are that caller's.
#[tokio::test(flavor = "multi_thread")]
async fn through_faults_a_saturating_runs_usage_equals_the_mocks_books_caller_by_caller() {
    let (_alone, mut redis) = (alone().await, RedisServer::persistent());
    let config = quotapool_sim::config_text(
        "default",
        secs(2),
        Limits { tokens: Some(400_000), ..Limits::WONDER },
    );
    let mut servers = [(); 3].map(|()| Server::start(&config, Some(&redis.url())));
    let mut fleets = Vec::new();
    for first in 0..3 {
        let mock =
            RunningMock::start(Settings { window: secs(2), ..Settings::default() }).await.unwrap();
        let urls = [0, 1, 2].map(|next| &*servers[(first + next) % 3].url).join(",");
        fleets.push((format!("caller {first}"), Gateway::start(&urls, &mock.url(), &[]), mock));
    }
    let is_over = AtomicBool::new(false);
    let workers = fleets.iter().cycle().take(18).enumerate().map(async |(worker, (caller, gateway, _))| {
        for call in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
            let [input, output] = [2000 + (worker * 7919 + call * 104_729) % 9000, 16 + call % 50].map(|count| count.to_string());
            let headers = [("x-quotapool-caller", &**caller), (INPUT_TOKENS, &input), (OUTPUT_TOKENS, &output), (DURATION_MS, "60")];
            let body = json!({ "model": WONDER, "input": "word ".repeat(3000), "max_output_tokens": 100, "stream": call % 2 == 0 });
            gateway.call("responses", body, &headers).await.error_for_status().unwrap().bytes().await.unwrap();
        }
    });
    let faults = async {
        tokio::time::sleep(secs(2)).await;
        servers[0].process.kill();
        tokio::time::sleep(secs(4)).await;
        redis.process.terminate();
        // For longer than the ledger and the journals remember a call.
        tokio::time::sleep(secs(5)).await;
        redis.resume();
        tokio::time::sleep(secs(3)).await;
        is_over.store(true, Ordering::Relaxed);
    };
    tokio::join!(futures_util::future::join_all(workers), faults);
    fleets.iter_mut().for_each(|(_, gateway, _)| gateway.process.terminate());
    assert!(servers[1].settled_pool().await.waits_total > 100);

    let theirs = fleets.iter().map(|(.., mock)| mock.statement().models[WONDER]);
    let theirs = theirs.map(|books| [books.accepted, books.input_tokens, books.output_tokens]);
    assert_eq!(totals(&servers[2]).await, Vec::from_iter(theirs));
}
