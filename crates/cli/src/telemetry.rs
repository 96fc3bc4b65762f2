//! Logs, and the export of traces.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tonic::transport::ClientTlsConfig;
use tracing::Level;
use tracing_subscriber::{EnvFilter, Layer, filter::Targets, fmt, prelude::*};

#[derive(clap::Args)]
#[command(next_help_heading = "Telemetry")]
pub struct Args {
    /// How to write logs. QUOTAPOOL_LOG sets their level, such as `debug`
    #[arg(long, global = true, env = "QUOTAPOOL_LOG_FORMAT", value_enum, default_value_t = LogFormat::Text)]
    log_format: LogFormat,
    /// Export traces to this OpenTelemetry collector, over OTLP/gRPC
    #[arg(long, global = true, env = "QUOTAPOOL_OTLP_ENDPOINT", value_name = "URL")]
    otlp_endpoint: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

/// Returns the exporter, to be shut down last.
pub fn start(args: &Args, service: &'static str, level: &str) -> Result<Option<SdkTracerProvider>> {
    let logs = fmt::layer().with_writer(stderr).with_target(false);
    let logs = match args.log_format {
        LogFormat::Text => logs.with_ansi(stderr().is_terminal()).boxed(),
        LogFormat::Json => logs.json().flatten_event(true).boxed(),
    };
    let levels =
        EnvFilter::new(format!("{level},{}", std::env::var("QUOTAPOOL_LOG").unwrap_or_default()));
    let exporter = args.otlp_endpoint.as_ref().map(|url| {
        let mut exporter = SpanExporter::builder().with_tonic().with_endpoint(url);
        if url.starts_with("https:") {
            exporter = exporter.with_tls_config(ClientTlsConfig::new().with_native_roots());
        }
        exporter.build()
    });
    let provider = exporter.transpose().context("cannot use --otlp-endpoint")?.map(|exporter| {
        let named = std::env::var("OTEL_SERVICE_NAME").ok().filter(|name| !name.is_empty());
        let resource =
            Resource::builder().with_service_name(named.unwrap_or(service.into())).build();
        SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build()
    });
    let traces = provider.as_ref().map(|provider| {
        let ours = Targets::new().with_target("quotapool", Level::INFO);
        tracing_opentelemetry::layer().with_tracer(provider.tracer("quotapool")).with_filter(ours)
    });
    tracing_subscriber::registry().with(logs.with_filter(levels)).with(traces).init();
    Ok(provider)
}
