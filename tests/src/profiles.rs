//! A pool starts from what its provider publishes of how it counts.

use quotapool_mock::{Settings, Stranger, Vendor};
use quotapool_proto::{CommitRequest, DenialReason, ReserveRequest, Usage};
use quotapool_sim::{
    Workload,
    replay::{Arrivals, Rule, Scenario},
};
use tonic::Code;

use crate::harness::*;

fn pool_at(provider: &str, limits: &str) -> String {
    format!(
        "[teams.default]\npresets = false\n[teams.default.models.'{WONDER}']\nprovider = '{provider}'\n{limits}\n"
    )
}

fn rereading(cached_input_tokens: u64) -> ReserveRequest {
    ReserveRequest { cached_input_tokens, ..sized(302_000, 100) }
}

fn reread(id: &str, cached_input_tokens: u64) -> CommitRequest {
    let usage = Usage { input_tokens: 302_000, output_tokens: 100, cached_input_tokens };
    CommitRequest { usage: Some(usage), ..used(id, 0, 0) }
}

on_both_stores! {
    fn cache_reads_need_no_room_at_anthropic_and_a_miss_is_charged(store) {
        let mut rig = Rig::new(store, &pool_at("anthropic", "input_tokens = 450_000"));
        for turn in 0..50 {
            let id = rig.at(turn % 2).grant(rereading(300_000));
            assert_eq!(rig.commit(reread(&id, 300_000)).charged(), 2100);
        }
        let id = rig.grant(rereading(300_000));
        assert!(rig.commit(reread(&id, 302_001)).failed(Code::InvalidArgument).contains("cached_input_tokens"));
        assert_eq!(rig.commit(reread(&id, 0)).charged(), 302_100);
        let limit = &rig.pool().further_limits[0];
        assert_eq!((&*limit.measure, limit.limit, limit.used), ("input_tokens", 450_000, 402_000));
        rig.reserve(rereading(0)).denied();
    }

    fn cache_reads_count_where_the_table_says_so_and_in_a_fallbacks_pool(store) {
        let other = "[teams.default.models.other]\nprovider = 'anthropic'\ninput_tokens = 450_000";
        let mut rig = Rig::new(store, &(pool_at("anthropic", "input_tokens = 450_000\ncached_input = 'counted'") + other));
        let id = rig.grant(rereading(300_000));
        assert_eq!(rig.commit(reread(&id, 300_000)).charged(), 302_100);
        rig.grant(ReserveRequest { fallback_models: vec![WONDER.into()], ..rereading(300_000).on("other") });
        assert_eq!(rig.pool_of("other").further_limits[0].used, 2000);
        let id = rig.grant(sized(140_000, 100));
        rig.commit(used(&id, 400_000, 100));
        rig.grant(ReserveRequest { fallback_models: vec!["other".into()], ..rereading(300_000) });
        assert_eq!(rig.pool_of("other").further_limits[0].used, 304_000);
    }

    fn a_cap_above_anthropics_output_limit_holds_up_no_call_and_an_overdraft_holds_the_pool_for_a_window(store) {
        let mut rig = Rig::new(store, &pool_at("anthropic", "output_tokens = 8000"));
        let ids = [(); 3].map(|()| rig.grant(sized(1000, 32_000)));
        rig.commit(used(&ids[0], 1000, 100));
        let last = rig.grant(sized(1000, 32_000));
        ids[1..].iter().for_each(|id| _ = rig.commit(used(id, 1000, 100)));
        rig.commit(used(&last, 1000, 24_000));
        let next = rig.at(1).begin(sized(1000, 32_000).waiting(600));
        rig.advance(300);
        assert!((secs(50)..secs(61)).contains(&rig.granted_at(next)), "{:?}", rig.granted_at(next));
    }

    fn a_cap_that_is_pinned_as_a_minimum_charges_the_larger_of_it_and_the_usage(store) {
        let mut rig = Rig::new(store, &pool_at("openai", "tokens = 1_000_000\noutput_cap = 'minimum'"));
        for (asked, usage, charged) in [
            ([10_000, 30_000], [8000, 500], 30_000),
            ([50_000, 30_000], [50_000, 500], 50_500),
            ([10_000, 30_000], [10_000, 25_000], 35_000),
            ([1000, 0], [1000, 50], 1050),
        ] {
            let id = rig.grant(sized(asked[0], asked[1]));
            assert_eq!(rig.commit(used(&id, usage[0], usage[1])).charged(), charged);
        }
        assert_eq!(rig.usage(), (4, 116_550));
    }

    fn azure_keeps_the_cap_for_a_window_from_the_calls_start(store) {
        let mut rig = Rig::new(store, &pool_at("azure", "tokens = 100_000"));
        let id = rig.grant(sized(10_000, 60_000));
        rig.advance(25);
        assert_eq!(rig.commit(used(&id, 10_000, 500)).charged(), 70_000);
        let next = rig.at(1).begin(sized(10_000, 60_000).waiting(600));
        rig.advance(60);
        assert_eq!(rig.granted_at(next).as_secs(), 61);
    }

    fn azure_takes_a_sixth_of_its_requests_in_ten_seconds(store) {
        let mut rig = Rig::new(store, &pool_at("azure", "requests = 60"));
        (0..10).for_each(|_| _ = rig.grant(ask(200)));
        let denial = rig.at(1).reserve(ask(200)).denied();
        assert!(denial.reason() == DenialReason::Requests && (10.0..10.5).contains(&retry_after(denial)));
    }

    fn only_metas_background_calls_have_a_limit_of_their_own(store) {
        let config = "[teams.default]\nbackground_submissions = 1\nmodels.gpt = { provider = 'openai', requests = 9 }";
        let mut rig = Rig::new(store, config);
        (0..3).for_each(|_| _ = rig.grant(ask(200).on("gpt").in_background()));
        rig.grant(ask(200).in_background());
        assert_eq!(rig.reserve(ask(200).in_background()).denied().reason(), DenialReason::Background);
    }
}

