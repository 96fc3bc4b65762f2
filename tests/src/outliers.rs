//! No single reply or commit delays another caller by more than a window.

use quotapool_proto::{CommitRequest, ProviderResponse, Usage};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::harness::*;

const TOKEN_LIMIT: u64 = 500_000;
/// A charge lasts for the window and the send allowance, rounded up to its bucket.
const MAX_DELAY_SECONDS: f64 = 62.0;
const HEADER_PREFIXES: [&str; 2] = ["x-ratelimit-{}-tokens", "anthropic-ratelimit-input-tokens-{}"];

fn build_headers(limit: u64, remaining: i64) -> Vec<(String, String)> {
    let mut headers = Vec::new();
    for pattern in HEADER_PREFIXES {
        headers.push((pattern.replace("{}", "limit"), limit.to_string()));
        headers.push((pattern.replace("{}", "remaining"), remaining.to_string()));
    }
    headers
}

fn build_commit(id: &str, status: u32, headers: Vec<(String, String)>) -> CommitRequest {
    let provider = ProviderResponse {
        status,
        headers: headers.into_iter().collect(),
        error_body: String::new(),
    };
    CommitRequest { provider: Some(provider), ..used(id, 5000, 100) }
}

/// Makes a call of 5,100 tokens whose reply states the true limit, and returns how long it waited.
fn make_call(rig: &mut Rig, caller: &str) -> f64 {
    let started_at = rig.now();
    let id = rig.grant(sized(5000, 100).on("model").by(caller).waiting(3000));
    let waited = rig.now() - started_at;
    rig.commit(build_commit(&id, 200, build_headers(TOKEN_LIMIT, TOKEN_LIMIT as i64 - 5100)));
    waited.as_secs_f64()
}

fn start_rig(provider: &str, limits: &str) -> Rig {
    Rig::new(
        Store::embedded(),
        &format!("[teams.default.models.model]\nprovider = '{provider}'\n{limits}"),
    )
}

fn draw_outlier(rng: &mut StdRng, id: &str) -> CommitRequest {
    let limit = *[1, 300, 20_000, TOKEN_LIMIT, 10_000_000].choose(rng).unwrap();
    let remaining = *[-16_000_000, 0, 1, limit as i64].choose(rng).unwrap();
    let mut headers = build_headers(limit, remaining);
    for (name, values) in [
        ("retry-after", ["0", "179", "86400"]),
        ("x-ratelimit-limit-requests", ["1", "2", "10000"]),
        ("x-ratelimit-remaining-requests", ["0", "1", "-500"]),
    ] {
        headers.push((name.into(), values.choose(rng).unwrap().to_string()));
    }
    headers.retain(|_| rng.random_bool(0.85));
    let [input_tokens, output_tokens] =
        *[[1, 1], [5000, 5000], [16_000_000, 1], [1, 16_000_000], [8_000_000; 2]]
            .choose(rng)
            .unwrap();
    let cached_input_tokens = if rng.random() { input_tokens } else { 0 };
    let usage =
        rng.random_bool(0.7).then_some(Usage { input_tokens, output_tokens, cached_input_tokens });
    CommitRequest { usage, ..build_commit(id, *[200, 200, 429, 503].choose(rng).unwrap(), headers) }
}

/// The other caller uses a fifth of the pool, before and after the outlier.
#[test]
fn no_single_reply_or_commit_delays_another_caller_by_more_than_a_window() {
    for seed in 0..80 {
        let mut rng = StdRng::seed_from_u64(seed);
        let provider = *["meta", "openai", "anthropic", "azure"].choose(&mut rng).unwrap();
        let configured = ["input_tokens = 500_000\noutput_tokens = 80_000", "tokens = 500_000"];
        let limits =
            if rng.random() { "" } else { configured[usize::from(provider != "anthropic")] };
        let mut rig = start_rig(provider, limits);
        for _ in 0..*[0, 1, 30].choose(&mut rng).unwrap() {
            make_call(&mut rig, "other");
            rig.advance(3);
        }
        let id = rig.at(1).grant(sized(5000, 100).on("model").by("outlier"));
        rig.advance(rng.random_range(0.0..20.0));
        let outlier = draw_outlier(&mut rng, &id);
        rig.commit(outlier.clone()).charged();
        let deadline = rig.now() + secs(MAX_DELAY_SECONDS);
        for _ in 0..40 {
            let waited = make_call(rig.at(0), "other");
            let is_on_time = rig.now() <= deadline || waited < 1.0;
            assert!(
                is_on_time,
                "seed {seed}: {provider} {limits:?} waited {waited} s after {outlier:?}"
            );
            rig.advance(3);
        }
    }
}

#[test]
fn a_higher_limit_that_one_reply_stated_does_not_return_after_idle_time() {
    let mut rig = start_rig("openai", "");
    let id = rig.grant(ask(200).on("model").by("outlier"));
    rig.commit(build_commit(&id, 200, build_headers(10_000_000, 9_999_000)));
    for _ in 0..60 {
        make_call(&mut rig, "other");
        rig.advance(3);
    }
    for idle_seconds in [0, 600, 7200] {
        rig.advance(idle_seconds);
        assert_eq!(rig.pool_of("model").token_limit, TOKEN_LIMIT);
    }
    rig.grant(ask(400_000).on("model"));
    rig.reserve(ask(400_000).on("model")).denied();
}

#[test]
fn an_overdraft_that_many_calls_made_is_repaid_in_full() {
    let mut rig = start_rig("anthropic", "requests = 4000\noutput_tokens = 80_000");
    let ids = Vec::from_iter((0..30).map(|_| rig.grant(sized(100, 32_768).on("model"))));
    ids.iter().for_each(|id| _ = rig.commit(used(id, 100, 8000)));
    let started_at = rig.now();
    rig.grant(sized(100, 100).on("model").waiting(3000));
    assert!(
        (secs(115)..secs(130)).contains(&(rig.now() - started_at)),
        "{:?}",
        rig.now() - started_at
    );
}
