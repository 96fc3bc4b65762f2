//! A generation of the ledger's data. A new one begins whenever Redis is found to have lost data.

use std::time::Duration;

use quotapool_admission::{CoordinatorId, Time};
use serde::{Deserialize, Serialize};

use crate::{
    ledger::reply::millis,
    record::{EXTENDED_RETENTION, Flags, Record, ReservationState},
};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Generation {
    /// It identifies the generation.
    #[serde(with = "millis")]
    pub started_at: Time,
    /// The ledger has every change up to this time. It is zero if the ledger began empty.
    #[serde(with = "millis")]
    pub complete_until: Time,
    /// The usage history has every change up to this time.
    #[serde(with = "millis")]
    pub usage_complete_until: Time,
    /// An earlier generation whose data the ledger still has, or zero.
    #[serde(with = "millis")]
    pub retained_generation: Time,
    /// The coordinator that is restoring a snapshot.
    pub restorer: Option<CoordinatorId>,
    /// That snapshot comes from an earlier stored format.
    pub is_migrating: bool,
    /// The ledger was in use between a rollback and its detection, so records from just before
    /// `complete_until` may have been deleted.
    pub has_diverged: bool,
}

impl Generation {
    /// Whether a change that was planned at `time` may be missing from the ledger. The margin covers the
    /// time that a change takes to be applied.
    pub fn may_have_lost(&self, time: Time, window: Duration) -> bool {
        time + window / 2 > self.complete_until && time < self.started_at
    }

    /// Whether a missing record is known not to have been settled and deleted, so that it is safe to create.
    pub fn may_reconstruct(
        &self,
        created_at: Time,
        was_granted_offline: bool,
        window: Duration,
        now: Time,
    ) -> bool {
        let may_have_been_deleted = self.has_diverged && created_at < self.complete_until;
        now < created_at + window
            || was_granted_offline && now < created_at + EXTENDED_RETENTION
            || self.may_have_lost(created_at, window)
                && !may_have_been_deleted
                && now < self.started_at + EXTENDED_RETENTION
    }

    /// An ended record is kept for as long as its id could reconstruct it, or a commit correct it.
    pub fn compute_deletion_time(&self, record: &Record) -> Time {
        let is_extended = record.state == ReservationState::Expired
            || record.flags.contains(Flags::MAY_ORIGINATE_OFFLINE)
            || self.may_have_lost(record.created_at, record.route.window);
        let extended_until =
            if is_extended { record.written_at + EXTENDED_RETENTION } else { Time::ZERO };
        record.get_deadline().max(extended_until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, secs};

    #[test]
    fn no_record_can_be_reconstructed_once_it_can_have_been_deleted() {
        let generations = [(50, 0), (105, 0), (105, 102), (108, 108), (200, 90)];
        for (started_at, complete_until) in generations {
            let generation = Generation {
                started_at: secs(started_at),
                complete_until: secs(complete_until),
                ..Generation::default()
            };
            for was_granted_offline in [false, true] {
                let mut record = build_committed_record();
                record.written_at = record.written_at.max(generation.started_at);
                record.flags.set(Flags::MAY_ORIGINATE_OFFLINE, was_granted_offline);
                let deleted_at = generation.compute_deletion_time(&record);
                assert!(!generation.may_reconstruct(
                    record.created_at,
                    was_granted_offline,
                    secs(60),
                    deleted_at
                ));
            }
        }
    }

    #[test]
    fn an_old_grant_is_reconstructed_only_if_the_ledger_may_have_lost_it() {
        let generation = Generation {
            started_at: secs(500),
            complete_until: secs(400),
            ..Generation::default()
        };
        let may_reconstruct =
            |created_at| generation.may_reconstruct(secs(created_at), false, secs(60), secs(900));
        assert_eq!(
            [300, 390, 499, 500, 850].map(may_reconstruct),
            [false, true, true, false, true]
        );
    }
}
