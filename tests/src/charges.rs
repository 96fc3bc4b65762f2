//! What a call is charged, by each provider's rules and when its usage is unknown.

use futures_util::future::join_all;
use quotapool_mock::{
    CapPolicy, RunningMock, Settings, Vendor,
    test_headers::{DURATION_MS, INPUT_TOKENS, OUTPUT_TOKENS},
};
use quotapool_proto::{CommitRequest, ModelUsage, ReserveRequest, Usage};
use serde_json::{Value, json};

use crate::harness::*;

const CLAUDE_POOLS: &str = "[teams.default]\npresets = false\n\
    models.sonnet = { provider = 'anthropic', input_tokens = 2_000_000, output_tokens = 80_000 }\n\
    models.opus = { provider = 'anthropic', input_tokens = 2_000_000, output_tokens = 80_000 }\n";

/// A coordinator, and a gateway whose upstream of this provider serves every model.
fn start_gateway(config: &str, provider: &str, origin: &str) -> (Server, Gateway) {
    let config = format!(
        "{config}[upstreams.all]\nprovider = '{provider}'\nurl = '{origin}/v1'\nmodels = ['*']\n"
    );
    let server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &[]);
    (server, gateway)
}

/// What a Claude pool's limits on input and on output have counted.
async fn get_claude_charges(server: &Server, model: &str) -> Vec<u64> {
    let pools = server.client().await.status("").await.unwrap().pools;
    let pool = pools.into_iter().find(|pool| pool.model == model).unwrap();
    pool.further_limits.iter().map(|limit| limit.used).collect()
}

fn build_message(model: &str) -> Value {
    json!({ "model": model, "max_tokens": 128_000, "messages": [{ "role": "user", "content": "hi" }] })
}

#[tokio::test(flavor = "multi_thread")]
async fn compaction_is_charged_as_input_and_an_advisor_to_its_own_pool() {
    let (server, gateway) = start_gateway(CLAUDE_POOLS, "anthropic", &puppet().await.0);
    let iterations = json!([
        { "type": "compaction", "input_tokens": 150_000, "output_tokens": 500 },
        { "type": "advisor_message", "model": "opus", "input_tokens": 9000, "output_tokens": 300 },
        { "type": "message", "input_tokens": 4000, "output_tokens": 200 },
    ]);
    let usage = json!({ "input_tokens": 4000, "output_tokens": 200, "iterations": iterations });
    gateway.call("messages", build_message("sonnet"), &replying(&json!({ "usage": usage }))).await;
    assert_eq!(wait_for_usage(&server.client().await, "sonnet", 1).await, [154_000, 0, 700]);
    assert_eq!(wait_for_usage(&server.client().await, "opus", 1).await, [9000, 0, 300]);
    assert_eq!(get_claude_charges(&server, "sonnet").await, [154_000, 700]);
    assert_eq!(get_claude_charges(&server, "opus").await, [9000, 300]);
}

