//! An object that is created with a held key belongs to its caller.

use std::{
    collections::HashMap,
    fs,
    sync::{Arc, Mutex},
};

use axum::{
    Json, Router,
    extract::{Query, State},
    routing::get,
};
use quotapool_mock::{RunningMock, Settings, Vendor};
use reqwest::{Method, Response};
use serde_json::{Value, json};

use crate::harness::*;

/// Ana and Ben are of one team, and Cy of another.
fn build_config(origin: &str, settings: &str) -> String {
    let teams =
        ["default", "other"].map(|team| format!("[teams.{team}.models.'gpt*']\nrequests = 500\n"));
    let callers = [("ana", "default"), ("ben", "default"), ("cy", "other")]
        .map(|(name, team)| caller(name, team, ""));
    let paths =
        "allow_paths = ['files', 'batches', 'conversations', 'threads', 'messages/batches']";
    let key = if settings.contains("key_file") { "" } else { "key_env = 'HELD_KEY'" };
    teams.concat()
        + &callers.concat()
        + &upstream("gpt", "openai", origin, &[paths, key, settings].join("\n"))
}

fn start_services(origin: &str, settings: &str) -> (Server, Gateway) {
    let config = build_config(origin, settings);
    let server = Server::start(&config, None);
    let gateway = Gateway::with_config(&server.url, &config, &[]);
    (server, gateway)
}

/// `target` is a method and a path. A scripted upstream answers with `reply`.
async fn send_request(
    gateway: &Gateway,
    caller: &str,
    target: &str,
    body: Value,
    reply: &Value,
) -> Response {
    let (method, path) = target.split_once(' ').unwrap();
    let request =
        http().request(method.parse::<Method>().unwrap(), format!("{}/{path}", gateway.url));
    let request = replying(reply)
        .iter()
        .fold(request, |request, (name, value)| request.header(*name, *value));
    let request = if body.is_null() { request } else { request.json(&body) };
    request.bearer_auth(token_of(caller)).header("x-test-duration-ms", 0).send().await.unwrap()
}

async fn create_object(gateway: &Gateway, caller: &str, path: &str, reply: Value) -> String {
    let response =
        send_request(gateway, caller, &format!("POST {path}"), json!({ "model": "gpt" }), &reply)
            .await;
    json_of(response).await["id"].as_str().unwrap().into()
}

async fn fetch_status(gateway: &Gateway, caller: &str, id: &str) -> u16 {
    send_request(gateway, caller, &format!("GET responses/{id}"), Value::Null, &json!({}))
        .await
        .status()
        .as_u16()
}

