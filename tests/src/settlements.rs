//! No commit is lost while a coordinator is away, and no mistake lets a call pass unmetered.

use quotapool_client::{Client, Error, Request, Sent, Usage};
use quotapool_mock::{RunningMock, Settings, test_headers::DURATION_MS};
use serde_json::json;

use crate::harness::*;

const USAGE: Usage = Usage { input_tokens: 70, output_tokens: 7 };

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_outlasts_a_restart_that_is_longer_than_the_clients_timeout() {
    let redis = RedisServer::start();
    let mut server = Server::start("", Some(&redis.url()));
    let client = Client::builder(&server.url).unavailable_after(secs(0.3)).build().unwrap();
    let reservation = client.reserve(Request::new(WONDER, 5000, 100)).await.unwrap();
    server.process.kill();
    assert!(matches!(reservation.commit(USAGE).await, Err(Error::Unavailable(_))));
    assert_eq!(client.get_settlement_counts().get_pending(), 1);
    let _server = Server::start_on(server.port, "", &["--redis", &redis.url()]);
    assert_eq!(wait_for_usage(&client, WONDER, 1).await, [70, 0, 7]);
    client.check().await.unwrap();
    let counts = client.get_settlement_counts();
    assert_eq!([counts.get_pending(), counts.get_dropped()], [0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_retry_queue_is_bounded_and_counts_what_it_drops() {
    let client = Client::builder(&format!("127.0.0.1:{}", free_port()))
        .unavailable_after(secs(0.1))
        .build()
        .unwrap();
    (0..100_050).for_each(|_| drop(client.settle("id".into(), Some(USAGE), None)));
    let counts = client.get_settlement_counts();
    wait_until("the oldest are dropped", async || {
        ([counts.get_pending(), counts.get_dropped()] == [100_000, 50]).then_some(())
    })
    .await;
}

/// Returns a gateway that has a commit to deliver, and its coordinator, which has been killed.
async fn start_gateway_with_pending_commit(
    redis_url: Option<&str>,
    arguments: &[&str],
) -> (Server, Gateway) {
    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let mut server = Server::start("", redis_url);
    let gateway = Gateway::start(&server.url, &mock.url(), arguments);
    let call = tokio::spawn(
        gateway.post("responses", &json!({ "model": WONDER }), &[(DURATION_MS, "1500")]).send(),
    );
    wait_until("it is sent", async || {
        (mock.statement().models[WONDER].accepted == 1).then_some(())
    })
    .await;
    server.process.kill();
    call.await.unwrap().unwrap().bytes().await.unwrap();
    (server, gateway)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stopping_gateway_waits_for_a_coordinator_to_take_its_commits() {
    let redis = RedisServer::start();
    let (server, mut gateway) = start_gateway_with_pending_commit(Some(&redis.url()), &[]).await;
    gateway.process.signal("TERM");
    tokio::time::sleep(secs(3)).await;
    let server = Server::start_on(server.port, "", &["--redis", &redis.url()]);
    assert_eq!(wait_for_usage(&server.client().await, WONDER, 1).await[2], 64);
    assert!(gateway.process.wait_for_exit().success());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_reports_the_commits_that_it_loses() {
    let (_, mut gateway) = start_gateway_with_pending_commit(None, &["--drain", "1s"]).await;
    gateway.process.signal("TERM");
    assert!(!gateway.process.wait_for_exit().success());
    assert!(gateway.process.log().contains("the settlements of 1 calls"));

    // The embedded store has forgotten the reservation.
    let (server, gateway) = start_gateway_with_pending_commit(None, &[]).await;
    let _server = Server::start_on(server.port, "", &[]);
    gateway.wait_for_metric("quotapool_gateway_dropped_settlements_total 1").await;
    assert!(gateway.process.log().contains("settlements were dropped"));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mistyped_team_or_fallback_passes_no_embedding_unmetered() {
    let ((origin, heard), server) =
        (puppet().await, Server::start("[teams.default.models.embed]\nrequests = 10", None));
    for (arguments, headers, cause) in [
        (&["--team", "tpyo"][..], &[][..], "there is no team"),
        (&[], &[("x-quotapool-team", "tpyo")], "x-quotapool-team is unknown"),
        (&[], &[("x-quotapool-fallback-models", "tpyo")], "has no pool for the model"),
    ] {
        let gateway = Gateway::start(&server.url, &origin, arguments);
        let response = gateway.call("embeddings", json!({ "model": "embed" }), headers).await;
        assert_eq!(response.status(), 400);
        assert!(response.text().await.unwrap().contains(cause), "{cause}");
    }
    assert!(heard.lock().unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_takes_a_request_id_of_any_valid_length() {
    let server = Server::start("", None);
    let client = server.client().await;
    for (length, is_valid) in
        [(0, false), (1, true), (200, true), (255, true), (256, true), (257, false)]
    {
        // The second call finds the first one's reservation ended, and so needs a further suffix.
        for _ in 0..2 {
            let request = Request::new(WONDER, 1, 1).request_id("x".repeat(length));
            let result = client
                .call(request, async |_| Sent { result: (), usage: Some(USAGE), provider: None })
                .await;
            assert_eq!(result.is_ok(), is_valid, "{length}: {result:?}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_beyond_loopback_waits_for_a_coordinator_and_is_not_ready_until_it_needs_tokens()
{
    let (origin, heard) = puppet().await;
    let config = ANY_MODEL.to_owned() + &upstream("gpt", "openai", &origin, "key_env = 'HELD_KEY'");
    for callers in [caller("app", "default", ""), String::new()] {
        let (server_port, port, directory) =
            (free_port(), free_port(), tempfile::tempdir().unwrap());
        let mut command =
            gateway_command(&format!("127.0.0.1:{server_port}"), &config, directory.path());
        command.args(["--listen", &format!("0.0.0.0:{port}"), "--proceed-when-unavailable"]);
        let mut gateway = Gateway {
            process: Process::start(&mut command, directory, port),
            url: format!("http://127.0.0.1:{port}/v1"),
        };
        let probe = async |path| {
            http().get(format!("http://127.0.0.1:{port}/{path}")).send().await.unwrap().status()
        };
        let make_call = async || {
            gateway
                .call("responses", json!({ "model": "gpt" }), &[("x-api-key", "qp_made_up")])
                .await
                .status()
        };
        assert_eq!(
            [probe("healthz").await, probe("readyz").await, make_call().await],
            [200, 503, 503]
        );
        let _server = Server::start_on(server_port, &(config.clone() + &callers), &[]);
        if callers.is_empty() {
            assert!(!gateway.process.wait_for_exit().success());
            assert!(gateway.process.log().contains("refusing to lend"));
        } else {
            wait_until("it is ready", async || (probe("readyz").await == 200).then_some(())).await;
            assert_eq!(make_call().await, 401);
        }
    }
    assert!(heard.lock().unwrap().is_empty());
}
