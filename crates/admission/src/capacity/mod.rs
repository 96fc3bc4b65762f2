//! What a pool may grant now, and what each call is charged.

mod bursts;
mod charge;
mod constraint;
mod constraint_set;
mod pool_capacity;
mod pool_state;

pub use self::constraint::LimitCheck;
pub(crate) use self::{
    bursts::MAX_BURST_OVERSHOOT,
    constraint::Constraint,
    pool_capacity::{MinSize, PoolCapacity, Rate},
    pool_state::PoolState,
};
