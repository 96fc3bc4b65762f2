//! A complete copy of the ledger, from which it can be restored.

use std::{collections::BTreeMap, time::Duration};

use quotapool_admission::{Amounts, CounterKey, RecordId, Time};

use crate::{membership::SnapshotAge, record::Record, replica::RecordTable};

pub(crate) struct Snapshot {
    pub age: SnapshotAge,
    pub records: RecordTable,
    /// The buckets of counters that outlast the window. Shorter ones follow from the records.
    pub long_buckets: Vec<(CounterKey, Time, Amounts)>,
    pub window: Duration,
}

/// Records, and the charges of long counters that are not theirs.
#[derive(Default)]
pub(crate) struct RestoreSet {
    pub buckets: BTreeMap<(CounterKey, Time), Amounts>,
    pub records: BTreeMap<RecordId, Record>,
}

impl Snapshot {
    pub fn to_restore_set(&self) -> RestoreSet {
        let buckets = self
            .long_buckets
            .iter()
            .map(|(key, expires_at, amounts)| ((key.clone(), *expires_at), *amounts));
        let records = self.records.iter().map(|(id, record)| (*id, record.clone()));
        RestoreSet::new(buckets.collect(), records.collect(), self.window)
    }
}

impl RestoreSet {
    /// Subtracts the records' charges from `buckets`, since restoring a record adds its charge again.
    pub fn new(
        mut buckets: BTreeMap<(CounterKey, Time), Amounts>,
        records: BTreeMap<RecordId, Record>,
        window: Duration,
    ) -> Self {
        let charges = records.values().flat_map(Record::list_charges);
        for charge in charges.filter(|charge| charge.key.period > window) {
            for (expires_at, amounts) in charge.buckets.into_iter().flatten() {
                if let Some(bucket) = buckets.get_mut(&(charge.key.clone(), expires_at)) {
                    *bucket = (*bucket - amounts).max(Amounts::default());
                }
            }
        }
        buckets.retain(|(key, _), amounts| key.period > window && *amounts != Amounts::default());
        Self { buckets, records }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_open_record, secs};

    #[test]
    fn a_long_bucket_keeps_only_what_its_records_do_not_account_for() {
        let record = build_open_record();
        let charge = record.list_charges().last().unwrap();
        let (expires_at, amounts) = charge.buckets[0].unwrap();
        let deleted_calls = Amounts::from_calls(2.0, 500.0, 70.0);
        let buckets = [((charge.key.clone(), expires_at), amounts + deleted_calls)].into();
        let restore_set = RestoreSet::new(buckets, [([1; 16], record.clone())].into(), secs(60));
        assert_eq!(Vec::from_iter(restore_set.buckets.into_values()), [deleted_calls]);
    }
}