#[tokio::test(flavor = "multi_thread")]
async fn only_its_creator_can_use_an_id_in_a_path_or_a_body_through_any_gateway() {
    let (origin, heard) = puppet().await;
    let (_server, creator) = start_services(&origin, "");
    let id = create_object(&creator, "ana", "responses", json!({ "id": "obj_1" })).await;
    assert!(id.starts_with("obj_") && id != "obj_1");
    // They share only the config and the key.
    let (_server, gateway) = start_services(&origin, "");
    for (target, body) in [
        ("GET responses/ID", ""),
        ("GET responses/ID/input_items", ""),
        ("POST responses/ID/cancel", ""),
        ("DELETE responses/ID", ""),
        ("GET videos/ID/content", ""),
        ("GET files/ID/content", ""),
        ("POST batches/ID/cancel", ""),
        ("GET messages/batches/ID/results", ""),
        ("GET threads/ID/messages", ""),
        ("POST conversations/ID/items", r#"{"items":[]}"#),
        ("POST conversations", r#"{"items":[{"id":"ID","type":"item_reference"}]}"#),
        ("POST responses", r#"{"input":[{"id":"ID"}],"model":"gpt"}"#),
        ("POST messages/batches", r#"{"requests":[{"params":{"user_profile_id":"ID"}}]}"#),
        ("POST batches", r#"{"input_file_id":"ID"}"#),
        ("POST responses", r#"{"model":"gpt","previous_response_id":"ID"}"#),
        ("POST responses/input_tokens", r#"{"model":"gpt","previous_response_id":"ID"}"#),
        ("POST responses", r#"{"conversation":{"id":"ID"},"model":"gpt"}"#),
        ("POST responses", r#"{"model":"gpt","tools":[{"vector_store_ids":["ID"]}]}"#),
        (
            "POST chat/completions",
            r#"{"messages":[{"content":[{"file":{"file_id":"ID"}}]}],"model":"gpt"}"#,
        ),
        ("POST messages", r#"{"model":"gpt","thread":{"previous_message_id":"ID"}}"#),
        ("POST messages", r#"{"container":"ID","model":"gpt"}"#),
    ] {
        for (caller, used_id, expected) in
            [("ben", &*id, 404), ("cy", &id, 404), ("ben", "obj_1", 404), ("ana", &id, 200)]
        {
            heard.lock().unwrap().clear();
            let json = serde_json::from_str(&body.replace("ID", used_id)).unwrap_or_default();
            let response =
                send_request(&gateway, caller, &target.replace("ID", used_id), json, &json!({}))
                    .await;
            assert_eq!(response.status(), expected, "{caller} {used_id} {target} {body}");
            let sent = heard.lock().unwrap().pop().map(|(head, body)| {
                format!(
                    "{} {} {}",
                    head.method,
                    &head.uri.path()[4..],
                    String::from_utf8_lossy(&body)
                )
            });
            assert_eq!(
                sent,
                (expected == 200).then(|| format!("{target} {body}").replace("ID", "obj_1"))
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_chains_and_background_jobs_work_on_encrypted_ids() {
    let mock = RunningMock::start(Settings::of(Vendor::OpenAi, &["gpt"])).await.unwrap();
    let (server, gateway) = start_services(&mock.url(), "");
    let create_response =
        async |body| send_request(&gateway, "ana", "POST responses", body, &Value::Null).await;
    let stream = create_response(json!({ "model": "gpt", "input": "Hello", "stream": true }))
        .await
        .text()
        .await
        .unwrap();
    let events = stream
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let ids = Vec::from_iter(
        events.filter_map(|event| Some(event["response"]["id"].as_str()?.to_owned())),
    );
    assert!(
        ids.len() > 1 && ids.iter().all(|id| *id == ids[0]) && !stream.contains("resp_1"),
        "{stream}"
    );
    let job = create_response(
        json!({ "model": "gpt", "previous_response_id": ids[0], "background": true, "store": false }),
    )
    .await;
    assert_eq!(job.status(), 200);
    let client =
        quotapool_client::Client::builder(&server.url).token(token_of("ana")).build().unwrap();
    let [input, _, output] = wait_for_usage(&client, "gpt", 2).await;
    assert_eq!(input + output, mock.statement().models["gpt"].tokens);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_callers_own_data_and_unstored_replies_pass_unchanged() {
    let (origin, heard) = puppet().await;
    let (_server, gateway) = start_services(&origin, "");
    let data = json!({ "file_id": "report.pdf", "thread_id": "t1", "id": "resp_1" });
    let content = json!([{ "type": "tool_use", "id": "toolu_1", "input": data }]);
    let body = json!({ "model": "gpt", "store": false, "client_metadata": data, "messages": [{ "content": content }] });
    let reply = json!({ "id": "msg_1", "content": content, "metadata": data });
    for target in ["POST messages", "POST chat/completions", "POST responses"] {
        assert_eq!(
            json_of(send_request(&gateway, "ana", target, body.clone(), &reply).await).await,
            reply
        );
        assert_eq!(heard.lock().unwrap().pop().unwrap().1, body.to_string());
    }
    let id = create_object(&gateway, "ana", "files", json!({ "id": "file-1" })).await;
    let download =
        send_request(&gateway, "ana", &format!("GET files/{id}/content"), Value::Null, &data).await;
    assert_eq!(json_of(download).await, data, "an uploaded file must not get an ID encrypted");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_ids_in_a_form_and_in_a_batchs_input_file_are_checked() {
    let (origin, heard) = puppet().await;
    let (_server, gateway) = start_services(&origin, "");
    let id = create_object(&gateway, "ana", "files", json!({ "id": "file-1" })).await;
    let post_form = async |caller: &str, path: &str, name: &str, value: &str| {
        let form = format!(
            "--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n--b--\r\n"
        );
        let request = http().post(format!("{}/{path}", gateway.url)).bearer_auth(token_of(caller));
        heard.lock().unwrap().clear();
        request
            .header("content-type", "multipart/form-data; boundary=b")
            .body(form)
            .send()
            .await
            .unwrap();
        let sent = heard.lock().unwrap().pop()?.1;
        Some(String::from_utf8_lossy(&sent).lines().nth(3)?.trim_end().to_owned())
    };
    assert_eq!(
        post_form("ana", "videos", "input_reference[file_id]", &id).await.unwrap(),
        "file-1"
    );
    assert_eq!(post_form("ben", "videos", "input_reference[file_id]", &id).await, None);
    let data_line = json!({ "custom_id": "1", "conversation": "Hello" }).to_string();
    assert_eq!(post_form("ana", "files", "file", &data_line).await.unwrap(), data_line);
    let build_line = |id: &str| {
        json!({ "custom_id": "1", "method": "POST", "url": "/v1/responses", "body": { "input": [{ "file_id": id }] } }).to_string()
    };
    for (caller, used_id, expected) in
        [("ana", &*id, "file-1"), ("ben", &id, ""), ("ben", "file-1", "")]
    {
        assert_eq!(
            post_form(caller, "files", "file", &build_line(used_id)).await.unwrap(),
            build_line(expected)
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_batchs_results_are_fetched_through_the_gateway() {
    let (origin, _heard) = puppet().await;
    let reply = json!({ "id": "batch_1", "results_url": format!("{origin}/v1/messages/batches/batch_1/results") });
    for settings in ["", "share_objects = 'all'"] {
        let (_server, gateway) = start_services(&origin, settings);
        let batch = json_of(
            send_request(&gateway, "ana", "POST messages/batches", json!({}), &reply).await,
        )
        .await;
        assert_eq!(
            batch["results_url"],
            format!("/v1/messages/batches/{}/results", batch["id"].as_str().unwrap())
        );
    }
}

/// Creates files, and lists them three to a page.
async fn start_file_store() -> String {
    type Files = State<Arc<Mutex<Vec<Value>>>>;
    let create_file = async |State(files): Files| {
        let mut files = files.lock().unwrap();
        let file = json!({ "id": format!("file-{}", files.len()) });
        files.push(file.clone());
        Json(file)
    };
    let list_files = async |State(files): Files, Query(query): Query<HashMap<String, String>>| {
        let files = files.lock().unwrap();
        let start =
            query.get("after").map_or(0, |id| id["file-".len()..].parse::<usize>().unwrap() + 1);
        let page = &files[start..files.len().min(start + 3)];
        Json(
            json!({ "data": page, "last_id": page.last().map(|file| &file["id"]), "has_more": start + 3 < files.len() }),
        )
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let origin = format!("http://{}", listener.local_addr().unwrap());
    let router = Router::new()
        .route("/v1/files", get(list_files).post(create_file))
        .with_state(Arc::default());
    tokio::spawn(axum::serve(listener, router).into_future());
    origin
}

#[tokio::test(flavor = "multi_thread")]
async fn a_list_shows_all_of_ones_own_objects_and_no_other_after_a_restart() {
    let (config, mut redis) = (build_config(&start_file_store().await, ""), RedisServer::start());
    let start_pair = |redis: &RedisServer| {
        let server = Server::start(&config, Some(&redis.url()));
        (Gateway::with_config(&server.url, &config, &[]), server)
    };
    let (mut expected, (gateway, server)) =
        (HashMap::from([("cy", Vec::new())]), start_pair(&redis));
    for caller in [&["ben"; 7][..], &["ana", "ben", "ana"], &["ben"; 6], &["ana", "ben"]].concat() {
        expected
            .entry(caller)
            .or_default()
            .push(create_object(&gateway, caller, "files", Value::Null).await);
    }
    drop((gateway, server));
    let (gateway, _server) = start_pair(&redis);
    for (caller, expected_ids) in expected {
        let output = output_of(
            crate::sdk::python(&gateway.url).env("OPENAI_API_KEY", token_of(caller)).args([
                "-c",
                "import openai\nfor file in openai.OpenAI().files.list(): print(file.id)",
            ]),
        );
        assert_eq!(Vec::from_iter(output.lines()), expected_ids, "{caller}");
    }
    redis.process.kill();
    assert_eq!(
        send_request(&gateway, "ana", "GET files", Value::Null, &Value::Null).await.status(),
        503
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_operator_can_share_objects_and_open_older_ones() {
    let (origin, _heard) = puppet().await;
    for (settings, expected_for_new, expected_for_old) in [
        ("share_objects = 'team'", [200, 200, 404], 404),
        ("share_objects = 'all'", [200, 200, 200], 200),
        ("allow_ids = ['*']", [200, 404, 404], 200),
        ("allow_ids = ['resp_other']", [200, 404, 404], 404),
    ] {
        let (_server, gateway) = start_services(&origin, settings);
        let id = create_object(&gateway, "ana", "responses", json!({ "id": "resp_1" })).await;
        for (caller, expected) in ["ana", "ben", "cy"].into_iter().zip(expected_for_new) {
            assert_eq!(fetch_status(&gateway, caller, &id).await, expected, "{settings} {caller}");
        }
        assert_eq!(fetch_status(&gateway, "cy", "resp_old").await, expected_for_old, "{settings}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn ids_outlast_a_rotation_of_the_key() {
    let (origin, _heard) = puppet().await;
    let (_server, gateway) = start_services(&origin, "key_file = 'key'");
    let id = create_object(&gateway, "ana", "responses", json!({ "id": "resp_1" })).await;
    fs::write(gateway.process.dir.path().join("key"), "sk-next").unwrap();
    wait_until("the new key is in use", async || {
        assert_eq!(fetch_status(&gateway, "ana", &id).await, 200);
        gateway.process.log().contains("took up a new key").then_some(())
    })
    .await;
    let (_server, restarted) = start_services(&origin, "key_env = 'HELD_KEY'\nid_key_file = 'key'");
    assert_eq!(fetch_status(&restarted, "ana", &id).await, 200);
}
