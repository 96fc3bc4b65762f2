//! The replication log. Each transaction appends one entry, from which every coordinator updates its
//! replica, its copy of the queue and its estimators.

use std::time::Duration;

use quotapool_admission::{
    CoordinatorId, CounterKey, Name, Prompt, ProviderReport, RecordId, ReservationSpec, Throttle,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

use super::counters::CounterDeltas;
use crate::{record::Record, request::Action};

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct LogEntry {
    pub writer: CoordinatorId,
    pub deltas: CounterDeltas,
    pub operations: Vec<Operation>,
    /// Records past their retention. Their charges stay in the counters.
    pub deleted_ids: Vec<ByteArray<16>>,
    /// Counters to forget if they are empty.
    pub idle_counters: Vec<CounterKey>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Operation {
    /// A record's new version, or its last one if the cause is [`Cause::Withdrawn`].
    Change(#[serde(with = "serde_bytes")] RecordId, Record, Cause),
    /// A reserve found that its id has a record already.
    FoundRecord(#[serde(with = "serde_bytes")] RecordId, Name),
    Enqueue {
        #[serde(with = "serde_bytes")]
        id: RecordId,
        spec: ReservationSpec,
        wait_time: Duration,
    },
    Dequeue(#[serde(with = "serde_bytes")] RecordId, Name),
    /// The writer has missed entries, and asks its peers to enqueue their waiters again.
    RequestWaiters,
    SetThrottle(Name, Throttle),
    /// A pool's estimator state was saved.
    SaveEstimates(Name),
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Cause {
    /// In shadow mode, `shadow_wait` is how long the call would have waited.
    Granted {
        spec: ReservationSpec,
        shadow_wait: Option<Duration>,
    },
    /// The leader granted a waiter that `holder` has to answer.
    Dispatched {
        spec: ReservationSpec,
        holder: CoordinatorId,
        is_aged: bool,
    },
    Repeated,
    /// A commit, a cancel or a renewal. `report` is absent if it was given before.
    Reported {
        action: Action,
        report: Option<ProviderReport>,
        provider_status: u32,
        prompt: Prompt,
    },
    Expired,
    /// Nobody received the grant, so the record is deleted and its charge refunded.
    Withdrawn,
    Restored,
}

impl Cause {
    pub fn is_grant(&self) -> bool {
        matches!(self, Self::Granted { .. } | Self::Dispatched { .. } | Self::Repeated)
    }
}
