//! Tokens, TLS, and who may reach a port.

use std::fs;

use quotapool_client::{
    Certificate, Client, ClientTlsConfig, Code, Error, Identity, Priority, Request, Usage,
};
use quotapool_mock::{RunningMock, Settings};
use serde_json::json;

use crate::harness::*;

fn config() -> String {
    let callers = [
        ("checkout", "shop", "max_priority = 'high'"),
        ("batch", "shop", ""),
        ("rival", "lab", ""),
    ];
    callers.map(|(name, team, extra)| caller(name, team, extra)).concat()
        + "[teams.shop]\n[teams.lab]"
}

async fn connect_as(server: &Server, caller: &str) -> Result<Client, Error> {
    Client::builder(&server.url).token(token_of(caller)).connect().await
}

#[track_caller]
fn code<T>(result: Result<T, Error>) -> Code {
    match result {
        Ok(_) => Code::Ok,
        Err(Error::Rejected { code, .. }) => code,
        Err(other) => panic!("{other}"),
    }
}

fn small() -> Request {
    Request::new(WONDER, 100, 10)
}

#[tokio::test]
async fn the_token_decides_team_name_and_priority_and_guards_reservations() {
    let server = Server::start(&config(), None);
    assert_eq!(code(Client::connect(&server.url).await), Code::Unauthenticated);
    assert_eq!(code(connect_as(&server, "nobody").await), Code::Unauthenticated);
    assert_eq!(
        server.stub().await.reserve(ask(200)).await.unwrap_err().code(),
        Code::Unauthenticated
    );
    let checkout = connect_as(&server, "checkout").await.unwrap();
    let batch = connect_as(&server, "batch").await.unwrap();
    let rival = connect_as(&server, "rival").await.unwrap();

    assert_eq!(code(batch.reserve(small().priority(Priority::High)).await), Code::PermissionDenied);
    assert_eq!(code(rival.reserve(small().team("shop")).await), Code::PermissionDenied);
    let held = checkout.reserve(small().priority(Priority::High).caller("batch")).await.unwrap();
    for other in [&batch, &rival] {
        assert_eq!(
            code(other.settle(held.id().unwrap().into(), None, None).await),
            Code::PermissionDenied
        );
        assert_eq!(code(other.renew(held.id().unwrap()).await), Code::PermissionDenied);
    }
    assert_eq!(code(rival.status("shop").await), Code::PermissionDenied);
    assert!(rival.status("").await.unwrap().pools.iter().all(|pool| pool.team == "lab"));
    let seen = batch.status("").await.unwrap().pools.into_iter().flat_map(|pool| pool.callers);
    assert_eq!(Vec::from_iter(seen.map(|caller| caller.caller)), ["checkout"]);
}

#[tokio::test]
async fn sighup_admits_a_new_token_revokes_an_old_one_and_survives_a_bad_file() {
    let mut server = Server::start(&caller("old", "default", ""), None);
    let old = connect_as(&server, "old").await.unwrap();
    let made = quotapool().args(["token", "new \"one\""]).output().unwrap();
    let token =
        String::from_utf8(made.stderr).unwrap().split_whitespace().last().unwrap().to_owned();
    let lines = String::from_utf8(made.stdout).unwrap();
    assert!(!lines.contains(&token));

    server
        .reload("[teams.default]\nwindw = 1", "old config stays in force: quotapool.toml, line 2");
    server.reload("[teams.default]", "turning authentication off takes a restart");
    drop(old.reserve(small()).await.unwrap());
    server.reload(
        &format!("[teams.default]\npresets = false\nmodels.'{WONDER}'.requests = 7{lines}"),
        "reloaded",
    );
    assert_eq!(code(old.reserve(small()).await), Code::Unauthenticated);
    let new = Client::builder(&server.url).token(token).connect().await.unwrap();
    let pool = new.status("").await.unwrap().pools.remove(0);
    assert_eq!((pool.request_limit, pool.requests_used), (7, 1));
}

