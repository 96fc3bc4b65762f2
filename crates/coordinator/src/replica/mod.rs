//! A coordinator's copy of the shared ledger. It is loaded by a scan and kept up from the log.
//!
//! The replica only lets a coordinator predict the ledger. A transaction that was planned on a wrong
//! replica fails its comparison or its limit check, so safety never depends on the log.

mod learned;
mod records;

use quotapool_admission::{AdmissionController, CounterSnapshot, RecordId, Time};
use serde_bytes::Bytes;

use self::learned::LearnedField;
pub(crate) use self::{
    learned::{LEARNED_TTL, LearnedExpiries, format_throttle_field},
    records::RecordTable,
};
use crate::{
    ledger::{
        Key,
        call::Scan,
        counters,
        log::{LogEntry, Operation},
    },
    record::Record,
};

const SCANNED_HASHES: [Key; 3] = [Key::Counters, Key::Records, Key::Learned];

/// What the admission controller takes over once the scan has ended.
#[derive(Default)]
pub(crate) struct LoadedState {
    counters: CounterSnapshot,
    learned_fields: Vec<LearnedField>,
}

impl LoadedState {
    pub fn apply_to(self, admission: &mut AdmissionController) {
        let mut estimates = Vec::new();
        for field in self.learned_fields {
            match field {
                LearnedField::Estimates(model, state) => estimates.push((model, *state)),
                LearnedField::Throttle(caller, throttle) => {
                    _ = admission.apply_throttle(&caller, throttle)
                }
            }
        }
        admission.replace_counters(self.counters, estimates);
    }
}

pub(crate) struct Replica {
    /// The sequence number of the last entry that was applied.
    pub sequence: u64,
    pub records: RecordTable,
    pub learned_expiries: LearnedExpiries,
    /// Absent once the admission controller has it.
    loaded_state: Option<LoadedState>,
    /// The next page, until the scan has ended.
    scan: Option<Scan>,
}

impl Replica {
    /// An empty replica that follows the log from after `sequence`.
    pub fn new(sequence: u64) -> Self {
        Self {
            sequence,
            records: RecordTable::default(),
            learned_expiries: LearnedExpiries::default(),
            loaded_state: Some(LoadedState::default()),
            scan: Scan::start(&SCANNED_HASHES),
        }
    }

    pub fn get_next_scan(&self) -> Option<&Scan> {
        self.scan.as_ref()
    }

    pub fn is_loaded(&self) -> bool {
        self.scan.is_none()
    }

    /// Whether the admission controller's counters are this replica's.
    pub fn is_attached(&self) -> bool {
        self.loaded_state.is_none()
    }

    pub fn take_loaded_state(&mut self) -> Option<LoadedState> {
        self.loaded_state.take_if(|_| self.scan.is_none())
    }

    /// Applies the entry after `self.sequence`.
    pub fn apply_entry(&mut self, entry: &LogEntry, applied_at: Time) {
        self.sequence += 1;
        self.records.apply_entry(entry, applied_at);
        if let Some(state) = &mut self.loaded_state {
            entry.deltas.apply_to(&mut state.counters, applied_at);
        }
        for operation in &entry.operations {
            match operation {
                Operation::SetThrottle(caller, throttle) => {
                    self.add_learned_field(LearnedField::Throttle(caller.clone(), *throttle));
                }
                Operation::SaveEstimates(model) => {
                    self.learned_expiries.record_estimates(model, applied_at);
                }
                _ => {}
            }
        }
    }

    /// Applies a page that was read at `self.sequence`. Its values replace those that deltas have given.
    pub fn apply_page(&mut self, scan: &Scan, next_cursor: &str, fields: &[&Bytes]) {
        if self.scan.as_ref() != Some(scan) {
            return;
        }
        for [field, value] in fields.as_chunks().0 {
            self.load_field(scan.hash, field, value);
        }
        self.scan = scan.advance(next_cursor, &SCANNED_HASHES);
    }

    fn load_field(&mut self, hash: Key, field: &[u8], value: &[u8]) -> Option<()> {
        match hash {
            Key::Counters => {
                counters::load_field(&mut self.loaded_state.as_mut()?.counters, field, value)?;
            }
            Key::Records => {
                self.records.insert(RecordId::try_from(field).ok()?, Record::decode(value)?)
            }
            _ => self.add_learned_field(LearnedField::decode(field, value)?),
        }
        Some(())
    }

    fn add_learned_field(&mut self, field: LearnedField) {
        match &field {
            LearnedField::Estimates(model, state) => {
                self.learned_expiries.record_estimates(model, state.changed_at);
            }
            LearnedField::Throttle(caller, throttle) => {
                self.learned_expiries.record_throttle(caller, throttle);
            }
        }
        if let Some(state) = &mut self.loaded_state {
            state.learned_fields.push(field);
        }
    }
}
