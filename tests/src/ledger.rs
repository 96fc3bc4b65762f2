//! What each operation charges, on both stores.

use quotapool_coordinator::Outcome;
use quotapool_proto::{CommitRequest, DenialReason, ReserveRequest};
use tonic::Code;

use crate::harness::*;

const SMALL: &str = r#"
[teams.default]
background_submissions = 3
presets = false
[teams.default.models."muse-wonder-1.0"]
requests = 5
tokens = 100_000
[teams.default.models."muse-spark-1.3"]
requests = 5
"#;

on_both_stores! {
    fn the_output_cap_is_held_until_the_commit(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(ReserveRequest { input_tokens: 1000, max_output_tokens: 262_144, ..ask(100) });
        assert_eq!(rig.usage(), (1, 263_144));
        assert_eq!(rig.at(1).commit(used(&id, 1000, 2000)).charged(), 3000);
        assert_eq!(rig.usage(), (1, 3000));
    }

    fn a_call_without_a_cap_holds_the_stand_in(store) {
        let mut rig = Rig::new(store, "");
        rig.grant(ReserveRequest { input_tokens: 1000, max_output_tokens: 0, ..ask(100) });
        assert_eq!(rig.usage(), (1, 5096));
    }

    fn a_full_pool_denies_until_the_window_has_passed(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000));
        rig.commit(used(&id, 59_900, 100)).charged();
        rig.advance(20);
        let denial = rig.reserve(ask(60_000)).denied();
        assert_eq!(denial.reason(), DenialReason::Tokens);
        assert_eq!(retry_after(denial), 41.0);
        assert_eq!(rig.usage(), (1, 60_000), "denials cost nothing");
        rig.advance(40.9);
        rig.reserve(ask(60_000)).denied();
        rig.advance(0.1);
        rig.grant(ask(60_000));
    }

    fn requests_bind_in_a_pool_with_no_token_limit(store) {
        let mut rig = Rig::new(store, SMALL);
        (0..5).for_each(|_| drop(rig.grant(ask(900_000_000).on(SPARK))));
        assert_eq!(rig.reserve(ask(200).on(SPARK)).denied().reason(), DenialReason::Requests);
        rig.grant(ask(200));
    }

    fn a_long_call_counts_for_a_window_after_it_finishes(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000));
        rig.advance(25);
        rig.commit(used(&id, 59_900, 100)).charged();
        rig.advance(59);
        assert_eq!(retry_after(rig.reserve(ask(60_000)).denied()), 1.0);
        rig.advance(1);
        rig.grant(ask(60_000));
    }

    fn usage_counts_in_full_even_above_the_limit(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(1000));
        assert_eq!(rig.commit(used(&id, 150_000, 20_000)).charged(), 170_000);
        assert_eq!(rig.usage(), (1, 170_000));
        rig.reserve(ask(200)).denied();
    }

    fn a_cancel_charges_nothing(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000).in_background());
        rig.cancel(&id).charged();
        rig.at(1).cancel(&id).charged();
        assert_eq!(rig.usage(), (0, 0));
        rig.commit(used(&id, 1, 1)).failed(Code::FailedPrecondition);
        (0..3).for_each(|_| drop(rig.grant(ask(200).in_background())));
    }

    fn a_refused_call_costs_its_request_alone(store) {
        let mut rig = Rig::new(store, SMALL);
        for (status, tokens) in [(400, 0), (401, 0), (413, 10_000), (504, 10_000), (429, 0)] {
            let id = rig.grant(ask(10_000));
            assert_eq!(rig.commit(answered(&id, status, &[])).charged(), tokens, "{status}");
        }
        assert_eq!(rig.usage(), (5, 20_000));
    }

    fn a_commit_without_usage_stays_charged_then_ages_out(store) {
        let mut rig = Rig::new(store, SMALL);
        let reservation_id = rig.grant(ask(10_000));
        assert_eq!(rig.commit(CommitRequest { reservation_id, ..Default::default() }).charged(), 10_000);
        rig.advance(60);
        assert_eq!(rig.usage(), (1, 10_000));
        rig.advance(1);
        assert_eq!(rig.usage(), (0, 0));
    }

    fn a_killed_workers_room_returns_after_lease_plus_window(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000));
        rig.advance(89.9);
        let pool = rig.pool();
        assert_eq!((pool.tokens_used, pool.in_flight, pool.expiries_total), (60_000, 0, 1));
        rig.renew(&id).failed(Code::FailedPrecondition);
        rig.advance(0.1);
        assert_eq!(rig.usage(), (0, 0));
    }

    fn renewal_keeps_a_reservation_open(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(10_000));
        for turn in 0..6 {
            rig.advance(25);
            assert!(matches!(rig.at(turn % 2).renew(&id), Outcome::Renewed { lease } if lease == secs(30)));
        }
        assert_eq!((rig.pool().in_flight, rig.usage()), (1, (0, 0)));
        assert_eq!(rig.commit(used(&id, 9900, 50)).charged(), 9950);
    }

    fn a_commit_after_expiry_corrects_the_charge(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000));
        rig.advance(40);
        assert_eq!(rig.commit(used(&id, 7000, 50)).charged(), 7050);
        assert_eq!(rig.usage(), (1, 7050));
    }

    fn repeats_at_any_coordinator_get_one_answer_and_one_charge(store) {
        let mut rig = Rig::new(store, SMALL);
        let grant = rig.reserve(ask(10_000).id("a {b}")).granted();
        assert_eq!(rig.at(1).reserve(ask(10_000).id("a {b}")).granted(), grant);
        rig.reserve(ask(10_001).id("a {b}")).failed(Code::AlreadyExists);
        rig.reserve(ask(10_000).id("a {b}").on(SPARK)).failed(Code::AlreadyExists);
        assert_eq!(rig.usage(), (1, 10_000));
        let id = &grant.reservation_id;
        assert_eq!(rig.commit(used(id, 8000, 10)).charged(), 8010);
        assert_eq!(rig.at(0).commit(used(id, 8000, 10)).charged(), 8010);
        assert_eq!(rig.commit(used(id, 5, 5)).charged(), 8010, "the first settlement stands");
        rig.cancel(id).failed(Code::FailedPrecondition);
        assert_eq!(rig.usage(), (1, 8010));
    }

    fn a_repeated_reserve_whose_reservation_has_ended_says_so(store) {
        let mut rig = Rig::new(store, SMALL);
        let ids = ["committed", "cancelled", "expired"];
        let [committed, cancelled, _] = ids.map(|id| rig.grant(ask(1000).id(id)));
        rig.commit(used(&committed, 900, 1)).charged();
        rig.cancel(&cancelled).charged();
        rig.advance(31);
        for id in ids {
            assert!(rig.at(1).reserve(ask(1000).id(id)).failed(Code::FailedPrecondition).contains("has ended"));
        }
        assert_eq!(rig.usage(), (2, 1901));
    }

    fn request_ids_are_scoped_to_the_caller(store) {
        let mut rig = Rig::new(store, SMALL);
        assert_ne!(rig.grant(ask(1000).id("1").by("a")), rig.grant(ask(2000).id("1").by("b")));
        assert_eq!(rig.usage(), (2, 3000));
    }

    fn ids_are_remembered_for_a_window(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(1000));
        rig.commit(used(&id, 900, 1)).charged();
        rig.advance(60);
        assert_eq!(rig.commit(used(&id, 900, 1)).charged(), 901);
        rig.advance(2);
        rig.commit(used(&id, 900, 1)).failed(Code::NotFound);
    }

    fn a_late_refund_does_not_touch_newer_entries(store) {
        let mut rig = Rig::new(store, SMALL);
        let old = rig.grant(ask(30_000));
        for _ in 0..3 {
            rig.advance(25);
            rig.renew(&old);
        }
        rig.grant(ask(60_000));
        rig.cancel(&old).charged();
        assert_eq!(rig.usage(), (1, 60_000));
    }

    fn background_calls_charge_all_three_counters_or_none(store) {
        let mut rig = Rig::new(store, SMALL);
        rig.grant(ask(90_000).in_background());
        assert_eq!(rig.reserve(ask(90_000).in_background()).denied().reason(), DenialReason::Tokens);
        (0..2).for_each(|_| drop(rig.grant(ask(1000).on(SPARK).in_background())));
        assert_eq!(rig.reserve(ask(1000).in_background()).denied().reason(), DenialReason::Background);
        assert_eq!(rig.usage(), (1, 90_000));
        rig.grant(ask(1000));
    }

    fn a_background_call_that_nobody_follows_counts_whole_for_two_windows_and_no_more(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000).in_background());
        rig.advance(119);
        assert_eq!(rig.usage(), (0, 60_000));
        for seconds in [1, 485] {
            rig.advance(seconds);
            assert_eq!(rig.usage(), (0, 0));
        }
        assert_eq!(rig.pool().expiries_total, 1);
        rig.commit(used(&id, 59_900, 10)).charged();
        assert_eq!(rig.usage(), (0, 59_910), "its end may be when the provider counts it");
    }

    fn a_background_call_that_is_followed_counts_as_any_other(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000).in_background());
        rig.renew(&id);
        assert_eq!(rig.usage(), (1, 60_000));
        rig.advance(61);
        assert_eq!((rig.pool().in_flight, rig.usage()), (1, (0, 0)));
    }

    fn a_call_that_can_never_fit_fails_at_once_with_the_maximum(store) {
        let mut rig = Rig::new(store, SMALL);
        assert!(rig.reserve(ask(100_001).waiting(600)).failed(Code::InvalidArgument).contains("100000"));
        assert_eq!(rig.now(), secs(0));
        rig.grant(ask(100_000));
    }

    fn a_waiter_is_granted_when_the_window_moves(store) {
        let mut rig = Rig::new(store, SMALL);
        let id = rig.grant(ask(60_000));
        rig.commit(used(&id, 59_900, 100)).charged();
        rig.at(1).grant(ask(60_000).waiting(600));
        assert_eq!(rig.now(), secs(61));
    }

    fn a_kept_cap_stays_charged(store) {
        let mut rig = Rig::new(store, &SMALL.replace("tokens = 100_000", "tokens = 100_000\noutput_cap = 'kept'"));
        let id = rig.grant(ask(1000));
        assert_eq!(rig.commit(used(&id, 900, 7)).charged(), 1000);
    }
}
