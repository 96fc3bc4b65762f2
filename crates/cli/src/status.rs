//! `quotapool status`.

use std::{
    fmt::Write as _,
    io::{IsTerminal, Write},
    time::Duration,
};

use anyhow::Result;
use quotapool_client::proto::{
    GetStatusResponse, PoolStatus, QueueStatus, TeamStatus,
    words::{compact, oldest_waits},
};
use serde_json::{Value, json};

use crate::{connect, table};

const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
/// Callers that wait are listed beyond this.
const MAX_CALLER_ROWS: usize = 20;
const MAX_INCIDENTS: usize = 5;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool status --watch
  quotapool status --coordinator http://10.0.0.1:7411 --json")]
pub struct Args {
    #[command(flatten)]
    connect: connect::Args,
    /// Refresh every second; with --json, print a line each time
    #[arg(long, env = "QUOTAPOOL_WATCH")]
    watch: bool,
    /// Print every pool as JSON
    #[arg(long, env = "QUOTAPOOL_JSON")]
    json: bool,
}

pub async fn run(args: Args) -> Result<()> {
    let (client, team) = (args.connect.builder()?.build()?, args.connect.team.unwrap_or_default());
    loop {
        let shown = match client.status(&team).await {
            Ok(status) if args.json && args.watch => format!("{}\n", to_json(&status)),
            Ok(status) if args.json => format!("{:#}\n", to_json(&status)),
            Ok(status) => to_text(&status)?,
            Err(error @ quotapool_client::Error::Unavailable(_)) if args.watch => match args.json {
                true => format!("{}\n", json!({ "error": error.to_string() })),
                false => format!("{error}\n"),
            },
            Err(error) => return Err(error.into()),
        };
        let clears = args.watch && !args.json && std::io::stdout().is_terminal();
        write!(std::io::stdout(), "{}{shown}", if clears { CLEAR_SCREEN } else { "" })?;
        if !args.watch {
            return Ok(());
        }
        tokio::time::sleep(REFRESH).await;
    }
}

fn to_text(status: &GetStatusResponse) -> Result<String> {
    let mut out = String::new();
    for team in &status.teams {
        writeln!(out, "Team {}: {}", team.team, team.health())?;
        team.throttles
            .iter()
            .try_for_each(|throttle| writeln!(out, "  {}", throttle.describe()))?;
        for incident in team.incidents.iter().take(MAX_INCIDENTS) {
            let at = jiff::Timestamp::from_millisecond(incident.from_ms as i64)?;
            writeln!(out, "  {} UTC  {}", at.strftime("%T"), incident.describe())?;
        }
    }
    let of = |used, limit| match limit {
        0 => compact(used),
        limit => format!("{} / {}", compact(used), compact(limit)),
    };
    let rows = status.pools.iter().map(|pool| {
        let queue = Vec::from_iter(pool.queue.iter().map(|class| class.waiters.to_string()));
        [
            pool.team.clone(),
            pool.model.clone(),
            of(pool.tokens_used, pool.token_limit),
            of(pool.requests_used, pool.request_limit),
            pool.in_flight.to_string(),
            queue.join(" / "),
            pool.provider_refusals_total.to_string(),
        ]
    });
    let header = [
        "Team",
        "Model",
        "Tokens",
        "Requests",
        "In flight",
        "Waiting\nhigh / normal / low",
        "429s",
    ];
    writeln!(out, "{}", table::numbers(2, header, rows))?;

    for pool in status.pools.iter().filter(|pool| pool.is_in_use()) {
        writeln!(out, "\n{} ({}): {}", pool.model, pool.team, pool.state())?;
        let listed = pool
            .callers
            .iter()
            .enumerate()
            .filter(|(rank, caller)| *rank < MAX_CALLER_ROWS || caller.waiters > 0);
        let rows = listed.map(|(_, caller)| {
            let counts =
                [caller.tokens_used, caller.requests_used, caller.in_flight, caller.waiters];
            Vec::from_iter(
                [caller.caller.clone()]
                    .into_iter()
                    .chain(counts.map(compact))
                    .chain([oldest_waits(&caller.queue), caller.waiting_because.clone()]),
            )
        });
        writeln!(
            out,
            "{}",
            table::numbers(
                1,
                ["Caller", "Tokens", "Requests", "In flight", "Waiting", "Oldest wait", "Why"],
                rows
            )
        )?;
        pool.further_limits.iter().try_for_each(|limit| writeln!(out, "{}", limit.describe()))?;
        pool.learned.iter().try_for_each(|line| writeln!(out, "{line}"))?;
    }
    Ok(out)
}

/// An object with the named fields of a message, and any further entries.
macro_rules! object {
    ($message:expr; $($field:ident)+; $($key:literal: $value:expr),*) => {
        Value::from_iter([$((stringify!($field), json!($message.$field))),+ $(, ($key, json!($value)))*])
    };
}

/// `DENIAL_REASON_TOKENS` becomes `tokens`.
fn word(name: &str, prefix: &str) -> Option<String> {
    name.strip_prefix(prefix).filter(|word| *word != "UNSPECIFIED").map(str::to_ascii_lowercase)
}

fn to_json(status: &GetStatusResponse) -> Value {
    let team = |team: &TeamStatus| {
        let throttles = team
            .throttles
            .iter()
            .map(|throttle| object!(throttle; caller share remaining_seconds;));
        let incidents = team.incidents.iter().map(|incident| {
            object!(incident; model caller from_ms until_ms count detail; "kind": word(incident.kind().as_str_name(), "INCIDENT_KIND_"))
        });
        object!(team; team coordinators silent_coordinators settings_differ background_limit background_used refuses_calls;
            "throttles": Value::from_iter(throttles),
            "incidents": Value::from_iter(incidents),
            "store": word(team.store().as_str_name(), "STORE_STATE_"))
    };
    let pool = |pool: &PoolStatus| {
        let queue = |classes: &[QueueStatus]| {
            let class = |class: &QueueStatus| object!(class; waiters tokens oldest_wait_seconds; "priority": class.priority().word());
            Value::from_iter(classes.iter().map(class))
        };
        let callers = pool
            .callers
            .iter()
            .map(|caller| object!(caller; caller tokens_used requests_used in_flight waiters waiting_because; "queue": queue(&caller.queue)));
        let further_limits = pool
            .further_limits
            .iter()
            .map(|limit| object!(limit; measure period_seconds limit used;));
        object!(pool; team model window_seconds request_limit token_limit requests_used tokens_used
            tokens_held tokens_protected outside_tokens outside_requests in_flight paused_seconds
            learned shadow waiting_because denied_callers grants_total tokens_total waits_total wait_seconds_total
            provider_refusals_total pauses_total expiries_total ignored_headers_total unmeasured_total;
            "waiting_for": word(pool.waiting_for().as_str_name(), "DENIAL_REASON_"),
            "further_limits": Value::from_iter(further_limits),
            "queue": queue(&pool.queue),
            "callers": Value::from_iter(callers))
    };
    let (teams, pools) = (status.teams.iter().map(team), status.pools.iter().map(pool));
    json!({ "teams": Value::from_iter(teams), "pools": Value::from_iter(pools) })
}
