//! The mock provider over HTTP, and an uncoordinated fleet against it.

use std::time::Duration;

use quotapool_mock::test_headers::{DURATION_MS, INPUT_TOKENS, OUTPUT_TOKENS};
use quotapool_mock::{Limits, RunningMock, Settings, WONDER};
use quotapool_sim::fleet::Fleet;
use quotapool_sim::{CallSpec, Workload};
use reqwest::Response;
use serde_json::{Value, json};

use crate::harness::{AN_HOUR_MS, http};

async fn start() -> RunningMock {
    RunningMock::start(Settings::default()).await.unwrap()
}

fn with_token_limit(tokens: u64) -> Settings {
    let limits = Limits { tokens: Some(tokens), ..Limits::WONDER };
    Settings { models: [(WONDER.to_owned(), limits)].into(), ..Settings::default() }
}

async fn post(mock: &RunningMock, body: Value, headers: &[(&str, &str)]) -> Response {
    let mut request = http().post(format!("{}/v1/responses", mock.url())).json(&body);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.send().await.unwrap()
}

#[tokio::test]
async fn a_plain_call_is_sized_by_its_text_and_carries_the_four_headers() {
    let mock = start().await;
    let body = json!({ "model": WONDER, "input": "x".repeat(400) });
    let response = post(&mock, body, &[(OUTPUT_TOKENS, "7"), (DURATION_MS, "0")]).await;
    for (name, value) in [
        ("x-ratelimit-limit-requests", "3000"),
        ("x-ratelimit-remaining-requests", "3000"),
        ("x-ratelimit-limit-tokens", "4000000"),
        ("x-ratelimit-remaining-tokens", "4000000"),
    ] {
        assert_eq!(response.headers()[name], value);
    }
    let usage = json!({ "input_tokens": 100, "input_tokens_details": { "cached_tokens": 0 }, "output_tokens": 7, "total_tokens": 107 });
    assert_eq!(response.json::<Value>().await.unwrap()["usage"], usage);

    let books = http().get(format!("{}/mock/books", mock.url())).send().await.unwrap();
    assert_eq!(books.json::<Value>().await.unwrap()["models"][WONDER]["tokens"], 107);
}

#[tokio::test]
async fn a_stream_cut_short_by_its_cap_ends_incomplete_with_usage() {
    let mock = start().await;
    let body = json!({ "model": WONDER, "stream": true, "max_output_tokens": 16 });
    let response = post(&mock, body, &[(OUTPUT_TOKENS, "99"), (DURATION_MS, "0")]).await;
    let text = response.text().await.unwrap();
    let data: Vec<_> = text.lines().filter_map(|line| line.strip_prefix("data: ")).collect();
    let [first, .., last, "[DONE]"] = data[..] else { panic!("{text}") };
    assert!(first.contains("response.created"));
    let last: Value = serde_json::from_str(last).unwrap();
    assert_eq!(last["type"], "response.incomplete");
    assert_eq!(last["response"]["usage"]["output_tokens"], 16);
}

#[tokio::test]
async fn a_dropped_stream_goes_on_generating() {
    let mock = start().await;
    drop(post(&mock, json!({ "model": WONDER, "stream": true }), &[(DURATION_MS, "100")]).await);
    let finished = async {
        while mock.statement().models[WONDER].finished == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), finished).await.unwrap();
}

#[tokio::test]
async fn a_background_call_is_acknowledged_before_it_ends() {
    let mock = start().await;
    let body = json!({ "model": WONDER, "background": true });
    let response = post(&mock, body, &[(DURATION_MS, AN_HOUR_MS)]).await;
    assert_eq!(response.json::<Value>().await.unwrap()["status"], "queued");
}

#[tokio::test]
async fn a_call_over_the_limit_draws_metas_429() {
    for (retry_after, expected) in [(None, None), (Some(Duration::from_millis(2500)), Some("3"))] {
        let mock = RunningMock::start(Settings { retry_after, ..with_token_limit(10) }).await;
        let mock = mock.unwrap();
        let response = post(&mock, json!({ "model": WONDER }), &[(INPUT_TOKENS, "11")]).await;
        assert_eq!(response.status(), 429);
        let sent = response.headers().get("retry-after").map(|value| value.to_str().unwrap());
        assert_eq!(sent, expected);
        let error = &response.json::<Value>().await.unwrap()["error"];
        assert_eq!(error["type"], "rate_limit_error");
        assert_eq!(error["code"], "rate_limit_exceeded");
        assert_eq!(mock.statement().models[WONDER].refused, 1);
    }
}

#[tokio::test]
async fn the_throttle_scenario_forces_a_429() {
    let mock = start().await;
    let headers = [("X-Test-Scenario", "throttle")];
    let response = post(&mock, json!({ "model": WONDER }), &headers).await;
    assert_eq!(response.status(), 429);
    assert_eq!(response.headers()["retry-after"], "2");
}

#[tokio::test]
async fn bad_calls_are_rejected_and_charged_nothing() {
    let mock = start().await;
    for (body, input_tokens, status) in [
        (json!({ "model": "unheard-of" }), "1", 404),
        (json!({ "input": "no model" }), "1", 400),
        (json!({ "model": WONDER }), "many", 400),
        (json!({ "model": WONDER, "max_output_tokens": 48_577 }), "1000000", 400),
        (json!({ "model": WONDER, "max_output_tokens": u64::MAX }), "1", 400),
        (json!({ "model": WONDER, "stream": true, "background": true }), "1", 400),
    ] {
        let response = post(&mock, body.clone(), &[(INPUT_TOKENS, input_tokens)]).await;
        assert_eq!(response.status(), status, "{body}");
    }
    assert_eq!(mock.statement().models[WONDER].accepted, 0);
}

#[tokio::test]
async fn an_uncoordinated_fleet_draws_429s_and_leaves_out_what_cannot_fit() {
    let settings = Settings { window: Duration::from_secs(2), ..with_token_limit(10_000) };
    let mock = RunningMock::start(settings).await.unwrap();
    let sizes = [6_000, 2_000_000].map(|input_tokens| CallSpec {
        input_tokens,
        output_tokens: 1,
        ..CallSpec::default()
    });
    let fleet = Fleet { workers: 4, windows: 2, ..Fleet::new(mock.url()) };
    let report = fleet.run(&Workload { calls: sizes.into() }).await.unwrap();
    assert!(report.served > 0 && report.refused > 0, "{report:?}");
    assert_eq!(report.skipped_rows, 1);
}
