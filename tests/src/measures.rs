//! A limit is a measure, an amount and a period, on a pool, a caller or a team.

use quotapool_proto::{DenialReason, ReserveRequest};
use tonic::Code;

use crate::harness::*;

fn pool_with(limits: &str) -> String {
    format!("[teams.default.models.'{WONDER}']\n{limits}")
}

on_both_stores! {
    fn input_and_output_are_limited_apart(store) {
        let mut rig = Rig::new(store, &pool_with("input_tokens = 100_000\noutput_tokens = 10_000"));
        let id = rig.grant(sized(60_000, 6000));
        rig.reserve(sized(50_000, 100)).denied();
        rig.at(1).reserve(sized(100, 5000)).denied();
        rig.commit(used(&id, 60_000, 1000)).charged();
        rig.grant(sized(39_000, 8000));
        assert!(rig.reserve(sized(100_001, 1)).failed(Code::InvalidArgument).contains("100000"));
    }

    fn a_daily_limit_holds_beside_the_windows_and_outlasts_an_idle_team(store) {
        let mut rig = Rig::new(store, &pool_with("limits = [{ tokens = 1_500_000, per = '24h' }]"));
        let id = rig.grant(ask(1_000_000));
        rig.commit(used(&id, 999_900, 100)).charged();
        rig.advance(900);
        let denial = rig.at(1).reserve(ask(600_000)).denied();
        assert!(denial.reason() == DenialReason::Tokens && (85_500.0..85_900.0).contains(&retry_after(denial)));
        rig.grant(ask(400_000));
        // Nobody calls for a day, as if every coordinator were frozen.
        (0..2).for_each(|coordinator| rig.cluster.pause(coordinator, secs(86_000)));
        rig.advance(85_110);
        rig.reserve(ask(600_000)).denied();
        rig.grant(ask(600_000).waiting(3000));
        assert!((secs(86_400)..secs(86_800)).contains(&rig.now()), "{:?}", rig.now());
    }

    fn a_short_period_spreads_requests(store) {
        let mut rig = Rig::new(store, &pool_with("limits = [{ requests = 2, per = '5s' }]"));
        let calls = [(); 5].map(|()| rig.at(1).begin(ask(200).waiting(60)));
        rig.advance(20);
        assert_eq!(calls.map(|call| rig.granted_at(call).as_secs()), [0, 0, 5, 5, 10]);
    }

    fn a_limit_per_second_is_nearly_all_used(store) {
        let mut rig = Rig::new(store, &pool_with("requests = 6000\nlimits = [{ requests = 20, per = '1s' }]"));
        let calls = [(); 220].map(|()| rig.begin(ask(200).waiting(60)));
        rig.advance(20);
        let mut times = calls.map(|call| rig.granted_at(call));
        times.sort();
        assert!(times.windows(21).all(|run| run[20] - run[0] > secs(1.04)), "{times:?}");
        assert!(times[219] < secs(10.0 / 0.93), "{times:?}");
    }

    fn a_callers_limit_spans_its_pools_and_holds_up_nobody_else(store) {
        let mut rig = Rig::new(store, &caller("lab", "default", "limits = [{ requests = 2, tokens = 50_000, per = '1h' }]"));
        rig.grant(ask(30_000).by("lab"));
        assert_eq!(rig.at(1).reserve(ask(30_000).by("lab").on(SPARK)).denied().reason(), DenialReason::CallerShare);
        rig.grant(ask(200).by("lab").on(SPARK));
        let waiter = rig.begin(ReserveRequest { max_wait: None, ..ask(200).by("lab") });
        rig.grant(ask(1_000_000).by("other"));
        rig.advance(600);
        assert!(!rig.outcomes.contains_key(&waiter));
    }
}
