//! One gateway before several providers.

use quotapool_mock::{RunningMock, Settings, Vendor, test_headers::SCENARIO};
use serde_json::{Value, json};

use crate::harness::*;

const HOLDS: &str = "key_env = 'HELD_KEY'";
const FALLBACKS: &str = "x-quotapool-fallback-models";

fn start(config: &str) -> (Server, Gateway) {
    let server = Server::start(config, None);
    let gateway = Gateway::with_config(&server.url, config, &[]);
    (server, gateway)
}

fn last_of(heard: &Heard) -> (String, String, Value) {
    let (head, body) = heard.lock().unwrap().pop().unwrap();
    let keys = ["authorization", "x-api-key", "api-key"].map(|name| head.headers.get(name));
    let keys = Vec::from_iter(keys.into_iter().flatten().map(|key| key.to_str().unwrap()));
    (
        head.uri.to_string(),
        keys.join(" and "),
        serde_json::from_slice::<Value>(&body).unwrap_or_default()["model"].clone(),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn a_fallback_goes_to_another_upstream_only_in_the_same_api_and_with_that_upstreams_key() {
    let [(muse, at_muse), (spare, at_spare), (other, at_other)] =
        [puppet().await, puppet().await, puppet().await];
    let config = one_request("60s")
        + "\n"
        + ANY_MODEL
        + &upstream("muse", "meta", &muse, "")
        + &upstream("spare", "azure", &spare, "key_file = 'key'")
        + &upstream("claude", "anthropic", &other, HOLDS)
        + &upstream("own", "openai", &other, "");
    let (_server, gateway) = start(&config);
    let call = async |fallback| {
        let headers = [
            ("authorization", "Bearer sk-mine"),
            ("x-quotapool-max-wait", "0s"),
            (FALLBACKS, fallback),
        ];
        gateway.call("chat/completions", json!({ "model": WONDER }), &headers).await
    };
    assert_eq!(call("spare-1").await.headers()["x-quotapool-model"], WONDER);
    assert_eq!(
        last_of(&at_muse),
        ("/v1/chat/completions".into(), "Bearer sk-mine".into(), WONDER.into())
    );
    assert_eq!(call("spare-1").await.headers()["x-quotapool-model"], "spare-1");
    assert_eq!(
        last_of(&at_spare),
        ("/openai/v1/chat/completions".into(), FILED_KEY.into(), "spare-1".into())
    );
    for (fallback, words) in
        [("claude-1", "another API"), ("own-1", "holds no key"), ("nobodys", "no upstream serves")]
    {
        assert!(call(fallback).await.text().await.unwrap().contains(words), "{fallback}");
    }
    assert!(at_other.lock().unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_azure_call_keeps_its_path_and_loses_it_on_the_way_to_a_fallback_elsewhere() {
    let [(azure, at_azure), (openai, at_openai)] = [puppet().await, puppet().await];
    let config = format!("{ANY_MODEL}[teams.default.models.prod]\nrequests = 1\n")
        + &upstream("prod", "azure", &azure, "key_file = 'key'")
        + &upstream("gpt", "openai", &openai, HOLDS);
    let (_server, gateway) = start(&config);
    let call = async |path: &str| {
        let request =
            http().post(gateway.url.replace("/v1", path)).json(&json!({ "model": "gpt-big" }));
        request
            .header("x-quotapool-max-wait", "0s")
            .header(FALLBACKS, "gpt-5")
            .send()
            .await
            .unwrap()
            .status()
    };
    let path = "/openai/deployments/prod/chat/completions?api-version=2024-10-21";
    assert_eq!(
        [call(path).await, call(path).await, call(&path.replace("prod", "gpt-5")).await],
        [200, 200, 404]
    );
    assert_eq!(last_of(&at_azure), (path.into(), FILED_KEY.into(), "gpt-big".into()));
    assert_eq!(
        last_of(&at_openai),
        ("/v1/chat/completions".into(), format!("Bearer {HELD_KEY}"), "gpt-5".into())
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_own_key_is_sent_with_no_model_only_where_it_has_served_or_is_told_to_go() {
    let [(muse, at_muse), (gpt, at_gpt)] = [puppet().await, puppet().await];
    let config = ANY_MODEL.to_owned() + &upstream("gpt", "openai", &gpt, "");
    let server = Server::start(&config, None);
    let gateway =
        Gateway::with_config(&server.url, &config, &["--upstream", &format!("{muse}/v1")]);
    let list = async |key, named: Option<&str>| {
        let request = http().get(format!("{}/files", gateway.url)).bearer_auth(key);
        named
            .into_iter()
            .fold(request, |request, name| request.header("x-quotapool-upstream", name))
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!([list("sk-gpt", None).await, list("sk-gpt", Some("nowhere")).await], [400, 400]);
    gateway
        .call("responses", json!({ "model": "gpt-5" }), &[("authorization", "Bearer sk-gpt")])
        .await;
    gateway
        .call(
            "responses/input_tokens",
            json!({ "model": WONDER }),
            &[("authorization", "Bearer sk-muse")],
        )
        .await;
    assert_eq!(
        [
            list("sk-gpt", None).await,
            list("sk-muse", None).await,
            list("sk-muse", Some("default")).await
        ],
        [200; 3]
    );
    for (heard, key, count) in [(at_gpt, "Bearer sk-gpt", 2), (at_muse, "Bearer sk-muse", 3)] {
        let keys = Vec::from_iter(
            heard.lock().unwrap().iter().map(|(head, _)| head.headers["authorization"].clone()),
        );
        assert_eq!(keys, vec![key; count]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn metas_rules_on_background_calls_hold_for_meta_alone_and_a_job_is_followed_with_the_held_key()
 {
    let holding = |vendor, model| Settings {
        api_key: Some(HELD_KEY.into()),
        ..Settings::of(vendor, &[model])
    };
    let meta = RunningMock::start(holding(Vendor::Meta, WONDER)).await.unwrap();
    let openai = RunningMock::start(holding(Vendor::OpenAi, "gpt-5")).await.unwrap();
    let config = "[teams.default.models.'gpt-*']\nprovider = 'openai'\n".to_owned()
        + &upstream("muse", "meta", &meta.url(), HOLDS)
        + &upstream("gpt", "openai", &openai.url(), HOLDS);
    let (server, gateway) = start(&config);
    for (model, statuses) in [(WONDER, [400, 413]), ("gpt-5", [200, 200])] {
        let streaming = json!({ "model": model, "background": true, "stream": true });
        let large = json!({ "model": model, "background": true, "input": "word ".repeat(220_000) });
        for (body, status) in [streaming, large].into_iter().zip(statuses) {
            let response = gateway.call("responses", body, &[]).await;
            assert_eq!(response.status(), status, "{model}");
            response.bytes().await.unwrap();
        }
    }
    wait_until("both are charged what they used", async || {
        let pools = server.client().await.status("").await.unwrap().pools;
        let pool = pools.into_iter().find(|pool| pool.model == "gpt-5")?;
        (pool.in_flight == 0 && pool.tokens_total == openai.statement().models["gpt-5"].tokens)
            .then_some(())
    })
    .await;
    assert_eq!(json_of(gateway.get("responses/resp_2").await).await["model"], "gpt-5");
    assert_eq!(gateway.get("responses/resp_9").await.status(), 404);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_providers_overload_or_spent_credit_pauses_its_pool_but_its_rate_limit_does() {
    for (vendor, name) in
        [(Vendor::OpenAi, "openai"), (Vendor::Anthropic, "anthropic"), (Vendor::Azure, "azure")]
    {
        let mock = RunningMock::start(Settings::of(vendor, &[WONDER])).await.unwrap();
        let config = format!("[teams.default.models.'{WONDER}']\nprovider = '{name}'\n")
            + &upstream("muse", name, &mock.url(), HOLDS);
        let (server, gateway) = start(&config);
        for (scenario, pauses) in [("overloaded", 0), ("out-of-credit", 0), ("throttle", 1)] {
            let headers = [(SCENARIO, scenario), ("x-quotapool-max-wait", "1s")];
            let response = gateway.call("messages", json!({ "model": WONDER }), &headers).await;
            assert!(
                response.status().as_u16() >= 429
                    && response.headers()["x-quotapool-attempts"] == "1"
            );
            let pool = server.settled_pool().await;
            assert_eq!((pool.pauses_total, pool.tokens_used), (pauses, 0), "{name} {scenario}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_agent_that_rereads_a_cached_context_of_300k_gets_every_turn_at_once() {
    let mut settings = Settings::of(Vendor::Anthropic, &["claude-opus"]);
    settings.models.values_mut().for_each(|limits| limits.input_tokens = Some(450_000));
    let mock = RunningMock::start(settings).await.unwrap();
    let config = "[teams.default.models.'claude-*']\nprovider = 'anthropic'\n".to_owned()
        + &upstream("claude", "anthropic", &mock.url(), HOLDS);
    let (server, gateway) = start(&config);
    let mut texts = vec!["The quick brown fox jumps over the lazy dog. ".repeat(26_700)];
    for turn in 0..30 {
        let block = |text| json!({ "role": "user", "content": [{ "type": "text", "text": text }] });
        let mut messages = Vec::from_iter(texts.iter().map(block));
        messages.last_mut().unwrap()["content"][0]["cache_control"] =
            json!({ "type": "ephemeral" });
        let body = json!({ "model": "claude-opus", "max_tokens": 32_000, "stream": turn % 2 == 0, "messages": messages });
        let response = gateway.call("messages", body, &[("x-quotapool-max-wait", "0s")]).await;
        assert_eq!(response.status(), 200, "turn {turn}");
        response.bytes().await.unwrap();
        texts.push(format!("Step {turn} is done. ").repeat(400));
    }
    let theirs = mock.statement().models["claude-opus"];
    assert!(theirs.tokens > 9_000_000 && theirs.refused == 0, "{theirs:?}");
    let used =
        format!("measure=\"input_tokens\",period_seconds=\"60\"}} {}", theirs.counted_input_tokens);
    wait_until("the metrics agree with the provider", async || {
        server.metrics().await.contains(&used).then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deployment_of_any_name_is_metered_and_never_in_another_upstreams_pool() {
    let (origin, _heard) = puppet().await;
    let config = "[teams.default.models]\nevals = {}\n'gpt-*' = {}\n".to_owned()
        + &upstream("e", "azure", &origin, HOLDS)
        + &upstream("gpt", "openai", &origin, HOLDS);
    let (_server, gateway) = start(&config);
    let call = async |path| gateway.call(path, json!({ "model": "gpt-5" }), &[]).await;
    assert_eq!(
        call("deployments/evals/images/generations").await.headers()["x-quotapool-model"],
        "evals"
    );
    assert_eq!(call("deployments/e-unpooled/chat/completions").await.status(), 404);
}
