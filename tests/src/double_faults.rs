//! Long outages, and faults in pairs, on real processes. Clients list every coordinator, as the docs say.

use std::time::{Duration, Instant};

use quotapool_client::{Client, Error, Request, Usage, proto::StoreState};
use quotapool_mock::{Limits, RunningMock, Settings};
use quotapool_sim::{CallSpec, Workload, config_text, fleet::Fleet};
use tokio::{task::block_in_place, time::sleep};

use crate::harness::*;

const WINDOW: Duration = Duration::from_secs(2);

fn start<const N: usize>(config: &str, redis: &RedisServer) -> [Server; N] {
    [(); N].map(|()| Server::start(config, Some(&redis.url())))
}

async fn store_becomes(server: &Server, state: StoreState) {
    let client = server.client().await;
    let is_there =
        async || (client.status("default").await.unwrap().teams[0].store() == state).then_some(());
    wait_until("the store gets there", is_there).await
}

/// Reserves and commits calls of 300K until one is denied, and returns how many were granted.
async fn take_all(server: &Server) -> usize {
    let (client, mut granted) = (server.client().await, 0);
    while let Ok(reservation) =
        client.reserve(Request::new(WONDER, 299_900, 100).max_wait(secs(0))).await
    {
        reservation.commit(Usage { input_tokens: 299_900, output_tokens: 100 }).await.unwrap();
        granted += 1;
    }
    granted
}

