//! A team's status, from this coordinator's replica and its copy of the queue.

use std::cmp::Reverse;

use quotapool_admission::{
    AdmissionController, CachedInput, CompletionAccounting, HypothesisReport, OutputCap,
    PoolReport, QueueReport, Resource, UNLIMITED,
};
use quotapool_config::{OnOutage, TeamConfig};
use quotapool_proto::{
    CallerStatus, DenialReason, GetStatusResponse, LimitStatus, PoolStatus, QueueStatus,
    StoreState, TeamStatus, ThrottleStatus,
};

use crate::{membership::Participant, processor::to_denial_reason, reservation::priority_number};

const MAX_LISTED_CALLERS: usize = 100;

/// Which teams to report the pools of.
#[derive(Clone, Copy, Debug)]
pub enum StatusScope {
    All,
    /// Those that this coordinator leads, and so exports the metrics of.
    Led,
}

pub(super) fn build_team_status(
    config: &TeamConfig,
    admission: &mut AdmissionController,
    participant: &Participant,
    store: StoreState,
    scope: StatusScope,
) -> GetStatusResponse {
    let (background_limit, background_used) = admission.get_background_usage();
    let in_force = admission
        .get_throttles()
        .iter()
        .filter(|(_, throttle)| admission.get_now() < throttle.until);
    let throttles = in_force.map(|(caller, throttle)| ThrottleStatus {
        caller: caller.to_string(),
        share: throttle.share,
        remaining_seconds: (throttle.until - admission.get_now()).as_secs_f64(),
    });
    let team = TeamStatus {
        team: config.name.to_string(),
        store: store.into(),
        coordinators: participant.get_membership().members.len().max(1) as u32,
        silent_coordinators: participant.get_membership().list_failed().count() as u32,
        settings_differ: participant.has_mixed_settings(),
        background_limit: background_limit as u64,
        background_used: background_used.ceil() as u64,
        leads: participant.is_leader() && store != StoreState::Outage,
        refuses_calls: store == StoreState::Outage && config.on_outage == OnOutage::Refuse,
        throttles: throttles.collect(),
        incidents: Vec::new(),
    };
    let has_pools = match scope {
        StatusScope::All => true,
        StatusScope::Led => team.leads,
    };
    let window_seconds = admission.get_settings().window.as_secs_f64();
    let models = Vec::from_iter(admission.list_models().filter(|_| has_pools).cloned());
    let pools = models.iter().filter_map(|model| {
        let (_, settings) = config.find_pool(model)?;
        let mut pool = build_pool_status(admission.build_report(model)?, admission);
        pool.learned.extend(settings.assumes_limits_of.map(|predecessor| {
            format!(
                "Meta has published no limits for this model; those of {predecessor} are assumed."
            )
        }));
        Some(PoolStatus {
            team: team.team.clone(),
            model: model.to_string(),
            window_seconds,
            ..pool
        })
    });
    GetStatusResponse { pools: pools.collect(), teams: vec![team] }
}

fn build_pool_status(report: PoolReport, admission: &mut AdmissionController) -> PoolStatus {
    let round_up = |amount: f64| amount.ceil() as u64;
    let mut listed = Vec::from_iter(&report.callers);
    listed
        .sort_by_key(|(_, caller)| Reverse((round_up(caller.used.tokens), caller.count_waiters())));
    let mut smaller = listed.split_off(listed.len().min(MAX_LISTED_CALLERS));
    smaller.sort_by_key(|(_, caller)| Reverse(caller.count_waiters()));
    listed.extend(
        smaller
            .into_iter()
            .filter(|(_, caller)| caller.count_waiters() > 0)
            .take(MAX_LISTED_CALLERS),
    );
    let callers = Vec::from_iter(listed.into_iter().map(|(caller, report)| CallerStatus {
        caller: caller.to_string(),
        tokens_used: round_up(report.used.tokens),
        requests_used: round_up(report.used.requests),
        in_flight: round_up(report.in_flight),
        waiters: report.count_waiters(),
        queue: report.queues.iter().map(build_queue_status).collect(),
        waiting_because:
            report.next_call.as_ref().map(|call| admission.explain_wait(call)).unwrap_or_default(),
    }));
    let (totals, has_token_limit) = (report.totals, report.limits.tokens < UNLIMITED);
    let further_limits = report.additional_limits.iter().map(|limit| LimitStatus {
        measure: limit.resource.as_str().into(),
        period_seconds: limit.period.as_secs_f64(),
        limit: round_up(limit.limit),
        used: round_up(limit.used),
    });
    PoolStatus {
        further_limits: further_limits.collect(),
        request_limit: if report.limits.requests < UNLIMITED {
            round_up(report.limits.requests)
        } else {
            0
        },
        token_limit: if has_token_limit { round_up(report.limits.tokens) } else { 0 },
        requests_used: round_up(report.requests_used),
        tokens_used: round_up(report.tokens_used),
        tokens_held: round_up(report.tokens_held),
        tokens_protected: if has_token_limit { round_up(report.tokens_protected) } else { 0 },
        outside_tokens: round_up(report.cross_traffic.tokens),
        outside_requests: round_up(report.cross_traffic.requests),
        in_flight: round_up(report.in_flight),
        queue: report.queues.iter().map(build_queue_status).collect(),
        waiting_because: report.wait_explanation.clone(),
        waiting_for: report.wait_reason.map_or(DenialReason::Unspecified, to_denial_reason).into(),
        paused_seconds: report.remaining_pause.as_secs_f64(),
        callers,
        learned: describe_estimates(&report),
        shadow: report.settings.is_shadow,
        grants_total: totals.grants,
        waits_total: totals.waits,
        wait_seconds_total: totals.wait_time.as_secs_f64(),
        provider_refusals_total: totals.provider_refusals,
        provider_overloads_total: totals.provider_overloads,
        pauses_total: totals.pauses,
        expiries_total: totals.expiries,
        unmeasured_total: totals.unmeasured,
        tokens_total: totals.settled_tokens,
        ignored_headers_total: totals.ignored_headers,
        ..PoolStatus::default()
    }
}

