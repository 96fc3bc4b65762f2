//! The faults that a schedule draws. Every drawn fault is injected.

use std::{ops::Range, time::Duration};

use quotapool_coordinator::ledger::Key;
use quotapool_store::Keyspace;
use rand::{RngExt, seq::IndexedRandom};

use super::fleet::{Fleet, WINDOW};
use crate::harness::*;

/// Longer than the heartbeat timeout, so that a frozen leader resumes believing that it still leads.
const FREEZE_TIME: Duration = Duration::from_secs(3);
/// A change reaches every connected coordinator within this time, and they reconnect within it.
const PROPAGATION_TIME: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Down,
    Hang,
    SlowReply,
    Partition,
    RestartEmpty,
    RollBack,
    Eviction,
    ClockStep,
    LogLosesEntry,
    LogRepeatsEntry,
    LostNotifications,
    FrozenLeader,
    Kill,
    LeaderRestarts,
    CrashLoop,
}

impl Fault {
    pub const ALL: [Self; 15] = [
        Self::Down,
        Self::Hang,
        Self::SlowReply,
        Self::Partition,
        Self::RestartEmpty,
        Self::RollBack,
        Self::Eviction,
        Self::ClockStep,
        Self::LogLosesEntry,
        Self::LogRepeatsEntry,
        Self::LostNotifications,
        Self::FrozenLeader,
        Self::Kill,
        Self::LeaderRestarts,
        Self::CrashLoop,
    ];

    pub fn loses_data(self) -> bool {
        matches!(self, Self::RestartEmpty | Self::RollBack | Self::Eviction)
    }

    fn interrupts_store(self) -> bool {
        self.loses_data()
            || matches!(self, Self::Down | Self::Hang | Self::SlowReply | Self::Partition)
    }
}

/// Faults that overlap, or that follow each other before the coordinators have recovered.
pub struct Incident {
    pub period: Range<Duration>,
    pub faults: Vec<Fault>,
    /// The coordinators that were stopped.
    pub victims: Vec<usize>,
}

/// What "Faults that lose something" in docs/concepts.md lets an incident cost.
impl Incident {
    /// A coordinator that stops while Redis is away takes the commits that only it has with it.
    pub fn may_lose_commits(&self) -> bool {
        !self.victims.is_empty() && self.interrupts_store()
    }

    pub fn interrupts_store(&self) -> bool {
        self.faults.iter().any(|fault| fault.interrupts_store())
    }

    /// A coordinator that starts as Redis's clock steps takes the step for real.
    pub fn may_advance_clock(&self) -> bool {
        self.faults.contains(&Fault::ClockStep)
            && (!self.victims.is_empty() || self.faults.contains(&Fault::CrashLoop))
    }

    pub fn may_draw_refusal_at(&self, time: Duration) -> bool {
        let has_fault = |fault| self.faults.contains(&fault);
        let may_exceed_limit = self.may_lose_commits()
            || has_fault(Fault::Partition)
            || self.may_advance_clock()
            || has_fault(Fault::FrozenLeader) && self.faults.iter().any(|fault| fault.loses_data());
        may_exceed_limit && (self.period.start..self.period.end + WINDOW).contains(&time)
    }
}

pub struct Injector {
    pub incidents: Vec<Incident>,
    /// What a rollback returns to.
    snapshot: Keyspace,
    /// It lives through the whole schedule.
    pub survivor: usize,
}

impl Injector {
    pub fn new(fleet: &mut Fleet) -> Self {
        let snapshot = fleet.rig.cluster.backend.store.keyspace.clone();
        Self { incidents: Vec::new(), snapshot, survivor: fleet.any_alive() }
    }

    /// When the last fault has ended.
    pub fn get_healed_at(&self) -> Duration {
        self.incidents
            .last()
            .map_or(Duration::ZERO, |incident| incident.period.end - PROPAGATION_TIME)
    }

