//! A reservation as the ledger stores it.

mod charge;
mod lifecycle;
mod route;

use std::{sync::Arc, time::Duration};

use bytes::{Buf, BufMut};
use quotapool_admission::{
    Charge, CoordinatorId, Priority, Prompt, ReservationSpec, Scope, Time, Usage,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub(crate) use self::route::{Route, read_counter_name, read_name, write_counter_name};
use crate::clock::to_millis;

const TIME_BYTES: usize = 6;
/// How long a record is kept if a commit may still correct it, or if its id could reconstruct it.
pub(crate) const EXTENDED_RETENTION: Duration = Duration::from_hours(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReservationState {
    Open,
    Expired,
    Committed,
    /// It was committed without usage.
    Unmeasured,
    Refused,
    Cancelled,
}

impl ReservationState {
    /// In the order of their stored numbers.
    pub(crate) const ALL: [Self; 6] = [
        Self::Open,
        Self::Expired,
        Self::Committed,
        Self::Unmeasured,
        Self::Refused,
        Self::Cancelled,
    ];

    /// An expired reservation is not settled, since a commit can still correct it.
    pub(crate) fn is_settled(self) -> bool {
        !matches!(self, Self::Open | Self::Expired)
    }
}

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq)]
    pub(crate) struct Flags: u8 {
        const BACKGROUND = 1;
        const UNCAPPED = 2;
        /// A background call that nobody is known to poll.
        const UNTRACKED = 4;
        /// The provider's response headers have been reported.
        const HAS_RESPONSE = 8;
        /// The provider charges the output cap on arrival.
        const CAP_IS_NONREFUNDABLE = 16;
        /// It was granted in degraded mode, or a coordinator in degraded mode may derive the same record.
        const MAY_ORIGINATE_OFFLINE = 32;
        /// This version exists only at a coordinator in degraded mode.
        const OFFLINE = 64;
        /// An offline copy of a reservation that was granted elsewhere.
        const RECONSTRUCTED = 128;
    }
}

/// The sizes that a repeat of a reserve must have too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeclaredSize {
    input_tokens: u32,
    output_cap: u32,
    is_background: bool,
}

impl From<&ReservationSpec> for DeclaredSize {
    fn from(spec: &ReservationSpec) -> Self {
        Self {
            input_tokens: spec.prompt.tokens,
            output_cap: spec.output_cap,
            is_background: spec.is_background,
        }
    }
}

/// Times are whole milliseconds on the ledger's clock.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub state: ReservationState,
    pub priority: Priority,
    pub flags: Flags,
    /// The time of the first grant. The reservation id carries it too.
    pub created_at: Time,
    /// The time of the latest grant, from which the call may reach the provider.
    pub started_at: Time,
    /// The end of the lease, or the time of the settlement.
    pub ends_at: Time,
    pub written_at: Time,
    /// The second of wall time that its usage is counted in, or 0 if it is not counted.
    pub usage_second: u32,
    pub input_tokens: u32,
    pub output_cap: u32,
    pub expected_output: u32,
    /// While the reservation is open, this is the charge if it expires.
    pub charge: Charge,
    /// The one coordinator that may withdraw the grant, or 0.
    pub owner: CoordinatorId,
    pub wait_time: Duration,
    /// Until usage is reported, this has only the declared input.
    pub usage: Usage,
    pub route: Arc<Route>,
}

impl Record {
    /// An open record, which is charged its whole reservation if it expires.
    pub fn new(
        spec: &ReservationSpec,
        route: Arc<Route>,
        granted_at: Time,
        lease: Duration,
    ) -> Self {
        let mut flags = Flags::empty();
        flags.set(Flags::BACKGROUND | Flags::UNTRACKED, spec.is_background);
        flags.set(Flags::UNCAPPED, spec.is_uncapped);
        Self {
            state: ReservationState::Open,
            priority: spec.priority,
            flags,
            created_at: granted_at,
            started_at: granted_at,
            ends_at: Time::from_millis(to_millis(granted_at + lease)),
            written_at: granted_at,
            usage_second: 0,
            input_tokens: spec.input_tokens,
            output_cap: spec.output_cap,
            expected_output: spec.estimate.output_tokens,
            charge: Charge { input: spec.input_tokens, output: spec.output_cap },
            owner: 0,
            wait_time: Duration::ZERO,
            usage: Usage { input: spec.prompt.tokens, ..Usage::default() },
            route,
        }
    }

