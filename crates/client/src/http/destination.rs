//! Lets a gateway with several upstreams choose one, once a call's model is known.

use bytes::Bytes;
use quotapool_proto::profile::Profile;

use super::Refusal;

/// Chooses for one request. Later middleware then sends it where this has last been turned.
pub trait Dispatcher: Send + Sync {
    /// Refuses a call that could not go to its model, or to one of its fallbacks.
    fn choose(&self, model: Option<&str>, fallbacks: &[String]) -> Result<Destination, Refusal>;

    /// Whether the request may be sent with a key that is not its caller's.
    fn may_use_held_key(&self) -> bool;

    /// What a call is metered as if it names no model.
    fn get_endpoint_name(&self) -> String;

    /// Checks and edits a metered call's body, for the upstream of the current attempt.
    fn prepare_body(&self, body: Bytes) -> Result<Bytes, Refusal>;

    /// Whether this model is on the upstream that was chosen.
    fn also_serves(&self, model: &str) -> bool;

    /// Comes before each attempt, with the fallback that it is for, if any.
    fn turn_to(&self, fallback: Option<&str>);
}

pub struct Destination {
    pub profile: &'static Profile,
    /// Stands for a held key, which the request does not carry yet.
    pub key_fingerprint: Option<String>,
}
