//! Recorded rate-limit headers: the limits that a pool takes from them, and the names that the mock sends.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use quotapool_client::proto::PoolStatus;
use quotapool_mock::{Books, Call, RateHeaders, Settings, WONDER};
use serde::Deserialize;
use serde_json::json;

use super::{
    Comparison, Disagreement, read_json_lines,
    upstream::{RecordedReply, ReplayStack, parse_vendor},
};

/// A commit follows its reply, so the pool's status may lag by this long.
const COMMIT_DELAY: Duration = Duration::from_millis(200);

#[derive(Deserialize)]
struct Recording {
    provider: String,
    headers: BTreeMap<String, String>,
}

pub(super) async fn compare_headers(path: &Path) -> Result<[Comparison; 2]> {
    let recordings = read_json_lines::<Recording>(path)?;
    let (mut of_gateway, mut of_mock) = (Vec::new(), Vec::new());
    for (index, recording) in recordings.iter().enumerate() {
        of_gateway.extend(compare_pool_limits(index + 1, recording).await?);
        of_mock.extend(compare_header_names(index + 1, recording)?);
    }
    let row_count = recordings.len();
    Ok([
        Comparison {
            title: "Stated limits and the pool's".into(),
            row_count,
            disagreements: of_gateway,
        },
        Comparison {
            title: "Header names and the mock's".into(),
            row_count,
            disagreements: of_mock,
        },
    ])
}

async fn compare_pool_limits(line: usize, recording: &Recording) -> Result<Option<Disagreement>> {
    let body = json!({ "usage": { "input_tokens": 10, "output_tokens": 1 } }).to_string();
    let reply = RecordedReply { headers: recording.headers.clone(), body };
    let stack = ReplayStack::start(&recording.provider, vec![reply]).await?;
    stack.send_request(0, "/v1/chat/completions", &json!({ "model": "recorded" })).await?;
    tokio::time::sleep(COMMIT_DELAY).await;
    let pool = stack.client.status("").await?.pools.pop().context("the call opened no pool")?;
    let (stated, applied) = (list_stated_limits(recording), list_applied_limits(&pool));
    let reset = recording.headers.get("x-ratelimit-reset-requests");
    let cause = match () {
        () if stated == applied => return Ok(None),
        () if reset.is_some_and(|reset| reset.contains('m') && !reset.ends_with("ms")) => {
            Some("The reset time shows a limit per day, which is not applied as a minute's")
        }
        () if recording.provider == "anthropic" && !stated.contains_key("input_tokens") => {
            Some("Anthropic had one combined limit on tokens in 2024")
        }
        () => None,
    };
    Ok(Some(Disagreement {
        line,
        detail: format!("stated {stated:?}, applied {applied:?}"),
        cause,
    }))
}

fn list_stated_limits(recording: &Recording) -> BTreeMap<String, u64> {
    let limits = recording.headers.iter().filter_map(|(name, value)| {
        let of_anthropic = || name.strip_prefix("anthropic-ratelimit-")?.strip_suffix("-limit");
        let resource = name.strip_prefix("x-ratelimit-limit-").or_else(of_anthropic)?;
        Some((resource.replace('-', "_"), value.parse().ok()?))
    });
    let mut limits = BTreeMap::from_iter(limits);
    // Beside separate limits, Anthropic's `tokens` only repeats them.
    if limits.contains_key("input_tokens") {
        limits.remove("tokens");
    }
    limits
}

fn list_applied_limits(pool: &PoolStatus) -> BTreeMap<String, u64> {
    let of_window =
        pool.further_limits.iter().filter(|limit| limit.period_seconds == pool.window_seconds);
    let limits = of_window.map(|limit| (limit.measure.clone(), limit.limit));
    let all = limits
        .chain([("requests".into(), pool.request_limit), ("tokens".into(), pool.token_limit)]);
    all.filter(|(_, limit)| *limit > 0).collect()
}

fn compare_header_names(line: usize, recording: &Recording) -> Result<Option<Disagreement>> {
    let mut books = Books::new(&Settings::of(parse_vendor(&recording.provider)?, &[WONDER]));
    let ticket = books.arrive(Duration::ZERO, Call { model: WONDER, ..Call::default() })?;
    let pairs = ticket.headers.into_iter().flat_map(RateHeaders::to_pairs);
    let sent = BTreeSet::from_iter(pairs.map(|(name, _)| name));
    let missing = Vec::from_iter(recording.headers.keys().filter(|name| !sent.contains(*name)));
    let is_unread = |name: &&String| name.ends_with("-reset") || name.contains("abusepenalty");
    let cause = missing
        .iter()
        .all(is_unread)
        .then_some("The mock omits dates and flags that quotapool does not read");
    Ok((!missing.is_empty()).then(|| Disagreement {
        line,
        detail: format!("the mock lacks {missing:?}"),
        cause,
    }))
}
