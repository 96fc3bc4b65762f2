//! The real coordinator as a gate.

use std::{collections::HashMap, time::Duration};

use clap::ValueEnum;
use quotapool_client::proto::{
    CommitRequest, ProviderResponse, RenewRequest, ReserveRequest, Usage,
};
use quotapool_config::Config;
use quotapool_coordinator::{Outcome, Request, ledger::Key};
use quotapool_mock::{Books, RateHeaders, WONDER};

use super::{
    ReplayError, Scenario,
    gate::{Call, Gate},
};
use crate::cluster::{EmbeddedBackend, SimulatedCluster};

/// Fewer, larger batches make a replay quick. The added delay counts against the coordinator.
const BATCHES_PER_WINDOW: u32 = 1200;
/// As the client does.
const RENEWALS_PER_LEASE: u32 = 3;

pub(super) struct Coordinated {
    /// Only reserves are labelled.
    cluster: SimulatedCluster<Option<Call>, EmbeddedBackend>,
    coordinator_count: usize,
    /// Reservation ids, by call number.
    open: HashMap<u64, String>,
    renew_every: Duration,
    renew_at: Duration,
    /// The highest call number at the last round of renewals; later calls need none yet.
    renew_up_to: u64,
    sends_session_ids: bool,
    failure: Option<String>,
}

impl Coordinated {
    pub fn new(scenario: &Scenario) -> Result<Self, ReplayError> {
        let window = scenario.provider.window;
        let vendor = scenario.provider.vendor.to_possible_value().expect("no vendor is hidden");
        let pool = format!("provider = '{}'\n{}", vendor.get_name(), scenario.pool_settings);
        let text = crate::config_text("default", window, scenario.limits()) + &pool;
        let config = Config::parse(&text, "the pool's settings")?;
        let renew_every = config.teams["default"].lease / RENEWALS_PER_LEASE;
        let mut cluster = SimulatedCluster::new(config.clone(), EmbeddedBackend::default());
        (cluster.min_call_interval, cluster.is_store_shared) = (window / BATCHES_PER_WINDOW, false);
        let coordinator_count = scenario.coordinator_count.get();
        (0..coordinator_count).for_each(|_| _ = cluster.start(&config));
        Ok(Self {
            cluster,
            coordinator_count,
            open: HashMap::new(),
            renew_every,
            renew_at: renew_every,
            renew_up_to: 0,
            sends_session_ids: scenario.sends_session_ids,
            failure: None,
        })
    }

    fn send(&mut self, number: u64, request: Result<Request, impl ToString>, label: Option<Call>) {
        let coordinator = number as usize % self.coordinator_count;
        match request {
            Ok(request) => drop(self.cluster.submit(coordinator, request, label)),
            Err(status) => self.failure = Some(status.to_string()),
        }
    }

    fn renew(&mut self, number: u64, provider: Option<ProviderResponse>) {
        let request =
            RenewRequest { reservation_id: self.open[&number].clone(), provider, expire: false };
        self.send(number, self.cluster.validator.validate_renew(request), None);
    }

    fn commit(&mut self, call: &Call, usage: Option<Usage>, provider: Option<ProviderResponse>) {
        let reservation_id = self.open.remove(&call.number).expect("the call was granted");
        self.send(
            call.number,
            self.cluster.validator.validate_commit(CommitRequest {
                reservation_id,
                usage,
                provider,
                ..Default::default()
            }),
            None,
        );
    }

    fn renew_long_calls(&mut self) {
        let mut due: Vec<_> =
            self.open.keys().copied().filter(|&number| number <= self.renew_up_to).collect();
        due.sort_unstable();
        due.into_iter().for_each(|number| self.renew(number, None));
        self.renew_up_to = self.open.keys().copied().max().unwrap_or(0);
        self.renew_at += self.renew_every;
        // Nothing files usage here.
        self.cluster.backend.store.keyspace.remove(Key::Usage.format_name("default").as_bytes());
    }
}

fn response(
    status: u32,
    headers: Option<RateHeaders>,
    retry_after: Option<Duration>,
) -> ProviderResponse {
    let retry_after =
        retry_after.map(|wait| ("retry-after".into(), wait.as_secs_f64().ceil().to_string()));
    let headers = headers.into_iter().flat_map(RateHeaders::to_pairs).chain(retry_after).collect();
    ProviderResponse { status, headers, error_body: String::new() }
}

impl Gate for Coordinated {
    fn ask(&mut self, call: Call) {
        let session = call.prefix.filter(|_| self.sends_session_ids);
        let request = ReserveRequest {
            model: WONDER.into(),
            input_tokens: call.spec.input_tokens,
            max_output_tokens: call.output_cap.unwrap_or(0),
            request_id: Some(format!("{} {}", call.number, call.attempt)),
            priority: call.priority.into(),
            session_id: session.map(|prefix| prefix.digest.to_string()).unwrap_or_default(),
            ..Default::default()
        };
        self.send(call.number, self.cluster.validator.validate_reserve(request, None), Some(call));
    }

    fn accepted(&mut self, call: &Call, headers: Option<RateHeaders>) {
        self.renew(call.number, Some(response(200, headers, None)));
    }

    fn finished(&mut self, call: &Call) {
        let usage = Usage {
            input_tokens: call.spec.input_tokens,
            output_tokens: call.spec.output_tokens,
            cached_input_tokens: call.cached_tokens,
        };
        self.commit(call, Some(usage), None);
    }

    fn refused(
        &mut self,
        call: &Call,
        headers: Option<RateHeaders>,
        retry_after: Option<Duration>,
    ) {
        self.commit(call, None, Some(response(429, headers, retry_after)));
    }

    fn run_until(
        &mut self,
        limit: Duration,
        _: &mut Books,
    ) -> Result<(Duration, Vec<Call>), ReplayError> {
        if self.cluster.now() >= self.renew_at {
            self.renew_long_calls();
        }
        let mut granted = Vec::new();
        for (label, outcome) in self.cluster.run_until(limit.min(self.renew_at)) {
            match (label, outcome) {
                (Some(call), Outcome::Granted(grant)) => {
                    self.open.insert(call.number, grant.reservation_id);
                    granted.push(call);
                }
                (_, Outcome::Failed(status)) => self.failure = Some(status.message),
                // A call that finds the queue full is never served, and is reported as such.
                _ => {}
            }
        }
        self.failure.take().map_or(Ok((self.cluster.now(), granted)), |failure| {
            Err(ReplayError::Coordinator(failure))
        })
    }
}
