//! Delays and memory, beside the rates.

use std::time::{Duration, Instant};

use anyhow::Result;
use quotapool_client::{Client, Priority, Request};
use tokio::time::sleep;

use crate::{
    cycles::{Caller, STEADY},
    gateway, history,
    pools::{self, MODELS, OPEN, TEAMS},
    process::{Redis, coordinator},
};

const IDLE_TIME: Duration = Duration::from_secs(16);

pub type Readings = Vec<(&'static str, f64)>;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Probe {
    Idle,
    Wake,
    Crowd,
    Views,
    History,
    Gateway,
    GatewayTls,
}

impl Probe {
    pub async fn read(self) -> Result<Readings> {
        let redis = Redis::start()?;
        match self {
            Self::Idle => idle(&redis).await,
            Self::Wake => wake(&redis).await,
            Self::Crowd => crowd(&redis).await,
            Self::Views => views(&redis).await,
            Self::History => history::read(&redis).await,
            Self::Gateway => gateway::plain(&redis).await,
            Self::GatewayTls => gateway::over_tls(&redis).await,
        }
    }
}

pub fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_secs_f64() * 1e3
}

pub async fn timed<T, E>(work: impl Future<Output = Result<T, E>>) -> Result<Duration, E> {
    let began = Instant::now();
    work.await.map(|_| began.elapsed())
}

pub fn http(authorities: Vec<reqwest::Certificate>) -> Result<reqwest::Client> {
    #[allow(deprecated, reason = "reqwest takes its cryptography from the process")]
    rustls::crypto::ring::default_provider().install_default().ok();
    Ok(reqwest::Client::builder().no_proxy().http1_only().tls_certs_only(authorities).build()?)
}

async fn idle(redis: &Redis) -> Result<Readings> {
    let (server, _) = coordinator("", Some(redis))?;
    Client::connect(&server.url()).await?;
    let before = server.cpu()?;
    sleep(IDLE_TIME).await;
    let share = (server.cpu()? - before).div_duration_f64(IDLE_TIME);
    Ok(vec![("idle_mb", server.resident_mb()?), ("idle_cpu_percent", 100.0 * share)])
}

/// From a refund on one coordinator to the grant of a waiter on another.
async fn wake(redis: &Redis) -> Result<Readings> {
    let config = "[teams.t]\npresets = false\nmodels.m.requests = 1";
    let servers = [coordinator(config, Some(redis))?.0, coordinator(config, Some(redis))?.0];
    let mut clients =
        [Client::connect(&servers[0].url()).await?, Client::connect(&servers[1].url()).await?];
    let (mut held, mut times) = (clients[0].reserve(Request::new("m", 1, 1)).await?, Vec::new());
    for _ in 0..50 {
        clients.reverse();
        let refund = async {
            sleep(Duration::from_millis(37)).await;
            let began = Instant::now();
            held.cancel().await.map(|()| began)
        };
        let (next, began) = tokio::try_join!(clients[0].reserve(Request::new("m", 1, 1)), refund)?;
        times.push(began.elapsed());
        held = next;
    }
    Ok(vec![("wake_ms", median_ms(times))])
}

/// A full backlog, and then all of its leases running out.
async fn crowd(redis: &Redis) -> Result<Readings> {
    let (server, _) = coordinator(&pools::crowdable("20s"), Some(redis))?;
    let (client, empty) = (Client::connect(&server.url()).await?, redis.used_bytes()?);
    redis.log_slow_calls()?;
    pools::open_many(&client).await?;
    let bytes_each = (redis.used_bytes()? - empty) / OPEN as f64;
    let waiters = pools::queue_many(&client).await?;
    let crowded_mb = server.resident_mb()?;
    drop(waiters);
    while client.status("").await?.pools[0].in_flight > 0 {
        sleep(Duration::from_millis(200)).await;
    }
    let times = redis.slow_calls_ms()?;
    Ok(vec![
        ("redis_bytes_per_open", bytes_each),
        ("crowded_mb", crowded_mb),
        ("script_p99_ms", times[times.len() / 100]),
        ("script_longest_ms", times[0]),
    ])
}

/// Status, metrics and the dashboard, with every one of 1,000 pools in use.
async fn views(redis: &Redis) -> Result<Readings> {
    let (server, web) = coordinator(&pools::config(TEAMS, MODELS, "", ""), Some(redis))?;
    let (client, http) = (Client::connect(&server.url()).await?, http(Vec::new())?);
    Caller::Clients(vec![client.clone()], Priority::Normal, TEAMS * MODELS)
        .run(64, Duration::from_secs(2))
        .await?;
    let page = async |path| {
        http.get(format!("{web}{path}")).send().await?.error_for_status()?.bytes().await
    };
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..5 {
        times[0].push(timed(client.status("")).await?);
        times[1].push(timed(page("/metrics")).await?);
        times[2].push(timed(page("/")).await?);
    }
    Ok(["status_ms", "metrics_ms", "dashboard_ms"].into_iter().zip(times.map(median_ms)).collect())
}

/// Memory at the end of each third of a run at full speed.
pub async fn soak(duration: Duration) -> Result<Readings> {
    let redis = Redis::start()?;
    let (server, _) = coordinator(&pools::config(1, 1, STEADY, ""), Some(&redis))?;
    let (caller, mut readings) = (
        Caller::Clients(vec![Client::connect(&server.url()).await?], Priority::Normal, 1),
        Vec::new(),
    );
    for [ours, redis_s] in [
        ["soak_1_mb", "soak_1_redis_mb"],
        ["soak_2_mb", "soak_2_redis_mb"],
        ["soak_3_mb", "soak_3_redis_mb"],
    ] {
        caller.run(64, duration / 3).await?;
        readings.extend([(ours, server.resident_mb()?), (redis_s, redis.used_bytes()? / 1e6)]);
    }
    Ok(readings)
}
