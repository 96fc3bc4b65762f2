//! The fleet-wide queue, over two coordinators on real Redis.

use quotapool_proto::{DenialReason, ReserveRequest};
use tonic::Code;

use crate::harness::*;

/// Leaves 80,000 tokens free, and returns the open reservations that hold the rest.
fn fill(rig: &mut Rig) -> Vec<String> {
    (0..4).map(|_| rig.grant(ask(975_000).by("filler"))).collect()
}

fn spend(rig: &mut Rig) {
    for id in fill(rig) {
        rig.commit(used(&id, 974_900, 100)).charged();
    }
}

#[test]
fn a_million_token_call_amid_small_ones_is_granted_within_a_window_and_a_quarter() {
    for (its_caller, asks_at) in
        [("chat", 1), ("chat", 70), ("agent", 1), ("agent", 55), ("agent", 100)]
    {
        let (mut rig, mut load) = (rig(""), Load::default());
        load.add(&mut rig, 100, ask(3000).by("chat"));
        load.run(&mut rig, asks_at);
        let large = rig.at(1).begin(ask(1_000_000).by(its_caller).waiting(600));
        load.run(&mut rig, 75);
        assert!(rig.granted_at(large) <= secs(asks_at + 75), "{its_caller} from {asks_at} s");
    }
}

#[test]
fn callers_share_by_tokens_and_weight_however_many_they_queue() {
    for (many_size, few_size, weight) in
        [(10_000, 10_000, 1.0), (5000, 50_000, 1.0), (50_000, 5000, 1.0), (10_000, 10_000, 2.0)]
    {
        let config = caller("many", "default", "")
            + &caller("few", "default", &format!("weight = {weight:?}"));
        let (mut rig, mut load) = (rig(&config), Load::default());
        load.add(&mut rig, 100, ask(many_size).by("many"));
        load.add(&mut rig, 5, ask(few_size).by("few"));
        load.run(&mut rig, 180);
        let ratio = load.tokens("few", 1) / load.tokens("many", 1) / weight;
        assert!(
            (0.95..1.05).contains(&ratio),
            "{ratio} for sizes {many_size} and {few_size}, weight {weight}"
        );
    }
}

#[test]
fn saturating_grants_are_spread_over_the_window() {
    let (mut rig, mut load) = (rig(""), Load::default());
    load.add(&mut rig, 100, ask(3000));
    load.run(&mut rig, 240);
    let between = |from: u32, to: u32| {
        load.grants.iter().filter(|(at, ..)| (secs(from)..secs(to)).contains(at)).count()
    };
    let per_window = between(180, 240);
    assert!(per_window > 1280, "{per_window}");
    for from in 120..234 {
        assert!(between(from, from + 6) <= per_window / 5, "from {from} s");
    }
}

#[test]
fn max_share_caps_one_caller_and_holds_up_nobody_else() {
    let (mut rig, mut load) =
        (rig(&caller("batch", "default", "max_share = 0.25")), Load::default());
    load.add(&mut rig, 10, ask(50_000).by("batch"));
    load.run(&mut rig, 59);
    assert_eq!(load.tokens("batch", 0), 1e6);
    assert_eq!(rig.reserve(ask(50_000).by("batch")).denied().reason(), DenialReason::CallerShare);
    assert!(
        rig.reserve(ask(1_000_001).by("batch")).failed(Code::InvalidArgument).contains("1000000")
    );
    rig.grant(ask(1_000_000).by("other"));
}

