//! The provider's trouble must not become ours.

use std::time::Instant;

use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn an_overload_costs_its_requests_and_no_tokens_and_work_resumes_at_once() {
    let (_, server, gateway) = puppet_stack("").await;
    let large = [("x-quotapool-input-tokens", "300000"), ("x-quotapool-max-wait", "0s")];
    for status in ["503", "529"].repeat(8) {
        let headers = [&large[..], &[("x-status", status), ("x-echo-retry-after", "60")]].concat();
        let response = gateway.call("responses", json!({ "model": WONDER }), &headers).await;
        assert!(response.status().as_str() == status && response.headers()["retry-after"] == "60");
        assert!(!response.headers().contains_key("x-should-retry"), "the SDK comes back");
    }
    let pool = server.settled_pool().await;
    assert_eq!((pool.requests_used, pool.tokens_used, pool.pauses_total), (16, 0, 0));
    assert!(
        server.metrics().await.contains(&format!(
            r#"provider_overloads_total{{team="default",model="{WONDER}"}} 16"#
        ))
    );
    assert_eq!(gateway.call("responses", json!({ "model": WONDER }), &large).await.status(), 200);
}

#[tokio::test]
async fn a_brief_overload_is_retried_no_sooner_than_it_asks_and_as_often_as_an_sdk_would() {
    let (heard, _server, gateway) = puppet_stack("").await;
    let (began, headers) = (Instant::now(), [("x-status", "503"), ("x-echo-retry-after", "1")]);
    let response = gateway.call("responses", json!({ "model": WONDER }), &headers).await;
    assert!(response.status() == 503 && response.headers()["x-should-retry"] == "false");
    assert!(heard.lock().unwrap().len() == 3 && began.elapsed() >= secs(2));
}

#[test]
fn an_overload_that_comes_late_or_zeros_for_usage_leave_the_reservation_charged() {
    let mut rig = Rig::new(Store::embedded(), "");
    let [late, zeros] = [(); 2].map(|()| rig.grant(ask(5000)));
    rig.advance(20);
    assert_eq!(rig.commit(answered(&late, 503, &[])).charged(), 5000);
    assert_eq!(rig.commit(used(&zeros, 0, 0)).charged(), 5000);
}

#[tokio::test]
async fn a_429_that_waiting_cannot_mend_fails_at_once_and_pauses_nothing() {
    let (heard, server, gateway) = puppet_stack("").await;
    let too_large =
        json!({ "error": { "code": "rate_limit_exceeded", "message": "Request too large for m" } });
    let limit = |tokens, left| {
        [("x-echo-x-ratelimit-limit-tokens", tokens), ("x-echo-x-ratelimit-remaining-tokens", left)]
    };
    let cases = [
        &limit("30000", "100")[..],
        &limit("55000", "55000"),
        &replying(&too_large),
        &[("x-echo-x-ratelimit-limit-requests", "0")],
        &[("x-echo-x-should-retry", "false")],
    ];
    for (sends, signs) in (1..).zip(cases) {
        let headers =
            [signs, &[("x-status", "429"), ("x-quotapool-input-tokens", "50000")]].concat();
        let body = json!({ "model": WONDER, "max_output_tokens": 10_000 });
        let response = gateway.call("responses", body, &headers).await;
        assert!(response.status() == 429 && response.headers()["x-should-retry"] == "false");
        assert_eq!(heard.lock().unwrap().len(), sends, "{signs:?}");
    }
    let pool = server.settled_pool().await;
    assert_eq!((pool.pauses_total, pool.tokens_used, pool.token_limit), (0, 0, 4_000_000));
}

#[tokio::test]
async fn in_shadow_mode_a_429_or_503_passes_untouched_and_holds_nobody() {
    let (heard, _server, gateway) =
        puppet_stack(&format!("[teams.default.models.'{WONDER}']\nshadow = true")).await;
    for (sends, status) in (1..).zip(["429", "503", "429"]) {
        let headers = [("x-status", status), ("x-echo-retry-after", "30")];
        let response =
            gateway.post("responses", &json!({ "model": WONDER }), &headers).timeout(secs(20));
        assert!(!response.send().await.unwrap().headers().contains_key("x-should-retry"));
        assert_eq!(heard.lock().unwrap().len(), sends);
    }
}
