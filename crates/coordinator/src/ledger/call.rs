//! Encodes a request for `lua/requests.lua`.

use std::{ops::Not, sync::Arc};

use quotapool_admission::CoordinatorId;
use serde::Serialize;

use super::{Arguments, Key, Script, ScriptCall};

/// Times are in milliseconds.
#[derive(Default, Serialize)]
pub(crate) struct RequestHeader {
    pub caller: CoordinatorId,
    /// Rises with each request, so that one which is delayed past a later one is rejected.
    pub batch: u64,
    /// The last batch that the ledger confirmed. If it has an earlier one, it was rolled back.
    pub acknowledged: u64,
    /// Transactions apply only in this epoch.
    pub epoch: u64,
    /// The reply includes the registry if its version differs.
    pub registry_version: u64,
    /// The reply includes the log entries after this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sequence: Option<u64>,
    pub earliest: u64,
    pub likely: u64,
    pub latest: u64,
    /// The team's keys get a TTL that lasts at least until this time.
    pub keep_until: u64,
    #[serde(skip_serializing_if = "Not::not")]
    pub reads_registry: bool,
    /// Its transactions apply in any epoch, and it leaves the stored receipt as it is.
    #[serde(skip_serializing_if = "Not::not")]
    pub is_cleanup: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scan: Option<Scan>,
    pub transactions: Vec<TransactionHeader>,
    pub key_count: usize,
    pub argument_count: usize,
}

/// Asks for one page of a hash.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Scan {
    pub hash: Key,
    pub cursor: String,
}

impl Scan {
    const START_CURSOR: &str = "0";

    /// The first page of the first of `hashes`.
    pub fn start(hashes: &[Key]) -> Option<Self> {
        Some(Self { hash: *hashes.first()?, cursor: Self::START_CURSOR.into() })
    }

    /// The page that follows this one, in a scan of each of `hashes` in turn.
    pub fn advance(&self, next_cursor: &str, hashes: &[Key]) -> Option<Self> {
        if next_cursor != Self::START_CURSOR {
            return Some(Self { hash: self.hash, cursor: next_cursor.into() });
        }
        Self::start(&hashes[hashes.iter().position(|hash| *hash == self.hash)? + 1..])
    }
}

#[derive(Serialize)]
pub(crate) struct TransactionHeader {
    pub hash: Key,
    compare_count: usize,
    write_count: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    delete_count: Option<usize>,
    /// It takes no sequence number.
    #[serde(skip_serializing_if = "Not::not")]
    pub is_read_only: bool,
    /// It makes limits that were computed before it stale.
    #[serde(skip_serializing_if = "Not::not")]
    pub invalidates: bool,
    /// It fails if the request's `sequence` is before the last invalidation.
    #[serde(skip_serializing_if = "Not::not")]
    pub checks_invalidation: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub new_epoch: Option<u64>,
    /// The hash's new TTL, in milliseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl: Option<u64>,
    /// Keys to delete first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unlinks: Vec<Key>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notifies: Vec<CoordinatorId>,
}

/// A transaction as the script takes it.
pub(crate) struct EncodedTransaction {
    pub header: TransactionHeader,
    pub limits: Vec<u8>,
    pub counter_updates: Vec<u8>,
    pub log_entry: Vec<u8>,
    pub usage: Vec<u8>,
    compared_fields: Arguments,
    expected_values: Arguments,
    writes: Arguments,
    deleted_fields: Arguments,
}

impl EncodedTransaction {
    pub fn new(hash: Key) -> Self {
        let header = TransactionHeader {
            hash,
            compare_count: 0,
            write_count: 0,
            delete_count: None,
            is_read_only: false,
            invalidates: false,
            checks_invalidation: false,
            new_epoch: None,
            ttl: None,
            unlinks: Vec::new(),
            notifies: Vec::new(),
        };
        Self {
            header,
            limits: Vec::new(),
            counter_updates: Vec::new(),
            log_entry: Vec::new(),
            usage: Vec::new(),
            compared_fields: Arguments::default(),
            expected_values: Arguments::default(),
            writes: Arguments::default(),
            deleted_fields: Arguments::default(),
        }
    }

    /// Expects the value that `write_value` appends, or no field if it appends nothing.
    pub fn compare(&mut self, field: impl AsRef<[u8]>, write_value: impl FnOnce(&mut Vec<u8>)) {
        self.header.compare_count += 1;
        self.compared_fields.push(field);
        self.expected_values.push_with(write_value);
    }

    pub fn write(&mut self, field: impl AsRef<[u8]>, write_value: impl FnOnce(&mut Vec<u8>)) {
        self.header.write_count += 1;
        self.writes.push(field);
        self.writes.push_with(write_value);
    }

    pub fn delete(&mut self, field: impl AsRef<[u8]>) {
        *self.header.delete_count.get_or_insert(0) += 1;
        self.deleted_fields.push(field);
    }
}

/// Fills in the header's transactions and counts.
pub(crate) fn encode_call(
    script: Script,
    keys: Arc<[String]>,
    mut header: RequestHeader,
    transactions: Vec<EncodedTransaction>,
) -> ScriptCall {
    let mut body = Arguments::default();
    for transaction in transactions {
        body.push(transaction.limits);
        body.push(transaction.counter_updates);
        body.push(transaction.log_entry);
        body.push(transaction.usage);
        body.append(&transaction.compared_fields);
        body.append(&transaction.expected_values);
        body.append(&transaction.writes);
        body.append(&transaction.deleted_fields);
        header.transactions.push(transaction.header);
    }
    header.key_count = keys.len();
    header.argument_count = body.count();
    let mut arguments = Arguments::default();
    arguments.push_with(|out| {
        rmp_serde::encode::write_named(out, &header).expect("plain data encodes");
    });
    arguments.append(&body);
    ScriptCall { script, keys, arguments }
}
