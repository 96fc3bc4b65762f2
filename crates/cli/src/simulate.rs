//! `quotapool simulate`: a trace in virtual time, through the coordinator and the usual alternatives.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use anstream::println;
use anyhow::{Context, ensure};
use clap::ValueEnum;
use quotapool_sim::{
    DEFAULT_RAMP_UP,
    replay::{Arrivals, Group, Rule, Scenario, Summary},
    trace::Trace,
};
use serde_json::json;

use crate::{
    chart,
    mock::{ProviderArgs, parse_share},
    table::{self, percent},
};

pub const DEFAULT_MAX_THINK_TIME: &str = "10m";
const MAX_WORKERS: i64 = 20_000;
const MAX_SEEDS: i64 = 100;
const FACTORS: std::ops::RangeInclusive<f64> = 0.001..=100_000.0;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool simulate --trace calls.csv --speed 3
  quotapool simulate --trace calls.csv --workers 40 --timing completion --chart quota.svg
  quotapool simulate --trace sessions.csv --workers 400 --cached-input counted")]
pub struct Args {
    /// Calls to replay: CSV or JSON Lines with a time or a session, input tokens and output tokens
    #[arg(long, env = "QUOTAPOOL_TRACE", value_name = "FILE")]
    trace: PathBuf,
    /// Replay the trace's own arrival times, this many times faster
    #[arg(long, env = "QUOTAPOOL_SPEED", default_value_t = 1.0, value_parser = parse_factor)]
    speed: f64,
    /// Instead, saturate the pool with workers that take the trace's calls or sessions in turn
    #[arg(long, env = "QUOTAPOOL_WORKERS", conflicts_with = "speed")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=MAX_WORKERS))]
    workers: Option<u16>,
    /// How long the workers are measured for
    #[arg(long, env = "QUOTAPOOL_DURATION", default_value = "1h", requires = "workers")]
    duration: humantime::Duration,
    /// Leave the start out of the figures [default: 3m with --workers, and otherwise none]
    #[arg(long, env = "QUOTAPOOL_WARM_UP")]
    warm_up: Option<humantime::Duration>,
    /// Shorten longer think times to this
    #[arg(long, env = "QUOTAPOOL_MAX_THINK_TIME", default_value = DEFAULT_MAX_THINK_TIME)]
    max_think_time: humantime::Duration,
    /// Start the workers at random within this time, stated for a window of a minute
    #[arg(long, env = "QUOTAPOOL_RAMP_UP", default_value_t = DEFAULT_RAMP_UP.into())]
    ramp_up: humantime::Duration,
    /// Reserve without session ids, as a gRPC caller that reports cached input only at commit does
    #[arg(long, env = "QUOTAPOOL_NO_SESSION_IDS")]
    no_session_ids: bool,
    /// Every call's max_output_tokens; 0 for none
    #[arg(long, env = "QUOTAPOOL_OUTPUT_CAP", value_name = "TOKENS", default_value_t = 32_768)]
    output_cap: u64,
    /// Multiply the trace's outputs
    #[arg(long, env = "QUOTAPOOL_OUTPUT_SCALE", default_value_t = 1.0, value_parser = parse_factor)]
    output_scale: f64,
    /// The fraction of calls with high priority
    #[arg(long, env = "QUOTAPOOL_HIGH_SHARE", default_value_t = 0.0, value_parser = parse_share)]
    high_share: f64,
    /// The fraction of calls with low priority
    #[arg(long, env = "QUOTAPOOL_LOW_SHARE", default_value_t = 0.0, value_parser = parse_share)]
    low_share: f64,
    /// A line for the pool's config, such as 'protected_share = 0.2'
    #[arg(long, env = "QUOTAPOOL_SET", value_name = "SETTING")]
    set: Vec<String>,
    /// The rules to compare [default: all]
    #[arg(long, env = "QUOTAPOOL_RULES", value_enum, value_delimiter = ',')]
    rules: Vec<Rule>,
    /// The same seed gives the same results
    #[arg(long, env = "QUOTAPOOL_SEED", default_value_t = 0)]
    seed: u32,
    /// Pool this many runs, with seeds from --seed up
    #[arg(long, env = "QUOTAPOOL_SEEDS", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=MAX_SEEDS))]
    seeds: u8,
    /// Draw quota used and 429s, window by window, into this SVG file
    #[arg(long, env = "QUOTAPOOL_CHART", value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Print the results as JSON
    #[arg(long, env = "QUOTAPOOL_JSON")]
    json: bool,
    #[command(flatten, next_help_heading = "The mock provider")]
    account: ProviderArgs,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.high_share + args.low_share <= 1.0,
        "--high-share and --low-share add up to more than 1"
    );
    ensure!(!args.duration.is_zero(), "--duration must be above zero");
    let mut trace = Trace::read(&args.trace)?;
    trace.limit_think_times(*args.max_think_time);
    let scenario = args.scenario();
    let rules = if args.rules.is_empty() { Rule::value_variants() } else { &args.rules };
    let seeds = u64::from(args.seed)..u64::from(args.seed) + u64::from(args.seeds);
    let results = rules.iter().map(|&rule| scenario.run(&trace, rule, seeds.clone()));
    let results = results.collect::<Result<Vec<_>, _>>()?;
    if args.json {
        println!(
            "{:#}",
            json!({ "rows": trace.rows().len(), "seed": args.seed, "seeds": args.seeds, "results": results })
        );
    } else {
        print_tables(&args, trace.rows().len(), &results);
    }
    args.chart.iter().try_for_each(|path| {
        std::fs::write(path, chart::draw(&results)?)
            .with_context(|| format!("cannot write {}", path.display()))
    })
}

