//! What the gateway puts on the wire and reads off it, against an upstream that plays a script.

use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::harness::*;

#[tokio::test]
async fn usage_is_read_from_every_terminal_shape_however_the_chunks_split() {
    const RESERVED: u64 = 1100;
    let ((upstream, _), server) = (puppet().await, Server::start("", None));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    let usage = json!({ "input_tokens": 700, "output_tokens": 7 });
    let chat = json!({ "prompt_tokens": 700, "completion_tokens": 7 });
    let ending = |status, usage| json!({ "type": format!("response.{status}"), "response": { "status": status, "usage": usage } });
    let text = json!({ "choices": [{ "delta": { "content": "\"usage\" é" } }], "usage": null });
    let start = json!({ "type": "message_start", "message": { "usage": { "input_tokens": 700, "output_tokens": 1 } } });
    let more = |tokens| json!({ "type": "message_delta", "usage": { "output_tokens": tokens } });
    let limited = json!({ "type": "error", "code": "rate_limit_exceeded", "message": "slow down" });
    let totals = |input, output| json!({ "choices": [], "usage": { "prompt_tokens": input, "completion_tokens": output } });
    let done = json!("[DONE]");
    let mut charged = 0;
    for (path, events, expected) in [
        ("responses", vec![ending("completed", &usage), done.clone()], 707),
        ("responses", vec![ending("incomplete", &usage)], 707),
        ("responses", vec![ending("failed", &usage)], 707),
        ("responses", vec![ending("failed", &json!(null))], RESERVED),
        ("responses", vec![json!({ "type": "error", "code": "server_error" })], 0),
        (
            "responses",
            vec![text.clone(), json!({ "type": "error", "code": "server_error" })],
            RESERVED,
        ),
        (
            "responses",
            vec![ending("in_progress", &json!({ "input_tokens": 0, "output_tokens": 0 }))],
            RESERVED,
        ),
        ("responses", vec![json!({ "usage": "unheard of" }), done.clone()], RESERVED),
        (
            "chat/completions",
            vec![text.clone(), json!({ "choices": [], "usage": chat }), done.clone()],
            707,
        ),
        (
            "chat/completions",
            vec![json!({ "choices": [{}], "usage": chat }), text.clone(), done.clone()],
            707,
        ),
        (
            "chat/completions",
            vec![json!({ "choices": [{}], "x_groq": { "usage": chat } }), done.clone()],
            707,
        ),
        ("chat/completions", vec![json!({ "choices": [], "usage": chat })], 707),
        ("chat/completions", vec![text.clone(), done.clone()], RESERVED),
        ("messages", vec![start.clone(), more(3), more(7), json!({ "type": "message_stop" })], 707),
        ("messages", vec![start], RESERVED),
        (
            "responses",
            vec![ending("completed", &json!({ "input_tokens": 0, "output_tokens": 0 }))],
            RESERVED,
        ),
        (
            "chat/completions",
            vec![totals(700, 1), text.clone(), totals(700, 30_000), done.clone()],
            30_700,
        ),
        ("chat/completions", vec![totals(700, 7), totals(0, 0), done.clone()], 707),
        ("chat/completions", vec![text.clone(), totals(700, 0), done.clone()], RESERVED),
        ("completions", vec![totals(700, 7), done.clone()], 707),
        ("responses", vec![text, limited], RESERVED),
    ] {
        for (chunk_bytes, blank) in [("1", "\r\n\r\n"), ("9999", "\n\n")] {
            let lines = events
                .iter()
                .map(|event| format!("data: {}{blank}", event.to_string().trim_matches('"')));
            let reply: String = lines.collect();
            let body = json!({ "model": WONDER, "stream": true, "max_output_tokens": 100, "max_tokens": 100, "stream_options": { "include_usage": true } });
            let headers = [
                ("x-reply", &*hex::encode(&reply)),
                ("x-chunk", chunk_bytes),
                ("x-quotapool-input-tokens", "1000"),
            ];
            assert_eq!(gateway.call(path, body, &headers).await.text().await.unwrap(), reply);
            charged += expected;
            assert_eq!(server.settled_pool().await.tokens_total, charged, "{reply}");
        }
    }
    assert_eq!(server.pool().await.provider_refusals_total, 2);
}

