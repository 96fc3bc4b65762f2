//! Admission control: which call may start when, and estimates of how the provider counts.
//!
//! The ledger in `lua/` checks each grant against limits that it is given. Every decision is made here, with no
//! I/O and no clock. Each coordinator has an [`AdmissionController`], and applies the ledger's log to it. So all
//! coordinators have the same queue and the same estimates, and any can take over as leader at once.
//!
//! | Method | Result |
//! |---|---|
//! | [`AdmissionController::compute_limits`] | The limits under which the ledger may grant a new call at once |
//! | [`AdmissionController::decide_admission`] | For a call that was not granted: retry, enqueue or reject |
//! | [`AdmissionController::dispatch_next`] | For the leader only: the next waiter to grant |
//!
//! Each module uses only those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | `types` | Amounts, names, calls and settings |
//! | `counters` | A replica of the ledger's sliding-window counters |
//! | `team` | The state that all of a team's pools share |
//! | `estimator` | Estimates from the provider's responses and from measured calls |
//! | `capacity` | A pool's effective limits, and the charge for each call |
//! | `scheduler` | The queue, backfilling, pacing and wait estimates |
//! | `pool` | One pool, which joins those |
//! | `controller` | The public interface, over a team's pools |

mod capacity;
mod controller;
mod counters;
mod estimator;
mod pool;
mod scheduler;
mod team;
#[cfg(test)]
mod testing;
mod types;

pub use self::{
    capacity::LimitCheck,
    controller::{
        AdmissionController, AdmissionError, AdmissionLimits, CallerReport, Decision, Dispatch,
        HypothesisReport, LimitReport, PoolReport, QueueReport, WaitPolicy,
    },
    counters::{CounterKey, CounterSnapshot, InFlightTotals, Scope},
    estimator::{EstimatorState, Totals},
    pool::EstimateChange,
    team::{Share, Throttle},
    types::*,
};
