//! One careless caller, or one key of another account, does not shut the pool for the others.

use quotapool_proto::{CommitRequest, DenialReason, Priority, ReserveRequest};
use tonic::Code;

use crate::harness::*;

fn production() -> ReserveRequest {
    let request = ask(50_000).by("checkout").waiting(600);
    ReserveRequest { priority: Priority::High.into(), key_fingerprint: "team".into(), ..request }
}

fn laptop(key: &str) -> ReserveRequest {
    let request = ask(200).by("laptop").waiting(600);
    ReserveRequest { priority: Priority::Low.into(), key_fingerprint: key.into(), ..request }
}

/// Makes a call that the provider answers in this way. Returns how long it waited.
fn call(rig: &mut Rig, request: ReserveRequest, status: u32, headers: &[(&str, &str)]) -> f64 {
    let (asked_at, input) = (rig.now(), request.input_tokens);
    let id = rig.grant(request);
    let usage = used(&id, input, 10).usage.filter(|_| status == 200);
    rig.commit(CommitRequest { usage, ..answered(&id, status, headers) }).charged();
    (rig.now() - asked_at).as_secs_f64()
}

fn counts<'a>(limit: &'a str, remaining: &'a str) -> [(&'a str, &'a str); 2] {
    [("x-ratelimit-limit-tokens", limit), ("x-ratelimit-remaining-tokens", remaining)]
}

/// The longest wait of production, at the other coordinator, over so many calls a second apart.
fn longest_wait(rig: &mut Rig, calls: u32) -> f64 {
    let waits = (0..calls).map(|_| {
        let waited = call(rig.at(1), production(), 200, &counts("4000000", "4000000"));
        rig.at(0).advance(1);
        waited
    });
    waits.fold(0.0, f64::max)
}

