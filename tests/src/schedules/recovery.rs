//! Single faults in virtual time, each judged by exact counts.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use quotapool_admission::Name;
use quotapool_coordinator::{
    Event, ThrottleCommand,
    ledger::{Key, decode_usage},
};
use quotapool_proto::{CommitRequest, ModelUsage, Usage};
use quotapool_sim::cluster::EPOCH;
use quotapool_store::Keyspace;
use tonic::Code;

use super::store::FaultyStore;
use crate::harness::*;

const DAILY_LIMIT: &str =
    "[teams.default.models.'muse-wonder-1.0']\nlimits = [{ tokens = 5_000_000, per = '24h' }]";

fn start_rig() -> Rig<FaultyStore> {
    let mut rig = Rig::new(FaultyStore::default(), DAILY_LIMIT);
    rig.advance(1);
    rig
}

/// The calls and tokens in the usage history, and the tokens in the daily counter.
fn get_totals(rig: &mut Rig<FaultyStore>) -> (u64, u64, u64) {
    rig.advance(5);
    assert!((0..2).all(|coordinator| !rig.cluster.team(coordinator).is_degraded()));
    let (call_count, token_count) = rig.cluster.backend.sum_usage();
    (call_count, token_count, rig.pool().further_limits[0].used)
}

fn run_call(rig: &mut Rig<FaultyStore>, tokens: u64) -> String {
    let id = rig.grant(ask(tokens).waiting(600));
    rig.commit(used(&id, tokens - 100, 100)).charged();
    id
}

#[test]
fn a_coordinator_that_hangs_for_over_a_window_counts_no_commit_twice() {
    for loses_reply in [false, true] {
        let mut rig = start_rig();
        let ids = [(); 40].map(|()| rig.at(1).grant(ask(1000)));
        let commit_all = |rig: &mut Rig<FaultyStore>| {
            ids.each_ref()
                .map(|id| rig.send(|validator| validator.validate_commit(used(id, 900, 100))))
        };
        rig.cluster.backend.slow_reply = loses_reply.then_some((1, secs(2)));
        commit_all(&mut rig);
        rig.advance(if loses_reply { 0.0001 } else { 0.0 });
        rig.cluster.pause(1, rig.now() + secs(200));
        rig.cluster.backend.partitions.push((1, rig.now() + secs(203)));
        for label in commit_all(rig.at(0)) {
            assert_eq!(rig.outcome(label).charged(), 1000);
        }
        rig.advance(205);
        assert_eq!(get_totals(&mut rig), (40, 40_000, 40_000), "loses_reply: {loses_reply}");
    }
}

#[test]
fn a_commit_from_an_outage_is_charged_once_however_late_it_is_repeated() {
    let mut rig = start_rig();
    rig.cluster.backend.down_until = rig.now() + secs(10);
    let id = run_call(&mut rig, 1000);
    for delay in [20, 200] {
        rig.advance(delay);
        assert_eq!(rig.at(1).commit(used(&id, 900, 100)).charged(), 1000);
    }
    rig.cluster.pause(0, rig.now() + secs(3600));
    rig.cluster.pause(1, rig.now() + secs(3600));
    rig.advance(3610);
    rig.commit(used(&id, 900, 100)).failed(Code::NotFound);
    assert_eq!(get_totals(&mut rig), (1, 1000, 1000));
}

#[test]
fn a_healed_partition_counts_each_call_once_wherever_it_was_committed() {
    let mut rig = start_rig();
    let granted_before = rig.at(1).grant(ask(1000));
    rig.cluster.backend.partitions.push((1, rig.now() + secs(300)));
    let [committed_twice, committed_elsewhere] = [(); 2].map(|()| rig.grant(ask(1000)));
    for (coordinator, id) in [
        (1, &granted_before),
        (0, &granted_before),
        (1, &committed_twice),
        (0, &committed_twice),
        (0, &committed_elsewhere),
    ] {
        assert_eq!(rig.at(coordinator).commit(used(id, 500, 100)).charged(), 600);
    }
    rig.advance(300);
    assert_eq!(get_totals(&mut rig), (3, 1800, 1800));
}

#[test]
fn a_long_limit_is_exact_after_an_empty_restart_or_a_rollback() {
    for is_rollback in [false, true] {
        let mut rig = start_rig();
        run_call(&mut rig, 900_000);
        let earlier_data = rig.cluster.backend.store.keyspace.clone();
        run_call(&mut rig, 800_000);
        rig.advance(100);
        let cancelled = [0, 1].map(|coordinator| rig.at(coordinator).grant(ask(500_000)));
        rig.advance(1);
        rig.cluster.backend.store.keyspace =
            if is_rollback { earlier_data } else { Keyspace::default() };
        rig.cluster.backend.down_until = rig.now() + secs(200);
        for coordinator in [0, 1] {
            rig.at(coordinator).cancel(&cancelled[coordinator]).charged();
            run_call(&mut rig, 30_000);
        }
        rig.advance(200);
        assert_eq!(get_totals(&mut rig).2, 1_760_000, "is_rollback: {is_rollback}");
    }
}