impl Args {
    fn scenario(&self) -> Scenario {
        let (warm_up, duration) = (self.warm_up.map(Duration::from), *self.duration);
        Scenario {
            arrivals: match self.workers.map(usize::from) {
                Some(workers) => Arrivals::Fleet {
                    workers,
                    warm_up: warm_up.unwrap_or(Scenario::FLEET_WARM_UP),
                    duration,
                },
                None => {
                    Arrivals::OpenLoop { speed: self.speed, warm_up: warm_up.unwrap_or_default() }
                }
            },
            output_cap: Some(self.output_cap).filter(|&cap| cap > 0),
            output_scale: self.output_scale,
            high_share: self.high_share,
            low_share: self.low_share,
            ramp_up: *self.ramp_up,
            sends_session_ids: !self.no_session_ids,
            provider: self.account.settings(&[]),
            pool_settings: self.set.join("\n"),
            coordinator_count: NonZeroUsize::MIN,
        }
    }
}

pub fn rule_name(rule: Rule) -> String {
    rule.to_possible_value().expect("no rule is hidden").get_name().into()
}

fn print_tables(args: &Args, rows: usize, results: &[Summary]) {
    let load = match args.workers {
        Some(workers) => format!("{workers} workers for {}", args.duration),
        None => format!("at {} times their own pace", args.speed),
    };
    println!("{rows} calls from {}, {load}, against a mock provider.", args.trace.display());
    println!("Caps, priorities and any durations that the trace lacks are this simulation's.");
    if results[0].skipped_rows > 0 {
        println!("Rows left out as too large for any call: {}.", results[0].skipped_rows);
    }
    let header = [
        "Rule",
        "Quota used",
        "Cache hits",
        "Sends",
        "429s",
        "Failed",
        "Unfinished",
        "Mean wait",
        "Median",
        "p99",
    ];
    println!(
        "{}",
        table::numbers(
            1,
            header,
            results.iter().map(|run| [
                rule_name(run.rule),
                percent(run.quota_used),
                percent(run.cache_hit_rate),
                run.sends.to_string(),
                format!("{:.2}%", 100.0 * run.refused_share),
                run.failed.to_string(),
                run.unfinished.to_string(),
                table::seconds(run.waits.mean_seconds),
                table::seconds(run.waits.p50_seconds),
                table::seconds(run.waits.p99_seconds),
            ])
        )
    );

    let wait_row = |run: &Summary, kind: &str, group: &Group| {
        [
            rule_name(run.rule),
            format!("{kind} {}", group.name),
            group.calls.to_string(),
            table::seconds(group.waits.p50_seconds),
            table::seconds(group.waits.p99_seconds),
            table::seconds(group.waits.max_seconds),
        ]
    };
    let waits = results.iter().flat_map(|run| {
        let by_size = run.waits_by_size.iter().map(|group| wait_row(run, "input", group));
        by_size.chain(run.waits_by_priority.iter().map(|group| wait_row(run, "priority", group)))
    });
    println!(
        "{}",
        table::numbers(2, ["Rule", "Calls of", "Served", "Median wait", "p99", "Longest"], waits)
    );
}

fn parse_factor(text: &str) -> anyhow::Result<f64> {
    let factor = text.parse()?;
    ensure!(
        FACTORS.contains(&factor),
        "use a factor from {} to {}",
        FACTORS.start(),
        FACTORS.end()
    );
    Ok(factor)
}
