//! Throttles, roles, limits on a caller, and what a held call is told.

use quotapool_admission::Name;
use quotapool_client::{Client, Code, Error, Request, Usage};
use quotapool_config::Config;
use quotapool_coordinator::ThrottleCommand;
use quotapool_proto::{Priority, ReserveRequest};
use serde_json::json;

use crate::harness::*;

fn throttle(rig: &mut Rig, share: f64, seconds: u32) {
    let (now, order) = (
        rig.now(),
        ThrottleCommand { caller: Name::new("runaway").unwrap(), share, duration: secs(seconds) },
    );
    let ticket = rig.cluster.issue_ticket(u64::MAX);
    rig.cluster.team(rig.at).set_throttle(now, order, ticket);
    rig.outcome(u64::MAX);
}

on_both_stores! {
    fn a_throttle_holds_one_caller_everywhere_at_once_and_its_larger_calls_wait_for_the_end(store) {
        let mut rig = Rig::new(store, "");
        throttle(&mut rig, 0.05, 300);
        rig.at(1).grant(ask(150_000).by("runaway"));
        assert_eq!(rig.reserve(ask(150_000).by("runaway")).denied().detail, "an admin has throttled the caller");
        let small = rig.begin(ask(150_000).by("runaway").waiting(600));
        let large = rig.begin(ask(900_000).by("runaway").on(SPARK).waiting(600));
        rig.grant(ask(900_000).by("another"));
        let late = rig.cluster.start(&Config::default());
        let denial = rig.at(late).reserve(ask(900_000).by("runaway")).denied();
        assert!(denial.detail.contains("larger than the caller's throttle") && retry_after(denial) > 299.0);
        rig.advance(400);
        assert!(rig.granted_at(small) < secs(100) && rig.granted_at(large).as_secs() == 300);
    }

    fn a_stopped_caller_goes_on_as_soon_as_it_is_cleared_at_any_coordinator(store) {
        let mut rig = Rig::new(store, "");
        throttle(&mut rig, 0.0, 3600);
        let waiter = rig.begin(ask(200).by("runaway").waiting(60));
        rig.advance(48);
        let caller = &rig.at(1).pool().callers[0];
        assert_eq!((caller.queue[0].oldest_wait_seconds.round(), &*caller.waiting_because), (48.0, "an admin has stopped the caller"));
        throttle(&mut rig, 0.0, 0);
        rig.advance(0.1);
        rig.granted_at(waiter);
    }

    fn a_wait_for_protected_room_a_ramp_or_the_pace_is_not_put_down_to_the_limit(store) {
        let mut rig = Rig::new(store, &format!("[teams.default.models.'{WONDER}']\nprotected_share = 0.6"));
        rig.grant(ask(1_000_000));
        let denial = rig.reserve(ReserveRequest { priority: Priority::Low.into(), ..ask(900_000) }).denied();
        assert_eq!(denial.detail, "the rest of the pool is protected for high priority");

        let id = rig.grant(ask(200).on(SPARK));
        rig.commit(answered(&id, 429, &[("retry-after", "2")]));
        (0..300).for_each(|_| _ = rig.begin(ask(50_000).on(SPARK).waiting(3000)));
        let mut reasons = Vec::from_iter((0..40).map(|_| {
            rig.advance(1);
            rig.pool_of(SPARK).waiting_because
        }));
        reasons.dedup();
        assert!(reasons[0].contains("paused") && reasons[1].contains("ramping up") && reasons[2].contains("paced"), "{reasons:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_an_admin_throttles_a_viewer_only_reads_and_a_throttle_outlasts_restarts() {
    let config = "[teams.a]\n[teams.b]\n".to_owned()
        + &caller("app", "a", "")
        + &caller("ops", "a", "role = 'admin'")
        + &caller("prometheus", "*", "role = 'viewer'");
    let (mut redis, (upstream, heard)) = (RedisServer::start(), puppet().await);
    let mut server = Server::start(&config, Some(&redis.url()));
    let run = |server: &Server, who: &str, line: &str| {
        let mut command = quotapool();
        command.args(line.split(' ')).args([
            "--coordinator",
            &server.url,
            "--token",
            &token_of(who),
        ]);
        command
    };
    for who in ["app", "prometheus"] {
        assert!(
            failure_of(&mut run(&server, who, "throttle app --share 0 --for 1h --team a"))
                .contains("admin")
        );
    }
    for (line, words) in [
        ("ap --share 0 --for 1h", "no caller"),
        ("app --share 0 --for 8d", "a week"),
        ("app --share 5 --for 1h", "0 to 1"),
        ("app --clear --team b", "belongs to team a"),
    ] {
        assert!(
            failure_of(&mut run(&server, "ops", &format!("throttle {line}"))).contains(words),
            "{line}"
        );
    }
    output_of(&mut run(&server, "ops", "throttle app --share 0.05 --for 30m"));
    assert!(server.process.log().contains("ops throttled app to a share of 0.05 for 30 min"));

    let viewer =
        Client::builder(&server.url).token(token_of("prometheus")).connect().await.unwrap();
    let refusal = viewer.reserve(Request::new(WONDER, 9, 9).team("a")).await.unwrap_err();
    assert!(matches!(refusal, Error::Rejected { code: Code::PermissionDenied, .. }));
    output_of(&mut run(&server, "prometheus", "usage --by team"));
    let gateway = Gateway::start(&server.url, &upstream, &[]);
    let get =
        async |url: String, who| http().get(url).bearer_auth(token_of(who)).send().await.unwrap();
    assert!(
        get(server.web() + "/metrics", "prometheus")
            .await
            .text()
            .await
            .unwrap()
            .contains("team=\"b\"")
    );
    for (who, status) in [("prometheus", 200), ("nobody", 401)] {
        assert_eq!(get(gateway.url.replace("/v1", "/metrics"), who).await.status(), status);
    }
    let as_viewer = [("x-quotapool-token", &*token_of("prometheus"))];
    assert!(
        gateway.call("files", json!({}), &as_viewer).await.status() == 403
            && heard.lock().unwrap().is_empty()
    );

    redis.process.terminate();
    redis.resume();
    server.process.wait_until("Redis is back", |process| {
        process.log().matches("Redis is back in use").count() == 2
    });
    server.process.terminate();
    let status =
        output_of(&mut run(&Server::start(&config, Some(&redis.url())), "prometheus", "status"));
    assert!(
        status.contains("app is throttled to 5% of each pool, for 30 min more")
            && status.contains("Team b"),
        "{status}"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_days_budget_says_which_limit_it_is_and_outlasts_a_redis_that_restarts_empty() {
    let config = "[teams.default]\nwindow = '1s'\n".to_owned()
        + &caller("lab", "default", "limits = [{ tokens = 1_000_000, per = '24h' }]");
    let mut redis = RedisServer::start();
    let mut servers = [(); 2].map(|()| Server::start(&config, Some(&redis.url())));
    let client = Client::builder(&servers[0].url).token(token_of("lab")).build().unwrap();
    let request = |input_tokens| Request::new(WONDER, input_tokens, 100).max_wait(secs(3));
    client
        .reserve(request(600_000))
        .await
        .unwrap()
        .commit(Usage { input_tokens: 600_000, output_tokens: 0 })
        .await
        .unwrap();
    // By then no journal has the call.
    tokio::time::sleep(secs(3.5)).await;
    redis.process.terminate();
    redis.resume();
    servers.iter_mut().for_each(|server| {
        server
            .process
            .wait_until("Redis is back", |process| process.log().contains("Redis is back in use"))
    });
    let message = client.reserve(request(500_000)).await.unwrap_err().to_string();
    assert!(
        message.ends_with("the caller's limit of 1000000 tokens in 24 h is reached; retry in 24 h"),
        "{message}"
    );
    drop(client.reserve(request(390_000)).await.unwrap());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_share_of_a_daily_limit_is_not_taken_for_the_limit_and_the_caller_is_asked_back_soon() {
    let config = caller("trial", "default", "limits = [{ tokens = 1_000_000, per = '24h' }]");
    let server = Server::start(&config, Some(&format!("redis://127.0.0.1:{}", free_port())));
    let client = Client::builder(&server.url).token(token_of("trial")).build().unwrap();
    let denial = client.reserve(Request::new(WONDER, 30_000, 100).max_wait(secs(0))).await;
    let Err(Error::Denied { detail, retry_after, .. }) = denial else { panic!("{denial:?}") };
    assert!(detail.contains("only a share") && retry_after <= secs(60), "{detail} {retry_after:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_gateways_metrics_outlast_its_coordinators_for_a_token_that_they_accepted() {
    let (_mock, mut server, gateway) = stack(&caller("prometheus", "*", "role = 'viewer'")).await;
    let scrape = async |caller| {
        let url = gateway.url.replace("/v1", "/metrics");
        // Prometheus gives up after 10 s.
        http()
            .get(url)
            .bearer_auth(token_of(caller))
            .timeout(secs(8))
            .send()
            .await
            .unwrap()
            .status()
    };
    assert_eq!(scrape("prometheus").await, 200);
    server.process.kill();
    tokio::time::sleep(secs(5)).await;
    assert_eq!([scrape("prometheus").await, scrape("stranger").await], [200, 503]);
}
