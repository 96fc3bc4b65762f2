//! Builds a transaction from changes to records. The counter deltas and the usage follow from those.

use foldhash::HashMap;
use quotapool_admission::{CoordinatorId, InFlightTotals, RecordId, Time};

use super::{
    Key, WakeNotification,
    call::EncodedTransaction,
    counters::{Sign, write_update},
    limits::TransactionLimits,
    log::{Cause, LogEntry, Operation},
    reply::{StoredValue, TransactionResult},
    usage::UsageRows,
};
use crate::{
    clock::to_millis,
    record::{Flags, Record},
    replica::LEARNED_TTL,
};

/// A team's keys outlive the last use of their contents by this many windows.
const IDLE_WINDOWS: u32 = 3;

/// Whom a transaction wakes, besides the holders of the waiters that it grants.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum NotifyScope {
    #[default]
    Nobody,
    Leader,
    Everyone,
    /// Everyone, and they must read this entry before they grant again.
    Invalidation,
}

/// Where a transaction is applied.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub writer: CoordinatorId,
    pub now: Time,
    /// It is applied only to this coordinator's own records, in degraded mode.
    pub is_offline: bool,
}

struct ComparedRecord {
    id: RecordId,
    expected: Option<Record>,
    /// The index of the last operation that changed it.
    last_change: Option<usize>,
}

pub(crate) struct Transaction {
    pub entry: LogEntry,
    pub limits: TransactionLimits,
    pub checks_invalidation: bool,
    /// Absent until a receipt shows that the script reached this transaction.
    pub result: Option<TransactionResult>,
    destination: Destination,
    notify_scope: NotifyScope,
    compared: Vec<ComparedRecord>,
    indexes: HashMap<RecordId, usize>,
    usage: UsageRows,
    /// For a transaction on [`Key::Learned`]: fields, each with its value or with none to delete it.
    learned_fields: Vec<(String, Option<Vec<u8>>)>,
}

impl Transaction {
    pub fn new(destination: Destination) -> Self {
        Self {
            entry: LogEntry { writer: destination.writer, ..LogEntry::default() },
            limits: TransactionLimits::default(),
            checks_invalidation: false,
            result: None,
            destination,
            notify_scope: NotifyScope::Nobody,
            compared: Vec::new(),
            indexes: HashMap::default(),
            usage: UsageRows::default(),
            learned_fields: Vec::new(),
        }
    }

    pub fn is_read_only(&self) -> bool {
        let LogEntry { deltas, operations, deleted_ids, idle_counters, .. } = &self.entry;
        operations.is_empty()
            && deltas.is_empty()
            && deleted_ids.is_empty()
            && idle_counters.is_empty()
            && self.learned_fields.is_empty()
    }

    pub fn is_applied(&self) -> bool {
        self.result == Some(TransactionResult::Applied)
    }

    pub fn has_read(&self, id: &RecordId) -> bool {
        self.indexes.contains_key(id)
    }

    /// The record as this transaction has left it so far. At the first read of `id`, the transaction
    /// becomes conditional on the ledger having `stored`.
    pub fn read_record(&mut self, id: RecordId, stored: Option<&Record>) -> Option<Record> {
        let index = *self.indexes.entry(id).or_insert_with(|| {
            self.compared.push(ComparedRecord { id, expected: stored.cloned(), last_change: None });
            self.compared.len() - 1
        });
        get_current(&self.compared[index], &self.entry.operations).cloned()
    }

    /// Replaces a record that has been read, and its charge and usage with it.
    pub fn write_record(&mut self, id: RecordId, record: &Record, cause: Cause) {
        let Destination { now, is_offline, .. } = self.destination;
        let mut record = Record { written_at: now, ..record.clone() };
        record.flags.set(Flags::OFFLINE, is_offline);
        let compared = &mut self.compared[self.indexes[&id]];
        if let Some(previous) = get_current(compared, &self.entry.operations) {
            self.entry.deltas.add_charge(previous, Sign::Subtract, now);
            self.usage.add_record(previous, Sign::Subtract);
        }
        if !matches!(cause, Cause::Withdrawn) {
            self.entry.deltas.add_charge(&record, Sign::Add, now);
            self.usage.add_record(&record, Sign::Add);
        }
        compared.last_change = Some(self.entry.operations.len());
        self.entry.operations.push(Operation::Change(id, record, cause));
    }

    /// For a restored record whose usage the history still has.
    pub fn subtract_usage(&mut self, record: &Record) {
        self.usage.add_record(record, Sign::Subtract);
    }

    pub fn write_learned_field(&mut self, field: String, value: Option<Vec<u8>>) {
        self.learned_fields.push((field, value));
    }

    pub fn notify(&mut self, scope: NotifyScope) {
        self.notify_scope = self.notify_scope.max(scope);
    }

