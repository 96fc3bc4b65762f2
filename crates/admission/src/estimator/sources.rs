//! Decides which responses apply to the whole pool. A response may describe another account, as that to a personal
//! key does, or be wrong. So what one feedback source reports applies only to its own calls, until another source
//! confirms it.
//!
//! The **dominant** source needs no confirmation. That is the only one to have made requests in the last window,
//! or else the one with the most accepted usage, if that is at least a tenth of the limit.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{PEAK_WINDOWS, cross_traffic::CrossTraffic};
use crate::{
    Amounts, CrossTrafficPolicy, KeyDigest, Name, PoolSettings, ProviderReport, ReservationSpec,
    Resource, Time,
};

const MAX_SOURCE_COUNT: usize = 16;
/// A lower limit takes effect once so many responses have stated it.
const MIN_AGREEING_RESPONSES: u32 = 3;
const MIN_DOMINANT_SHARE: f64 = 0.1;
/// A source is quarantined if its cross traffic exceeds the aggregate by this fraction of the limit.
const QUARANTINE_THRESHOLD: f64 = 0.1;

/// A call's provider key, or its caller if it states no key.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
enum FeedbackSource {
    Key(KeyDigest),
    Caller(Name),
}

impl FeedbackSource {
    fn from_call(call: &ReservationSpec) -> Self {
        call.key.map_or_else(|| Self::Caller(call.caller.clone()), Self::Key)
    }

    fn matches_call(&self, call: &ReservationSpec) -> bool {
        match self {
            Self::Key(key) => call.key == Some(*key),
            Self::Caller(caller) => call.key.is_none() && call.caller == *caller,
        }
    }
}

/// A limit from the headers, and how many consecutive responses have stated it.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(from = "(u64, u32)", into = "(u64, u32)")]
struct StatedLimit {
    limit: u64,
    response_count: u32,
}

impl From<(u64, u32)> for StatedLimit {
    fn from((limit, response_count): (u64, u32)) -> Self {
        Self { limit, response_count }
    }
}

impl From<StatedLimit> for (u64, u32) {
    fn from(stated: StatedLimit) -> Self {
        (stated.limit, stated.response_count)
    }
}

impl StatedLimit {
    fn record_limit(&mut self, limit: u64) {
        let response_count =
            if limit == self.limit { self.response_count.saturating_add(1) } else { 1 };
        *self = Self { limit, response_count };
    }
}

/// What one source has reported.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub(crate) struct SourceState {
    #[serde(rename = "witness")]
    source: FeedbackSource,
    #[serde(rename = "heard_at")]
    responded_at: Time,
    refused_at: Option<Time>,
    /// Its accepted usage as a fraction of the configured limits, which decays over about a window.
    #[serde(rename = "served")]
    accepted_share: f64,
    /// By resource.
    #[serde(default, rename = "stated")]
    stated_limits: [StatedLimit; 4],
    #[serde(rename = "traffic")]
    pub(super) cross_traffic: CrossTraffic,
    pub paused_until: Time,
}

impl SourceState {
    fn get_accepted_share(&self, now: Time, window: Duration) -> f64 {
        self.accepted_share
            * (-now.saturating_sub(self.responded_at).div_duration_f64(window)).exp()
    }

    fn was_last_call_refused(&self) -> bool {
        self.refused_at == Some(self.responded_at)
    }
}

/// How far a response applies to other sources than its own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Confidence {
    /// It seems to describe another account. It states a lower limit than the other sources do, or it is a
    /// second 429 and they had a call accepted in between.
    Outlier,
    Unconfirmed,
    /// Its source is dominant, or another source has had a recent 429 too.
    Confirmed,
}

/// A source whose responses are stricter than the aggregate, and so limit its own calls.
pub(crate) struct QuarantinedSource {
    source: FeedbackSource,
    pub paused_until: Time,
    pub cross_traffic: Amounts,
}

/// What a quorum of sources reports. Amounts are for one window.
#[derive(Default)]
pub(crate) struct AggregateEstimate {
    pub limits: Amounts,
    pub cross_traffic: Amounts,
    /// The share of cross traffic that was inferred from 429s alone.
    pub inferred_share: f64,
    /// A pause is confirmed until this time.
    pub paused_until: Time,
    pub quarantined_sources: Vec<QuarantinedSource>,
}

