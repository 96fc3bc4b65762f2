//! The rate-limit headers of each vendor.

use std::time::Duration;

use crate::Vendor;

/// A limit and what remains of it. Only Azure shows a negative remainder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeaderCount {
    pub limit: u64,
    pub remaining: i64,
}

/// What the rate-limit headers say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RateHeaders {
    pub requests: HeaderCount,
    pub tokens: Option<HeaderCount>,
    pub input: Option<HeaderCount>,
    pub output: Option<HeaderCount>,
    pub vendor: Vendor,
    pub window: Duration,
}

impl HeaderCount {
    pub(super) fn new(limit: u64, used: u64) -> Self {
        Self { limit, remaining: limit as i64 - used as i64 }
    }

    pub fn get_used(self) -> u64 {
        (self.limit as i64 - self.remaining) as u64
    }
}

impl RateHeaders {
    /// Each header's name and value.
    pub fn to_pairs(self) -> Vec<(String, String)> {
        let mut pairs = Vec::new();
        if self.vendor == Vendor::Anthropic {
            self.add_anthropic_pairs(&mut pairs);
            return pairs;
        }
        for (resource, count) in [("requests", Some(self.requests)), ("tokens", self.tokens)] {
            let Some(count) = count else { continue };
            let mut add_pair =
                |field, value| pairs.push((format!("x-ratelimit-{field}-{resource}"), value));
            let floor = if self.vendor == Vendor::Azure { i64::MIN } else { 0 };
            add_pair("limit", count.limit.to_string());
            add_pair("remaining", count.remaining.max(floor).to_string());
            let refill_time = self.window.mul_f64(count.get_used() as f64 / count.limit as f64);
            match self.vendor {
                Vendor::OpenAi => add_pair("reset", format!("{}ms", refill_time.as_millis())),
                Vendor::Azure => {
                    add_pair("reset", refill_time.as_millis().to_string());
                    add_pair("renewalperiod", self.window.as_secs().to_string());
                }
                Vendor::Meta | Vendor::Anthropic => {}
            }
        }
        pairs
    }

    fn add_anthropic_pairs(self, pairs: &mut Vec<(String, String)>) {
        let round_count = |count: HeaderCount| HeaderCount {
            remaining: ((count.remaining.max(0) + 500) / 1000 * 1000).min(count.limit as i64),
            ..count
        };
        let (input, output) = (self.input.map(round_count), self.output.map(round_count));
        let combined = input.zip(output).map(|(input, output)| HeaderCount {
            limit: input.limit + output.limit,
            remaining: input.remaining + output.remaining,
        });
        for (resource, count) in [
            ("requests", Some(self.requests)),
            ("input-tokens", input),
            ("output-tokens", output),
            ("tokens", combined),
        ] {
            let Some(count) = count else { continue };
            let name = format!("anthropic-ratelimit-{resource}");
            pairs.push((format!("{name}-limit"), count.limit.to_string()));
            pairs.push((format!("{name}-remaining"), count.remaining.max(0).to_string()));
        }
    }
}