fn build_queue_status(queue: &QueueReport) -> QueueStatus {
    QueueStatus {
        priority: priority_number(queue.priority),
        waiters: queue.waiter_count,
        tokens: queue.tokens,
        oldest_wait_seconds: queue.oldest_wait.as_secs_f64(),
    }
}

fn describe_estimates(report: &PoolReport) -> Vec<String> {
    let cap = match (report.settings.output_cap, report.output_cap) {
        (OutputCap::Held, _) => "Output caps are held while calls run, as configured.".into(),
        (OutputCap::Kept, _) => {
            "Output caps stay charged for the whole window, as configured.".into()
        }
        (OutputCap::Minimum, _) => {
            "A call is charged at least its output cap, as configured.".into()
        }
        (OutputCap::Ignored, _) => "Output caps are not held, as configured.".into(),
        (_, HypothesisReport { allowance: ..UNLIMITED, .. }) if report.settings.get_nonrefundable_cap().is_some() => {
            "Output caps are charged with no refund, until replies show that the provider ignores them.".into()
        }
        (_, HypothesisReport { allowance: 0.0, cooldown_requests: 0 }) => {
            "Output caps are held: nothing has yet shown that the provider ignores them.".into()
        }
        (_, HypothesisReport { allowance: 0.0, cooldown_requests }) => format!(
            "Output caps are held: the provider seems to charge them. That is tried again after {cooldown_requests} more calls."
        ),
        (_, HypothesisReport { allowance: UNLIMITED.., .. }) => format!(
            "The provider does not charge output caps; a call is expected to write {} tokens.",
            report.mean_output.ceil()
        ),
        (_, HypothesisReport { allowance, .. }) => format!(
            "The provider does not charge output caps, as far as has been tried; only those beyond {allowance} tokens in all are held."
        ),
    };
    let completion = match (report.settings.completion_accounting, report.completion) {
        (CompletionAccounting::Counted, _) => {
            "Tokens also count from when calls finish, as configured.".into()
        }
        (CompletionAccounting::Ignored, _) => {
            "Tokens count only from when calls start, as configured.".into()
        }
        (_, HypothesisReport { allowance: 0.0, .. }) => {
            "Tokens also count from when calls finish, since the provider may count them then."
                .into()
        }
        (_, HypothesisReport { allowance: UNLIMITED.., .. }) => {
            "The provider does not count calls as they finish.".into()
        }
        (_, HypothesisReport { allowance, .. }) => format!(
            "The provider does not count calls as they finish, as far as has been tried; that sum may pass the limit by {allowance} tokens."
        ),
    };
    let mut learned =
        if report.limits.tokens < UNLIMITED { vec![cap, completion] } else { Vec::new() };
    if report.limits.get_input_limit() < UNLIMITED || report.is_in_slow_start {
        learned.push(describe_cached_input(report));
    }
    if report.is_in_slow_start {
        learned.push("No headers have stated the limits yet, so only a few calls run at once, and more as they succeed.".into());
    } else if report.settings.takes_limits_from_headers() {
        learned.push("The limits are those that the provider's headers state.".into());
    }
    for resource in Resource::ALL {
        let unit = resource.as_str().replace('_', " ");
        let [cross_traffic, limit, configured] =
            [report.cross_traffic, report.limits, report.configured_limits]
                .map(|amounts| amounts.get(resource));
        if cross_traffic > 0.0 {
            learned.push(format!(
                "The pool leaves {cross_traffic} {unit} a window to traffic from outside quotapool."
            ));
        }
        if limit < configured && configured == UNLIMITED {
            learned.push(format!("The provider limits {unit} too, to {limit}."));
        } else if limit < configured {
            learned
                .push(format!("The provider's limit is {limit} {unit}, below the configured one."));
        }
    }
    if report.send_delay_margin > 0.0 {
        learned.push(format!("Some calls reach the provider long after their grants, so {:.1}% of the limit is kept free.", 100.0 * report.send_delay_margin));
    }
    if report.quarantined_count > 0 {
        learned.push(format!(
            "Keys or callers that are quarantined, since no other confirms their responses: {}.",
            report.quarantined_count
        ));
    }
    learned
}

fn describe_cached_input(report: &PoolReport) -> String {
    match (report.settings.cached_input, report.cached_input) {
        (CachedInput::Counted, _) => {
            "Input that is read from the cache counts, as configured.".into()
        }
        (CachedInput::Free, _) => {
            "Input that is read from the cache is not counted, as configured.".into()
        }
        (_, HypothesisReport { allowance: UNLIMITED.., .. }) => {
            "Input that is read from the cache is not counted.".into()
        }
        (_, HypothesisReport { allowance: 0.0, .. }) => {
            "Input that is read from the cache counts, until replies show that it is free.".into()
        }
        (_, HypothesisReport { allowance, .. }) => format!(
            "Input that is read from the cache is not counted, as far as has been tried: {allowance} tokens a window."
        ),
    }
}
