//! Counts of one coordinator's own work for one team.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use prometheus_client::metrics::{counter::Counter, histogram::Histogram};
use quotapool_admission::Name;
use quotapool_coordinator::{EndedCall, ReservationState};
use quotapool_proto::Priority;

use crate::{Outcome, history::Counts};

/// Bounds the labels of the counters by caller.
const MAX_SERIES: usize = 200;
const WAIT_BOUNDS: [f64; 9] = [0.01, 0.1, 1.0, 5.0, 15.0, 30.0, 60.0, 120.0, 300.0];
const STORE_CALL_BOUNDS: [f64; 6] = [0.0005, 0.002, 0.005, 0.02, 0.1, 0.5];

#[derive(Default)]
pub(crate) struct ByCaller {
    /// By model and caller.
    pub named: BTreeMap<(Name, Name), Counts>,
    /// For those that came too late to have their own.
    pub others: Counts,
}

pub(crate) struct Activity {
    pub outcomes: [Counter; Self::OUTCOMES.len()],
    pub waits: [Histogram; Self::PRIORITIES.len()],
    pub store_calls: Histogram,
    by_caller: Mutex<ByCaller>,
    /// Lines that the usage log had no room for.
    pub unlogged: Counter,
}

impl Activity {
    pub const OUTCOMES: [&str; 6] =
        ["granted", "denied", "committed", "cancelled", "renewed", "failed"];
    pub const PRIORITIES: [Priority; 3] = [Priority::Low, Priority::Normal, Priority::High];

    pub fn new() -> Self {
        Self {
            outcomes: Default::default(),
            waits: Self::PRIORITIES.map(|_| Histogram::new(WAIT_BOUNDS)),
            store_calls: Histogram::new(STORE_CALL_BOUNDS),
            by_caller: Mutex::default(),
            unlogged: Counter::default(),
        }
    }

    pub fn by_caller(&self) -> MutexGuard<'_, ByCaller> {
        self.by_caller.lock().expect("no holder panics")
    }

    pub fn count_end(&self, ended: &EndedCall) {
        // A counter cannot go back, as it would have to when a call that expired is committed.
        if let Some(used) = ended.usage.filter(|_| ended.state != ReservationState::Expired) {
            let ByCaller { named, others } = &mut *self.by_caller();
            let names = (ended.spec.model.clone(), ended.spec.caller.clone());
            let has_room = named.len() < MAX_SERIES || named.contains_key(&names);
            *(if has_room { named.entry(names).or_default() } else { others }) +=
                Counts::of_call(used, 1);
        }
    }

    /// Returns the outcome's name, unless it only answers a question.
    pub fn count(
        &self,
        outcome: &Outcome,
        priority: quotapool_admission::Priority,
        took: Duration,
    ) -> Option<&'static str> {
        let index = match outcome {
            Outcome::Granted(_) => {
                self.waits[priority as usize].observe(took.as_secs_f64());
                0
            }
            Outcome::Denied(_) => 1,
            Outcome::Committed { .. } => 2,
            Outcome::Cancelled => 3,
            Outcome::Renewed { .. } => 4,
            Outcome::Failed(_) => 5,
            Outcome::Status(_) | Outcome::Noted(_) | Outcome::Throttled { .. } => return None,
        };
        self.outcomes[index].inc();
        Some(Self::OUTCOMES[index])
    }
}
