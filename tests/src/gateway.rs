//! Calls through the gateway and the middleware, judged by the mock provider's books.

use std::time::Instant;

use quotapool_client::{ProviderResponse, Request, Sent, Usage, http::Meter};
use quotapool_mock::{RunningMock, Settings, test_headers::*};
use serde_json::{Value, json};

use crate::harness::*;

const STATED: &str = "x-quotapool-input-tokens";

async fn assert_books_agree(mock: &RunningMock, server: &Server) {
    let (ours, theirs) = (server.settled_pool().await, mock.statement().models[WONDER]);
    assert_eq!((ours.requests_used, ours.tokens_used), (theirs.accepted, theirs.tokens));
}

/// Two gateways, each with a coordinator of its own, on one Redis.
async fn pair(config: &str) -> (RunningMock, RedisServer, [Server; 2], [Gateway; 2]) {
    let (mock, redis) =
        (RunningMock::start(Settings::counting_on_arrival()).await.unwrap(), RedisServer::start());
    let servers = [(); 2].map(|()| Server::start(config, Some(&redis.url())));
    let gateways = servers.each_ref().map(|server| Gateway::start(&server.url, &mock.url(), &[]));
    (mock, redis, servers, gateways)
}

#[tokio::test]
async fn a_mostly_cached_prompt_is_charged_in_full_and_once_in_every_api_where_cached_input_counts()
{
    let (mock, server, gateway) = start_stack(Settings::counting_on_arrival(), "").await;
    for path in ["responses", "chat/completions", "messages"] {
        for stream in [false, true] {
            let body = json!({ "model": WONDER, "stream": stream, "messages": [] });
            let headers = [(INPUT_TOKENS, "300000"), (CACHED_TOKENS, "290000")];
            let response = gateway.call(path, body, &headers).await;
            assert_eq!(response.headers()["x-quotapool-attempts"], "1");
            let text = response.text().await.unwrap();
            let shows_usage = text.contains("_tokens");
            assert_eq!(shows_usage, !(stream && path == "chat/completions"), "{text}");
            assert_books_agree(&mock, &server).await;
        }
    }
    assert_eq!(server.pool().await.tokens_used, 6 * 300_064);
}

#[tokio::test]
async fn a_silent_stream_is_passed_on_at_once_and_keeps_its_lease() {
    let (_mock, server, gateway) = stack("[teams.default]\nlease = '1s'").await;
    let body = json!({ "model": WONDER, "stream": true });
    let mut stream = gateway.call("responses", body, &[(DURATION_MS, AN_HOUR_MS)]).await;
    assert!(stream.chunk().await.unwrap().unwrap().starts_with(b"event: response.created"));
    drop(server.client().await.reserve(Request::new(WONDER, 1, 1)).await.unwrap());
    let pool = server.pool_when(|pool| pool.expiries_total > 0).await;
    assert_eq!((pool.expiries_total, pool.in_flight), (1, 1), "only the later, dropped one");
}

#[tokio::test]
async fn hanging_up_costs_nothing_in_the_queue_and_stays_charged_mid_call() {
    let (mock, server, gateway) = stack("").await;
    let body = json!({ "model": WONDER, "stream": true, "max_output_tokens": 1000 });
    let headers = [(STATED, "999000"), (DURATION_MS, AN_HOUR_MS)];
    for _ in 0..3 {
        drop(gateway.call("responses", body.clone(), &headers).await);
    }
    assert_eq!(server.settled_pool().await.unmeasured_total, 3);
    let queued = tokio::spawn(gateway.post("responses", &body, &headers).send());
    server.pool_when(|pool| pool.waiters() == 1).await;
    queued.abort();
    let pool = server.pool_when(|pool| pool.waiters() == 0).await;
    assert_eq!((pool.requests_used, pool.tokens_used), (3, 3_000_000));
    assert_eq!(mock.statement().models[WONDER].accepted, 3);
}

