//! One coordinator's part in the membership protocol: it reads the registry, and proposes the next record.

use std::{collections::BTreeSet, time::Duration};

use quotapool_admission::{CoordinatorId, TeamSettings, Time};

use super::{
    FallbackShare, Generation, GrantRates, HEARTBEAT_TIMEOUT, Member, MemberStatus, Membership,
    Registry,
    rollback::{Regression, Rollback},
};
use crate::{
    ledger::{Key, StoreError, call::EncodedTransaction},
    migration,
    reservation::{Secret, digest},
};

/// What a coordinator wants the membership to say of it.
pub(crate) struct Intent {
    /// Absent to leave.
    pub status: Option<MemberStatus>,
    pub may_lead: bool,
    /// The generation in which it has restored all that it had.
    pub restored_generation: Option<Time>,
    pub snapshot: Option<SnapshotAge>,
    /// For a team that has none.
    pub secret: Secret,
}

/// Which state of the ledger a snapshot shows.
#[derive(Clone, Copy)]
pub(crate) struct SnapshotAge {
    pub generation: Time,
    pub taken_at: Time,
    /// The team's secret at that time.
    pub secret: Secret,
}

pub(crate) struct Participant {
    id: CoordinatorId,
    registry: Option<Registry>,
    /// The last membership that the ledger had, which outlasts a loss of data.
    last_known: Membership,
    encoded_settings: Vec<u8>,
    settings_digest: u64,
    /// The strictest of the live members' settings, and the digests that it was merged from.
    team_settings: TeamSettings,
    merged_digests: BTreeSet<u64>,
    /// The lower of what the ledger has stored and what has been requested.
    share: FallbackShare,
    requested_share: FallbackShare,
    /// Set from a disconnection until the peers have been marked as suspect.
    downtime: Option<Duration>,
    rollback: Option<Rollback>,
    /// The last contact before a reply that showed a regression. The ledger has all that a later snapshot has.
    last_lost_contact: Time,
}

impl Participant {
    pub fn new(id: CoordinatorId, settings: TeamSettings) -> Self {
        let mut participant = Self {
            id,
            registry: None,
            last_known: Membership::default(),
            encoded_settings: Vec::new(),
            settings_digest: 0,
            team_settings: settings.clone(),
            merged_digests: BTreeSet::new(),
            share: FallbackShare::default(),
            requested_share: FallbackShare::default(),
            downtime: None,
            rollback: None,
            last_lost_contact: Time::ZERO,
        };
        participant.set_own_settings(&settings);
        participant
    }

    pub fn set_own_settings(&mut self, settings: &TeamSettings) {
        self.encoded_settings = rmp_serde::to_vec_named(settings).expect("plain data encodes");
        self.settings_digest = u128::from_le_bytes(digest(&[&self.encoded_settings])) as u64;
    }

    pub fn get_registry(&self) -> Option<&Registry> {
        self.registry.as_ref()
    }

    pub fn get_membership(&self) -> &Membership {
        &self.last_known
    }

    pub fn get_team_settings(&self) -> &TeamSettings {
        &self.team_settings
    }

    pub fn has_mixed_settings(&self) -> bool {
        self.merged_digests.len() > 1
    }

    pub fn get_share(&self) -> FallbackShare {
        self.share
    }

    pub fn is_leader(&self) -> bool {
        self.last_known.leader == Some(self.id)
    }

    /// Whether the ledger has lost data, and no generation has been started for that yet.
    pub fn has_detected_loss(&self) -> bool {
        self.rollback.is_some()
            || self.registry.as_ref().is_some_and(|registry| registry.membership.is_none())
    }

    /// Whether the ledger lists this coordinator with its present settings, and needs nothing else from it.
    pub fn is_registered(&self) -> bool {
        let own = self.last_known.members.get(&self.id);
        own.is_some_and(|member| member.settings_digest == self.settings_digest)
            && self.merged_digests.contains(&self.settings_digest)
            && self.downtime.is_none()
            && !self.has_detected_loss()
    }

    /// When to read the registry again, in case a peer has timed out.
    pub fn get_next_timeout(&self) -> Option<Time> {
        let heartbeats = &self.registry.as_ref()?.heartbeats;
        self.last_known.compute_next_timeout(self.id, heartbeats, self.team_settings.window)
    }

    pub fn needs_generation(&self, intent: &Intent) -> bool {
        self.registry
            .as_ref()
            .is_some_and(|registry| self.plan_generation(registry, intent).is_some())
    }

    pub fn record_disconnection(&mut self, downtime: Duration) {
        self.downtime = self.downtime.max(Some(downtime));
    }

