//! A fleet on real sockets. Unless it is a burst, each worker starts a call when its last one has ended,
//! and its think time has passed.
//!
//! The window and the limits are the mock provider's, and so is the count of tokens used.

mod provider;
mod report;
mod worker;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use quotapool_client::{Client, Priority};
use quotapool_mock::{Limits, META_WINDOW, WONDER};
use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use self::provider::{Call, Provider};
use self::report::Statistics;
pub use self::report::{LARGE_CALL_TOKENS, Report, Waits};
use self::worker::Worker;
use crate::workload::{SessionCursor, Turn};
use crate::{CallSpec, Workload};

/// The smallest output cap that the provider takes.
pub const MIN_OUTPUT_CAP: u64 = 16;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error("the mock provider did not answer")]
    Provider(#[from] reqwest::Error),
    #[error("the mock provider answered {status}: {body}")]
    UnexpectedAnswer { status: u32, body: String },
    #[error("the mock provider has no model {0}")]
    UnknownModel(String),
    #[error("no call of the workload fits the context of {context_tokens} tokens")]
    NothingFits { context_tokens: u64 },
    #[error(transparent)]
    Coordinator(#[from] quotapool_client::Error),
}

#[derive(Clone, Debug)]
pub struct Fleet {
    /// The mock's origin, without `/v1`.
    pub provider_url: String,
    /// Workers are dealt out among these; an entry may be a comma-separated list to fail over
    /// within. With none, workers only back off and retry.
    pub coordinators: Vec<String>,
    /// Base URLs of gateways in front of the mock, without `/v1`. If there are any, each call goes
    /// through a random one, and `coordinators` should be empty.
    pub gateways: Vec<String>,
    pub team: Option<String>,
    /// With none, each worker is a caller of its own.
    pub caller: Option<String>,
    pub priority: Priority,
    pub model: String,
    pub workers: usize,
    /// Workers start at random within this time, stated for a window of a minute.
    pub ramp_up: Duration,
    /// Each worker makes one call and no more.
    pub is_burst: bool,
    /// How long to send for. Calls still running then get one more window to end.
    pub windows: u32,
    /// Lowered for a call whose input leaves less of the context than this.
    pub output_cap: u64,
    pub seed: u64,
}

impl Fleet {
    /// An uncoordinated fleet on Muse Wonder.
    pub fn new(provider_url: impl Into<String>) -> Self {
        Self {
            provider_url: provider_url.into(),
            coordinators: Vec::new(),
            gateways: Vec::new(),
            team: None,
            caller: None,
            priority: Priority::Normal,
            model: WONDER.to_owned(),
            workers: 40,
            ramp_up: crate::DEFAULT_RAMP_UP,
            is_burst: false,
            windows: 3,
            output_cap: 32_768,
            seed: 0,
        }
    }

    pub async fn run(&self, workload: &Workload) -> Result<Report, FleetError> {
        let provider = Provider::new(&self.provider_url, &self.model)?;
        let (window, before) = provider.books().await?;
        let calls = self.fit(workload, before.limits)?;
        let skipped_rows = workload.calls.len() - calls.len();
        let mut clients = Vec::new();
        for url in &self.coordinators {
            clients.push(Client::connect(url).await?);
        }

        let run = Arc::new(Run {
            fleet: self.clone(),
            provider,
            window,
            context_tokens: before.limits.context_tokens,
            deadline: Instant::now() + window * self.windows,
            cursor: Mutex::new(SessionCursor::new(&calls, 0)),
            calls,
            statistics: Mutex::default(),
        });
        let mut seeds = StdRng::seed_from_u64(self.seed);
        let mut dealt = clients.iter().cycle();
        let mut workers = JoinSet::new();
        for index in 0..self.workers {
            let worker = Worker {
                run: Arc::clone(&run),
                caller: self.caller.clone().unwrap_or_else(|| format!("worker-{index}")),
                coordinator: dealt.next().cloned(),
                rng: StdRng::from_rng(&mut seeds),
            };
            workers.spawn(worker.work());
        }
        while let Ok(Some(ended)) = timeout_at(run.deadline + window, workers.join_next()).await {
            ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))?;
        }
        workers.shutdown().await;

        let (_, after) = run.provider.books().await?;
        Ok(run.statistics().report(before, after, self.windows, skipped_rows))
    }

    /// Leaves out the calls that the context cannot hold.
    fn fit(&self, workload: &Workload, limits: Limits) -> Result<Vec<CallSpec>, FleetError> {
        let context_tokens = limits.context_tokens;
        let mut calls = workload.calls.clone();
        calls.retain(|call| call.input_tokens + MIN_OUTPUT_CAP <= context_tokens);
        if calls.is_empty() { Err(FleetError::NothingFits { context_tokens }) } else { Ok(calls) }
    }
}

/// What the workers of one run share.
struct Run {
    fleet: Fleet,
    provider: Provider,
    window: Duration,
    context_tokens: u64,
    /// Nothing is sent after this.
    deadline: Instant,
    calls: Vec<CallSpec>,
    cursor: Mutex<SessionCursor>,
    statistics: Mutex<Statistics>,
}

impl Run {
    fn take_next_call(&self, previous: Option<Turn>) -> Call {
        let mut cursor = self.cursor.lock().unwrap_or_else(PoisonError::into_inner);
        let turn = cursor.take_next_turn(&self.calls, previous);
        let spec = self.calls[turn.call_index];
        let output_cap =
            self.fleet.output_cap.max(MIN_OUTPUT_CAP).min(self.context_tokens - spec.input_tokens);
        let duration = spec.duration.map(|duration| self.scaled(duration));
        Call { spec: CallSpec { duration, ..spec }, turn, output_cap }
    }

    /// Shrinks a delay meant for a one-minute window to this run's.
    fn scaled(&self, delay: Duration) -> Duration {
        delay.mul_f64(self.window.div_duration_f64(META_WINDOW))
    }

    fn statistics(&self) -> MutexGuard<'_, Statistics> {
        self.statistics.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
