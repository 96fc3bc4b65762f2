//! `quotapool demo`: a burst under the limit and a fleet over it, each without and with a coordinator.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anstream::println;
use anyhow::Context;
use comfy_table::Table;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use quotapool_client::Client;
use quotapool_config::Config;
use quotapool_mock::{Limits, RunningMock, Settings, WONDER};
use quotapool_server::Coordinator;
use quotapool_sim::fleet::{Fleet, LARGE_CALL_TOKENS, MIN_OUTPUT_CAP, Report};
use quotapool_sim::trace::Trace;
use quotapool_sim::{DEFAULT_RAMP_UP, Workload, config_text};
use serde_json::json;
use tokio::net::TcpListener;

use crate::{
    listen::{self, Access},
    load,
    mock::{CacheArgs, parse_window},
    simulate::DEFAULT_MAX_THINK_TIME,
    table,
};

const MAX_WORKERS: i64 = 2_000;
const MAX_WINDOWS: i64 = 1_000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const BURST_CALLS: usize = 500;
const WORKLOAD_SEED: u64 = 1;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool demo
  quotapool demo --dashboard
  quotapool demo --trace calls.csv --workers 200 --redis redis://127.0.0.1
  quotapool demo --trace sessions.csv --workers 400 --windows 20")]
pub struct Args {
    /// Take calls or sessions from this CSV or JSON Lines trace, instead of the built-in mix
    #[arg(long, env = "QUOTAPOOL_TRACE", value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Shorten the trace's longer think times to this
    #[arg(long, env = "QUOTAPOOL_MAX_THINK_TIME", default_value = DEFAULT_MAX_THINK_TIME)]
    max_think_time: humantime::Duration,
    /// Start the workers at random within this time, stated for a window of a minute
    #[arg(long, env = "QUOTAPOOL_RAMP_UP", default_value_t = DEFAULT_RAMP_UP.into())]
    ramp_up: humantime::Duration,
    /// Keep the pool in this Redis, under a throwaway team
    #[arg(long, env = "QUOTAPOOL_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
    /// Use running coordinators, and spend their quota. They need Muse Wonder's limits and the
    /// same --window
    // Not QUOTAPOOL_COORDINATOR, which may well be set and name a production fleet.
    #[arg(long, env = "QUOTAPOOL_DEMO_COORDINATOR", value_name = "URL[,URL]")]
    #[arg(value_delimiter = ',', conflicts_with = "redis")]
    coordinator: Vec<String>,
    /// Workers, each making one call after another
    #[arg(long, env = "QUOTAPOOL_WORKERS", default_value_t = 40)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS))]
    workers: u16,
    /// What a minute is shortened to
    #[arg(long, env = "QUOTAPOOL_WINDOW", default_value = "5s", value_parser = parse_window)]
    window: Duration,
    /// How many windows each run lasts
    #[arg(long, env = "QUOTAPOOL_WINDOWS", default_value_t = 4)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_WINDOWS))]
    windows: u32,
    /// Every call's max_output_tokens
    #[arg(long, env = "QUOTAPOOL_OUTPUT_CAP", value_name = "TOKENS", default_value_t = 32_768)]
    #[arg(value_parser = clap::value_parser!(u64).range(MIN_OUTPUT_CAP..=Limits::WONDER.context_tokens))]
    output_cap: u64,
    /// Instead of comparing, keep the dashboard open under a live load
    #[arg(long, env = "QUOTAPOOL_DASHBOARD", value_name = "ADDR", num_args = 0..=1)]
    #[arg(default_missing_value = "127.0.0.1:7412")]
    #[arg(conflicts_with_all = ["coordinator", "trace", "json", "workers", "windows", "output_cap"])]
    dashboard: Option<SocketAddr>,
    /// Print the results as JSON
    #[arg(long, env = "QUOTAPOOL_JSON")]
    json: bool,
    #[command(flatten, next_help_heading = "The mock provider")]
    cache: CacheArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let workload = match &args.trace {
        Some(path) => {
            let mut trace = Trace::read(path)?;
            trace.limit_think_times(*args.max_think_time);
            Workload::from(&trace)
        }
        None => Workload::built_in(WORKLOAD_SEED),
    };
    if !args.coordinator.is_empty() {
        // A mistyped URL should fail now, not after the first run.
        for url in &args.coordinator {
            Client::connect(url).await?;
        }
        return compare(&args, &workload, &args.coordinator, None).await;
    }

    // A team of its own keeps the demo away from real pools in the same Redis.
    let team = format!("demo-{:08x}", rand::random::<u32>());
    let config = Config::parse(
        &config_text(&team, args.window, Limits::WONDER),
        "the demo's configuration",
    )?;
    let redis = args.redis.as_deref().map(str::parse).transpose();
    let coordinator = Coordinator::start(config, redis.map_err(anyhow::Error::msg)?).await?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let urls = vec![format!("http://{}", listener.local_addr()?)];
    let running = async {
        match args.dashboard {
            Some(address) => show_live(&args, address, &coordinator, urls).await,
            None => compare(&args, &workload, &urls, Some(team)).await,
        }
    };
    let result = tokio::select! {
        result = running => result,
        Err(error) = coordinator.serve_grpc(listener, None, std::future::pending()) => Err(error.into()),
    };
    coordinator.close_teams().await;
    result
}

