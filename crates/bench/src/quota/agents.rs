//! Agent sessions, with a prompt cache, from a pool that has learned nothing.

use std::time::Duration;

use quotapool_mock::META_WINDOW;
use quotapool_sim::{
    replay::{Arrivals, Rule, Scenario},
    trace::Trace,
};

use super::{Table, cell};
use crate::agents::AGENT_CASES;

const MEASURED_TIME: Duration = Duration::from_hours(1);
/// Enough that the queue outlasts the cache, and every turn misses.
const OVERLOAD_WORKER_COUNT: usize = 800;

impl Table {
    /// Each cell is the quota used, the sends refused, the cache's hit rate and the calls served a minute.
    pub fn print_agents(&self, trace: &Trace) {
        println!(
            "| Meta | With session ids | Without | {OVERLOAD_WORKER_COUNT} workers at once | A retry loop |"
        );
        for case in &AGENT_CASES {
            let ramp_up = META_WINDOW * case.ramp_up_windows;
            let scenario = Scenario {
                arrivals: Arrivals::Fleet {
                    workers: case.worker_count,
                    warm_up: ramp_up,
                    duration: MEASURED_TIME,
                },
                ramp_up,
                provider: case.build_settings(META_WINDOW),
                ..Scenario::fleet(0)
            };
            let overload = Scenario {
                arrivals: Arrivals::Fleet {
                    workers: OVERLOAD_WORKER_COUNT,
                    warm_up: Duration::ZERO,
                    duration: MEASURED_TIME,
                },
                ramp_up: quotapool_sim::DEFAULT_RAMP_UP,
                ..scenario.clone()
            };
            let runs = [
                (Rule::Quotapool, scenario.clone()),
                (Rule::Quotapool, Scenario { sends_session_ids: false, ..scenario.clone() }),
                (Rule::Quotapool, overload),
                (Rule::RetryLoop, scenario),
            ];
            let cells = runs.map(|(rule, scenario)| {
                let run = self.replay(trace, rule, &scenario);
                let calls_per_minute =
                    (run.sends - run.refused) / self.seeds / (MEASURED_TIME.as_secs() / 60);
                format!("{}, {:.0}%, {calls_per_minute}", cell(&run), 100.0 * run.cache_hit_rate)
            });
            println!("| {}, {} workers | {} |", case.name, case.worker_count, cells.join(" | "));
        }
    }
}
