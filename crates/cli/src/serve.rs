//! `quotapool serve`.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result, ensure};
use futures_util::future::OptionFuture;
use quotapool_client::Client;
use quotapool_server::{Coordinator, UsageLog};
use quotapool_store::RedisAddress;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::{
    gateway,
    listen::{self, Access},
    reload::ConfigFile,
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool serve --gateway 127.0.0.1:7413
  quotapool serve --config quotapool.toml --redis redis://10.0.0.5 --grpc 0.0.0.0:7411

A change to the config file takes effect within about a second, or at once on SIGHUP.")]
pub struct Args {
    /// Teams, limits, callers and upstreams, in TOML [default: Meta's published limits]
    #[arg(long, env = "QUOTAPOOL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// Share the pools with other coordinators through Redis [default: this process alone]
    #[arg(long, env = "QUOTAPOOL_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
    /// The password of Sentinels that do not share the one in --redis
    #[arg(
        long,
        env = "QUOTAPOOL_SENTINEL_PASSWORD",
        value_name = "PASSWORD",
        hide_env_values = true
    )]
    sentinel_password: Option<String>,
    /// Where to serve gRPC
    #[arg(long, env = "QUOTAPOOL_GRPC", value_name = "ADDR", default_value = "127.0.0.1:7411")]
    grpc: SocketAddr,
    /// Where to serve the dashboard, /metrics, /healthz and /readyz
    #[arg(long, env = "QUOTAPOOL_HTTP", value_name = "ADDR", default_value = "127.0.0.1:7412")]
    http: SocketAddr,
    /// Append a line of JSON to this file for each call that ends at this coordinator
    #[arg(long, env = "QUOTAPOOL_USAGE_LOG", value_name = "FILE")]
    usage_log: Option<PathBuf>,
    /// Also run a gateway, on this address
    #[arg(long, env = "QUOTAPOOL_GATEWAY", value_name = "ADDR")]
    gateway: Option<SocketAddr>,
    #[command(flatten, next_help_heading = "With --gateway")]
    proxy: gateway::Proxy,
    #[command(flatten)]
    access: Access,
}

pub async fn run(args: Args) -> Result<()> {
    let (stop, access) = (listen::termination()?, &args.access);
    let (config_file, config) = ConfigFile::open(args.config.as_deref())?;
    let (mut has_tokens, mut had_tables) =
        (!config.callers.is_empty(), !config.upstreams.is_empty());
    let grpc = access.bind(args.grpc, "--grpc", has_tokens)?;
    let http = access.bind(args.http, "--http", has_tokens)?;
    // Whatever can be wrong with the flags is found before the other coordinators hear of this one.
    let proxy = args.gateway.map(|address| {
        let (routes, is_open) = (args.proxy.routes(&config)?, access.is_open_to_others(address));
        args.proxy.guard_keys(&routes, is_open, has_tokens)?;
        anyhow::Ok((access.bind(address, "--gateway", has_tokens)?, routes, is_open))
    });
    let (proxy, tls) = (proxy.transpose()?, access.grpc_tls()?);
    let usage_log = args.usage_log.as_ref().map(|path| {
        UsageLog::open(path)
            .with_context(|| format!("cannot write the usage log {}", path.display()))
    });
    let (usage_log, _writer) = usage_log.transpose()?.unzip();

    let redis = args.redis.as_deref().map(str::parse::<RedisAddress>).transpose();
    let redis = redis.map_err(anyhow::Error::msg)?;
    let redis = redis.map(|address| address.with_sentinel_password(args.sentinel_password.clone()));
    // The start can wait for as long as a coordinator of an earlier release runs.
    let Some(coordinator) = stop.run_until_cancelled(Coordinator::start(config, redis)).await
    else {
        return Ok(());
    };
    let coordinator = coordinator?;
    usage_log.into_iter().for_each(|log| coordinator.log_usage(log));
    let dashboard = access.serve_http(
        "the dashboard",
        http,
        coordinator.http_router(),
        stop.clone(),
        stop.clone(),
    )?;
    let proxying = proxy.map(|(listener, routes, is_open)| {
        let coordinator = coordinator.clone();
        let client =
            Client::builder("in-process").in_process(move || coordinator.connect_in_process());
        let gateway = args.proxy.gateway(routes, is_open, client, None)?;
        anyhow::Ok((gateway.clone(), args.proxy.serve(gateway, listener, access, stop.clone())?))
    });
    let (gateway, proxying) = proxying.transpose()?.unzip();
    let proxying = OptionFuture::from(proxying);
    tracing::info!("gRPC is listening on {}", grpc.local_addr()?);

    // The gateway's calls need the coordinator until they end.
    let drained = CancellationToken::new();
    let serving = async {
        tokio::try_join!(
            async {
                proxying.await.transpose()?;
                stop.cancelled().await;
                drained.cancel();
                anyhow::Ok(())
            },
            async { Ok(dashboard.await?) },
            async { Ok(coordinator.serve_grpc(grpc, tls, drained.cancelled()).await?) },
        )
    };
    let reloading = config_file.follow(|config| {
        ensure!(
            !has_tokens || !config.callers.is_empty(),
            "the new one declares no callers; turning authentication off takes a restart. To revoke \
             the last caller, replace its digest with one from `quotapool token`"
        );
        if let Some((gateway, address)) = gateway.as_ref().zip(args.gateway) {
            let routes = args.proxy.next_routes(&config, had_tables)?;
            args.proxy.guard_keys(&routes, access.is_open_to_others(address), !config.callers.is_empty())?;
            gateway.reroute(routes);
        }
        (has_tokens, had_tables) = (!config.callers.is_empty(), !config.upstreams.is_empty());
        coordinator.reload(config);
        Ok(())
    });
    let (stopped, drain_time) = (stop.clone(), args.proxy.get_drain_time());
    let drain = tokio::spawn(async move {
        stopped.cancelled().await;
        // A second signal ends the drain early.
        anyhow::Ok(timeout(drain_time, listen::termination()?.cancelled()).await.ok())
    });
    let result = tokio::select! {
        result = serving => result.map(drop),
        () = reloading => Ok(()),
    };
    stop.cancel();
    coordinator.save_usage(async { _ = drain.await }).await?;
    result
}
