//! The settings of a team and its pools, and their merge when coordinators differ.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Amounts, Limit, Name, ReservationSpec};

/// The send timeout is the window divided by this.
const SEND_TIMEOUTS_PER_WINDOW: u32 = 120;
const MIN_SEND_TIMEOUT: Duration = Duration::from_millis(50);
/// The reservation of a caller that has died holds its expected output until its lease ends.
const MAX_REQUESTED_LEASE: Duration = Duration::from_hours(1);

/// Whether the provider charges a call's output cap. Later variants are stricter.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutputCap {
    Ignored,
    #[default]
    Learn,
    /// Charged on arrival, and refunded when the call ends.
    Held,
    /// A lower bound on the call's total charge.
    Minimum,
    /// Charged for the whole window, as Azure does.
    Kept,
}

impl OutputCap {
    /// A lower bound on the output that a committed call is charged.
    pub fn compute_min_output(self, input_tokens: u32, output_cap: u32) -> u32 {
        match self {
            Self::Kept => output_cap,
            Self::Minimum => output_cap.saturating_sub(input_tokens),
            Self::Ignored | Self::Learn | Self::Held => 0,
        }
    }
}

/// Whether the provider counts a call's tokens at its completion. Later variants are stricter.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CompletionAccounting {
    Ignored,
    #[default]
    Learn,
    Counted,
}

/// Whether the provider counts input that it reads from its cache. Later variants are stricter.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CachedInput {
    Free,
    #[default]
    Learn,
    Counted,
}

/// The initial estimate for each setting that is `Learn`. The default is the strictest.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Priors {
    pub cached_input_is_free: bool,
    pub output_cap_is_ignored: bool,
    /// How the cap is charged if it is, where that is not [`OutputCap::Held`].
    pub nonrefundable_cap: Option<OutputCap>,
    /// Input is counted on arrival, and a response's headers include its own call.
    pub counts_on_arrival: bool,
}

/// Whether responses may lower a pool's effective limits. The later variant is stricter.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CrossTrafficPolicy {
    Ignored,
    #[default]
    Learn,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct PoolSettings {
    /// If none is for the window, the provider's headers give those.
    pub limits: Vec<Limit>,
    /// The provider splits the window into so many parts, each with an equal part of the request limit.
    pub subwindow_count: u32,
    /// The provider restores capacity continuously.
    pub is_token_bucket: bool,
    /// The provider treats background calls like any other.
    pub is_free_of_background_limits: bool,
    /// The fraction of each limit that is always reserved for high priority.
    pub protected_share: f64,
    /// Every call is granted at once, and the wait that it would have had is recorded.
    pub is_shadow: bool,
    pub output_cap: OutputCap,
    pub completion_accounting: CompletionAccounting,
    pub cross_traffic: CrossTrafficPolicy,
    pub cached_input: CachedInput,
    /// How long the provider keeps a prompt cached after the start of its last use.
    pub cache_ttl: Duration,
    /// The provider stops generating when the caller disconnects.
    pub stops_on_disconnect: bool,
    pub priors: Priors,
}

impl PoolSettings {
    pub fn takes_limits_from_headers(&self) -> bool {
        self.limits.iter().all(|limit| limit.period.is_some())
    }

    /// How the cap is charged, if the provider charges it without a refund.
    pub fn get_nonrefundable_cap(&self) -> Option<OutputCap> {
        match self.output_cap {
            OutputCap::Learn => self.priors.nonrefundable_cap,
            OutputCap::Minimum | OutputCap::Kept => Some(self.output_cap),
            OutputCap::Ignored | OutputCap::Held => None,
        }
    }

