//! Interprets a provider's status, headers and error body, so that no client has to.

use std::time::Duration;

use quotapool_admission::{ProviderReport, RateLimitHeader, UNLIMITED};
use quotapool_proto::{
    ProviderResponse, parse_duration_prefix,
    profile::{CountHeaders, Profile},
};

use crate::reservation::Reservation;

/// Azure's placeholder for a count that it lacks.
const UNKNOWN_COUNT: i64 = -1;
const MAX_OVERDRAFT_FACTOR: u64 = 2;
const DAY_SECONDS: f64 = 86_400.0;
/// Counts are whole numbers, so the rate that a small one implies is inexact.
const DAILY_RATE_TOLERANCE: f64 = 0.5;

/// Whether the provider rejected the call before doing any work.
/// A 413 can come after inference, and a 408 or 499 midway.
pub(crate) fn is_rejected(response: &ProviderResponse) -> bool {
    (400..500).contains(&response.status) && ![408, 413, 499].contains(&response.status)
}

/// Returns nothing for a response that says nothing about the pool.
pub(crate) fn build_report(
    response: &ProviderResponse,
    reservation: &Reservation,
    profile: &Profile,
    window: Duration,
) -> Option<ProviderReport> {
    let call = &reservation.call;
    if call.has_separate_limit {
        return None;
    }
    let input_tokens = call.input_tokens.min(call.prompt.tokens);
    let is_rate_limited = response.is_throttled_for(input_tokens.into(), call.output_cap.into());
    let is_accepted = response.status < 300;
    let read_tightest = |names: &[CountHeaders]| {
        let counts = names.iter().filter_map(|names| read_count(response, names, window));
        let (limit, remaining) =
            counts.reduce(|one, other| (one.0.min(other.0), one.1.min(other.1)))?;
        Some(RateLimitHeader {
            limit,
            used: limit.saturating_sub_signed(remaining).min(MAX_OVERDRAFT_FACTOR * limit),
        })
    };
    (is_rate_limited || is_accepted).then(|| ProviderReport {
        is_rate_limited,
        is_ramp_limit: is_rate_limited && response.is_ramp_limit(),
        retry_after: is_rate_limited.then(|| response.retry_after()).flatten(),
        tokens: read_tightest(profile.tokens),
        requests: read_tightest(profile.requests),
        input: read_tightest(profile.input_tokens),
        output: read_tightest(profile.output_tokens),
        // The nonce is random enough for jitter, and keeps a simulation repeatable.
        jitter: f32::from(reservation.nonce[0]) / 255.0,
        key: call.key,
    })
}

