//! Finds a trace's columns and reads their cells.

use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use crate::CallSpec;

const TIME_NAMES: &[&str] = &["arrival_ms", "timestamp_ms", "timestamp", "arrival", "time"];
const INPUT_NAMES: &[&str] =
    &["input_tokens", "ContextTokens", "Request tokens", "input_length", "prompt_tokens"];
const OUTPUT_NAMES: &[&str] =
    &["output_tokens", "GeneratedTokens", "Response tokens", "output_length", "completion_tokens"];
const SESSION_NAMES: &[&str] = &["session_id", "session", "conversation_id"];
const CACHED_NAMES: &[&str] = &["cached_input_tokens", "cached_tokens"];
const DURATION_NAMES: &[&str] = &["duration_ms"];
const THINK_TIME_NAMES: &[&str] = &["think_ms"];

const MAX_CELL_TOKENS: f64 = u32::MAX as f64;
/// As seconds since 1970 this is past the year 5000, so a larger time must be in milliseconds.
const MAX_SECONDS: f64 = 1e11;
/// How much of a bad cell an error message shows.
const MAX_QUOTED_CHARS: usize = 40;

/// A row whose time still has the file's own origin.
pub(super) struct RawRow {
    pub time: Option<SignedDuration>,
    pub session_id: Option<String>,
    pub call: CallSpec,
}

pub(super) struct Columns {
    time: Option<usize>,
    input: usize,
    output: usize,
    session: Option<usize>,
    cached: Option<usize>,
    duration: Option<usize>,
    think_time: Option<usize>,
    milliseconds: bool,
}

impl Columns {
    pub fn find<'a>(names: impl Iterator<Item = &'a str>) -> Result<Self, String> {
        let names: Vec<String> = names.map(simplify).collect();
        let position = |what: &str, known: &[&str]| {
            let mut candidates = known.iter().map(|name| simplify(name));
            candidates
                .find_map(|wanted| names.iter().position(|name| *name == wanted))
                .ok_or_else(|| format!("no column for {what}; name one of {}", known.join(", ")))
        };
        let [session, cached, duration, think_time] =
            [SESSION_NAMES, CACHED_NAMES, DURATION_NAMES, THINK_TIME_NAMES]
                .map(|known| position("", known).ok());
        let time = match position("the time", TIME_NAMES) {
            Err(_) if session.is_some() => None,
            time => Some(time?),
        };
        let input = position("input tokens", INPUT_NAMES)?;
        let output = position("output tokens", OUTPUT_NAMES)?;
        // Mooncake and BurstGPT share the name `timestamp`; only the other columns tell its unit.
        let milliseconds =
            time.is_some_and(|time| names[time].ends_with("ms")) || names[input] == "inputlength";
        Ok(Self { time, input, output, session, cached, duration, think_time, milliseconds })
    }

    pub fn read<S: AsRef<str>>(&self, cell: impl Fn(usize) -> S) -> Result<RawRow, String> {
        let read_optional = |index: Option<usize>| {
            index.map(&cell).filter(|text| !["", "null"].contains(&text.as_ref()))
        };
        let read_duration = |what, index| {
            read_optional(index).map(|text| parse_milliseconds(what, text.as_ref())).transpose()
        };
        let time = self.time.map(|index| self.time(cell(index).as_ref())).transpose()?;
        let input_tokens = tokens("input", cell(self.input).as_ref())?;
        let cached_tokens =
            read_optional(self.cached).map_or(Ok(0), |text| tokens("cached", text.as_ref()))?;
        if cached_tokens > input_tokens {
            return Err(format!(
                "the cached token count is {cached_tokens}, more than the input of {input_tokens}, which must include it"
            ));
        }
        let call = CallSpec {
            input_tokens,
            output_tokens: tokens("output", cell(self.output).as_ref())?,
            cached_tokens,
            session_index: None,
            duration: read_duration("duration", self.duration)?,
            think_time: read_duration("think time", self.think_time)?.unwrap_or_default(),
        };
        let session_id: Option<String> = read_optional(self.session).map(|id| id.as_ref().into());
        // With no time column, nothing else would tell a spreadsheet's summary row from a call.
        let is_summary =
            |id: &&String| ["total", "totals", "grand total", "sum"].contains(&&*id.to_lowercase());
        match session_id.as_ref().filter(is_summary) {
            Some(id) => {
                Err(format!("the session is {}; remove any row that sums the others", quote(id)))
            }
            None => Ok(RawRow { time, session_id, call }),
        }
    }

    fn time(&self, cell: &str) -> Result<SignedDuration, String> {
        // Spreadsheets that separate with semicolons write decimal commas.
        let time = match cell.replace(',', ".").parse::<f64>() {
            Ok(number) => {
                let in_milliseconds = self.milliseconds || number > MAX_SECONDS;
                let seconds = if in_milliseconds { number / 1000.0 } else { number };
                (seconds.abs() <= MAX_SECONDS).then(|| SignedDuration::from_secs_f64(seconds))
            }
            Err(_) => iso_time(cell).ok().map(Timestamp::as_duration),
        };
        time.ok_or_else(|| {
            format!("the time is {}; write seconds, milliseconds or ISO 8601", quote(cell))
        })
    }
}

fn simplify(name: &str) -> String {
    name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

fn iso_time(cell: &str) -> Result<Timestamp, jiff::Error> {
    let in_utc = |_| Offset::UTC.to_timestamp(cell.trim_end_matches(" UTC").parse::<DateTime>()?);
    cell.parse().or_else(in_utc)
}

/// Accepts `120.0`, which is how data frames export a count.
fn tokens(what: &str, cell: &str) -> Result<u64, String> {
    match cell.parse::<f64>() {
        Ok(count) if (0.0..=MAX_CELL_TOKENS).contains(&count) && count.fract() == 0.0 => {
            Ok(count as u64)
        }
        _ => Err(format!(
            "the {what} token count is {}; write a whole number from 0 to {MAX_CELL_TOKENS}",
            quote(cell)
        )),
    }
}

fn parse_milliseconds(what: &str, cell: &str) -> Result<Duration, String> {
    match cell.replace(',', ".").parse::<f64>() {
        Ok(count) if (0.0..=MAX_SECONDS).contains(&count) => {
            Ok(Duration::from_secs_f64(count / 1000.0))
        }
        _ => Err(format!(
            "the {what} is {}; write milliseconds from 0 to {MAX_SECONDS}",
            quote(cell)
        )),
    }
}

fn quote(cell: &str) -> String {
    if cell.is_empty() {
        return "missing".to_owned();
    }
    format!("{:?}", cell.chars().take(MAX_QUOTED_CHARS).collect::<String>())
}
