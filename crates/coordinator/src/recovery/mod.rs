//! What a coordinator has that the ledger may lack, and how it is restored.
//!
//! After a loss of data, one coordinator restores its snapshot: the records, and the part of long counters
//! that no record accounts for any more. Then every coordinator merges the changes that it has seen since
//! that snapshot, and those that it made in degraded mode. A merge can be repeated in any order.

mod snapshot;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use quotapool_admission::{Amounts, CounterKey, RecordId, Time, Usage};

pub(crate) use self::snapshot::{RestoreSet, Snapshot};
use crate::{
    clock::Now,
    ledger::{
        log::{Cause, LogEntry, Operation},
        transaction::Transaction,
    },
    membership::Generation,
    record::{Flags, Record},
    replica::RecordTable,
};

/// These keep a script call short. A record touches several counters, and a bucket only one.
const MAX_RECORDS_PER_BATCH: usize = 32;
const BUCKETS_PER_RECORD: usize = 6;

/// The calls that ended in degraded mode and that Redis does not have yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UnsavedUsage {
    pub call_count: u64,
    pub token_count: u64,
}

impl UnsavedUsage {
    pub(crate) fn add_call(&mut self, usage: Usage) {
        self.call_count += 1;
        self.token_count += u64::from(usage.input) + u64::from(usage.output);
    }
}

pub(crate) enum RestoreItem {
    Bucket(CounterKey, Time, Amounts),
    /// A record of the snapshot that this coordinator restores.
    SnapshotRecord(RecordId, Record),
    /// A version that the ledger once had.
    LostRecord(RecordId, Record),
    /// A record that was changed in degraded mode.
    OfflineRecord(RecordId),
    /// A stored record that was charged under another window.
    ReroutedRecord(RecordId),
}

/// What a batch of merges is planned against.
pub(crate) struct MergeContext<'a> {
    pub now: Now,
    pub generation: Generation,
    pub window: Duration,
    pub get_stored: &'a dyn Fn(&RecordId) -> Option<&'a Record>,
}

#[derive(Default)]
pub(crate) struct Journal {
    /// The last complete replica, kept from when a new one starts loading until it has taken over.
    snapshot: Option<Snapshot>,
    /// Versions from replicas that were discarded after the snapshot.
    later_records: BTreeMap<RecordId, Record>,
    offline_records: RecordTable,
    queue: VecDeque<RestoreItem>,
    /// Offline records that have changed since `queue` was filled.
    changed_ids: VecDeque<RecordId>,
    /// The generation and the window that `queue` was filled for.
    prepared_for: Option<(Time, Duration)>,
    restored_generation: Option<Time>,
}

impl Journal {
    pub fn get_snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    pub fn get_snapshot_mut(&mut self) -> Option<&mut Snapshot> {
        self.snapshot.as_mut()
    }

    pub fn get_offline_records(&self) -> &RecordTable {
        &self.offline_records
    }

    pub fn pop_overdue_offline_record(&mut self, now: Time) -> Option<RecordId> {
        self.offline_records.pop_overdue(now)
    }

    /// The generation in which the queue has been emptied at least once.
    pub fn get_restored_generation(&self) -> Option<Time> {
        self.restored_generation
    }

    pub fn is_prepared_for(&self, generation: Time, window: Duration) -> bool {
        self.prepared_for == Some((generation, window))
    }

    pub fn is_drained(&self) -> bool {
        self.queue.is_empty() && self.changed_ids.is_empty()
    }

    /// Whether one more batch would empty the queue.
    pub fn is_nearly_drained(&self) -> bool {
        self.queue.len() + self.changed_ids.len() <= MAX_RECORDS_PER_BATCH
    }

    /// Starts afresh, once the ledger of `generation` has all that this journal had.
    pub fn clear(&mut self, generation: Time) {
        *self = Self { restored_generation: Some(generation), ..Self::default() };
    }

    pub fn set_snapshot(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
        self.later_records.clear();
    }

    /// Keeps those records of a discarded replica that the snapshot may lack. Without a snapshot it keeps only
    /// this coordinator's own, since a peer's snapshot may have the others in its long counters.
    pub fn add_later_records(&mut self, records: &RecordTable) {
        for (id, record) in records.iter() {
            let is_kept = match &self.snapshot {
                Some(snapshot) => record.written_at + record.route.window > snapshot.age.taken_at,
                None => self.offline_records.get(id).is_some(),
            };
            if is_kept {
                self.later_records.insert(*id, record.clone());
            }
        }
    }