#[tokio::test(flavor = "multi_thread")]
async fn anthropics_input_always_omits_the_cache_fields_whatever_was_estimated() {
    let (server, gateway) = start_gateway(CLAUDE_POOLS, "anthropic", &puppet().await.0);
    let usage =
        json!({ "input_tokens": 75_000, "cache_read_input_tokens": 55_000, "output_tokens": 10 });
    let mut body = build_message("sonnet");
    body["tools"] = json!([{ "type": "web_search_20250305", "name": "web_search" }]);
    gateway.call("messages", body, &replying(&json!({ "usage": usage }))).await;
    assert_eq!(wait_for_usage(&server.client().await, "sonnet", 1).await, [130_000, 55_000, 10]);
    assert_eq!(get_claude_charges(&server, "sonnet").await, [75_000, 10]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_thread_continuation_reserves_and_is_charged_the_whole_conversation() {
    let mock = RunningMock::start(Settings::of(Vendor::Anthropic, &["sonnet"])).await.unwrap();
    let config = CLAUDE_POOLS.replace("2_000_000", "150_000");
    let (server, gateway) = start_gateway(&config, "anthropic", &mock.url());
    let mut body = build_message("sonnet");
    body["messages"][0]["content"] = " the".repeat(60_000).into();
    body["thread"] = json!({ "type": "create" });
    let mut statuses = Vec::new();
    for _ in 0..3 {
        let response = gateway.call("messages", body, &[("x-quotapool-max-wait", "0s")]).await;
        statuses.push(response.status().as_u16());
        body = build_message("sonnet");
        body["thread"] =
            json!({ "type": "continue", "previous_message_id": json_of(response).await["id"] });
    }
    assert_eq!(statuses, [200, 200, 429]);
    let totals = mock.statement().models["sonnet"];
    assert!(totals.input_tokens > 120_000 && totals.refused == 0, "{totals:?}");
    assert_eq!(wait_for_usage(&server.client().await, "sonnet", 2).await[0], totals.input_tokens);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_openai_continuation_that_reports_less_than_its_history_is_charged_as_reported() {
    let config = "[teams.default.models.gpt]\nprovider = 'openai'\ntokens = 1_000_000\n";
    let (server, gateway) = start_gateway(config, "openai", &puppet().await.0);
    for (id, previous_id, input_tokens) in [("resp_1", None, 9000), ("resp_2", Some("resp_1"), 900)]
    {
        let usage = json!({ "input_tokens": input_tokens, "output_tokens": 5000 });
        let body = json!({ "model": "gpt", "input": "next", "previous_response_id": previous_id });
        let reply = json!({ "id": id, "status": "completed", "usage": usage });
        gateway.call("responses", body, &replying(&reply)).await.bytes().await.unwrap();
    }
    assert_eq!(wait_for_usage(&server.client().await, "gpt", 2).await, [9900, 0, 10_000]);
}

#[tokio::test(flavor = "multi_thread")]
async fn interrupted_streams_are_charged_for_the_time_that_they_ran_and_not_their_caps() {
    let mock = RunningMock::start(Settings::of(Vendor::Anthropic, &["sonnet"])).await.unwrap();
    let (server, gateway) = start_gateway(CLAUDE_POOLS, "anthropic", &mock.url());
    let mut body = build_message("sonnet");
    body["stream"] = true.into();
    let started_at = std::time::Instant::now();
    for _ in 0..4 {
        let headers = [(DURATION_MS, AN_HOUR_MS), (OUTPUT_TOKENS, "100000")];
        let mut response = gateway.call("messages", body.clone(), &headers).await;
        response.chunk().await.unwrap();
    }
    let [_, _, recorded_output] = wait_for_usage(&server.client().await, "sonnet", 4).await;
    let max_charge = (4.0 * 400.0 * started_at.elapsed().as_secs_f64()) as u64 + 4;
    let charged_output = get_claude_charges(&server, "sonnet").await[1];
    assert!(
        recorded_output < 100 && charged_output <= max_charge,
        "{recorded_output} {charged_output}"
    );
    let no_wait = [("x-quotapool-max-wait", "0s")];
    assert_eq!(gateway.call("messages", build_message("sonnet"), &no_wait).await.status(), 200);
}

/// Sends 300 calls whose inputs come to a tenth of the limit, and whose caps to 2.5 times the limit.
async fn count_served_capped_calls(vendor: Vendor, provider: &str, cap: CapPolicy) -> usize {
    let mut settings = Settings::of(vendor, &["gpt"]);
    settings.counting.cap = cap;
    let mock = RunningMock::start(settings).await.unwrap();
    let config =
        format!("[teams.default.models.gpt]\nprovider = '{provider}'\ntokens = 4_000_000\n");
    let (_server, gateway) = start_gateway(&config, provider, &mock.url());
    let body = json!({ "model": "gpt", "input": " the".repeat(1300), "max_output_tokens": 32_768 });
    let headers = [(INPUT_TOKENS, "1300"), (OUTPUT_TOKENS, "30"), ("x-quotapool-max-wait", "5s")];
    let mut served_count = 0;
    for _ in 0..30 {
        let calls = (0..10).map(|_| gateway.call("responses", body.clone(), &headers));
        let responses = join_all(calls).await;
        let batch_count = responses.iter().filter(|response| response.status() == 200).count();
        served_count += batch_count;
        if batch_count < responses.len() {
            break;
        }
    }
    assert_eq!(mock.statement().models["gpt"].refused, 0);
    served_count
}

#[tokio::test(flavor = "multi_thread")]
async fn an_output_cap_holds_calls_back_only_where_replies_show_that_it_is_charged() {
    assert_eq!(count_served_capped_calls(Vendor::OpenAi, "openai", CapPolicy::Ignored).await, 300);
    assert_eq!(count_served_capped_calls(Vendor::Azure, "azure", CapPolicy::Ignored).await, 300);
    let served_count = count_served_capped_calls(Vendor::Azure, "azure", CapPolicy::Kept).await;
    assert!((110..=117).contains(&served_count), "{served_count}");
}

on_both_stores! {
    fn a_tier_with_its_own_limit_holds_no_capacity_of_the_pool(store) {
        let config = "[teams.default.models]\ngpt = { provider = 'openai', tokens = 100_000 }\n\
            opus = { provider = 'anthropic', input_tokens = 100_000 }";
        let mut rig = Rig::new(store, config);
        let build_request = |model, tier: &str| ReserveRequest { service_tier: tier.into(), ..ask(90_000).on(model) };
        for (model, separate_tier, shared_tier) in [("gpt", "batch", "flex"), ("opus", "fast", "batch")] {
            let ids = [(); 3].map(|()| rig.grant(build_request(model, separate_tier)));
            rig.commit(used(&ids[0], 90_000, 100)).charged();
            rig.grant(build_request(model, shared_tier));
            rig.reserve(build_request(model, "")).denied();
        }
    }

    fn one_callers_underestimates_take_no_capacity_from_others(store) {
        let mut rig = Rig::new(store, "");
        for _ in 0..100 {
            let id = rig.grant(sized(100, 100).by("careless").waiting(5));
            rig.commit(used(&id, 5000, 10));
        }
        assert_eq!(rig.reserve(sized(100, 100).by("careless")).granted().input_tokens, 5000);
        (0..4).for_each(|_| _ = rig.grant(ask(800_000).by("careful")));
    }

    fn another_models_usage_is_charged_once_however_often_the_commit_is_repeated(store) {
        let mut rig = Rig::new(store, CLAUDE_POOLS);
        let id = rig.grant(sized(1000, 100).on("sonnet"));
        let usage = Some(Usage { input_tokens: 9000, output_tokens: 300, ..Usage::default() });
        let other_models = vec![ModelUsage { model: "opus".into(), usage }];
        for coordinator in [0, 1, 0] {
            let commit = CommitRequest { other_models: other_models.clone(), ..used(&id, 1000, 10) };
            assert_eq!(rig.at(coordinator).commit(commit).charged(), 1010);
        }
        let pool = rig.pool_of("opus");
        assert_eq!(Vec::from_iter(pool.further_limits.iter().map(|limit| limit.used)), [9000, 300]);
    }

    fn an_expired_call_is_charged_by_its_callers_past_output_and_not_its_cap(store) {
        let mut rig = Rig::new(store, CLAUDE_POOLS);
        let request = sized(1000, 128_000).on("sonnet");
        for _ in 0..10 {
            let id = rig.grant(request.clone());
            rig.commit(used(&id, 1000, 900));
        }
        rig.advance(120);
        rig.grant(request.clone());
        rig.advance(35);
        let pool = rig.pool_of("sonnet");
        assert_eq!((pool.expiries_total, pool.further_limits[1].used), (1, 1800));
    }
}
