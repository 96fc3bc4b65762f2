//! Request bodies: compressed, huge, oddly shaped, and too many at once.

use std::io::Write;

use flate2::{
    Compression,
    write::{GzEncoder, ZlibEncoder},
};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::harness::*;

fn compressed(coding: &str, plain: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    match coding {
        "gzip" => GzEncoder::new(&mut packed, Compression::fast()).write_all(plain).unwrap(),
        "deflate" => ZlibEncoder::new(&mut packed, Compression::fast()).write_all(plain).unwrap(),
        "zstd" => packed = zstd::encode_all(plain, 1).unwrap(),
        // Brotli's form for bytes that are stored as they are, and then an empty last block.
        _ => {
            let head = (((plain.len() as u32 - 1) << 4) | (1 << 20)).to_le_bytes();
            packed = [&head[..3], plain, &[3]].concat();
        }
    }
    packed
}

#[tokio::test]
async fn a_compressed_body_is_served_and_metered_and_limited_once_decompressed() {
    let (mock, server, gateway) = stack("").await;
    let send = async |coding: &str, body: Vec<u8>| {
        let request = gateway.post("responses", &json!(null), &[("content-encoding", coding)]);
        request.body(body).send().await.unwrap().status()
    };
    let body = json!({ "model": WONDER, "input": "word ".repeat(8000) }).to_string();
    for coding in ["gzip", "deflate", "zstd", "br"] {
        assert_eq!(send(coding, compressed(coding, body.as_bytes())).await, 200, "{coding}");
    }
    assert_eq!(send("zstd", compressed("zstd", &vec![b' '; (64 << 20) + 1])).await, 413);
    assert_eq!(send("gzip", body.clone().into()).await, 400);
    assert_eq!(send("lzma", body.into()).await, 415);
    let (ours, theirs) = (server.settled_pool().await, mock.statement().models[WONDER]);
    assert_eq!((ours.tokens_used, theirs.tokens), (4 * 10_064, 4 * 10_064));
}

#[tokio::test]
async fn an_upload_streams_through_at_any_size_and_holds_no_memory() {
    let ((upstream, heard), server) = (puppet().await, Server::start("", None));
    let gateway = Gateway::start(&server.url, &upstream, &["--max-held-mib", "1"]);
    for path in ["files", "unheard-of"] {
        let chunks = stream::repeat(vec![b'-'; 1 << 20]).take(70).map(Ok::<_, std::io::Error>);
        let request = http().post(format!("{}/{path}", gateway.url));
        let response = request.body(reqwest::Body::wrap_stream(chunks)).send().await.unwrap();
        assert_eq!(response.status(), 200);
        assert_eq!(heard.lock().unwrap().pop().unwrap().1.len(), 70 << 20);
    }
}

#[tokio::test]
async fn when_memory_is_full_the_latest_of_the_lowest_waiters_gives_way() {
    let pool = format!("[teams.default.models.'{WONDER}']\nrequests = 2\nprotected_share = 0.5\n");
    let callers = caller("batch", "default", "max_priority = 'low'")
        + &caller("shop", "default", "max_priority = 'high'");
    let (mock, server, _) = stack(&(pool + &callers)).await;
    let gateway = Gateway::start(&server.url, &mock.url(), &["--max-held-mib", "1"]);
    let client = quotapool_client::Client::builder(&server.url)
        .token(token_of("shop"))
        .connect()
        .await
        .unwrap();
    let body = json!({ "model": WONDER, "input": "x".repeat(400_000) });
    let post = |caller, priority| {
        let token = token_of(caller);
        gateway
            .post(
                "responses",
                &body,
                &[("x-quotapool-token", &token), ("x-quotapool-priority", priority)],
            )
            .send()
    };
    assert_eq!(post("batch", "low").await.unwrap().status(), 200);
    let mut queued = Vec::new();
    for count in 1..=2 {
        queued.push(tokio::spawn(post("batch", "low")));
        let waiters = async || {
            client.status("").await.unwrap().pools.iter().map(|pool| pool.waiters()).sum::<u64>()
        };
        wait_until("it queues", async || (waiters().await == count).then_some(())).await;
    }
    assert_eq!(post("batch", "high").await.unwrap().status(), 503, "a false claim sheds nobody");
    assert_eq!(post("shop", "high").await.unwrap().status(), 200);
    let shed = queued.pop().unwrap().await.unwrap().unwrap();
    assert!(
        shed.headers()["x-quotapool-error"] == "gateway_full"
            && shed.headers()["x-should-retry"] == "true"
    );
    assert!(!queued[0].is_finished());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn memory_stays_a_small_multiple_of_a_body_whatever_its_shape() {
    let (heard, _server, gateway) = puppet_stack("").await;
    gateway.call("responses", json!({ "model": WONDER }), &[]).await;
    let before = gateway.process.peak_mib();
    let (empties, keys) =
        ("{},".repeat(1_400_000), String::from_iter((0..400_000).map(|n| format!("\"{n}\":0,"))));
    for fields in [
        format!(r#""stream_options":{{"x":[{empties}0]}}"#),
        format!(r#""stream_options":{{{keys}"":0}}"#),
        format!(r#""tools":[{empties}{{}}]"#),
        format!(r#"{keys}"":0"#),
    ] {
        let body = format!(r#"{{"model":"{SPARK}","stream":true,{fields}}}"#);
        let request =
            gateway.post("chat/completions", &json!(null), &[("x-quotapool-input-tokens", "9")]);
        assert_eq!(request.body(body).send().await.unwrap().status(), 200);
        heard.lock().unwrap().clear();
    }
    let grown = gateway.process.peak_mib() - before;
    assert!(grown < 40, "{grown} MiB for bodies of 4 MiB");
}

#[tokio::test]
async fn a_provider_that_refuses_our_request_for_usage_gets_the_call_as_it_came() {
    let (heard, _server, gateway) = puppet_stack("").await;
    let body = json!({ "model": WONDER, "stream": true });
    for sends in [2, 3] {
        let response =
            gateway.call("chat/completions", body.clone(), &[("x-refuse", "stream_options")]).await;
        assert_eq!((response.status().as_u16(), heard.lock().unwrap().len()), (200, sends));
    }
}