    /// The compared ids with the values that a conflict returned.
    pub fn decode_conflict(
        &self,
        values: &[StoredValue],
    ) -> impl Iterator<Item = (RecordId, Option<Record>)> {
        let pairs = self.compared.iter().zip(values);
        pairs.map(|(compared, value)| (compared.id, value.0.and_then(Record::decode)))
    }

    /// The time until which the team's keys must live for this transaction's sake.
    pub fn compute_keep_until(&self) -> Time {
        let deadlines = self.entry.operations.iter().filter_map(|operation| match operation {
            Operation::Change(_, record, _) => {
                Some(record.get_deadline() + IDLE_WINDOWS * record.route.window)
            }
            _ => None,
        });
        deadlines.chain(self.entry.deltas.get_last_expiry()).max().unwrap_or_default()
    }

    /// `leader` and `has_peers` say whom it can wake, and whether anybody will read its log entry.
    pub fn encode(&self, leader: Option<CoordinatorId>, has_peers: bool) -> EncodedTransaction {
        let hash = if self.learned_fields.is_empty() { Key::Records } else { Key::Learned };
        let mut encoded = EncodedTransaction::new(hash);
        for compared in &self.compared {
            encoded.compare(compared.id, |out| {
                if let Some(expected) = &compared.expected {
                    expected.encode(out);
                }
            });
            match (compared.last_change, get_current(compared, &self.entry.operations)) {
                (None, _) => {}
                (_, Some(record)) => encoded.write(compared.id, |out| record.encode(out)),
                (_, None) => encoded.delete(compared.id),
            }
        }
        self.entry.deleted_ids.iter().for_each(|id| encoded.delete(**id));
        for (field, value) in &self.learned_fields {
            encoded.header.ttl = Some(to_millis(LEARNED_TTL));
            match value {
                Some(value) => encoded.write(field, |out| out.extend_from_slice(value)),
                None => encoded.delete(field),
            }
        }
        self.limits.encode(&mut encoded.limits);
        self.entry.deltas.encode(&mut encoded.counter_updates);
        for key in &self.entry.idle_counters {
            write_update(&mut encoded.counter_updates, key, InFlightTotals::default(), &[]);
        }
        self.usage.encode(&mut encoded.usage);
        encoded.header.is_read_only = self.is_read_only();
        encoded.header.checks_invalidation = self.checks_invalidation && has_peers;
        if has_peers && !self.is_read_only() {
            encoded.log_entry = rmp_serde::to_vec(&self.entry).expect("plain data encodes");
            encoded.header.invalidates = self.notify_scope == NotifyScope::Invalidation;
            encoded.header.notifies = self.list_recipients(leader);
        }
        encoded
    }

    fn list_recipients(&self, leader: Option<CoordinatorId>) -> Vec<CoordinatorId> {
        if self.notify_scope >= NotifyScope::Everyone {
            return vec![WakeNotification::EVERYONE];
        }
        let holders = self.entry.operations.iter().filter_map(|operation| match operation {
            Operation::Change(_, _, Cause::Dispatched { holder, .. }) => Some(*holder),
            _ => None,
        });
        let leader = leader.filter(|_| self.notify_scope == NotifyScope::Leader);
        let mut recipients = Vec::from_iter(holders.chain(leader));
        recipients.retain(|recipient| *recipient != self.destination.writer);
        recipients.sort_unstable();
        recipients.dedup();
        recipients
    }
}

fn get_current<'a>(
    compared: &'a ComparedRecord,
    operations: &'a [Operation],
) -> Option<&'a Record> {
    match compared.last_change.map(|index| &operations[index]) {
        None => compared.expected.as_ref(),
        Some(Operation::Change(_, _, Cause::Withdrawn)) => None,
        Some(Operation::Change(_, record, _)) => Some(record),
        Some(other) => unreachable!("{other:?} changes no record"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, build_open_record, secs};

    #[test]
    fn two_changes_of_one_record_compare_it_once_and_charge_their_net_effect() {
        let destination = Destination { writer: 2, now: secs(110), is_offline: false };
        let mut transaction = Transaction::new(destination);
        let open = build_open_record();
        assert_eq!(transaction.read_record([1; 16], None), None);
        transaction.write_record([1; 16], &open, Cause::Restored);
        assert!(transaction.read_record([1; 16], None).is_some());
        transaction.write_record([1; 16], &build_committed_record(), Cause::Restored);
        let (amounts, in_flight) = transaction.entry.deltas.get_totals(&open.route.counters[0].key);
        assert_eq!((amounts.tokens, amounts.caps, in_flight.calls), (950.0, 0.0, 0.0));
        assert_eq!(transaction.compared.len(), 1);
    }
}
