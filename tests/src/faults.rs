//! Real processes that fail under a saturating fleet, judged by the mock provider's books.

use std::{thread::sleep, time::Duration};

use quotapool_client::{Client, Error, Request, Usage, proto::StoreState};
use quotapool_mock::{Limits, RunningMock, Settings};
use quotapool_sim::{Workload, config_text, fleet::Fleet};
use tokio::{sync::oneshot, task::block_in_place, time::timeout};

use crate::harness::*;

const WINDOW: Duration = Duration::from_secs(4);
const RESUME_WITHIN: Duration = Duration::from_secs(5);

/// The fleet saturates `default`. `audit` remembers every commit for longer than a test lasts, and
/// `strict` grants only from Redis.
fn config() -> String {
    let roomy = format!(
        "presets = false\nmodels.'{WONDER}' = {{ requests = 1000000, tokens = 1000000000 }}"
    );
    let others = format!(
        "[teams.audit]\nwindow = '1h'\n{roomy}\n[teams.strict]\non_outage = 'refuse'\n{roomy}"
    );
    config_text("default", WINDOW, Limits::WONDER) + &others
}

struct Deployment {
    servers: [Server; 2],
    redis_urls: [String; 2],
    /// What clients dial.
    urls: [String; 2],
    provider_tokens: u64,
}

impl Deployment {
    fn on(redis_url: &str) -> Self {
        Self::apart([redis_url.into(), redis_url.into()])
    }

    fn apart(redis_urls: [String; 2]) -> Self {
        let servers = redis_urls.each_ref().map(|url| Server::start(&config(), Some(url)));
        let urls = servers.each_ref().map(|server| server.url.clone());
        Self { servers, redis_urls, urls, provider_tokens: 4_000_000 }
    }

    fn restart(&mut self, index: usize) {
        let arguments = ["--redis", &self.redis_urls[index]];
        self.servers[index] = Server::start_on(self.servers[index].port, &config(), &arguments);
    }

    /// Runs `fault` once the pool is full. It returns when the store is available again.
    async fn survives(mut self, fault: impl FnOnce(&mut Self)) {
        let limits = Limits { tokens: Some(self.provider_tokens), ..Limits::WONDER };
        let settings = Settings {
            window: WINDOW,
            models: [(WONDER.into(), limits)].into(),
            ..Settings::counting_on_arrival()
        };
        let mock = RunningMock::start(settings).await.unwrap();
        let [first, second] = &self.urls;
        let coordinators = vec![format!("{first},{second}"), format!("{second},{first}")];
        let client = Client::connect(&coordinators[0]).await.unwrap();
        let other = Client::connect(&coordinators[1]).await.unwrap();
        let (stop, stopped) = oneshot::channel();
        let audit = tokio::spawn(audit([client.clone(), other], stopped));
        let fleet = Fleet { coordinators, windows: 4, ..Fleet::new(mock.url()) };
        let fleet = tokio::spawn(async move { fleet.run(&Workload::built_in(3)).await });

        tokio::time::sleep(WINDOW.mul_f64(1.1)).await;
        block_in_place(|| fault(&mut self));
        let strict = client.reserve(Request::new(WONDER, 1, 1).team("strict"));
        drop(timeout(RESUME_WITHIN, strict).await.expect("grants resume").unwrap());

        let report = fleet.await.unwrap().unwrap();
        assert_few_refusals(report.refused, report.sends);
        assert!(report.failed == 0 && report.tokens > 8_000_000, "{report:?}");
        stop.send(()).unwrap();
        let acknowledged = audit.await.unwrap();
        let books = wait_until("the store is in use", async || {
            let status = client.status("audit").await.unwrap();
            (status.teams[0].store() == StoreState::Connected).then(|| status.pools[0].clone())
        });
        let books = books.await;
        assert_eq!((books.requests_used, books.tokens_used), acknowledged);
    }
}

