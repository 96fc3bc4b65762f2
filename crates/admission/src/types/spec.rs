//! The size and identity of a model call.

use std::{
    num::{NonZeroU32, NonZeroU64},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Limit, Name};

/// A digest of the fingerprint that a caller gives for its provider key.
pub type KeyDigest = NonZeroU32;
/// A digest of a caller and one of its session ids.
pub type SessionDigest = NonZeroU64;

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
pub enum Priority {
    Low,
    Normal,
    High,
}

impl Priority {
    pub const HIGHEST_FIRST: [Self; 3] = [Self::High, Self::Normal, Self::Low];
}

/// A caller's settings, which its token selects.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct CallerPolicy {
    /// Its weight in fair queueing.
    pub weight: f64,
    /// The largest fraction of any one pool that it may use.
    pub max_share: Option<f64>,
    /// These span all of the team's pools.
    pub limits: Vec<Limit>,
}

impl Default for CallerPolicy {
    fn default() -> Self {
        Self { weight: 1.0, max_share: None, limits: Vec::new() }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ReservationSpec {
    pub model: Name,
    pub caller: Name,
    /// Absent for the default policy.
    pub policy: Option<Arc<CallerPolicy>>,
    /// The provider key that the call uses, if its caller states one.
    pub key: Option<KeyDigest>,
    pub prompt: Prompt,
    /// The input that the pool charges while the call is open. [`crate::AdmissionController::estimate_call`] sets it.
    pub input_tokens: u32,
    pub estimate: Estimate,
    pub output_cap: u32,
    /// The call has no cap, and `output_cap` is a default value.
    pub is_uncapped: bool,
    pub priority: Priority,
    pub is_background: bool,
    /// The call counts against another limit of the provider's, so only its caller's limits apply.
    pub has_separate_limit: bool,
    /// Absent for the team's default.
    pub lease: Option<Duration>,
    /// The same for each resend of one call, which then keeps its queue position.
    pub resend_digest: Option<NonZeroU64>,
}

/// A call's input, as its caller declares it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Prompt {
    /// Cached tokens included.
    pub tokens: u32,
    /// The part that the caller expects to be read from the provider's cache.
    pub cached_tokens: u32,
    pub session: Option<SessionDigest>,
    pub is_estimate: bool,
}

/// What a pool predicts of a call, from its caller's earlier calls.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Estimate {
    pub cached_tokens: u32,
    /// Capacity beyond [`ReservationSpec::input_tokens`] that must be available in case of a cache miss.
    pub miss_tokens: u32,
    pub output_tokens: u32,
}

impl ReservationSpec {
    /// A foreground call of normal priority, with no estimate applied.
    pub fn new(model: Name, caller: Name, input_tokens: u32, output_cap: u32) -> Self {
        Self {
            model,
            caller,
            policy: None,
            key: None,
            prompt: Prompt { tokens: input_tokens, ..Prompt::default() },
            input_tokens,
            estimate: Estimate::default(),
            output_cap,
            is_uncapped: false,
            priority: Priority::Normal,
            is_background: false,
            has_separate_limit: false,
            lease: None,
            resend_digest: None,
        }
    }

    pub(crate) fn get_weight(&self) -> f64 {
        self.policy.as_ref().map_or(1.0, |policy| policy.weight)
    }

    pub(crate) fn get_max_share(&self) -> Option<f64> {
        self.policy.as_ref()?.max_share
    }

    pub(crate) fn get_caller_limits(&self) -> &[Limit] {
        self.policy.as_ref().map_or(&[], |policy| &policy.limits)
    }
}
