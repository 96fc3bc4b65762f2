//! Records by id, with timers for their leases and their retention.

use std::{
    collections::{BTreeMap, hash_map::Entry},
    time::Duration,
};

use foldhash::HashMap;
use quotapool_admission::{RecordId, Time};

use crate::{
    clock::to_millis,
    ledger::log::{Cause, LogEntry, Operation},
    record::{Record, ReservationState},
};

/// Timers that fall due closer together than this are handled together.
const TIMER_RESOLUTION_MS: u64 = 100;
/// Bounds a table at about 300 MB. Beyond it, the oldest ended records fall due at once.
const MAX_RECORD_COUNT: usize = 1_500_000;

/// A timer only says when to look. The record decides whether anything is due.
#[derive(Default)]
struct Timers(BTreeMap<Time, Vec<RecordId>>);

impl Timers {
    fn schedule(&mut self, id: RecordId, due_at: Time) {
        let slot = Time::from_millis(to_millis(due_at).next_multiple_of(TIMER_RESOLUTION_MS));
        self.0.entry(slot).or_default().push(id);
    }

    fn pop_due(&mut self, now: Time) -> Option<RecordId> {
        let mut slot = self.0.first_entry().filter(|slot| *slot.key() <= now)?;
        let id = slot.get_mut().pop();
        if slot.get().is_empty() {
            slot.remove();
        }
        id
    }

    fn retain_due(&mut self, now: Time, mut is_needed: impl FnMut(&RecordId) -> bool) {
        let emptied = self.0.extract_if(..=now, |_, ids| {
            ids.retain(&mut is_needed);
            ids.is_empty()
        });
        emptied.for_each(drop);
    }
}

struct TableEntry {
    record: Record,
    /// When the ledger applied the latest grant, which is a little after it was planned.
    granted_at: Time,
}

#[derive(Default)]
pub(crate) struct RecordTable {
    records: HashMap<RecordId, TableEntry>,
    lease_timers: Timers,
    retention_timers: Timers,
}

impl RecordTable {
    pub fn get(&self, id: &RecordId) -> Option<&Record> {
        Some(&self.records.get(id)?.record)
    }

    /// The admission controller sampled its counters at this time, with the grant included.
    pub fn get_grant_time(&self, id: &RecordId) -> Option<Time> {
        Some(self.records.get(id)?.granted_at)
    }

    /// In no particular order.
    pub fn iter(&self) -> impl Iterator<Item = (&RecordId, &Record)> {
        self.records.iter().map(|(id, entry)| (id, &entry.record))
    }

    pub fn count(&self) -> usize {
        self.records.len()
    }

    pub fn insert(&mut self, id: RecordId, record: Record) {
        self.insert_granted_at(id, record, Time::ZERO);
    }

    fn insert_granted_at(&mut self, id: RecordId, record: Record, granted_at: Time) {
        match record.state {
            ReservationState::Open => self.lease_timers.schedule(id, record.get_deadline()),
            _ => self.retention_timers.schedule(id, record.get_deadline()),
        }
        let granted_at = granted_at.max(record.started_at);
        match self.records.entry(id) {
            Entry::Occupied(mut entry) => {
                let granted_at = granted_at.max(entry.get().granted_at);
                entry.insert(TableEntry { record, granted_at });
            }
            Entry::Vacant(entry) => _ = entry.insert(TableEntry { record, granted_at }),
        }
    }

    pub fn remove(&mut self, id: &RecordId) -> Option<Record> {
        Some(self.records.remove(id)?.record)
    }

    pub fn apply_entry(&mut self, entry: &LogEntry, applied_at: Time) {
        for operation in &entry.operations {
            match operation {
                Operation::Change(id, _, Cause::Withdrawn) => _ = self.remove(id),
                Operation::Change(id, record, cause) => {
                    // A repeat leaves the start of a call that is known to be running.
                    let is_started = cause.is_grant() && record.started_at == record.written_at;
                    self.insert_granted_at(
                        *id,
                        record.clone(),
                        if is_started { applied_at } else { Time::ZERO },
                    );
                }
                _ => {}
            }
        }
        for id in &entry.deleted_ids {
            self.remove(id);
        }
    }

    pub fn get_next_lease_timer(&self) -> Option<Time> {
        self.lease_timers.0.keys().next().copied()
    }

    /// Takes the timer of an open record whose lease has ended.
    pub fn pop_overdue(&mut self, now: Time) -> Option<RecordId> {
        std::iter::from_fn(|| self.lease_timers.pop_due(now))
            .find(|id| self.records.get(id).is_some_and(|entry| is_overdue(&entry.record, now)))
    }

    /// Takes the timer of an ended record that may be deleted. `get_deletion_time` can keep one for longer.
    pub fn pop_deletable(
        &mut self,
        now: Time,
        get_deletion_time: impl Fn(&Record) -> Time,
    ) -> Option<RecordId> {
        let now = if self.records.len() > MAX_RECORD_COUNT { Time::MAX } else { now };
        while let Some(id) = self.retention_timers.pop_due(now) {
            let record = self.get(&id).filter(|record| record.state != ReservationState::Open);
            match record.map(&get_deletion_time) {
                Some(deletion_time) if deletion_time <= now => return Some(id),
                Some(deletion_time) => self.retention_timers.schedule(id, deletion_time),
                None => {}
            }
        }
        None
    }

    /// For a follower: drops the timers that the leader has dealt with, and keeps the rest for a takeover.
    pub fn prune_timers(&mut self, now: Time, get_deletion_time: impl Fn(&Record) -> Time) {
        const LEADER_DELAY: Duration = Duration::from_secs(2);
        let handled_until = now.saturating_sub(LEADER_DELAY);
        let records = &self.records;
        self.lease_timers.retain_due(handled_until, |id| {
            records.get(id).is_some_and(|entry| is_overdue(&entry.record, now))
        });
        let mut postponed = Vec::new();
        self.retention_timers.retain_due(handled_until, |id| {
            let record = records
                .get(id)
                .map(|entry| &entry.record)
                .filter(|record| record.state != ReservationState::Open);
            let deletion_time = record.map(&get_deletion_time);
            postponed.extend(deletion_time.filter(|time| *time > now).map(|time| (*id, time)));
            deletion_time.is_some_and(|time| time <= now)
        });
        for (id, deletion_time) in postponed {
            self.retention_timers.schedule(id, deletion_time);
        }
    }

    /// Returns memory after a peak.
    pub fn shrink(&mut self) {
        self.records.shrink_to(2 * self.records.len());
    }
}

fn is_overdue(record: &Record, now: Time) -> bool {
    record.state == ReservationState::Open && record.ends_at <= now
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, build_open_record, get_now_at, secs};

    #[test]
    fn only_the_latest_lease_of_a_record_falls_due() {
        let mut table = RecordTable::default();
        table.insert([1; 16], build_open_record());
        table.insert([1; 16], build_open_record().renew(get_now_at(secs(120)), secs(30), false));
        assert_eq!([149, 150].map(|now| table.pop_overdue(secs(now))), [None, Some([1; 16])]);
    }

    #[test]
    fn a_follower_keeps_the_timers_that_the_leader_has_not_dealt_with() {
        let mut table = RecordTable::default();
        table.insert([1; 16], build_open_record());
        table.insert([2; 16], build_committed_record());
        table.prune_timers(secs(500), |_| secs(600));
        assert_eq!(table.pop_overdue(secs(500)), Some([1; 16]));
        let deletable = [599, 600].map(|now| table.pop_deletable(secs(now), |_| secs(600)));
        assert_eq!(deletable, [None, Some([2; 16])]);
    }
}