/// Reserves at one coordinator and commits at the other, and adds up what was acknowledged.
async fn audit(mut clients: [Client; 2], mut stopped: oneshot::Receiver<()>) -> (u64, u64) {
    let (mut calls, mut tokens) = (0, 0);
    while stopped.try_recv().is_err() {
        let reserved = clients[0].reserve(Request::new(WONDER, 5000, 1).team("audit")).await;
        let id = reserved.unwrap().detach().unwrap();
        tokio::time::sleep(Duration::from_millis(25)).await;
        let usage = Usage { input_tokens: 1000 + calls, output_tokens: 1 };
        tokens += clients[1].settle(id, Some(usage), None).await.unwrap();
        calls += 1;
        clients.reverse();
    }
    (calls, tokens)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_is_killed() {
    let redis = RedisServer::start();
    Deployment::on(&redis.url()).survives(|deployment| deployment.servers[0].process.kill()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_coordinator_hangs() {
    let redis = RedisServer::start();
    Deployment::on(&redis.url())
        .survives(|deployment| {
            deployment.servers[0].process.signal("STOP");
            sleep(secs(4));
            deployment.servers[0].process.signal("CONT");
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn coordinators_restart_in_turn() {
    let redis = RedisServer::start();
    Deployment::on(&redis.url())
        .survives(|deployment| {
            for index in 0..2 {
                deployment.servers[index].process.terminate();
                deployment.restart(index);
                sleep(secs(1));
            }
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_is_killed_and_restarts_empty() {
    let mut redis = RedisServer::start();
    Deployment::on(&redis.url())
        .survives(|_| {
            redis.process.kill();
            sleep(secs(2));
            redis = RedisServer::start_on(redis.port, "", &[]);
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_hangs() {
    let redis = RedisServer::start();
    Deployment::on(&redis.url())
        .survives(|_| {
            redis.process.signal("STOP");
            sleep(secs(4));
            redis.process.signal("CONT");
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scripts_and_keys_are_flushed_or_evicted() {
    let redis = RedisServer::start();
    Deployment::on(&redis.url())
        .survives(|_| {
            for command in [
                "SCRIPT FLUSH",
                "FLUSHALL",
                "DEL quotapool:{default}:counters quotapool:{audit}:reservation-records",
            ] {
                redis.run::<()>(command);
                sleep(secs(1.5));
            }
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn redis_runs_out_of_memory() {
    let redis = RedisServer::start();
    Deployment::on(&redis.url())
        .survives(|_| {
            redis.run::<()>("CONFIG SET maxmemory 1");
            sleep(secs(2));
            redis.run::<()>("CONFIG SET maxmemory 0");
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinel_fails_over_to_a_replica_that_lacks_writes() {
    let mut redis = Replicated::start();
    Deployment::on(&redis.url())
        .survives(|_| {
            redis.replica.run::<()>("CONFIG SET masterauth wrong");
            redis.primary.run::<()>("CLIENT KILL TYPE replica");
            sleep(secs(1));
            redis.primary.process.kill();
            redis.wait_for_promotion();
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_primary_is_demoted_with_its_sockets_open() {
    let mut redis = Replicated::start();
    Deployment::on(&redis.url())
        .survives(|_| {
            redis.sentinel.run::<()>("SENTINEL FAILOVER main");
            redis.wait_for_promotion();
            redis.primary.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", redis.replica.port));
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_three_shard_cluster_is_resharded() {
    let cluster = Cluster::start();
    Deployment::on(&cluster.url())
        .survives(|_| ["default", "audit", "strict"].iter().for_each(|team| cluster.reshard(team)))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_are_reset_and_replies_lost() {
    let redis = RedisServer::start();
    let to_redis = Relay::to(redis.port).await;
    let mut deployment = Deployment::on(&format!("redis://127.0.0.1:{}", to_redis.port));
    let to_coordinator = Relay::to(deployment.servers[0].port).await;
    deployment.urls[0] = format!("http://127.0.0.1:{}", to_coordinator.port);
    deployment
        .survives(|_| {
            for relay in [&to_redis, &to_coordinator].repeat(8) {
                relay.glitch();
                sleep(secs(0.3));
            }
        })
        .await;
}

/// Shares follow traffic, so the partitioned coordinator's may be any part of the limit. `schedules` tests
/// the exact bound.
#[tokio::test(flavor = "multi_thread")]
async fn a_lasting_partition_of_one_coordinator_in_two_at_most_doubles_the_use() {
    let redis = RedisServer::start();
    let relay = Relay::to(redis.port).await;
    let mut deployment =
        Deployment::apart([redis.url(), format!("redis://127.0.0.1:{}", relay.port)]);
    deployment.provider_tokens = 8_000_000;
    deployment
        .survives(|_| {
            relay.set(Wire::Cut);
            sleep(WINDOW.mul_f64(2.7));
            relay.set(Wire::Sound);
        })
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reserve_is_committed_at_another_coordinator_across_restarts_of_everything() {
    let mut redis = RedisServer::start();
    let mut deployment = Deployment::on(&redis.url());
    let client = deployment.servers[0].client().await;
    let reserved = client.reserve(Request::new(WONDER, 900, 100).team("audit")).await;
    let id = reserved.unwrap().detach().unwrap();
    redis.process.kill();
    redis = RedisServer::start_on(redis.port, "", &[]);
    wait_until("it is replayed", async || {
        redis.run::<bool>("EXISTS quotapool:{audit}:reservation-records").then_some(())
    })
    .await;
    deployment.servers[0].process.kill();
    deployment.restart(0);
    for server in deployment.servers.iter().rev() {
        let usage = Some(Usage { input_tokens: 700, output_tokens: 7 });
        assert_eq!(server.client().await.settle(id.clone(), usage, None).await.unwrap(), 707);
    }
    let books = async || {
        Some(client.status("audit").await.unwrap().pools.remove(0))
            .filter(|pool| pool.tokens_used == 707)
    };
    assert_eq!(wait_until("it is charged once", books).await.requests_used, 1);
}

#[tokio::test]
async fn with_no_coordinator_the_error_is_typed_unless_the_caller_opts_to_proceed() {
    let nowhere = Client::builder(&format!("127.0.0.1:{},127.0.0.1:{}", free_port(), free_port()));
    let request = || Request::new(WONDER, 1, 1).max_wait(secs(0.2));
    let refused = nowhere.clone().build().unwrap().reserve(request()).await;
    assert!(matches!(refused, Err(Error::Unavailable(_))), "{refused:?}");
    let lenient = nowhere.proceed_when_unavailable(true).connect().await.unwrap();
    assert_eq!(lenient.reserve(request()).await.unwrap().id(), None);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wait_keeps_its_place_when_its_coordinator_goes() {
    let redis = RedisServer::start();
    let config = format!("[teams.default]\non_outage = 'refuse'\nmodels.'{WONDER}'.requests = 1");
    let [mut first, second] = [(); 2].map(|()| Server::start(&config, Some(&redis.url())));
    let roaming = Client::connect(&format!("{},{}", first.url, second.url)).await.unwrap();
    let held = roaming.reserve(Request::new(WONDER, 1, 1)).await.unwrap();
    let wait = |client: Client| {
        tokio::spawn(async move { client.reserve(Request::new(WONDER, 1, 1)).await })
    };
    let early = wait(roaming);
    second.pool_when(|pool| pool.waiters() == 1).await;
    let late = wait(second.client().await);
    second.pool_when(|pool| pool.waiters() == 2).await;
    first.process.terminate();
    second.pool_when(|pool| pool.waiters() == 2).await;
    held.cancel().await.unwrap();
    let _granted = timeout(secs(30), early).await.unwrap().unwrap().unwrap();
    assert!(!late.is_finished());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retried_call_keeps_its_seniority_when_its_coordinator_goes() {
    let redis = RedisServer::start();
    let config = format!("[teams.default]\non_outage = 'refuse'\nmodels.'{WONDER}'.requests = 2");
    let [mut first, second] = [(); 2].map(|()| Server::start(&config, Some(&redis.url())));
    let roaming = Client::connect(&format!("{},{}", first.url, second.url)).await.unwrap();
    let (other, request) = (second.client().await, Request::new(WONDER, 1, 1));
    let [held, held_longer] = [(); 2].map(|()| other.reserve(request.clone()));
    let (held, held_longer) = (held.await.unwrap(), held_longer.await.unwrap());
    let (retried, mut is_first_send) = (request.clone(), true);
    let early = tokio::spawn(async move {
        let send = move |_| {
            let provider =
                answered("", 429, &[]).provider.filter(|_| std::mem::take(&mut is_first_send));
            std::future::ready(quotapool_client::Sent { result: (), usage: None, provider })
        };
        roaming.call(retried, send).await
    });
    second.pool_when(|pool| pool.waiters() == 1).await;
    tokio::time::sleep(secs(3)).await;
    let late = tokio::spawn(async move { other.reserve(request).await });
    second.pool_when(|pool| pool.waiters() == 2).await;
    held.cancel().await.unwrap();
    second.pool_when(|pool| pool.provider_refusals_total == 1 && pool.waiters() == 2).await;
    first.process.terminate();
    second.pool_when(|pool| pool.waiters() == 2).await;
    held_longer.cancel().await.unwrap();
    timeout(secs(30), early).await.unwrap().unwrap().unwrap();
    assert!(!late.is_finished());
}
