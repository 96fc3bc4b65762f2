//! The `quotapool.v1` gRPC API, generated from `proto/quotapool/v1/quota.proto`.
//!
//! The generated code is committed, so that building needs no `protoc`. A test checks that it is
//! current, and rewrites it when run with `QUOTAPOOL_REGENERATE=1`.

pub mod profile;
mod provider;
#[cfg(feature = "opentelemetry")]
pub mod trace;
pub mod words;

pub use self::provider::parse_duration_prefix;

include!("generated/quotapool.v1.rs");

/// The API's descriptors, for gRPC reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = include_bytes!("generated/descriptors.bin");
