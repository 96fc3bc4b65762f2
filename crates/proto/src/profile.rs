//! How each provider limits, charges, refuses and authenticates, by recorded traffic or else by its
//! documentation. What a reply can test is only a prior for the pool.

/// The values of `ReserveRequest.service_tier`.
pub const BATCH_TIER: &str = "batch";
pub const FAST_TIER: &str = "fast";

/// One provider's ways. Whatever differs between providers is a field here.
#[derive(Debug, PartialEq)]
pub struct Profile {
    pub name: &'static str,
    /// How the names of its own hosts end.
    pub hosts: &'static [&'static str],
    /// The header that carries a key, and what stands before the key in it.
    pub key_header: (&'static str, &'static str),
    pub serves_openai_apis: bool,
    pub serves_messages_api: bool,
    /// Its paths begin with `/openai`, and may name a deployment.
    pub has_deployments: bool,

    /// The headers that state each limit. Of several, the lowest limit and remainder hold.
    pub requests: &'static [CountHeaders],
    pub tokens: &'static [CountHeaders],
    pub input_tokens: &'static [CountHeaders],
    pub output_tokens: &'static [CountHeaders],

    /// Marks of a 429 that waiting for the pool cannot mend: it is about one account's money or plan,
    /// or one call's size. They are in lower case, without spaces.
    pub lasting_trouble: &'static [&'static str],
    /// Patterns of a 429 that is about one call's service tier or schema, and not about the pool.
    pub call_scoped_patterns: &'static [&'static str],
    /// Patterns of a 429 that is about how fast traffic grows.
    pub ramp_patterns: &'static [&'static str],
    /// The service tiers that do not draw on a model's usual limits.
    pub separately_limited_tiers: &'static [&'static str],
    /// The statuses that say that it lacks capacity, and the marks of a 429 that says so.
    pub overload_statuses: &'static [u32],
    pub overload_marks: &'static [&'static str],

    pub cached_input_is_free: bool,
    pub output_cap_is_ignored: bool,
    /// What the output cap costs if it is charged.
    pub cap: CapCharge,
    /// It counts a call's input when the call arrives, and before it writes that call's headers.
    pub counts_on_arrival: bool,
    /// How many minutes a prompt stays cached after its last use.
    pub cache_ttl_minutes: u32,
    /// It caches only a prompt that has a `cache_control` marker.
    pub needs_cache_markers: bool,
    /// It stops generating when the client disconnects from a foreground stream.
    pub stops_on_disconnect: bool,
    /// Its `usage` is known to cover the earlier turns of a chained call.
    pub reports_chained_context: bool,
    /// Its `input_tokens` is known to omit the two cache fields of `/v1/messages`.
    pub reports_cache_separately: bool,
    /// It gives room back continuously, as a token bucket does.
    pub refills: bool,
    /// It checks an equal part of the request limit in each of so many parts of the window.
    pub request_checks: u32,
    /// If it restricts background calls, the most that a body may hold. They then cannot stream, and
    /// count against a limit of the whole team.
    pub max_background_bytes: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub struct CountHeaders {
    pub limit: &'static str,
    pub remaining: &'static str,
    /// Gives the seconds that the limit is for, where that need not be the window.
    pub period: Option<&'static str>,
    /// Gives the time until a token bucket is full again, which shows the period of its limit.
    pub reset: Option<&'static str>,
}

/// What a call's output cap costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CapCharge {
    /// The cap is charged while the call runs, and then refunded.
    Refunded,
    /// The call is charged its cap, if that is more than it uses.
    Minimum,
    /// The cap is charged on top of the input, and never refunded.
    Whole,
}

const fn headers(limit: &'static str, remaining: &'static str) -> CountHeaders {
    CountHeaders { limit, remaining, period: None, reset: None }
}

const REQUESTS: CountHeaders = CountHeaders {
    reset: Some("x-ratelimit-reset-requests"),
    ..headers("x-ratelimit-limit-requests", "x-ratelimit-remaining-requests")
};
const TOKENS: CountHeaders = CountHeaders {
    reset: Some("x-ratelimit-reset-tokens"),
    ..headers("x-ratelimit-limit-tokens", "x-ratelimit-remaining-tokens")
};
const PROJECT_TOKENS: CountHeaders = CountHeaders {
    reset: Some("x-ratelimit-reset-project-tokens"),
    ..headers("x-ratelimit-limit-project-tokens", "x-ratelimit-remaining-project-tokens")
};

