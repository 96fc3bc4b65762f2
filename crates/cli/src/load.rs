//! `quotapool load`: a lifelike team that keeps a pool busy, against the mock provider only.

use anyhow::Result;
use futures_util::future::try_join_all;
use quotapool_client::Priority;
use quotapool_sim::{Workload, fleet::Fleet};

/// Caller, priority, workers, and the input size of its calls in the built-in workload.
const TEAM: [(&str, Priority, usize, u64); 4] = [
    ("checkout", Priority::High, 12, 3_000),
    ("code-review", Priority::Normal, 6, 50_000),
    ("coding-agents", Priority::Normal, 8, 400_000),
    ("nightly-evals", Priority::Low, 10, 50_000),
];
const WINDOWS_PER_ROUND: u32 = 1_000;

#[derive(clap::Args)]
#[command(after_help = "Example:
  quotapool load --coordinator http://127.0.0.1:7411 --mock http://127.0.0.1:7414")]
pub struct Args {
    /// Coordinators whose Muse Wonder quota to spend
    // Not QUOTAPOOL_COORDINATOR, which may well be set and name a production fleet.
    #[arg(long, env = "QUOTAPOOL_DEMO_COORDINATOR", value_name = "URL[,URL]", required = true)]
    #[arg(value_delimiter = ',')]
    coordinator: Vec<String>,
    /// Where `quotapool mock` runs
    #[arg(
        long,
        env = "QUOTAPOOL_MOCK",
        value_name = "URL",
        default_value = "http://127.0.0.1:7414"
    )]
    mock: String,
}

pub async fn run(args: Args) -> Result<()> {
    let stop = crate::listen::termination()?;
    let fleet =
        Fleet { coordinators: args.coordinator, ..Fleet::new(args.mock.trim_end_matches("/v1")) };
    stop.run_until_cancelled(keep_busy(fleet)).await.unwrap_or(Ok(()))
}

/// Runs until something fails, with the provider, coordinators and team of `base`.
pub async fn keep_busy(base: Fleet) -> Result<()> {
    let fleets = TEAM.map(|(caller, priority, workers, input_tokens)| {
        let mut workload = Workload::built_in(base.seed);
        workload.calls.retain(|call| call.input_tokens == input_tokens);
        let caller = Some(caller.to_owned());
        (
            Fleet {
                caller,
                priority,
                workers,
                windows: WINDOWS_PER_ROUND,
                output_cap: 4096,
                ..base.clone()
            },
            workload,
        )
    });
    loop {
        try_join_all(fleets.iter().map(|(fleet, workload)| fleet.run(workload))).await?;
    }
}
