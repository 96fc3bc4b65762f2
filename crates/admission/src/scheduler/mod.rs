//! Orders a pool's waiters, and decides when each may start.

mod backfill;
mod pacer;
mod positions;
mod queue;
mod waits;

pub(crate) use self::{
    backfill::{Plan, Selection, compute_next_promotion},
    pacer::Pacer,
    queue::{Queue, Waiter},
    waits::WaitEstimator,
};