    pub fn apply_offline_entry(&mut self, entry: &LogEntry, applied_at: Time) {
        self.offline_records.apply_entry(entry, applied_at);
        if self.prepared_for.is_some() {
            self.changed_ids.extend(entry.operations.iter().filter_map(
                |operation| match operation {
                    Operation::Change(id, ..) => Some(*id),
                    _ => None,
                },
            ));
        }
        // Nothing is due unless the table is past its size bound.
        while let Some(id) = self.offline_records.pop_deletable(Time::ZERO, |_| Time::ZERO) {
            self.offline_records.remove(&id);
        }
        // Redis may have failed again since `queue` was filled, and then nothing takes these ids.
        if self.changed_ids.len() > 2 * self.offline_records.count() {
            let mut seen_ids = BTreeSet::new();
            let records = &self.offline_records;
            self.changed_ids.retain(|id| records.get(id).is_some() && seen_ids.insert(*id));
        }
    }

    pub fn sum_unsaved_usage(&self, stored: &RecordTable) -> UnsavedUsage {
        let unsaved =
            self.offline_records.iter().filter(|(_, record)| record.state.is_settled()).filter(
                |(id, record)| {
                    stored.get(id).is_none_or(|stored| stored.merge(record).state != stored.state)
                },
            );
        let mut total = UnsavedUsage::default();
        for usage in unsaved.filter_map(|(_, record)| record.get_usage()) {
            total.add_call(usage);
        }
        total
    }

    /// Fills the queue for `generation`. `restore_set` is the snapshot to restore, if this coordinator is the restorer.
    pub fn prepare(
        &mut self,
        generation: Generation,
        window: Duration,
        restore_set: Option<RestoreSet>,
        stored: &RecordTable,
    ) {
        let is_same_generation =
            self.prepared_for.is_some_and(|prepared| prepared.0 == generation.started_at);
        self.prepared_for = Some((generation.started_at, window));
        if !is_same_generation {
            self.queue.clear();
            self.changed_ids.clear();
            self.queue_changes(generation, restore_set);
        }
        let rerouted = stored.iter().filter(|(_, record)| record.route.window != window);
        self.queue.extend(sort_by_id(rerouted).map(|(id, _)| RestoreItem::ReroutedRecord(*id)));
    }

    fn queue_changes(&mut self, generation: Generation, restore_set: Option<RestoreSet>) {
        let is_restorer = restore_set.is_some();
        if let Some(RestoreSet { buckets, records }) = restore_set {
            self.queue.extend(
                buckets.into_iter().map(|((key, expires_at), amounts)| {
                    RestoreItem::Bucket(key, expires_at, amounts)
                }),
            );
            self.queue.extend(
                records.into_iter().map(|(id, record)| RestoreItem::SnapshotRecord(id, record)),
            );
        }
        let snapshot = self
            .snapshot
            .iter()
            .filter(|snapshot| !is_restorer && snapshot.age.generation != generation.started_at);
        let versions = sort_by_id(snapshot.flat_map(|snapshot| snapshot.records.iter()))
            .chain(&self.later_records);
        let lost = versions
            .filter(|(_, record)| generation.may_have_lost(record.written_at, record.route.window));
        self.queue.extend(lost.map(|(id, record)| RestoreItem::LostRecord(*id, record.clone())));
        self.queue.extend(
            sort_by_id(self.offline_records.iter()).map(|(id, _)| RestoreItem::OfflineRecord(*id)),
        );
    }

    /// Adds the next merges to `transaction`, and returns their items for [`Journal::requeue`].
    pub fn plan_merges(
        &mut self,
        context: &MergeContext,
        transaction: &mut Transaction,
    ) -> Vec<RestoreItem> {
        let was_queue_applied = self.queue.is_empty();
        let mut items = Vec::new();
        let mut cost = 0;
        while cost < MAX_RECORDS_PER_BATCH * BUCKETS_PER_RECORD
            && let Some(item) = self
                .queue
                .pop_front()
                .or_else(|| self.changed_ids.pop_front().map(RestoreItem::OfflineRecord))
        {
            if self.plan_merge(&item, context, transaction) {
                cost += if let RestoreItem::Bucket(..) = item { 1 } else { BUCKETS_PER_RECORD };
                items.push(item);
            }
        }
        if was_queue_applied || items.is_empty() {
            self.restored_generation = Some(context.generation.started_at);
        }
        items
    }

    /// For a batch that was not applied.
    pub fn requeue(&mut self, items: Vec<RestoreItem>) {
        items.into_iter().rev().for_each(|item| self.queue.push_front(item));
    }

