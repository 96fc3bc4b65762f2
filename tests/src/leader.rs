//! One coordinator leads a team, and the others neither depend on it nor lose by its going.

use quotapool_proto::{Priority, ReserveRequest};
use quotapool_sim::cluster::EmbeddedBackend;

use crate::harness::*;

/// The first coordinator leads, and is a millisecond from the store as the second is.
fn distant_rig(config: &str) -> Rig {
    let mut rig = Rig::new(
        Store::Embedded(EmbeddedBackend { round_trip: secs(0.001), ..EmbeddedBackend::default() }),
        config,
    );
    rig.advance(0.5);
    assert!(rig.cluster.team(0).is_leader() && !rig.cluster.team(1).is_leader());
    rig
}

fn saturate_follower(rig: &mut Rig, waiters: usize, request: ReserveRequest) -> Load {
    let mut load = Load::default();
    (0..waiters)
        .for_each(|_| load.ask(rig, 1, ReserveRequest { max_wait: None, ..request.clone() }));
    load
}

#[test]
fn a_call_with_room_and_its_commit_each_take_one_round_trip_from_any_coordinator() {
    let mut rig = distant_rig("");
    for coordinator in [0, 1, 1, 0] {
        let began = rig.now();
        let id = rig.at(coordinator).grant(ask(3000).waiting(600));
        rig.commit(used(&id, 2900, 10)).charged();
        assert_eq!(rig.now() - began, secs(0.002));
    }
}

#[test]
fn a_dead_or_frozen_leader_delays_waiters_by_under_three_seconds_and_calls_with_room_not_at_all() {
    for is_killed in [true, false] {
        let config = format!("[teams.default.models.'{WONDER}']\nprotected_share = 0.01");
        let mut rig = distant_rig(&config);
        let mut load = saturate_follower(&mut rig, 20, ask(20_000));
        load.run(&mut rig, 70);
        if is_killed {
            rig.cluster.kill(0)
        } else {
            rig.cluster.pause(0, secs(80))
        }
        for _ in 0..100 {
            let production = ReserveRequest { priority: Priority::High.into(), ..ask(200) };
            let began = rig.now();
            let calls =
                [production, ask(200).on(SPARK)].map(|call| rig.at(1).begin(call.waiting(600)));
            load.run(&mut rig, 0.2);
            // Each may find a call in flight, and may be sent again as the registry changes.
            assert!(calls.iter().all(|call| rig.granted_at(*call) - began <= secs(0.004)));
        }
        let times =
            Vec::from_iter(load.grants.iter().map(|(at, ..)| *at).filter(|at| *at > secs(65)));
        let longest_gap = times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap();
        assert!(longest_gap < secs(3) && times[times.len() - 1] > secs(89), "{longest_gap:?}");
        assert!(rig.cluster.team(1).is_leader());
    }
}

#[test]
fn a_pool_of_thirty_thousand_requests_is_filled_with_all_its_waiters_on_a_follower() {
    let mut rig =
        distant_rig(&format!("[teams.default]\nwindow = '10s'\nmodels.'{WONDER}'.requests = 5000"));
    let mut load = saturate_follower(&mut rig, 200, ask(200));
    load.run(&mut rig, 30);
    let used = load.tokens("", 10) / 200.0 / 10_250.0;
    assert!(used > 0.95, "{used}");
}

#[test]
fn a_dead_coordinators_waiters_deny_no_live_call_and_keep_no_grant_that_it_never_read() {
    for dead in [0, 1] {
        let mut rig = rig("");
        let held = [(); 4].map(|()| rig.grant(ask(990_000)));
        for _ in 0..5000 {
            rig.at(dead).begin(ReserveRequest { max_wait: None, ..ask(100_000) });
        }
        rig.advance(1);
        rig.cluster.kill(dead);
        rig.advance(0.01);
        held.iter().for_each(|id| _ = rig.at(1 - dead).cancel(id));
        rig.advance(4);
        let pool = rig.pool();
        assert_eq!((pool.waiters(), pool.in_flight), (0, 0));
        rig.grant(ask(100_000));
    }
}

#[test]
fn a_coordinator_that_starts_later_has_the_same_books_and_queue_and_can_lead() {
    let mut rig = rig("");
    let callers =
        Vec::from_iter((0..400).map(|caller| rig.grant(ask(9900).by(&caller.to_string()))));
    let waiter = rig.at(1).begin(ask(900_000).waiting(600));
    rig.advance(6);
    let late = rig.cluster.start(&rig.cluster.validator.config.clone());
    rig.advance(0.1);
    assert_eq!(rig.at(late).pool(), rig.at(0).pool());
    rig.cluster.team(0).close();
    rig.advance(0.1);
    callers.iter().for_each(|id| _ = rig.at(late).cancel(id));
    rig.advance(0.1);
    rig.granted_at(waiter);
}
