//! Learning how the provider counts: rule by rule on both stores, then whole in the simulator.

use std::fmt::Write;

use quotapool_mock::{CapPolicy, HeaderMode, Stranger, Timing, WindowKind};
use quotapool_proto::{RenewRequest, ReserveRequest};
use quotapool_sim::{
    Workload,
    replay::{Arrivals, Rule, Scenario, Summary},
    trace::Trace,
};

use crate::harness::*;

fn capped() -> ReserveRequest {
    ReserveRequest { max_output_tokens: 200_000, ..ask(1100) }
}

/// Opens so many calls, each of which the provider accepts without any headers, and commits them.
fn burst(rig: &mut Rig, calls: usize) {
    let ids = Vec::from_iter((0..calls).map(|_| {
        let id = rig.grant(capped());
        let provider = answered(&id, 200, &[]).provider;
        let renewal = RenewRequest { reservation_id: id.clone(), provider, expire: false };
        let label = rig.send(|validator| validator.validate_renew(renewal));
        rig.outcome(label);
        id
    }));
    ids.iter().for_each(|id| _ = rig.commit(used(id, 1000, 10)));
}

/// Makes a call whose headers report `counted` tokens of `limit`.
fn call(rig: &mut Rig, limit: u64, counted: u64) {
    let id = rig.grant(capped().waiting(600));
    let (limit, remaining) = (limit.to_string(), (limit - counted).to_string());
    let headers = [
        ("x-ratelimit-limit-tokens", limit.as_str()),
        ("x-ratelimit-remaining-tokens", &remaining),
    ];
    let mut commit = answered(&id, 200, &headers);
    commit.usage = used(&id, 1000, 10).usage;
    rig.commit(commit).charged();
}

fn calls_for(rig: &mut Rig, seconds: u32, counted: u64) {
    for _ in 0..seconds / 2 {
        call(rig, 4_000_000, counted);
        rig.advance(2);
    }
}

fn says(rig: &mut Rig, words: &str) -> bool {
    rig.at(1).pool().learned.iter().any(|line| line.contains(words))
}

/// Opens calls whose caps would overfill the pool, and has the provider refuse the last.
fn draw_a_429_that_the_cap_explains(rig: &mut Rig) {
    let mut ids: Vec<_> = (0..21).map(|_| rig.grant(capped())).collect();
    rig.commit(answered(&ids.pop().unwrap(), 429, &[])).charged();
    ids.iter().for_each(|id| _ = rig.cancel(id));
}

