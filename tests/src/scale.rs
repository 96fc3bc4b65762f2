//! Many coordinators, callers or waiters, with Redis some way off, in virtual time.

use std::time::Duration;

use quotapool_coordinator::ledger::{ScriptCall, StoreError};
use quotapool_proto::{Priority, ReserveRequest};
use quotapool_sim::cluster::{Backend, EmbeddedBackend, Exchange};

use crate::harness::*;

fn start_distant_rig(round_trip: f64, config: &str) -> Rig {
    let mut rig = Rig::new(
        Store::Embedded(EmbeddedBackend {
            round_trip: secs(round_trip),
            ..EmbeddedBackend::default()
        }),
        config,
    );
    rig.advance(2);
    rig
}

/// How long a reserve takes to be granted.
fn time_grant<B: Backend>(rig: &mut Rig<B>, request: ReserveRequest) -> Duration {
    let began = rig.now();
    rig.grant(request.waiting(600));
    rig.now() - began
}

#[test]
fn twenty_busy_coordinators_far_from_redis_still_serve_the_queue_and_status() {
    let config =
        format!("[teams.default.models]\n'{WONDER}'.requests = 1_000_000\n'{SPARK}'.requests = 1");
    let mut rig = start_distant_rig(0.05, &config);
    let config = rig.cluster.validator.config.clone();
    (2..20).for_each(|_| _ = rig.cluster.start(&config));
    rig.advance(10);
    let held = rig.grant(ask(200).on(SPARK));
    let waiter = rig.at(7).begin(ask(200).on(SPARK).waiting(600));
    let mut load = Load::default();
    (0..20).for_each(|coordinator| load.ask(&mut rig, coordinator, ask(200).waiting(600)));
    load.run(&mut rig, 3);

    rig.cluster.status(11, u64::MAX);
    rig.at(3).send(|validator| {
        validator.validate_cancel(quotapool_proto::CancelRequest { reservation_id: held })
    });
    load.run(&mut rig, 1);
    rig.granted_at(waiter);
    assert!(rig.outcomes.contains_key(&u64::MAX), "the status has not been answered");
    assert!(load.grants.len() > 500, "{} grants are no load", load.grants.len());
}

#[test]
fn a_coordinator_that_joins_beside_twenty_thousand_waiters_delays_no_other_pool() {
    let mut rig = start_distant_rig(
        0.005,
        &format!("[teams.default]\nlease = '1h'\nmodels.'{WONDER}'.requests = 1"),
    );
    rig.grant(ask(200));
    for _ in 0..20_000 {
        rig.begin(ReserveRequest { max_wait: None, ..ask(200) });
    }
    rig.advance(2);
    let new = rig.cluster.start(&rig.cluster.validator.config.clone());
    for _ in 0..30 {
        let production = ReserveRequest { priority: Priority::High.into(), ..ask(200).on(SPARK) };
        assert!(time_grant(rig.at(0), production) <= secs(0.03));
        rig.advance(0.05);
    }
    rig.advance(2);
    assert_eq!(rig.at(new).pool().waiters(), 20_000);
}

/// Real Redis, which scans a page at a time, with a round trip and a hang of the test's choosing.
struct DistantRedis {
    store: Store,
    round_trip: Duration,
    hung_until: Duration,
}

impl Backend for DistantRedis {
    fn exchange(&mut self, coordinator: usize, call: ScriptCall, now: Duration) -> Exchange {
        if now < self.hung_until {
            let result = Err(StoreError::unreachable("no answer"));
            return Exchange { result, delay: secs(1), notifications: Vec::new() };
        }
        Exchange { delay: self.round_trip, ..self.store.exchange(coordinator, call, now) }
    }
}

#[test]
fn grants_resume_within_three_seconds_however_long_the_ledger_takes_to_load_or_restore() {
    let mut config = String::from("[teams.default]\n");
    for index in 0..1000 {
        config += &caller(
            &format!("c{index}"),
            "default",
            "limits = [{ tokens = 5_000_000, per = '2h' }]",
        );
    }
    let store = DistantRedis {
        store: Store::redis(),
        round_trip: Duration::ZERO,
        hung_until: Duration::ZERO,
    };
    let mut rig = Rig::new(store, &config);
    for _ in 0..4 {
        let labels =
            Vec::from_iter((0..1000).map(|index| rig.begin(ask(200).by(&format!("c{index}")))));
        for label in labels {
            let id = rig.outcome(label).granted().reservation_id;
            rig.send(|validator| validator.validate_commit(used(&id, 100, 100)));
        }
        rig.advance(65);
    }
    rig.cluster.backend.round_trip = secs(0.3);
    for is_emptied in [false, true] {
        if is_emptied {
            rig.cluster.backend.store.clocked().server.run::<()>("FLUSHALL");
        }
        let hung_until = rig.now() + secs(3);
        rig.cluster.backend.hung_until = hung_until;
        while rig.now() < hung_until || rig.cluster.team(0).is_degraded() {
            assert!(time_grant(&mut rig, ask(200).by("c0")) < secs(3), "is_emptied: {is_emptied}");
            rig.advance(0.5);
        }
        assert!(rig.now() > hung_until + secs(3), "the ledger is too small to test this");
        rig.advance(10);
    }
}