#[test]
fn a_call_passes_a_blocked_head_only_if_that_does_not_delay_it() {
    let mut rig = rig("");
    for tokens in [950_000, 975_000, 975_000, 1_000_000] {
        let id = rig.grant(ask(tokens).by("filler"));
        rig.commit(used(&id, tokens - 100, 100)).charged();
        rig.advance(10);
    }
    // 80,000 are free, and the first call's leaving at 61 s makes 30,000 more than the head needs.
    let head = rig.begin(ask(1_000_000).by("agent").waiting(600));
    rig.at(1).reserve(ask(31_000).by("chat")).denied();
    let small = rig.grant(ask(29_000).by("chat"));
    rig.commit(used(&small, 28_900, 100)).charged();
    rig.reserve(ask(3000).by("chat")).denied();
    rig.outcome(head).granted();
    assert_eq!(rig.now(), secs(61));
}

#[test]
fn where_requests_bind_callers_share_them_whatever_their_calls_size() {
    let (mut rig, mut load) =
        (rig(&format!("[teams.default.models.'{WONDER}']\nrequests = 300")), Load::default());
    load.add(
        &mut rig,
        50,
        ReserveRequest { input_tokens: 10, max_output_tokens: 10, ..ask(100).by("tiny") },
    );
    load.add(&mut rig, 50, ask(3000).by("peer"));
    load.run(&mut rig, 180);
    let ratio = (load.tokens("tiny", 1) / 20.0) / (load.tokens("peer", 1) / 3000.0);
    assert!((0.95..1.05).contains(&ratio), "{ratio}");
}

#[test]
fn a_storm_of_401s_leaves_a_peer_half_of_the_requests() {
    let (mut rig, mut load) =
        (rig(&format!("[teams.default.models.'{WONDER}']\nrequests = 300")), Load::default());
    load.refused_caller = "storm".into();
    load.add(&mut rig, 100, ask(3000).by("storm"));
    load.add(&mut rig, 10, ask(3000).by("peer"));
    load.run(&mut rig, 180);
    let ratio = load.tokens("storm", 1) / load.tokens("peer", 1);
    assert!((0.95..1.05).contains(&ratio), "{ratio}");
}

#[test]
fn a_debt_ends_when_its_charge_does() {
    let (mut rig, mut load) = (rig(""), Load::default());
    load.add(&mut rig, 20, ask(30_000).by("steady"));
    load.run(&mut rig, 70);
    let [first, second, third] =
        [(); 3].map(|()| rig.begin(ask(30_000).by("greedy").waiting(3000)));
    while !rig.outcomes.contains_key(&first) {
        load.run(&mut rig, 0.1);
    }
    let id = rig.outcome(first).granted().reservation_id;
    rig.commit(used(&id, 16_000_000, 0)).charged();
    load.run(&mut rig, 130);
    assert!(rig.granted_at(second) <= rig.granted_at(third));
}

#[test]
fn turning_shadow_on_lets_those_already_waiting_go() {
    let mut rig = rig("");
    spend(&mut rig);
    let waiters = [0, 1].map(|coordinator| rig.at(coordinator).begin(ask(500_000).waiting(600)));
    rig.advance(1);
    let shadow = format!("[teams.default.models.'{WONDER}']\nshadow = true");
    let team = quotapool_config::Config::parse(&shadow, "").unwrap().teams["default"].clone();
    (0..2).for_each(|coordinator| rig.cluster.team(coordinator).reconfigure(team.clone()));
    rig.advance(0.1);
    assert_eq!(waiters.map(|waiter| rig.granted_at(waiter)), [secs(1); 2]);
}

#[test]
fn many_callers_at_the_background_cap_hide_no_other_caller() {
    let (mut rig, mut load) = (rig("[teams.default]\nbackground_submissions = 1"), Load::default());
    for agent in 0..100 {
        load.add(&mut rig, 1, ask(200).in_background().by(&format!("agent {agent}")));
    }
    load.add(&mut rig, 10, ask(50_000).by("chat"));
    load.run(&mut rig, 40);
    assert!(load.tokens("chat", 0) > 2.5e6, "{}", load.tokens("chat", 0));
}

