//! The values that cross this crate's interface.

mod amounts;
mod name;
mod report;
mod settings;
mod spec;
mod wait;

pub use self::{
    amounts::{Amounts, Limit, Resource, UNLIMITED},
    name::{Name, format_names},
    report::{Charge, ProviderReport, RateLimitHeader, Settlement, SettlementKind, Usage},
    settings::{
        CachedInput, CompletionAccounting, CrossTrafficPolicy, OutputCap, PoolSettings, Priors,
        TeamSettings,
    },
    spec::{CallerPolicy, Estimate, KeyDigest, Priority, Prompt, ReservationSpec, SessionDigest},
    wait::{Wait, WaitReason},
};

/// A time on the ledger's clock, which counts from the Unix epoch.
pub type Time = std::time::Duration;
/// A reservation's key in the ledger.
pub type RecordId = [u8; 16];
/// Above 0, which addresses every coordinator in a notification.
pub type CoordinatorId = u32;
