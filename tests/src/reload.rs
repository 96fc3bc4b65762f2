//! A config file that changes under a running process, and `quotapool check`.

use std::fs;

use quotapool_client::{ProviderResponse, Request, Usage};
use serde_json::json;

use crate::harness::*;

/// Replaces the config file with no signal, and waits for one more `words` in the log.
fn rewrite(process: &mut Process, config: &str, words: &str) {
    let before = process.log().matches(words).count();
    fs::write(process.dir.path().join("quotapool.toml"), config).unwrap();
    process.wait_until(words, |process| process.log().matches(words).count() > before);
}

fn requests(limit: u64) -> String {
    format!("[teams.default.models.'{WONDER}']\nrequests = {limit}")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_follows_its_file_past_a_mistake_and_a_removal() {
    let mut server = Server::start(&requests(5), None);
    rewrite(&mut server.process, "requests = ", "the old config stays in force");
    fs::remove_file(server.process.dir.path().join("quotapool.toml")).unwrap();
    server
        .process
        .wait_until("it notices", |process| process.log().contains("cannot read the config file"));
    assert_eq!(server.pool().await.request_limit, 5);
    rewrite(&mut server.process, &requests(7), "reloaded the config");
    server.pool_when(|pool| pool.request_limit == 7).await;
    assert_eq!(server.process.log().matches("stays in force").count(), 2, "each is logged once");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_follows_its_file_but_never_falls_back_to_the_default_upstream() {
    let ((first, _), (second, heard)) = (puppet().await, puppet().await);
    let (server, one) = (Server::start(ANY_MODEL, None), upstream("a", "openai", &first, ""));
    let mut gateway = Gateway::with_config(&server.url, &one, &[]);
    let call = json!({ "model": "b-1" });
    assert_eq!(gateway.call("responses", call.clone(), &[]).await.status(), 404);

    let both = one + &upstream("b", "openai", &second, "");
    let own_key = [("authorization", "Bearer sk-mine")];
    rewrite(&mut gateway.process, &both, "reloaded the config");
    assert_eq!(gateway.call("responses", call, &own_key).await.status(), 200);
    rewrite(
        &mut gateway.process,
        &upstream("b", "openai", &second, "key_env = 'UNSET'"),
        "stays in force",
    );
    rewrite(&mut gateway.process, "[teams.default]", "declares no upstreams");
    rewrite(
        &mut gateway.process,
        &(upstream("0", "openai", &first, "") + &both),
        "reloaded the config",
    );

    // The key's upstream is remembered, though it now has another place in the list.
    let follow_up = http().get(format!("{}/responses/r1", gateway.url)).bearer_auth("sk-mine");
    assert_eq!(follow_up.send().await.unwrap().status(), 200);
    assert_eq!(heard.lock().unwrap().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_config_that_comes_before_its_key_file_takes_effect_when_that_comes() {
    let ((origin, heard), server) = (puppet().await, Server::start(ANY_MODEL, None));
    let mut gateway = Gateway::with_config(&server.url, &upstream("a", "openai", &origin, ""), &[]);
    rewrite(
        &mut gateway.process,
        &upstream("a", "openai", &origin, "key_file = 'later'"),
        "stays in force",
    );
    fs::write(gateway.process.dir.path().join("later"), "sk-later").unwrap();
    gateway
        .process
        .wait_until("it tries again", |process| process.log().contains("reloaded the config"));
    gateway.call("responses", json!({ "model": "a-1" }), &[]).await;
    assert_eq!(heard.lock().unwrap()[0].0.headers["authorization"], "Bearer sk-later");
}

#[test]
fn a_new_token_neither_changes_a_callers_role_nor_breaks_the_file() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("q.toml"), caller("oncall", "default", "role = 'admin'")).unwrap();
    let failure = |words: &str| failure_of(quotapool().current_dir(&dir).args(words.split(' ')));
    assert!(failure("token oncall --role viewer --add-to q.toml").contains("has the role admin"));
    assert!(failure("token app --team *").contains("--role"));
}

#[test]
fn check_prints_the_limits_or_names_the_mistake() {
    let dir = tempfile::tempdir().unwrap();
    let check = |config: &str| {
        fs::write(dir.path().join("q.toml"), config).unwrap();
        let mut command = quotapool();
        command.current_dir(&dir).args(["check", "--config", "q.toml"]);
        command
    };
    let config = format!(
        "\u{feff}{}\r\n[teams.default.models.'gpt-*']\nprovider = 'openai'\n",
        requests(1234)
    ) + &caller("trial", "default", "limits = [{ tokens = 50_000_000, per = '24h' }]")
        + &upstream("gpt", "openai", "http://127.0.0.1:1", "key_env = 'UNSET'");
    let printed = output_of(&mut check(&config));
    for words in [
        "1,234 requests per 1m",
        "50,000,000 tokens per 1day",
        "headers state",
        "not found here",
        "q.toml is valid",
    ] {
        assert!(printed.contains(words), "{words} is not in {printed}");
    }
    assert!(failure_of(&mut check("[teams.default]\nwindw = '1s'")).contains("q.toml, line 2"));
    assert!(
        failure_of(&mut check(&upstream("gpt", "openai", "ftp://x", "")))
            .contains("upstreams.gpt.url")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_empty_or_cut_short_during_a_rewrite_is_not_applied() {
    let config = requests(10) + "\ntokens = 5000\n";
    let mut server = Server::start(&config, None);
    let path = server.process.dir.path().join("quotapool.toml");
    for length in [0, config.find("requests").unwrap(), config.find("tokens").unwrap()] {
        fs::write(&path, &config[..length]).unwrap();
        tokio::time::sleep(secs(2.5)).await;
        let pool = server.pool().await;
        assert_eq!((pool.request_limit, pool.token_limit), (10, 5000), "{length} bytes");
    }
    server.reload("# Nothing yet.\n", "has no settings");
    assert_eq!(server.pool().await.request_limit, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_running_calls_of_a_removed_model_still_settle() {
    let mut server = Server::start("[teams.default.models.old]\nrequests = 10", None);
    let client = server.client().await;
    let reserve = || client.reserve(Request::new("old", 100, 100));
    let (committed, cancelled) = (reserve().await.unwrap(), reserve().await.unwrap());
    server.reload(&requests(5), "reloaded the config");
    assert!(reserve().await.is_err());
    let id = committed.detach().unwrap();
    client.renew(&id).await.unwrap();
    let (usage, response) = (
        Usage { input_tokens: 70, output_tokens: 7 },
        ProviderResponse::new(200_u16, [("a", "b")]),
    );
    assert_eq!(client.settle(id, Some(usage), Some(response)).await.unwrap(), 77);
    cancelled.cancel().await.unwrap();
    assert_eq!(wait_for_usage(&client, "old", 1).await, [70, 0, 7]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_stays_cut_short_is_applied_even_after_a_mistake() {
    let mut server = Server::start(&(requests(10) + "\ntokens = 5000\n"), None);
    rewrite(&mut server.process, &(requests(10) + "\ntokns = 5000\n"), "stays in force");
    rewrite(&mut server.process, &requests(10), "reloaded the config");
    server.pool_when(|pool| pool.token_limit == 4_000_000).await;
}
