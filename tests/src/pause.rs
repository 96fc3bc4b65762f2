//! What a provider's 429 does to a pool.

use quotapool_proto::DenialReason;

use crate::harness::*;

fn throttle(rig: &mut Rig, id: &str, retry_after: &str) {
    rig.commit(answered(id, 429, &[("Retry-After", retry_after)])).charged();
}

on_both_stores! {
    fn one_429_pauses_the_pool_everywhere_then_it_resumes_gradually(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(ask(3000));
        throttle(&mut rig, &id, "2");
        let denial = rig.at(1).reserve(ask(3000).waiting(1)).denied();
        assert_eq!((denial.reason(), retry_after(denial)), (DenialReason::ProviderPause, 2.0));
        rig.grant(ask(3000).on(SPARK));

        let labels: Vec<_> = (0..135).map(|turn| rig.at(turn % 2).begin(ask(3000).waiting(60))).collect();
        rig.advance(30);
        let granted_by = |seconds: f64| labels.iter().filter(|label| rig.outcomes[label].0 < secs(seconds)).count();
        assert_eq!(granted_by(2.0), 0);
        assert!((1..12).contains(&granted_by(3.0)), "{}", granted_by(3.0));
        assert!(granted_by(9.0) - granted_by(8.0) > 2 * granted_by(3.0));
        assert_eq!(granted_by(15.0), 135);
    }

    fn many_reports_of_one_episode_are_one_pause(store) {
        let mut rig = Rig::new(store, "");
        let ids: Vec<_> = (0..20).map(|_| rig.grant(ask(3000))).collect();
        for id in ids {
            throttle(&mut rig, &id, "");
            rig.advance(0.1);
        }
        let pool = rig.pool();
        assert_eq!((pool.pauses_total, pool.provider_refusals_total, pool.paused_seconds), (1, 20, 0.0));
    }

    fn without_retry_after_pauses_double_from_half_a_second_to_thirty(store) {
        let mut rig = Rig::new(store, "");
        for least in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 30.0, 30.0] {
            let id = rig.grant(ask(3000).waiting(600));
            throttle(&mut rig, &id, "soon");
            let paused = rig.pool().paused_seconds;
            assert!((least..=30_f64.min(1.5 * least)).contains(&paused), "{paused} for {least}");
        }
        rig.advance(60);
        let id = rig.grant(ask(3000));
        throttle(&mut rig, &id, "");
        assert!(rig.pool().paused_seconds <= 0.75);
    }

    fn no_report_stops_a_pool_for_more_than_a_window(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(ask(3000));
        throttle(&mut rig, &id, "86400");
        rig.grant(ask(3000).waiting(600));
        assert_eq!(rig.now(), secs(60));
    }

    fn a_429_about_one_subscription_stalls_nobody(store) {
        let mut rig = Rig::new(store, "");
        let mut commit = answered(&rig.grant(ask(3000)), 429, &[("retry-after", "60")]);
        commit.provider.as_mut().unwrap().error_body = r#"{"error":{"resets_at":1800090000}}"#.into();
        assert_eq!(rig.commit(commit).charged(), 0);
        rig.grant(ask(3000));
    }

    fn a_background_429_holds_up_background_calls_alone(store) {
        let mut rig = Rig::new(store, "");
        let id = rig.grant(ask(3000).in_background());
        throttle(&mut rig, &id, "20");
        let waiter = rig.begin(ask(3000).on(SPARK).in_background().waiting(60));
        assert_eq!(rig.reserve(ask(3000).in_background()).denied().reason(), DenialReason::Background);
        rig.grant(ask(3000));
        rig.grant(ask(3000).on(SPARK));
        rig.outcome(waiter).granted();
        assert_eq!(rig.now(), secs(20));
    }
}
