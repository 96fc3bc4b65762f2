use std::time::Duration;

use quotapool_proto::{Priority, ReserveRequest};

/// What to reserve. By default it has normal priority, and waits as long as it takes.
#[derive(Clone, Debug)]
pub struct Request(pub(crate) ReserveRequest);

impl Request {
    /// `input_tokens` includes cached ones. A `max_output_tokens` of zero means that the call has no cap.
    pub fn new(model: impl Into<String>, input_tokens: u64, max_output_tokens: u64) -> Self {
        Self(ReserveRequest {
            model: model.into(),
            input_tokens,
            max_output_tokens,
            ..Default::default()
        })
    }

    /// The part of the input that the provider is expected to read from its cache.
    pub fn cached_input_tokens(mut self, tokens: u64) -> Self {
        self.0.cached_input_tokens = tokens;
        self
    }

    /// Names the conversation that this call extends, so that the pool can predict its cached input.
    pub fn session_id(mut self, id: impl Into<String>) -> Self {
        self.0.session_id = id.into();
        self
    }

    /// `"batch"` or `"fast"`, for a call that the provider limits separately.
    pub fn service_tier(mut self, tier: impl Into<String>) -> Self {
        self.0.service_tier = tier.into();
        self
    }

    /// How long to wait for room before being denied. Zero never waits.
    pub fn max_wait(mut self, max_wait: Duration) -> Self {
        self.0.max_wait = max_wait.try_into().ok();
        self
    }

    /// How long the reservation lasts once it is detached. Until then it renews itself.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.0.lease = lease.try_into().ok();
        self
    }

    pub fn priority(mut self, priority: Priority) -> Self {
        self.0.set_priority(priority);
        self
    }

    /// Who shares the pool fairly with whom. With authentication on, the token decides.
    pub fn caller(mut self, caller: impl Into<String>) -> Self {
        self.0.caller = caller.into();
        self
    }

    pub fn team(mut self, team: impl Into<String>) -> Self {
        self.0.team = team.into();
        self
    }

    /// Makes repeats one reservation, across restarts of this process too, for as long as that
    /// reservation is open. Once it has ended, a repeat is a new attempt.
    pub fn request_id(mut self, id: impl Into<String>) -> Self {
        self.0.request_id = Some(id.into());
        self
    }

    /// Any text that stands for the provider key, such as its name or a digest, but never the key
    /// itself. Replies to a key of another account then hold up only that key's calls.
    pub fn key_fingerprint(mut self, fingerprint: impl Into<String>) -> Self {
        self.0.key_fingerprint = fingerprint.into();
        self
    }

    /// The call is a background submission.
    pub fn background(mut self, background: bool) -> Self {
        self.0.background = background;
        self
    }

    /// Models to grant instead, in order, when the wait would pass `max_wait`.
    pub fn fallback_models(mut self, models: impl IntoIterator<Item: Into<String>>) -> Self {
        self.0.fallback_models = models.into_iter().map(Into::into).collect();
        self
    }
}
