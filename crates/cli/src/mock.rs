//! `quotapool mock`: the mock provider as a process.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use quotapool_mock::{
    CachedInput, CapPolicy, Counting, HeaderMode, Limits, Settings, Stranger, Timing, Transport,
    Vendor, WONDER, WindowKind,
};

use crate::listen;

const WINDOW_RANGE: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(3600);
const MAX_CACHE_TTL: Duration = Duration::from_hours(24);
const MAX_LIMIT: u64 = 1_000_000_000_000;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  quotapool mock
  quotapool mock --window-kind bucket --cap refunded --header-lag 2s")]
pub struct Args {
    /// Where to listen; port 0 picks a free one
    #[arg(long, env = "QUOTAPOOL_MOCK_LISTEN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:7414")]
    listen: SocketAddr,
    /// Listen beyond loopback, as in a container
    #[arg(long, env = "QUOTAPOOL_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
    /// Serve these models, with the provider's usual limits, instead of Wonder and Spark 1.3
    #[arg(long, env = "QUOTAPOOL_MODEL", value_delimiter = ',')]
    model: Vec<String>,
    /// Serve only calls that carry this key
    #[arg(long, env = "QUOTAPOOL_MOCK_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Speak TLS, and offer HTTP/2, with this PEM certificate chain
    #[arg(long, env = "QUOTAPOOL_MOCK_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, env = "QUOTAPOOL_MOCK_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The most HTTP/2 streams that a connection may have at once
    #[arg(long, env = "QUOTAPOOL_MAX_STREAMS", default_value_t = Transport::default().max_streams)]
    max_streams: u32,
    #[command(flatten)]
    account: ProviderArgs,
}

/// The mock's limits and ways of counting.
#[derive(clap::Args)]
pub struct ProviderArgs {
    /// Whose limits, counting, headers and errors to start from
    #[arg(long, env = "QUOTAPOOL_PROVIDER", value_enum, default_value_t)]
    provider: Vendor,
    /// The period of every limit; latencies shrink with it
    #[arg(long, env = "QUOTAPOOL_WINDOW", default_value = "60s", value_parser = parse_window)]
    window: Duration,
    /// Requests per window for every model, instead of its preset
    #[arg(long, env = "QUOTAPOOL_REQUESTS")]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_LIMIT))]
    requests: Option<u64>,
    /// Tokens per window for every model, instead of its preset; 0 for no limit
    #[arg(long, env = "QUOTAPOOL_TOKENS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=MAX_LIMIT))]
    tokens: Option<u64>,
    /// Input tokens per window for every model; 0 for no limit
    #[arg(long, env = "QUOTAPOOL_INPUT_TOKENS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=MAX_LIMIT))]
    input_tokens: Option<u64>,
    /// Output tokens per window for every model; 0 for no limit
    #[arg(long, env = "QUOTAPOOL_OUTPUT_TOKENS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=MAX_LIMIT))]
    output_tokens: Option<u64>,
    /// Background submissions per window, across all models
    #[arg(long, env = "QUOTAPOOL_BACKGROUND_SUBMISSIONS")]
    #[arg(default_value_t = Settings::default().background_submissions)]
    background_submissions: u64,
    /// How a token charge stops counting [default for Meta: sliding]
    #[arg(long, env = "QUOTAPOOL_WINDOW_KIND", value_enum)]
    window_kind: Option<WindowKind>,
    /// When a call's tokens are charged [default for Meta: completion]
    #[arg(long, env = "QUOTAPOOL_TIMING", value_enum)]
    timing: Option<Timing>,
    /// What becomes of max_output_tokens [default for Meta: ignored]
    #[arg(long, env = "QUOTAPOOL_CAP", value_enum)]
    cap: Option<CapPolicy>,
    #[command(flatten)]
    cache: CacheArgs,
    /// What the x-ratelimit-* headers say [default for Meta: omit-own-call]
    #[arg(long, env = "QUOTAPOOL_HEADERS", value_enum)]
    headers: Option<HeaderMode>,
    /// Make headers describe the books as they stood this long ago
    #[arg(long, env = "QUOTAPOOL_HEADER_LAG", default_value = "0s")]
    #[arg(value_parser = humantime::parse_duration)]
    header_lag: Duration,
    /// Send this Retry-After with every 429
    #[arg(long, env = "QUOTAPOOL_RETRY_AFTER", value_parser = humantime::parse_duration)]
    retry_after: Option<Duration>,
    /// Have a stranger ask for this fraction of the tokens of Muse Wonder, or of the first --model
    #[arg(long, env = "QUOTAPOOL_STRANGER", value_name = "SHARE", value_parser = parse_share)]
    stranger: Option<f64>,
}

