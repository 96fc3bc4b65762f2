//! One model's prompt cache.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use crate::Settings;

const MAX_ENTRIES: usize = 1_000_000;

/// The start of a prompt.
#[derive(Clone, Copy, Debug)]
pub struct Prefix {
    pub digest: u64,
    pub tokens: u64,
}

impl Prefix {
    /// Stands for a prompt whose first `tokens` repeat the previous call of its session.
    pub fn from_session(session: impl Hash, tokens: u64) -> Self {
        Self { digest: compute_hash(session), tokens }
    }
}

#[derive(Debug)]
pub(super) struct PromptCache {
    expiry_by_digest: HashMap<u64, Duration>,
    ttl: Duration,
    min_tokens: u64,
    miss_rate: f64,
    seed: u64,
}

impl PromptCache {
    pub fn new(settings: &Settings) -> Self {
        let vendor_ttl = settings.window * settings.vendor.get_cache_ttl_windows();
        Self {
            expiry_by_digest: HashMap::new(),
            ttl: settings.cache_ttl.unwrap_or(vendor_ttl),
            min_tokens: settings.vendor.get_min_cached_tokens(),
            miss_rate: settings.cache_miss_rate,
            seed: settings.seed,
        }
    }

    /// The tokens of the longest cached prefix. A miss is a function of the entry and not of a random
    /// generator, so that resending a refused call does not turn it into a hit.
    pub fn read_tokens(&self, now: Duration, prefixes: &[Prefix]) -> u64 {
        let longest = prefixes.iter().rev().find_map(|prefix| {
            let expiry = self.expiry_by_digest.get(&prefix.digest)?;
            (now < *expiry && prefix.tokens >= self.min_tokens).then_some((prefix, expiry))
        });
        let Some((prefix, expiry)) = longest else { return 0 };
        let draw = compute_hash((self.seed, prefix.digest, expiry)) as f64 / u64::MAX as f64;
        if draw < self.miss_rate { 0 } else { prefix.tokens }
    }

    pub fn write_prefixes(&mut self, now: Duration, prefixes: &[Prefix]) {
        if self.expiry_by_digest.len() >= MAX_ENTRIES {
            self.expiry_by_digest.retain(|_, expiry| now < *expiry);
            if self.expiry_by_digest.len() >= MAX_ENTRIES / 2 {
                self.expiry_by_digest.clear();
            }
        }
        self.expiry_by_digest.extend(prefixes.iter().map(|prefix| (prefix.digest, now + self.ttl)));
    }
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
