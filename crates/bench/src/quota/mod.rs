//! The tables of docs/simulation.md, from the simulator, in Markdown.

mod agents;
mod waits;

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use quotapool_mock::{CapPolicy, Counting, HeaderMode, Stranger, Timing, WONDER, WindowKind};
use quotapool_sim::{
    replay::{Rule, Scenario, Summary},
    trace::Trace,
};

const FLEETS: [(&str, usize); 4] = [
    ("azure-2023-conv", 400),
    ("mooncake-conversation", 200),
    ("agents-team-24", 40),
    ("agents-long-8", 20),
];
const PROVIDERS: [(&str, WindowKind, Timing); 4] = [
    ("arrival", WindowKind::Sliding, Timing::Arrival),
    ("completion", WindowKind::Sliding, Timing::Completion),
    ("fixed", WindowKind::Fixed, Timing::Arrival),
    ("bucket", WindowKind::Bucket, Timing::Arrival),
];
const HEADERS: [(&str, HeaderMode, u64); 5] = [
    ("truthful", HeaderMode::Truthful, 0),
    ("lagging", HeaderMode::Truthful, 2),
    ("omit own call", HeaderMode::OmitOwnCall, 0),
    ("always full", HeaderMode::AlwaysFull, 0),
    ("missing", HeaderMode::Missing, 0),
];
/// The stranger leaves after this many measured windows.
const STRANGER_WINDOWS: usize = 50;

struct Table {
    traces: Vec<Trace>,
    seeds: u64,
    coordinator_count: NonZeroUsize,
}

fn cell(run: &Summary) -> String {
    let failed = if run.failed > 0 { format!(", {} failed", run.failed) } else { String::new() };
    format!("{:.1}% / {:.2}%{failed}", 100.0 * run.quota_used, 100.0 * run.refused_share)
}

fn counted(mut scenario: Scenario, window: WindowKind, timing: Timing) -> Scenario {
    scenario.provider.counting = Counting { window, timing, ..scenario.provider.counting };
    scenario
}

impl Table {
    fn run(&self, trace: usize, rule: Rule, scenario: &Scenario) -> Summary {
        self.replay(&self.traces[trace], rule, scenario)
    }

    fn replay(&self, trace: &Trace, rule: Rule, scenario: &Scenario) -> Summary {
        let scenario = Scenario { coordinator_count: self.coordinator_count, ..scenario.clone() };
        scenario.run(trace, rule, 0..self.seeds).expect("the scenario is valid")
    }

    fn row(&self, name: &str, cell: impl Fn(usize, Scenario) -> String) {
        let cells =
            FLEETS.iter().enumerate().map(|(trace, fleet)| cell(trace, Scenario::fleet(fleet.1)));
        println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
    }

    fn providers(&self, label: &str, headers: HeaderMode, lag_seconds: u64) {
        for (name, window, timing) in PROVIDERS {
            self.row(&format!("{name}{label}"), |trace, mut scenario| {
                (scenario.provider.headers, scenario.provider.header_lag) =
                    (headers, Duration::from_secs(lag_seconds));
                cell(&self.run(trace, Rule::Quotapool, &counted(scenario, window, timing)))
            });
        }
    }

    fn cap(&self) {
        for window in [WindowKind::Sliding, WindowKind::Fixed, WindowKind::Bucket] {
            let pinned = ("cap pinned", HeaderMode::Missing, 0);
            for (name, headers, lag_seconds) in [pinned].into_iter().chain(HEADERS) {
                self.row(&format!("cap charged, {window:?}, {name}"), |trace, mut scenario| {
                    scenario.provider.counting = Counting {
                        window,
                        timing: Timing::Arrival,
                        cap: CapPolicy::Refunded,
                        ..Counting::default()
                    };
                    (scenario.provider.headers, scenario.provider.header_lag) =
                        (headers, Duration::from_secs(lag_seconds));
                    if name == pinned.0 {
                        scenario.pool_settings = "output_cap = 'held'".into();
                    }
                    cell(&self.run(trace, Rule::Quotapool, &scenario))
                });
            }
        }
    }

    fn reasoning(&self) {
        for (name, window, timing) in
            PROVIDERS.into_iter().chain([("generated", WindowKind::Sliding, Timing::Generated)])
        {
            let [capped, uncapped] = [Some(32_768), None].map(|output_cap| {
                let scenario = Scenario { output_cap, output_scale: 20.0, ..Scenario::fleet(1600) };
                cell(&self.run(0, Rule::Quotapool, &counted(scenario, window, timing)))
            });
            println!("| long reasoning, {name} | {capped} with a cap | {uncapped} without | | |");
        }
    }

