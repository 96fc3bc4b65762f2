//! Benchmarks quotapool beside Limitador, as separate processes over loopback. It needs Linux.

mod agents;
mod baseline;
mod cycles;
mod gateway;
mod history;
mod pools;
mod probes;
mod process;
mod quota;
mod recordings;

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use comfy_table::{Table, presets};
use serde_json::json;

use self::{
    cycles::{Case, Figures},
    probes::Probe,
};

/// With no case, probe or soak named, runs every case and probe.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    instead: Option<Instead>,
    #[arg(long, value_enum, value_delimiter = ',')]
    cases: Vec<Case>,
    #[arg(long, value_enum, value_delimiter = ',')]
    probes: Vec<Probe>,
    /// Watch memory through this long at full speed
    #[arg(long)]
    soak: Option<humantime::Duration>,
    /// How often each case runs; the run with the median rate is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// How long each run is measured for
    #[arg(long, default_value = "3s")]
    duration: humantime::Duration,
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Instead {
    /// Print how much of the quota is used, in simulation
    Quota(quota::Args),
    /// Run agent sessions in real time, through two gateways and two coordinators on Redis
    Agents(agents::Args),
    /// Replay recorded provider traffic through the mock and a gateway, and print each disagreement
    Recordings(recordings::Args),
}

fn main() -> Result<ExitCode> {
    if std::env::var_os(process::IS_SERVER).is_some() {
        return Ok(quotapool::main());
    }
    rlimit::increase_nofile_limit(u64::MAX)?;
    tokio::runtime::Runtime::new()?.block_on(run(Args::parse()))?;
    Ok(ExitCode::SUCCESS)
}

async fn run(mut args: Args) -> Result<()> {
    match args.instead {
        Some(Instead::Quota(args)) => return quota::run(args),
        Some(Instead::Agents(args)) => return agents::run(args).await,
        Some(Instead::Recordings(args)) => return recordings::run(args).await,
        None => {}
    }
    if args.cases.is_empty() && args.probes.is_empty() && args.soak.is_none() {
        (args.cases, args.probes) = (Case::value_variants().into(), Probe::value_variants().into());
    }
    let is_peers = |case: &Case| matches!(case, Case::LimitadorSingle | Case::LimitadorMany);
    let limitador = args.cases.iter().any(is_peers).then(baseline::build_limitador).flatten();
    if limitador.is_none() && args.cases.iter().any(is_peers) {
        eprintln!("Limitador did not build, so its cases and the ratios against it are left out.");
        args.cases.retain(|case| !is_peers(case));
    }

    let mut runs = BTreeMap::<Case, Vec<Figures>>::new();
    for case in args.cases.repeat(args.rounds.into()) {
        let figures = case.measure(*args.duration, &limitador.clone().unwrap_or_default()).await?;
        eprintln!("{case:?}: {:.0} a second", figures.per_second);
        runs.entry(case).or_default().push(figures);
    }
    let cases = BTreeMap::from_iter(runs.into_iter().map(|(case, mut runs)| {
        runs.sort_by(|a, b| a.per_second.total_cmp(&b.per_second));
        (case, runs[runs.len() / 2])
    }));
    let mut readings = BTreeMap::new();
    for probe in args.probes {
        eprintln!("{probe:?}");
        readings.extend(probe.read().await?);
    }
    if let Some(duration) = args.soak {
        readings.extend(probes::soak(*duration).await?);
    }

    let ratios = baseline::ratios(&cases);
    if args.json {
        println!("{:#}", json!({ "ratios": ratios, "cases": cases, "readings": readings }));
        return Ok(());
    }
    println!("{}", table(&cases));
    ratios.iter().chain(&readings).for_each(|(name, value)| println!("{name:24}{value:10.2}"));
    Ok(())
}

fn table(cases: &BTreeMap<Case, Figures>) -> Table {
    let header = [
        "Case",
        "Callers",
        "Cycles/s",
        "p50 µs",
        "p99 µs",
        "Server CPU µs",
        "Redis CPU µs",
        "Server MB",
        "Redis MB",
    ];
    let rows = cases.iter().map(|(case, run)| {
        let whole = [run.callers as f64, run.per_second, run.p50_us as f64, run.p99_us as f64];
        let fine = [run.server_cpu_us, run.redis_cpu_us, run.server_mb, run.redis_mb];
        let cells = whole
            .map(|cell| format!("{cell:.0}"))
            .into_iter()
            .chain(fine.map(|cell| format!("{cell:.1}")));
        Vec::from_iter([format!("{case:?}")].into_iter().chain(cells))
    });
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    table
}