#[test]
fn a_capped_callers_small_calls_do_not_starve_its_large_one() {
    let mut rig = rig(&caller("capped", "default", "max_share = 0.1"));
    let mut large = None;
    for second in 0..200 {
        if second == 60 {
            large = Some(rig.begin(ask(200_000).by("capped").in_background().waiting(600)));
        }
        rig.begin(ask(6000).by("capped").waiting(600));
        rig.advance(1);
    }
    rig.granted_at(large.unwrap());
}

#[test]
fn waiters_on_two_coordinators_are_granted_in_order() {
    let mut rig = rig("");
    spend(&mut rig);
    let labels: Vec<_> = (0..100)
        .map(|turn| {
            let label = rig.at(turn % 2).begin(ask(100_000).waiting(600));
            rig.advance(0.01);
            label
        })
        .collect();
    rig.advance(300);
    let times: Vec<_> = labels.iter().map(|label| rig.granted_at(*label)).collect();
    assert!(times.is_sorted(), "{times:?}");
}

#[test]
fn a_refund_wakes_a_waiter_on_another_coordinator_at_once() {
    let mut rig = rig("");
    let held = fill(&mut rig);
    let waiter = rig.at(1).begin(ask(900_000).waiting(5));
    rig.advance(1.1);
    rig.at(0).cancel(&held[0]).charged();
    rig.outcome(waiter).granted();
    assert_eq!(rig.now().as_millis(), 1100);
}

#[test]
fn a_wait_is_denied_early_only_when_it_plainly_cannot_be_met() {
    let mut rig = rig("");
    let held = fill(&mut rig);
    assert_eq!(retry_after(rig.reserve(ask(900_000).waiting(5)).denied()), 56.0);
    assert_eq!(rig.now(), secs(5), "a refund might have come");
    for id in held {
        rig.commit(used(&id, 974_900, 100)).charged();
    }
    assert_eq!(retry_after(rig.reserve(ask(900_000).waiting(5)).denied()), 60.0);
    assert_eq!((rig.now(), rig.pool().waiters()), (secs(5), 0));
}

#[test]
fn retry_after_counts_those_ahead() {
    let mut rig = rig("[teams.default]\nlease = '1h'");
    spend(&mut rig);
    for _ in 0..25 {
        rig.begin(ask(300_000).waiting(600));
    }
    let predicted = retry_after(rig.reserve(ask(300_000)).denied());
    rig.grant(ask(300_000).waiting(600));
    let waited = rig.now().as_secs_f64();
    assert!((0.9..1.1).contains(&(predicted / waited)), "{predicted} s against {waited} s");
}

#[test]
fn killing_the_coordinator_of_the_head_delays_the_others_by_seconds() {
    let mut rig = rig("");
    spend(&mut rig);
    rig.advance(10);
    for _ in 0..500 {
        rig.at(0).begin(ask(500_000).by("a").waiting(9000));
    }
    rig.advance(1);
    let behind = rig.at(1).begin(ask(500_000).by("a").waiting(9000));
    rig.advance(49.5);
    rig.cluster.kill(0);
    rig.outcome(behind).granted();
    assert!(rig.now() < secs(64), "{:?}", rig.now());
    assert_eq!((rig.pool().in_flight, rig.pool().waiters()), (1, 0));
}

#[test]
fn one_request_id_waiting_at_two_coordinators_is_one_reservation() {
    let mut rig = rig("");
    spend(&mut rig);
    let labels = [0, 1, 0]
        .map(|coordinator| rig.at(coordinator).begin(ask(500_000).id("same").waiting(600)));
    rig.at(1).reserve(ask(500_000).id("same").waiting(1)).denied();
    assert_eq!(rig.pool().waiters(), 1);
    let [first, second, third] = labels.map(|label| rig.outcome(label).granted());
    assert!(first == second && second == third);
    assert_eq!(rig.usage(), (1, 500_000));
}

