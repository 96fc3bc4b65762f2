//! The integration tests, a module for each topic. They start their own servers, on loopback.

mod harness;

mod access;
mod bad_input;
mod cached_input;
mod charges;
mod client;
mod compose;
mod control;
mod dashboard;
mod double_faults;
mod examples;
mod faults;
mod fleet;
mod fuzz;
mod gateway;
mod gateway_bodies;
mod gateway_counting;
mod gateway_estimates;
mod gateway_timing;
#[cfg(target_os = "linux")]
mod gateway_tls;
mod gateway_trouble;
mod gateway_wire;
mod generated;
mod grpc;
mod held_keys;
mod isolation;
mod kubernetes;
mod late;
mod leader;
mod learning;
mod ledger;
mod limits;
mod measures;
mod mock;
mod objects;
mod observing;
mod oracle;
mod outliers;
mod patterns;
mod pause;
mod plan;
mod priority;
mod profiles;
mod queue;
mod refusals;
mod reload;
mod scale;
mod schedules;
mod sdk;
mod settlements;
mod setup;
mod shutdown;
mod stored;
mod topologies;
mod upgrade;
mod upstreams;
mod usage;
mod witnesses;

/// As in the product. Simulations spend an eighth of their time in the system's allocator.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