    /// The last proposal was applied, and with it any suspicion of the peers.
    pub fn record_applied_proposal(&mut self) {
        self.downtime = None;
    }

    /// `last_contact` is the time of the previous reply.
    pub fn update_registry(
        &mut self,
        registry: Registry,
        regression: Option<Regression>,
        last_contact: Time,
    ) -> Result<(), StoreError> {
        if regression.is_some() {
            self.last_lost_contact = last_contact;
        }
        let digests = registry.list_settings_in_force();
        if digests != self.merged_digests {
            if let Some(settings) = registry.merge_settings(&digests)? {
                self.team_settings = settings;
            }
            self.merged_digests = digests;
        }
        if let Some(membership) = &registry.membership {
            let generation = membership.generation.started_at;
            let known_generation = self.last_known.generation.started_at;
            let detect_rollback = |regression| {
                Rollback::detect(&registry, self.id, regression, known_generation, last_contact)
            };
            self.rollback = regression.and_then(detect_rollback).or(self.rollback);
            self.rollback.take_if(|rollback| rollback.generation != generation);
            if self.rollback.is_none() {
                self.adopt_membership(membership);
            }
        }
        self.registry = Some(registry);
        Ok(())
    }

    /// The transaction that brings the membership up to date, if it is not. `connected_until` is when this
    /// coordinator's replica was last current. With `grant_rates`, its share follows the traffic.
    pub fn propose_update(
        &mut self,
        intent: &Intent,
        grant_rates: Option<&GrantRates>,
        connected_until: Time,
    ) -> Option<EncodedTransaction> {
        let registry = self.registry.as_ref()?;
        self.requested_share = match grant_rates {
            Some(rates) => self.share.revise(self.id, rates, &self.last_known),
            None => self.share,
        };
        self.share.units = self.share.units.min(self.requested_share.units);
        let secret =
            registry.legacy.as_ref().and_then(|legacy| legacy.secret).unwrap_or(intent.secret);
        let mut next =
            registry.membership.clone().unwrap_or(Membership { secret, ..Membership::default() });
        let mut unlinks = Vec::new();
        if let Some(generation) = self.plan_generation(registry, intent) {
            tracing::debug!(coordinator = self.id, ?generation, "proposing a generation");
            let keeps_data =
                !generation.retained_generation.is_zero() || generation.restorer.is_none();
            if registry.membership.is_none() || !keeps_data {
                unlinks.extend([Key::Counters, Key::Records, Key::Log]);
            }
            // A new coordinator that found the ledger empty has stored its own secret, and lacks the earlier one.
            if let Some(snapshot) = intent
                .snapshot
                .filter(|_| generation.restorer.is_some() && !generation.is_migrating)
            {
                next.secret = snapshot.secret;
            }
            next.start_generation(generation, &self.last_known, connected_until);
        }
        if let Some(downtime) = self.downtime {
            next.suspect_peers(
                self.id,
                &registry.heartbeats,
                connected_until,
                downtime,
                registry.read_at,
            );
        }
        next.detect_failures(&registry.heartbeats, self.team_settings.window, registry.read_at);
        self.update_own_member(&mut next, intent, connected_until, registry.read_at);
        next.record_removed_heartbeats(&registry.heartbeats, self.id);
        if next.generation.restorer == Some(self.id)
            && intent.restored_generation == Some(next.generation.started_at)
        {
            if std::mem::take(&mut next.generation.is_migrating) {
                unlinks.extend(migration::list_legacy_keys());
            }
            next.generation.restorer = None;
        }
        let has_own_settings =
            intent.status.is_none() || registry.has_settings(self.settings_digest);
        if registry.membership.as_ref() == Some(&next) && has_own_settings {
            self.downtime = None;
            return None;
        }
        let mut transaction =
            registry.encode_update(&next, (self.settings_digest, &self.encoded_settings));
        transaction.header.unlinks = unlinks;
        Some(transaction)
    }

    fn adopt_membership(&mut self, membership: &Membership) {
        // In degraded mode the share is fixed, whatever the ledger has cut it to.
        if let Some(own) =
            membership.members.get(&self.id).filter(|own| own.status != MemberStatus::Partitioned)
        {
            self.share = FallbackShare {
                units: own.share_units.min(self.requested_share.units),
                has_granted: own.has_granted || self.share.has_granted,
            };
        }
        self.last_known.clone_from(membership);
    }

