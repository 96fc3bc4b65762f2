//! What a replay measured. Tokens and refusals come from the provider's books.

use std::{ops::Range, time::Duration};

use quotapool_client::Priority;
use quotapool_mock::{Limits, Totals, Vendor};
use serde::Serialize;

use super::{Rule, Scenario, gate::Call};
use crate::fleet::Waits;

/// Each class's name, and the input size that it stays below.
const SIZES: [(&str, u64); 4] = [
    ("under 10K", 10_000),
    ("10K to 100K", 100_000),
    ("100K to 500K", 500_000),
    ("500K and more", u64::MAX),
];
const PRIORITIES: [(&str, Priority); 3] =
    [("high", Priority::High), ("normal", Priority::Normal), ("low", Priority::Low)];

pub(super) struct Statistics {
    measured: Range<Duration>,
    window: Duration,
    skipped_rows: usize,
    /// The provider's totals as the measured time starts, then after each window of it.
    samples: Vec<Totals>,
    /// Input tokens, priority and wait.
    waits: Vec<(u64, Priority, Duration)>,
    pub failed: u64,
    pub unfinished: u64,
}

impl Statistics {
    pub fn new(measured: Range<Duration>, window: Duration, skipped_rows: usize) -> Self {
        Self {
            measured,
            window,
            skipped_rows,
            samples: Vec::new(),
            waits: Vec::new(),
            failed: 0,
            unfinished: 0,
        }
    }

    /// Nothing, once the replay is over. It lasts a whole number of windows.
    pub fn next_sample_at(&self) -> Option<Duration> {
        let at = self.measured.start + self.window * self.samples.len() as u32;
        (at < self.measured.end + self.window).then_some(at)
    }

    pub fn sample(&mut self, totals: Totals) {
        self.samples.push(totals);
    }

    pub fn served(&mut self, now: Duration, call: &Call) {
        if now >= self.measured.start {
            self.waits.push((call.spec.input_tokens, call.priority, now - call.asked_at));
        }
    }
}

/// One rule's results, pooled over seeds.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub rule: Rule,
    /// The use of the limit that binds, as a fraction. Where a provider publishes that it charges
    /// caps, they count. On Meta's mock they never do.
    pub quota_used: f64,
    /// The same for the stranger, if there is one.
    pub stranger_used: f64,
    /// The fraction of the input that was read from the cache.
    pub cache_hit_rate: f64,
    pub sends: u64,
    pub refused: u64,
    pub refused_share: f64,
    /// Calls given up after their last attempt, warm-up included.
    pub failed: u64,
    /// Calls that were waiting or running at the end.
    pub unfinished: u64,
    /// Rows too large for any call.
    pub skipped_rows: usize,
    pub waits: Waits,
    pub waits_by_size: Vec<Group>,
    pub waits_by_priority: Vec<Group>,
    pub quota_used_by_window: Vec<f64>,
    pub refused_by_window: Vec<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Group {
    pub name: &'static str,
    pub calls: usize,
    #[serde(flatten)]
    pub waits: Waits,
}

impl Summary {
    pub(super) fn pool(rule: Rule, scenario: &Scenario, runs: Vec<Statistics>) -> Self {
        let windows = runs[0].samples.len() - 1;
        let growth = |total: fn(&Totals) -> u64, from: usize, to: usize| -> u64 {
            runs.iter().map(|run| total(&run.samples[to]) - total(&run.samples[from])).sum()
        };
        let by_window = |total| (0..windows).map(move |at| growth(total, at, at + 1) as f64);
        let Limits { requests, tokens, input_tokens, output_tokens, .. } = scenario.limits();
        let combined: fn(&Totals) -> u64 = match scenario.provider.vendor {
            Vendor::Meta => |totals| totals.counted_input_tokens + totals.output_tokens,
            _ => |totals| {
                totals.counted_input_tokens + totals.output_tokens + totals.unused_cap_tokens
            },
        };
        let counts_requests = tokens.is_none() || scenario.provider.vendor != Vendor::Meta;
        let limits = [
            (tokens, combined),
            (input_tokens, |totals| totals.counted_input_tokens),
            (output_tokens, |totals| totals.output_tokens),
            (counts_requests.then_some(requests), |totals| totals.accepted),
        ];
        let fullness = |(limit, used): &(u64, _)| growth(*used, 0, windows) as f64 / *limit as f64;
        let (limit, used) = limits
            .into_iter()
            .filter_map(|(limit, used)| Some((limit?, used)))
            .max_by(|one, other| fullness(one).total_cmp(&fullness(other)))
            .expect("requests count where tokens do not");
        let pooled_limit = limit as f64 * runs.len() as f64;
        // A trace is given a spare window to finish in, which it may not need.
        let needed = windows - usize::from(windows > 1 && growth(used, windows - 1, windows) == 0);
        let share = |total| growth(total, 0, windows) as f64 / pooled_limit / needed as f64;
        let refused = growth(|totals| totals.refused, 0, windows);
        let sends = refused + growth(|totals| totals.accepted, 0, windows);

        let group = |name, belongs: &dyn Fn(u64, Priority) -> bool| {
            let all = runs.iter().flat_map(|run| &run.waits);
            let mut waits: Vec<_> =
                all.filter(|call| belongs(call.0, call.1)).map(|call| call.2).collect();
            Group { name, calls: waits.len(), waits: Waits::of(&mut waits) }
        };
        let size_of = |input| SIZES.iter().find(|(_, below)| input < *below).map(|(name, _)| *name);
        let by_size = SIZES.map(|(name, _)| group(name, &|input, _| size_of(input) == Some(name)));
        let by_priority =
            PRIORITIES.map(|(name, wanted)| group(name, &|_, priority| priority == wanted));
        Self {
            rule,
            quota_used: share(used),
            stranger_used: share(|totals| totals.stranger_tokens),
            cache_hit_rate: growth(|totals| totals.cached_input_tokens, 0, windows) as f64
                / growth(|totals| totals.input_tokens, 0, windows).max(1) as f64,
            sends,
            refused,
            refused_share: refused as f64 / sends.max(1) as f64,
            failed: runs.iter().map(|run| run.failed).sum(),
            unfinished: runs.iter().map(|run| run.unfinished).sum(),
            skipped_rows: runs[0].skipped_rows,
            waits: group("all", &|_, _| true).waits,
            waits_by_size: by_size.into_iter().filter(|group| group.calls > 0).collect(),
            waits_by_priority: by_priority.into_iter().filter(|group| group.calls > 0).collect(),
            quota_used_by_window: by_window(used).map(|used| used / pooled_limit).collect(),
            refused_by_window: by_window(|totals| totals.refused)
                .map(|count| count / runs.len() as f64)
                .collect(),
        }
    }
}