#[tokio::test]
async fn repeated_turns_are_estimated_within_a_tenth_whatever_the_tokenizer() {
    let (_mock, server, gateway) = stack("").await;
    for (line, tokens_per_line) in [("let x = y[0] + 1; ", 11), ("速い茶色の狐。", 4)] {
        let mut history = vec![json!({ "role": "user", "content": line.repeat(900) })];
        let body = |history: &[Value]| json!({ "model": WONDER, "input": history, "max_output_tokens": 16 });
        let first = (900 * tokens_per_line).to_string();
        gateway.call("responses", body(&history), &[(INPUT_TOKENS, &first)]).await;
        history.push(json!({ "role": "assistant", "content": line.repeat(2000) }));
        let error = estimate_of(&gateway, &server, body(&history), &[]).await as f64
            / f64::from(2900 * tokens_per_line);
        assert!((0.9..1.1).contains(&error), "{error} for {line}");
    }
}

#[tokio::test]
async fn a_chain_carries_its_size_to_another_gateway_however_usage_is_reported() {
    let (mock, _redis, servers, [first, second]) = pair("").await;
    let turn =
        |id: &Value| json!({ "model": WONDER, "input": "go on", "previous_response_id": id });
    let mut id =
        json_of(first.call("responses", turn(&Value::Null), &[(INPUT_TOKENS, "200000")]).await)
            .await["id"]
            .take();
    for (gateway, headers) in [(&second, &[(SCENARIO, "new-turn-usage")][..]), (&first, &[])] {
        assert_books_agree(&mock, &servers[0]).await;
        id = json_of(gateway.call("responses", turn(&id), headers).await).await["id"].take();
    }
    assert_books_agree(&mock, &servers[0]).await;
    assert!((200_000..201_000).contains(&estimate_of(&second, &servers[0], turn(&id), &[]).await));

    let direct = http().post(format!("{}/v1/responses", mock.url())).json(&turn(&Value::Null));
    let direct = direct.header(INPUT_TOKENS, 70_000).header(DURATION_MS, 0).send().await.unwrap();
    let unknown = turn(&json_of(direct).await["id"]);
    assert_eq!(
        estimate_of(&first, &servers[0], unknown, &[]).await,
        70_066,
        "by the count endpoint"
    );
}

#[tokio::test]
async fn a_background_call_settles_once_from_a_poll_a_stream_or_a_cancel_at_any_gateway() {
    let (mock, _redis, [server, _other], [first, second]) = pair("").await;
    let submit = async |duration| {
        let body = json!({ "model": WONDER, "background": true, "max_output_tokens": 5000 });
        let response =
            first.call("responses", body, &[(INPUT_TOKENS, "900"), (DURATION_MS, duration)]).await;
        assert_eq!(server.pool().await.in_flight, 1, "the reservation outlives the POST");
        format!("responses/{}", json_of(response).await["id"].as_str().unwrap())
    };
    let path = submit("50").await;
    let is_done =
        async || (json_of(second.get(&path).await).await["status"] == "completed").then_some(());
    wait_until("it completes", is_done).await;
    first.get(&path).await;
    assert_books_agree(&mock, &server).await;

    let path = submit("50").await;
    second.get(&format!("{path}?stream=true")).await.text().await.unwrap();
    assert_books_agree(&mock, &server).await;

    let path = submit(AN_HOUR_MS).await;
    second.call(&format!("{path}/cancel"), Value::Null, &[]).await;
    assert_books_agree(&mock, &server).await;
    assert_eq!(server.client().await.status("").await.unwrap().teams[0].background_used, 3);
}

#[tokio::test]
async fn the_gateway_follows_the_jobs_that_nobody_polls_beyond_their_lease() {
    let (mock, server, gateway) = stack("[teams.default]\nbackground_lease = '1s'").await;
    let body = json!({ "model": WONDER, "background": true, "max_output_tokens": 32_768 });
    gateway.call("responses", body.clone(), &[(DURATION_MS, "2500")]).await;
    for _ in 0..120 {
        gateway.call("responses", body.clone(), &[(DURATION_MS, "10")]).await;
    }
    assert_books_agree(&mock, &server).await;
    assert_eq!(server.pool().await.expiries_total, 0);
}

