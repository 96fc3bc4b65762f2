//! Whose API the mock plays, from recorded traffic, or else from the vendor's published rules.

use clap::ValueEnum;

use crate::{CachedInput, CapPolicy, Counting, HeaderMode, Limits, Timing, WindowKind};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Vendor {
    /// A sliding window, charged uncached input and output at completion
    #[default]
    Meta,
    /// A bucket, charged all input on arrival, and no cap
    #[value(name = "openai")]
    OpenAi,
    /// Buckets for input and output apart; cache reads are free
    Anthropic,
    /// A count that resets each minute, charged input plus cap; requests are checked every 10 s
    Azure,
}

impl Vendor {
    pub fn limits(self) -> Limits {
        match self {
            Self::Meta => Limits::WONDER,
            Self::OpenAi => Limits { requests: 10_000, ..Limits::WONDER },
            Self::Anthropic => Limits {
                requests: 4_000,
                tokens: None,
                input_tokens: Some(2_000_000),
                output_tokens: Some(400_000),
                ..Limits::WONDER
            },
            Self::Azure => Limits { requests: 4_000, ..Limits::WONDER },
        }
    }

    pub fn counting(self) -> Counting {
        use CachedInput::{Counted, Free};
        let (window, timing, cap, cached_input) = match self {
            Self::Meta => (WindowKind::Sliding, Timing::Completion, CapPolicy::Ignored, Free),
            Self::OpenAi => (WindowKind::Bucket, Timing::Arrival, CapPolicy::Ignored, Counted),
            Self::Anthropic => (WindowKind::Bucket, Timing::Generated, CapPolicy::Ignored, Free),
            Self::Azure => (WindowKind::Fixed, Timing::Arrival, CapPolicy::Kept, Counted),
        };
        Counting { window, timing, cap, cached_input }
    }

    pub fn get_header_mode(self) -> HeaderMode {
        if self == Self::Meta { HeaderMode::OmitOwnCall } else { HeaderMode::Truthful }
    }

    /// Meta's lifetime is unknown, and is taken to be Anthropic's.
    pub(crate) fn get_cache_ttl_windows(self) -> u32 {
        if self == Self::OpenAi { 30 } else { 5 }
    }

    pub(crate) fn get_min_cached_tokens(self) -> u64 {
        if self == Self::Meta { 113 } else { 1024 }
    }
}
