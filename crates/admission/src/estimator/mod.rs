//! Estimates from the provider's responses and from measured calls.
//!
//! [`EstimatorState`] holds those that are saved to Redis. The others are rebuilt within a few windows.

mod backoff;
mod borrowing;
mod caller_stats;
mod cross_traffic;
mod forecast;
mod header_model;
mod hypothesis;
mod observation;
mod reserved_capacity;
mod samples;
mod send_delay;
mod sessions;
mod slow_ramp;
mod sources;
mod state;
mod surcharge;
mod token_bucket;
mod windowed_max;

pub use self::state::{EstimatorState, Totals};

pub(crate) use self::{
    backoff::{Backoff, get_max_backoff},
    borrowing::{Borrowing, BorrowingSample},
    caller_stats::CallerStatsTable,
    forecast::OutputStats,
    header_model::{HeaderSample, HeaderTests, SentTokens},
    hypothesis::AccountingHypothesis,
    observation::Observation,
    reserved_capacity::{BurstTracker, ReservedCapacity},
    samples::{UsageSample, UsageSamples},
    sessions::{CacheState, Sessions},
    sources::{AggregateEstimate, Confidence},
    state::RelaxedHypotheses,
    surcharge::Surcharges,
    token_bucket::TokenBucketModel,
    windowed_max::WindowedMax,
};

/// The increment of a probe or of an unconfirmed estimate, as a fraction of the limit.
pub(crate) const ESTIMATE_STEP: f64 = 0.05;
/// Probing may cost one 429 in so many sends.
const SENDS_PER_REFUSAL: u32 = 300;
/// A 429 confirms an earlier one if it comes within so many windows.
const CONFIRMATION_WINDOWS: u32 = 30;
/// For a value that varies within a window, its maximum over so many windows is used.
pub(crate) const PEAK_WINDOWS: u32 = 2;
