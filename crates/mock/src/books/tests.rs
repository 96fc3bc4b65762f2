use std::time::Duration;

use crate::*;

const LIMIT: u64 = 4_000_000;

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn call(input_tokens: u64) -> Call<'static> {
    Call { model: WONDER, input_tokens, max_output_tokens: Some(100), ..Call::default() }
}

fn counting(window: WindowKind, timing: Timing, cap: CapPolicy) -> Books {
    Books::new(&Settings {
        counting: Counting { window, timing, cap, ..Counting::default() },
        ..Settings::counting_on_arrival()
    })
}

/// Reads the token count from the headers of an empty call.
fn counted(books: &mut Books, seconds: u64) -> u64 {
    let probe = books.arrive(at(seconds), Call { max_output_tokens: None, ..call(0) }).unwrap();
    probe.headers.unwrap().tokens.unwrap().get_used()
}

fn limit_hit(outcome: Result<Ticket, Refusal>) -> Option<Limit> {
    match outcome {
        Err(Refusal::RateLimited { limit, .. }) => Some(limit),
        _ => None,
    }
}

#[test]
fn timing_and_cap_policy_decide_what_is_charged_and_when() {
    use {CapPolicy::*, Timing::*};
    // On arrival, after 10 tokens of output, at the end with 30, and once the arrival has aged out.
    for (timing, cap, expected) in [
        (Arrival, Ignored, [1000, 1000, 1030, 30]),
        (Arrival, Refunded, [1100, 1100, 1030, 0]),
        (Arrival, Kept, [1100, 1100, 1100, 0]),
        (Generated, Ignored, [1000, 1010, 1030, 30]),
        (Generated, Refunded, [1100, 1100, 1030, 30]),
        (Generated, Kept, [1100, 1100, 1100, 0]),
        (Completion, Ignored, [0, 0, 1030, 1030]),
        (Completion, Refunded, [100, 100, 1030, 1030]),
        (Completion, Kept, [100, 100, 1100, 1000]),
    ] {
        let mut books = counting(WindowKind::Sliding, timing, cap);
        let mut ticket = books.arrive(at(0), call(1000)).unwrap();
        let arrived = counted(&mut books, 0);
        books.generate(at(1), &mut ticket, 10);
        let running = counted(&mut books, 1);
        books.finish(at(2), ticket, 30);
        let seen = [arrived, running, counted(&mut books, 2), counted(&mut books, 60)];
        assert_eq!(seen, expected, "{timing:?}, {cap:?}");
    }
}

#[test]
fn each_kind_of_window_forgets_in_its_own_way() {
    for (window, expected) in [
        (WindowKind::Sliding, [1_000_000, 1_000_000, 1_000_000, 0]),
        (WindowKind::Fixed, [1_000_000, 0, 0, 0]),
        (WindowKind::Bucket, [600_000, 533_334, 0, 0]),
    ] {
        let mut books = counting(window, Timing::Arrival, CapPolicy::Ignored);
        books.arrive(at(30), call(1_000_000)).unwrap();
        assert_eq!([36, 37, 89, 90].map(|t| counted(&mut books, t)), expected, "{window:?}");
    }
}

#[test]
fn a_late_refund_leaves_newer_charges_alone() {
    for window in [WindowKind::Sliding, WindowKind::Fixed] {
        let mut books = counting(window, Timing::Arrival, CapPolicy::Refunded);
        let old = books.arrive(at(0), call(1000)).unwrap();
        books.arrive(at(61), call(500)).unwrap();
        books.finish(at(62), old, 1);
        assert_eq!(counted(&mut books, 62), 600, "{window:?}");
    }
}

#[test]
fn a_full_pool_refuses_without_charging_and_spares_other_models() {
    let mut books = Books::new(&Settings::counting_on_arrival());
    for _ in 0..4 {
        books.arrive(at(0), call(1_000_000)).unwrap();
    }
    assert_eq!(limit_hit(books.arrive(at(0), call(1))), Some(Limit::Tokens));
    books.arrive(at(0), Call { model: "muse-spark-1.3", ..call(1) }).unwrap();
    let totals = books.statement(at(0)).models[WONDER];
    assert_eq!((totals.accepted, totals.refused, totals.peak_window_tokens), (4, 1, LIMIT));
}

#[test]
fn the_request_limit_binds_on_small_calls() {
    let mut books = Books::new(&Settings::counting_on_arrival());
    for _ in 0..3_000 {
        books.arrive(at(0), call(1)).unwrap();
    }
    assert_eq!(limit_hit(books.arrive(at(59), call(1))), Some(Limit::Requests));
    assert!(books.arrive(at(60), call(1)).is_ok());
}