    fn update_own_member(
        &self,
        next: &mut Membership,
        intent: &Intent,
        connected_until: Time,
        now: Time,
    ) {
        let Some(status) = intent.status else {
            next.members.remove(&self.id);
            return next.elect_leader(None);
        };
        let is_awaited = intent.restored_generation != Some(next.generation.started_at);
        let own = next.members.entry(self.id).or_insert(Member {
            status,
            share_units: 0,
            has_granted: false,
            is_awaited: next.generation.restorer == Some(self.id),
            settings_digest: self.settings_digest,
            connected_until,
            timeout_start: now,
        });
        if status == MemberStatus::Partitioned {
            own.connected_until = connected_until;
        }
        own.status = status;
        own.settings_digest = self.settings_digest;
        own.is_awaited &= is_awaited;
        next.claim_share(self.id, self.requested_share);
        let may_lead = intent.may_lead || !next.has_peers();
        next.elect_leader(may_lead.then_some(self.id));
    }

    /// A new generation is needed after a loss of data, or to restore a snapshot that is much newer than the data.
    fn plan_generation(&self, registry: &Registry, intent: &Intent) -> Option<Generation> {
        let now = registry.read_at;
        let window = self.team_settings.window;
        let stored = registry.membership.as_ref();
        let previous = stored.unwrap_or(&self.last_known).generation;
        let latest_start = previous.started_at.max(self.last_known.generation.started_at);
        let started_at = now.max(latest_start + Duration::from_millis(1));
        let fresh = Generation { started_at, usage_complete_until: now, ..Generation::default() };
        let is_restorer_lost = stored.is_some_and(|stored| {
            stored.generation.restorer.is_some() && stored.get_active_restorer().is_none()
        });
        let needs_migration = registry.legacy.is_some()
            || stored.is_some()
                && previous.is_migrating
                && (is_restorer_lost || self.rollback.is_some());
        if needs_migration {
            return Some(Generation {
                complete_until: now + window,
                restorer: Some(self.id),
                is_migrating: true,
                ..fresh
            });
        }
        let after_loss = match (stored, self.rollback) {
            (None, _) if registry.has_history => Some(fresh),
            (None, _) => Some(Generation { usage_complete_until: Time::ZERO, ..fresh }),
            (Some(stored), Some(rollback)) => {
                // Usage goes back with the records. What an unfinished recovery had yet to restore is missing too.
                let (restored_until, usage_complete_until) = match stored.is_recovering() {
                    true => (previous.complete_until, previous.usage_complete_until),
                    false => (Time::MAX, Time::ZERO),
                };
                let has_diverged = rollback.has_diverged(registry, self.id);
                let complete_until = rollback
                    .get_complete_until(has_diverged)
                    .min(restored_until)
                    .max(Duration::from_millis(1));
                let has_diverged = has_diverged && !stored.is_recovering();
                Some(Generation { complete_until, usage_complete_until, has_diverged, ..fresh })
            }
            (Some(_), None) => None,
        };
        let current = after_loss.unwrap_or(previous);
        let predates = |snapshot: &SnapshotAge| {
            ![current.started_at, current.retained_generation].contains(&snapshot.generation)
                && intent.restored_generation != Some(current.started_at)
                && !current.is_migrating
        };
        let Some(snapshot) = intent.snapshot.filter(predates) else { return after_loss };
        let restore =
            Generation { complete_until: snapshot.taken_at, restorer: Some(self.id), ..current };
        if current.complete_until.is_zero() {
            // The ledger has only what came after the loss, so the snapshot is added to it.
            let retained_generation =
                if stored.is_some() { previous.started_at } else { Time::ZERO };
            // The coordinator that found the loss may have been new, and on another clock.
            let has_history = !current.usage_complete_until.is_zero();
            let usage_complete_until = if has_history { now } else { Time::ZERO };
            return Some(Generation {
                started_at,
                retained_generation,
                usage_complete_until,
                ..restore
            });
        }
        // Records reach back only a window. Beyond that, the snapshot has to replace what is stored.
        let is_unfinished = stored.is_some()
            && previous.restorer.is_some()
            && (is_restorer_lost || after_loss.is_some());
        let is_recent = now < current.started_at + HEARTBEAT_TIMEOUT + window;
        let is_far_ahead = snapshot.taken_at > current.complete_until + window
            && snapshot.taken_at <= self.last_lost_contact;
        if !is_recent || !is_unfinished && !is_far_ahead {
            return after_loss;
        }
        let usage_complete_until = self.rollback.map_or(now, |rollback| rollback.last_heartbeat);
        Some(Generation {
            complete_until: snapshot.taken_at,
            usage_complete_until,
            restorer: Some(self.id),
            ..fresh
        })
    }
}
