//! Every model call is counted, and counted right.

use quotapool_client::http::Meter;
use serde_json::{Value, json};

use crate::harness::*;

fn usage(input: u64, output: u64) -> Value {
    json!({ "usage": { "input_tokens": input, "output_tokens": output } })
}

#[tokio::test]
async fn a_request_that_runs_a_model_is_metered_however_its_path_is_spelt() {
    let (heard, server, gateway) = puppet_stack("").await;
    let (named, by_path) = (
        json!({ "model": WONDER }),
        format!("deployments/{WONDER}/chat/completions?api-version=1"),
    );
    let calls = [
        ("embeddings", &named),
        ("completions", &named),
        ("responses/compact", &named),
        ("Chat//%63ompletions/", &named),
        ("beta/responses;x", &named),
        ("rerank", &named),
        (&by_path, &json!({})),
        (&by_path, &json!({ "model": SPARK })),
        ("deployments/prod/embeddings", &named),
    ];
    for (count, (path, body)) in (1..).zip(calls) {
        assert_eq!(
            gateway.call(path, body.clone(), &replying(&usage(50_000, 0))).await.status(),
            200
        );
        assert_eq!(server.settled_pool().await.tokens_used, count * 50_000, "{path}");
        assert_eq!(heard.lock().unwrap().pop().unwrap().1, body.to_string());
    }
    for path in [
        "responses/input_tokens",
        "messages/count_tokens",
        "fine_tuning/jobs",
        "threads/t/messages",
    ] {
        assert_eq!(gateway.call(path, named.clone(), &[]).await.status(), 200);
    }
    assert_eq!(gateway.call("search", json!({ "q": 1 }), &[]).await.status(), 200);
    assert_eq!(server.pool().await.requests_used, 9);
}

#[tokio::test]
async fn a_deployment_falls_back_by_its_path() {
    let (heard, _server, gateway) = puppet_stack(&one_request("60s")).await;
    let headers = [("x-quotapool-max-wait", "0s"), ("x-quotapool-fallback-models", SPARK)];
    for _ in 0..2 {
        gateway
            .call(&format!("deployments/{WONDER}/chat/completions?v=1"), json!({}), &headers)
            .await;
    }
    assert_eq!(
        heard.lock().unwrap()[1].0.uri,
        *format!("/v1/deployments/{SPARK}/chat/completions?v=1")
    );
}

#[tokio::test]
async fn the_middleware_meters_a_url_without_v1_and_refuses_a_responses_socket() {
    let ((upstream, _), server) = (puppet().await, Server::start("", None));
    let http = reqwest_middleware::ClientBuilder::new(http())
        .with(Meter::new(server.client().await))
        .build();
    let request = http.post(format!("{upstream}/openai/chat/completions"));
    let request = replying(&usage(70, 7))
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, *value));
    request.body(json!({ "model": WONDER }).to_string()).send().await.unwrap();
    assert_eq!(server.settled_pool().await.tokens_used, 77);
    let socket = http.get(format!("{upstream}/responses")).header("upgrade", "websocket");
    assert_eq!(socket.send().await.unwrap().status(), 426);
}

#[tokio::test]
async fn images_and_audio_count_as_requests_in_json_or_a_form() {
    let (_, server, gateway) = puppet_stack("").await;
    let prompt = json!({ "model": WONDER, "prompt": "a heron", "input": "Hello", "n": 4 });
    gateway.call("images/generations", prompt.clone(), &replying(&json!({ "data": [] }))).await;
    let speech = gateway
        .call("audio/speech", prompt, &[("x-type", "audio/mpeg"), ("x-reply", "fffb")])
        .await;
    assert_eq!(speech.bytes().await.unwrap()[..], [0xff, 0xfb]);
    let part = |name, value| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let request =
        http().post(format!("{}/audio/transcriptions", gateway.url)).header("x-type", "text/plain");
    let request = request.header("content-type", "multipart/form-data; boundary=b");
    request.body(part("file", "RIFF") + &part("model", WONDER) + "--b--\r\n").send().await.unwrap();
    let pool = server.settled_pool().await;
    assert_eq!((pool.requests_used, pool.tokens_used, pool.unmeasured_total), (3, 0, 0));
}

