//! What a team reports: the outcome of each request, and events for metrics and logs.

use std::time::Duration;

use quotapool_admission::{Name, ReservationSpec, Time, Usage};
use quotapool_proto::{Denial, GetStatusResponse, Grant, NoteResponse};

use crate::{Error, ReservationState};

#[derive(Debug)]
pub enum Outcome {
    Granted(Grant),
    Denied(Denial),
    Committed {
        charged_tokens: u64,
    },
    Cancelled,
    Renewed {
        lease: Duration,
    },
    Status(GetStatusResponse),
    Noted(NoteResponse),
    /// `is_shared` is false in degraded mode, where no other coordinator learns of the throttle.
    Throttled {
        is_shared: bool,
    },
    Failed(Error),
}

/// Only the coordinator that wrote a change reports its event.
#[derive(Debug)]
pub enum Event {
    Ended(EndedCall),
    ProviderRefusal { model: Name, paused_for: Duration },
}

#[derive(Debug)]
pub struct EndedCall {
    pub spec: ReservationSpec,
    pub state: ReservationState,
    /// Wall time.
    pub ended_at: Time,
    pub usage: Option<Usage>,
    pub charged_tokens: u64,
    pub wait_time: Duration,
    pub run_time: Duration,
    /// The HTTP status of the provider's response, or 0.
    pub provider_status: u32,
}