impl AggregateEstimate {
    /// The fraction of the pool that this usage is, by whichever resource gives more.
    pub fn compute_pool_share(&self, requests: f64, tokens: f64) -> f64 {
        (requests / self.limits.requests).max(tokens / self.limits.get_input_limit())
    }

    pub fn find_quarantine(&self, call: &ReservationSpec) -> Option<&QuarantinedSource> {
        self.quarantined_sources.iter().find(|quarantined| quarantined.source.matches_call(call))
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct FeedbackSources {
    #[serde(rename = "accounts")]
    states: Vec<SourceState>,
    #[serde(rename = "asker")]
    last_requester: Option<FeedbackSource>,
    #[serde(rename = "asked_at")]
    requested_at: Time,
    /// The last request of any source but `last_requester`.
    #[serde(rename = "other_asked_at")]
    other_requested_at: Option<Time>,
    /// By resource, or 0 if unknown. Any response raises it, only a quorum lowers it, and it does not decay.
    #[serde(default)]
    provider_limits: [u64; 4],
}

impl FeedbackSources {
    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub(super) fn clear_cross_traffic(&mut self) {
        self.states.iter_mut().for_each(|state| state.cross_traffic = CrossTraffic::default());
    }

    /// Returns whether the aggregate may have changed.
    pub fn record_request(
        &mut self,
        now: Time,
        window: Duration,
        call: &ReservationSpec,
        settings: &PoolSettings,
    ) -> bool {
        let had_sole_requester = self.get_sole_requester(now, window).is_some();
        let is_new = !self.last_requester.as_ref().is_some_and(|source| source.matches_call(call));
        if is_new {
            let previous = self.last_requester.replace(FeedbackSource::from_call(call));
            self.other_requested_at = previous.map(|_| self.requested_at);
        }
        self.requested_at = now;
        let has_dropped_limit =
            is_new && !settings.takes_limits_from_headers() && self.drop_unconfirmed_limits();
        has_dropped_limit
            || is_new && (had_sole_requester || self.get_sole_requester(now, window).is_some())
    }

    /// The state of a call's source. If the table is full, the least restrictive and then the oldest is evicted.
    pub fn get_or_insert(
        &mut self,
        now: Time,
        window: Duration,
        limits: Amounts,
        call: &ReservationSpec,
    ) -> &mut SourceState {
        let existing_index = self.states.iter().position(|state| state.source.matches_call(call));
        let index = existing_index.unwrap_or_else(|| {
            if self.states.len() >= MAX_SOURCE_COUNT {
                self.states.sort_by_cached_key(|state| {
                    let allowance = state.cross_traffic.compute_allowance(now, window, limits, 0.0);
                    (state.paused_until.max(now), allowance.get_max() as u64, state.responded_at)
                });
                self.states.remove(0);
            }
            self.states.push(SourceState {
                source: FeedbackSource::from_call(call),
                responded_at: Time::ZERO,
                refused_at: None,
                accepted_share: 0.0,
                stated_limits: Default::default(),
                cross_traffic: CrossTraffic::default(),
                paused_until: Time::ZERO,
            });
            self.states.len() - 1
        });
        &mut self.states[index]
    }

    pub fn record_response(
        &mut self,
        now: Time,
        window: Duration,
        configured_limits: Amounts,
        call: &ReservationSpec,
        report: &ProviderReport,
        settings: &PoolSettings,
    ) -> Confidence {
        self.drop_unrepeated_limits(report);
        for (resource, header) in report.list_headers() {
            let limit = &mut self.provider_limits[resource as usize];
            if *limit > 0 || settings.takes_limits_from_headers() {
                *limit = header.limit.max(*limit);
            }
        }
        let state = self.get_or_insert(now, window, configured_limits, call);
        for (resource, header) in report.list_headers() {
            state.stated_limits[resource as usize].record_limit(header.limit);
        }
        let is_refused = report.is_rate_limited;
        let previous_refusal =
            state.refused_at.filter(|_| state.was_last_call_refused() && is_refused);
        let share = (f64::from(call.input_tokens) / configured_limits.get_input_limit())
            .max(1.0 / configured_limits.requests);
        state.accepted_share =
            state.get_accepted_share(now, window) + if is_refused { 0.0 } else { share };
        state.responded_at = now;
        state.refused_at =
            if is_refused { Some(now) } else { state.refused_at.filter(|time| *time < now) };
        self.compute_confidence(now, window, call, report, previous_refusal)
    }

    /// The sources other than this call's that have had a response within the last window.
    pub fn list_other_sources(
        &self,
        now: Time,
        window: Duration,
        call: &ReservationSpec,
    ) -> impl Iterator<Item = &SourceState> {
        self.states.iter().filter(move |state| {
            !state.source.matches_call(call) && now < state.responded_at + window
        })
    }

    /// The provider's limit for each resource that has one. If none is confirmed, it is the highest stated.
    pub fn list_stated_limits(&self) -> impl Iterator<Item = (Resource, u64)> {
        Resource::ALL.into_iter().filter_map(|resource| {
            let stated =
                self.states.iter().map(|state| state.stated_limits[resource as usize].limit);
            let limit = match self.provider_limits[resource as usize] {
                0 => stated.max()?,
                limit => limit,
            };
            (limit > 0).then_some((resource, limit))
        })
    }

    /// Lowers each limit to what the dominant source, or a quorum of recent sources, has stated.
    pub fn confirm_limits(&mut self, now: Time, window: Duration, settings: &PoolSettings) {
        let is_recent = |state: &&SourceState| now < state.responded_at + PEAK_WINDOWS * window;
        for index in 0..self.provider_limits.len() {
            let list_stated =
                || self.states.iter().filter(is_recent).map(|state| state.stated_limits[index]);
            // Without a configured limit, an old response may describe an earlier tier.
            let dominant = self
                .find_dominant_source(now, window)
                .filter(|state| is_recent(state) || !settings.takes_limits_from_headers());
            let (stated, has_quorum) = match dominant {
                Some(state) => (state.stated_limits[index], true),
                None => {
                    let limit = list_stated().map(|stated| stated.limit).max().unwrap_or(0);
                    let list_agreeing = || list_stated().filter(|stated| stated.limit == limit);
                    let response_count = list_agreeing()
                        .map(|stated| stated.response_count)
                        .fold(0, u32::saturating_add);
                    (StatedLimit { limit, response_count }, list_agreeing().count() > 1)
                }
            };
            let current = &mut self.provider_limits[index];
            if has_quorum
                && stated.response_count >= MIN_AGREEING_RESPONSES
                && (*current == 0 || stated.limit < *current)
            {
                *current = stated.limit;
            }
        }
    }

    pub fn compute_aggregate(
        &self,
        now: Time,
        window: Duration,
        configured_limits: Amounts,
        headroom: f64,
        settings: &PoolSettings,
    ) -> AggregateEstimate {
        // Include the dominant source twice, so that it alone meets the quorum of two in `find_second_highest`.
        let dominant = self.find_dominant_source(now, window);
        let list_votes = || self.states.iter().chain(dominant);

        let confirmed_limits = Resource::ALL
            .into_iter()
            .zip(self.provider_limits)
            .filter(|(_, limit)| *limit > 0 && settings.cross_traffic == CrossTrafficPolicy::Learn);
        let limits = configured_limits.min(Amounts::from_limits(confirmed_limits));

        let get_allowance = |state: &SourceState| {
            state.cross_traffic.compute_allowance(now, window, limits, headroom)
        };
        let cross_traffic =
            find_second_highest(list_votes().map(get_allowance), Amounts::min, Amounts::max);
        let inferred_shares =
            list_votes().map(|state| state.cross_traffic.get_inferred_share(now, window));
        let paused_until =
            find_second_highest(list_votes().map(|state| state.paused_until), Time::min, Time::max);
        let quarantined_sources = self.states.iter().filter_map(|state| {
            let allowance = get_allowance(state);
            let has_more_traffic =
                !allowance.fits_in(cross_traffic + limits * QUARANTINE_THRESHOLD);
            (has_more_traffic || now.max(paused_until) < state.paused_until).then(|| {
                QuarantinedSource {
                    source: state.source.clone(),
                    paused_until: state.paused_until,
                    cross_traffic: if has_more_traffic { allowance } else { cross_traffic },
                }
            })
        });
        AggregateEstimate {
            limits,
            cross_traffic,
            inferred_share: find_second_highest(inferred_shares, f64::min, f64::max),
            paused_until,
            quarantined_sources: quarantined_sources.collect(),
        }
    }

    /// `previous_refusal` is the time of the source's previous response, if both that and this are 429s.
    fn compute_confidence(
        &self,
        now: Time,
        window: Duration,
        call: &ReservationSpec,
        report: &ProviderReport,
        previous_refusal: Option<Time>,
    ) -> Confidence {
        if self
            .find_dominant_source(now, window)
            .is_some_and(|state| state.source.matches_call(call))
        {
            return Confidence::Confirmed;
        }
        let list_others = || self.list_other_sources(now, window, call);
        let has_lower_limit = report.list_headers().any(|(resource, header)| {
            let stated = list_others().map(|other| other.stated_limits[resource as usize].limit);
            resource != Resource::Requests
                && Some(header.limit) < stated.filter(|limit| *limit > 0).min()
        });
        let was_other_accepted_since = |time| {
            list_others().any(|other| !other.was_last_call_refused() && other.responded_at > time)
        };
        let is_other_recently_refused = |other: &SourceState| {
            !other.source.matches_call(call)
                && other.refused_at.is_some_and(|time| now < time + PEAK_WINDOWS * window)
        };
        if has_lower_limit || previous_refusal.is_some_and(was_other_accepted_since) {
            Confidence::Outlier
        } else if self.states.iter().any(is_other_recently_refused) {
            Confidence::Confirmed
        } else {
            Confidence::Unconfirmed
        }
    }

    /// A limit that one source alone states may be another account's, so it does not override the config for
    /// other sources. Returns whether any was dropped.
    fn drop_unconfirmed_limits(&mut self) -> bool {
        let previous_limits = self.provider_limits;
        for (index, limit) in self.provider_limits.iter_mut().enumerate() {
            let agreeing =
                self.states.iter().filter(|state| state.stated_limits[index].limit == *limit);
            if *limit > 0 && agreeing.count() < 2 {
                *limit = 0;
            }
        }
        self.provider_limits != previous_limits
    }

    /// Drops each limit that a single response has stated, if `report` states only other limits.
    fn drop_unrepeated_limits(&mut self, report: &ProviderReport) {
        if !report.has_headers() {
            return;
        }
        let is_omitted =
            |resource: &Resource| report.list_headers().all(|(stated, _)| stated != *resource);
        for index in Resource::ALL.into_iter().filter(is_omitted).map(|resource| resource as usize)
        {
            let response_counts =
                self.states.iter().map(|state| state.stated_limits[index].response_count);
            if response_counts.fold(0, u32::saturating_add) == 1 {
                self.provider_limits[index] = 0;
                for state in &mut self.states {
                    state.stated_limits[index] = StatedLimit::default();
                }
            }
        }
    }

    fn find_dominant_source(&self, now: Time, window: Duration) -> Option<&SourceState> {
        if let Some(requester) = self.get_sole_requester(now, window) {
            return self.states.iter().find(|state| state.source == *requester);
        }
        let get_share = |state: &&SourceState| state.get_accepted_share(now, window);
        let largest =
            self.states.iter().max_by(|left, right| get_share(left).total_cmp(&get_share(right)));
        largest.filter(|state| get_share(state) >= MIN_DOMINANT_SHARE)
    }

    fn get_sole_requester(&self, now: Time, window: Duration) -> Option<&FeedbackSource> {
        self.last_requester
            .as_ref()
            .filter(|_| self.other_requested_at.is_none_or(|time| now >= time + window))
    }
}

/// Returns the default if there are fewer than two `values`.
fn find_second_highest<T: Copy + Default>(
    values: impl Iterator<Item = T>,
    min: fn(T, T) -> T,
    max: fn(T, T) -> T,
) -> T {
    let [_, second] = values.fold([T::default(); 2], |[first, second], value| {
        [max(first, value), max(second, min(first, value))]
    });
    second
}

#[cfg(test)]
mod tests;
