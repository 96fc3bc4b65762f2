//! One caller's or one team's trouble stays its own.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use futures_util::future::join_all;
use quotapool_client::{Client, Error, Request};
use quotapool_proto::{ReserveRequest, ThrottleRequest};
use serde_json::json;

use crate::{harness::*, sdk};

fn connect_to(url: &str) -> TcpStream {
    let stream = TcpStream::connect(url.split('/').nth(2).unwrap()).unwrap();
    stream.set_read_timeout(Some(secs(60))).unwrap();
    stream
}

#[tokio::test(flavor = "multi_thread")]
async fn a_throttled_callers_bodies_give_way_to_other_callers_of_any_priority() {
    let (mock, server, _) = stack("").await;
    let gateway = Gateway::start(&server.url, &mock.url(), &["--max-held-mib", "1"]);
    let throttle = ThrottleRequest {
        caller: "stopped".into(),
        duration: secs(3600).try_into().ok(),
        ..Default::default()
    };
    server.client().await.throttle(throttle).await.unwrap();
    let body = json!({ "model": WONDER, "input": "x".repeat(200_000) });
    let post_call = |caller, priority| {
        gateway
            .post(
                "responses",
                &body,
                &[("x-quotapool-caller", caller), ("x-quotapool-priority", priority)],
            )
            .send()
    };
    let mut queued = Vec::new();
    for count in 1..=5 {
        queued.push(tokio::spawn(post_call("stopped", "high")));
        server.pool_when(|pool| pool.waiters() == count).await;
    }
    assert_eq!(post_call("stopped", "high").await.unwrap().status(), 503);
    assert_eq!(post_call("other", "low").await.unwrap().status(), 200);
    assert_eq!(
        queued.pop().unwrap().await.unwrap().unwrap().headers()["x-quotapool-error"],
        "gateway_full"
    );
    assert!(queued.iter().all(|call| !call.is_finished()));
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_length_that_is_only_announced_takes_no_memory() {
    let (_mock, _server, gateway) = stack("").await;
    let make_call =
        async || gateway.call("responses", json!({ "model": WONDER }), &[]).await.status();
    make_call().await;
    let before_mib = gateway.process.read_memory_mib("VmSize");
    let mut streams = Vec::from_iter((0..200).map(|_| connect_to(&gateway.url)));
    for stream in &mut streams {
        let head =
            "POST /v1/responses HTTP/1.1\r\nhost: localhost\r\ncontent-length: 60000000\r\n\r\n";
        write!(stream, "{head}{{\"model\"").unwrap();
    }
    gateway.wait_for_metric("in_flight 200").await;
    assert_eq!(make_call().await, 200);
    assert!(gateway.process.read_memory_mib("VmSize") < before_mib + 1500);
}

#[tokio::test(flavor = "multi_thread")]
async fn half_sent_heads_are_closed_on_every_port_and_idle_or_waiting_connections_are_not() {
    let (_mock, server, gateway) = stack(&one_request("33s")).await;
    let whole_request = "GET /healthz HTTP/1.1\r\nhost: localhost\r\n\r\n";
    let check_health = |stream: &mut TcpStream| {
        stream.write_all(whole_request.as_bytes()).unwrap();
        assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
    };
    let mut stalled = Vec::new();
    for (url, start) in [
        (&gateway.url, "POST /v1/resp"),
        (&gateway.url, ""),
        (&server.web(), "GET / HT"),
        (&server.url, "PRI * HT"),
    ] {
        stalled.push(connect_to(url));
        stalled.last().unwrap().write_all(start.as_bytes()).unwrap();
    }
    let [mut idle, mut reused] = [(); 2].map(|()| connect_to(&gateway.url));
    [&mut idle, &mut reused].into_iter().for_each(check_health);
    reused.write_all(&whole_request.as_bytes()[..30]).unwrap();
    let mut idle_stub = server.stub().await;
    let calls =
        join_all((0..2).map(|_| gateway.call("responses", json!({ "model": WONDER }), &[]))).await;
    assert!(calls.iter().all(|response| response.status() == 200));
    for mut stream in stalled.into_iter().chain([reused]) {
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
    check_health(&mut idle);
    idle_stub.get_status(quotapool_proto::GetStatusRequest::default()).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_denial_that_lasts_a_day_fails_at_once_with_its_reason() {
    let config =
        format!("[teams.default.models.'{WONDER}']\nlimits = [{{ requests = 1, per = '24h' }}]");
    let (_mock, _server, gateway) = stack(&config).await;
    output_of(sdk::python(&gateway.url).args(["tests/python/calls.py", "exhaust_daily_limit"]));
    for (user_agent, expected_status) in [("claude-cli/2.1.361", 429), ("codex_exec/0.183.0", 400)]
    {
        let headers = [("user-agent", user_agent), ("x-stainless-timeout", "600")];
        let response = gateway.call("responses", json!({ "model": WONDER }), &headers).await;
        assert_eq!(response.status(), expected_status);
        assert_eq!(response.headers()["x-should-retry"], "false");
        assert!(response.text().await.unwrap().contains("in 24 h"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn claude_code_is_answered_before_it_disconnects_whatever_timeout_it_states() {
    let (_mock, _server, gateway) = stack(&one_request("400s")).await;
    let headers = [("user-agent", "claude-cli/2.1.361"), ("x-stainless-timeout", "600")];
    for expected_status in [200, 429] {
        let response = gateway
            .call(
                "messages",
                json!({ "model": WONDER, "max_tokens": 99, "stream": true }),
                &headers,
            )
            .await;
        assert_eq!(response.status(), expected_status);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_that_is_resent_through_another_gateway_keeps_its_queue_position() {
    let (heard, mut server, first) = puppet_stack(&one_request("1h")).await;
    let post_call = |gateway: &Gateway, input: &str| {
        let body = json!({ "model": WONDER, "input": input });
        tokio::spawn(gateway.post("responses", &body, &[("x-quotapool-max-wait", "2h")]).send())
    };
    post_call(&first, "Fills the pool").await.unwrap().unwrap();
    let (origin, heard_by_second) = puppet().await;
    let second = Gateway::start(&server.url, &origin, &[]);
    let disconnected = post_call(&first, "The older");
    server.pool_when(|pool| pool.waiters() == 1).await;
    disconnected.abort();
    server.pool_when(|pool| pool.waiters() == 0).await;
    let mut calls = Vec::new();
    for (gateway, input) in [(&first, "A newer call"), (&second, "The older")] {
        let body = json!({ "model": WONDER, "input": input });
        calls.push(tokio::spawn(
            gateway.post("responses", &body, &[("x-quotapool-max-wait", "9h")]).send(),
        ));
        server.pool_when(|pool| pool.waiters() == calls.len() as u64).await;
    }
    server
        .reload(&one_request("1h").replace("requests = 1", "requests = 2"), "reloaded the config");
    wait_until("one is sent", async || calls.iter().any(|call| call.is_finished()).then_some(()))
        .await;
    assert_eq!([heard, heard_by_second].map(|heard| heard.lock().unwrap().len()), [1, 1]);
}

#[test]
fn a_resend_keeps_its_position_for_a_window_and_only_for_its_own_caller() {
    for (caller, delay_seconds, is_ahead) in
        [("agent", 50, true), ("agent", 70, false), ("another", 1, false)]
    {
        let mut rig = rig(&format!(
            "[teams.default.models.'{WONDER}']\nlimits = [{{ requests = 1, per = '10m' }}]"
        ));
        let id = rig.grant(ask(200));
        let build_request = |caller, seconds: u32| ReserveRequest {
            resend_digest: 7,
            ..ask(200).by(caller).waiting(seconds)
        };
        rig.reserve(build_request("agent", 5)).denied();
        let newer = rig.begin(ask(200).by(caller).waiting(3000));
        rig.advance(delay_seconds);
        let resent = rig.at(1).begin(build_request(caller, 3000));
        rig.advance(1);
        rig.commit(used(&id, 1, 1));
        rig.advance(1500);
        assert_eq!(
            rig.granted_at(resent) < rig.granted_at(newer),
            is_ahead,
            "{caller} {delay_seconds}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_team_that_is_refused_fails_no_waiter_of_another_team_on_the_same_client() {
    let mut redis = RedisServer::start();
    let server = Server::start(
        &(one_request("4s") + "\n[teams.strict]\non_outage = 'refuse'"),
        Some(&redis.url()),
    );
    let client = Client::builder(&server.url).unavailable_after(secs(0.5)).build().unwrap();
    let reserve = |team: &str| client.reserve(Request::new(WONDER, 1, 1).team(team));
    reserve("")
        .await
        .unwrap()
        .commit(quotapool_client::Usage { input_tokens: 1, output_tokens: 1 })
        .await
        .unwrap();
    redis.process.kill();
    let keep_failing = async {
        loop {
            assert!(matches!(reserve("strict").await, Err(Error::Unavailable(_))));
        }
    };
    tokio::select! {
        waiter = reserve("") => drop(waiter.unwrap()),
        () = keep_failing => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_providers_delay_of_a_day_is_not_passed_on_as_retryable() {
    for status in ["429", "503"] {
        let (_heard, _server, gateway) = puppet_stack("").await;
        let headers = [
            ("x-status", status),
            ("x-echo-retry-after", "86400"),
            ("x-echo-x-should-retry", "true"),
            ("x-stainless-timeout", "600"),
        ];
        let response = gateway.call("responses", json!({ "model": WONDER }), &headers).await;
        assert_eq!(
            [response.status().as_str(), response.headers()["x-should-retry"].to_str().unwrap()],
            [status, "false"]
        );
    }
}
