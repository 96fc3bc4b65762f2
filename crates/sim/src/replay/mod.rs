//! Replays a trace in virtual time, through an admission rule, against the mock provider's books.

mod baselines;
mod coordinated;
mod engine;
mod gate;
mod oracle;
mod statistics;

use std::{num::NonZeroUsize, time::Duration};

use quotapool_mock::{Limits, Settings, WONDER};
use rayon::prelude::*;
use serde::Serialize;

pub use self::statistics::{Group, Summary};
use self::{
    baselines::Baseline, coordinated::Coordinated, engine::Engine, gate::Gate, oracle::Oracle,
};
use crate::trace::Trace;

/// How calls are let through.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Rule {
    /// The real coordinator and its script
    Quotapool,
    /// No limiter, only backoff
    RetryLoop,
    /// One sliding window at 60% of the limit
    Headroom,
    /// A token bucket that holds the output cap
    TokenBucket,
    /// One sliding window, dated at the grant, that holds the output cap
    SlidingWindow,
    /// Everything is held until a window after the commit
    HoldUntilCommit,
    /// The coordinator's order, with sight of the provider's books
    Oracle,
}

/// Figures leave out the warm-up.
#[derive(Clone, Copy, Debug)]
pub enum Arrivals {
    /// At the trace's own times, this many times faster.
    OpenLoop { speed: f64, warm_up: Duration },
    /// Each worker starts a call when its last one has ended, and its think time has passed.
    Fleet { workers: usize, warm_up: Duration, duration: Duration },
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub arrivals: Arrivals,
    /// A fleet's workers start at random within this time, stated for a window of a minute.
    pub ramp_up: Duration,
    pub output_cap: Option<u64>,
    /// Multiplies the trace's outputs.
    pub output_scale: f64,
    /// A trace records no priorities, so these shares of calls get them at random.
    pub high_share: f64,
    pub low_share: f64,
    /// Without them, callers report cached input only when they commit.
    pub sends_session_ids: bool,
    /// Calls go to its Muse Wonder, whose limits and window the rules are told.
    pub provider: Settings,
    /// Lines for the pool's table in the coordinator's config.
    pub pool_settings: String,
    /// Calls go to each coordinator in turn.
    pub coordinator_count: NonZeroUsize,
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error("no row of the trace fits a call of at most {0} tokens")]
    NothingFits(u64),
    #[error("the trace spans {0:.0?} at this speed; replay a part of it, or raise the speed")]
    TooLong(Duration),
    #[error("the trace has sessions but no arrival times; replay it with --workers")]
    NoArrivalTimes,
    #[error(transparent)]
    Config(#[from] quotapool_config::ConfigError),
    #[error("the coordinator failed a call: {0}")]
    Coordinator(String),
}

impl Scenario {
    pub const FLEET_WARM_UP: Duration = Duration::from_secs(180);

    /// A saturating fleet for an hour, against a provider that counts input on arrival.
    pub fn fleet(workers: usize) -> Self {
        let (warm_up, duration) = (Self::FLEET_WARM_UP, Duration::from_secs(3600));
        Self {
            arrivals: Arrivals::Fleet { workers, warm_up, duration },
            ramp_up: crate::DEFAULT_RAMP_UP,
            output_cap: Some(32_768),
            output_scale: 1.0,
            high_share: 0.0,
            low_share: 0.0,
            sends_session_ids: true,
            provider: Settings::counting_on_arrival(),
            pool_settings: String::new(),
            coordinator_count: NonZeroUsize::MIN,
        }
    }

    /// Runs once for each seed, and pools the runs. The same seeds give the same result.
    pub fn run(
        &self,
        trace: &Trace,
        rule: Rule,
        seeds: std::ops::Range<u64>,
    ) -> Result<Summary, ReplayError> {
        let runs = seeds.into_par_iter().map(|seed| {
            let gate: Box<dyn Gate> = match rule {
                Rule::Quotapool => Box::new(Coordinated::new(self)?),
                Rule::Oracle => Box::new(Oracle::new(&self.provider)),
                _ => {
                    // They have one sum of tokens, so a limit on input stands in for it.
                    let limits = self.limits();
                    let limits = Limits { tokens: limits.tokens.or(limits.input_tokens), ..limits };
                    Box::new(Baseline::new(rule, limits, self.provider.window))
                }
            };
            Engine::new(self, trace, gate, seed)?.run()
        });
        Ok(Summary::pool(rule, self, runs.collect::<Result<_, _>>()?))
    }

    fn limits(&self) -> Limits {
        self.provider.models[WONDER]
    }
}
