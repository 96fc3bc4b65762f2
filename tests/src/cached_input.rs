//! Whether cached input counts is a hypothesis that each pool tests, and cache reads are predicted.

use std::fmt::Write;

use quotapool_mock::{
    CachedInput, HeaderMode, RunningMock, Settings,
    test_headers::{CACHED_TOKENS, INPUT_TOKENS},
};
use quotapool_proto::{CommitRequest, ReserveRequest, Usage};
use quotapool_sim::{
    replay::{Arrivals, Rule, Scenario, Summary},
    trace::Trace,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::harness::*;

const CONTEXT_TOKENS: u64 = 200_000;
const CACHED_CONTEXT_TOKENS: u64 = 198_000;

fn build_turn(session_id: &str) -> ReserveRequest {
    ReserveRequest { session_id: session_id.into(), ..sized(CONTEXT_TOKENS, 100) }
}

/// Runs turns a second apart, on alternate coordinators. Each reply's headers count
/// `counted_per_turn` for each earlier turn, and none of its own.
fn run_turns(rig: &mut Rig, request: &ReserveRequest, turn_count: u64, counted_per_turn: u64) {
    for turn in 0..turn_count {
        let id = rig.at(turn as usize % 2).grant(request.clone());
        let remaining = (4_000_000 - turn * counted_per_turn).to_string();
        let headers =
            [("x-ratelimit-limit-tokens", "4000000"), ("x-ratelimit-remaining-tokens", &remaining)];
        let usage = Usage {
            input_tokens: CONTEXT_TOKENS,
            cached_input_tokens: CACHED_CONTEXT_TOKENS,
            output_tokens: 100,
        };
        rig.commit(CommitRequest { usage: Some(usage), ..answered(&id, 200, &headers) }).charged();
        rig.advance(1);
    }
}

fn get_reserved_input(rig: &mut Rig, request: ReserveRequest) -> u64 {
    let grant = rig.reserve(request).granted();
    rig.cancel(&grant.reservation_id);
    grant.input_tokens
}

on_both_stores! {
    fn headers_that_omit_cached_input_free_it_and_only_a_warm_session_is_predicted_to_hit(store) {
        let mut rig = Rig::new(store, "");
        assert_eq!(get_reserved_input(&mut rig, build_turn("first")), CONTEXT_TOKENS);
        run_turns(&mut rig, &build_turn("first"), 55, 2100);
        assert!(get_reserved_input(&mut rig, build_turn("first")) < 3000);
        assert_eq!(get_reserved_input(&mut rig, build_turn("first").by("another")), CONTEXT_TOKENS);
        rig.advance(300);
        assert_eq!(get_reserved_input(&mut rig, build_turn("first")), CONTEXT_TOKENS);
    }

    fn a_caller_that_reports_cached_input_only_at_commit_gains_too(store) {
        let mut rig = Rig::new(store, "");
        run_turns(&mut rig, &build_turn(""), 55, 2100);
        assert!(get_reserved_input(&mut rig, build_turn("")) < 3000);
    }

    fn headers_that_include_cached_input_keep_it_charged(store) {
        let mut rig = Rig::new(store, "");
        run_turns(&mut rig, &build_turn("first"), 19, CONTEXT_TOKENS + 100);
        rig.reserve(build_turn("first")).denied();
    }

    fn a_429_that_cached_input_explains_has_it_charged_again(store) {
        let mut rig = Rig::new(store, "");
        run_turns(&mut rig, &build_turn("first"), 25, 2100);
        let id = rig.grant(build_turn("first"));
        rig.commit(answered(&id, 429, &[("retry-after", "1")]));
        rig.advance(2);
        rig.reserve(build_turn("first")).denied();
        let grant = rig.reserve(build_turn("first").waiting(60)).granted();
        assert_eq!(grant.input_tokens, CONTEXT_TOKENS);
    }
}

/// Sessions whose context grows from 30,000 tokens, and is cached from the second turn on.
fn build_session_trace() -> String {
    let mut rng = StdRng::seed_from_u64(1);
    let mut text =
        "session_id,input_tokens,cached_input_tokens,output_tokens,duration_ms,think_ms\n"
            .to_owned();
    for session in 0..200 {
        let (mut input, mut cached) = (30_000, 0);
        for _ in 0..rng.random_range(20..60) {
            let [output, duration_ms, think_ms] =
                [50..900, 3000..15_000, 200..8000].map(|range| rng.random_range(range));
            writeln!(text, "s{session},{input},{cached},{output},{duration_ms},{think_ms}")
                .unwrap();
            (cached, input) = (input, input + output + rng.random_range(200..8000));
        }
    }
    text
}

/// From a cold start on Meta as recorded, with no setting.
fn simulate_agents(workers: usize, change: impl FnOnce(&mut Scenario)) -> Summary {
    let arrivals = Arrivals::Fleet { workers, warm_up: secs(0), duration: secs(1200) };
    let mut scenario = Scenario { arrivals, provider: Settings::default(), ..Scenario::fleet(0) };
    change(&mut scenario);
    let trace = Trace::parse(&build_session_trace(), "sessions").unwrap();
    scenario.run(&trace, Rule::Quotapool, 0..1).unwrap()
}

#[track_caller]
fn assert_saturated(run: &Summary) {
    assert!(run.quota_used >= 0.9 && run.refused_share < 0.01 && run.failed == 0, "{run:?}");
}

#[test]
fn agents_fill_a_pool_that_does_not_count_cached_input_with_or_without_session_ids() {
    for sends_session_ids in [true, false] {
        let run = simulate_agents(300, |scenario| scenario.sends_session_ids = sends_session_ids);
        assert_saturated(&run);
        assert!(run.cache_hit_rate > 0.9, "{run:?}");
    }
}

/// Erratic hits make use vary by several points over 20 minutes, so this runs for the tables' whole hour.
#[test]
fn agents_fill_a_pool_whose_cache_misses_a_fifth_of_the_time() {
    assert_saturated(&simulate_agents(100, |scenario| {
        scenario.arrivals =
            Arrivals::Fleet { workers: 100, warm_up: secs(0), duration: secs(3600) };
        scenario.provider.cache_miss_rate = 0.2;
    }));
}

#[test]
fn agents_fill_a_pool_that_counts_cached_input() {
    let count_cached_input =
        |scenario: &mut Scenario| scenario.provider.counting.cached_input = CachedInput::Counted;
    assert_saturated(&simulate_agents(40, count_cached_input));
}

#[test]
fn without_headers_probing_shows_whether_cached_input_counts() {
    for (workers, cached_input) in [(300, CachedInput::Free), (40, CachedInput::Counted)] {
        let run = simulate_agents(workers, |scenario| {
            scenario.provider.headers = HeaderMode::Missing;
            scenario.provider.counting.cached_input = cached_input;
        });
        assert_saturated(&run);
    }
}

#[test]
fn simulate_and_demo_replay_a_trace_of_sessions() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("sessions.csv");
    std::fs::write(&path, build_session_trace()).unwrap();
    let run_command = |arguments: &str| -> Value {
        let mut command = quotapool();
        command
            .args(arguments.split(' '))
            .args(["--json", "--workers", "20", "--trace"])
            .arg(&path);
        serde_json::from_str(&output_of(&mut command)).unwrap()
    };
    let simulated = run_command("simulate --rules quotapool --duration 10m");
    let demonstrated = run_command("demo --window 2s --windows 3");
    for report in [&simulated["results"][0], &demonstrated["coordinated"]] {
        assert!(report["cache_hit_rate"].as_f64().unwrap() > 0.7, "{report}");
    }
    let message = failure_of(quotapool().args(["simulate", "--trace"]).arg(&path));
    assert!(message.contains("--workers"), "{message}");
}

