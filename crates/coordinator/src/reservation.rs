//! The encoding of a reservation id.
//!
//! The id carries the size and identity of the reservation, so that any coordinator can settle it even while
//! its record is unreachable. It is signed with the team's secret, so that no caller can edit them.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Buf;
use quotapool_admission::{
    KeyDigest, Name, Priority, Prompt, RecordId, ReservationSpec, SessionDigest, Time,
};
use sha2::{Digest, Sha256};
use siphasher::sip::SipHasher24;

use crate::{
    record::{read_time, write_time},
    request::Settle,
};

/// In the second of an id's flags: the time of the first grant comes after the flags. Earlier releases gave none.
const HAS_GRANT_TIME: u8 = 2;
/// In the last of an id's flags: the digest of a key's fingerprint comes next.
const HAS_KEY: u8 = 2;
/// Likewise: the id ends with a signature.
const IS_SIGNED: u8 = 4;
/// Likewise: the requested lease comes after any key, in milliseconds.
const HAS_LEASE: u8 = 8;
/// Likewise: the declared count of cached tokens comes next, and then the digest of a session.
const HAS_CACHED_TOKENS: u8 = 16;
const HAS_SESSION: u8 = 32;
const HAS_SEPARATE_LIMIT: u8 = 64;
/// Likewise: the reserved input differs from the declared one, and comes after any session.
const HAS_RESERVED_INPUT: u8 = 128;
/// The team gets a new secret only when Redis has lost the last.
const MAX_SECRETS: usize = 8;

pub type Secret = [u8; 16];

/// The secrets that the team has had, with the present one last.
pub(crate) struct Secrets(Vec<Secret>);

impl Secrets {
    pub fn new(secret: Secret) -> Self {
        Self(vec![secret])
    }

    pub fn get_current(&self) -> &Secret {
        self.0.last().expect("there is always one")
    }

    pub fn adopt_secret(&mut self, secret: Secret) {
        self.0.retain(|known| *known != secret);
        self.0.push(secret);
        self.0.drain(..self.0.len().saturating_sub(MAX_SECRETS));
    }

    /// The reservation's id.
    pub fn sign_reservation(&self, reservation: &Reservation) -> String {
        let mut bytes = reservation.to_bytes();
        bytes.extend(compute_signature(self.get_current(), &bytes).to_be_bytes());
        URL_SAFE_NO_PAD.encode(bytes)
    }

    pub fn has_signed(&self, settle: &Settle) -> bool {
        let bytes = settle.reservation.to_bytes();
        self.0
            .iter()
            .rev()
            .any(|secret| Some(compute_signature(secret, &bytes)) == settle.signature)
    }
}

