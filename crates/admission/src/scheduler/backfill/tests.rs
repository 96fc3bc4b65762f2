use crate::{
    Priority, ReservationSpec,
    testing::{TestHarness, build_call, build_call_by, build_id},
};

/// The head requires 500K and the pool has 95K. Of its usage, `early_tokens` expire 20 s before the rest.
fn build_blocked_pool(early_tokens: u32) -> TestHarness {
    let mut harness = TestHarness::new();
    harness.add_committed_call(&build_call(early_tokens));
    harness.advance(20);
    harness.add_committed_call(&build_call(900_000 - early_tokens));
    harness.enqueue_call(&build_call_by("agent", 500_000));
    harness
}

#[test]
fn a_call_passes_the_head_only_if_it_fits_in_the_slack() {
    for (early_tokens, passes) in [(700_000, true), (450_000, false)] {
        let mut harness = build_blocked_pool(early_tokens);
        let id = harness.enqueue_call(&build_call(80_000));
        assert_eq!(harness.dispatch_all(), Vec::from_iter(passes.then_some(id)));
    }
}

#[test]
fn a_small_call_is_found_behind_many_that_are_blocked() {
    let mut harness = build_blocked_pool(700_000);
    for number in 0..50 {
        harness.enqueue_call(&build_call_by(&number.to_string(), 400_000));
    }
    assert!(harness.dispatch_all().is_empty());
    let id = harness.enqueue_call(&build_call(80_000));
    assert_eq!(harness.dispatch_all(), [id]);
}

#[test]
fn no_stream_of_small_calls_delays_the_heads_start() {
    let mut harness = build_blocked_pool(450_000);
    for _ in 0..41 {
        harness.enqueue_call(&build_call(10_000));
        assert!(!harness.dispatch_all().contains(&build_id(0)));
        harness.advance(1);
    }
    assert_eq!(harness.dispatch_all()[0], build_id(0));
}

#[test]
fn a_backfill_reservation_does_not_apply_to_a_higher_priority() {
    assert_eq!(build_blocked_pool(450_000).get_max_immediate_tokens(Priority::High), 95_000);
}

#[test]
fn a_lower_priority_goes_first_once_it_has_waited_half_a_window() {
    for (wait_seconds, expected_number) in [(29, 1), (30, 0)] {
        let mut harness = TestHarness::new();
        harness.enqueue_call(&ReservationSpec { priority: Priority::Low, ..build_call(1000) });
        harness.advance(wait_seconds);
        harness.enqueue_call(&build_call(1000));
        assert_eq!(harness.dispatch_all()[0], build_id(expected_number));
    }
}