    /// Calls of about 500 s: each writes 30,000 tokens.
    fn long_calls(&self) {
        let rows =
            self.traces[0].rows().iter().map(|row| format!("0,{},30000\n", row.call.input_tokens));
        let text = format!("arrival_ms,input_tokens,output_tokens\n{}", String::from_iter(rows));
        let trace = Trace::parse(&text, "long calls").expect("the rows are valid");
        for (name, timing) in [("generated", Timing::Generated), ("arrival", Timing::Arrival)] {
            let scenario = counted(Scenario::fleet(1600), WindowKind::Sliding, timing);
            println!(
                "| calls of 500 s, {name} | {} | | | |",
                cell(&self.replay(&trace, Rule::Quotapool, &scenario))
            );
        }
    }

    /// With the 99th percentile of high priority's waits.
    fn priority(&self) {
        self.row("a fifth high priority", |trace, scenario| {
            let run = self.run(trace, Rule::Quotapool, &Scenario { high_share: 0.2, ..scenario });
            format!("{}, {:.2} s", cell(&run), run.waits_by_priority[0].waits.p99_seconds)
        });
    }

    /// Both together while the stranger stays, our refusals, and our use from five windows after it left.
    fn stranger(&self, headers: HeaderMode) {
        for (name, window, timing) in PROVIDERS {
            self.row(&format!("stranger, {name}"), |trace, mut scenario| {
                let active =
                    Duration::ZERO..Duration::from_secs(60 * (3 + STRANGER_WINDOWS as u64));
                scenario.provider.headers = headers;
                scenario.provider.stranger =
                    Some(Stranger { active, ..Stranger::new(WONDER, 0.25) });
                let run = self.run(trace, Rule::Quotapool, &counted(scenario, window, timing));
                let mean = |used: &[f64]| used.iter().sum::<f64>() / used.len() as f64;
                let (during, after) = run.quota_used_by_window.split_at(STRANGER_WINDOWS);
                let strangers =
                    run.stranger_used * run.quota_used_by_window.len() as f64 / during.len() as f64;
                let together = Summary { quota_used: mean(during) + strangers, ..run.clone() };
                format!("{}, then {:.0}%", cell(&together), 100.0 * mean(&after[5..]))
            });
        }
    }

    /// The mean use over the four providers, and the worst share refused.
    fn baselines(&self) {
        for rule in [
            Rule::RetryLoop,
            Rule::Headroom,
            Rule::TokenBucket,
            Rule::SlidingWindow,
            Rule::HoldUntilCommit,
        ] {
            self.row(&format!("{rule:?}"), |trace, scenario| {
                let runs = PROVIDERS.map(|(_, window, timing)| {
                    self.run(trace, rule, &counted(scenario.clone(), window, timing))
                });
                let used = runs.iter().map(|run| run.quota_used).sum::<f64>() / runs.len() as f64;
                let refused = runs.iter().map(|run| run.refused_share).fold(0.0, f64::max);
                format!("{:.0}% / {:.1}%", 100.0 * used, 100.0 * refused)
            });
        }
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Section {
    Plain,
    Lag,
    Blind,
    Cap,
    Reasoning,
    LongCalls,
    Priority,
    Stranger,
    BlindStranger,
    Bursts,
    PartLoad,
    Baselines,
    Agents,
}

#[derive(clap::Args)]
pub struct Args {
    /// The directory that holds the public traces, as CSV
    traces: PathBuf,
    #[arg(value_enum, required = true)]
    sections: Vec<Section>,
    #[arg(long, default_value_t = 5)]
    seeds: u64,
    /// How many coordinators share the calls
    #[arg(long, default_value = "1")]
    coordinators: NonZeroUsize,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let traces =
        FLEETS.iter().map(|(name, _)| Trace::read(args.traces.join(format!("{name}.csv"))));
    let table = Table {
        traces: traces.collect::<Result<_, _>>()?,
        seeds: args.seeds,
        coordinator_count: args.coordinators,
    };
    println!("| Quota used / sends refused | azure-conv | mooncake | team-24 | long-8 |");
    println!("|---|--:|--:|--:|--:|");
    for section in args.sections {
        match section {
            Section::Plain => table.providers("", HeaderMode::Truthful, 0),
            Section::Lag => table.providers(", headers lag 2 s", HeaderMode::Truthful, 2),
            Section::Blind => table.providers(", no headers", HeaderMode::Missing, 0),
            Section::Cap => table.cap(),
            Section::Reasoning => table.reasoning(),
            Section::LongCalls => table.long_calls(),
            Section::Priority => table.priority(),
            Section::Stranger => table.stranger(HeaderMode::Truthful),
            Section::BlindStranger => table.stranger(HeaderMode::Missing),
            Section::Bursts => table.bursts(),
            Section::PartLoad => table.part_load(),
            Section::Baselines => table.baselines(),
            Section::Agents => table.print_agents(&crate::agents::read_sessions(
                &args.traces.join("agent-sessions.csv"),
            )?),
        }
    }
    Ok(())
}
