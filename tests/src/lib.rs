//! Compiles the Rust examples of the README and the manual as tests.

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/client.md")]
struct Manual;
