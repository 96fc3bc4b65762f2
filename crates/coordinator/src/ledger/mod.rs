//! The protocol of the scripts in `lua/`: what goes in, and what comes out.

pub(crate) mod call;
pub(crate) mod counters;
pub(crate) mod limits;
pub(crate) mod log;
pub(crate) mod reply;
pub(crate) mod transaction;
mod usage;

use std::sync::Arc;

use quotapool_admission::CoordinatorId;
use serde::{Serialize, Serializer};

pub use self::usage::{UsageCounts, UsageRow, decode_usage};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Script {
    Ledger,
    /// The same script, allowed to run on a server that is out of memory.
    LedgerCleanup,
    History,
}

/// A team's keys, in the order that the ledger script takes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Key {
    /// Every stored format has it under the same name, so that any release can find the format's number.
    Registry,
    Counters,
    Records,
    Log,
    /// Estimator state and throttles.
    Learned,
    /// Usage that has yet to be rolled up into the history.
    Usage,
    History,
    /// Only a migration names these.
    Legacy(u8),
}

impl Key {
    const CURRENT: [(Self, &str); 7] = [
        (Self::Registry, "roster"),
        (Self::Counters, "counters"),
        (Self::Records, "reservation-records"),
        (Self::Log, "log"),
        (Self::Learned, "learned"),
        (Self::Usage, "settled"),
        (Self::History, "history"),
    ];

    /// The braces keep a team's keys in one Cluster slot.
    pub fn format_name(self, team: &str) -> String {
        let name = match self {
            Self::Legacy(index) => crate::migration::LEGACY_KEY_NAMES[usize::from(index)],
            _ => Self::CURRENT[self.get_index()].1,
        };
        format!("quotapool:{{{team}}}:{name}")
    }

    pub fn list_current() -> [Self; 7] {
        Self::CURRENT.map(|(key, _)| key)
    }

    fn get_index(self) -> usize {
        match self {
            Self::Legacy(index) => Self::CURRENT.len() + usize::from(index),
            _ => Self::CURRENT.iter().take_while(|(key, _)| *key != self).count(),
        }
    }
}

/// The script takes a key as its position, from 1.
impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (self.get_index() + 1).serialize(serializer)
    }
}

/// One team's request to a script.
#[derive(Clone, Debug)]
pub struct ScriptCall {
    pub script: Script,
    pub keys: Arc<[String]>,
    pub arguments: Arguments,
}

/// A list of byte strings in one buffer.
#[derive(Clone, Debug, Default)]
pub struct Arguments {
    bytes: Vec<u8>,
    end_offsets: Vec<usize>,
}

impl Arguments {
    pub fn count(&self) -> usize {
        self.end_offsets.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.end_offsets
            .iter()
            .scan(0, |start, &end| Some(&self.bytes[std::mem::replace(start, end)..end]))
    }

    pub(crate) fn push(&mut self, argument: impl AsRef<[u8]>) {
        self.push_with(|out| out.extend_from_slice(argument.as_ref()));
    }

    /// Adds the bytes that `write` appends as one argument.
    pub(crate) fn push_with(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        write(&mut self.bytes);
        self.end_offsets.push(self.bytes.len());
    }

    pub(crate) fn append(&mut self, other: &Self) {
        self.end_offsets.extend(other.end_offsets.iter().map(|end| self.bytes.len() + end));
        self.bytes.extend_from_slice(&other.bytes);
    }
}

impl<A: AsRef<[u8]>> FromIterator<A> for Arguments {
    fn from_iter<I: IntoIterator<Item = A>>(items: I) -> Self {
        let mut arguments = Self::default();
        items.into_iter().for_each(|item| arguments.push(item));
        arguments
    }
}

/// The store could not run a call, or its reply was lost. The call may have been applied.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct StoreError {
    pub kind: StoreErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreErrorKind {
    /// Nothing answered, or nothing that is ready.
    Unreachable,
    OutOfMemory,
    /// Most likely a wrong setting.
    Other,
}

impl StoreError {
    pub fn new(message: impl Into<String>) -> Self {
        Self { kind: StoreErrorKind::Other, message: message.into() }
    }

    pub fn unreachable(message: impl Into<String>) -> Self {
        Self { kind: StoreErrorKind::Unreachable, message: message.into() }
    }
}

/// A published message which says that a team's ledger has changed.
pub struct WakeNotification<'a> {
    sender: CoordinatorId,
    recipient: CoordinatorId,
    pub team: &'a str,
}

impl<'a> WakeNotification<'a> {
    pub const CHANNEL: &'static str = "quotapool:wake";
    pub(crate) const EVERYONE: CoordinatorId = 0;

    pub fn parse(message: &'a str) -> Option<Self> {
        let mut words = message.splitn(3, ' ');
        Some(Self {
            sender: words.next()?.parse().ok()?,
            recipient: words.next()?.parse().ok()?,
            team: words.next()?.split_once('{')?.1.split_once('}')?.0,
        })
    }

    pub fn is_for(&self, coordinator: CoordinatorId) -> bool {
        self.sender != coordinator && [coordinator, Self::EVERYONE].contains(&self.recipient)
    }
}
