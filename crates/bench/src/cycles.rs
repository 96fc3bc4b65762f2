//! Callers that each reserve and commit, again and again.

use std::{
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use hdrhistogram::Histogram;
use quotapool_client::{
    Client, Priority, Request, Usage,
    proto::{
        CommitRequest, ProviderResponse, ReserveRequest, quota_client::QuotaClient,
        reserve_response::Outcome,
    },
};
use serde::Serialize;
use tokio::task::JoinSet;
use tonic::transport::{Channel, Endpoint};

use crate::{
    pools::{self, MODELS, TEAMS},
    process::{self, Process, Redis, free_port},
};

/// A window of 2 s, and a warm-up longer than that, so that the figures include forgetting.
pub const STEADY: &str = "window = '2s'";
const WARM_UP: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Case {
    LimitadorSingle,
    LimitadorMany,
    Single,
    Stream,
    ThreeCoordinators,
    Unary,
    ManyPools,
    NoBacklog,
    Backlog,
    Embedded,
}

#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    pub callers: usize,
    pub per_second: f64,
    pub p50_us: u64,
    pub p99_us: u64,
    pub server_cpu_us: f64,
    pub redis_cpu_us: f64,
    pub server_mb: f64,
    pub redis_mb: f64,
}

/// One call, of a size and a caller of its own.
struct Call {
    caller: String,
    max_output_tokens: u64,
    estimate: u64,
    usage: Usage,
}

impl Call {
    fn new(draw: usize) -> Self {
        let (estimate, max_output_tokens) = (100 + draw as u64 % 9973, 1024 + draw as u64 % 8191);
        let usage =
            Usage { input_tokens: estimate - draw as u64 % 97, output_tokens: draw as u64 % 1021 };
        Self { caller: format!("c{}", draw % 8), max_output_tokens, estimate, usage }
    }

    /// The four headers that Meta sends with each answer.
    fn response(&self) -> ProviderResponse {
        let headers = [
            ("x-ratelimit-limit-requests", pools::LIMIT),
            ("x-ratelimit-remaining-requests", pools::LIMIT - 1),
            ("x-ratelimit-limit-tokens", pools::LIMIT),
            ("x-ratelimit-remaining-tokens", pools::LIMIT - self.usage.input_tokens),
        ];
        let headers = headers.map(|(name, value)| (name.to_owned(), value.to_string()));
        ProviderResponse { status: 200, headers: headers.into(), ..Default::default() }
    }
}

#[derive(Clone)]
pub enum Caller {
    /// A client of each coordinator, and the number of pools to spread over.
    Clients(Vec<Client>, Priority, usize),
    Unary(QuotaClient<Channel>),
}

impl Caller {
    async fn cycle(&mut self, index: usize, draw: usize) -> Result<()> {
        let call = Call::new(draw);
        let (usage, provider) = (Some(call.usage), Some(call.response()));
        match self {
            Self::Clients(clients, priority, pools) => {
                let pool = draw / 8 % *pools;
                let request = Request::new(
                    format!("m{}", pool % MODELS),
                    call.estimate,
                    call.max_output_tokens,
                )
                .team(format!("t{}", pool / MODELS))
                .caller(call.caller)
                .priority(*priority);
                let reservation = clients[index % clients.len()].reserve(request).await?;
                reservation.settle(usage, provider).await?;
            }
            Self::Unary(stub) => {
                let request = ReserveRequest {
                    model: "m0".into(),
                    caller: call.caller,
                    input_tokens: call.estimate,
                    max_output_tokens: call.max_output_tokens,
                    ..Default::default()
                };
                let Some(Outcome::Grant(grant)) = stub.reserve(request).await?.into_inner().outcome
                else {
                    bail!("a reserve was denied");
                };
                let reservation_id = grant.reservation_id;
                stub.commit(CommitRequest {
                    reservation_id,
                    usage: usage.map(Into::into),
                    provider,
                    ..Default::default()
                })
                .await?;
            }
        }
        Ok(())
    }