async fn show_live(
    args: &Args,
    address: SocketAddr,
    coordinator: &Coordinator,
    coordinators: Vec<String>,
) -> anyhow::Result<()> {
    let (access, stop) = (Access::default(), listen::termination()?);
    anyhow::ensure!(address.ip().is_loopback(), "give --dashboard a loopback address");
    let listener = listen::bind(address, "--dashboard")?;
    println!("The dashboard is at http://{}. Ctrl-C stops the demo.", listener.local_addr()?);
    let mock = start_mock(args).await?;
    tokio::select! {
        result = access.serve_http("the dashboard", listener, coordinator.http_router(), stop.clone(), stop)? => Ok(result?),
        result = load::keep_busy(Fleet { coordinators, ..Fleet::new(mock.url()) }) => result,
    }
}

async fn start_mock(args: &Args) -> anyhow::Result<RunningMock> {
    let mut settings = Settings { window: args.window, ..Settings::default() };
    args.cache.apply_to(&mut settings);
    RunningMock::start(settings).await.context("cannot start the mock provider")
}

async fn compare(
    args: &Args,
    workload: &Workload,
    coordinators: &[String],
    team: Option<String>,
) -> anyhow::Result<()> {
    let fleet = Fleet {
        team,
        workers: args.workers.into(),
        windows: args.windows,
        ramp_up: *args.ramp_up,
        output_cap: args.output_cap,
        ..Fleet::new("")
    };
    let burst = Fleet {
        workers: BURST_CALLS,
        ramp_up: DEFAULT_RAMP_UP,
        is_burst: true,
        windows: 1,
        caller: Some("chat".into()),
        ..fleet.clone()
    };
    let through = |fleet: &Fleet| Fleet { coordinators: coordinators.to_vec(), ..fleet.clone() };
    let chat = Workload::chat(WORKLOAD_SEED);
    // In this order the burst meets a new pool, and has left its window before the fleet comes.
    let coordinated_burst = run_fleet("1/4 burst, quotapool", args, &chat, through(&burst)).await?;
    let backoff_burst = run_fleet("2/4 burst, backoff", args, &chat, burst).await?;
    let backoff = run_fleet("3/4 fleet, backoff", args, workload, fleet.clone()).await?;
    let coordinated = run_fleet("4/4 fleet, quotapool", args, workload, through(&fleet)).await?;
    if args.json {
        let results = json!({
            "workers": args.workers,
            "window_seconds": args.window.as_secs_f64(),
            "windows": args.windows,
            "output_cap": args.output_cap,
            "backoff": backoff,
            "coordinated": coordinated,
            "burst": { "backoff": backoff_burst, "coordinated": coordinated_burst },
        });
        println!("{results:#}");
    } else {
        let runs = [&backoff_burst, &coordinated_burst, &backoff, &coordinated];
        println!("{}\n{}", heading(args, backoff.skipped_rows), table(runs));
    }
    Ok(())
}

/// Each run has a provider of its own, so that both start on empty books.
async fn run_fleet(
    label: &'static str,
    args: &Args,
    workload: &Workload,
    fleet: Fleet,
) -> anyhow::Result<Report> {
    let mock = start_mock(args).await?;
    let fleet = Fleet { provider_url: mock.url(), ..fleet };
    let bar = ProgressBar::new((args.window * fleet.windows).as_millis() as u64)
        .with_style(ProgressStyle::with_template("{msg:20} {bar:40} {percent:>3}%")?)
        .with_message(label)
        .with_finish(ProgressFinish::AndClear);
    let started = Instant::now();
    let mut running = std::pin::pin!(fleet.run(workload));
    loop {
        match tokio::time::timeout(PROGRESS_INTERVAL, &mut running).await {
            Ok(report) => return Ok(report?),
            Err(_) => bar.set_position(started.elapsed().as_millis() as u64),
        }
    }
}

fn heading(args: &Args, skipped_rows: usize) -> String {
    let Args { workers, windows, window, output_cap, .. } = args;
    let calls = match &args.trace {
        Some(path) => format!("the calls of {}", path.display()),
        None => "3K chat turns, 50K reviews, 400K agent turns and 1M requests".to_owned(),
    };
    let mut heading = format!(
        "A mock {WONDER} has windows of {window:?}, each standing for a minute. Calls have an output \
         cap of {output_cap}.\nUnder the limit: {BURST_CALLS} chat turns arrive in one burst.\n\
         Over the limit: {workers} workers call for {windows} windows, with {calls}.\n\
         The mock counts a call only when it ends, so calls that start together can pass 100%."
    );
    if skipped_rows > 0 {
        heading += &format!("\nRows left out as too large for the context: {skipped_rows}.");
    }
    heading
}

fn table(runs: [&Report; 4]) -> Table {
    let mut rows = Vec::new();
    let mut row = |name: &str, cell: fn(&Report) -> String| {
        let [first, second, third, fourth] = runs.map(cell);
        rows.push([name.to_owned(), first, second, third, fourth])
    };
    row("Quota used", |run| format!("{:.0}%", run.quota_used * 100.0));
    if runs.iter().any(|run| run.cache_hit_rate > 0.0) {
        row("Cache hits", |run| format!("{:.0}%", run.cache_hit_rate * 100.0));
    }
    row("Sends", |run| run.sends.to_string());
    row("429s", |run| run.refused.to_string());
    row("Failed calls", |run| run.failed.to_string());
    row("Served calls", |run| run.served.to_string());
    row(&format!("  of {}K tokens or more", LARGE_CALL_TOKENS / 1000), |run| {
        run.large_served.to_string()
    });
    row("Wait if served, median", |run| table::seconds(run.waits.p50_seconds));
    row("Wait if served, p95", |run| table::seconds(run.waits.p95_seconds));
    row("Wait if served, longest", |run| table::seconds(run.waits.max_seconds));
    table::numbers(
        1,
        [
            "",
            "Under the limit\nBackoff loop",
            "\nquotapool",
            "Over the limit\nBackoff loop",
            "\nquotapool",
        ],
        rows,
    )
}
