//! Random schedules of faults in virtual time, through the real coordinator and script.
//!
//! `FAULT_SEEDS=0..10000` runs more of them, and `FAULT_SEEDS=17..18` repeats one that failed.

mod faults;
mod fleet;
mod recovery;
mod store;

use std::{ops::Range, time::Duration};

use quotapool_mock::{CapPolicy, Counting, Settings, Timing, WindowKind};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use self::{
    faults::{Fault, Incident, Injector},
    fleet::{Fleet, Spread, WINDOW},
};
use crate::harness::*;

const QUICK_SEEDS: Range<u64> = 0..100;
const SPREADS: [Spread; 4] = [Spread::Even, Spread::Uneven, Spread::AllOnFirst, Spread::Roaming];

fn draw_provider(rng: &mut StdRng) -> Settings {
    let arrival = Settings::counting_on_arrival();
    let counting = match rng.random_range(0..6) {
        0 => return Settings::default(),
        1 => Counting { timing: Timing::Generated, ..arrival.counting },
        2 => Counting { window: WindowKind::Fixed, ..arrival.counting },
        3 => Counting { window: WindowKind::Bucket, ..arrival.counting },
        4 => Counting { cap: CapPolicy::Kept, ..arrival.counting },
        _ => arrival.counting,
    };
    Settings { counting, ..arrival }
}

/// One to three clusters of faults, each of one to three within a second.
fn check_schedule(seed: u64) {
    let mut rng = StdRng::seed_from_u64(!seed);
    let (coordinators, spread) = (rng.random_range(2..=3), *SPREADS.choose(&mut rng).unwrap());
    let provider = draw_provider(&mut rng);
    println!("{coordinators} coordinators, {spread:?}, {:?}", provider.counting);
    let counts_at_completion = provider.counting.timing == Timing::Completion;
    // A provider that counts at completion is used in bursts, so two windows can show half of the use with no fault.
    let sample_windows = if counts_at_completion { 6 } else { 2 };
    let mut fleet = Fleet::with_provider(seed, coordinators, spread, provider, 4_000_000);
    if rng.random_bool(0.3) {
        fleet.idle = fleet.within(0.0..3.0)..fleet.within(5.0..12.0);
    }
    let mut times = Vec::new();
    for _ in 0..rng.random_range(1..=3) {
        let start = rng.random_range(2.0..12.0);
        times.extend((0..rng.random_range(1..=3)).map(|_| secs(start + rng.random::<f64>())));
    }
    times.sort();
    fleet.run_until(times[0].mul_f64(rng.random()));
    let mut injector = Injector::new(&mut fleet);
    for time in times {
        fleet.run_until(time);
        injector.inject_fault(&mut fleet, *Fault::ALL.choose(&mut rng).unwrap());
    }

    fleet.run_until(injector.get_healed_at());
    let deadline = fleet.rig.now() + secs(5);
    fleet.run_for(secs(1.2));
    while fleet.alive.iter().any(|&coordinator| fleet.rig.cluster.team(coordinator).is_degraded()) {
        assert!(fleet.rig.now() < deadline, "still in degraded mode");
        fleet.run_for(secs(0.1));
    }
    fleet.run_for(secs(0.01));
    let may_be_lost = |coordinator, time| injector.may_have_lost_commit(coordinator, time);
    let counted = fleet.rig.at(injector.survivor).pool().tokens_used;
    let mut expected = fleet.compute_window_tokens(may_be_lost);
    if injector.incidents.iter().any(Incident::may_advance_clock) {
        expected = 0..=*expected.end();
    }
    assert!(expected.contains(&counted), "{counted} tokens in the window, not {expected:?}");

    fleet.run_until(fleet.idle.end.max(fleet.rig.now()) + WINDOW);
    let used = fleet.use_over(sample_windows);
    assert!(used > 0.8, "only {used} of the quota is used afterwards");
    fleet.idle = Duration::ZERO..Duration::MAX;
    fleet.run_for(WINDOW);
    assert!(!fleet.is_anyone_waiting(), "a waiter was lost");
    fleet.run_for(secs(1.1));

    let incidents = &injector.incidents;
    let is_unexplained =
        |time: &&Duration| !incidents.iter().any(|incident| incident.may_draw_refusal_at(**time));
    let refusal_times = Vec::from_iter(fleet.refusal_times.iter().filter(is_unexplained));
    // Calls in flight are in no header of a provider that counts at completion, so borrowing may overlap them.
    let max_refusal_count =
        usize::from(counts_at_completion && incidents.iter().any(Incident::interrupts_store));
    assert!(refusal_times.len() <= max_refusal_count, "429s at {refusal_times:?}");
    for &time in &fleet.unknown_id_times {
        assert!(
            incidents
                .iter()
                .any(|incident| incident.may_lose_commits() && incident.period.start <= time),
            "a commit was refused at {time:?}"
        );
    }
    let (mut call_counts, mut token_counts) = fleet.compute_totals(may_be_lost);
    let daily_tokens = fleet.rig.at(injector.survivor).pool().further_limits[0].used;
    assert!(
        token_counts.contains(&daily_tokens),
        "{daily_tokens} tokens in the day, not {token_counts:?}"
    );
    if incidents.iter().flat_map(|incident| &incident.faults).any(|fault| fault.loses_data()) {
        // The history goes with Redis's data, but nothing may be counted twice.
        (call_counts, token_counts) = (0..=*call_counts.end(), 0..=*token_counts.end());
    }
    let (call_count, token_count) = fleet.rig.cluster.backend.sum_usage();
    assert!(
        call_counts.contains(&call_count) && token_counts.contains(&token_count),
        "the history has {call_count} calls and {token_count} tokens, not {call_counts:?} and {token_counts:?}"
    );
}

