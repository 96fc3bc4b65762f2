//! One coordinator's admission state for one team. Its methods are in a file for each job.
//!
//! | File | Job |
//! |---|---|
//! | This one | Time, settings, shares and counters |
//! | `sizing.rs` | What a call is charged, and whether it can ever be granted |
//! | `decisions.rs` | Limits for the ledger, queueing decisions, and dispatch |
//! | `events.rs` | The effect of each log entry |
//! | `report.rs` | Status |

mod decisions;
mod events;
mod report;
mod sizing;

use std::{collections::BTreeMap, time::Duration};

pub use self::{
    decisions::{AdmissionLimits, Decision, Dispatch, WaitPolicy},
    report::{CallerReport, HypothesisReport, LimitReport, PoolReport, QueueReport},
    sizing::AdmissionError,
};
use crate::{
    Amounts, CounterKey, CounterSnapshot, EstimatorState, Name, ReservationSpec, Scope, Share,
    TeamSettings, Time,
    estimator::Backoff,
    pool::Pool,
    team::{MAINTENANCE_RUNS_PER_WINDOW, TeamState},
};

pub struct AdmissionController {
    team: TeamState,
    pools: BTreeMap<Name, Pool>,
    background_backoff: Backoff,
    last_maintenance_at: Time,
    /// When to remove the waiters that their holders have not confirmed.
    confirmation_deadline: Option<Time>,
}

impl AdmissionController {
    pub fn new(settings: TeamSettings) -> Self {
        let team = TeamState {
            now: Time::ZERO,
            settings: settings.clone(),
            share: Share::WHOLE,
            counters: CounterSnapshot::default(),
            throttles: BTreeMap::new(),
        };
        let mut controller = Self {
            team,
            pools: BTreeMap::new(),
            background_backoff: Backoff::default(),
            last_maintenance_at: Time::ZERO,
            confirmation_deadline: None,
        };
        controller.set_settings(settings);
        controller
    }

    pub fn get_now(&self) -> Time {
        self.team.now
    }

