//! A team's coordinators: which are alive, which one leads, and their shares for degraded mode.
//!
//! [`Membership`] is one record that is compared and set like any other. A change that restricts what
//! anybody may grant also starts a new epoch, which is all that the ledger checks on each call.

mod generation;
mod participant;
mod registry;
mod rollback;
mod share;

use std::{collections::BTreeMap, time::Duration};

use quotapool_admission::{CoordinatorId, Share, Time};
use serde::{Deserialize, Serialize};

pub(crate) use self::{
    generation::Generation,
    participant::{Intent, Participant, SnapshotAge},
    registry::Registry,
    rollback::Regression,
    share::{FallbackShare, GrantRates, SHARE_UNITS},
};
use crate::{ledger::reply::millis, reservation::Secret};

/// A coordinator that has not called for this long has failed. It is the leader's lease too.
pub(crate) const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) enum MemberStatus {
    Connected,
    /// A peer has been disconnected, so this member may be in degraded mode too.
    Suspect,
    /// It is in degraded mode, and is sending its changes to the ledger.
    Partitioned,
    Failed,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct Member {
    pub status: MemberStatus,
    pub share_units: u8,
    pub has_granted: bool,
    /// It has yet to restore its records in this generation.
    pub is_awaited: bool,
    pub settings_digest: u64,
    /// Unless it is connected: when it last was.
    #[serde(with = "millis")]
    pub connected_until: Time,
    /// Its timeout runs from this time or from its last heartbeat, whichever is later.
    #[serde(with = "millis")]
    pub timeout_start: Time,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Membership {
    /// It signs the team's reservation ids.
    pub secret: Secret,
    pub generation: Generation,
    pub leader: Option<CoordinatorId>,
    pub members: BTreeMap<CoordinatorId, Member>,
    /// The latest heartbeat that has been deleted, of a member that left or timed out.
    #[serde(with = "millis")]
    pub last_removed_heartbeat: Time,
}

/// When each member last called.
type Heartbeats = BTreeMap<CoordinatorId, Time>;

impl Member {
    fn get_last_seen(&self, heartbeat: Option<&Time>) -> Time {
        heartbeat.copied().unwrap_or_default().max(self.timeout_start)
    }
}

impl Membership {
    pub fn get_status(&self, id: CoordinatorId) -> Option<MemberStatus> {
        Some(self.members.get(&id)?.status)
    }

    pub fn is_alive(&self, id: CoordinatorId) -> bool {
        self.get_status(id).is_some_and(|status| status != MemberStatus::Failed)
    }

    /// Whether the member grants from the shared ledger, and its waiters are in the shared queue.
    pub fn is_present(&self, id: CoordinatorId) -> bool {
        matches!(self.get_status(id), Some(MemberStatus::Connected | MemberStatus::Suspect))
    }

    pub fn has_suspects(&self) -> bool {
        self.members.values().any(|member| member.status == MemberStatus::Suspect)
    }

    pub fn has_peers(&self) -> bool {
        self.members.len() > 1
    }

    pub fn list_failed(&self) -> impl Iterator<Item = CoordinatorId> {
        self.members.keys().copied().filter(|id| !self.is_alive(*id))
    }

    pub fn count_unclaimed_units(&self) -> u8 {
        self.members
            .values()
            .fold(SHARE_UNITS, |units, member| units.saturating_sub(member.share_units))
    }

    /// The restorer, unless it has failed.
    pub fn get_active_restorer(&self) -> Option<CoordinatorId> {
        self.generation.restorer.filter(|restorer| self.is_alive(*restorer))
    }

    /// Whether the ledger may still lack data that a live member has.
    pub fn is_recovering(&self) -> bool {
        self.generation.is_migrating
            || self.members.iter().any(|(id, member)| member.is_awaited && self.is_alive(*id))
    }

    /// What `observer` must keep back for peers that may be granting in degraded mode.
    pub fn compute_share(&self, observer: CoordinatorId) -> Share {
        let unreachable = self.members.iter().filter(|(id, member)| {
            **id != observer && member.share_units > 0 && member.status != MemberStatus::Connected
        });
        let units: f64 = unreachable.clone().map(|(_, member)| f64::from(member.share_units)).sum();
        let since = unreachable.map(|(_, member)| member.connected_until).min();
        Share {
            own: 1.0,
            unreachable: (units / f64::from(SHARE_UNITS)).min(1.0),
            unreachable_since: since.unwrap_or(Time::MAX / 2),
        }
    }

    /// Whether a transaction that was planned under `previous` could be unsafe under this membership.
    fn restricts(&self, previous: &Self) -> bool {
        let is_restricted = |(id, member): (&CoordinatorId, &Member)| {
            previous.members.get(id).is_none_or(|before| {
                let has_changed =
                    (before.status, before.share_units) != (member.status, member.share_units);
                before.settings_digest != member.settings_digest
                    || has_changed && member.status != MemberStatus::Connected
                    || has_changed && before.status == MemberStatus::Failed
            })
        };
        self.leader != previous.leader
            || self.generation.started_at != previous.generation.started_at
            || self.members.iter().any(is_restricted)
    }

    /// Whether this differs from `previous` only in shares that can wait. A member with none cannot.
    fn only_moves_shares(&self, previous: &Self) -> bool {
        let mut unmoved = self.clone();
        for (member, before) in unmoved.members.values_mut().zip(previous.members.values()) {
            (member.share_units, member.has_granted) = (before.share_units, before.has_granted);
        }
        let has_share = |(id, member): (&CoordinatorId, &Member)| {
            member.share_units > 0 || !previous.is_alive(*id)
        };
        unmoved == *previous && !self.restricts(previous) && previous.members.iter().all(has_share)
    }

    /// Every member must restore its records, including those that only `last_known` still lists.
    fn start_generation(
        &mut self,
        generation: Generation,
        last_known: &Self,
        connected_until: Time,
    ) {
        let now = generation.started_at;
        self.generation = generation;
        for (id, member) in &last_known.members {
            self.members.entry(*id).or_insert_with(|| match member.status {
                MemberStatus::Connected => {
                    Member { status: MemberStatus::Suspect, connected_until, ..member.clone() }
                }
                _ => member.clone(),
            });
        }
        for member in self.members.values_mut() {
            member.is_awaited = true;
            // The heartbeats may be among what was lost.
            let has_failed = member.status == MemberStatus::Failed;
            member.timeout_start =
                if has_failed { now.saturating_sub(HEARTBEAT_TIMEOUT) } else { now };
        }
    }

    /// A coordinator that was disconnected cannot tell whether its peers were too. Their timeouts do not
    /// count the `downtime` in which nobody reached the ledger.
    fn suspect_peers(
        &mut self,
        observer: CoordinatorId,
        heartbeats: &Heartbeats,
        connected_until: Time,
        downtime: Duration,
        now: Time,
    ) {
        for (id, member) in self.members.iter_mut().filter(|(id, _)| **id != observer) {
            let last_seen = member.get_last_seen(heartbeats.get(id));
            match member.status {
                MemberStatus::Connected => {
                    member.status = MemberStatus::Suspect;
                    member.connected_until = last_seen.min(connected_until);
                    member.timeout_start = now;
                }
                MemberStatus::Failed => {}
                _ => member.timeout_start = now.min(last_seen + downtime),
            }
        }
    }

    /// Marks the members that have timed out, and removes them a window later.
    fn detect_failures(&mut self, heartbeats: &Heartbeats, window: Duration, now: Time) {
        let equal_units = SHARE_UNITS / self.members.len().clamp(1, SHARE_UNITS.into()) as u8;
        self.members.retain(|id, member| {
            let last_seen = member.get_last_seen(heartbeats.get(id));
            if now >= last_seen + HEARTBEAT_TIMEOUT && member.status != MemberStatus::Failed {
                if member.status == MemberStatus::Connected {
                    member.connected_until = last_seen;
                }
                // It is more likely dead than partitioned, so it keeps at most an equal share. One that has
                // granted nothing keeps none, so that a crash loop costs nothing.
                member.share_units =
                    member.share_units.min(equal_units) * u8::from(member.has_granted);
                member.status = MemberStatus::Failed;
            }
            now < last_seen + HEARTBEAT_TIMEOUT + window
        });
    }

    /// Storing a membership deletes the heartbeats of all but its members. The script then stores the `writer`'s again.
    fn record_removed_heartbeats(&mut self, heartbeats: &Heartbeats, writer: CoordinatorId) {
        let removed =
            heartbeats.iter().filter(|(id, _)| **id != writer && !self.members.contains_key(id));
        self.last_removed_heartbeat =
            removed.map(|(_, time)| *time).fold(self.last_removed_heartbeat, Time::max);
    }

    /// When [`Membership::detect_failures`] next changes something for a peer that stays silent.
    fn compute_next_timeout(
        &self,
        observer: CoordinatorId,
        heartbeats: &Heartbeats,
        window: Duration,
    ) -> Option<Time> {
        let peers = self.members.iter().filter(|(id, _)| **id != observer);
        let timeouts = peers.map(|(id, member)| {
            let removal_delay =
                if member.status == MemberStatus::Failed { window } else { Duration::ZERO };
            member.get_last_seen(heartbeats.get(id)) + HEARTBEAT_TIMEOUT + removal_delay
        });
        timeouts.min()
    }

    /// A connected member gets no more than is unclaimed. One in degraded mode states what it has.
    fn claim_share(&mut self, id: CoordinatorId, share: FallbackShare) {
        let unclaimed_units = self.count_unclaimed_units();
        if let Some(member) = self.members.get_mut(&id) {
            let is_connected = member.status == MemberStatus::Connected;
            let max_units = if is_connected {
                member.share_units.saturating_add(unclaimed_units)
            } else {
                SHARE_UNITS
            };
            member.share_units = share.units.min(max_units);
            member.has_granted = share.has_granted;
        }
    }

    /// The leader stays for as long as it is present. After that, the first candidate to call takes over.
    fn elect_leader(&mut self, candidate: Option<CoordinatorId>) {
        self.leader = self.leader.into_iter().chain(candidate).find(|id| self.is_present(*id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::secs;

    const WINDOW: Duration = Duration::from_secs(60);

    /// Coordinator 2 leads with 48 units, and 3 has the other 16.
    pub(super) fn build_membership() -> Membership {
        let build_member = |share_units| Member {
            status: MemberStatus::Connected,
            share_units,
            has_granted: true,
            is_awaited: false,
            settings_digest: 1,
            connected_until: Time::ZERO,
            timeout_start: Time::ZERO,
        };
        let members = [(2, build_member(48)), (3, build_member(16))].into();
        Membership { leader: Some(2), members, ..Membership::default() }
    }

    #[test]
    fn a_silent_leader_is_replaced_keeps_an_equal_share_for_a_window_and_is_then_removed() {
        let mut membership = build_membership();
        let mut advance = |now| {
            membership.detect_failures(&[(2, secs(100)), (3, secs(now))].into(), WINDOW, secs(now));
            membership.elect_leader(Some(3));
            (membership.leader, membership.compute_share(3).unreachable)
        };
        assert_eq!(
            [102, 103, 162, 163].map(&mut advance),
            [(Some(2), 0.0), (Some(3), 0.5), (Some(3), 0.5), (Some(3), 0.0)]
        );
    }

    #[test]
    fn an_outage_of_the_store_is_no_evidence_that_a_peer_has_failed() {
        let mut membership = build_membership();
        let heartbeats = [(2, secs(100)), (3, secs(200))].into();
        membership.suspect_peers(3, &heartbeats, secs(99), secs(100), secs(200));
        membership.detect_failures(&heartbeats, WINDOW, secs(202));
        assert_eq!(membership.get_status(2), Some(MemberStatus::Suspect));
        assert_eq!(
            membership.compute_share(3),
            Share { own: 1.0, unreachable: 0.75, unreachable_since: secs(99) }
        );
    }

    #[test]
    fn connected_members_never_claim_more_than_the_whole() {
        let mut membership = build_membership();
        let mut claim = |id, units| {
            membership.claim_share(id, FallbackShare { units, has_granted: true });
            membership.members[&id].share_units
        };
        assert_eq!([claim(3, 40), claim(2, 30), claim(3, 40)], [16, 30, 34]);
    }

    #[test]
    fn only_a_change_that_restricts_grants_starts_an_epoch() {
        let connected = build_membership();
        let mut reshared = connected.clone();
        reshared.claim_share(2, FallbackShare { units: 30, has_granted: true });
        let mut suspected = connected.clone();
        suspected.suspect_peers(3, &Heartbeats::new(), Time::ZERO, Duration::ZERO, secs(1));
        assert!(suspected.restricts(&connected));
        assert!(!reshared.restricts(&connected) && !connected.restricts(&suspected));
    }
}