on_both_stores! {
    fn a_429_restores_the_cap_until_three_hundred_calls_have_paid_for_it(store) {
        let mut rig = Rig::new(store, "");
        assert!(says(&mut rig, "Output caps are held"));
        calls_for(&mut rig, 20, 1000);
        burst(&mut rig, 20);
        assert!(says(&mut rig, "does not charge output caps"));
        draw_a_429_that_the_cap_explains(&mut rig);
        assert!(says(&mut rig, "tried again after 300 more calls"));
        rig.advance(3);
        calls_for(&mut rig, 500, 1000);
        assert!(says(&mut rig, "tried again after 50 more calls"), "headers do not outrank the 429");
    }

    fn what_was_learned_outlasts_a_day_idle_and_every_coordinator(store) {
        let mut rig = Rig::new(store, "");
        calls_for(&mut rig, 20, 1000);
        burst(&mut rig, 60);
        rig.advance(6);
        (0..2).for_each(|coordinator| rig.cluster.kill(coordinator));
        rig.advance(24 * 3600);
        let config = rig.cluster.validator.config.clone();
        rig.at = rig.cluster.start(&config);
        (0..200).for_each(|_| drop(rig.grant(capped())));
    }

    fn room_is_left_for_input_that_callers_keep_underestimating(store) {
        let mut rig = Rig::new(store, "");
        for _ in 0..2 {
            let id = rig.grant(ask(1100));
            rig.commit(used(&id, 1500, 10)).charged();
        }
        (0..3).for_each(|_| drop(rig.grant(ask(800_000))));
        rig.reserve(ask(800_000)).denied();
    }

    fn caps_are_tried_only_where_callers_report_the_providers_status(store) {
        let mut rig = Rig::new(store, "");
        for _ in 0..3 {
            let ids = [(); 19].map(|()| rig.grant(capped()));
            rig.reserve(capped()).denied();
            ids.iter().for_each(|id| _ = rig.commit(used(id, 1000, 10)));
        }
    }

    fn a_count_that_includes_the_cap_keeps_it_held_and_is_no_stranger(store) {
        let mut rig = Rig::new(store, "");
        calls_for(&mut rig, 180, 201_000);
        assert!(says(&mut rig, "Output caps are held"));
        assert_eq!(rig.pool().outside_tokens, 0);
    }

    fn outside_traffic_shrinks_the_pool_then_fades(store) {
        let mut rig = Rig::new(store, "");
        calls_for(&mut rig, 4, 3_200_000);
        assert!(says(&mut rig, "traffic from outside quotapool"));
        rig.reserve(ask(1_000_000)).denied();
        rig.advance(150);
        (0..3).for_each(|_| drop(rig.grant(ask(1_000_000))));
    }

    fn a_call_that_outside_traffic_shuts_out_holds_up_no_other(store) {
        let mut rig = Rig::new(store, "");
        calls_for(&mut rig, 4, 3_200_000);
        let large = rig.begin(ask(1_000_000).waiting(600));
        rig.advance(30);
        rig.grant(ask(3000));
        rig.outcome(large).granted();
    }

    fn a_lower_real_limit_is_believed_when_repeated_and_a_higher_one_never(store) {
        let mut rig = Rig::new(store, "");
        for (header, in_force) in [(9, 4), (9, 4), (9, 4), (2, 4), (2, 4), (2, 2)] {
            call(&mut rig, header * 1_000_000, 0);
            assert_eq!(rig.pool().token_limit, in_force * 1_000_000);
        }
        assert!(says(&mut rig, "limit is 2000000 tokens"));
    }

    fn absent_stale_and_junk_headers_are_ignored_and_counted(store) {
        let mut rig = Rig::new(store, "[teams.default]\nlease = '5m'");
        for (remaining, delay) in [("-1", 0), ("lots", 0), ("", 0), ("0", 61)] {
            let id = rig.grant(ask(1000));
            rig.advance(delay);
            let headers = [("x-ratelimit-limit-tokens", "4000000"), ("x-ratelimit-remaining-tokens", remaining)];
            rig.commit(answered(&id, 200, &headers)).charged();
        }
        let pool = rig.pool();
        assert_eq!((pool.ignored_headers_total, pool.outside_tokens), (4, 0));
    }

    fn settings_pin_what_would_be_learned(store) {
        let pins = "output_cap = 'held'\nfinish_ledger = 'counted'\ncached_input = 'counted'\noutside_traffic = 'ignored'";
        let mut rig = Rig::new(store, &format!("[teams.default.models.'{WONDER}']\nrequests = 3000\ntokens = 4000000\n{pins}"));
        calls_for(&mut rig, 130, 0);
        call(&mut rig, 4_000_000, 3_900_000);
        let pool = rig.pool();
        assert!(pool.learned.iter().all(|line| line.ends_with("as configured.")), "{:?}", pool.learned);
    }
}

/// The built-in mix, less its largest calls, one a second.
fn trace_text() -> String {
    let calls = Workload::built_in(7)
        .calls
        .into_iter()
        .filter(|call| call.input_tokens < 100_000)
        .take(600);
    calls.enumerate().fold(
        "arrival_ms,input_tokens,output_tokens\n".into(),
        |mut text, (second, call)| {
            writeln!(text, "{},{},{}", second * 1000, call.input_tokens, call.output_tokens)
                .unwrap();
            text
        },
    )
}

/// One failed trial can draw a run's whole allowance of 429s, and use varies by points between seeds. So several are pooled.
const TRIAL_SEEDS: u64 = 5;

fn simulate(change: impl FnOnce(&mut Scenario)) -> Summary {
    simulate_seeds(1, change)
}

fn simulate_seeds(seeds: u64, change: impl FnOnce(&mut Scenario)) -> Summary {
    let arrivals = Arrivals::Fleet { workers: 100, warm_up: secs(180), duration: secs(360) };
    let mut scenario = Scenario { arrivals, output_cap: Some(131_072), ..Scenario::fleet(0) };
    change(&mut scenario);
    let trace = Trace::parse(&trace_text(), "built-in").unwrap();
    let summary = scenario.run(&trace, Rule::Quotapool, 0..seeds).unwrap();
    assert_eq!(summary.failed, 0);
    summary
}

