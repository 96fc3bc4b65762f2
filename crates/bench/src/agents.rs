//! Agent sessions from a cold start, in real time: two gateways and two coordinators on Redis.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use quotapool_mock::{CachedInput, META_WINDOW, RunningMock, Settings, WONDER};
use quotapool_sim::{Workload, fleet::Fleet, trace::Trace};

use crate::process::{self, Redis};

const MAX_THINK_TIME: Duration = Duration::from_mins(10);

/// A way for Meta to count, and a fleet that saturates it.
pub struct AgentCase {
    pub name: &'static str,
    pub worker_count: usize,
    /// In windows. The workers start within it, and it is left out of the figures.
    pub ramp_up_windows: u32,
    cached_input: CachedInput,
    cache_miss_rate: f64,
}

pub const AGENT_CASES: [AgentCase; 3] = [
    AgentCase {
        name: "As recorded",
        worker_count: 450,
        ramp_up_windows: 20,
        cached_input: CachedInput::Free,
        cache_miss_rate: 0.0,
    },
    AgentCase {
        name: "A fifth of hits miss",
        worker_count: 180,
        ramp_up_windows: 5,
        cached_input: CachedInput::Free,
        cache_miss_rate: 0.2,
    },
    AgentCase {
        name: "Cached input counts",
        worker_count: 60,
        ramp_up_windows: 1,
        cached_input: CachedInput::Counted,
        cache_miss_rate: 0.0,
    },
];

impl AgentCase {
    pub fn build_settings(&self, window: Duration) -> Settings {
        let mut settings =
            Settings { window, cache_miss_rate: self.cache_miss_rate, ..Settings::default() };
        settings.counting.cached_input = self.cached_input;
        settings
    }
}

pub fn read_sessions(path: &Path) -> Result<Trace> {
    let mut trace = Trace::read(path)?;
    trace.limit_think_times(MAX_THINK_TIME);
    Ok(trace)
}

#[derive(clap::Args)]
pub struct Args {
    /// A trace with sessions
    trace: PathBuf,
    /// What a minute is shortened to
    #[arg(long, default_value = "6s")]
    window: humantime::Duration,
    /// How many windows are measured, after the workers have started
    #[arg(long, default_value_t = 40)]
    windows: u32,
}

pub async fn run(args: Args) -> Result<()> {
    let workload = Workload::from(&read_sessions(&args.trace)?);
    println!("| Meta | Workers | Quota used | Sends refused | Cache hits | Calls | Failed calls |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for case in &AGENT_CASES {
        println!("{}", measure_case(case, &args, &workload).await?);
    }
    Ok(())
}

/// Refusals and calls are counted from the cold start, and the quota used after the ramp-up.
async fn measure_case(case: &AgentCase, args: &Args, workload: &Workload) -> Result<String> {
    let (window, redis) = (*args.window, Redis::start()?);
    let mock = RunningMock::start(case.build_settings(window)).await?;
    let config = format!("[teams.default]\nwindow = '{}'", args.window);
    let (mut processes, mut gateways) = (Vec::new(), Vec::new());
    for _ in 0..2 {
        let (coordinator, _) = process::coordinator(&config, Some(&redis))?;
        let gateway = process::start_gateway(&coordinator.url(), "meta", &mock.url())?;
        gateways.push(gateway.url());
        processes.extend([gateway, coordinator]);
    }
    let fleet = Fleet {
        gateways,
        workers: case.worker_count,
        ramp_up: META_WINDOW * case.ramp_up_windows,
        windows: case.ramp_up_windows + args.windows,
        ..Fleet::new(mock.url())
    };
    let count_ramp_up_tokens = async {
        tokio::time::sleep(window * case.ramp_up_windows).await;
        let totals = mock.statement().models[WONDER];
        (
            totals.counted_input_tokens + totals.output_tokens,
            totals.limits.tokens.unwrap_or(u64::MAX),
        )
    };
    let (report, (ramp_up_tokens, limit)) = tokio::join!(fleet.run(workload), count_ramp_up_tokens);
    let report = report?;
    Ok(format!(
        "| {} | {} | {:.1}% | {:.2}% | {:.0}% | {} | {} |",
        case.name,
        case.worker_count,
        100.0 * (report.tokens - ramp_up_tokens) as f64 / limit as f64 / f64::from(args.windows),
        100.0 * report.refused as f64 / report.sends as f64,
        100.0 * report.cache_hit_rate,
        report.served,
        report.failed,
    ))
}