    /// Returns each cycle's latency in microseconds.
    pub async fn run(&self, callers: usize, duration: Duration) -> Result<Histogram<u32>> {
        let end = Instant::now() + duration;
        let tasks = (0..callers).map(|index| {
            let mut caller = self.clone();
            async move {
                let (mut latencies, mut began, mut draw) =
                    (Histogram::<u32>::new(2)?, Instant::now(), index);
                while began < end {
                    // Any cheap generator will do to vary the calls.
                    draw = draw.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                    caller.cycle(index, draw >> 33).await?;
                    let now = Instant::now();
                    latencies
                        .record((now - std::mem::replace(&mut began, now)).as_micros() as u64)?;
                }
                anyhow::Ok(latencies)
            }
        });
        let mut all = Histogram::new(2)?;
        for latencies in JoinSet::from_iter(tasks).join_all().await {
            all.add(latencies?)?;
        }
        Ok(all)
    }
}

impl Case {
    fn server(self, redis: &Redis, limitador: &Path) -> Result<Process> {
        let config = match self {
            Self::LimitadorSingle | Self::LimitadorMany => {
                let (port, mut command) = (free_port()?, Command::new(limitador));
                command.args([format!("127.0.0.1:{port}"), redis.url()]);
                return Process::start(&mut command, "", port);
            }
            Self::ManyPools => pools::config(TEAMS, MODELS, STEADY, ""),
            Self::NoBacklog | Self::Backlog => pools::crowdable("10m"),
            _ => pools::config(1, 1, STEADY, ""),
        };
        Ok(process::coordinator(&config, (self != Self::Embedded).then_some(redis))?.0)
    }

    async fn caller(self, servers: &[Process]) -> Result<Caller> {
        if matches!(self, Self::LimitadorSingle | Self::LimitadorMany | Self::Unary) {
            let channel = Endpoint::from_shared(servers[0].url())?.connect().await?;
            return Ok(Caller::Unary(QuotaClient::new(channel)));
        }
        let mut clients = Vec::new();
        for server in servers {
            clients.push(Client::connect(&server.url()).await?);
        }
        Ok(match self {
            Self::ManyPools => Caller::Clients(clients, Priority::Normal, TEAMS * MODELS),
            Self::NoBacklog | Self::Backlog => Caller::Clients(clients, Priority::High, 1),
            _ => Caller::Clients(clients, Priority::Normal, 1),
        })
    }

    /// Runs on servers of its own.
    pub async fn measure(self, duration: Duration, limitador: &Path) -> Result<Figures> {
        let redis = Redis::start()?;
        let count = if self == Self::ThreeCoordinators { 3 } else { 1 };
        let servers: Vec<_> =
            (0..count).map(|_| self.server(&redis, limitador)).collect::<Result<_>>()?;
        let mut _waiters = None;
        if self == Self::Backlog {
            let client = Client::connect(&servers[0].url()).await?;
            pools::open_many(&client).await?;
            _waiters = Some(pools::queue_many(&client).await?);
        }
        let callers = if matches!(self, Self::LimitadorSingle | Self::Single) { 1 } else { 64 };
        let caller = self.caller(&servers).await?;
        caller.run(callers, WARM_UP).await?;
        let servers_cpu = || servers.iter().map(Process::cpu).sum::<Result<Duration>>();
        let (server_cpu, redis_cpu, began) = (servers_cpu()?, redis.0.cpu()?, Instant::now());
        let latencies = caller.run(callers, duration).await?;
        let cycles = latencies.len() as f64;
        Ok(Figures {
            callers,
            per_second: cycles / began.elapsed().as_secs_f64(),
            p50_us: latencies.value_at_quantile(0.5),
            p99_us: latencies.value_at_quantile(0.99),
            server_cpu_us: (servers_cpu()? - server_cpu).as_micros() as f64 / cycles,
            redis_cpu_us: (redis.0.cpu()? - redis_cpu).as_micros() as f64 / cycles,
            server_mb: servers[0].resident_mb()?,
            redis_mb: redis.used_bytes()? / 1e6,
        })
    }
}