fn compute_signature(secret: &Secret, bytes: &[u8]) -> u64 {
    SipHasher24::new_with_key(secret).hash(bytes)
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Reservation {
    /// A digest of the caller's `request_id`, or random.
    pub nonce: [u8; 16],
    pub team: Name,
    /// An id does not state what the caller's policy was, or whether the cap was a default value.
    pub call: ReservationSpec,
    /// The time of the first grant, or zero.
    pub created_at: Time,
    /// It was granted in degraded mode, so Redis may not have its record yet.
    pub granted_offline: bool,
}

/// As a reservation id and the API number them, from 1.
pub(crate) fn priority_from_number(number: i32) -> Option<Priority> {
    Priority::HIGHEST_FIRST.into_iter().find(|priority| priority_number(*priority) == number)
}

pub fn priority_number(priority: Priority) -> i32 {
    priority as i32 + 1
}

pub fn digest(parts: &[&[u8]]) -> [u8; 16] {
    let hash = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    *hash.first_chunk().expect("SHA-256 gives 32 bytes")
}

impl Reservation {
    /// Depends on the caller, so that no edit of an id reaches another caller's record.
    pub fn compute_record_id(&self) -> RecordId {
        digest(&[&self.nonce, self.call.caller.as_bytes()])
    }

    fn to_bytes(&self) -> Vec<u8> {
        let prompt = self.call.prompt;
        let cached_tokens = (prompt.cached_tokens > 0).then(|| prompt.cached_tokens.to_be_bytes());
        let session = prompt.session.map(|session| session.get().to_be_bytes());
        let reserved_input =
            (self.call.input_tokens != prompt.tokens).then(|| self.call.input_tokens.to_be_bytes());
        let flags = [
            priority_number(self.call.priority) as u8,
            u8::from(self.call.is_background)
                + HAS_GRANT_TIME * u8::from(!self.created_at.is_zero()),
            u8::from(self.granted_offline)
                + HAS_KEY * u8::from(self.call.key.is_some())
                + IS_SIGNED
                + HAS_LEASE * u8::from(self.call.lease.is_some())
                + HAS_CACHED_TOKENS * u8::from(cached_tokens.is_some())
                + HAS_SESSION * u8::from(session.is_some())
                + HAS_SEPARATE_LIMIT * u8::from(self.call.has_separate_limit)
                + HAS_RESERVED_INPUT * u8::from(reserved_input.is_some()),
        ];
        let key = self.call.key.map(|key| key.get().to_be_bytes());
        let lease = self.call.lease.map(|lease| (lease.as_millis() as u32).to_be_bytes());
        let mut bytes = Vec::with_capacity(128);
        bytes.extend(self.nonce);
        bytes.extend(prompt.tokens.to_be_bytes());
        bytes.extend(self.call.output_cap.to_be_bytes());
        bytes.extend(flags);
        if !self.created_at.is_zero() {
            write_time(&mut bytes, self.created_at);
        }
        let parts: [&[u8]; 10] = [
            key.as_ref().map_or(&[], |key| key),
            lease.as_ref().map_or(&[], |lease| lease),
            cached_tokens.as_ref().map_or(&[], |tokens| tokens),
            session.as_ref().map_or(&[], |session| session),
            reserved_input.as_ref().map_or(&[], |tokens| tokens),
            self.team.as_bytes(),
            b"\0",
            self.call.model.as_bytes(),
            b"\0",
            self.call.caller.as_bytes(),
        ];
        parts.iter().for_each(|part| bytes.extend_from_slice(part));
        bytes
    }

    /// With the id's signature, which has yet to be checked.
    pub fn from_id(id: &str) -> Option<(Self, Option<u64>)> {
        let bytes = URL_SAFE_NO_PAD.decode(id).ok()?;
        let (nonce, rest) = bytes.split_first_chunk()?;
        let (input_tokens, rest) = rest.split_first_chunk()?;
        let (output_cap, rest) = rest.split_first_chunk()?;
        let (&[priority, kind @ 0..=3, flags], mut names) = rest.split_first_chunk()? else {
            return None;
        };
        let created_at =
            if kind & HAS_GRANT_TIME > 0 { read_time(&mut names)? } else { Time::ZERO };
        let key = (flags & HAS_KEY > 0).then(|| names.try_get_u32()).transpose().ok()?;
        let lease = (flags & HAS_LEASE > 0).then(|| names.try_get_u32()).transpose().ok()?;
        let cached_tokens =
            (flags & HAS_CACHED_TOKENS > 0).then(|| names.try_get_u32()).transpose().ok()?;
        let session = (flags & HAS_SESSION > 0).then(|| names.try_get_u64()).transpose().ok()?;
        let reserved_input =
            (flags & HAS_RESERVED_INPUT > 0).then(|| names.try_get_u32()).transpose().ok()?;
        let mut signature = None;
        if flags & IS_SIGNED > 0 {
            let (rest, last) = names.split_last_chunk()?;
            (names, signature) = (rest, Some(u64::from_be_bytes(*last)));
        }
        let mut names =
            str::from_utf8(names).ok()?.splitn(3, '\0').map(|name| Name::new(name).ok());
        let (team, model, caller) = (names.next()??, names.next()??, names.next()??);
        let tokens = u32::from_be_bytes(*input_tokens);
        let call = ReservationSpec {
            key: key.and_then(KeyDigest::new),
            prompt: Prompt {
                tokens,
                cached_tokens: cached_tokens.unwrap_or(0).min(tokens),
                session: session.and_then(SessionDigest::new),
                is_estimate: false,
            },
            priority: priority_from_number(priority.into())?,
            is_background: kind & 1 == 1,
            has_separate_limit: flags & HAS_SEPARATE_LIMIT > 0,
            lease: lease.map(|millis| Duration::from_millis(millis.into())),
            ..ReservationSpec::new(
                model,
                caller,
                reserved_input.unwrap_or(tokens),
                u32::from_be_bytes(*output_cap),
            )
        };
        let reservation =
            Self { nonce: *nonce, team, call, created_at, granted_offline: flags & 1 == 1 };
        Some((reservation, signature))
    }
}
