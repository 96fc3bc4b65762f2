use std::time::Duration;

use quotapool_proto::{DenialReason, words::span};
use tonic::{Code, Status};

#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The pool had no room within the request's `max_wait`. Trying later can work.
    #[error("no room for the call: {detail}; retry in {}", span(.retry_after.as_secs_f64()))]
    #[non_exhaustive]
    Denied {
        reason: DenialReason,
        retry_after: Duration,
        /// Which limit or precaution held the call, in plain words.
        detail: String,
    },
    /// The coordinator refused the operation itself, such as a call that can never fit.
    #[error("{message}")]
    Rejected { code: Code, message: String },
    /// No coordinator could serve the operation in time.
    #[error("no quotapool coordinator is available: {0}")]
    Unavailable(String),
    /// An endpoint, token or TLS setting is not usable.
    #[error("{0}")]
    Setting(String),
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        Self::Rejected { code: status.code(), message: status.message().into() }
    }
}
