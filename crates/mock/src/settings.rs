//! The provider's limits, and the ways it may count and report them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::Vendor;

/// The id of Muse Wonder.
pub const WONDER: &str = "muse-wonder-1.0";
/// The period over which Meta states its limits.
pub const META_WINDOW: Duration = Duration::from_secs(60);

/// One team's account with the provider. The default has Meta's published limits, and counts as
/// Meta's recorded headers do.
#[derive(Clone, Debug)]
pub struct Settings {
    pub vendor: Vendor,
    /// Calls must carry this key, in the vendor's own header. With none, any call is served.
    pub api_key: Option<String>,
    /// The period of every limit; not zero. Latencies shrink with it.
    pub window: Duration,
    pub models: BTreeMap<String, Limits>,
    /// Per window, across all models.
    pub background_submissions: u64,
    pub counting: Counting,
    /// How long a prompt stays cached after its last use. Absent for the vendor's own lifetime.
    pub cache_ttl: Option<Duration>,
    /// The fraction of calls that miss the cache although their prefix is in it.
    pub cache_miss_rate: f64,
    pub headers: HeaderMode,
    /// Headers describe the books as they stood this long ago.
    pub header_lag: Duration,
    /// Sent with every 429, rounded up to whole seconds.
    pub retry_after: Option<Duration>,
    pub stranger: Option<Stranger>,
    /// Fixes the stranger's arrivals, the cache's misses and the spread of latencies.
    pub seed: u64,
}

impl Default for Settings {
    fn default() -> Self {
        let contributor = Limits { requests: 150, tokens: Some(3_000_000), ..Limits::WONDER };
        Self {
            vendor: Vendor::Meta,
            api_key: None,
            window: META_WINDOW,
            models: BTreeMap::from([
                (WONDER.to_owned(), Limits::WONDER),
                ("muse-spark-1.3".to_owned(), Limits::WONDER),
                ("muse-spark-1.3-contributor".to_owned(), contributor),
            ]),
            background_submissions: 600,
            counting: Vendor::Meta.counting(),
            cache_ttl: None,
            cache_miss_rate: 0.0,
            headers: Vendor::Meta.get_header_mode(),
            header_lag: Duration::ZERO,
            retry_after: None,
            stranger: None,
            seed: 0,
        }
    }
}

impl Settings {
    /// An account with a vendor that has only these models, each with that vendor's usual limits.
    pub fn of(vendor: Vendor, models: &[&str]) -> Self {
        let models = models.iter().map(|id| (id.to_string(), vendor.limits())).collect();
        let headers = vendor.get_header_mode();
        Self { vendor, models, counting: vendor.counting(), headers, ..Self::default() }
    }

    /// A Meta that counts all input on arrival, and whose headers include the call that they answer.
    pub fn counting_on_arrival() -> Self {
        Self { counting: Counting::default(), headers: HeaderMode::Truthful, ..Self::default() }
    }
}

/// What one model allows per window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub requests: u64,
    pub tokens: Option<u64>,
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    /// Shared by one call's input and output cap.
    pub context_tokens: u64,
}

impl Limits {
    pub const WONDER: Self = Self {
        requests: 3_000,
        tokens: Some(4_000_000),
        input_tokens: None,
        output_tokens: None,
        context_tokens: 1_048_576,
    };
}

/// How tokens are counted. Requests are always counted on arrival over a sliding window, the
/// strictest reading of a request limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counting {
    pub window: WindowKind,
    pub timing: Timing,
    pub cap: CapPolicy,
    pub cached_input: CachedInput,
}

/// Whether input that is read from the prompt cache counts against the limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum CachedInput {
    /// It counts like any other input
    #[default]
    Counted,
    /// It counts against no limit
    Free,
}

/// How a charge stops counting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum WindowKind {
    /// A charge counts for one window from when it was made
    #[default]
    Sliding,
    /// The count resets once a window
    Fixed,
    /// The count drains at the limit per window
    Bucket,
}

/// When a call's tokens are charged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Timing {
    /// Input on arrival, output at the end
    #[default]
    Arrival,
    /// Input on arrival, output as it is generated
    Generated,
    /// Everything at the end
    Completion,
}

/// What becomes of `max_output_tokens`. A call without one has nothing charged ahead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum CapPolicy {
    /// Only real output is charged
    #[default]
    Ignored,
    /// Charged on arrival; the unused part is returned at the end
    Refunded,
    /// Charged on arrival in place of the output
    Kept,
    /// A call is charged its input or its cap on arrival, whichever is larger, and any more later
    Minimum,
}

/// What the `x-ratelimit-*` headers say.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum HeaderMode {
    /// What remains after this call
    Truthful,
    /// What remained before this call
    OmitOwnCall,
    /// The whole limit, whatever was used
    AlwaysFull,
    /// No headers are sent
    Missing,
}

/// Someone else on the same pool, who sends at random and never retries.
#[derive(Clone, Debug)]
pub struct Stranger {
    pub model: String,
    /// The fraction of the token limit that it asks for.
    pub share: f64,
    pub call_tokens: u64,
    /// When it is present, on the books' clock.
    pub active: Range<Duration>,
}

impl Stranger {
    const DEFAULT_CALL_TOKENS: u64 = 20_000;

    /// A stranger that never leaves.
    pub fn new(model: impl Into<String>, share: f64) -> Self {
        Self {
            model: model.into(),
            share,
            call_tokens: Self::DEFAULT_CALL_TOKENS,
            active: Duration::ZERO..Duration::MAX,
        }
    }
}
