//! What a call reserves before its usage is known.

use futures_util::future::join_all;
use quotapool_client::Client;
use quotapool_mock::test_headers::{DURATION_MS, INPUT_TOKENS};
use serde_json::{Value, json};

use crate::harness::*;

fn with_file(id: usize) -> Value {
    let content = json!([{ "type": "input_file", "file_id": format!("file-{id}") }]);
    json!({ "model": WONDER, "input": [{ "role": "user", "content": content }], "max_output_tokens": 16 })
}

#[tokio::test]
async fn first_estimates_are_within_a_quarter_of_a_real_tokenizer() {
    let ((_mock, server, gateway), tokenizer) =
        (stack("").await, tiktoken_rs::o200k_base().unwrap());
    for (kind, text) in sample_texts() {
        let body = json!({ "model": WONDER, "input": text, "max_output_tokens": 16 });
        let estimate = estimate_of(&gateway, &server, body, &[]).await;
        let ratio = estimate as f64 / tokenizer.encode_ordinary(&text).len() as f64;
        assert!((0.75..1.25).contains(&ratio), "{ratio} for {kind}");
    }
}

#[tokio::test]
async fn what_one_caller_turns_out_to_send_changes_only_its_own_estimates() {
    let (_, server, gateway) = puppet_stack("").await;
    let text = json!({ "model": WONDER, "input": " the".repeat(5000), "max_output_tokens": 16 });
    for (body, next, used) in [(text.clone(), text, 15_000), (with_file(1), with_file(2), 200_000)]
    {
        let estimate = async |caller| {
            estimate_of(
                &gateway,
                &server,
                next.clone(),
                &[("x-quotapool-caller", caller), ("x-count", "null")],
            )
            .await
        };
        let first = estimate("b").await;
        let reply = replying(&json!({ "usage": { "input_tokens": used, "output_tokens": 1 } }));
        gateway
            .call("responses", body, &[&reply[..], &[("x-quotapool-caller", "a")]].concat())
            .await;
        assert!(estimate("a").await.abs_diff(used) < used / 20);
        assert_eq!(estimate("b").await, first);
    }
}

#[tokio::test]
async fn a_burst_of_large_files_stays_within_its_callers_share() {
    let (mock, server, gateway) = stack(&caller("reader", "default", "max_share = 0.1")).await;
    let token = token_of("reader");
    let headers = [
        ("x-quotapool-token", &*token),
        (INPUT_TOKENS, "190000"),
        (DURATION_MS, "300"),
        ("x-quotapool-max-wait", "1s"),
    ];
    join_all((0..20).map(|id| gateway.call("responses", with_file(id), &headers))).await;
    assert_eq!(mock.statement().models[WONDER].accepted, 2);
    let client = Client::builder(&server.url).token(token).connect().await.unwrap();
    assert!(client.status("").await.unwrap().pools.iter().all(|pool| pool.tokens_used <= 400_000));
}

#[tokio::test]
async fn a_call_that_queued_on_a_low_estimate_reserves_again_at_what_was_learned() {
    let config = format!("[teams.default]\nwindow = '2s'\nmodels.'{WONDER}'.requests = 1");
    let (_, server, gateway) = puppet_stack(&config).await;
    let reply = replying(&json!({ "usage": { "input_tokens": 200_000, "output_tokens": 1 } }));
    let slow = [&reply[..], &[("x-pause-ms", "500")]].concat();
    let first = gateway.call("chat/completions", with_file(1), &slow).await;
    let second = gateway.call("chat/completions", with_file(2), &[("x-stall-after", "0")]);
    let (_, _running) = tokio::join!(first.text(), second);
    let pool = server.pool().await;
    assert!(
        pool.in_flight == 1 && pool.tokens_used >= 200_000 && pool.grants_total == 3,
        "{pool:?}"
    );
}

#[tokio::test]
async fn one_file_above_a_callers_share_does_not_shut_out_its_later_ones() {
    let config = format!(
        "[teams.default]\nwindow = '1s'\n{}",
        caller("reader", "default", "max_share = 0.1")
    );
    let (_, _server, gateway) = puppet_stack(&config).await;
    let (token, reply) = (
        token_of("reader"),
        replying(&json!({ "usage": { "input_tokens": 900_000, "output_tokens": 1 } })),
    );
    for id in 0..2 {
        let headers = [&reply[..], &[("x-quotapool-token", &token)]].concat();
        assert_eq!(gateway.call("chat/completions", with_file(id), &headers).await.status(), 200);
    }
}
