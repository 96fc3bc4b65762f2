//! What goes into the books and what comes out.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Prefix, RateHeaders};
use crate::Limits;

/// What the provider knows of a call as it arrives.
#[derive(Clone, Copy, Debug, Default)]
pub struct Call<'a> {
    pub model: &'a str,
    pub input_tokens: u64,
    /// The prefixes of the prompt that may be cached, the longest last.
    pub prefixes: &'a [Prefix],
    /// The least that is read from the cache, whatever the cache holds.
    pub cached_tokens: u64,
    /// The call draws on a limit that the mock does not enforce: that of batch jobs, or of fast mode.
    pub has_separate_limit: bool,
    pub max_output_tokens: Option<u64>,
    pub background: bool,
}

/// Why a call was turned away. A refused call is charged no tokens.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("The model `{0}` does not exist.")]
    UnknownModel(String),
    #[error("Input plus max_output_tokens exceeds the context window of {context_tokens} tokens.")]
    ContextExceeded { context_tokens: u64 },
    #[error("Rate limit exceeded for {limit}.")]
    RateLimited { limit: Limit, headers: Option<Box<RateHeaders>> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
    Background,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Requests => "requests",
            Self::Tokens => "tokens",
            Self::InputTokens => "input tokens",
            Self::OutputTokens => "output tokens",
            Self::Background => "background submissions",
        })
    }
}

/// Every model's totals: the body of `GET /mock/books`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    pub window_seconds: f64,
    pub models: BTreeMap<String, Totals>,
}

/// One model's figures since the books were opened. Only the peaks include the stranger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub limits: Limits,
    pub accepted: u64,
    /// Calls that went over a limit. Forced 429s are not among them.
    pub refused: u64,
    pub finished: u64,
    /// Real work, whatever was charged: input of accepted calls and output of finished ones.
    pub tokens: u64,
    pub input_tokens: u64,
    pub cached_input_tokens: u64,
    /// The input less any that was free, the output, and what was charged of caps beyond the output.
    pub counted_input_tokens: u64,
    pub output_tokens: u64,
    pub unused_cap_tokens: u64,
    pub stranger_tokens: u64,
    pub peak_window_requests: u64,
    /// The provider's highest count. Output can take it past the limit.
    pub peak_window_tokens: u64,
}

impl Totals {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            limits,
            accepted: 0,
            refused: 0,
            finished: 0,
            tokens: 0,
            input_tokens: 0,
            cached_input_tokens: 0,
            counted_input_tokens: 0,
            output_tokens: 0,
            unused_cap_tokens: 0,
            stranger_tokens: 0,
            peak_window_requests: 0,
            peak_window_tokens: 0,
        }
    }
}

/// What is left of a model's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub requests: u64,
    pub tokens: u64,
}
