//! A pool's settings and estimates. Its capacity follows from these and the team's counters.

use crate::{
    Amounts, EstimatorState, Name, OutputCap, PoolSettings, Scope, UNLIMITED,
    counters::SlidingWindowCounter,
    estimator::{
        AggregateEstimate, Borrowing, CallerStatsTable, Sessions, Surcharges, TokenBucketModel,
    },
    team::TeamState,
};

pub(crate) struct PoolState {
    pub model: Name,
    pub settings: PoolSettings,
    pub estimates: EstimatorState,
    /// It is recomputed after each response that may change it, and at each maintenance run.
    pub aggregate: AggregateEstimate,
    pub borrowing: Borrowing,
    pub token_bucket: TokenBucketModel,
    pub caller_stats: CallerStatsTable,
    pub sessions: Sessions,
    pub surcharges: Surcharges,
    /// The queue has not been empty since its demand last exceeded the available capacity.
    pub is_backlogged: bool,
}

impl PoolState {
    pub fn new(model: Name, settings: PoolSettings) -> Self {
        Self {
            model,
            settings,
            estimates: EstimatorState::default(),
            aggregate: AggregateEstimate::default(),
            borrowing: Borrowing::default(),
            token_bucket: TokenBucketModel::default(),
            caller_stats: CallerStatsTable::default(),
            sessions: Sessions::default(),
            surcharges: Surcharges::default(),
            is_backlogged: false,
        }
    }

    pub fn get_counter<'a>(&self, team: &'a TeamState) -> &'a SlidingWindowCounter {
        team.get_counter(Scope::Pool(self.model.clone()))
    }

    /// The limits for one window: from the config, or from the headers if it has none.
    pub fn get_configured_limits(&self, team: &TeamState) -> Amounts {
        match self.settings.takes_limits_from_headers() {
            true => Amounts::from_limits(self.estimates.sources.list_stated_limits()),
            false => team.settings.select_limits(&self.settings.limits, team.settings.window),
        }
    }

    /// Whether its limits are still unknown.
    pub fn is_in_slow_start(&self) -> bool {
        self.settings.takes_limits_from_headers()
            && self.estimates.sources.list_stated_limits().next().is_none()
    }

    /// Whether the ledger leaves cached input uncharged. Until then the ledger enforces the allowance.
    pub fn is_cached_input_free(&self) -> bool {
        let threshold = (2.0 * self.aggregate.limits.get_input_limit()).min(UNLIMITED);
        self.estimates.get_cached_input_allowance(&self.settings) >= threshold
    }

    /// How the ledger charges the cap of a committed call, if it does.
    pub fn get_charged_cap(&self) -> Option<OutputCap> {
        let is_rejected = self.estimates.get_cap_allowance(&self.settings) >= UNLIMITED;
        self.settings.get_nonrefundable_cap().filter(|_| !is_rejected)
    }
}