    /// Sets the time that all other methods use.
    pub fn advance(&mut self, now: Time) {
        self.team.now = now;
        self.team.counters.drop_expired(now);
        if self.confirmation_deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.retain_waiters(|waiter| !waiter.is_unconfirmed);
        }
        if now.abs_diff(self.last_maintenance_at)
            >= self.team.settings.window / MAINTENANCE_RUNS_PER_WINDOW
        {
            self.last_maintenance_at = now;
            let team = &self.team;
            self.pools.retain(|model, pool| {
                team.settings.pools.contains_key(model) || !pool.is_evictable(team)
            });
            self.pools.values_mut().for_each(|pool| pool.run_maintenance(team));
            self.team.throttles.retain(|_, throttle| now < throttle.get_deletion_time());
        }
    }

    pub fn get_settings(&self) -> &TeamSettings {
        &self.team.settings
    }

    /// The settings apply at once, to waiters too.
    pub fn set_settings(&mut self, settings: TeamSettings) {
        self.pools.retain(|model, pool| {
            settings.find_pool(model).map(|found| pool.state.settings.clone_from(found)).is_some()
        });
        let models =
            Vec::from_iter(settings.pools.keys().filter(|name| !name.is_pattern()).cloned());
        self.team.settings = settings;
        for model in &models {
            self.get_or_create_pool(model);
        }
        self.recompute_estimates();
    }

    pub fn set_share(&mut self, share: Share) {
        let previous = std::mem::replace(&mut self.team.share, share);
        for pool in self.pools.values_mut() {
            if previous.own != share.own || previous.unreachable > 0.0 && share.unreachable == 0.0 {
                pool.reset_samples(share.own);
            }
            pool.invalidate_plan();
        }
    }

    pub fn get_counters(&self) -> &CounterSnapshot {
        &self.team.counters
    }

    pub fn get_counters_mut(&mut self) -> &mut CounterSnapshot {
        &mut self.team.counters
    }

    /// The counters that are empty, for the leader to delete.
    pub fn list_idle_counters(&self) -> impl Iterator<Item = &CounterKey> {
        self.team.counters.iter().filter(|(_, counter)| counter.is_idle()).map(|(key, _)| key)
    }

    /// Takes counters that were loaded from the ledger, and those of the `saved` estimates that are newer than its own.
    pub fn replace_counters(
        &mut self,
        counters: CounterSnapshot,
        saved: impl IntoIterator<Item = (Name, EstimatorState)>,
    ) {
        self.team.counters = counters;
        self.team.counters.drop_expired(self.team.now);
        let models = self.team.counters.iter().filter_map(|(key, _)| match &key.scope {
            Scope::Pool(model) => Some(model.clone()),
            _ => None,
        });
        for model in Vec::from_iter(models) {
            self.get_or_create_pool(&model);
        }
        for (model, estimates) in saved {
            if let Some((_, pool)) = self.get_or_create_pool(&model)
                && estimates.changed_at > pool.state.estimates.changed_at
            {
                pool.saved_at = estimates.changed_at;
                pool.state.estimates = estimates;
            }
        }
        self.recompute_estimates();
    }

    /// For the leader: the estimates that have changed since they were last taken.
    pub fn take_unsaved_estimates(&mut self) -> impl Iterator<Item = (&Name, &EstimatorState)> {
        let configured = &self.team.settings.pools;
        // Callers can invent any number of names that match a pattern.
        let persistent = self.pools.values_mut().filter(|pool| {
            configured.contains_key(&pool.state.model) || pool.state.estimates.has_any_response()
        });
        persistent.filter(|pool| pool.state.estimates.changed_at > pool.saved_at).map(|pool| {
            pool.saved_at = pool.state.estimates.changed_at;
            (&pool.state.model, &pool.state.estimates)
        })
    }

    /// Scales the limits and the counters to `share`. Peers are assumed to have been busy during any `missed_time`,
    /// for which this coordinator has no log entries.
    pub fn enter_degraded_mode(&mut self, share: f64, missed_time: Option<Duration>) {
        self.team.counters.rollback_tentative_grants();
        // The scaled counters have nothing in flight, so the output of open calls is dated now.
        let counters = self.team.counters.scale_counters(self.team.now, share, |key, counter| {
            let pool = match &key.scope {
                Scope::Pool(model) if key.period == self.team.settings.window => {
                    self.pools.get(model)
                }
                _ => None,
            };
            let Some(pool) = pool else {
                return Amounts::from_calls(0.0, 0.0, counter.in_flight.expected_output);
            };
            let capacity = pool.get_capacity(&self.team);
            let missed = missed_time
                .map(|time| capacity.estimate_missed_grants(time, pool.queue.sum_demand()));
            Amounts::from_calls(0.0, 0.0, capacity.get_forecast_output())
                + missed.unwrap_or_default()
        });
        self.replace_counters(counters, []);
        self.set_share(Share { own: share, ..Share::WHOLE });
    }

    pub fn rollback_tentative_grants(&mut self) {
        self.team.counters.rollback_tentative_grants();
    }

    fn recompute_estimates(&mut self) {
        self.pools.values_mut().for_each(|pool| pool.recompute_estimate(&self.team, None));
    }

    fn get_pool_mut(&mut self, model: &Name) -> Option<(&TeamState, &mut Pool)> {
        Some((&self.team, self.pools.get_mut(model)?))
    }

    /// Returns nothing if the settings have no pool for `model`.
    fn get_or_create_pool(&mut self, model: &Name) -> Option<(&TeamState, &mut Pool)> {
        if !self.pools.contains_key(model) {
            let mut pool = Pool::new(model.clone(), self.team.settings.find_pool(model)?.clone());
            pool.recompute_estimate(&self.team, None);
            self.pools.insert(model.clone(), pool);
        }
        self.get_pool_mut(model)
    }

    /// The pool with its plan up to date.
    fn get_planned_pool(&mut self, model: &Name) -> Option<(&TeamState, &mut Pool)> {
        let pool = self.pools.get_mut(model)?;
        pool.update_plan(&self.team, self.background_backoff.ends_at);
        Some((&self.team, pool))
    }

    fn get_background_pause(&self, call: &ReservationSpec) -> Duration {
        match self.team.settings.applies_background_limits(call) {
            true => self.background_backoff.get_remaining(self.team.now),
            false => Duration::ZERO,
        }
    }
}
