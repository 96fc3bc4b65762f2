//! The state that all of a team's pools share: the time, settings, counters, throttles and outage share.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    Amounts, CounterKey, CounterSnapshot, Name, Priority, ReservationSpec, Scope, TeamSettings,
    Time, counters::SlidingWindowCounter,
};

/// How often estimates are recomputed and old entries evicted.
pub(crate) const MAINTENANCE_RUNS_PER_WINDOW: u32 = 16;

/// How the limits are split with coordinators in degraded mode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// The fraction of each limit that this coordinator grants from. It is below 1 only in degraded mode.
    pub own: f64,
    /// The fraction that unreachable coordinators may be granting. It applies to the capacity that was
    /// available at `unreachable_since`, and to all that has become available since.
    pub unreachable: f64,
    pub unreachable_since: Time,
}

impl Share {
    pub const WHOLE: Self = Self { own: 1.0, unreachable: 0.0, unreachable_since: Time::ZERO };

    /// Whether the counters include the grants of every coordinator.
    pub(crate) fn is_whole(&self) -> bool {
        self.own == 1.0 && self.unreachable == 0.0
    }
}

/// An admin's temporary limit on one caller. The last writer wins, by `set_at`, so a throttle whose `until`
/// is in the past acts as a tombstone.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Throttle {
    /// The largest fraction of each pool that the caller may use.
    pub share: f64,
    pub set_at: Time,
    pub until: Time,
}

impl Throttle {
    pub const MAX_DURATION: Duration = Duration::from_hours(7 * 24);

    /// After this time, no earlier throttle can still be in force, so this one is not needed as a tombstone.
    pub fn get_deletion_time(&self) -> Time {
        self.set_at.saturating_add(Self::MAX_DURATION)
    }
}

pub(crate) struct TeamState {
    pub now: Time,
    pub settings: TeamSettings,
    pub share: Share,
    pub counters: CounterSnapshot,
    pub throttles: BTreeMap<Name, Throttle>,
}

impl TeamState {
    /// The key of the counter for `scope` whose period is the window.
    pub fn build_key(&self, scope: Scope) -> CounterKey {
        CounterKey { scope, period: self.settings.window }
    }

    pub fn get_counter(&self, scope: Scope) -> &SlidingWindowCounter {
        self.counters.get(&self.build_key(scope))
    }

    /// The counter of the provider's limit that a call counts against.
    pub fn build_primary_key(&self, call: &ReservationSpec) -> CounterKey {
        let scope = if call.has_separate_limit { Scope::SeparateLimit } else { Scope::Pool };
        self.build_key(scope(call.model.clone()))
    }

    /// The counter of a call's caller in its pool.
    pub fn build_caller_key(&self, call: &ReservationSpec) -> CounterKey {
        self.build_key(Scope::PoolCaller(call.model.clone(), call.caller.clone()))
    }

    /// The counters that a call is charged to. The first two are its pool's and its caller's.
    pub fn list_counter_keys(&self, call: &ReservationSpec) -> Vec<CounterKey> {
        let Self { settings, .. } = self;
        let mut keys = vec![self.build_primary_key(call), self.build_caller_key(call)];
        if !call.has_separate_limit {
            if call.priority == Priority::High {
                keys.push(self.build_key(Scope::HighPriority(call.model.clone())));
            }
            let pool = settings.find_pool(&call.model);
            let periods = pool.into_iter().flat_map(|pool| settings.list_additional_periods(pool));
            keys.extend(
                periods.map(|period| CounterKey { scope: Scope::Pool(call.model.clone()), period }),
            );
        }
        keys.extend(self.list_team_limits(call).map(|(key, _)| key));
        keys
    }

    /// The limits on a call that span all pools: its caller's, and those on background calls.
    pub fn list_team_limits<'a>(
        &'a self,
        call: &'a ReservationSpec,
    ) -> impl Iterator<Item = (CounterKey, Amounts)> + 'a {
        let caller_limits = call.get_caller_limits();
        let caller = (!caller_limits.is_empty())
            .then(|| (Scope::Caller(call.caller.clone()), caller_limits));
        let background = self
            .settings
            .applies_background_limits(call)
            .then_some((Scope::Background, &self.settings.background_limits[..]));
        caller.into_iter().chain(background).flat_map(move |(scope, limits)| {
            self.settings.list_periods(limits).map(move |period| {
                (
                    CounterKey { scope: scope.clone(), period },
                    self.settings.select_limits(limits, period),
                )
            })
        })
    }
}