/// A limit for the window and what remains of it, which is negative after an overdraft.
fn read_count(
    response: &ProviderResponse,
    names: &CountHeaders,
    window: Duration,
) -> Option<(u64, i64)> {
    let read_number = |name| response.header(name)?.parse::<i64>().ok();
    let limit = read_number(names.limit).filter(|limit| (1..UNLIMITED as i64).contains(limit))?;
    let remaining =
        read_number(names.remaining).filter(|count| *count <= limit && *count != UNKNOWN_COUNT)?;
    let used = limit.checked_sub(remaining)?;
    let stated_seconds = names.period.and_then(read_number).filter(|seconds| *seconds > 0);
    let reset = names.reset.and_then(|name| parse_duration_prefix(response.header(name)?));
    let longest_seconds = window.max(Duration::from_secs(60)).as_secs_f64();
    let is_longer_period = match stated_seconds {
        Some(seconds) => seconds as f64 > longest_seconds,
        // A bucket refills `used` in the time to its reset. A fixed window of a minute can show any
        // rate, but no reset beyond its end.
        None => reset.is_some_and(|reset| {
            let period_seconds = reset.as_secs_f64() * limit as f64 / used.max(1) as f64;
            let is_daily_rate = (period_seconds / DAY_SECONDS - 1.0).abs() < DAILY_RATE_TOLERANCE;
            is_daily_rate || reset.as_secs_f64() > MAX_OVERDRAFT_FACTOR as f64 * longest_seconds
        }),
    };
    // A limit for a part of the window is scaled up. Its count is then a lower bound for the window.
    let scale = stated_seconds.map_or(1, |seconds| (window.as_secs() as i64 / seconds).max(1));
    let limit = limit.checked_mul(scale).filter(|limit| *limit < UNLIMITED as i64)?;
    (!is_longer_period).then_some((limit as u64, limit - used))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_default_report(
        response: &ProviderResponse,
        call: &Reservation,
    ) -> Option<ProviderReport> {
        build_report(response, call, Profile::DEFAULT, Duration::from_secs(60))
    }

    fn build_response(status: u32, headers: &[(&str, &str)], body: &str) -> ProviderResponse {
        let headers = headers.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        ProviderResponse { status, headers: headers.collect(), error_body: body.into() }
    }

    fn build_reservation() -> Reservation {
        let name = quotapool_admission::Name::new("a").unwrap();
        let call = quotapool_admission::ReservationSpec::new(name.clone(), name.clone(), 10, 10);
        Reservation {
            nonce: [0; 16],
            team: name,
            call,
            created_at: Duration::ZERO,
            granted_offline: false,
        }
    }

    #[test]
    fn retry_after_is_read_in_every_form() {
        let wait = |headers| {
            build_default_report(&build_response(429, headers, ""), &build_reservation())
                .unwrap()
                .retry_after
                .map(|wait| wait.as_millis())
        };
        assert_eq!(wait(&[("Retry-After", " 2 ")]), Some(2000));
        assert_eq!(wait(&[("retry-after", "1.5")]), Some(1500));
        assert_eq!(wait(&[("retry-after", "9"), ("Retry-After-Ms", "250")]), Some(250));
        let dates = [
            ("retry-after", "Sat, 02 Jan 2027 10:00:07 GMT"),
            ("date", "Sat, 02 Jan 2027 10:00:00 GMT"),
        ];
        assert_eq!(wait(&[("retry-after", "1"), ("retry-after-ms", "0")]), Some(1000));
        assert_eq!(wait(&dates), Some(7000));
        assert_eq!(wait(&[("retry-after", "1e300")]), Some(3_600_000));
        assert_eq!(wait(&[("retry-after", "-1")]), None);
        assert_eq!(wait(&[("retry-after", "NaN")]), None);
    }

    #[test]
    fn invalid_counts_are_ignored() {
        let tokens = |limit, remaining| {
            let headers =
                [("X-RateLimit-Limit-Tokens", limit), ("x-ratelimit-remaining-tokens", remaining)];
            build_default_report(&build_response(200, &headers, ""), &build_reservation())
                .unwrap()
                .tokens
        };
        assert_eq!(tokens("100", "30"), Some(RateLimitHeader { limit: 100, used: 70 }));
        for (limit, remaining) in
            [("-1", "-1"), ("100", ""), ("100", "101"), ("0", "0"), ("x", "1")]
        {
            assert_eq!(tokens(limit, remaining), None, "{limit} {remaining}");
        }
    }

    #[test]
    fn a_projects_lower_limit_holds_and_one_for_ten_seconds_is_scaled_to_the_window() {
        let read = |provider, headers| {
            let (profile, minute) = (Profile::named(provider).unwrap(), Duration::from_secs(60));
            build_report(&build_response(200, headers, ""), &build_reservation(), profile, minute)
                .unwrap()
        };
        let project = [
            ("x-ratelimit-limit-tokens", "900"),
            ("x-ratelimit-remaining-tokens", "800"),
            ("x-ratelimit-limit-project-tokens", "500"),
            ("x-ratelimit-remaining-project-tokens", "450"),
        ];
        assert_eq!(read("openai", &project).tokens, Some(RateLimitHeader { limit: 500, used: 50 }));
        let short = [
            ("x-ratelimit-limit-requests", "10"),
            ("x-ratelimit-remaining-requests", "7"),
            ("x-ratelimit-renewalperiod-requests", "10"),
        ];
        assert_eq!(read("azure", &short).requests, Some(RateLimitHeader { limit: 60, used: 3 }));
    }

    #[test]
    fn a_delay_in_the_message_is_used_when_no_header_has_one() {
        for (message, expected_ms) in [
            ("Please try again in 11.054s. Visit", Some(11_054)),
            ("Please try again in 20ms.", Some(20)),
            ("Please try again in 1m2.5s.", Some(62_500)),
            ("Please retry after 6 seconds.", Some(6000)),
            ("Please try again in a moment.", None),
        ] {
            let delay =
                build_default_report(&build_response(429, &[], message), &build_reservation())
                    .unwrap()
                    .retry_after;
            assert_eq!(delay.map(|delay| delay.as_millis()), expected_ms, "{message}");
        }
    }

    fn read_openai_headers(headers: &[(&str, &str)]) -> ProviderReport {
        let profile = Profile::named("openai").unwrap();
        build_report(
            &build_response(200, headers, ""),
            &build_reservation(),
            profile,
            Duration::from_secs(60),
        )
        .unwrap()
    }

    #[test]
    fn a_daily_limit_is_not_read_as_a_minutes() {
        for (limit, remaining, reset, is_read) in [
            ("200", "197", "20m52.666s", false),
            ("14400", "14399", "6s", false),
            ("1000", "0", "3h2m1s", false),
            ("500", "499", "120ms", true),
            ("3", "0", "1m0s", true),
            ("60", "59", "59.5s", true),
            ("120", "119", "500", true),
        ] {
            let report = read_openai_headers(&[
                ("x-ratelimit-limit-requests", limit),
                ("x-ratelimit-remaining-requests", remaining),
                ("x-ratelimit-reset-requests", reset),
            ]);
            assert_eq!(report.requests.is_some(), is_read, "{limit} {reset}");
        }
    }

    #[test]
    fn an_overdraft_and_an_exhausted_organisation_are_read() {
        let read_tokens = |remaining| {
            let report = read_openai_headers(&[
                ("x-ratelimit-limit-tokens", "900"),
                ("x-ratelimit-remaining-tokens", remaining),
                ("x-ratelimit-limit-project-tokens", "500"),
                ("x-ratelimit-remaining-project-tokens", "450"),
            ]);
            report.tokens.map(|header| (header.limit, header.used))
        };
        assert_eq!(
            ["0", "-40", "-99999"].map(read_tokens),
            [500, 540, 1000].map(|used| Some((500, used)))
        );
    }

    #[test]
    fn a_429_about_one_account_says_nothing_about_the_pool() {
        for body in [
            r#"{"error":{"code":"rate_limit_exceeded","resets_at":1798900000}}"#,
            r#"{"error":{"type":"insufficient_quota"}}"#,
            r#"{"error":{"code":"flex_unavailable"}}"#,
            r#"{"error":{"details":{"error_code":"schema_compilation_rate_limit_exceeded"}}}"#,
            r#"{"error":{"message":"The system is experiencing high demand."}}"#,
            r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#,
        ] {
            assert_eq!(
                build_default_report(&build_response(429, &[], body), &build_reservation()),
                None
            );
            assert!(is_rejected(&build_response(429, &[], body)));
        }
        assert!(
            build_default_report(
                &build_response(429, &[], r#"{"error": {"resets_at": null}}"#),
                &build_reservation()
            )
            .is_some()
        );
    }
}