fn fleet_at(vendor: Vendor, workers: usize) -> Scenario {
    let arrivals = Arrivals::Fleet { workers, warm_up: secs(180), duration: secs(600) };
    Scenario { arrivals, provider: Settings::of(vendor, &[WONDER]), ..Scenario::fleet(workers) }
}

#[test]
fn a_fleet_uses_the_binding_limit_of_each_provider_with_next_to_no_429s() {
    let trace = trace_of(&Workload::built_in(1));
    for vendor in [Vendor::OpenAi, Vendor::Anthropic, Vendor::Azure] {
        let run = fleet_at(vendor, 60).run(&trace, Rule::Quotapool, 0..1).unwrap();
        assert!(run.quota_used > 0.93 && run.refused_share < 0.005, "{vendor:?}: {run:?}");
    }
}

#[test]
fn small_calls_that_a_bucket_lets_through_do_not_starve_the_largest() {
    let run =
        Scenario { provider: Settings::of(Vendor::Anthropic, &[WONDER]), ..Scenario::fleet(60) }
            .run(&trace_of(&Workload::built_in(1)), Rule::Quotapool, 0..1)
            .unwrap();
    // Served in order, they all wait about as long.
    let largest = &run.waits_by_size.last().unwrap().waits;
    assert!(largest.max_seconds < 1.5 * largest.p50_seconds && run.quota_used > 0.99, "{run:?}");
}

#[test]
fn a_fleet_that_output_holds_back_uses_that_limit() {
    let mut scenario = Scenario { output_scale: 4.0, ..fleet_at(Vendor::Anthropic, 100) };
    scenario.provider.models.get_mut(WONDER).unwrap().output_tokens = Some(80_000);
    let run = scenario.run(&trace_of(&Workload::chat(1)), Rule::Quotapool, 0..1).unwrap();
    assert!(run.quota_used > 0.93 && run.refused_share < 0.005, "{run:?}");
}

#[test]
fn room_is_left_for_outside_traffic_on_a_limit_of_input() {
    let mut scenario = fleet_at(Vendor::Anthropic, 100);
    scenario.provider.stranger = Some(Stranger::new(WONDER, 0.3));
    let run = scenario.run(&trace_of(&Workload::chat(1)), Rule::Quotapool, 0..1).unwrap();
    assert!(run.quota_used + run.stranger_used > 0.85 && run.refused_share < 0.01, "{run:?}");
}
