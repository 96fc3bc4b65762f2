//! How long calls wait when the team is under its limit. Waits include the way to the provider.

use std::time::Duration;

use quotapool_mock::{HeaderMode, Limits, META_WINDOW};
use quotapool_sim::{
    replay::{Arrivals, Rule, Scenario},
    trace::Trace,
};

use super::Table;

const BURST_CALLS: u32 = 1500;
const BURST_LENGTH: Duration = Duration::from_secs(10);
const BURST_INTERVAL: Duration = Duration::from_secs(600);
/// Half of the limit on requests, for five minutes.
const STEADY_GAP: Duration = Duration::from_millis(40);
const STEADY_CALLS: u32 = 7500;
const STEADY_WARM_UP: Duration = Duration::from_secs(10);

fn open_loop(speed: f64, warm_up: Duration) -> Scenario {
    Scenario { arrivals: Arrivals::OpenLoop { speed, warm_up }, ..Scenario::fleet(0) }
}

/// The trace's mean demand at its own pace, as a share of the limit that binds.
fn load_of(trace: &Trace) -> f64 {
    let (rows, limits) = (trace.rows(), Limits::WONDER);
    let tokens: u64 = rows.iter().map(|row| row.call.input_tokens + row.call.output_tokens).sum();
    let by_tokens = limits.tokens.map_or(0.0, |limit| tokens as f64 / limit as f64);
    let windows = rows[rows.len() - 1].arrival.div_duration_f64(META_WINDOW);
    by_tokens.max(rows.len() as f64 / limits.requests as f64) / windows
}

impl Table {
    /// Calls of azure-conv's sizes.
    pub fn bursts(&self) {
        let burst = |start: Duration| {
            (0..BURST_CALLS).map(move |call| start + BURST_LENGTH * call / BURST_CALLS)
        };
        let (chat, day) = (&self.traces[0], Duration::from_secs(24 * 3600));
        let cases = [
            ("the first burst", chat.at_times(burst(Duration::ZERO)), Duration::ZERO),
            (
                "the next five",
                chat.at_times((0..6).flat_map(|index| burst(BURST_INTERVAL * index))),
                BURST_INTERVAL,
            ),
            (
                "after a day idle",
                chat.at_times([Duration::ZERO, day].into_iter().flat_map(burst)),
                day,
            ),
            (
                "steady, after 10 s",
                chat.at_times((0..STEADY_CALLS).map(|call| STEADY_GAP * call)),
                STEADY_WARM_UP,
            ),
        ];
        for (name, trace, warm_up) in cases {
            let cells = [HeaderMode::Truthful, HeaderMode::AlwaysFull].map(|headers| {
                let mut scenario = open_loop(1.0, warm_up);
                scenario.provider.headers = headers;
                let run = self.replay(&trace, Rule::Quotapool, &scenario);
                let (p95, longest) = (run.waits.p95_seconds, run.waits.max_seconds);
                format!(
                    "{headers:?}: p95 {p95:.2} s, longest {longest:.2} s, {} refused",
                    run.refused
                )
            });
            println!("| {name} | {} | | |", cells.join(" | "));
        }
    }

    /// Our mean wait, and then the oracle's, on each trace's own arrival times.
    pub fn part_load(&self) {
        for load in [0.3, 0.6, 0.85] {
            self.row(&format!("{:.0}% load", 100.0 * load), |trace, _| {
                let scenario = open_loop(load / load_of(&self.traces[trace]), Duration::ZERO);
                let [ours, oracle] =
                    [Rule::Quotapool, Rule::Oracle].map(|rule| self.run(trace, rule, &scenario));
                let (wait, least) = (ours.waits.mean_seconds, oracle.waits.mean_seconds);
                format!("{wait:.2} s / {least:.2} s, {} refused", ours.refused)
            });
        }
    }
}