#[test]
fn the_background_cap_spans_models_and_spares_interactive_calls() {
    let mut books =
        Books::new(&Settings { background_submissions: 1, ..Settings::counting_on_arrival() });
    let job = Call { background: true, ..call(1) };
    books.arrive(at(0), job).unwrap();
    let other_model = Call { model: "muse-spark-1.3", ..job };
    assert_eq!(limit_hit(books.arrive(at(0), other_model)), Some(Limit::Background));
    assert!(books.arrive(at(0), call(1)).is_ok());
}

#[test]
fn headers_can_omit_their_own_call_read_full_or_be_missing() {
    for (headers, expected) in [
        (HeaderMode::Truthful, Some(LIMIT - 30)),
        (HeaderMode::OmitOwnCall, Some(LIMIT - 10)),
        (HeaderMode::AlwaysFull, Some(LIMIT)),
        (HeaderMode::Missing, None),
    ] {
        let mut books = Books::new(&Settings { headers, ..Settings::counting_on_arrival() });
        books.arrive(at(0), call(10)).unwrap();
        let second = books.arrive(at(0), call(20)).unwrap();
        assert_eq!(
            second.headers.and_then(|sent| Some(sent.tokens?.remaining as u64)),
            expected,
            "{headers:?}"
        );
    }
}

#[test]
fn lagging_headers_show_charges_and_expiries_late() {
    let mut books = Books::new(&Settings { header_lag: at(2), ..Settings::counting_on_arrival() });
    books.arrive(at(0), call(10)).unwrap();
    assert_eq!([1, 2, 61, 62].map(|t| counted(&mut books, t)), [0, 10, 10, 0]);
}

#[test]
fn a_stranger_takes_its_share_until_it_leaves() {
    let stranger = Stranger { active: at(0)..at(3600), ..Stranger::new(WONDER, 0.25) };
    let mut books =
        Books::new(&Settings { stranger: Some(stranger), ..Settings::counting_on_arrival() });
    assert!(counted(&mut books, 1800) > 0);
    assert_eq!(counted(&mut books, 3660), 0);
    let taken = books.statement(at(3660)).models[WONDER].stranger_tokens;
    let share = taken as f64 / (60 * LIMIT) as f64;
    assert!((0.23..0.27).contains(&share), "{share}");
}

#[test]
fn by_default_uncached_input_and_output_count_at_completion_and_headers_omit_their_own_call() {
    let mut books = Books::new(&Settings::default());
    let ticket = books.arrive(at(0), Call { cached_tokens: 3000, ..call(3400) }).unwrap();
    assert_eq!((ticket.headers.unwrap().requests.get_used(), counted(&mut books, 5)), (0, 0));
    books.finish(at(10), ticket, 50);
    assert_eq!([10, 69, 70].map(|t| counted(&mut books, t)), [450, 450, 0]);
}

fn read_cached_tokens(books: &mut Books, seconds: u64, session: u64, tokens: u64) -> u64 {
    let prefixes = [Prefix::from_session(session, tokens)];
    books.arrive(at(seconds), Call { prefixes: &prefixes, ..call(2000) }).unwrap().cached_tokens
}

#[test]
fn a_prefix_is_cached_from_its_last_use_until_its_lifetime_ends() {
    let mut books = Books::new(&Settings::default());
    let reads = [(0, 1000), (299, 1000), (598, 112), (599, 113), (899, 1000)];
    assert_eq!(
        reads.map(|(t, tokens)| read_cached_tokens(&mut books, t, 1, tokens)),
        [0, 1000, 0, 113, 0]
    );
}

#[test]
fn the_miss_rate_is_that_share_of_expected_hits() {
    let mut books = Books::new(&Settings { cache_miss_rate: 0.2, ..Settings::default() });
    let miss_count = (0..2000).filter(|&t| read_cached_tokens(&mut books, t, 1, 1000) == 0).count();
    assert!((350..450).contains(&miss_count), "{miss_count}");
}

#[test]
fn openai_charges_no_cap_and_azure_shows_an_overdraft() {
    let mut books = Books::new(&Settings::of(Vendor::OpenAi, &[WONDER]));
    assert_eq!(
        books.arrive(at(0), call(7)).unwrap().headers.unwrap().tokens.unwrap().get_used(),
        7
    );
    let mut books = Books::new(&Settings::of(Vendor::Azure, &[WONDER]));
    let ticket = books.arrive(at(0), Call { max_output_tokens: None, ..call(0) }).unwrap();
    books.finish(at(1), ticket, LIMIT + 40);
    let Err(Refusal::RateLimited { headers, .. }) = books.arrive(at(1), call(1)) else {
        panic!("it was accepted")
    };
    assert!(
        headers
            .unwrap()
            .to_pairs()
            .contains(&("x-ratelimit-remaining-tokens".into(), "-40".into()))
    );
}
