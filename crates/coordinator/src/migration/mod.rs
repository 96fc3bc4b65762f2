//! A one-time migration from the stored formats of earlier releases.
//!
//! The old keys are read as a snapshot, which is restored like any other and then deleted. A coordinator that
//! dies midway leaves the old keys as they were, and another starts again.

mod format_1;
mod format_2;

use std::{collections::BTreeMap, time::Duration};

use quotapool_admission::{AdmissionController, Amounts, CounterKey, RecordId, Time};
use serde_bytes::Bytes;

pub(crate) use self::format_2::decode_usage as decode_format_2_usage;
use crate::{
    clock::to_millis,
    ledger::{Key, call::Scan},
    membership::HEARTBEAT_TIMEOUT,
    record::Record,
    recovery::RestoreSet,
    reservation::Secret,
};

pub(crate) const LEGACY_KEY_NAMES: [&str; 10] = [
    "records",
    "reservations",
    "sums",
    "books",
    "index",
    "leases",
    "background-leases",
    "forgetting",
    "due",
    "feed",
];
/// Only the registry says that a migration is unfinished, so it must outlast the old keys' longest period.
pub(crate) const REGISTRY_TTL: Duration = Duration::from_hours(25);
const FORMAT_1_RECORDS: Key = Key::Legacy(0);
const FORMAT_2_RECORDS: Key = Key::Legacy(1);
const FORMAT_2_COUNTERS: Key = Key::Legacy(2);
const SCANNED_HASHES: [Key; 3] = [FORMAT_1_RECORDS, FORMAT_2_RECORDS, FORMAT_2_COUNTERS];

pub(crate) fn list_legacy_keys() -> impl Iterator<Item = Key> {
    (0..LEGACY_KEY_NAMES.len() as u8).map(Key::Legacy)
}

/// A registry that an earlier release wrote.
pub(crate) struct LegacyRegistry {
    pub fields: Vec<(Vec<u8>, Vec<u8>)>,
    pub secret: Option<Secret>,
    /// How far its ledger's clock was ahead of Redis's, in milliseconds.
    clock_offset_ms: i64,
    last_heartbeat: Time,
}

impl LegacyRegistry {
    pub fn decode(fields: &BTreeMap<&[u8], &[u8]>) -> Self {
        let last_heartbeat =
            format_1::find_last_heartbeat(fields).max(format_2::find_last_heartbeat(fields));
        Self {
            fields: fields.iter().map(|(field, value)| (field.to_vec(), value.to_vec())).collect(),
            secret: format_2::find_secret(fields),
            clock_offset_ms: format_2::find_clock_offset(fields).unwrap_or(0),
            last_heartbeat: last_heartbeat.unwrap_or_default(),
        }
    }

    /// The old ledger's time when Redis's is `redis_time`.
    pub fn to_ledger_time(&self, redis_time: Time) -> Time {
        Time::from_millis(to_millis(redis_time).saturating_add_signed(self.clock_offset_ms))
    }

    pub fn has_live_member(&self, now: Time) -> bool {
        now < self.last_heartbeat + HEARTBEAT_TIMEOUT
    }
}

/// Reads the old keys a page at a time.
pub(crate) struct Migration {
    scan: Option<Scan>,
    buckets: BTreeMap<(CounterKey, Time), Amounts>,
    records: BTreeMap<RecordId, Record>,
}

impl Migration {
    pub fn new() -> Self {
        Self {
            scan: Scan::start(&SCANNED_HASHES),
            buckets: BTreeMap::new(),
            records: BTreeMap::new(),
        }
    }

    pub fn get_next_scan(&self) -> Option<&Scan> {
        self.scan.as_ref()
    }

    /// Format 1 did not store a record's counters, so `admission` gives them.
    pub fn apply_page(
        &mut self,
        scan: &Scan,
        next_cursor: &str,
        fields: &[&Bytes],
        admission: &AdmissionController,
    ) {
        if self.scan.as_ref() != Some(scan) {
            return;
        }
        // Format 2 kept one field with an empty name in each hash.
        for [field, value] in fields.as_chunks().0.iter().filter(|[field, _]| !field.is_empty()) {
            if self.read_field(scan.hash, field, value, admission).is_none() {
                tracing::error!(
                    key = scan.hash.format_name("TEAM"),
                    "an unreadable record is left out of the migration"
                );
            }
        }
        self.scan = scan.advance(next_cursor, &SCANNED_HASHES);
    }

    pub fn into_restore_set(self, window: Duration) -> RestoreSet {
        RestoreSet::new(self.buckets, self.records, window)
    }

    fn read_field(
        &mut self,
        hash: Key,
        field: &[u8],
        value: &[u8],
        admission: &AdmissionController,
    ) -> Option<()> {
        let record = match hash {
            FORMAT_1_RECORDS => format_1::decode_record(value, admission)?,
            FORMAT_2_RECORDS => Some(format_2::decode_record(&mut &*value)?),
            _ => {
                self.buckets.extend(format_2::decode_bucket(field, value));
                None
            }
        };
        if let Some(record) = record {
            self.records.insert(field.try_into().ok()?, record);
        }
        Some(())
    }
}