    fn merge_strictest(&mut self, other: &Self) {
        add_limits(&mut self.limits, &other.limits);
        self.protected_share = self.protected_share.max(other.protected_share);
        self.subwindow_count = self.subwindow_count.max(other.subwindow_count);
        self.is_free_of_background_limits &= other.is_free_of_background_limits;
        self.is_token_bucket &= other.is_token_bucket;
        self.is_shadow &= other.is_shadow;
        self.output_cap = self.output_cap.max(other.output_cap);
        self.completion_accounting = self.completion_accounting.max(other.completion_accounting);
        self.cross_traffic = self.cross_traffic.max(other.cross_traffic);
        self.cached_input = self.cached_input.max(other.cached_input);
        self.cache_ttl = self.cache_ttl.min(other.cache_ttl);
        self.stops_on_disconnect &= other.stops_on_disconnect;
        let priors = &mut self.priors;
        priors.cached_input_is_free &= other.priors.cached_input_is_free;
        priors.output_cap_is_ignored &= other.priors.output_cap_is_ignored;
        priors.nonrefundable_cap = priors.nonrefundable_cap.max(other.priors.nonrefundable_cap);
        priors.counts_on_arrival &= other.priors.counts_on_arrival;
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct TeamSettings {
    pub window: Duration,
    pub lease: Duration,
    pub background_lease: Duration,
    /// These apply to the background calls of all pools together.
    pub background_limits: Vec<Limit>,
    /// A pattern gives each model that matches it a pool of its own.
    pub pools: BTreeMap<Name, PoolSettings>,
}

impl TeamSettings {
    pub fn find_pool(&self, model: &str) -> Option<&PoolSettings> {
        let find_pattern = || self.pools.iter().find(|(pattern, _)| pattern.matches_name(model));
        self.pools.get(model).or_else(|| Some(find_pattern()?.1))
    }

    /// How soon after its grant a call must be sent.
    pub fn get_send_timeout(&self) -> Duration {
        self.get_max_send_delay() / 2
    }

    pub fn get_max_send_delay(&self) -> Duration {
        Self::compute_max_send_delay(self.window)
    }

    /// How long after its grant a call may reach the provider: the send timeout, and as long again in transit.
    pub fn compute_max_send_delay(window: Duration) -> Duration {
        let send_timeout = (window / SEND_TIMEOUTS_PER_WINDOW).max(MIN_SEND_TIMEOUT);
        2 * Duration::from_millis(send_timeout.as_millis() as u64)
    }

    pub fn get_default_lease(&self, is_background: bool) -> Duration {
        if is_background { self.background_lease } else { self.lease }
    }

    pub fn get_lease(&self, call: &ReservationSpec) -> Duration {
        let default = self.get_default_lease(call.is_background);
        call.lease.map_or(default, |requested| requested.min(MAX_REQUESTED_LEASE.max(default)))
    }

    /// The stricter of each setting, so that a result does not depend on which coordinator computes it.
    pub fn merge_strictest(mut self, other: Self) -> Self {
        self.window = self.window.max(other.window);
        self.lease = self.lease.max(other.lease);
        self.background_lease = self.background_lease.max(other.background_lease);
        add_limits(&mut self.background_limits, &other.background_limits);
        for (model, pool) in other.pools {
            self.pools.entry(model).or_insert_with(|| pool.clone()).merge_strictest(&pool);
        }
        self
    }

    pub(crate) fn applies_background_limits(&self, call: &ReservationSpec) -> bool {
        call.is_background
            && !self.find_pool(&call.model).is_some_and(|pool| pool.is_free_of_background_limits)
    }

    pub(crate) fn get_subwindow(&self, pool: &PoolSettings) -> Duration {
        Duration::from_millis((self.window / pool.subwindow_count.max(1)).as_millis() as u64)
    }

    /// The distinct periods of a pool's limits, other than the window.
    pub(crate) fn list_additional_periods<'a>(
        &'a self,
        pool: &'a PoolSettings,
    ) -> impl Iterator<Item = Duration> + 'a {
        let subwindow = self.get_subwindow(pool);
        let configured = self.list_periods(&pool.limits).filter(move |period| *period != subwindow);
        configured.chain([subwindow]).filter(|period| *period != self.window)
    }

    /// Those of `limits` that have this `period`.
    pub(crate) fn select_limits(&self, limits: &[Limit], period: Duration) -> Amounts {
        let selected = limits.iter().filter(|limit| limit.period.unwrap_or(self.window) == period);
        Amounts::from_limits(selected.map(|limit| (limit.resource, limit.amount)))
    }

    /// The distinct periods of `limits`.
    pub(crate) fn list_periods<'a>(
        &'a self,
        limits: &'a [Limit],
    ) -> impl Iterator<Item = Duration> + 'a {
        let list_all = || limits.iter().map(|limit| limit.period.unwrap_or(self.window));
        let is_first = move |&(index, period): &(usize, Duration)| {
            list_all().take(index).all(|earlier| earlier != period)
        };
        list_all().enumerate().filter(is_first).map(|(_, period)| period)
    }
}

/// Every limit in the result applies, so the lower of two for one resource and period binds.
fn add_limits(limits: &mut Vec<Limit>, other: &[Limit]) {
    let missing = Vec::from_iter(other.iter().filter(|limit| !limits.contains(limit)));
    limits.extend(missing);
}

#[cfg(test)]
mod tests {
    use crate::testing::{build_settings, get_model};

    #[test]
    fn a_merge_gives_the_strictest_of_each_setting_in_either_order() {
        let mut first = build_settings(20, 5000);
        first.pools.get_mut(&get_model()).unwrap().is_shadow = true;
        let second = build_settings(10, 9000);
        for merged in [first.clone().merge_strictest(second.clone()), second.merge_strictest(first)]
        {
            let pool = &merged.pools[&get_model()];
            let limits = merged.select_limits(&pool.limits, merged.window);
            assert_eq!((limits.requests, limits.tokens, pool.is_shadow), (10.0, 5000.0, false));
        }
    }
}
