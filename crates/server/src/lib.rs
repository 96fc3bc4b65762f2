//! The quotapool server: gRPC, the dashboard, metrics and the usage history.
//!
//! Each team is a `quotapool-coordinator` state machine, which a task drives against a `quotapool-store`.

mod activity;
pub mod connection;
mod control;
mod coordinator;
mod driver;
mod history;
mod notes;
mod recorder;
mod service;
mod shutdown;
mod usage_log;
mod web;

use quotapool_admission::Name;
use quotapool_coordinator::{Error, ErrorKind, Outcome, RequestValidator, StatusScope};

pub use self::{
    coordinator::{Coordinator, StartError},
    shutdown::LostUsage,
    usage_log::UsageLog,
};
