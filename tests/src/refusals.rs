//! A 429 slows only what it is about, and one inside a 200 is handled like any other.

use quotapool_mock::{RunningMock, Settings, Vendor, test_headers::SCENARIO};
use quotapool_proto::PoolStatus;
use serde_json::{Value, json};

use crate::harness::*;

async fn start_provider(vendor: Vendor) -> (RunningMock, Server, Gateway) {
    let mock = RunningMock::start(Settings::of(vendor, &["model"])).await.unwrap();
    let provider = format!("{vendor:?}").to_lowercase();
    let config = format!(
        "[teams.default]\npresets = false\nmodels.model = {{ provider = '{provider}', requests = 600 }}\n"
    ) + &upstream("model", &provider, &mock.url(), "");
    let server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &[]);
    (mock, server, gateway)
}

async fn get_settled_pool(server: &Server) -> PoolStatus {
    let client = server.client().await;
    wait_until("no call is open", async || {
        client.status("").await.unwrap().pools.pop().filter(|pool| pool.in_flight == 0)
    })
    .await
}

fn build_body(is_stream: bool) -> Value {
    json!({ "model": "model", "max_tokens": 100, "stream": is_stream })
}

fn list_event_types(stream: &str) -> Vec<&str> {
    stream.lines().filter_map(|line| line.strip_prefix("event: ")).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_429_about_one_calls_tier_or_schema_goes_to_its_caller_and_pauses_nothing() {
    for (vendor, path, scenario) in [
        (Vendor::OpenAi, "responses", "tier-limit-once"),
        (Vendor::Anthropic, "messages", "tier-limit-once"),
        (Vendor::Anthropic, "messages", "schema-limit-once"),
    ] {
        let (_mock, server, gateway) = start_provider(vendor).await;
        let response = gateway.call(path, build_body(false), &[(SCENARIO, scenario)]).await;
        assert_eq!(response.status(), 429, "{vendor:?} {scenario}");
        assert!(!response.headers().contains_key("x-quotapool-error"));
        let pool = get_settled_pool(&server).await;
        assert_eq!((pool.pauses_total, pool.tokens_used), (0, 0), "{vendor:?} {scenario}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_that_opens_a_stream_is_retried_after_its_delay_with_no_event_sent_twice() {
    for (vendor, path) in [
        (Vendor::OpenAi, "responses"),
        (Vendor::Azure, "responses"),
        (Vendor::Anthropic, "messages"),
    ] {
        let (_mock, server, gateway) = start_provider(vendor).await;
        let expected = gateway.call(path, build_body(true), &[]).await.text().await.unwrap();
        let (started_at, headers) =
            (std::time::Instant::now(), [(SCENARIO, "throttle-in-stream-once")]);
        let stream = gateway.call(path, build_body(true), &headers).await.text().await.unwrap();
        assert_eq!(list_event_types(&stream), list_event_types(&expected), "{vendor:?}");
        assert!(vendor == Vendor::Anthropic || started_at.elapsed() >= secs(2), "{vendor:?}");
        let pool = get_settled_pool(&server).await;
        assert_eq!((pool.provider_refusals_total, pool.pauses_total), (1, 1), "{vendor:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_in_a_stream_that_cannot_be_retried_becomes_an_http_429_with_its_delay() {
    let limited =
        json!({ "code": "rate_limit_exceeded", "message": "Please try again in 11.054s." });
    let created = json!({ "type": "response.created", "response": { "id": "resp_1" } });
    let error = json!({ "type": "error", "error": limited });
    let build_failure = |error| json!({ "type": "response.failed", "response": { "status": "failed", "error": error } });
    for events in [
        [created.clone(), build_failure(&limited)],
        [error.clone(), build_failure(&Value::Null)],
        [build_failure(&Value::Null), error.clone()],
    ] {
        let (_, server, gateway) = puppet_stack("").await;
        let stream = String::from_iter(events.iter().map(|event| format!("data: {event}\n\n")));
        let headers =
            [("x-reply", &*hex::encode(&stream)), ("x-chunk", "7"), ("x-quotapool-max-wait", "0s")];
        let response =
            gateway.call("responses", json!({ "model": WONDER, "stream": true }), &headers).await;
        assert_eq!(response.status(), 429, "{stream}");
        let delay: u32 = response.headers()["retry-after"].to_str().unwrap().parse().unwrap();
        assert!((1..=12).contains(&delay), "{delay}");
        let pool = server.settled_pool().await;
        assert!(pool.tokens_used == 0 && pool.paused_seconds > 0.0, "{pool:?}");
    }
}

on_both_stores! {
    fn a_ramp_429_slows_the_pools_growth_for_a_window(store) {
        let mut rig = Rig::new(store, "[teams.default.models]\nramp = { provider = 'openai', requests = 600 }\n\
            limit = { provider = 'openai', requests = 600 }");
        let grant_counts = [("ramp", "slow_down"), ("limit", "rate_limit_exceeded")].map(|(model, code)| {
            let mut commit = answered(&rig.grant(ask(200).on(model)), 429, &[("retry-after", "1")]);
            commit.provider.as_mut().unwrap().error_body = json!({ "error": { "code": code } }).to_string();
            rig.commit(commit);
            let labels = Vec::from_iter((0..400).map(|_| rig.begin(ask(200).on(model).waiting(600))));
            rig.advance(20);
            let early_count = labels.iter().filter(|label| rig.outcomes.contains_key(label)).count();
            rig.advance(60);
            labels.iter().for_each(|label| _ = rig.granted_at(*label));
            early_count
        });
        assert!(grant_counts[0] > 20 && 2 * grant_counts[0] < grant_counts[1], "{grant_counts:?}");
    }
}
