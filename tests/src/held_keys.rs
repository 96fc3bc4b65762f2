//! A gateway that holds a provider's key: who may borrow it, for what, and where secrets never go.

use std::fs;

use quotapool_client::Client;
use quotapool_config::Config;
use quotapool_mock::{RunningMock, Settings, Vendor};
use quotapool_proto::ThrottleRequest;
use reqwest::Method;
use serde_json::json;

use crate::harness::*;

const AS_APP: (&str, &str) = ("authorization", "Bearer token-of-app");

fn config(origin: &str, settings: &str) -> String {
    ANY_MODEL.to_owned()
        + &caller("app", "default", "")
        + &upstream("gpt", "openai", origin, settings)
}

async fn holding(settings: &str) -> (Heard, Server, Gateway) {
    let (origin, heard) = puppet().await;
    let config = config(&origin, settings);
    let server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &[]);
    (heard, server, gateway)
}

async fn status_of(gateway: &Gateway, headers: &[(&str, &str)]) -> u16 {
    gateway.call("responses", json!({ "model": "gpt-5" }), headers).await.status().as_u16()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_in_any_key_header_borrows_the_key_and_never_goes_upstream() {
    let (heard, _server, gateway) = holding("key_env = 'HELD_KEY'").await;
    let token = token_of("app");
    for headers in [
        &[AS_APP][..],
        &[("x-api-key", &token), ("openai-organization", "org-mine")],
        &[("api-key", &token), ("authorization", "Bearer sk-mine")],
        &[("x-quotapool-token", &token), ("authorization", "Bearer sk-mine")],
    ] {
        let path = format!("responses?api-key={token}&keep=a%20b");
        assert_eq!(gateway.call(&path, json!({ "model": "gpt-5" }), headers).await.status(), 200);
        let (head, _) = heard.lock().unwrap().pop().unwrap();
        assert_eq!(head.headers["authorization"], format!("Bearer {HELD_KEY}"));
        assert_eq!(head.uri, "/v1/responses?keep=a%20b");
        assert!(
            ![&*token, "mine"].iter().any(|word| format!("{head:?}").contains(word)),
            "{head:?}"
        );
    }
    for headers in [&[][..], &[("authorization", "Bearer sk-mine")], &[("x-api-key", "qp_revoked")]]
    {
        assert_eq!(status_of(&gateway, headers).await, 401);
    }
    assert!(heard.lock().unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_is_kept_from_an_upstream_that_takes_callers_own_keys_too() {
    let (heard, _server, gateway) = holding("").await;
    assert_eq!(status_of(&gateway, &[AS_APP]).await, 200);
    assert_eq!(status_of(&gateway, &[AS_APP, ("x-api-key", "sk-mine")]).await, 200);
    let heard = heard.lock().unwrap();
    assert!(heard.iter().all(|(head, _)| !format!("{head:?}").contains("token-of")));
    assert_eq!(heard[1].0.headers["x-api-key"], "sk-mine");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_the_provider_quotes_reaches_no_caller_and_no_log() {
    let (_heard, server, gateway) = holding("key_env = 'HELD_KEY'").await;
    let quoting =
        replying(&json!({ "error": { "message": format!("{HELD_KEY} has insufficient_quota") } }));
    for status in ["400", "401", "429", "500"] {
        let headers =
            [&quoting[..], &[AS_APP, ("x-status", status), ("x-echo-x-key", HELD_KEY)]].concat();
        let response = gateway.call("responses", json!({ "model": "gpt-5" }), &headers).await;
        assert_eq!(response.status().as_str(), status);
        let seen = format!("{:?}", response.headers().clone()) + &response.text().await.unwrap();
        assert!(
            !seen.contains(HELD_KEY)
                && (seen.contains("[key] has") || seen.contains("upstream_refused_key")),
            "{seen}"
        );
    }
    assert!(!(gateway.process.log() + &server.process.log()).contains(HELD_KEY));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_key_is_lent_for_model_calls_their_follow_ups_and_the_paths_that_are_named() {
    let (heard, _server, gateway) =
        holding("key_env = 'HELD_KEY'\nallow_paths = ['/v1/files']\nshare_objects = 'all'").await;
    for (method, path, status) in [
        ("GET", "models", 200),
        ("GET", "responses/resp_1", 200),
        ("POST", "responses/resp_1/cancel", 200),
        ("POST", "messages/count_tokens", 200),
        ("POST", "embeddings", 200),
        ("POST", "files", 200),
        ("GET", "files/f1/content", 200),
        ("POST", "deployments/files/messages", 404),
        ("POST", "deployments/gpt-5/responses/input_tokens", 404),
        ("POST", "batches", 403),
        ("POST", "messages/batches", 403),
        ("POST", "fine_tuning/jobs", 403),
        ("POST", "fine_tuning/responses", 403),
        ("POST", "realtime/client_secrets", 403),
        ("POST", "organization/admin_api_keys", 403),
        ("GET", "chat/completions", 403),
        ("DELETE", "models/ft:gpt", 403),
        ("TRACE", "responses", 403),
        ("GET", "filesystem", 403),
        ("GET", "files/..%2Fbatches", 403),
        ("GET", "responses/..;", 403),
    ] {
        let request =
            http().request(method.parse::<Method>().unwrap(), format!("{}/{path}", gateway.url));
        let response = request
            .header(AS_APP.0, AS_APP.1)
            .json(&json!({ "model": "gpt-5" }))
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), status, "{method} {path}");
        assert_eq!(heard.lock().unwrap().pop().is_some(), status == 200, "{method} {path}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rotated_file_is_taken_up_and_a_missing_one_changes_nothing() {
    let settings =
        Settings { api_key: Some("sk-next".into()), ..Settings::of(Vendor::OpenAi, &["gpt-5"]) };
    let mock = RunningMock::start(settings).await.unwrap();
    let config = config(&mock.url(), "key_file = 'key'");
    let server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &[]);
    assert_eq!(status_of(&gateway, &[AS_APP]).await, 401);

    let file = gateway.process.dir.path().join("key");
    fs::write(&file, "sk-next\n").unwrap();
    wait_until("the new key serves", async || {
        (status_of(&gateway, &[AS_APP]).await == 200).then_some(())
    })
    .await;
    fs::remove_file(&file).unwrap();
    wait_until("the file is missed", async || {
        assert_eq!(status_of(&gateway, &[AS_APP]).await, 200);
        gateway.process.log().contains("the last key stays in use").then_some(())
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn with_no_coordinator_a_key_is_lent_only_to_a_token_that_was_checked() {
    let (origin, _heard) = puppet().await;
    let config = config(&origin, "key_env = 'HELD_KEY'");
    let mut server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &["--proceed-when-unavailable"]);
    assert_eq!(status_of(&gateway, &[AS_APP]).await, 200);
    server.process.kill();
    let statuses = tokio::join!(
        status_of(&gateway, &[AS_APP]),
        status_of(&gateway, &[("api-key", "qp_made_up")])
    );
    assert_eq!(statuses, (200, 503));
}

#[test]
fn a_gateway_does_not_start_without_its_key_or_where_anyone_could_borrow_it() {
    let (server, dir) = (Server::start("", None), tempfile::tempdir().unwrap());
    let failure = |settings, arguments: &[&str]| {
        let config = upstream("gpt", "openai", "http://127.0.0.1:9", settings);
        failure_of(gateway_command(&server.url, &config, dir.path()).args(arguments))
    };
    let message = failure("key_env = 'UNSET_KEY'", &[]);
    assert!(
        message.contains("line 5, `upstreams.gpt.key_env`: the variable UNSET_KEY is not set"),
        "{message}"
    );
    let message = failure("key_file = 'sk-pasted'", &[]);
    assert!(
        message.contains("line 5, `upstreams.gpt.key_file`: cannot read")
            && !message.contains("sk-pasted"),
        "{message}"
    );
    for saved in ["OPENAI_API_KEY=sk-pasted", "\"sk-pasted\"", "sk-pasted\nsk-old", "\n"] {
        fs::write(dir.path().join("saved"), saved).unwrap();
        let message = failure("key_file = 'saved'", &[]);
        assert!(
            message.contains("`upstreams.gpt.key_file`: the key") && !message.contains("sk-pasted"),
            "{message}"
        );
    }
    // No host has this address, so a gateway that passes its checks fails to bind.
    let open = ["--listen", "192.0.2.1:0", "--allow-unauthenticated"];
    assert!(failure("key_file = 'key'", &open).contains("--lend-keys-to-anyone"));
    assert!(
        failure("key_file = 'key'", &[&open[..], &["--lend-keys-to-anyone"]].concat())
            .contains("cannot listen")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_is_cut_out_of_streams_failed_200s_and_json_escapes() {
    let (_heard, _server, gateway) = holding("key_env = 'HELD_KEY'").await;
    let escaped = HELD_KEY.replace('-', "\\u002d");
    for key in [HELD_KEY, &escaped] {
        let error = format!(r#"{{"status":"failed","error":{{"message":"bad key {key}."}}}}"#);
        let stream = format!("data: {{\"delta\":\"hi\"}}\n\nevent: error\ndata: {error}\n\n");
        for (status, content_type, reply) in [
            ("200", "text/event-stream", &stream),
            ("200", "application/json", &error),
            ("500", "application/json", &error),
        ] {
            let encoded = hex::encode(reply);
            let headers = [
                AS_APP,
                ("x-status", status),
                ("x-type", content_type),
                ("x-reply", &encoded),
                ("x-chunk", "5"),
            ];
            let response = gateway.call("responses", json!({ "model": "gpt-5" }), &headers).await;
            assert_eq!(response.text().await.unwrap(), reply.replace(key, "[key]"));
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_upstreams_settings_choose_the_account_that_its_key_uses() {
    let (heard, _server, gateway) =
        holding("key_env = 'HELD_KEY'\nheaders = { anthropic-workspace-id = 'ours' }").await;
    let names = [
        "anthropic-workspace-id",
        "anthropic-user-profile-id",
        "openai-project",
        "chatgpt-account-id",
    ];
    let headers =
        [&names.map(|name| (name, "theirs"))[..], &[AS_APP, ("anthropic-beta", "kept")]].concat();
    assert_eq!(status_of(&gateway, &headers).await, 200);
    let (head, _) = heard.lock().unwrap().pop().unwrap();
    assert!(!format!("{head:?}").contains("theirs"), "{head:?}");
    assert_eq!(
        [&head.headers["anthropic-workspace-id"], &head.headers["anthropic-beta"]],
        ["ours", "kept"]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn whatever_runs_a_model_with_a_held_key_is_recorded_limited_and_throttled() {
    let (origin, heard) = puppet().await;
    let config = caller("app", "default", "limits = [{ requests = 7, per = '1h' }]")
        + &caller("stopped", "default", "")
        + &caller("admin", "default", "role = 'admin'")
        + &upstream(
            "gpt",
            "openai",
            &origin,
            "key_env = 'HELD_KEY'\nallow_paths = ['batches', 'asr']",
        );
    let server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &["--max-wait", "0s"]);
    let admin = Client::builder(&server.url).token(token_of("admin")).build().unwrap();
    let throttle = ThrottleRequest {
        caller: "stopped".into(),
        duration: secs(3600).try_into().ok(),
        ..Default::default()
    };
    admin.throttle(throttle).await.unwrap();

    let form = "--b\r\nContent-Disposition: form-data; name=\"prompt\"\r\n\r\nA cat\r\n--b--\r\n";
    let calls = [
        ("images/generations", r#"{"prompt":"A cat"}"#, "images/generations"),
        ("videos", form, "videos"),
        ("embeddings", r#"{"model":"gpt-embed","input":"hi"}"#, "gpt-embed"),
        ("audio/speech", r#"{"model":"gpt-voice"}"#, "gpt-voice"),
        ("moderations", r#"{"input":"hi"}"#, "moderations"),
        ("asr/transcribe", form, "asr/transcribe"),
        ("batches", "{}", "batches"),
    ];
    for (caller, expected_status) in [("stopped", 429), ("app", 200), ("app", 429)] {
        for (path, body, _) in calls {
            let content_type =
                if body == form { "multipart/form-data; boundary=b" } else { "application/json" };
            let request =
                http().post(format!("{}/{path}", gateway.url)).bearer_auth(token_of(caller));
            let response =
                request.header("content-type", content_type).body(body).send().await.unwrap();
            assert_eq!(response.status(), expected_status, "{caller} {path}");
            response.bytes().await.unwrap();
            let sent = heard.lock().unwrap().pop().map(|(_, body)| body);
            assert_eq!(sent.as_deref(), (expected_status == 200).then_some(body.as_bytes()));
        }
    }
    for (.., name) in calls {
        wait_for_usage(&admin, &format!("{name} (no pool)"), 1).await;
    }
}

#[test]
fn teams_on_one_held_key_must_each_write_their_own_amounts() {
    let parse_config = |teams: &str, key| {
        Config::parse(
            &(teams.to_owned() + &upstream("muse", "meta", "http://127.0.0.1:9", key)),
            "q.toml",
        )
    };
    let build_table = |team, amounts| format!("[teams.{team}.models.'{WONDER}']\n{amounts}\n");
    for teams in [
        "[teams.a]\n[teams.b]\n".to_owned(),
        build_table("a", "tokens = 1000") + "[teams.b]\n",
        build_table("a", "tokens = 1000") + &build_table("b", "protected_share = 0.1"),
        "[teams.a]\npresets = false\nmodels.'muse*' = {}\n[teams.b]\npresets = false\nmodels.'*' = {}\n".to_owned(),
    ] {
        let message = parse_config(&teams, "key_env = 'HELD_KEY'").unwrap_err().to_string();
        assert!(message.starts_with("q.toml, line ") && message.contains("A team is one provider account"), "{message}");
        parse_config(&teams, "").unwrap();
    }
    let teams = build_table("a", "tokens = 3_000_000") + &build_table("b", "tokens = 1_000_000");
    let config = parse_config(&teams, "key_env = 'HELD_KEY'").unwrap();
    let amounts = [WONDER, SPARK]
        .map(|model| &config.teams["a"].models[model])
        .map(|pool| (pool.requests, pool.tokens));
    assert_eq!(amounts, [(Some(1500), Some(3_000_000)), (Some(1500), Some(2_000_000))]);
}