    /// Returns whether the item changes anything.
    fn plan_merge(
        &self,
        item: &RestoreItem,
        context: &MergeContext,
        transaction: &mut Transaction,
    ) -> bool {
        let MergeContext { now, generation, window, get_stored } = *context;
        let (id, version) = match item {
            RestoreItem::Bucket(key, expires_at, amounts) => {
                transaction.entry.deltas.add_bucket(key, *expires_at, *amounts);
                return true;
            }
            RestoreItem::SnapshotRecord(id, record) | RestoreItem::LostRecord(id, record) => {
                (id, Some(record))
            }
            RestoreItem::OfflineRecord(id) => (id, self.offline_records.get(id)),
            RestoreItem::ReroutedRecord(id) => (id, get_stored(id)),
        };
        let Some(version) = version else { return false };
        let is_offline = version.flags.contains(Flags::OFFLINE);
        let stored = match transaction.has_read(id) {
            true => transaction.read_record(*id, None),
            false => get_stored(id).cloned(),
        };
        let may_create = matches!(item, RestoreItem::SnapshotRecord(..))
            || is_offline && version.flags.contains(Flags::MAY_ORIGINATE_OFFLINE)
            || generation.may_reconstruct(
                version.created_at,
                version.flags.contains(Flags::MAY_ORIGINATE_OFFLINE),
                version.route.window,
                now.ledger,
            );
        let mut merged = match &stored {
            Some(stored) => Record { written_at: stored.written_at, ..stored.merge(version) },
            None if may_create => version.clone(),
            // It was settled and deleted while this coordinator was away.
            None => return false,
        };
        merged.flags -= Flags::OFFLINE | Flags::RECONSTRUCTED;
        if merged.route.window != window {
            merged.route = merged.route.with_window(window);
        }
        if stored.as_ref() == Some(&merged) {
            return false;
        }
        transaction.read_record(*id, stored.as_ref());
        transaction.write_record(*id, &merged, Cause::Restored);
        let is_new_ending = stored
            .is_none_or(|stored| (stored.state, stored.ends_at) != (merged.state, merged.ends_at));
        if is_new_ending && !is_offline && merged.ends_at <= generation.usage_complete_until {
            transaction.subtract_usage(&merged);
        }
        true
    }
}

/// A fixed order keeps simulations repeatable.
fn sort_by_id<'a>(
    records: impl Iterator<Item = (&'a RecordId, &'a Record)>,
) -> impl Iterator<Item = (&'a RecordId, &'a Record)> {
    BTreeMap::from_iter(records).into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        ledger::transaction::Destination,
        testing::{build_committed_record, build_open_record, get_now_at, secs},
    };

    /// Merges an offline commit of a call that was granted at 100 s, and returns the tokens added to the daily counter.
    fn merge_offline_commit(stored: Option<&Record>, now: Time, generation: Generation) -> f64 {
        let mut offline = build_committed_record();
        offline.flags |= Flags::OFFLINE | Flags::RECONSTRUCTED;
        let mut journal = Journal::default();
        journal.offline_records.insert([1; 16], offline.clone());
        journal.prepare(generation, secs(60), None, &RecordTable::default());
        let mut transaction = Transaction::new(Destination { writer: 2, now, is_offline: false });
        let context = MergeContext {
            now: get_now_at(now),
            generation,
            window: secs(60),
            get_stored: &|_| stored,
        };
        journal.plan_merges(&context, &mut transaction);
        transaction.entry.deltas.get_totals(&offline.route.counters[2].key).0.tokens
    }

    #[test]
    fn changes_that_nothing_merges_take_memory_for_each_record_and_not_for_each_change() {
        let mut journal = Journal::default();
        journal.prepare(Generation::default(), secs(60), None, &RecordTable::default());
        let change = Operation::Change([1; 16], build_open_record(), Cause::Repeated);
        let entry = LogEntry { operations: vec![change], ..LogEntry::default() };
        (0..100).for_each(|_| journal.apply_offline_entry(&entry, secs(100)));
        assert!((1..=2).contains(&journal.changed_ids.len()));
    }

    #[test]
    fn an_offline_commit_is_charged_once_whatever_the_ledger_has_of_it() {
        let intact = Generation { started_at: secs(1), ..Generation::default() };
        let emptied = Generation { started_at: secs(400), ..Generation::default() };
        assert_eq!(merge_offline_commit(Some(&build_open_record()), secs(500), intact), -50.0);
        assert_eq!(merge_offline_commit(Some(&build_committed_record()), secs(120), intact), 0.0);
        assert_eq!(merge_offline_commit(None, secs(500), intact), 0.0, "it was deleted");
        assert_eq!(merge_offline_commit(None, secs(500), emptied), 950.0, "it was lost");
    }
}
