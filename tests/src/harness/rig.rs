//! Coordinators on a clock that the test moves, over either store.

use std::{collections::BTreeMap, time::Duration};

use quotapool_config::Config;
use quotapool_coordinator::{
    Error, Outcome, Request, RequestValidator,
    ledger::{Script, ScriptCall, StoreError},
};
use quotapool_proto::{
    CancelRequest, CommitRequest, Denial, GetStatusResponse, Grant, PoolStatus, RenewRequest,
    ReserveRequest,
};
use quotapool_sim::cluster::{Backend, EPOCH, EmbeddedBackend, Exchange, SimulatedCluster};
use quotapool_store::{RedisStore, get_source};
use tonic::Code;

use super::{RedisServer, WONDER, secs};

/// Defines each test twice, in a module of its name: on Redis, and on the embedded store.
macro_rules! on_both_stores {
    ($(fn $name:ident($store:ident) $body:block)+) => {$(
        mod $name {
            use super::*;

            fn run($store: Store) $body

            #[test]
            fn on_redis() {
                run(Store::redis());
            }

            #[test]
            fn embedded() {
                run(Store::embedded());
            }
        }
    )+};
}
pub(crate) use on_both_stores;

pub enum Store {
    Embedded(EmbeddedBackend),
    Redis(Box<ClockedRedis>),
}

/// Runs the scripts with two edits: the time comes from the last arguments, and notifications go into a list.
pub struct ClockedRedis {
    pub server: RedisServer,
    /// The ledger's time when the test begins.
    pub epoch: Duration,
    redis: RedisStore,
    connection: redis::Connection,
    runtime: tokio::runtime::Runtime,
}

impl Store {
    pub fn embedded() -> Self {
        Self::Embedded(EmbeddedBackend::default())
    }

