//! The main job: fleets on real sockets, judged by the mock provider's books.

use quotapool_mock::{RunningMock, Settings};
use quotapool_sim::{Workload, fleet::Fleet};

use crate::harness::*;

#[tokio::test(flavor = "multi_thread")]
async fn a_saturating_fleet_on_two_coordinators_draws_next_to_no_429s() {
    let _alone = alone().await;
    let redis = RedisServer::start();
    let servers =
        [(); 2].map(|()| Server::start("[teams.default]\nwindow = '3s'", Some(&redis.url())));
    let mock =
        RunningMock::start(Settings { window: secs(3), ..Settings::default() }).await.unwrap();
    let coordinators = servers.iter().map(|server| server.url.clone()).collect();
    let report =
        Fleet { coordinators, ..Fleet::new(mock.url()) }.run(&Workload::built_in(1)).await.unwrap();
    assert_few_refusals(report.refused, report.sends);
    assert!(report.failed == 0 && report.quota_used > 0.6 && report.large_served > 0, "{report:?}");
}

#[tokio::test]
async fn the_demo_compares_backoff_with_the_coordinator() {
    let _alone = alone().await;
    let printed =
        output_of(quotapool().args(["demo", "--json", "--window", "2s", "--windows", "2"]));
    let result: serde_json::Value = serde_json::from_str(&printed).unwrap();
    let get_count = |report: &serde_json::Value, name| report[name].as_u64().unwrap();
    let (fleet, burst) = (&result["coordinated"], &result["burst"]["coordinated"]);
    assert!(get_count(&result["backoff"], "refused") > get_count(fleet, "refused"), "{printed}");
    assert_eq!(burst["served"], 500, "{printed}");
    for report in [fleet, burst] {
        assert_few_refusals(get_count(report, "refused"), get_count(report, "sends"));
    }
}
