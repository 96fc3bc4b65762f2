//! The queue positions of calls that left without a grant, for when they are sent again.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroU64,
};

use crate::{Name, RecordId, ReservationSpec, Time, team::MAINTENANCE_RUNS_PER_WINDOW};

/// A call that fails over to another coordinator states how long it has waited, but not how long the failover took.
const FAILOVER_GENERATIONS: u64 = 2;
/// A client that has timed out backs off before it resends.
const RESEND_GENERATIONS: u64 = MAINTENANCE_RUNS_PER_WINDOW as u64 + 1;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct QueuePosition {
    pub enqueued_at: Time,
    /// It breaks ties.
    pub arrival_number: u64,
}

/// Each position is stored once, with the generation in which its call left.
#[derive(Default)]
pub(super) struct RecentPositions {
    generation: u64,
    by_id: HashMap<RecordId, (QueuePosition, u64)>,
    /// Identical calls of one caller share a digest, and take their positions oldest first.
    by_digest: BTreeMap<(Name, NonZeroU64, QueuePosition), u64>,
}

impl RecentPositions {
    pub fn save_position(&mut self, id: RecordId, call: &ReservationSpec, position: QueuePosition) {
        if let Some(digest) = call.resend_digest {
            self.by_digest.insert((call.caller.clone(), digest, position), self.generation);
        } else {
            self.by_id.insert(id, (position, self.generation));
        }
    }

    pub fn take_position(
        &mut self,
        id: &RecordId,
        call: &ReservationSpec,
    ) -> Option<QueuePosition> {
        let Some(digest) = call.resend_digest else { return Some(self.by_id.remove(id)?.0) };
        let build_key = |enqueued_at| {
            (call.caller.clone(), digest, QueuePosition { enqueued_at, arrival_number: 0 })
        };
        let key =
            self.by_digest.range(build_key(Time::ZERO)..build_key(Time::MAX)).next()?.0.clone();
        self.by_digest.remove(&key).map(|_| key.2)
    }

    /// Starts the next generation.
    pub fn evict_expired(&mut self) {
        self.generation += 1;
        self.by_id.retain(|_, (_, saved_in)| self.generation < *saved_in + FAILOVER_GENERATIONS);
        self.by_digest.retain(|_, saved_in| self.generation < *saved_in + RESEND_GENERATIONS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_call_by, build_id, secs};

    #[test]
    fn resent_calls_take_their_own_callers_positions_oldest_first() {
        let build_resend = |caller| ReservationSpec {
            resend_digest: NonZeroU64::new(7),
            ..build_call_by(caller, 1)
        };
        let mut positions = RecentPositions::default();
        for (number, second) in [(0, 20), (1, 10)] {
            let position =
                QueuePosition { enqueued_at: secs(second), arrival_number: number.into() };
            positions.save_position(build_id(number), &build_resend("a"), position);
        }
        let times = ["b", "a", "a", "a"].map(|caller| {
            Some(positions.take_position(&build_id(9), &build_resend(caller))?.enqueued_at)
        });
        assert_eq!(times, [None, Some(secs(10)), Some(secs(20)), None]);
    }
}