    pub fn redis() -> Self {
        let server = RedisServer::start();
        let redis = RedisStore::with_scripts(server.url().parse().unwrap(), |script| {
            let has_clock = !matches!(script, Script::History);
            assert_eq!(get_source(script).matches("call('TIME')").count(), usize::from(has_clock));
            let clocked = get_source(script)
                .replace("call('TIME')", "{ table.remove(ARGV), table.remove(ARGV) }");
            clocked.replace("'PUBLISH', 'quotapool:wake', ", "'RPUSH', 'notifications', ")
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        Self::Redis(Box::new(ClockedRedis {
            epoch: EPOCH,
            redis,
            connection: server.connect(),
            runtime,
            server,
        }))
    }

    pub fn clocked(&mut self) -> &mut ClockedRedis {
        let Self::Redis(store) = self else { panic!("this test needs Redis") };
        store
    }
}

impl ClockedRedis {
    pub fn run(&mut self, call: &ScriptCall, now: Duration) -> Result<Vec<u8>, StoreError> {
        let time = self.epoch + now;
        let clock = [time.subsec_micros().to_string(), time.as_secs().to_string()];
        let clock = clock.iter().map(String::as_bytes).filter(|_| call.script != Script::History);
        let arguments = call.arguments.iter().chain(clock).collect();
        self.runtime.block_on(self.redis.run_script(ScriptCall { arguments, ..call.clone() }))
    }
}

impl Backend for Store {
    fn exchange(&mut self, coordinator: usize, call: ScriptCall, now: Duration) -> Exchange {
        let exchange = match self {
            Self::Embedded(store) => store.exchange(coordinator, call, now),
            Self::Redis(store) => {
                let result = store.run(&call, now);
                // Most calls name no recipient, and need no second round trip.
                let header = String::from_utf8_lossy(call.arguments.iter().next().unwrap());
                let mut notifications = Vec::new();
                if header.contains("notifies") {
                    let mut take_notifications = redis::pipe();
                    take_notifications.lrange("notifications", 0, -1).del("notifications").ignore();
                    (notifications,) = take_notifications.query(&mut store.connection).unwrap();
                }
                Exchange { result, delay: Duration::ZERO, notifications }
            }
        };
        assert!(exchange.result.is_ok(), "the script failed: {:?}", exchange.result);
        exchange
    }
}

/// Names a request until its outcome is taken.
pub type Label = u64;

pub struct Rig<B = Store> {
    pub cluster: SimulatedCluster<Label, B>,
    /// Requests go to this coordinator.
    pub at: usize,
    /// With the time that each arrived.
    pub outcomes: BTreeMap<Label, (Duration, Outcome)>,
    labels: Label,
}

/// Two coordinators on real Redis.
pub fn rig(config: &str) -> Rig {
    Rig::new(Store::redis(), config)
}

impl<B: Backend> Rig<B> {
    /// Two coordinators.
    pub fn new(store: B, config: &str) -> Self {
        let config = Config::parse(config, "test.toml").unwrap();
        let mut cluster = SimulatedCluster::new(config.clone(), store);
        cluster.start(&config);
        cluster.start(&config);
        let mut rig = Self { cluster, at: 0, outcomes: BTreeMap::new(), labels: 0 };
        rig.advance(0);
        rig
    }

    pub fn now(&self) -> Duration {
        self.cluster.now()
    }

    pub fn at(&mut self, coordinator: usize) -> &mut Self {
        self.at = coordinator;
        self
    }

    /// Runs until `limit` or some outcomes, and says whether there were any.
    pub fn step(&mut self, limit: Duration) -> bool {
        let outcomes = self.cluster.run_until(limit);
        let (now, any) = (self.now(), !outcomes.is_empty());
        self.outcomes.extend(outcomes.into_iter().map(|(label, outcome)| (label, (now, outcome))));
        any
    }

    pub fn advance(&mut self, seconds: impl Into<f64>) {
        let limit = self.now() + secs(seconds);
        while self.step(limit) {}
    }

    fn label(&mut self) -> Label {
        self.labels += 1;
        self.labels
    }

    pub fn send(
        &mut self,
        check: impl FnOnce(&RequestValidator) -> Result<Request, Error>,
    ) -> Label {
        let label = self.label();
        match check(&self.cluster.validator) {
            Ok(request) => drop(self.cluster.submit(self.at, request, label)),
            Err(status) => drop(self.outcomes.insert(label, (self.now(), Outcome::Failed(status)))),
        }
        label
    }

    /// Sends a reserve as its `caller`, if the config declares that one.
    pub fn begin(&mut self, mut request: ReserveRequest) -> Label {
        let config = self.cluster.validator.config.clone();
        let caller = config.callers.values().find(|caller| *caller.name == request.caller).cloned();
        request.request_id.get_or_insert(format!("request {}", self.labels));
        self.send(|_| RequestValidator::new(config, caller).validate_reserve(request, None))
    }

    /// Moves the clock until a request has its outcome.
    pub fn outcome(&mut self, label: Label) -> Outcome {
        let limit = self.now() + secs(3600);
        while !self.outcomes.contains_key(&label) {
            assert!(self.step(limit), "no outcome in an hour");
        }
        self.outcomes.remove(&label).unwrap().1
    }

    pub fn reserve(&mut self, request: ReserveRequest) -> Outcome {
        let label = self.begin(request);
        self.outcome(label)
    }

    /// When a reserve was granted, which must be so by now.
    #[track_caller]
    pub fn granted_at(&self, label: Label) -> Duration {
        match self.outcomes.get(&label) {
            Some((at, Outcome::Granted(_))) => *at,
            other => panic!("expected a grant by {:?}, got {other:?}", self.now()),
        }
    }

    /// Reserves, and returns the reservation id.
    pub fn grant(&mut self, request: ReserveRequest) -> String {
        self.reserve(request).granted().reservation_id
    }

    pub fn commit(&mut self, request: CommitRequest) -> Outcome {
        let label = self.send(|validator| validator.validate_commit(request));
        self.outcome(label)
    }

    pub fn cancel(&mut self, id: &str) -> Outcome {
        let label = self.send(|validator| {
            validator.validate_cancel(CancelRequest { reservation_id: id.into() })
        });
        self.outcome(label)
    }

    pub fn renew(&mut self, id: &str) -> Outcome {
        let label = self.send(|validator| {
            validator.validate_renew(RenewRequest {
                reservation_id: id.into(),
                provider: None,
                expire: false,
            })
        });
        self.outcome(label)
    }

    pub fn pool(&mut self) -> PoolStatus {
        self.pool_of(WONDER)
    }

    pub fn pool_of(&mut self, model: &str) -> PoolStatus {
        self.pools().into_iter().find(|pool| pool.model == model).unwrap()
    }

    pub fn pools(&mut self) -> Vec<PoolStatus> {
        self.get_status().pools
    }

    pub fn get_status(&mut self) -> GetStatusResponse {
        let label = self.label();
        self.cluster.status(self.at, label);
        match self.outcome(label) {
            Outcome::Status(status) => status,
            other => panic!("expected a status, got {other:?}"),
        }
    }

    /// Requests, and tokens used or held.
    pub fn usage(&mut self) -> (u64, u64) {
        let pool = self.pool();
        (pool.requests_used, pool.tokens_used + pool.tokens_held)
    }
}

pub trait Expecting {
    fn granted(self) -> Grant;
    fn denied(self) -> Denial;
    fn charged(self) -> u64;
    fn failed(self, code: Code) -> String;
}

impl Expecting for Outcome {
    #[track_caller]
    fn granted(self) -> Grant {
        let Outcome::Granted(grant) = self else { panic!("expected a grant, got {self:?}") };
        grant
    }

    #[track_caller]
    fn denied(self) -> Denial {
        let Outcome::Denied(denial) = self else { panic!("expected a denial, got {self:?}") };
        denial
    }

    #[track_caller]
    fn charged(self) -> u64 {
        match self {
            Outcome::Committed { charged_tokens } => charged_tokens,
            Outcome::Cancelled => 0,
            other => panic!("expected a settlement, got {other:?}"),
        }
    }

    #[track_caller]
    fn failed(self, code: Code) -> String {
        match self {
            Outcome::Failed(error) if Code::from(error.kind.to_code()) == code => error.message,
            other => panic!("expected {code:?}, got {other:?}"),
        }
    }
}

pub fn retry_after(denial: Denial) -> f64 {
    Duration::try_from(denial.retry_after.unwrap()).unwrap().as_secs_f64()
}
