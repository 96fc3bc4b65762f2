//! Reserves model API quota from quotapool coordinators.
//!
//! With the `http` feature, `http::Meter` gives an HTTP client that meters every model call by itself.
//! Around any other SDK, reserve before each call, and then settle with what the provider answered:
//!
//! ```no_run
//! use quotapool_client::{Client, ProviderResponse, Request, Usage};
//!
//! # async fn example(status: u16, headers: [(&str, &str); 0]) -> Result<(), quotapool_client::Error> {
//! let client = Client::connect("http://127.0.0.1:7411").await?;
//! let reservation = client.reserve(Request::new("muse-wonder-1.0", 300_000, 32_768)).await?;
//! // Call the model here.
//! let usage = Usage { input_tokens: 298_114, output_tokens: 912 };
//! reservation.settle(Some(usage), Some(ProviderResponse::new(status, headers))).await?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Client`] is cheap to clone, and all clones share one stream for each team. It moves to the next
//! coordinator when one dies or hangs, and waits and reservations carry over.
//!
//! [`Client::call`] does the same, and retries a 429.

mod client;
mod error;
#[cfg(feature = "http")]
pub mod http;
mod link;
mod renewals;
mod request;
mod reservation;
mod retry;
mod settlements;
mod target;
mod unanswered;
mod usage;
mod worker;

pub use quotapool_proto::{self as proto, DenialReason, Priority, ProviderResponse};
pub use tonic::{
    Code,
    transport::{Certificate, ClientTlsConfig, Identity},
};

pub use self::{
    client::{Builder, Client},
    error::Error,
    request::Request,
    reservation::Reservation,
    retry::Sent,
    settlements::SettlementCounts,
    usage::Usage,
};
