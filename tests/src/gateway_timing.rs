//! Shutdown, callers' timeouts, and connections that must not fall silent.

use quotapool_mock::test_headers::DURATION_MS;
use serde_json::json;

use crate::harness::*;

#[tokio::test(flavor = "multi_thread")]
async fn by_default_a_stream_outlives_sigterm_by_more_than_twenty_seconds_and_settles() {
    let (mock, server, mut gateway) = stack("").await;
    let body = json!({ "model": WONDER, "stream": true });
    let running = gateway.call("responses", body, &[(DURATION_MS, "22000")]).await;
    gateway.process.terminate();
    assert!(running.text().await.unwrap().contains("response.completed"));
    assert_eq!(server.settled_pool().await.tokens_used, mock.statement().models[WONDER].tokens);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_outlasts_the_drain_or_a_second_signal_is_cut_and_logged() {
    let (mock, server, _) = stack("").await;
    for drain in ["300ms", "1h"] {
        let mut gateway = Gateway::start(&server.url, &mock.url(), &["--drain", drain]);
        let body = json!({ "model": WONDER, "stream": true });
        let running = gateway.call("responses", body, &[(DURATION_MS, AN_HOUR_MS)]).await;
        if drain == "1h" {
            gateway.process.signal("INT");
            gateway.process.wait_until("it drains", |process| process.log().contains("calls=1"));
        }
        gateway.process.terminate();
        assert!(running.text().await.is_err());
        let log = gateway.process.log();
        assert!(
            log.lines().any(|line| line.contains("cut short") && line.contains(WONDER)),
            "{log}"
        );
    }
}

#[tokio::test]
async fn a_queued_call_is_answered_within_the_timeout_that_it_states() {
    let (_mock, _server, gateway) = stack(&one_request("60s")).await;
    // A call that is still running might yet be cancelled, so those behind it really queue.
    let body = json!({ "model": WONDER, "stream": true });
    let _running = gateway.call("responses", body.clone(), &[(DURATION_MS, AN_HOUR_MS)]).await;
    for (headers, may_retry) in [
        (&[("x-stainless-read-timeout", "0.4")][..], "true"),
        (&[("x-stainless-timeout", "1"), ("x-quotapool-max-wait", "1h")], "true"),
        (&[("x-stainless-timeout", "600"), ("x-quotapool-max-wait", "100ms")], "false"),
        (
            &[
                ("x-stainless-timeout", "0.4"),
                ("x-stainless-retry-count", "1"),
                ("x-quotapool-max-wait", "500ms"),
            ],
            "false",
        ),
    ] {
        let call = gateway.post("responses", &body, headers).timeout(secs(20));
        let refused = call.send().await.unwrap();
        assert!(refused.status() == 429 && refused.headers().contains_key("retry-after"));
        assert_eq!(refused.headers()["x-should-retry"], may_retry, "{headers:?}");
    }
}

#[tokio::test]
async fn behind_an_idle_timeout_a_queued_stream_gets_comments_and_another_call_a_429() {
    let (mock, server, _) = stack(&one_request("60s")).await;
    let gateway = Gateway::start(&server.url, &mock.url(), &["--idle-timeout", "1s"]);
    let held = server.client().await.reserve(quotapool_client::Request::new(WONDER, 1, 1)).await;
    let refused = gateway.call("responses", json!({ "model": WONDER }), &[]).await;
    assert!(refused.status() == 429 && refused.headers()["x-should-retry"] == "true");

    let mut stream =
        gateway.call("responses", json!({ "model": WONDER, "stream": true }), &[]).await;
    for _ in 0..3 {
        assert!(stream.chunk().await.unwrap().unwrap().starts_with(b": waiting\n\n"));
    }
    held.unwrap().cancel().await.unwrap();
    assert!(stream.text().await.unwrap().contains("response.completed"));
    assert_eq!(server.settled_pool().await.tokens_used, mock.statement().models[WONDER].tokens);
}

#[tokio::test]
async fn blanks_that_keep_a_whole_reply_alive_pass_as_they_come() {
    let (_, server, gateway) = puppet_stack("").await;
    let reply = format!("\n{}", json!({ "usage": { "input_tokens": 700, "output_tokens": 7 } }));
    let headers =
        [("x-type", "application/json"), ("x-reply", &*hex::encode(&reply)), ("x-chunk", "1")];
    let stalling = [&headers[..], &[("x-stall-after", "1")]].concat();
    let mut slow = gateway.call("responses", json!({ "model": SPARK }), &stalling).await;
    assert_eq!(slow.chunk().await.unwrap().unwrap(), "\n");

    let paced = [&headers[..2], &[("x-chunk", "20"), ("x-pause-ms", "80")]].concat();
    let whole = gateway.call("responses", json!({ "model": WONDER }), &paced).await;
    assert_eq!(whole.text().await.unwrap(), reply);
    assert_eq!(server.settled_pool().await.tokens_used, 707);
}

#[tokio::test]
async fn a_websocket_handshake_is_refused_and_another_upgrade_ignored() {
    let (heard, _server, gateway) = puppet_stack("").await;
    for (path, upgrade, status) in [
        ("responses", "WebSocket", 426),
        ("realtime?model=m", "websocket", 426),
        ("models", "h2c", 200),
    ] {
        let request = http().get(format!("{}/{path}", gateway.url)).header("connection", "upgrade");
        assert_eq!(request.header("upgrade", upgrade).send().await.unwrap().status(), status);
    }
    assert_eq!(heard.lock().unwrap().len(), 1);
}
