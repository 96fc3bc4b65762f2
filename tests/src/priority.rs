//! Priorities and protected room, over two coordinators on real Redis.

use std::collections::VecDeque;

use quotapool_proto::{Priority, ReserveRequest};
use tonic::Code;

use crate::harness::*;

fn with_floor(share: f64) -> String {
    format!(
        "[teams.default]\npresets = false\n[teams.default.models.'{WONDER}']\nrequests = 3000\ntokens = 4_000_000\nprotected_share = {share}"
    )
}

fn at(priority: Priority, request: ReserveRequest) -> ReserveRequest {
    ReserveRequest { priority: priority.into(), ..request }
}

/// Makes a high-priority call, and says whether it was granted with no wait at all.
fn production_call(rig: &mut Rig, tokens: u64) -> bool {
    let asked = rig.now();
    let id = rig.at(1).grant(at(Priority::High, ask(tokens).by("checkout").waiting(600)));
    rig.commit(used(&id, tokens - 100, 100)).charged();
    rig.now() == asked
}

#[test]
fn a_floor_keeps_production_out_of_the_queue_even_after_idling() {
    let (mut rig, mut load) = (rig(&with_floor(0.2)), Load::default());
    load.add(&mut rig, 40, at(Priority::Low, ask(30_000).by("load-test")));
    load.run(&mut rig, 200);
    for _ in 0..60 {
        assert!(production_call(&mut rig, 24_000), "queued at {:?}", rig.now());
        load.run(&mut rig, 2);
    }
    assert!(load.tokens("load-test", 200) > 0.7 * 8e6);
    let too_large = at(Priority::Normal, ask(3_200_001));
    assert!(rig.reserve(too_large).failed(Code::InvalidArgument).contains("3200000"));
}

#[test]
fn the_room_that_production_needs_is_learned_and_lent_again() {
    let (mut rig, mut load) = (rig(""), Load::default());
    load.add(&mut rig, 40, at(Priority::Low, ask(30_000).by("load-test")));
    load.run(&mut rig, 130);
    assert_eq!(rig.pool().tokens_protected, 0);
    for call in 0..100 {
        let at_once = production_call(&mut rig, 50_000);
        assert!(at_once || call < 45, "call {call} queued");
        load.run(&mut rig, 3);
    }
    let idle_since = rig.now().as_secs() as u32;
    load.run(&mut rig, 480);
    assert_eq!(rig.pool().tokens_protected, 0);
    assert!(load.tokens("load-test", idle_since + 360) > 0.95 * 8e6);
}

#[test]
fn lower_priorities_progress_without_taking_over() {
    for higher in [Priority::Normal, Priority::High] {
        let (mut rig, mut load) = (rig(""), Load::default());
        load.add(&mut rig, 20, at(higher, ask(20_000).by("higher")));
        load.add(&mut rig, 200, at(Priority::Low, ask(20_000).by("low")));
        load.run(&mut rig, 420);
        let share = load.tokens("low", 180) / 16e6;
        assert!((0.05..0.15).contains(&share), "{share} behind {higher:?}");
        assert!(load.tokens("higher", 180) / 16e6 > 0.8);
    }
}

/// Each second, production starts a call of 10 s, and a small normal call is made.
struct Steady {
    tokens: u64,
    running: VecDeque<String>,
    small: Vec<Label>,
}

impl Steady {
    fn new(tokens: u64) -> Self {
        Self { tokens, running: VecDeque::new(), small: Vec::new() }
    }

    /// Returns how many of production's calls were turned away.
    fn run(&mut self, rig: &mut Rig, seconds: u32) -> u32 {
        let mut denied = 0;
        for _ in 0..seconds {
            match rig.reserve(at(Priority::High, ask(self.tokens).by("checkout"))) {
                quotapool_coordinator::Outcome::Granted(grant) => {
                    self.running.push_back(grant.reservation_id)
                }
                _ => denied += 1,
            }
            if self.running.len() > 10 {
                rig.commit(used(&self.running.pop_front().unwrap(), self.tokens - 100, 100))
                    .charged();
            }
            self.small.push(rig.begin(ask(200).waiting(600)));
            rig.advance(1);
        }
        denied
    }

    fn small_waiters(&self, rig: &Rig) -> usize {
        let is_granted = |label| {
            matches!(rig.outcomes.get(label), Some((_, quotapool_coordinator::Outcome::Granted(_))))
        };
        self.small.iter().filter(|label| !is_granted(label)).count()
    }
}

#[test]
fn a_large_call_gets_through_heavy_production_and_stalls_nobody_for_long() {
    for (priority, tokens) in
        [(Priority::Low, 36_000), (Priority::Normal, 44_000), (Priority::Low, 54_000)]
    {
        let (mut rig, mut steady) = (rig(""), Steady::new(tokens));
        assert_eq!(steady.run(&mut rig, 100), 0);
        let large = rig.begin(at(priority, ask(1_000_000).waiting(600)));
        let denied = steady.run(&mut rig, 100);
        rig.granted_at(large);
        assert!(denied == 0 || tokens * 60 > 3_000_000, "{denied} denied at {tokens} a second");
        steady.run(&mut rig, 90);
        assert_eq!(steady.small_waiters(&rig), 0);
    }
}

#[test]
fn a_call_that_the_floor_shuts_out_holds_up_no_other() {
    let (mut rig, mut steady) = (rig(&with_floor(0.748)), Steady::new(40_000));
    steady.run(&mut rig, 100);
    let large = rig.begin(ask(1_000_000).waiting(600));
    assert_eq!((steady.run(&mut rig, 100), steady.small_waiters(&rig)), (0, 0));
    assert!(!rig.outcomes.contains_key(&large));
    rig.outcome(large).granted();
}

#[test]
fn turns_for_lower_priorities_do_not_starve_a_call_of_nearly_the_whole_pool() {
    let config = format!("[teams.default.models.'{WONDER}']\nrequests = 3000\ntokens = 1_000_000");
    let (mut rig, mut load) = (rig(&config), Load::default());
    load.add(&mut rig, 10, at(Priority::Low, ask(20_000)));
    load.run(&mut rig, 70);
    let large = rig.begin(ask(950_000).waiting(600));
    load.run(&mut rig, 130);
    rig.granted_at(large);
}

#[test]
fn low_background_calls_do_not_creep_into_the_protected_room() {
    let mut rig = rig("");
    production_call(&mut rig, 1_000_000);
    for _ in 0..6 {
        rig.begin(at(Priority::Low, ask(900_000).in_background().waiting(600)));
    }
    for _ in 0..4 {
        rig.advance(125);
        assert!(production_call(&mut rig, 1_000_000), "queued at {:?}", rig.now());
    }
}

#[test]
fn a_large_call_that_awaits_its_turn_holds_up_no_other() {
    let (mut rig, mut steady) = (rig(""), Steady::new(54_000));
    steady.run(&mut rig, 100);
    let [first, second] = [(); 2].map(|()| rig.begin(ask(1_000_000).waiting(900)));
    steady.run(&mut rig, 200);
    rig.granted_at(first);
    assert!(!rig.outcomes.contains_key(&second));
    assert_eq!(steady.small_waiters(&rig), 0);
}
