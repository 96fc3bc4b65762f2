//! Following the advice of a message leads somewhere good, and usual environments just work.

use quotapool_config::Config;
use serde_json::json;

use crate::harness::*;

#[tokio::test]
async fn adding_the_table_that_a_404_asks_for_keeps_the_presets() {
    let team = "[teams.'r.and.d']\n";
    let (_, mut server, gateway) = puppet_stack(team).await;
    let call = async |model| gateway.call("responses", json!({ "model": model }), &[]).await;
    let error = json_of(call("new-1.0").await).await;
    let advice = error["error"]["message"].as_str().unwrap();
    let table = &advice[advice.find('[').unwrap()..=advice.find(']').unwrap()];
    server.reload(&format!("{team}{table}\nrequests = 5\ntokens = 50_000"), "reloaded");
    for model in ["new-1.0", WONDER] {
        assert_eq!(call(model).await.status(), 200);
    }
}

#[test]
fn a_table_amends_its_preset_unless_presets_are_off() {
    let models = |team: &str| {
        let text =
            format!("[teams.default]\n{team}\n[teams.default.models.'{WONDER}']\nrequests = 7");
        Config::parse(&text, "").unwrap().teams["default"].models.clone()
    };
    let (amended, alone) = (models(""), models("presets = false"));
    assert_eq!(
        (amended.len(), amended[WONDER].requests, amended[WONDER].tokens),
        (11, Some(7), Some(4_000_000))
    );
    assert_eq!((alone.len(), alone[WONDER].tokens), (1, None));
}

#[tokio::test]
async fn status_marks_the_limits_that_are_assumed() {
    let server = Server::start("[teams.default.models.'muse-image-2.0']\nrequests = 9", None);
    let pools = server.client().await.status("").await.unwrap().pools;
    let is_assumed = |line: &String| line.contains("are assumed");
    let assumed = pools.iter().filter(|pool| pool.learned.iter().any(is_assumed));
    assert_eq!(Vec::from_iter(assumed.map(|pool| &pool.model)), ["muse-ember-1.1"]);
}

#[tokio::test]
async fn an_empty_variable_counts_as_unset() {
    let blank = || {
        let mut command = quotapool();
        let names = "REDIS GATEWAY TLS_CERT TOKEN TEAM THREADS OTLP_ENDPOINT LOG_FORMAT DRAIN ALLOW_UNAUTHENTICATED";
        command.envs(names.split(' ').map(|name| (format!("QUOTAPOOL_{name}"), "")));
        command
    };
    let ((upstream, _), server) = (puppet().await, Server::launch(blank(), free_port(), "", &[]));
    let gateway = Gateway::launch(blank(), &server.url, &upstream, &[]);
    assert_eq!(gateway.call("responses", json!({ "model": WONDER }), &[]).await.status(), 200);
}

#[test]
fn a_redis_password_that_needs_encoding_says_so() {
    for scheme in ["redis", "redis+cluster"] {
        for password in ["hunter/2", "12#hunter", "12?hunter", "12/34"] {
            let url = format!("{scheme}://app:{password}@127.0.0.1:{}", free_port());
            let message =
                failure_of(quotapool().args(["serve", "--grpc", "127.0.0.1:0", "--redis", &url]));
            assert!(message.contains("percent-encode") && !message.contains("hunter"), "{message}");
        }
    }
}

#[tokio::test]
async fn kubernetes_names_are_served_unless_a_web_page_could_own_them() {
    let (mock, server, _) = stack("").await;
    let gateway = Gateway::start(&server.url, &mock.url(), &["--allow-host", "gateway.ai"]);
    let call =
        async |host| gateway.call("responses", json!({ "model": WONDER }), &[("host", host)]).await;
    for host in [
        "gateway.default:7413",
        "gateway.llm-infra",
        "gateway.llm.svc.cluster.local.:7413",
        "gateway.ai.",
    ] {
        assert_eq!(call(host).await.status(), 200, "{host}");
    }
    for (host, name) in [("gateway.prod:7413", "gateway.prod"), ("Page.COM.", "page.com")] {
        let refused = call(host).await;
        assert_eq!(refused.status(), 403);
        assert!(refused.text().await.unwrap().contains(&format!("--allow-host {name}\n")));
    }
}