#[tokio::test]
async fn a_job_that_the_provider_will_not_show_expires_and_stays_charged() {
    let (heard, server, gateway) = puppet_stack("[teams.default]\nbackground_lease = '1s'").await;
    let body = json!({ "model": WONDER, "background": true, "max_output_tokens": 500 });
    let [kind, reply] = replying(&json!({ "id": "resp_7", "status": "queued" }));
    let headers = [(STATED, "1000"), kind, reply, ("x-get-status", "404"), ("api-key", "secret")];
    gateway.call("responses", body, &headers).await;
    assert_eq!(server.pool_when(|pool| pool.expiries_total == 1).await.tokens_used, 1500);
    let [_, (poll, _)] = &heard.lock().unwrap()[..] else { panic!("one poll is enough") };
    assert!(poll.uri == "/v1/responses/resp_7" && poll.headers["api-key"] == "secret");
}

#[tokio::test]
async fn a_personal_keys_429_does_not_stop_the_teams_key_and_the_log_names_its_caller() {
    let (_heard, server, gateway) = puppet_stack("").await;
    let body = json!({ "model": WONDER });
    let personal = [
        ("authorization", "Bearer LLM_personal"),
        ("x-quotapool-caller", "laptop"),
        ("x-quotapool-max-wait", "0s"),
        ("x-status", "429"),
        ("x-echo-retry-after", "100"),
    ];
    assert_eq!(gateway.call("responses", body.clone(), &personal).await.status(), 429);
    server.pool_when(|pool| pool.provider_refusals_total == 1).await;
    let team = [("authorization", "Bearer LLM_team"), ("x-quotapool-max-wait", "5s")];
    assert_eq!(gateway.call("responses", body.clone(), &team).await.status(), 200);
    let same_key = [("x-api-key", "LLM_personal"), ("x-quotapool-max-wait", "5s")];
    assert_eq!(
        gateway.call("responses", body, &same_key).await.headers()["x-quotapool-error"],
        "pool_full"
    );
    let log = server.process.log();
    assert!(log.lines().any(|line| line.contains("is paused") && line.contains("laptop")), "{log}");
    assert!(!log.contains("LLM_"), "{log}");
}

#[tokio::test]
async fn a_429_is_retried_no_sooner_than_it_asks_with_a_new_reservation() {
    let (mock, server, gateway) = stack("").await;
    let began = Instant::now();
    let response =
        gateway.call("responses", json!({ "model": WONDER }), &[(SCENARIO, "throttle-once")]).await;
    assert!(response.status() == 200 && began.elapsed() >= secs(2));
    assert_eq!(response.headers()["x-quotapool-attempts"], "2");
    let pool = server.settled_pool().await;
    assert_eq!((pool.requests_used, pool.pauses_total), (2, 1));
    assert_eq!(pool.tokens_used, mock.statement().models[WONDER].tokens);
}

#[tokio::test]
async fn after_six_attempts_the_providers_429_is_passed_on_and_the_sdk_told_to_stop() {
    let (_mock, server, gateway) = stack("").await;
    let response =
        gateway.call("responses", json!({ "model": WONDER }), &[(SCENARIO, "throttle")]).await;
    assert_eq!(response.status(), 429);
    let headers = response.headers();
    assert!(headers["x-quotapool-attempts"] == "6" && headers["x-should-retry"] == "false");
    assert!(!headers.contains_key("x-quotapool-error"));
    let pool = server.settled_pool().await;
    assert_eq!((pool.requests_used, pool.tokens_used), (6, 0));
}

#[tokio::test]
async fn a_full_pool_falls_back_only_when_asked_and_otherwise_refuses_as_ours() {
    let (mock, _server, gateway) = stack("").await;
    let body = json!({ "model": WONDER });
    let headers = [(STATED, "1000000"), (INPUT_TOKENS, "1000000"), ("x-quotapool-max-wait", "0s")];
    for _ in 0..3 {
        gateway.call("responses", body.clone(), &headers).await;
    }
    let refused = gateway.call("responses", body.clone(), &headers).await;
    assert!(refused.status() == 429 && refused.headers()["x-should-retry"] == "false");
    assert!(refused.headers().contains_key("retry-after"));
    let error = json_of(refused).await["error"].take();
    assert!(
        error["type"] == "rate_limit_error"
            && error["message"].as_str().unwrap().starts_with("quotapool: ")
    );

    let headers = [&headers[..], &[("x-quotapool-fallback-models", SPARK)]].concat();
    let served = gateway.call("responses", body, &headers).await;
    assert_eq!(served.headers()["x-quotapool-model"], SPARK);
    assert_eq!(mock.statement().models[SPARK].accepted, 1);
}

