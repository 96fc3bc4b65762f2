//! The resources that a limit can apply to, and a vector with an amount of each.

use std::{
    ops::{Add, AddAssign, Mul, Sub, SubAssign},
    time::Duration,
};

use serde::{Deserialize, Serialize};

/// The value of an absent limit. It is far above any usage, and sums near it are still exact.
pub const UNLIMITED: f64 = (1_u64 << 50) as f64;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Resource {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
}

impl Resource {
    /// Arrays that are indexed by resource have this order.
    pub const ALL: [Self; 4] =
        [Self::Requests, Self::Tokens, Self::InputTokens, Self::OutputTokens];

    /// Its key in the config file.
    pub fn as_str(self) -> &'static str {
        ["requests", "tokens", "input_tokens", "output_tokens"][self as usize]
    }
}

/// At most `amount` of `resource` in any interval of length `period`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Limit {
    pub resource: Resource,
    pub amount: u64,
    /// Absent for the team's window.
    pub period: Option<Duration>,
}

/// A provider may count a call's tokens at its arrival or at its completion, so there are two token totals.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Amounts {
    pub requests: f64,
    /// The arrival total: input is dated at the grant, and output at the commit.
    pub tokens: f64,
    pub input: f64,
    pub output: f64,
    /// The completion total: all tokens are dated at the commit.
    pub completed_tokens: f64,
    /// The output caps of open calls, dated at the grant. They have no limit of their own.
    pub caps: f64,
}

impl Amounts {
    pub const ZERO: Self = Self::splat(0.0);

    /// The same `amount` in every field.
    pub const fn splat(amount: f64) -> Self {
        Self {
            requests: amount,
            tokens: amount,
            input: amount,
            output: amount,
            completed_tokens: amount,
            caps: amount,
        }
    }

    /// The usage of `requests` calls with these token totals.
    pub fn from_calls(requests: f64, input: f64, output: f64) -> Self {
        let tokens = input + output;
        Self { requests, tokens, input, output, completed_tokens: tokens, caps: 0.0 }
    }

    /// The lowest of `limits` for each resource.
    pub(crate) fn from_limits(limits: impl IntoIterator<Item = (Resource, u64)>) -> Self {
        let unlimited = Self::splat(UNLIMITED);
        limits.into_iter().fold(unlimited, |lowest, (resource, amount)| {
            let amount = amount as f64;
            lowest.min(match resource {
                Resource::Requests => Self { requests: amount, ..unlimited },
                Resource::Tokens => Self { tokens: amount, completed_tokens: amount, ..unlimited },
                Resource::InputTokens => Self { input: amount, ..unlimited },
                Resource::OutputTokens => Self { output: amount, ..unlimited },
            })
        })
    }

    pub fn get(self, resource: Resource) -> f64 {
        [self.requests, self.tokens, self.input, self.output][resource as usize]
    }

    /// For limits: the lower of the two that input counts against.
    pub fn get_input_limit(self) -> f64 {
        self.tokens.min(self.input)
    }

    pub(crate) fn zip_with(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            requests: combine(self.requests, other.requests),
            tokens: combine(self.tokens, other.tokens),
            input: combine(self.input, other.input),
            output: combine(self.output, other.output),
            completed_tokens: combine(self.completed_tokens, other.completed_tokens),
            caps: combine(self.caps, other.caps),
        }
    }

    pub(crate) fn map(self, transform: impl Fn(f64) -> f64) -> Self {
        self.zip_with(self, |amount, _| transform(amount))
    }

    pub(crate) fn min(self, other: Self) -> Self {
        self.zip_with(other, f64::min)
    }

    pub fn max(self, other: Self) -> Self {
        self.zip_with(other, f64::max)
    }

    /// The largest field other than `caps`.
    pub(crate) fn get_max(self) -> f64 {
        self.requests.max(self.tokens).max(self.input).max(self.output).max(self.completed_tokens)
    }

    /// The highest ratio of an amount to its limit.
    pub(crate) fn compute_utilization(self, limits: Self) -> f64 {
        self.zip_with(limits, |used, limit| used / limit).get_max()
    }

    pub(crate) fn fits_in(self, capacity: Self) -> bool {
        (self - capacity).get_max() <= 0.0
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip_with(other, f64::add)
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip_with(other, f64::sub)
    }
}

impl Mul<f64> for Amounts {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.map(|amount| amount * factor)
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Amounts {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