#[tokio::test]
async fn a_web_search_is_charged_in_full_but_not_taken_for_the_size_of_its_chain() {
    let ((upstream, heard), server) = (puppet().await, Server::start("", None));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    let search = json!({ "model": WONDER, "input": "news", "tools": [{ "type": "web_search" }] });
    let searched = json!({ "id": "a", "usage": { "input_tokens": 600_000, "output_tokens": 0 } });
    gateway.call("responses", search, &replying(&searched)).await;
    assert_eq!(server.settled_pool().await.tokens_total, 600_000);

    // The puppet gives this reply to the count call too.
    let usage = json!({ "input_tokens": 20_000, "output_tokens": 0 });
    let reply = json!({ "id": "b", "input_tokens": 20_000, "usage": usage });
    let turn = json!({ "model": WONDER, "input": "more", "previous_response_id": "a" });
    gateway.call("responses", turn, &replying(&reply)).await;
    assert_eq!(server.settled_pool().await.tokens_total, 620_000);
    assert_eq!(heard.lock().unwrap()[1].0.uri, "/v1/responses/input_tokens");
}

#[tokio::test]
async fn a_background_call_that_ends_without_usage_is_released_and_can_be_corrected() {
    let ((upstream, _), server) = (puppet().await, Server::start("", None));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    let job = json!({ "model": WONDER, "background": true, "max_output_tokens": 5000 });
    gateway.call("responses", job, &replying(&json!({ "id": "a", "status": "queued" }))).await;
    assert_eq!(server.pool().await.in_flight, 1);
    let mut reply = json!({ "id": "a", "status": "cancelled" });
    gateway.call("responses/a/cancel", json!({}), &replying(&reply)).await;
    assert_eq!(server.settled_pool().await.tokens_used, 5000);
    reply["usage"] = json!({ "input_tokens": 70, "output_tokens": 7 });
    gateway.call("responses/a/cancel", json!({}), &replying(&reply)).await;
    server.pool_when(|pool| pool.tokens_used == 77).await;
}

#[tokio::test]
async fn a_call_passes_unchanged_and_leaves_no_prompt_or_key_behind() {
    let ((upstream, heard), redis) = (puppet().await, RedisServer::start());
    let server = Server::start("", Some(&redis.url()));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    let body =
        format!("{{ \"input\":\"s3cret prompt\\u00e9\", \"top_p\":1.50,\"model\": \"{WONDER}\" }}");
    let reply = r#"{"error": {"message": "bad: s3cret prompt"}}"#;
    for (path, status) in [("responses?a=b", 400), ("responses", 307), ("batches", 201)] {
        let response = http()
            .post(format!("{}/{path}", gateway.url))
            .bearer_auth("LLM|s3cret")
            .header("x-quotapool-caller", "me")
            .header("x-quotapool-token", "s3cret-token")
            .header("x-status", status)
            .header("x-type", "application/json")
            .header("x-reply", hex::encode(reply))
            .body(body.clone());
        let response = response.send().await.unwrap();
        assert!(response.status() == status && response.headers()["x-request-id"] == "req_7");
        assert_eq!(response.text().await.unwrap(), reply);
        let [(head, sent)] = &std::mem::take(&mut *heard.lock().unwrap())[..] else {
            panic!("one request")
        };
        assert!(head.uri == *format!("/v1/{path}") && *sent == body);
        assert_eq!(head.headers["authorization"], "Bearer LLM|s3cret");
        assert!(head.headers.keys().all(|name| !name.as_str().contains("quotapool")));
    }
    assert_eq!(server.settled_pool().await.requests_used, 2);
    redis.run::<()>("CONFIG SET rdbcompression no");
    redis.run::<()>("SAVE");
    let stored = std::fs::read(redis.process.dir.path().join("dump.rdb")).unwrap();
    for kept in
        [String::from_utf8_lossy(&stored).into(), gateway.process.log(), server.process.log()]
    {
        assert!(!kept.contains("s3cret"), "{kept}");
    }
}

#[tokio::test]
async fn no_path_leads_out_of_the_upstreams_base() {
    let ((upstream, heard), server) = (puppet().await, Server::start("", None));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    for path in ["/admin", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..\\admin", "/v10/models"] {
        let mut socket = TcpStream::connect(&gateway.url[7..gateway.url.len() - 3]).await.unwrap();
        let request =
            format!("GET {path} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\r\n");
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut response = String::new();
        socket.read_to_string(&mut response).await.unwrap();
        assert!(response.starts_with("HTTP/1.1 404"), "{path}: {response}");
    }
    assert!(heard.lock().unwrap().is_empty());
}

#[tokio::test]
async fn an_upstream_that_refuses_the_connection_costs_nothing() {
    let server = Server::start("", None);
    let gateway = Gateway::start(&server.url, &format!("http://127.0.0.1:{}", free_port()), &[]);
    let response = gateway.call("responses", json!({ "model": WONDER }), &[]).await;
    assert_eq!(response.status(), 502);
    assert_eq!(server.settled_pool().await.requests_used, 0);
}
