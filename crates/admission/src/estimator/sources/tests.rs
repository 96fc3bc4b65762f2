use super::*;
use crate::{
    RateLimitHeader,
    testing::{build_call_by, build_settings, get_model, secs},
};

const LIMITS: Amounts = Amounts::splat(1e6);

struct Fixture {
    sources: FeedbackSources,
    settings: PoolSettings,
    now: Time,
}

impl Fixture {
    /// Each of `callers` has made a request.
    fn new(callers: &[&str]) -> Self {
        let settings = build_settings(1000, 1_000_000).pools[&get_model()].clone();
        let mut sources = FeedbackSources::default();
        for caller in callers {
            sources.record_request(secs(100), secs(60), &build_call_by(caller, 1), &settings);
        }
        Self { sources, settings, now: secs(100) }
    }

    fn record_response(
        &mut self,
        caller: &str,
        input_tokens: u32,
        report: ProviderReport,
    ) -> Confidence {
        self.now += secs(1);
        let call = build_call_by(caller, input_tokens);
        self.sources.record_response(self.now, secs(60), LIMITS, &call, &report, &self.settings)
    }

    fn record_429(&mut self, caller: &str) -> Confidence {
        self.record_response(
            caller,
            1,
            ProviderReport { is_rate_limited: true, ..Default::default() },
        )
    }

    fn record_limit(&mut self, caller: &str, limit: u64) -> Confidence {
        let tokens = Some(RateLimitHeader { limit, used: 1 });
        self.record_response(caller, 1, ProviderReport { tokens, ..Default::default() })
    }

    fn compute_aggregate(&mut self) -> AggregateEstimate {
        self.sources.confirm_limits(self.now, secs(60), &self.settings);
        self.sources.compute_aggregate(self.now, secs(60), LIMITS, 0.0, &self.settings)
    }
}

#[test]
fn a_429_is_confirmed_by_another_sources_or_by_coming_from_the_dominant_source() {
    let mut fixture = Fixture::new(&["a", "b"]);
    assert_eq!(
        ["a", "b"].map(|caller| fixture.record_429(caller)),
        [Confidence::Unconfirmed, Confidence::Confirmed]
    );
    assert_eq!(Fixture::new(&["a"]).record_429("a"), Confidence::Confirmed);

    let mut fixture = Fixture::new(&["a", "b"]);
    fixture.record_response("a", 200_000, ProviderReport::default());
    assert_eq!(fixture.record_429("a"), Confidence::Confirmed);
}

#[test]
fn a_second_429_after_anothers_accepted_call_or_a_lower_limit_is_an_outlier() {
    let mut fixture = Fixture::new(&["a", "b"]);
    fixture.record_429("a");
    fixture.record_limit("b", 1_000_000);
    assert_eq!(fixture.record_429("a"), Confidence::Outlier);
    assert_eq!(fixture.record_limit("a", 5000), Confidence::Outlier);
}

#[test]
fn a_limit_is_lowered_by_three_responses_from_at_least_two_sources() {
    for (callers, expected) in [("ab", 1e6), ("aaa", 1e6), ("aab", 5000.0)] {
        let mut fixture = Fixture::new(&["a", "b"]);
        for caller in callers.chars() {
            fixture.record_limit(&caller.to_string(), 5000);
        }
        assert_eq!(fixture.compute_aggregate().limits.tokens, expected, "{callers}");
    }
}

#[test]
fn an_unconfirmed_pause_quarantines_only_its_own_source() {
    let mut fixture = Fixture::new(&["a", "b"]);
    let [paused, other] = ["a", "b"].map(|caller| build_call_by(caller, 1));
    fixture.sources.get_or_insert(secs(100), secs(60), LIMITS, &paused).paused_until = secs(130);
    let aggregate = fixture.compute_aggregate();
    assert_eq!(aggregate.paused_until, Time::ZERO);
    let get_pause = |call| aggregate.find_quarantine(call).map(|source| source.paused_until);
    assert_eq!([&paused, &other].map(get_pause), [Some(secs(130)), None]);
}
