//! Recorded token counts, beside those of the mock's headers.

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use quotapool_mock::{Books, CachedInput, Call, META_WINDOW, Settings, Vendor, WONDER};
use serde::Deserialize;

use super::{Comparison, Disagreement, read_csv};

/// A plain reply is dated at its end, and its count at its arrival, which was at most this much earlier.
const MAX_CALL_SECONDS: i64 = 45;
/// So many of the latest calls may still be running, or be missing from a lagging count.
const MAX_PENDING_CALLS: usize = 2;
const LOOKBACK_SECONDS: i64 = 120;
/// OpenAI's estimate of a short prompt is within this many tokens of its usage.
const ESTIMATE_TOLERANCE: u64 = 10;

#[derive(Deserialize)]
struct MetaRow {
    date_header: String,
    model: String,
    input_tokens: u64,
    cached_input_tokens: u64,
    output_tokens: u64,
    header_tokens_used: u64,
}

#[derive(Deserialize)]
struct OpenAiRow {
    date_header: String,
    max_output_tokens: u64,
    input_tokens: Option<u64>,
    header_tokens_used: u64,
}

pub(super) fn compare_meta_counts(path: &Path) -> Result<Comparison> {
    let mut rows = Vec::new();
    for row in read_csv::<MetaRow>(path)? {
        rows.push((row.date_header.parse::<Timestamp>()?.as_second(), row));
    }
    let mut counted = Settings::default();
    counted.counting.cached_input = CachedInput::Counted;
    let (mut disagreements, mut support) = (Vec::new(), [0, 0]);
    for (index, (second, row)) in rows.iter().enumerate() {
        let is_recent = |(earlier, other): &&(i64, MetaRow)| {
            other.model == row.model && second - earlier <= LOOKBACK_SECONDS
        };
        let earlier = Vec::from_iter(rows[..index].iter().filter(is_recent));
        let possible = list_possible_counts(&Settings::default(), &earlier, *second)?;
        let recorded = row.header_tokens_used;
        let if_counted = list_possible_counts(&counted, &earlier, *second)?.contains(&recorded);
        if possible.contains(&recorded) {
            support[0] += usize::from(!if_counted);
            continue;
        }
        support[1] += usize::from(if_counted);
        let (lowest, highest) = possible.first().zip(possible.last()).context("no counts")?;
        let sum_charges = earlier
            .iter()
            .map(|(_, call)| call.input_tokens - call.cached_input_tokens + call.output_tokens)
            .sum();
        let has_expiring_calls = earlier
            .first()
            .is_some_and(|(finish, _)| second - finish >= META_WINDOW.as_secs() as i64);
        let cause = match () {
            () if if_counted => None,
            () if recorded > sum_charges => Some(
                "The count is above all recorded calls together: the account had other traffic",
            ),
            () if has_expiring_calls => Some(
                "Calls were leaving the window, and the count fell by other amounts than their whole charges",
            ),
            () => None,
        };
        let detail = format!("the header counts {recorded}, and the mock's {lowest} to {highest}");
        disagreements.push(Disagreement { line: index + 2, detail, cause });
    }
    let title = format!(
        "Meta's counts and the mock's ({} match only if cached input is free, and {} only if it counts)",
        support[0], support[1]
    );
    Ok(Comparison { title, row_count: rows.len(), disagreements })
}

/// The mock's count for each arrival time that a reply dated `second` allows.
fn list_possible_counts(
    settings: &Settings,
    earlier: &[&(i64, MetaRow)],
    second: i64,
) -> Result<BTreeSet<u64>> {
    let to_mock_time = |time: i64| Duration::from_secs((time - second + LOOKBACK_SECONDS) as u64);
    let mut counts = BTreeSet::new();
    // Dates are whole seconds, so the arrival may seem to follow the reply.
    for arrival in second - MAX_CALL_SECONDS..=second + 1 {
        let finished_count = earlier.partition_point(|(finish, _)| *finish <= arrival);
        for end in finished_count.saturating_sub(MAX_PENDING_CALLS)..=finished_count {
            let mut books = Books::new(settings);
            for (finish, row) in &earlier[..end] {
                let call = Call {
                    model: WONDER,
                    input_tokens: row.input_tokens,
                    cached_tokens: row.cached_input_tokens,
                    ..Call::default()
                };
                let ticket = books.arrive(to_mock_time(*finish), call)?;
                books.finish(to_mock_time(*finish), ticket, row.output_tokens);
            }
            counts.insert(read_count(
                &mut books,
                to_mock_time(arrival),
                Call { model: WONDER, ..Call::default() },
            )?);
        }
    }
    Ok(counts)
}

/// OpenAI estimates the input by its characters, so only whether the count reaches the cap is compared.
pub(super) fn compare_openai_caps(path: &Path) -> Result<Comparison> {
    let rows = read_csv::<OpenAiRow>(path)?;
    let mut disagreements = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        let (cap, recorded) = (row.max_output_tokens, row.header_tokens_used);
        let input_tokens = row.input_tokens.unwrap_or(0);
        let call =
            Call { model: WONDER, input_tokens, max_output_tokens: Some(cap), ..Call::default() };
        let mut books = Books::new(&Settings::of(Vendor::OpenAi, &[WONDER]));
        let count = read_count(&mut books, Duration::ZERO, call)?;
        if count >= cap || recorded < cap {
            continue;
        }
        let may_be_cap = recorded <= cap + input_tokens + ESTIMATE_TOLERANCE;
        let cause = match () {
            () if !may_be_cap => Some(
                "The count is above the cap and the input together: hidden input or other traffic",
            ),
            () if row.date_header.as_str() < "2025" => Some("OpenAI charged the cap in 2024"),
            () if input_tokens == 0
                || recorded.abs_diff(input_tokens) <= 2 * ESTIMATE_TOLERANCE =>
            {
                Some("The input alone may reach so small a cap, by OpenAI's estimate")
            }
            () => None,
        };
        let detail =
            format!("the cap is {cap}, the header counts {recorded}, and the mock's {count}");
        disagreements.push(Disagreement { line: index + 2, detail, cause });
    }
    Ok(Comparison {
        title: "OpenAI's output caps and the mock's".into(),
        row_count: rows.len(),
        disagreements,
    })
}

fn read_count(books: &mut Books, now: Duration, call: Call) -> Result<u64> {
    let headers = books.arrive(now, call)?.headers;
    Ok(headers
        .and_then(|headers| headers.tokens)
        .context("the mock sent no token count")?
        .get_used())
}
