//! One coordinator's side of a team, with no I/O and no clock.
//!
//! [`RequestValidator`] checks what callers send. [`TeamStateMachine`] turns those requests into
//! transactions for the ledger script, and the script's replies into [`Outcome`]s. The server drives it
//! with sockets, and the simulator with a queue of events.
//!
//! | Module | Job |
//! |---|---|
//! | `record` | A reservation's states, and what each state is charged |
//! | [`ledger`] | Transactions, limits and log entries, and their encoding for `lua/` |
//! | `processor` | Batches of requests, waiters, and the effect of log entries on admission |
//! | `replica` | The local copy of the ledger |
//! | `membership` | Failure detection, leader election and outage shares |
//! | `recovery`, `migration` | Restoring what Redis lacks, and reading earlier stored formats |
//! | `team` | The state machine that joins them |

mod clock;
mod error;
pub mod ledger;
mod membership;
mod migration;
mod outcome;
mod processor;
mod record;
mod recovery;
mod replica;
pub mod request;
mod reservation;
mod team;
#[cfg(test)]
mod testing;

pub use self::{
    error::{Error, ErrorKind},
    outcome::{EndedCall, Event, Outcome},
    processor::Ticket,
    record::ReservationState,
    recovery::UnsavedUsage,
    request::{CancelHandle, Request, RequestValidator},
    reservation::{digest, priority_number},
    team::{Host, StatusScope, TeamStateMachine, ThrottleCommand},
};