#[tokio::test]
async fn with_no_pool_only_calls_that_write_no_text_pass_and_a_metric_shows_them() {
    let (_, mut server, gateway) = puppet_stack("").await;
    let status = async |path| {
        gateway
            .call(path, json!({ "model": "other\"s" }), &[("x-quotapool-max-wait", "0s")])
            .await
            .status()
    };
    for path in ["embeddings", "images/generations", "audio/speech"] {
        assert_eq!(status(path).await, 200);
    }
    assert_eq!(status("completions").await, 404);
    let metrics = server.metrics().await;
    assert!(
        metrics.contains(r#"unmetered_calls_total{team="default",model="other\"s"} 3"#),
        "{metrics}"
    );
    server.process.kill();
    assert_eq!(status("embeddings").await, 200, "it needs no coordinator");
}

#[tokio::test]
async fn where_a_replys_counts_are_missing_or_conflict_the_safe_reading_is_charged() {
    const RESERVED: u64 = 100_500;
    let (_, server, gateway) = puppet_stack("").await;
    let run = |input, output| json!({ "input_tokens": input, "output_tokens": output });
    let mut charged = 0;
    for (usage, expected) in [
        (json!({ "prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0 }), RESERVED),
        (json!({ "prompt_tokens": 0, "completion_tokens": 30 }), 100_030),
        (json!({ "prompt_tokens": 1000 }), RESERVED),
        (json!({ "prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 9000 }), 9000),
        (json!({ "prompt_tokens": 1000, "completion_tokens": 10, "total_tokens": 5 }), 1010),
        (json!({ "total_tokens": 120_000 }), 120_000),
        (
            json!({ "prompt_tokens": 1000.0, "input_tokens": 0, "completion_tokens": 10, "output_tokens": 0 }),
            1010,
        ),
        (
            json!({ "input_tokens": 20, "output_tokens": 1, "iterations": [run(9000, 500), run(20, 1)] }),
            9521,
        ),
    ] {
        let headers =
            [&replying(&json!({ "usage": usage }))[..], &[("x-quotapool-input-tokens", "100000")]]
                .concat();
        gateway
            .call("chat/completions", json!({ "model": WONDER, "max_tokens": 500 }), &headers)
            .await;
        charged += expected;
        assert_eq!(server.settled_pool().await.tokens_total, charged, "{usage}");
    }
}

#[tokio::test]
async fn of_conflicting_caps_the_largest_is_held() {
    let (_, server, gateway) = puppet_stack("").await;
    let mut charged = 0;
    for (path, mut body, held) in [
        ("chat/completions", json!({ "max_tokens": 9000, "max_completion_tokens": 10 }), 9000),
        (
            "chat/completions",
            json!({ "max_tokens": 10, "max_completion_tokens": 9000.0, "n": 2 }),
            18_000,
        ),
        (
            "completions",
            json!({ "max_tokens": 100, "n": 1, "best_of": 3, "prompt": ["a", "b"] }),
            600,
        ),
    ] {
        body["model"] = WONDER.into();
        gateway.call(path, body, &[("x-quotapool-input-tokens", "0")]).await.text().await.unwrap();
        charged += held;
        assert_eq!(server.settled_pool().await.tokens_total, charged);
    }
}

#[tokio::test]
async fn a_hang_up_is_settled_by_final_usage_but_never_lowered_by_a_running_total() {
    let (_, server, gateway) = puppet_stack("").await;
    let chunk = |reason: Value, input, output| {
        let usage = json!({ "prompt_tokens": input, "completion_tokens": output });
        format!("data: {}\n\n", json!({ "choices": [{ "finish_reason": reason }], "usage": usage }))
    };
    let mut charged = 0;
    for (reply, expected) in [
        (chunk(Value::Null, 1000, 10), 6000),
        (chunk(Value::Null, 90_000, 10), 95_000),
        (chunk("stop".into(), 1000, 10), 1010),
    ] {
        let body = json!({ "model": WONDER, "stream": true, "max_tokens": 5000 });
        let headers = [
            ("x-reply", &*hex::encode(reply)),
            ("x-stall-after", "1"),
            ("x-quotapool-input-tokens", "1000"),
        ];
        gateway.call("chat/completions", body, &headers).await.chunk().await.unwrap();
        charged += expected;
        assert_eq!(server.settled_pool().await.tokens_total, charged);
    }
}

/// Sends a turn of about `words` tokens whose reply reports `reported`, and returns its charge.
async fn turn(
    gateway: &Gateway,
    server: &Server,
    ids: [&str; 2],
    words: usize,
    reported: u64,
    count: &str,
) -> u64 {
    let previous = Some(ids[0]).filter(|id| !id.is_empty());
    let body =
        json!({ "model": WONDER, "input": " the".repeat(words), "previous_response_id": previous });
    let reply = json!({ "id": ids[1], "usage": usage(reported, 0)["usage"] });
    let before = server.settled_pool().await.tokens_total;
    gateway.call("responses", body, &[&replying(&reply)[..], &[("x-count", count)]].concat()).await;
    server.settled_pool().await.tokens_total - before
}

#[tokio::test]
async fn a_chain_whose_context_has_shrunk_is_charged_its_new_size() {
    let (_, server, gateway) = puppet_stack("").await;
    let turn = async |ids, words, reported, count| {
        turn(&gateway, &server, ids, words, reported, count).await
    };
    turn(["", "a"], 343_000, 343_000, "0").await;
    assert_eq!(turn(["a", "b"], 10, 22_000, "null").await, 22_000);
    assert_eq!(turn(["b", "c"], 10, 22_010, "null").await, 22_010);

    // A large turn could be all that its usage shows, so only the next one's count can tell.
    assert_eq!(turn(["a", "d"], 20_000, 22_000, "0").await, 365_000);
    assert_eq!(turn(["d", "e"], 500, 22_500, "22500").await, 22_500);

    // Once a chain's usage has shown its history, nothing is ever added to it.
    turn(["a", "f"], 10, 343_010, "0").await;
    assert_eq!(turn(["f", "g"], 20_000, 22_000, "0").await, 22_000);
}

#[tokio::test]
async fn a_chain_whose_usage_leaves_out_its_history_is_counted_once_and_charged_whole() {
    let (heard, server, gateway) = puppet_stack("").await;
    let turn = async |ids, words, reported, count| {
        turn(&gateway, &server, ids, words, reported, count).await
    };
    turn(["", "a"], 200_000, 200_000, "0").await;
    for (ids, whole) in [(["a", "b"], 201_000), (["b", "c"], 202_000), (["c", "d"], 203_000)] {
        let charged = turn(ids, 1000, 1000, "202000").await;
        assert!(charged.abs_diff(whole) < 300, "{charged}");
    }
    assert_eq!(heard.lock().unwrap().len(), 5);
}

#[tokio::test]
async fn a_conversation_is_sized_by_a_count_and_then_by_its_last_turn_until_it_is_edited() {
    let (_, server, gateway) = puppet_stack("").await;
    let body = |conversation| json!({ "model": WONDER, "input": "go on", "conversation": conversation, "max_output_tokens": 16 });
    let estimate = async |count| {
        estimate_of(&gateway, &server, body(json!({ "id": "conv_1" })), &[("x-count", count)]).await
    };
    assert_eq!(estimate("200000").await, 200_000);
    let reply = replying(&usage(210_000, 50));
    gateway
        .call("responses", body("conv_1".into()), &[&reply[..], &[("x-count", "null")]].concat())
        .await;
    assert!((210_050..210_060).contains(&estimate("1").await));
    gateway.call("conversations/conv_1/items", json!({}), &[]).await;
    assert_eq!(estimate("250000").await, 250_000);
}
