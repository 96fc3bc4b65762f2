//! Usage and the dashboard, with 1,000 callers that were all busy in every period of a year.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use quotapool_client::{Client, Request, Usage};

use crate::{
    pools,
    probes::{Readings, http, median_ms, timed},
    process::{Redis, coordinator, own_copy},
};

const CALLERS: usize = 1000;
const TRAFFIC_TIME: Duration = Duration::from_secs(12);
/// The stored rings of docs/architecture.md: a name, a step in seconds and a length.
const RINGS: [(&str, u64, u64); 5] =
    [("15s", 15, 64), ("1m", 60, 64), ("15m", 900, 100), ("1h", 3600, 192), ("1d", 86_400, 400)];

fn caller(index: usize) -> String {
    format!("service-{}", index % CALLERS)
}

fn store_a_year(redis: &Redis) -> Result<()> {
    let (mut connection, now) =
        (redis::Client::open(redis.url())?.get_connection()?, UNIX_EPOCH.elapsed()?.as_secs());
    for (name, step, length) in RINGS {
        for number in now / step + 1 - length..=now / step {
            let rows = (0..CALLERS).map(|index| {
                let requests = step * (1 + (number + 7 * index as u64) % 50) / 15;
                ("m0", caller(index), [1, 3000, 1000, 200].map(|each| each * requests))
            });
            let period = rmp_serde::to_vec(&(number, Vec::from_iter(rows)))?;
            redis::Cmd::hset(
                "quotapool:{t0}:history",
                format!("{name} {}", number % length),
                period,
            )
            .exec(&mut connection)?;
        }
    }
    Ok(())
}

pub async fn read(redis: &Redis) -> Result<Readings> {
    let empty = redis.used_bytes()?;
    store_a_year(redis)?;
    let mut readings = vec![("history_mb", (redis.used_bytes()? - empty) / 1e6)];
    let (server, web) = coordinator(&pools::config(1, 1, "", ""), Some(redis))?;
    let (client, http, began) =
        (Client::connect(&server.url()).await?, http(Vec::new())?, Instant::now());
    redis.log_slow_calls()?;
    let calls =
        stream::iter((0..).take_while(|_| began.elapsed() < TRAFFIC_TIME)).map(async |index| {
            let reservation =
                client.reserve(Request::new("m0", 3000, 1024).caller(caller(index))).await?;
            tokio::time::sleep(Duration::from_millis(100)).await;
            reservation.commit(Usage { input_tokens: 2900, output_tokens: 200 }).await.map(drop)
        });
    calls.buffer_unordered(64).try_collect::<()>().await?;

    for (name, words) in [
        ("usage_week_ms", "--since=7d"),
        ("usage_year_ms", "--since=365d"),
        ("usage_year_by_day_ms", "--since=365d --by=day"),
        ("usage_year_in_full_ms", "--since=365d --by=caller,model,day --csv"),
    ] {
        let mut times = Vec::new();
        for _ in 0..5 {
            let began = Instant::now();
            let output = own_copy()?
                .args(["usage", "--coordinator", &server.url()])
                .args(words.split(' '))
                .output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            times.push(began.elapsed());
        }
        readings.push((name, median_ms(times)));
    }
    for (name, range) in
        [("page_minutes_ms", "15m"), ("page_week_ms", "7d"), ("page_month_ms", "30d")]
    {
        let (url, mut times) = (format!("{web}/?team=t0&model=m0&range={range}"), Vec::new());
        for _ in 0..5 {
            times.push(
                timed(async { http.get(&url).send().await?.error_for_status()?.bytes().await })
                    .await?,
            );
        }
        readings.push((name, median_ms(times)));
    }
    readings.push(("history_script_ms", redis.slow_calls_ms()?[0]));
    Ok(readings)
}
