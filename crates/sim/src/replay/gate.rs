//! What stands between the simulated workers and the provider.

use std::time::Duration;

use quotapool_client::Priority;
use quotapool_mock::{Books, Prefix, RateHeaders, WONDER};

use super::ReplayError;
use crate::{CallSpec, workload::Turn};

/// One attempt at a model call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Call {
    /// The same for all attempts at one call.
    pub number: u64,
    pub attempt: u32,
    pub spec: CallSpec,
    pub turn: Turn,
    /// Absent outside a session.
    pub prefix: Option<Prefix>,
    /// What the provider read from its cache, once it has accepted the call.
    pub cached_tokens: u64,
    pub output_cap: Option<u64>,
    pub priority: Priority,
    /// When the first attempt was wanted.
    pub asked_at: Duration,
}

impl Call {
    pub fn build_provider_call(&self) -> quotapool_mock::Call<'_> {
        quotapool_mock::Call {
            model: WONDER,
            input_tokens: self.spec.input_tokens,
            prefixes: self.prefix.as_slice(),
            cached_tokens: if self.prefix.is_some() { 0 } else { self.spec.cached_tokens },
            max_output_tokens: self.output_cap,
            ..Default::default()
        }
    }
}

/// Each method acts at the time that [`Gate::run_until`] last reached.
pub(super) trait Gate {
    /// Whether calls wait here after their way to the provider, and not before it.
    fn is_at_provider(&self) -> bool {
        false
    }
    fn ask(&mut self, call: Call);
    fn accepted(&mut self, call: &Call, headers: Option<RateHeaders>);
    fn finished(&mut self, call: &Call);
    fn refused(&mut self, call: &Call, headers: Option<RateHeaders>, retry_after: Option<Duration>);
    /// Moves on to `limit`, or to some earlier time. Returns that time and the calls let through then.
    /// Only the oracle reads the provider's books.
    fn run_until(
        &mut self,
        limit: Duration,
        books: &mut Books,
    ) -> Result<(Duration, Vec<Call>), ReplayError>;
}
