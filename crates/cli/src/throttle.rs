//! `quotapool throttle`.

use std::time::Duration;

use anyhow::{Result, ensure};
use quotapool_client::proto::{ThrottleRequest, ThrottleStatus};

use crate::{connect, mock::parse_share};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool throttle nightly-evals --share 0.05 --for 30m
  quotapool throttle nightly-evals --share 0 --for 1h
  quotapool throttle nightly-evals --clear

With authentication on, it needs an admin's token.")]
pub struct Args {
    /// The caller, as `status` names it
    caller: String,
    /// The most of each pool that it may use; 0 stops it. Its calls wait for room
    #[arg(long, env = "QUOTAPOOL_SHARE", value_parser = parse_share, required_unless_present = "clear", requires = "duration")]
    share: Option<f64>,
    /// How long the throttle lasts, up to a week
    #[arg(long = "for", env = "QUOTAPOOL_FOR", value_name = "DURATION")]
    duration: Option<humantime::Duration>,
    /// End the caller's throttle now
    #[arg(long, env = "QUOTAPOOL_CLEAR", conflicts_with_all = ["share", "duration"])]
    clear: bool,
    #[command(flatten)]
    connect: connect::Args,
}

pub async fn run(args: Args) -> Result<()> {
    let (share, duration) =
        (args.share.unwrap_or_default(), args.duration.map_or(Duration::ZERO, Into::into));
    ensure!(
        args.clear || !duration.is_zero(),
        "--for must be above zero; use --clear to end a throttle"
    );
    let (client, team) = (args.connect.builder()?.build()?, args.connect.team.unwrap_or_default());
    let request = ThrottleRequest {
        team: team.clone(),
        caller: args.caller.clone(),
        share,
        duration: Some(duration.try_into()?),
    };
    let warning = client.throttle(request).await?.warning;
    let pools = client.status(&team).await.unwrap_or_default().pools;
    let is_seen =
        pools.iter().flat_map(|pool| &pool.callers).any(|caller| caller.caller == args.caller);
    match args.clear {
        true => println!("{} is not throttled now.", args.caller),
        false => println!(
            "{}",
            ThrottleStatus {
                caller: args.caller,
                share,
                remaining_seconds: duration.as_secs_f64()
            }
            .describe()
        ),
    }
    if !args.clear && !is_seen {
        eprintln!(
            "That caller is idle, or its name is mistyped: `quotapool status` does not list it just now."
        );
    }
    if !warning.is_empty() {
        eprintln!("{warning}");
    }
    Ok(())
}