#[tokio::test]
async fn a_429_that_outlasts_the_callers_patience_falls_back() {
    let (_mock, _server, gateway) = stack("").await;
    let headers = [
        (SCENARIO, "throttle"),
        ("x-quotapool-max-wait", "1s"),
        ("x-quotapool-fallback-models", SPARK),
    ];
    let response = gateway.call("responses", json!({ "model": WONDER }), &headers).await;
    let headers = response.headers();
    assert!(headers["x-quotapool-model"] == SPARK && headers["x-quotapool-attempts"] == "2");
}

#[tokio::test]
async fn a_guess_does_not_get_a_call_into_the_protected_room() {
    let pool = "requests = 9\ntokens = 10_000\nprotected_share = 0.5";
    let (_mock, _server, gateway) =
        stack(&format!("[teams.default.models.'{WONDER}']\n{pool}")).await;
    let body = json!({ "model": WONDER, "input": "word".repeat(9000) });
    assert_eq!(gateway.call("responses", body, &[]).await.status(), 400);
}

#[tokio::test]
async fn bad_calls_get_a_clear_error_and_spend_nothing() {
    let (mock, server, gateway) = stack("").await;
    let background = |extra: &str| format!(r#"{{"model":"{WONDER}","background":true,{extra}}}"#);
    let plain = || format!(r#"{{"model":"{WONDER}"}}"#);
    for (body, (name, value), status, cause) in [
        ("{\"model\": ".into(), ("x", ""), 400, "not a JSON object: EOF"),
        ("{}".into(), ("x", ""), 400, "no `model`"),
        (r#"{"model":"m","max_output_tokens":-1}"#.into(), ("x", ""), 400, "`max_output_tokens`"),
        (r#"{"model":"gpt"}"#.into(), ("x", ""), 404, "[teams.default.models.\"gpt\"]"),
        (background(r#""stream":true"#), ("x", ""), 400, "cannot stream"),
        (background(&format!(r#""input":"{}""#, "x".repeat(1 << 20))), ("x", ""), 413, "1 MiB"),
        (" ".repeat((64 << 20) + 1), ("x", ""), 413, "64 MiB"),
        (plain(), (STATED, "5000000"), 400, "can never fit"),
        (plain(), ("x-quotapool-max-wait", "soon"), 400, "such as 30s"),
        (plain(), ("x-quotapool-priorty", "high"), 400, "is unknown"),
    ] {
        let request = http().post(format!("{}/responses", gateway.url)).header(name, value);
        let response = request.body(body).send().await.unwrap();
        assert!(
            response.status() == status && response.headers().contains_key("x-quotapool-error"),
            "{cause}"
        );
        let error = json_of(response).await["error"].take();
        assert!(error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    assert_eq!(
        (server.pool().await.grants_total, mock.statement().models[WONDER].accepted),
        (0, 0)
    );
}

#[tokio::test]
async fn a_huge_body_works_and_a_guess_above_the_context_is_left_to_the_provider() {
    let (mock, server, gateway) = stack("").await;
    let image = format!("data:image/png;base64,{}", "QUJD".repeat(15 << 20));
    let body = format!(r#"{{"model":"{WONDER}","input":[{{"image_url":"{image}"}}]}}"#);
    let request = http().post(format!("{}/responses", gateway.url)).header(DURATION_MS, 0);
    assert_eq!(request.body(body).send().await.unwrap().status(), 200);
    let sparse = json!({ "model": WONDER, "input": " ".repeat(6 << 20) });
    assert_eq!(gateway.call("responses", sparse, &[(INPUT_TOKENS, "9")]).await.status(), 200);
    assert_books_agree(&mock, &server).await;
}

#[tokio::test]
async fn waiting_bodies_hold_bounded_memory() {
    let (mock, server, _) =
        stack(&format!("[teams.default.models.'{WONDER}']\nrequests = 1")).await;
    let gateway = Gateway::start(&server.url, &mock.url(), &["--max-held-mib", "1"]);
    let body = json!({ "model": WONDER, "input": "x".repeat(700_000) });
    assert_eq!(gateway.call("responses", body.clone(), &[]).await.status(), 200);
    let _queued = tokio::spawn(gateway.post("responses", &body, &[]).send());
    server.pool_when(|pool| pool.waiters() == 1).await;
    let refused = gateway.call("responses", body, &[]).await;
    assert!(refused.status() == 503 && refused.headers()["x-quotapool-error"] == "gateway_full");
}

#[tokio::test]
async fn serve_runs_a_gateway_in_the_same_process() {
    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let (address, upstream) = (format!("127.0.0.1:{}", free_port()), format!("{}/v1", mock.url()));
    let server =
        Server::start_on(free_port(), "", &["--gateway", &address, "--upstream", &upstream]);
    let request = http().post(format!("http://{address}/v1/responses")).header(DURATION_MS, 0);
    assert_eq!(request.json(&json!({ "model": WONDER })).send().await.unwrap().status(), 200);
    assert_books_agree(&mock, &server).await;
}

#[tokio::test]
async fn the_middleware_meters_a_reqwest_client_and_keeps_the_url() {
    let (mock, server, _) = stack("").await;
    let meter = Meter::new(server.client().await).caller("reviewer");
    let http = reqwest_middleware::ClientBuilder::new(http()).with(meter).build();
    let url = format!("{}/v1/chat/completions", mock.url());
    let body = json!({ "model": WONDER, "stream": true }).to_string();
    let response = http.post(&url).header(DURATION_MS, 0).body(body).send().await.unwrap();
    assert_eq!(response.url().as_str(), url);
    response.text().await.unwrap();
    assert_books_agree(&mock, &server).await;
    assert_eq!(server.pool().await.callers[0].caller, "reviewer");
}

#[tokio::test]
async fn the_closure_form_retries_a_429_but_not_one_about_billing() {
    let server = Server::start("", None);
    let client = server.client().await;
    for (error_body, expected_sends) in [("insufficient_quota", 1), ("slow down", 2)] {
        let mut sends = 0;
        let send = |_| {
            sends += 1;
            let refusal = ProviderResponse {
                status: 429,
                error_body: error_body.into(),
                ..Default::default()
            };
            let usage = (sends > 1).then_some(Usage { input_tokens: 7, output_tokens: 1 });
            std::future::ready(Sent {
                result: sends,
                usage,
                provider: (sends == 1).then_some(refusal),
            })
        };
        let request = Request::new(WONDER, 100, 10).request_id(error_body);
        assert_eq!(client.call(request, send).await.unwrap(), expected_sends);
    }
    let pool = server.settled_pool().await;
    assert_eq!((pool.requests_used, pool.tokens_used, pool.pauses_total), (3, 8, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopping_gateway_sends_its_waiters_elsewhere_and_finishes_its_calls() {
    let (mock, server, mut gateway) =
        stack(&format!("[teams.default.models.'{WONDER}']\nrequests = 1")).await;
    gateway.process.signal("HUP");
    let body = json!({ "model": WONDER, "stream": true });
    let running = gateway.call("responses", body.clone(), &[(DURATION_MS, "2000")]).await;
    let queued = tokio::spawn(gateway.post("responses", &body, &[]).send());
    server.pool_when(|pool| pool.waiters() == 1).await;
    gateway.process.terminate();
    let refused = queued.await.unwrap().unwrap();
    assert!(refused.status() == 503 && refused.headers()["x-should-retry"] == "true");
    assert!(running.text().await.unwrap().contains("response.completed"));
    assert_books_agree(&mock, &server).await;
}

#[tokio::test]
async fn a_gateway_told_to_proceed_waits_out_an_outage_only_once() {
    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let nowhere = format!("http://127.0.0.1:{}", free_port());
    let gateway = Gateway::start(&nowhere, &mock.url(), &["--proceed-when-unavailable"]);
    let response = gateway.call("responses", json!({ "model": WONDER }), &[]).await;
    let queued_ms: u32 =
        response.headers()["x-quotapool-queued-ms"].to_str().unwrap().parse().unwrap();
    assert!(response.status() == 200 && queued_ms < 2000, "the token's check has already waited");
}