#[test]
fn no_schedule_of_faults_draws_a_429_loses_or_doubles_a_commit_or_leaves_the_pool_idle() {
    let seeds = std::env::var("FAULT_SEEDS").map_or(QUICK_SEEDS, |range| {
        let (first, end) = range.split_once("..").expect("a range, such as 0..10000");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let failed: Vec<_> = seeds
        .filter(|&seed| {
            let thread = std::thread::Builder::new().name(format!("seed {seed}"));
            thread.spawn(move || check_schedule(seed)).unwrap().join().is_err()
        })
        .collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Each of these once counted a call twice or lost one, through three or more overlapping faults.
#[test]
fn the_schedules_that_found_a_miscount_pass() {
    [830, 1721, 2739, 3544, 3766, 3898, 7172, 9084].into_iter().for_each(check_schedule);
}

fn in_outage(coordinators: usize, spread: Spread) -> (Fleet, f64) {
    let mut fleet = Fleet::new(1, coordinators, spread, 4_000_000);
    fleet.run_for(2 * WINDOW);
    let before = fleet.use_over(3);
    fleet.rig.cluster.backend.down_until = Duration::MAX;
    (fleet, before)
}

#[test]
fn an_outage_of_ten_windows_keeps_most_of_the_use_however_the_clients_are_spread() {
    for (coordinators, spread) in SPREADS.into_iter().flat_map(|spread| [(2, spread), (3, spread)])
    {
        let (mut fleet, before) = in_outage(coordinators, spread);
        let during = fleet.use_over(10);
        println!("{coordinators} {spread:?}: {before:.3} then {during:.3}");
        // Roaming workers gather wherever the share is used up, and leave the other shares idle.
        let kept = if spread == Spread::Roaming && coordinators > 2 { 0.78 } else { 0.85 };
        assert!(during > kept * before, "{coordinators} {spread:?}: {before} then {during}");
        fleet.assert_no_failed_call();
    }
}

#[test]
fn clients_that_lose_their_coordinator_in_an_outage_are_lent_its_share_at_the_next() {
    let (mut fleet, before) = in_outage(2, Spread::AllOnFirst);
    // The second of these has started without Redis.
    for victim in [0, 1] {
        fleet.run_for(WINDOW);
        fleet.replace(victim);
        fleet.run_for(4 * WINDOW);
        let after = fleet.use_over(4);
        println!("{before:.3} then {after:.3}");
        assert!(after > 0.75 * before, "{before} then {after}");
        fleet.assert_no_failed_call();
    }
}

#[test]
fn a_saturating_fleet_on_two_coordinators_draws_no_429() {
    for (seed, spread) in (0..).zip(SPREADS.repeat(3)) {
        let mut fleet = Fleet::new(seed, 2, spread, 4_000_000);
        fleet.run_for(WINDOW);
        let used = fleet.use_over(10);
        assert!(used > 0.85, "{spread:?} uses {used}");
        fleet.assert_no_failed_call();
    }
}

/// Shares follow traffic, so a partition may add more than half if the busier coordinator is cut off.
#[test]
fn a_lasting_partition_adds_at_most_the_share_of_the_partitioned_coordinator() {
    for (seed, spread) in (0..).zip(SPREADS.repeat(3)) {
        let mut fleet = Fleet::new(seed, 2, spread, 8_000_000);
        fleet.run_for(WINDOW.mul_f64(1.1));
        fleet.rig.cluster.backend.partitions.push((0, Duration::MAX));
        fleet.run_for(4 * WINDOW);
        let share = fleet.rig.cluster.team(0).get_degraded_share().unwrap();
        let peak = fleet.compute_peak_use();
        assert!(peak > 0.9 && peak <= 1.0 + share, "{spread:?}: share {share}, peak {peak}");
        fleet.assert_no_failed_call();
    }
}
