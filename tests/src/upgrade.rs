//! From the stored formats of released commits: format 1 of 97980f4, and format 2 of 0285e60.

use std::time::Duration;

use quotapool_coordinator::ledger::decode_usage;
use serde_json::Value;
use tonic::Code;

use crate::harness::*;

const FORMAT_1: &str = include_str!("../fixtures/format-1.json");
const FORMAT_2: &str = include_str!("../fixtures/format-2.json");
/// Has a throttle and three commits, of which the last two are not yet in the history's periods.
const FORMAT_2_RUNNING: &str = include_str!("../fixtures/format-2-running.json");

/// A Redis with the keys that the released binary wrote, on a clock that starts when they were read.
/// The file has them as `DUMP` gave them, with that binary's status and the ids of its grants.
fn restore_fixture(text: &str) -> (Store, Value) {
    let fixture: Value = serde_json::from_str(text).unwrap();
    let mut store = Store::redis();
    let redis = store.clocked();
    redis.epoch = Duration::from_millis(fixture["now_ms"].as_u64().unwrap());
    for (key, dump) in fixture["keys"].as_object().unwrap() {
        let dump = hex::decode(dump.as_str().unwrap()).unwrap();
        redis::cmd("RESTORE").arg(key).arg(0).arg(dump).exec(&mut redis.server.connect()).unwrap();
    }
    (store, fixture)
}

#[test]
fn format_1_charges_and_open_reservations_come_through_whole() {
    let (store, fixture) = restore_fixture(FORMAT_1);
    let mut rig = Rig::new(store, "");
    let (pool, before) = (rig.pool(), &fixture["pool"]);
    let figures = [("requests_used", pool.requests_used), ("in_flight", pool.in_flight)];
    figures.iter().for_each(|(name, figure)| assert_eq!(before[name], *figure, "{name}"));
    // That binary showed an open background call as held, where it now shows as used.
    let tokens = |name: &str| before[name].as_u64().unwrap();
    assert_eq!(tokens("tokens_used") + tokens("tokens_held"), pool.tokens_used + pool.tokens_held);
    let caller = pool.callers.iter().find(|caller| before["callers"][0]["caller"] == caller.caller);
    assert_eq!(before["callers"][0]["tokens_used"], caller.unwrap().tokens_used);

    let id = |name: &str| fixture["ids"][name].as_str().unwrap();
    assert_eq!(rig.at(1).commit(used(id("open"), 70, 7)).charged(), 77);
    assert_eq!(rig.commit(used(id("background"), 80, 8)).charged(), 88);
    assert_eq!(rig.commit(used(id("expired"), 90, 9)).charged(), 99);
    assert_eq!(
        rig.commit(used(id("committed"), 1, 1)).charged(),
        900_500,
        "the first settlement stands"
    );
    rig.commit(used(id("cancelled"), 1, 1)).failed(Code::FailedPrecondition);
    let again = rig.grant(ask(5000).id("repeated").by("checkout"));
    assert_eq!(rig.commit(used(id("repeated"), 60, 6)).charged(), 66);
    assert_eq!(rig.commit(used(&again, 1, 1)).charged(), 66, "both ids are of one reservation");
}

#[test]
fn format_2_charges_and_open_reservations_come_through_whole() {
    let (store, fixture) = restore_fixture(FORMAT_2);
    let mut rig = Rig::new(store, fixture["config"].as_str().unwrap());
    let (pool, expected) = (rig.pool(), &fixture["pool"]);
    for (name, actual) in [
        ("requests_used", pool.requests_used),
        ("in_flight", pool.in_flight),
        ("tokens_used", pool.tokens_used),
        ("tokens_held", pool.tokens_held),
        ("daily_tokens_used", pool.further_limits[0].used),
    ] {
        assert_eq!(expected[name], actual, "{name}");
    }
    for expected in expected["callers"].as_array().unwrap() {
        let caller = pool.callers.iter().find(|caller| expected["caller"] == caller.caller);
        assert_eq!(expected["tokens_used"], caller.unwrap().tokens_used);
    }
    assert_eq!(rig.pool_of("opus").request_limit, 50, "the stated limit is still known");

    let get_id = |name: &str| fixture["ids"][name].as_str().unwrap();
    for name in ["open", "background", "expired", "repeated", "open_at_openai", "cached"] {
        assert_eq!(rig.at(1).commit(used(get_id(name), 70, 7)).charged(), 77, "{name}");
    }
    assert_eq!(rig.commit(used(get_id("committed"), 1, 1)).charged(), 900_500);
    rig.commit(used(get_id("cancelled"), 1, 1)).failed(Code::FailedPrecondition);
    rig.advance(200);
    for model in [WONDER, "gpt", "opus"] {
        let pool = rig.pool_of(model);
        assert_eq!([pool.tokens_used, pool.tokens_held, pool.in_flight], [0; 3], "{model}");
    }
}