#[test]
fn a_snapshot_is_added_to_what_a_new_coordinator_stored_first() {
    let mut rig = start_rig();
    run_call(&mut rig, 900_000);
    rig.advance(100);
    rig.cluster.backend.store.keyspace = Keyspace::default();
    let healed_at = rig.now() + secs(200);
    rig.cluster.backend.partitions.extend([(0, healed_at), (1, healed_at)]);
    let new = rig.cluster.start(&rig.cluster.validator.config.clone());
    run_call(rig.at(new), 70_000);
    rig.advance(200);
    assert_eq!(get_totals(&mut rig), (1, 70_000, 970_000));
}

#[test]
fn a_lost_reply_loses_none_of_its_batchs_events() {
    for has_peer in [true, false] {
        let mut rig = start_rig();
        if !has_peer {
            rig.cluster.team(1).close();
        }
        let id = rig.grant(ask(1000));
        rig.advance(0.1);
        let events = Arc::new(Mutex::new(Vec::new()));
        let sink = events.clone();
        rig.cluster.on_event = Box::new(move |event| sink.lock().unwrap().push(event));
        rig.cluster.backend.slow_reply = Some((0, secs(2)));
        rig.commit(answered(&id, 429, &[("retry-after", "20")])).charged();
        assert!(rig.pool().paused_seconds > 0.0);
        let events = events.lock().unwrap();
        assert!(
            matches!(events[..], [Event::ProviderRefusal { .. }, Event::Ended(_)]),
            "{events:?}"
        );
    }
}

#[test]
fn a_waiter_that_is_dispatched_while_its_reply_is_lost_is_granted() {
    let mut rig = Rig::new(FaultyStore::default(), "");
    rig.advance(1);
    let follower = usize::from(rig.cluster.team(0).is_leader());
    let request = ask(900_000).waiting(3000);
    let blockers = [(); 4].map(|()| rig.at(1 - follower).grant(request.clone()));
    rig.advance(15);
    rig.cluster.backend.slow_reply = Some((follower, secs(2)));
    let waiter = rig.at(follower).begin(request.clone());
    rig.advance(0.01);
    rig.at(1 - follower).begin(request);
    rig.cancel(&blockers[0]).charged();
    rig.advance(200);
    rig.granted_at(waiter);
}

#[test]
fn another_models_usage_is_counted_once_if_both_sides_of_a_partition_commit_it() {
    let mut rig = start_rig();
    let id = rig.grant(ask(1000));
    rig.advance(1);
    rig.cluster.backend.partitions.push((1, rig.now() + secs(300)));
    let usage = Some(Usage { input_tokens: 9000, output_tokens: 300, ..Usage::default() });
    let other_models = vec![ModelUsage { model: WONDER.into(), usage }];
    for coordinator in [1, 0] {
        let commit = CommitRequest { other_models: other_models.clone(), ..used(&id, 900, 100) };
        rig.at(coordinator).commit(commit).charged();
    }
    rig.advance(300);
    assert_eq!(get_totals(&mut rig), (2, 10_300, 10_300));
}

#[test]
fn a_late_commit_is_kept_although_redis_is_full() {
    let mut rig = start_rig();
    let id = rig.grant(ask(1000));
    while rig.pool().in_flight > 0 {
        rig.advance(1);
    }
    rig.cluster.backend.full_until = rig.now() + secs(200);
    run_call(&mut rig, 500);
    rig.advance(100);
    assert_eq!(rig.commit(used(&id, 6900, 100)).charged(), 7000);
    rig.advance(100);
    assert_eq!(get_totals(&mut rig), (2, 7500, 7500));
}

#[test]
fn usage_is_dated_by_the_wall_clock_and_not_by_the_ledgers() {
    let mut rig = start_rig();
    let (now, wall_time) = (rig.now(), EPOCH + Duration::from_hours(5));
    rig.cluster.team(0).set_wall_time(now, wall_time);
    run_call(&mut rig, 1000);
    let items = rig
        .cluster
        .backend
        .store
        .keyspace
        .get_list_mut(Key::Usage.format_name("default").as_bytes());
    assert_eq!(u64::from(decode_usage(&items[0])[0].second), wall_time.as_secs());
}

