//! Takes what a team has just done to its metrics, its history and the usage log.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use quotapool_admission::Name;
use quotapool_coordinator::Event;
use quotapool_proto::IncidentKind;

use crate::{
    ErrorKind, Outcome, UsageLog,
    activity::Activity,
    history::{History, incident},
};

/// An outage is noted this often while it lasts, and the notes are joined.
const OUTAGE_INTERVAL: Duration = Duration::from_millis(200);

pub(crate) struct Recorder {
    pub team: Name,
    pub activity: Arc<Activity>,
    pub history: Arc<History>,
    pub log: Arc<OnceLock<UsageLog>>,
    pub outage_noted_at: Option<Duration>,
}

impl Recorder {
    pub fn events(&self, events: impl Iterator<Item = Event>) {
        let mut has_usage = false;
        for event in events {
            match event {
                Event::Ended(ended) => {
                    has_usage = true;
                    self.activity.count_end(&ended);
                    if self.log.get().is_some_and(|log| !log.write(&self.team, ended)) {
                        self.activity.unlogged.inc();
                    }
                }
                Event::ProviderRefusal { model, paused_for } => {
                    let note = |kind, length| {
                        self.history.note(incident(kind, &model, "", length, String::new()))
                    };
                    note(IncidentKind::ProviderRefusal, Duration::ZERO);
                    if !paused_for.is_zero() {
                        note(IncidentKind::Pause, paused_for);
                    }
                }
            }
        }
        if has_usage {
            self.history.note_usage();
        }
    }

    /// Takes in the outcome of a reserve. A call that can never be granted is its caller's own mistake.
    pub fn reserve(&self, [model, caller]: &[Name; 2], outcome: &Outcome) {
        let is_in_outage = self.outage_noted_at.is_some();
        let detail = match outcome {
            Outcome::Denied(denial) => &denial.detail,
            Outcome::Failed(error) if error.kind == ErrorKind::ResourceExhausted => &error.message,
            Outcome::Failed(error) if error.kind == ErrorKind::Unavailable && is_in_outage => {
                "Redis was out of use"
            }
            _ => return,
        };
        self.history.note(incident(
            IncidentKind::Denial,
            model,
            caller,
            Duration::ZERO,
            detail.into(),
        ));
    }

    pub fn store(&mut self, now: Duration, is_in_outage: bool) {
        let is_due = |at| !is_in_outage || now >= at + OUTAGE_INTERVAL;
        if self.outage_noted_at.map_or(is_in_outage, is_due) {
            let mut outage = incident(IncidentKind::Outage, "", "", Duration::ZERO, String::new());
            outage.from_ms -= self.outage_noted_at.map_or(0, |at| (now - at).as_millis() as u64);
            self.history.note(outage);
            self.outage_noted_at = is_in_outage.then_some(now);
        }
    }
}
