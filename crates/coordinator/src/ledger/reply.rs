//! Decodes the reply of `lua/requests.lua`.

use std::fmt;

use bytes::Buf;
use quotapool_admission::Time;
use serde::{Deserialize, Deserializer, de};
use serde_bytes::Bytes;

use super::StoreError;

/// The largest time that a record can hold.
const MAX_TIME_MS: u64 = (1 << 48) - 1;

#[derive(Deserialize)]
pub(crate) struct Reply<'a> {
    #[serde(with = "millis")]
    pub now: Time,
    /// The time of the previous request from any member.
    #[serde(with = "millis")]
    pub previous_now: Time,
    /// The sequence number of the last log entry before this request's own.
    pub sequence: u64,
    /// The batch number that the ledger now has for the caller.
    pub acknowledged: u64,
    receipt: &'a Bytes,
    /// The stored values of each transaction that had a conflict.
    #[serde(borrow, default)]
    pub conflicts: Vec<Vec<StoredValue<'a>>>,
    #[serde(borrow, default)]
    log: Vec<&'a Bytes>,
    /// The next cursor, and fields and values by turns. It shows the hash as at `sequence`.
    #[serde(borrow)]
    pub page: Option<(&'a str, Vec<&'a Bytes>)>,
    #[serde(borrow)]
    pub registry: Option<RegistryReply<'a>>,
}

/// The registry as it is after this request.
#[derive(Deserialize)]
pub(crate) struct RegistryReply<'a> {
    pub epoch: u64,
    pub version: u64,
    /// Fields and values by turns.
    #[serde(borrow)]
    pub fields: Vec<&'a Bytes>,
    pub has_history: bool,
    /// Redis's own clock, without the ledger's offset.
    #[serde(with = "millis")]
    pub redis_now: Time,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum TransactionResult {
    Applied,
    Conflict,
    LimitExceeded,
    /// Its limits were computed before a log entry that makes them stale.
    Invalidated,
}

/// What became of the caller's last batch that had transactions. It outlasts a lost reply.
pub(crate) struct Receipt {
    pub batch: u64,
    /// The sequence number before the batch's first log entry.
    pub sequence: u64,
    pub applied_at: Time,
    pub results: Vec<TransactionResult>,
}

pub(crate) struct StoredEntry<'a> {
    pub sequence: u64,
    pub applied_at: Time,
    pub body: &'a [u8],
}

impl<'a> Reply<'a> {
    pub fn decode(bytes: &'a [u8]) -> Result<Self, StoreError> {
        rmp_serde::from_slice(bytes)
            .map_err(|error| StoreError::new(format!("the ledger's reply is unreadable: {error}")))
    }

    pub fn get_receipt(&self) -> Option<Receipt> {
        let mut input = &self.receipt[..];
        let decode_result = |letter: &u8| match letter {
            b'a' => Some(TransactionResult::Applied),
            b'c' => Some(TransactionResult::Conflict),
            b'l' => Some(TransactionResult::LimitExceeded),
            b'i' => Some(TransactionResult::Invalidated),
            _ => None,
        };
        Some(Receipt {
            batch: read_number(&mut input)?,
            sequence: read_number(&mut input)?,
            applied_at: Time::from_millis(read_number(&mut input)?),
            results: input.iter().map(decode_result).collect::<Option<_>>()?,
        })
    }

    pub fn list_entries(&self) -> impl Iterator<Item = StoredEntry<'a>> {
        self.log.iter().filter_map(|entry| {
            let mut body = &entry[..];
            let sequence = read_number(&mut body)?;
            let applied_at = Time::from_millis(read_number(&mut body)?);
            Some(StoredEntry { sequence, applied_at, body })
        })
    }
}

/// The script packs whole numbers as doubles.
pub(crate) fn read_number(input: &mut &[u8]) -> Option<u64> {
    input.try_get_f64_le().ok().map(|number| number as u64).filter(|number| *number <= MAX_TIME_MS)
}

/// A hash field's value. The script gives `false` for an absent one.
pub(crate) struct StoredValue<'a>(pub Option<&'a [u8]>);

impl<'de: 'a, 'a> Deserialize<'de> for StoredValue<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;

        impl<'de> de::Visitor<'de> for Visitor {
            type Value = StoredValue<'de>;

            fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
                out.write_str("bytes or false")
            }

            fn visit_bool<E>(self, _: bool) -> Result<Self::Value, E> {
                Ok(StoredValue(None))
            }

            fn visit_borrowed_bytes<E>(self, bytes: &'de [u8]) -> Result<Self::Value, E> {
                Ok(StoredValue(Some(bytes)))
            }

            fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Self::Value, E> {
                Ok(StoredValue(Some(text.as_bytes())))
            }
        }

        deserializer.deserialize_any(Visitor)
    }
}

/// Serializes a time as milliseconds, and rejects one that could overflow.
pub(crate) mod millis {
    use quotapool_admission::Time;
    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(time: &Time, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(crate::clock::to_millis(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
        match u64::deserialize(deserializer)? {
            milliseconds @ ..=super::MAX_TIME_MS => Ok(Time::from_millis(milliseconds)),
            _ => Err(de::Error::custom("a time is beyond the ledger's clock")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_would_overflow_is_unreadable() {
        let is_readable = |milliseconds: u64| {
            let encoded = rmp_serde::to_vec(&milliseconds).unwrap();
            millis::deserialize(&mut rmp_serde::Deserializer::new(&encoded[..])).is_ok()
        };
        assert_eq!([MAX_TIME_MS, MAX_TIME_MS + 1].map(is_readable), [true, false]);
    }
}