/// The mock's prompt cache.
#[derive(clap::Args)]
pub struct CacheArgs {
    /// Whether input that is read from the cache counts [default for Meta: free]
    #[arg(long, env = "QUOTAPOOL_CACHED_INPUT", value_enum)]
    cached_input: Option<CachedInput>,
    /// How long a prompt stays cached [default: 5 windows, or 30 for OpenAI]
    #[arg(long, env = "QUOTAPOOL_CACHE_TTL", value_parser = parse_cache_ttl)]
    cache_ttl: Option<Duration>,
    /// The fraction of expected cache hits that miss
    #[arg(long, env = "QUOTAPOOL_CACHE_MISS_RATE", default_value_t = 0.0, value_parser = parse_share)]
    cache_miss_rate: f64,
}

impl CacheArgs {
    pub fn apply_to(&self, settings: &mut Settings) {
        settings.counting.cached_input =
            self.cached_input.unwrap_or(settings.counting.cached_input);
        settings.cache_ttl = self.cache_ttl;
        settings.cache_miss_rate = self.cache_miss_rate;
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (address, stop) = (args.listen, listen::termination()?);
    ensure!(
        address.ip().is_loopback() || args.allow_unauthenticated,
        "the mock has no authentication; give --listen a loopback address, or pass --allow-unauthenticated"
    );
    let files = args.tls_cert.zip(args.tls_key);
    let tls = files.map(|(cert, key)| listen::tls_config(&cert, &key, None)).transpose()?;
    let (listener, scheme) =
        (listen::bind(address, "--listen")?, if tls.is_some() { "https" } else { "http" });
    println!("mock provider listening on {scheme}://{}/v1", listener.local_addr()?);
    let transport = Transport { tls, max_streams: args.max_streams };
    quotapool_mock::serve(
        Settings { api_key: args.api_key, ..args.account.settings(&args.model) },
        transport,
        listener,
        stop.cancelled(),
    )
    .await
    .context("the mock stopped")
}

impl ProviderArgs {
    /// With no `models`, Wonder and Spark 1.3 are served.
    pub fn settings(&self, models: &[String]) -> Settings {
        let usual = self.provider.counting();
        let mut settings = Settings {
            vendor: self.provider,
            window: self.window,
            background_submissions: self.background_submissions,
            counting: Counting {
                window: self.window_kind.unwrap_or(usual.window),
                timing: self.timing.unwrap_or(usual.timing),
                cap: self.cap.unwrap_or(usual.cap),
                ..usual
            },
            headers: self.headers.unwrap_or(self.provider.get_header_mode()),
            header_lag: self.header_lag,
            retry_after: self.retry_after,
            stranger: self
                .stranger
                .map(|share| Stranger::new(models.first().map_or(WONDER, String::as_str), share)),
            ..Settings::default()
        };
        self.cache.apply_to(&mut settings);
        if !models.is_empty() {
            settings.models = models.iter().map(|id| (id.clone(), Limits::WONDER)).collect();
        }
        let given = |flag: Option<u64>, usual| flag.or(usual).filter(|&tokens| tokens > 0);
        for limits in settings.models.values_mut() {
            if self.provider != Vendor::Meta {
                *limits = self.provider.limits();
            }
            limits.requests = self.requests.unwrap_or(limits.requests);
            limits.tokens = given(self.tokens, limits.tokens);
            limits.input_tokens = given(self.input_tokens, limits.input_tokens);
            limits.output_tokens = given(self.output_tokens, limits.output_tokens);
        }
        settings
    }
}

pub fn parse_window(text: &str) -> anyhow::Result<Duration> {
    let window = humantime::parse_duration(text)?;
    let (shortest, longest) = WINDOW_RANGE.into_inner();
    ensure!(WINDOW_RANGE.contains(&window), "use a window from {shortest:?} to {longest:?}");
    Ok(window)
}

fn parse_cache_ttl(text: &str) -> anyhow::Result<Duration> {
    let ttl = humantime::parse_duration(text)?;
    ensure!(ttl <= MAX_CACHE_TTL, "use a lifetime of at most {MAX_CACHE_TTL:?}");
    Ok(ttl)
}

pub fn parse_share(text: &str) -> anyhow::Result<f64> {
    let share = text.parse()?;
    ensure!((0.0..=1.0).contains(&share), "use a fraction from 0 to 1, such as 0.25");
    Ok(share)
}