const META: Profile = Profile {
    name: "meta",
    hosts: &["api.meta.ai"],
    key_header: ("authorization", "Bearer "),
    serves_openai_apis: true,
    serves_messages_api: true,
    has_deployments: false,
    requests: &[REQUESTS],
    tokens: &[TOKENS],
    input_tokens: &[],
    output_tokens: &[],
    lasting_trouble: &["\"resets_at\"", "billing_"],
    call_scoped_patterns: &[],
    ramp_patterns: &[],
    separately_limited_tiers: &[],
    overload_statuses: &[503],
    overload_marks: &[],
    cached_input_is_free: false,
    output_cap_is_ignored: false,
    cap: CapCharge::Refunded,
    counts_on_arrival: false,
    cache_ttl_minutes: 5,
    needs_cache_markers: false,
    stops_on_disconnect: false,
    reports_chained_context: false,
    reports_cache_separately: false,
    refills: false,
    request_checks: 1,
    max_background_bytes: Some(1 << 20),
};

const OPENAI: Profile = Profile {
    name: "openai",
    hosts: &["api.openai.com"],
    serves_messages_api: false,
    tokens: &[TOKENS, PROJECT_TOKENS],
    lasting_trouble: &[
        "insufficient_quota",
        "billing_",
        "credit_balance_exhausted",
        "requesttoolarge",
    ],
    call_scoped_patterns: &["flex_unavailable", "resource_unavailable"],
    ramp_patterns: &["slow_down"],
    separately_limited_tiers: &[BATCH_TIER],
    output_cap_is_ignored: true,
    cap: CapCharge::Minimum,
    counts_on_arrival: true,
    cache_ttl_minutes: 30,
    stops_on_disconnect: true,
    reports_chained_context: true,
    refills: true,
    max_background_bytes: None,
    ..META
};

const ANTHROPIC: Profile = Profile {
    name: "anthropic",
    hosts: &["api.anthropic.com"],
    key_header: ("x-api-key", ""),
    serves_openai_apis: false,
    serves_messages_api: true,
    requests: &[headers(
        "anthropic-ratelimit-requests-limit",
        "anthropic-ratelimit-requests-remaining",
    )],
    // Its `tokens` headers repeat whichever limit is tightest, or add the two.
    tokens: &[],
    input_tokens: &[headers(
        "anthropic-ratelimit-input-tokens-limit",
        "anthropic-ratelimit-input-tokens-remaining",
    )],
    output_tokens: &[headers(
        "anthropic-ratelimit-output-tokens-limit",
        "anthropic-ratelimit-output-tokens-remaining",
    )],
    lasting_trouble: &["spend_limit", "request_too_large"],
    overload_statuses: &[529],
    cached_input_is_free: true,
    call_scoped_patterns: &["schema_compilation_rate_limit_exceeded", "fastmode"],
    ramp_patterns: &["ramp_limit_exceeded"],
    separately_limited_tiers: &[FAST_TIER],
    cap: CapCharge::Refunded,
    cache_ttl_minutes: 5,
    needs_cache_markers: true,
    reports_cache_separately: true,
    ..OPENAI
};

const AZURE: Profile = Profile {
    name: "azure",
    hosts: &[".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com"],
    key_header: ("api-key", ""),
    has_deployments: true,
    requests: &[CountHeaders { period: Some("x-ratelimit-renewalperiod-requests"), ..REQUESTS }],
    tokens: &[CountHeaders { period: Some("x-ratelimit-renewalperiod-tokens"), ..TOKENS }],
    overload_marks: &["experiencinghighdemand", "temporarilyunabletoprocess"],
    separately_limited_tiers: &[],
    output_cap_is_ignored: false,
    cap: CapCharge::Whole,
    cache_ttl_minutes: 5,
    refills: false,
    request_checks: 6,
    ..OPENAI
};

impl Profile {
    pub const ALL: [&Self; 4] = [&META, &OPENAI, &ANTHROPIC, &AZURE];
    pub const DEFAULT: &Self = &META;

    pub fn named(name: &str) -> Result<&'static Self, String> {
        Self::ALL.into_iter().find(|profile| profile.name == name).ok_or_else(|| {
            let names = Self::ALL.map(|profile| profile.name).join(", ");
            format!("there is no provider {name:?}; the providers are {names}")
        })
    }

    /// For a host whose provider nobody has named.
    pub fn of_host(host: &str) -> &'static Self {
        let is_own = |profile: &&Self| profile.hosts.iter().any(|end| host.ends_with(end));
        Self::ALL.into_iter().find(is_own).unwrap_or(Self::DEFAULT)
    }
}
