//! A replica of the ledger's sliding-window counters.

mod key;
mod sliding_window;
mod snapshot;

pub(crate) use self::sliding_window::SlidingWindowCounter;
pub use self::{
    key::{CounterKey, Scope},
    sliding_window::InFlightTotals,
    snapshot::CounterSnapshot,
};