    /// The request, without its caller's policy, its key or its lease.
    pub fn to_spec(&self) -> ReservationSpec {
        let Route { model, caller, counters, .. } = &*self.route;
        ReservationSpec {
            prompt: Prompt { tokens: self.usage.input, ..Prompt::default() },
            is_uncapped: self.flags.contains(Flags::UNCAPPED),
            priority: self.priority,
            is_background: self.flags.contains(Flags::BACKGROUND),
            has_separate_limit: matches!(counters[0].key.scope, Scope::SeparateLimit(_)),
            ..ReservationSpec::new(
                model.clone(),
                caller.clone(),
                self.input_tokens,
                self.output_cap,
            )
        }
    }

    /// Reported usage replaces the declared input, so a committed record has none to compare.
    pub fn has_size(&self, size: DeclaredSize) -> bool {
        let has_reported_input =
            matches!(self.state, ReservationState::Committed | ReservationState::Unmeasured);
        (has_reported_input || self.usage.input == size.input_tokens)
            && self.output_cap == size.output_cap
            && self.flags.contains(Flags::BACKGROUND) == size.is_background
    }

    /// What the usage history counts. It is nothing for a call that is open or was not served.
    pub fn get_usage(&self) -> Option<Usage> {
        use ReservationState::{Committed, Expired, Unmeasured};
        matches!(self.state, Committed | Unmeasured | Expired).then_some(self.usage)
    }

    /// When an open record expires, or the earliest that any other may be deleted.
    pub fn get_deadline(&self) -> Time {
        match self.state {
            ReservationState::Open => self.ends_at,
            _ => self.written_at + self.route.window + self.route.max_send_delay,
        }
    }

    /// Equal records have equal encodings, which is what the ledger compares.
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put_slice(&[self.state as u8, self.priority as u8, self.flags.bits()]);
        for time in [self.created_at, self.started_at, self.ends_at, self.written_at] {
            write_time(out, time);
        }
        let numbers = [
            self.usage_second,
            self.input_tokens,
            self.output_cap,
            self.expected_output,
            self.charge.input,
            self.charge.output,
            self.owner,
            to_millis(self.wait_time) as u32,
            self.usage.input,
            self.usage.cached_input,
            self.usage.output,
        ];
        out.put_slice(numbers.map(u32::to_le_bytes).as_flattened());
        out.put_slice(self.route.as_bytes());
    }

    pub fn decode(mut input: &[u8]) -> Option<Self> {
        let &[state, priority, flags] = input.split_off(..3)? else { return None };
        let [created_at, started_at, ends_at, written_at] = [(); 4].map(|()| read_time(&mut input));
        let mut read_number = || input.try_get_u32_le().ok();
        Some(Self {
            state: *ReservationState::ALL.get(usize::from(state))?,
            priority: Priority::HIGHEST_FIRST.into_iter().find(|each| *each as u8 == priority)?,
            flags: Flags::from_bits_retain(flags),
            created_at: created_at?,
            started_at: started_at?,
            ends_at: ends_at?,
            written_at: written_at?,
            usage_second: read_number()?,
            input_tokens: read_number()?,
            output_cap: read_number()?,
            expected_output: read_number()?,
            charge: Charge { input: read_number()?, output: read_number()? },
            owner: read_number()?,
            wait_time: Duration::from_millis(read_number()?.into()),
            usage: Usage {
                input: read_number()?,
                cached_input: read_number()?,
                output: read_number()?,
            },
            route: Route::decode(input)?,
        })
    }
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut encoded = Vec::with_capacity(128);
        self.encode(&mut encoded);
        serializer.serialize_bytes(&encoded)
    }
}

impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::decode(<&[u8]>::deserialize(deserializer)?)
            .ok_or_else(|| de::Error::custom("a reservation record is unreadable"))
    }
}

pub(crate) fn write_time(out: &mut Vec<u8>, time: Time) {
    out.put_uint_le(to_millis(time), TIME_BYTES);
}

pub(crate) fn read_time(input: &mut &[u8]) -> Option<Time> {
    input.try_get_uint_le(TIME_BYTES).ok().map(Time::from_millis)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{build_committed_record, build_open_record};

    #[test]
    fn a_record_decodes_from_its_encoding_and_not_from_a_truncated_one() {
        for record in [build_open_record(), build_committed_record()] {
            let mut encoded = Vec::new();
            record.encode(&mut encoded);
            assert_eq!(Record::decode(&encoded), Some(record));
            assert_eq!(Record::decode(&encoded[..encoded.len() - 1]), None);
        }
    }
}
