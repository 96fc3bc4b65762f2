//! Pools so large that no benchmark waits by accident, and ways to fill them on purpose.

use std::fmt::Write;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use quotapool_client::{Client, Priority, Request};
use tokio::task::JoinSet;

pub const LIMIT: u64 = 1_000_000_000_000;
pub const OPEN: usize = 100_000;
pub const WAITING: usize = 10_000;
pub const TEAMS: usize = 100;
pub const MODELS: usize = 10;
/// Together these take nearly all of the half of a pool that is not protected.
const OPEN_CAP: u64 = 494_000_000_000 / OPEN as u64;
const WAITER_CAP: u64 = 1_000_000_000;

/// Teams `t0`… of models `m0`…. `team` and `pool` are further lines for each.
pub fn config(teams: usize, models: usize, team: &str, pool: &str) -> String {
    let mut text = String::new();
    for name in 0..teams {
        writeln!(text, "[teams.t{name}]\npresets = false\n{team}")
            .expect("a string takes any text");
        for model in 0..models {
            text += &format!(
                "[teams.t{name}.models.m{model}]\nrequests = {LIMIT}\ntokens = {LIMIT}\n{pool}\n"
            );
        }
    }
    text
}

/// A pool for [`open_many`] and [`queue_many`]. A cap is held for at most a window, so that is as long as the lease.
pub fn crowdable(lease: &str) -> String {
    config(
        1,
        1,
        &format!("window = '{lease}'\nlease = '{lease}'"),
        "protected_share = 0.5\noutput_cap = 'held'",
    )
}

pub async fn open_many(client: &Client) -> Result<()> {
    let reserves = stream::iter(0..OPEN).map(|_| client.reserve(Request::new("m0", 1, OPEN_CAP)));
    Ok(reserves.buffer_unordered(256).map_ok(drop).try_collect().await?)
}

/// After [`open_many`], these wait for as long as the set is kept.
pub async fn queue_many(client: &Client) -> Result<JoinSet<()>> {
    let waiters = (0..WAITING).map(|index| {
        let request = Request::new("m0", WAITER_CAP, WAITER_CAP).priority(Priority::Low);
        let (client, request) = (client.clone(), request.caller(format!("waiter {}", index % 100)));
        async move { drop(client.reserve(request).await) }
    });
    let mut waiters: JoinSet<()> = waiters.collect();
    while client.status("").await?.pools[0].waiters() < WAITING as u64 {
        ensure!(waiters.try_join_next().is_none(), "a call that was meant to wait was answered");
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    Ok(waiters)
}
