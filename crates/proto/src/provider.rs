//! What both a retrying client and the coordinator need to know of a provider's response.
//!
//! A client does not know who answered, and no two profiles contradict each other, so all of them apply.

use std::time::{Duration, SystemTime};

use crate::{ProviderResponse, profile::Profile};

/// A longer wait is taken for a mistake, and cut to this.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// Anthropic's fast mode has limits of its own, in headers that start with this.
const FAST_MODE_HEADER_PREFIX: &str = "anthropic-fast-";
/// In an error message without its spaces, the delay follows one of these.
const DELAY_PREFIXES: [&str; 2] = ["tryagainin", "retryafter"];
const DURATION_UNITS: [(&str, f64); 5] =
    [("ms", 0.001), ("millisecond", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0)];

impl ProviderResponse {
    /// How much of `error_body` is read.
    pub const MAX_ERROR_BODY_BYTES: usize = 4096;

    /// Takes a response's status and its headers, such as an `http::HeaderMap`, and keeps those that are read.
    pub fn new(
        status: impl Into<u16>,
        headers: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<[u8]>)>,
    ) -> Self {
        let headers =
            headers.into_iter().map(|(name, value)| (name.as_ref().to_ascii_lowercase(), value));
        let read = headers.filter(|(name, _)| Self::reads_header(name));
        let headers = read
            .map(|(name, value)| (name, String::from_utf8_lossy(value.as_ref()).into()))
            .collect();
        Self { status: status.into().into(), headers, error_body: String::new() }
    }

    /// Whether a header, named in lower case, is worth passing on.
    pub fn reads_header(name: &str) -> bool {
        name.contains("-ratelimit-")
            || name.starts_with(FAST_MODE_HEADER_PREFIX)
            || name.starts_with("retry-after")
            || ["date", "x-should-retry"].contains(&name)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let (_, value) = self.headers.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
        Some(value.trim())
    }

    /// Whether this is a 429 that waiting can mend, as far as the response alone shows.
    pub fn is_throttled(&self) -> bool {
        self.is_throttled_for(1, 0)
    }

    /// Whether this is a 429 that waiting can mend for a call of this size.
    pub fn is_throttled_for(&self, input_tokens: u64, output_cap: u64) -> bool {
        if self.status != 429
            || self.forbids_retry()
            || self.is_overloaded()
            || self.is_call_scoped()
        {
            return false;
        }
        let number = |name| self.header(name)?.parse::<u64>().ok();
        let is_above_limit = |profile: &Profile| {
            let combined = profile.tokens.iter().map(|headers| (headers, output_cap));
            let input = profile.input_tokens.iter().map(|headers| (headers, 0));
            combined.chain(input).any(|(headers, cap)| {
                number(headers.limit).is_some_and(|limit| {
                    // The provider may ignore the cap, unless it refused the call with nothing in use.
                    let is_unused = number(headers.remaining) == Some(limit);
                    input_tokens.saturating_add(if is_unused { cap } else { 0 }) > limit
                })
            })
        };
        let allows_none = |profile: &Profile| {
            profile.requests.iter().any(|headers| number(headers.limit) == Some(0))
        };
        !Profile::ALL.into_iter().any(|profile| is_above_limit(profile) || allows_none(profile))
            && !self.has_mark(|profile| profile.lasting_trouble)
    }

    /// Whether this is a 429 about the call's service tier or schema, which other calls do not share.
    pub fn is_call_scoped(&self) -> bool {
        let is_fast_mode =
            |name: &String| name.to_ascii_lowercase().starts_with(FAST_MODE_HEADER_PREFIX);
        self.status == 429
            && (self.headers.keys().any(is_fast_mode)
                || self.has_mark(|profile| profile.call_scoped_patterns))
    }

    /// Whether this is a 429 about how fast traffic has grown.
    pub fn is_ramp_limit(&self) -> bool {
        self.status == 429 && self.has_mark(|profile| profile.ramp_patterns)
    }

    /// Whether the provider lacked capacity, which says nothing about the team's quota.
    pub fn is_overloaded(&self) -> bool {
        Profile::ALL.iter().any(|profile| profile.overload_statuses.contains(&self.status))
            || self.status == 429 && self.has_mark(|profile| profile.overload_marks)
    }

    fn has_mark(&self, marks: fn(&Profile) -> &[&str]) -> bool {
        let start = self.normalize_body().replace("\"resets_at\":null", "");
        Profile::ALL.into_iter().flat_map(marks).any(|mark| start.contains(mark))
    }

    /// In lower case and without spaces. It is searched as text, since a truncated body is not JSON.
    fn normalize_body(&self) -> String {
        let body = self.error_body.as_bytes();
        let start = String::from_utf8_lossy(&body[..body.len().min(Self::MAX_ERROR_BODY_BYTES)]);
        String::from_iter(start.split_whitespace()).to_ascii_lowercase()
    }

    /// From a message such as "try again in 11.054s" or "retry after 2 seconds".
    fn find_delay_in_body(&self) -> Option<Duration> {
        let body = self.normalize_body();
        let (_, text) = DELAY_PREFIXES.into_iter().find_map(|prefix| body.split_once(prefix))?;
        parse_duration_prefix(text)
    }

    /// Whether the provider says that sending the call again is of no use.
    pub fn forbids_retry(&self) -> bool {
        self.header("x-should-retry") == Some("false")
    }

    /// From `retry-after-ms`, from `Retry-After` as seconds or a date, or else from the error message.
    pub fn retry_after(&self) -> Option<Duration> {
        let seconds = |name, unit: f64| {
            let seconds = self.header(name)?.parse::<f64>().ok()? * unit;
            (seconds >= 0.0)
                .then(|| Duration::from_secs_f64(seconds.min(MAX_RETRY_AFTER.as_secs_f64())))
        };
        let date = |name| httpdate::parse_http_date(self.header(name)?).ok();
        // Against the provider's own clock where it gives one, since ours may be off.
        let until =
            || date("retry-after")?.duration_since(date("date").unwrap_or(SystemTime::now())).ok();
        // Azure may send 0 ms beside a whole second.
        let exact = seconds("retry-after-ms", 0.001);
        let wait = exact.filter(|wait| !wait.is_zero()).or_else(|| seconds("retry-after", 1.0));
        let wait = wait.or_else(until).or(exact).or_else(|| self.find_delay_in_body());
        Some(wait?.min(MAX_RETRY_AFTER))
    }
}

/// Reads the duration that `text` starts with, such as `1h2m`, `20m52.666s` or `39ms`. A bare number has no known unit.
pub fn parse_duration_prefix(mut text: &str) -> Option<Duration> {
    let mut seconds = None;
    while let Some(number_length) = text.find(|c: char| !c.is_ascii_digit() && c != '.')
        && let (number, rest) = text.split_at(number_length)
        && let Ok(number) = number.parse::<f64>()
        && let Some((unit, factor)) =
            DURATION_UNITS.into_iter().find(|(unit, _)| rest.starts_with(unit))
    {
        seconds = Some(seconds.unwrap_or(0.0) + number * factor);
        text = &rest[unit.len()..];
    }
    Duration::try_from_secs_f64(seconds?).ok()
}