#[test]
fn the_pool_is_filled_without_429s_however_the_provider_counts() {
    let used = [
        (WindowKind::Sliding, Timing::Arrival),
        (WindowKind::Sliding, Timing::Completion),
        (WindowKind::Fixed, Timing::Generated),
        (WindowKind::Bucket, Timing::Arrival),
    ]
    .map(|(window, timing)| {
        let run = simulate_seeds(TRIAL_SEEDS, |scenario| {
            (scenario.provider.counting.window, scenario.provider.counting.timing) =
                (window, timing)
        });
        let allowed = if timing == Timing::Completion { 0.005 } else { 0.0 };
        assert!(
            run.quota_used <= 1.0 && run.refused_share <= allowed,
            "{window:?} {timing:?}: {run:?}"
        );
        run.quota_used
    });
    assert!(used.iter().sum::<f64>() / 4.0 >= 0.93, "{used:?}");
}

#[test]
fn a_charged_cap_draws_few_429s_whatever_the_headers_say() {
    for headers in [HeaderMode::Truthful, HeaderMode::AlwaysFull, HeaderMode::Missing] {
        let run = simulate_seeds(TRIAL_SEEDS, |scenario| {
            (scenario.provider.counting.cap, scenario.provider.headers) =
                (CapPolicy::Refunded, headers)
        });
        assert!(run.refused_share < 0.005, "{headers:?}: {run:?}");
    }
}

#[test]
fn a_stranger_is_left_its_share_until_it_goes() {
    let stranger = Stranger { active: secs(0)..secs(300), ..Stranger::new(WONDER, 0.25) };
    let run = simulate(|scenario| {
        // A far larger cap would explain the stranger's first 429, and be held for five windows.
        (scenario.provider.stranger, scenario.output_cap) = (Some(stranger), Some(32_768));
    });
    assert!(run.refused_share < 0.02, "{run:?}");
    assert!(
        (0.6..0.8).contains(&run.quota_used_by_window[1]) && run.quota_used_by_window[5] > 0.9,
        "{run:?}"
    );
}

/// A fleet's run over calls of these input and output sizes, taken in turn.
fn replay(sizes: &[(u64, u64)], scenario: Scenario) -> Summary {
    replay_seeds(1, sizes, scenario)
}

fn replay_seeds(seeds: u64, sizes: &[(u64, u64)], scenario: Scenario) -> Summary {
    let rows = sizes.iter().map(|(input, output)| format!("0,{input},{output}\n"));
    let text = format!("arrival_ms,input_tokens,output_tokens\n{}", String::from_iter(rows));
    scenario.run(&Trace::parse(&text, "sizes").unwrap(), Rule::Quotapool, 0..seeds).unwrap()
}

#[test]
fn a_bucket_shared_with_a_stranger_is_seldom_run_dry() {
    let mut scenario = Scenario::fleet(20);
    scenario.provider.counting.window = WindowKind::Bucket;
    scenario.provider.stranger = Some(Stranger::new(WONDER, 0.25));
    let run =
        replay_seeds(TRIAL_SEEDS, &[1, 2, 3, 4, 5].map(|size| (size * 100_000, 400)), scenario);
    assert!(run.refused_share < 0.02 && run.quota_used + run.stranger_used > 0.95, "{run:?}");
}

#[test]
fn calls_longer_than_a_window_keep_the_pool_full() {
    let arrivals = Arrivals::Fleet { workers: 1600, warm_up: secs(180), duration: secs(480) };
    let mut scenario = Scenario { arrivals, ..Scenario::fleet(0) };
    scenario.provider.counting.timing = Timing::Completion;
    let run = replay_seeds(TRIAL_SEEDS, &[(1000, 2000), (1000, 8000)], scenario);
    assert!(run.refused_share < 0.005 && run.quota_used > 0.85, "{run:?}");
}

#[test]
fn a_provider_without_headers_is_filled_too_and_shared_with_a_stranger() {
    let run = simulate(|scenario| scenario.provider.headers = HeaderMode::Missing);
    assert!(run.quota_used > 0.93 && run.refused == 0, "{run:?}");
    for headers in [HeaderMode::Missing, HeaderMode::AlwaysFull] {
        let mut scenario = Scenario::fleet(40);
        (scenario.provider.headers, scenario.provider.stranger) =
            (headers, Some(Stranger::new(WONDER, 0.25)));
        let run = replay(&[(20_000, 200), (120_000, 400), (300_000, 300)], scenario);
        assert!(
            run.quota_used + run.stranger_used > 0.85
                && run.refused_share < 0.03
                && run.failed == 0,
            "{run:?}"
        );
    }
}

