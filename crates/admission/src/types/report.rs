//! What is reported of a call after its grant: the provider's response, and the usage.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{KeyDigest, Resource, Time};

/// Token counts as the provider reports them, which may differ from the [`Charge`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// Cached tokens included.
    pub input: u32,
    pub cached_input: u32,
    pub output: u32,
}

/// The tokens that a call adds to its counters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Charge {
    pub input: u32,
    pub output: u32,
}

impl Charge {
    pub fn sum_tokens(self) -> u64 {
        u64::from(self.input) + u64::from(self.output)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SettlementKind {
    Measured(Usage),
    Unmeasured,
    Refused,
    Cancelled,
}

#[derive(Clone, Copy, Debug)]
pub struct Settlement {
    pub kind: SettlementKind,
    pub granted_at: Time,
    pub wait_time: Duration,
    pub charge: Charge,
    /// The provider answered 503 or 529.
    pub was_overloaded: bool,
}

/// The rate-limit information in one of the provider's responses.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ProviderReport {
    /// The response is a 429.
    pub is_rate_limited: bool,
    /// The 429 is about how fast traffic grows, and not about a limit.
    pub is_ramp_limit: bool,
    pub retry_after: Option<Duration>,
    pub tokens: Option<RateLimitHeader>,
    pub requests: Option<RateLimitHeader>,
    pub input: Option<RateLimitHeader>,
    pub output: Option<RateLimitHeader>,
    /// From 0 to 1. It is part of the log entry, so every coordinator computes the same backoff.
    pub jitter: f32,
    /// The call's provider key, which its record does not store.
    pub key: Option<KeyDigest>,
}

impl ProviderReport {
    pub(crate) fn list_headers(&self) -> impl Iterator<Item = (Resource, RateLimitHeader)> {
        let headers = [self.requests, self.tokens, self.input, self.output];
        Resource::ALL
            .into_iter()
            .zip(headers)
            .filter_map(|(resource, header)| Some((resource, header?)))
    }

    pub(crate) fn has_headers(&self) -> bool {
        self.list_headers().next().is_some()
    }
}

/// A limit and a count from the provider's headers.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct RateLimitHeader {
    pub limit: u64,
    /// Above `limit` when the provider reports a negative remainder.
    pub used: u64,
}