#[test]
fn a_cancelled_repeat_of_another_size_leaves_the_grant() {
    let mut rig = start_rig();
    rig.grant(ask(5000).id("same"));
    let repeat = rig.cluster.validator.validate_reserve(ask(7000).id("same"), None).unwrap();
    let handle = repeat.get_cancel_handle().unwrap();
    let ticket = rig.cluster.submit(0, repeat, u64::MAX);
    rig.cluster.team(0).cancel_request(handle, ticket);
    rig.outcome(u64::MAX).failed(Code::AlreadyExists);
    rig.advance(1);
    assert_eq!(rig.usage(), (1, 5000));
}

#[test]
fn throttles_and_estimates_are_deleted_a_week_after_their_last_change() {
    let mut rig = start_rig();
    run_call(&mut rig, 1000);
    let command =
        ThrottleCommand { caller: Name::new("runaway").unwrap(), share: 0.0, duration: secs(60) };
    let (now, ticket) = (rig.now(), rig.cluster.issue_ticket(u64::MAX));
    rig.cluster.team(1).set_throttle(now, command, ticket);
    let mut count_fields_after = |hours| {
        let until = rig.now() + Duration::from_hours(hours);
        (0..2).for_each(|coordinator| rig.cluster.pause(coordinator, until));
        rig.advance(hours as f64 * 3600.0 + 10.0);
        rig.cluster
            .backend
            .store
            .keyspace
            .count_fields(Key::Learned.format_name("default").as_bytes())
    };
    assert_eq!([0, 167, 2].map(&mut count_fields_after), [2, 2, 0]);
}

#[test]
fn a_recovery_that_starts_again_counts_no_offline_commit_twice() {
    for key in [Key::Registry, Key::Counters, Key::Records] {
        for delay_ms in 0..30 {
            let mut rig = start_rig();
            run_call(&mut rig, 1000);
            rig.cluster.backend.down_until = Duration::MAX;
            for number in 0..100 {
                run_call(rig.at(number % 2), 1000);
            }
            rig.cluster.backend.down_until = Duration::ZERO;
            while rig.cluster.backend.sum_usage().0 == 1 {
                rig.advance(0.001);
            }
            rig.advance(f64::from(delay_ms * delay_ms) / 4000.0);
            rig.cluster.backend.store.keyspace.remove(key.format_name("default").as_bytes());
            assert_eq!(get_totals(&mut rig), (101, 101_000, 101_000), "{key:?}, {delay_ms}");
        }
    }
}

#[test]
fn a_coordinator_that_has_yet_to_reach_redis_defers_the_commits_that_it_cannot_verify() {
    let mut rig = start_rig();
    let id = rig.grant(ask(1000));
    let mut other_team = Rig::new(FaultyStore::default(), "");
    other_team.cluster.backend =
        FaultyStore { down_until: Duration::MAX, ..FaultyStore::default() };
    let unconnected = other_team.cluster.start(&other_team.cluster.validator.config.clone());
    let unknown_id = other_team.at(unconnected).grant(ask(1000).id("unknown").waiting(10));
    rig.cluster.backend.down_until = rig.now() + secs(10);
    rig.cluster.start(&rig.cluster.validator.config.clone());
    let new = rig.cluster.start(&rig.cluster.validator.config.clone());
    for id in [&unknown_id, &id, &id] {
        assert_eq!(rig.at(new).commit(used(id, 500, 100)).charged(), 600);
    }
    assert!(rig.cluster.team(new).sum_unsaved_usage().token_count >= 600);
    rig.advance(15);
    assert_eq!(get_totals(&mut rig), (1, 600, 600));
}

#[test]
fn a_rollback_is_found_although_a_new_coordinator_has_removed_the_one_that_can_show_it() {
    let mut rig = start_rig();
    run_call(&mut rig, 900_000);
    let earlier_data = rig.cluster.backend.store.keyspace.clone();
    rig.advance(10);
    run_call(&mut rig, 800_000);
    rig.cluster.kill(1);
    rig.cluster.backend.partitions.push((0, rig.now() + secs(100)));
    rig.cluster.backend.store.keyspace = earlier_data;
    let new = rig.cluster.start(&rig.cluster.validator.config.clone());
    (0..20).for_each(|_| drop(run_call(rig.at(new), 1000)));
    rig.advance(110);
    assert_eq!(rig.pool().further_limits[0].used, 1_720_000);
}

#[test]
fn a_reserve_that_is_repeated_after_a_window_is_charged_in_the_present_one() {
    let mut rig = Rig::new(FaultyStore::default(), "[teams.default]\nlease = '5m'");
    let id = rig.grant(ask(1000).id("same"));
    rig.advance(100);
    assert_eq!(rig.usage().0, 0);
    assert_eq!(rig.grant(ask(1000).id("same")), id);
    assert_eq!(rig.usage(), (1, 1000));
}

