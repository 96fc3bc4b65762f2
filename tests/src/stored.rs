//! What is kept in Redis: its format, its lifetime, and whose settings hold.

use quotapool_client::{Error, Request, Usage};
use quotapool_proto::DenialReason;

use crate::harness::*;

#[tokio::test]
async fn a_newer_format_is_refused_clearly_and_left_untouched() {
    let redis = RedisServer::start();
    let mut server = Server::start("", Some(&redis.url()));
    server.process.terminate();
    let key = "quotapool:{default}:roster";
    redis.run::<()>(&format!(
        "EVAL redis.call('HSET',KEYS[1],'team',cmsgpack.pack({{format=4}})) 1 {key}"
    ));
    let before: Vec<u8> = redis.run(&format!("DUMP {key}"));
    let message =
        failure_of(quotapool().args(["serve", "--grpc", "127.0.0.1:0", "--redis", &redis.url()]));
    assert!(message.contains("newer format") && message.contains("upgrade"), "{message}");
    assert_eq!(redis.run::<Vec<u8>>(&format!("DUMP {key}")), before);
}

#[tokio::test]
async fn an_idle_teams_keys_go_away_by_themselves_but_for_its_history_and_estimates() {
    let redis = RedisServer::start();
    let mut server = Server::start("[teams.default]\nwindow = '1s'", Some(&redis.url()));
    let reservation = server.client().await.reserve(Request::new(WONDER, 9, 9)).await.unwrap();
    reservation.commit(Usage::default()).await.unwrap();
    let list_keys = || redis.run::<Vec<String>>("KEYS *");
    assert!(list_keys().iter().all(|key| redis.run::<i64>(&format!("PTTL {key}")) > 0));
    let has_only = |names: &[&str]| {
        let mut keys = list_keys();
        keys.sort();
        keys.into_iter()
            .eq(names.iter().map(|name| format!("quotapool:{{default}}:{name}")))
            .then_some(())
    };
    wait_until("the counters and records are gone", async || {
        has_only(&["history", "learned", "roster"])
    })
    .await;
    server.process.kill();
    wait_until("the registry is gone", async || has_only(&["history", "learned"])).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_redis_that_our_own_records_have_filled_is_cleared() {
    let redis = RedisServer::start();
    let config = format!("[teams.default]\nwindow = '2s'\nmodels.'{WONDER}'.requests = 100_000");
    let server = Server::start(&config, Some(&redis.url()));
    let client = server.client().await;
    let calls = (0..3000).map(async |_| {
        let reservation = client.reserve(Request::new(WONDER, 9, 9)).await.unwrap();
        reservation.commit(Usage { input_tokens: 9, output_tokens: 1 }).await.unwrap()
    });
    futures_util::future::join_all(calls).await;
    let records = || redis.run::<u64>("HLEN quotapool:{default}:reservation-records");
    redis.run::<()>("CONFIG SET maxmemory 1");
    assert!(records() > 0, "they were forgotten before the test began");
    wait_until("they are forgotten", async || (records() == 0).then_some(())).await;
}

#[tokio::test]
async fn what_was_learned_outlasts_the_coordinator_that_learned_it() {
    let redis = RedisServer::start();
    let mut server = Server::start("", Some(&redis.url()));
    let reservation = server.client().await.reserve(Request::new(WONDER, 9, 9)).await.unwrap();
    reservation.settle(None, answered("", 429, &[("retry-after", "150")]).provider).await.unwrap();
    server.process.terminate();
    let pool = Server::start("", Some(&redis.url())).pool().await;
    assert!(pool.paused_seconds > 20.0 && pool.grants_total == 1, "{pool:?}");
}

#[test]
fn an_error_midway_through_a_batch_writes_nothing() {
    let mut rig = rig("");
    let ids = [(); 2].map(|()| rig.grant(ask(1000)));
    rig.advance(20);
    let server = &rig.cluster.backend.clocked().server;
    let dump = |server: &RedisServer| {
        ["counters", "reservation-records", "settled"]
            .map(|key| server.run::<Option<Vec<u8>>>(&format!("DUMP quotapool:{{default}}:{key}")))
    };
    let before = dump(server);
    let commits = ids.map(|id| rig.cluster.validator.validate_commit(used(&id, 5, 5)).unwrap());
    let (now, team) = (rig.now(), rig.cluster.team(0));
    (0..).zip(commits).for_each(|(ticket, commit)| team.submit_request(now, commit, ticket));
    let mut call = team.poll_transmit(now).unwrap();
    // The last counter update lacks its last byte. By then the leases and the window have run out too.
    let arguments = call.arguments.iter().enumerate();
    call.arguments =
        arguments.map(|(index, bytes)| &bytes[..bytes.len() - usize::from(index == 2)]).collect();
    let store = rig.cluster.backend.clocked();
    assert!(store.run(&call, now + secs(100)).is_err());
    assert_eq!(dump(&store.server), before);
}

#[tokio::test]
async fn where_limits_differ_the_strictest_holds_everywhere_and_status_says_so() {
    let redis = RedisServer::start();
    let config = |requests, tokens| {
        format!(
            "[teams.default]\npresets = false\n[teams.default.models.'{WONDER}']\nrequests = {requests}\ntokens = {tokens}"
        )
    };
    let [first, mut second] = [config(10, 9000), config(20, 5000)]
        .map(|config| Server::start(&config, Some(&redis.url())));
    for server in [&first, &second, &first] {
        drop(server.client().await.reserve(Request::new(WONDER, 9, 9)).await.unwrap());
        let status = server.client().await.status("").await.unwrap();
        assert!(status.teams[0].settings_differ);
        assert_eq!((status.pools[0].request_limit, status.pools[0].token_limit), (10, 5000));
    }
    second.reload(&config(10, 9000), "reloaded");
    assert_eq!(first.pool_when(|pool| pool.token_limit == 9000).await.requests_used, 3);
    assert!(!first.client().await.status("").await.unwrap().teams[0].settings_differ);
}

#[tokio::test]
async fn in_an_outage_each_coordinator_grants_its_share_unless_told_to_refuse() {
    let mut redis = RedisServer::start();
    let config = "[teams.default]\n[teams.strict]\non_outage = 'refuse'";
    let servers = [(); 2].map(|()| Server::start(config, Some(&redis.url())));
    servers[0].pool().await;
    redis.process.kill();
    let mut stub = servers[0].stub().await;
    let mut granted = 0;
    for _ in 0..13 {
        let outcome = stub.reserve(ask(300_000)).await.unwrap().into_inner().outcome;
        granted += u32::from(matches!(
            outcome,
            Some(quotapool_proto::reserve_response::Outcome::Grant(_))
        ));
    }
    assert_eq!(granted, 6);
    let strict = quotapool_proto::ReserveRequest { team: "strict".into(), ..ask(200) };
    assert_eq!(stub.reserve(strict).await.unwrap_err().code(), tonic::Code::Unavailable);
    let _redis = RedisServer::start_on(redis.port, "", &[]);
    servers[1].pool_when(|pool| pool.in_flight == 6).await;
}

#[tokio::test]
async fn a_pause_lasts_into_an_outage() {
    let mut redis = RedisServer::start();
    let server = Server::start("", Some(&redis.url()));
    let client = server.client().await;
    let reservation = client.reserve(Request::new(WONDER, 9, 9)).await.unwrap();
    let throttled = answered("", 429, &[("retry-after", "150")]).provider;
    reservation.settle(None, throttled).await.unwrap();
    redis.process.kill();
    let refusal = client.reserve(Request::new(WONDER, 9, 9).max_wait(secs(9))).await.err().unwrap();
    assert!(
        matches!(refusal, Error::Denied { reason: DenialReason::ProviderPause, .. }),
        "{refusal}"
    );
}

#[tokio::test]
async fn a_reload_in_an_outage_takes_effect_and_turns_away_waiters_that_no_longer_fit() {
    let mut redis = RedisServer::start();
    let config =
        |tokens| format!("[teams.default.models.'{WONDER}']\nrequests = 1\ntokens = {tokens}\n");
    let mut server = Server::start(&config(10_000), Some(&redis.url()));
    redis.process.kill();
    let client = server.client().await;
    drop(client.reserve(Request::new(WONDER, 9, 9)).await.unwrap());
    let waiter = client.clone();
    let waiter = tokio::spawn(async move { waiter.reserve(Request::new(WONDER, 8000, 9)).await });
    server.pool_when(|pool| pool.waiters() == 1).await;
    server.reload(&(config(5000) + "[teams.default.models.new]\nrequests = 5"), "reloaded");
    assert!(waiter.await.unwrap().unwrap_err().to_string().contains("is 5000 tokens"));
    drop(client.reserve(Request::new("new", 9, 9)).await.unwrap());
}