/// Each conversation rereads three times the limit, which would take two minutes if it were charged.
#[tokio::test(flavor = "multi_thread")]
async fn cache_reads_are_predicted_across_gateways_for_responses_chat_and_chained_calls() {
    for shape in ["responses", "chat/completions", "chain"] {
        let (mock, server, first) = start_stack(Settings::default(), "").await;
        let gateways = [first, Gateway::start(&server.url, &mock.url(), &[])];
        let mut messages = vec![json!({ "role": "user", "content": " the".repeat(300_000) })];
        let mut previous_id = Value::Null;
        for turn in 0..40 {
            let (path, mut body) = match shape {
                "chain" => {
                    let input = [messages.last()];
                    ("responses", json!({ "input": input, "previous_response_id": previous_id }))
                }
                "responses" => (shape, json!({ "input": messages })),
                _ => (shape, json!({ "messages": messages })),
            };
            body["model"] = WONDER.into();
            let headers = [("x-quotapool-max-wait", "20s")];
            let response = gateways[turn % 2].call(path, body, &headers).await;
            assert_eq!(response.status(), 200, "turn {turn} of {shape}");
            previous_id = json_of(response).await["id"].take();
            messages
                .push(json!({ "role": "user", "content": format!("Step {turn}. ").repeat(200) }));
            server.settled_pool().await;
        }
        let totals = mock.statement().models[WONDER];
        assert!(
            totals.cached_input_tokens > 11_000_000 && totals.refused == 0,
            "{shape}: {totals:?}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_mock_counts_uncached_input_and_output_once_a_call_has_finished() {
    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let mut counts = Vec::new();
    for _ in 0..3 {
        let request = http().post(mock.url() + "/v1/responses").json(&json!({ "model": WONDER }));
        let headers = [(INPUT_TOKENS, 3000), (CACHED_TOKENS, 2900), ("x-test-output-tokens", 50)];
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = request.header("x-test-duration-ms", 0).send().await.unwrap();
        let remaining = response.headers()["x-ratelimit-remaining-tokens"].to_str().unwrap();
        counts.push(4_000_000 - remaining.parse::<u64>().unwrap());
    }
    assert_eq!(counts, [0, 150, 300]);
}
