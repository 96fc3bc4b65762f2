//! `quotapool gateway`.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::FutureExt;
use quotapool_client::{Builder, Error};
use quotapool_config::{Config, KeySource, Located, ShareObjects, UpstreamConfig};
use quotapool_gateway::{Gateway, HeldKey, Routes, Settings, Sharing, Upstream};
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    connect,
    listen::{self, Access},
    reload::ConfigFile,
};

const DEFAULT_UPSTREAM: &str = "https://api.meta.ai/v1";
/// Calls that were cut short at the end of the drain have this long to be settled.
const MIN_FLUSH_TIME: Duration = Duration::from_secs(2);
const START_RETRY_INTERVAL: Duration = Duration::from_millis(500);
const MIN_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const PROCEED_AFTER: Duration = Duration::from_secs(2);
const OPEN_KEYS_ERROR: &str = "refusing to lend provider keys beyond loopback to callers that need no token; have \
    them bring tokens (see `quotapool token`), listen on loopback, or pass --lend-keys-to-anyone";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool gateway --coordinator http://10.0.0.1:7411,http://10.0.0.2:7411
  quotapool gateway --config quotapool.toml
  OPENAI_BASE_URL=http://127.0.0.1:7413/v1 python agent.py")]
pub struct Args {
    /// Where to serve /v1
    #[arg(long, env = "QUOTAPOOL_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7413")]
    listen: SocketAddr,
    /// Read [upstreams] from this file, which may be the one that `serve` takes
    #[arg(long, env = "QUOTAPOOL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    connect: connect::Args,
    /// With no coordinator available, send calls unmetered instead of refusing them
    #[arg(long, env = "QUOTAPOOL_PROCEED_WHEN_UNAVAILABLE")]
    proceed_when_unavailable: bool,
    #[command(flatten)]
    proxy: Proxy,
    #[command(flatten)]
    access: Access,
}

/// The gateway's own settings, which `serve --gateway` takes too.
#[derive(clap::Args)]
pub struct Proxy {
    /// The base URL for models that no [upstreams] table names [default, if there is no table: https://api.meta.ai/v1]
    #[arg(long, env = "QUOTAPOOL_UPSTREAM", value_name = "URL")]
    upstream: Option<String>,
    /// Lend held keys to whoever can reach the gateway, though callers need no token
    #[arg(long, env = "QUOTAPOOL_LEND_KEYS_TO_ANYONE")]
    lend_keys_to_anyone: bool,
    /// How long a call may queue and back off, unless it says, or its SDK would time out
    #[arg(long, env = "QUOTAPOOL_MAX_WAIT", value_name = "DURATION", default_value = "9m")]
    max_wait: humantime::Duration,
    /// The most memory that the bodies of waiting calls may hold
    #[arg(long, env = "QUOTAPOOL_MAX_HELD_MIB", value_name = "MIB", default_value_t = 1024)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    max_held_mib: u32,
    /// How long SIGTERM lets model calls finish, and waits for their usage to be stored. A second signal ends that
    #[arg(long, env = "QUOTAPOOL_DRAIN", value_name = "DURATION", default_value = "10m")]
    drain: humantime::Duration,
    /// The silence after which a load balancer in front closes a connection
    #[arg(long, env = "QUOTAPOOL_IDLE_TIMEOUT", value_name = "DURATION", value_parser = parse_idle_timeout)]
    idle_timeout: Option<Duration>,
}

fn parse_idle_timeout(text: &str) -> Result<Duration> {
    let timeout = humantime::parse_duration(text)?;
    ensure!(timeout >= MIN_IDLE_TIMEOUT, "use at least {MIN_IDLE_TIMEOUT:?}, or leave it out");
    Ok(timeout)
}

/// Without its keys.
pub fn upstream_of(table: &UpstreamConfig) -> Result<Upstream> {
    let mut upstream = Upstream::new(&table.name, &table.url.value)
        .map_err(|error| anyhow!("{}: {error}", table.url.location))?;
    upstream.profile = table.profile.unwrap_or(upstream.profile);
    (upstream.models, upstream.allow_paths) = (table.models.clone(), table.allow_paths.clone());
    upstream.headers = table.headers.clone();
    upstream.objects.allow_ids = table.allow_ids[..].into();
    upstream.objects.sharing = match table.share_objects {
        ShareObjects::None => Sharing::None,
        ShareObjects::Team => Sharing::Team,
        ShareObjects::All => Sharing::All,
    };
    Ok(upstream)
}

pub fn load_key(source: Option<&Located<KeySource>>) -> Result<Option<HeldKey>> {
    let Some(key) = source else { return Ok(None) };
    let held = match &key.value {
        KeySource::Variable(name) => HeldKey::from_variable(name),
        KeySource::File(path) => HeldKey::from_file(path),
    };
    held.map(Some).map_err(|problem| anyhow!("{}: {problem}", key.location))
}

impl Proxy {
    pub fn get_drain_time(&self) -> Duration {
        *self.drain
    }

    pub fn routes(&self, config: &Config) -> Result<Routes> {
        let mut upstreams = Vec::new();
        for table in &config.upstreams {
            let mut upstream = upstream_of(table)?;
            upstream.key = load_key(table.key.as_ref())?;
            upstream.objects.id_key = load_key(table.id_key.as_ref())?;
            upstreams.push(upstream);
        }
        // Beside other upstreams, a default would be sent their callers' keys for any mistyped model.
        if let Some(url) =
            self.upstream.as_deref().or(upstreams.is_empty().then_some(DEFAULT_UPSTREAM))
        {
            upstreams.push(Upstream::new("default", url)?);
        }
        Ok(Routes { upstreams, token_digests: config.callers.keys().copied().collect() })
    }

