use quotapool_proto as proto;

/// What a call used, as the provider reports it.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq)]
pub struct Usage {
    /// Cached tokens included.
    pub input_tokens: u64,
    /// Reasoning tokens included.
    pub output_tokens: u64,
}

impl Usage {
    /// Says what part of the input was read from the provider's cache. Some providers do not count it.
    pub fn cached(self, cached_input_tokens: u64) -> proto::Usage {
        let Self { input_tokens, output_tokens } = self;
        proto::Usage { input_tokens, output_tokens, cached_input_tokens }
    }
}

impl From<Usage> for proto::Usage {
    fn from(usage: Usage) -> Self {
        usage.cached(0)
    }
}