#[test]
fn large_calls_fill_a_provider_that_counts_on_completion() {
    let mut scenario = Scenario::fleet(40);
    scenario.provider.counting.timing = Timing::Completion;
    let run = replay(&[(20_000, 200), (120_000, 900), (300_000, 300)], scenario);
    assert!(run.quota_used > 0.84 && run.refused_share < 0.005, "{run:?}");
}

#[test]
fn production_is_fast_in_a_pool_that_is_nine_tenths_full() {
    let run = simulate_seeds(TRIAL_SEEDS, |scenario| {
        (scenario.high_share, scenario.output_cap) = (0.2, Some(32_768))
    });
    assert!(run.quota_used > 0.9 && run.waits_by_priority[0].waits.p99_seconds < 1.0, "{run:?}");
}

/// Chat calls at these seconds, after a warm-up of so many.
fn chat(
    arrivals: impl Iterator<Item = f64>,
    warm_up: u32,
    headers: HeaderMode,
    rule: Rule,
) -> Summary {
    let sizes = "arrival_ms,input_tokens,output_tokens\n0,600,60\n0,1000,200\n0,1400,340\n";
    let trace = Trace::parse(sizes, "chat").unwrap().at_times(arrivals.map(secs));
    let arrivals = Arrivals::OpenLoop { speed: 1.0, warm_up: secs(warm_up) };
    let mut scenario = Scenario { arrivals, ..Scenario::fleet(0) };
    scenario.provider.headers = headers;
    let run = scenario.run(&trace, rule, 0..1).unwrap();
    assert_eq!((run.refused, run.unfinished), (0, 0));
    run
}

#[test]
fn calls_under_the_limit_hardly_wait_from_the_first_burst_on() {
    let burst = |start: f64| (0..1500).map(move |call| start + f64::from(call) / 150.0);
    for headers in [HeaderMode::Truthful, HeaderMode::AlwaysFull] {
        let first = chat(burst(0.0), 0, headers, Rule::Quotapool).waits;
        let next = chat(burst(0.0).chain(burst(600.0)), 600, headers, Rule::Quotapool).waits;
        let steady =
            chat((0..2500).map(|call| f64::from(call) / 25.0), 10, headers, Rule::Quotapool).waits;
        assert!(first.p95_seconds < 10.0 && next.p95_seconds < 1.0, "{first:?} {next:?}");
        assert!(steady.max_seconds < 0.3, "more than the way to the provider: {steady:?}");
    }
}

#[test]
fn the_oracle_waits_only_for_the_providers_window() {
    let run =
        chat((0..3100).map(|call| f64::from(call) / 310.0), 0, HeaderMode::Missing, Rule::Oracle);
    assert!(
        run.waits.p95_seconds < 0.2 && (50.0..51.0).contains(&run.waits.max_seconds),
        "{run:?}"
    );
}

#[test]
fn simulate_repeats_for_a_seed_and_draws_its_chart() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("calls.csv"), trace_text()).unwrap();
    let run = |arguments: &[&str]| {
        output_of(
            quotapool()
                .current_dir(&dir)
                .args(["simulate", "--trace", "calls.csv", "--speed", "8"])
                .args(arguments),
        )
    };
    let json = run(&["--json", "--high-share", "0.1"]);
    assert_eq!(json, run(&["--json", "--high-share", "0.1"]));
    assert_ne!(json, run(&["--json", "--high-share", "0.1", "--seed", "1"]));
    let results = &serde_json::from_str::<serde_json::Value>(&json).unwrap()["results"];
    assert_eq!((&results[0]["rule"], &results[0]["refused"]), (&"quotapool".into(), &0.into()));
    assert!(
        results[1]["refused"].as_u64().unwrap() > 0 && results[5]["rule"] == "hold-until-commit"
    );

    assert!(run(&["--chart", "quota.svg"]).contains("input 10K to 100K"));
    assert!(
        std::fs::read_to_string(dir.path().join("quota.svg")).unwrap().contains("token-bucket")
    );
}