#[tokio::test]
async fn a_token_is_rotated_with_both_in_force_and_the_old_one_still_settles_its_calls() {
    let before =
        format!("# Keep this.\n{}", caller("checkout", "default", "weight = 2 # And this."));
    let mut server = Server::start(&before, None);
    let old = connect_as(&server, "checkout").await.unwrap();
    let path = server.process.dir.path().join("quotapool.toml");
    let made = output_of(quotapool().args(["token", "checkout", "--json", "--add-to"]).arg(&path));
    let (made, both): (serde_json::Value, _) =
        (made.parse().unwrap(), fs::read_to_string(&path).unwrap());
    assert!(both.contains("# Keep this.") && both.contains("# And this."), "{both}");
    server.reload(&both, "reloaded");
    let new = Client::builder(&server.url)
        .token(made["token"].as_str().unwrap())
        .connect()
        .await
        .unwrap();
    let running = old.reserve(small()).await.unwrap();

    let only_new = format!("[callers.checkout]\ntoken_sha256 = [{}]", made["token_sha256"]);
    server.reload(&only_new, "reloaded");
    wait_until("it is refused", async || old.status("").await.is_err().then_some(())).await;
    assert_eq!(code(old.reserve(small()).await), Code::Unauthenticated);
    assert_eq!(running.commit(Usage { input_tokens: 70, output_tokens: 7 }).await.unwrap(), 77);
    assert_eq!(
        new.status("").await.unwrap().pools.iter().map(|pool| pool.tokens_used).sum::<u64>(),
        77
    );
}

#[tokio::test]
async fn removing_a_caller_refuses_its_waiters_at_once_and_its_running_calls_still_settle() {
    let staying = one_request("1h") + "\n" + &caller("staying", "default", "");
    let mut server = Server::start(&(staying.clone() + &caller("leaving", "default", "")), None);
    let (leaving, other) = (
        connect_as(&server, "leaving").await.unwrap(),
        connect_as(&server, "staying").await.unwrap(),
    );
    let running = leaving.reserve(small()).await.unwrap();
    let wait = |client: Client| tokio::spawn(async move { client.reserve(small()).await });
    let (refused, kept) =
        (Vec::from_iter((0..15).map(|_| wait(leaving.clone()))), wait(other.clone()));
    let waiters = async || {
        other.status("").await.unwrap().pools.iter().map(|pool| pool.waiters()).sum::<u64>()
    };
    wait_until("they wait", async || (waiters().await == 16).then_some(())).await;
    server.reload(&staying, "reloaded");
    for waiter in refused {
        assert_eq!(code(waiter.await.unwrap()), Code::Unauthenticated);
    }
    running.cancel().await.unwrap();
    drop(kept.await.unwrap().unwrap());
}

#[tokio::test]
async fn the_gateway_wants_a_token_on_every_path() {
    let (mock, server, gateway) = stack(&config()).await;
    for token in [None, Some("wrong")] {
        let headers = Vec::from_iter(token.map(|token| ("x-quotapool-token", token)));
        for path in ["responses", "embeddings"] {
            let response = gateway.call(path, json!({ "model": WONDER }), &headers).await;
            assert!(
                response.status() == 401
                    && response.headers()["x-quotapool-error"] == "invalid_token"
            );
        }
    }
    let token = token_of("batch");
    let call = async |priority| {
        let headers = [("x-quotapool-token", &*token), ("x-quotapool-priority", priority)];
        gateway.call("responses", json!({ "model": WONDER }), &headers).await.status()
    };
    assert!(call("high").await == 403 && call("low").await == 200);
    let sidecar = Gateway::start(&server.url, &mock.url(), &["--token", &token]);
    assert_eq!(sidecar.get("models").await.status(), 200);
}