    /// The same, in place of others. A gateway that had tables does not turn to the default upstream
    /// when they go, as they do from a file that has been emptied: it would send callers' keys there.
    pub fn next_routes(&self, config: &Config, had_tables: bool) -> Result<Routes> {
        ensure!(
            !had_tables || !config.upstreams.is_empty() || self.upstream.is_some(),
            "the new one declares no upstreams; turning to {DEFAULT_UPSTREAM} takes a restart"
        );
        self.routes(config)
    }

    fn lends_only_for_tokens(&self, is_open_to_others: bool) -> bool {
        is_open_to_others && !self.lend_keys_to_anyone
    }

    fn needs_tokens(&self, routes: &Routes, is_open_to_others: bool) -> bool {
        self.lends_only_for_tokens(is_open_to_others)
            && routes.upstreams.iter().any(|upstream| upstream.key.is_some())
    }

    pub fn guard_keys(
        &self,
        routes: &Routes,
        is_open_to_others: bool,
        has_tokens: bool,
    ) -> Result<()> {
        ensure!(has_tokens || !self.needs_tokens(routes, is_open_to_others), OPEN_KEYS_ERROR);
        Ok(())
    }

    pub fn gateway(
        &self,
        routes: Routes,
        is_open_to_others: bool,
        coordinators: Builder,
        team: Option<String>,
    ) -> Result<Gateway> {
        Ok(Gateway::new(Settings {
            coordinators,
            routes,
            must_need_tokens: self.lends_only_for_tokens(is_open_to_others),
            team: team.unwrap_or_default(),
            max_wait: *self.max_wait,
            max_held_bytes: (self.max_held_mib as usize) << 20,
            idle_timeout: self.idle_timeout,
        })?)
    }

    /// Serves until `stop`, lets calls in flight end, and sees their settlements off.
    pub fn serve(
        &self,
        gateway: Gateway,
        listener: TcpListener,
        access: &Access,
        stop: CancellationToken,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        let (drained, drain_time) = (CancellationToken::new(), *self.drain);
        let serving = access.serve_http(
            "the gateway",
            listener,
            gateway.router(),
            stop.clone(),
            drained.clone(),
        )?;
        Ok(async move {
            let drain_ended = CancellationToken::new();
            let timing = async {
                stop.cancelled().await;
                timeout(drain_time, listen::termination()?.cancelled()).await.ok();
                drain_ended.cancel();
                std::future::pending().await
            };
            let draining = async {
                stop.cancelled().await;
                if gateway.drain(drain_ended.cancelled()).await {
                    drained.cancel();
                    std::future::pending::<()>().await;
                }
            };
            let stopping = async {
                tokio::select! {
                    result = serving => result?,
                    () = draining => {}
                }
                let lost_count =
                    gateway.flush(sleep(MIN_FLUSH_TIME).then(|()| drain_ended.cancelled())).await;
                ensure!(
                    lost_count == 0,
                    "no coordinator took the settlements of {lost_count} calls, so their usage is lost"
                );
                Ok(())
            };
            tokio::select! {
                result = stopping => result,
                result = timing => result,
            }
        })
    }
}

/// Whether callers need a token, or `None` if no coordinator answers.
async fn check_tokens(coordinators: &Builder) -> Result<Option<bool>> {
    match quotapool_gateway::needs_tokens(coordinators.clone()).await {
        Err(Error::Unavailable(cause)) => {
            tracing::debug!(cause, "no coordinator answers");
            Ok(None)
        }
        result => result.map(Some).context("cannot check that callers need a token"),
    }
}

pub async fn run(args: Args) -> Result<()> {
    let stop = listen::termination()?;
    let coordinators = args.connect.builder()?;
    let (config_file, config) = ConfigFile::open(args.config.as_deref())?;
    let (routes, is_open) =
        (args.proxy.routes(&config)?, args.access.is_open_to_others(args.listen));
    let lends_keys = args.proxy.needs_tokens(&routes, is_open);
    let guard_access = |has_tokens| {
        ensure!(has_tokens || !lends_keys, OPEN_KEYS_ERROR);
        args.access.guard_address(args.listen, "--listen", has_tokens)
    };
    let has_tokens = match lends_keys || args.access.needs_tokens(args.listen) {
        true => check_tokens(&coordinators).await?,
        false => Some(false),
    };
    has_tokens.map(guard_access).transpose()?;
    let builder = match args.proceed_when_unavailable {
        true => {
            coordinators.clone().proceed_when_unavailable(true).unavailable_after(PROCEED_AFTER)
        }
        false => coordinators.clone(),
    };
    let gateway = args.proxy.gateway(routes, is_open, builder, args.connect.team)?;
    gateway.set_ready(has_tokens.is_some());
    let listener = listen::bind(args.listen, "--listen")?;
    let starting = async {
        if has_tokens.is_none() {
            tracing::warn!("no coordinator answers; this gateway is not ready until one does");
            loop {
                sleep(START_RETRY_INTERVAL).await;
                if let Some(has_tokens) = check_tokens(&coordinators).await? {
                    break guard_access(has_tokens)?;
                }
            }
            gateway.set_ready(true);
        }
        std::future::pending().await
    };
    let mut had_tables = !config.upstreams.is_empty();
    // A key that a reload brings is lent only while the coordinators ask for tokens, as any other is.
    let reloading = config_file.follow(|config| {
        gateway.reroute(args.proxy.next_routes(&config, had_tables)?);
        had_tables = !config.upstreams.is_empty();
        Ok(())
    });
    tokio::select! {
        result = args.proxy.serve(gateway.clone(), listener, &args.access, stop)? => result,
        result = starting => result,
        () = reloading => Ok(()),
    }
}
