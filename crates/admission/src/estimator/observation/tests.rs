use super::*;
use crate::{
    counters::SlidingWindowCounter,
    estimator::{Surcharges, UsageSamples},
    testing::{build_call, secs},
};

const LIMIT: f64 = 1e6;

/// Records a response to a call that was granted when the pool's counter had these `totals`.
fn record_response(
    state: &mut EstimatorState,
    totals: Amounts,
    count: Option<u64>,
    is_rate_limited: bool,
) {
    let mut counter = SlidingWindowCounter::default();
    counter.add_amounts(secs(60), totals);
    let sample =
        UsageSamples::default().build_sample(secs(0), secs(60), &counter, &Surcharges::default());
    let tokens = count.map(|used| RateLimitHeader { limit: LIMIT as u64, used });
    let limits = Amounts {
        requests: 1000.0,
        tokens: LIMIT,
        completed_tokens: LIMIT,
        ..Amounts::splat(UNLIMITED)
    };
    let observation = Observation {
        now: secs(10_000),
        window: secs(60),
        call: &build_call(1000),
        report: ProviderReport { is_rate_limited, tokens, ..ProviderReport::default() },
        at_grant: sample,
        current: sample,
        configured_limits: limits,
        limits,
        cross_traffic: Amounts::ZERO,
        inferred_share: 0.0,
        max_open_output: 0.0,
        forecast_output: 0.0,
        early_output: 0.0,
        begins_pause: is_rate_limited,
        is_confirmed: true,
        header_tests: None,
        is_cached_input_free: false,
    };
    state.record_observation(&observation, &PoolSettings::default());
}

fn get_cross_traffic(state: &mut EstimatorState) -> f64 {
    let limits = Amounts::splat(LIMIT);
    let source = state.sources.get_or_insert(secs(10_000), secs(60), limits, &build_call(1));
    source.cross_traffic.compute_allowance(secs(10_000), secs(60), limits, 0.0).tokens
}

#[test]
fn a_429_is_attributed_to_the_hypothesis_whose_total_is_over_the_limit() {
    let usage = Amounts::from_calls(10.0, 500_000.0, 0.0);
    for (totals, expected) in [
        (Amounts { completed_tokens: LIMIT, ..usage }, [true, false]),
        (Amounts { caps: LIMIT, ..usage }, [false, true]),
    ] {
        let mut state = EstimatorState::default();
        record_response(&mut state, totals, None, true);
        assert_eq!([state.completion.is_likely(), state.output_cap.is_likely()], expected);
        assert_eq!(get_cross_traffic(&mut state), 0.0);
    }
}

#[test]
fn a_429_that_no_hypothesis_explains_is_attributed_to_cross_traffic_and_ends_their_cooldowns() {
    let (mut state, usage) = (EstimatorState::default(), Amounts::from_calls(10.0, 700_000.0, 0.0));
    record_response(&mut state, Amounts { caps: LIMIT, ..usage }, None, true);
    record_response(&mut state, usage, None, true);
    assert!(!state.output_cap.is_likely());
    assert_eq!(get_cross_traffic(&mut state), 350_000.0);
}

#[test]
fn one_count_raises_the_cross_traffic_estimate_by_a_step_and_a_second_to_the_whole_excess() {
    let mut state = EstimatorState::default();
    let estimates = [(); 2].map(|()| {
        record_response(
            &mut state,
            Amounts::from_calls(10.0, 100_000.0, 0.0),
            Some(500_000),
            false,
        );
        get_cross_traffic(&mut state)
    });
    assert_eq!(estimates, [52_500.0, 420_000.0]);
}