#[test]
fn a_call_that_is_granted_on_both_sides_of_a_partition_is_counted_once() {
    let mut rig = start_rig();
    rig.cluster.backend.partitions.push((1, rig.now() + secs(300)));
    rig.at(0).grant(ask(1000).id("same"));
    let id = rig.at(1).grant(ask(1000).id("same"));
    rig.at(0).commit(used(&id, 500, 100)).charged();
    rig.advance(300);
    assert_eq!(get_totals(&mut rig), (1, 600, 600));
}

#[test]
fn a_merge_whose_reply_is_lost_just_before_redis_fills_is_applied_once() {
    for delay_ms in 0..30 {
        let mut rig = start_rig();
        rig.cluster.team(1).close();
        run_call(&mut rig, 900_000);
        rig.advance(100);
        run_call(&mut rig, 1000);
        rig.advance(40);
        rig.cluster.backend.store.keyspace = Keyspace::default();
        rig.cluster.team(0).wake();
        rig.advance(f64::from(delay_ms) / 1000.0);
        rig.cluster.backend.slow_reply = Some((0, secs(2)));
        rig.advance(0.5);
        rig.cluster.backend.full_until = rig.now() + secs(100);
        run_call(&mut rig, 1000);
        rig.advance(105);
        assert_eq!(rig.pool().further_limits[0].used, 902_000, "delay_ms: {delay_ms}");
    }
}

#[test]
fn a_deferred_commit_keeps_its_time_and_waits_for_its_record_to_be_restored() {
    let mut rig = start_rig();
    let id = rig.grant(ask(1000));
    rig.advance(1);
    let start = rig.now();
    rig.cluster.backend.store.keyspace = Keyspace::default();
    rig.cluster.backend.down_until = start + secs(100);
    rig.cluster.backend.partitions.extend([(0, start + secs(120)), (1, start + secs(120))]);
    let new = rig.cluster.start(&rig.cluster.validator.config.clone());
    assert_eq!(rig.at(new).commit(used(&id, 500, 100)).charged(), 600);
    rig.cancel(&id).failed(Code::FailedPrecondition);
    rig.advance(130);
    assert_eq!(get_totals(&mut rig), (1, 600, 600));
    assert_eq!(rig.usage(), (0, 0));
}

#[test]
fn a_lost_reply_to_a_leave_is_not_taken_for_a_rollback() {
    let mut rig = start_rig();
    rig.advance(200);
    run_call(&mut rig, 1000);
    rig.advance(1);
    for lost_index in 0..3 {
        let leaving = rig.cluster.start(&rig.cluster.validator.config.clone());
        rig.advance(2);
        rig.cluster.team(leaving).close();
        rig.advance(f64::from(lost_index) / 1000.0 - 0.0001_f64.min(lost_index.into()));
        rig.cluster.backend.slow_reply = Some((leaving, secs(2)));
        let joining = rig.cluster.start(&rig.cluster.validator.config.clone());
        for _ in 0..3000 {
            rig.advance(0.001);
            assert!(!rig.cluster.team(joining).is_degraded(), "lost_index: {lost_index}");
        }
        assert!(rig.cluster.team(leaving).is_closed());
    }
}

#[test]
fn a_rollback_that_an_idle_peer_reaches_first_loses_no_commit() {
    let mut rig = start_rig();
    let id = rig.grant(ask(1000));
    rig.cluster.team(1).wake();
    rig.advance(0);
    let earlier_data = rig.cluster.backend.store.keyspace.clone();
    rig.cluster.pause(1, rig.now() + secs(0.1));
    rig.commit(used(&id, 500, 100)).charged();
    rig.cluster.backend.store.keyspace = earlier_data;
    rig.cluster.pause(0, rig.now() + secs(1.5));
    assert_eq!(get_totals(&mut rig), (1, 600, 600));
}

#[test]
fn a_deferred_commit_is_verified_although_its_granter_died_and_redis_lost_the_secret() {
    let mut rig = start_rig();
    let start = rig.now();
    rig.cluster.backend.store.keyspace = Keyspace::default();
    rig.cluster.backend.down_until = start + secs(10);
    rig.cluster.backend.partitions.push((0, start + secs(12)));
    let id = rig.at(1).grant(ask(1000));
    rig.cluster.kill(1);
    let new = rig.cluster.start(&rig.cluster.validator.config.clone());
    assert_eq!(rig.at(new).commit(used(&id, 500, 100)).charged(), 600);
    rig.advance(30);
    assert_eq!(rig.pool().further_limits[0].used, 600);
}