on_both_stores! {
    fn a_personal_keys_429_holds_up_the_others_for_a_second_and_then_only_itself(store) {
        let mut rig = Rig::new(store, "");
        call(&mut rig, laptop("personal"), 429, &[("retry-after", "10")]);
        assert_eq!(longest_wait(&mut rig, 3), 1.0);
        let denial = rig.reserve(laptop("personal").waiting(1)).denied();
        assert_eq!((denial.reason(), retry_after(denial)), (DenialReason::ProviderPause, 6.0));
        assert_eq!(call(&mut rig, laptop("team"), 200, &[]), 0.0, "it is the key that is held");
        assert_eq!(call(&mut rig, laptop("personal"), 429, &[("retry-after", "60")]), 6.0);
        assert_eq!(longest_wait(&mut rig, 10), 0.0);
    }

    fn without_fingerprints_a_429_amid_another_callers_successes_binds_its_own_caller(store) {
        let mut rig = Rig::new(store, "");
        let production = || ReserveRequest { key_fingerprint: String::new(), ..production() };
        call(&mut rig, production(), 200, &[]);
        call(&mut rig, laptop(""), 429, &[("retry-after", "10")]);
        assert_eq!(call(&mut rig, production(), 200, &[]), 1.0);
        assert_eq!(call(&mut rig, laptop(""), 200, &[]), 9.0);
    }

    fn a_429_without_a_fingerprint_in_a_quiet_pool_lets_a_higher_priority_probe(store) {
        let mut rig = Rig::new(store, "");
        call(&mut rig, laptop(""), 429, &[("retry-after", "100")]);
        rig.reserve(laptop("").by("neighbour").waiting(5)).denied();
        assert_eq!(longest_wait(&mut rig, 3), 1.0);
    }

    fn a_laptops_call_does_not_cast_doubt_on_the_key_that_does_the_work(store) {
        let mut rig = Rig::new(store, "");
        (0..12).for_each(|_| _ = call(&mut rig, production(), 200, &counts("3000000", "1500000")));
        call(&mut rig, laptop("personal"), 200, &counts("30000", "29000"));
        let pool = rig.pool();
        assert!(pool.token_limit == 3_000_000 && pool.outside_tokens > 800_000, "{pool:?}");
        call(&mut rig, production(), 429, &counts("3000000", "1500000"));
        assert!(rig.pool().paused_seconds > 0.0);
    }

    fn a_personal_keys_429_brings_back_no_precaution_and_stops_no_background_calls(store) {
        let mut rig = Rig::new(store, "");
        let capped = || ReserveRequest { input_tokens: 100, max_output_tokens: 200_000, ..production() };
        (0..10).for_each(|_| _ = call(&mut rig, capped(), 200, &counts("4000000", "3999000")));
        let ids = [(); 19].map(|()| rig.grant(capped()));
        rig.commit(answered(&ids[18], 200, &counts("4000000", "3997000"))).charged();
        (0..10).for_each(|_| drop(rig.grant(capped())));
        call(&mut rig, laptop("personal"), 429, &[]);
        assert!(call(&mut rig, capped(), 200, &[]) <= 1.0);
        call(&mut rig, laptop("personal").in_background(), 429, &[("retry-after", "100")]);
        assert!(call(&mut rig, production().in_background(), 200, &[]) <= 1.0);
    }

    fn a_spell_of_429s_in_a_quiet_pool_takes_nothing_from_it_afterwards(store) {
        let mut rig = Rig::new(store, "");
        (0..20).for_each(|_| _ = call(&mut rig, production(), 429, &[("retry-after", "2")]));
        assert_eq!(rig.pool().outside_tokens, 0);
    }

    fn a_429_to_the_teams_key_or_to_two_keys_pauses_everybody(store) {
        let mut rig = Rig::new(store, "");
        longest_wait(&mut rig, 3);
        call(&mut rig, laptop("team"), 429, &[("retry-after", "10")]);
        assert_eq!(longest_wait(&mut rig, 1), 10.0);
        rig.advance(30);
        call(&mut rig, laptop("first"), 429, &[("retry-after", "10")]);
        assert_eq!(call(&mut rig, laptop("second"), 429, &[("retry-after", "10")]), 1.0);
        assert_eq!(longest_wait(&mut rig, 1), 9.0);
    }

    fn a_personal_keys_limit_is_not_the_teams_but_one_that_all_keys_state_is(store) {
        let mut rig = Rig::new(store, "");
        for key in ["personal", "another"] {
            (0..5).for_each(|_| _ = call(&mut rig, laptop(key), 200, &counts("30000", "29000")));
            assert_eq!((longest_wait(&mut rig, 5), rig.pool().token_limit), (0.0, 4_000_000));
        }
        for request in [production(), laptop("another"), production(), production()] {
            call(&mut rig, request, 200, &counts("2000000", "2000000"));
        }
        assert_eq!(rig.pool().token_limit, 2_000_000);
    }

    fn replies_that_say_nothing_remains_stop_only_a_key_that_keeps_getting_them(store) {
        let mut rig = Rig::new(store, "");
        call(&mut rig, laptop("team"), 200, &counts("4000000", "0"));
        assert_eq!(longest_wait(&mut rig, 60), 0.0);
        (0..2).for_each(|_| _ = call(&mut rig, laptop("personal"), 200, &counts("4000000", "0")));
        rig.reserve(ReserveRequest { input_tokens: 100_000, ..laptop("personal").waiting(0) }).denied();
        assert_eq!(longest_wait(&mut rig, 60), 0.0);
    }

    fn outside_traffic_that_two_keys_see_binds_a_third(store) {
        let mut rig = Rig::new(store, "");
        for key in ["first", "second", "first"] {
            call(&mut rig, laptop(key), 200, &counts("4000000", "800000"));
        }
        rig.advance(1);
        rig.at(1).reserve(ask(1_000_000)).denied();
    }

    fn usage_that_no_call_could_have_had_is_an_error_and_the_reservation_stays(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(laptop(""));
        let message = rig.commit(used(&id, 1_000_000_000, 0)).failed(Code::InvalidArgument);
        assert!(message.contains("the maximum is 16777216"), "{message}");
        assert_eq!((rig.usage(), longest_wait(&mut rig, 3)), ((1, 200), 0.0));
        assert_eq!(rig.commit(used(&id, 100, 7)).charged(), 107);
    }

    fn calls_that_hang_or_that_nobody_follows_hold_the_pool_for_two_windows_at_most(store) {
        let mut rig = Rig::new(store, "[teams.default]\nlease = '1h'");
        for (background, longest) in [(true, 120.0), (false, 61.0)] {
            let word = ReserveRequest { input_tokens: 1, max_output_tokens: 32_768, background, ..laptop("team") };
            (0..121).for_each(|_| drop(rig.grant(word.clone())));
            let waited = longest_wait(&mut rig, 1);
            assert!(waited <= longest + 0.25, "{waited}");
            assert_eq!(longest_wait(&mut rig, 600), 0.0);
            rig.advance(240);
        }
    }
}