/// A fleet with a list of the three coordinators from each of these places, against a provider with this limit.
/// `fault` comes after four windows. Returns the use of the ten after it, as a share of that before.
async fn use_after(
    firsts: &[usize],
    provider_tokens: u64,
    fault: impl FnOnce(&mut RedisServer),
) -> f64 {
    let mut redis = RedisServer::start();
    let servers = start::<3>(&config_text("default", WINDOW, Limits::WONDER), &redis);
    let limits = Limits { tokens: Some(provider_tokens), ..Limits::WONDER };
    let settings = Settings {
        window: WINDOW,
        models: [(WONDER.into(), limits)].into(),
        ..Settings::counting_on_arrival()
    };
    let mock = RunningMock::start(settings).await.unwrap();
    let list =
        |first: &usize| Vec::from_iter((0..3).map(|at| &*servers[(first + at) % 3].url)).join(",");
    let fleet = Fleet {
        coordinators: firsts.iter().map(list).collect(),
        windows: 14,
        workers: 24,
        ..Fleet::new(mock.url())
    };
    let calls = [20_000, 50_000, 90_000].map(|input_tokens| CallSpec {
        input_tokens,
        output_tokens: 200,
        ..CallSpec::default()
    });
    let fleet = tokio::spawn(async move { fleet.run(&Workload { calls: calls.into() }).await });
    let books_after = async |windows| {
        sleep(windows * WINDOW).await;
        mock.statement().models[WONDER]
    };
    let (warm, before) = (books_after(2).await, books_after(2).await);
    block_in_place(|| fault(&mut redis));
    let after = books_after(10).await;
    assert_few_refusals(after.refused - before.refused, after.accepted - before.accepted);
    assert_eq!(fleet.await.unwrap().unwrap().failed, 0);
    let kept =
        (after.tokens - before.tokens) as f64 / 10.0 / ((before.tokens - warm.tokens) as f64 / 2.0);
    println!("{firsts:?} keeps {kept:.3} of its use");
    kept
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_keeps_the_quota_for_clients_that_all_use_the_first_coordinator() {
    assert!(use_after(&[0], 4_000_000, |redis| redis.process.kill()).await > 0.85);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_keeps_the_quota_for_clients_on_every_coordinator() {
    assert!(use_after(&[0, 1, 2], 4_000_000, |redis| redis.process.kill()).await > 0.85);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_outage_keeps_a_lower_limit_that_was_learned() {
    assert!(use_after(&[0, 0, 1], 3_000_000, |redis| redis.process.kill()).await > 0.85);
}

/// The ledger sees Redis's clock only through its offset from it, so moving that is a step of the clock.
fn step_clock(redis: &RedisServer, milliseconds: i64) {
    let script = "local team = redis.call('HGET', KEYS[1], 'state')
        local offset = struct.unpack('<d', team, #team - 7) + ARGV[1]
        redis.call('HSET', KEYS[1], 'state', team:sub(1, -9) .. struct.pack('<d', offset))";
    let mut step = redis::cmd("EVAL");
    step.arg(script)
        .arg(1)
        .arg("quotapool:{default}:roster")
        .arg(milliseconds)
        .exec(&mut redis.connect())
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_clock_steps_back_an_hour_and_forward_two() {
    let steps = |redis: &mut RedisServer| {
        step_clock(redis, -3_600_000);
        std::thread::sleep(secs(0.1));
        step_clock(redis, 7_200_000);
    };
    assert!(use_after(&[0, 1, 2], 4_000_000, steps).await > 0.9);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_starts_without_redis_and_borrows_what_the_provider_shows_to_be_free() {
    check_borrowing_from_start(Settings::counting_on_arrival(), 1).await;
    // Its headers omit their own call, so the first shows nothing.
    check_borrowing_from_start(Settings::default(), 2).await;
}

async fn check_borrowing_from_start(provider: Settings, small_call_count: usize) {
    let (port, mock) = (free_port(), RunningMock::start(provider).await.unwrap());
    let server = Server::start("", Some(&format!("redis://127.0.0.1:{port}")));
    assert!(server.process.log().contains("cannot reach"), "{}", server.process.log());
    let gateway = Gateway::start(&server.url, &mock.url(), &[]);
    let call = async |tokens| {
        let headers = [
            ("x-quotapool-input-tokens", tokens),
            ("x-test-input-tokens", tokens),
            ("x-test-duration-ms", "1"),
            ("x-quotapool-max-wait", "2s"),
        ];
        gateway.call("responses", serde_json::json!({ "model": WONDER }), &headers).await.status()
    };
    for _ in 0..small_call_count {
        assert_eq!(call("1000").await, 200);
    }
    assert_eq!(call("1000000").await, 200);
    let _redis = RedisServer::start_on(port, "", &[]);
    store_becomes(&server, StoreState::Connected).await;
    assert_eq!(server.settled_pool().await.tokens_used, mock.statement().models[WONDER].tokens);
}

#[cfg(target_os = "linux")]
#[tokio::test(flavor = "multi_thread")]
async fn a_thousand_idle_teams_cost_little_in_an_outage() {
    let mut redis = RedisServer::start();
    let teams = String::from_iter((0..1000).map(|team| format!("[teams.idle-{team}]\n")));
    let [server] = start(&format!("[teams.default]\n{teams}"), &redis);
    let (client, before) = (server.client().await, server.process.peak_mib());
    redis.process.kill();
    wait_until("every team is in the outage", async || {
        let teams = client.status("").await.unwrap().teams;
        teams.iter().all(|team| team.store() == StoreState::Outage).then_some(())
    })
    .await;
    drop(client.reserve(Request::new(WONDER, 1_000_000, 1).max_wait(secs(0))).await.unwrap());
    assert!(
        server.process.peak_mib() < before + 80,
        "{before} MiB became {}",
        server.process.peak_mib()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_that_keeps_failing_to_start_or_dying_takes_nothing_from_the_others() {
    let redis = RedisServer::start();
    let servers = start::<2>("", &redis);
    let mistyped = ["--gateway", "127.0.0.1:0", "--upstream", "htp://127.0.0.1"];
    for _ in 0..15 {
        failure_of(
            quotapool()
                .args(["serve", "--grpc", "127.0.0.1:0", "--redis", &redis.url()])
                .args(mistyped),
        );
    }
    let coordinators = async || servers[0].client().await.status("").await.unwrap().teams.remove(0);
    assert_eq!(coordinators().await.coordinators, 2);
    (0..5).for_each(|_| Server::start("", Some(&redis.url())).process.kill());
    wait_until("they fall silent", async || {
        (coordinators().await.silent_coordinators == 5).then_some(())
    })
    .await;
    assert_eq!(take_all(&servers[1]).await, 13);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_restarts_and_then_redis_and_the_other_restores_the_window() {
    let mut redis = RedisServer::start();
    let [mut busy, idle] = start("", &redis);
    assert_eq!(take_all(&busy).await, 13);
    busy.process.terminate();
    let busy = Server::start("", Some(&redis.url()));
    redis.process.kill();
    store_becomes(&idle, StoreState::Outage).await;
    let _redis = RedisServer::start_on(redis.port, "", &[]);
    store_becomes(&busy, StoreState::Connected).await;
    assert_eq!((busy.pool().await.tokens_used, take_all(&busy).await), (3_900_000, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn room_that_was_taken_at_once_just_before_redis_died_is_not_granted_again() {
    let mut redis = RedisServer::start();
    let [busy, idle] = start("", &redis);
    sleep(secs(1.2)).await;
    assert_eq!(take_all(&busy).await, 13);
    redis.process.kill();
    for server in [idle, busy] {
        store_becomes(&server, StoreState::Outage).await;
        assert_eq!(take_all(&server).await, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn records_are_forgotten_though_a_link_drops_once_a_window() {
    let redis = RedisServer::start();
    let (relay, config) =
        (Relay::to(redis.port).await, config_text("default", WINDOW, Limits::WONDER));
    let [steady] = start(&config, &redis);
    let _shaky = block_in_place(|| {
        Server::start(&config, Some(&format!("redis://127.0.0.1:{}", relay.port)))
    });
    take_all(&steady).await;
    let began = Instant::now();
    while redis.run::<u64>("HLEN quotapool:{default}:reservation-records") > 0 {
        assert!(began.elapsed() < 8 * WINDOW, "they are still there");
        relay.set(Wire::Cut);
        sleep(secs(1.0)).await;
        relay.set(Wire::Sound);
        sleep(secs(0.6)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_edited_id_charges_nothing_with_or_without_redis_and_a_real_one_settles_anywhere() {
    use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
    let mut redis = RedisServer::start();
    let [first, second] = start("", &redis);
    let reserved = first.client().await.reserve(Request::new(WONDER, 100, 10)).await;
    let (id, client): (_, Client) = (reserved.unwrap().detach().unwrap(), second.client().await);
    let edited = |edit: fn(&mut Vec<u8>)| {
        let mut bytes = URL_SAFE_NO_PAD.decode(&id).unwrap();
        // Its input becomes 3.9M.
        bytes[17] = 60;
        edit(&mut bytes);
        URL_SAFE_NO_PAD.encode(bytes)
    };
    let granted_apart = |bytes: &mut Vec<u8>| (bytes[0], bytes[26]) = (!bytes[0], bytes[26] | 1);
    let unsigned = |bytes: &mut Vec<u8>| {
        (bytes[0], bytes[26], _) = (!bytes[0], 1, bytes.truncate(bytes.len() - 8))
    };
    for state in [StoreState::Connected, StoreState::Outage] {
        store_becomes(&second, state).await;
        for forged in [edited(|_| ()), edited(granted_apart), edited(unsigned)] {
            let renewed = client.renew(&forged).await;
            assert!(
                matches!(renewed, Err(Error::Rejected { code: tonic::Code::NotFound, .. })),
                "{renewed:?}"
            );
        }
        assert!(second.pool().await.tokens_used < 1000);
        redis.process.kill();
    }
    let usage = Usage { input_tokens: 70, output_tokens: 7 };
    assert_eq!(client.settle(id, Some(usage), None).await.unwrap(), 77);
}