    pub fn inject_fault(&mut self, fleet: &mut Fleet, fault: Fault) {
        let now = fleet.rig.now();
        let outlasts_window = fleet.rng.random_bool(0.2);
        let until = fleet.within(if outlasts_window { 6.0..15.0 } else { 0.0..4.0 });
        let anyone = fleet.any_alive();
        let leader =
            fleet.alive.iter().copied().find(|&each| fleet.rig.cluster.team(each).is_leader());
        println!("{now:?}: {fault:?} until {until:?}, at {anyone} or {leader:?}");
        let mut victim = None;
        let store = &mut fleet.rig.cluster.backend;
        let log_key = Key::Log.format_name("default");
        let mut ends_at = now;
        match fault {
            Fault::Down | Fault::RestartEmpty | Fault::RollBack => {
                if fault != Fault::Down {
                    store.delayed_calls.clear();
                    store.store.keyspace = if fault == Fault::RollBack {
                        self.snapshot.clone()
                    } else {
                        Keyspace::default()
                    };
                }
                store.down_until = store.down_until.max(until);
                ends_at = until;
            }
            Fault::Hang => {
                store.hung_until = store.hung_until.max(until);
                ends_at = until;
            }
            Fault::SlowReply => {
                let delay = secs(fleet.rng.random_range(0.0..1.5));
                store.slow_reply = Some((anyone, delay));
                ends_at = now + delay + secs(1);
            }
            Fault::Partition => {
                store.partitions.push((anyone, until));
                ends_at = until;
            }
            Fault::Eviction => {
                let key =
                    Key::list_current().choose(&mut fleet.rng).unwrap().format_name("default");
                store.store.keyspace.remove(key.as_bytes());
                ends_at = now + secs(1);
            }
            Fault::ClockStep => {
                let step = secs(*[0.5, 10.0, 3600.0].choose(&mut fleet.rng).unwrap());
                *(if fleet.rng.random() { &mut store.ahead } else { &mut store.behind }) += step;
            }
            Fault::LogLosesEntry => {
                drop(store.store.keyspace.get_list_mut(log_key.as_bytes()).pop_back())
            }
            Fault::LogRepeatsEntry => {
                let log = store.store.keyspace.get_list_mut(log_key.as_bytes());
                log.extend(log.back().cloned());
            }
            Fault::LostNotifications => {
                store.drops_notifications_until = until;
                ends_at = until;
            }
            Fault::FrozenLeader => {
                fleet.rig.cluster.pause(leader.unwrap_or(anyone), now + FREEZE_TIME);
                ends_at = now + FREEZE_TIME;
            }
            Fault::Kill | Fault::LeaderRestarts => {
                let preferred = leader.filter(|_| fault == Fault::LeaderRestarts).unwrap_or(anyone);
                let stopped = [preferred]
                    .iter()
                    .chain(&fleet.alive)
                    .copied()
                    .find(|each| *each != self.survivor)
                    .unwrap();
                if fault == Fault::LeaderRestarts {
                    fleet.rig.cluster.team(stopped).close();
                    fleet.run_for(secs(0.05));
                }
                fleet.replace(stopped);
                victim = Some(stopped);
            }
            Fault::CrashLoop => {
                for _ in 0..5 {
                    let doomed = fleet.start();
                    fleet.run_for(secs(0.05));
                    fleet.rig.cluster.kill(doomed);
                }
                ends_at = fleet.rig.now();
            }
        }
        if self.incidents.last().is_none_or(|incident| incident.period.end < now) {
            self.incidents.push(Incident {
                period: now..now,
                faults: Vec::new(),
                victims: Vec::new(),
            });
        }
        let incident = self.incidents.last_mut().unwrap();
        incident.period.end = incident.period.end.max(ends_at + PROPAGATION_TIME);
        incident.faults.push(fault);
        incident.victims.extend(victim);
    }

    /// Whether a commit that `coordinator` acknowledged at `time` may have been lost.
    pub fn may_have_lost_commit(&self, coordinator: usize, time: Duration) -> bool {
        self.incidents.iter().any(|incident| {
            incident.may_lose_commits()
                && incident.victims.contains(&coordinator)
                && time + PROPAGATION_TIME >= incident.period.start
        })
    }
}
