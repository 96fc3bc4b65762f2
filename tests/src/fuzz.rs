//! Mutations of good input, through each parser that is our own. None may panic or hang.
//!
//! `FUZZ_SECONDS=180` runs each for that long, in place of a few hundred rounds.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use quotapool_client::{Client, http::Meter};
use quotapool_config::Config;
use quotapool_coordinator::{Outcome, ledger::ScriptCall};
use quotapool_server::Coordinator;
use quotapool_sim::cluster::{Backend, EmbeddedBackend, Exchange};
use quotapool_store::RedisAddress;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use reqwest_middleware::{ClientBuilder, Middleware, Next};

use crate::harness::*;

const QUICK_ROUNDS: u64 = 300;
const AWKWARD: [&[u8]; 20] = [
    b"\"",
    b"\\",
    b"\\ud800",
    b"{",
    b"}",
    b"[[[[",
    b"null",
    b"-1",
    b"1e999",
    b"18446744073709551615",
    b"\r",
    b"\n\n",
    b"\0",
    b"\xff\xff\xff\xff",
    b"\xf0\x9f",
    b"\xcf\xff",
    b"%",
    b"@",
    b",",
    b"://",
];
const BODIES: [(&str, &str); 5] = [
    (
        "responses",
        r#"{"model":"muse-wonder-1.0","max_output_tokens":16,"background":false,"previous_response_id":"r","tools":[{"type":"web_search"}],"input":[{"content":[{"type":"input_image","image_url":"data:image/png;base64,iVBO"},{"type":"input_file","file_data":"data:application/pdf;base64,JVBE"},{"text":"héllo \u4e16"}]}]}"#,
    ),
    (
        "chat/completions",
        r#"{"model":"muse-wonder-1.0","stream":true,"stream_options":{},"max_tokens":9,"n":2,"messages":[{"role":"user","content":"hi"}]}"#,
    ),
    (
        "messages",
        r#"{"model":"muse-wonder-1.0","max_tokens":9,"messages":[{"content":[{"type":"image","source":{"data":"AAAA"}}]}]}"#,
    ),
    ("completions", r#"{"model":"muse-wonder-1.0","prompt":[[1,2],[3]],"best_of":3}"#),
    ("embeddings", r#"{"model":"muse-wonder-1.0","input":["a","b"]}"#),
];
const REPLIES: [&str; 4] = [
    "event: response.completed\r\ndata: {\"response\":{\"id\":\"r\",\"status\":\"completed\",\"usage\":{\"input_tokens\":5,\"output_tokens\":7}}}\r\n\r\n",
    "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n: ping\n\ndata: {\"choices\":[],\ndata: \"usage\":{\"prompt_tokens\":5,\"completion_tokens\":7,\"total_tokens\":12}}\n\ndata: [DONE]\n\n",
    "data: {\"message\":{\"usage\":{\"input_tokens\":5,\"cache_read_input_tokens\":9,\"iterations\":[{\"input_tokens\":1}]}}}\n\ndata: {\"type\":\"message_stop\"}\n\n",
    "{\"id\":\"r\",\"status\":\"completed\",\"usage\":{\"input_tokens\":5,\"output_tokens\":7,\"total_tokens\":12}}",
];

/// A generator for each round, seeded by its number.
fn rounds() -> impl Iterator<Item = StdRng> {
    let seconds = std::env::var("FUZZ_SECONDS").ok().map(|text| secs(text.parse::<f64>().unwrap()));
    let began = Instant::now();
    let goes_on =
        move |round: &u64| seconds.map_or(*round < QUICK_ROUNDS, |time| began.elapsed() < time);
    (0..).take_while(goes_on).map(StdRng::seed_from_u64)
}

fn mutated(rng: &mut StdRng, good: &[u8]) -> Vec<u8> {
    let mut bytes = good.to_vec();
    for _ in 0..rng.random_range(1..=3) {
        let start = rng.random_range(..=bytes.len());
        let part = start..bytes.len().min(start + rng.random_range(..6_usize));
        let other = rng.random_range(..good.len());
        let new = match rng.random_range(0..4) {
            0 => Vec::from_iter(part.clone().map(|_| rng.random::<u8>())),
            1 => AWKWARD.choose(rng).unwrap().to_vec(),
            2 => good[other..good.len().min(other + 40)].to_vec(),
            _ => Vec::new(),
        };
        bytes.splice(part, new);
    }
    bytes
}

/// Stands in for the provider, and answers with the bytes that it is given, a few at a time.
#[derive(Clone, Default)]
struct Canned(Arc<Mutex<Vec<u8>>>);

#[tonic::async_trait]
impl Middleware for Canned {
    async fn handle(
        &self,
        _: reqwest::Request,
        _: &mut axum::http::Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let reply = self.0.lock().unwrap().clone();
        let kind = if reply.starts_with(b"{") { "application/json" } else { "text/event-stream" };
        let chunks = Vec::from_iter(
            reply.chunks(reply.len() % 37 + 1).map(|chunk| std::io::Result::Ok(chunk.to_vec())),
        );
        let body = reqwest::Body::wrap_stream(futures_util::stream::iter(chunks));
        Ok(axum::http::Response::builder().header("content-type", kind).body(body).unwrap().into())
    }
}

#[tokio::test]
async fn request_bodies_and_event_streams() {
    let config = format!("[teams.default.models.'{WONDER}']\nshadow = true");
    let coordinator = Coordinator::start(Config::parse(&config, "").unwrap(), None).await.unwrap();
    let client = Client::builder("in-process").in_process(move || coordinator.connect_in_process());
    let (meter, provider) = (Meter::new(client.build().unwrap()), Canned::default());
    let http = ClientBuilder::new(http()).with(meter).with(provider.clone()).build();
    for mut rng in rounds() {
        let ((path, body), reply) =
            (BODIES.choose(&mut rng).unwrap(), REPLIES.choose(&mut rng).unwrap());
        let body = if rng.random() {
            mutated(&mut rng, body.as_bytes())
        } else {
            body.as_bytes().to_vec()
        };
        let reply = mutated(&mut rng, reply.as_bytes());
        provider.0.lock().unwrap().clone_from(&reply);
        let response = http
            .post(format!("http://127.0.0.1/v1/{path}"))
            .body(body.clone())
            .send()
            .await
            .unwrap();
        let is_refused = response.headers().contains_key("x-quotapool-error");
        assert!(response.status().as_u16() < 500, "{}", String::from_utf8_lossy(&body));
        let passed = response.bytes().await.unwrap();
        // A chat stream may lose the chunk of usage that was asked for on its caller's behalf.
        assert!(
            is_refused || path.ends_with("completions") || passed == reply,
            "{}",
            String::from_utf8_lossy(&reply)
        );
    }
}

#[test]
fn reservation_ids() {
    let mut rig = Rig::new(Store::embedded(), "[teams.default]\nlease = '1h'");
    let id =
        rig.grant(quotapool_proto::ReserveRequest { key_fingerprint: "key".into(), ..ask(1000) });
    let good = URL_SAFE_NO_PAD.decode(&id).unwrap();
    for mut rng in rounds() {
        let outcome = rig.renew(&URL_SAFE_NO_PAD.encode(mutated(&mut rng, &good)));
        assert!(matches!(outcome, Outcome::Failed(_) | Outcome::Renewed { .. }), "{outcome:?}");
    }
    assert_eq!(rig.usage(), (1, 1000));
}

#[test]
fn redis_urls() {
    let good = [
        "redis://app:hunter2@a:1/2",
        "rediss+sentinel://:hunter2@a:1,[::1]:2/main/3",
        "redis+cluster://:hunter2@a,b:2",
    ];
    for mut rng in rounds() {
        let good = good.choose(&mut rng).unwrap();
        let url = String::from_utf8_lossy(&mutated(&mut rng, good.as_bytes())).into_owned();
        let shown =
            url.parse::<RedisAddress>().map_or_else(|error| error, |address| address.to_string());
        let is_password = url.matches("hunter2").count() == 1 && url.contains(":hunter2@");
        assert!(!(is_password && shown.contains("hunter2")), "{url:?} shows as {shown:?}");
    }
}

/// Spoils one reply in ten.
struct Garbling(EmbeddedBackend, StdRng);

impl Backend for Garbling {
    fn exchange(&mut self, coordinator: usize, call: ScriptCall, now: Duration) -> Exchange {
        let mut exchange = self.0.exchange(coordinator, call, now);
        if let Ok(reply) = &mut exchange.result
            && self.1.random_bool(0.1)
        {
            *reply = mutated(&mut self.1, reply);
        }
        exchange
    }
}

#[test]
fn ledger_replies() {
    let mut grants = 0;
    for rng in rounds().step_by(10) {
        let store = EmbeddedBackend { round_trip: secs(0.02), ..EmbeddedBackend::default() };
        let mut rig = Rig::new(Garbling(store, rng), "");
        for turn in 0..20 {
            rig.at(turn % 2).begin(ask(400_000).waiting(2));
            rig.advance(0.1);
            for (_, outcome) in std::mem::take(&mut rig.outcomes).into_values() {
                if let Outcome::Granted(grant) = outcome {
                    rig.send(|validator| {
                        validator.validate_commit(used(&grant.reservation_id, 1000, 10))
                    });
                    grants += 1;
                }
            }
        }
    }
    assert!(grants > 100, "{grants} grants test too little");
}
