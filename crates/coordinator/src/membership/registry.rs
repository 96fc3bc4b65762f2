//! The registry hash: the stored format, the membership record, each member's heartbeat, and their settings.

use std::collections::{BTreeMap, BTreeSet};

use quotapool_admission::{CoordinatorId, TeamSettings, Time};
use serde::{Deserialize, Serialize};

use super::{Heartbeats, Membership};
use crate::{
    clock::to_millis,
    ledger::{
        Key, StoreError, WakeNotification,
        call::EncodedTransaction,
        reply::{RegistryReply, read_number},
    },
    migration::LegacyRegistry,
};

const STORED_FORMAT: u32 = 3;
/// Every format keeps its number in this field, so that an older release refuses a newer format.
const FORMAT_FIELD: &str = "team";
const MEMBERSHIP_FIELD: &str = "membership";
const HEARTBEAT_PREFIX: &str = "heartbeat ";
const SETTINGS_PREFIX: &str = "team-settings ";

#[derive(Deserialize, Serialize)]
struct FormatMarker {
    format: u32,
}

/// The registry as one reply showed it.
pub(crate) struct Registry {
    pub epoch: u64,
    pub version: u64,
    pub read_at: Time,
    /// The team has a usage history, so a missing membership does not mean that Redis lost everything.
    pub has_history: bool,
    pub membership: Option<Membership>,
    /// What a release with an earlier stored format left here.
    pub legacy: Option<LegacyRegistry>,
    pub(super) heartbeats: Heartbeats,
    encoded_membership: Vec<u8>,
    /// Encoded settings by their digest.
    settings: BTreeMap<u64, Vec<u8>>,
}

impl Registry {
    pub fn decode(reply: &RegistryReply, read_at: Time) -> Result<Self, StoreError> {
        let describe =
            |error| StoreError::new(format!("the team's registry is unreadable: {error}"));
        let pairs = reply.fields.as_chunks().0.iter();
        let fields = BTreeMap::from_iter(pairs.map(|[field, value]| (&field[..], &value[..])));
        let marker = fields.get(FORMAT_FIELD.as_bytes()).map(|value| rmp_serde::from_slice(value));
        let format =
            marker.transpose().map_err(describe)?.map(|marker: FormatMarker| marker.format);
        if format > Some(STORED_FORMAT) {
            return Err(StoreError::new(
                "it holds data in a newer format than this quotapool reads; upgrade this coordinator",
            ));
        }
        let encoded_membership = fields.get(MEMBERSHIP_FIELD.as_bytes()).copied();
        let list_numbered = |prefix: &'static str| {
            fields.iter().filter_map(move |(field, value)| {
                Some((
                    str::from_utf8(field).ok()?.strip_prefix(prefix)?.parse::<u64>().ok()?,
                    *value,
                ))
            })
        };
        let heartbeats = list_numbered(HEARTBEAT_PREFIX).filter_map(|(id, mut value)| {
            let _batch = read_number(&mut value)?;
            Some((id.try_into().ok()?, Time::from_millis(read_number(&mut value)?)))
        });
        Ok(Self {
            epoch: reply.epoch,
            version: reply.version,
            read_at,
            has_history: reply.has_history,
            membership: encoded_membership
                .map(rmp_serde::from_slice)
                .transpose()
                .map_err(describe)?,
            legacy: format
                .filter(|format| *format < STORED_FORMAT)
                .map(|_| LegacyRegistry::decode(&fields)),
            heartbeats: heartbeats.collect(),
            encoded_membership: encoded_membership.unwrap_or_default().into(),
            settings: list_numbered(SETTINGS_PREFIX)
                .map(|(digest, value)| (digest, value.into()))
                .collect(),
        })
    }

    pub fn get_heartbeat(&self, id: CoordinatorId) -> Option<Time> {
        self.heartbeats.get(&id).copied()
    }

    pub(super) fn has_settings(&self, digest: u64) -> bool {
        self.settings.contains_key(&digest)
    }

    /// The digests of the live members' settings.
    pub(super) fn list_settings_in_force(&self) -> BTreeSet<u64> {
        let Some(membership) = &self.membership else { return BTreeSet::new() };
        let alive = membership.members.iter().filter(|(id, _)| membership.is_alive(**id));
        alive
            .map(|(_, member)| member.settings_digest)
            .filter(|digest| self.has_settings(*digest))
            .collect()
    }

    /// The strictest of these settings, so that a limit does not depend on which coordinator is asked.
    pub(super) fn merge_settings(
        &self,
        digests: &BTreeSet<u64>,
    ) -> Result<Option<TeamSettings>, StoreError> {
        let decoded = digests.iter().map(|digest| rmp_serde::from_slice(&self.settings[digest]));
        let settings: Vec<TeamSettings> = decoded.collect::<Result<_, _>>().map_err(|error| {
            StoreError::new(format!("a coordinator's settings are unreadable: {error}"))
        })?;
        Ok(settings.into_iter().reduce(TeamSettings::merge_strictest))
    }

    /// The transaction that replaces this registry's membership with `next`, and deletes what that leaves unused.
    pub(super) fn encode_update(
        &self,
        next: &Membership,
        (own_digest, own_settings): (u64, &[u8]),
    ) -> EncodedTransaction {
        let mut transaction = EncodedTransaction::new(Key::Registry);
        if self.membership.as_ref().is_none_or(|previous| !next.only_moves_shares(previous)) {
            transaction.header.notifies = vec![WakeNotification::EVERYONE];
        }
        transaction.compare(MEMBERSHIP_FIELD, |out| out.extend(&self.encoded_membership));
        transaction.write(MEMBERSHIP_FIELD, |out| write_named(out, next));
        if self.membership.as_ref().is_none_or(|previous| next.restricts(previous)) {
            // An epoch is a time, so that it is not repeated after a loss of data.
            let epoch = to_millis(self.read_at.max(next.generation.started_at));
            transaction.header.new_epoch = Some(epoch.max(self.epoch + 1));
        }
        if self.membership.is_none() {
            transaction.write(FORMAT_FIELD, |out| {
                write_named(out, &FormatMarker { format: STORED_FORMAT })
            });
        }
        // The comparison fails if a coordinator of the earlier format has called since.
        for (field, value) in self.legacy.iter().flat_map(|legacy| &legacy.fields) {
            transaction.compare(field, |out| out.extend(value));
            if field != FORMAT_FIELD.as_bytes() {
                transaction.delete(field);
            }
        }
        let is_used = |digest| next.members.values().any(|member| member.settings_digest == digest);
        if is_used(own_digest) && !self.has_settings(own_digest) {
            transaction
                .write(format!("{SETTINGS_PREFIX}{own_digest}"), |out| out.extend(own_settings));
        }
        for digest in self.settings.keys().filter(|digest| !is_used(**digest)) {
            transaction.delete(format!("{SETTINGS_PREFIX}{digest}"));
        }
        for id in self.heartbeats.keys().filter(|id| !next.members.contains_key(id)) {
            transaction.delete(format!("{HEARTBEAT_PREFIX}{id}"));
        }
        transaction
    }
}

fn write_named(out: &mut Vec<u8>, value: &impl Serialize) {
    rmp_serde::encode::write_named(out, value).expect("plain data encodes");
}
