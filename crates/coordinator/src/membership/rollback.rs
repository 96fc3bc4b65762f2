//! Detects that the ledger went back to an earlier state, and dates that state by its heartbeats.

use quotapool_admission::{CoordinatorId, Time};

use super::Registry;

/// What a reply lacks that the ledger had confirmed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Regression {
    Log,
    /// The peers also delete the heartbeat of a member that they remove.
    Heartbeat,
}

#[derive(Clone, Copy)]
pub(super) struct Rollback {
    pub generation: Time,
    /// Anybody's last request that the ledger has.
    pub last_heartbeat: Time,
    /// The observer's last reply before the rollback.
    last_contact: Time,
    /// The observer's last request that the ledger has.
    own_heartbeat: Option<Time>,
    /// The latest heartbeat up to `last_contact`, which dates the state that the ledger went back to.
    restore_point: Time,
}

impl Rollback {
    /// Returns nothing if a new generation or the observer's removal explains the `regression`.
    pub fn detect(
        registry: &Registry,
        observer: CoordinatorId,
        regression: Regression,
        known_generation: Time,
        last_contact: Time,
    ) -> Option<Self> {
        let membership = registry.membership.as_ref()?;
        let generation = membership.generation.started_at;
        let own_heartbeat = registry.get_heartbeat(observer);
        let may_have_been_removed = regression == Regression::Heartbeat
            && own_heartbeat.is_none()
            && generation == known_generation
            && last_contact <= membership.last_removed_heartbeat;
        let list_times = || {
            let heartbeats = registry.heartbeats.values().copied();
            heartbeats.chain([generation, membership.last_removed_heartbeat])
        };
        (generation <= known_generation && !may_have_been_removed).then(|| Self {
            generation,
            last_heartbeat: list_times().max().unwrap_or_default(),
            last_contact,
            own_heartbeat,
            restore_point: list_times()
                .filter(|time| *time <= last_contact)
                .max()
                .unwrap_or_default(),
        })
    }

    /// Whether another coordinator has called since. One that started after the rollback cannot detect it,
    /// and goes on deleting old records.
    pub fn has_diverged(&self, registry: &Registry, observer: CoordinatorId) -> bool {
        registry.heartbeats.iter().any(|(id, time)| *id != observer && *time > self.last_contact)
    }

    /// An earlier time is the safer estimate, unless records may have been deleted since.
    pub fn get_complete_until(&self, has_diverged: bool) -> Time {
        self.own_heartbeat.filter(|_| !has_diverged).unwrap_or(self.restore_point)
    }
}