#[tokio::test]
async fn the_dashboard_and_metrics_want_a_token_and_show_only_its_team() {
    let server = Server::start(&config(), None);
    let get = |path| http().get(format!("{}{path}", server.web()));
    for path in ["/", "/metrics"] {
        assert_eq!(get(path).bearer_auth("wrong").send().await.unwrap().status(), 401);
        for request in [
            get(path).bearer_auth(token_of("batch")),
            get(path).basic_auth("", Some(token_of("batch"))),
        ] {
            let text = request.send().await.unwrap().text().await.unwrap();
            assert!(
                text.contains("shop") && !text.contains("\"lab\"") && !text.contains(">lab<"),
                "{text}"
            );
        }
    }
    assert_eq!(get("/readyz").send().await.unwrap().status(), 200);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateway_that_anyone_could_use_does_not_listen_beyond_loopback() {
    let (open, guarded) = (Server::start("", None), Server::start(&config(), None));
    for arguments in [&[&*open.url][..], &[&guarded.url, "--token", &token_of("batch")]] {
        let mut command = quotapool();
        let message = failure_of(
            command.args(["gateway", "--listen", "0.0.0.0:0", "--coordinator"]).args(arguments),
        );
        assert!(message.contains("--allow-unauthenticated"), "{message}");
    }
}

#[tokio::test]
async fn a_web_page_can_neither_drive_nor_read_a_loopback_server() {
    let (mock, server, gateway) = stack("").await;
    for header in [
        ("origin", "https://page.test"),
        ("origin", "null"),
        ("sec-fetch-site", "cross-site"),
        ("host", "rebound.test"),
    ] {
        assert_eq!(
            gateway.call("responses", json!({ "model": WONDER }), &[header]).await.status(),
            403
        );
    }
    assert_eq!(mock.statement().models[WONDER].accepted, 0);
    let rebound = http().get(server.web()).header("host", "rebound.test").send().await.unwrap();
    assert_eq!(rebound.status(), 403);
    let mut request = tonic::Request::new(ask(200));
    request.metadata_mut().insert("origin", "https://page.test".parse().unwrap());
    assert_eq!(
        server.stub().await.reserve(request).await.unwrap_err().code(),
        Code::PermissionDenied
    );
}

#[tokio::test]
async fn tls_covers_every_port_and_can_require_client_certificates() {
    let pki = Pki::new();
    let [ca, cert, key] = pki.paths();
    let [ca_pem, cert_pem, key_pem] = pki.paths().map(|path| fs::read(path).unwrap());
    let tls = ["--tls-cert", &cert, "--tls-key", &key, "--tls-client-ca", &ca];
    let server = Server::start_on(free_port(), "", &tls);
    let url = server.url.replace("http", "https");
    let trusting = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&ca_pem));
    assert!(Client::connect(&server.url).await.is_err() && Client::connect(&url).await.is_err());
    assert!(Client::builder(&url).tls(trusting.clone()).connect().await.is_err());
    let known = trusting.identity(Identity::from_pem(&cert_pem, &key_pem));
    Client::builder(&url).tls(known).connect().await.unwrap();

    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let dial = ["--coordinator-ca", &ca, "--client-cert", &cert, "--client-key", &key];
    let gateway = Gateway::start(&url, &mock.url(), &[tls, dial].concat());
    let trusting =
        || http_builder().tls_certs_only([reqwest::Certificate::from_pem(&ca_pem).unwrap()]);
    let models = format!("{}/models", gateway.url.replace("http", "https"));
    assert!(trusting().build().unwrap().get(&models).send().await.is_err());
    let known =
        trusting().identity(reqwest::Identity::from_pem(&[cert_pem, key_pem].concat()).unwrap());
    assert_eq!(known.build().unwrap().get(&models).send().await.unwrap().status(), 200);
}

#[tokio::test]
async fn redis_is_used_over_tls_as_an_acl_user_with_only_the_documented_rights() {
    let (pki, tls_port) = (Pki::new(), free_port());
    let [ca, cert, key] = pki.paths();
    let docs = include_str!("../../docs/deployment.md");
    let rights = docs
        .lines()
        .find_map(|line| line.strip_prefix("ACL SETUSER quotapool on >PASSWORD"))
        .unwrap();
    let config = format!(
        "tls-port {tls_port}\ntls-cert-file {cert}\ntls-key-file {key}\ntls-auth-clients no\nuser quotapool on >p@ss {rights}"
    );
    let redis = RedisServer::start_on(free_port(), &config, &[]);
    let mut command = quotapool();
    command
        .env("SSL_CERT_FILE", ca)
        .env("QUOTAPOOL_REDIS", format!("rediss://quotapool:p%40ss@127.0.0.1:{tls_port}"));
    let config = format!("[teams.default]\nwindow = '1s'\nmodels.'{WONDER}'.requests = 1");
    let server = Server::launch(command, free_port(), &config, &[]);
    let mock = RunningMock::start(Settings::default()).await.unwrap();
    let gateway = Gateway::start(&server.url, &mock.url(), &[]);
    for previous in [None, Some("resp_1"), Some("resp_2")] {
        let body = json!({ "model": WONDER, "previous_response_id": previous });
        assert_eq!(gateway.call("responses", body, &[]).await.status(), 200);
    }
    let denied = format!("{:?}", redis.run::<redis::Value>("ACL LOG"));
    assert!(!denied.contains("reason") && !server.process.log().contains("out of use"), "{denied}");
}