#[test]
fn format_2_throttles_long_limits_and_usage_history_come_through_whole() {
    let (mut store, fixture) = restore_fixture(FORMAT_2_RUNNING);
    let dump_history = |store: &mut Store| -> Vec<u8> {
        store.clocked().server.run("DUMP quotapool:{default}:history")
    };
    let history = dump_history(&mut store);
    let mut rig = Rig::new(store, fixture["config"].as_str().unwrap());
    rig.advance(4);

    let status = rig.get_status();
    let throttles =
        status.teams[0].throttles.iter().map(|throttle| (&*throttle.caller, throttle.share));
    assert_eq!(Vec::from_iter(throttles), [("runaway", 0.05)]);
    assert_eq!(rig.pool().further_limits[0].used, 739_320);

    assert_eq!(dump_history(&mut rig.cluster.backend), history);
    let items: Vec<Vec<u8>> =
        rig.cluster.backend.clocked().server.run("LRANGE quotapool:{default}:settled 0 -1");
    let rows = items.iter().flat_map(|item| decode_usage(item));
    let tokens = Vec::from_iter(rows.map(|row| (row.caller.to_string(), row.counts.sum_tokens())));
    assert_eq!(tokens, [("checkout".into(), 30_300), ("checkout".into(), 2020)]);
}

#[test]
fn format_2_opens_at_once_after_a_step_of_the_redis_clock() {
    const CLOCK_OFFSET_INDEX: usize = 78;
    let (mut store, fixture) = restore_fixture(FORMAT_2_RUNNING);
    let redis = store.clocked();
    let step = Duration::from_hours(24 * 30);
    redis.epoch += step;
    let mut ledger: Vec<u8> = redis.server.run("HGET quotapool:{default}:roster ledger");
    ledger[CLOCK_OFFSET_INDEX..][..8]
        .copy_from_slice(&(-1000.0 * step.as_secs_f64()).to_le_bytes());
    let command = redis::Cmd::hset("quotapool:{default}:roster", "ledger", ledger);
    command.exec(&mut redis.server.connect()).unwrap();

    let mut rig = Rig::new(store, fixture["config"].as_str().unwrap());
    assert_eq!(rig.pool().further_limits[0].used, 739_320);
    assert!(rig.now() < secs(4));
}

#[test]
fn a_migration_gives_its_registry_a_ttl_above_the_longest_period() {
    let (store, fixture) = restore_fixture(FORMAT_1);
    let mut rig = Rig::new(store, "");
    assert_eq!(fixture["pool"]["in_flight"], rig.pool().in_flight);
    let ttl_seconds: u64 =
        rig.cluster.backend.clocked().server.run("TTL quotapool:{default}:roster");
    assert!(ttl_seconds > 24 * 3600, "{ttl_seconds}");
}

#[test]
fn a_new_coordinator_waits_until_the_old_one_has_stopped_and_the_old_keys_then_go() {
    let mut rig = Rig::new(restore_fixture(FORMAT_1).0, "");
    let reserve = rig.begin(ask(1_000_000).on(SPARK));
    rig.advance(1.5);
    assert!(rig.outcomes.is_empty(), "the old coordinator called under a second before the dump");
    rig.advance(1.5);
    rig.granted_at(reserve);
    let mut keys: Vec<String> = rig.cluster.backend.clocked().server.run("KEYS quotapool:*");
    keys.sort();
    let expected = ["counters", "log", "reservation-records", "roster"];
    assert_eq!(keys, expected.map(|key| format!("quotapool:{{default}}:{key}")));
}