#[test]
fn a_grant_that_nobody_received_is_returned() {
    let mut rig = rig("");
    let request = rig.cluster.validator.validate_reserve(ask(500_000), None).unwrap();
    let handle = request.get_cancel_handle().unwrap();
    let ticket = rig.cluster.submit(0, request, 0);
    rig.advance(0.01);
    assert_eq!(rig.usage(), (1, 500_000));
    rig.cluster.team(0).cancel_request(handle, ticket);
    assert_eq!(rig.usage(), (0, 0));
}

#[test]
fn a_fallback_is_granted_only_when_asked_for_and_needed() {
    let mut rig = rig("");
    let or_spark = |request| ReserveRequest { fallback_models: vec![SPARK.into()], ..request };
    assert_eq!(rig.reserve(or_spark(ask(200))).granted().model, WONDER);
    fill(&mut rig);
    rig.reserve(ask(900_000)).denied();
    let grant = rig.reserve(or_spark(ask(900_000).id("a").waiting(10))).granted();
    assert_eq!((grant.model.as_str(), rig.now()), (SPARK, secs(0)));
    assert_eq!(rig.at(1).reserve(or_spark(ask(900_000).id("a").waiting(10))).granted(), grant);
    assert_eq!(rig.reserve(or_spark(ask(900_000).waiting(200))).granted().model, WONDER);
}

#[test]
fn the_queue_is_bounded_per_caller_and_overall() {
    let mut rig = rig("");
    spend(&mut rig);
    let endless = |caller| ReserveRequest { max_wait: None, ..ask(100_000).by(caller) };
    for (caller, count) in [("a", 20_000), ("b", 20_000), ("c", 10_000)] {
        for _ in 0..count {
            rig.begin(endless(caller));
        }
        assert_eq!(rig.reserve(endless(caller)).denied().reason(), DenialReason::QueueFull);
    }
    assert_eq!(rig.pool().waiters(), 50_000);
}

#[test]
fn redis_works_about_as_much_for_ten_thousand_waiters_as_for_a_hundred() {
    let [few, many] = [100, 10_000].map(|count| {
        let (mut rig, mut load) = (rig(""), Load::default());
        load.add(&mut rig, count, ask(30_000));
        load.run(&mut rig, 90);
        let commands = |rig: &Rig| {
            let Store::Redis(store) = &rig.cluster.backend else { unreachable!() };
            let stats: redis::InfoDict = store.server.run("INFO stats");
            stats.get::<f64>("total_commands_processed").unwrap()
        };
        let before = commands(&rig);
        load.run(&mut rig, 60);
        commands(&rig) - before
    });
    assert!(many < 1.2 * few, "{many} commands against {few}");
}

/// The table in docs/concepts.md.
#[test]
fn the_manuals_worked_example_holds() {
    for (settings, last_grant_at) in [("", 80), ("finish_ledger = 'ignored'", 61)] {
        let mut rig = rig(&format!("[teams.default.models.'{WONDER}']\n{settings}"));
        let taken = |rig: &mut Rig<_>| rig.pool().tokens_used + rig.pool().tokens_held;
        let (began, agents) = (rig.now(), [(); 4].map(|()| rig.grant(sized(900_000, 20_000))));
        assert_eq!(taken(&mut rig), 3_680_000);
        rig.advance(5);
        let fifth = rig.begin(sized(900_000, 20_000).waiting(200));
        rig.advance(5);
        let service = rig.grant(sized(3000, 20_000).by("service").waiting(1));
        assert_eq!(taken(&mut rig), 3_703_000);
        rig.advance(2);
        rig.commit(used(&service, 3000, 500)).charged();
        assert_eq!(taken(&mut rig), 3_683_500);
        rig.advance(8);
        agents.iter().for_each(|id| _ = rig.commit(used(id, 900_000, 2000)).charged());
        assert_eq!(taken(&mut rig), 3_611_500);
        rig.advance(70);
        assert_eq!((rig.granted_at(fifth) - began).as_secs(), last_grant_at);
    }
}
